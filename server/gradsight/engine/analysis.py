"""The findings in a file, from its own analysis and from those of its callers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from gradsight.diagnostics.findings import Finding, distinct
from gradsight.domain.trace import LIKELIEST, Setup, Trace
from gradsight.engine import reuse
from gradsight.engine.kept_traces import Traces, carried_over
from gradsight.engine.outcomes import Outcome, analyse_file
from gradsight.engine.setups import NO_CONFIG, analyse_with, completed
from gradsight.project import records
from gradsight.project.files import Project
from gradsight.project.observations import Recorded, question

NEAREST_ROOTS = 5
HOVER_SETUPS = 3
# What is kept from one state to the next, of files that are not open.
MAX_KEPT_TRACES = 16
MAX_KEPT_OBSERVATIONS = 200_000  # they are most of an outcome without its trace

T = TypeVar("T")


class Underway(BaseException):
    """Work that runs inside a checkpoint needs what the interrupted work is making, and must wait for it."""

    def __init__(self, is_over: Callable[[], bool]) -> None:
        self.is_over = is_over


class Analysis:
    """Answers about one state of a project. A file is analysed again only if what it read has changed."""

    def __init__(
        self,
        project: Project,
        watched: Iterable[Path] = (),
        earlier: Analysis | None = None,
        supersedes: bool = False,
    ) -> None:
        """If it `supersedes` all earlier states, their traces follow edits to comments and formatting."""
        self.project = project
        self.watched = project.watched = frozenset(watched)  # the files that hover may be asked about
        self._outcomes: dict[Path, Recorded[Outcome]] = {}  # judged
        self._traced: Traces = {}  # perhaps not judged yet
        self._scripts: dict[Finding, Path] = {}
        self._underway: set[Hashable] = set()
        self._has_failed = False  # for a reason that may lie in this process
        self._earlier_outcomes: dict[Path, Recorded[Outcome]] = {}
        self._earlier_traced: Traces = {}
        if earlier is not None:
            traced = {**earlier._earlier_traced, **earlier._traced}
            others = [start for start in traced if start[0] not in self.watched or start[1] != LIKELIEST]
            for start in others[:-MAX_KEPT_TRACES]:
                del traced[start]
            self._earlier_traced = carried_over(project, traced, supersedes)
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
        def apart() -> None:
            project.record(checkpoint)  # what other work asks in there is no part of the interrupted result

        project = self.project
        project.checkpoint = apart

    def outcome(self, path: Path) -> Outcome:
        return self._used(self._recorded(path))

    def trace(self, path: Path, setup: Setup = LIKELIEST) -> Trace | None:
        return self._used(self._traced_outcome(path, setup)).trace

    def later_traces(self, path: Path, is_reached: bool = False) -> Iterator[Trace]:
        """With other configs. For a line that `trace` skips, also with its switches varied, and with none."""
        first = self.trace(path)
        if first is None or not (first.configs or first.setups):
            return
        others = list(map(Setup, range(1, min(first.setups, HOVER_SETUPS))))
        for setup in others if is_reached else (Setup(0, is_varied=True), *others, NO_CONFIG):
            if trace := self.trace(path, setup):
                yield trace

    def remembered(self, kind: type[T], key: str, work_out: Callable[[], T]) -> T:
        """Plain data that `work_out` gets from this analysis, or got from that of an earlier run."""
        project = self.project
        if known := reuse.recall(project, kind, key):
            return known.value
        known = project.record(work_out)
        if not self._has_failed and records.is_saved(project, known.observations):
            # A trace records more of the files that are open.
            for path in project.texts_in(known.observations):
                known.observations[_is_watched, path] = _is_watched(project, path)
            records.keep(project, key, known)
        return known.value

    def _used(self, known: Recorded[Outcome]) -> Outcome:
        self.project.rest_on(known.observations)
        self._has_failed |= not reuse.is_lasting(known.value)
        return known.value

    @contextmanager
    def _making(self, result: Hashable) -> Iterator[None]:
        if result in self._underway:
            raise Underway(lambda: result not in self._underway)
        self._underway.add(result)
        try:
            yield
        finally:
            self._underway.remove(result)

    def _recorded(self, path: Path) -> Recorded[Outcome]:
        if path not in self._outcomes:
            with self._making(path):
                known = self._outcomes[path] = self._completed(path)
            self._scripts.update(dict.fromkeys(known.value.findings, path))
        return self._outcomes[path]

    def _completed(self, path: Path) -> Recorded[Outcome]:
        known = self._still_traced(path, LIKELIEST) or self._renewed(self._earlier_outcomes.get(path))
        self._earlier_outcomes.pop(path, None)
        known = known or reuse.recalled(self.project, path)
        known = known or (self._traced_outcome(path) if path in self.watched else self._analysed(path))
        if not known.value.is_complete:
            completion = self.project.record(partial(completed, self.project, known.value))
            known.observations.update(completion.observations)
            reuse.keep(self.project, path, known)
        return known

    def _traced_outcome(self, path: Path, setup: Setup = LIKELIEST) -> Recorded[Outcome]:
        if known := self._still_traced(path, setup):
            return known
        with self._making((path, setup)):
            if setup == LIKELIEST:
                known = self._analysed(path, self.watched)
            else:
                known = self.project.record(partial(analyse_with, self.project, path, setup, self.watched))
            self._traced[path, setup] = known
        return known

    def _still_traced(self, path: Path, setup: Setup) -> Recorded[Outcome] | None:
        start = path, setup
        if start not in self._traced:
            if known := self._renewed(self._earlier_traced.get(start)):
                self._traced.setdefault(start, known)
            self._earlier_traced.pop(start, None)
        return self._traced.get(start)

    def _renewed(self, known: Recorded[Outcome] | None) -> Recorded[Outcome] | None:
        """With this state's equal answers in place of the old ones, so that each text is held once."""
        if known is None or not self.project.agrees_with(known.observations):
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
        return cast(list[Path], self.project.observe_unrecorded((_roots, path)))

    def roots(self, path: Path) -> list[Path]:
        """The nearest few, for an answer that someone is waiting for."""
        return self.project.observe(_nearest_roots, path)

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


def _roots(project: Project, path: Path) -> list[Path]:
    from gradsight.engine.roots import roots_of  # which loads the interpreter

    return roots_of(project, path)


@question
def _nearest_roots(project: Project, path: Path) -> list[Path]:
    return project.observe(_roots, path)[:NEAREST_ROOTS]


@question
def _is_watched(project: Project, path: Path) -> bool:
    return path in project.watched
