"""timm's `create_model`, and its helpers that stand between a model and its backward."""

from __future__ import annotations

from gradsight.domain import shapes
from gradsight.domain.shapes import Batch
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    NO,
    NONE,
    YES,
    Call,
    Const,
    External,
    Instance,
    Native,
    Seq,
    Unknown,
    Value,
    constant,
    is_number,
    pack,
)
from gradsight.interp.builtins import containers
from gradsight.interp.core import attributes, by_name, calls, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.installed import factories, shipped
from gradsight.libraries.registry import (
    NAMES,
    define_class,
    does_nothing,
    field,
    method,
    named_arguments,
    put,
)
from gradsight.libraries.torch import tensors
from gradsight.libraries.torch.operands import tensor_or_any
from gradsight.libraries.torch.sizes import to_size

_SCALER = define_class("timm.utils.NativeScaler")
_MIXUP = define_class("timm.data.Mixup")
_MIXUP_OPTIONS = "mixup_alpha cutmix_alpha cutmix_minmax prob switch_prob mode correct_lam label_smoothing"


def create_model(run: Interpreter, call: Call) -> Value:
    """`timm.create_model` for a name that the project has not registered itself."""
    name = call.get(0, "model_name") or NONE
    rest = Call(call.args[1:], {k: v for k, v in call.kwargs.items() if k != "model_name"})
    rest.more_args, rest.more_kwargs = call.more_args, call.more_kwargs

    def listed(text: object) -> str | None:
        """The name of the shipped summary. A tag for the weights, as in `resnet50.a1_in1k`, is dropped."""
        plain = text.removeprefix("timm/").partition(".")[0] if isinstance(text, str) else ""
        return shipped.factory_name(f"timm.models.{plain}") if plain.islower() else None

    def create(option: Value) -> Value:
        found = listed(constant(option))
        made = factories.make(run, found, rest) if found else None
        return made or calls.call_value(
            run, External("timm.create_model"), rest.with_args(option, *rest.args)
        )

    if isinstance(name, Unknown) and listed(name.symbol.default):
        name = containers.likely_values(run, name)
    return run.each(name, create)


def layer_helper(name: str) -> Value | None:
    """A function of `timm.layers`, which older versions call `timm.models.layers`."""
    if name in ("trunc_normal_", "trunc_normal_tf_", "lecun_normal_", "variance_scaling_"):
        return Native(name, tensors.initialise)
    return Native(name, _to_pair) if name == "to_2tuple" else None


def _to_pair(run: Interpreter, call: Call) -> Value:
    given = call.get(0)
    if isinstance(given, Seq):
        return containers.copy_of(run, given, "tuple")
    return pack(given, given) if given and is_number(given) else run.unknown_here()


@method(_SCALER, "__init__")
def _init_scaler(run: Interpreter, scaler: Instance, call: Call) -> Value:
    put(run, scaler, "_scaler", calls.call_value(run, by_name.resolve(run, "torch.amp.GradScaler"), Call([])))
    return NONE


@method(_SCALER, "__call__")
def _backward_and_step(run: Interpreter, scaler: Instance, call: Call) -> Value:
    given = named_arguments(call, "loss optimizer clip_grad clip_mode parameters create_graph need_update")

    def argument(name: str, default: Value) -> Value:
        return given.get(name) or (run.unknown_here(key=name) if call.more_kwargs else default)

    inner, optimizer = field(run, scaler, "_scaler"), argument("optimizer", NONE)
    limit = argument("clip_grad", NONE)

    def clip() -> Value:
        calls.call_method(run, inner, "unscale_", optimizer)
        by_norm = NAMES["torch.nn.utils.clip_grad_norm_"]
        return calls.call_value(run, by_norm, Call([argument("parameters", NONE), limit]))

    def update() -> Value:
        run.branch(operators.truth(run, operators.compare(run, "is", limit, NONE)), lambda: NONE, clip)
        calls.call_method(run, inner, "step", optimizer)
        return calls.call_method(run, inner, "update")

    scaled = calls.call_method(run, inner, "scale", argument("loss", NONE))
    backward = attributes.get_attribute(run, scaled, "backward")
    calls.call_value(run, backward, Call([], {"create_graph": argument("create_graph", NO)}))
    run.branch(operators.truth(run, argument("need_update", YES)), update, lambda: NONE)
    return NONE


does_nothing(_SCALER, "load_state_dict")


@method(_MIXUP, "__init__")
def _init_mixup(run: Interpreter, mixup: Instance, call: Call) -> Value:
    classes = named_arguments(call, f"{_MIXUP_OPTIONS} num_classes").get("num_classes")
    put(run, mixup, "num_classes", classes or (run.unknown("int") if call.more_kwargs else Const(1000)))
    return NONE


@method(_MIXUP, "__call__")
def _mix(run: Interpreter, mixup: Instance, call: Call) -> Value:
    """It mixes the images in place, and makes the labels dense. A batch has an even number of samples."""
    images = call.get(0, "x") or run.unknown()
    count = shapes.size_at(tensor_or_any(run, images).shape, 0) or Batch.SIZE
    shape = (count, to_size(field(run, mixup, "num_classes")))
    return pack(images, Tensor(shape, run.here, dtype="float", born=run.pc))
