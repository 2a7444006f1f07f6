"""The .ipynb format: reading its code cells, and replacing their text without touching any other byte."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from gradsight.syntax.notebooks import Notebook, join_cells
from gradsight.syntax.text import UnreadableSource, split_lines

_BYTE_ORDER_MARK = "\ufeff"
_SPACE = re.compile(r"[ \t\r\n]*")
_CONFLICT = re.compile(r"^<{7} ", re.M)


def read_notebook(content: bytes) -> str:
    """The joined text of the Python cells."""
    return join_cells(_python_cells(_load(_decode(content))))


def write_notebook(content: bytes, joined: str) -> bytes:
    """`content` with the cells of `joined`. Only the sources of changed cells are written anew."""
    text = _decode(content)
    old = dict(_python_cells(_load(text)))
    as_read = {cell.number: cell.text for cell in Notebook(join_cells(old.items())).cells}
    new = {cell.number: cell.text for cell in Notebook(joined).cells}
    changed = [number for number in old if new.get(number) != as_read[number]]
    if new.keys() != old.keys() or any(as_read[number] != old[number] for number in changed):
        raise UnreadableSource("its cells cannot be written back as they were")
    cells = _cell_starts(text)
    for number in reversed(changed):
        start, end = _member(text, cells[number - 1], "source")
        text = text[:start] + _written_like(text[start:end], new[number], text.isascii()) + text[end:]
    return text.encode("utf-8", "backslashreplace")  # which spells a lone surrogate as JSON does


def lines_in_file(content: bytes) -> dict[int, list[int]]:
    """For each Python cell's number, the line of the JSON on which each of its lines stands."""
    text, found = _decode(content), {}
    numbers = [number for number, _ in _python_cells(_load(text))]
    cells = _cell_starts(text) if numbers else []
    line, seen = 1, 0
    for number in numbers:
        start, end = _member(text, cells[number - 1], "source")
        parts = list(_members(text, start)) if text[start] == "[" else [(None, start, end)]
        lines: list[int] = []
        for _, start, end in parts:
            line, seen = line + text.count("\n", seen, start), start
            lines += [line] * len(split_lines(json.loads(text[start:end])))
        found[number] = lines
    return found


def _cell_starts(text: str) -> list[int]:
    return [start for _, start, _ in _members(text, _member(text, text.index("{"), "cells")[0])]


def _decode(content: bytes) -> str:
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise UnreadableSource("it is saved as UTF-16, which Jupyter cannot open; save it as UTF-8")
    try:
        return content.decode()
    except UnicodeError as error:
        raise UnreadableSource(f"it cannot be decoded ({error}); save it as UTF-8") from error


def _load(text: str) -> Any:
    text = text.removeprefix(_BYTE_ORDER_MARK)
    if not text.strip():
        return {"cells": []}  # as editors create it
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if text.startswith("version https://git-lfs"):
            raise UnreadableSource("it is a Git LFS pointer, not a notebook; run `git lfs pull`") from error
        if conflict := _CONFLICT.search(text):
            line = text.count("\n", 0, conflict.start()) + 1
            raise UnreadableSource(f"it has an unresolved merge conflict at line {line}") from error
        place = f"line {error.lineno}, column {error.colno}"
        raise UnreadableSource(f"it is not valid JSON at {place}: {error.msg.removesuffix(' at')}") from error
    except (ValueError, RecursionError) as error:
        raise UnreadableSource(f"its JSON cannot be read: {error}") from error


def _python_cells(notebook: Any) -> list[tuple[int, str]]:
    if _field(notebook, "worksheets") is not None:
        raise UnreadableSource("it is in notebook format 3; save it again with Jupyter")
    if not isinstance(_field(notebook, "cells"), list):
        raise UnreadableSource('it is not a notebook: it has no list of "cells"')
    language = _field(notebook, "metadata", "kernelspec", "language")
    if not _is_python(language or _field(notebook, "metadata", "language_info", "name")):
        return []
    found = []
    for number, cell in enumerate(notebook["cells"], 1):
        if not isinstance(_field(cell, "cell_type"), str):
            raise UnreadableSource(f'cell {number} has no "cell_type"')
        if cell["cell_type"] == "code" and _is_python(_field(cell, "metadata", "vscode", "languageId")):
            source = cell.get("source")
            parts = source if isinstance(source, list) else [source]
            if not all(isinstance(part, str) for part in parts):
                raise UnreadableSource(f'the "source" of cell {number} is not text')
            found.append((number, "".join(parts)))
    return found


def _field(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _is_python(language: object) -> bool:
    return not language or not isinstance(language, str) or "python" in language.lower()


def _members(text: str, opening: int) -> Iterator[tuple[str | None, int, int]]:
    """The key, start and end of each value in the valid JSON object or array at `opening`."""
    decoder = json.JSONDecoder()

    def past_space(at: int) -> int:
        found = _SPACE.match(text, at)
        return found.end() if found else at

    at = past_space(opening + 1)
    while text[at] not in "]}":
        key = None
        if text[opening] == "{":
            key, at = decoder.raw_decode(text, at)
            at = past_space(past_space(at) + 1)
        _, end = decoder.raw_decode(text, at)
        yield key, at, end
        at = past_space(end)
        at = past_space(at + 1) if text[at] == "," else at


def _member(text: str, opening: int, name: str) -> tuple[int, int]:
    # Of repeated keys, the last one counts.
    return [(start, end) for key, start, end in _members(text, opening) if key == name][-1]


def _written_like(old: str, source: str, ascii_only: bool) -> str:
    """`source` as JSON in the layout of the value `old`, whose unchanged lines keep their spelling."""
    if not old.startswith("["):
        return json.dumps(source, ensure_ascii=ascii_only)
    places = [(start, end) for _, start, end in _members(old, 0)]
    spellings = {json.loads(old[start:end]): old[start:end] for start, end in places}
    lines = [spellings.get(line) or json.dumps(line, ensure_ascii=ascii_only) for line in split_lines(source)]
    if not places or not lines:
        return f"[{', '.join(lines)}]"
    head, tail = old[: places[0][0]], old[places[-1][1] :]
    gap = old[places[0][1] : places[1][0]] if len(places) > 1 else f",{head[1:] or ' '}"
    return head + gap.join(lines) + tail
