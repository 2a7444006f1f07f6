"""Searches of a syntax tree that are made once, however many findings ask for them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar, cast

from gradsight.syntax.files import SourceFile, own_nodes

P = ParamSpec("P")
T = TypeVar("T")
N = TypeVar("N", bound=ast.AST)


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


@once_per_file
def _by_kind(file: SourceFile, scope: ast.AST | None = None) -> dict[type, list[ast.AST]]:
    found: dict[type, list[ast.AST]] = {}
    for node in file.parents if scope is None else own_nodes(scope):
        found.setdefault(type(node), []).append(node)
    return found
