"""Pushes diagnostics, and remembers what the editor shows. Lives on the event loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lsprotocol import types

from gradsight.engine.coverage import Shortfall
from gradsight.lsp import answers
from gradsight.lsp.connection import Connection
from gradsight.lsp.conversion import Placed
from gradsight.lsp.snapshot import Caller, Source, WorkspaceSnapshot
from gradsight.lsp.worker import Urgency, Worker
from gradsight.syntax.faults import internal_error

FEW_CALLERS = 8  # a file with no findings of its own waits for this many callers before its first answer


class _Summary(NamedTuple):
    """What a source's last check found. It holds no reference to the analysis, so that can be freed."""

    reveals: frozenset[Path] = frozenset()  # the files that its findings lie in
    read: frozenset[Path] = frozenset()
    shortfalls: tuple[Shortfall, ...] = ()
    broken_settings: tuple[str, ...] = ()


def _summary(snapshot: WorkspaceSnapshot, source: Source) -> _Summary:
    shown, shortfalls, read, _ = snapshot.check(source)
    reveals = frozenset(each.finding.span.path for each in shown)
    problems = snapshot.settings(source).problems if isinstance(source, Path) else ()
    return _Summary(reveals, read, shortfalls, problems)


def _script(source: Source) -> Path | None:
    return source.root if isinstance(source, Caller) else source


