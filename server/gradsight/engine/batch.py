"""Checking many files on all cores. Each task stands alone, so the number of workers changes no result."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gradsight.diagnostics.findings import Finding, Fix, distinct
from gradsight.engine.analysis import CALLER_LEVELS, Analysis, roots_of
from gradsight.engine.outcomes import NOT_CHECKED
from gradsight.engine.verification import Verifier
from gradsight.engine.workers import Workers, cores
from gradsight.project.files import Project
from gradsight.syntax.text import Span, UnreadableSource

FILES_PER_WORKER = 8  # for fewer, starting one does not pay
MAX_WORKERS = 32

Progress = Callable[[int, int], None]  # the files done, and their total


@dataclass
class Checked:
    findings: list[Finding] = field(default_factory=list)
    fixes: dict[Finding, list[Fix]] = field(default_factory=dict)  # the preferred one first
    problems: dict[Path, str] = field(default_factory=dict)  # why a file was not checked, or not in full
    scripts: dict[Finding, Path] = field(default_factory=dict)  # whose analysis showed each finding


class _FileResult(NamedTuple):
    findings: list[Finding]
    problem: str
    callers: list[Path]


class _Fixable(NamedTuple):
    script: Path
    findings: tuple[tuple[Span, str], ...]  # each by its place and rule


def check_files(
    project: Project,
    paths: Iterable[Path],
    on_progress: Progress = lambda done, total: None,
    wants_fixes: Callable[[Finding], bool] = lambda finding: True,
    workers: int | None = None,
) -> Checked:
    """The findings of `Analysis.findings`, each with its verified fixes."""
    wanted = dict.fromkeys(paths)
    workers = workers or min(cores(), MAX_WORKERS, len(wanted) // FILES_PER_WORKER)
    with closing(Workers(project, workers)) as pool:
        outcomes = _analyse_all(pool, list(wanted), on_progress)
        roots = {root for path in wanted for root in roots_of(path, lambda root: outcomes[root].callers)}
        scripts = {finding: root for root in sorted(roots) for finding in outcomes[root].findings}
        findings = distinct(finding for finding in scripts if finding.span.path in wanted)
        fixes: dict[Finding, list[Fix]] = {finding: [] for finding in findings}
        by_script: dict[Path, list[Finding]] = {}
        for finding in findings:
            if finding.proposals and wants_fixes(finding):
                by_script.setdefault(scripts[finding], []).append(finding)
        tasks = [_Fixable(script, tuple((f.span, f.rule) for f in own)) for script, own in by_script.items()]
        for task, found in pool.each(_verify, tasks, dict[tuple[Span, str], list[Fix]]()):
            fixes.update((f, found.get((f.span, f.rule), [])) for f in by_script[task.script])
    problems = {path: outcomes[path].problem for path in wanted if outcomes[path].problem}
    return Checked(findings, fixes, problems, scripts)


def _analyse_all(pool: Workers, paths: list[Path], on_progress: Progress) -> dict[Path, _FileResult]:
    crashed = _FileResult([], f"{NOT_CHECKED}: the process that analysed it ended, perhaps out of memory", [])
    outcomes: dict[Path, _FileResult] = {}
    for path, outcome in pool.each(_analyse, paths, crashed):
        outcomes[path] = outcome
        on_progress(len(outcomes), len(paths))
    for _ in range(CALLER_LEVELS):
        callers = {caller for outcome in outcomes.values() for caller in outcome.callers}
        outcomes.update(pool.each(_analyse, sorted(callers - outcomes.keys()), crashed))
    return outcomes


def _analyse(analysis: Analysis, path: Path) -> _FileResult:
    with suppress(UnreadableSource):
        analysis.project.file(path)
        gc.freeze()  # a tree has no cycles, and searching it for them takes longer than parsing did
    outcome = analysis.outcome(path)
    return _FileResult(outcome.findings, outcome.problem, analysis.callers(path))


def _verify(analysis: Analysis, task: _Fixable) -> dict[tuple[Span, str], list[Fix]]:
    # Some are gone if the file has changed since another worker read it.
    wanted = set(task.findings)
    findings = [f for f in analysis.outcome(task.script).findings if (f.span, f.rule) in wanted]
    return {(f.span, f.rule): fixes for f, fixes in Verifier(analysis, task.script).fixes(findings).items()}
