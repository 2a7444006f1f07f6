"""einops, whose patterns spell out the axes of the input and of the result."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache, partial

from gradsight.domain import shapes
from gradsight.domain.guards import UNSURE
from gradsight.domain.shapes import ANY, Dim, Shape
from gradsight.domain.sightings import AxisName
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import NONE, Call, Const, External, Instance, Seq, Unknown, Value, constant
from gradsight.interp.core import calls
from gradsight.interp.state import Interpreter
from gradsight.libraries.arrays import array
from gradsight.libraries.registry import NAMES, define_class, function, method
from gradsight.libraries.torch import axis_names, creation, rank_from_use, tensors, watching
from gradsight.libraries.torch.modules import MODULE
from gradsight.libraries.torch.operands import as_tensor, is_tensor, tensor_or_any
from gradsight.libraries.torch.operations import apply, derived
from gradsight.libraries.torch.sizes import to_size

# One side of a pattern. An axis is a group of names, or the bare ellipsis.
Side = tuple[tuple[str, ...] | str, ...]
Sizes = dict[str, Shape]

ELLIPSIS = "..."
_REDUCTIONS = {"mean": "mean", "sum": "sum", "max": "amax", "min": "amin", "prod": "prod"}
_NAME = r"\.\.\.|\w+"
_AXIS = re.compile(rf"\(([\w\s.]*)\)|({_NAME})")
_OWN_KEYWORDS = ("tensor", "pattern", "reduction")


@lru_cache(maxsize=1024)
def _parse(pattern: str) -> tuple[list[Side], Side] | None:
    def side(text: str) -> Side:
        return tuple(
            ELLIPSIS if name == ELLIPSIS else tuple(re.findall(_NAME, name or group))
            for group, name in _AXIS.findall(text)
        )

    inputs, arrow, result = pattern.partition("->")
    return ([side(text) for text in inputs.split(",")], side(result)) if arrow else None


def _read_sizes(side: Side, shape: Shape, sizes: Sizes) -> None:
    """Add what `shape` tells about the names of `side`."""
    if ELLIPSIS not in side:
        dims = list(shape) if shapes.rank(shape) is not None else []
    else:
        before = side.index(ELLIPSIS)
        after = len(side) - before - 1
        dims = [shapes.size_at(shape, axis) for axis in (*range(before), *range(-after, 0))]
        rest = shapes.rest_index(shape)
        if rest is None or (before <= rest < len(shape) - after):
            sizes[ELLIPSIS] = shape[before : len(shape) - after]
        elif not before and shapes.is_many(shapes.size_at(shape, 0)):
            sizes[ELLIPSIS] = shapes.ANY_BATCH
    groups = [group for group in side if group != ELLIPSIS]
    for group, dim in zip(groups, dims, strict=True) if len(groups) == len(dims) else ():
        open_names = [name for name in group if _size(name, sizes) == (None,)]
        if len(open_names) == 1:
            divisor = shapes.product(
                d for name in group if name not in open_names for d in _size(name, sizes)
            )
            if divisor == 1:
                sizes[open_names[0]] = (dim,)
            elif isinstance(dim, int) and isinstance(divisor, int) and divisor:
                sizes[open_names[0]] = (dim // divisor,)


def _size(name: str, sizes: Sizes) -> Shape:
    if name.isdecimal():
        return (int(name[:18]),)
    return sizes.get(name, ANY if name == ELLIPSIS else (None,))


def _shape(side: Side, sizes: Sizes) -> Shape:
    dims: list[Dim] = []
    for group in side:
        if group == ELLIPSIS:
            dims += _size(ELLIPSIS, sizes)
        else:
            dims.append(shapes.product([dim for name in group for dim in _size(name, sizes)]))
    return shapes.tidy(dims)


def _input_shape(run: Interpreter, side: Side, value: Tensor | Unknown) -> Shape:
    """einops raises unless the pattern has an axis for each of the input's."""
    if ELLIPSIS in side:
        return rank_from_use.learn(run, value, rank_from_use.at_least(value.shape, len(side) - 1))
    return rank_from_use.learn(run, value, rank_from_use.exactly(value.shape, len(side)))


