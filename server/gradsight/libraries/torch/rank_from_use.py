"""What the use of a tensor shows about its rank.

Loaded data and the output of an unknown model have no known shape, but the program would raise if
`b, c, h, w = x.shape` met anything but four axes. So `x` has four from there on.
"""

from __future__ import annotations

import ast
from weakref import WeakKeyDictionary

from gradsight.domain import caveats, shapes
from gradsight.domain.choices import narrow, tensor_behind
from gradsight.domain.guards import Guard, Origin
from gradsight.domain.shapes import ANY_BATCH, Batch, Rest, Shape
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import MISSING, Call, Unknown, Value, constant, integer
from gradsight.interp.state import Interpreter
from gradsight.libraries.settings import USED_AS_TENSOR
from gradsight.libraries.torch.shape_rules import REDUCTIONS, reduction_dim
from gradsight.libraries.torch.sizes import axes_argument, from_size, rank_value, shape_argument, shape_value
from gradsight.syntax.files import Site

Shaped = Tensor | Unknown

# The rank of each operand. The input of a convolution is taken to be a batch.
_RANKS = {
    "mm": (2, 2),
    "bmm": (3, 3),
    "mv": (2, 1),
    "dot": (1, 1),
    "outer": (1, 1),
    **{f"{name}{axes}d": (axes + 2,) for name in ("conv", "conv_transpose") for axes in (1, 2, 3)},
}
_LEAST_RANKS = {"batch_norm": 2, "group_norm": 2, "instance_norm": 3, "interpolate": 3, "grid_sample": 4}
# These work along each sample's features. Each has the position and the default of its `dim` argument.
_FEATURE_AXES = {
    "softmax": (1, 0),
    "log_softmax": (1, 0),
    "normalize": (2, 1),
    "cosine_similarity": (2, 1),
    "pairwise_distance": (None, -1),
    "norm": (2, 0),
    "vector_norm": (2, 0),
    "gather": (1, 0),
}
# These are applied to a model's scores, and not to a loss that it has computed.
_ON_SCORES = frozenset({"softplus", "logsigmoid", "sigmoid", "relu", "tanh", *_FEATURE_AXES})
# No other operation says anything of the rank of its first operand.
_TELLING = _ON_SCORES | {*_LEAST_RANKS, *REDUCTIONS, "linear", "permute", "transpose", "t", "T", "diag"}
_ONES: WeakKeyDictionary[ast.AST, set[str]] = WeakKeyDictionary()


def at_least(shape: Shape, rank: int) -> Shape:
    rest, missing = shapes.rest_index(shape), rank - shapes.least_rank(shape)
    if rest is None or missing <= 0 or rank > shapes.MAX_RANK:
        return shape
    head = shapes.with_ends((*shape[:rest], shape[rest]), rest + missing, 0)
    return (*head, *shape[rest + 1 :])


def exactly(shape: Shape, rank: int) -> Shape:
    return shapes.with_rank(shape, rank) if shapes.least_rank(shape) <= rank <= shapes.MAX_RANK else shape


def learn(run: Interpreter, value: Shaped, shape: Shape) -> Shape:
    """Keep `shape`, unless the use that shows it happens on only some of the runs that see `value`."""
    if shape is not value.shape and not run.try_depth:
        born = value.born & run.entry.guard if isinstance(value, Tensor) else run.entry.guard
        if run.covers(born) or _is_one_setup(run, born):
            value.shape = shape
    return shape


def _is_one_setup(run: Interpreter, born: Guard) -> bool:
    """Whether every run makes this use, though an option or the device gives some runs another tensor."""
    if run.context is run.pc or not (born & run.alive).implies(run.context):
        return False
    deciding = run.pc.ranks() - run.context.ranks()
    return all(run.logic.origins.get(rank) in (Origin.OPTION, Origin.HARDWARE) for rank in deciding)


def computed_from(shape: Shape, inputs: list[Tensor]) -> Shape:
    """Keep the mark of a batch of one, or the result's unknown size would later pass for a real batch."""
    for tensor in inputs if shape and (shape[0] is None or shape[0] is Rest.PLAIN) else ():
        if not tensor.is_parameter and shapes.is_lone(tensor.shape):
            return shapes.from_lone(shape)
    return shape


