"""A minimal blocking LSP client, so that the time measured is the server's."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

Message = dict[str, Any]


class Server(NamedTuple):
    command: list[str]
    variables: Mapping[str, str] = {}
    options: Mapping[str, object] = {}


class Editor:
    def __init__(self, server: Server, root: Path) -> None:
        pipe, environment = subprocess.PIPE, {**os.environ, **server.variables}
        self._server = subprocess.Popen(
            server.command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment
        )
        self._number = 0
        self._open: set[Path] = set()
        markdown = {"textDocument": {"hover": {"contentFormat": ["markdown"]}}}
        start = {"processId": os.getpid(), "rootUri": root.as_uri(), "capabilities": markdown}
        self._ask("initialize", {**start, "initializationOptions": server.options})
        self._tell("initialized", {})

    def close(self) -> None:
        self._server.kill()
        self._server.communicate()

    @property
    def megabytes(self) -> float:
        return float(psutil.Process(self._server.pid).memory_info().rss / 1e6)

    def show(self, path: Path, text: str) -> None:
        """Open the file with this text, or edit it."""
        self._number += 1
        document = {"uri": path.as_uri(), "version": self._number}
        if path in self._open:
            self._tell(
                "textDocument/didChange", {"textDocument": document, "contentChanges": [{"text": text}]}
            )
        else:
            self._open.add(path)
            language = "python" if path.suffix == ".py" else path.suffix[1:]
            self._tell(
                "textDocument/didOpen", {"textDocument": {**document, "languageId": language, "text": text}}
            )

    def hover(self, path: Path, line: int, column: int) -> str:
        """`line` and `column` count from 1."""
        position = {"line": line - 1, "character": column - 1}
        found = self._ask(
            "textDocument/hover", {"textDocument": {"uri": path.as_uri()}, "position": position}
        )
        return str(found or "")

    def await_diagnostics(self, path: Path) -> None:
        """Wait for the diagnostics of the latest edit. Saving skips the server's pause for more typing."""
        wanted = {"uri": path.as_uri(), "version": self._number}
        self._tell("textDocument/didSave", {"textDocument": {"uri": path.as_uri()}})
        self._await(
            lambda message: (
                message.get("method") == "textDocument/publishDiagnostics"
                and all(message["params"].get(key) == value for key, value in wanted.items())
            )
        )

    def _tell(self, method: str, params: Message, **more: int) -> None:
        assert self._server.stdin
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **more}).encode()
        self._server.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._server.stdin.flush()

    def _ask(self, method: str, params: Message) -> object:
        self._number += 1
        self._tell(method, params, id=self._number)
        return self._await(lambda message: message.get("id") == self._number and "method" not in message).get(
            "result"
        )

    def _await(self, is_awaited: Callable[[Message], bool]) -> Message:
        assert self._server.stdout
        while True:
            length = 0
            while header := self._server.stdout.readline().strip():
                if header.lower().startswith(b"content-length"):
                    length = int(header.split(b":")[1])
            if not length:
                raise SystemExit(f"{self._server.args!r} ended")
            message: Message = json.loads(self._server.stdout.read(length))
            if is_awaited(message):
                return message
