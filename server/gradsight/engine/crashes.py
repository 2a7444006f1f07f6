"""A script's crashes whose findings lie in other files. Unless these are told, the script looks clean."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gradsight.diagnostics.findings import Finding, Role
from gradsight.domain.trace import Event, Trace
from gradsight.syntax.text import Span


class Crash(NamedTuple):
    script: Path
    span: Span | None  # in the script: its own backward, or else its call, or the next best place
    finding: Finding


class ScriptCall(NamedTuple):
    """The last place in the script on the way to a finding in another file."""

    finding: Span
    span: Span


def calls_to(script: Path, findings: Iterable[Finding], trace: Trace) -> list[ScriptCall]:
    sought: dict[tuple[Path, int], list[Span]] = {}
    for finding in findings:
        if finding.span.path != script:
            raising = failing_backwards(finding) or [finding.span]
            sought.setdefault((raising[0].path, raising[0].start.line), []).append(finding.span)
    calls: list[ScriptCall] = []
    for event in trace.all(Event) if sought else ():
        at = event.at
        if (line := (at.site.file.path, at.site.span.start.line)) in sought:
            way = (at.entry.function, *at.callers)
            if own := next((site for site in reversed(way) if site and site.file.path == script), None):
                calls += [ScriptCall(span, own.span) for span in sought.pop(line)]
    return calls


def crashes_elsewhere(script: Path, findings: Iterable[Finding], calls: Iterable[ScriptCall]) -> list[Crash]:
    """Those of the script's findings that can raise and lie in other files."""
    crashes, called_at = [], dict(calls)
    for finding in findings:
        raises = finding.severity == "error" or (finding.severity == "warning" and finding.raises)
        if raises and finding.span.path != script:
            backwards = failing_backwards(finding)
            places = (*backwards, called_at.get(finding.span), *(each.span for each in finding.related))
            own = next((span for span in places if span and span.path == script), None)
            crashes.append(Crash(script, own, finding))
    return crashes


def failing_backwards(finding: Finding) -> list[Span]:
    return [related.span for related in finding.related if related.role is Role.FAILING_BACKWARD]


def told(finding: Finding, place: str) -> str:
    verb = "will" if finding.severity == "error" else "can"
    return f"this {verb} fail because of {place} [{finding.rule}]: {finding.distant_message}"
