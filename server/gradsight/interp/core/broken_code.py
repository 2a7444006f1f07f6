"""What a statement that does not parse may have done.

It counts as an unknown call that is handed everything the statement mentions. So it silences the findings
that the finished statement might fix, and leaves the others.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.values import (
    NONE,
    Bound,
    Call,
    Class,
    Const,
    External,
    Function,
    Instance,
    Native,
    Unknown,
    Value,
)
from gradsight.index.effects import Effect
from gradsight.interp.builtins import builtin_functions
from gradsight.interp.core import expressions, imports, statements
from gradsight.interp.state import Interpreter
from gradsight.syntax.broken_statements import BrokenStatement, broken_statement

MAX_MENTIONS = 50
_OWN_CODE = (Function, Bound, Class)


def evaluate(run: Interpreter, line: int) -> Value:
    """The value of the `...` that stands for the broken code at `line`."""
    code = broken_statement(run.frame.scope.file, line)
    mentions = list(_mentioned(run, code))
    # Calling a model leaves it as it is, while a call that is handed one may freeze it.
    handed = [value for value, is_called in mentions if not is_called or isinstance(value, _OWN_CODE)]
    may_become_a_step = run.loop is not None and not code.prints and not code.assigns
    may_train = _names_gradients(run, code) or any(_may_train(run, *mention) for mention in mentions)
    if code.runs_unseen_code or may_become_a_step or may_train:
        run.entry.complete = False
    run.entry.is_being_typed |= not code.prints
    callee = External("builtins.print" if code.prints else "")
    outcome = run.library.call_unknown(run, callee, Call(handed))
    for name in code.changed_in_place:
        if any(tensor_behind(held) for _, held in options(run.frame.scope.names.get(name, NONE))):
            statements.bind_name(run, name, run.unknown())
    value = run.unknown("broken")
    value.tensor = tensor_behind(outcome)
    return value


def _names_gradients(run: Interpreter, code: BrokenStatement) -> bool:
    return any(run.library.effect_of_attribute(name) & Effect.GRADIENTS for name in code.names)


def _may_train(run: Interpreter, value: Value, is_called: bool) -> bool:
    methods = (
        (name for base in value.cls.order for name in base.attributes) if isinstance(value, Instance) else ()
    )
    if any(Effect.STEP in run.library.effect_of_attribute(str(name)) for name in methods):
        return True
    return isinstance(value, _OWN_CODE) or (is_called and run.loop is not None)


def function(run: Interpreter, node: ast.FunctionDef | ast.AsyncFunctionDef) -> Value:
    """A function whose header is broken. Whoever calls it may be training."""
    # Its name may be unfinished, and then its callers do not find it.
    is_method = run.frame.methods is not None and node.body[0].lineno > node.lineno
    if is_method or _names_gradients(
        run, broken_statement(run.frame.scope.file, node.lineno, node.end_lineno)
    ):
        run.entry.complete = False

    def note_call(_: Call) -> None:
        run.entry.complete = False

    value = run.unknown("broken")
    value.lookup = note_call
    return value


def _mentioned(run: Interpreter, code: BrokenStatement) -> Iterator[tuple[Value, bool]]:
    """The program's own values that the code names, and whether it calls each."""
    for dotted, is_called in code.mentions[:MAX_MENTIONS]:
        name, *path = dotted.split(".")
        if name in builtin_functions.BUILTINS and name not in run.frame.scope.names:
            continue
        for _, option in options(expressions.load_name(run, name) or NONE, run.pc):
            value, is_whole = _follow(run, option, path)
            if not isinstance(value, External | Native | Const):
                yield value, is_whole and is_called


def _follow(run: Interpreter, value: Value, path: list[str]) -> tuple[Value, bool]:
    """As far along `a.b.c` as can be seen without running anything, and whether that is the end."""
    for name in path:
        found = None
        if isinstance(value, Instance):
            method = value.cls.find(name)
            found = value.attributes.get(name) or (method if isinstance(method, Function) else None)
        elif isinstance(value, Unknown):
            found = value.members.get(name)
        elif isinstance(value, imports.Module):
            found = imports.member(run, value, name)
        if found is None:
            return value, False
        value = found
    return value, True
