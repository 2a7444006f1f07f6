"""Places as a reader sees them. Each front end supplies its own relative paths and notebook cells."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gradsight.syntax.text import Span


class Location(NamedTuple):
    path: str
    line: int  # within the cell, if there is one
    cell: int | None = None

    def __str__(self) -> str:
        cell = "" if self.cell is None else f"cell {self.cell}:"
        return f"{self.path}:{cell}{self.line}"


Locate = Callable[[Span], Location]
