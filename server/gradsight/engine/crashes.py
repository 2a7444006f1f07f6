"""A script's crashes whose findings lie in other files. Without a word of them, it would pass for clean."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gradsight.diagnostics.findings import Finding, Role
from gradsight.syntax.text import Span

_TELLING = (Role.FAILING_BACKWARD, Role.CALLER, Role.USE, Role.CAUSE)


class Crash(NamedTuple):
    script: Path
    span: Span | None  # in the script: its own backward, or else the next best place
    finding: Finding


def crashes_elsewhere(script: Path, findings: Iterable[Finding]) -> list[Crash]:
    """Of the findings that the script's analysis shows."""
    crashes = []
    for finding in findings:
        raises = finding.severity == "error" or (finding.severity == "warning" and finding.raises)
        if raises and finding.span.path != script:
            own = [related for related in finding.related if related.span.path == script]
            best = min(own, key=lambda related: _TELLING.index(related.role), default=None)
            crashes.append(Crash(script, best.span if best else None, finding))
    return crashes


def told(finding: Finding, place: str) -> str:
    verb = "will" if finding.severity == "error" else "can"
    return f"this {verb} fail because of {place} [{finding.rule}]: {finding.message}"
