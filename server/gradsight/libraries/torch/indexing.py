"""Indexing, slice assignment, and the operations that cut a tensor into views."""

from __future__ import annotations

from functools import reduce

from gradsight.domain import multiples, shapes
from gradsight.domain.choices import tensor_behind
from gradsight.domain.events import Pick, Read
from gradsight.domain.shapes import ANY, Batch, Dim, Rest, Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.tape import formula_of, save
from gradsight.domain.tensors import Node, Snapshot, Tensor
from gradsight.domain.values import (
    Call,
    Const,
    Seq,
    Slice,
    Unknown,
    Value,
    constant,
    integer,
    is_integer,
    is_none,
)
from gradsight.interp.core import iteration
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch import formulas, lineages, proven_shapes, rank_from_use, watching
from gradsight.libraries.torch.operands import as_tensor, is_tensor
from gradsight.libraries.torch.operations import derived, make_view, write
from gradsight.libraries.torch.sizes import from_size, length_of, shape_argument, to_size


def index_parts(index: Value) -> list[Value]:
    return index.values if isinstance(index, Seq) and index.kind == "tuple" else [index]


def holds_integers(array: Unknown) -> bool:
    """Whether a numpy array is known to be no mask."""
    return array.symbol.whole


def _is_basic(part: Value) -> bool:
    return type(part) is Slice or is_integer(part) or _takes_no_axis(part)


def _takes_no_axis(part: Value) -> bool:
    """`None` or `...`."""
    return type(part) is Const and (part.value is None or part.value is ...)


def _save_index(run: Interpreter, node: Node, parts: list[Value]) -> None:
    for part in parts:
        if is_tensor(part) and (index := as_tensor(run, part)) and index.shape:
            guard = run.pc & node.edges[0][0] if len(node.edges) == 1 else run.pc
            node.holds |= guard
            save(node, index, guard & run.saving, "indexing")
        elif isinstance(part, Seq):
            node.holds |= run.pc


def _view_of(run: Interpreter, source: Tensor, shape: Shape, is_view: bool = True) -> Tensor:
    result = derived(run, shape, [source], "getitem")
    result.dtype, result.device, result.contiguous = source.dtype, source.device, not is_view
    result.domain, result.loss, result.scaling, result.terms = (
        source.domain,
        source.loss,
        source.scaling,
        (source,),
    )
    watching.note_part(run, source, result)
    if is_view:
        make_view(run, result, source)
    elif run.audit is not None:
        run.audit.escapes.may_alias(result, source)  # an unknown index may be a number
    return result


def get_item(run: Interpreter, source: Tensor, index: Value) -> Value:
    parts = index_parts(index)
    if not source.shape and is_integer(index):
        run.emit(Read(run.moment(), "index", Snapshot.of(source), run.try_depth > 0))
        return run.unknown_here("float")  # what old versions of torch gave
    is_partial = isinstance(index, Seq) and index.gap is not None and index.kind == "tuple"
    is_view = all(map(_is_basic, parts)) and not is_partial
    if is_view and len(parts) > 1:
        axes = len(parts) - sum(map(_takes_no_axis, parts))
        rank_from_use.learn(run, source, rank_from_use.at_least(source.shape, axes))
    numbered = list(range(len(parts))) if all(map(is_integer, parts)) else []
    likely = rank_from_use.spelled_out(source.shape, numbered)
    shape = ANY if is_partial else indexed_shape(likely, parts)
    result = _view_of(run, source, rank_from_use.computed_from(shape, [source]), is_view)
    if not is_partial:
        formulas.note(run, result, "index", formulas.arguments([source, *parts]))
        if source.proven_shape is not None or shapes.rank(source.shape) is None:
            # The proven shape must not rest on the guess that an index lists all axes.
            proven = shape if source.proven is likely else indexed_shape(source.proven, parts)
            proven_shapes.settle(result, proven)
        watching.note_index(run, source, result, parts, lambda given: indexed_shape(given[0], parts))
    if is_view:
        result.contiguous = source.contiguous and len(parts) == 1 and is_none(getattr(index, "step", None))
        result.axis_added = "unsqueeze" if any(map(is_none, parts)) else source.axis_added
    if result.node is not None:
        if not is_view:
            _save_index(run, result.node, parts)
        if source.loss and integer(index) is not None and shapes.rank(source.shape) == 1:
            run.emit(Pick(run.moment(), Snapshot.of(source), result.node, result))
    return result


