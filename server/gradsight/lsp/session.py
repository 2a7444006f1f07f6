"""The present state of the editor, and what has to be done again when it changes. Lives on the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from lsprotocol import types

from gradsight.engine.settings import settings_for
from gradsight.lsp import disk
from gradsight.lsp.client import Dialect
from gradsight.lsp.configuration import Configuration
from gradsight.lsp.connection import Connection
from gradsight.lsp.documents import Document, Documents
from gradsight.lsp.publisher import Publisher
from gradsight.lsp.snapshot import History, WorkspaceSnapshot
from gradsight.lsp.worker import Urgency, Worker
from gradsight.syntax.faults import internal_error

if TYPE_CHECKING:
    from gradsight.lsp.observed import Probed, Tried

DEBOUNCE_SECONDS = 0.15
STATUS = "gradsight/status"
FLOW_CHANGED = "gradsight/flowChanged"

T = TypeVar("T")


class Outdated(Exception):
    """The document changed before the answer was ready."""


class Session:
    def __init__(self, connection: Connection, dialect: Dialect, configuration: Configuration) -> None:
        self.connection = connection
        self.dialect = dialect
        self.configuration = configuration
        self.documents = Documents(dialect.encoding)
        self.worker = Worker()
        self.publisher = Publisher(connection, self.worker)
        self.is_configured = asyncio.Event()  # diagnostics wait for this, as a rule may be switched off
        self.wanted_refreshes: set[str] = set()  # of the decorations that the editor has asked for
        self._history = History(self.worker.checkpoint, self.worker.make_room)
        self.worker.collector.release = self._history.release
        self._probed: Probed | None = None
        self._tried: tuple[Tried, ...] = ()  # the latest last
        self.snapshot = WorkspaceSnapshot(dialect, configuration, {}, self._history)
        self._round: asyncio.Task[None] | None = None
        self._questions: set[asyncio.Future[Any]] = set()
        self._decorations_are_stale = False
        self._pollers = [
            connection.spawn(self._follow_disk(listing))
            for listing in (self._files_read, self._unwatched_files)
        ]

    def stop(self) -> None:
        for task in filter(None, (self._round, *self._pollers)):
            task.cancel()

    def touched(self, document: Document | None) -> None:
        """The document was opened, saved or closed."""
        if document is not None:
            self._decorations_are_stale = True
            self._refresh([document.path], self._is_unsaved, touched=document.path)

    def edited(self, document: Document | None) -> None:
        if document is not None:
            # The editor asks for new hints and lenses only for the edited text, so others need a refresh.
            self._decorations_are_stale |= len(self.documents.by_path) > 1 or document.is_notebook
            touched = None if self._runs_on_save(document.path) else document.path
            self._refresh([document.path], self._runs_on_save, DEBOUNCE_SECONDS, touched)
            if touched is None:
                self.publisher.hold(document.path)
                self.connection.spawn(self._notice_reload(document))

    def watcher_saw(self, paths: set[Path]) -> None:
        """Handle events of the editor's file watcher, which reports folders and files of any kind."""
        files = {path for path in paths if path.suffix in disk.WATCHED_SUFFIXES}
        self._changed_on_disk(files)
        if others := paths - files:
            self.connection.spawn(self._follow_folders(others))

    def _changed_on_disk(self, paths: Iterable[Path], delay: float = DEBOUNCE_SECONDS) -> None:
        # A training run writes JSON all the time, which must not start the analysis over.
        read = self.publisher.files_read
        paths = (path for path in paths if path.suffix != ".json" or path in read)
        if closed := [path for path in paths if path not in self.documents.by_path]:
            self._decorations_are_stale = True
            self._refresh(closed, self._rests_on_unsaved, delay)

    def configure(self, configuration: Configuration) -> None:
        self.publisher.report_editor_settings(configuration.problems())
        if configuration != self.configuration:
            self.configuration = configuration
            self._decorations_are_stale = True
            self._refresh([], lambda _: False)

    def observe(self, probed: Probed | None) -> None:
        """Show what a probe found, in place of what the last one did."""
        if probed is not self._probed:
            self._probed = probed
            self._decorations_are_stale = True
            self._refresh([], lambda _: False)

    def add_trials(self, tried: Tried) -> None:
        """Keep the results of trials. They outlast later probes, and are shown until the code changes."""
        self._tried = (
            *(each for each in self._tried if not each.trials.keys() <= tried.trials.keys()),
            tried,
        )
        self._refresh([], lambda _: False)

    def tell_status(self, probe: str, message: str = "", script: str = "") -> None:
        self.connection.notify(STATUS, {"probe": probe, "message": message, "script": script})

    def keep_snapshot_for(self, task: asyncio.Task[Any]) -> None:
        """Let `task` go on using the current snapshot, whatever is edited meanwhile."""
        self._history.borrowers.add(task)
        task.add_done_callback(self._history.borrowers.discard)

    def refresh_decorations(self) -> None:
        self._decorations_are_stale = False
        for method in sorted(self.wanted_refreshes):
            self.connection.request(method)

    async def ask(
        self,
        uri: str,
        question: Callable[[WorkspaceSnapshot, Document], T],
        urgency: Urgency,
    ) -> T | None:
        """The answer for the current text of an open file or cell. A crash loses only this answer."""
        document = self.documents.holding(uri)
        if document is None or not any(buffer.uri == uri for buffer in document.python_buffers):
            return None
        while True:
            answer = self.worker.run(partial(question, self.snapshot, document), urgency)
            self._questions.add(answer)
            try:
                await asyncio.wait([answer])
            finally:
                self._questions.discard(answer)
                answer.cancel()
            if not answer.cancelled():
                break
            if self.has_changed(uri, document):
                raise Outdated
        try:
            return answer.result()
        except Exception as error:
            self.connection.log(types.MessageType.Error, f"{document.path}: {internal_error(error)}")
            return None

    def has_changed(self, uri: str, document: Document) -> bool:
        current = self.documents.holding(uri)
        return current is None or (current.path, current.buffers) != (document.path, document.buffers)

    def _refresh(
        self,
        changed: list[Path],
        is_held: Callable[[Path], bool],
        delay: float = 0,
        touched: Path | None = None,
    ) -> None:
        """Cancel work on the old state, and make a new snapshot. Only diagnostics wait for `delay`."""
        documents = self.documents.by_path
        if self._probed and self._probed.is_outdated(changed, documents):
            self._probed, self._decorations_are_stale = None, True
            self.tell_status("idle")
        self._tried = tuple(each for each in self._tried if not each.is_outdated(changed, documents))
        self.snapshot = WorkspaceSnapshot(
            self.dialect, self.configuration, documents, self._history, self._probed, self._tried
        )
        for stale in filter(None, (self._round, *self._questions)):
            stale.cancel()
        self.publisher.owe(reversed(documents), is_held, touched)
        self._round = self.connection.spawn(self._publish(delay, is_held))

    async def _publish(self, delay: float, is_held: Callable[[Path], bool]) -> None:
        await asyncio.sleep(delay)
        await self.is_configured.wait()
        await self.publisher.publish(self.snapshot, is_held)
        if self._decorations_are_stale:
            self.refresh_decorations()
        if self.dialect.shows_flow:
            self.connection.notify(FLOW_CHANGED, {})
        await self.publisher.publish_callers(self.snapshot, is_held)

    def _runs_on_save(self, path: Path) -> bool:
        return self.configuration.editor_settings(path).run == "onSave"

    def _is_unsaved(self, path: Path) -> bool:
        """Whether its diagnostics wait for a save."""
        document = self.documents.by_path.get(path)
        return document is not None and document.is_dirty and self._runs_on_save(path)

    def _rests_on_unsaved(self, path: Path) -> bool:
        """Whether new diagnostics for it would show edits that wait for a save."""
        files = (path, *self.publisher.files_read_for(path))
        return self._runs_on_save(path) and any(map(self._is_unsaved, files))

    async def _notice_reload(self, document: Document) -> None:
        """VS Code sends a file that it has reloaded from disk as an edit, and no save follows."""
        await asyncio.sleep(DEBOUNCE_SECONDS)  # avoids reading the file at every keystroke
        uri = document.uri
        is_saved = not self.has_changed(uri, document) and await asyncio.to_thread(disk.is_saved, document)
        if is_saved and not self.has_changed(uri, document):
            self.touched(self.documents.save(uri))

    async def _follow_folders(self, paths: set[Path]) -> None:
        self._changed_on_disk(await asyncio.to_thread(disk.files_moved_with, paths, self._files_read()))

    async def _follow_disk(self, listing: Callable[[], Iterable[Path]]) -> None:
        async for paths in disk.changes(listing):
            # Let the running round finish: most of these files are only newly listed, and have not changed.
            while busy := [work for work in (self._round, *self._questions) if work and not work.done()]:
                await asyncio.wait(busy)
            self._changed_on_disk(paths, delay=0)

    def _files_read(self) -> set[Path]:
        folders = {folder for path in self.documents.by_path for folder in path.parents}
        tried = {path for each in self._tried for path in each.texts}
        return self.publisher.files_read | tried | {folder / "pyproject.toml" for folder in folders}

    def _unwatched_files(self) -> Iterable[Path]:
        """The files that the editor does not watch. A new one may be imported by an open file, or call it."""
        configuration, documents = self.configuration, list(self.documents.by_path.values())
        watched = configuration.folders if self.dialect.watches_files else ()

        def listing() -> Iterable[Path]:
            roots = {configuration.root(document) for document in documents}
            sources = {src for document in documents for src in settings_for(document.path.parent).src}
            roots.update(src for src in sources if roots.isdisjoint(src.parents))
            yield from disk.files_under(roots.difference(watched))

        return listing()
