"""Which backward calls are measured, and the report of each."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from typing import Any, Iterator

import torch

from . import channel
from .measurement import Measurement
from .patching import Function, wrap
from .places import Place
from .sources import Sources
from .tape import CHANGED, HOOKED, ByIdentity, has_values
from .unseen import unseen
from .updates import Updates
from .variables import Variables

MAX_PLACES = 16
MAX_SECONDS = 10.0  # for the terms' own gradients, in the whole run


class Flows:
    def __init__(self, modules: ByIdentity, optimizers: ByIdentity) -> None:
        self.sources = Sources()
        self._modules, self._optimizers = modules, optimizers
        self.optimizer_places = ByIdentity()
        self._changed_leaves = ByIdentity()  # for each leaf with a hook: its marks, like a node's metadata
        self._updates: dict[tuple[Place, ...], Updates] = {}  # by the stack of the backward
        self._measurement: Measurement | None = None
        self._seconds = MAX_SECONDS
        self._stepping: Any = None  # the optimizer that stepped last

    def watch_scalers(self) -> None:
        def step(original: Function, scaler: Any, /, optimizer: Any, *args: Any, **keywords: Any) -> Any:
            self._stepping = None
            self.before_step(optimizer)
            result = original(scaler, optimizer, *args, **keywords)
            if self._stepping is None:  # the scaler skipped the step; still count the gradient as used
                self.after_step(optimizer)
            return result

        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        wrap(scaler, "step", step)

    def watched_hook(self, tensor: torch.Tensor, hook: Function, place: Place | None) -> Function:
        """Note if a hook changes the gradient. Per-term gradients skip hooks, so they would be wrong."""
        node: Any = tensor.grad_fn
        if node is None and self._changed_leaves.get(tensor) is None:
            self._changed_leaves.set(tensor, {})
        marks = self._changed_leaves.get(tensor) if node is None else node.metadata
        marks[HOOKED] = True

        @functools.wraps(hook)
        def watched(gradient: Any) -> Any:
            version = getattr(gradient, "_version", 0)
            result = hook(gradient)
            if (result is not None and result is not gradient) or getattr(gradient, "_version", 0) != version:
                marks[CHANGED] = place
            return result

        return watched

    @contextlib.contextmanager
    def backward(self, call: Any, is_in_step: bool, damaged: list[Any]) -> Iterator[None]:
        """Measure the real backward that runs inside the block. One that fails is not reported."""
        with unseen():
            if not is_in_step:  # a closure clears the gradient that its step has already used
                self._each(Updates.before_backward, self._held())
            if self._is_wanted(call):
                self._start(call)
        measurement, has_worked = self._measurement, False
        try:
            yield
            has_worked = not damaged
        finally:
            self._measurement = None
            if measurement is not None:
                with unseen():
                    measurement.close()
                    if has_worked:
                        self._report(call, measurement)
                    if not has_worked or measurement.has_overflowed:  # measure the next backward here instead
                        del self._updates[tuple(call.stack)]

    def inner_backward(self, roots: list[Any]) -> None:
        if self._measurement is not None:
            with unseen():
                self._measurement.listen_inside(roots)

    def note_read(self, leaf: Any) -> None:
        for updates in self._updates.values():
            updates.note_read(leaf)

    def before_step(self, optimizer: Any) -> None:
        with unseen():
            self._each(Updates.before_step, _weights(optimizer))

    def after_step(self, optimizer: Any) -> None:
        self._stepping = optimizer
        with unseen():
            self._each(Updates.after_step, _weights(optimizer), id(optimizer))

    def conclude(self, has_finished: bool) -> None:
        with unseen():
            self._each(Updates.conclude, self._held(), has_finished)

    def _each(self, action: Function, *args: Any) -> None:
        for updates in list(self._updates.values()):
            action(updates, *args)
            if self._measurement is None:  # during a measurement, the flow must be sent first
                updates.send()

    def _held(self) -> set[int]:
        return {key for optimizer, _ in self._optimizers.items() for key in _weights(optimizer)}

    def _is_wanted(self, call: Any) -> bool:
        if call.function == "grad" or tuple(call.stack) in self._updates or not call.roots:
            return False
        if len(self._updates) >= MAX_PLACES:
            channel.note(f"The flow was measured at the first {MAX_PLACES} places only.")
            return False
        return all(
            has_values(root)
            and root.requires_grad
            and (root.numel() == 1 if given is None else has_values(given) and given.shape == root.shape)
            for root, given in zip(call.roots, call.gradients)
        )

    def _start(self, call: Any) -> None:
        updates, start = Updates(_identity(call)), time.monotonic()
        self._measurement = Measurement(call.roots, call.gradients, updates, start + self._seconds)
        self._seconds -= time.monotonic() - start
        self._updates[tuple(call.stack)] = updates
        self._measurement.listen()

    def _report(self, call: Any, measurement: Measurement) -> None:
        measurement.add_stopped(self.sources, ("inputs=", call.place) if call.has_inputs else None)
        facts = measurement.as_json(self._changed_leaves)
        variables = Variables(set(measurement.leaves))
        if not all(key in variables.names for key in measurement.leaves):
            variables.add_unnamed([module for module, _ in self._modules.items()])
        for key, row in zip(measurement.leaves, facts["leaves"]):
            row["name"] = variables.names.get(key, ())
        used = {row["name"][0] for row in facts["leaves"] if row["name"]}
        facts["modules"] = [
            (name, self._modules.get(module)) for name, module in variables.modules.items() if name[0] in used
        ]
        facts["unused"] = [
            name
            for key, name in variables.parameters.items()
            if name[0] in used and key not in measurement.leaves
        ]
        facts["optimizers"] = [
            (id(optimizer), "".join(variables.names.get(id(optimizer), type(optimizer).__name__)), place)
            for optimizer, place in self.optimizer_places.items()
        ]
        channel.send(
            "flow", flow=_identity(call), stack=call.stack, is_argument=call.has_loss_as_argument, **facts
        )
        self._each(Updates.send)


def _identity(call: Any) -> str:
    return f"{os.getpid()} {call.stack}"


def _weights(optimizer: Any) -> list[int]:
    return [id(weight) for group in optimizer.param_groups for weight in group["params"]]
