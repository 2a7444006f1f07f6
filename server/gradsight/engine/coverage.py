"""What an analysis covered, and where it fell short. Plain data, which outlives the trace."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from gradsight.syntax.text import Span


class Cause(Enum):
    SYNTAX_ERROR = "syntax error"  # it costs the broken lines only
    REFUSED = "refused"  # the file is unreadable, or past a limit
    CUTOFF = "cut-off"  # a bound stopped code that could have reached a backward
    INTERNAL_ERROR = "internal error"


@dataclass(frozen=True)
class Shortfall:
    """Why a file was not checked, or not in full. Silence would pass for a clean bill."""

    cause: Cause
    message: str
    span: Span | None = None  # in the file itself

    @property
    def leaves_code_unchecked(self) -> bool:
        return self.cause is not Cause.SYNTAX_ERROR


def not_checked(cause: Cause, why: object) -> Shortfall:
    return Shortfall(cause, f"not checked: {why}")


@dataclass(frozen=True)
class Stop:
    """A place at which a bound stopped the interpreter, whether or not a backward was at stake."""

    span: Span
    reason: str


@dataclass(frozen=True)
class Coverage:
    """Counts for `--statistics`, of one file's analysis."""

    entries: int = 0
    steps: int = 0
    functions: int = 0  # that the file defines
    entered: int = 0  # of those
    without_effects: int = 0  # of those not entered: the index shows that they cannot matter
    summaries_used: int = 0  # module calls that were answered from a summary
    stops: tuple[Stop, ...] = ()
