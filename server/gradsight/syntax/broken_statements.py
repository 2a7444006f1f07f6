"""What can be read from a statement that does not parse, and so has no syntax tree."""

from __future__ import annotations

import re
from typing import NamedTuple

from gradsight.syntax.files import SourceFile

_TEXT_OR_COMMENT = re.compile(r"""(?<![fF])(?:"[^"\n]*"?|'[^'\n]*'?)|#.*""")
_UNSEEN = re.compile(r"\s*(?:%|run\s|time|\Z)|.*=\s*%")
_HEADER = re.compile(r"\s*(?:def|class)\b\s*(\w*)\s*\Z")
_MENTION = re.compile(r"(?<![\w.])([^\W\d]\w*(?:\.\w+)*)(\(?)")
_IN_PLACE_CALL = re.compile(r"(?<![\w.])([^\W\d]\w*)(?:\.\w+)*\.\w*[^\W_]_\(")
_WORD = re.compile(r"\w+")


class BrokenStatement(NamedTuple):
    mentions: list[tuple[str, bool]]  # dotted names, and whether a bracket follows
    names: set[str]  # of variables and attributes alike
    changed_in_place: list[str]  # such as `state` in `state.detach_(`
    prints: bool
    assigns: bool
    runs_unseen_code: bool  # a magic that runs Python, or a cell that was refused


def broken_statement(file: SourceFile, line: int, last: int | None = None) -> BrokenStatement:
    """The broken lines from `line` on, or all up to `last`."""
    if last is None:
        last = line
        while last + 1 in file.broken_lines:
            last += 1
    code = _TEXT_OR_COMMENT.sub("", "\n".join(file.lines[line - 1 : last]))
    return BrokenStatement(
        [(dotted, bool(bracket)) for dotted, bracket in dict.fromkeys(_MENTION.findall(code))],
        set(_WORD.findall(code)),
        _IN_PLACE_CALL.findall(code),
        code.lstrip().startswith("print"),
        "=" in code,
        bool(file.notebook and _UNSEEN.match(code)),
    )


def may_define(file: SourceFile, name: str) -> bool:
    """Whether a broken header may become the definition of `name`."""
    headers = (_HEADER.match(file.lines[line - 1]) for line in file.broken_lines if line <= len(file.lines))
    return any(header and name.startswith(header[1]) for header in headers)
