"""Analysing one file as the script, and running the rules on its trace. An error affects only that file."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gradsight.diagnostics.findings import Finding
from gradsight.domain.events import Backward
from gradsight.domain.guards import TooComplex
from gradsight.domain.replacements import Doubt, Replaced
from gradsight.domain.trace import LIKELIEST, Setup, Trace
from gradsight.engine.behaviour import Fact, behaviour_of
from gradsight.engine.coverage import (
    Cause,
    Coverage,
    Shortfall,
    coverage_of,
    not_checked,
    shortfalls_of,
    unjudged,
)
from gradsight.engine.crashes import ScriptCall, calls_to
from gradsight.engine.presumptions import Presumptions, presumptions_of
from gradsight.interp.budget import BUDGET, Budget
from gradsight.interp.stack import with_deep_stack
from gradsight.project.files import Project
from gradsight.syntax.faults import internal_error
from gradsight.syntax.files import SourceFile
from gradsight.syntax.text import Span, UnreadableSource


@dataclass
class Outcome:
    """The outcome of analysing one file as the script."""

    trace: Trace | None = None  # after judging, kept for hover only
    is_watched: bool = False
    script: Path = Path()
    wants_fixes: bool = True
    shortfalls: list[Shortfall] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    lost_writes: set[Span] = field(default_factory=set)
    doubts: list[Doubt] = field(default_factory=list)
    unreached: set[Replaced] = field(default_factory=set)
    type_mixups: int = 0
    setups: int = 0  # how many configs the script has; 0 once their findings are merged in
    # The rest is filled in by `judged`.
    is_judged: bool = False
    findings: list[Finding] = field(default_factory=list)  # in any file
    # The script's calls that lead to findings elsewhere.
    calls: list[ScriptCall] = field(default_factory=list)
    suspects: set[Span] = field(default_factory=set)  # writes that do harm on some runs, reported or not
    presumptions: Presumptions = field(default_factory=Presumptions)
    behaviour: list[Fact] = field(default_factory=list)
    trained: list[Span] = field(default_factory=list)  # the places whose parameters get a gradient
    unjudged: set[str] = field(default_factory=set)  # the rules that hit a bound

    @property
    def is_complete(self) -> bool:
        return self.is_judged and not self.setups

    @property
    def problem(self) -> str:
        return "; ".join(shortfall.message for shortfall in self.shortfalls)

    def take(self, file: SourceFile, trace: Trace) -> None:
        self.trace, self.setups = trace, max(trace.setups, bool(trace.configs))
        self.shortfalls, self.coverage = shortfalls_of(file, trace), coverage_of(file, trace)
        self.lost_writes, self.type_mixups = trace.lost_writes, trace.type_mixups
        self.doubts, self.unreached = trace.doubts, trace.unreached

    def judged(self, checkpoint: Callable[[], None] = lambda: None) -> Outcome:
        """Run the rules, once. This is a separate step because most hovers do not need them."""
        if not self.is_judged and (trace := self.trace) is not None:
            refusal = _refusal_of(lambda: self._judge(trace, checkpoint))
            self.is_judged = True
            self.shortfalls = [refusal] if refusal else self.shortfalls
            if self.is_watched and not refusal:
                trace.logic.prune()
            else:
                trace.dissolve()
                self.trace = None
        return self

    def _judge(self, trace: Trace, checkpoint: Callable[[], None]) -> None:
        # Imported late, since hovers and cached outcomes need no rules.
        from gradsight.rules.catalog import check_all

        self.findings, self.unjudged = check_all(trace, checkpoint, self.wants_fixes), trace.unjudged
        self.calls = calls_to(self.script, self.findings, trace)
        self.shortfalls += map(unjudged, sorted(self.unjudged))
        backwards = trace.all(Backward)
        clashes = (clash for event in backwards for clash in event.overwritten)
        self.suspects = {clash.write.at.site.span for clash in clashes if clash.guard.holds_beside_unsure()}
        self.presumptions, self.behaviour = presumptions_of(trace), behaviour_of(trace)
        self.trained = [site.span for site in {leaf.site for event in backwards for leaf in event.leaves}]


def analyse_file(
    project: Project,
    path: Path,
    watched: frozenset[Path] = frozenset(),
    replaced: frozenset[Replaced] = frozenset(),
    budget: Budget = BUDGET,
    setup: Setup = LIKELIEST,
) -> Outcome:
    """The outcome, which may not be judged yet."""
    # Imported late, since a cached outcome needs neither.
    from gradsight.engine.entries import interpret
    from gradsight.libraries.library import Libraries

    outcome = Outcome(is_watched=bool(watched), script=path, wants_fixes=project.wants_fixes)

    def fill() -> None:
        file = project.file(path)
        trace = interpret(project, Libraries(), file, watched, replaced, budget, setup)
        outcome.take(file, trace)

    if refusal := _refusal_of(fill):
        return Outcome(shortfalls=[refusal])
    # Running the rules frees a large trace's guards. A watched trace skips that, so a hover need not wait.
    is_large = outcome.trace is not None and outcome.trace.logic.is_large
    return outcome.judged(project.checkpoint) if is_large and not watched else outcome


def _refusal_of(work: Callable[[], None]) -> Shortfall | None:
    """Do the work, and say why if it fails."""
    # Collecting midway frees little, and would take half of the time.
    collects = gc.isenabled()
    gc.disable()
    try:
        with_deep_stack(work)
    except UnreadableSource as error:
        return not_checked(Cause.REFUSED, error)
    except (TooComplex, RecursionError):
        return not_checked(Cause.REFUSED, "it is too complex to analyse")
    except MemoryError:
        return not_checked(Cause.REFUSED, "there is not enough memory to analyse it")
    except Exception as error:
        return not_checked(Cause.INTERNAL_ERROR, internal_error(error))
    finally:
        if collects:
            gc.enable()
    return None