def operand_shapes(run: Interpreter, name: str, operands: list[Tensor], call: Call) -> list[Shape]:
    """The shapes that the operands must have for the operation to succeed."""
    found = [tensor.shape for tensor in operands]
    if run.watched and name.startswith("conv") and shapes.rank(found[0]) is None:
        operands[0].caveats |= 0 if getattr(found[0][0], "is_batch_size", False) else caveats.BATCHED
    if name in _RANKS or name == "einsum":
        for index, rank in enumerate(_RANKS.get(name) or _einsum_ranks(call)):
            if index < len(found):
                found[index] = learn(run, operands[index], exactly(found[index], rank))
    elif name in _TELLING and shapes.rank(found[0]) is None:
        if (name in _ON_SCORES and operands[0].is_answer and found[0] == ANY_BATCH) or (
            name == "linear" and is_loaded(call.get(0))
        ):
            found[0] = at_least(found[0], 1)
        found[0] = learn(run, operands[0], _first_operand(name, found[0], call))
        found[0] = spelled_out(found[0], axes_argument(reduction_dim(name, call)) or [])
    return found


def spelled_out(shape: Shape, axes: list[int]) -> Shape:
    """Fix the rank if code lists an image's axes, as `sum((1, 2, 3))` does: it lists the last axis too."""
    is_long = len(axes) >= 3 and min(axes) >= 0 and max(axes) >= 3
    return exactly(shape, max(axes) + 1) if is_long else shape


def is_loaded(value: Value | None) -> bool:
    """Whether it looks like a real batch: a loop took it from an unknown source, and used it as a tensor."""
    if not isinstance(value, Unknown) or value.from_caller or USED_AS_TENSOR not in value.members:
        return False
    return (value.tensor or value).shape == ANY_BATCH and not (
        value.tensor and value.tensor.device == "model"
    )


def _einsum_ranks(call: Call) -> list[int]:
    equation = constant(call.get(0))
    if not isinstance(equation, str) or "." in equation:
        return []
    return [len(letters) for letters in equation.replace(" ", "").partition("->")[0].split(",")]


def _first_operand(name: str, shape: Shape, call: Call) -> Shape:
    if name == "permute":
        order = shape_argument(call.args[1:] or list(call.kwargs.values()), call.more_args)
        return shape if shapes.rank(order) is None else exactly(shape, len(order))
    if name in _FEATURE_AXES:
        position, default = _FEATURE_AXES[name]
        given = call.get(position, "dim")
        axes = [default] if given is None else axes_argument(given) or []
        is_batch = shape[0] is Batch.SIZE or getattr(shape[0], "many", False)
        # `dim=-1` is never meant to be the batch axis, so a batch has at least two axes here.
        return at_least(shape, 2) if axes == [-1] and is_batch else _with_axes(shape, axes)
    if name in ("t", "T", "diag") and shapes.least_rank(shape) == 2:
        return exactly(shape, 2)
    if name == "transpose":
        return _with_axes(shape, [integer(value) or 0 for value in call.args[1:]])
    if name in _LEAST_RANKS:
        return at_least(shape, _LEAST_RANKS[name])
    return _with_axes(shape, axes_argument(reduction_dim(name, call)) or [])


def _with_axes(shape: Shape, axes: list[int]) -> Shape:
    """Operations accept the axes 0 and -1 of a scalar too, so those show nothing."""
    rank = max(max(axes) + 1, -min(axes)) if axes else 0
    return at_least(shape, rank) if rank > 1 else shape


def note_loss(run: Interpreter, unreduced: str, inputs: list[Tensor]) -> None:
    """torch warns or raises unless an elementwise loss gets two tensors of one shape."""
    if unreduced == "element" and len(inputs) == 2:
        for tensor, other in (inputs, inputs[::-1]):
            is_open = shapes.rest_index(tensor.shape) == len(tensor.shape) - 1
            if is_open and (rank := shapes.rank(other.shape)):
                learn(run, tensor, exactly(tensor.shape, rank))
                tensor.caveats |= caveats.RANK if run.watched else 0


