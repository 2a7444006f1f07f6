"""What is proven of a tensor's shape, for the rules that compare sizes.

`Tensor.shape` is the likely shape: it takes two batches to start at the same axis, and a sampled loop to
have run in full. Where the two differ, `Tensor.proven_shape` is set, and each shape rule runs on it too.
"""

from __future__ import annotations

import ast
from functools import reduce
from operator import attrgetter

from gradsight.domain import multiples, shapes
from gradsight.domain.shapes import ANY, Dim, Rest, Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Call, integer
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch.operands import Match
from gradsight.libraries.torch.rank_from_use import number_in
from gradsight.libraries.torch.shape_rules import REDUCTIONS, RULES, is_partial
from gradsight.libraries.torch.sizes import shape_argument
from gradsight.syntax.navigation import is_same_expression

RESIZING = frozenset({"resize_", "resize_as_", "set_", "as_strided_", "swapaxes_", "swapdims_"})
MOVING_AXES = frozenset({"squeeze_", "unsqueeze_", "transpose_", "t_"})
# These take sizes as arguments, which the program may have read from a shape that is only likely.
_TAKING_SIZES = frozenset(
    "view reshape expand broadcast_to repeat tile unflatten narrow topk pad interpolate upsample".split()
)
_JOINING = frozenset({"cat", "concat", "concatenate"})
_MERGING = _JOINING | {"view", "reshape", "flatten"}
# The likely shape of these follows one operand, or has one size for all results.
_LOOSE = frozenset({"gather", "atleast_1d", "atleast_2d", "atleast_3d"})
_proven_shape = attrgetter("proven_shape")


def settle(tensor: Tensor, shape: Shape) -> None:
    if len(shape) != len(tensor.shape) and None not in (shapes.rank(tensor.shape), shapes.rank(shape)):
        shape = ANY  # the ranks disagree, so a rule probably took an input for a batch by mistake
    tensor.proven_shape = None if shape == tensor.shape else shape


def are_plain(tensors: list[Tensor]) -> bool:
    """Whether the likely shape of each is proven."""
    return list(map(_proven_shape, tensors)).count(None) == len(tensors)


def note_write(target: Tensor, operation: str) -> None:
    if operation in RESIZING or operation == "out=" or (operation in MOVING_AXES and target.proven_shape):
        target.proven_shape = (target.storage.data_of or target).proven_shape = ANY
    if operation in RESIZING:
        target.shape = ANY


def note_result(run: Interpreter, name: str, found: Match, call: Call, result: Tensor) -> None:
    tensors = found.tensors
    is_plain = are_plain(tensors)
    if call.more_args or call.more_kwargs or name in _LOOSE:
        settle(result, ANY)
    elif name not in RULES:
        if not found.facts.broadcasts:
            result.proven_shape = None if is_plain else ANY
        elif not is_plain or (len(tensors) > 1 and result.shape and _may_be_guessed(tensors)):
            is_likely = result.shape == reduce(shapes.broadcast, [tensor.shape for tensor in tensors])
            settle(result, reduce(_broadcast, [tensor.proven for tensor in tensors]) if is_likely else ANY)
    elif name in _TAKING_SIZES and (tensors[0].has_guessed_sizes or may_pass_guesses(run)):
        settle(result, ANY)
    elif not is_plain or name in _MERGING or (name in REDUCTIONS and shapes.rank(tensors[0].shape) is None):
        inputs = [tensor.proven for tensor in tensors]
        shape = shapes.tidy(RULES[name](inputs, call))
        settle(result, _merged(run, name, inputs, call, shape) if name in _MERGING else shape)


def may_pass_guesses(run: Interpreter) -> bool:
    """Whether a size that is given here may stem from a likely shape, also in the calling method."""
    frame = run.frame
    while not frame.has_guessed_sizes and frame.receiver is None and frame.caller is not None:
        frame = frame.caller
    return frame.has_guessed_sizes


