"""What a result means: whether it is a loss, how it was reduced, and which numbers it holds."""

from __future__ import annotations

from operator import attrgetter

from gradsight.domain import shapes
from gradsight.domain.choices import tensor_behind
from gradsight.domain.events import DeadTerm, OuterDifference, Reduction
from gradsight.domain.guards import UNSURE
from gradsight.domain.shapes import ANY_BATCH, Batch, Rest, Shape
from gradsight.domain.sums import signed_terms
from gradsight.domain.tape import formula_of
from gradsight.domain.tensors import Cut, Derivation, Domain, Loss, Snapshot, Tensor
from gradsight.domain.trace import Moment
from gradsight.domain.value_events import ClassesChosen, SoftmaxOfOne
from gradsight.domain.values import Call, Const, Seq, Unknown, Value, constant, integer, is_none, is_number
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch import recipes
from gradsight.libraries.torch.operands import Match
from gradsight.libraries.torch.shape_rules import REDUCTIONS

REARRANGING = frozenset(
    (
        "view view_as reshape reshape_as flatten ravel squeeze unsqueeze transpose t T mT permute "
        "contiguous clone expand expand_as repeat getitem narrow select movedim flip roll detach to "
        "type_as"
    ).split()
)
# These keep the shape, but each element of the result depends on several.
_MIXING = frozenset({"cumsum", "cumprod", "logcumsumexp", "softmax", "log_softmax"})
_JOINING = frozenset({"cat", "concat", "stack"})
_SCALING = frozenset({"mul", "div", "true_divide", "multiply", "divide"})
_ARITHMETIC = _SCALING | {"add", "sub", "neg"}
_MAKES = {
    "softmax": "softmax",
    "log_softmax": "log_softmax",
    "sigmoid": "sigmoid",
    "expit": "sigmoid",
    "logsigmoid": "log_sigmoid",
    **dict.fromkeys(
        ["linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d", "conv_transpose2d"], "logits"
    ),
}
_CONVERTS = {
    ("log", "softmax"): "log_softmax",
    ("log", "sigmoid"): "log_sigmoid",
    ("exp", "log_softmax"): "softmax",
    ("exp", "log_sigmoid"): "sigmoid",
}
_LOG_LIKELIHOODS = ("log_sigmoid", "log_softmax")
_WEIGHING = _SCALING | {"masked_fill", "where"}
_KEEP_AXES = frozenset("contiguous clone detach to type_as flip roll".split())
_KEEP_LAST_AXIS = _JOINING | set("view view_as reshape reshape_as flatten expand expand_as narrow".split())
_CLAMPS = frozenset({"clamp", "clip", "clamp_min", "clamp_max"})
_STARTS_DOMAIN = _CLAMPS | {*_MAKES, "one_hot", "scatter", "div"}
_domain_of, _loss_of = attrgetter("domain"), attrgetter("loss")


def derive(run: Interpreter, name: str, found: Match, call: Call, result: Tensor) -> None:
    _derive(run, name, found, call, result)
    if name in ("softmax", "log_softmax"):
        dim = call.get(1, "dim", "axis")
        axis = implicit_axis(result.shape) if is_none(dim) else integer(dim)
        if axis is not None and shapes.size_at(result.shape, axis) == 1:
            run.emit(SoftmaxOfOne(run.moment(), formula_of(result), axis, result.node))
    elif name == "multinomial":
        note_choice(run, found.tensors[0])
    if run.watched:
        recipes.note(run, name, found, call, result)


