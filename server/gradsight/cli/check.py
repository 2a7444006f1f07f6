"""`gradsight check`."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path

from gradsight.cli import output
from gradsight.ide.analysis import Analysis
from gradsight.ide.fixes import verified_fixes
from gradsight.project.discovery import python_files
from gradsight.project.files import Project, root_of

CLEAN, FOUND, WRONG_USE = 0, 1, 2


def check(names: list[str], output_format: str) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if missing := [name for name in names if not os.path.exists(name)]:
        for name in missing:
            print(f"gradsight: {name}: no such file or folder", file=sys.stderr)
        return WRONG_USE
    given = [Path(os.path.abspath(name)) for name in names]
    paths = list(
        dict.fromkeys(file for path in given for file in (python_files(path) if path.is_dir() else [path]))
    )
    if not paths:
        print("gradsight: no Python files found", file=sys.stderr)
    projects: dict[Path, list[Path]] = {}
    for path in paths:
        projects.setdefault(_root(path, given), []).append(path)
    reports: list[output.Report] = []
    problems = 0
    for root, files in projects.items():
        analysis = Analysis(Project(root))
        for finding in analysis.findings(files):
            reports.append(output.Report(finding, verified_fixes(analysis, finding), analysis.project))
        for path in files:
            if problem := analysis.rehearsed(path).problem:
                problems += 1
                print(f"gradsight: {output.shown(path)}: {problem}", file=sys.stderr)
    print(output.as_json(reports) if output_format == "json" else output.as_text(reports, len(paths)))
    return FOUND if problems or any(report.finding.severity != "hint" for report in reports) else CLEAN


def _root(path: Path, given: list[Path]) -> Path:
    """The folder whose files may import, or be imported by, `path`."""
    folders = [folder for folder in (Path.cwd(), *given) if folder != path and path.is_relative_to(folder)]
    return min([*folders, root_of(path)], key=lambda folder: len(folder.parts))
