"""Shapes with known, symbolic and unknown sizes, and at most one stretch of unknown length."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from gradsight.domain.symbols import Symbol


class _Mark(enum.Enum):
    __hash__ = object.__hash__  # Enum's own hash runs Python code, and is too slow here


class Rest(_Mark):
    """Any number of unknown dimensions, none included."""

    PLAIN = enum.auto()
    BATCHED = enum.auto()  # its first axis, if any, is the batch axis
    LONE = enum.auto()  # it comes from a batch of one, so its first axis may well have size one


class Batch(_Mark):
    """Sizes about which only their kind is known."""

    SIZE = enum.auto()  # of a batch
    MASKED = enum.auto()  # as many as a mask selects, which may well be one
    MASKED_SAMPLES = enum.auto()  # how many samples a mask selects for a loss, usually many
    LONE = enum.auto()  # it was computed from a batch of one, and may well be one


Dim = int | Symbol | Batch | Rest | None
Shape = tuple[Dim, ...]

MAX_RANK = 16
SCALAR: Shape = ()
ANY: Shape = (Rest.PLAIN,)
ANY_BATCH: Shape = (Rest.BATCHED,)

_RESTS = frozenset(Rest)
_MANY = frozenset({Batch.SIZE, Batch.MASKED_SAMPLES})
_LONE = frozenset({1, Rest.LONE, Batch.LONE})


def rest_index(shape: Shape) -> int | None:
    for dim in shape:
        if type(dim) is Rest:
            return shape.index(dim)
    return None


def rank(shape: Shape) -> int | None:
    return len(shape) if _RESTS.isdisjoint(shape) else None


def least_rank(shape: Shape) -> int:
    return len(shape) if _RESTS.isdisjoint(shape) else len(shape) - 1


def is_blank(shape: Shape) -> bool:
    """Whether nothing is known of the shape: it may even be a scalar."""
    return len(shape) == 1 and type(shape[0]) is Rest


def count(shape: Shape) -> int | None:
    total = 1
    for dim in shape:
        if not isinstance(dim, int):
            return None
        total *= dim
    return total


def is_many(dim: Dim) -> bool:
    """Whether the size is above one in ordinary use."""
    if type(dim) is Symbol:
        return dim.many or is_surely_many(dim) or (type(dim.default) is int and dim.default > 1)
    return dim > 1 if type(dim) is int else dim in _MANY


def is_surely_many(dim: Dim) -> bool:
    if isinstance(dim, Symbol):
        return dim.least is not None and dim.least > 1
    return isinstance(dim, int) and dim > 1


def has_many(shape: Shape) -> bool:
    return any(map(is_many, shape))


def is_single(shape: Shape) -> bool:
    return shape.count(1) == len(shape)


def is_lone(shape: Shape) -> bool:
    """Whether it is, or comes from, a batch of one."""
    first = shape[0] if shape else None
    if isinstance(first, Symbol):
        return first.default == 1
    if first is Rest.PLAIN:
        return len(shape) > 2 and shape[1] == 1
    return first in _LONE


def from_lone(shape: Shape) -> Shape:
    """`shape` for a result that was computed from a batch of one."""
    if shape[:1] == ANY:
        return (Rest.LONE, *shape[1:])
    return (Batch.LONE, *shape[1:]) if shape[:1] == (None,) else shape


def per_sample(shape: Shape) -> Shape:
    """The shape of one value per sample. An unknown first size is taken to be a batch size."""
    if has_many(shape) or not least_rank(shape):
        return shape
    first, *others = with_ends(shape, 1, 0)
    is_open = first is None or (isinstance(first, Symbol) and not first.has_default)
    # In `(…, 1)` the last axis may be the only one, so no batch axis is added.
    return (Batch.SIZE, *others) if is_open and shape[:2] != (Rest.PLAIN, 1) else shape


def product(dims: Iterable[Dim]) -> Dim:
    """The size of one dimension that holds all of `dims`."""
    factors = [dim for dim in dims if dim != 1]
    if (total := count(tuple(factors))) is not None:
        return total
    if len(factors) == 1 and not isinstance(factors[0], Rest):
        return factors[0]
    return Batch.SIZE if has_many(tuple(factors)) else None


def tidy(dims: Sequence[Dim]) -> Shape:
    """Merge several stretches of unknown length, and all between them, into one."""
    if len(dims) < 2 or _RESTS.isdisjoint(dims):
        return tuple(dims)
    rests = [index for index, dim in enumerate(dims) if type(dim) is Rest]
    return (*dims[: rests[0] + 1], *dims[rests[-1] + 1 :])


def _first_size(shape: Shape) -> Dim:
    """The size of the first axis, for a shape that starts with `Rest` and is known to have an axis there."""
    return Batch.SIZE if shape[0] is Rest.BATCHED else Batch.LONE if is_lone(shape) else None


def with_ends(shape: Shape, leading: int, trailing: int) -> Shape:
    """The shape with that many axes spelled out at each end, where the two ends do not overlap."""
    rest = rest_index(shape)
    if rest is None:
        return shape
    if leading <= rest and trailing < len(shape) - rest:
        return shape
    head, tail = shape[:rest], shape[rest + 1 :]
    before, after = max(leading - len(head), 0), max(trailing - len(tail), 0)
    # Known axes at one end may be the very axes that are spelled out at the other, so forget them.
    head = head[: max(len(head) - after, leading)] + (None,) * before
    tail = (None,) * after + tail[max(min(before, len(tail) - trailing), 0) :]
    if head:
        return (head[0] if rest else _first_size(shape), *head[1:], Rest.PLAIN, *tail)
    if not rest:
        return (shape[0], *tail)
    return (Rest.BATCHED if is_many(shape[0]) else Rest.LONE if is_lone(shape) else Rest.PLAIN, *tail)


def expose(shape: Shape, axes: Sequence[int], are_apart: bool = False) -> tuple[Shape, list[int]] | None:
    """The shape with `axes` spelled out, and their indices in it. None if they cannot be placed.

    With `are_apart`, the axes that count from the end lie after all that count from the start.
    """
    if not axes or (highest := max(axes)) > MAX_RANK or (lowest := min(axes)) < -MAX_RANK:
        return None
    leading, trailing = highest + 1 if highest >= 0 else 0, -lowest if lowest < 0 else 0
    spelled = with_ends(shape, leading, trailing)
    if max(leading, trailing) > len(spelled) or (
        spelled is not shape and leading and trailing and not are_apart
    ):
        return None
    return spelled, [axis % len(spelled) for axis in axes]


def _locate(shape: Shape, axis: int) -> tuple[Shape, int] | None:
    """As `expose`, for one axis."""
    if abs(axis) > MAX_RANK:
        return None
    leading, trailing = (axis + 1, 0) if axis >= 0 else (0, -axis)
    if not _RESTS.isdisjoint(shape):
        shape = with_ends(shape, leading, trailing)
    return (shape, axis % len(shape)) if leading + trailing <= len(shape) else None


def size_at(shape: Shape, axis: int) -> Dim:
    found = _locate(shape, axis)
    return found[0][found[1]] if found else None


def replace(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """The shape with `dims` in the place of `axis`."""
    if (found := _locate(shape, axis)) is None:
        return ANY
    shape, index = found
    return shape[:index] + dims + shape[index + 1 :]


def insert(shape: Shape, axis: int, dim: Dim) -> Shape:
    if axis in (0, -1):
        return (dim, *shape) if axis == 0 else (*shape, dim)
    if (found := _locate(shape, axis - 1 if axis > 0 else axis + 1)) is None:
        return ANY
    shape, neighbour = found
    index = neighbour + 1 if axis > 0 else neighbour
    return (*shape[:index], dim, *shape[index:])


def reduce(shape: Shape, axes: Sequence[int], keep: bool) -> Shape:
    exposed = expose(shape, axes, are_apart=True)
    if exposed is None:
        return ANY if shape else SCALAR
    shape, indices = exposed
    if keep:
        return tuple(1 if index in indices else dim for index, dim in enumerate(shape))
    return tuple(dim for index, dim in enumerate(shape) if index not in indices)


def with_last(shape: Shape, dim: Dim) -> Shape:
    """The shape after a layer that acts on the last dimension."""
    if not shape or not isinstance(shape[-1], Rest):
        return (*shape[:-1], dim)
    # `Rest` may be empty, so the layer may replace the last known axis. A batch axis is taken to stay.
    return (*shape, dim) if len(shape) <= 2 and shape[0] is not None else (*shape[:-2], Rest.PLAIN, dim)


def with_rank(shape: Shape, wanted: int) -> Shape:
    rest = rest_index(shape)
    if rest is None:
        return shape
    missing: list[Dim] = [None] * (wanted - len(shape) + 1)
    if missing and rest == 0:
        missing[0] = _first_size(shape)
    return (*shape[:rest], *missing, *shape[rest + 1 :])


def broadcast(left: Shape, right: Shape) -> Shape:
    if left == right or not right:
        return left
    if not left:
        return right
    left_rest, right_rest = rest_index(left), rest_index(right)
    if left_rest == right_rest and (left_rest is None or len(left) == len(right)):
        return _broadcast_ends(left, 1, right, 1)
    left_tail, left_fill = (left, 1) if left_rest is None else (left[left_rest + 1 :], None)
    right_tail, right_fill = (right, 1) if right_rest is None else (right[right_rest + 1 :], None)
    tail = _broadcast_ends(left_tail, left_fill, right_tail, right_fill)
    return _broadcast_front(left, right, left[: left_rest or 0], right[: right_rest or 0], tail)


def _broadcast_ends(left: Shape, left_fill: Dim, right: Shape, right_fill: Dim) -> Shape:
    """Broadcast from the last axis. The shorter shape is padded at its start with its `fill`."""
    more = len(left) - len(right)
    return tuple(map(_broadcast_size, (left_fill,) * -more + left, (right_fill,) * more + right))


def _broadcast_front(left: Shape, right: Shape, left_head: Shape, right_head: Shape, tail: Shape) -> Shape:
    """Operands of unknown rank are taken to start at the same axis, as two batches do."""
    least = max(least_rank(left), least_rank(right))
    head = tuple(
        [a if is_many(a) else b if is_many(b) else None for a, b in zip_longest(left_head, right_head)]
    )
    is_batched = has_many(head) if head else Rest.BATCHED in (left[0], right[0])
    if head and is_batched and not has_many(head[: least - len(tail)]) and not has_many(tail):
        return (*head, *[None] * (least - len(head)), Rest.PLAIN)
    head = (head + (None,) * least)[: least - len(tail)]
    shape: Shape = (*head, Rest.BATCHED if is_batched and not head else Rest.PLAIN, *tail)
    if is_lone(left) or is_lone(right):
        return from_lone(shape)
    return (Batch.SIZE, *shape[1:]) if shape[0] is None and Rest.BATCHED in (left[0], right[0]) else shape


def _broadcast_size(left: Dim, right: Dim) -> Dim:
    if left == right or right == 1:
        return left
    if left == 1 or isinstance(right, int):
        return right
    if isinstance(left, int):
        return left
    if type(left) is Rest:
        return Rest.LONE if Rest.LONE in (left, right) else Rest.BATCHED
    first, second = (right, left) if type(right) is Symbol and type(left) is not Symbol else (left, right)
    if is_many(first):  # `first` is the symbol, if there is one, and says more
        return first
    return second if is_many(second) else Batch.LONE if Batch.LONE in (left, right) else None


def common(left: Shape, right: Shape) -> Shape:
    """What two shapes agree on."""
    if len(left) == len(right) and rest_index(left) == rest_index(right):
        shape = tuple(map(_common_size, left, right))
    else:
        least = min(least_rank(left), least_rank(right))
        first = (_common_size(size_at(left, 0), size_at(right, 0)),) if least else ()
        shape = (*first, *[None] * (least - 1), Rest.PLAIN)
    return from_lone(shape) if is_lone(left) or is_lone(right) else shape


def _common_size(left: Dim, right: Dim) -> Dim:
    if left == right:
        return left
    return Rest.PLAIN if isinstance(left, Rest) else Batch.SIZE if is_many(left) and is_many(right) else None


def render(shape: Shape) -> str:
    parts = [_render_size(dim) for dim in shape]
    # Two sizes that are only known to be above one need not be equal.
    parts = ["?" if dim is Batch.SIZE and "N" in parts[:at] else parts[at] for at, dim in enumerate(shape)]
    return f"({', '.join(parts)}{',' if rank(shape) == 1 else ''})"


def _render_size(dim: Dim) -> str:
    if isinstance(dim, Symbol):
        return f"{dim.name}{dim.shift[1]:+}" if dim.shift else dim.name or "?"
    return (
        str(dim)
        if isinstance(dim, int)
        else "…"
        if isinstance(dim, Rest)
        else "N"
        if dim is Batch.SIZE
        else "?"
    )
