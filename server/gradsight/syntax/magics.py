"""Parsing a notebook as IPython would, cell by cell, with every position left where it is."""

from __future__ import annotations

import ast
import re
from contextlib import suppress

from gradsight.syntax.notebooks import Cell, Notebook
from gradsight.syntax.parsing import BeyondRepair, Parsed, parse
from gradsight.syntax.text import UnreadableSource

# These run the Python after them once, in the notebook's own namespace.
_TRANSPARENT = frozenset({"time", "capture", "prun", "debug", "memit"})
# These may run Python that is out of sight, or not run it as it is written.
_OPAQUE = _TRANSPARENT | {"run", "load", "timeit", "lprun", "mprun", "rerun", "store", "px"}
_CELL_MAGIC = re.compile(r"\s*%%(\w*)")
_MAGIC = re.compile(r"%+(\w*)\s*|[!?]|[\w.*\[\]]+\?\??\s*$")
_ASSIGNED = re.compile(r"([\w.,\[\]()* ]+?)\s*=\s*(?:%+(\w+)\s*|!)")
_WITHOUT_PERCENT = re.compile(
    r"(pip|conda|mamba|uv|cd|ls|ll|cat|cp|mv|rm|mkdir|env|run|time|timeit|matplotlib|load_ext|autoreload)\s+"
)
_TOKEN = re.compile(r"""\\.|\\$|#|'''|\"\"\"|['"(\[{)\]}]""")


def parse_notebook(notebook: Notebook) -> Parsed:
    whole = Parsed(ast.Module([], []))
    for cell in notebook.cells:
        parsed = _parse_cell(cell)
        offset = cell.first_line - 2
        whole.tree.body += ast.increment_lineno(parsed.tree, offset).body
        whole.broken_lines |= {line + offset for line in parsed.broken_lines}
        whole.error = whole.error or parsed.error
    return whole


def as_script(notebook: Notebook) -> str:
    """Plain Python for the probe to run, with the same positions."""
    result: list[str] = []
    for cell in notebook.cells:
        lines, _ = _as_python(cell.lines)
        first = next((line for line in lines if line.strip()[:1] not in ("", "#")), "")
        result += [""] * (cell.first_line - 1 - len(result))
        result[cell.first_line - 2 :] = ["if True:" if first[:1] in (" ", "\t") else "", *lines]
    return "\n".join(result) + "\n"


def _parse_cell(cell: Cell) -> Parsed:
    """Line 1 of the result is the marker line, and the cell follows it."""
    lines, unknown = _as_python(cell.lines)
    first = next((line for line in lines if line.strip()[:1] not in ("", "#")), "")
    is_indented = first[:1] in (" ", "\t")  # which IPython allows
    try:
        parsed = parse(["if True:" if is_indented else "", *lines])
    except UnreadableSource as cause:
        error = cause.error if isinstance(cause, BeyondRepair) else SyntaxError(str(cause))
        parsed = Parsed(ast.parse("..."), error, {1})
    if parsed.tree.body and is_indented and isinstance(wrapper := parsed.tree.body[0], ast.If):
        parsed.tree.body[:1] = wrapper.body
    if parsed.error:
        parsed.error.lineno = min(max((parsed.error.lineno or 2) - 1, 1), len(lines))
        # Line numbers inside Python's message count the marker line too, so subtract one.
        said = re.sub(r"(?<=line )\d+", lambda number: str(int(number[0]) - 1), parsed.error.msg)
        parsed.error.msg = f"{said} (in cell {cell.number})"
    parsed.broken_lines |= {index + 2 for index in unknown}
    return parsed


def _as_python(lines: list[str]) -> tuple[list[str], set[int]]:
    """The lines with Python in place of IPython's syntax, and the indexes of those of unknown effect."""
    result: list[str] = []
    unknown: set[int] = set()
    scanner, at_top, in_magic = _Scanner(), True, False
    for index, line in enumerate(lines):
        if at_top and (magic := _CELL_MAGIC.match(line)):
            if magic[1] not in _TRANSPARENT:
                rest = [""] * (len(lines) - index - 1)
                return (
                    ([*result, "...", *rest], {index})
                    if magic[1] in _OPAQUE
                    else ([*result, "", *rest], set())
                )
            result.append("")
            continue
        at_top = at_top and line.strip()[:1] in ("", "#")
        if in_magic:
            result.append("")
        elif scanner.is_between_statements and (replaced := _replacement(line)):
            result.append(replaced)
            unknown |= {index} if replaced.endswith("...") else set()
        else:
            result.append(line)
            scanner.read(line)
            continue
        in_magic = line.endswith("\\")
    return result, unknown


def _replacement(line: str) -> str | None:
    code = line.lstrip()
    indent = line[: len(line) - len(code)]
    if found := _ASSIGNED.match(code):
        kept = f"{found[1]} =".ljust(found.end()) + code[found.end() :]
        if found[2] in _TRANSPARENT and _is_python(kept):
            return indent + kept
        return f"{indent}{found[1]} = {'...' if found[2] in _OPAQUE else 'get_ipython()'}"
    found = _MAGIC.match(code) or _WITHOUT_PERCENT.match(code)
    if not found or (found.re is _WITHOUT_PERCENT and not _is_command(code, found.end())):
        return None
    kept = "0;".ljust(found.end()) + code[found.end() :]
    if found[1] in _TRANSPARENT and _is_python(kept):
        return indent + kept
    return indent + ("..." if found[1] in _OPAQUE else "pass")


def _is_command(code: str, arguments: int) -> bool:
    """Whether it is a command like `pip install torch`, and not Python about a variable named `pip`."""
    return not re.match(
        r"[-+*/|&@%]*=|[(\[,:]|(?:if|in|is|and|or|not)\b", code[arguments:]
    ) and not _is_python(code)


def _is_python(code: str) -> bool:
    with suppress(UnreadableSource):
        return parse([code]).error is None
    return False


class _Scanner:
    """Follows brackets and strings, inside which a line may well start with `%` or `!`."""

    def __init__(self) -> None:
        self.depth, self.quote, self.is_continued = 0, "", False

    @property
    def is_between_statements(self) -> bool:
        return not (self.depth or self.quote or self.is_continued)

    def read(self, line: str) -> None:
        self.is_continued = False
        for token in _TOKEN.findall(line):
            if token == "\\":
                self.is_continued = True
            elif self.quote:
                self.quote = "" if token.startswith(self.quote) else self.quote
            elif token == "#":
                break
            elif token[0] in "'\"":
                self.quote = token
            elif token in "([{":
                self.depth += 1
            elif token in ")]}":
                self.depth = max(self.depth - 1, 0)
        if len(self.quote) == 1 and not self.is_continued:
            self.quote = ""
