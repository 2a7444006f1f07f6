"""pytest calls a test with the values that its marks list, and with no others."""

from __future__ import annotations

from gradsight.domain.choices import MAX_OPTIONS, join
from gradsight.domain.guards import TRUE
from gradsight.domain.values import NONE, Call, Const, Function, Native, Seq, Value, constant
from gradsight.interp.stand_ins import set_argument
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import function


@function("pytest.mark.parametrize", spreads=False)
def _parametrize(run: Interpreter, call: Call) -> Value:
    name, listed = constant(call.get(0, "argnames")), call.get(1, "argvalues")

    def decorate(run: Interpreter, later: Call) -> Value:
        test = later.get(0) or NONE
        is_plain = isinstance(name, str) and "indirect" not in call.kwargs
        if is_plain and isinstance(test, Function) and isinstance(listed, Seq) and listed.gap is None:
            if 0 < len(listed.items) <= MAX_OPTIONS and all(type(value) is Const for value in listed.values):
                set_argument(test, name, _one_of(run, listed.values))
        return test

    return Native("parametrize", decorate, spreads=False)


def _one_of(run: Interpreter, values: list[Value]) -> Value:
    parts, rest = [], TRUE
    for value in values[1:]:
        chosen = run.unknown().symbol.is_none()
        parts.append((rest & chosen, value))
        rest &= ~chosen
    return join([(rest, values[0]), *parts])
