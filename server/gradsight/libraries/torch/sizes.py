"""Between Python values and sizes."""

from __future__ import annotations

import math
from functools import partial
from itertools import takewhile

from gradsight.domain import multiples, shapes
from gradsight.domain.guards import TRUE
from gradsight.domain.shapes import ANY, Batch, Dim, Rest, Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.values import Const, Seq, Unknown, Value, integer, is_integer, sequence
from gradsight.interp.state import Interpreter

RANK = "ndim"  # the name of each symbol that stands for the number of a tensor's axes
_LONE = "1 or more"  # the name of each symbol for a size that may well be one


def to_size(value: Value | None) -> Dim:
    if not isinstance(value, Unknown):
        return integer(value)
    if value.offset:
        return None if value.varying else multiples.shifted(value.symbol, value.offset)
    return Batch.LONE if value.symbol.name == _LONE else value.symbol


def from_size(run: Interpreter, dim: Dim) -> Value:
    if isinstance(dim, int):
        return Const(dim)
    if isinstance(dim, Symbol):
        return Unknown(dim, "int")
    size = run.unknown("int")
    if dim is Batch.SIZE:
        size.symbol.many, size.symbol.name = True, "N"
    elif dim in (Batch.LONE, Batch.MASKED):
        size.symbol.name = _LONE
    return size


def length_of(seq: Seq) -> Dim:
    if seq.gap is None and all(guard is TRUE for guard, _ in seq.items):
        return len(seq.items)
    size = to_size(seq.length)
    return size if isinstance(size, int) or shapes.is_many(size) or len(seq.items) < 2 else Batch.SIZE


def shape_argument(values: list[Value], more: bool = False) -> Shape:
    """The shape that `zeros(2, 3)` or `zeros((2, 3))` asks for."""
    if len(values) == 1 and isinstance(seq := values[0], Seq):
        if any(guard is not TRUE for guard, _ in seq.items):
            return ANY
        if seq.gap is None:
            return tuple(map(to_size, seq.values))
        head = takewhile(partial(_is_there, seq), seq.values[: seq.gap[0]])
        tail = takewhile(partial(_is_there, seq), reversed(seq.values[seq.gap[1] :]))
        return (*map(to_size, head), Rest.PLAIN, *reversed(list(map(to_size, tail))))
    if more:
        return (*map(to_size, values), Rest.PLAIN)
    if len(values) == 1 and not is_integer(values[0]):
        return ANY  # a lone unknown may be a whole shape
    return tuple(map(to_size, values))


def _is_there(seq: Seq, item: Value) -> bool:
    """Whether an item beside a gap is a real size, and not a placeholder as in `[1] * unknown`."""
    return is_integer(item) and seq.values.count(item) == 1


def rank_value(run: Interpreter, shape: Shape, owner: Value) -> Value:
    """`owner.ndim`."""
    if (rank := shapes.rank(shape)) is not None:
        return Const(rank)
    symbol = run.symbols.child(("rank", owner))
    symbol.name = RANK
    return Unknown(symbol, "int", least=len(shape) - 1)


def shape_value(run: Interpreter, shape: Shape, owner: Value | None = None) -> Seq:
    """`owner.shape`."""
    length = rank_value(run, shape, owner) if owner and shapes.rank(shape) is None else None
    if shape[:1] == (Rest.BATCHED,):
        # A layer's output for a batch has a batch axis as well as a feature axis.
        shape = (Batch.SIZE, Rest.PLAIN, *shape[1 + (len(shape) > 2) :])
    made = sequence("tuple", [from_size(run, dim) for dim in shape if type(dim) is not Rest])
    rest = shapes.rest_index(shape)
    made.gap, made.length = None if rest is None else (rest, rest), length
    return made


def axes_argument(value: Value | None) -> list[int] | None:
    if isinstance(value, Seq) and value.gap is None:
        axes = [axis for item in value.values if (axis := integer(item)) is not None]
        return axes if len(axes) == len(value.items) else None
    axis = integer(value)
    return None if axis is None else [axis]


def first_of_remaining_axes(value: Value | None) -> int | None:
    """The start of a range of axes that runs to the last: 1 for `range(1, x.ndim)`."""
    if not isinstance(value, Seq) or value.gap is None or len(value.items) < 3:
        return None
    first, second, last = integer(value.values[0]), integer(value.values[1]), value.values[-1]
    is_last_axis = isinstance(last, Unknown) and last.symbol.name == RANK and last.offset == -1
    return first if is_last_axis and first is not None and first >= 0 and second == first + 1 else None


def reshaped(old: Shape, wanted: Shape) -> Shape:
    """`wanted` with its -1 worked out."""
    if -1 not in wanted:
        return wanted
    if shapes.rank(wanted) is None:
        return tuple(None if dim == -1 else dim for dim in wanted)
    left, divisor, unmatched = list(old), 1, False
    for dim in wanted:
        if isinstance(dim, int):
            divisor *= abs(dim)
        elif dim is not None and dim in left:
            left.remove(dim)
        else:
            unmatched = True
    known = math.prod(dim for dim in left if isinstance(dim, int))
    others = [dim for dim in left if not isinstance(dim, int)]
    size: Dim = None
    if not unmatched and divisor and known % divisor == 0:
        size = shapes.product([known // divisor, *others])
    elif not unmatched and wanted[0] == -1 and old and not isinstance(old[0], int) and shapes.is_many(old[0]):
        size = Batch.SIZE
    return tuple([size if dim == -1 else dim for dim in wanted])


def note_width(dim: Dim) -> None:
    if isinstance(dim, Symbol):
        dim.child("width")


def is_width(dim: Dim) -> bool:
    """Whether it is the number of features that some layer gives, and the program leaves that open."""
    return isinstance(dim, Symbol) and "width" in dim.children and dim.default != 1
