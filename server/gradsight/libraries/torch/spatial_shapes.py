"""The result shapes of convolution, pooling and resampling."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gradsight.domain import shapes
from gradsight.domain.shapes import ANY, Dim, Rest, Shape
from gradsight.domain.values import Call, Const, Seq, Value, constant, integer, is_none
from gradsight.libraries.torch.shape_rules import RULES, rule
from gradsight.libraries.torch.sizes import shape_argument, to_size


def per_axis(value: Value | None, axes: int, default: int | None) -> list[int | None]:
    """A kernel size, stride or padding for each spatial axis."""
    if is_none(value):
        return [default] * axes
    if isinstance(value, Seq) and len(value.items) == axes:
        return [integer(item) for item in value.values]
    return [integer(value)] * axes


def _spatial(shape: Shape, axes: int, channels: Dim | Rest, sizes: Callable[[int, Dim], Dim]) -> Shape:
    """An input of unknown rank is taken to be a batch. Rest.PLAIN for `channels` keeps them."""
    shape = shapes.with_rank(shape, axes + 2)
    if len(shape) <= axes:
        return ANY
    lead = shape[:-axes] if channels is Rest.PLAIN else (*shape[: -axes - 1], channels)
    return (*lead, *map(sizes, range(axes), shape[-axes:]))


def _slid(size: Dim, kernel: Dim, stride: int | None, padding: int | None, dilation: int | None) -> Dim:
    if isinstance(size, int) and isinstance(kernel, int) and stride and padding is not None and dilation:
        return (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    return None


def _conv(axes: int, inputs: list[Shape], call: Call) -> Shape:
    weight = shapes.with_rank(inputs[1], axes + 2)
    if len(weight) != axes + 2:
        return ANY
    padding = call.get(4, "padding")
    is_same = constant(padding) == "same"
    shape = shapes.with_rank(inputs[0], axes + 2)
    if is_same or int not in map(type, shape[-axes:]):
        return _spatial(shape, axes, weight[0], lambda axis, dim: dim if is_same else None)
    stride, dilation = per_axis(call.get(3, "stride"), axes, 1), per_axis(call.get(5, "dilation"), axes, 1)
    pads = per_axis(padding, axes, 0)

    def size(axis: int, dim: Dim) -> Dim:
        return _slid(dim, weight[2 + axis], stride[axis], pads[axis], dilation[axis])

    return _spatial(shape, axes, weight[0], size)


def _conv_transpose(axes: int, inputs: list[Shape], call: Call) -> Shape:
    if len(shapes.with_rank(inputs[1], axes + 2)) != axes + 2:
        return ANY
    channels = shapes.product([shapes.size_at(inputs[1], 1), to_size(call.get(6, "groups") or Const(1))])
    return _spatial(inputs[0], axes, channels, lambda axis, dim: None)


def _pool(axes: int, inputs: list[Shape], call: Call) -> Shape:
    kernel, pads = per_axis(call.get(1, "kernel_size"), axes, None), per_axis(call.get(3, "padding"), axes, 0)
    stride = kernel if is_none(call.get(2, "stride")) else per_axis(call.get(2, "stride"), axes, None)
    is_plain = len(call.args) < 5 and not {"dilation", "ceil_mode"} & call.kwargs.keys()

    def size(axis: int, dim: Dim) -> Dim:
        return _slid(dim, kernel[axis], stride[axis], pads[axis], 1) if is_plain else None

    return _spatial(inputs[0], axes, Rest.PLAIN, size)


def _adaptive_pool(axes: int, inputs: list[Shape], call: Call) -> Shape:
    sizes = per_axis(call.get(1, "output_size"), axes, None)
    return _spatial(inputs[0], axes, Rest.PLAIN, lambda axis, dim: sizes[axis])


for _axes in (1, 2, 3):
    RULES[f"conv{_axes}d"] = partial(_conv, _axes)
    RULES[f"conv_transpose{_axes}d"] = partial(_conv_transpose, _axes)
    for _kind in ("max", "avg"):
        RULES[f"{_kind}_pool{_axes}d"] = partial(_pool, _axes)
        RULES[f"adaptive_{_kind}_pool{_axes}d"] = partial(_adaptive_pool, _axes)


@rule("interpolate", "upsample", "grid_sample")
def _interpolate(inputs: list[Shape], call: Call) -> Shape:
    size = call.get(1, "size")
    if len(inputs) == 1 and isinstance(size, Seq) and shapes.rank(sizes := shape_argument([size])):
        return _spatial(inputs[0], len(sizes), Rest.PLAIN, lambda axis, dim: sizes[axis])
    exposed = shapes.expose(inputs[0], [1])
    return (
        (*exposed[0][:2], *(d if isinstance(d, Rest) else None for d in exposed[0][2:])) if exposed else ANY
    )


rule("pixel_shuffle", "pixel_unshuffle")(lambda inputs, call: _spatial(inputs[0], 2, None, lambda *_: None))
