"""Whether the input of a layer has the size and the dtype that the layer was built for."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from gradsight.domain import multiples, shapes
from gradsight.domain.choices import narrow, options, tensor_behind
from gradsight.domain.mismatches import LayerMisfit, LayerMismatch
from gradsight.domain.shapes import Dim, Shape
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import MISSING, Instance, Seq, Value, integer
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch import dtypes, fitting
from gradsight.libraries.torch.parameter_counts import ALL_WEIGHTS
from gradsight.libraries.torch.sizes import to_size
from gradsight.syntax.files import Site

MAX_NODES = 60  # searched for the layer that gave a size


class Intake(NamedTuple):
    """Where a layer takes its features from."""

    argument: str  # the constructor argument that gives the number of features
    position: int  # of that argument
    axis: int  # of the input
    error: str
    weight_axis: int | None = None  # None where one tensor stands for all the weights
    ranks: tuple[int, ...] = ()  # of the input; empty for any
    rank_error: str = ""


_STEP = "input.size(-1) must be equal to input_size"
_ATTENDED = "was expecting embedding dimension of"
_GROUPED = "Expected weight to be a vector of size equal to the number of channels in input"
_CHANNELS = "to have {wanted} channels, but got {arrives} channels instead"
INTAKES = {
    "Linear": Intake("in_features", 0, -1, "mat1 and mat2 shapes cannot be multiplied", 1),
    "GroupNorm": Intake("num_channels", 1, 1, _GROUPED, 0),
    "MultiheadAttention": Intake("embed_dim", 0, -1, _ATTENDED),
    "TransformerEncoderLayer": Intake("d_model", 0, -1, _ATTENDED),
    "Embedding": Intake("", 0, -1, ""),
}
for _name in ("LayerNorm", "RMSNorm"):
    INTAKES[_name] = Intake("normalized_shape", 0, -1, "expected input with shape", -1)
for _name in ("RNN", "GRU", "LSTM"):
    INTAKES[_name] = Intake("input_size", 0, -1, _STEP)
    INTAKES[f"{_name}Cell"] = Intake("input_size", 0, -1, "input has inconsistent input_size")
for _n in (1, 2, 3):
    for _name, _axis in (("Conv", 1), ("ConvTranspose", 0)):
        _ranks = f"Expected {_n + 1}D (unbatched) or {_n + 2}D (batched) input"
        INTAKES[f"{_name}{_n}d"] = Intake(
            "in_channels", 0, -1 - _n, _CHANNELS, _axis, (_n + 1, _n + 2), _ranks
        )
    INTAKES[f"InstanceNorm{_n}d"] = Intake("num_features", 0, -1 - _n, "to match num_features", 0)
    INTAKES[f"BatchNorm{_n}d"] = Intake(
        "num_features",
        0,
        1,
        "should contain {arrives} elements not {wanted}",
        0,
        (2, 3) if _n == 1 else (_n + 2,),
        "expected 2D or 3D input" if _n == 1 else f"expected {_n + 2}D input",
    )


def check(run: Interpreter, name: str, module: Instance, value: Value, result: Value) -> None:
    """The layer `name` of torch.nn has turned `value` into `result`."""
    intake, tensor = INTAKES[name], tensor_behind(value)
    key = ALL_WEIGHTS if ALL_WEIGHTS in module.attributes else "weight"
    weight = narrow(module.attributes.get(key, MISSING), run.pc)
    if tensor is None or not isinstance(weight, Tensor) or not isinstance(module.state, Site):
        return
    if "kernel_size" in module.attributes and shapes.rank(weight.shape) not in (None, 1 - intake.axis):
        return  # a convolution whose kernel has the wrong number of axes, so `intake` does not describe it
    comparison = fitting.Comparison(run)
    has_size = bool(intake.argument) and weight.proven_shape is None
    wanted = _wanted(intake, module, weight) if has_size else None
    misfit = _of_size(comparison, name, module, tensor, wanted) if has_size else None
    if misfit is None:
        comparison.defaults.clear()
        misfit = _of_dtype(run, name, module, tensor, weight)
    if misfit is not None and not fitting.is_dispatched(run, tensor):
        run.emit(
            LayerMismatch(run.moment(), run.alive, module.born, tuple(comparison.defaults), False, misfit)
        )
        fitting.forget(_tensors(result))
    elif has_size and tensor.proven_shape is None and intake.axis < 0:
        _learn(run, intake.axis, wanted, tensor, module.state)


def _learn(run: Interpreter, axis: int, width: Dim, tensor: Tensor, layer: Site) -> None:
    """Record that the tensor has the layer's input width, if every run with the tensor makes this call."""
    is_telling = isinstance(width, int) or multiples.is_steady(multiples.factored(width)[0])
    if is_telling and not tensor.is_parameter and shapes.size_at(tensor.shape, axis) is None:
        if not run.try_depth and run.covers(tensor.born & run.entry.guard):
            tensor.proven_shape = shapes.replace(tensor.shape, axis, width)
            run.trace.sightings.first_layers[tensor] = layer