def _derive(run: Interpreter, name: str, found: Match, call: Call, result: Tensor) -> None:
    inputs = found.tensors
    if name in _STARTS_DOMAIN or any(map(_domain_of, inputs)):
        result.domain = _domain(run, name, inputs, call)
    if result.domain and result.domain.kind not in ("logits", "clamped", "one_hot") and name not in _MAKES:
        result.domain = _passed_on(result.domain, name, inputs[0].shape, call)
    has_loss = any(map(_loss_of, inputs))
    is_telling = name in _WEIGHING or (has_loss and any(tensor.loss and tensor.shape for tensor in inputs))
    if is_telling and result.storage is not inputs[0].storage and name not in REARRANGING:
        arguments = [v if type(v) is Tensor else _number_or_tensor(v) for v in call.values]
        result.storage.made_by = Derivation(name, run.here, tuple(arguments))
    if result.dtype == "bool" or name in ("argmax", "argmin"):
        return
    if (name in REDUCTIONS and len(inputs) == 1) or name in ("dot", "dist"):
        _reduced(run, name, inputs[0], result)
    elif name in REARRANGING:
        source = inputs[0]
        result.loss, result.scaling, result.terms = source.loss, source.scaling, (source,)
        result.axis_added = source.axis_added
        if result.shape.count(1) > source.shape.count(1):
            result.axis_added = "reshape" if name in ("view", "reshape") else "unsqueeze"
    elif name in _JOINING:
        if has_loss and (loss := _leading_loss(inputs)):
            result.loss, result.terms = loss._replace(reduction="none", chosen_at=run.here), tuple(inputs)
    elif (found.facts.broadcasts or name in REDUCTIONS) and name not in _MIXING:
        _combined(run, name, inputs, call, result, _leading_loss(inputs) if has_loss else None)


def _number_or_tensor(value: Value) -> Tensor | float | None:
    return constant(value) if is_number(value) else tensor_behind(value)


def _passed_on(domain: Domain, name: str, shape: Shape, call: Call) -> Domain:
    """What is still known of an activation after one more operation."""
    if name not in REARRANGING and name not in _JOINING:
        return domain._replace(is_processed=True)
    keeps_axis = name in _KEEP_AXES or (name in _KEEP_LAST_AXIS and domain.axis == -1)
    return domain if keeps_axis else domain._replace(axis=_moved(domain.axis, name, shape, call))


def _moved(axis: int | None, name: str, shape: Shape, call: Call) -> int | None:
    """Where a `transpose` or a `permute` puts an axis."""
    rank = shapes.rank(shape)
    if axis is None or not rank or name not in ("transpose", "permute"):
        return None
    given = (
        part for value in call.args[1:] for part in (value.values if isinstance(value, Seq) else [value])
    )
    order = [number % rank for value in given if (number := integer(value)) is not None]
    if name == "transpose" and len(order) == 2:
        swapped = dict(zip(order, order[::-1], strict=True))
        order = [swapped.get(place, place) for place in range(rank)]
    if sorted(order) != list(range(rank)):
        return None
    return softmax_axis(shape, Const(order.index(axis % rank)))


def softmax_axis(shape: Shape, dim: Value | None) -> int | None:
    """The last axis is -1, however it is written."""
    axis, rank = integer(dim), shapes.rank(shape)
    return -1 if rank and axis == rank - 1 else axis


def implicit_axis(shape: Shape) -> int | None:
    """The axis that torch picks for a softmax without `dim`."""
    rank = shapes.rank(shape)
    return None if rank is None else 0 if rank in (0, 1, 3) else 1


def note_choice(run: Interpreter, weights: Tensor) -> None:
    """A class is drawn along the last axis of `weights`."""
    if weights.domain is not None and weights.domain.kind in ("softmax", "log_softmax"):
        run.emit(ClassesChosen(run.moment(), formula_of(weights)))


def derive_in_place(run: Interpreter, name: str, found: Match, call: Call, outcome: Tensor) -> None:
    """`outcome` is what the out-of-place form would have given."""
    target = found.tensors[0]
    outcome.grad, outcome.node = target.grad, target.node
    _derive(run, name, found, call, outcome)
    target.terms = (*target.terms, outcome)
    target.scaling = outcome.scaling
    # A write on some runs only leaves the tensor's meaning in doubt.
    is_certain = run.covers(target.born)
    if is_certain or outcome.domain == target.domain:
        target.domain = outcome.domain
    else:
        target.domain = None
    target.shape = outcome.shape if is_certain else shapes.common(target.shape, outcome.shape)
    target.loss = outcome.loss or target.loss
    if (owner := target.base or target.storage.data_of) is not None and owner.domain != target.domain:
        owner.domain = None
    if run.watched:
        recipes.note_in_place(run, name, found, call)


