"""The base classes that transformers and diffusers offer for a model of one's own, and their configs."""

from __future__ import annotations

from gradsight.domain.guards import TRUE
from gradsight.domain.shapes import SCALAR
from gradsight.domain.tensors import Loss
from gradsight.domain.values import (
    NONE,
    YES,
    Call,
    Class,
    Descriptor,
    Function,
    Instance,
    Value,
    constant,
)
from gradsight.interp.core import attributes, calls
from gradsight.interp.state import Interpreter
from gradsight.libraries import attribute_updates
from gradsight.libraries.registry import NAMES, define_class, does_nothing, function, method, native, put
from gradsight.libraries.torch.modules import MODULE
from gradsight.libraries.torch.operands import tensor_or_any
from gradsight.libraries.torch.operations import derived

CONFIG = define_class("transformers.PretrainedConfig", None, "transformers.PreTrainedConfig")
PRETRAINED = define_class("transformers.PreTrainedModel", MODULE)
define_class("transformers.GradientCheckpointingLayer", MODULE)
_MODEL_MIXIN = define_class("diffusers.ModelMixin", MODULE)
_CONFIG_MIXIN = define_class("diffusers.ConfigMixin")
_FROZEN_DICT = Class("diffusers.FrozenDict")
# Each has many more attributes than are modelled.
CONFIG.opaque = PRETRAINED.opaque = _MODEL_MIXIN.opaque = _CONFIG_MIXIN.opaque = _FROZEN_DICT.opaque = True
CONFIG.attributes.update(return_dict=YES, use_return_dict=YES)

# These set values or save memory, and leave the graph and what requires grad as they are.
does_nothing(
    PRETRAINED,
    *"post_init init_weights save_pretrained".split(),
    *"gradient_checkpointing_enable gradient_checkpointing_disable".split(),
)
does_nothing(_MODEL_MIXIN, "save_pretrained", "enable_gradient_checkpointing")
method(CONFIG, "update", "update_from_string", spreads=True)(attribute_updates.update)


@method(CONFIG, "__init__")
def _init_config(run: Interpreter, config: Instance, call: Call) -> Value:
    for name, value in call.kwargs.items():
        put(run, config, name, value)
    if "return_dict" in call.kwargs:
        put(run, config, "use_return_dict", call.kwargs["return_dict"])
    return NONE


@method(PRETRAINED, "__init__")
def _init_model(run: Interpreter, model: Instance, call: Call) -> Value:
    put(run, model, "config", call.get(0, "config") or run.unknown())
    return NONE


@method(PRETRAINED, "loss_function", spreads=True)
def _loss_function(run: Interpreter, model: Instance, call: Call) -> Value:
    """transformers picks the loss by the class's name. One that is given `vocab_size` is a cross-entropy."""
    if "vocab_size" not in call.kwargs:
        return run.library.call_unknown(run, run.unknown_here(), call)
    loss = derived(run, SCALAR, [tensor_or_any(run, call.get(0, "logits"))], "loss_function", holds=TRUE)
    loss.loss = Loss("mean", run.here, "transformers")
    loss.scaling = "" if call.more_kwargs or "num_items_in_batch" in call.kwargs else "mean"
    return loss


def _from_saved_arguments(run: Interpreter, call: Call) -> Value:
    """Keyword arguments take the place of the saved ones, which are out of sight."""
    cls = call.args[0]
    if not isinstance(cls, Class):
        return run.unknown_here()
    return calls.instantiate(run, cls, Call([], call.kwargs, more_kwargs=True))


def _from_pretrained(run: Interpreter, call: Call) -> Value:
    cls = call.args[0]
    if not isinstance(cls, Class):
        return run.unknown_here()
    own = cls.find("config_class")
    config = call.get(None, "config") or _from_saved_arguments(
        run, call.with_args(own if isinstance(own, Class) else CONFIG)
    )
    return calls.instantiate(run, cls, Call([config, *call.args[2:]], more_kwargs=True))


def _from_config(run: Interpreter, call: Call) -> Value:
    return calls.call_value(run, call.args[0], Call([call.get(1, "config") or run.unknown()]))


for _cls, _names, _load in (
    (PRETRAINED, "from_pretrained", _from_pretrained),
    (PRETRAINED, "from_config _from_config", _from_config),
    (CONFIG, "from_pretrained from_dict from_json_file", _from_saved_arguments),
    (_MODEL_MIXIN, "from_pretrained", _from_saved_arguments),
    (_CONFIG_MIXIN, "from_config", _from_saved_arguments),
):
    for _name in _names.split():
        _cls.attributes[_name] = Descriptor("classmethod", native(_name, _load, arity=1, spreads=False))


@function("diffusers.configuration_utils.register_to_config", arity=1)
def _register_to_config(run: Interpreter, call: Call) -> Value:
    """The constructor's arguments become `self.config` before its body runs."""
    init = call.args[0]
    if not isinstance(init, Function):
        return init
    names = [parameter.arg for parameter in (*init.node.args.args, *init.node.args.kwonlyargs)]

    def construct(run: Interpreter, later: Call) -> Value:
        config = Instance(_FROZEN_DICT, run.pc)
        defaults = {} if later.more_args or later.more_kwargs else init.defaults
        for index, name in enumerate(names[1:], 1):
            if (value := later.get(index, name) or defaults.get(name)) is not None:
                config.attributes[name] = value
        attributes.set_attribute(run, later.args[0], "config", config)
        return calls.call_value(run, init, later)

    return native("__init__", construct, arity=1, spreads=False)


ACTIVATIONS = {"relu": "ReLU", "silu": "SiLU", "swish": "SiLU", "gelu": "GELU", "tanh": "Tanh"}
_ACTIVATION_TABLE = Class("transformers.activations.ClassInstantier")
NAMES["transformers.activations.ACT2FN"] = Instance(_ACTIVATION_TABLE)


@method(_ACTIVATION_TABLE, "__getitem__", spreads=True)
def _activation(run: Interpreter, table: Instance, call: Call) -> Value:
    name = ACTIVATIONS.get(constant(call.get(0)))
    return calls.call_value(run, NAMES[f"torch.nn.{name}"], Call([])) if name else run.unknown_here()
