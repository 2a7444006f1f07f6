"""LSP counts from 0, and columns in the negotiated encoding. The analysis counts code points from 1."""

from __future__ import annotations

from itertools import accumulate

from lsprotocol import types

from gradsight.syntax.text import Position, Span, split_lines


class Lines:
    """Converts positions in one text."""

    def __init__(self, text: str, encoding: str) -> None:
        self._text = text
        self._encoding = encoding
        self._lines = split_lines(text)

    def from_client(self, position: types.Position) -> Position:
        """A column inside a character means that character, and one past the line's end means its end."""
        ends = accumulate(map(self._width, self._line(position.line)))
        return Position(position.line + 1, sum(end <= position.character for end in ends) + 1)

    def to_client(self, position: Position) -> types.Position:
        before = self._line(position.line - 1)[: position.column - 1]
        return types.Position(position.line - 1, sum(map(self._width, before)))

    def range_of(self, span: Span) -> types.Range:
        return types.Range(self.to_client(span.start), self.to_client(span.end))

    def changed(self, replaced: types.Range, text: str) -> str:
        start, end = sorted((self._offset(replaced.start), self._offset(replaced.end)))
        return self._text[:start] + text + self._text[end:]

    def _offset(self, position: types.Position) -> int:
        return sum(map(len, self._lines[: position.line])) + self.from_client(position).column - 1

    def _line(self, index: int) -> str:
        return self._lines[index].rstrip("\r\n") if index < len(self._lines) else ""

    def _width(self, character: str) -> int:
        if self._encoding == types.PositionEncodingKind.Utf8:
            return len(character.encode(errors="surrogatepass"))
        if self._encoding == types.PositionEncodingKind.Utf32:
            return 1
        return 2 if ord(character) > 0xFFFF else 1
