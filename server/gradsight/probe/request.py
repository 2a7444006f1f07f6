"""What to run, and how."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from gradsight.syntax.line_maps import LineMap
from gradsight.syntax.text import Edit, Position, Span

DEFAULT_TIMEOUT = 120.0
EXTRA_SECONDS = 10.0


class Lines(NamedTuple):
    path: Path
    first: int
    last: int

    @classmethod
    def of(cls, span: Span) -> Lines:
        return cls(span.path, span.start.line, span.end.line)

    def after(self, edits: Iterable[Edit]) -> Lines:
        moved, path = LineMap(edits), self.path
        ends = Position(self.first, 1), Position(self.last, sys.maxsize)
        return Lines(path, *(moved.after(path, end) for end in ends))

    def overlaps(self, other: Lines) -> bool:
        return self.path == other.path and self.first <= other.last and other.first <= self.last


@dataclass(frozen=True)
class Request:
    """Either `script` or `module` is given."""

    python: Path
    folder: Path  # the working directory
    script: Path | None = None
    module: str | None = None
    call: str | None = None  # an expression, evaluated among the names of the script or module
    args: tuple[str, ...] = ()
    device: str = "auto"
    replicas: int = 1
    timeout: float = DEFAULT_TIMEOUT
    import_roots: tuple[Path, ...] = ()  # searched after the interpreter's own
    unsaved: Mapping[Path, str] = field(default_factory=dict, hash=False)
    expects_crash: bool = False  # if so, the run goes on a little beyond its two steps
    # In the trial of a fix the run is seeded, and sends its gradients. "as written" is the reference.
    trial: Literal["", "fixed", "as written"] = ""
    measures_flow: bool = True
    until: Lines | None = None  # the run goes on until a backward there has run, with its step
    batch: str | None = None  # an expression, whose value every DataLoader yields
    is_from_editor: bool = False  # if so, advice names settings instead of flags

    def as_json(self) -> dict[str, object]:
        return {
            "script": self.script and str(self.script),
            "module": self.module,
            "folder": str(self.folder),
            "call": self.call,
            "args": self.args,
            "batch": self.batch,
            "device": self.device,
            "replicas": self.replicas,
            "extra_seconds": min(EXTRA_SECONDS, self.timeout / 4) if self.expects_crash else 0,
            "until": self.until and [str(self.until.path), self.until.first, self.until.last],
            "trial": self.trial,
            "measures": self.measures_flow and not self.trial,
            "import_roots": [str(root) for root in self.import_roots],
            "unsaved": {str(path): text for path, text in self.unsaved.items()},
        }