def _head(shape: Shape) -> Shape:
    return shape[: shapes.rest_index(shape) or 0]


def _may_be_guessed(tensors: list[Tensor]) -> bool:
    shape = tensors[0].shape
    return bool(_head(shape)) or any(tensor.shape != shape for tensor in tensors)


def _broadcast(left: Shape, right: Shape) -> Shape:
    """Broadcast only the last axes, which surely line up. If those clash, the shape is unknown."""
    if not left or not right:
        return left or right
    for one, other in zip(reversed(left), reversed(right), strict=False):
        if type(one) is Rest or type(other) is Rest:
            break
        if one != other and 1 not in (one, other) and multiples.differ(one, other):
            return ANY
    left_head, right_head = _head(left), _head(right)
    if int in map(type, left_head + right_head):
        left, right = left[len(left_head) :], right[len(right_head) :]
    dims = list(shapes.broadcast(left, right))
    for shape in (left, right) if None in dims else ():
        for axis in range(-1, -1 - min(len(shape), len(dims)), -1):
            if type(shape[axis]) is Rest:
                break
            if dims[axis] is None and _is_width(shape[axis]):
                dims[axis] = shape[axis]
    return tuple(dims)


def _is_width(dim: Dim) -> bool:
    """Whether a size comes from a setting, such as `hidden`, and so survives broadcasting."""
    return isinstance(dim, Symbol) and bool(dim.formula) and dim.default != 1


def _merged(run: Interpreter, name: str, inputs: list[Shape], call: Call, shape: Shape) -> Shape:
    """`shape` with what is known of the size of an axis that holds several."""
    source = inputs[0]
    if name in _JOINING:
        given = call.get(1, "dim", "axis")
        axis = 0 if given is None else integer(given)
        if axis is None or is_partial(call) or (0,) in inputs or shapes.is_blank(shape):
            return shape
        size = multiples.total(run.symbols, [shapes.size_at(each, axis) for each in inputs])
        return shape if size is None else shapes.replace(shape, axis, size)
    if name == "flatten":
        start, end = integer(call.get(1, "start_dim")), call.get(2, "end_dim")
        is_to_end = (
            start is not None and 0 < start <= len(_head(source) or source) and integer(end) in (None, -1)
        )
        if start is None or not is_to_end or len(shape) != start + 1 or isinstance(source[0], Rest):
            return shape
        return (*shape[:-1], multiples.product(run.symbols, source[start:]) or shape[-1])
    wanted = shape_argument(call.args[1:])
    if len(wanted) != 2 or wanted.count(-1) != 1 or len(source) < 2 or isinstance(source[0], Rest):
        return shape
    if wanted[1] == -1 and (_is_same_size(wanted[0], source[0]) or _keeps_first_size(run.here.node)):
        return shape[0], multiples.product(run.symbols, source[1:]) or shape[1]
    width, count = wanted[1], shapes.count(source[1:])
    if isinstance(width, int) and width > 0 and count and not count % width:
        return multiples.product(run.symbols, [source[0], count // width]) or shape[0], width
    return shape


def _is_same_size(left: Dim, right: Dim) -> bool:
    return isinstance(left, int | Symbol) and left == right


def _keeps_first_size(node: ast.AST) -> bool:
    """Whether it is `x.view(x.size(0), -1)`, which tells more than the value of an unknown size."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args):
        return False
    first = node.args[0].elts[0] if isinstance(node.args[0], ast.Tuple | ast.List) else node.args[0]
    match first:
        case ast.Call(ast.Name("len"), [owner]):
            return is_same_expression(owner, node.func.value)
        case ast.Call(ast.Attribute(owner, "size"), [axis]) | ast.Subscript(
            ast.Attribute(owner, "shape") | ast.Call(ast.Attribute(owner, "size"), []), axis
        ):
            return number_in(axis) == 0 and is_same_expression(owner, node.func.value)
    return False