def _leading_loss(inputs: list[Tensor]) -> Loss | None:
    """The loss that best explains the shape of a combination."""
    losses = [(shapes.has_many(t.shape), t.is_torch_loss, -index) for index, t in enumerate(inputs) if t.loss]
    return inputs[-max(losses)[2]].loss if losses else None


def _reduced(run: Interpreter, name: str, source: Tensor, result: Tensor) -> None:
    function = source.loss.function if source.loss else ""
    if source.loss and shapes.is_single(source.shape):
        result.loss, result.scaling = source.loss, source.scaling
    elif shapes.is_single(result.shape):
        if source.loss or result.grad or result.cut:
            result.loss = Loss(name.removeprefix("vector_"), run.here, function)
        result.scaling = "mean" if name == "mean" and source.scaling != "scaled" else source.scaling
    elif function:
        result.loss = source.loss if shapes.has_many(result.shape) else Loss(name, run.here, function)
    elif result.grad or result.cut:
        result.loss = Loss("none", run.here)
    result.terms, result.reduced_by = (source,), name
    if name in ("mean", "sum") and run.here.file.path in run.watched:
        run.emit(Reduction(run.moment(), name, Snapshot.of(source), Snapshot.of(result)))


def _combined(
    run: Interpreter, name: str, inputs: list[Tensor], call: Call, result: Tensor, loss: Loss | None
) -> None:
    if (
        loss
        and shapes.has_many(result.shape)
        and not any(t.loss and shapes.has_many(t.shape) for t in inputs)
    ):
        loss = Loss("none", run.here, loss.function) if loss.function else None  # broadcast: unreduced again
    squares = name in ("pow", "square", "abs") or (name == "mul" and inputs[0] is inputs[-1])
    if squares and inputs[0].is_difference and loss is None:
        loss = Loss("none", run.here)
        if result.shape == ANY_BATCH:
            result.shape = (Batch.SIZE, Rest.PLAIN)
    if name == "neg" and loss is None and result.grad and (inputs[0].domain or ("",))[0] in _LOG_LIKELIHOODS:
        loss = Loss("none", run.here) if shapes.has_many(result.shape) else None
    if loss and loss.reduction == "sum" and name == "div" and (mean := _mean_of(inputs, call)):
        loss = Loss(mean, run.here, loss.function)
    result.loss = loss
    if name in _CLAMPS and inputs[0].reduced_by and not result.grad & ~UNSURE:
        result.terms = (inputs[0],)  # as in `mask.sum().clamp(min=1)`
    if name in _ARITHMETIC:
        result.terms = tuple(inputs[:1] if "div" in name else inputs)
        result.negated = _negated(name, result.terms, call)
    result.scaling = _scaling(name, inputs, call)
    for tensor in inputs:
        if tensor.axis_added > result.axis_added:
            result.axis_added = tensor.axis_added
    if name == "sub" and len(inputs) == 2:
        result.is_difference = any(tensor.grad & ~UNSURE for tensor in inputs)
    _note_outer_difference(run, name, inputs, result)
    if name in ("add", "sub") and result.node and loss and shapes.is_single(result.shape):
        for value in call.args[:2]:
            if cut := _dead_term(run, name, value):
                run.emit(DeadTerm(run.moment(), cut, result, name == "sub"))


def _mean_of(inputs: list[Tensor], call: Call) -> str:
    """The kind of mean that dividing a sum gives, if the divisor counts what was summed."""
    divisor = call.get(1, "other")
    if isinstance(divisor, Const | Unknown) and divisor.counts_elements:
        return "mean"
    if len(inputs) < 2 or inputs[1].grad & ~UNSURE:
        return ""
    for count in (term.tensor for term in signed_terms(inputs[1]) if term.tensor.reduced_by == "sum"):
        masks = {term.tensor for term in signed_terms(count.terms[0])}
        if any(mask.dtype == "bool" for mask in masks) or any(
            t.tensor in masks for t in signed_terms(inputs[0])
        ):
            return "masked mean"
    return ""


