"""The findings in a file, from its own analysis and from those of its callers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from gradsight.diagnostics.findings import Finding, distinct
from gradsight.domain.trace import LIKELIEST, Setup, Trace
from gradsight.engine import reuse
from gradsight.engine.kept_traces import Start, Traces, carried_over, surplus
from gradsight.engine.outcomes import Outcome, analyse_file
from gradsight.engine.setups import NO_CONFIG, analyse_with, completed
from gradsight.project import confined_jedi, records
from gradsight.project.files import Project
from gradsight.project.observations import ABOUT_TRACES, Recorded, question

NEAREST_ROOTS = 5
HOVER_SETUPS = 3
# Limits on what is kept from one state of the project to the next.
MAX_KEPT_ANSWERS = 32
MAX_KEPT_OBSERVATIONS = 200_000  # observations take most of the memory of an outcome without a trace

T = TypeVar("T")


class Underway(BaseException):
    """Raised when a job that interrupted another needs that one's unfinished result, and so must wait."""

    def __init__(self, is_over: Callable[[], bool]) -> None:
        self.is_over = is_over


class _Focus(NamedTuple):
    path: Path | None  # the file that was hovered last
    needed: set[Start]  # the traces that its hovers used


class Analysis:
    """Answers about one state of a project. A file is analysed again only if what it read has changed."""

    def __init__(
        self,
        project: Project,
        watched: Iterable[Path] = (),
        earlier: Analysis | None = None,
        supersedes: bool = False,
    ) -> None:
        """With `supersedes`, no earlier state is used again, so its traces can follow a reformatting."""
        self.project = project
        self.watched = project.watched = frozenset(watched)  # the files that hover may be asked about
        self._outcomes: dict[Path, Recorded[Outcome]] = {}  # the rules have run on these
        self._traced: Traces = {}  # least recently used first; the rules may not have run on these
        self._answers: dict[str, Recorded[Any]] = dict(earlier._answers) if earlier else {}
        # The answers and outcomes that go to the disk cache once their texts are saved.
        self._unwritten: set[str | Path] = set(earlier._unwritten) if earlier else set()
        self._focus: _Focus = earlier._focus if earlier else _Focus(None, set())
        self._is_hovering = False
        self._unpruned: set[Start] = set()
        self.make_room: Callable[[], object] = lambda: None  # called before an analysis or a trial
        self._scripts: dict[Finding, Path] = {}
        self._underway: set[Hashable] = set()
        self._has_failed = False  # the cause may be temporary, so answers are no longer cached
        self._earlier_outcomes: dict[Path, Recorded[Outcome]] = {}
        self._earlier_traced: Traces = {}
        if earlier is not None:
            traced = {**earlier._earlier_traced, **earlier._traced}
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
            project.record(checkpoint)  # keep an interrupting job's observations out of this result

        project = self.project
        project.checkpoint = apart

    def outcome(self, path: Path) -> Outcome:
        return self._used(self._recorded(path))

    def trace(self, path: Path, setup: Setup = LIKELIEST) -> Trace | None:
        if self._is_hovering:
            self._focus.needed.add((path, setup))
        return self._used(self._traced_outcome(path, setup)).trace

    def later_traces(self, path: Path, is_reached: bool = False) -> Iterator[Trace]:
        """Traces with other configs. Unless `is_reached`, also with varied switches and with no config."""
        first = self.trace(path)
        if first is None or not (first.configs or first.setups):
            return
        others = list(map(Setup, range(1, min(first.setups, HOVER_SETUPS))))
        for setup in others if is_reached else (Setup(0, is_varied=True), *others, NO_CONFIG):
            if trace := self.trace(path, setup):
                yield trace

    def remembered(self, kind: type[T], key: str, work_out: Callable[[], T]) -> T:
        """The result of `work_out`, cached in memory and on disk for as long as what it read is unchanged."""
        asked = f"{kind.__name__} {key}"
        known: Recorded[T] | None = self._renewed(self._answers.get(asked))
        known = known or reuse.recall(self.project, kind, key)
        if known is None:
            known = self._worked_out(work_out)
            if self._has_failed:
                return known.value
            self._unwritten.add(asked)
        if self._is_due(asked, known):
            records.keep(self.project, key, known)
        self._answers.pop(asked, None)
        self._answers[asked] = known
        for oldest in list(self._answers)[:-MAX_KEPT_ANSWERS]:
            del self._answers[oldest]
            self._unwritten.discard(oldest)
        return known.value

    def _worked_out(self, work_out: Callable[[], T]) -> Recorded[T]:
        """Run `work_out`, and make its observations fit for the disk cache.

        Those that hold a syntax tree are dropped. Whether each file is open is added, since a trace records
        more for an open file.
        """
        project = self.project
        known = project.record(work_out)
        plain = {
            asked: answer for asked, answer in known.observations.items() if asked[0] not in ABOUT_TRACES
        }
        plain.update({(_is_watched, path): path in self.watched for path in project.texts_in(plain)})
        return Recorded(known.value, plain)

    def _is_due(self, result: str | Path, known: Recorded[Any]) -> bool:
        """Whether to write it to the disk cache now."""
        is_due = result in self._unwritten and records.is_saved(self.project, known.observations)
        if is_due:
            self._unwritten.remove(result)
        return is_due

    @contextmanager
    def focus_on(self, path: Path) -> Iterator[None]:
        """Keep the traces used in this block, however large, until another file gets the focus."""
        if self._focus.path != path:
            self._focus = _Focus(path, set())
        self._is_hovering = True
        try:
            yield
        finally:
            self._is_hovering = False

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
        known = self._renewed(self._earlier_outcomes.get(path)) or self._still_traced(path, LIKELIEST)
        self._earlier_outcomes.pop(path, None)
        known = known or reuse.recalled(self.project, path)
        known = known or (self._traced_outcome(path) if path in self.watched else self._analysed(path))
        if not known.value.is_complete:
            completion = self.project.record(partial(completed, self.project, known.value))
            first, known = known, Recorded(completion.value, known.observations | completion.observations)
            if self._traced.get((path, LIKELIEST)) is first:
                self._traced[path, LIKELIEST] = known
            self._unwritten.add(path)
        if self._is_due(path, known):
            reuse.keep(self.project, path, known)
        return known

    def _traced_outcome(self, path: Path, setup: Setup = LIKELIEST) -> Recorded[Outcome]:
        if known := self._still_traced(path, setup):
            return known
        with self._making((path, setup)):
            known = self._traced[path, setup] = self._analysed(path, self.watched, setup)
            self._unpruned.add((path, setup))
        return known

    def _still_traced(self, path: Path, setup: Setup) -> Recorded[Outcome] | None:
        start = path, setup
        if start not in self._traced:
            if known := self._renewed(self._earlier_traced.get(start)):
                self._traced.setdefault(start, known)
            self._earlier_traced.pop(start, None)
        if known := self._traced.pop(start, None):
            self._traced[start] = known
        return known

    def release(self) -> None:
        """Drop most of what is kept only to save time. A hover's traces stay."""
        self._shed(is_crowded=True)
        self.project.release_parsed()
        confined_jedi.release_trees()

    def _shed(self, is_crowded: bool = False) -> None:
        """Drop the traces that exceed the memory limits, and keep their findings."""
        held = {**self._earlier_traced, **self._traced}
        own = [(path, setup) for path, setup in held if path in self.watched and setup == LIKELIEST]
        judging = [start for start in held if start[0] in self._underway]
        needed = {*judging, *self._focus.needed, *(() if is_crowded else own[-1:])}
        for path, setup in surplus(held, needed, is_crowded):
            known = self._traced.pop((path, setup), None) or self._earlier_traced.pop((path, setup))
            if setup == LIKELIEST and known.value.is_complete:
                is_current = path in self._outcomes and self._outcomes[path].value is known.value
                outcomes = self._outcomes if is_current else self._earlier_outcomes
                outcomes[path] = Recorded(replace(known.value, trace=None), known.observations)

    def _prune(self) -> None:
        """Free the guards that finished traces no longer use. The rules do too, but may run much later."""
        for known in filter(None, map(self._traced.get, self._unpruned)):
            if (trace := known.value.trace) and trace.logic.is_large and not known.value.is_judged:
                trace.logic.prune()
        self._unpruned.clear()

    def _renewed(self, known: Recorded[T] | None) -> Recorded[T] | None:
        """The earlier result, if still valid. It takes this state's answers, so no text is held twice."""
        if known is None or not self.project.agrees_with(known.observations):
            return None
        return Recorded(
            known.value, {asked: self.project.observe_unrecorded(asked) for asked in known.observations}
        )

    def _analysed(
        self, path: Path, watched: frozenset[Path] = frozenset(), setup: Setup = LIKELIEST
    ) -> Recorded[Outcome]:
        self.checkpoint()  # freeing memory takes a while, so let urgent work go first
        self._shed()
        if not self._is_hovering:
            self._prune()
        self.make_room()
        if setup != LIKELIEST:
            return self.project.record(partial(analyse_with, self.project, path, setup, watched))
        self._unwritten.add(path)
        return self.project.record(partial(analyse_file, self.project, path, watched))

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
    from gradsight.engine.roots import roots_of  # imported late, as it loads the interpreter

    return roots_of(project, path)


@question
def _nearest_roots(project: Project, path: Path) -> list[Path]:
    return project.observe(_roots, path)[:NEAREST_ROOTS]


@question
def _is_watched(project: Project, path: Path) -> bool:
    return path in project.watched
