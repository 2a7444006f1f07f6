"""The models of transformers and diffusers, which are loaded by a checkpoint's name, and PEFT's wrapper."""

from __future__ import annotations

import re
from functools import cache, partial

from gradsight.domain import shapes
from gradsight.domain.choices import options
from gradsight.domain.guards import ASSUMED, UNSURE, Guard
from gradsight.domain.values import (
    NO,
    NONE,
    Call,
    Class,
    Const,
    Descriptor,
    External,
    Instance,
    Native,
    Unknown,
    Value,
    constant,
)
from gradsight.interp.core import attributes, calls, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.installed import building, factories, shipped
from gradsight.libraries.pretrained import PRETRAINED
from gradsight.libraries.registry import NAMES, does_nothing, method, native, put
from gradsight.libraries.torch import modules
from gradsight.libraries.torch.operands import tensor_or_any
from gradsight.libraries.torch.operations import derived
from gradsight.project import tally

# A head returns the same fields on any architecture. The last three do so only on some.
_HEADS = {
    r"\w+(ForCausalLM|LMHeadModel)": "CausalLM",
    r"\w+ForMaskedLM": "MaskedLM",
    r"AutoModelForSeq2SeqLM|(T5|MT5|Bart|MBart|Pegasus|Whisper)ForConditionalGeneration": "Seq2SeqLM",
    r"\w+ForSequenceClassification": "SequenceClassification",
    r"\w+ForTokenClassification": "TokenClassification",
    r"\w+ForImageClassification": "ImageClassification",
    r"(AutoModel|Bert|Roberta)ForMultipleChoice": "MultipleChoice",
    r"(AutoModel|Bert|Roberta|DistilBert)ForQuestionAnswering": "QuestionAnswering",
    r"(AutoModel|Segformer)ForSemanticSegmentation": "SemanticSegmentation",
}
_SIZES = ("num_labels", "vocab_size")
_SETTINGS = Class("diffusers.FrozenDict", opaque=True)
_PEFT_MODEL = Class("peft.PeftModel", modules.MODULE.order, opaque=True)


@cache
def of_transformers(name: str) -> Value | None:
    if name.startswith(("TF", "Flax")):
        return None
    head = next((head for pattern, head in _HEADS.items() if re.fullmatch(pattern, name)), None)
    listed = shipped.factory_name(f"transformers.AutoModelFor{head}" if head else f"transformers.{name}")
    if listed is None:
        return None
    cls = factories.new_class(f"transformers.{name}", listed, PRETRAINED)
    method(cls, "__init__")(partial(_init_from_config, listed))
    return cls


def _init_from_config(listed: str, run: Interpreter, model: Instance, call: Call) -> Value:
    config = call.get(0, "config") or run.unknown()
    put(run, model, "config", config)
    settings = config.attributes if isinstance(config, Instance) else {}
    # A `trust_remote_code` checkpoint brings its own class. Only a language model's output is predictable.
    is_foreign = not listed.endswith("LM") and constant(settings.get("trust_remote_code", NO), True)
    if not is_foreign and len(call.args) < 2 and "add_pooling_layer" not in {*settings, *call.kwargs}:
        sizes: dict[str, Value] = {
            name: settings[name] for name in ("num_labels", "vocab_size") if name in settings
        }
        summary = shipped.factory(listed).variants[0].summary
        tally.current().summaries[listed, "shipped"] = summary.complete
        building.fill(run, model, summary, sizes)
    return NONE


@cache
def of_diffusers(name: str) -> Value | None:
    if listed := shipped.factory_name(f"diffusers.{name}"):
        base = NAMES["diffusers.ModelMixin"]
        assert isinstance(base, Class)
        return _loadable(factories.new_class(listed, listed, base))
    if not re.fullmatch(r"(DDPM|DDIM|PNDM|EulerDiscrete|DPMSolverMultistep|LMSDiscrete)Scheduler", name):
        return None
    cls = _loadable(Class(f"diffusers.{name}", opaque=True))
    does_nothing(cls, "set_timesteps")
    method(cls, "__init__", "register_to_config")(_configure)
    method(cls, "add_noise", "get_velocity", spreads=True)(_mix_with_noise)
    return cls


