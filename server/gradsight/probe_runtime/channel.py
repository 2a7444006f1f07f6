"""Events for gradsight: lines of JSON, which every process of the run appends to one file."""

from __future__ import annotations

import json
import os
import sys
import traceback
from contextlib import suppress
from os import _exit, close, write
from os import open as _open
from typing import Any, NoReturn

from . import device_errors

_FLAGS = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)
_path = ""
_noted: set[str] = set()


def connect(scratch: str) -> None:
    global _path
    _path = os.path.join(scratch, "events")


def send(event: str, **facts: Any) -> None:
    line = "\n" + json.dumps({"event": event, **facts}, default=str) + "\n"
    # Opened each time, since a program may close descriptors that it does not know.
    with suppress(FileNotFoundError):  # the run is over
        descriptor = _open(_path, _FLAGS)
        try:
            write(descriptor, line.encode())
        finally:
            close(descriptor)


def note(text: str) -> None:
    if text not in _noted and len(_noted) < 20:
        _noted.add(text)
        send("note", text=text)


def own_error() -> None:
    """For an exception in the probe's own work, which must not change what the program does."""
    error = sys.exc_info()[1]
    if error and (device_errors.has_failed(error) or device_errors.is_out_of_memory(error)):
        raise error  # the program's own GPU error, which surfaced in the probe's call
    text = traceback.format_exc()
    if text not in _noted:
        _noted.add(text)
        send("internal", text=text)


def end(how: str, **facts: Any) -> NoReturn:
    """Leaves at once: a `finally` or an exit handler would go on to validate, save and upload."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    send("end", how=how, **facts)
    _exit(0)


def give_up(kind: str, message: str) -> NoReturn:
    end("unprepared", error={"types": [kind], "message": message})
