"""The findings in a file, from its own rehearsal and from those of its callers."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gradsight.domain.events import Backward, Trace
from gradsight.domain.guards import UNSURE, TooComplex
from gradsight.interp.entries import rehearse
from gradsight.interp.state import Replaced
from gradsight.models.library import Models
from gradsight.project import inference
from gradsight.project.files import Project
from gradsight.rules.catalog import check_all
from gradsight.rules.findings import Finding, distinct
from gradsight.source.faults import internal_error
from gradsight.source.parsing import describe
from gradsight.source.text import Span, UnreadableSource

# A call in the user's code takes some dozens of Python frames here.
RECURSION_LIMIT = 6_000
CALLER_LEVELS = 2
MAX_ROOTS = 6
NOT_CHECKED = "not checked"


@dataclass
class Rehearsed:
    """The outcome of rehearsing one file as the script."""

    findings: list[Finding] = field(default_factory=list)  # in any file
    problem: str = ""  # why the file could not be analysed, or not in full
    needs_callers: set[str] = field(default_factory=set)
    suspects: set[Span] = field(default_factory=set)  # writes that do harm on some runs, reported or not
    trained: int = 0  # how many of the places that make parameters get a gradient
    lost_write: bool = False
    type_mixups: int = 0
    trace: Trace | None = None  # kept for hover only


def rehearse_file(
    project: Project,
    path: Path,
    watched: frozenset[Path] = frozenset(),
    replaced: frozenset[Replaced] = frozenset(),
) -> Rehearsed:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))
    # Collecting midway frees little, and would take half of the time.
    collects = gc.isenabled()
    gc.disable()
    try:
        file = project.file(path)
        trace = rehearse(project, Models(), file, watched, replaced)
        findings = check_all(trace)
    except UnreadableSource as error:
        return Rehearsed(problem=f"{NOT_CHECKED}: {error}")
    except (TooComplex, RecursionError):
        return Rehearsed(problem=f"{NOT_CHECKED}: it is too complex to analyse")
    except Exception as error:
        return Rehearsed(problem=f"{NOT_CHECKED}: {internal_error(error)}")
    finally:
        if collects:
            gc.enable()
    return Rehearsed(
        findings,
        f"{describe(file.syntax_error)}; the rest of the file was checked" if file.syntax_error else "",
        {entry.top_name for entry in trace.entries if entry.needs_caller and entry.top_name},
        {
            clash.write.at.site.span
            for event in trace.all(Backward)
            for clash in event.overwritten
            if clash.guard & ~UNSURE
        },
        len({leaf.site for event in trace.all(Backward) for leaf in event.leaves}),
        trace.lost_write,
        trace.type_mixups,
        trace if watched else None,
    )


class Analysis:
    """Answers about one state of a project. Each file is rehearsed at most once."""

    def __init__(self, project: Project, watched: Iterable[Path] = ()) -> None:
        self.project = project
        self.watched = frozenset(watched)  # the files that hover may be asked about
        self._rehearsed: dict[Path, Rehearsed] = {}
        self._roots: dict[Path, list[Path]] = {}
        self._scripts: dict[Finding, Path] = {}

    def rehearsed(self, path: Path) -> Rehearsed:
        if path not in self._rehearsed:
            outcome = self._rehearsed[path] = rehearse_file(self.project, path, self.watched)
            self._scripts.update(dict.fromkeys(outcome.findings, path))
        return self._rehearsed[path]

    def script_of(self, finding: Finding) -> Path:
        """The file whose rehearsal showed the finding."""
        return self._scripts[finding]

    def roots(self, path: Path) -> list[Path]:
        """The file, and those that give its functions the arguments that it lacks."""
        if path not in self._roots:
            found, level = [path], [path]
            for _ in range(CALLER_LEVELS):
                callers = (caller for callee in level for caller in self._callers(callee))
                level = [caller for caller in dict.fromkeys(callers) if caller not in found][
                    : MAX_ROOTS - len(found)
                ]
                found += level
            self._roots[path] = found
        return self._roots[path]

    def _callers(self, path: Path) -> list[Path]:
        names = self.rehearsed(path).needs_callers
        return inference.callers(self.project, self.project.file(path), names) if names else []

    def findings(self, paths: Iterable[Path]) -> list[Finding]:
        """The findings that lie in `paths`, whichever of them shows each."""
        wanted = dict.fromkeys(paths)
        roots = dict.fromkeys(root for path in wanted for root in self.roots(path))
        found = (finding for root in sorted(roots) for finding in self.rehearsed(root).findings)
        return distinct(finding for finding in found if finding.span.path in wanted)
