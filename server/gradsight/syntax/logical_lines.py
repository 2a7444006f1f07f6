"""Cutting a file that does not parse into its statements, and telling which of them are broken.

Python's tokenizer stops at the first fault. This scanner knows only strings, brackets and comments,
and where those do not close it goes by indentation, as a reader would.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

HEADER_WORDS = ("if", "elif", "except", "else", "finally", "for", "with", "while", "def", "class", "try")

_TOKEN = re.compile(r"[()\[\]{}\n]|\"\"\"|'''|[\"']|#[^\n]*|\\\n")
_STRING_RESTS = {
    **{q: re.compile(rf"[^{q}\\\n]*(?:\\.[^{q}\\\n]*)*{q}", re.S) for q in "\"'"},
    **{q * 3: re.compile(rf"[^{q}\\]*(?:(?:\\.|{q}(?!{q}{q}))[^{q}\\]*)*{q * 3}", re.S) for q in "\"'"},
}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_BLANKS = " \t\f"
_WORD = re.compile(r"(?:async\s+)?(\w*)")
_SOFT_HEADER = re.compile(r"(?:match|case) +[^ =]")
_STATEMENT_WORD = re.compile(
    r"\s*(?:async\s+)?(?:def|class|return|import|while|with|try|except|elif|raise|assert|del|pass)\b"
)
_ASSIGNMENT_OR_DOCSTRING = re.compile(r"\s*(?:[\w.]+(?:, [\w.]+)* [-+*/]?= |r?\"\"\")")
_BEFORE_OPENING_QUOTES = re.compile(r"(?::\s*\n|[=(,])\s*[rbfuRBFU]{0,2}\Z")
_ENDS_IN_COMMA = re.compile(r",\s*(?:#[^\n]*)?\Z")


@dataclass(slots=True)
class Statement:
    """A simple statement, or the header of a block. Lines count from 0, and `last` is included."""

    first: int
    last: int
    indent: str
    code: str  # without the first line's indentation
    opens: bool  # it ends in a colon
    is_broken: bool

    @property
    def word(self) -> str:
        return first_word(self.code)


class _Extent(NamedTuple):
    last: int
    opens: bool
    is_ragged: bool  # a continuation line is not indented past the first line


def first_word(code: str) -> str:
    found = _WORD.match(code)
    return "@" if code.startswith("@") else found[1] if found else ""


def indentation(line: str) -> str:
    """A line's indentation as Python counts it: a form feed starts it again."""
    return line[: len(line) - len(line.lstrip(_BLANKS))].rpartition("\f")[2]


def width(indent: str) -> int:
    return len(indent.expandtabs())


def _is_plainly_a_statement(line: str) -> bool:
    return bool(_STATEMENT_WORD.match(line) or _ASSIGNMENT_OR_DOCSTRING.match(line))


