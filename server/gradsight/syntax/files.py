"""A parsed file, and places in it."""

from __future__ import annotations

import ast
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from gradsight.syntax.compaction import compact
from gradsight.syntax.folding import fold
from gradsight.syntax.magics import parse_notebook
from gradsight.syntax.notebooks import Notebook, is_notebook
from gradsight.syntax.outline import Outline, statements
from gradsight.syntax.parsing import Parsed, parse
from gradsight.syntax.text import Position, Span, split_lines

Located = ast.expr | ast.stmt | ast.keyword | ast.arg
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_SCOPES = FunctionNode | ast.ClassDef
_BYTE_ORDER_MARK = "\ufeff"


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a module or function, without the bodies of the functions and classes in it."""
    todo = list(ast.iter_child_nodes(scope))
    while todo:
        node = todo.pop()
        yield node
        if not isinstance(node, _SCOPES):
            todo += ast.iter_child_nodes(node)


def targets_of(statement: ast.AST) -> list[ast.expr]:
    if isinstance(statement, ast.Assign):
        return statement.targets
    if isinstance(statement, ast.With | ast.AsyncWith):
        return [item.optional_vars for item in statement.items if item.optional_vars]
    return [target] if (target := getattr(statement, "target", None)) else []


class SourceFile:
    def __init__(self, path: Path, text: str, parsed: Parsed | None = None) -> None:
        self.path = path
        self.text = text
        notebook = Notebook(text) if is_notebook(path) else None
        self.notebook = notebook if notebook and notebook.cells else None
        if self.notebook:
            parsed = parse_notebook(self.notebook)
        elif parsed is None:
            parsed = parse(self._code_lines())
        self.tree = parsed.tree
        self.syntax_error = parsed.error
        self.broken_lines = parsed.broken_lines
        self.searches: dict[tuple[object, ...], object] = {}  # see per_file.py
        self._generators: dict[FunctionNode, bool] = {}
        self._assigned: dict[FunctionNode, set[str]] = {}
        self.folded: list[ast.FunctionDef] = []  # even if they have been unfolded since

    @cached_property
    def lines(self) -> list[str]:
        ended = [line.rstrip("\r\n") for line in split_lines(self.text)] if "\r" in self.text else None
        return ended or self.text.removesuffix("\n").split("\n")

    def _code_lines(self) -> list[str]:
        return [self.lines[0].removeprefix(_BYTE_ORDER_MARK), *self.lines[1:]]

    def fold(self) -> None:
        """Drop the bodies of its functions until they are read. Only for a file that was just parsed."""
        if not (self.notebook or self.syntax_error):
            # A weak reference, or the tree would hold its file, and both would wait for the collector.
            self.folded = fold(self.outline, self._code_lines(), partial(_note_unfolded, weakref.ref(self)))
            compact(_parents_below(self.tree))
            del self.lines

    @cached_property
    def newline(self) -> str:
        start = len(self.lines[0])
        return "\r\n" if self.text.startswith("\r\n", start) else self.text[start : start + 1] or "\n"

    @cached_property
    def outline(self) -> Outline:
        return Outline(self.tree)

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        """For looking up a node. It grows as functions are unfolded, so iterate over `nodes` instead."""
        return _parents_below(self.tree)

    @cached_property
    def nodes(self) -> Iterable[ast.AST]:
        """All that is in the tree, outer nodes first."""
        if self.folded:
            self.unfold()
            self.parents = _parents_below(self.tree)  # or its order would tell which bodies were read first
        return self.parents.keys()

    def unfold(self) -> None:
        for function in self.folded:
            _ = function.body

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def yields(self, function: FunctionNode) -> bool:
        if function not in self._generators:
            parts = own_nodes(function)
            self._generators[function] = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in parts)
        return self._generators[function]

    def assigned_attributes(self, method: FunctionNode) -> set[str]:
        """The attributes of its first parameter that a method assigns to."""
        if method not in self._assigned:
            receiver = next((parameter.arg for parameter in method.args.args), None)
            targets = [target for node in statements(method, nested=True) for target in targets_of(node)]
            for target in targets:
                targets += getattr(target, "elts", ())
            self._assigned[method] = {
                target.attr
                for target in targets
                if isinstance(target, ast.Attribute) and getattr(target.value, "id", "") == receiver
            }
        return self._assigned[method]

    def span(self, node: Located) -> Span:
        start = self._position(node.lineno, node.col_offset)
        end = self._position(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return Span(self.path, start, end)

    def text_of(self, node: Located) -> str:
        _, start, end = self.span(node)
        return self.text_between(start, end)

    def text_between(self, start: Position, end: Position) -> str:
        lines = self.lines[start.line - 1 : end.line]
        lines[-1] = lines[-1][: end.column - 1]
        lines[0] = lines[0][start.column - 1 :]
        return self.newline.join(lines)

    def _position(self, line: int, byte_offset: int) -> Position:
        """The one place where `ast`'s UTF-8 offsets become columns."""
        text = self.lines[line - 1] if line <= len(self.lines) else ""
        if text.isascii():
            return Position(line, min(byte_offset, len(text)) + 1)
        if line == 1 and text.startswith(_BYTE_ORDER_MARK):
            byte_offset += len(_BYTE_ORDER_MARK.encode())
        return Position(line, len(text.encode(errors="replace")[:byte_offset].decode(errors="ignore")) + 1)


