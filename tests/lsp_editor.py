"""A stand-in for an editor: a pytest-lsp client that keeps buffers and talks to a real server process."""

import asyncio
import os
import re
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from lsprotocol import types
from pygls.protocol import default_converter
from pytest_lsp import ClientServerConfig, LanguageClient, client_capabilities
from pytest_lsp.client import DEFAULT_CLIENT_FEATURES, register_lsp_features

from gradsight.project.cache import FOLDER_VARIABLE

PATIENCE_SECONDS = 60
CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}
NOTED = (
    types.CLIENT_REGISTER_CAPABILITY,
    types.WORKSPACE_INLAY_HINT_REFRESH,
    types.WORKSPACE_CODE_LENS_REFRESH,
    "gradsight/flowChanged",
)

PER_SAMPLE = """\
import torch
from torch import nn

model = nn.Linear(4, 3)
criterion = nn.CrossEntropyLoss(reduction="none")
loss = criterion(model(torch.randn(8, 4)), torch.randint(3, (8,)))
loss.backward()
"""
REDUCED = PER_SAMPLE.replace('"none"', '"mean"')
ENGINE = """\
def train(model, criterion, loader, optimizer):
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = criterion(model(inputs), labels)
        loss.backward()
        optimizer.step()
"""
MAIN = """\
import torch
from torch import nn

from engine import train

model = nn.Linear(4, 3)
criterion = nn.CrossEntropyLoss(reduction="none")
loader = [(torch.randn(8, 4), torch.randint(3, (8,)))]
train(model, criterion, loader, torch.optim.SGD(model.parameters(), lr=0.1))
"""


def server_after(set_up):
    """The command for a server in which the code `set_up` has run first."""
    return [sys.executable, "-c", f"{set_up}\nfrom gradsight.cli.main import main\nexit(main(['server']))"]


# Its probes are real, but forked from one process that has torch.
TESTS = Path(__file__).parent
FORKING = server_after(
    f"import sys; sys.path += {[str(TESTS), str(TESTS / 'probe')]}\n"
    "import probing; probing.atexit = type('', (), {'register': id})\n"
    "from gradsight.probe.runner import Prober\n"
    "Prober.run = lambda _, request, *__: probing.forked_run(request)"
)


def codes(diagnostics):
    return [diagnostic.code for diagnostic in diagnostics]


def server_environment(**more):
    return {**os.environ, **more}


def modern_capabilities(watches_files=False):
    """What today's editors offer beyond pytest-lsp's profile."""
    capabilities = client_capabilities("visual-studio-code")
    capabilities.workspace.inlay_hint = types.InlayHintWorkspaceClientCapabilities(refresh_support=True)
    capabilities.workspace.code_lens = types.CodeLensWorkspaceClientCapabilities(refresh_support=True)
    capabilities.workspace.did_change_watched_files.dynamic_registration = watches_files
    return capabilities


async def until(condition):
    """The first true value of `condition()`."""
    for _ in range(PATIENCE_SECONDS * 100):
        if value := condition():
            return value
        await asyncio.sleep(0.01)
    raise TimeoutError("it never happened")


