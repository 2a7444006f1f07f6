"""Places, findings, fixes and hovers as the LSP types that this client understands."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from lsprotocol import types

from gradsight.diagnostics.findings import Finding, Severity
from gradsight.ide.hover_text import Hover
from gradsight.lsp.cache import page_uri
from gradsight.lsp.client import Dialect
from gradsight.lsp.documents import Document
from gradsight.lsp.positions import Lines
from gradsight.project.files import Project
from gradsight.syntax.notebooks import Notebook
from gradsight.syntax.printing import relative
from gradsight.syntax.text import Edit, Position, Span

SOURCE = "gradsight"
_SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
    "hint": types.DiagnosticSeverity.Hint,
}


class Placed(NamedTuple):
    uri: str  # of the file or the cell
    diagnostic: types.Diagnostic


class _Target(NamedTuple):
    """A file or a cell, as the editor knows it."""

    uri: str
    version: int | None
    lines: Lines


class Converter:
    """Converts against the very text that was analysed, whether its file is open or not."""

    def __init__(self, dialect: Dialect, project: Project, documents: Mapping[Path, Document]) -> None:
        self._dialect = dialect
        self._project = project
        self._documents = documents
        self._targets: dict[tuple[Path, int], _Target] = {}
        self._notebooks: dict[Path, Notebook] = {}

    def from_client(self, document: Document, uri: str, position: types.Position) -> Position:
        number = 1 + [buffer.uri for buffer in document.buffers].index(uri)
        at = self._target(document.path, number).lines.from_client(position)
        if (notebook := self._notebook(document.path)) is None:
            return at
        lines = next(cell.lines for cell in notebook.cells if cell.number == number)
        # What lies past the end of a cell is not the next cell.
        return notebook.to_joined(number, min(at, Position(len(lines), len(lines[-1]) + 1)))

    def in_cell(self, span: Span) -> tuple[int | None, Span]:
        notebook = self._notebook(span.path)
        return notebook.to_cell(span) if notebook else (None, span)

    def location(self, span: Span) -> types.Location:
        number, span = self.in_cell(span)
        target = self._target(span.path, number or 1)
        return types.Location(target.uri, target.lines.range_of(span))

    def diagnostic(self, finding: Finding, severity: Severity, remark: str = "") -> Placed:
        place = self.location(finding.span)
        page = page_uri(finding.rule) if self._dialect.code_descriptions else None
        diagnostic = types.Diagnostic(
            range=place.range,
            message=f"{finding.message} {remark}".rstrip(),
            severity=_SEVERITIES[severity],
            code=finding.rule,
            code_description=types.CodeDescription(page) if page else None,
            source=SOURCE,
        )
        for other in finding.related:
            self.relate(diagnostic, other.span, other.message)
        return Placed(place.uri, diagnostic)

    def relate(self, diagnostic: types.Diagnostic, span: Span, message: str) -> None:
        """Adds another line that is involved: as a link, or as text for a client that shows no such links."""
        if self._dialect.related_information:
            link = types.DiagnosticRelatedInformation(self.location(span), message)
            diagnostic.related_information = [*(diagnostic.related_information or ()), link]
            return
        (number, inside), root = self.in_cell(span), self._project.root
        cell = "" if number is None else f"cell {number}:"
        diagnostic.message += f"\n{relative(span.path, root)}:{cell}{inside.start.line}: {message}"

    def remark(self, span: Span, message: str, severity: types.DiagnosticSeverity) -> Placed:
        """A diagnostic that belongs to no rule."""
        place = self.location(span)
        return Placed(place.uri, types.Diagnostic(place.range, message, severity, source=SOURCE))

    def notice(self, document: Document, message: str) -> Placed:
        """A remark on the whole file."""
        first = document.python_buffers[0]
        lines = Lines(first.text[:200], self._dialect.encoding)
        start = lines.range_of(Span(document.path, Position(1, 1), Position(1, 200)))
        severity = types.DiagnosticSeverity.Information
        return Placed(first.uri, types.Diagnostic(start, message, severity, source=SOURCE))

    def hover(self, hover: Hover) -> types.Hover:
        if self._dialect.markdown:
            contents = types.MarkupContent(types.MarkupKind.Markdown, hover.markdown)
        else:
            contents = types.MarkupContent(types.MarkupKind.PlainText, hover.plain)
        return types.Hover(contents, self.location(hover.span).range)

    def workspace_edit(self, edits: Iterable[Edit]) -> types.WorkspaceEdit:
        by_target: dict[_Target, list[types.TextEdit]] = {}
        # Insertions at one place apply in list order in LSP, but last first in `apply_edits`,
        # which made the text that was verified.
        for edit in sorted(edits, key=lambda edit: edit.span, reverse=True)[::-1]:
            notebook = self._notebook(edit.span.path)
            number, edit = notebook.edit_in_cell(edit) if notebook else (1, edit)
            target = self._target(edit.span.path, number)
            by_target.setdefault(target, []).append(
                types.TextEdit(target.lines.range_of(edit.span), edit.text)
            )
        if not self._dialect.versioned_edits:
            return types.WorkspaceEdit(changes={target.uri: found for target, found in by_target.items()})
        return types.WorkspaceEdit(
            document_changes=[
                types.TextDocumentEdit(types.OptionalVersionedTextDocumentIdentifier(uri, version), found)
                for (uri, version, _), found in by_target.items()
            ]
        )

    def _notebook(self, path: Path) -> Notebook | None:
        document = self._documents.get(path)
        if document and document.is_notebook and path not in self._notebooks:
            self._notebooks[path] = Notebook(document.text)
        return self._notebooks.get(path)

    def _target(self, path: Path, number: int) -> _Target:
        if (path, number) not in self._targets:
            if path in self._documents:
                buffer = self._documents[path].buffers[number - 1]
                target = _Target(buffer.uri, buffer.version, Lines(buffer.text, self._dialect.encoding))
            else:
                target = _Target(path.as_uri(), None, Lines(self._project.text(path), self._dialect.encoding))
            self._targets[path, number] = target
        return self._targets[path, number]
