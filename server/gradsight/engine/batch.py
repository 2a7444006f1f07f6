"""Checking many files on all cores. Each task stands alone, so the number of workers changes no result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gradsight.diagnostics.findings import Finding, Fix, distinct
from gradsight.engine import reuse
from gradsight.engine.analysis import Analysis
from gradsight.engine.coverage import Cause, Coverage, Shortfall, not_checked
from gradsight.engine.crashes import Crash, ScriptCall, crashes_elsewhere
from gradsight.engine.outcomes import Outcome
from gradsight.engine.presumptions import Presumptions
from gradsight.engine.roots import roots_of_each
from gradsight.engine.verification import Verifier
from gradsight.engine.workers import Workers, cores
from gradsight.project import tally
from gradsight.project.files import Project
from gradsight.project.listings import possible_roots
from gradsight.syntax.faults import internal_error
from gradsight.syntax.text import Span

# With less work than either, starting a worker costs more than it saves.
FILES_PER_WORKER = 8
BYTES_PER_WORKER = 150_000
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


_ENDED = not_checked(Cause.REFUSED, "the process that analysed it ended, perhaps out of memory")
_CRASHED = FileResult([], [_ENDED])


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
    results: dict[Path, FileResult] = {}
    with closing(Workers(project)) as pool:

        def analyse(paths: Iterable[Path]) -> None:
            done = len(results)
            results.update(dict.fromkeys(paths, _CRASHED))  # keeps the order independent of the workers
            for path, result in _each_result(project, pool, list(results)[done:], workers):
                results[path] = result
                on_progress(done := done + 1, len(results))

        analyse(wanted)
        roots = _roots(project, pool, results)
        analyse(sorted({root for found in roots.values() for root in found} - wanted.keys()))
        scripts = _scripts(results, roots)
        findings = distinct(scripts)
        by_script: dict[Path, list[Finding]] = {}
        for finding in findings:
            if finding.proposals and wants_fixes(finding):
                by_script.setdefault(scripts[finding], []).append(finding)
        fixes: dict[Finding, list[Fix]] = {finding: [] for finding in findings}
        tasks = [_Fixable(script, tuple((f.span, f.rule) for f in own)) for script, own in by_script.items()]
        pool.grow_to(workers or _workers_for(by_script))
        for task, found in pool.each(_verify, tasks, dict[tuple[Span, str], list[Fix]]()):
            fixes.update((f, found.get((f.span, f.rule), [])) for f in by_script[task.script])
    crashes = [
        crash
        for path in wanted
        for crash in crashes_elsewhere(path, results[path].findings, results[path].calls)
        if crash.finding.span.path not in wanted
    ]
    return Checked(findings, fixes, scripts, results, crashes)


def _each_result(
    project: Project, pool: Workers, paths: list[Path], workers: int | None
) -> Iterator[tuple[Path, FileResult]]:
    """Each file's result. This process reads all the cached ones, since they share most validity checks."""
    left: list[Path] = []
    for path in paths:
        if known := reuse.recalled(project, path):
            yield path, _result_of(known.value, is_recalled=True)
        else:
            left.append(path)
    pool.grow_to(workers or _workers_for(left))
    left.sort(key=_size, reverse=True)  # so that no worker starts a long file as the others finish
    pool.share_indexes(left)
    yield from pool.each(_analyse, left, _CRASHED)


def _roots(project: Project, pool: Workers, results: dict[Path, FileResult]) -> dict[Path, list[Path]]:
    """The roots of each analysed file. The search is skipped where it cannot change the findings."""
    roots = {path: [path] for path in results}
    sought = tuple(results)
    if possible_roots(project) <= results.keys():
        disputed = {
            finding.span.path
            for script, result in results.items()
            for finding in result.findings
            if finding.span.path != script or finding.span in result.presumptions.presumed
        }
        sought = tuple(path for path in sought if path in disputed)
    ended: Sequence[list[Path] | Shortfall] = [_ENDED] * len(sought)
    for _, found in pool.each(_roots_of_each, [sought] if sought else [], ended):
        for path, own in zip(sought, found, strict=True):
            if isinstance(own, Shortfall):
                results[path] = results[path]._replace(shortfalls=[*results[path].shortfalls, own])
            else:
                roots[path] = own
    return roots


def _workers_for(scripts: Collection[Path]) -> int:
    worthwhile = max(len(scripts) // FILES_PER_WORKER, sum(map(_size, scripts)) // BYTES_PER_WORKER)
    return min(cores(), MAX_WORKERS, len(scripts), worthwhile)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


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


def _roots_of_each(analysis: Analysis, paths: tuple[Path, ...]) -> Sequence[list[Path] | Shortfall]:
    try:
        return roots_of_each(analysis.project, paths)
    except Exception as error:
        return [not_checked(Cause.INTERNAL_ERROR, internal_error(error))] * len(paths)


def _analyse(analysis: Analysis, path: Path) -> FileResult:
    return _result_of(analysis.outcome(path), path in tally.current().recalled)


def _result_of(outcome: Outcome, is_recalled: bool) -> FileResult:
    return FileResult(
        outcome.findings,
        outcome.shortfalls,
        outcome.coverage,
        is_recalled,
        outcome.calls,
        outcome.presumptions,
    )


def _verify(analysis: Analysis, task: _Fixable) -> dict[tuple[Span, str], list[Fix]]:
    # Some findings may be gone, if the file has changed since another worker read it.
    wanted = set(task.findings)
    findings = [f for f in analysis.outcome(task.script).findings if (f.span, f.rule) in wanted]
    return {(f.span, f.rule): fixes for f, fixes in Verifier(analysis, task.script).fixes(findings).items()}
