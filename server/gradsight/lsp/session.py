"""What the editor has open, and when it gets new diagnostics. Lives on the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from gradsight.ide.analysis import NOT_CHECKED
from gradsight.lsp.conversion import Dialect
from gradsight.lsp.documents import Document, path_of
from gradsight.lsp.snapshot import Snapshot
from gradsight.lsp.worker import Worker
from gradsight.source.faults import internal_error

DEBOUNCE_SECONDS = 0.15

T = TypeVar("T")


class Session:
    def __init__(self, server: LanguageServer) -> None:
        self._server = server
        self._worker = Worker()
        self._dialect = Dialect()
        self._documents: dict[Path, Document] = {}  # the one touched last comes last
        self._problems: dict[Path, str] = {}  # as last logged
        self._snapshot = Snapshot(self._dialect, [], {})
        self._refresh: asyncio.Task[None] | None = None

    def start(self, capabilities: types.ClientCapabilities) -> None:
        self._dialect = Dialect.of(capabilities, self._server.workspace.position_encoding)

    def stop(self) -> None:
        self._drop_refresh()
        self._worker.stop()

    def update(self, uri: str, version: int, text: str, delay: float = 0) -> None:
        if path := path_of(uri):
            self._documents.pop(path, None)
            self._documents[path] = Document(uri, path, version, text)
            self.refresh(delay)

    def save(self, uri: str) -> None:
        if (path := path_of(uri)) in self._documents:
            self._documents[path] = self._documents.pop(path)
        self.refresh()

    def close(self, uri: str) -> None:
        if (path := path_of(uri)) in self._documents:
            del self._documents[path]
            self._problems.pop(path, None)
            self._server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))
            # The other files now see the text on disk instead.
            self.refresh()

    def refresh(self, delay: float = 0) -> None:
        """Requests see the new state at once. Only the diagnostics wait for `delay`."""
        self._snapshot = Snapshot(self._dialect, self._folders(), self._documents, self._snapshot)
        self._drop_refresh()
        self._refresh = asyncio.create_task(self._publish(self._snapshot, delay))

    async def ask(self, question: Callable[[Snapshot, Path], T], uri: str) -> T | None:
        """The answer for the current text of an open file. A fault costs this answer only."""
        if (path := path_of(uri)) not in self._documents:
            return None
        try:
            return await self._worker.run(question, self._snapshot, path)
        except Exception as error:
            self._log(types.MessageType.Error, path, internal_error(error))
            return None

    async def _publish(self, snapshot: Snapshot, delay: float) -> None:
        await asyncio.sleep(delay)
        # One job a file, so that a request never queues behind all of them.
        for document in reversed(snapshot.documents.values()):
            try:
                diagnostics, problem = await self._worker.run(snapshot.check, document.path)
            except Exception as error:
                diagnostics, problem = [], f"{NOT_CHECKED}: {internal_error(error)}"
            if problem and problem != self._problems.get(document.path):
                kind = (
                    types.MessageType.Warning if problem.startswith(NOT_CHECKED) else types.MessageType.Info
                )
                self._log(kind, document.path, problem)
            self._problems[document.path] = problem
            self._server.text_document_publish_diagnostics(
                types.PublishDiagnosticsParams(document.uri, diagnostics, document.version)
            )

    def _drop_refresh(self) -> None:
        if self._refresh is not None:
            self._refresh.cancel()
            self._refresh = None

    def _folders(self) -> list[Path]:
        workspace = self._server.workspace
        uris = [folder.uri for folder in workspace.folders.values()] or [workspace.root_uri or ""]
        return [path for uri in uris if (path := path_of(uri))]

    def _log(self, kind: types.MessageType, path: Path, message: str) -> None:
        self._server.window_log_message(types.LogMessageParams(kind, f"{path}: {message}"))