def _tensors(result: Value) -> list[Tensor]:
    if isinstance(result, Seq):
        return [tensor for item in result.values for tensor in _tensors(item)]
    return [option for _, option in options(result) if isinstance(option, Tensor)]


def _of_dtype(
    run: Interpreter, name: str, module: Instance, tensor: Tensor, weight: Tensor
) -> LayerMisfit | None:
    if name != "Embedding" and tensor.exact_dtype in ("", weight.exact_dtype):
        return None
    weights, given = fitting.proven_dtype(run, weight), fitting.given(run, tensor)
    error = dtypes.refusal("layers", name, weights, given.dtype)
    if not error:
        return None
    if run.modes.autocast & run.pc:
        error = error.partition(", but got")[0]  # it goes on to name the dtype that autocast chose
    return LayerMisfit("dtype", name, module.state, given, error, weights=weights)


def _wanted(intake: Intake, module: Instance, weight: Tensor) -> Dim:
    """The input size that the layer needs. The weight decides, since a program may replace it."""
    setting = to_size(module.attributes.get(intake.argument))
    if intake.weight_axis is None:
        return setting
    if "groups" in module.attributes and integer(module.attributes["groups"]) != 1:
        return setting if weight.site == module.state else None  # the weight has the channels of one group
    return shapes.size_at(weight.shape, intake.weight_axis)


def _of_size(
    comparison: fitting.Comparison, name: str, module: Instance, tensor: Tensor, wanted: Dim
) -> LayerMisfit | None:
    intake, shape = INTAKES[name], tensor.proven
    if shapes.is_blank(shape):
        return None
    forms = fitting.readings(shape, intake.ranks) if intake.ranks else [shape]
    if not forms:
        # The rank may rest on the guess that the input is a batch, and so be one too high.
        if shapes.least_rank(shape) > max(intake.ranks) and shapes.count(shape) is None:
            return None
        return LayerMisfit(
            "rank", name, module.state, fitting.given(comparison.run, tensor), intake.rank_error
        )
    for form in forms:
        if not comparison.differ(wanted, arrives := shapes.size_at(form, intake.axis)):
            return None
    numbers = {"wanted": _number(wanted), "arrives": _number(arrives)}
    given = fitting.given(comparison.run, tensor)
    error = intake.error.format(**numbers)
    misfit = LayerMisfit("size", name, module.state, given, error, wanted, arrives)
    if other := comparison.run.trace.sightings.first_layers.get(tensor):
        return misfit._replace(shared_with=other)
    return misfit._replace(sized_at=_sized_at(tensor, arrives))


def _number(size: Dim) -> str:
    return str(multiples.default_of(size) or "…")


def _gives(weight: Shape, size: Dim) -> bool:
    return len(weight) > 1 and weight[0] == size


def _sized_at(tensor: Tensor, size: Dim) -> Site | None:
    """The nearest layer on the tape with a matrix or a kernel, if that has `size` outputs."""
    todo = deque([tensor.node] if tensor.node else [])
    for _ in range(MAX_NODES):
        if not todo:
            break
        node = todo.popleft()
        if node.leaf is not None and node.leaf.is_parameter and len(node.leaf.shape) > 1:
            return node.leaf.site if _gives(node.leaf.shape, size) else None
        todo += (parent for _, parent in node.edges)
    return None
