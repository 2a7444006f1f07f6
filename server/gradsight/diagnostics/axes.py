"""Following one axis of a tensor back through its formula. An axis counts from either end."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradsight.diagnostics.formulas import (
    CLAMPS,
    COPIES,
    MATRIX_PRODUCTS,
    MAX_STEPS,
    PRODUCTS,
    QUOTIENTS,
    RESHAPES,
    SWAPS,
    Reader,
    whole_number,
)
from gradsight.domain import shapes
from gradsight.domain.formulas import Formula, Given
from gradsight.domain.shapes import Rest, Shape
from gradsight.domain.symbols import Symbol
from gradsight.libraries.torch.meaning import implicit_axis
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, callee_name

SOFTMAXES = frozenset({"softmax", "log_softmax"})
LAYERS = frozenset("linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d".split())
_BINARY = PRODUCTS | QUOTIENTS | {"add", "sub"}
_KEEP_SHARES = COPIES | CLAMPS | {"log", "exp", "neg", "dropout"}
_ELEMENTWISE = _KEEP_SHARES | set(
    "tanh sigmoid relu leaky_relu gelu elu selu silu softplus masked_fill batch_norm setitem".split()
)


class Axis(NamedTuple):
    tensor: Formula
    position: int

    @property
    def size(self) -> shapes.Dim:
        return shapes.size_at(self.tensor.shape, self.position)


def least_rank(shape: Shape) -> int:
    """The fewest axes that the shape can have, counting the batch axis of a layer's output."""
    return shapes.least_rank(shape) + (shape[:1] == (Rest.BATCHED,))


def order(shape: Shape, one: int, other: int) -> int | None:
    """Below 0 if axis `one` comes first, 0 if they are the same, and None if that depends on the rank."""
    if rank := shapes.rank(shape):
        return one % rank - other % rank
    if (one < 0) == (other < 0):
        return one - other
    front, back = max(one, other), min(one, other)
    return (1 if one < 0 else -1) if least_rank(shape) + back > front else None


def class_axis(shape: Shape) -> int:
    """Axis 1. If the rank is unknown and the shape ends in 1, as after `Linear(n, 1)`, the last axis."""
    is_open = shapes.rank(shape) is None and shapes.least_rank(shape) <= 2
    return -1 if is_open and shape[-1:] == (1,) else 1


def is_implicit(softmax: Formula) -> bool:
    return softmax.get(1, "dim", "axis") is None


def softmax_axis(softmax: Formula) -> int | None:
    return (
        implicit_axis(softmax.shape) if is_implicit(softmax) else whole_number(softmax.get(1, "dim", "axis"))
    )


def _permuted(formula: Formula, axis: int) -> int | None:
    name, shape = formula.operation, formula.shape
    if name == "permute":
        given = formula.get(1, "dims")
        places = given if isinstance(given, tuple) else formula.arguments[1:]
        return (
            whole_number(places[axis]) if -len(places) <= axis < len(places) == shapes.rank(shape) else None
        )
    if name == "T" and shapes.rank(shape) != 2:
        return None
    written = whole_number(formula.get(1, "dim0")), whole_number(formula.get(2, "dim1"))
    one, other = {"t": (0, 1), "T": (0, 1), "mT": (-2, -1)}.get(name, written)
    if one is None or other is None:
        return None
    orders = order(shape, axis, one), order(shape, axis, other)
    return other if orders[0] == 0 else one if orders[1] == 0 else None if None in orders else axis


def _reshaped(source: Shape, result: Shape, axis: int) -> int | None:
    """The same axis before a reshape. It must keep its size, and be last or have unchanged axes before it."""
    size = shapes.size_at(result, axis)
    if not isinstance(size, int | Symbol):
        return None
    if size == 1 and source[-2:] == (1, 1) and shapes.least_rank(result) < shapes.least_rank(source):
        return None  # the sizes cannot tell which of the two axes is left
    if order(result, axis, -1) == 0 and source[-1:] == (size,):
        return -1
    place = axis % len(result) if shapes.rank(result) else axis
    front = result[: place + 1]
    return place if place >= 0 and shapes.rank(front) and source[: place + 1] == front else None


def _indexed(formula: Formula, source: Shape, axis: int) -> int | None:
    """The same axis before indexing. Only a last axis that the index leaves alone is followed."""
    parts = formula.arguments[1:]
    is_short = Given.OTHER_AXES not in parts and len(parts) - parts.count(None) < shapes.least_rank(source)
    is_spared = is_short or parts[-1:] in ((Given.WHOLE_AXIS,), (Given.OTHER_AXES,))
    return (
        _reshaped(source, formula.shape, axis) if is_spared and order(formula.shape, axis, -1) == 0 else None
    )


