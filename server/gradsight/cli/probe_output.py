"""A probe's result, for people and as JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from gradsight.cli import text_output
from gradsight.cli.flow import locator, print_trees
from gradsight.cli.machine_output import finding_as_json
from gradsight.cli.reports import ShownFinding, place_in, shown
from gradsight.cli.terminal import Terminal
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.flow.as_json import flows_as_json
from gradsight.flow.model import Flow
from gradsight.probe import report as runs
from gradsight.probe.batch_offer import as_flag
from gradsight.probe.result import ObservedLoss, Result
from gradsight.probe.trial_results import Trial
from gradsight.probe.trial_runs import Edits
from gradsight.project.files import Project
from gradsight.syntax.text import Span

MAX_GROUPS = 12  # groups shown for one backward
_STYLES = {"passed": "good", "failed": "error", "inconclusive": "warning"}


class Tried(NamedTuple):
    """What --try-fixes adds."""

    trials: Mapping[Edits, Trial] = {}
    static_fixes: Mapping[Finding, list[Fix]] = {}  # of findings that the run did not confirm


def _static_reports(result: Result, tried: Tried, project: Project) -> list[tuple[ShownFinding, str]]:
    return [
        (ShownFinding(finding, severity, tried.static_fixes.get(finding, []), project), status)
        for finding, severity, status in result.static
    ]


def _reports(result: Result, project: Project) -> list[ShownFinding]:
    return [ShownFinding(seen.finding, seen.severity, seen.fixes, project) for seen in result.findings]


def as_json(result: Result, run: runs.Report | None, tried: Tried, project: Project) -> dict[str, object]:
    return {
        "verdict": result.verdict,
        "reason": result.reason,
        "script": result.coverage.script and shown(result.coverage.script),
        "backwards": [
            {**_place_as_json(span, project), "status": status} for span, status in result.coverage.calls
        ],
        "device": result.device or None,
        "findings": [finding_as_json(report, tried.trials) for report in _reports(result, project)],
        "losses": [_loss_as_json(loss, project) for loss in result.losses],
        "flow": flows_as_json(result.flow, locator(project)),
        "static_findings": [
            {**finding_as_json(report, tried.trials), "status": status}
            for report, status in _static_reports(result, tried, project)
        ],
        "simulated_replicas": result.simulated_replicas,
        "backward_calls": run.backwards if run else 0,
        "optimizer_steps": run.steps if run else 0,
        "python": run and str(run.request.python),
        "notes": result.notes,
        "batch": run and run.request.batch,
        "suggested_batch": result.suggested_batch,
    }


def _place_as_json(joined: Span, project: Project) -> dict[str, object]:
    span, cell = place_in(project, joined)
    return {
        "path": shown(span.path),
        **({} if cell is None else {"cell": cell}),
        "line": span.start.line,
        "column": span.start.column,
    }


def _loss_as_json(loss: ObservedLoss, project: Project) -> dict[str, object]:
    return {
        **_place_as_json(loss.span, project),
        "name": loss.name,
        "shape": loss.shape,
        "value": loss.value if math.isfinite(loss.value) else str(loss.value),  # JSON has no NaN
        "reduction": loss.reduction,
        "requires_grad": loss.requires_grad,
        "backward": loss.is_backward,
    }


def _shortened(flow: Flow) -> Flow:
    """A briefer flow for the terminal: fewer groups, no optimizers, and no shares for a single term."""
    first = sorted(flow.groups, key=lambda group: not group.terms)[:MAX_GROUPS]
    groups = (replace(group, links=()) if len(flow.terms) == 1 else group for group in first)
    return replace(flow, groups=tuple(groups), optimizers=())


def print_full(terminal: Terminal, result: Result, tried: Tried, project: Project) -> None:
    for report in _reports(result, project):
        text_output.print_full(terminal, report, tried.trials)
    for report, status in _static_reports(result, tried, project):
        if report.fixes:
            terminal.print((f"From the analysis, and {status} by this run:", "bold"))
            text_output.print_full(terminal, report, tried.trials)
    losses = [
        (loss.span, f"{'backward of ' * loss.is_backward}{loss.name}: {loss.summary}")
        for loss in result.losses
    ]
    static = [(finding.span, f"{finding.rule}: {status}") for finding, _, status in result.static]
    for heading, rows in (("Losses observed", losses), ("Findings of the analysis", static)):
        if rows:
            terminal.print((heading, "bold"))
            for span, text in rows:
                terminal.print("  ", (f"{place_in(project, span)}:", "margin"), f" {text}")
            terminal.print()
    if result.flow:
        terminal.print(("Flow of the first backward at each place", "bold"))
        print_trees(terminal, map(_shortened, result.flow), project)
        if more := sum(max(len(flow.groups) - MAX_GROUPS, 0) for flow in result.flow):
            terminal.print((f"… and {more} more groups of parameters, which the JSON lists.", "dim"))
        terminal.print()
    for text in result.notes:
        terminal.paragraph(("note: ", "hint"), text)
    where = f" on {result.device}" if result.device else ""
    flag = as_flag(result.suggested_batch) if result.suggested_batch else ""
    reason = result.reason.removesuffix(f" {flag}")
    told = f"{result.coverage.summary} {reason}" if flag else f"{reason} {result.coverage.summary}"
    if result.verdict == "passed" and any(call.status == "not run" for call in result.coverage.calls):
        told += " To run on to one of those, add --until FILE:LINE."
    terminal.paragraph((f"{result.verdict.capitalize()}{where}: ", _STYLES[result.verdict]), told)
    if flag:  # never wrapped, so that it can be copied
        terminal.print("  ", (flag, "bold"))
