"""One pass of the analysis over the selected files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gradsight.cli.progress import progress_bar
from gradsight.cli.reports import Problem, ShownFinding, ShownPlace, place_in
from gradsight.cli.selection import CommandConfiguration, Selection
from gradsight.diagnostics.findings import Finding
from gradsight.engine.batch import Checked, FileResult, check_files
from gradsight.engine.coverage import Cause, not_checked
from gradsight.engine.crashes import told
from gradsight.engine.suppressions import comment_problems, reported
from gradsight.project.files import Project, text_of
from gradsight.syntax.text import UnreadableSource


@dataclass
class Survey:
    reports: list[ShownFinding] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    crashes: list[Problem] = field(default_factory=list)  # scripts that fail in a file that was not selected
    unchecked_roots: list[Problem] = field(default_factory=list)  # not selected, but they run selected code
    misspelt: list[str] = field(default_factory=list)  # messages on faulty suppression comments
    scripts: dict[Finding, Path] = field(default_factory=dict)  # the script that showed each finding
    results: dict[Path, FileResult] = field(default_factory=dict)
    stops: set[tuple[ShownPlace, str]] = field(default_factory=set)

    @property
    def is_clean(self) -> bool:
        return (
            not self.problems
            and not self.crashes
            and all(report.severity == "hint" for report in self.reports)
        )


def survey(selection: Selection, piped: Mapping[Path, bytes], edited: Mapping[Path, str]) -> Survey:
    """What came from stdin, and what fixes have edited, stands in for what is on disk."""
    result, texts = Survey(problems=list(selection.problems)), dict(edited)
    for path in piped.keys() - texts:
        try:
            texts[path] = text_of(path, piped[path])
        except UnreadableSource as error:
            return Survey(
                problems=[Problem(path, not_checked(Cause.REFUSED, error).message)] if selection.files else []
            )
    with progress_bar("Checking", len(selection.files)) as advance:
        for project, files in selection.projects(texts):
            _add(result, project, files, selection.configuration, advance)
    selected = set(selection.files)
    result.unchecked_roots = [each for each in result.unchecked_roots if each.path not in selected]
    result.reports.sort(key=lambda report: (report.finding.span, report.finding.rule))
    return result


def _add(
    result: Survey,
    project: Project,
    files: list[Path],
    configuration: CommandConfiguration,
    advance: Callable[[int], None],
) -> None:
    checked = check_files(
        project,
        files,
        on_progress=lambda done, total: advance(total - len(files) if done == len(files) + 1 else 0),
        wants_fixes=lambda finding: bool(reported([finding], project, configuration.of)),
    )
    for finding, severity in reported(checked.findings, project, configuration.of):
        result.reports.append(ShownFinding(finding, severity, checked.fixes[finding], project))
        result.scripts[finding] = checked.scripts[finding]
    _add_shortfalls(result, project, set(files), checked)
    _add_crashes(result, project, configuration, checked)
    for path in files:
        result.misspelt += [
            f"{place_in(project, span)}: {text}" for span, text in comment_problems(project, path)
        ]


def _add_shortfalls(result: Survey, project: Project, files: set[Path], checked: Checked) -> None:
    result.results.update(checked.results)
    for path, analysed in checked.results.items():
        result.stops.update((place_in(project, stop.span), stop.reason) for stop in analysed.coverage.stops)
        for shortfall in analysed.shortfalls:
            place = shortfall.span and place_in(project, shortfall.span)
            is_failure = shortfall.cause in (Cause.REFUSED, Cause.INTERNAL_ERROR)
            problem = Problem(path, shortfall.message, place, is_failure)
            if path in files:
                result.problems.append(problem)
            elif shortfall.leaves_code_unchecked:
                result.unchecked_roots.append(problem)


def _add_crashes(
    result: Survey, project: Project, configuration: CommandConfiguration, checked: Checked
) -> None:
    for script, span, finding in checked.crashes:
        if project.is_installed(finding.span.path) or configuration.excludes(finding.span.path):
            continue
        if any(each.severity != "hint" for each in reported([finding], project, configuration.of)):
            cause = told(finding, str(place_in(project, finding.span)))
            result.crashes.append(Problem(script, cause, span and place_in(project, span), is_failure=False))
