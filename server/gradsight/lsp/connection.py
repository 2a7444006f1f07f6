"""JSON-RPC with the editor, until it leaves or dies.

pygls decodes, dispatches and encodes. Its own read loop is not used, since that leaves a malformed request
unanswered, takes three trips through a thread pool for each message, and cannot end while stdin is open.
"""

from __future__ import annotations

import asyncio
import json
import logging
import re
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from enum import Enum, EnumMeta
from itertools import count
from typing import Any, BinaryIO

from cattrs import Converter
from lsprotocol import types
from lsprotocol.converters import get_converter
from pygls.exceptions import JsonRpcException
from pygls.protocol import JsonRPCProtocol, JsonRPCRequestMessage
from pygls.server import JsonRPCServer

from gradsight.syntax.faults import internal_error

REFUSED = object()
# Not anchored, so that the stream recovers after a body that was longer than its header said.
_LENGTH = re.compile(rb"content-length: *(\d{1,9})\s*$", re.IGNORECASE)


def _bodies(stream: BinaryIO) -> Iterator[bytes]:
    length = None
    while line := stream.readline():
        if header := _LENGTH.search(line):
            length = int(header[1])
        elif length is not None and not line.strip():
            yield stream.read(length)
            length = None


class _Protocol(JsonRPCProtocol):
    def get_message_type(self, method: str) -> type[Any] | None:
        return types.METHOD_TO_TYPES.get(method, (None,))[0]


def _tolerant_converter() -> Converter:
    """LSP lets a client send values that its enumerations gained later. Such a value is kept as it came."""

    def known_or_plain(value: object, enumeration: type[Enum]) -> object:
        return next((known for known in enumeration if known.value == value), value)

    converter = get_converter()
    for enumeration in types.ALL_TYPES_MAP.values():
        if isinstance(enumeration, EnumMeta):
            converter.register_structure_hook(enumeration, known_or_plain)
    return converter


def without_links(message: str) -> str:
    """Break Markdown links. Messages quote the user's text, and VS Code would link [text](command:...)."""
    return message.replace("](", "] (")


