"""Which fixes to try, and the runs for that: the reference, each fix, and the reference again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from gradsight.diagnostics.findings import Finding, Fix
from gradsight.engine.analysis import Analysis
from gradsight.engine.verification import verified_fixes
from gradsight.probe.comparison import compare
from gradsight.probe.report import Report
from gradsight.probe.request import Request
from gradsight.probe.result import Result
from gradsight.probe.static import Status
from gradsight.project.files import Project
from gradsight.syntax.magics import as_script
from gradsight.syntax.notebooks import Notebook, is_notebook
from gradsight.syntax.text import Edit, apply_edits

MAX_TRIALS = 12

Edits = tuple[Edit, ...]
Run = Callable[[Request, str], Report]  # the text says which run it is


class Subject(NamedTuple):
    """A finding whose fixes are to be tried."""

    finding: Finding
    fixes: list[Fix]
    status: Status


class TrialPlan(NamedTuple):
    probe: Report  # the run that the findings are from
    subjects: list[Subject]
    reference: Request
    trials: dict[Edits, Request]
    left_out: list[Edits]  # those beyond MAX_TRIALS


@dataclass
class TrialRuns:
    reference: Report | None = None
    trials: dict[Edits, Report] = field(default_factory=dict)
    repeat: Report | None = None  # a second run of the reference, if some gradients differed


def subjects_of(result: Result, analysis: Analysis) -> list[Subject]:
    """Every finding that the report lists, the errors first."""
    observed = sorted(result.findings, key=lambda seen: seen.severity != "error")
    return [
        *(Subject(seen.finding, seen.fixes, "confirmed") for seen in observed),
        *(
            Subject(finding, verified_fixes(analysis, finding), status)
            for finding, _, status in result.static
            if status != "confirmed"
        ),
    ]


def plan_trials(probe: Report, subjects: list[Subject], project: Project) -> TrialPlan:
    """Each finding's first fix comes before any second one. Call it on the analysis's thread."""
    # After a timeout or a death, each trial would only take as long and end the same way.
    can_run = probe.ending in ("stopped", "finished", "crashed")
    fixes = (subject.fixes for subject in subjects if can_run and subject.status != "not reached")
    wanted = list(dict.fromkeys(fix.edits for fix in chain(*zip_longest(*fixes)) if fix))
    # The reference gets the very texts that the fixes edit, even if a file changes meanwhile.
    edited = {edit.span.path for edit in chain(*wanted)}
    unsaved = {**probe.request.unsaved, **_texts(project, edited, ())}
    base = replace(probe.request, unsaved=unsaved, expects_crash=probe.went_on, trial="fixed")
    trials = {
        edits: replace(
            base,
            unsaved=unsaved | _texts(project, {edit.span.path for edit in edits}, edits),
            until=base.until and base.until.after(edits),
        )
        for edits in wanted[:MAX_TRIALS]
    }
    return TrialPlan(probe, subjects, replace(base, trial="as written"), trials, wanted[MAX_TRIALS:])


def _texts(project: Project, paths: Iterable[Path], edits: Edits) -> dict[Path, str]:
    texts = {
        path: apply_edits(project.text(path), [edit for edit in edits if edit.span.path == path])
        for path in paths
    }
    return {path: as_script(Notebook(text)) if is_notebook(path) else text for path, text in texts.items()}


def run_trials(plan: TrialPlan, run: Run) -> TrialRuns:
    """Run the plan, on any thread: it does not read the project. To cancel, make `run` raise."""
    runs = TrialRuns()
    if not plan.trials:
        return runs
    reference = runs.reference = run(plan.reference, "the maths as written")
    for number, (edits, request) in enumerate(plan.trials.items(), 1):
        runs.trials[edits] = run(request, f"fix {number} of {len(plan.trials)}")
    # Repeat the reference last: if a seed from the clock changed for a trial, it has changed by now too.
    if reference.is_complete and any(
        t.is_complete and compare(reference, t).gradients == "differ" for t in runs.trials.values()
    ):
        runs.repeat = run(plan.reference, "the maths as written, again")
    return runs
