"""One pass of the analysis over the selected files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gradsight.cli.progress import progress_bar
from gradsight.cli.reports import Problem, ShownFinding, place_in
from gradsight.cli.selection import CommandConfiguration, Selection
from gradsight.diagnostics.findings import Finding
from gradsight.engine.batch import check_files
from gradsight.engine.outcomes import NOT_CHECKED
from gradsight.engine.suppressions import comment_problems, reported
from gradsight.project.files import Project, text_of
from gradsight.syntax.text import UnreadableSource


@dataclass
class Survey:
    reports: list[ShownFinding] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    misspelt: list[str] = field(default_factory=list)  # about suppression comments
    scripts: dict[Finding, Path] = field(default_factory=dict)  # whose analysis showed each finding

    @property
    def is_clean(self) -> bool:
        return not self.problems and all(report.severity == "hint" for report in self.reports)


def survey(selection: Selection, piped: Mapping[Path, bytes], edited: Mapping[Path, str]) -> Survey:
    """What came from stdin, and what fixes have edited, stands in for what is on disk."""
    result, texts = Survey(problems=list(selection.problems)), dict(edited)
    for path in piped.keys() - texts:
        try:
            texts[path] = text_of(path, piped[path])
        except UnreadableSource as error:
            return Survey(problems=[Problem(path, f"{NOT_CHECKED}: {error}")] if selection.files else [])
    with progress_bar("Checking", len(selection.files)) as advance:
        for project, files in selection.projects(texts):
            _add(result, project, files, selection.configuration, advance)
    result.reports.sort(key=lambda report: (report.finding.span, report.finding.rule))
    return result


def _add(
    result: Survey,
    project: Project,
    files: list[Path],
    configuration: CommandConfiguration,
    advance: Callable[[], None],
) -> None:
    checked = check_files(
        project,
        files,
        on_progress=lambda done, total: advance(),
        wants_fixes=lambda finding: bool(reported([finding], project, configuration.of)),
    )
    for finding, severity in reported(checked.findings, project, configuration.of):
        result.reports.append(ShownFinding(finding, severity, checked.fixes[finding], project))
        result.scripts[finding] = checked.scripts[finding]
    result.problems += [Problem(path, cause) for path, cause in checked.problems.items()]
    for path in files:
        result.misspelt += [
            f"{place_in(project, span)}: {text}" for span, text in comment_problems(project, path)
        ]
