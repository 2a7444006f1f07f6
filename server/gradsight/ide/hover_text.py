"""A hint, and a hover with its text for editors with and without Markdown."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple
from unicodedata import combining, east_asian_width

from gradsight.syntax.notebooks import is_notebook
from gradsight.syntax.text import Span

LINES_BEFORE_TABLE = 2  # the verdict, and the reduction
_CODE = re.compile(r"(`[^`]+`)")
# An underscore inside a word is no emphasis, and stays as it is.
_MARKUP = re.compile(r"[\\`*\[\]<&~|]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class Table:
    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]  # each cell is like a line of a hover

    @property
    def markdown(self) -> str:
        header, *rows = (f"| {' | '.join(map(_cell, row))} |" for row in (self.header, *self.rows))
        return "\n".join([header, "|---" * len(self.header) + "|", *rows])

    @property
    def plain(self) -> str:
        rows = [list(map(_plain, row)) for row in (self.header, *self.rows)]
        widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
        padded = ([c + " " * (w - _width(c)) for c, w in zip(row, widths, strict=True)] for row in rows)
        return "\n".join("  ".join(row).rstrip() for row in padded)


@dataclass(frozen=True)
class Hover:
    span: Span
    lines: tuple[str, ...]  # plain text with code in backticks; the first starts with "subject: "
    table: Table | None = field(default=None, kw_only=True)
    links: tuple[Span, ...] = field(default=(), kw_only=True)  # targets for each "model.py:12" in `lines`
    is_unknown: bool = False  # it is about a loss of which the analysis cannot tell whether it is a scalar
    is_backward: bool = False  # it is about a backward call
    is_plain_tensor: bool = False  # it is about a tensor that is not known to be a loss

    @property
    def markdown(self) -> str:
        subject, _, verdict = self.lines[0].partition(": ")
        lines = [f"**{_escaped(subject)}**: {_escaped(verdict)}", *map(self._linked, self.lines[1:])]
        # Two spaces before the line end make a line break.
        return self._around(lines, "  \n", self.table.markdown if self.table else "")

    @property
    def plain(self) -> str:
        return self._around(list(map(_plain, self.lines)), "\n", self.table.plain if self.table else "")

    def _linked(self, line: str) -> str:
        # No link to an untitled buffer, whose made-up path has no suffix, or to a line of a notebook.
        targets = {
            _escaped(f"{path.name}:{start.line}"): f"{path.as_uri()}#L{start.line}"
            for path, start, _ in self.links
            if path.suffix and not is_notebook(path)
        }
        if not targets:
            return _escaped(line)
        places = re.compile(rf"(?<!\\)`[^`]+`|(?<![^ (])({'|'.join(map(re.escape, targets))})\b")
        return places.sub(lambda at: f"[{at[1]}]({targets[at[1]]})" if at[1] else at[0], _escaped(line))

    def _around(self, lines: list[str], line_end: str, table: str) -> str:
        if not table:
            return line_end.join(lines)
        blocks = line_end.join(lines[:LINES_BEFORE_TABLE]), table, line_end.join(lines[LINES_BEFORE_TABLE:])
        return "\n\n".join(filter(None, blocks))


class Hint(NamedTuple):
    span: Span  # of the name
    label: str


def code(text: str) -> str:
    """Any text of the user's, as code in a line."""
    return "`" + (" ".join(text.replace("`", "'").split()) or "''") + "`"


def _plain(line: str) -> str:
    return _CODE.sub(lambda code: code[0][1:-1], line)


def _width(text: str) -> int:
    return sum(0 if combining(letter) else 1 + (east_asian_width(letter) in ("W", "F")) for letter in text)


def _cell(text: str) -> str:
    """Escape a table cell. `|` ends one even inside code, and renderers differ on a backslash before it."""
    parts = _CODE.split(" ".join(text.split()))
    return "".join(
        part.replace("|", "\\|") if index % 2 and "\\|" not in part else _MARKUP.sub(r"\\\g<0>", _plain(part))
        for index, part in enumerate(parts)
    )


def _escaped(line: str) -> str:
    """File names, strings and error texts are the user's, and must not turn into links, images or HTML."""
    parts = _CODE.split(" ".join(line.split()))
    return "".join(part if index % 2 else _MARKUP.sub(r"\\\g<0>", part) for index, part in enumerate(parts))
