"""The sizes and the items of an unknown value, which may be a tensor, an array or a container of them."""

from __future__ import annotations

import ast

from gradsight.domain import shapes
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.shapes import ANY, ANY_BATCH, Rest, Shape
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import YES, Seq, Slice, Unknown, Value, constant, is_integer, is_none
from gradsight.interp.core import attributes
from gradsight.interp.state import Interpreter
from gradsight.libraries import arrays
from gradsight.libraries.settings import USED_AS_TENSOR
from gradsight.libraries.torch import indexing, parallel, rank_from_use
from gradsight.libraries.torch.operands import as_tensor, is_tensor


def attribute(run: Interpreter, value: Unknown, name: str) -> Value | None:
    """`.shape` and `.ndim`, unless the program itself has set them."""
    if name not in ("shape", "ndim") or value.kind not in ("", "array") or name in value.members:
        return None
    if value.tensor is None:
        value.members.setdefault(USED_AS_TENSOR, YES)
    return rank_from_use.rank_of(run, value) if name == "ndim" else rank_from_use.shape_of(run, value)


def indexed_tensor(run: Interpreter, value: Value, index: Value) -> Tensor | None:
    """An unknown value that takes several indices, or a tensor as one, is an array of some kind."""
    if isinstance(value, Unknown) and not value.kind:
        is_position = isinstance(index, Seq) and all(map(is_integer, index.values))  # unlike `["depth", 0]`
        if value.tensor is not None and (is_position or shapes.rank(value.tensor.shape)):
            return as_tensor(run, value)
        if not (isinstance(index, Tensor) or _takes_axes(index)) or (
            value.tensor is None and not value.from_caller
        ):
            return None
        return as_tensor(run, value)
    return as_tensor(run, value) if is_tensor(value) else None


def _takes_axes(index: Value) -> bool:
    """No list or dict accepts `[:, 0]` or `[range(n), labels]`."""
    parts = index.values if isinstance(index, Seq) else ()
    return any(
        isinstance(part, (Slice, Tensor)) or constant(part) is ... or getattr(part, "kind", "") == "list"
        for part in parts
    )


def subscript(run: Interpreter, value: Value, index: Value) -> Value | None:
    if isinstance(value, Unknown) and value.kind == "array":
        return arrays.subscript(run, value, index)
    tensor = indexed_tensor(run, value, index)
    if tensor is not None or not isinstance(value, Unknown) or value.kind:
        return tensor and indexing.get_item(run, tensor, index)
    if isinstance(index, Slice) and indexing.sliced(None, index) == 1:
        return _shaped(attributes.part_of(run, value, ("item", "one")), (1, Rest.PLAIN))
    if _takes_axes(index) or is_none(index):
        shape = indexing.indexed_shape((tensor_behind(value) or value).shape, indexing.index_parts(index))
        return run.each(attributes.item_of(run, value, index), lambda part: _shaped(part, shape))
    found = parallel.first_or_part(run, value, index)
    if found is None and _may_pick_a_sample(run, value, index):
        found = attributes.item_of(run, value, index)
        for _, option in options(found):
            if isinstance(option, Unknown) and option.shape in (value.shape, ANY_BATCH):
                _shaped(option, shapes.from_lone(ANY) if shapes.is_lone(value.shape) else ANY)
    return found


def _shaped(part: Value, shape: Shape) -> Value:
    if isinstance(part, Unknown):
        part.shape = (part.tensor or part).shape = shape
    return part


def _may_pick_a_sample(run: Interpreter, batch: Unknown, index: Value) -> bool:
    """Whether the index may pick one sample, as `a[i]` does. Plain `batch[0]` is taken to index a tuple."""
    if not is_integer(index):
        return isinstance(index, Seq) and any(map(is_integer, index.values))
    node = run.here.node
    is_computed = isinstance(node, ast.Subscript) and not isinstance(node.slice, (ast.Constant, ast.UnaryOp))
    return is_computed or USED_AS_TENSOR in batch.members or "size" in batch.members
