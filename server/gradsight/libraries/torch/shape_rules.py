"""The result shapes of operations that do not simply broadcast. Each rule is tested against torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from gradsight.domain import shapes
from gradsight.domain.shapes import ANY, SCALAR, Batch, Dim, Rest, Shape
from gradsight.domain.values import NO, Call, Const, Seq, Value, constant, integer, is_none
from gradsight.libraries.torch.sizes import (
    axes_argument,
    first_of_remaining_axes,
    reshaped,
    shape_argument,
    to_size,
)

# A rule gets the shapes of the tensor arguments, in order, and the call.
Rule = Callable[[list[Shape], Call], Shape]
RULES: dict[str, Rule] = {}

# Where `dim` stands among each reduction's arguments.
REDUCTIONS = {
    **dict.fromkeys(
        "sum mean nansum nanmean prod amax amin logsumexp all any count_nonzero".split(),
        1,
    ),
    **dict.fromkeys(
        "max min argmax argmin median nanmedian std var std_mean var_mean aminmax".split(),
        1,
    ),
    **dict.fromkeys(("norm", "vector_norm"), 2),
}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _axis(call: Call, position: int | None, default: int | None = None, name: str = "dim") -> int | None:
    given = call.get(position, name, "axis")
    return default if given is None else integer(given)


def reduction_dim(name: str, call: Call) -> Value | None:
    dim = call.get(REDUCTIONS[name], "dim", "axis") if name in REDUCTIONS else None
    return None if is_none(dim) or isinstance(constant(dim), bool) else dim  # std(False) sets `unbiased`


def _reduce(name: str, inputs: list[Shape], call: Call) -> Shape:
    if len(inputs) > 1:
        return shapes.broadcast(*inputs[:2])
    position = REDUCTIONS[name] + (2 if name.startswith(("std", "var")) else 1)
    keep, dim = call.get(position, "keepdim", "keepdims") or NO, reduction_dim(name, call)
    if not isinstance(keep, Const) or call.more_args or call.more_kwargs:
        return ANY
    if dim is None:
        return tuple(d if isinstance(d, Rest) else 1 for d in inputs[0]) if keep.value else SCALAR
    if (first := first_of_remaining_axes(dim)) is not None:
        kept = shapes.with_ends(inputs[0], first, 0)[:first]
        return shapes.per_sample((*kept, Rest.PLAIN) if keep.value else kept)
    axes = axes_argument(dim)
    return reduced(inputs[0], axes, bool(keep.value)) if axes else ANY


def reduced(shape: Shape, axes: list[int], keep: bool = False) -> Shape:
    """A reduction that spares the first axis gives one value for each sample."""
    result = shapes.reduce(shape, axes, keep)
    takes_first = 0 in axes or -min(axes) >= max(shapes.least_rank(shape), 1)
    return result if takes_first else shapes.per_sample(result)


RULES.update({name: partial(_reduce, name) for name in REDUCTIONS})
rule("dot", "vdot", "trace", "dist")(lambda inputs, call: SCALAR)
rule("view_as", "reshape_as", "expand_as")(lambda inputs, call: inputs[-1])
rule("take")(lambda inputs, call: inputs[-1])
rule("masked_select")(lambda inputs, call: (Batch.MASKED,))
rule("one_hot")(
    lambda inputs, call: (*inputs[0], None if integer(n := call.get(1, "num_classes")) == -1 else to_size(n))
)
rule("embedding")(lambda inputs, call: (*inputs[0], shapes.size_at(inputs[1], 1)))
rule("linear")(
    lambda i, call: shapes.with_last(i[0], i[1][0]) if shapes.rank(i[1]) == 2 else _loose_last(i[0])
)
rule("outer", "ger")(lambda inputs, call: tuple(shapes.size_at(shape, 0) for shape in inputs))
rule("scaled_dot_product_attention")(lambda i, call: shapes.with_last(i[0], shapes.size_at(i[2], -1)))
rule(
    *(
        "batch_norm instance_norm layer_norm group_norm rms_norm prelu normalize gumbel_softmax sort argsort"
    ).split(),
    *"scatter scatter_add scatter_reduce index_add index_fill index_copy index_put masked_scatter".split(),
    *["cummax", "cummin", "roll", "flip", "tril", "triu", "matrix_exp", "cholesky", "inverse", "inv"],
)(lambda inputs, call: inputs[0])


@rule("gather")
def _gather(inputs: list[Shape], call: Call) -> Shape:
    """The index has the rank of the source, and nearly always its size on every other axis."""
    source, index, axis = inputs[0], inputs[-1], _axis(call, 1)
    if axis and index[:1] == (None,) and len(index) > 1 and shapes.has_many(source[:1]):
        index = (source[0], *index[1:])
    if shapes.rank(index) is not None or axis is None:
        return index
    if (rank := shapes.rank(source)) is not None:
        return shapes.with_rank(index, rank)
    return max(index, shapes.replace(source, axis, None), key=shapes.least_rank)


def _loose_last(shape: Shape) -> Shape:
    return shapes.with_last(shape, None)


@rule("view", "reshape")
def _reshape(inputs: list[Shape], call: Call) -> Shape:
    return reshaped(inputs[0], shape_argument(call.args[1:] or list(call.kwargs.values()), call.more_args))


@rule("flatten", "ravel")
def _flatten(inputs: list[Shape], call: Call) -> Shape:
    start, end = _axis(call, 1, 0, "start_dim"), _axis(call, 2, -1, "end_dim")
    shape = inputs[0]
    if start is None or end is None:
        return ANY
    if not shape or (start, end) == (0, -1):
        return (shapes.product(shape),)
    if end == -1 and start > 0 and (exposed := shapes.expose(shape, [start - 1])):
        return (*exposed[0][:start], shapes.product(exposed[0][start:]))
    if (exposed := shapes.expose(shape, [start, end])) is None:
        return ANY
    shape, (first, last) = exposed
    return (*shape[:first], shapes.product(shape[first : last + 1]), *shape[last + 1 :])


@rule("squeeze")
def _squeeze(inputs: list[Shape], call: Call) -> Shape:
    shape, dim = inputs[0], call.get(1, "dim", "axis")
    if not shape or shapes.is_blank(shape):
        return shape
    exposed = (
        (shape, list(range(len(shape)))) if dim is None else shapes.expose(shape, axes_argument(dim) or [99])
    )
    if exposed is None or (dim is not None and not axes_argument(dim)):
        return ANY
    shape, indices = exposed
    dims: list[Dim] = []
    for index, size in enumerate(shape):
        if index not in indices or isinstance(size, Rest) or shapes.is_many(size):
            dims.append(size)
        elif size != 1:
            dims.append(Rest.PLAIN)  # the size may be 1, so the axis may or may not be dropped
    return shapes.tidy(dims)


@rule("unsqueeze")
def _unsqueeze(inputs: list[Shape], call: Call) -> Shape:
    axis = _axis(call, 1)
    return ANY if axis is None else shapes.insert(inputs[0], axis, 1)


@rule("transpose", "swapaxes", "swapdims")
def _transpose(inputs: list[Shape], call: Call) -> Shape:
    return _swapped(inputs[0], _axis(call, 1, name="dim0"), _axis(call, 2, name="dim1"))


def _swapped(shape: Shape, first: int | None, second: int | None) -> Shape:
    exposed = None if first is None or second is None else shapes.expose(shape, [first, second])
    if exposed is None:
        spares_first = first and second and -1 in (first, second)
        return (shapes.size_at(shape, 0), None, Rest.PLAIN) if spares_first else ANY
    dims, (i, j) = list(exposed[0]), exposed[1]
    dims[i], dims[j] = dims[j], dims[i]
    return tuple(dims)


rule("mT")(lambda inputs, call: _swapped(inputs[0], -1, -2))
rule("t", "T")(lambda inputs, call: tuple(Rest.PLAIN if type(d) is Rest else d for d in inputs[0][::-1]))


@rule("permute")
def _permute(inputs: list[Shape], call: Call) -> Shape:
    order = shape_argument(call.args[1:] or list(call.kwargs.values()), call.more_args)
    axes = [axis for axis in order if isinstance(axis, int) and -len(order) <= axis < len(order)]
    shape = shapes.with_rank(inputs[0], len(order))
    return tuple(shape[axis] for axis in axes) if len(axes) == len(order) == len(shape) else ANY


@rule("expand", "broadcast_to")
def _expand(inputs: list[Shape], call: Call) -> Shape:
    wanted = shape_argument(call.args[1:], call.more_args)
    return tuple(
        shapes.size_at(inputs[0], index - len(wanted)) if dim == -1 else dim
        for index, dim in enumerate(wanted)
    )


@rule("repeat")
def _repeat(inputs: list[Shape], call: Call) -> Shape:
    times = shape_argument(call.args[1:], call.more_args)
    if shapes.rank(times) is None:
        return ANY
    if shapes.rank(inputs[0]) is None:
        if shapes.least_rank(inputs[0]) < len(times):
            shape = tuple(shapes.product([dim, None]) for dim in times)
            return shapes.from_lone(shape) if times[:1] == (1,) else shape  # the first axis may be new
        inputs = [shapes.with_rank(inputs[0], len(times))]
    padded = (*[1] * (len(times) - len(inputs[0])), *inputs[0])
    return tuple(shapes.product(pair) for pair in zip(times, padded, strict=False))


def is_partial(call: Call) -> bool:
    """Whether the list of tensors has items that are missing or in doubt."""
    seq = call.get(0, "tensors")
    return not isinstance(seq, Seq) or seq.gap is not None or any(guard.rank >= 0 for guard, _ in seq.items)


def _alike(inputs: list[Shape]) -> Shape:
    """The most telling of shapes that have to match."""
    return max(inputs, key=lambda shape: (shapes.rank(shape) is not None, len(shape)))


@rule("cat", "concat", "concatenate")
def _cat(inputs: list[Shape], call: Call) -> Shape:
    axis = _axis(call, 1, 0)
    if axis is None:
        return ANY
    inputs = [shape for shape in inputs if shape != (0,)] or inputs
    sizes = [shapes.size_at(shape, axis) for shape in inputs]
    size: Dim = Batch.SIZE if len(inputs) > 1 or shapes.is_many(sizes[0]) else None
    if not is_partial(call) and (len(sizes) == 1 or all(isinstance(s, int) for s in sizes)):
        size = sizes[0] if len(sizes) == 1 else sum(s for s in sizes if isinstance(s, int))
    return shapes.replace(_alike(inputs), axis, size)


@rule("stack")
def _stack(inputs: list[Shape], call: Call) -> Shape:
    axis, size = _axis(call, 1, 0), to_size(getattr(call.get(0), "length", None))
    if not is_partial(call):
        size = len(inputs)
    elif size is None or not shapes.is_many(size):
        size = Batch.SIZE if len(inputs) > 1 else None
    return ANY if axis is None else shapes.insert(_alike(inputs), axis, size)


@rule("matmul", "mm", "bmm", "mv")
def _matmul(inputs: list[Shape], call: Call) -> Shape:
    left, right = inputs[0], inputs[-1]
    if shapes.rank(right) == 1:
        return shapes.reduce(left, [-1], keep=False)
    if shapes.rank(right) == 2:
        return shapes.with_last(left, right[1])
    if shapes.rank(left) == 1:
        return shapes.reduce(right, [-2], keep=False) if shapes.rank(right) else ANY
    if min(shapes.least_rank(left), shapes.least_rank(right)) < 2:
        return shapes.tidy([*shapes.reduce(left, [-1], keep=False), Rest.PLAIN])
    left, right = shapes.with_ends(left, 0, 2), shapes.with_ends(right, 0, 2)
    return (*shapes.broadcast(left[:-2], right[:-2]), left[-2], right[-1])


@rule("einsum")
def _einsum(inputs: list[Shape], call: Call) -> Shape:
    equation = constant(call.get(0))
    if not isinstance(equation, str) or "->" not in equation or "." in equation:
        return ANY
    operands, _, result = equation.replace(" ", "").partition("->")
    sizes: dict[str, Shape] = {}
    for letters, shape in zip(operands.split(","), inputs, strict=False):
        for letter, dim in zip(letters, shapes.with_rank(shape, len(letters)), strict=False):
            sizes[letter] = shapes.broadcast(sizes.get(letter, ()), (dim,))
    return tuple(sizes.get(letter, (None,))[0] for letter in result)


def _resized(
    axis_position: int, size: Callable[[list[Shape], Call], Dim], default: int | None = None
) -> Rule:
    def resize(inputs: list[Shape], call: Call) -> Shape:
        axis = _axis(call, axis_position, default)
        return ANY if axis is None else shapes.replace(inputs[0], axis, size(inputs, call))

    return resize


RULES["topk"] = _resized(2, lambda inputs, call: to_size(call.get(1, "k")), -1)
RULES["narrow"] = _resized(1, lambda inputs, call: to_size(call.get(3, "length")))
RULES["index_select"] = _resized(1, lambda inputs, call: shapes.product(inputs[1]))
RULES["diff"] = _resized(2, lambda inputs, call: None, -1)
RULES["glu"] = _resized(1, lambda inputs, call: None, -1)


@rule("unflatten")
def _unflatten(inputs: list[Shape], call: Call) -> Shape:
    axis, sizes = _axis(call, 1), call.get(2, "sizes")
    if axis is None or sizes is None:
        return ANY
    return shapes.replace(
        inputs[0], axis, *reshaped((shapes.size_at(inputs[0], axis),), shape_argument([sizes]))
    )


@rule("movedim", "moveaxis")
def _move_axis(inputs: list[Shape], call: Call) -> Shape:
    source, destination = _axis(call, 1, name="source"), _axis(call, 2, name="destination")
    if source is None or destination is None or shapes.rank(inputs[0]) is None:
        return ANY
    return shapes.insert(shapes.replace(inputs[0], source), destination, shapes.size_at(inputs[0], source))


@rule("repeat_interleave")
def _repeat_interleave(inputs: list[Shape], call: Call) -> Shape:
    times = integer(call.get(1, "repeats"))
    if call.get(2, "dim") is None:
        return (shapes.product([*inputs[0], times]),)
    axis = _axis(call, 2)
    return (
        ANY
        if axis is None
        else shapes.replace(inputs[0], axis, shapes.product([shapes.size_at(inputs[0], axis), times]))
    )


rule("det", "logdet")(lambda inputs, call: shapes.reduce(inputs[0], [-2, -1], keep=False))
rule("matrix_norm")(
    lambda inputs, call: (
        ANY
        if len(call.values) > 2 or {"dim", "keepdim"} & call.kwargs.keys()
        else shapes.reduce(inputs[0], [-2, -1], False)
    )
)
rule("addmm", "baddbmm")(lambda inputs, call: _matmul(inputs[-2:], call))
rule("multinomial")(lambda inputs, call: shapes.with_last(inputs[0], to_size(call.get(1, "num_samples"))))


@rule("select")
def _select(inputs: list[Shape], call: Call) -> Shape:
    axis = _axis(call, 1)
    return ANY if axis is None else shapes.replace(inputs[0], axis)


@rule("cosine_similarity")
def _cosine(inputs: list[Shape], call: Call) -> Shape:
    """Unlike a reduction, this implies no batch axis: it is also used on a single pair of embeddings."""
    axis = _axis(call, 2, 1)
    return ANY if axis is None else shapes.reduce(reduce(shapes.broadcast, inputs), [axis], keep=False)


@rule("pairwise_distance")
def _pairwise(inputs: list[Shape], call: Call) -> Shape:
    return shapes.reduce(reduce(shapes.broadcast, inputs), [-1], bool(constant(call.get(4, "keepdim"))))


rule("cdist")(lambda inputs, call: shapes.with_last(inputs[0], shapes.size_at(inputs[1], -2)))


@rule("diag")
def _diag(inputs: list[Shape], call: Call) -> Shape:
    shape = inputs[0]
    if len(call.values) > 1 or shapes.rank(shape) not in (1, 2):
        return ANY
    return shape * 2 if len(shape) == 1 else (shape[0] if shape[0] == shape[1] else None,)


@rule("pad")
def _pad(inputs: list[Shape], call: Call) -> Shape:
    amounts = shape_argument([call.get(1, "pad") or NO])
    shape = inputs[0]
    if shapes.rank(amounts) is None:
        return ANY
    for axis in range(len(amounts) // 2):
        parts = (shapes.size_at(shape, -1 - axis), *amounts[2 * axis : 2 * axis + 2])
        total = sum(p for p in parts if isinstance(p, int)) if shapes.count(parts) is not None else None
        shape = shapes.replace(shape, -1 - axis, total)
    return shape
