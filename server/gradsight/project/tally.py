"""Counts of the work that was done and saved, for `--statistics`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple


class Work(Enum):
    TRIAL = auto()  # an analysis of edited text, to verify fixes
    INFERENCE = auto()  # a question to jedi


class Inferred(NamedTuple):
    """A question to jedi: a dotted name, or a parameter or expression by its place."""

    subject: str | Path
    line: int = 0
    column: int = 0


@dataclass
class WorkCounts:
    done: Counter[Work] = field(default_factory=Counter)
    saved: Counter[Work] = field(default_factory=Counter)  # by the disk cache
    recalled: set[Path] = field(default_factory=set)  # the files whose outcomes came from there
    inferred: dict[Inferred, tuple[tuple[str, Path | None], ...]] = field(default_factory=dict)
    # Whether each summary of a model or criterion is complete, by its name and origin.
    summaries: dict[tuple[str, str], bool] = field(default_factory=dict)

    def add(self, other: WorkCounts) -> None:
        self.done.update(other.done)
        self.saved.update(other.saved)
        self.recalled.update(other.recalled)
        self.inferred.update(other.inferred)
        self.summaries.update(other.summaries)


_open: list[WorkCounts] = []


@contextmanager
def tallied() -> Iterator[WorkCounts]:
    """Count the work done inside the block. Outside such a block nothing is counted."""
    _open.append(WorkCounts())
    try:
        yield _open[-1]
    finally:
        _open.pop()


def current() -> WorkCounts:
    return _open[-1] if _open else WorkCounts()
