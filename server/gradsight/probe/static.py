"""What a run says about the findings of the analysis."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Literal

from gradsight.diagnostics.findings import Finding, Premise
from gradsight.engine.analysis import Analysis
from gradsight.engine.crashes import failing_backwards
from gradsight.engine.settings import Settings
from gradsight.engine.suppressions import reported
from gradsight.probe.coverage import Coverage
from gradsight.probe.instructions import Place
from gradsight.probe.places import site_at
from gradsight.probe.report import Report
from gradsight.probe.request import Lines
from gradsight.project.files import Project
from gradsight.rules.catalog import RULES
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import siblings, statement_of
from gradsight.syntax.text import Span

Status = Literal["confirmed", "not reproduced", "not reached"]
_JUMPS = (ast.Return, ast.Raise, ast.Break, ast.Continue)


def lines_of(span: Span) -> set[tuple[Path, int]]:
    return {(span.path, line) for line in range(span.start.line, span.end.line + 1)}


def all_lines(finding: Finding) -> set[tuple[Path, int]]:
    return lines_of(finding.span).union(*(lines_of(related.span) for related in finding.related))


def expects_later_fault(analysis: Analysis, script: Path, settings: Settings) -> bool:
    """Whether the analysis expects a fault that this run could show after its first steps."""
    has_replicas = (settings.probe.replicas or 1) > 1
    return any(
        (finding.raises or _shows_late(finding))
        and (has_replicas or all(c.premise is not Premise.SEVERAL_GPUS for c in finding.conditions))
        for finding, _ in reported(analysis.outcome(script).findings, analysis.project, lambda _: settings)
    )


def _shows_late(finding: Finding) -> bool:
    """Whether the fault shows only late. A rule's milder findings, like an early scheduler step, do not."""
    rule = RULES[finding.rule]
    return rule.shows_late and finding.severity == rule.level


def _needs_config(finding: Finding) -> bool:
    """The run may use another config than the one under which the finding holds."""
    return any(condition.premise is Premise.CONFIG for condition in finding.conditions)


def twin_of(observed: Finding, static: list[Finding]) -> Finding | None:
    """The static finding about the same fault."""
    same_rule = [finding for finding in static if finding.rule == observed.rule]
    at_place = [finding for finding in same_rule if lines_of(finding.span) & lines_of(observed.span)]
    if not at_place and not RULES[observed.rule].shares_links:
        at_place = [
            finding
            for finding in same_rule
            if lines_of(finding.span) & all_lines(observed) or all_lines(finding) & lines_of(observed.span)
        ]
    return min(at_place, key=lambda finding: finding.span != observed.span, default=None)


def status_of(finding: Finding, report: Report, project: Project, coverage: Coverage) -> Status:
    """The status of a static finding for which the run reported no matching fault."""
    if not has_run(finding, report, project):
        return "not reached"
    rule = RULES[finding.rule]
    if (
        (rule.is_confirmed_by_running and not _needs_config(finding))
        or any((rule.name, path, line) in report.evidence for path, line in all_lines(finding))
        or any(kind == rule.confirmed_anywhere_by for kind, _, _ in report.evidence)
    ):
        return "confirmed"
    backwards = [coverage.status_at(Lines.of(span)) for span in failing_backwards(finding)]
    if backwards and set(backwards) == {"not run"}:
        return "not reached"
    # A run that broke off has not shown that the rest would have worked.
    return "not reproduced" if report.is_complete or report.steps > 1 else "not reached"


def has_run(finding: Finding, report: Report, project: Project) -> bool:
    line = finding.span.start.line
    site = site_at(project, Place(finding.span.path, line, line))
    return site is not None and _ran(statement_of(site), report)


def _ran(statement: Site, report: Report) -> bool:
    """Whether the statement ran. Only lines that call torch are recorded; others go by their neighbours."""
    lines = report.line_numbers.get(statement.file.path, set())

    def called_torch(node: ast.stmt) -> bool:
        return any(line in lines for line in range(node.lineno, (node.end_lineno or node.lineno) + 1))

    block = siblings(statement)
    index = block.index(statement.statement) if statement.statement in block else 0
    if any(
        called_torch(node) for node in block[index:] if not isinstance(node, ast.FunctionDef | ast.ClassDef)
    ):
        return True
    for earlier in reversed(block[:index] if report.backwards and report.ending != "crashed" else []):
        if hasattr(earlier, "body") or isinstance(earlier, _JUMPS):
            break
        if called_torch(earlier):
            return isinstance(statement.file.parents[earlier], ast.For | ast.While | ast.If)
    return False