def set_item(run: Interpreter, target: Tensor, index: Value, new: Value) -> Value:
    if not target.shape and is_integer(index):
        return get_item(run, target, index)
    source = as_tensor(run, new, proves=False)
    written = derived(run, target.shape, [target, source] if source else [target], "setitem")
    node = written.node
    if node is not None:
        node.edges = [(guard & run.pc, parent) for guard, parent in node.edges]
        _save_index(run, node, index_parts(index))
    before, given = formula_of(target), formulas.arguments([target, index, new])
    if write(run, target, "setitem", node):
        formulas.note_write(run, target, before, "setitem", given)
        if run.watched:
            lineages.note_write(run, target, written.lineage)
        is_same_kind = source is not None and (source.domain or ("",))[0] == (target.domain or ("",))[0]
        target.domain = target.domain if is_same_kind else None
        if source is not None and source.domain is not None and source.domain.kind == "clamped":
            target.domain = source.domain
        if source is not None and source.is_torch_loss and target.loss is None and source.loss:
            target.loss = source.loss._replace(reduction="none", chosen_at=run.here)
    return target


def indexed_shape(shape: Shape, parts: list[Value]) -> Shape:
    arrays: dict[int, Shape] = {}
    widths = []  # how many axes each part consumes
    split = len(parts)  # the place of the first `...`
    for place, part in enumerate(parts):
        widths.append(0 if _takes_no_axis(part) else 1)
        if type(part) is Slice:
            continue
        if not widths[place]:
            split = split if is_none(part) else min(split, place)
        elif isinstance(part, Seq):
            is_flat = bool(part.items or not part.gap) and all(map(is_integer, part.values))
            arrays[place] = (length_of(part),) if is_flat else (None, Rest.PLAIN)
        elif isinstance(part, Unknown) and part.kind == "array" and shapes.rank(part.shape) == 1:
            arrays[place] = (part.shape[0] if holds_integers(part) else Batch.MASKED,)
        elif place and isinstance(part, Unknown) and not part.kind and is_integer(parts[place - 1]):
            arrays[place] = ANY  # after an integer, an unknown index is an integer or an array of them
        elif not _is_basic(part):
            index = tensor_behind(part) if is_tensor(part) else None
            if index is not None and index.dtype == "bool" and not index.shape and len(parts) == 1:
                return (Batch.MASKED, *shape)
            if index is None or (index.dtype != "int" and not shapes.rank(index.shape)):
                if list(arrays) == list(range(place)) and place and shapes.has_many(arrays[0]):
                    return (shapes.product(arrays[0]), Rest.PLAIN)  # as in `scores[range(n), labels]`
                return _leading_slices(shape, parts[:place])
            # A mask is as long as the axis that it selects from, so another length means indices.
            lengths = (index.shape[0] if index.shape else None, shapes.size_at(shape, sum(widths[:-1])))
            is_no_mask = (
                shapes.count(lengths) and lengths[0] != lengths[1] and ... not in map(constant, parts)
            )
            if index.dtype == "int" or is_no_mask:
                arrays[place] = index.shape
            elif index.dtype == "bool" or len(index.shape) == 1:
                arrays[place], widths[place] = (Batch.MASKED,), len(index.shape)
            else:
                return ANY
    before, after = sum(widths[:split]), sum(widths[split:])
    axes = [*([before - 1] if before else []), *([-after] if after else [])]
    exposed = shapes.expose(shape, axes, are_apart=True) if axes else (shape, axes)
    if exposed is None or before + after > len(exposed[0]):
        return ANY
    return _select_axes(exposed[0], parts, widths, arrays, split)


def _leading_slices(shape: Shape, parts: list[Value]) -> Shape:
    """What is known when `parts` are followed by an index that may be a number, a mask or an array."""
    windows = [part for part in parts if isinstance(part, Slice)]
    if not parts or len(windows) < len(parts):
        return ANY
    return (
        *(sliced(shapes.size_at(shape, axis), window) for axis, window in enumerate(windows)),
        Rest.PLAIN,
    )


