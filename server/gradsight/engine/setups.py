"""A script that reads a config is analysed again with each other config, and once with none.

A finding of the analysis with no config holds under any config. Every other finding names its config.
"""

from __future__ import annotations

from dataclasses import fields, replace
from functools import reduce
from operator import or_
from pathlib import Path

from gradsight.diagnostics.findings import Finding
from gradsight.domain.replacements import Replaced
from gradsight.domain.trace import Setup
from gradsight.engine.coverage import Cause, Coverage, Stop
from gradsight.engine.outcomes import Outcome, analyse_file
from gradsight.engine.presumptions import Presumptions
from gradsight.interp.budget import BUDGET
from gradsight.project.files import Project
from gradsight.syntax.text import Position, Span

MAX_STEPS = 250_000  # once the configs of a script have taken this many, no further one is tried
NO_CONFIG = Setup(None)
_ALWAYS_TOLD = (Cause.CONFIG, Cause.INTERNAL_ERROR)
# A smaller budget, since a script with unknown settings tries all its models at once.
_FURTHER = replace(BUDGET, entry=400_000)


def analyse_with(
    project: Project,
    path: Path,
    setup: Setup,
    watched: frozenset[Path] = frozenset(),
    replaced: frozenset[Replaced] = frozenset(),
) -> Outcome:
    """Analyse with a further set-up. Syntax errors and complexity are left to the first analysis to report.

    Where this one falls short, only the statistics say so.
    """
    outcome = analyse_file(project, path, watched, replaced, _FURTHER, setup)
    top = Span(path, Position(1, 1), Position(1, 1))
    refusals = (Stop(top, each.message) for each in outcome.shortfalls if each.cause is Cause.REFUSED)
    outcome.coverage = replace(outcome.coverage, stops=(*outcome.coverage.stops, *refusals))
    outcome.shortfalls = [each for each in outcome.shortfalls if each.cause in _ALWAYS_TOLD]
    return outcome


def completed(project: Project, first: Outcome, replaced: frozenset[Replaced] = frozenset()) -> Outcome:
    """`first`, judged, and with what the other set-ups of its script show.

    That goes into a copy, since `first` may also serve a state in which the other set-ups show more or less.
    """
    first.judged(project.checkpoint)
    if not first.setups:
        return first

    def judged_with(setup: Setup) -> Outcome:
        return analyse_with(project, first.script, setup, replaced=replaced).judged(project.checkpoint)

    outcomes, steps = [first], first.coverage.steps
    for rank in range(1, first.setups):
        if steps < MAX_STEPS:
            outcomes.append(judged_with(Setup(rank)))
            steps += outcomes[-1].coverage.steps
    outcomes.insert(0, judged_with(NO_CONFIG))
    return _merged(first, outcomes)


def _merged(first: Outcome, outcomes: list[Outcome]) -> Outcome:
    shown: dict[tuple[Span, str], tuple[Finding, Outcome]] = {}
    for outcome in outcomes:
        for finding in outcome.findings:
            shown.setdefault((finding.span, finding.rule), (finding, outcome))
    confirmed = {f.span for f, outcome in shown.values() if f.span not in outcome.presumptions.presumed}
    seen = [outcome.presumptions for outcome in outcomes]
    united = Presumptions(
        **{
            field.name: reduce(or_, (getattr(each, field.name) for each in seen))
            for field in fields(Presumptions)
        }
    )
    return replace(
        first,
        presumptions=replace(united, presumed=united.presumed - confirmed),
        findings=[finding for finding, _ in shown.values()],
        calls=list(dict.fromkeys(call for outcome in outcomes for call in outcome.calls)),
        shortfalls=list(dict.fromkeys(each for outcome in outcomes for each in outcome.shortfalls)),
        lost_writes=set().union(*(outcome.lost_writes for outcome in outcomes)),
        doubts=[doubt for outcome in outcomes for doubt in outcome.doubts],
        unreached=set.intersection(*(outcome.unreached for outcome in outcomes)),
        behaviour=[fact for outcome in outcomes for fact in outcome.behaviour],
        suspects=set().union(*(outcome.suspects for outcome in outcomes)),
        unjudged=set().union(*(outcome.unjudged for outcome in outcomes)),
        coverage=_united_coverage(first.coverage, [outcome.coverage for outcome in outcomes]),
        setups=0,
    )


def _united_coverage(first: Coverage, every: list[Coverage]) -> Coverage:
    """`every` starts with that of the analysis with no config."""
    stops = {stop: stop for stop in first.stops}
    for coverage in every:
        given = (
            "no config"
            if coverage is every[0]
            else " and ".join(coverage.configs_taken) or "a further config"
        )
        for stop in coverage.stops:
            stops.setdefault(stop, replace(stop, reason=f"{stop.reason}, with {given}"))
    taken = dict.fromkeys(name for coverage in every for name in coverage.configs_taken)
    left = dict.fromkeys(name for coverage in every for name in coverage.configs_left if name not in taken)
    return replace(
        first,
        steps=sum(coverage.steps for coverage in every),
        stops=tuple(stops.values()),
        configs_taken=tuple(taken),
        configs_left=tuple(left),
    )
