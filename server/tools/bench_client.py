"""The least of an editor: a blocking LSP client, so that the time measured is the server's."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil

Message = dict[str, Any]


class Editor:
    """A server with one file open."""

    def __init__(self, command: list[str], root: Path, path: Path, variables: Mapping[str, str]) -> None:
        pipe, environment = subprocess.PIPE, {**os.environ, **variables}
        self._server = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment
        )
        self._number = 0
        self._document = {"uri": path.as_uri()}
        self.text = path.read_text()
        markdown = {"textDocument": {"hover": {"contentFormat": ["markdown"]}}}
        self._ask(
            "initialize", {"processId": os.getpid(), "rootUri": root.as_uri(), "capabilities": markdown}
        )
        self._tell("initialized", {})
        opened = {**self._document, "languageId": "python", "version": 0, "text": self.text}
        self._tell("textDocument/didOpen", {"textDocument": opened})

    def close(self) -> None:
        self._server.kill()
        self._server.communicate()

    @property
    def megabytes(self) -> float:
        return float(psutil.Process(self._server.pid).memory_info().rss / 1e6)

    def edit(self, text: str) -> None:
        self._number += 1
        self.text, document = text, {**self._document, "version": self._number}
        self._tell("textDocument/didChange", {"textDocument": document, "contentChanges": [{"text": text}]})

    def save(self) -> None:
        self._tell("textDocument/didSave", {"textDocument": self._document})

    def hover(self, at: str) -> str:
        """At the start of the last place that reads `at`."""
        lines = self.text[: self.text.rindex(at)].split("\n")
        position = {"line": len(lines) - 1, "character": len(lines[-1])}
        return str(self._ask("textDocument/hover", {"textDocument": self._document, "position": position}))

    def await_diagnostics(self, count: int) -> None:
        def is_awaited(message: Message) -> bool:
            if message.get("method") != "textDocument/publishDiagnostics":
                return False
            shown = message["params"]
            return bool(shown["uri"] == self._document["uri"] and len(shown["diagnostics"]) == count)

        self._await(is_awaited)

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
