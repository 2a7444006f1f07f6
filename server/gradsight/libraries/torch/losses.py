"""The losses of torch.nn and torch.nn.functional."""

from __future__ import annotations

import ast
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from gradsight.domain import shapes
from gradsight.domain.choices import join, narrow
from gradsight.domain.events import LegacyReduction, LossCall
from gradsight.domain.guards import FALSE, TRUE, Origin
from gradsight.domain.shapes import ANY, SCALAR, Batch, Dim, Rest, Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Derivation, Loss, Snapshot, Tensor
from gradsight.domain.values import NO, NONE, Call, Class, Const, Instance, Unknown, Value, constant, is_none
from gradsight.interp import recording
from gradsight.interp.builtins import containers
from gradsight.interp.core import by_name, calls, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.records import named_tuple_class
from gradsight.libraries.registry import NAMES, define_class, field, function, method, named_arguments, put
from gradsight.libraries.torch import creation, loss_targets, proven_shapes, rank_from_use
from gradsight.libraries.torch.modules import MODULE
from gradsight.libraries.torch.operands import assume_prediction, match, tensor_or_any
from gradsight.libraries.torch.operations import derived, make_results
from gradsight.syntax.files import Site


class Spec(NamedTuple):
    module: str
    function: str
    inputs: str
    module_options: str  # "*" stands for "size_average reduce reduction"
    function_options: str | None = None  # where they differ
    unreduced: str = "element"  # one value per "element", "class" vector, "row" or "sequence"
    expects: str = ""


_PAIR = "input target"
_IGNORING = "weight size_average ignore_index reduce reduction"
SPECS = (
    Spec("L1Loss", "l1_loss", _PAIR, "*"),
    Spec("MSELoss", "mse_loss", _PAIR, "*"),
    Spec("SmoothL1Loss", "smooth_l1_loss", _PAIR, "* beta"),
    Spec("HuberLoss", "huber_loss", _PAIR, "reduction delta"),
    Spec("SoftMarginLoss", "soft_margin_loss", _PAIR, "*", expects="logits"),
    Spec("HingeEmbeddingLoss", "hinge_embedding_loss", _PAIR, "margin *"),
    Spec("KLDivLoss", "kl_div", _PAIR, "* log_target", expects="log-probabilities"),
    Spec("BCELoss", "binary_cross_entropy", _PAIR, "weight *", expects="probabilities"),
    Spec("BCEWithLogitsLoss", "binary_cross_entropy_with_logits", _PAIR, "weight *", expects="logits"),
    Spec("PoissonNLLLoss", "poisson_nll_loss", _PAIR, "log_input full size_average eps reduce reduction"),
    Spec("GaussianNLLLoss", "gaussian_nll_loss", "input target var", "", "full eps reduction"),
    Spec("MarginRankingLoss", "margin_ranking_loss", "input1 input2 target", "margin *"),
    Spec("CrossEntropyLoss", "cross_entropy", _PAIR, _IGNORING, None, "class", "logits"),
    Spec("NLLLoss", "nll_loss", _PAIR, _IGNORING, None, "class", "log-probabilities"),
    Spec("MultiMarginLoss", "multi_margin_loss", _PAIR, "p margin weight *", None, "row"),
    Spec("MultiLabelMarginLoss", "multilabel_margin_loss", _PAIR, "*", None, "row"),
    Spec("MultiLabelSoftMarginLoss", "multilabel_soft_margin_loss", _PAIR, "weight *", None, "row", "logits"),
    Spec("CosineEmbeddingLoss", "cosine_embedding_loss", "input1 input2 target", "margin *", None, "row"),
    Spec(
        "TripletMarginLoss",
        "triplet_margin_loss",
        "anchor positive negative",
        "margin p eps swap *",
        None,
        "row",
    ),
    Spec(
        "TripletMarginWithDistanceLoss",
        "triplet_margin_with_distance_loss",
        "anchor positive negative",
        "",
        "",
        "row",
    ),
    Spec(
        "CTCLoss",
        "ctc_loss",
        "log_probs targets input_lengths target_lengths",
        "blank reduction",
        None,
        "sequence",
        "log-probabilities",
    ),
    Spec("LinearCrossEntropyLoss", "linear_cross_entropy", "input linear_weight target", "", "", "target"),
)

LOSS = define_class("torch.nn._Loss", MODULE)
WEIGHTED_LOSS = define_class("torch.nn._WeightedLoss", LOSS)
_SPEC_OF: dict[Class, Spec] = {}


def spec_of(cls: Class) -> Spec | None:
    return next((_SPEC_OF[base] for base in cls.order if base in _SPEC_OF), None)


def _signature(options: str) -> str:
    return options.replace("*", "size_average reduce reduction")


