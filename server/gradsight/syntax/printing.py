"""The user's text and paths, made fit to show."""

from __future__ import annotations

import re
from pathlib import Path

# Control characters, line separators, the marks that reorder text, undecodable bytes of file names,
# and the two others that XML forbids.
_STEERING = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    spaced = text.replace("\t", "    ")
    return _STEERING.sub(lambda found: found[0].encode("unicode_escape").decode(), spaced)


def relative(path: Path, folder: Path) -> str:
    """The path from `folder`. A bare name would not do: a project often has several `train.py`."""
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()
