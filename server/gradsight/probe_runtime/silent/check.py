"""What each check is told of a run."""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..places import Place
from ..tape import Operation, has_values, is_nonzero, walk

if TYPE_CHECKING:
    from ..training import BackwardCall, Training


class Backward(NamedTuple):
    """A backward that filled `.grad`. It holds the graph, so no check may keep it."""

    call: BackwardCall
    nodes: list[Any]
    operations: list[Operation]
    leaves: list[Any]
    keys: set[int]  # the identities of the leaves


class Step(NamedTuple):
    optimizer: Any
    weights: list[Any]
    place: Place | None


class Check:
    is_suspicious = False  # a few more steps would settle something

    def __init__(self, run: Training) -> None:
        self.run = run

    def install(self) -> None:
        """Wraps the parts of torch that it has to see."""

    def after_backward(self, backward: Backward) -> None:
        pass

    def before_step(self, step: Step) -> None:
        pass

    def after_step(self, step: Step) -> None:
        """Called after a step, unless a scaler skipped it."""

    def conclude(self, has_finished: bool) -> None:
        """Called at the end of a run that did not crash, also if the probe stops it."""


def weights_of(optimizer: Any) -> list[Any]:
    return list(chain.from_iterable(group["params"] for group in getattr(optimizer, "param_groups", ())))


def held_by_optimizers(run: Training) -> set[int]:
    return set(map(id, chain.from_iterable(weights_of(optimizer) for optimizer, _ in run.optimizers.items())))


def has_gradient(weight: Any) -> bool:
    """Whether the weight has a gradient that is not all zeros, as far as can be told."""
    return weight.grad is not None and (not has_values(weight.grad) or is_nonzero(weight.grad))


def gradient_size(weight: Any) -> float | None:
    """The sum of |grad|, to notice rescaling. The version would miss a write through `.data`."""
    gradient = weight.grad
    return float(gradient.detach().abs().sum()) if has_values(gradient) else None


def parameters_behind(nodes: Any) -> list[Any]:
    leaves = (node.variable for node in walk(nodes) if hasattr(node, "variable"))
    return [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]
