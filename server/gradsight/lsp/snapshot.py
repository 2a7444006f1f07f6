"""The analysis of the open files as they stood at one moment."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from gradsight.diagnostics.findings import Finding, Fix, Severity
from gradsight.engine.analysis import Analysis
from gradsight.engine.coverage import Cause, Shortfall, not_checked
from gradsight.engine.presumptions import Presumptions
from gradsight.engine.settings import Settings
from gradsight.engine.suppressions import reported
from gradsight.engine.verification import verified_fixes
from gradsight.lsp.client import Dialect
from gradsight.lsp.configuration import Configuration
from gradsight.lsp.conversion import Converter
from gradsight.lsp.documents import Document
from gradsight.project.cache import Cache, cache_folder
from gradsight.project.files import Project
from gradsight.syntax.configs import is_config
from gradsight.syntax.faults import internal_error
from gradsight.syntax.text import Span

if TYPE_CHECKING:
    from gradsight.lsp.observed import Probed, Tried


class Caller(NamedTuple):
    """An open file, and another of its roots, which may be open or not."""

    file: Path
    root: Path


# What brings findings to light: an open file's own analysis, that of a caller, or None for the probe.
Source = Path | Caller | None
_GRAVITY = ("hint", "warning", "error")

T = TypeVar("T")


class _ProjectKey(NamedTuple):
    root: Path
    src: tuple[Path, ...]
    interpreter: Path | None


class View(NamedTuple):
    """The analysis of one project, and the converter for its positions."""

    analysis: Analysis
    convert: Converter


class Shown(NamedTuple):
    finding: Finding
    severity: Severity
    view: View
    remark: str  # what the probe made of it
    observed_fixes: list[Fix] | None = None  # None unless the probe found it
    distance: int = 0  # how far its script is down the list of the file's roots


class FileDiagnostics(NamedTuple):
    """What one source shows, in any file."""

    shown: list[Shown]
    shortfalls: tuple[Shortfall, ...] = ()
    read: frozenset[Path] = frozenset()
    presumptions: Presumptions = Presumptions()


@dataclass
class History:
    """Each project's last analysis, which the next one builds on. Only the worker may use it."""

    checkpoint: Callable[[], None]
    make_room: Callable[[], None]
    cache: Cache = field(default_factory=lambda: Cache(cache_folder()))
    keys: dict[Path, _ProjectKey] = field(default_factory=dict)
    analyses: dict[_ProjectKey, Analysis] = field(default_factory=dict)
    borrowers: set[object] = field(default_factory=set)  # the session's tasks that outlast their snapshot

    def release(self) -> None:
        for analysis in self.analyses.values():
            analysis.release()


