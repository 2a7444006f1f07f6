"""Trying a finding's fixes for the editor: which ones, and what to say of them. Runs on the worker."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from lsprotocol import types

from gradsight.diagnostics.findings import Finding, Fix
from gradsight.engine.analysis import Analysis
from gradsight.lsp.documents import Document
from gradsight.lsp.observed import Probed
from gradsight.lsp.snapshot import Source, WorkspaceSnapshot
from gradsight.probe.request import Lines
from gradsight.probe.result import Result
from gradsight.probe.trial_results import Trial, limit_note
from gradsight.probe.trial_runs import Edits, Subject, TrialPlan, subjects_of


class Wish(NamedTuple):
    """What the editor asked to try. Without a position: every fix that the probe lists."""

    uri: str
    position: types.Position | None
    rule: str


class Choice(NamedTuple):
    """The findings that a wish means, and the probe that can show them."""

    fixes: dict[Finding, list[Fix]]
    document: Document
    origin: Path  # the file whose analysis or run showed them
    call: str
    at: Lines | None = None  # of the first finding
    observed_by: Probed | None = None  # the run to repeat, if one showed them


def choice_of(
    snapshot: WorkspaceSnapshot, document: Document, wish: Wish, sources: Iterable[Source]
) -> Choice | None:
    """None if no finding with a fix is there."""
    if wish.position is None:
        return Choice({}, document, document.path, "")
    if not any(buffer.uri == wish.uri for buffer in document.python_buffers):
        return None
    at = snapshot.view(document).convert.from_client(document, wish.uri, wish.position)
    on_line = [
        shown
        for shown in snapshot.shown_in(document.path, sources)
        if wish.rule in ("", shown.finding.rule)
        and shown.finding.span.start.line <= at.line <= shown.finding.span.end.line
        and snapshot.fixes(shown)
    ]
    chosen = [shown for shown in on_line if shown.finding.span.start == at] or on_line
    if not chosen:
        return None
    fixes, first = {shown.finding: snapshot.fixes(shown) for shown in chosen}, chosen[0]
    if first.observed_fixes is not None and snapshot.probed is not None:
        probed = snapshot.probed
        return Choice(fixes, probed.document, probed.script, probed.call, observed_by=probed)
    origin = first.view.analysis.script_of(first.finding)
    return Choice(fixes, snapshot.documents.get(origin, document), origin, "", Lines.of(first.finding.span))


def subjects_for(choice: Choice, result: Result, analysis: Analysis) -> list[Subject]:
    """The chosen findings with their fixes, and the rest without: one may explain a failed trial."""
    if not choice.fixes:
        return subjects_of(result, analysis)
    observed = {(seen.finding.span, seen.finding.rule): seen for seen in result.findings}
    statuses = {(finding.span, finding.rule): status for finding, _, status in result.static}
    subjects = []
    for finding, fixes in choice.fixes.items():
        key = finding.span, finding.rule
        if seen := observed.pop(key, None):  # its fixes are the ones that the editor offers from now on
            subjects.append(Subject(seen.finding, seen.fixes, "confirmed"))
        else:
            subjects.append(Subject(finding, fixes, statuses.get(key, "not reached")))
    subjects += [Subject(seen.finding, [], "confirmed") for seen in observed.values()]
    listed = {(subject.finding.span, subject.finding.rule) for subject in subjects}
    return subjects + [
        Subject(f, [], status) for f, _, status in result.static if (f.span, f.rule) not in listed
    ]


def as_json(plan: TrialPlan, trials: Mapping[Edits, Trial]) -> list[dict[str, object]]:
    return [
        {"rule": subject.finding.rule, "title": fix.title, "trial": trials[fix.edits].as_json()}
        for subject in plan.subjects
        for fix in subject.fixes
    ]


def told(plan: TrialPlan, trials: Mapping[Edits, Trial]) -> str:
    """A line for each fix. An editor may run the lines together, so they are numbered."""
    fixes = {fix.edits: fix for subject in plan.subjects for fix in subject.fixes}
    lines = [f"({n}) {fix.title}. {trials[fix.edits].reason}" for n, fix in enumerate(fixes.values(), 1)]
    return "\n".join([*lines, *limit_note(plan)])
