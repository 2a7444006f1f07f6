"""Runs the analysis's operations again on chosen shapes, to see whether the layers would take them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce

from gradsight.domain import shapes
from gradsight.domain.applications import Application
from gradsight.domain.shapes import ANY, Dim, Rest, Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import integer
from gradsight.libraries.torch.shape_rules import RULES
from gradsight.libraries.torch.sizes import reshaped, shape_argument

RESHAPES = ("view", "reshape")
ARITHMETIC = ("add", "sub", "mul", "div")


def at_default(dim: Dim) -> Dim:
    """The size as a number, with an option at its default. None if it is unknown."""
    if isinstance(dim, Symbol):
        return dim.default if type(dim.default) is int else None
    return dim if isinstance(dim, int | Rest) else None


def is_compatible(left: Shape, right: Shape) -> bool:
    if (rank := shapes.rank(left) or shapes.rank(right)) is None:
        return True
    left, right = shapes.with_rank(left, rank), shapes.with_rank(right, rank)
    return len(left) == len(right) and not any(map(_differ, left, right))


def _differ(left: Dim, right: Dim) -> bool:
    return isinstance(left, int) and isinstance(right, int) and left != right


def wanted_shape(application: Application) -> Shape:
    """The shape that a `view` or a `reshape` asks for."""
    call = application.call
    return shape_argument(call.args[1:] or list(call.kwargs.values()), call.more_args) if call else ANY


def input_axis(application: Application) -> tuple[int, Dim] | None:
    """The axis of its input whose size a layer fixes, and that size."""
    name, inputs = application.operation, application.inputs
    if len(inputs) < 2 or not (name in ("linear", "recurrent") or name.startswith("conv")):
        return None
    size = shapes.size_at(inputs[1].shape, 0 if "transpose" in name else 1)
    groups = application.call.get(6, "groups") if application.call else None
    if groups is not None and integer(groups) != 1 and "transpose" not in name:
        size = None  # the weight has only one group's channels
    return 1 if name.startswith("conv") else -1, at_default(size)


class Replay:
    def __init__(self, applications: Iterable[Application], given: dict[Tensor, Shape]) -> None:
        self._shapes = dict(given)
        self.conflicts = 0  # operations that would raise, mix up samples or give an empty tensor
        self.is_refused = False  # some conflict is worse than an empty tensor, which may be intended
        for application in applications:
            if any(tensor in self._shapes for tensor in application.inputs):
                self._apply(application)

    def shape_of(self, tensor: Tensor) -> Shape:
        return self._shapes.get(tensor) or tuple(map(at_default, tensor.shape))

    def _apply(self, application: Application) -> None:
        inputs = [self.shape_of(tensor) for tensor in application.inputs]
        shape = tuple(map(at_default, shapes.tidy(_result(application, inputs))))
        known = tuple(map(at_default, application.result.shape))
        if shapes.rank(shape) is None:
            shape = known
        elif shapes.rank(known) == len(shape):
            shape = tuple(other if dim is None else dim for dim, other in zip(shape, known, strict=True))
        is_empty = any(isinstance(dim, int) and dim < 1 for dim in shape)
        is_accepted = _accepts(application, inputs, shape)
        self.conflicts += is_empty or not is_accepted
        self.is_refused |= not is_accepted
        self._shapes[application.result] = shape


def _result(application: Application, inputs: list[Shape]) -> Shape:
    name, call = application.operation, application.call
    if application.rule is not None:
        return application.rule(inputs)
    if call is None:
        return inputs[0]
    if name in RESHAPES:
        wanted = tuple(map(at_default, wanted_shape(application)))
        # An unknown first size is nearly always the batch size.
        return reshaped(
            inputs[0], (shapes.size_at(inputs[0], 0), *wanted[1:]) if wanted[:1] == (None,) else wanted
        )
    if name in RULES:
        return RULES[name](inputs, call)
    # Losses have no shape rule: the result is a scalar, or has the inputs' broadcast shape.
    return reduce(shapes.broadcast, inputs) if application.result.shape else ()


def _accepts(application: Application, inputs: list[Shape], result: Shape) -> bool:
    name, first = application.operation, inputs[0]
    if shapes.rank(first) is None:
        return True
    if (fixed := input_axis(application)) is not None:
        has_rank = shapes.rank(inputs[1]) in (None, len(first)) if name.startswith("conv") else bool(first)
        is_sequence = name != "recurrent" or len(first) == 3
        return has_rank and is_sequence and not _differ(shapes.size_at(first, fixed[0]), fixed[1])
    if name in RESHAPES and (count := shapes.count(first)) is not None:
        wanted = tuple(map(at_default, wanted_shape(application)))
        # `view(-1, 320)` does not raise on images of the wrong size, but changes the number of samples.
        if wanted[:1] == (-1,) and len(wanted) == 2 and len(first) == 4 and wanted[1] != first[-1]:
            return wanted[1] is None or result[0] == first[0]
        divisor = math.prod(dim for dim in wanted if isinstance(dim, int) and dim > 0)
        return count % divisor == 0 and shapes.count(result) in (None, count)
    if name in ARITHMETIC and len(inputs) == 2 and shapes.rank(inputs[1]) is not None:
        pairs = zip(first[::-1], inputs[1][::-1], strict=False)
        return not any(_differ(*pair) and 1 not in pair for pair in pairs)
    return True