class Editor:
    def __init__(self, root, encoding):
        self.root = root
        self.codec, self.unit = CODECS[encoding]
        self.buffers = {}
        self.versions = {}
        self.published = []
        self.client = None
        self.capabilities = None
        self.settings = {}  # by folder URI, or None for all
        self.statuses = []
        self.requests = []  # the server's, as method and parameters
        self._seen = {}

    def make_client(self):
        def record(params):
            self.published.append(params)

        def configuration(params):
            return [self.settings.get(item.scope_uri, self.settings.get(None)) for item in params.items]

        def status(params):
            self.statuses.append(params.probe)

        def noting(method):
            def note(*params):
                self.requests.append((method, *params))

            return note

        client = LanguageClient(converter_factory=default_converter)
        features = {
            types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS: record,
            types.WORKSPACE_CONFIGURATION: configuration,
            "gradsight/status": status,
            **{method: noting(method) for method in NOTED},
        }
        register_lsp_features(client, {**DEFAULT_CLIENT_FEATURES, **features})
        return client

    def configure(self, settings, folder=None):
        self.settings[folder and folder.as_uri()] = settings
        self.client.workspace_did_change_configuration(types.DidChangeConfigurationParams(None))

    def shown(self, name):
        """The diagnostics that are on the screen now, or None before the first."""
        latest = (params for params in reversed(self.published) if params.uri == self.uri(name))
        return next((list(params.diagnostics) for params in latest), None)

    async def shows(self, name, expected, view=codes):
        """Waits until `view` of the file's diagnostics is as expected, and gives them."""
        try:
            await until(lambda: self.shown(name) is not None and view(self.shown(name)) == expected)
        except TimeoutError:
            raise AssertionError(f"{name} shows {self.shown(name)}") from None
        return self.shown(name)

    async def settled(self):
        """Time for what must not happen to happen: past the debounce, and past the work that was queued."""
        await asyncio.sleep(0.3)
        for name in list(self.buffers):
            await self.actions(name, types.Position(0, 0))

    async def message(self):
        """The next message that is shown to the user."""
        await until(lambda: self.client.messages)
        return self.client.messages.pop(0).message

    async def hints(self, name):
        """Each with the text before it on its line."""
        everywhere = types.Range(types.Position(0, 0), types.Position(10_000, 0))
        params = types.InlayHintParams(self._identifier(name), everywhere)
        found = await asyncio.wait_for(self.client.text_document_inlay_hint_async(params), PATIENCE_SECONDS)
        before = (types.Range(types.Position(hint.position.line, 0), hint.position) for hint in found)
        return [
            (self.covered(name, span).strip(), hint.label) for span, hint in zip(before, found, strict=True)
        ]

    async def lenses(self, name):
        request = self.client.text_document_code_lens_async(types.CodeLensParams(self._identifier(name)))
        return list(await asyncio.wait_for(request, PATIENCE_SECONDS))

    async def execute(self, command, *arguments):
        params = types.ExecuteCommandParams(command, list(arguments))
        return await asyncio.wait_for(
            self.client.workspace_execute_command_async(params), 3 * PATIENCE_SECONDS
        )

    def uri(self, name):
        return name if ":" in name else (self.root / name).as_uri()

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(text.encode())

    def text(self, name):
        return self.buffers[name] if name in self.buffers else (self.root / name).read_bytes().decode()

    def open(self, name, text=None):
        self.buffers[name] = self.text(name) if text is None else text
        self.versions[name] = 1
        item = types.TextDocumentItem(self.uri(name), "python", 1, self.buffers[name])
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))

    def change(self, name, text):
        self.buffers[name] = text
        self.versions[name] += 1
        self.client.text_document_did_change(
            types.DidChangeTextDocumentParams(
                types.VersionedTextDocumentIdentifier(uri=self.uri(name), version=self.versions[name]),
                [types.TextDocumentContentChangeWholeDocument(text)],
            )
        )

    def save(self, name):
        self.client.text_document_did_save(types.DidSaveTextDocumentParams(self._identifier(name)))

    def close(self, name):
        del self.buffers[name], self.versions[name]
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(self._identifier(name)))

    async def diagnostics(self, name):
        """The next diagnostics for the file's current version that this method has not yet returned."""

        async def arrival():
            while True:
                for index in range(self._seen.get(name, 0), len(self.published)):
                    params = self.published[index]
                    if (params.uri, params.version) == (self.uri(name), self.versions.get(name)):
                        self._seen[name] = index + 1
                        return list(params.diagnostics)
                await asyncio.sleep(0.01)

        return await asyncio.wait_for(arrival(), PATIENCE_SECONDS)

    async def hover(self, name, position):
        request = self.client.text_document_hover_async(types.HoverParams(self._identifier(name), position))
        return await asyncio.wait_for(request, PATIENCE_SECONDS)

    async def actions(self, name, start, end=None, only=("quickfix",)):
        context = types.CodeActionContext(diagnostics=[], only=only)
        params = types.CodeActionParams(self._identifier(name), types.Range(start, end or start), context)
        request = self.client.text_document_code_action_async(params)
        return list(await asyncio.wait_for(request, PATIENCE_SECONDS))

    def at(self, name, snippet):
        """Where the first `snippet` starts."""
        text = self.text(name)
        lines = re.split(r"\r\n|\r|\n", text[: text.index(snippet)])
        return types.Position(len(lines) - 1, len(lines[-1].encode(self.codec)) // self.unit)

    def covered(self, name, span):
        text = self.text(name)
        return text[self._offset(text, span.start) : self._offset(text, span.end)]

    def edited(self, name, action):
        """The file's text with the action applied."""
        changes = action.edit.changes or {c.text_document.uri: c.edits for c in action.edit.document_changes}
        text, pieces, done = self.text(name), [], 0
        for edit in sorted(changes[self.uri(name)], key=lambda edit: self._offset(text, edit.range.start)):
            pieces += [text[done : self._offset(text, edit.range.start)], edit.new_text]
            done = self._offset(text, edit.range.end)
        return "".join(pieces) + text[done:]

    def logged(self):
        return [params.message for params in self.client.log_messages]

    def _offset(self, text, position):
        start = [0, *(match.end() for match in re.finditer(r"\r\n|\r|\n", text))][position.line]
        before = text[start:].encode(self.codec)[: position.character * self.unit]
        return start + len(before.decode(self.codec))

    def _identifier(self, name):
        return types.TextDocumentIdentifier(self.uri(name))


@asynccontextmanager
async def editing(
    root,
    command=None,
    encoding="utf-16",
    capabilities=None,
    folders=None,
    env=None,
    settings=None,
    options=None,
    ends_in_order=True,
):
    editor = Editor(root, encoding)
    editor.settings[None] = settings
    env = {**(env or server_environment()), FOLDER_VARIABLE: os.environ[FOLDER_VARIABLE]}
    capabilities = capabilities or modern_capabilities()
    capabilities.general = types.GeneralClientCapabilities(position_encodings=[encoding])
    command = command or [sys.executable, "-m", "gradsight", "server", "--stdio"]
    client = editor.client = await ClientServerConfig(command, editor.make_client, server_env=env).start()
    try:
        named = [types.WorkspaceFolder(f.as_uri(), f.name) for f in ([root] if folders is None else folders)]
        params = types.InitializeParams(capabilities, workspace_folders=named, initialization_options=options)
        result = await asyncio.wait_for(client.initialize_session(params), PATIENCE_SECONDS)
        editor.capabilities = result.capabilities
        yield editor
        if not ends_in_order:
            return
        await asyncio.wait_for(client.shutdown_session(), PATIENCE_SECONDS)
        assert client.error is None
        assert client.messages == [], "no test expected these"
        assert client._server.returncode == 0
    finally:
        if client._server.returncode is None:
            client._server.kill()
        await client.stop()
