"""Syntax that another release of Python takes and this one does not: naming it, and reading past it."""

from __future__ import annotations

import re
import sys

_TYPE_PARAMETERS = re.compile(r"(?:async\s+)?(?:def|class)\s+\w+\s*\[")
_EXCEPT_STAR = re.compile(r"except\s*\*")
_LAZY = re.compile(r"lazy(\s+)(import|from)\b")
_F_STRING = r"""(?<!\w)(?i:r?f|fr)(["'])(?:(?!\1).)*\{"""
_TRIPLE_F_STRING = r"""(?<!\w)(?i:r?f|fr)(["']){3}[^{]*\{"""
_LONGEST_SEARCHED = 2_000  # characters, since some of these patterns backtrack

# The release that brought each, what to call it, and how it looks in a statement that does not parse.
_NEWER = [
    ((3, 11), "`except*`", rf"^{_EXCEPT_STAR.pattern}"),
    (
        (3, 11),
        "`*` in a subscript or an annotation",
        r"[\w\])]\[(?:[^\[\]()]*,)?\s*\*\w.*\]|\*\w+\s*:\s*\*\w",
    ),
    ((3, 12), "a list of type parameters", rf"^{_TYPE_PARAMETERS.pattern}"),
    ((3, 12), "the `type` statement", r"^type\s+\w+\s*(?:\[.*\])?\s*=\s*\S"),
    ((3, 12), "an f-string with its own quotes in a field", rf"{_F_STRING}[^}}]*?\1(?:(?!\1).)*\1[^}}]*\}}"),
    ((3, 12), "a backslash in an f-string's field", rf"(?:{_F_STRING}|{_TRIPLE_F_STRING})[^}}]*\\[^}}]*\}}"),
    ((3, 12), "a line break in an f-string's field", rf"{_F_STRING}[^}}\n]*\n[^}}]*\}}"),
    (
        (3, 13),
        "a default for a type parameter",
        r"^(?:async\s+)?(?:def|class|type)\s+\w+\s*\[[^\]]*=[^\]]*\]",
    ),
    ((3, 14), "a t-string", r"""(?:^|[=(,\[]|return)\s*(?i:r?t|tr)(["']).*\1"""),
    ((3, 15), "a lazy import", rf"^{_LAZY.pattern}"),
    ((3, 15), "unpacking in a comprehension", r"[\[({]\s*\*\*?\w[^,]*\sfor\s.+\sin\s.+[\])}]"),
]
_PYTHON_2 = [
    ("a `print` statement", r"""(?:^|:\s*)print(?:\s+[\w"'\[]|["'])"""),
    ("an `exec` statement", r"""^exec\s+[\w"']"""),
    ("`raise Error, message`", r"^raise\s+[\w.]+\s*,\s*\S"),
    ("`<>`", r"^[^\"'#]*\s<>\s"),
    ("a pair of backticks", r"^[^\"'#`]*[=(+,]\s*`[^`]+`"),
    ("a number such as `0777` or `10L`", r"^[^\"'#]*(?<![\w.])(?:0[0-7]{3}|\d+L)(?![\w.])"),
    ("a `ur` string", r"""[\s=(,]ur["']"""),
    (
        "a tuple as a parameter",
        r"^def\s+\w+\((?:[\w\s]+,)*\s*\(\w+,[\w\s,]*\)|\blambda\s*\(\w+,[\w\s,]*\)\s*:",
    ),
]
_BARE_EXCEPTIONS = r"^except\s+[\w.]+(?:\s*,\s*[\w.]+)+\s*:"
_ASYNC_ARGUMENT = r"[(,]\s*async\s*="


def cause(code: str) -> str | None:
    """Why a statement does not parse, if it was written for another Python."""
    code = code[:_LONGEST_SEARCHED]
    running = sys.version_info[:2]
    here = f"gradsight runs on Python {running[0]}.{running[1]}"
    for release, name, pattern in reversed(_NEWER):
        if running < release and re.search(pattern, code):
            return f"{name} needs Python {release[0]}.{release[1]}, and {here}"
    if running < (3, 14) and re.search(_BARE_EXCEPTIONS, code):
        return f"`except A, B:` needs Python 2 or Python 3.14, and {here}"
    for name, pattern in _PYTHON_2:
        if re.search(pattern, code):
            return f"{name} is Python 2, and gradsight reads Python 3"
    if re.search(_ASYNC_ARGUMENT, code):
        return "`async=` is no argument since Python 3.7 (PyTorch now calls it `non_blocking=`)"
    return None


def in_older_syntax(code: str) -> str | None:
    """The statement without type parameters, `lazy` or the `*` of `except*`. All else keeps its offset."""
    if star := _EXCEPT_STAR.match(code):
        return f"{code[: star.end() - 1]} {code[star.end() :]}"
    if lazy := _LAZY.match(code):
        return f"{lazy[2]}{lazy[1]}    {code[lazy.end() :]}"
    if not (header := _TYPE_PARAMETERS.match(code)):
        return None
    depth, start = 0, header.end() - 1
    for end in range(start, len(code)):
        depth += (code[end] == "[") - (code[end] == "]")
        if not depth:
            # The bracket that opens the parameters or bases moves up, since the list may span lines.
            blank = "".join(c if c == "\n" else " " * len(c.encode()) for c in code[start + 1 : end])
            rest = f"  {code[end + 2 :]}" if code[end + 1 : end + 2] == "(" else f"){code[end + 1 :]}"
            return f"{code[:start]}({blank}{rest}"
    return None
