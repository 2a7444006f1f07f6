"""A fix is offered only if analysing the edited text shows its finding gone, and no new one."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from pathlib import Path

from gradsight.diagnostics.findings import Finding, Fix
from gradsight.engine.analysis import Analysis
from gradsight.engine.outcomes import NOT_CHECKED, analyse_file
from gradsight.syntax.excerpts import Excerpts
from gradsight.syntax.text import Edit, UnreadableSource, apply_edits, line_after

MAX_TRIALS = 16
FEW_FINDINGS = 6

_excerpts = lru_cache(maxsize=1)(Excerpts)


def verified_fixes(analysis: Analysis, finding: Finding, script: Path | None = None) -> list[Fix]:
    """The fixes that work, the preferred one first. `script` is for a finding that only the probe made."""
    script = script or analysis.script_of(finding)
    analysis, finding = _narrowed(analysis, finding, script)
    offered: list[Fix] = []
    for fix in finding.proposals[:MAX_TRIALS]:
        is_covered = fix.group and any(other.group == fix.group for other in offered)
        if not is_covered and _works(analysis, finding, fix, script):
            offered.append(fix)
    return offered


def _narrowed(analysis: Analysis, finding: Finding, script: Path) -> tuple[Analysis, Finding]:
    """The same finding in an excerpt. Trials of the whole file would take the square of its length."""
    edited = [edit.span for fix in finding.proposals for edit in fix.edits]
    if len(analysis.outcome(script).findings) <= FEW_FINDINGS or any(span.path != script for span in edited):
        return analysis, finding
    file = analysis.project.file(script)
    if file.notebook or file.broken_lines:
        return analysis, finding
    excerpt = _excerpts(file).around(span.start.line for span in (finding.span, *edited))
    narrow = Analysis(analysis.project.with_texts({script: excerpt}))
    same = (
        f
        for f in narrow.outcome(script).findings
        if (f.span, f.proposals) == (finding.span, finding.proposals)
    )
    return next(((narrow, other) for other in same if other.rule == finding.rule), (analysis, finding))


def _works(analysis: Analysis, finding: Finding, fix: Fix, script: Path) -> bool:
    project = analysis.project
    paths = {edit.span.path for edit in fix.edits}
    if any(project.is_installed(path) and path != script for path in paths):
        return False
    texts = {
        path: apply_edits(project.text(path), [e for e in fix.edits if e.span.path == path]) for path in paths
    }
    trial = project.with_texts(texts)
    try:
        # A broken line may hide what the fix would break, and must not be one that it edits.
        for path in paths:
            broken = project.file(path).broken_lines
            if len(trial.file(path).broken_lines) != len(broken) or any(
                e.span.start.line in broken for e in fix.edits
            ):
                return False
    except UnreadableSource:
        return False
    before, after = analysis.outcome(script), analyse_file(trial, script, replaced=fix.replaced).judged()
    if after.lost_write or after.type_mixups > before.type_mixups or after.problem.startswith(NOT_CHECKED):
        return False
    if finding.rule in after.unjudged:
        return False
    if after.trained < before.trained and fix.cuts_graph:
        return False  # the cut stopped something from training
    suspects = {(span.path, line_after(fix.edits, span.path, span.start)) for span in before.suspects}
    if any((span.path, span.start.line) not in suspects for span in after.suspects):
        return False
    allowed = Counter(_place(other, fix.edits) for other in before.findings if other is not finding)
    # A hint that the fix brings to light is no reason to withhold it.
    left = Counter(
        _place(other) for other in after.findings if other.severity != "hint" or other.rule == finding.rule
    )
    return not left - allowed


def _place(finding: Finding, edits: tuple[Edit, ...] = ()) -> tuple[str, Path, int]:
    return finding.rule, finding.span.path, line_after(edits, finding.span.path, finding.span.start)
