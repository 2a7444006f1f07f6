"""Dropout and batch norm in the wrong mode, and graphs that an evaluation records."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import torch

from .. import places
from ..patching import Function, wrap
from ..places import Place
from ..tape import ByIdentity, Operation, operation_of
from ..unseen import unseen
from .check import Check, Step

if TYPE_CHECKING:
    from ..training import Training


class _Evaluation:
    """The time from an `eval()` on."""

    def __init__(self, place: Place | None) -> None:
        self.place = place
        self.validated: set[int] = set()  # the layers that have run without a graph


class TrainModes(Check):
    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self.evaluated = ByIdentity()  # the modules on which the program called `eval()`, and not `train()`
        self._trained = ByIdentity()  # the layers that a backward has passed in training mode
        self._passed: dict[int, tuple[bool, Place | None]] = {}  # since the last step: (was training, place)
        self._graphs: dict[Place | None, tuple[Operation, list[Place]]] = {}  # made while one is in `eval()`
        self._is_switching = False

    def install(self) -> None:
        def train(original: Function, module: Any, /, mode: bool = True) -> Any:
            if self._is_switching:
                return original(module, mode)
            self._is_switching = True
            try:
                return original(module, mode)
            finally:
                self._is_switching = False
                if mode:
                    self.evaluated.entries.pop(id(module), None)
                else:
                    self.evaluated.set(module, _Evaluation(places.here(sys._getframe())))

        def call(layer: Any, /, *args: Any, **keywords: Any) -> Any:
            # Looked up each time, since `torch.fx` replaces it.
            result, has_graph = torch.nn.Module.__call__(layer, *args, **keywords), torch.is_grad_enabled()
            if not (has_graph and layer.training and self._trained.get(layer) and not self.evaluated.entries):
                with unseen():
                    self._note(layer, result, has_graph)
            return result

        wrap(torch.nn.Module, "train", train)
        # TorchScript reads the source of `forward`, so the call around it is wrapped.
        for kind in (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm):
            kind.__call__ = call  # type: ignore[method-assign]

    def _note(self, layer: Any, result: Any, has_graph: bool) -> None:
        if not _kind(layer) or not isinstance(result, torch.Tensor):
            return
        if operation := operation_of(result.grad_fn):
            place = None if layer.training else _outermost_call()
            operation.when_trained += (functools.partial(self._pass, layer, layer.training, place),)
        elif layer.training and not has_graph:
            self.run.losses.evidence("wrong-train-mode", *places.stack(sys._getframe()))
        elif not has_graph:
            for _, evaluation in self.evaluated.items():
                evaluation.validated.add(id(layer))

    def _pass(self, layer: Any, is_training: bool, place: Place | None) -> None:
        if is_training:
            self._trained.set(layer, True)
        if is_training or id(layer) not in self._passed:
            self._passed[id(layer)] = is_training, place

    def follow(self, operation: Operation, keywords: Any, result: torch.Tensor) -> None:
        if operation.place not in self._graphs and result.requires_grad:
            self._graphs[operation.place] = operation, places.stack(sys._getframe())
        if keywords and keywords.get("training") is True and "dropout" in operation.name:
            callers = (frame.f_locals.get("self") for frame in places.frames() if places.is_users(frame))
            if getattr(next(callers, None), "__dict__", {}).get("training") is False:
                self.run.losses.evidence("wrong-train-mode", operation.place)

    def before_step(self, step: Step) -> None:
        stepped = {id(weight) for weight in step.weights if weight.grad is not None}
        for module, evaluation in self.evaluated.items() if stepped and self._passed else ():
            parts = list(torch.nn.Module.modules(module))
            layers = [part for part in parts if _kind(part) and id(part) in self._passed]
            # A part that is frozen, or another network that the gradient only passes through, is fine.
            is_whole = stepped <= set(map(id, torch.nn.Module.parameters(module)))
            if not (layers and is_whole) or any(part.training for part in parts):
                continue
            if any(self._passed[id(layer)][0] for layer in layers):
                continue
            self.run.losses.evidence("wrong-train-mode", evaluation.place)
            lapsed = [each for each in layers if self._trained.get(each) and id(each) in evaluation.validated]
            if lapsed and self.run.losses.is_new("left in eval", evaluation.place):
                links = {"layer": self.run.modules.get(lapsed[0]), "use": self._passed[id(lapsed[0])][1]}
                kinds = sorted(set(map(_kind, lapsed)), reverse=True)
                places.send_fault("left-in-eval", [evaluation.place], "", links, layers=kinds)

    def after_step(self, step: Step) -> None:
        self._passed = {}

    def conclude(self, has_finished: bool) -> None:
        for operation, stack in self._graphs.values():
            if not operation.is_reached:
                self.run.losses.evidence("missing-no-grad", *stack)


def _kind(layer: Any) -> str:
    """The kind of a layer whose behaviour depends on the mode. Empty for any other."""
    if isinstance(layer, torch.nn.modules.dropout._DropoutNd):
        return "dropout" if layer.p > 0 else ""
    is_norm = isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and layer.track_running_stats
    return "batch norm" if is_norm else ""


def _outermost_call() -> Place | None:
    """The place of the outermost running module call."""
    calls = [frame for frame in places.frames() if frame.f_code.co_name == "_call_impl"]
    return places.here(calls[-1] if calls else sys._getframe())
