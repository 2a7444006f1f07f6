"""The events that show code asking for a gradient that autograd has not computed."""

from __future__ import annotations

from dataclasses import dataclass

from gradsight.domain.events import Backward
from gradsight.domain.guards import Guard
from gradsight.domain.tensors import Snapshot, Tensor
from gradsight.domain.trace import Event


@dataclass(eq=False)
class EmptyGradientRead(Event):
    """A `.grad` is read that no backward in sight has filled, on some runs."""

    value: Snapshot
    empty: Guard


@dataclass(eq=False)
class GradientKept(Event):
    """A non-leaf's gradient is made available by `retain_grad()`, a hook or `inputs=`."""

    tensor: Tensor


@dataclass(eq=False)
class GradientAsked(Event):
    """`requires_grad` is turned on for a tensor that is not a parameter."""

    tensor: Tensor
    order: int  # graph nodes with a lower order were made before this


@dataclass(eq=False)
class UnreachedInput(Event):
    """An input of `autograd.grad` is not in the graph of its outputs."""

    backward: Backward
    value: Snapshot
    index: int
