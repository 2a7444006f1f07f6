"""What a probe from the editor runs, and what its report comes to. Runs on the worker."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lsprotocol import types

from gradsight.ide.lenses import backward_calls
from gradsight.lsp import trying
from gradsight.lsp.documents import Document
from gradsight.lsp.observed import Probed, Tried
from gradsight.lsp.snapshot import WorkspaceSnapshot
from gradsight.probe.entry import request_for
from gradsight.probe.interpreter import NoInterpreter, find_interpreter
from gradsight.probe.places import line_name
from gradsight.probe.report import Report
from gradsight.probe.request import Lines, Request
from gradsight.probe.result import gravest_first, result_of
from gradsight.probe.trial_results import trials_of
from gradsight.probe.trial_runs import TrialPlan, TrialRuns, plan_trials
from gradsight.syntax.notebooks import is_notebook
from gradsight.syntax.text import UnreadableSource


class Aim(NamedTuple):
    """What the editor asked to have probed."""

    uri: str
    call: str
    position: types.Position | None  # of a backward or a finding
    asks: bool  # ask which script to run, even if one was chosen before
    batch: str = ""


class CannotRun(Exception):
    """The message says why, and what to try."""

    def __init__(self, message: str, setting: str = "") -> None:
        super().__init__(message)
        self.setting = setting  # the editor's setting that the message is about


class Marked(NamedTuple):
    """The line of a run's gravest finding."""

    name: str
    location: types.Location


class Plan(NamedTuple):
    request: Request
    script: Path
    texts: dict[Path, str]  # as they were at the start


def lines_at(snapshot: WorkspaceSnapshot, document: Document, aim: Aim) -> tuple[Lines | None, Lines | None]:
    """The line that was named, and the backward on it."""
    if aim.position is None or not any(buffer.uri == aim.uri for buffer in document.python_buffers):
        return None, None
    analysis, convert = snapshot.view(document)
    line = convert.from_client(document, aim.uri, aim.position).line
    at = Lines(document.path, line, line)
    calls = map(Lines.of, reversed(backward_calls(analysis, document.path)))
    until = next(filter(at.overlaps, calls), None)
    return until or at, until


def plan_for(
    snapshot: WorkspaceSnapshot, document: Document, script: Path, call: str, until: Lines | None
) -> Plan:
    analysis, settings = snapshot.view(document).analysis, snapshot.settings(document.path)
    project = analysis.project
    if script not in snapshot.documents and not os.path.isfile(script):
        raise CannotRun(f"The setting gradsight.probe.entry names {script}, which is no file.", "probe.entry")
    # Run a notebook from its own folder, as Jupyter does, and a script from the project's root.
    wanted = script.parent if document.is_notebook or is_notebook(script) else project.root
    # Not every folder exists: that of an untitled buffer is made up.
    folder = next(folder for folder in (wanted, *wanted.parents) if os.path.isdir(folder))
    try:
        python = find_interpreter(str(project.interpreter or ""), folder, script.parent)
    except NoInterpreter as error:
        cause = f"There is no Python to run it with: {error}."
        raise CannotRun(f"{cause} Choose one in the setting gradsight.interpreter.", "interpreter") from None
    try:
        request = request_for(analysis, script, settings, python, folder, call or None)
    except UnreadableSource as error:
        raise CannotRun(f"{script.name} cannot be run: {error}.") from None
    request = replace(request, until=until, is_from_editor=True)
    return Plan(request, script, _texts(snapshot, document, analysis.read(script)))


def _texts(snapshot: WorkspaceSnapshot, document: Document, paths: set[Path]) -> dict[Path, str]:
    project, texts = snapshot.view(document).analysis.project, {}
    for path in paths:
        with suppress(UnreadableSource):
            texts[path] = project.text(path)
    return texts


def read(snapshot: WorkspaceSnapshot, document: Document, plan: Plan, report: Report) -> Probed:
    result = result_of(report, snapshot.view(document).analysis, snapshot.settings)
    entry = snapshot.settings(document.path).probe.entry
    if result.setting == "probe.args" and entry not in (None, plan.script):
        result.notes.append(f"Those arguments go only to the script in gradsight.probe.entry, {entry}.")
    places = {observed.finding.span.path for observed in result.findings}
    texts = plan.texts | _texts(snapshot, document, {*result.files, *places})
    request = plan.request
    return Probed(texts, result, document, plan.script, request.folder, request.call or "", request.until)


def calls_as_json(snapshot: WorkspaceSnapshot, probed: Probed) -> list[dict[str, object]]:
    convert = snapshot.view(probed.document).convert
    places = ((convert.location(span), status) for span, status in probed.result.coverage.calls)
    return [{"uri": place.uri, "line": place.range.start.line, "status": status} for place, status in places]


def marked_by(snapshot: WorkspaceSnapshot, probed: Probed) -> Marked | None:
    analysis, convert = snapshot.view(probed.document)
    if not (grave := gravest_first(probed.result.findings)):
        return None
    span = grave[0].finding.span
    return Marked(line_name(analysis.project, span.path, span.start.line), convert.location(span))


def plan_trials_of(
    snapshot: WorkspaceSnapshot, choice: trying.Choice, probed: Probed, report: Report
) -> TrialPlan:
    analysis = snapshot.view(probed.document).analysis
    return plan_trials(report, trying.subjects_for(choice, probed.result, analysis), analysis.project)


def read_trials(snapshot: WorkspaceSnapshot, probed: Probed, plan: TrialPlan, runs: TrialRuns) -> Tried:
    trials = trials_of(plan, runs, snapshot.view(probed.document).analysis.project)
    ran = {path for run in (runs.reference, *runs.trials.values()) if run for path in run.line_numbers}
    edited = {edit.span.path for edits in trials for edit in edits}
    return Tried({**_texts(snapshot, probed.document, ran | edited), **probed.texts}, trials)
