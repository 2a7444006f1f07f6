"""What a file defines and imports, read from its statements alone: a full walk costs more than parsing."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

Declaration = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_COMPOUND = frozenset(
    kind
    for base in (ast.stmt, ast.excepthandler)
    for kind in base.__subclasses__()
    if set(kind._fields) & set(_BLOCKS)
) | {ast.match_case}


class Imported(NamedTuple):
    """`from <level dots><module> import <member>`, where `import <module>` has no member."""

    level: int
    module: tuple[str, ...]
    member: str = ""


def statements(scope: ast.AST, nested: bool = False) -> Iterator[ast.AST]:
    """The statements of a scope in order. With `nested`, also those of the functions and classes in it."""
    todo = _inner(scope)
    while todo:
        node = todo.pop()
        yield node
        if type(node) in _COMPOUND and (nested or not isinstance(node, Declaration)):
            todo += _inner(node)


def _inner(node: ast.AST) -> list[ast.AST]:
    return [part for block in _BLOCKS for part in getattr(node, block, ())][::-1]


class Outline:
    def __init__(self, tree: ast.Module) -> None:
        self.declarations: dict[str, Declaration] = {}  # at the top level
        self.imports: dict[str, Imported] = {}  # in any scope
        self.star_imports: list[Imported] = []
        self.import_lines: set[int] = set()
        for node in statements(tree):
            if isinstance(node, Declaration):
                self.declarations[node.name] = node
        for node in statements(tree, nested=True):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._add(node)

    def _add(self, node: ast.Import | ast.ImportFrom) -> None:
        self.import_lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
        for alias in node.names:
            if isinstance(node, ast.Import):
                parts = tuple(alias.name.split("."))
                self.imports.setdefault(
                    alias.asname or parts[0], Imported(0, parts if alias.asname else parts[:1])
                )
                continue
            module = tuple(node.module.split(".")) if node.module else ()
            if alias.name == "*":
                self.star_imports.append(Imported(node.level, module))
            else:
                self.imports.setdefault(alias.asname or alias.name, Imported(node.level, module, alias.name))
