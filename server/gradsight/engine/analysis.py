"""The findings in a file, from its own analysis and from those of its callers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from gradsight.diagnostics.findings import Finding, distinct
from gradsight.domain.trace import Setup, Trace
from gradsight.engine import reuse
from gradsight.engine.outcomes import Outcome, analyse_file
from gradsight.engine.roots import roots_of
from gradsight.engine.setups import NO_CONFIG, analyse_with, completed
from gradsight.project.files import Project
from gradsight.project.observations import Recorded

NEAREST_ROOTS = 5
HOVER_SETUPS = 3
# What is kept from one state to the next, of files that are not open.
MAX_KEPT_TRACES = 16
MAX_KEPT_OBSERVATIONS = 200_000  # they are most of an outcome without its trace


class Analysis:
    """Answers about one state of a project. A file is analysed again only if what it read has changed."""

    def __init__(
        self, project: Project, watched: Iterable[Path] = (), earlier: Analysis | None = None
    ) -> None:
        self.project = project
        self.watched = project.watched = frozenset(watched)  # the files that hover may be asked about
        self._outcomes: dict[Path, Recorded[Outcome]] = {}  # judged
        self._traced: dict[Path, Recorded[Outcome]] = {}  # with their traces, and perhaps not judged yet
        self._later: dict[tuple[Path, Setup], Trace | None] = {}
        self._roots: dict[Path, list[Path]] = {}
        self._scripts: dict[Finding, Path] = {}
        self._earlier_outcomes: dict[Path, Recorded[Outcome]] = {}
        self._earlier_traced: dict[Path, Recorded[Outcome]] = {}
        if earlier is not None:
            traced = {**earlier._earlier_traced, **earlier._traced}
            others = [path for path in traced if path not in self.watched]
            kept = (*others[-MAX_KEPT_TRACES:], *(traced.keys() & self.watched))
            self._earlier_traced = {path: traced[path] for path in kept}
            room = MAX_KEPT_OBSERVATIONS
            for path in dict.fromkeys([*earlier._outcomes, *earlier._earlier_outcomes]):
                known = earlier._outcomes.get(path) or earlier._earlier_outcomes[path]
                if known.value.trace is None and (room := room - len(known.observations)) >= 0:
                    self._earlier_outcomes[path] = known

    @property
    def checkpoint(self) -> Callable[[], None]:
        """Called every few milliseconds. A BaseException from it abandons the work, which can be redone."""
        return self.project.checkpoint

    @checkpoint.setter
    def checkpoint(self, checkpoint: Callable[[], None]) -> None:
        self.project.checkpoint = checkpoint

    def outcome(self, path: Path) -> Outcome:
        return self._recorded(path).value

    def trace(self, path: Path) -> Trace | None:
        return self._traced_outcome(path).value.trace

    def later_traces(self, path: Path, is_reached: bool = False) -> Iterator[Trace]:
        """Traces with other configs. Unless `is_reached`, also with varied switches and with no config."""
        first = self.trace(path)
        if first is None or not (first.configs or first.setups):
            return
        others = list(map(Setup, range(1, min(first.setups, HOVER_SETUPS))))
        for setup in others if is_reached else (Setup(0, is_varied=True), *others, NO_CONFIG):
            if (path, setup) not in self._later:
                analyse = partial(analyse_with, self.project, path, setup, self.watched)
                self._later[path, setup] = self.project.record(analyse).value.trace
            if trace := self._later[path, setup]:
                yield trace

    def _recorded(self, path: Path) -> Recorded[Outcome]:
        if path not in self._outcomes:
            known = self._still_traced(path)
            known = known or self._renewed(self._earlier_outcomes, path) or reuse.recalled(self.project, path)
            known = known or (self._traced_outcome(path) if path in self.watched else self._analysed(path))
            if not known.value.is_complete:
                completion = self.project.record(partial(completed, self.project, known.value))
                known.observations.update(completion.observations)
                reuse.keep(self.project, path, known)
            # Work that interrupted this may have analysed the file too, and given out its findings.
            self._scripts.update(dict.fromkeys(self._outcomes.setdefault(path, known).value.findings, path))
        return self._outcomes[path]

    def _traced_outcome(self, path: Path) -> Recorded[Outcome]:
        return self._still_traced(path) or self._traced.setdefault(path, self._analysed(path, self.watched))

    def _still_traced(self, path: Path) -> Recorded[Outcome] | None:
        if path not in self._traced and (known := self._renewed(self._earlier_traced, path)):
            self._traced.setdefault(path, known)
        return self._traced.get(path)

    def _renewed(self, earlier: dict[Path, Recorded[Outcome]], path: Path) -> Recorded[Outcome] | None:
        """With this state's equal answers in place of the old ones, so that each text is held once."""
        known = earlier.get(path)
        if known is None or not self.project.agrees_with(known.observations):
            earlier.pop(path, None)
            return None
        return Recorded(
            known.value, {asked: self.project.observe_unrecorded(asked) for asked in known.observations}
        )

    def _analysed(self, path: Path, watched: frozenset[Path] = frozenset()) -> Recorded[Outcome]:
        known = self.project.record(lambda: analyse_file(self.project, path, watched))
        if known.value.is_complete:
            reuse.keep(self.project, path, known)
        return known

    def script_of(self, finding: Finding) -> Path:
        """The file whose analysis showed the finding."""
        return self._scripts[finding]

    def all_roots(self, path: Path) -> list[Path]:
        """The files whose analyses count for `path`: itself, then the nearest first. Perhaps hundreds."""
        if path not in self._roots:
            self._roots[path] = roots_of(self.project, path)
        return self._roots[path]

    def roots(self, path: Path) -> list[Path]:
        """The nearest few, for an answer that someone is waiting for."""
        return self.all_roots(path)[:NEAREST_ROOTS]

    def read(self, script: Path) -> set[Path]:
        """The files whose text the analysis of `script` rests on."""
        return self.project.texts_in(self._recorded(script).observations)

    def findings(self, paths: Iterable[Path]) -> list[Finding]:
        """The findings that lie in `paths`, whichever of that file's roots shows each."""
        found: list[Finding] = []
        for path in dict.fromkeys(paths):
            outcomes = [self.outcome(root) for root in self.all_roots(path)]
            seen = [outcome.presumptions for outcome in outcomes]
            for outcome in outcomes:
                inside = (finding for finding in outcome.findings if finding.span.path == path)
                found += (finding for finding in inside if not outcome.presumptions.is_refuted(finding, seen))
        return distinct(found)
