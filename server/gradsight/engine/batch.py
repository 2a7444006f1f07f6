"""Checking many files on all cores. Each task stands alone, so the number of workers changes no result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gradsight.diagnostics.findings import Finding, Fix, distinct
from gradsight.engine.analysis import Analysis
from gradsight.engine.coverage import Cause, Coverage, Shortfall, not_checked
from gradsight.engine.crashes import Crash, ScriptCall, crashes_elsewhere
from gradsight.engine.presumptions import Presumptions
from gradsight.engine.verification import Verifier
from gradsight.engine.workers import Workers, cores
from gradsight.project import tally
from gradsight.project.files import Project
from gradsight.syntax.faults import internal_error
from gradsight.syntax.text import Span

FILES_PER_WORKER = 8  # with fewer, starting a worker costs more than it saves
MAX_WORKERS = 32

Progress = Callable[[int, int], None]  # the files done, and their total


class FileResult(NamedTuple):
    """The result of analysing one file as the script."""

    findings: list[Finding]  # in any file
    shortfalls: list[Shortfall]
    coverage: Coverage = Coverage()
    is_recalled: bool = False  # from the disk cache
    calls: Sequence[ScriptCall] = ()
    presumptions: Presumptions = Presumptions()


_CRASHED = FileResult(
    [], [not_checked(Cause.REFUSED, "the process that analysed it ended, perhaps out of memory")]
)


@dataclass
class Checked:
    findings: list[Finding]
    fixes: dict[Finding, list[Fix]]  # the preferred one first
    scripts: dict[Finding, Path]  # whose analysis showed each finding
    results: dict[Path, FileResult]  # of the given files, and then of their other roots
    crashes: list[Crash]  # of the given files, with findings in files that were not given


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
    with closing(Workers(project, workers or _workers_for(len(wanted)))) as pool:
        results = dict.fromkeys(wanted, _CRASHED)
        roots: dict[Path, list[Path]] = {path: [] for path in wanted}  # in an order that no worker decides
        analysed = pool.each(_with_roots, _largest_first(wanted), (_CRASHED, list[Path]()))
        for done, (path, both) in enumerate(analysed, 1):
            results[path], roots[path] = both
            on_progress(done, len(wanted))
        others = sorted({root for found in roots.values() for root in found} - wanted.keys())
        pool.grow_to(workers or _workers_for(len(others)))  # one file may have hundreds
        results.update(dict.fromkeys(others, _CRASHED))
        for done, (path, result) in enumerate(
            pool.each(_analyse, _largest_first(others), _CRASHED), len(wanted) + 1
        ):
            results[path] = result
            on_progress(done, len(results))
        scripts = _scripts(results, roots)
        findings = distinct(scripts)
        by_script: dict[Path, list[Finding]] = {}
        for finding in findings:
            if finding.proposals and wants_fixes(finding):
                by_script.setdefault(scripts[finding], []).append(finding)
        fixes: dict[Finding, list[Fix]] = {finding: [] for finding in findings}
        tasks = [_Fixable(script, tuple((f.span, f.rule) for f in own)) for script, own in by_script.items()]
        for task, found in pool.each(_verify, tasks, dict[tuple[Span, str], list[Fix]]()):
            fixes.update((f, found.get((f.span, f.rule), [])) for f in by_script[task.script])
    crashes = [
        crash
        for path in wanted
        for crash in crashes_elsewhere(path, results[path].findings, results[path].calls)
        if crash.finding.span.path not in wanted
    ]
    return Checked(findings, fixes, scripts, results, crashes)


def _workers_for(files: int) -> int:
    return min(cores(), MAX_WORKERS, files // FILES_PER_WORKER)


def _largest_first(paths: Iterable[Path]) -> list[Path]:
    """Sort by size, so that no worker starts a long file when the others are about to finish."""

    def size(path: Path) -> int:
        try:
            return path.stat().st_size
        except OSError:
            return 0

    return sorted(paths, key=size, reverse=True)


def _scripts(results: dict[Path, FileResult], roots: dict[Path, list[Path]]) -> dict[Finding, Path]:
    """What the roots of each file show in that file. Of equal findings, the nearest root's comes first."""
    shown: dict[Path, dict[Path, list[Finding]]] = {path: {} for path in roots}
    for root, result in results.items():
        for finding in result.findings:
            if finding.span.path in shown:
                shown[finding.span.path].setdefault(root, []).append(finding)
    return {
        finding: root
        for path, own in roots.items()
        for root in own
        for finding in shown[path].get(root, ())
        if not results[root].presumptions.is_refuted(finding, (results[other].presumptions for other in own))
    }


def _with_roots(analysis: Analysis, path: Path) -> tuple[FileResult, list[Path]]:
    result = _analyse(analysis, path)
    try:
        return result, analysis.all_roots(path)
    except Exception as error:
        failed = not_checked(Cause.INTERNAL_ERROR, internal_error(error))
        return result._replace(shortfalls=[*result.shortfalls, failed]), [path]


def _analyse(analysis: Analysis, path: Path) -> FileResult:
    outcome = analysis.outcome(path)
    return FileResult(
        outcome.findings,
        outcome.shortfalls,
        outcome.coverage,
        path in tally.current().recalled,
        outcome.calls,
        outcome.presumptions,
    )


def _verify(analysis: Analysis, task: _Fixable) -> dict[tuple[Span, str], list[Fix]]:
    # Some findings may be gone, if the file has changed since another worker read it.
    wanted = set(task.findings)
    findings = [f for f in analysis.outcome(task.script).findings if (f.span, f.rule) in wanted]
    return {(f.span, f.rule): fixes for f, fixes in Verifier(analysis, task.script).fixes(findings).items()}
