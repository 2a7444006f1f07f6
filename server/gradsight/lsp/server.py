"""`gradsight server`: the process around the handlers."""

from __future__ import annotations

import gc
import os
import sys
import threading
from functools import partial
from typing import BinaryIO

# How long the analysis thread may hold the GIL while another thread waits to pass a message on.
SWITCH_SECONDS = 0.001
# How long a thread that is stuck on a slow disk may hold up the exit.
EXIT_SECONDS = 10.0


def serve() -> int:
    incoming, outgoing = _take_streams()
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.disable()  # garbage.py says when to collect
    _load_protocol_types()
    from gradsight.lsp.connection import Connection
    from gradsight.lsp.handlers import Handlers

    connection = Connection(incoming, outgoing)
    handlers = Handlers(connection)
    gc.freeze()  # what the imports made lives for ever
    try:
        return connection.run()
    finally:
        handlers.stop()
        gc.freeze()  # or Python would search the whole analysis for cycles before it exits
        watchdog = threading.Timer(EXIT_SECONDS, os._exit, [1])
        watchdog.daemon = True
        watchdog.start()


def _load_protocol_types() -> None:
    """Import lsprotocol without the attrs features that go unused. Its 550 classes are half of start-up."""
    import attrs

    define = attrs.define
    attrs.define = partial(define, slots=False, repr=False, eq=False, on_setattr=attrs.setters.NO_OP)
    try:
        from lsprotocol import types
    finally:
        attrs.define = define
    for kind in vars(types).values():
        if isinstance(kind, type) and attrs.has(kind) and "__eq__" not in vars(kind):
            kind.__eq__ = _has_equal_fields  # type: ignore[method-assign]


def _has_equal_fields(first: object, second: object) -> bool:
    """A shared `__eq__` for lsprotocol's classes, so that attrs need not compile one for each."""
    return type(first) is type(second) and vars(first) == vars(second)


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """The protocol gets stdin and stdout to itself: no stray print and no child process can reach them."""
    incoming = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    outgoing = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdout = sys.stderr
    return incoming, outgoing