def _result_shape(
    run: Interpreter, pattern: Value | None, inputs: Sequence[Tensor | Unknown], call: Call
) -> Shape:
    parsed = _parse(text) if isinstance(text := constant(pattern), str) else None
    if parsed is None or len(parsed[0]) != len(inputs):
        return ANY
    sizes: Sizes = {name: (to_size(v),) for name, v in call.kwargs.items() if name not in _OWN_KEYWORDS}
    for side, value in zip(parsed[0], inputs, strict=True):
        _read_sizes(side, _input_shape(run, side, value), sizes)
    tensor_inputs = [value for value in inputs if isinstance(value, Tensor)]
    return rank_from_use.computed_from(_shape(parsed[1], sizes), tensor_inputs)


def _name_axes(run: Interpreter, pattern: Value | None, result: Tensor) -> None:
    """For hover. An axis that merges `h` and `w` is called `h*w`."""
    parsed = _parse(text) if isinstance(text := constant(pattern), str) else None
    side, rank = parsed[1] if parsed else (), shapes.rank(result.shape)
    names = {}
    for at, group in enumerate(side):
        if group != ELLIPSIS and ELLIPSIS not in group and not all(map(str.isdecimal, group)):
            axis = at - len(side) if ELLIPSIS in side[:at] else at
            names[axis % rank if rank else axis] = AxisName("*".join(group), run.frame.scope, None)
    axis_names.give(run, result, names)


def _transform(name: str, run: Interpreter, call: Call) -> Value:
    given, pattern = call.get(0, "tensor"), call.get(1, "pattern")
    if isinstance(given, Seq):
        given = apply(run, "stack", Call([given]))
    if isinstance(given, Unknown) and given.kind == "array":
        return array(run, _result_shape(run, pattern, [given], call))
    source = as_tensor(run, given, proves=False)
    operation = _REDUCTIONS.get(constant(call.get(2, "reduction")), "") if name == "reduce" else name
    if source is None or not operation:
        return run.library.call_unknown(run, External(f"torch.{name}"), call)
    shape = _result_shape(run, pattern, [source], call)
    result = _reduced(run, operation, source, shape) if name == "reduce" else _rearranged(run, source, shape)
    if run.watched and isinstance(result, Tensor):
        _name_axes(run, pattern, result)
    # einops takes arrays too.
    return result if is_tensor(given) else tensors.in_doubt(run, result)


def _rearranged(run: Interpreter, source: Tensor, shape: Shape) -> Tensor:
    """torch gives a view or a copy, depending on strides. A copy is assumed, as it causes no false alarm."""
    result = creation.copy(run, source, source.dtype, name="rearrange")
    result.shape, result.contiguous = shape, False
    watching.note_part(run, source, result)
    if shape.count(1) > source.shape.count(1):
        result.axis_added = "unsqueeze"
    return result


def _reduced(run: Interpreter, operation: str, source: Tensor, shape: Shape) -> Value:
    result = apply(run, operation, Call([_rearranged(run, source, source.shape), Const(-1)]), shape=shape)
    if isinstance(result, Tensor):
        result.contiguous = False
    return result


for _name in ("rearrange", "repeat", "reduce"):
    function(f"einops.{_name}", f"einops.einops.{_name}")(partial(_transform, _name))


@function("einops.einsum", "einops.einops.einsum", arity=2)
def _einsum(run: Interpreter, call: Call) -> Value:
    operands = call.args[:-1]
    if call.more_args or not any(map(is_tensor, operands)):
        return run.library.call_unknown(run, External("torch.einsum"), call)
    inputs = [tensor_or_any(run, value) for value in operands]
    shape = _result_shape(run, call.args[-1], inputs, call)
    result = derived(run, shape, inputs, "einsum", holds=UNSURE)
    if run.watched:
        _name_axes(run, call.args[-1], result)
    return result


def _init_layer(run: Interpreter, layer: Instance, call: Call) -> Value:
    layer.state = (tuple(call.args), call.kwargs)
    return NONE


def _apply_layer(name: str, run: Interpreter, layer: Instance, call: Call) -> Value:
    args, kwargs = layer.state or ((), {})
    return calls.call_value(run, NAMES[f"einops.{name}"], Call([*call.values[:1], *args], kwargs))


for _name in ("rearrange", "reduce"):
    _layer = define_class(f"einops.layers.torch.{_name.title()}", MODULE)
    method(_layer, "__init__")(_init_layer)
    method(_layer, "forward")(partial(_apply_layer, _name))
