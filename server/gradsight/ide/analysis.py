"""The findings in a file, from its own rehearsal and from those of its callers."""

from __future__ import annotations

import ast
import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gradsight.domain.events import Backward, Trace
from gradsight.domain.guards import UNSURE, TooComplex
from gradsight.interp.entries import rehearse
from gradsight.interp.stack import with_deep_stack
from gradsight.interp.state import Replaced
from gradsight.models.library import Models
from gradsight.project.callers import callers
from gradsight.project.files import Project
from gradsight.project.observations import Recorded
from gradsight.rules.catalog import check_all
from gradsight.rules.findings import Finding, distinct
from gradsight.source.faults import internal_error
from gradsight.source.files import SourceFile
from gradsight.source.parsing import describe
from gradsight.source.text import Span, UnreadableSource

CALLER_LEVELS = 2
MAX_ROOTS = 6
MAX_KEPT = 16  # rehearsals of files that are not open, from one state to the next
NOT_CHECKED = "not checked"


@dataclass
class Rehearsed:
    """The outcome of rehearsing one file as the script."""

    findings: list[Finding] = field(default_factory=list)  # in any file
    problem: str = ""  # why the file could not be analysed, or not in full
    needs_callers: frozenset[str] = frozenset()
    suspects: set[Span] = field(default_factory=set)  # writes that do harm on some runs, reported or not
    trained: int = 0  # how many of the places that make parameters get a gradient
    lost_write: bool = False
    type_mixups: int = 0
    unjudged: set[str] = field(default_factory=set)  # the rules that hit a bound
    trace: Trace | None = None  # kept for hover only


def rehearse_file(
    project: Project,
    path: Path,
    watched: frozenset[Path] = frozenset(),
    replaced: frozenset[Replaced] = frozenset(),
    screening: bool = False,
    focus: ast.stmt | None = None,
) -> Rehearsed:
    def judged(screening: bool) -> tuple[Trace, list[Finding]]:
        trace = rehearse(project, Models(), project.file(path), watched, replaced, screening, focus)
        return trace, [] if focus else check_all(trace)

    # Collecting midway frees little, and would take half of the time.
    collects = gc.isenabled()
    gc.disable()
    try:
        trace, findings = with_deep_stack(lambda: judged(screening))
        if findings and trace.is_screening:  # only a full rehearsal knows under which conditions
            trace, findings = with_deep_stack(lambda: judged(False))
        file = project.file(path)
    except UnreadableSource as error:
        return Rehearsed(problem=f"{NOT_CHECKED}: {error}")
    except (TooComplex, RecursionError):
        return Rehearsed(problem=f"{NOT_CHECKED}: it is too complex to analyse")
    except MemoryError:
        return Rehearsed(problem=f"{NOT_CHECKED}: there is not enough memory to analyse it")
    except Exception as error:
        return Rehearsed(problem=f"{NOT_CHECKED}: {internal_error(error)}")
    finally:
        if collects:
            gc.enable()
    outcome = Rehearsed(
        findings,
        _shortfall(file, trace),
        frozenset(entry.top_name for entry in trace.entries if entry.needs_caller and entry.top_name),
        {
            clash.write.at.site.span
            for event in trace.all(Backward)
            for clash in event.overwritten
            if clash.guard & ~UNSURE
        },
        len({leaf.site for event in trace.all(Backward) for leaf in event.leaves}),
        trace.lost_write,
        trace.type_mixups,
        trace.unjudged,
        trace if watched else None,
    )
    if watched:
        trace.logic.prune()
    else:
        trace.logic.dissolve()
    return outcome


def _shortfall(file: SourceFile, trace: Trace) -> str:
    """Why a file was checked only in part. Silence would pass for a clean bill."""
    stop = trace.entries[0].stopped_at
    if stop is None:
        return f"{describe(file.syntax_error)}; the rest of the file was checked" if file.syntax_error else ""
    place = f"line {stop.node.lineno}"
    if file.notebook:
        place = f"cell {file.notebook.cell_at(stop.node.lineno).number}"
    refusal = f"{NOT_CHECKED} from {place} on: it is too complex to analyse within the limit on steps"
    return f"{refusal}; {describe(file.syntax_error)}" if file.syntax_error else refusal