def _reduction(run: Interpreter, call: Call, signature: str) -> Value:
    """The reduction that a call asks for. The old arguments override `reduction`, as in torch."""
    given = named_arguments(call, signature)
    average, reduces = given.get("size_average") or NONE, given.get("reduce") or NONE
    in_doubt = call.more_kwargs or (call.more_args and "reduction" in signature)
    modern = given.get("reduction") or (run.unknown("str") if in_doubt else Const("mean"))
    if is_none(average) and is_none(reduces):
        return modern
    unset = [operators.truth(run, operators.compare(run, "is", value, NONE)) for value in (average, reduces)]
    averages, is_reduced = (
        none | operators.truth(run, v) for none, v in zip(unset, (average, reduces), strict=True)
    )
    legacy = join(
        [
            (~is_reduced, Const("none")),
            (is_reduced & averages, Const("mean")),
            (is_reduced & ~averages, Const("sum")),
        ]
    )
    names = signature.split()[: len(call.args)]
    positions = [index for index, name in enumerate(names) if name in ("size_average", "reduce", "reduction")]
    if run.settle(unset[0] & unset[1]) is FALSE:
        run.emit(LegacyReduction(run.moment(), constant(narrow(legacy, run.pc), ""), positions))
    return narrow(join([(unset[0] & unset[1], modern), (~(unset[0] & unset[1]), legacy)]), run.pc)


def _unreduced(spec: Spec, inputs: list[Tensor]) -> Shape:
    first, target = inputs[0].shape, inputs[-1].shape
    if spec.unreduced == "element":
        shape = reduce(shapes.broadcast, (tensor.shape for tensor in inputs))
    elif spec.unreduced == "sequence":
        shape = () if shapes.rank(first) == 2 else (shapes.size_at(first, 1) or Batch.SIZE,)
    elif spec.unreduced == "target":
        shape = target
    elif shapes.rank(first) == 1:
        shape = SCALAR
    elif spec.unreduced == "row":
        shape = shapes.reduce(first, [-1], keep=False)
    elif shapes.rank(first) is None and inputs[-1].dtype == "int" and shapes.rank(target) is not None:
        shape = target
    else:
        shape = shapes.reduce(first, [1], keep=False)
    if any(shapes.is_lone(tensor.shape) for tensor in inputs):
        return shape
    if shape[:1] == (Batch.MASKED,):
        return (Batch.MASKED_SAMPLES, *shape[1:])
    # Nobody asks for one value per sample without a batch of samples.
    if shape and (isinstance(shape[0], Rest) or _is_open(shape[0])) and not shapes.has_many(shape):
        return (Batch.SIZE, Rest.PLAIN) if isinstance(shape[0], Rest) else (Batch.SIZE, *shape[1:])
    return shape


def reduced_shape(function: str, inputs: list[Snapshot]) -> Shape:
    """The shape of what a loss takes the mean or the sum of."""
    spec = next(spec for spec in SPECS if spec.function == function)
    return _unreduced(spec, [replace(seen.tensor, shape=seen.shape) for seen in inputs])


def _is_open(size: Dim) -> bool:
    """Whether nothing is known of a size, as after `int(windows.shape[0] / count)`."""
    if isinstance(size, Symbol):
        return size.origin is Origin.OPAQUE and not size.has_default and not size.tests
    return size is None


def _divisor_options(spec: Spec, given: dict[str, Value]) -> tuple[str, ...]:
    """The given options that make the loss's own mean differ from the mean of its elements."""
    names = ("ignore_index", "weight") if spec.unreduced == "class" else ()
    return tuple(name for name in names if not is_none(given.get(name)))


def compute(
    run: Interpreter,
    spec: Spec,
    given: dict[str, Value],
    reduction: Value,
    chosen_at: Site,
    is_module: bool = False,
) -> Value:
    values = [given.get(name) or run.unknown() for name in spec.inputs.split()]
    if isinstance(reduction, Unknown):
        reduction = containers.likely_values(run, reduction)

    def with_options(chosen: list[Value]) -> Value:
        how, log_target, *operands = chosen
        inputs = [tensor_or_any(run, value) for value in operands]
        name = constant(how) if constant(how) in ("none", "mean", "sum", "batchmean") else "unknown"
        if spec.function in loss_targets.CHECKED:
            loss_targets.check(run, spec.function, inputs[0], inputs[1], given.get("ignore_index"))
        assume_prediction(inputs[0])
        rank_from_use.note_loss(run, spec.unreduced, inputs)
        seen, domains = [Snapshot.of(tensor) for tensor in inputs], [tensor.domain for tensor in inputs]
        is_log = bool(log_target.value) if isinstance(log_target, Const) else None
        setting = run.trace.written_at(how)
        run.emit(LossCall(run.moment(), spec.function, name, chosen_at, seen, domains, is_log, setting))
        shape = _unreduced(spec, inputs) if name == "none" else ANY if name == "unknown" else SCALAR
        call = Call(list(inputs))
        found = match(run, f"nn.functional.{spec.function}", call)
        if found is None:
            result = derived(run, shape, inputs, spec.function, holds=TRUE)
            if run.audit is not None:
                run.audit.escapes.allocate(result)
        else:
            result = make_results(run, spec.function, found, call, [shape])[0]
        if any(tensor.proven_shape is not None for tensor in inputs) or (
            shape and spec.unreduced == "element"
        ):
            proven_shapes.settle(result, ANY if shape else SCALAR)
        result.loss, result.terms = Loss(name, setting or chosen_at, spec.function), ()
        result.scaling = "mean" if "mean" in name else ""
        options = (*_divisor_options(spec, given), *(["module"] if is_module else []))
        result.storage.made_by = Derivation(spec.function, run.here, tuple(inputs), options)
        if run.watched:
            recording.note_recipe(run, spec.function, map(recording.operand, inputs), result, is_loss=True)
        return result

    return run.spread([reduction, given.get("log_target") or NO, *values], with_options)


