"""Noting the code that no run enters, so that a rule does not take what it calls to be missing."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from gradsight.domain.events import Backward, NotTaken, Step
from gradsight.domain.lineage import Waiting
from gradsight.domain.trace import Entry, LoopPass
from gradsight.domain.values import Instance, Value, is_none
from gradsight.index.effects import Effect
from gradsight.interp.core import expressions
from gradsight.interp.state import Interpreter
from gradsight.syntax.outline import statements


def note(run: Interpreter, branch: Sequence[ast.stmt | ast.expr], test: ast.expr | None = None) -> None:
    """Note a skipped branch, once per entry: later passes of a loop would add nothing."""
    if run.watched and test is not None and run.loop is not None:
        _note_waiting(run, branch, test, run.loop)
    if not branch or (key := ("not taken", run.entry, branch[0])) in run.memo:
        return
    run.memo[key] = True
    if any(isinstance(node, ast.Call) for part in branch for node in ast.walk(part)):
        is_ruled_out = test is not None and _tests_objects(run, test)
        run.emit(NotTaken(run.moment(), [run.site(node) for node in branch], is_ruled_out))


def _note_waiting(
    run: Interpreter, branch: Sequence[ast.stmt | ast.expr], test: ast.expr, loop: LoopPass
) -> None:
    """Note a test of a counter, such as `epoch == 30`, that a skipped pass may decide the other way."""
    sampling = run.trace.sampling
    sides = sampling.sides.setdefault(test, set())
    sides.add(branch[0] if branch else None)
    if len(sides) > 1:
        sampling.waiting.pop(test, None)
    elif branch and test not in sampling.waiting and _tests_counter(run, test):
        sampling.waiting[test] = Waiting(run.site(test), [run.site(node) for node in branch], loop)


def _tests_counter(run: Interpreter, test: ast.expr) -> bool:
    reads = run.trace.sampling.reads
    if test not in reads:
        reads[test] = _variables(test)
        # A flag may hold the comparison.
        flags = {node.id for node in reads[test] if isinstance(node, ast.Name)}
        for node in statements(run.site(test).scope) if flags else ():
            if isinstance(node, ast.Assign) and any(getattr(t, "id", "") in flags for t in _assigned(node)):
                reads[test] += _variables(node.value)
    return any(getattr(_peek(run, node, imports=False), "varying", 0) for node in reads[test])


def _assigned(statement: ast.Assign) -> list[ast.expr]:
    return [variable for target in statement.targets for variable in _variables(target)]


def _variables(code: ast.expr) -> list[ast.expr]:
    return [node for node in ast.walk(code) if isinstance(node, (ast.Name, ast.Attribute))]


def look_up_effects(run: Interpreter, entry: Entry) -> None:
    """Fill in the effects of an entry's skipped branches, but only if it trains and some of them matter."""
    trains = any(isinstance(event, (Step, Backward)) for event in entry.events)
    events = entry.all(NotTaken) if trains else []
    wanted = Effect.BACKWARD | Effect.STEP | Effect.MODE_SWITCH
    if events and run.may(wanted, *(site for event in events for site in event.branch)):
        for event in events:
            event.effects = run.effects(*event.branch)


def _tests_objects(run: Interpreter, test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        return all(_tests_objects(run, operand) for operand in test.values)
    if isinstance(test, ast.UnaryOp):
        return _tests_objects(run, test.operand)
    if isinstance(test, ast.Compare):
        return all(isinstance(op, (ast.Is, ast.IsNot)) for op in test.ops)
    if isinstance(test, ast.Call):
        return getattr(_peek(run, test.func), "name", "") in ("isinstance", "hasattr")
    value = _peek(run, test)
    return (isinstance(value, Instance) and value.payload is None) or (value is not None and is_none(value))


def _peek(run: Interpreter, node: ast.expr, imports: bool = True) -> Value | None:
    """The value of `a.b.c`, if it can be had without running anything."""
    if isinstance(node, ast.Attribute) and isinstance(owner := _peek(run, node.value, imports), Instance):
        return owner.attributes.get(node.attr)
    if not isinstance(node, ast.Name):
        return None
    scope = run.frame.scope
    while node.id not in scope.names and scope.parent is not None:
        scope = scope.parent
    return expressions.load_name(run, node.id, is_use=False) if imports else scope.names.get(node.id)