def roots_of(path: Path, callers_of: Callable[[Path], list[Path]]) -> list[Path]:
    """The file, and those that give its functions the arguments that it lacks."""
    found, level = [path], [path]
    for _ in range(CALLER_LEVELS):
        callers = dict.fromkeys(caller for callee in level for caller in callers_of(callee))
        level = [caller for caller in callers if caller not in found][: MAX_ROOTS - len(found)]
        found += level
    return found


class Analysis:
    """Answers about one state of a project. A file is rehearsed again only if what it read has changed."""

    def __init__(
        self, project: Project, watched: Iterable[Path] = (), earlier: Analysis | None = None
    ) -> None:
        self.project = project
        self.watched = project.watched = frozenset(watched)  # the files that hover may be asked about
        self._rehearsed: dict[Path, Recorded[Rehearsed]] = {}
        self._earlier: dict[Path, Recorded[Rehearsed]] = {}
        self._scripts: dict[Finding, Path] = {}
        self._focused: tuple[ast.stmt, Trace | None] | None = None
        if earlier is not None:
            kept = {path: known for path, known in earlier._earlier.items() if path not in earlier._rehearsed}
            kept.update(earlier._rehearsed)
            others = [path for path in kept if path not in self.watched]
            self._earlier = {
                path: kept[path] for path in (*others[-MAX_KEPT:], *(kept.keys() & self.watched))
            }

    @property
    def checkpoint(self) -> Callable[[], None]:
        """Called every few milliseconds. A BaseException from it abandons the work, which can be redone."""
        return self.project.checkpoint

    @checkpoint.setter
    def checkpoint(self, checkpoint: Callable[[], None]) -> None:
        self.project.checkpoint = checkpoint

    def rehearsed(self, path: Path) -> Rehearsed:
        if path not in self._rehearsed:
            known = self._earlier.get(path)
            if known is None or not self.project.agrees_with(known.observations):
                self._earlier.pop(path, None)
                known = self.project.record(
                    lambda: rehearse_file(self.project, path, self.watched, screening=True)
                )
            self._rehearsed[path] = known
            self._scripts.update(dict.fromkeys(known.value.findings, path))
        return self._rehearsed[path].value

    def focused(self, path: Path, line: int) -> Trace | None:
        """For hover on a line that screening may have left out: a rehearsal of the definition around it."""
        trace = self.rehearsed(path).trace
        if trace is None or not trace.is_screening:
            return None
        body = self.project.file(path).tree.body
        focus = next((node for node in body if node.lineno <= line <= (node.end_lineno or 0)), None)
        if focus is not None and (self._focused is None or self._focused[0] is not focus):
            self._focused = focus, rehearse_file(self.project, path, self.watched, focus=focus).trace
        return self._focused[1] if focus and self._focused else None

    def script_of(self, finding: Finding) -> Path:
        """The file whose rehearsal showed the finding."""
        return self._scripts[finding]

    def roots(self, path: Path) -> list[Path]:
        return roots_of(path, self.callers)

    def callers(self, path: Path) -> list[Path]:
        return callers(self.project, path, self.rehearsed(path).needs_callers)

    def read(self, path: Path) -> set[Path]:
        """The files whose text the answers about `path` rest on."""
        rehearsals = [self._recorded(root) for root in self.roots(path)]
        return {read for known in rehearsals for read in self.project.texts_in(known.observations)}

    def _recorded(self, path: Path) -> Recorded[Rehearsed]:
        self.rehearsed(path)
        return self._rehearsed[path]

    def findings(self, paths: Iterable[Path]) -> list[Finding]:
        """The findings that lie in `paths`, whichever of them shows each."""
        wanted = dict.fromkeys(paths)
        roots = dict.fromkeys(root for path in wanted for root in self.roots(path))
        found = (finding for root in sorted(roots) for finding in self.rehearsed(root).findings)
        return distinct(finding for finding in found if finding.span.path in wanted)