def _note_outer_difference(run: Interpreter, name: str, inputs: list[Tensor], result: Tensor) -> None:
    """Note a difference like `(N, 1) - (N,)`. One with no gradient is emitted once it enters the graph."""
    pending: tuple[Moment, Snapshot, Snapshot] | None
    pair = [tensor.shape for tensor in inputs] if name == "sub" and len(inputs) == 2 else None
    if pair and (spare_axis(*pair) or is_stacked_column(*pair)):
        pending = run.moment(), Snapshot.of(inputs[0]), Snapshot.of(inputs[1])
    elif len(result.shape) > 1:
        for tensor in inputs:
            if pending := run.memo.get(("outer difference", tensor)):
                break
    else:
        return
    if pending and result.node:
        at, left, right = pending
        run.emit(OuterDifference(at._replace(guard=run.pc & at.context), left, right, result.node))
    elif pending:
        run.memo["outer difference", result] = pending


def _negated(name: str, terms: tuple[Tensor, ...], call: Call) -> tuple[Tensor, ...]:
    if name in ("add", "sub"):
        second = tensor_behind(call.get(1, "other"))
        subtracts = (name == "sub") != _is_negative(call.kwargs.get("alpha"))
        return (second,) if second and subtracts else ()
    return terms if name == "neg" or any(map(_is_negative, call.values)) else ()


def _is_negative(value: Value | None) -> bool:
    return type(value) is Const and is_number(value) and bool(value.value < 0)


def _dead_term(run: Interpreter, name: str, value: Value) -> Cut | None:
    """Where a term lost its gradient. None for a subtracted baseline, which is detached on purpose."""
    term = tensor_behind(value)
    if term is None:
        return value.cut if isinstance(value, Unknown) and name == "add" else None
    if term.loss is None or term.grad & run.pc or (name == "sub" and not term.is_torch_loss):
        return None
    return term.cut


def spare_axis(left: Shape, right: Shape) -> int | None:
    """For `(N, 1)` against `(N,)`, or `(N, 1, H, W)` against `(N, H, W)`: the axis too many, from the end."""
    longer, shorter = (left, right) if len(left) >= len(right) else (right, left)
    if shapes.rank(longer) is None and longer[-1:] == (1,) and shapes.rank(shorter) == 1:
        longer = (None if isinstance(longer[0], Rest) else longer[0], 1)
    if None in (shapes.rank(longer), shapes.rank(shorter)) or not shorter or len(longer) != len(shorter) + 1:
        return None
    if 1 in (longer[0], shorter[0]) or not (shapes.is_many(longer[0]) or shapes.is_many(shorter[0])):
        return None
    for axis in (1, len(longer) - 1):
        pairs = zip((*longer[:axis], *longer[axis + 1 :]), shorter, strict=True)
        if longer[axis] == 1 and not any(
            isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs
        ):
            return axis - len(longer)
    return None


def is_stacked_column(left: Shape, right: Shape) -> bool:
    """`(N, 1, 1, 1)` against `(N,)`, as after a convolution down to one pixel."""
    longer, shorter = (left, right) if len(left) >= len(right) else (right, left)
    is_column = len(longer) > 2 and shapes.is_single(longer[1:])
    return is_column and len(shorter) == 1 and spare_axis(longer[:2], shorter) is not None


def _scaling(name: str, inputs: list[Tensor], call: Call) -> str:
    before = ""
    for tensor in inputs:
        if tensor.scaling and before != "mean":
            before = tensor.scaling
    if name not in _SCALING or len(call.args) < 2:
        return before
    factor = next(filter(is_number, call.args[:2]), None)
    if isinstance(factor, (Const, Unknown)) and factor.counts_elements:
        return "scaled" if before else "mean"
    is_loss = before or (factor is not None and inputs[0].is_torch_loss)  # the mean may come afterwards
    is_kept = not is_loss or (name in ("mul", "multiply") and abs(constant(factor, 0)) >= 1)
    return before if is_kept else "scaled"


