"""What a file defines and imports, read from its statements alone: a full walk costs more than parsing."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

Declaration = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_BLOCKS_OF: dict[type[ast.AST], list[str]] = {
    kind: blocks
    for kind in (*ast.stmt.__subclasses__(), ast.ExceptHandler, ast.match_case, ast.Module)
    if (blocks := [field for field in getattr(kind, "_fields", ()) if field in _BLOCKS])
}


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
        if nested if isinstance(node, Declaration) else type(node) in _BLOCKS_OF:
            todo += _inner(node)


def _inner(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.FunctionDef):  # perhaps a folded one, whose type the table lacks
        return [*reversed(node.body)]
    parts: list[ast.AST] = []
    for block in _BLOCKS_OF.get(type(node), ()):
        parts += getattr(node, block)
    return parts[::-1]


class Outline:
    def __init__(self, tree: ast.Module) -> None:
        self.declarations: dict[str, Declaration] = {}  # at the top level
        self.imports: dict[str, list[Imported]] = {}  # by the name that they bind, in any scope
        self.star_imports: list[Imported] = []
        self.everything_imported: list[Imported] = []
        self.parents: dict[ast.AST, ast.AST] = {}  # the scope around each function and class
        self._read(tree, tree)

    def _read(self, node: ast.AST, scope: ast.AST) -> None:
        for block in _BLOCKS_OF[type(node)]:
            for part in getattr(node, block):
                kind = type(part)
                if kind is ast.Import or kind is ast.ImportFrom:
                    self._add(part)
                elif kind in _BLOCKS_OF:
                    declares = isinstance(part, Declaration)
                    if declares:
                        self.parents[part] = scope
                        if isinstance(scope, ast.Module):
                            self.declarations[part.name] = part
                    self._read(part, part if declares else scope)

    def around(self, statement: ast.AST) -> Iterator[ast.AST]:
        while statement in self.parents:
            statement = self.parents[statement]
            yield statement

    def _add(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                parts = tuple(alias.name.split("."))
                self.everything_imported.append(Imported(0, parts))
                self._bind(alias.asname or parts[0], Imported(0, parts if alias.asname else parts[:1]))
                continue
            module = tuple(node.module.split(".")) if node.module else ()
            self.everything_imported.append(Imported(node.level, module, alias.name))
            if alias.name == "*":
                self.star_imports.append(Imported(node.level, module))
            else:
                self._bind(alias.asname or alias.name, Imported(node.level, module, alias.name))

    def _bind(self, name: str, origin: Imported) -> None:
        if origin not in self.imports.setdefault(name, []):
            self.imports[name].append(origin)
