"""The models of transformers, and Accelerate."""

from __future__ import annotations

import re

from gradsight.domain.guards import FALSE, TRUE, Guard
from gradsight.domain.shapes import SCALAR, Batch, Rest
from gradsight.domain.tensors import Domain, Loss
from gradsight.domain.values import NONE, Call, Class, Descriptor, Instance, Value, constant, is_none, pack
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
    if labelled := _has_labels(run, call):
        loss = output.attributes["loss"] = derived(run, SCALAR, [logits], "loss", holds=TRUE)
        loss.loss, loss.scaling = Loss("mean", run.here, "transformers"), "mean"
        if labelled is not TRUE:
            backward.presume_if_trained(run, loss, labelled, "the model is given labels")
    output.state = labelled
    return output


def _has_labels(run: Interpreter, call: Call) -> Guard:
    """The runs on which the model is given labels, and so computes a loss."""
    if any(name.endswith("labels") and not is_none(value) for name, value in call.kwargs.items()):
        return TRUE
    if call.more_kwargs or call.more_args or len(call.args) > 2:
        return ~run.unknown_here(key="labels").symbol.is_none()
    return FALSE


@method(_OUTPUT, "__getitem__", spreads=True)
def _item(run: Interpreter, output: Instance, call: Call) -> Value:
    """By position, the fields that are None are left out. Asking by name shows that one is there."""
    key = constant(call.get(0))

    def among(*present: str) -> Value:
        name = present[key] if type(key) is int and 0 <= key < len(present) else key
        if name in present:
            return field(run, output, name)
        return run.library.call_unknown(run, run.unknown(), Call([field(run, output, "logits")]))

    labelled: Guard = output.state or FALSE
    if labelled and type(key) is not int:
        labelled = TRUE
    return run.branch(labelled, lambda: among("loss", "logits"), lambda: among("logits"))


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