def _source(reader: Reader, axis: Axis, keeps_shares: bool) -> Axis | None:
    """The same axis one operation earlier.

    With `keeps_shares`, only through operations that leave probabilities or their logarithms recognisable.
    """
    formula, name = axis.tensor, axis.tensor.operation
    operands = reader.operands(formula)
    if not operands:
        return None
    source = operands[0]
    index: int | None = None
    if name in (_KEEP_SHARES if keeps_shares else _ELEMENTWISE):
        index = axis.position
    elif name in _BINARY:
        many = [operand for operand in operands if operand.shape]
        if len(many) == 1 or (many and not keeps_shares):
            source = max(many, key=lambda operand: shapes.least_rank(operand.shape))
            index = axis.position
    elif name in SWAPS or name == "permute":
        index = _permuted(formula, axis.position)
    elif name == "index":
        index = _indexed(formula, source.shape, axis.position)
    elif name in RESHAPES or name in ("squeeze", "unsqueeze"):
        index = _reshaped(source.shape, formula.shape, axis.position)
    elif name in ("cat", "stack") and order(formula.shape, axis.position, -1) == 0:
        joined = whole_number(formula.get(1, "dim", "axis") or 0)
        is_other = joined is not None and order(formula.shape, joined, -1) not in (0, None)
        index = -1 if is_other else None
    return None if index is None else Axis(source, index)


def history(reader: Reader, tensor: object, index: int, keeps_shares: bool) -> Iterator[Axis]:
    """The same axis in each tensor that this one was computed from, the latest first."""
    formula = reader.tensor(tensor)
    axis = Axis(formula, index) if formula else None
    for _ in range(MAX_STEPS):
        if axis is None:
            return
        yield axis
        axis = _source(reader, axis, keeps_shares)


def in_softmax(reader: Reader, tensor: object, index: int) -> Axis | None:
    """The axis as it was in the result of the softmax that these numbers come from."""
    return next(
        (axis for axis in history(reader, tensor, index, True) if axis.tensor.operation in SOFTMAXES), None
    )


def start(reader: Reader, tensor: object, index: int) -> Axis | None:
    return next(reversed(list(history(reader, tensor, index, False))), None)


def written_as_one(reader: Reader, tensor: object, index: int, use: Site) -> Site | None:
    """The code that gives the axis size 1 whatever the options and the batch."""
    origin = start(reader, tensor, index)
    if origin is None or origin.size != 1:
        return None
    formula, name = origin.tensor, origin.tensor.operation
    is_last = order(formula.shape, origin.position, -1) == 0
    if name in LAYERS and (weight := reader.tensor(formula.get(1, "weight"))):
        is_lazy = callee_name(weight.site.node).startswith("Lazy")
        width = argument(weight.site, 0 if is_lazy else 1, "out_features", "out_channels")
        is_width = is_last if name == "linear" else order(formula.shape, origin.position, 1) == 0
        return weight.site if is_width and width is not None and _is_one(width.node) else None
    if name in MATRIX_PRODUCTS:
        return written_as_one(reader, reader.second(formula), -1, use) if is_last else None
    if name == "parameter":
        calls = (node for node in ast.walk(formula.site.node) if isinstance(node, ast.Call))
        return (
            formula.site
            if is_last and any(call.args[1:] and _is_one(call.args[-1]) for call in calls)
            else None
        )
    # General code, such as attention, may be called with a single key. So size 1 counts only if the function
    # that uses the axis also adds it.
    is_near = formula.site.scope is use.scope and order(formula.shape, origin.position, 0) not in (0, None)
    if name in ("view", "reshape"):
        sizes = _written_sizes(formula)
        is_written = len(sizes) == shapes.rank(formula.shape) and _is_one(sizes[origin.position])
        return formula.site if is_near and is_written else None
    added = whole_number(formula.get(1, "dim", "axis")) if name in ("unsqueeze", "sum", "mean") else None
    is_kept = name == "unsqueeze" or formula.get(2, "keepdim", "keepdims") is True
    is_added = added is not None and is_kept and order(formula.shape, added, origin.position) == 0
    return formula.site if is_near and is_added else None


def _written_sizes(reshape: Formula) -> list[ast.expr]:
    given: list[ast.expr] = getattr(reshape.site.node, "args", [])
    sizes = given[-1].elts if given and isinstance(given[-1], ast.Tuple | ast.List) else given
    return [] if any(isinstance(size, ast.Starred) for size in sizes) else sizes


def _is_one(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value == 1