def _select_axes(
    shape: Shape, parts: list[Value], widths: list[int], arrays: dict[int, Shape], split: int
) -> Shape:
    dims: list[Dim] = []
    axis, arrays_at = 0, 0
    for place, part in enumerate(parts):
        if place == split:
            end = len(shape) - sum(widths[split:])
            dims += shape[axis:end]
            axis = end
        elif type(part) is Slice:
            dims.append(sliced(shape[axis], part))
        elif is_none(part):
            dims.append(1)
        elif arrays and place == min(arrays):
            arrays_at = len(dims)
        axis += widths[place]
    dims += shape[axis:]
    if arrays:
        between = parts[min(arrays) : max(arrays)]
        is_adjacent = not any(_is_basic(part) and not is_integer(part) for part in between)
        at = arrays_at if is_adjacent else 0
        dims[at:at] = reduce(shapes.broadcast, arrays.values())
    return shapes.tidy(dims)


def sliced(size: Dim, window: Slice) -> Dim:
    bounds = (window.start, window.stop, window.step)
    if all(map(is_none, bounds)) or size is Batch.MASKED:
        return size
    if isinstance(size, int) and all(is_none(part) or integer(part) is not None for part in bounds):
        start, stop, step = map(integer, bounds)
        return len(range(size)[start:stop:step]) if step is None or step > 0 else None
    if size in (1, Batch.LONE):
        return Batch.LONE
    start_value, stop_value = Const(0) if is_none(window.start) else window.start, window.stop
    first, last, width = integer(start_value), integer(stop_value), None
    if not is_none(window.step):
        return None
    if isinstance(start_value, Unknown) and isinstance(stop_value, Unknown):
        width = stop_value.offset - start_value.offset if start_value.symbol is stop_value.symbol else None
    elif first is not None and first < 0:
        width = -first if is_none(stop_value) else last - first if last is not None and last < 0 else None
    elif first is not None and last is not None and last >= 0:
        width = last - first
    if width is not None:
        return 1 if width == 1 else Batch.SIZE if width > 1 else None
    if first == 0 and isinstance(stop_value, Unknown):
        return Batch.SIZE if shapes.is_many(to_size(stop_value)) else None
    trims_ends = first in (0, 1) and (last == -1 or is_none(stop_value))
    if (
        trims_ends
        and isinstance(size, Symbol)
        and (rest := multiples.shifted(size, (last or 0) - (first or 0)))
    ):
        return rest
    return Batch.SIZE if trims_ends and shapes.is_many(size) else None


def rows(run: Interpreter, source: Tensor, axis: int = 0) -> Seq:
    """`unbind`, which is also what iterating over a tensor does."""
    shape = shapes.replace(source.shape, axis)
    size = from_size(run, shapes.size_at(source.shape, axis))
    return iteration.samples(lambda _: _piece(run, source, shape, "unbind"), size)


def _piece(run: Interpreter, source: Tensor, shape: Shape, operation: str) -> Tensor:
    piece = _view_of(run, source, shape)
    piece.split_by, piece.piece = piece.split_by or operation, piece.piece or object()
    piece.contiguous = source.contiguous and shape[1:] == source.shape[1:] and shapes.rank(shape) is not None
    return piece


def split(run: Interpreter, name: str, source: Tensor, call: Call) -> Value:
    """`chunk`, `split` and `unbind`. The call has no receiver."""
    given = call.get(0 if name == "unbind" else 1, "dim")
    axis = 0 if given is None else integer(given)
    if axis is None:
        return iteration.samples(lambda _: _piece(run, source, ANY, name))
    if name == "unbind":
        pieces = rows(run, source, axis)
    else:
        amount = call.get(0, "chunks", "split_size", "split_size_or_sections") or run.unknown()
        sizes, count = _piece_sizes(name, shapes.size_at(source.shape, axis), amount)

        def make(index: int) -> Value:
            size = sizes[index] if index < len(sizes) else sizes[0]
            return _piece(run, source, shapes.replace(source.shape, axis, size), name)

        pieces = iteration.samples(make, count)
    pieces.kind = "tuple"
    return pieces


def _piece_sizes(name: str, total: Dim, amount: Value) -> tuple[list[Dim], Value | None]:
    if isinstance(amount, Seq):
        sections = shape_argument([amount])
        return (list(sections), Const(len(sections))) if shapes.rank(sections) else ([None], None)
    number = integer(amount)
    if isinstance(total, int) and number and number > 0 and total:
        width = -(-total // number) if name == "chunk" else number
        count = -(-total // width)
        full: list[Dim] = [width] * min(count - 1, iteration.MAX_LISTED)
        return [*full, total - width * (count - 1)], Const(count)
    if name == "chunk":
        return [None], amount
    return [1 if number == 1 else Batch.SIZE if shapes.is_many(to_size(amount)) else None], None
