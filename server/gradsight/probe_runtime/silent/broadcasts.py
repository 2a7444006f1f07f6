"""A column and a vector that broadcast to all their pairs, in a loss that is written by hand.

The result is followed forwards. Only one that goes straight into the mean of all its elements is a fault:
a mask, a kernel, a hinge or a sum over one axis shows that the pairs are meant.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import places
from ..losses import mismatch
from ..places import Place
from ..tape import ByIdentity, Operation, parents, tensors_in
from .check import Check

if TYPE_CHECKING:
    from ..training import Training

_SUMS = {"add", "sub", "__rsub__", "__radd__", "__add__", "__sub__"}
_PRODUCTS = {"mul", "div", "true_divide", "__mul__", "__rmul__", "__truediv__", "__rdiv__", "__rtruediv__"}
_DISTANCES = {"pow", "__pow__", "square", "abs", "__abs__"}
_LINEAR = {"neg", "__neg__", "detach", "float", "to", "clone"}
_ELEMENTWISE = _SUMS | _PRODUCTS | _DISTANCES | _LINEAR | {"min", "minimum"}
_NEW_AXES = ("Unsqueeze", "View", "Reshape", "UnsafeView")
_LEAST_SAMPLES = 3  # a smaller batch too often equals the number of classes or coordinates


class _Pairs(NamedTuple):
    place: Place | None
    facts: dict[str, Any]
    is_harmful: bool  # false for a plain sum, whose mean over all pairs is still right
    may_be_meant: bool


class Broadcasts(Check):
    ARITHMETIC = _SUMS | _PRODUCTS

    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self.marked = ByIdentity()

    def follow(self, operation: Operation, args: Any, keywords: Any, result: torch.Tensor) -> None:
        if self.marked.entries and (pairs := next(filter(None, map(self.marked.get, args[:2])), None)):
            self._pass_on(pairs, operation, args, result)
        elif len(args) == 2 and isinstance(args[1], torch.Tensor) and operation.name in self.ARITHMETIC:
            if isinstance(args[0], torch.Tensor) and args[0].dim() != args[1].dim():
                self._start(operation, args[0], args[1], result)

    def _start(self, operation: Operation, left: Any, right: Any, result: torch.Tensor) -> None:
        column, vector = (left, right) if left.dim() > right.dim() else (right, left)
        if (
            not vector.dim()
            or left.is_nested
            or right.is_nested
            or not _is_column(column.shape, vector.shape)
        ):
            return
        is_difference = "sub" in operation.name
        if vector.shape[0] < _LEAST_SAMPLES - is_difference or isinstance(vector, torch.nn.Parameter):
            return
        if left.requires_grad and right.requires_grad:
            return  # scores against scores, as in a ranking loss
        is_predicted = result.requires_grad or bool(self.run.origins.get(left)) != bool(
            self.run.origins.get(right)
        )
        if is_predicted:
            is_product = operation.name in _PRODUCTS
            facts = {**mismatch(left, right), "is_product": is_product}
            self.marked.set(result, _Pairs(operation.place, facts, is_product, _has_new_axis(column)))

    def _pass_on(self, pairs: _Pairs, operation: Operation, args: Any, result: torch.Tensor) -> None:
        name, shape = operation.name, pairs.facts["result"]
        if name in ("mean", "sum") and result.numel() == 1:
            if pairs.is_harmful and result.requires_grad:
                operation.when_trained += (functools.partial(self._report, pairs),)
            return
        if name not in _ELEMENTWISE or list(result.shape) != shape:
            return
        tensors = [tensor for tensor in tensors_in(args) if tensor.numel() > 1]
        if any(self.marked.get(tensor) is None and list(tensor.shape) == shape for tensor in tensors):
            return
        is_harmful = name in _DISTANCES or (name in _PRODUCTS and len(tensors) > 1)
        self.marked.set(result, pairs._replace(is_harmful=pairs.is_harmful or is_harmful))

    def _report(self, pairs: _Pairs) -> None:
        if pairs.may_be_meant:
            self.run.losses.evidence("loss-broadcast", pairs.place)
        elif self.run.losses.is_new("broadcast", pairs.place):
            places.send_fault("broadcast", [pairs.place], is_direct=True, **pairs.facts)


def _is_column(column: Any, vector: Any) -> bool:
    """`(N, 1)` or `(N, 1, 1, 1)` against `(N,)`, and `(N, 1, H, W)` against `(N, H, W)`."""
    if column[0] != vector[0] or 1 not in column:
        return False
    if len(vector) == 1:
        return all(size == 1 for size in column[1:])
    axes = (axis for axis in (1, len(column) - 1) if column[axis] == 1)
    return any((*column[:axis], *column[axis + 1 :]) == tuple(vector) for axis in axes)


def _has_new_axis(column: torch.Tensor) -> bool:
    """Whether the axis was added on purpose, as in `a[:, None] - b`, which asks for all pairs."""
    node: Any = column.grad_fn
    if node is None:
        return column._base is not None and column._base.shape[1:] != column.shape[1:]
    if node.name().startswith(_NEW_AXES):
        return True
    for _ in range(4):  # a scale or a cast may follow it
        if len(before := parents(node)) != 1:
            return False
        if (node := before[0]).name().startswith("Unsqueeze"):
            return True
    return False
