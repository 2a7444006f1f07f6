"""When the probe has seen enough."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections import Counter
from typing import Any, Callable, NoReturn

from . import channel
from .places import Place
from .tape import ByIdentity

STEPS = 2  # the second step shows state carried over from the first
STEPS_FOR_OTHERS = 12  # a critic may step several times before the generator's first
BACKWARDS_WITHOUT_OPTIMIZER = 4  # at one place
BACKWARDS_WITHOUT_STEP = 64
EXTRA_ROUNDS = 30
# With --until the step is asked for, so a longer accumulation is waited out, within both of these.
AWAITED_BACKWARDS = 1024
AWAITED_SECONDS = 10


@functools.lru_cache(maxsize=None)
def _is_within(place: Place, path: str, first: int, last: int) -> bool:
    real, wanted = (os.path.normcase(os.path.realpath(each)) for each in (place[0], path))
    return real == wanted and first <= place[1] <= last


class Stopping:
    def __init__(
        self, optimizers: ByIdentity, extra_seconds: float, conclude: Callable[[bool], None]
    ) -> None:
        self._optimizers, self._extra_seconds, self._conclude = optimizers, extra_seconds, conclude
        self._extra_rounds: int | None = None  # that are left, once it has seen enough
        self._failures = 0  # of backward calls, in a row
        self.may_stop = True
        self.since_step: Counter[Place | None] = Counter()  # backward calls
        self.until: tuple[str, int, int] | None = None  # the lines of a backward that has yet to run
        self._due = ByIdentity()  # that backward's optimizers, each with the step count to reach
        self._steps_left = 0  # steps of any optimizer left for them to do so
        self._deadline = 0.0

    def note_backward(self, at: list[Place], nodes: list[Any]) -> None:
        if self.until is None or not any(_is_within(place, *self.until) for place in at):
            return
        self.until, self._steps_left = None, STEPS_FOR_OTHERS
        self._deadline = time.monotonic() + AWAITED_SECONDS
        leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        for optimizer, count in self._optimizers.items():
            groups = getattr(optimizer, "param_groups", ())
            if any(id(weight) in leaves for group in groups for weight in group["params"]):
                self._due.set(optimizer, max(count + 1, STEPS))

    @property
    def _awaits_step(self) -> bool:
        is_due = (self._optimizers.get(optimizer) < count for optimizer, count in self._due.items())
        return self._steps_left > 0 and any(is_due)

    def after_failure(self, stack: list[Place], error: Exception) -> None:
        """A backward raised. Stop after a few in a row, since a loop that swallows errors never ends."""
        self._failures += 1
        if self._failures >= BACKWARDS_WITHOUT_OPTIMIZER:
            types, text = [type(error).__name__], str(error)
            channel.end("crashed", error={"types": types, "message": text, "stack": stack, "chain": text})

    def after_backward(self, place: Place | None, trains: bool) -> None:
        self._failures = 0
        if not trains:
            return
        self.since_step[place] += 1
        limit = BACKWARDS_WITHOUT_STEP if self._optimizers.entries else BACKWARDS_WITHOUT_OPTIMIZER
        count = self.since_step[place]
        is_patient = self._awaits_step and count < AWAITED_BACKWARDS and time.monotonic() < self._deadline
        if count >= limit and self.until is None and not is_patient:
            if self._optimizers.entries and self._extra_rounds is None:
                channel.note(
                    f"No optimizer stepped within {count} backward calls, so the probe stopped there."
                )
            self._seen_enough()

    def after_transform(self, place: Place | None) -> None:
        self.since_step[place] += 1
        if self.since_step[place] >= BACKWARDS_WITHOUT_STEP and self.until is None:
            self._seen_enough()

    def after_step(self, is_in_doubt: bool) -> None:
        self.since_step.clear()
        self._steps_left -= 1
        if self.until is not None or self._awaits_step or is_in_doubt:
            return
        counts = [count for _, count in self._optimizers.items()]
        if min(counts) >= STEPS or max(counts) >= STEPS_FOR_OTHERS:
            self._seen_enough()

    def _seen_enough(self) -> None:
        """Stop, or go on a little if the analysis expects a crash, which may need a later batch."""
        if self._extra_rounds is None and self._extra_seconds:
            channel.send("went on")
            self._extra_rounds = EXTRA_ROUNDS
            timer = threading.Timer(self._extra_seconds, self.stop)
            timer.daemon = True
            timer.start()
        elif self._extra_rounds in (None, 1):
            self.stop()
        elif self._extra_rounds:
            self._extra_rounds -= 1

    def stop(self) -> NoReturn:
        if not self.may_stop:
            message = "The file trains as soon as it is imported, so the call was never made."
            channel.give_up("TrainsOnImport", message)
        self._conclude(False)
        channel.end("stopped")