class Publisher:
    def __init__(self, connection: Connection, worker: Worker) -> None:
        self._connection = connection
        self._worker = worker
        self._summaries: dict[Source, _Summary] = {}
        self._sent: dict[Path, dict[str, types.PublishDiagnosticsParams]] = {}
        self._editor_problems: list[str] = []
        self._fresh: set[Source] = set()  # checked in this round
        # The files still to publish, and those to send even if unchanged. Both outlast an interrupted round.
        self._owed: dict[Path | None, None] = {}
        self._expected: set[Path] = set()

    @property
    def files_read(self) -> set[Path]:
        return {path for summary in self._summaries.values() for path in summary.read}

    def files_read_for(self, path: Path) -> set[Path]:
        """The files read by the analyses that may show findings in `path`."""
        sources = {*self.sources_of(path), *self._callers_of(path)}
        return {file for source in sources for file in self._summaries.get(source, _Summary()).read}

    def sources_of(self, path: Path) -> list[Source]:
        """The file itself, and the sources that showed findings in it when they were last checked."""
        return [path, *(source for source, known in self._summaries.items() if path in known.reveals)]

    def owe(self, paths: Iterable[Path], is_held: Callable[[Path], bool], touched: Path | None) -> None:
        """Queue these files for publishing, `touched` first, with all that show diagnostics now."""
        first: list[Path | None] = [touched] if touched else []
        others = (path for path in (*paths, *self._sent) if not is_held(path))
        self._owed = dict.fromkeys([*first, *self._owed, *others, None])
        self._expected.update(filter(None, first))

    def hold(self, path: Path) -> None:
        """Unqueue an edited file, so that the edit shows only once saved. An open or a save stays queued."""
        if path not in self._expected:
            self._owed.pop(path, None)

    def report_editor_settings(self, problems: list[str]) -> None:
        self._tell_once(problems)
        self._editor_problems = problems

    async def publish(self, snapshot: WorkspaceSnapshot, is_held: Callable[[Path], bool]) -> None:
        """Publish every queued file. One that `is_held` keeps the diagnostics that it has.

        Each file gets its own findings, and those of the sources that showed some in it last time, so that
        none flickers.
        """
        self._forget([source for source in self._summaries if not snapshot.has(source)], is_held)
        self._fresh = set()
        await self._publish_owed(snapshot, is_held)

    async def publish_callers(self, snapshot: WorkspaceSnapshot, is_held: Callable[[Path], bool]) -> None:
        """After `publish`: what the other roots of the open files show in them, as each is analysed."""
        for path in [path for path in reversed(snapshot.documents) if not is_held(path)]:
            callers = await self._worker.run(partial(snapshot.callers, path), Urgency.BACKGROUND)
            self._forget(self._callers_of(path).difference(callers), is_held)
            self._fresh.discard(path)  # a failed search for callers adds a shortfall to this file
            sources: list[Source] = [path, *callers]
            for index, source in enumerate(sources):
                await self._check(snapshot, source, is_held)
                if index == min(len(callers), FEW_CALLERS) and path not in self._sent:
                    self._send(snapshot, path, await self._diagnostics(snapshot, path))
                await self._publish_owed(snapshot, is_held)

    def _callers_of(self, path: Path) -> set[Caller]:
        return {each for each in self._summaries if isinstance(each, Caller) and each.file == path}

    async def _publish_owed(self, snapshot: WorkspaceSnapshot, is_held: Callable[[Path], bool]) -> None:
        while self._owed:
            target = next(iter(self._owed))
            try:
                await self._publish_one(snapshot, target, is_held)
            except Exception as error:
                self._connection.log(types.MessageType.Error, f"{target}: {internal_error(error)}")
            del self._owed[target]

    async def _publish_one(
        self, snapshot: WorkspaceSnapshot, target: Path | None, is_held: Callable[[Path], bool]
    ) -> None:
        for source in self.sources_of(target) if target else [None]:
            await self._check(snapshot, source, is_held)
        if target is None:
            return
        placed = await self._diagnostics(snapshot, target)
        # Hold back an empty first answer: callers may still add findings, and a client may take it for final.
        if placed or target in self._sent:
            self._send(snapshot, target, placed)

    async def _diagnostics(self, snapshot: WorkspaceSnapshot, path: Path) -> list[Placed]:
        # Only converting is left, which is quick, so let it go ahead of the trials of fixes.
        find = partial(answers.diagnostics, snapshot, path, self.sources_of(path))
        return await self._worker.run(find, Urgency.DECORATION)

    async def _check(
        self, snapshot: WorkspaceSnapshot, source: Source, is_held: Callable[[Path], bool]
    ) -> None:
        if source not in self._fresh and snapshot.has(source):
            work = partial(_summary, snapshot, source)
            self._take(source, await self._worker.run(work, Urgency.BACKGROUND), is_held)
            self._fresh.add(source)

    def _forget(self, sources: Iterable[Source], is_held: Callable[[Path], bool]) -> None:
        for source in sources:
            self._owe_unless(self._summaries.pop(source).reveals, is_held)

    def _owe_unless(self, paths: Iterable[Path], is_held: Callable[[Path], bool]) -> None:
        self._owed.update(dict.fromkeys(path for path in sorted(paths) if not is_held(path)))

    def _take(self, source: Source, summary: _Summary, is_held: Callable[[Path], bool]) -> None:
        before = self._summaries.get(source, _Summary())
        if summary.broken_settings:
            self._tell_once(summary.broken_settings)
        self._summaries[source] = summary
        self._owe_unless(before.reveals | summary.reveals, is_held)
        for shortfall in (each for each in summary.shortfalls if each not in before.shortfalls):
            kind = types.MessageType.Warning if shortfall.leaves_code_unchecked else types.MessageType.Info
            self._connection.log(kind, f"{_script(source) or 'the probe'}: {shortfall.message}")
            self._owe_unless([source] if isinstance(source, Path) else [], is_held)

    def _tell_once(self, problems: Iterable[str]) -> None:
        told = {*self._editor_problems, *(p for s in self._summaries.values() for p in s.broken_settings)}
        if new := [problem for problem in dict.fromkeys(problems) if problem not in told]:
            self._connection.show(types.MessageType.Warning, "gradsight: " + "\n".join(new))

    def _send(self, snapshot: WorkspaceSnapshot, path: Path, placed: list[Placed]) -> None:
        document = snapshot.documents.get(path)
        versions = {buffer.uri: buffer.version for buffer in document.python_buffers} if document else {}
        now = {
            uri: types.PublishDiagnosticsParams(
                uri, [each.diagnostic for each in placed if each.uri == uri], versions.get(uri)
            )
            for uri in dict.fromkeys([*versions, *(each.uri for each in placed)])
        }
        before = self._sent.pop(path, {})
        # Clear the old URIs first, since the editor may now have the same file open under another URI.
        gone = [types.PublishDiagnosticsParams(uri, []) for uri in before if uri not in now]
        changed = [
            params for uri, params in now.items() if path in self._expected or params != before.get(uri)
        ]
        for params in gone + changed:
            self._connection.notify(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS, params)
        self._expected.discard(path)
        if now:
            self._sent[path] = now
