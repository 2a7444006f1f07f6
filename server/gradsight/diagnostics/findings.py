"""What a rule reports."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradsight.interp.state import Replaced
from gradsight.syntax.files import Site
from gradsight.syntax.text import Edit, Span

Severity = Literal["error", "warning", "hint"]
_GRAVITY = ("hint", "warning", "error")


class Related(NamedTuple):
    span: Span
    message: str


@dataclass(frozen=True)
class Fix:
    """A rule proposes it, and it is offered only once the edited text has been analysed."""

    title: str
    edits: tuple[Edit, ...]
    safe: bool = False
    replaced: frozenset[Replaced] = frozenset()  # writes that it takes away, whose effect must not be missed
    group: str = ""  # of the fixes in one group, only the first that works is offered


@dataclass(eq=False)
class Finding:
    rule: str
    severity: Severity
    message: str
    span: Span
    related: list[Related] = field(default_factory=list)
    proposals: list[Fix] = field(default_factory=list)

    def link(self, site: Site | None, message: str) -> Finding:
        if site is not None and site.span != self.span and Related(site.span, message) not in self.related:
            self.related.append(Related(site.span, message))
        return self

    def propose(self, *fixes: Fix | None) -> Finding:
        self.proposals += [fix for fix in fixes if fix is not None and fix.edits]
        return self


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each rule and place, the gravest, in the order of the text."""
    best: dict[tuple[Span, str], Finding] = {}
    for finding in findings:
        known = best.setdefault((finding.span, finding.rule), finding)
        if _GRAVITY.index(finding.severity) > _GRAVITY.index(known.severity):
            best[finding.span, finding.rule] = finding
    return [best[key] for key in sorted(best)]
