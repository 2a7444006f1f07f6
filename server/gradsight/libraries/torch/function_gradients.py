"""What torch demands of the gradients that a custom `Function` returns."""

from __future__ import annotations

from collections.abc import Iterator

from gradsight.domain import shapes
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import TRUE, Guard
from gradsight.domain.shapes import Shape
from gradsight.domain.tensors import Node, Tensor
from gradsight.domain.value_events import Refusal, RefusedGradients
from gradsight.domain.values import Class, Const, Seq, Value, is_none, is_number
from gradsight.interp.state import Interpreter
from gradsight.syntax.files import Site

Returns = list[tuple[Guard, Site, Value]]  # each value, with its runs and its `return` statement


def check(run: Interpreter, cls: Class, node: Node, args: list[Value], returns: Returns) -> None:
    for guard, site, value in returns:
        if isinstance(value, Tensor) or is_none(value):
            gradients = [value]
        elif isinstance(value, Seq) and value.kind == "tuple" and value.gap is None:
            if any(there is not TRUE for there, _ in value.items):
                continue
            gradients = value.values
        else:
            continue
        # With `setup_context`, the defaults of `forward` count as arguments too.
        for runs, refusal in _refusals(args, gradients, guard, cls.find("setup_context") is None):
            run.emit(RefusedGradients(run.moment(runs), node, cls.name, site, refusal))


def _refusals(
    args: list[Value], gradients: list[Value], runs: Guard, are_all_args: bool
) -> Iterator[tuple[Guard, Refusal]]:
    counts = len(args), len(gradients)
    if len(gradients) < len(args):
        left = (tensor_behind(given) for value in args[len(gradients) :] for _, given in options(value, runs))
        yield runs, Refusal("count", *counts, lacks_only_nones=not any(each and each.grad for each in left))
        return
    for index, gradient in enumerate(gradients):
        for guard, returned in options(gradient, runs):
            if not isinstance(returned, Tensor):
                continue
            if index >= len(args):
                if are_all_args:
                    yield guard, Refusal("count", *counts)
                continue
            for there, given in options(args[index], guard):
                if isinstance(given, Const | Seq) or is_number(given):
                    yield there, Refusal("no tensor", *counts, index)
                elif isinstance(given, Tensor) and not _may_fit(returned, given.shape):
                    if trained := there & given.grad:
                        yield trained, Refusal("shape", *counts, index, returned.shape, given.shape)


def _may_fit(gradient: Tensor, wanted: Shape) -> bool:
    """Whether the shape may be right. An empty or resized tensor may get its size out of sight."""
    is_resized = any(write.operation.startswith(("resize", "out=")) for write in gradient.storage.writes)
    return is_resized or 0 in gradient.shape or 0 in wanted or _can_be_summed_to(gradient.shape, wanted)


def _can_be_summed_to(gradient: Shape, wanted: Shape) -> bool:
    """Whether torch can sum the gradient down to `wanted`, as it does to undo broadcasting."""
    rank = shapes.rank(gradient)
    if rank is not None and rank < shapes.least_rank(wanted):
        return False
    for axis in range(-min(shapes.least_rank(gradient), shapes.least_rank(wanted)), 0):
        got, size = shapes.size_at(gradient, axis), shapes.size_at(wanted, axis)
        if isinstance(got, int) and isinstance(size, int) and size not in (1, got):
            return False
    return True
