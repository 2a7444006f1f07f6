"""Fixes as a unified diff."""

from __future__ import annotations

import difflib
import io
import os
from collections.abc import Iterator
from pathlib import Path

from gradsight.cli.reports import shown
from gradsight.cli.terminal import Terminal
from gradsight.project.files import text_of
from gradsight.syntax.notebooks import Notebook, is_notebook
from gradsight.syntax.printing import printable
from gradsight.syntax.text import split_lines

_STYLES = {"+": "good", "-": "bad", "@": "margin"}


def print_diff(terminal: Terminal, path: Path, old: bytes, new: bytes) -> None:
    name = printable(shown(path))
    if is_notebook(path):
        before, after = (Notebook(text_of(path, content)).cells for content in (old, new))
        for was, now in zip(before, after, strict=True):
            _show(terminal, f"{name}:cell {was.number}", was.lines, now.lines)
    elif terminal.stream.isatty() or terminal.has_colour:
        _show(terminal, name, split_lines(text_of(path, old)), split_lines(text_of(path, new)))
    else:
        terminal.stream.flush()
        terminal.stream.buffer.writelines(_patch(name, old, new))


def _show(terminal: Terminal, name: str, old: list[str], new: list[str]) -> None:
    for index, line in enumerate(difflib.unified_diff(old, new, name, name)):
        terminal.print((line.rstrip("\r\n"), "bold" if index < 2 else _STYLES.get(line[0], "")))


def _patch(name: str, old: bytes, new: bytes) -> Iterator[bytes]:
    """A diff that `patch` can apply: in the file's own bytes, with only LF as a line end."""
    label = os.fsencode(name) + b"\t" * (" " in name)
    before, after = (io.BytesIO(content).readlines() for content in (old, new))
    for line in difflib.diff_bytes(difflib.unified_diff, before, after, label, label):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
