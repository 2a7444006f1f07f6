"""Two texts that differ only in comments, formatting and the words of docstrings, which parsing drops."""

from __future__ import annotations

import ast
from typing import Any

from gradsight.syntax.files import Located, SourceFile
from gradsight.syntax.parsing import Parsed
from gradsight.syntax.text import Position


class Layout:
    """Maps each node's position in a file to its position in a reformatted text of the same program."""

    def __init__(self, old: SourceFile, new: SourceFile, twins: list[tuple[ast.AST, ast.AST]]) -> None:
        self._old, self._new, self._twins = old, new, twins
        self.starts: dict[Position, Position | None] = {}  # None if nodes that began together no longer do
        self.ends: dict[Position, Position | None] = {}
        for before, after in twins:
            if isinstance(before, Located) and isinstance(after, Located):
                was, now = old.span(before), new.span(after)
                _note(self.starts, was.start, now.start)
                _note(self.ends, was.end, now.end)

    @classmethod
    def between(cls, old: SourceFile, new: SourceFile) -> Layout | None:
        """None if the programs differ, and for notebooks and broken files, where positions affect meaning."""
        if any(file.notebook or file.syntax_error for file in (old, new)):
            return None
        old.unfold()
        new.unfold()
        twins = _twins(old.tree, new.tree)
        return cls(old, new, twins) if twins else None

    def apply(self) -> None:
        """The old file keeps its nodes and takes the new text, so every `Site` in it follows."""
        for before, after in self._twins:
            for position in after._attributes:
                setattr(before, position, getattr(after, position))
        old = self._old
        # Reset the cached properties, which were computed from the old text.
        old.__dict__ = vars(SourceFile(old.path, self._new.text, Parsed(old.tree)))


def _note(places: dict[Position, Position | None], was: Position, now: Position) -> None:
    if places.setdefault(was, now) != now:
        places[was] = None


def _twins(old: ast.AST, new: ast.AST) -> list[tuple[ast.AST, ast.AST]] | None:
    """Pairs of matching nodes, or None if the trees differ. Outer nodes go first: they differ most."""
    twins = [(old, new)]
    for first, second in twins:
        for field in first._fields:
            ours, theirs = _parts(first, field), _parts(second, field)
            if list(map(type, ours)) != list(map(type, theirs)):
                return None
            for pair in zip(ours, theirs, strict=True):
                if isinstance(pair[0], ast.AST):
                    twins.append(pair)
                elif pair[0] != pair[1]:
                    return None
    return twins


def _parts(node: ast.AST, field: str) -> list[Any]:
    value = getattr(node, field, None)
    return value if isinstance(value, list) else [value]
