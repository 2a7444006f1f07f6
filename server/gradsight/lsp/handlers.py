"""Which message does what."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lsprotocol import types
from pygls.exceptions import JsonRpcException

from gradsight import __version__
from gradsight.lsp import answers
from gradsight.lsp.action_forms import APPLY_FIX, Action, as_declared, fingerprint
from gradsight.lsp.client import Dialect, death_of, items, member
from gradsight.lsp.commands import COMMANDS, Commands
from gradsight.lsp.configuration import SECTION, Configuration
from gradsight.lsp.connection import Connection
from gradsight.lsp.disk import WATCHERS
from gradsight.lsp.documents import Document, path_of
from gradsight.lsp.session import Outdated, Session
from gradsight.lsp.snapshot import WorkspaceSnapshot
from gradsight.lsp.worker import Urgency

_NEEDS_NAME = "gradsight: a buffer without a name is not checked. Use :write NAME.py, then :edit."
# How long diagnostics wait for the editor to give its settings.
SETTINGS_SECONDS = 2.0

T = TypeVar("T")


def _capabilities(dialect: Dialect) -> types.ServerCapabilities:
    # Markdown cells are wanted only so that cells are numbered as the user sees them.
    cells = [types.NotebookCellLanguage("python"), types.NotebookCellLanguage("markdown")]
    kinds = types.CodeActionOptions([types.CodeActionKind.Empty, answers.QUICK_FIX])
    commands = COMMANDS if dialect.action_literals else [*COMMANDS, APPLY_FIX]
    return types.ServerCapabilities(
        position_encoding=dialect.encoding,
        text_document_sync=types.TextDocumentSyncOptions(
            open_close=True, change=types.TextDocumentSyncKind.Full, save=True
        ),
        # Clients that are built on lsprotocol cannot decode a selector that has only cells.
        notebook_document_sync=types.NotebookDocumentSyncOptions(
            [types.NotebookDocumentFilterWithNotebook("*", cells)], save=True
        ),
        hover_provider=True,
        code_action_provider=kinds if dialect.action_literals else True,
        code_lens_provider=types.CodeLensOptions(),
        inlay_hint_provider=True,
        execute_command_provider=types.ExecuteCommandOptions(commands),
        workspace=types.WorkspaceOptions(types.WorkspaceFoldersServerCapabilities(True, True)),
    )


def _folders(params: Any) -> tuple[Path, ...]:
    uris = [member(folder, "uri") for folder in items(params, "workspaceFolders")]
    return tuple(path for uri in uris or [member(params, "rootUri")] if (path := path_of(uri)))


def _table(value: object, otherwise: Any) -> Any:
    return value if isinstance(value, dict) else otherwise


class Handlers:
    """The message handlers. Those that are not async take effect before the next message is read."""

    _session: Session

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._commands: Commands | None = None
        self._fetch: asyncio.Task[None] | None = None
        self._given: Any = {}  # the settings that the editor sent unasked
        connection.on(types.INITIALIZE, self._initialize)

    def stop(self) -> None:
        if self._commands is not None:
            self._commands.stop()

    def _initialize(self, params: Any) -> types.InitializeResult:
        options = member(params, "initializationOptions")
        dialect = Dialect.of(member(params, "capabilities"), options)
        self._given = _table(member(options, "settings"), {})
        is_trusted = member(options, "trusted") in (None, True)
        configuration = Configuration(_folders(params), self._given, is_trusted=is_trusted)
        self._session = Session(self._connection, dialect, configuration)
        self._commands = Commands(self._session)
        self._listen(self._commands)
        asyncio.get_running_loop().call_later(SETTINGS_SECONDS, self._session.is_configured.set)
        if type(process := member(params, "processId")) is int and process > 0:
            self._connection.spawn(self._follow(process))
        return types.InitializeResult(_capabilities(dialect), types.ServerInfo("gradsight", __version__))

    def _listen(self, commands: Commands) -> None:
        session, documents = self._session, self._session.documents
        touched, edited = session.touched, session.edited
        handlers: dict[str, Callable[[Any], object]] = {
            types.INITIALIZED: self._initialized,
            types.SHUTDOWN: self._shut_down,
            types.TEXT_DOCUMENT_DID_OPEN: self._opened,
            types.TEXT_DOCUMENT_DID_CHANGE: lambda p: edited(
                documents.change(p.text_document, p.content_changes)
            ),
            types.TEXT_DOCUMENT_DID_SAVE: lambda p: touched(documents.save(p.text_document.uri)),
            types.TEXT_DOCUMENT_DID_CLOSE: lambda p: touched(documents.close(p.text_document.uri)),
            types.NOTEBOOK_DOCUMENT_DID_OPEN: lambda p: touched(documents.open_notebook(p, self._home)),
            types.NOTEBOOK_DOCUMENT_DID_CHANGE: lambda p: edited(documents.change_notebook(p)),
            types.NOTEBOOK_DOCUMENT_DID_SAVE: lambda p: touched(documents.save(p.notebook_document.uri)),
            types.NOTEBOOK_DOCUMENT_DID_CLOSE: lambda p: touched(documents.close(p.notebook_document.uri)),
            types.WORKSPACE_DID_CHANGE_WATCHED_FILES: self._files_changed,
            types.WORKSPACE_DID_CHANGE_WORKSPACE_FOLDERS: self._folders_changed,
            types.WORKSPACE_DID_CHANGE_CONFIGURATION: self._settings_changed,
            types.TEXT_DOCUMENT_HOVER: self._hover,
            types.TEXT_DOCUMENT_CODE_ACTION: self._code_actions,
            types.TEXT_DOCUMENT_INLAY_HINT: self._inlay_hints,
            types.TEXT_DOCUMENT_CODE_LENS: self._code_lenses,
            types.WORKSPACE_EXECUTE_COMMAND: commands.execute,
            types.WINDOW_WORK_DONE_PROGRESS_CANCEL: lambda p: commands.cancel_progress(p.token),
        }
        for method, handler in handlers.items():
            self._connection.on(method, handler)

    @property
    def _home(self) -> Path:
        return self._session.configuration.home

    async def _follow(self, process: int) -> None:
        await death_of(process)
        self._connection.end()

    def _initialized(self, _: object) -> None:
        dialect = self._session.dialect
        wanted: dict[str, object] = {}
        if dialect.watches_files:
            wanted[types.WORKSPACE_DID_CHANGE_WATCHED_FILES] = {"watchers": WATCHERS}
        if dialect.registers_configuration:
            wanted[types.WORKSPACE_DID_CHANGE_CONFIGURATION] = {"section": SECTION}
        if wanted:
            listed = [{"id": name, "method": name, "registerOptions": how} for name, how in wanted.items()]
            self._connection.request(types.CLIENT_REGISTER_CAPABILITY, {"registrations": listed})
        self._renew_settings()

    def _shut_down(self, _: object) -> None:
        self._session.stop()
        self.stop()

    def _opened(self, params: types.DidOpenTextDocumentParams) -> None:
        # Neovim gives all unnamed buffers this URI, and takes what is sent for it to be about the folder "/".
        if params.text_document.uri == "file://":
            self._connection.show(types.MessageType.Warning, _NEEDS_NAME)
        else:
            self._session.touched(self._session.documents.open(params.text_document, self._home))

    def _files_changed(self, params: types.DidChangeWatchedFilesParams) -> None:
        self._session.watcher_saw({path for change in params.changes if (path := path_of(change.uri))})

    def _folders_changed(self, params: types.DidChangeWorkspaceFoldersParams) -> None:
        configuration = self._session.configuration
        removed = {path_of(folder.uri) for folder in params.event.removed}
        added = (path for folder in params.event.added if (path := path_of(folder.uri)))
        folders = dict.fromkeys([*(path for path in configuration.folders if path not in removed), *added])
        self._session.configure(replace(configuration, folders=tuple(folders)))
        self._renew_settings()

    def _settings_changed(self, params: types.DidChangeConfigurationParams) -> None:
        self._given = _table(member(params.settings, SECTION), self._given)
        self._renew_settings()

    def _renew_settings(self) -> None:
        session = self._session
        if self._fetch is not None:
            self._fetch.cancel()
        if session.dialect.gives_configuration:
            self._fetch = self._connection.spawn(self._fetch_settings())
        else:
            session.configure(replace(session.configuration, general=self._given))
            session.is_configured.set()

    async def _fetch_settings(self) -> None:
        session = self._session
        folders = session.configuration.folders
        asked = [{"section": SECTION}, *({"section": SECTION, "scopeUri": f.as_uri()} for f in folders)]
        answer = await self._connection.request(types.WORKSPACE_CONFIGURATION, {"items": asked})
        first, *rest = answer if isinstance(answer, list) and answer else [None]
        general = _table(first, self._given)
        by_folder = {
            folder: given for folder, given in zip(folders, rest, strict=False) if isinstance(given, dict)
        }
        session.configure(replace(session.configuration, general=general, by_folder=by_folder))
        session.is_configured.set()

    async def _hover(self, params: types.HoverParams) -> types.Hover | None:
        try:
            question = partial(answers.hover_at, params=params)
            return await self._session.ask(params.text_document.uri, question, Urgency.AWAITED)
        except Outdated:
            return None

    async def _code_actions(self, params: types.CodeActionParams) -> list[Action]:
        session, uri = self._session, params.text_document.uri
        if (document := session.documents.holding(uri)) is None:
            return []
        try:
            # Check the file first, so that the list of scripts with findings in it is up to date.
            await session.ask(uri, lambda snapshot, asked: snapshot.check(asked.path), Urgency.ACTIONS)
            if session.has_changed(uri, document):
                return []
            sources = session.publisher.sources_of(document.path)
            question = partial(answers.code_actions, params=params, sources=sources)
            texts = fingerprint(session.documents)
            actions = await session.ask(uri, question, Urgency.ACTIONS)
            return as_declared(actions or [], session.dialect, texts)
        except Outdated:
            return []

    async def _inlay_hints(self, params: types.InlayHintParams) -> list[types.InlayHint]:
        if self._session.dialect.refreshes_hints:
            self._session.wanted_refreshes.add(types.WORKSPACE_INLAY_HINT_REFRESH)
        return await self._decorations(params.text_document.uri, partial(answers.inlay_hints, params=params))

    async def _code_lenses(self, params: types.CodeLensParams) -> list[types.CodeLens]:
        if self._session.dialect.refreshes_lenses:
            self._session.wanted_refreshes.add(types.WORKSPACE_CODE_LENS_REFRESH)
        # If the editor cannot refresh lenses, a "Cancel" lens would stay after the probe has ended.
        is_probing = self._session.dialect.refreshes_lenses and bool(
            self._commands and self._commands.is_probing
        )
        uri, shows_flow = params.text_document.uri, self._session.dialect.shows_flow
        question = partial(answers.code_lenses, uri=uri, is_probing=is_probing, shows_flow=shows_flow)
        return await self._decorations(uri, question)

    async def _decorations(
        self, uri: str, question: Callable[[WorkspaceSnapshot, Document], list[T]]
    ) -> list[T]:
        try:
            return await self._session.ask(uri, question, Urgency.DECORATION) or []
        except Outdated:
            # An empty answer would make the hints or lenses on the screen flicker.
            code = types.LSPErrorCodes.ContentModified.value
            raise JsonRpcException("The document has changed.", code) from None
