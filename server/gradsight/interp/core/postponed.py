"""Running an imported module without making what nothing uses: each function and class is a thunk."""

from __future__ import annotations

import ast
from collections import Counter
from dataclasses import dataclass

from gradsight.domain.values import Value
from gradsight.index.registrations import registered_keys
from gradsight.interp.core import imports, statements
from gradsight.interp.state import Frame, Interpreter
from gradsight.syntax.outline import Declaration

# Up to this many decorated classes run at once, since a small registry is only useful when complete.
MAX_EAGER_DECORATED = 6


@dataclass(eq=False, slots=True)
class Postponed(Value):
    """A definition at the top of a module that runs once its name is used, or a registry lacks its key."""

    node: Declaration
    frame: Frame
    is_one_of_many: bool
    value: Value | None = None
    started: bool = False
    keys: frozenset[str] | None = None  # under which it may register itself


def exec_module(run: Interpreter, body: list[ast.stmt]) -> None:
    scope = run.frame.scope
    times_bound = Counter(node.name for node in body if isinstance(node, Declaration))
    is_one_of_many = sum(bool(getattr(node, "decorator_list", ())) for node in body) > MAX_EAGER_DECORATED
    for node in body:
        if (
            isinstance(node, Declaration)
            and run.pc
            and times_bound[node.name] == 1
            and node.name not in scope.names
            and (is_one_of_many or not (isinstance(node, ast.ClassDef) and node.decorator_list))
        ):
            run.postponed.append(Postponed(node, run.frame, is_one_of_many))
            statements.bind_name(run, node.name, imports.LazyImport(run.postponed[-1], node.name))
        else:
            statements.exec_block(run, [node])


def catch_up(run: Interpreter, postponed: Postponed) -> Value | None:
    """What the definition gives its name."""
    if not postponed.started:
        postponed.started = True
        names, name = postponed.frame.scope.names, postponed.node.name
        since = names.get(name)
        imports.run_at_import(run, postponed.frame, lambda: statements.exec_block(run, [postponed.node]))
        postponed.value = None if names.get(name) is since else names[name]
        if since is not None and getattr(since, "module", None) is not postponed:
            names[name] = since  # it has been bound again
    return postponed.value


def catch_up_registrations(run: Interpreter, key: str) -> None:
    """Run what may put `key` into a registry: by a decorator or a base class."""
    for waiting in list(run.postponed):
        if waiting.started:
            continue
        if waiting.keys is None:
            waiting.keys = registered_keys(waiting.node)
        # A decorator may compute its key, so run decorated definitions anyway if the module has few.
        if key.lower() in waiting.keys or (waiting.node.decorator_list and not waiting.is_one_of_many):
            catch_up(run, waiting)
