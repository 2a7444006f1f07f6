"""The layers of torch.nn, and the functions of torch.nn.functional that have a switch of their own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gradsight.domain import multiples, shapes
from gradsight.domain.guards import FALSE, TRUE
from gradsight.domain.shapes import Shape
from gradsight.domain.tape import formula_of
from gradsight.domain.tensors import Derivation, Tensor
from gradsight.domain.values import (
    NO,
    NONE,
    YES,
    Call,
    Choice,
    Class,
    Const,
    Descriptor,
    Instance,
    Seq,
    Unknown,
    Value,
    is_none,
)
from gradsight.interp.core import attributes, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import (
    define_class,
    does_nothing,
    field,
    first_argument,
    function,
    method,
    named_arguments,
    native,
)
from gradsight.libraries.torch import creation, layer_inputs, parameter_counts, replacements, train_modes
from gradsight.libraries.torch.meaning import softmax_axis
from gradsight.libraries.torch.modules import MODULE
from gradsight.libraries.torch.operands import as_tensor, tensor_or_any
from gradsight.libraries.torch.operations import apply, derived, write
from gradsight.libraries.torch.sizes import note_width, shape_argument, to_size
from gradsight.libraries.torch.spatial_shapes import per_axis
from gradsight.syntax.files import Site

F = "nn.functional."
Setup = Callable[[Interpreter, Instance], None]
Forward = Callable[[Interpreter, Instance, list[Value]], Value]


def layer(
    name: str,
    signature: str,
    forward: Forward,
    setup: Setup | None = None,
    base: Class = MODULE,
    **defaults: object,
) -> Class:
    """A module whose constructor stores its arguments as attributes."""
    cls, keys = define_class(f"torch.nn.{name}", base), signature.split()

    @method(cls, "__init__")
    def _init(run: Interpreter, module: Instance, call: Call) -> Value:
        in_doubt = call.more_args or call.more_kwargs
        given = named_arguments(call, signature)
        for key in keys:
            if key in given:
                setting = given[key]
            else:
                setting = Const(defaults[key]) if key in defaults and not in_doubt else run.unknown()
            module.attributes[key] = setting
            if type(setting) is Unknown:
                multiples.note_formula(setting)
        module.state = run.here
        train_modes.note_layer(name, module, call)
        if setup is not None:
            setup(run, module)
            if run.watched:
                parameter_counts.note_layer(run, name, module, call)
        return NONE

    @method(cls, "forward")
    def _forward(run: Interpreter, module: Instance, call: Call) -> Value:
        if not (inputs := call.values):
            return run.library.call_unknown(run, run.unknown_here(), call)
        is_checked = name in layer_inputs.INTAKES and (bool(call.args) or len(inputs) == 1)

        def with_options(values: list[Value]) -> Value:
            result = forward(run, module, values)
            if is_checked:
                layer_inputs.check(run, name, module, values[0], result)
            return result

        return run.spread(inputs, with_options)

    return cls


def _functional(name: str, *fields: str) -> Forward:
    """A forward that passes attributes to an operation."""
    # Of the attributes, only the weight and the bias are split into the options of a Choice.
    held = [index for index, key in enumerate(fields) if key in ("weight", "bias")]

    def forward(run: Interpreter, module: Instance, inputs: list[Value]) -> Value:
        as_tensor(run, inputs[0])
        values = [field(run, module, key) if key != "-" else NONE for key in fields]
        if Choice not in map(type, values):
            return apply(run, name, Call(inputs + values))

        def call_with(chosen: list[Value]) -> Value:
            args = list(values)
            for index, value in zip(held, chosen, strict=True):
                args[index] = value
            return apply(run, name, Call(inputs + args))

        return run.spread([values[index] for index in held], call_with)

    return forward


def _weights(
    run: Interpreter, module: Instance, weight: Shape, bias: Shape | None, wanted: Value = YES
) -> None:
    has_bias = module.attributes.pop("bias", YES)  # so that the weight is listed first
    for key, shape, flag in (
        ("weight", weight, wanted),
        ("bias", bias, has_bias if wanted is YES else wanted),
    ):
        # A bias that exists on only some runs is modelled on all, since it hardly matters.
        if shape is not None and (there := operators.truth(run, flag)) & run.pc:
            module.attributes[key] = creation.parameter(run, shape, there=there)
        else:
            module.attributes[key] = NONE


def size(module: Instance, key: str) -> shapes.Dim:
    return to_size(module.attributes.get(key))


def _setup_linear(run: Interpreter, module: Instance) -> None:
    note_width(out := size(module, "out_features"))
    _weights(run, module, (out, size(module, "in_features")), (out,))


_linear = _functional(F + "linear", "weight", "bias")
layer("Linear", "in_features out_features bias", _linear, _setup_linear, bias=True)
layer("LazyLinear", "out_features bias", _linear, _setup_linear, bias=True)


def _setup_conv(axes: int, transposed: bool, run: Interpreter, module: Instance) -> None:
    out, given = size(module, "out_channels"), module.attributes["kernel_size"]
    # Old code gives `Conv1d` a kernel with two axes, and the weight gets both.
    kernel = per_axis(given, len(given.items) if isinstance(given, Seq) and not given.gap else axes, None)
    is_grouped = size(module, "groups") != 1
    lead = (size(module, "in_channels"), None if is_grouped else out) if transposed else (out, None)
    if not transposed and not is_grouped:
        lead = (out, size(module, "in_channels"))
    _weights(run, module, (*lead, *kernel), (out,))


_CONV = define_class("torch.nn._ConvNd", MODULE)
_CONV_DEFAULTS = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1, "bias": True}
_NORM = define_class("torch.nn._BatchNorm", MODULE)


def _setup_norm(key: str, switch: str, run: Interpreter, module: Instance) -> None:
    shape = shape_argument([module.attributes[key]]) if key == "normalized_shape" else (size(module, key),)
    _weights(run, module, shape, shape, module.attributes[switch])


def _norm(name: str, signature: str, forward: Forward, base: Class = MODULE, affine: bool = True) -> Class:
    switch = "elementwise_affine" if "elementwise_affine" in signature else "affine"
    key = next(key for key in ("normalized_shape", "num_channels", "num_features") if key in signature)
    return layer(name, signature, forward, partial(_setup_norm, key, switch), base, **{switch: affine})


_BATCH = "num_features eps momentum affine track_running_stats"
_batch_norm = _functional(F + "batch_norm", "-", "-", "weight", "bias")
_SYNCED = _norm("SyncBatchNorm", _BATCH, _batch_norm, _NORM)
_SYNCED.attributes["convert_sync_batchnorm"] = Descriptor("staticmethod", native("convert", first_argument))
_norm("GroupNorm", "num_groups num_channels eps affine", _functional(F + "group_norm", "-", "weight", "bias"))
_norm(
    "LayerNorm",
    "normalized_shape eps elementwise_affine",
    _functional(F + "layer_norm", "-", "weight", "bias"),
)
_norm("RMSNorm", "normalized_shape eps elementwise_affine", _functional(F + "rms_norm", "-", "weight"))


def _pool(name: str, run: Interpreter, module: Instance, inputs: list[Value]) -> Value:
    if operators.truth(run, module.attributes.get("return_indices", NO)):
        return run.library.call_unknown(run, run.unknown_here(), Call(inputs))
    if "adaptive" in name:
        return _functional(name, "output_size")(run, module, inputs)
    is_dilated = "dilation" in module.attributes and size(module, "dilation") != 1
    is_plain = not is_dilated and not operators.truth(run, field(run, module, "ceil_mode"))
    return _functional(name, *(("kernel_size", "stride", "padding") if is_plain else ("-",)))(
        run, module, inputs
    )


for _n in (1, 2, 3):
    layer(
        f"Conv{_n}d",
        "in_channels out_channels kernel_size stride padding dilation groups bias",
        _functional(f"{F}conv{_n}d", "weight", "bias", "stride", "padding", "dilation"),
        partial(_setup_conv, _n, False),
        _CONV,
        **_CONV_DEFAULTS,
    )
    layer(
        f"ConvTranspose{_n}d",
        "in_channels out_channels kernel_size stride padding output_padding groups bias dilation",
        _functional(f"{F}conv_transpose{_n}d", "weight", "bias"),
        partial(_setup_conv, _n, True),
        _CONV,
        **_CONV_DEFAULTS,
    )
    _norm(f"BatchNorm{_n}d", _BATCH, _batch_norm, _NORM)
    _norm(
        f"InstanceNorm{_n}d",
        _BATCH,
        _functional(F + "instance_norm", "-", "-", "weight", "bias"),
        affine=False,
    )
    for _name, _signature in (
        (f"MaxPool{_n}d", "kernel_size stride padding dilation return_indices ceil_mode"),
        (f"AvgPool{_n}d", "kernel_size stride padding ceil_mode"),
        (f"AdaptiveMaxPool{_n}d", "output_size return_indices"),
        (f"AdaptiveAvgPool{_n}d", "output_size"),
    ):
        _operation = F + _name.lower().replace("adaptive", "adaptive_").replace("pool", "_pool")
        _unset = {"stride": None, "padding": 0, "dilation": 1, "return_indices": False, "ceil_mode": False}
        layer(_name, _signature, partial(_pool, _operation), None, MODULE, **_unset)
    for _name in ("Zero", "Constant", "Reflection", "Replication"):
        layer(f"{_name}Pad{_n}d", "padding", _functional(F + "pad", "padding"))


def _switched(run: Interpreter, name: str, value: Value, in_place: Value, switch: Site, call: Call) -> Value:
    as_tensor(run, value)
    result = run.branch(
        operators.truth(run, in_place),
        lambda: apply(run, f"{F}{name}_", call, switch),
        lambda: apply(run, F + name, call),
    )
    if run.audit is not None and (replaced := run.audit.replaced_at(switch, is_switch=True)):
        replacements.note_switched_off(run, replaced, name, value)
    return result


def _dropout(run: Interpreter, name: str, value: Value, settings: dict[str, Value], switch: Site) -> Value:
    """With nothing to drop it returns the tensor itself, so a write to the result reaches the input."""
    drops = operators.truth(run, settings["training"]) & operators.truth(run, settings["p"])
    dropped = partial(_switched, run, name, value, settings["inplace"], switch, Call([value]))
    if run.settle(drops).rank >= 0 and not operators.truth(run, settings["inplace"]):
        return dropped()  # assume a new tensor: it causes no false alarm, and avoids a Choice
    return run.branch(drops, dropped, lambda: value)


# The module, the function, and the arguments before `inplace`.
_ACTIVATIONS = (
    ("ReLU", "relu", ""),
    ("ReLU6", "relu6", ""),
    ("LeakyReLU", "leaky_relu", "negative_slope"),
    ("ELU", "elu", "alpha"),
    ("CELU", "celu", "alpha"),
    ("SELU", "selu", ""),
    ("SiLU", "silu", ""),
    ("Mish", "mish", ""),
    ("Hardswish", "hardswish", ""),
    ("Hardsigmoid", "hardsigmoid", ""),
    ("Hardtanh", "hardtanh", "min_val max_val"),
    ("Threshold", "threshold", "threshold value"),
)
_DROPOUTS = ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d")


def _define_activation(module_name: str, name: str, before: str) -> None:
    def forward(run: Interpreter, module: Instance, inputs: list[Value]) -> Value:
        return _switched(run, name, inputs[0], field(run, module, "inplace"), module.state, Call(inputs[:1]))

    layer(module_name, f"{before} inplace", forward, inplace=False)

    @function(f"torch.{F}{name}", arity=1)
    def _call(run: Interpreter, call: Call) -> Value:
        in_place = named_arguments(call, f"input {before} inplace").get("inplace", NO)
        return _switched(run, name, call.args[0], in_place, run.here, Call(call.args[:1]))


def _define_dropout(module_name: str) -> None:
    name = module_name.lower()

    def forward(run: Interpreter, module: Instance, inputs: list[Value]) -> Value:
        settings = {key: attributes.get_attribute(run, module, key) for key in ("p", "training", "inplace")}
        return _dropout(run, name, inputs[0], settings, module.state)

    layer(module_name, "p inplace", forward, p=0.5, inplace=False)

    @function(f"torch.{F}{name}", arity=1)
    def _call(run: Interpreter, call: Call) -> Value:
        settings = {
            "p": YES,
            "training": YES,
            "inplace": NO,
            **named_arguments(call, "input p training inplace"),
        }
        dropped = partial(_dropout, run, name, call.args[0], settings, run.here)
        return train_modes.functional_dropout(run, call, dropped)


for _row in _ACTIVATIONS:
    _define_activation(*_row)
for _name in _DROPOUTS:
    _define_dropout(_name)


def _normalise(name: str, run: Interpreter, module: Instance, inputs: list[Value]) -> Value:
    """Run a sigmoid or softmax layer, and note the layer on the result, since a fix may remove it."""
    result = _functional(name, *(["dim"] if "softmax" in name else []))(run, module, inputs)
    if isinstance(result, Tensor) and result.domain is not None:
        axis = softmax_axis(result.shape, module.attributes.get("dim"))
        result.domain = result.domain._replace(axis=axis, layer=module.state)
        result.storage.made_by = Derivation(name, run.here, layer=module.state)
        formula_of(result).layer = module.state
    return result


layer("Sigmoid", "", partial(_normalise, "sigmoid"))
layer("Softmax", "dim", partial(_normalise, "softmax"), dim=None)
layer("Softmax2d", "dim", partial(_normalise, "softmax"), dim=-3)
layer("LogSoftmax", "dim", partial(_normalise, "log_softmax"), dim=None)
for _name, _operation in {
    "Tanh": "tanh",
    "Softmin": F + "softmin",
    "GELU": F + "gelu",
    "Softplus": F + "softplus",
    "Softsign": F + "softsign",
    "LogSigmoid": F + "logsigmoid",
    "Upsample": F + "interpolate",
    "UpsamplingNearest2d": F + "interpolate",
    "UpsamplingBilinear2d": F + "interpolate",
    "PixelShuffle": F + "pixel_shuffle",
    "PixelUnshuffle": F + "pixel_unshuffle",
    "PairwiseDistance": F + "pairwise_distance",
}.items():
    layer(_name, "", _functional(_operation))
layer("Unflatten", "dim unflattened_size", _functional("unflatten", "dim", "unflattened_size"))
layer("GLU", "dim", _functional(F + "glu", "dim"), dim=-1)
layer("CosineSimilarity", "dim", _functional(F + "cosine_similarity", "dim"), dim=1)
layer("Flatten", "start_dim end_dim", _functional("flatten", "start_dim", "end_dim"), start_dim=1, end_dim=-1)
layer(
    "PReLU",
    "num_parameters",
    _functional(F + "prelu", "weight"),
    lambda run, m: _weights(run, m, (None,), None),
)
_IDENTITY = define_class("torch.nn.Identity", MODULE)
does_nothing(_IDENTITY, "__init__")
method(_IDENTITY, "forward")(lambda run, module, call: first_argument(run, call))


def _embed(run: Interpreter, indices: Value, weight: Value, max_norm: Value | None, switch: Site) -> Value:
    as_tensor(run, indices)
    if not is_none(max_norm) and isinstance(max_norm, Const):
        # Rows above the norm are scaled down in the table itself.
        mode, run.modes.grad = run.modes.grad, FALSE
        write(run, tensor_or_any(run, weight), "max_norm", switch=switch)
        run.modes.grad = mode
    return apply(run, F + "embedding", Call([indices, weight]))


def _embedding_bag(run: Interpreter, module: Instance, inputs: list[Value]) -> Value:
    bags = tensor_or_any(run, inputs[1 if len(inputs) > 1 else 0]).shape
    shape = (shapes.size_at(bags, 0) if len(inputs) == 1 else None, size(module, "embedding_dim"))
    return derived(
        run, shape, [tensor_or_any(run, field(run, module, "weight"))], "embedding_bag", holds=TRUE
    )


def _embedding(run: Interpreter, module: Instance, inputs: list[Value]) -> Value:
    max_norm = field(run, module, "max_norm")
    return run.each(
        field(run, module, "weight"), lambda table: _embed(run, inputs[0], table, max_norm, module.state)
    )


layer(
    "Embedding",
    "num_embeddings embedding_dim padding_idx max_norm",
    _embedding,
    lambda run, m: _weights(run, m, (size(m, "num_embeddings"), size(m, "embedding_dim")), None),
    max_norm=None,
    padding_idx=None,
)
layer(
    "EmbeddingBag",
    "num_embeddings embedding_dim",
    _embedding_bag,
    lambda run, m: _weights(run, m, (size(m, "num_embeddings"), size(m, "embedding_dim")), None),
)
function(f"torch.{F}embedding", arity=2)(
    lambda run, call: _embed(run, call.args[0], call.args[1], call.get(3, "max_norm"), run.here)
)
