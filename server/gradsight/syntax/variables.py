"""Where a variable is read and written, by Python's rules of scope.

The trace shows the reads that ran. This also shows those in code that did not, such as an `except` clause.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gradsight.syntax.files import FunctionNode, Site, own_nodes

_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_READ_ALL_VARIABLES = ("locals", "globals", "vars", "eval", "exec")
# For each scope and name: the nodes that mention it, each with the index of its statement in the scope.
_PLACES: WeakKeyDictionary[ast.AST, dict[str, list[tuple[int, ast.AST]]]] = WeakKeyDictionary()


class Access(NamedTuple):
    node: ast.expr
    reads: bool  # false for a target, which includes `name[key] = ...`
    is_deferred: bool  # it stands in an inner function, which may run at any time


def variable_name(variable: Site) -> str:
    """The identifier of a name or a parameter."""
    return getattr(variable.node, "id", "") or getattr(variable.node, "arg", "")


def accesses(variable: Site) -> list[Access]:
    """The reads and writes of a variable in its scope, in order of evaluation. A loop counts once."""
    name, parents = variable_name(variable), variable.file.parents
    found = []
    statements, around = _naming(variable, name, *_READ_ALL_VARIABLES)
    todo = [(part, False) for part in reversed(statements)]
    while todo:
        node, is_deferred = todo.pop()
        if isinstance(node, ast.Name) and node.id == name:
            is_target = any(
                isinstance(getattr(n, "ctx", None), ast.Store) for n in (node, _item(node, parents))
            )
            found.append(Access(node, not is_target, is_deferred))
        elif isinstance(node, ast.Call) and _reads_all_variables(node) and not is_deferred:
            found.append(Access(node, True, False))
        todo += reversed(
            [(part, is_deferred or later) for part, later in _parts(node, name) if part in around]
        )
    return found


def is_local(variable: Site) -> bool:
    """Whether a name that is assigned to belongs to the scope that it stands in."""
    return not _is_declared_outer(variable.scope, variable_name(variable))


def _naming(code: Site, *names: str) -> tuple[list[ast.AST], set[ast.AST]]:
    """The statements of `code`'s scope that mention one of `names`, and the nodes that enclose a mention."""
    scope = code.scope
    body = _body(scope)
    if scope not in _PLACES:
        by_name: dict[str, list[tuple[int, ast.AST]]] = {}
        for number, statement in enumerate(body):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name):
                    by_name.setdefault(node.id, []).append((number, node))
        _PLACES[scope] = by_name
    places = [place for name in names for place in _PLACES[scope].get(name, ())]
    around = {scope}
    for _, node in places:
        while node not in around:
            around.add(node)
            node = code.file.parents[node]
    return [body[number] for number in sorted({number for number, _ in places})], around


def _item(name: ast.Name, parents: dict[ast.AST, ast.AST]) -> ast.AST | None:
    parent = parents[name]
    return parent if isinstance(parent, ast.Subscript) and parent.value is name else None


def _reads_all_variables(call: ast.Call) -> bool:
    name = getattr(call.func, "id", "")
    return name in _READ_ALL_VARIABLES and not (name == "vars" and call.args)


def _body(scope: ast.AST) -> list[ast.AST]:
    return [scope.body] if isinstance(scope, ast.Lambda) else getattr(scope, "body", [])


def _parts(node: ast.AST, name: str) -> Iterator[tuple[ast.AST, bool]]:
    """The children in which `name` is still the same variable, and whether each runs later."""
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, FunctionNode):
        body, is_shadowed = _body(node), _binds(node, name)
        yield from ((part, False) for part in parts if part not in body)
        yield from ((part, True) for part in body if not is_shadowed)
        return
    if isinstance(node, _Comprehension) and any(_stores(ast.walk(g.target), name) for g in node.generators):
        parts = [node.generators[0].iter]
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr):
        parts.sort(key=lambda part: part is not node.value)
    elif isinstance(node, ast.For | ast.AsyncFor):
        parts.sort(key=lambda part: part is not node.iter)
    yield from ((part, False) for part in parts)


def _binds(function: FunctionNode, name: str) -> bool:
    if any(isinstance(part, ast.arg) and part.arg == name for part in ast.iter_child_nodes(function.args)):
        return True
    parts = list(own_nodes(function))
    inner = {node for part in parts if isinstance(part, ast.comprehension) for node in ast.walk(part.target)}
    return _stores((part for part in parts if part not in inner), name) and not _is_declared_outer(
        function, name
    )


def _stores(nodes: Iterator[ast.AST], name: str) -> bool:
    return any(
        isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store) for node in nodes
    )


def _is_declared_outer(scope: ast.AST, name: str) -> bool:
    return isinstance(scope, FunctionNode) and any(
        isinstance(node, ast.Global | ast.Nonlocal) and name in node.names for node in own_nodes(scope)
    )
