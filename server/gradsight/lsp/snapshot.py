"""Answers about the open files as they stood at one moment."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from lsprotocol import types

from gradsight.ide.analysis import NOT_CHECKED, Analysis
from gradsight.ide.fixes import verified_fixes
from gradsight.ide.hover import hover
from gradsight.lsp.conversion import Converter, Dialect
from gradsight.lsp.documents import Document
from gradsight.lsp.positions import Positions
from gradsight.project.files import Project, root_of
from gradsight.rules.findings import Finding, Fix, distinct
from gradsight.source.faults import internal_error


class Checked(NamedTuple):
    diagnostics: list[types.Diagnostic]
    problem: str  # why the file could not be analysed, or not in full


class Snapshot:
    """Cheap to make on any thread. Its methods analyse, so only the worker may call them."""

    def __init__(
        self,
        dialect: Dialect,
        folders: Iterable[Path],
        documents: Mapping[Path, Document],
        earlier: Snapshot | None = None,
    ) -> None:
        self.documents = dict(documents)
        self._dialect = dialect
        self._folders = list(folders)
        # The last project of each root, whose parsed files the next one takes over.
        self._projects: dict[Path, Project] = earlier._projects if earlier else {}
        self._opened: dict[Path, tuple[Analysis, Converter]] = {}
        # Editors ask for code actions at every move of the cursor.
        self._fixes: dict[Finding, list[Fix]] = {}

    def check(self, path: Path) -> Checked:
        analysis, convert = self._open(path)
        try:
            diagnostics = [convert.diagnostic(finding) for finding in self._findings(analysis, path)]
            problem = analysis.rehearsed(path).problem
        except Exception as error:
            diagnostics, problem = [], f"{NOT_CHECKED}: {internal_error(error)}"
        # Silence would pass for a clean file. A half-typed line needs no second underline from us.
        if problem.startswith(NOT_CHECKED):
            diagnostics.insert(0, convert.notice(path, problem))
        return Checked(diagnostics, problem)

    def hover(self, path: Path, position: types.Position) -> types.Hover | None:
        analysis, convert = self._open(path)
        found = hover(analysis, path, convert.positions.from_client(path, position))
        return convert.hover(found) if found else None

    def code_actions(self, path: Path, selection: types.Range) -> list[types.CodeAction]:
        """The fixes of every finding on the selected lines, those under the cursor first."""
        analysis, convert = self._open(path)
        start, end = (convert.positions.from_client(path, at) for at in (selection.start, selection.end))
        # A selection of whole lines ends at the start of the next one.
        last_line = end.line - 1 if end.column == 1 and end.line > start.line else end.line
        findings = [
            finding
            for finding in self._findings(analysis, path)
            if finding.span.start.line <= last_line and start.line <= finding.span.end.line
        ]
        findings.sort(key=lambda finding: not (finding.span.start <= end and start <= finding.span.end))
        actions: list[types.CodeAction] = []
        for finding in findings:
            if finding not in self._fixes:
                self._fixes[finding] = verified_fixes(analysis, finding)
            actions += convert.code_actions(finding, self._fixes[finding])
        return actions

    def _findings(self, analysis: Analysis, path: Path) -> list[Finding]:
        """Also those that only an open caller shows, such as a write to a tensor that the caller saved."""
        names = [path.stem, path.parent.name] if (path.parent / "__init__.py").exists() else [path.stem]
        importers = (
            other.path
            for other in sorted(self.documents.values(), key=lambda document: document.path)
            if other.path.is_relative_to(analysis.project.root) and any(name in other.text for name in names)
        )
        shown = (finding for importer in importers for finding in analysis.rehearsed(importer).findings)
        return distinct([*analysis.findings([path]), *(f for f in shown if f.span.path == path)])

    def _open(self, path: Path) -> tuple[Analysis, Converter]:
        holders = (folder for folder in path.parents if folder in self._folders)
        root = next(holders, None) or root_of(path)
        if root not in self._opened:
            unsaved = {document.path: document.text for document in self.documents.values()}
            project = self._projects[root] = Project(root, unsaved, self._projects.get(root))
            positions = Positions(project, self._dialect.encoding)
            self._opened[root] = (
                Analysis(project, watched=self.documents),
                Converter(self._dialect, positions, self.documents),
            )
        return self._opened[root]