def _parents_below(top: ast.AST) -> dict[ast.AST, ast.AST]:
    parents: dict[ast.AST, ast.AST] = {}
    todo = [top]
    for node in todo:  # faster than ast.walk, and it unfolds nothing
        for part in vars(node).values():
            for child in part if type(part) is list else (part,) if isinstance(part, ast.AST) else ():
                if isinstance(child, ast.AST):
                    parents[child] = node
                    todo.append(child)
    return parents


def _note_unfolded(file: weakref.ref[SourceFile], function: ast.FunctionDef) -> None:
    compact(parents := _parents_below(function))
    if (alive := file()) and "parents" in vars(alive):
        alive.parents.update(parents)


class Site(NamedTuple):
    """A node in a file."""

    file: SourceFile
    node: Located

    @property
    def span(self) -> Span:
        return self.file.span(self.node)

    @property
    def text(self) -> str:
        return self.file.text_of(self.node)

    @property
    def statement(self) -> ast.stmt:
        enclosing = (self.node, *self.file.ancestors(self.node))
        return next(node for node in enclosing if isinstance(node, ast.stmt))

    @property
    def scope(self) -> ast.AST:
        """The function around this site, or else the module."""
        around = self.file.ancestors(self.node)
        return next((node for node in around if isinstance(node, FunctionNode)), self.file.tree)

    def at(self, node: Located) -> Site:
        return Site(self.file, node)

    def quoted(self, limit: int = 60) -> str:
        """The code on one line and in backticks, for a message."""
        code = " ".join(self.text.replace("`", "'").split())
        return f"`{code if len(code) <= limit else code[: limit - 1] + '…'}`"

    def place(self, seen_from: Site | None = None) -> str:
        line, notebook = self.node.lineno, self.file.notebook
        here = seen_from if type(seen_from) is Site and seen_from.file.path == self.file.path else None
        if notebook is None:
            return f"line {line}" if here else f"{self.file.path.name}:{line}"
        cell = notebook.cell_at(line)
        in_cell = f"line {line - cell.first_line + 1}"
        if here and notebook.cell_at(here.node.lineno) is cell:
            return in_cell
        return f"{in_cell} of cell {cell.number}" + ("" if here else f" in {self.file.path.name}")


class DistantSite(Site):
    """A site whose message is read in another file. Every place that is seen from it names its file."""

    __slots__ = ()
