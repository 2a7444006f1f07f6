"""Noting the code that no run enters, so that a rule does not take what it calls to be missing."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from gradsight.domain.events import Backward, NotTaken, Step
from gradsight.domain.trace import Entry
from gradsight.domain.values import Instance, Value, is_none
from gradsight.index.effects import Effect
from gradsight.interp.core import expressions
from gradsight.interp.state import Interpreter


def note(run: Interpreter, branch: Sequence[ast.stmt | ast.expr], test: ast.expr | None = None) -> None:
    """Once for each entry, since later passes of a loop would tell nothing new."""
    if not branch or (key := ("not taken", run.entry, branch[0])) in run.memo:
        return
    run.memo[key] = True
    if any(isinstance(node, ast.Call) for part in branch for node in ast.walk(part)):
        is_ruled_out = test is not None and _tests_objects(run, test)
        run.emit(NotTaken(run.moment(), [run.site(node) for node in branch], is_ruled_out))


def look_up_effects(run: Interpreter, entry: Entry) -> None:
    """At the end of an entry, and only if it trains: few do, and in most of those no such code matters."""
    trains = any(isinstance(event, Step | Backward) for event in entry.events)
    events = entry.all(NotTaken) if trains else []
    if run.may(Effect.BACKWARD | Effect.STEP, *(site for event in events for site in event.branch)):
        for event in events:
            event.effects = run.effects(*event.branch)


def _tests_objects(run: Interpreter, test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        return all(_tests_objects(run, operand) for operand in test.values)
    if isinstance(test, ast.UnaryOp):
        return _tests_objects(run, test.operand)
    if isinstance(test, ast.Compare):
        return all(isinstance(op, ast.Is | ast.IsNot) for op in test.ops)
    if isinstance(test, ast.Call):
        return getattr(_peek(run, test.func), "name", "") in ("isinstance", "hasattr")
    value = _peek(run, test)
    return (isinstance(value, Instance) and value.payload is None) or (value is not None and is_none(value))


def _peek(run: Interpreter, node: ast.expr) -> Value | None:
    """The value of `a.b.c`, if it can be had without running anything."""
    if isinstance(node, ast.Attribute) and isinstance(owner := _peek(run, node.value), Instance):
        return owner.attributes.get(node.attr)
    return expressions.load_name(run, node.id, is_use=False) if isinstance(node, ast.Name) else None
