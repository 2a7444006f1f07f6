"""Where a variable is read and written, by Python's rules of scope.

The trace shows the reads that ran. This also shows those in code that did not, such as an `except` clause.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradsight.syntax.files import FunctionNode, Site, SourceFile, own_nodes
from gradsight.syntax.outline import statements
from gradsight.syntax.per_file import once_per_file

_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_READ_ALL_VARIABLES = ("locals", "globals", "vars", "eval", "exec")


class Access(NamedTuple):
    node: ast.expr
    reads: bool  # false for a target, which includes `name[key] = ...`
    is_deferred: bool  # it stands in an inner function, which may run at any time


def variable_name(variable: Site) -> str:
    """The identifier of a name or a parameter."""
    return getattr(variable.node, "id", "") or getattr(variable.node, "arg", "")


def accesses(variable: Site) -> Sequence[Access]:
    """The reads and writes of a variable in its scope, in order of evaluation. A loop counts once."""
    return accesses_in(variable.file, variable.scope, variable_name(variable))


@once_per_file
def accesses_in(file: SourceFile, scope: ast.AST, name: str) -> Sequence[Access]:
    parents, found = file.parents, []
    naming, around = _naming(file, scope, name, *_READ_ALL_VARIABLES)
    todo = [(part, False) for part in reversed(naming)]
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
            [(part, is_deferred or later) for part, later in _parts(file, node, name) if part in around]
        )
    return found


def is_local(variable: Site) -> bool:
    """Whether a name that is assigned to belongs to the scope that it stands in."""
    return variable_name(variable) not in _declared_outer(variable.file, variable.scope)


@once_per_file
def _places(file: SourceFile, scope: ast.AST) -> dict[str, list[tuple[int, ast.AST]]]:
    """For each name: the nodes that mention it, each with the index of its statement in the scope."""
    by_name: dict[str, list[tuple[int, ast.AST]]] = {}
    for number, statement in enumerate(_body(scope)):
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                by_name.setdefault(node.id, []).append((number, node))
    return by_name


def _naming(file: SourceFile, scope: ast.AST, *names: str) -> tuple[list[ast.AST], set[ast.AST]]:
    """The statements of the scope that mention one of `names`, and the nodes that enclose a mention."""
    body, by_name = _body(scope), _places(file, scope)
    places = [place for name in names for place in by_name.get(name, ())]
    around = {scope}
    for _, node in places:
        while node not in around:
            around.add(node)
            node = file.parents[node]
    return [body[number] for number in sorted({number for number, _ in places})], around


def _item(name: ast.Name, parents: dict[ast.AST, ast.AST]) -> ast.AST | None:
    parent = parents[name]
    return parent if isinstance(parent, ast.Subscript) and parent.value is name else None


def _reads_all_variables(call: ast.Call) -> bool:
    name = getattr(call.func, "id", "")
    return name in _READ_ALL_VARIABLES and not (name == "vars" and call.args)


def _body(scope: ast.AST) -> list[ast.AST]:
    return [scope.body] if isinstance(scope, ast.Lambda) else getattr(scope, "body", [])


def _parts(file: SourceFile, node: ast.AST, name: str) -> Iterator[tuple[ast.AST, bool]]:
    """The children in which `name` is still the same variable, and whether each runs later."""
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, FunctionNode):
        body, is_shadowed = dict.fromkeys(_body(node)), name in _bound(file, node)
        yield from ((part, False) for part in parts if part not in body)
        yield from ((part, True) for part in body if not is_shadowed)
        return
    if isinstance(node, _Comprehension) and any(
        name in stored_names(ast.walk(g.target)) for g in node.generators
    ):
        parts = [node.generators[0].iter]
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr):
        parts.sort(key=lambda part: part is not node.value)
    elif isinstance(node, ast.For | ast.AsyncFor):
        parts.sort(key=lambda part: part is not node.iter)
    yield from ((part, False) for part in parts)


@once_per_file
def _bound(file: SourceFile, function: FunctionNode) -> set[str]:
    """The function's own variables."""
    parameters = {part.arg for part in ast.iter_child_nodes(function.args) if isinstance(part, ast.arg)}
    parts = list(own_nodes(function))
    inner = {node for part in parts if isinstance(part, ast.comprehension) for node in ast.walk(part.target)}
    return parameters | (
        stored_names(part for part in parts if part not in inner) - _declared_outer(file, function)
    )


def stored_names(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


@once_per_file
def _declared_outer(file: SourceFile, scope: ast.AST) -> set[str]:
    parts = statements(scope) if isinstance(scope, FunctionNode) else ()
    return {name for node in parts if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
