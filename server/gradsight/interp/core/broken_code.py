"""What a statement that does not parse may have done.

It counts as an unknown call that is handed everything the statement mentions. So it silences the findings
that it could be the cure for, and leaves the others.
"""

from __future__ import annotations

import ast
import re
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
from gradsight.interp.builtins import builtin_functions
from gradsight.interp.core import expressions, imports, statements
from gradsight.interp.state import Interpreter
from gradsight.syntax.files import SourceFile

MAX_MENTIONS = 50
_OWN_CODE = (Function, Bound, Class)
_TEXT_OR_COMMENT = re.compile(r"""(?<![fF])(?:"[^"\n]*"?|'[^'\n]*'?)|#.*""")
_UNSEEN = re.compile(
    r"\s*(?:%|run\s|time|\Z)|.*=\s*%"
)  # a magic that runs Python, or a cell that was refused
_HEADER = re.compile(r"\s*(?:def|class)\b\s*(\w*)\s*\Z")
_MENTION = re.compile(r"(?<![\w.])([^\W\d]\w*(?:\.\w+)*)(\(?)")
_IN_PLACE_CALL = re.compile(r"(?<![\w.])([^\W\d]\w*)(?:\.\w+)*\.\w*[^\W_]_\(")


def evaluate(run: Interpreter, line: int) -> Value:
    """The value of the `...` that stands for the broken code at `line`."""
    code = _TEXT_OR_COMMENT.sub("", _code_at(run.frame.scope.file, line))
    mentions = list(_mentioned(run, code))
    # Calling a model leaves it as it is, while a call that is handed one may freeze it.
    handed = [value for value, is_called in mentions if not is_called or isinstance(value, _OWN_CODE)]
    if run.frame.scope.file.notebook and _UNSEEN.match(code):
        run.entry.complete = False
    prints = code.lstrip().startswith("print")
    may_become_a_step = run.loop is not None and not prints and "=" not in code
    if may_become_a_step or run.library.touches_gradients(code) or any(_may_train(run, *m) for m in mentions):
        run.entry.complete = False
    callee = External("builtins.print" if prints else "")
    outcome = run.library.call_unknown(run, callee, Call(handed))
    for name in _IN_PLACE_CALL.findall(code):  # such as `state.detach_(`
        if any(tensor_behind(held) for _, held in options(run.frame.scope.names.get(name, NONE))):
            statements.bind_name(run, name, run.unknown())
    value = run.unknown("broken")
    value.tensor = tensor_behind(outcome)
    return value


def _may_train(run: Interpreter, value: Value, is_called: bool) -> bool:
    if isinstance(value, Instance) and value.cls.find("step"):
        return True
    return isinstance(value, _OWN_CODE) or (is_called and run.loop is not None)


def function(run: Interpreter, node: ast.FunctionDef | ast.AsyncFunctionDef) -> Value:
    """A function whose header is broken. Whoever calls it may be training."""
    # Its name may be unfinished, and then its callers do not find it.
    is_method = run.frame.methods is not None and node.body[0].lineno > node.lineno
    if is_method or run.library.touches_gradients(run.site(node).text):
        run.entry.complete = False

    def note_call(_: Call) -> None:
        run.entry.complete = False

    value = run.unknown("broken")
    value.lookup = note_call
    return value


def may_define(file: SourceFile, name: str) -> bool:
    """Whether a broken header may become the definition of `name`."""
    headers = (_HEADER.match(file.lines[line - 1]) for line in file.broken_lines if line <= len(file.lines))
    return any(header and name.startswith(header[1]) for header in headers)


def _code_at(file: SourceFile, line: int) -> str:
    last = line
    while last + 1 in file.broken_lines:
        last += 1
    return "\n".join(file.lines[line - 1 : last])


def _mentioned(run: Interpreter, code: str) -> Iterator[tuple[Value, bool]]:
    """The program's own values that the code names, and whether it calls each."""
    for dotted, bracket in list(dict.fromkeys(_MENTION.findall(code)))[:MAX_MENTIONS]:
        name, *path = dotted.split(".")
        if name in builtin_functions.BUILTINS and name not in run.frame.scope.names:
            continue
        for _, option in options(expressions.load_name(run, name) or NONE, run.pc):
            value, is_whole = _follow(run, option, path)
            if not isinstance(value, External | Native | Const):
                yield value, is_whole and bool(bracket)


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
