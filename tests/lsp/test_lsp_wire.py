"""What no well-behaved client sends, and how the server ends."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from lsp_editor import PATIENCE_SECONDS, PER_SAMPLE, REDUCED, server_environment

PARSE_ERROR, INVALID_REQUEST, NO_METHOD, INVALID_PARAMS, NOT_INITIALIZED = (
    -32700,
    -32600,
    -32601,
    -32602,
    -32002,
)


class Wire:
    def __init__(self, process):
        self.process = process
        self.notifications = []

    def write(self, body):
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def send(self, method, params=None, **more):
        self.write(json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **more}).encode())

    def read(self):
        length = 0
        while line := self.process.stdout.readline().strip():
            length = int(line.split()[1]) if line.startswith(b"Content-Length") else length
        return json.loads(self.process.stdout.read(length))

    def reply(self):
        while "method" in (message := self.read()):
            self.notifications.append(message)
        return message

    def diagnostics(self, uri):
        """The first that are published for it."""
        while not (found := [each for each in self.notifications if each["params"].get("uri") == uri]):
            self.notifications.append(self.read())
        return found[0]["params"]["diagnostics"]

    def ask(self, method, params=None):
        self.send(method, params, id=1)
        return self.reply()

    def start(self, **params):
        self.ask("initialize", {"capabilities": {}, **params})
        self.send("initialized", {})

    def status(self):
        return self.process.wait(PATIENCE_SECONDS)


@contextmanager
def server():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "gradsight", "server"]
    with subprocess.Popen(command, env=server_environment(), **pipes) as process:
        try:
            yield Wire(process)
        finally:
            process.kill()
        assert process.stderr.read() == b""


def opening(uri, text, language="python"):
    return {"textDocument": {"uri": uri, "languageId": language, "version": 1, "text": text}}


def at(uri, line=6):
    return {"textDocument": {"uri": uri}, "position": {"line": line, "character": 0}}


def test_malformed_messages_are_answered_and_cost_nothing(tmp_path):
    uri = (tmp_path / "train.py").as_uri()
    with server() as wire:
        assert wire.ask("textDocument/hover", at(uri))["error"]["code"] == NOT_INITIALIZED
        wire.start(
            capabilities={"general": 5, "workspace": []}, workspaceFolders=[7, {}], initializationOptions="x"
        )
        wire.send("textDocument/didOpen", opening(uri, PER_SAMPLE))
        for body, code in [
            (b"{not json", PARSE_ERROR),
            (b"\xff\xfe\xfd", PARSE_ERROR),
            (b"[" * 100_000, PARSE_ERROR),
            (b"[]", INVALID_REQUEST),
            (b'{"jsonrpc": "2.0", "id": 1}', INVALID_REQUEST),
            (b'{"jsonrpc": "2.0", "id": [], "method": "shutdown"}', INVALID_REQUEST),
        ]:
            wire.write(body)
            assert wire.reply()["error"]["code"] == code
        assert wire.ask("textDocument/rename", at(uri))["error"]["code"] == NO_METHOD
        assert wire.ask("initialize", {})["error"]["code"] == INVALID_REQUEST
        requests = ["hover", "codeAction", "inlayHint", "codeLens"]
        for method in [*(f"textDocument/{name}" for name in requests), "workspace/executeCommand"]:
            for params in (None, {}, [], "x", {"textDocument": 1, "position": None}):
                assert wire.ask(method, params)["error"]["code"] == INVALID_PARAMS
        assert wire.ask("textDocument/hover", at(uri, -1))["error"]["code"] == INVALID_PARAMS

        notifications = [
            *(
                f"{kind}Document/did{event}"
                for kind in ("text", "notebook")
                for event in ("Open", "Change", "Save", "Close")
            ),
            *(f"workspace/didChange{what}" for what in ("Configuration", "WatchedFiles", "WorkspaceFolders")),
            *("$/cancelRequest", "window/workDoneProgress/cancel", "$/unheardOf"),
        ]
        for method in notifications:
            for params in (None, {}, [], {"textDocument": None, "id": 99, "settings": [], "token": {}}):
                wire.send(method, params)
        unknown = {"uri": uri + "x", "version": 2}
        wire.send("textDocument/didChange", {"textDocument": unknown, "contentChanges": [{"text": ""}]})
        wire.send("textDocument/didClose", {"textDocument": unknown})
        wire.send("textDocument/didOpen", opening(uri + "y", "x = '\ud800'\n"))
        wire.write(b'{"jsonrpc": "2.0", "id": "never asked", "result": 1}')
        wire.process.stdin.write(b"stray words\r\n\r\n")

        assert "not a scalar" in wire.ask("textDocument/hover", at(uri))["result"]["contents"]["value"]
        assert wire.ask("textDocument/hover", at(uri + "y", 0))["result"] is None
        assert wire.ask("shutdown")["result"] is None
        assert wire.ask("textDocument/hover", at(uri))["error"]["code"] == INVALID_REQUEST
        wire.send("exit")
        assert wire.status() == 0


def test_values_that_a_later_protocol_may_add_are_tolerated(tmp_path):
    uri, book = (tmp_path / "train.py").as_uri(), (tmp_path / "book.ipynb").as_uri()
    literals = {"codeActionKind": {"valueSet": ["quickfix", "wish"]}}
    capabilities = {
        "general": {"positionEncodings": ["utf-7", "utf-32"]},
        "workspace": {"workspaceEdit": {"resourceOperations": ["copy"], "failureHandling": "pray"}},
        "textDocument": {
            "hover": {"contentFormat": ["html", "markdown"]},
            "codeAction": {"codeActionLiteralSupport": literals},
            "publishDiagnostics": {"tagSupport": {"valueSet": [99]}},
        },
    }
    with server() as wire:
        started = wire.ask("initialize", {"capabilities": capabilities, "trace": "chatty"})["result"]
        assert started["capabilities"]["positionEncoding"] == "utf-32"
        wire.send("initialized", {})
        wire.send("workspace/didChangeWatchedFiles", {"changes": [{"uri": uri, "type": 99}]})
        wire.send("textDocument/didOpen", opening(uri, PER_SAMPLE, language="python-next"))
        line = dict.fromkeys(("start", "end"), at(uri)["position"])
        theirs = {"range": line, "message": "another server's", "severity": 99, "tags": [1, 99]}
        context = {"diagnostics": [theirs], "only": ["wish", "quickfix"], "triggerKind": 99}
        asked = {"textDocument": {"uri": uri}, "range": line, "context": context}
        fix = wire.ask("textDocument/codeAction", asked)["result"][0]
        assert "changes" in fix["edit"] and "isPreferred" not in fix

        cells = [{"kind": 99, "document": "cell:chart"}, {"kind": 2, "document": "cell:code"}]
        notebook = {"uri": book, "notebookType": "jupyter-notebook", "version": 1, "cells": cells}
        texts = [opening("cell:code", PER_SAMPLE)["textDocument"]]
        wire.send("notebookDocument/didOpen", {"notebookDocument": notebook, "cellTextDocuments": texts})
        hover = wire.ask("textDocument/hover", at("cell:code"))["result"]["contents"]
        assert hover["kind"] == "markdown" and "not a scalar" in hover["value"]

        assert "\nbook.ipynb:cell 2:5: " in wire.diagnostics("cell:code")[0]["message"]
        assert not [each for each in wire.notifications if each["method"].startswith("window/")]


def test_in_a_flood_of_edits_every_request_gets_one_reply_and_the_last_is_right(tmp_path):
    uri = (tmp_path / "train.py").as_uri()
    with server() as wire:
        wire.start()
        wire.send("textDocument/didOpen", opening(uri, REDUCED))
        # Few enough that the replies fit the pipe, which nobody reads meanwhile.
        for version in range(2, 1001):
            text = (REDUCED if version % 2 else PER_SAMPLE) + f"step = {version}\n"
            change = {"textDocument": {"uri": uri, "version": version}, "contentChanges": [{"text": text}]}
            wire.send("textDocument/didChange", change)
            if version % 10 == 0:
                wire.send("textDocument/hover", at(uri), id=version)
            if version % 20 == 10:
                wire.send("$/cancelRequest", {"id": version})
        replies = {reply["id"]: reply for reply in (wire.reply() for _ in range(100))}
        assert sorted(replies) == list(range(10, 1001, 10))
        assert "not a scalar" in replies[1000]["result"]["contents"]["value"]
        answered = [reply["result"] for reply in replies.values() if reply.get("result")]
        assert all("not a scalar" in hover["contents"]["value"] for hover in answered), "it saw a later text"


def test_exit_without_shutdown_is_a_failure():
    with server() as wire:
        wire.start()
        wire.send("exit")
        assert wire.status() == 1


def test_the_server_ends_with_its_client_though_stdin_stays_open():
    with (
        subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as client,
        server() as wire,
    ):
        wire.start(processId=client.pid)
        assert wire.ask("textDocument/hover", at("file:///none.py"))["result"] is None
        client.communicate(b"\n")
        assert wire.status() == 0


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to handle")
def test_the_server_ends_when_it_is_told_to_or_nobody_listens():
    with server() as wire:
        wire.start()
        wire.process.terminate()
        assert wire.status() == 0
    with server() as wire:
        wire.process.stdout.close()
        wire.send("initialize", {}, id=1)
        assert wire.status() == 0