class WorkspaceSnapshot:
    """Cheap to make on any thread. Its methods analyse, so only the worker may call them."""

    def __init__(
        self,
        dialect: Dialect,
        configuration: Configuration,
        documents: Mapping[Path, Document],
        history: History,
        probed: Probed | None = None,
        tried: tuple[Tried, ...] = (),
    ) -> None:
        self.documents = dict(documents)
        self.configuration = configuration
        self.probed = probed
        self.trials = {edits: trial for each in tried for edits, trial in each.trials.items()}
        self._dialect = dialect
        self._history = history
        self._settings: dict[Path, Settings] = {}
        self._views: dict[_ProjectKey, View] = {}
        self._checked: dict[Source, FileDiagnostics] = {}
        self._callers: dict[Path, list[Caller]] = {}
        # Editors ask for code actions at every move of the cursor.
        self._fixes: dict[Finding, list[Fix]] = {}

    def settings(self, path: Path) -> Settings:
        if path not in self._settings:
            self._settings[path] = self.configuration.settings(path)
        return self._settings[path]

    def is_excluded(self, path: Path) -> bool:
        """Whether this pyproject.toml or any above excludes the file, as `check` from above would find."""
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
            programs = [other for other in self.documents if not is_config(other)]
            analysis = history.analyses[key] = Analysis(project, programs, earlier, not history.borrowers)
            analysis.checkpoint, analysis.make_room = history.checkpoint, history.make_room
            self._views[key] = View(analysis, Converter(self._dialect, project, self.documents))
        history.keys = {p: k for p, k in history.keys.items() if p in self.documents} | {path: key}
        history.analyses = {k: known for k, known in history.analyses.items() if k in history.keys.values()}
        return self._views[key]

    def check(self, source: Source) -> FileDiagnostics:
        if source not in self._checked:
            try:
                if isinstance(source, Caller):
                    checked = self._check_caller(source)
                else:
                    checked = self._check_file(self.documents[source]) if source else self._check_probed()
            except Exception as error:
                checked = FileDiagnostics([], (not_checked(Cause.INTERNAL_ERROR, internal_error(error)),))
            self._checked[source] = checked
        return self._checked[source]

    def has(self, source: Source) -> bool:
        return source is None or (source.file if isinstance(source, Caller) else source) in self.documents

    def callers(self, path: Path) -> list[Caller]:
        """The other roots of an open file, nearest first."""
        if path not in self._callers:
            document, roots = self.documents[path], []
            if not self.is_excluded(path) and document.python_buffers:
                try:
                    roots = self.view(document).analysis.all_roots(path)
                except Exception as error:
                    failed = not_checked(Cause.INTERNAL_ERROR, internal_error(error))
                    own = self.check(path)
                    self._checked[path] = own._replace(shortfalls=(*own.shortfalls, failed))
            self._callers[path] = [Caller(path, root) for root in roots[1:]]
        return self._callers[path]

    def shown_in(self, path: Path, sources: Iterable[Source]) -> list[Shown]:
        """One finding for each rule and place: the probe's, or else the gravest and best explained."""
        others = [source for source in sources if source not in (None, path) and self.has(source)]
        checks = [self.check(source) for source in (path, *others, None) if self.has(source)]
        seen = [check.presumptions for check in checks]
        found = [
            shown
            for check in checks
            for shown in check.shown
            if shown.finding.span.path == path and not check.presumptions.is_refuted(shown.finding, seen)
        ]
        best: dict[tuple[Span, str], Shown] = {}
        for shown in sorted(found, key=lambda shown: shown.distance):
            key = shown.finding.span, shown.finding.rule
            if _weight(shown) > _weight(best.setdefault(key, shown)):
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
        outcome = analysis.outcome(path)
        elsewhere = {finding.span.path for finding in outcome.findings} - {path}
        distances = {path: 0} | {file: _index(analysis.all_roots(file), path) for file in elsewhere}
        shown = [
            each._replace(distance=distance)
            for each in self._shown(outcome.findings, view)
            if (distance := distances[each.finding.span.path]) is not None
        ]
        return FileDiagnostics(
            shown, tuple(outcome.shortfalls), frozenset(analysis.read(path)), outcome.presumptions
        )

    def _check_caller(self, caller: Caller) -> FileDiagnostics:
        if (index := _index(self.callers(caller.file), caller)) is None:
            return FileDiagnostics([])
        view = self.view(self.documents[caller.file])
        outcome = view.analysis.outcome(caller.root)
        inside = (finding for finding in outcome.findings if finding.span.path == caller.file)
        return FileDiagnostics(
            [each._replace(distance=index + 1) for each in self._shown(inside, view)],
            tuple(shortfall for shortfall in outcome.shortfalls if shortfall.leaves_code_unchecked),
            frozenset(view.analysis.read(caller.root)),
            outcome.presumptions,
        )

    def _shown(self, findings: Iterable[Finding], view: View) -> list[Shown]:
        probed, script_of = self.probed, view.analysis.script_of
        return [
            Shown(finding, severity, view, probed.remark_on(finding, script_of(finding)) if probed else "")
            for finding, severity in self._reported(findings, view)
        ]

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


def _index(items: list[T], item: T) -> int | None:
    return items.index(item) if item in items else None


def _weight(shown: Shown) -> tuple[bool, int, int]:
    return shown.observed_fixes is not None, _GRAVITY.index(shown.severity), len(shown.finding.related)