def _configure(run: Interpreter, scheduler: Instance, call: Call) -> Value:
    """Set `config`, since training scripts branch on `config.prediction_type`."""
    is_plain = not (call.args or call.more_kwargs or "config" in scheduler.attributes)
    settings = {"prediction_type": Const("epsilon")} if is_plain else {}
    put(
        run,
        scheduler,
        "config",
        Instance(_SETTINGS, run.pc, attributes=dict((settings | call.kwargs).items())),
    )
    return NONE


def _loadable(cls: Class) -> Class:
    def load(run: Interpreter, call: Call) -> Value:
        return calls.call_value(run, call.args[0], Call([], call.kwargs, more_kwargs=True))

    for name in ("from_pretrained", "from_config"):
        cls.attributes[name] = Descriptor("classmethod", native(name, load, arity=1, spreads=False))
    return cls


def _mix_with_noise(run: Interpreter, scheduler: Instance, call: Call) -> Value:
    """A weighted sum of samples and noise, with one pair of weights for each sample."""
    parts = [
        tensor_or_any(run, call.get(0, "original_samples", "sample")),
        tensor_or_any(run, call.get(1, "noise")),
    ]
    shape = shapes.broadcast(parts[0].shape, parts[1].shape)
    if shapes.size_at(shape, 0) == 1:  # one sample broadcasts against several timesteps
        shape = shapes.replace(shape, 0, None)
    return derived(run, shape, parts, "add_noise", holds=ASSUMED)


def of_peft(name: str) -> Value | None:
    if name == "get_peft_model":
        return Native(name, lambda run, call: _adapted(run, call, ASSUMED | UNSURE), spreads=False)
    if name in ("prepare_model_for_kbit_training", "prepare_model_for_int8_training"):
        return Native(name, _prepare, spreads=False)
    return _PEFT_MODEL if name == "PeftModel" else None


def _put_in_doubt(run: Interpreter, model: Value, grad: Guard) -> None:
    """Set the `requires_grad` of all weights to `grad`: adapters and frozen weights are not told apart."""
    for guard, option in options(model, run.pc):
        if isinstance(option, Unknown):
            held = [modules.weights_of(run, option)]
        else:
            held = list(modules.contents(run, option).tensors()) if isinstance(option, Instance) else []
        for tensor in held:
            tensor.grad, tensor.cut = (
                grad if run.covers(tensor.born) else guard.select(grad, tensor.grad),
                None,
            )


def _prepare(run: Interpreter, call: Call) -> Value:
    model = call.get(0, "model") or run.unknown()
    _put_in_doubt(run, model, UNSURE)
    return model


def _adapted(run: Interpreter, call: Call, grad: Guard) -> Value:
    model = call.get(0, "model") or run.unknown()
    if not all(modules.is_module(option) for _, option in options(model, run.pc)):
        return run.library.call_unknown(run, External("peft.get_peft_model"), call)
    _put_in_doubt(run, model, grad)
    return Instance(_PEFT_MODEL, run.pc, run.here, {("wrapped",): model}, state=run.here)


def _load_adapter(run: Interpreter, call: Call) -> Value:
    is_trained = operators.truth(run, call.get(4, "is_trainable") or NO)
    return _adapted(run, call.rest, UNSURE | (ASSUMED & is_trained))


_PEFT_MODEL.attributes["from_pretrained"] = Descriptor("classmethod", native("load", _load_adapter, 1, False))
does_nothing(_PEFT_MODEL, "print_trainable_parameters", "save_pretrained")


@method(_PEFT_MODEL, "forward")
def _forward(run: Interpreter, wrapper: Instance, call: Call) -> Value:
    return calls.call_value(run, wrapper.attributes.get(("wrapped",)) or run.unknown_here(), call)


@method(_PEFT_MODEL, "__getattr__")
def _wrapped_attribute(run: Interpreter, wrapper: Instance, call: Call) -> Value:
    model, name = wrapper.attributes.get(("wrapped",)), constant(call.get(0))
    if model is None or not isinstance(name, str) or name in ("base_model", "model"):
        return run.unknown_here(key=name)
    return attributes.get_attribute(run, model, name)
