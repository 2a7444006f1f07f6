"""What a run covered: its script, and the backward calls that ran and did not."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from gradsight.diagnostics.findings import Finding
from gradsight.domain.trace import Trace
from gradsight.engine.analysis import Analysis
from gradsight.engine.crashes import failing_backwards
from gradsight.ide.lenses import backward_sites
from gradsight.probe.located import is_backward
from gradsight.probe.places import calling, line_name, site_at
from gradsight.probe.report import Report
from gradsight.probe.request import Lines
from gradsight.project.files import Project
from gradsight.syntax.files import Site
from gradsight.syntax.notebooks import is_notebook
from gradsight.syntax.printing import relative
from gradsight.syntax.text import Span, UnreadableSource

BackwardStatus = Literal["ran", "raised", "not run"]
MAX_NAMED = 6  # calls of each status that the summary names
_VERBS = {"ran": "ran", "raised": "raised", "not run": "did not run"}


class BackwardCall(NamedTuple):
    span: Span  # the call, or the loss that is returned to a framework
    status: BackwardStatus


@dataclass(frozen=True)
class Coverage:
    script: Path | None = None
    summary: str = ""  # this coverage in words
    calls: tuple[BackwardCall, ...] = ()
    # By real path and line, including the lines of callers. Links can give one file several paths.
    statuses: Mapping[tuple[str, int], BackwardStatus] = field(default_factory=dict)

    def status_at(self, lines: Lines) -> BackwardStatus:
        path = os.path.realpath(lines.path)
        seen = {self.statuses.get((path, line)) for line in range(lines.first, lines.last + 1)}
        return "raised" if "raised" in seen else "ran" if "ran" in seen else "not run"


def coverage_of(report: Report, analysis: Analysis, script: Path | None, crashes: list[Finding]) -> Coverage:
    """`crashes` are the run's findings that raised."""
    project, statuses = analysis.project, dict[tuple[str, int], BackwardStatus]()
    for backward in report.backward_calls:
        for place in (*backward.stack, *backward.returns, *backward.inner):
            statuses[os.path.realpath(place.path), place.line] = "raised" if backward.has_raised else "ran"
    known = {site.span for site in _known_calls(report, analysis, script)} if report.device else set()
    # A backward on a non-tensor or a non-scalar fails before the run records it, so take it from the finding.
    for span in known & {span for finding in crashes for span in (finding.span, *failing_backwards(finding))}:
        statuses[os.path.realpath(span.path), span.start.line] = "raised"
    spans = {(span.path, span.start.line): span for span in sorted(known, reverse=True)}
    for site in _calls_that_ran(report, project):
        if not any(Lines.of(span).overlaps(Lines.of(site.span)) for span in spans.values()):
            spans[site.file.path, site.span.start.line] = site.span
    status_at = Coverage(statuses=statuses).status_at
    calls = tuple(BackwardCall(span, status_at(Lines.of(span))) for span in sorted(spans.values()))
    return Coverage(script, _summary(report, project, script, calls), calls, statuses)


def trace_of(analysis: Analysis, script: Path) -> Trace | None:
    """The script's trace. It is analysed again if `analysis` watches no file, and so kept no trace."""
    return analysis.trace(script) or Analysis(analysis.project.with_texts({}), [script]).trace(script)


def _known_calls(report: Report, analysis: Analysis, script: Path | None) -> Iterator[Site]:
    """The backward calls that the analysis reaches, and any plain `.backward()` in the files that ran."""
    project = analysis.project
    if script is not None and (trace := trace_of(analysis, script)):
        yield from (site for site in backward_sites(trace) if not project.is_installed(site.file.path))
    for path in {*report.line_numbers, *filter(None, [script])}:
        try:
            file = project.file(path)
        except UnreadableSource:
            continue
        calls = (node for node in ast.walk(file.tree) if isinstance(node, ast.Call))
        yield from (
            Site(file, call)
            for call in calls
            if calling("manual_backward")(call) or (calling("backward")(call) and not call.args)
        )


def _calls_that_ran(report: Report, project: Project) -> Iterator[Site]:
    for backward in report.backward_calls:
        own = next((site_at(project, place, is_backward) for place in backward.stack), None)
        if own is None or not is_backward(own.node):  # a framework runs it
            own = next((site_at(project, place) for place in reversed(backward.returns)), own)
        yield from filter(None, [own])


def _summary(report: Report, project: Project, script: Path | None, calls: Sequence[BackwardCall]) -> str:
    request = report.request
    name = relative(script, request.folder) if script else request.module
    sentences = [f"Probed: a call in {name}." if request.call else f"Script: {name}."]
    has_raised = any(call.status == "raised" for call in calls)
    for status, verb in _VERBS.items():
        named = [
            place_name(project, span.path, span.start.line, request.folder)
            for span, actual in calls
            if actual == status
        ]
        if status == "ran" and any(not (b.stack or b.has_raised) for b in report.backward_calls):
            named.insert(0, "that of the call's result" if request.call else "a library's own")
        more = f" and {len(named) - MAX_NAMED} more" if len(named) > MAX_NAMED else ""
        if named or (status == "ran" and not has_raised):
            sentences.append(f"Backward calls that {verb}: {', '.join(named[:MAX_NAMED]) or 'none'}{more}.")
    return " ".join(sentences)


def place_name(project: Project, path: Path, line: int, folder: Path) -> str:
    return line_name(project, path, line) if is_notebook(path) else f"{relative(path, folder)}:{line}"
