"""The analysis of the open files as they stood at one moment."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gradsight.diagnostics.findings import Finding, Fix, Severity
from gradsight.engine.analysis import Analysis
from gradsight.engine.outcomes import NOT_CHECKED
from gradsight.engine.settings import Settings
from gradsight.engine.suppressions import reported
from gradsight.engine.verification import verified_fixes
from gradsight.lsp.client import Dialect
from gradsight.lsp.configuration import Configuration
from gradsight.lsp.conversion import Converter
from gradsight.lsp.documents import Document
from gradsight.project.cache import Cache, cache_folder
from gradsight.project.files import Project
from gradsight.syntax.faults import internal_error
from gradsight.syntax.text import Span

if TYPE_CHECKING:
    from gradsight.lsp.observed import Probed

# What brings findings to light: an open file, or None for the probe.
Source = Path | None
_GRAVITY = ("hint", "warning", "error")


class _ProjectKey(NamedTuple):
    root: Path
    src: tuple[Path, ...]
    interpreter: Path | None


class View(NamedTuple):
    """One project."""

    analysis: Analysis
    convert: Converter


class Shown(NamedTuple):
    finding: Finding
    severity: Severity
    view: View
    remark: str  # what the probe made of it
    observed_fixes: list[Fix] | None = None  # None unless the probe found it


class FileDiagnostics(NamedTuple):
    """What one source shows, in any file."""

    shown: list[Shown]
    problem: str = ""  # why the file could not be analysed, or not in full
    read: frozenset[Path] = frozenset()


@dataclass
class History:
    """The last analysis of each open file's project, which the next one builds on. The worker's alone."""

    checkpoint: Callable[[], None]
    cache: Cache = field(default_factory=lambda: Cache(cache_folder()))
    keys: dict[Path, _ProjectKey] = field(default_factory=dict)
    analyses: dict[_ProjectKey, Analysis] = field(default_factory=dict)


class WorkspaceSnapshot:
    """Cheap to make on any thread. Its methods analyse, so only the worker may call them."""

    def __init__(
        self,
        dialect: Dialect,
        configuration: Configuration,
        documents: Mapping[Path, Document],
        history: History,
        probed: Probed | None = None,
    ) -> None:
        self.documents = dict(documents)
        self.configuration = configuration
        self.probed = probed
        self._dialect = dialect
        self._history = history
        self._settings: dict[Path, Settings] = {}
        self._views: dict[_ProjectKey, View] = {}
        self._checked: dict[Source, FileDiagnostics] = {}
        # Editors ask for code actions at every move of the cursor.
        self._fixes: dict[Finding, list[Fix]] = {}

    def settings(self, path: Path) -> Settings:
        if path not in self._settings:
            self._settings[path] = self.configuration.settings(path)
        return self._settings[path]

    def is_excluded(self, path: Path) -> bool:
        """Also by a table further up than the file's own, as in a walk from above."""
        settings = self.settings(path)
        while not settings.is_excluded(path):
            if settings.file is None or len(settings.file.parents) < 2:
                return False
            settings = self.settings(settings.file.parent)
        return True

    def view(self, document: Document) -> View:
        path, history = document.path, self._history
        key = _ProjectKey(
            self.configuration.root(document), self.settings(path).src, self.configuration.interpreter(path)
        )
        if key not in self._views:
            earlier = history.analyses.get(key)
            unsaved = {other.path: other.text for other in self.documents.values()}
            project = Project(
                key.root,
                unsaved,
                earlier.project if earlier else None,
                key.src,
                key.interpreter,
                history.cache,
            )
            analysis = history.analyses[key] = Analysis(project, self.documents, earlier)
            analysis.checkpoint = history.checkpoint
            self._views[key] = View(analysis, Converter(self._dialect, project, self.documents))
        history.keys = {p: k for p, k in history.keys.items() if p in self.documents} | {path: key}
        history.analyses = {k: known for k, known in history.analyses.items() if k in history.keys.values()}
        return self._views[key]

    def check(self, source: Source) -> FileDiagnostics:
        if source not in self._checked:
            try:
                checked = self._check_file(self.documents[source]) if source else self._check_probed()
            except Exception as error:
                checked = FileDiagnostics([], f"{NOT_CHECKED}: {internal_error(error)}")
            self._checked[source] = checked
        return self._checked[source]

    def shown_in(self, path: Path, sources: Iterable[Source]) -> list[Shown]:
        """One finding for each rule and place: the probe's, or else the gravest."""
        # In a fixed order, so that the outcome does not depend on which file was opened first.
        ordered = sorted({s for s in sources if s in self.documents and s}, key=lambda s: (s != path, s))
        best: dict[tuple[Span, str], Shown] = {}
        for shown in (shown for source in (*ordered, None) for shown in self.check(source).shown):
            key = shown.finding.span, shown.finding.rule
            if shown.finding.span.path == path and _weight(shown) > _weight(best.setdefault(key, shown)):
                best[key] = shown
        return [best[key] for key in sorted(best)]

    def fixes(self, shown: Shown) -> list[Fix]:
        if shown.observed_fixes is not None:
            return shown.observed_fixes
        if shown.finding not in self._fixes:
            self._fixes[shown.finding] = verified_fixes(shown.view.analysis, shown.finding)
        return self._fixes[shown.finding]

    def _check_file(self, document: Document) -> FileDiagnostics:
        path, view = document.path, self.view(document)
        analysis = view.analysis
        if self.is_excluded(path) or not document.python_buffers:
            return FileDiagnostics([])
        elsewhere = (found for found in analysis.outcome(path).findings if found.span.path != path)
        shown = [
            Shown(finding, severity, view, self.probed.remark_on(finding) if self.probed else "")
            for finding, severity in self._reported([*analysis.findings([path]), *elsewhere], view)
        ]
        return FileDiagnostics(shown, analysis.outcome(path).problem, frozenset(analysis.read(path)))

    def _check_probed(self) -> FileDiagnostics:
        if (probed := self.probed) is None:
            return FileDiagnostics([])
        view = self.view(probed.document)
        fixes = {observed.finding: observed.fixes for observed in probed.result.findings}
        shown = [
            Shown(finding, severity, view, probed.observed_remark, fixes[finding])
            for finding, severity in self._reported(fixes, view)
        ]
        return FileDiagnostics(shown, read=frozenset(probed.texts))

    def _reported(self, findings: Iterable[Finding], view: View) -> list[tuple[Finding, Severity]]:
        project = view.analysis.project

        def is_wanted(path: Path) -> bool:
            is_own = path in self.documents or not project.is_installed(path)
            return is_own and not self.is_excluded(path)

        return list(reported((f for f in findings if is_wanted(f.span.path)), project, self.settings))


def _weight(shown: Shown) -> tuple[bool, int]:
    return shown.observed_fixes is not None, _GRAVITY.index(shown.severity)
