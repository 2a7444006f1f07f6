"""What becomes of the gradients that a backward leaves: who uses them before they are cleared."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from gradsight.diagnostics.completeness import leaves_lent, why_a_step_may_be_unseen
from gradsight.domain.events import Backward, Clear, Escape, GradientAccess, Step, Update
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Event
from gradsight.domain.values import Instance, Value
from gradsight.flow.defaults import Defaults
from gradsight.flow.uses import uses_of
from gradsight.libraries.torch.optimizers import is_optimizer

_TELLING = (Step, Clear, Escape, GradientAccess, Update)


@dataclass
class Fate:
    """What happens to one leaf's gradient."""

    optimizers: dict[Value | None, None] = field(default_factory=dict)  # None for a hand-written update
    doubt: str = ""  # why it may be updated out of sight


def fates_after(event: Backward, arrivals: dict[Tensor, Guard], defaults: Defaults) -> dict[Tensor, Fate]:
    """What happens to each leaf's gradient after `event`. `arrivals` has the runs on which each gets one."""
    watch, entry = _Watch(arrivals, defaults), event.at.entry
    following = entry.events[entry.events.index(event) + 1 :]
    for later in chain(event.framework_steps, following):
        if not watch.pending:
            break
        if isinstance(later, _TELLING) and (runs := defaults.of(later.at.guard)):
            watch.see(later, runs)
        elif isinstance(later, Backward):
            watch.forget_the_updated()
        if event.framework_steps and later is event.framework_steps[-1]:
            watch.forget_the_updated()
    unseen = why_a_step_may_be_unseen(entry)
    for leaf, fate in watch.fates.items():
        if leaf in watch.pending or entry.function is None or not entry.complete:
            fate.doubt = fate.doubt or unseen
    return watch.fates


class _Watch:
    def __init__(self, arrivals: dict[Tensor, Guard], defaults: Defaults) -> None:
        self.defaults = defaults
        self.fates = {leaf: Fate() for leaf in arrivals}
        self.pending = dict(arrivals)  # the runs on which the gradient is still there
        self.read: set[Tensor] = set()  # leaves whose `.grad` was read, so that a copy may survive a clear
        self.perhaps_cleared: dict[Tensor, str] = {}

    def forget_the_updated(self) -> None:
        """Stop following gradients that have been applied: later steps belong to the next backward."""
        self.pending = {leaf: runs for leaf, runs in self.pending.items() if not self.fates[leaf].optimizers}

    def see(self, event: Event, runs: Guard) -> None:
        place = event.at.site.place()
        if isinstance(event, Step):
            self._step(event, runs, place)
        elif isinstance(event, Clear):
            self._clear(event, runs, place)
        elif isinstance(event, Escape):
            self._doubt(
                leaves_lent(event), runs, f"The call at {place} is out of sight, and may take a step."
            )
        elif isinstance(event, GradientAccess) and event.leaf is None:
            self._doubt(self.pending, runs, f"The gradient that is used at {place} is unknown.")
        elif isinstance(event, GradientAccess) and event.leaf in self.pending:
            self.read.add(event.leaf)
        elif isinstance(event, Update) and event.leaf in self.read:
            if event.leaf in uses_of([event.written], self.defaults, runs).gradients_of:
                self.fates[event.leaf].optimizers[next(filter(is_optimizer, event.receivers), None)] = None
            else:
                self.fates[event.leaf].doubt = f"The write at {place} may be a step by hand."

    def _doubt(self, leaves: Iterable[Tensor], runs: Guard, why: str) -> None:
        for leaf in leaves:
            if self.pending.get(leaf, FALSE) & runs:
                self.fates[leaf].doubt = self.fates[leaf].doubt or why

    def _step(self, step: Step, runs: Guard, place: str) -> None:
        if step.parameters is None or step.is_partial:
            self._doubt(self.pending, runs, f"Not all that the step at {place} updates is in sight.")
        for leaf, held in (step.parameters or {}).items():
            if not (stepped := self.pending.get(leaf, FALSE) & runs) & self.defaults.of(held):
                continue
            if leaf in self.perhaps_cleared:
                self.fates[leaf].doubt = self.perhaps_cleared[leaf]
            elif not stepped.implies(self.defaults.of(held)):
                self.fates[leaf].doubt = f"What the step at {place} updates depends on unknown values."
            else:
                by_hand = isinstance(step.optimizer, Tensor)
                self.fates[leaf].optimizers[None if by_hand else step.optimizer] = None

    def _clear(self, clear: Clear, runs: Guard, place: str) -> None:
        if clear.parameters is None and not isinstance(clear.owner, Instance):
            why = f"What is cleared at {place}, before the step, is unknown."
            self.perhaps_cleared = dict.fromkeys(self.pending, why) | self.perhaps_cleared
        for leaf, held in (clear.parameters or {}).items():
            if leaf in self.pending:
                self.pending[leaf] &= ~(runs & self.defaults.of(held))
                if not self.pending[leaf]:
                    del self.pending[leaf]
