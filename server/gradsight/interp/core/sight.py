"""Passing blind spots on from operands to results, in analyses that hover may ask about."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

from gradsight.domain import shapes
from gradsight.domain.blind_spots import BlindSpot
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Bound, Call, Choice, Seq, Unknown, Value
from gradsight.interp.state import Interpreter
from gradsight.syntax.files import Located, Site

MAX_ITEMS = 8  # of a list that is an operand


def note(
    run: Interpreter, result: Value, operands: Iterable[Value] = (), node: Located | None = None
) -> Value:
    """Give what is unknown about `result` a blind spot: an operand's, or else the current place."""
    if run.watched and (fresh := _unexplained(result)):
        _explain(fresh, operands, run.site(node) if node else run.here)
    return result


def note_call(run: Interpreter, result: Value, callee: Value, call: Call) -> None:
    if fresh := _unexplained(result):
        _explain(fresh, [*_receivers(callee), *call.values], run.here)


def most_telling(spots: Iterable[BlindSpot]) -> BlindSpot | None:
    """Prefer a call: in `config.weight * criterion(x, y)` it says more about the loss than the setting."""
    best, best_score = None, -1
    for spot in spots:
        if (score := 2 * (type(spot.site.node) is ast.Call) + (spot.part is None)) > best_score:
            best, best_score = spot, score
    return best


def _receivers(callee: Value) -> list[Value]:
    if isinstance(callee, Choice):
        return [receiver for _, option in callee.options for receiver in _receivers(option)]
    if isinstance(callee, Bound):
        return list(callee.args)
    return [callee.owner] if isinstance(callee, Unknown) and callee.owner else []


def _unexplained(value: Value) -> Sequence[Tensor | Unknown]:
    """The options of `value` that may or may not be scalars, and have no blind spot to say why."""
    if type(value) is Tensor or type(value) is Unknown:
        return (value,) if value.blind_spot is None and _has_open_shape(value) else ()
    if type(value) is Choice:
        return [found for _, option in value.options for found in _unexplained(option)]
    return ()


def _explain(fresh: Sequence[Tensor | Unknown], operands: Iterable[Value], site: Site) -> None:
    held: list[BlindSpot] = []
    for operand in operands:
        _add_spots(held, operand, with_items=True)
    spot = most_telling(held) or BlindSpot(site)
    for value in fresh:
        value.blind_spot = spot


def _add_spots(spots: list[BlindSpot], value: Value, with_items: bool) -> None:
    if type(value) is Tensor or type(value) is Unknown:
        if value.blind_spot is not None and _has_open_shape(value):
            spots.append(value.blind_spot)
    elif type(value) is Choice:
        for _, option in value.options:
            _add_spots(spots, option, with_items)
    elif type(value) is Seq and with_items:
        for _, item in value.items[:MAX_ITEMS]:
            _add_spots(spots, item, with_items=False)


def _has_open_shape(value: Tensor | Unknown) -> bool:
    """Whether it may be a tensor of which it is not known if it has one element or many."""
    if type(value) is Unknown:
        if value.is_number:
            return False
        value = value.tensor or value
    for dim in value.shape:
        if type(dim) is int:
            if dim < 1:
                return True
        elif type(dim) is shapes.Rest or not shapes.is_many(dim):
            return True
    return False
