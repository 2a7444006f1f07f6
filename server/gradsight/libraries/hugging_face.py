"""The names of transformers that follow a pattern, and the least that is known of a model with a head."""

from __future__ import annotations

import re

from gradsight.domain.guards import FALSE, TRUE, Guard
from gradsight.domain.shapes import SCALAR, Batch, Rest
from gradsight.domain.tensors import Domain, Loss
from gradsight.domain.values import NONE, YES, Call, Class, Instance, Value, is_none
from gradsight.interp.core import operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.model_outputs import as_tuple, model_output, stock_output
from gradsight.libraries.pretrained import PRETRAINED
from gradsight.libraries.registry import field, method, put
from gradsight.libraries.torch import backward, modules
from gradsight.libraries.torch.operands import tensor_or_any
from gradsight.libraries.torch.operations import derived

# The heads whose output is (loss, logits, ...), with a mean as the loss.
_WITH_HEAD = re.compile(
    r"\w+(For(Sequence|Token|Image)Classification|For(Causal|Masked|Seq2Seq)LM|ForConditionalGeneration|LMHeadModel)"
)
_HEADED = Class("transformers.AutoModel", PRETRAINED.order, opaque=True)


def find(dotted: str) -> Value | None:
    home, _, name = dotted.rpartition(".")
    if home == "transformers.modeling_outputs" and "Output" in name:
        return stock_output(name)
    if name.endswith("PreTrainedModel"):
        return PRETRAINED
    return _HEADED if _WITH_HEAD.fullmatch(name) else None


@method(_HEADED, "__init__")
def _init(run: Interpreter, model: Instance, call: Call) -> Value:
    put(run, model, "config", call.get(0, "config") or run.unknown())
    put(run, model, "all_weights", modules.weights_of(run, run.unknown()))
    return NONE


@method(_HEADED, "forward")
def _forward(run: Interpreter, model: Instance, call: Call) -> Value:
    inputs = [
        tensor_or_any(run, value)
        for value in (field(run, model, "all_weights"), call.get(None, "inputs_embeds"))
    ]
    logits = derived(run, (Batch.SIZE, None, Rest.PLAIN), inputs, "forward", holds=TRUE)
    logits.domain = Domain("logits", run.here)
    fields: dict[str, Value] = {"loss": NONE, "logits": logits}
    if labelled := has_labels(run, call):
        loss = fields["loss"] = derived(run, SCALAR, [logits], "loss", holds=TRUE)
        loss.loss = Loss("mean", run.here, "transformers")
        # With `num_items_in_batch`, the loss is a sum divided by the items of all accumulated batches.
        loss.scaling = "mean" if is_none(call.get(None, "num_items_in_batch")) else "scaled"
        if labelled is not TRUE:
            backward.presume_if_trained(run, loss, labelled, "the model is given labels")
    return as_asked(run, model, call, model_output(run, fields, is_open=True, present={"loss": labelled}))


def as_asked(run: Interpreter, model: Instance, call: Call, output: Instance) -> Value:
    """`output`, or a tuple where the call or the model's config says `return_dict=False`."""
    wanted, config = call.get(None, "return_dict"), model.attributes.get("config")
    if is_none(wanted):
        wanted = config.attributes.get("return_dict") if isinstance(config, Instance) else None
    return run.branch(operators.truth(run, wanted or YES), lambda: output, lambda: as_tuple(run, output))


def has_labels(run: Interpreter, call: Call) -> Guard:
    """The runs on which the model is given labels, and so computes a loss."""
    if any(name.endswith("labels") and not is_none(value) for name, value in call.kwargs.items()):
        return TRUE
    if call.more_kwargs or call.more_args or len(call.args) > 2:
        return ~run.unknown_here(key="labels").symbol.is_none()
    return FALSE