def _init(signature: str, run: Interpreter, criterion: Instance, call: Call) -> Value:
    for name, value in named_arguments(call, signature).items():
        put(run, criterion, name, value)
    if "log_target" in signature and "log_target" not in criterion.attributes:
        put(run, criterion, "log_target", run.unknown() if call.more_kwargs else NO)
    if "ignore_index" in signature and call.more_kwargs and "ignore_index" not in criterion.attributes:
        put(run, criterion, "ignore_index", run.unknown())
    put(run, criterion, "reduction", _reduction(run, call, signature))
    # If a subclass only passes its argument on, the reduction was chosen where the subclass is built.
    passes_on = not any(isinstance(node, ast.Constant) for node in ast.walk(run.here.node))
    criterion.state = criterion.site if passes_on and criterion.site else run.here
    return NONE


def _forward(spec: Spec, run: Interpreter, criterion: Instance, call: Call) -> Value:
    if spec.unreduced == "target":
        call = call.with_args(*call.args[:1], field(run, criterion, "linear"), *call.args[1:])
    held = criterion.attributes
    settings: dict[str, Value] = {
        name: held[name] for name in ("log_target", "ignore_index", "weight") if name in held
    }
    given = {**named_arguments(call, spec.inputs), **settings}
    reduction = field(run, criterion, "reduction")
    return compute(run, spec, given, reduction, criterion.state or run.here, is_module=True)


def _call_function(spec: Spec, run: Interpreter, call: Call) -> Value:
    options = spec.module_options if spec.function_options is None else spec.function_options
    signature = f"{spec.inputs} {_signature(options)}"
    given = named_arguments(call, signature)
    if call.more_kwargs:
        given.setdefault("ignore_index", run.unknown_here())
    return compute(run, spec, given, _reduction(run, call, signature), run.here)


method(LOSS, "__init__")(partial(_init, _signature("*")))
method(WEIGHTED_LOSS, "__init__")(partial(_init, _signature("weight *")))
for _spec in SPECS:
    _class = define_class(
        f"torch.nn.{_spec.module}", WEIGHTED_LOSS if "weight" in _spec.module_options else LOSS
    )
    _SPEC_OF[_class] = _spec
    method(_class, "__init__")(partial(_init, _signature(_spec.module_options)))
    method(_class, "forward")(partial(_forward, _spec))
    function(f"torch.nn.functional.{_spec.function}", spreads=False)(partial(_call_function, _spec))
NAMES["torch.nn.NLLLoss2d"] = NAMES["torch.nn.NLLLoss"]


@function("torch.nn._reduction.get_enum", "torch.nn.functional._Reduction.get_enum", arity=1)
def _reduction_number(run: Interpreter, call: Call) -> Value:
    """Hand-written losses borrow this from torch's own to check their `reduction`."""
    numbers = {"none": 0, "mean": 1, "elementwise_mean": 1, "sum": 2}
    return by_name.with_name(
        run, call.args[0], lambda name: Const(numbers[name]) if name in numbers else run.unknown_here("int")
    )


_ADAPTIVE = define_class("torch.nn.AdaptiveLogSoftmaxWithLoss", MODULE)
_ADAPTIVE_OUTPUT = named_tuple_class("ASMoutput", ("output", "loss"))


@method(_ADAPTIVE, "__init__")
def _init_adaptive(run: Interpreter, module: Instance, call: Call) -> Value:
    put(run, module, "head", creation.parameter(run, ANY))
    return NONE


@method(_ADAPTIVE, "forward", spreads=True)
def _adaptive(run: Interpreter, module: Instance, call: Call) -> Value:
    inputs = [tensor_or_any(run, value) for value in (call.get(0), field(run, module, "head"))]
    output = derived(run, tensor_or_any(run, call.get(1)).shape, inputs, "adaptive_softmax", holds=TRUE)
    loss = derived(run, SCALAR, [output], "mean")
    loss.loss, loss.scaling = Loss("mean", module.site or run.here, "adaptive_softmax"), "mean"
    return calls.instantiate(run, _ADAPTIVE_OUTPUT, Call([output, loss]))
