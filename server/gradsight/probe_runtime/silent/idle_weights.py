"""Trainable weights that get no gradient, and why."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Any, Iterable, Iterator

import torch

from .. import batches, places
from ..patching import Function, wrap
from ..places import Place
from ..tape import tensors_in
from ..unseen import unseen
from ..updates import fingerprint
from .check import Backward, Check, Step

if TYPE_CHECKING:
    from ..training import Training

_DDP_ERROR = "Expected to have finished reduction in the prior iteration"
MAX_REPORTS = 20
_SAMPLED = 4


class IdleWeights(Check):
    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self._expected: dict[int, tuple[Any, Place | None]] = {}  # each with a step that passed over it
        self._served: set[int] = set()  # they have had a gradient, or another fault explains them
        self._latest: set[int] = set()  # that the last backward reached
        self._backward: Place | None = None
        self._checkpoints: dict[Place | None, set[int]] = {}  # weights run by each checkpoint without a graph
        self._optimizer: Any = None  # where the first optimizer that stepped was made
        self._steps = 0
        self._first: list[tuple[Any, Any]] = []  # a few weights of a step without gradients, fingerprinted

    def install(self) -> None:
        def call(original: Function, wrapper: Any, /, *args: Any, **keywords: Any) -> Any:
            try:
                return original(wrapper, *args, **keywords)
            except RuntimeError as error:
                if _DDP_ERROR in str(error):
                    with unseen():
                        self._report_awaited(wrapper, str(error))
                raise

        wrap(torch.nn.parallel.DistributedDataParallel, "forward", call)

    @contextlib.contextmanager
    def checkpoint(self, args: Any) -> Iterator[None]:
        """Wraps a reentrant checkpoint, which builds no graph unless an input requires grad."""
        with torch._C.DisableTorchFunction():
            is_cut = torch.is_grad_enabled() and not any(tensor.requires_grad for tensor in tensors_in(args))
        if not is_cut:
            yield
            return
        inside = self._checkpoints.setdefault(places.here(sys._getframe()), set())

        def note(module: Any, *_: Any) -> None:
            inside.update(map(id, torch.nn.Module.parameters(module)))

        if isinstance(owner := getattr(args[0], "__self__", None), torch.nn.Module):
            inside.update(map(id, owner._parameters.values()))
        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            yield

    def expect(self, weights: Iterable[Any], step: Place | None = None) -> None:
        self._expected.update({id(weight): (weight, step) for weight in weights if weight.requires_grad})

    def excuse(self, weights: Iterable[Any]) -> None:
        self._served.update(map(id, weights))

    def is_idle(self, key: int) -> bool:
        return key in self._expected and key not in self._served and self._expected[key][0].grad is None

    @property
    def is_suspicious(self) -> bool:  # type: ignore[override]
        """No weight has a gradient yet. Wait, as the first batches may have nothing to learn from."""
        return bool(self._backward and self._expected) and self._served.isdisjoint(self._expected)

    def after_backward(self, backward: Backward) -> None:
        self._latest, self._backward = backward.keys, backward.call.place
        self._served |= self._latest

    def before_step(self, step: Step) -> None:
        self.excuse(weight for weight in step.weights if weight.grad is not None)
        if not self._first and self._served.isdisjoint(map(id, step.weights)):
            self._first = [(weight, fingerprint(weight)) for weight in step.weights[:_SAMPLED]]

    def after_step(self, step: Step) -> None:
        self.before_step(step)
        self.expect(step.weights, step.place)
        self._steps += 1
        self._optimizer = self._optimizer or self.run.optimizer_places.get(step.optimizer)

    def report(self) -> None:
        """Report idle weights. It runs after the other checks, whose faults may explain them."""
        idle = set(filter(self.is_idle, self._expected))
        for place, inside in self._checkpoints.items():
            if idle & inside:
                places.send_fault("cut-by-checkpoint", [place], "", {"optimizer": self._optimizer})
        idle = idle.difference(*self._checkpoints.values())
        if idle and len(idle) == len(self._expected):
            # An optimizer may take its gradients from elsewhere than `.grad`, or need none.
            have_moved = any(bits != fingerprint(weight) for weight, bits in self._first)
            if self._steps > 1 and self._backward and not have_moved and not batches.stood_in:
                links = {"backward": self._backward, "step": next(iter(self._expected.values()))[1]}
                places.send_fault("idle-optimizer", [self._optimizer], "", links)
            return
        names = self.run.names() if idle else {}
        by_place: dict[tuple[Any, Any], list[str]] = {}
        for key, (_, step) in self._expected.items():
            if key in idle and key in names:
                by_place.setdefault((names[key][1], step), []).append(names[key][0])
        for (place, step), listed in list(by_place.items())[:MAX_REPORTS]:
            places.send_fault("no-gradient", [place, step], "", {"step": step}, names=listed)

    def _report_awaited(self, wrapper: Any, error: str) -> None:
        """DDP's error names no layer, so name the first one that the last backward did not reach."""

        def unused(owner: Any) -> Iterator[tuple[str, list[Place | None]]]:
            for name, weight in owner._parameters.items():
                if weight is not None and weight.requires_grad and id(weight) not in self._latest:
                    yield name, [places.of_function(type(owner).__init__), self.run.modules.get(owner)]
            for name, part in owner.named_children():
                weights = {id(weight) for weight in part.parameters() if weight.requires_grad}
                if weights and weights.isdisjoint(self._latest):
                    yield name, [self.run.modules.get(part), places.of_function(type(owner).__init__)]
                else:
                    yield from unused(part)

        if self._latest and not self.run.has_nested_backward:
            if found := next(unused(wrapper.module), None):
                links = {"wrapper": self.run.modules.get(wrapper)}
                places.send_fault("awaited-layer", found[1], error, links, attribute=found[0])
