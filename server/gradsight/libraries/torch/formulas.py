"""Writing down the formula of each result."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradsight.domain.formulas import Formula, Given, Keyword
from gradsight.domain.tape import either, formula_of
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Call, Const, Seq, Slice, Unknown, Value, integer, is_none
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import NAMES
from gradsight.syntax.navigation import callee_name

MAX_ITEMS = 8  # of a list among the arguments

for _name in ("torch.inf", "numpy.inf", "numpy.Inf"):
    NAMES[_name] = Const(math.inf)


def _argument(value: Value, is_item: bool = False) -> object:
    if type(value) is Tensor:
        return formula_of(value)
    if type(value) is Const:
        if value.value is ...:
            return Given.OTHER_AXES
        is_plain = value.value is None or isinstance(value.value, (int, float, str))
        return value.value if is_plain and not value.varying else Given.UNKNOWN
    if type(value) is Unknown:
        if _is_lowest_number(value):
            return -math.inf
        return Given.UNKNOWN if value.tensor is None else formula_of(value.tensor)
    if type(value) is Slice and is_none(value.start) and is_none(value.stop) and is_none(value.step):
        return Given.WHOLE_AXIS
    if type(value) is Seq and not is_item:
        if (
            value.kind != "tuple"
            and [integer(item) for _, item in value.items[:2]] == [0, 1]
            and _is_long(value)
        ):
            return Given.COUNTING
        if not _is_long(value):
            return tuple([_argument(item, True) for _, item in value.items])
    return Given.UNKNOWN


def _is_long(seq: Seq) -> bool:
    return seq.gap is not None or len(seq.items) > MAX_ITEMS


def _is_lowest_number(value: Unknown) -> bool:
    """`torch.finfo(dtype).min`, which masks as minus infinity does."""
    made_at = getattr(value.owner, "made_at", None) if value.name == "min" else None
    return made_at is not None and callee_name(made_at.node) == "finfo"


def arguments(values: Sequence[Value], keywords: dict[str, Value] | None = None) -> tuple[object, ...]:
    found = tuple(map(_argument, values))
    if keywords:
        found += tuple([Keyword(name, _argument(value)) for name, value in keywords.items()])
    return found


def of_call(call: Call) -> tuple[object, ...]:
    if call.more_args or call.more_kwargs:
        return (Given.UNKNOWN,) * 4
    return arguments(call.args, call.kwargs)


def note(run: Interpreter, result: Tensor, operation: str, given: tuple[object, ...]) -> None:
    result.formula = Formula(operation, run.here, result.shape, result.grad, result.dtype, given)
    if result.node is not None:
        result.node.formula = result.formula


def note_write(
    run: Interpreter, target: Tensor, before: Formula, operation: str, given: tuple[object, ...]
) -> None:
    """Record a write's formula. `given` holds the arguments as they were before the write."""
    written = target.formula = Formula(operation, run.here, target.shape, target.grad, target.dtype, given)
    if target.node is not None and target.node.site == run.here:
        target.node.formula = written
    if not run.covers(target.born):
        target.formula = either(target, [(run.pc, written), (~run.pc, before)])


def note_filling(run: Interpreter, made: Tensor, call: Call) -> None:
    """Record a fill such as `torch.full(size, -inf)`. A negative float is no size, so it is the fill."""
    for value in call.values:
        if (
            type(number := _argument(value) if type(value) in (Const, Unknown) else None) is float
            and number < 0
        ):
            note(run, made, "full", (number,))
