"""The findings in a file, from its own analysis and from those of its callers."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from pathlib import Path

from gradsight.diagnostics.findings import Finding, distinct
from gradsight.domain.trace import Trace
from gradsight.engine.outcomes import Outcome, analyse_file
from gradsight.project.callers import callers
from gradsight.project.files import Project
from gradsight.project.observations import Recorded

CALLER_LEVELS = 2
MAX_ROOTS = 6
MAX_KEPT = 16  # analyses of files that are not open, from one state to the next


def roots_of(path: Path, callers_of: Callable[[Path], list[Path]]) -> list[Path]:
    """The file, and those that give its functions the arguments that it lacks."""
    found, level = [path], [path]
    for _ in range(CALLER_LEVELS):
        callers = dict.fromkeys(caller for callee in level for caller in callers_of(callee))
        level = [caller for caller in callers if caller not in found][: MAX_ROOTS - len(found)]
        found += level
    return found


class Analysis:
    """Answers about one state of a project. A file is analysed again only if what it read has changed."""

    def __init__(
        self, project: Project, watched: Iterable[Path] = (), earlier: Analysis | None = None
    ) -> None:
        self.project = project
        self.watched = project.watched = frozenset(watched)  # the files that hover may be asked about
        self._outcomes: dict[Path, Recorded[Outcome]] = {}
        self._earlier: dict[Path, Recorded[Outcome]] = {}
        self._judged: set[Path] = set()
        self._scripts: dict[Finding, Path] = {}
        self._focused: tuple[ast.stmt, Trace | None] | None = None
        if earlier is not None:
            kept = {path: known for path, known in earlier._earlier.items() if path not in earlier._outcomes}
            kept.update(earlier._outcomes)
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

    def outcome(self, path: Path) -> Outcome:
        outcome = self._recorded(path).value.judged()
        if path not in self._judged:
            self._judged.add(path)
            self._scripts.update(dict.fromkeys(outcome.findings, path))
        return outcome

    def trace(self, path: Path) -> Trace | None:
        return self._recorded(path).value.trace

    def _recorded(self, path: Path) -> Recorded[Outcome]:
        if path not in self._outcomes:
            known = self._earlier.get(path)
            if known is None or not self.project.agrees_with(known.observations):
                self._earlier.pop(path, None)
                known = self.project.record(
                    lambda: analyse_file(self.project, path, self.watched, screening=True)
                )
            # Work that interrupted this may have analysed the file too, and given out its findings.
            self._outcomes.setdefault(path, known)
        return self._outcomes[path]

    def focused(self, path: Path, line: int) -> Trace | None:
        """For hover on a line that screening may have left out: an analysis of the definition around it."""
        trace = self.trace(path)
        if trace is None or not trace.is_screening:
            return None
        body = self.project.file(path).tree.body
        focus = next((node for node in body if node.lineno <= line <= (node.end_lineno or 0)), None)
        if focus is not None and (self._focused is None or self._focused[0] is not focus):
            self._focused = focus, analyse_file(self.project, path, self.watched, focus=focus).trace
        return self._focused[1] if focus and self._focused else None

    def script_of(self, finding: Finding) -> Path:
        """The file whose analysis showed the finding."""
        return self._scripts[finding]

    def roots(self, path: Path) -> list[Path]:
        return roots_of(path, self.callers)

    def callers(self, path: Path) -> list[Path]:
        return callers(self.project, path, self._recorded(path).value.needs_callers)

    def read(self, path: Path) -> set[Path]:
        """The files whose text the answers about `path` rest on."""
        outcomes = [self._recorded(root) for root in self.roots(path)]
        return {read for known in outcomes for read in self.project.texts_in(known.observations)}

    def findings(self, paths: Iterable[Path]) -> list[Finding]:
        """The findings that lie in `paths`, whichever of them shows each."""
        wanted = dict.fromkeys(paths)
        roots = dict.fromkeys(root for path in wanted for root in self.roots(path))
        found = (finding for root in sorted(roots) for finding in self.outcome(root).findings)
        return distinct(finding for finding in found if finding.span.path in wanted)