class Scanner:
    def __init__(self, lines: list[str], is_valid: Callable[[str, bool], bool]) -> None:
        self.lines = lines
        self.is_valid = is_valid  # of a statement's code, and whether it opens a block
        self.text = "\n".join(lines) + "\n"
        self.starts = [0, *accumulate(len(line) + 1 for line in lines)]
        self.never_closed: set[int] = set()  # offsets; without it each broken line would scan to the end
        self.last_opened: dict[str, int] = {}  # the offset from which triple quotes no longer close
        self.unpaired = {quotes for quotes in ('"""', "'''") if self.text.count(quotes) % 2}

    def statements(self, doubted: range) -> Iterator[Statement]:
        """Split the file. Only statements that touch `doubted`, or look odd, are checked by parsing."""
        first = 0
        while first < len(self.lines):
            if self._is_code(first):
                statement = self._statement(first, doubted)
                yield statement
                first = statement.last
            first += 1

    def _statement(self, first: int, doubted: range) -> Statement:
        extent, indent = self._extent(first), indentation(self.lines[first])
        if extent is not None:
            code = self._code(first, extent.last)
            is_doubted = extent.is_ragged or (first < doubted.stop and extent.last >= doubted.start)
            is_empty = code.startswith("\\")  # it parses as nothing, so it is no block's body
            if not is_empty and (not is_doubted or self.is_valid(code, extent.opens)):
                return Statement(first, extent.last, indent, code, extent.opens, False)
        start = self.lines[first].lstrip(_BLANKS)
        is_header = first_word(start) in HEADER_WORDS or _SOFT_HEADER.match(start)
        last = first if extent is None or extent.is_ragged else extent.last
        if extent is None or extent.is_ragged or not extent.opens:
            below = self._hanging_from(first, last)
            last = self._header_end(last, below) if is_header else self._simple_end(last, below)
        return Statement(first, last, indent, self._code(first, last), self._ends_in_colon(last), True)

    def _extent(self, first: int) -> _Extent | None:
        """None if a string or a bracket does not close."""
        text, at = self.text, self.starts[first]
        opened: list[int] = []
        is_ragged, comment = False, -1
        while token := _TOKEN.search(text, at):
            sign, start, at = token[0], token.start(), token.end()
            if sign == "\n":
                line = bisect_right(self.starts, start) - 1
                if not opened:
                    code = text[self.starts[line] : comment if comment >= self.starts[line] else start]
                    return _Extent(line, code.rstrip().endswith(":"), is_ragged)
                if line + 1 == len(self.lines) or _STATEMENT_WORD.match(self.lines[line + 1]):
                    break
                is_ragged = is_ragged or self._stands_apart(line + 1, first)
            elif sign in _CLOSERS:
                opened.append(start)
                if start in self.never_closed:
                    break
            elif sign in ")]}":
                if not opened or _CLOSERS[text[opened[-1]]] != sign:
                    break
                opened.pop()
            elif sign in _STRING_RESTS:
                if (end_of_string := self._past_string(sign, at)) is None:
                    break
                at = end_of_string
            elif sign == "\\\n":
                line = bisect_right(self.starts, start)
                is_ragged = is_ragged or line == len(self.lines) or self._stands_apart(line, first)
            else:
                comment = start
        self.never_closed.update(opened)
        return None

    def _past_string(self, quotes: str, at: int) -> int | None:
        if at in self.never_closed or at >= self.last_opened.get(quotes, len(self.text)):
            return None
        if (rest := _STRING_RESTS[quotes].match(self.text, at)) is None:
            if len(quotes) == 3:
                self.last_opened[quotes] = at
            return None
        # Unclosed quotes would pair with those that open the next docstring, so treat them as unclosed.
        if quotes in self.unpaired and self.text.find("\n", at, rest.end()) >= 0:
            end = rest.end()
            if self.text[end].isalnum() or _BEFORE_OPENING_QUOTES.search(
                self.text, max(at, end - 200), end - 3
            ):
                self.unpaired.remove(quotes)
                self.never_closed.add(at)
                return None
        return rest.end()

    def _hanging_from(self, first: int, last: int) -> list[int]:
        """The lines of code after `last` that are indented under `first`, or close its brackets."""
        found = []
        for line in range(last + 1, len(self.lines)):
            if self._stands_apart(line, first):
                break
            if self._is_code(line):
                found.append(line)
        return found

    def _simple_end(self, last: int, below: list[int]) -> int:
        """The last line of a broken statement. Indented lines continue it, unless they are statements."""
        if any(_is_plainly_a_statement(self.lines[line]) for line in below) and self._is_statement(below[0]):
            return last
        return max(below, default=last)

    def _header_end(self, last: int, below: list[int]) -> int:
        """The last line of a broken header, which lacks its colon or a bracket."""
        for line in (last, *below):
            code = self.lines[line].lstrip(_BLANKS)
            if line > last and (_is_plainly_a_statement(code) or first_word(code) in HEADER_WORDS):
                break
            if self._ends_in_colon(line) or (
                line > last and code[0] == ")" and not self._is_under(line, last)
            ):
                return line
        level = min((width(indentation(self.lines[line])) for line in below), default=0)
        for above, line in zip([last, *below], below, strict=False):
            if width(indentation(self.lines[line])) == level and self._is_statement(line):
                return above
        return max(below, default=last)

    def _is_statement(self, line: int) -> bool:
        if (extent := self._extent(line)) is None:
            return False
        code = self._code(line, extent.last)
        return not _ENDS_IN_COMMA.search(code) and self.is_valid(code, extent.opens)

    def _stands_apart(self, line: int, first: int) -> bool:
        is_closer = self.lines[line].lstrip(_BLANKS)[:1] in (")", "]", "}")
        return self._is_code(line) and not is_closer and not self._is_under(line, first)

    def _is_under(self, line: int, first: int) -> bool:
        return width(indentation(self.lines[line])) > width(indentation(self.lines[first]))

    def _ends_in_colon(self, line: int) -> bool:
        return self.lines[line].partition("#")[0].rstrip().endswith(":")

    def _is_code(self, line: int) -> bool:
        return self.lines[line].lstrip(_BLANKS)[:1] not in ("", "#")

    def _code(self, first: int, last: int) -> str:
        return self.text[self.starts[first] : self.starts[last + 1] - 1].lstrip(_BLANKS)
