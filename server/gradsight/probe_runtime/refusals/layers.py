"""One of torch's layers is given another size, rank or dtype than it was built for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..places import Place
from ..tape import operation_of, parents, walk
from .calls import Failure, described, dtype_name, is_torchs, made_at, refuses_dtype

if TYPE_CHECKING:
    from ..training import Training

MAX_NODES = 60  # searched for the layer that gave a size
_KEEP_FEATURES = set(
    "relu relu6 leaky_relu elu selu gelu silu mish tanh sigmoid softplus hardtanh hardswish dropout "
    "batch_norm layer_norm group_norm".split()
)


class _Intake(NamedTuple):
    setting: str  # the attribute that says how many features it takes
    axis: int
    ranks: tuple[int, ...] = ()  # empty for any


_INTAKES = {
    "Linear": _Intake("in_features", -1),
    "GroupNorm": _Intake("num_channels", 1),
    "MultiheadAttention": _Intake("embed_dim", -1),
    "Embedding": _Intake("", -1),
    **dict.fromkeys(("LayerNorm", "RMSNorm"), _Intake("normalized_shape", -1)),
    **dict.fromkeys(("RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"), _Intake("input_size", -1)),
}
for _n in (1, 2, 3):
    for _name in ("Conv", "ConvTranspose"):
        _INTAKES[f"{_name}{_n}d"] = _Intake("in_channels", -1 - _n, (_n + 1, _n + 2))
    _INTAKES[f"InstanceNorm{_n}d"] = _Intake("num_features", -1 - _n)
    _INTAKES[f"BatchNorm{_n}d"] = _Intake("num_features", 1, (2, 3) if _n == 1 else (_n + 2,))


def explain(run: Training, failure: Failure) -> None:
    frame = next((each for each in failure.inside if each.f_code.co_name == "forward"), None)
    layer: Any = frame.f_locals.get("self") if frame is not None and is_torchs(frame) else None
    names = (kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith("torch.nn.modules"))
    name = next((each for each in names if each in _INTAKES), None)
    # Take the argument from `_call_impl`, since `forward` may have reshaped its own by now.
    call = failure.variables("_call_impl")
    if name is None or call is None or call["self"] is not layer:
        return
    given = next(iter([*call.get("args", ()), *call.get("kwargs", {}).values()]), None)
    if isinstance(given, torch.nn.utils.rnn.PackedSequence):
        given = given.data
    if not isinstance(given, torch.Tensor) or given.is_nested:
        return
    facts = _of_dtype(name, layer, given, failure.error) or _of_shape(name, layer, given)
    if facts is not None:
        links = {"built": run.modules.get(layer), "made": made_at(given)}
        is_size = facts["problem"] == "size"
        links["sized"] = _sized_at(run, given, facts["arrives"]) if is_size else None
        facts["depends_on_data"] = not (is_size and _is_set_by_a_layer(given, _INTAKES[name].axis))
        failure.send(
            "layer-input", links, layer=name, given=described(given), is_direct=failure.is_direct, **facts
        )


def _of_dtype(name: str, layer: Any, given: torch.Tensor, error: str) -> dict[str, Any] | None:
    weight = next(layer.parameters(), None)
    if weight is None or weight.device != given.device or not refuses_dtype(error, given):
        return None
    accepted = (torch.int32, torch.int64) if name == "Embedding" else (weight.dtype,)
    return None if given.dtype in accepted else {"problem": "dtype", "weights": dtype_name(weight)}


def _of_shape(name: str, layer: Any, given: torch.Tensor) -> dict[str, Any] | None:
    setting, axis, ranks = _INTAKES[name]
    if ranks and given.dim() not in ranks:
        return {"problem": "rank"}
    if not setting or not -given.dim() <= axis < given.dim():
        return None
    wanted, arrives = getattr(layer, setting), given.shape[axis]
    if name == "Linear":  # a program may replace the weight, and leave the setting as it was
        wanted = layer.weight.shape[-1]
    elif isinstance(wanted, tuple):
        wanted = wanted[-1]
    return None if wanted == arrives else {"problem": "size", "wanted": wanted, "arrives": arrives}


def _sized_at(run: Training, given: torch.Tensor, size: int) -> Place | None:
    """The nearest layer with a matrix or a kernel, if that has `size` outputs."""
    leaves = (node.variable for node in walk([given.grad_fn])[:MAX_NODES] if hasattr(node, "variable"))
    weight = next((leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter) and leaf.dim() > 1), None)
    if weight is None or weight.shape[0] != size:
        return None
    modules = run.modules.items()
    return next(
        (at for each, at in modules if vars(each).get("_parameters", {}).get("weight") is weight), None
    )


def _is_set_by_a_layer(given: torch.Tensor, axis: int) -> bool:
    """Whether any batch would have this size on `axis`, since it is that of an earlier layer's outputs."""
    node = given.grad_fn
    while node is not None:
        operation = operation_of(node)  # of an operation with several nodes, only the last has it
        name = operation.name.rstrip("_") if operation else ""
        if name == "linear":
            return axis == -1
        if name in ("conv1d", "conv2d", "conv3d"):
            return axis % given.dim() == given.dim() - 1 - int(name[4])
        if name not in _KEEP_FEATURES:
            return False
        node = next(iter(parents(node)), None)
    return False
