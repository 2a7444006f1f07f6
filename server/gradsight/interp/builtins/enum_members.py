"""Members of an enumeration that are also texts or numbers. Each is held as a constant of its own."""

from __future__ import annotations

from typing import NamedTuple

from gradsight.domain.values import Class, Const, Value
from gradsight.interp.state import Interpreter


class Membership(NamedTuple):
    cls: Class
    prints_value: bool  # `str()` gives the plain value; otherwise it depends on the Python version


def new_member(run: Interpreter, value: Const, of: Membership) -> Const:
    member = Const(value.value)
    run.memo.setdefault("enum members", {})[member] = of
    return member


def membership(run: Interpreter, value: Value) -> Membership | None:
    found: Membership | None = run.memo.get("enum members", {}).get(value)
    return found


def has_own_text(run: Interpreter, value: Value) -> bool:
    found = membership(run, value)
    return found is not None and not found.prints_value
