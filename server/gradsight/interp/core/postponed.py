"""Running a library module without making what nothing uses: its functions, classes and long tables wait."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from gradsight.domain.values import Value
from gradsight.interp.core import imports, statements
from gradsight.interp.state import Frame, Interpreter
from gradsight.syntax.outline import Declaration

LONG_LINES = 4
CATALOGUE_LINES = 100  # a longer table among models lists checkpoints or labels, and becomes unknown
# A decorator may fill a registry. A small one is split into its entries, so all of them must be there.
MAX_EAGER_DECORATED = 6


@dataclass(eq=False, slots=True)
class Postponed(Value):
    """A statement at the top of a module that runs once its name is used, or a registry lacks its key."""

    node: ast.stmt
    frame: Frame
    is_one_of_many: bool
    value: Value | None = None
    started: bool = False


def exec_module(run: Interpreter, body: list[ast.stmt], wanted: Container[object] = ()) -> None:
    names, scope = [_name(node) for node in body], run.frame.scope
    times_bound = Counter(names)
    is_zoo = sum(bool(getattr(node, "decorator_list", ())) for node in body) > MAX_EAGER_DECORATED
    for name, node in zip(names, body, strict=True):
        lines = (node.end_lineno or 0) - node.lineno + 1
        if isinstance(node, Declaration):
            can_wait = is_zoo or not (isinstance(node, ast.ClassDef) and node.decorator_list)
        elif isinstance(node, ast.Expr):
            can_wait = is_zoo and isinstance(node.value, ast.Call)
        else:
            can_wait = bool(name) and lines >= LONG_LINES
        if not can_wait or not run.pc or node in wanted:
            statements.exec_block(run, [node])
        elif (
            not isinstance(node, Declaration)
            and name
            and lines > CATALOGUE_LINES
            and (is_zoo or scope.file is run.script)
        ):
            statements.bind_name(run, name, run.unknown())
        elif name and (times_bound[name] > 1 or name in scope.names):
            statements.exec_block(run, [node])
        else:
            run.postponed.append(Postponed(node, run.frame, is_zoo))
            statements.bind_name(run, name, imports.LazyImport(run.postponed[-1], name))


def _name(node: ast.stmt) -> str:
    if isinstance(node, ast.Assign):
        return getattr(node.targets[0], "id", "") if len(node.targets) == 1 else ""
    return getattr(node.target, "id", "") if isinstance(node, ast.AnnAssign) else getattr(node, "name", "")


def catch_up(run: Interpreter, postponed: Postponed) -> Value | None:
    """What the statement gives its name."""
    if not postponed.started:
        postponed.started = True
        names, name = postponed.frame.scope.names, _name(postponed.node)
        since = names.get(name)
        imports.run_at_import(run, postponed.frame, lambda: statements.exec_block(run, [postponed.node]))
        postponed.value = None if names.get(name) is since else names[name]
        if since is not None and getattr(since, "module", None) is not postponed:
            names[name] = since  # it has been bound again
    return postponed.value


def catch_up_registrations(run: Interpreter, key: str) -> None:
    """Run what may put `key` into a registry: by a decorator, a base class or a call."""
    for waiting in list(run.postponed):
        node, file = waiting.node, waiting.frame.scope.file
        if not waiting.started and not isinstance(node, ast.Assign | ast.AnnAssign):
            decorators = getattr(node, "decorator_list", ())
            first, last = (
                (decorators[0].lineno, node.lineno) if decorators else (node.lineno, node.end_lineno)
            )
            header = "\n".join(file.lines[first - 1 : last])
            is_named = key.lower() == _name(node).lower() or f'"{key}"' in header or f"'{key}'" in header
            if is_named or (decorators and not waiting.is_one_of_many and key in file.text):
                catch_up(run, waiting)
