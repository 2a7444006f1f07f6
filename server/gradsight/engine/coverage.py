"""What an analysis covered, and where it fell short. Plain data, which outlives the trace."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from enum import Enum

from gradsight.domain.trace import Cutoff, Reason, Trace
from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.parsing import describe
from gradsight.syntax.text import Span

MAX_CUTOFFS = 10  # reported for one file
_RETRIED = "it is too complex to analyse in full, and was analysed again with most options at their defaults"


class Cause(Enum):
    SYNTAX_ERROR = "syntax error"  # only the broken lines go unchecked
    REFUSED = "refused"  # the file is unreadable, or past a limit
    CUTOFF = "cut-off"  # a bound stopped code that could have reached a backward
    CONFIG = "config"  # a config that it reads is invalid or past a limit, so its values are unknown
    INTERNAL_ERROR = "internal error"


@dataclass(frozen=True)
class Shortfall:
    """Why a file was not checked, or not in full. Without it, the file would look clean."""

    cause: Cause
    message: str
    span: Span | None = None  # in the file itself

    @property
    def leaves_code_unchecked(self) -> bool:
        return self.cause not in (Cause.SYNTAX_ERROR, Cause.CONFIG)


def not_checked(cause: Cause, why: object) -> Shortfall:
    return Shortfall(cause, f"not checked: {why}")


def unjudged(rule: str) -> Shortfall:
    return Shortfall(Cause.CUTOFF, f"not checked for {rule}: {Reason.CONDITIONS.value}")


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
    functions: int = 0  # functions that the file defines
    entered: int = 0  # how many of those ran
    without_effects: int = 0  # of those not entered: the index shows that they cannot matter
    summaries_used: int = 0  # module calls that were answered from a summary
    stops: tuple[Stop, ...] = ()
    configs_taken: tuple[str, ...] = ()
    configs_left: tuple[str, ...] = ()  # that the script could be given, and that no analysis took


def coverage_of(file: SourceFile, trace: Trace) -> Coverage:
    outline = file.outline
    functions = [node for node in outline.parents if not isinstance(node, ast.ClassDef)]
    left = [node for node in functions if node not in trace.calls]
    stops = [Stop(cutoff.site.span, cutoff.reason.value) for cutoff in trace.cutoffs]
    stops += (Stop(site.span, _RETRIED) for site in trace.retried_from)
    return Coverage(
        len(trace.entries),
        trace.steps,
        len(functions),
        len(functions) - len(left),
        sum(not trace.inert.isdisjoint([node, *outline.around(node)]) for node in left),
        trace.summaries_used,
        tuple(dict.fromkeys(stops)),
        tuple(name for name, is_taken in trace.candidate_configs.items() if is_taken),
        tuple(name for name, is_taken in trace.candidate_configs.items() if not is_taken),
    )


def shortfalls_of(file: SourceFile, trace: Trace) -> list[Shortfall]:
    told: dict[object, Shortfall] = {}
    # Prefer the cut-off that ended an entry to the calls that the entry skipped earlier.
    for cutoff in sorted(
        trace.cutoffs,
        key=lambda cutoff: not cutoff.ends_entry,
    ):
        if cutoff.is_told:
            told.setdefault(cutoff.entry, _told(file, cutoff))
    found = list(dict.fromkeys(told.values()))[:MAX_CUTOFFS]
    found += (Shortfall(Cause.CONFIG, why, site.span) for why, site in trace.refused_configs.items())
    if file.syntax_error:
        rest = "" if found else "; the rest of the file was checked"
        found.append(Shortfall(Cause.SYNTAX_ERROR, describe(file.syntax_error) + rest))
    return found


def _told(file: SourceFile, cutoff: Cutoff) -> Shortfall:
    """The shortfall for a cut-off, placed at the innermost caller that lies in the file itself."""
    way = (cutoff.entry.function, *cutoff.callers, cutoff.site)
    own = next((site for site in reversed(way) if site and site.file.path == file.path), None)
    own = own or Site(file, file.tree.body[0])
    line = own.node.lineno
    place = f"cell {file.notebook.cell_at(line).number}" if file.notebook else f"line {line}"
    extent = f"from {place} on" if cutoff.ends_entry else f"in full at {place}"
    inside = "" if cutoff.site.file.path == file.path else f" (in {cutoff.site.place()})"
    return Shortfall(Cause.CUTOFF, f"not checked {extent}: {cutoff.reason.value}{inside}", own.span)