def _asked(run: Interpreter, value: Shaped) -> Shaped:
    if (tensor := tensor_behind(value)) and tensor.has_guessed_sizes:
        run.frame.has_guessed_sizes = True
    return tensor or value


def shape_of(run: Interpreter, value: Shaped) -> Value:
    """`value.shape`, or `value.size()`."""
    value = _asked(run, value)
    shape = _as_batch_of_one(run, value)
    if shapes.rank(shape) is None:
        shape = _with_wanted_end(run.here, learn(run, value, _as_read(run, shape)))
    return shape_value(run, _with_batch(value, shape), value)


def size_of(run: Interpreter, value: Shaped, call: Call) -> Value:
    """`value.size(...)`."""
    value, dim = _asked(run, value), call.get(0, "dim")
    if dim is None:
        return shape_of(run, value)
    if (axis := integer(dim)) is None:
        return from_size(run, None)
    shape = learn(run, value, _with_axes(value.shape if axis else _as_batch_of_one(run, value), [axis]))
    return from_size(run, shapes.size_at(_with_batch(value, at_least(shape, 1) if not axis else shape), axis))


def rank_of(run: Interpreter, value: Shaped) -> Value:
    """`value.ndim`, or `value.dim()`."""
    value = tensor_behind(value) or value
    shape = value.shape
    if shapes.rank(shape) is None:
        shape = learn(run, value, _as_checked(run.here, run.here.node, shape))
    return rank_value(run, shape, value)


def _as_batch_of_one(run: Interpreter, value: Shaped) -> Shape:
    """The shape, marked as a batch of one if the code checks `assert x.size(0) == 1` or the like."""
    shape = value.shape
    if not shape or not _is_required_to_be_one(run.here):
        return shape
    first, *others = at_least(shape, 1)
    return shape if isinstance(first, int) else learn(run, value, (Batch.LONE, *others))


def _is_required_to_be_one(site: Site) -> bool:
    """Whether the code asserts that the first size read at `site` is 1, directly or through a variable."""
    parents, size = site.file.parents, site.node
    parent = parents.get(size)
    if isinstance(parent, ast.Subscript) and number_in(parent.slice) == 0:
        size, parent = parent, parents.get(parent)
    if not isinstance(parent, ast.Assign):
        return _demands_one(site, size)
    name = (_targets(parent) or parent.targets)[0]
    return isinstance(name, ast.Name) and name.id in _required_to_be_one(site, parents[parent])


def _required_to_be_one(site: Site, block: ast.AST) -> set[str]:
    """The variables that the statements right inside `block` check to be one."""
    if block not in _ONES:
        checks = (part for part in ast.iter_child_nodes(block) if isinstance(part, ast.Assert | ast.If))
        nodes = (node for check in checks for node in ast.walk(check.test))
        _ONES[block] = {node.id for node in nodes if isinstance(node, ast.Name) and _demands_one(site, node)}
    return _ONES[block]


def _demands_one(site: Site, size: ast.AST) -> bool:
    test = site.file.parents.get(size)
    if not isinstance(test, ast.Compare) or _required(site, test) is not ast.Eq:
        return False
    return any(number_in(side) == 1 for side in (test.left, *test.comparators))


def _with_batch(value: Shaped, shape: Shape) -> Shape:
    """The first size of a tensor that is no weight counts samples, if nothing says otherwise."""
    is_unknown = shape[:1] == (None,) and isinstance(value, Tensor) and not value.is_parameter
    return (Batch.SIZE, *shape[1:]) if is_unknown else shape


def is_taken_apart(site: Site) -> bool:
    """Whether the value of the expression is at once indexed or unpacked."""
    parent = site.file.parents.get(site.node)
    return isinstance(parent, ast.Subscript) or _targets(parent) is not None


def _targets(statement: ast.AST | None) -> list[ast.expr] | None:
    target = statement.targets[0] if isinstance(statement, ast.Assign) else None
    return target.elts if isinstance(target, ast.Tuple | ast.List) else None


def number_in(node: ast.AST | None) -> int | None:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return (number := number_in(node.operand)) and -number
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None


