"""How many real parameters a layer has, where gradsight models another number. Only for watched runs."""

from __future__ import annotations

import ast

from gradsight.domain.choices import options
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import NO, NONE, YES, Call, Const, Instance, Unknown, Value, constant, is_none
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import named_arguments
from gradsight.syntax.files import Site, own_nodes, targets_of
from gradsight.syntax.navigation import callee_name

ALL_WEIGHTS = "all_weights"  # the attribute that holds the one tensor of a recurrent or attention layer
_RECURRENT = "input_size hidden_size num_layers bias batch_first dropout bidirectional proj_size"
_BLOCK = "d_model nhead dim_feedforward dropout activation layer_norm_eps batch_first norm_first bias"
_SIGNATURES = {
    "LSTM": _RECURRENT,
    "GRU": _RECURRENT,
    "RNN": _RECURRENT.replace("bias", "nonlinearity bias"),
    **dict.fromkeys(("LSTMCell", "GRUCell", "RNNCell"), "input_size hidden_size bias"),
    "MultiheadAttention": "embed_dim num_heads dropout bias add_bias_kv add_zero_attn kdim vdim",
    "TransformerEncoderLayer": _BLOCK,
    "TransformerDecoderLayer": _BLOCK,
    "TransformerEncoder": "encoder_layer num_layers norm",
    "TransformerDecoder": "decoder_layer num_layers norm",
    "LayerNorm": "normalized_shape eps elementwise_affine bias",
}
_KEEP_ORDER = ("list", "tuple", "iter", "reversed")
_GO_BY_POSITION = ("next", "enumerate", "islice")
_METADATA = ("device", "dtype", "is_cuda", "new", "new_zeros", "data")


class _Uncounted(Exception):
    """A setting that decides the number is unknown."""


def note_layer(run: Interpreter, name: str, module: Instance, call: Call) -> None:
    given = {**call.kwargs, **named_arguments(call, _SIGNATURES.get(name, ""))}
    whole = module.attributes.get(ALL_WEIGHTS)
    try:
        if call.more_args or call.more_kwargs:
            raise _Uncounted
        if whole is not None:
            set_count(whole, _count(name, given))
        elif "Norm" in name and not _setting(given.get("bias", YES)):
            set_count(module.attributes.get("bias"), 0)
        elif "Embedding" in name and _setting(given.get("_freeze", NO)):
            raise _Uncounted
    except _Uncounted:
        set_count(whole or module.attributes.get("weight" if "Embedding" in name else "bias"), None)


def set_count(parameter: Value | None, tensors: int | None) -> None:
    for _, option in options(parameter or NONE):
        if isinstance(option, Tensor) and option.making is not None:
            option.making = option.making._replace(tensors=tensors)


def note_opened(run: Interpreter, parameter: Value | None) -> None:
    """The program goes by the names inside a layer, so it may treat its parameters differently."""
    if isinstance(parameter, Tensor) and parameter.making and not parameter.making.is_plain:
        parameter.making = parameter.making._replace(opened_at=run.here)


def note_listing(run: Interpreter, parameters: list[Tensor], named: bool) -> None:
    """Note where code may pick single parameters from a `parameters()` list that is not modelled exactly."""
    made = {tensor: tensor.making for tensor in parameters if tensor.making}
    is_exact = all(making.is_plain and run.pc.implies(making.there) for making in made.values())
    if _may_be_used_up(run.here) or (not is_exact and _is_picked_from(run.here)):
        for tensor, making in made.items():
            tensor.making = making._replace(opened_at=run.here)
    for tensor in made if named else ():
        note_opened(run, tensor)


def _may_be_used_up(listing: Site) -> bool:
    """Whether a stored `parameters()` is read twice. torch's generator is then empty, but our list is not."""
    statement = listing.file.parents.get(listing.node)
    if not isinstance(statement, ast.Assign) or not isinstance(target := statement.targets[0], ast.Name):
        return False
    uses = [node for node in own_nodes(listing.scope) if getattr(node, "id", None) == target.id]
    loads = sum(isinstance(getattr(node, "ctx", None), ast.Load) for node in uses)
    return loads > len(uses) - loads


def _is_picked_from(listing: Site) -> bool:
    """Whether the code takes items of a listing by their positions."""
    parents, node = listing.file.parents, listing.node
    if node not in parents:
        return False
    while isinstance(parent := parents[node], ast.Call) and callee_name(parent) in _KEEP_ORDER:
        node = parent
    if isinstance(parent, ast.Subscript) or callee_name(parent) in _GO_BY_POSITION:
        return getattr(parents[parent], "attr", "") not in _METADATA
    variables = set(map(_variable, targets_of(parent))) - {None}
    is_assigned = isinstance(parent, ast.Assign | ast.AnnAssign)
    picks = (node for node in own_nodes(listing.scope) if isinstance(node, ast.Subscript))
    return is_assigned and any(_variable(pick.value) in variables for pick in picks)


def _variable(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def note_reparametrized(call: Call, tensors: int) -> None:
    name = constant(call.get(1, "name") or Const("weight"))
    for _, module in options(call.get(0, "module") or NONE):
        if isinstance(module, Instance):
            if isinstance(weight := module.attributes.get(name), Tensor) and weight.making:
                weight.making = weight.making._replace(tensors=tensors, is_renamed=True)
            set_count(module.attributes.get(ALL_WEIGHTS), None)


def _setting(value: Value) -> int:
    """The value of a flag or a count. An option counts with its default."""
    if isinstance(value, Unknown) and value.symbol.has_default:
        value = Const(value.symbol.default) if not value.offset else value
    if not isinstance(value, Const) or not isinstance(value.value, int | None):
        raise _Uncounted
    return int(value.value or 0)


def _count(name: str, given: dict[str, Value]) -> int:
    if name in ("TransformerEncoder", "TransformerDecoder"):
        block = given.get("encoder_layer") or given.get("decoder_layer") or NONE
        norm = 0 if is_none(given.get("norm")) else _of_plain_layer(given["norm"])
        return _setting(given.get("num_layers", NONE)) * _of_plain_layer(block) + norm
    per_weight = 2 if _setting(given.get("bias", YES)) else 1
    if name.startswith("Transformer"):
        if isinstance(activation := given.get("activation"), Instance) and "weight" in activation.attributes:
            raise _Uncounted
        return per_weight * (6 if "Encoder" in name else 9)
    if name == "MultiheadAttention":
        widths = [given[key] for key in ("embed_dim", "kdim", "vdim") if not is_none(given.get(key))]
        is_packed = len(set(widths)) == 1 or len(set(map(_setting, widths))) == 1
        return 2 * per_weight + (0 if is_packed else 2) + 2 * bool(_setting(given.get("add_bias_kv", NO)))
    per_direction = 2 * per_weight + bool(_setting(given.get("proj_size", NO)))
    directions = 2 if _setting(given.get("bidirectional", NO)) else 1
    return per_direction * directions * _setting(given.get("num_layers", Const(1)))


def _of_plain_layer(layer: Value) -> int:
    if not isinstance(layer, Instance) or layer.cls.site is not None:
        raise _Uncounted
    held = [value for value in layer.attributes.values() if isinstance(value, Tensor) and value.is_parameter]
    counts = [tensor.making.tensors if tensor.making else None for tensor in held]
    if None in counts:
        raise _Uncounted
    return sum(filter(None, counts))
