"""Searches of a syntax tree that are made once, however many findings ask for them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar, cast

from gradsight.syntax.files import SourceFile, own_nodes
from gradsight.syntax.folding import header, may_name

P = ParamSpec("P")
T = TypeVar("T")
N = TypeVar("N", bound=ast.AST)
_Named = ast.Attribute | ast.Name


def once_per_file(
    search: Callable[Concatenate[SourceFile, P], T],
) -> Callable[Concatenate[SourceFile, P], T]:
    """Keep the result with the file. All callers share it, so none may change it."""

    @wraps(search)
    def cached(file: SourceFile, /, *arguments: P.args, **named: P.kwargs) -> T:
        key = (search, *arguments, *named.items())
        if key not in file.searches:
            file.searches[key] = search(file, *arguments, **named)
        return cast(T, file.searches[key])

    return cached


def nodes_in(file: SourceFile, kind: type[N]) -> Sequence[N]:
    """The file's nodes of exactly this kind, outer ones first."""
    return cast(Sequence[N], _by_kind(file).get(kind, ()))


def own_nodes_in(file: SourceFile, scope: ast.AST, kind: type[N]) -> Sequence[N]:
    """Those of `own_nodes(scope)` that are of exactly this kind."""
    return cast(Sequence[N], _by_kind(file, scope).get(kind, ()))


def nodes_named(file: SourceFile, kind: type[N], name: str) -> list[N]:
    """The file's attributes or variables of that name, in the order of the text."""
    bodies = (function for function in file.folded if may_name(function, name))
    found = (node for part in (None, *bodies) for node in _by_name(file, part).get(name, ()))
    return [node for node in sorted(found, key=_place) if isinstance(node, kind)]


def _place(node: _Named) -> tuple[int | None, int | None]:
    return node.end_lineno, node.end_col_offset


@once_per_file
def _by_name(file: SourceFile, function: ast.FunctionDef | None) -> dict[str, list[_Named]]:
    """Those in the body of a folded function, or else those outside all such bodies."""
    found: dict[str, list[_Named]] = {}
    apart = set(() if function else file.folded)
    todo: list[ast.AST] = [*function.body] if function else [file.tree]
    for node in todo:
        todo += header(node) if node in apart else ast.iter_child_nodes(node)
        if isinstance(node, ast.Attribute):
            found.setdefault(node.attr, []).append(node)
        elif isinstance(node, ast.Name):
            found.setdefault(node.id, []).append(node)
    return found


@once_per_file
def _by_kind(file: SourceFile, scope: ast.AST | None = None) -> dict[type, list[ast.AST]]:
    found: dict[type, list[ast.AST]] = {}
    for node in file.nodes if scope is None else own_nodes(scope):
        found.setdefault(type(node), []).append(node)
    return found