def _domain(run: Interpreter, name: str, inputs: list[Tensor], call: Call) -> Domain | None:
    source = inputs[0].domain
    kinds = [tensor.domain.kind if tensor.domain else "" for tensor in inputs]
    if name == "one_hot" or (
        name == "scatter" and constant(call.get(3, "value")) == 1 and not inputs[0].grad
    ):
        return Domain("one_hot", run.here)
    if name in ("matmul", "mm", "bmm") and kinds == ["softmax", "one_hot"]:
        return source  # each class gets the sum of some of the probabilities
    if name in _MAKES:
        # Without a trained weight, a product may be a mixture or a blur of probabilities.
        signed = [tensor.base or tensor for tensor in inputs if _is_signed(tensor)]
        is_fixed = kinds[0] in ("softmax", "sigmoid") and not any(tensor.grad for tensor in signed)
        is_mixture = _MAKES[name] == "logits" and (is_fixed or not signed)
        axis = softmax_axis(inputs[0].shape, call.get(1, "dim", "axis")) if "softmax" in name else None
        return None if is_mixture else Domain(_MAKES[name], run.here, axis)
    if name in ("add", "sub") and "logits" in kinds and len(inputs) > 1 and all(map(_is_signed, inputs)):
        return next(tensor.domain for tensor in inputs if tensor.domain)
    if name in _CLAMPS:
        return _clamped(run, source, call)
    if (
        name == "div"
        and len(inputs) == 2
        and inputs[1].terms == (inputs[0],)
        and inputs[1].reduced_by in ("max", "amax")
    ):
        return Domain("clamped", run.here)
    if ("softmax" in kinds or "sigmoid" in kinds) and _mixes_probabilities(name, kinds, call):
        return next(t.domain for t in inputs if t.domain and (t.domain.kind == "softmax" or len(inputs) == 1))
    if source is None:
        return None
    if name in REARRANGING or (name in _JOINING and len(set(kinds)) == 1):
        return source
    if (name, source.kind) in _CONVERTS:
        return Domain(_CONVERTS[name, source.kind], run.here, source.axis)
    if source.kind == "logits" and name in ("mean", "batch_norm", "layer_norm", "dropout", "interpolate"):
        return source
    by_setting = (
        name in _SCALING
        and isinstance(call.get(1), Unknown)
        and not inputs[-1].terms
        and source.kind == "clamped"
    )
    if (len(inputs) == 1 or by_setting) and name in _ARITHMETIC and source.kind in ("logits", "clamped"):
        # Subtracting a number that is not known, such as the minimum, may be a way to normalise.
        is_kept = name != "sub" or (source.kind == "logits" and not isinstance(call.get(1), Unknown))
        return source if is_kept else None
    is_pooling = name == "mean" or (name in ("amax", "max") and len(inputs) == 1 and source.kind == "sigmoid")
    is_epsilon = name == "add" and any(abs(constant(v, 1)) < 1e-3 for v in call.args if is_number(v))
    return source if is_epsilon or (is_pooling and source.kind in ("softmax", "sigmoid")) else None


def _mixes_probabilities(name: str, kinds: list[str], call: Call) -> bool:
    """`1 - gate`, `gate * p + (1 - gate) * q` and `(p + q) / 2` are probabilities again."""
    numbers = [number for value in call.args[:2] if is_number(value) and (number := constant(value))]
    if name == "sub":
        return kinds == ["sigmoid"] and constant(call.args[0]) == 1
    if name in ("mul", "div") and kinds == ["softmax"] and numbers:
        return 0 < numbers[0] <= 1 if name == "mul" else numbers[0] >= 1 and not is_number(call.args[0])
    if name == "mul":
        return sorted(kinds) == ["sigmoid", "softmax"]
    return name in ("add", "scatter_add") and len(kinds) > 1 and kinds[0] == kinds[-1] == "softmax"


def _is_signed(tensor: Tensor) -> bool:
    """Whether it is a layer's raw output or a trained weight."""
    base = tensor.base or tensor
    return (
        base.is_parameter
        or (base.is_leaf and bool(base.grad & ~UNSURE))
        or (tensor.domain or ("",))[0] == "logits"
    )


def _clamped(run: Interpreter, source: Domain | None, call: Call) -> Domain | None:
    if source is not None and source.kind not in ("logits", "clamped"):
        return source
    lower = constant(call.get(1, "min"))
    # `clamp(min=1e-8)` on an unknown tensor guards against log(0), so it may hold probabilities.
    is_no_guard = isinstance(lower, int | float) and not 0 < lower < 0.01
    return Domain("clamped", run.here) if source or is_no_guard else None
