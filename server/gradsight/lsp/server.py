"""`gradsight server`: the process around the handlers."""

from __future__ import annotations

import gc
import os
import sys
from functools import partial
from typing import BinaryIO, NoReturn

# How long the analysis thread may keep a message waiting, at each of its steps through the other threads.
SWITCH_SECONDS = 0.001
INTERRUPTED = 130


def serve() -> NoReturn:
    incoming, outgoing = _take_streams()
    sys.setswitchinterval(SWITCH_SECONDS)
    # What the imports make lives for ever, so neither now nor later need the collector look through it.
    gc.disable()
    _load_protocol_types()
    from gradsight.lsp.connection import Connection
    from gradsight.lsp.handlers import Handlers

    connection = Connection(incoming, outgoing)
    handlers = Handlers(connection)
    gc.freeze()
    gc.enable()
    try:
        status = connection.run()
    except SystemExit as fatal:
        status = fatal.code if isinstance(fatal.code, int) else 1
    except KeyboardInterrupt:
        status = INTERRUPTED
    handlers.stop()
    sys.stderr.flush()
    # One thread is blocked on stdin and another may be deep in an analysis. Neither holds anything to save.
    os._exit(status)


def _load_protocol_types() -> None:
    """Making lsprotocol's 550 classes is half of the start. A third of that goes on what no one here uses."""
    import attrs

    define = attrs.define
    attrs.define = partial(define, slots=False, repr=False, on_setattr=attrs.setters.NO_OP)
    try:
        import lsprotocol.types  # noqa: F401
    finally:
        attrs.define = define


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """The protocol gets stdin and stdout to itself: no stray print and no child process can reach them."""
    incoming = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    outgoing = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdout = sys.stderr
    return incoming, outgoing
