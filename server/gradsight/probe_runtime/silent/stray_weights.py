"""Weights that get gradients and never move.

A teacher, a critic or a backbone may be left out on purpose. So a fault is sent only if the run shows how the
weights were lost, or a step has nothing to apply. Anything less only confirms a static finding.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any, Iterator

import torch

from .. import batches, places
from ..patching import Function, wrap
from ..places import Place
from ..tape import ByIdentity, is_parameter, operation_of
from ..unseen import unseen
from ..updates import fingerprint
from ..variables import Variables
from .check import (
    Backward,
    Check,
    Step,
    gradient_size,
    has_gradient,
    held_by_optimizers,
    parameters_behind,
    weights_of,
)

if TYPE_CHECKING:
    from ..training import Training

MAX_REPORTS = 8
_OWN_ATTRIBUTES = set(vars(torch.nn.Module()))


class _History:
    """What has happened to one optimizer."""

    def __init__(self, modules: ByIdentity) -> None:
        self.place = places.here(sys._getframe())
        self.older_modules = [reference for reference, _ in modules.entries.values()]
        self.steps = 0
        self.missed: list[tuple[Place | None, set[int]]] = []  # backward calls for other weights only
        self.cleared: list[tuple[Place | None, Place | None]] = []  # (backward, step), cleared in between
        self.network: tuple[str, Place | None] | None = None  # name and place of the network in `missed`
        self.has_applied = False  # whether any step had a gradient
        self.gradient_at: Place | None = None  # the backward that gave it one since its last step
        self.own_backwards: Counter[Place | None] = Counter()  # that reached only its own weights
        self.first: tuple[Any, Any] | None = None  # one weight, and its fingerprint at its first gradient


class StrayWeights(Check):
    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self._bits = ByIdentity()  # fingerprints of unheld parameters at their first gradient
        self._histories = ByIdentity()
        self._loaded = ByIdentity()  # modules that `load_state_dict` has filled
        self._for_nobody: tuple[Place | None, set[int]] | None = None  # a backward that fed no optimizer

    def install(self) -> None:
        def made(original: Function, optimizer: Any, /, *args: Any, **keywords: Any) -> None:
            original(optimizer, *args, **keywords)
            self._histories.set(optimizer, _History(self.run.modules))

        def load(original: Function, module: Any, /, *args: Any, **keywords: Any) -> Any:
            with unseen():
                for part in module.modules():
                    self._loaded.set(part, True)
            return original(module, *args, **keywords)

        wrap(torch.optim.Optimizer, "__init__", made)
        wrap(torch.nn.Module, "load_state_dict", load)

    @property
    def is_suspicious(self) -> bool:  # type: ignore[override]
        return any(
            each.steps and not each.has_applied and each.cleared for _, each in self._histories.items()
        )

    def after_backward(self, backward: Backward) -> None:
        held, place = held_by_optimizers(self.run), backward.call.place
        if not held:
            return
        reached = backward.keys
        leaves = () if reached <= held else backward.leaves
        strays = [leaf for leaf in leaves if id(leaf) not in held and is_parameter(leaf)]
        for weight in strays:
            if self._bits.get(weight) is None and weight.grad is not None:
                self._bits.set(weight, fingerprint(weight))
        self._for_nobody = (place, set(map(id, strays))) if strays and reached.isdisjoint(held) else None
        for optimizer, history in self._histories.items():
            if history.has_applied or reached.isdisjoint(map(id, weights := weights_of(optimizer))):
                continue
            own = [weight for weight in weights if id(weight) in reached]
            if history.gradient_at != place:
                if (weight := next(filter(_has_usable_gradient, own), None)) is not None:
                    history.gradient_at = place
                    history.first = history.first or (weight, fingerprint(weight))
            if history.gradient_at == place:
                history.own_backwards[place] += len(own) == len(reached & held)

    def before_step(self, step: Step) -> None:
        history = self._histories.get(step.optimizer)
        if history is None:
            return
        history.steps += 1
        applies = any(map(has_gradient, step.weights))
        if self._for_nobody and (not applies or self._twin(step.optimizer)):
            history.missed.append(self._for_nobody)
            history.network = history.network or self._network_of(self._for_nobody[1])
        if history.gradient_at and not applies:
            history.cleared.append((history.gradient_at, step.place))
        history.has_applied |= applies

    def after_step(self, step: Step) -> None:
        if history := self._histories.get(step.optimizer):
            # A closure computes the gradients inside the step.
            history.has_applied |= not history.has_applied and any(map(has_gradient, step.weights))
            history.gradient_at = None

    def _network_of(self, keys: set[int]) -> tuple[str, Place | None]:
        """The name and place of the network with these weights. Look now, while its variable exists."""
        variables = Variables(keys)
        owners = {variables.names.get(key, ("",))[0] for key in keys}
        name = owners.pop() if len(owners) == 1 else ""
        return name, self.run.modules.get(variables.modules.get((name,)))

    def _twin(self, optimizer: Any) -> _History | None:
        own = set(map(id, weights_of(optimizer)))
        others = ((other, history) for other, history in self._histories.items() if other is not optimizer)
        return next(
            (each for other, each in others if each.steps and set(map(id, weights_of(other))) == own), None
        )

    def conclude(self, has_finished: bool) -> None:
        held = held_by_optimizers(self.run)
        unmoved = {
            id(weight): weight
            for weight, bits in self._bits.items()
            if id(weight) not in held and bits is not None and bits == fingerprint(weight)
        }
        stepped = [(optimizer, history) for optimizer, history in self._histories.items() if history.steps]
        if unmoved and stepped:
            self.run.losses.evidence("parameter-not-optimized", *(history.place for _, history in stepped))
            if not sum(self._report_wrong_network(*each, unmoved) for each in stepped):
                self._report_lost(stepped, unmoved, held)
        # A program may rightly refuse the gradients of made-up data.
        for _, history in () if batches.stood_in else self._histories.items():
            self._report_unused_gradients(history, has_finished)

    def _report_wrong_network(self, optimizer: Any, history: _History, unmoved: dict[int, Any]) -> bool:
        if len(history.missed) < history.steps or not all(
            keys <= unmoved.keys() for _, keys in history.missed
        ):
            return False
        (name, made), twin = history.network or ("", None), self._twin(optimizer)
        links = {"backward": history.missed[0][0], "twin": twin and twin.place, "network": made}
        places.send_fault("wrong-network", [history.place], "", links, name=name)
        self.run.checks.idle_weights.excuse(weights_of(optimizer))
        return True

    def _report_unused_gradients(self, history: _History, has_finished: bool) -> None:
        if history.has_applied or history.first is None or history.first[1] != fingerprint(history.first[0]):
            return
        if history.steps > 1 and len(history.cleared) == history.steps:
            backward, step = history.cleared[0]
            places.send_fault("cleared", [step], "", {"backward": backward})
        elif has_finished and not history.steps and history.own_backwards:
            ((backward, count),) = history.own_backwards.most_common(1)
            # The gradients of an accumulation that is not over yet would still be there.
            if count > 2 and backward in self.run.discarded:
                places.send_fault("never-stepped", [backward], "", {"optimizer": history.place})

    def _report_lost(
        self, stepped: list[tuple[Any, _History]], unmoved: dict[int, Any], held: set[int]
    ) -> None:
        modules = [module for module, _ in self.run.modules.items() if "_parameters" in vars(module)]
        registered = {id(weight) for module in modules for weight in module._parameters.values()}
        holders = {id(weight): history for optimizer, history in stepped for weight in weights_of(optimizer)}
        order, reports = {id(module): number for number, module in enumerate(modules)}, 0
        for owner in modules:
            weights = [weight for weight in torch.nn.Module.parameters(owner) if weight.requires_grad]
            history = next((holders[id(weight)] for weight in weights if id(weight) in holders), None)
            if history is None or not owner.training:
                continue
            if all(id(weight) in held for weight in weights):
                found = list(self._unregistered(owner, unmoved, registered, order))
            else:
                found = list(self._made_late(owner, history, unmoved, held))
            for cause, attribute, place, has_modules in found:
                if reports < MAX_REPORTS:
                    reports += 1
                    facts = {"cause": cause, "attribute": attribute, "has_modules": has_modules}
                    at = [place, _constructor(owner), self.run.modules.get(owner)]
                    places.send_fault("stray-weight", at, "", {"optimizer": history.place}, **facts)

    def _unregistered(
        self, owner: Any, unmoved: dict[int, Any], registered: set[int], order: dict[int, int]
    ) -> Iterator[tuple[str, str, Place | None, bool]]:
        for attribute, value in list(vars(owner).items()):
            if attribute in _OWN_ATTRIBUTES:
                continue
            if isinstance(value, torch.Tensor) and value.grad_fn is not None:
                behind = set(map(id, parameters_behind([value.grad_fn])))
                if behind and behind <= unmoved.keys() and behind.isdisjoint(registered):
                    made = operation_of(value.grad_fn)
                    yield "computed", attribute, made.place if made else None, False
            elif type(value) in (list, tuple, dict):
                parts = list(value.values() if isinstance(value, dict) else value)
                # A plain list is also used to hide a teacher on purpose. Skip layers that are passed in,
                # loaded or in `eval()`.
                layers = [
                    part
                    for part in parts
                    if order.get(id(part), -1) > order[id(owner)]
                    and part.training
                    and not self._loaded.get(part)
                    if any(id(weight) in unmoved for weight in torch.nn.Module.parameters(part))
                ]
                if layers and not self._is_part_of_a_module(layers[0]):
                    yield "container", attribute, self.run.modules.get(layers[0]), True
                elif any(id(part) in unmoved and id(part) not in registered for part in parts):
                    yield "container", attribute, None, False

    def _is_part_of_a_module(self, layer: Any) -> bool:
        children = (vars(module).get("_modules", {}).values() for module, _ in self.run.modules.items())
        return any(child is layer for each in children for child in each)

    def _made_late(
        self, owner: Any, history: _History, unmoved: dict[int, Any], held: set[int]
    ) -> Iterator[tuple[str, str, Place | None, bool]]:
        """Layers added after the optimizer was made, if it got all the weights that the module had then."""
        older = {id(reference()) for reference in history.older_modules}
        parts = [part for part in torch.nn.Module.modules(owner) if id(part) in older]
        own = (weight for part in parts for weight in part._parameters.values() if weight is not None)
        if id(owner) not in older or any(weight.requires_grad and id(weight) not in held for weight in own):
            return
        for attribute, part in owner._modules.items():
            place = self.run.modules.get(part)  # None for a copy, such as a target network
            if place and id(part) not in older and part.training and not self._loaded.get(part):
                if any(id(weight) in unmoved for weight in torch.nn.Module.parameters(part)):
                    yield "late", attribute, place, True


def _has_usable_gradient(weight: Any) -> bool:
    """Whether the gradient is finite and not zero. A non-finite one is cleared for good reason."""
    return 0 < (gradient_size(weight) or 0) < math.inf


def _constructor(module: Any) -> Place | None:
    return places.of_function(type(module).__init__)
