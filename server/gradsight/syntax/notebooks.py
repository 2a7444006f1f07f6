"""A notebook's code cells as one program text, and positions in both.

A marker line stands before each cell, so the joined text alone tells where the cells are, also after an edit.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gradsight.syntax.text import Edit, Position, Span, split_lines

_SEPARATOR = "\x1e"
_MARK = f"#{_SEPARATOR}cell "
_MARKER = re.compile(rf"{_MARK}(\d+)[\r\n]")
_LINE_END = re.compile(r"\r\n|\r|\n")


class Cell(NamedTuple):
    number: int  # from 1, counting Markdown cells too
    first_line: int  # in the joined text
    text: str

    @property
    def lines(self) -> list[str]:
        return _LINE_END.split(self.text)


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def join_cells(cells: Iterable[tuple[int, str]]) -> str:
    """The program text of code cells, given as their numbers and texts."""
    # Defuse a marker inside a cell's own text. The replacement has the same length, so no position moves.
    safe = [(number, text.replace(_MARK, _MARK.replace(_SEPARATOR, " "))) for number, text in cells]
    # Fixes use the text's first line end for new lines, so the first marker must end as the cells do.
    newline = "\r\n" if any("\r\n" in text for _, text in safe) else "\n"
    return "".join(f"{_MARK}{number}{newline}{text}{_closing(text)}" for number, text in safe)


def _closing(text: str) -> str:
    """One character that ends a cell's last line, and does not merge with the one before it."""
    return "\r" if text.endswith("\r") else "\n"


class Notebook:
    """The cells of a joined text."""

    def __init__(self, text: str) -> None:
        lines = split_lines(text)
        marks = [(at, int(found[1])) for at, line in enumerate(lines) if (found := _MARKER.match(line))]
        ends = [*(at for at, _ in marks[1:]), len(lines)]
        self.cells = [
            Cell(number, at + 2, "".join(lines[at + 1 : end])[:-1])
            for (at, number), end in zip(marks, ends, strict=False)
        ]
        self._markers = [at + 1 for at, _ in marks]

    def cell_at(self, line: int) -> Cell:
        return self.cells[max(bisect_right(self._markers, line) - 1, 0)]

    def to_joined(self, number: int, position: Position) -> Position:
        cell = next(cell for cell in self.cells if cell.number == number)
        return Position(cell.first_line + position.line - 1, position.column)

    def to_cell(self, span: Span) -> tuple[int, Span]:
        """The number of the cell in which a span starts, and the span within that cell."""
        cell = self.cell_at(span.start.line)
        return cell.number, Span(span.path, _inside(cell, span.start), _inside(cell, span.end))

    def edit_in_cell(self, edit: Edit) -> tuple[int, Edit]:
        cell = self.cell_at(edit.span.start.line)
        number, span = self.to_cell(edit.span)
        if edit.span.start.line < cell.first_line <= edit.span.end.line and not edit.text:
            # A line is removed with the line end before it. A cell's first line has only the one after it.
            span = span._replace(end=_inside(cell, Position(edit.span.end.line + 1, 1)))
        return number, Edit(span, edit.text)


def _inside(cell: Cell, position: Position) -> Position:
    line, lines = position.line - cell.first_line + 1, cell.lines
    if line < 1:
        return Position(1, 1)
    return Position(line, position.column) if line <= len(lines) else Position(len(lines), len(lines[-1]) + 1)