def _with_items(shape: Shape, items: list[ast.expr]) -> Shape:
    plain = sum(not isinstance(item, ast.Starred) for item in items)
    return exactly(shape, plain) if plain == len(items) else at_least(shape, plain)


def _as_read(run: Interpreter, shape: Shape) -> Shape:
    """What the code around the `.shape` that is being read needs it to be."""
    site = run.here
    parents = site.file.parents
    parent = parents.get(site.node)
    if (targets := _targets(parent)) is not None:
        return _with_items(shape, targets)
    if isinstance(parent, ast.Subscript) and parent.value is site.node:
        if (axis := number_in(parent.slice)) is not None:
            return at_least(shape, axis + 1 if axis >= 0 else -axis)
        targets = _targets(parents.get(parent))
        return at_least(shape, shapes.least_rank(_with_items(shapes.ANY, targets))) if targets else shape
    if isinstance(parent, ast.Call) and isinstance(parent.func, ast.Name) and parent.func.id == "len":
        return _as_checked(site, parent, shape)
    if isinstance(parent, ast.Compare) and _required(site, parent) is ast.Eq:
        for other in (parent.left, *parent.comparators):
            if isinstance(other, ast.Tuple):
                shape = _with_items(shape, other.elts)
            elif (like := _shape_named(run, other)) is not None:
                rank = shapes.rank(like)
                shape = at_least(shape, len(like) - 1) if rank is None else exactly(shape, rank)
    return shape


def _with_wanted_end(site: Site, shape: Shape) -> Shape:
    """The shape with the sizes spelled out that `[0]`, `[1:]` or `[:-1]` is about to take or drop."""
    parent = site.file.parents.get(site.node)
    if not isinstance(parent, ast.Subscript) or parent.value is not site.node:
        return shape
    if isinstance(parent.slice, ast.Slice):
        ends = [number_in(parent.slice.lower) or 0, number_in(parent.slice.upper) or 0]
    else:
        ends = [0 if (axis := number_in(parent.slice)) is None else axis + (axis >= 0)]
    leading, trailing = max(*ends, 0), -min(*ends, 0)
    if leading + trailing > shapes.least_rank(shape):
        return shape  # a slice may ask for more axes than there are
    shape = shapes.with_ends(shape, leading, trailing)
    return (Rest.PLAIN, *shape[1:]) if trailing > 1 and shape[0] is Rest.BATCHED else shape


def _shape_named(run: Interpreter, node: ast.expr) -> Shape | None:
    """The shape that `name.shape` or `name.size()` stands for."""
    match node:
        case ast.Attribute(ast.Name(name), "shape") | ast.Call(ast.Attribute(ast.Name(name), "size"), [], []):
            tensor = tensor_behind(narrow(run.frame.scope.names.get(name, MISSING), run.pc))
            return tensor.shape if tensor else None
    return None


def _as_checked(site: Site, rank: ast.AST, shape: Shape) -> Shape:
    """The shape that gets past `assert x.ndim == 4` or `if x.ndim < 3: raise`."""
    test = site.file.parents.get(rank)
    if not isinstance(test, ast.Compare) or test.left is not rank:
        return shape
    relation, bound = _required(site, test), number_in(test.comparators[0])
    if bound is not None and relation in (ast.Gt, ast.GtE):
        return at_least(shape, bound + (relation is ast.Gt))
    return exactly(shape, bound) if bound is not None and relation is ast.Eq else shape


_OPPOSITES: dict[type, type] = {ast.NotEq: ast.Eq, ast.Lt: ast.GtE, ast.LtE: ast.Gt}


def _required(site: Site, test: ast.Compare) -> type | None:
    """The relation without which the statement around `test` raises."""
    relations = {type(relation) for relation in test.ops}
    around = site.file.parents.get(test)
    joined_by = type(around.op) if isinstance(around, ast.BoolOp) else None
    if isinstance(around, ast.BoolOp):
        around = site.file.parents.get(around)
    if isinstance(around, ast.Assert) and joined_by is not ast.Or and len(relations) == 1:
        return relations.pop()
    if isinstance(around, ast.If) and isinstance(around.body[0], ast.Raise) and joined_by is not ast.And:
        return _OPPOSITES.get(relations.pop()) if len(test.ops) == 1 else None
    return None
