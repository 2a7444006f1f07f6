"""How much a loop around a training loop adds to it."""

from __future__ import annotations

import ast
import re

from gradsight.domain.events import Bind, Read, Reduction
from gradsight.domain.trace import Event
from gradsight.interp.state import Interpreter
from gradsight.syntax.files import Site
from gradsight.syntax.prose import words_of

_REPORTING = frozenset("print len float round sum format item append info time perf_counter".split())
_CALLED = re.compile(r"(\w*)\(")


def tests_counter(loop: Site) -> bool:
    """Whether its passes may differ by their number, other than in what they print."""
    counter = _counter(loop)
    lines = loop.file.code_of(loop.node).split("\n")[1:]
    return not counter or any(
        counter in _words(line) and "print(" not in line.partition(counter)[0] for line in lines
    )


def only_continues(run: Interpreter, loop: Site, events: list[Event]) -> bool:
    """Whether a second epoch would only go on with the sampled training loop that the first has run."""
    inner, node, file = run.sampled_training, loop.node, loop.file
    if inner is None or not isinstance(node, ast.For) or inner.node not in node.body or node.orelse:
        return False
    at = node.body.index(inner.node)
    before, after = node.body[:at], node.body[at + 1 :]
    used = _words("\n".join(file.code_of(part) for part in (*before, inner.node)))
    return (
        all(_resets(loop.at(part)) for part in before)
        and all(_reports(loop.at(part), used) for part in after)
        and all(isinstance(event, (Read, Bind, Reduction)) or _is_in(event, inner) for event in events)
        and not _is_counter_used_elsewhere(run, loop)
    )


def _resets(statement: Site) -> bool:
    node = statement.node
    if isinstance(node, ast.Expr):
        return _calls(statement) <= _REPORTING | {"train"}
    if not isinstance(node, ast.Assign) or _calls(statement) - _REPORTING:
        return False
    return _words(statement.file.text_of(node.value)) <= {"0", "None", "time", "perf_counter"}


def _reports(statement: Site, used: set[str]) -> bool:
    node = statement.node
    if isinstance(node, ast.Assign):
        taken = used | _words(statement.file.text_of(node.value))
        if not all(isinstance(target, ast.Name) and target.id not in taken for target in node.targets):
            return False
    return isinstance(node, (ast.Assign, ast.Expr)) and _calls(statement) <= _REPORTING


def _is_in(event: Event, loop: Site) -> bool:
    around = event.at.loop
    while around is not None and around.loop != loop:
        around = around.outer
    return around is not None


def _is_counter_used_elsewhere(run: Interpreter, loop: Site) -> bool:
    """Later code, or a function that the loop calls, may test it."""
    function, file, node = run.frame.function, loop.file, loop.node
    first, last = (function.node.lineno, function.node.end_lineno) if function else (1, None)
    others = (*file.code_lines[first - 1 : node.lineno - 1], *file.code_lines[node.end_lineno : last])
    counter = _counter(loop)
    return any(counter in line and counter in _words(line) for line in others)


def _counter(loop: Site) -> str:
    return getattr(getattr(loop.node, "target", None), "id", "")


def _calls(statement: Site) -> set[str]:
    return set(_CALLED.findall(statement.file.code_of(statement.node))) - {""}


def _words(code: str) -> set[str]:
    return set(words_of(code))