class Connection(JsonRPCServer):
    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        super().__init__(_Protocol, _tolerant_converter)
        # pygls would print a traceback for each request that is answered with an error.
        logging.getLogger("pygls").setLevel(logging.CRITICAL)
        self._incoming, self._outgoing = incoming, outgoing
        self._handled: set[str] = {types.CANCEL_REQUEST}
        self._tasks: set[asyncio.Task[None]] = set()
        self._awaited: dict[str, asyncio.Future[Any]] = {}
        self._numbers = count(1)
        self._is_initialized = self._is_shut_down = False
        self._ended = asyncio.Event()
        self._status = 0
        self.protocol.set_writer(self)

    def run(self) -> int:
        """Serve, and give the exit status."""
        # Not asyncio.run, which would wait for the thread of a probe that has not been told to stop yet.
        loop = asyncio.new_event_loop()
        try:
            loop.run_until_complete(self._serve())
        finally:
            loop.set_exception_handler(lambda *_: None)  # the tasks that are left need no mention
        return self._status

    def end(self) -> None:
        self._ended.set()

    def on(self, method: str, handler: Callable[[Any], object]) -> None:
        """A handler that is not async takes effect before the next message is looked at."""
        self._handled.add(method)
        self.protocol.fm.features[method] = handler

    def notify(self, method: str, params: object) -> None:
        self.protocol.notify(method, params)

    def request(self, method: str, params: dict[str, Any] | None = None) -> asyncio.Future[Any]:
        """The editor's answer as plain JSON, or REFUSED. It need not be awaited."""
        identifier = f"gradsight-{next(self._numbers)}"
        answer = self._awaited[identifier] = asyncio.get_running_loop().create_future()
        answer.add_done_callback(lambda _: self._awaited.pop(identifier))
        self._send({"id": identifier, "method": method, **({"params": params} if params else {})})
        return answer

    def show(self, kind: types.MessageType, message: str) -> None:
        self.notify(types.WINDOW_SHOW_MESSAGE, types.ShowMessageParams(kind, without_links(message)))

    def log(self, kind: types.MessageType, message: str) -> None:
        self.notify(types.WINDOW_LOG_MESSAGE, types.LogMessageParams(kind, message))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run in the background. An exception is logged, and ends only that task."""

        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.log(types.MessageType.Error, internal_error(error))

        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop alone would not keep it alive
        task.add_done_callback(finished)
        return task

    def report_server_error(self, error: Exception, source: object) -> None:
        if getattr(error, "code", None) in (None, types.ErrorCodes.InternalError):
            self.log(types.MessageType.Error, internal_error(error))

    def write(self, data: bytes) -> None:
        try:
            self._outgoing.write(data)
            self._outgoing.flush()
        except (OSError, ValueError):
            self.close()

    def close(self) -> None:
        with suppress(OSError):
            self._outgoing.close()
        self.end()

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        if sys.platform != "win32":
            for number in (signal.SIGTERM, signal.SIGHUP):
                loop.add_signal_handler(number, self.end)

        def read() -> None:
            with suppress(RuntimeError):  # the loop has closed
                with suppress(OSError):
                    for body in _bodies(self._incoming):
                        loop.call_soon_threadsafe(inbox.put_nowait, body)
                loop.call_soon_threadsafe(inbox.put_nowait, None)

        threading.Thread(target=read, name="stdin", daemon=True).start()
        self.spawn(self._receive_all(inbox))
        await self._ended.wait()

    async def _receive_all(self, inbox: asyncio.Queue[bytes | None]) -> None:
        while (body := await inbox.get()) is not None:
            try:
                self._receive(body)
            except Exception as error:
                self.log(types.MessageType.Error, internal_error(error))
            await asyncio.sleep(0)  # let an async handler start before the next message changes the text
        self.end()

    def _receive(self, body: bytes) -> None:
        try:
            message = json.loads(body)
        except (ValueError, RecursionError):
            return self._refuse(None, types.ErrorCodes.ParseError, "The message is not JSON.")
        if not isinstance(message, dict):
            return self._refuse(None, types.ErrorCodes.InvalidRequest, "The message is not an object.")
        method, identifier = message.get("method"), message.get("id")
        has_id = type(identifier) in (int, str)
        if "id" not in message and isinstance(method, str):
            self._receive_notification(method, message)
        elif has_id and isinstance(method, str) and message.get("jsonrpc") == JsonRPCProtocol.VERSION:
            self._receive_request(method, message)
        elif method is None and ("result" in message or "error" in message):
            self._settle(message)
        else:
            self._refuse(identifier if has_id else None, types.ErrorCodes.InvalidRequest, "Not a request.")

    def _receive_notification(self, method: str, message: dict[str, Any]) -> None:
        if method == types.EXIT:
            self._status = 0 if self._is_shut_down else 1
            self.end()
        elif method in self._handled and self._is_initialized and not self._is_shut_down:
            if not self._handle(message):
                self.log(types.MessageType.Warning, f"A malformed {method} was ignored.")

    def _receive_request(self, method: str, message: dict[str, Any]) -> None:
        identifier, codes = message["id"], types.ErrorCodes
        if self._is_shut_down:
            self._refuse(identifier, codes.InvalidRequest, "The server has shut down.")
        elif method == types.INITIALIZE:
            if self._is_initialized or not isinstance(message.get("params"), dict):
                return self._refuse(
                    identifier, codes.InvalidRequest, "Send initialize once, with parameters."
                )
            self._is_initialized = True
            # Left as plain JSON: decoding is slow, and fails on a capability that lsprotocol does not know.
            request = JsonRPCRequestMessage(identifier, method, JsonRPCProtocol.VERSION, message["params"])
            self.protocol.handle_message(request)
        elif not self._is_initialized:
            self._refuse(identifier, codes.ServerNotInitialized, "Send initialize first.")
        elif method not in self._handled:
            self._refuse(identifier, codes.MethodNotFound, f"gradsight does not offer {method}.")
        elif method == types.SHUTDOWN:
            self._is_shut_down = True
            self._handle({**message, "params": None})
        elif not self._handle(message):
            self._refuse(identifier, codes.InvalidParams, f"The parameters of {method} are malformed.")

    def _settle(self, response: dict[str, Any]) -> None:
        answer = self._awaited.get(str(response.get("id")))
        if answer is not None and not answer.done():
            answer.set_result(REFUSED if response.get("error") else response.get("result"))

    def _handle(self, message: dict[str, Any]) -> bool:
        """False if the message does not fit its method."""
        try:
            decoded = self.protocol.structure_message({**message, "jsonrpc": JsonRPCProtocol.VERSION})
        except JsonRpcException:
            return False
        self.protocol.handle_message(decoded)
        return True

    def _refuse(self, identifier: object, code: types.ErrorCodes, reason: str) -> None:
        self._send({"id": identifier, "error": {"code": code.value, "message": reason}})

    def _send(self, message: dict[str, Any]) -> None:
        body = json.dumps({"jsonrpc": JsonRPCProtocol.VERSION, **message}).encode()
        self.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
