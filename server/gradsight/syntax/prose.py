"""Code without its prose, so that a search for a word finds only code that uses it."""

from __future__ import annotations

import re
import string

LONGEST_LINE = 300
_PIECE = re.compile(rf".{{1,{LONGEST_LINE}}}(?: |$)|.{{{LONGEST_LINE}}}")
_COMMENT = r"#[^\n]*"
_LONG = r'"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*(?:""")?'
_SHORT = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
_PROSE = re.compile(
    "|".join([_COMMENT, _LONG, _LONG.replace('"', "'"), _SHORT, _SHORT.replace('"', "'")]), re.S
)
_SIGNS_TO_SPACES = str.maketrans(dict.fromkeys(string.punctuation.replace("_", ""), " "))


def words_of(code: str) -> list[str]:
    """Several times as fast as a pattern."""
    return code.translate(_SIGNS_TO_SPACES).split()


def without_prose(text: str) -> str:
    """Comments go and strings are emptied, but for f-strings and single words. Each line keeps its number."""

    def shortened(found: re.Match[str]) -> str:
        prose = found[0]
        if prose[0] == "#":
            return ""
        if prose[1:-1].isidentifier() or ("{" in prose and text[found.start() - 1] in "fF"):
            return prose
        return '""' + "\n" * prose.count("\n")

    return _PROSE.sub(shortened, text)


def wrapped(lines: list[str]) -> list[str]:
    """An overlong line gets breaks inside it, since a pattern may take the square of a line's length."""
    if max(map(len, lines)) <= LONGEST_LINE:
        return lines
    return [line if len(line) <= LONGEST_LINE else "\n".join(_PIECE.findall(line)) for line in lines]
