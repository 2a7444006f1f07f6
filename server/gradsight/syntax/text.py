"""Lines, positions and edits. Lines and columns count from 1, columns in code points, ends exclusive."""

from __future__ import annotations

import re
import tokenize
from codecs import BOM_UTF8
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# Not str.splitlines: Python and editors do not break lines at form feeds or U+2028.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")

_BYTE_LINE = re.compile(_LINE.pattern.encode())
_WIDE_STARTS = {
    "UTF-32": re.compile(rb"\xff\xfe\0\0|\0\0\xfe\xff|\0{0,3}(?:[^\0]\0{3}){3}"),
    "UTF-16": re.compile(rb"\xff\xfe|\xfe\xff|\0?(?:[^\0]\0){3}"),
}


class Position(NamedTuple):
    line: int
    column: int


class Span(NamedTuple):
    path: Path
    start: Position
    end: Position


@dataclass(frozen=True)
class Edit:
    span: Span
    text: str


class UnreadableSource(Exception):
    """The file cannot be analysed at all. The message gives the cause."""


def split_lines(text: str) -> list[str]:
    """The lines of `text`, each with its line end."""
    return _LINE.findall(text)


def decode(content: bytes) -> str:
    """Decode a file as Python would, honouring a byte order mark or a coding line."""
    if wide := _wide_encoding(content):
        raise UnreadableSource(f"it is saved as {wide}, which Python cannot run; save it as UTF-8")
    encoding = "utf-8"
    try:
        encoding = _declared_encoding(content)
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        name = "UTF-8" if encoding.startswith("utf-8") else encoding
        raise UnreadableSource(
            f"it cannot be decoded: byte 0x{error.object[error.start]:02x} in line {line} is not {name}; "
            "save it as UTF-8, or name its encoding in a `# coding:` line"
        ) from error
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise UnreadableSource(f"it cannot be decoded ({error}); save it as UTF-8") from error


def decode_data(content: bytes) -> str:
    """Decode a config as UTF-8 first, since `# encoding: onehot` in it is only a comment."""
    with suppress(UnicodeDecodeError):
        if not _wide_encoding(content):
            return content.decode("utf-8-sig")
    return decode(content)


def encoding_of(content: bytes) -> str:
    """The encoding of a file that is already known to decode."""
    try:
        "#".encode(encoding := _declared_encoding(content))
    except (SyntaxError, LookupError):
        return "utf-8"
    return encoding


def _declared_encoding(content: bytes) -> str:
    """Raises SyntaxError for a coding line that names no encoding."""
    if content.startswith(BOM_UTF8):
        return "utf-8-sig"
    # Python, unlike `tokenize`, lets the first two lines be in the encoding that they name.
    lines = (line[0].decode("latin-1").encode() for line in _BYTE_LINE.finditer(content))
    return tokenize.detect_encoding(lines.__next__)[0]


def _wide_encoding(content: bytes) -> str | None:
    """Detect UTF-16 and UTF-32, by a byte order mark or by the zero bytes between the first letters."""
    for name, start in _WIDE_STARTS.items():
        if start.match(content):
            return name
    return None


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    starts = [0]
    for line in split_lines(text):
        starts.append(starts[-1] + len(line))
    for edit in sorted(edits, key=lambda edit: edit.span, reverse=True):
        start, end = (starts[at.line - 1] + at.column - 1 for at in (edit.span.start, edit.span.end))
        text = text[:start] + edit.text + text[end:]
    return text
