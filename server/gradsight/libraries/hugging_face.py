"""The models of transformers, and Accelerate."""

from __future__ import annotations

import re

from gradsight.domain.guards import TRUE
from gradsight.domain.shapes import SCALAR, Batch, Rest
from gradsight.domain.tensors import Domain, Loss
from gradsight.domain.values import NONE, Call, Class, Const, Descriptor, Instance, Value, is_none, pack
from gradsight.interp.builtins import containers
from gradsight.interp.core import calls
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import (
    define_class,
    does_nothing,
    field,
    first_argument,
    method,
    native,
    put,
)
from gradsight.libraries.standard import NULL_CONTEXT
from gradsight.libraries.torch import backward, modules
from gradsight.libraries.torch.operands import tensor_or_any
from gradsight.libraries.torch.operations import derived

# The heads whose output is (loss, logits, ...), with a mean as the loss.
_WITH_HEAD = re.compile(
    r"\w+(For(Sequence|Token|Image)Classification|For(Causal|Masked|Seq2Seq)LM|ForConditionalGeneration|LMHeadModel)"
)
PRETRAINED = define_class("transformers.PreTrainedModel", modules.MODULE)
PRETRAINED.opaque = True
_HEADED = Class("transformers.AutoModel", PRETRAINED.order, opaque=True)
_OUTPUT = Class("transformers.utils.ModelOutput", payload_kind="dict")


def find(dotted: str) -> Value | None:
    return _HEADED if _WITH_HEAD.fullmatch(dotted.rpartition(".")[2]) else None


@method(_HEADED, "__init__")
def _init(run: Interpreter, model: Instance, call: Call) -> Value:
    put(run, model, "all_weights", modules.weights_of(run, run.unknown()))
    return NONE


def _load(run: Interpreter, call: Call) -> Value:
    cls = call.args[0]
    return (
        calls.instantiate(run, cls, Call([run.unknown()], more_kwargs=True))
        if isinstance(cls, Class)
        else cls
    )


for _name in ("from_pretrained", "from_config"):
    for _class in (PRETRAINED, _HEADED):
        _class.attributes[_name] = Descriptor("classmethod", native(_name, _load, arity=1))


@method(_HEADED, "forward")
def _forward(run: Interpreter, model: Instance, call: Call) -> Value:
    inputs = [
        tensor_or_any(run, value)
        for value in (field(run, model, "all_weights"), call.get(None, "inputs_embeds"))
    ]
    logits = derived(run, (Batch.SIZE, None, Rest.PLAIN), inputs, "forward", holds=TRUE)
    logits.domain = Domain("logits", run.here)
    output = Instance(_OUTPUT, run.pc, run.here, {"logits": logits, "loss": NONE}, containers.new_dict(run))
    may_have_labels = call.more_kwargs or call.more_args or len(call.args) > 2
    has_labels = any(name.endswith("labels") and not is_none(value) for name, value in call.kwargs.items())
    if may_have_labels or has_labels:
        loss = output.attributes["loss"] = derived(run, SCALAR, [logits], "loss", holds=TRUE)
        loss.loss, loss.scaling = Loss("mean", run.here, "transformers"), "mean"
    output.state = "unknown order" if may_have_labels and not has_labels else None
    return output


@method(_OUTPUT, "__getitem__", spreads=True)
def _item(run: Interpreter, output: Instance, call: Call) -> Value:
    """By position, the fields that are None are left out."""
    key = call.args[0].value if isinstance(call.args[0], Const) else None
    present = [name for name in ("loss", "logits") if not is_none(output.attributes[name])]
    if type(key) is int and 0 <= key < len(present) and (output.state is None or _is_backpropagated(run)):
        key = present[key]
    return (
        field(run, output, key)
        if key in present
        else run.library.call_unknown(run, run.unknown(), Call([field(run, output, "logits")]))
    )


def _is_backpropagated(run: Interpreter) -> bool:
    """With labels in doubt, `outputs[0]` is the loss in code that trains."""
    return bool(run.modes.grad & run.pc) and run.loop is not None and ".backward(" in run.loop.loop.text


ACCELERATOR = define_class("accelerate.Accelerator")
does_nothing(
    ACCELERATOR,
    "__init__",
    "print",
    "log",
    "wait_for_everyone",
    "clip_grad_norm_",
    "save_state",
    "load_state",
)
method(ACCELERATOR, "accumulate", "no_sync", "main_process_first")(lambda *_: Instance(NULL_CONTEXT))
method(ACCELERATOR, "unwrap_model", "prepare_model", "prepare_optimizer")(
    lambda run, _, call: first_argument(run, call)
)


@method(ACCELERATOR, "prepare")
def _prepare(run: Interpreter, accelerator: Instance, call: Call) -> Value:
    if call.more_args:
        return run.library.call_unknown(run, run.unknown_here(), call)
    return call.args[0] if len(call.args) == 1 else pack(*call.args)


@method(ACCELERATOR, "backward")
def _backward(run: Interpreter, accelerator: Instance, call: Call) -> Value:
    return backward.wrapped_backward(run, call.get(0, "loss") or NONE, call)
