"""Passing blind spots on from operands to results, in analyses that hover may ask about."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from gradsight.domain import shapes
from gradsight.domain.blind_spots import BlindSpot
from gradsight.domain.choices import tensor_behind
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Bound, Call, Choice, Seq, Unknown, Value
from gradsight.interp.state import Interpreter
from gradsight.syntax.files import Located

MAX_ITEMS = 8  # of a list that is an operand


def note(
    run: Interpreter, result: Value, operands: Iterable[Value] = (), node: Located | None = None
) -> Value:
    """Give what is unknown about `result` a blind spot: an operand's, or else the current place."""
    if run.watched and (fresh := [value for value in _unseen(result) if value.blind_spot is None]):
        held = (value.blind_spot for operand in operands for value in _unseen(operand, with_items=True))
        spot = most_telling(filter(None, held)) or BlindSpot(run.site(node) if node else run.here)
        for value in fresh:
            value.blind_spot = spot
    return result


def note_call(run: Interpreter, result: Value, callee: Value, call: Call) -> None:
    note(run, result, [*_receivers(callee), *call.values])


def most_telling(spots: Iterable[BlindSpot]) -> BlindSpot | None:
    """In `config.weight * criterion(x, y)`, the call says more about the loss than the setting does."""
    return max(spots, key=lambda spot: (isinstance(spot.site.node, ast.Call), not spot.part), default=None)


def _receivers(callee: Value) -> list[Value]:
    if isinstance(callee, Choice):
        return [receiver for _, option in callee.options for receiver in _receivers(option)]
    if isinstance(callee, Bound):
        return list(callee.args)
    return [callee.owner] if isinstance(callee, Unknown) and callee.owner else []


def _unseen(value: Value, with_items: bool = False) -> Iterator[Tensor | Unknown]:
    """What the value may be, where that has a shape that is not fully known."""
    if isinstance(value, Choice):
        for _, option in value.options:
            yield from _unseen(option, with_items)
    elif isinstance(value, Seq) and with_items:
        for _, item in value.items[:MAX_ITEMS]:
            yield from _unseen(item)
    elif isinstance(value, Tensor) or (isinstance(value, Unknown) and not value.is_number):
        if not all(dim == 1 or shapes.is_many(dim) for dim in (tensor_behind(value) or value).shape):
            yield value
