"""Where in the user's own code the program is."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from itertools import islice
from types import CodeType, FrameType, TracebackType
from typing import Any, Iterator, Optional, Tuple

from . import channel
from .patching import Function, when_imported, wrap

# A path, the first and last line, and from Python 3.11 on the columns.
Place = Tuple[str, int, int, Optional[int], Optional[int]]

_LIBRARIES = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(os.path.abspath(__file__)) + os.sep)
_INSTALLED = (os.sep + "site-packages" + os.sep, os.sep + "dist-packages" + os.sep)
_LAUNCHERS = ("torch", "accelerate", "deepspeed", "lightning", "pytest")
MAX_CALLERS = 50  # a timer that starts its successor would add to them for ever
_users: list[str] = []  # paths that count as the user's, even if installed
_paths: dict[str, str] = {}  # empty for a library
_places: dict[tuple[int, int], tuple[Place, CodeType]] = {}
_unsent: list[Place] = []
_thread = threading.local()  # its `callers` are the stack that started the thread or its job
_backwards: list[list[Place]] = []  # the stack of each running backward
latest_error = ""  # the last error that a fault was sent for


def count_as_users(script: str | None, module: str | None) -> None:
    name = module.partition(".")[0] if module else None
    if name in _LAUNCHERS:
        return
    _users.extend(
        [script] if script else [f"{folder}{name}{end}" for folder in _INSTALLED for end in (os.sep, ".py")]
    )


def path_of(filename: str) -> str:
    if filename not in _paths:
        path = os.path.abspath(filename)
        is_library = path.startswith(_LIBRARIES) or any(folder in path for folder in _INSTALLED)
        is_users = not is_library or any(part in path for part in _users)
        _paths[filename] = path if is_users and "<" not in filename[:1] and os.path.isfile(path) else ""
    return _paths[filename]


def is_users(frame: FrameType) -> bool:
    return bool(path_of(frame.f_code.co_filename))


def _place(code: CodeType, instruction: int, line: int | None) -> Place:
    first, last, column, end_column = None, None, None, None
    if hasattr(code, "co_positions") and instruction >= 0:
        first, last, column, end_column = next(islice(code.co_positions(), instruction // 2, None))
    line = first or line or code.co_firstlineno
    return _paths[code.co_filename], line, last or line, column, end_column


def of_frame(frame: FrameType, code: CodeType) -> Place:
    key = id(code), frame.f_lasti
    known = _places.get(key)
    if known is None:
        known = _places[key] = _place(code, frame.f_lasti, frame.f_lineno), code
        _unsent.append(known[0])
        stack(frame.f_back)  # its callers' lines have run too
    return known[0]


def of_function(function: Any) -> Place | None:
    """Where it is defined, if that is in the user's code."""
    code = getattr(function, "__code__", None)
    return _place(code, -1, None) if code is not None and path_of(code.co_filename) else None


def here(frame: FrameType | None) -> Place | None:
    """The innermost place in the user's code, from `frame` outwards. It runs for every operation."""
    while frame is not None:
        code = frame.f_code
        path = _paths.get(code.co_filename)
        if path or (path is None and path_of(code.co_filename)):
            return of_frame(frame, code)
        frame = frame.f_back
    return next(iter(_callers()), None)


def _callers() -> list[Place]:
    """The stack that started this thread. Autograd's own threads use that of the running backward."""
    callers: list[Place] | None = getattr(_thread, "callers", None)
    return next(reversed(_backwards), []) if callers is None else callers


@contextlib.contextmanager
def lent_to_autograd() -> Iterator[None]:
    callers = stack(sys._getframe())
    _backwards.append(callers)
    try:
        yield
    finally:
        _backwards.remove(callers)


def follow_threads() -> None:
    """Continue each thread's stack into its starter's. A DataParallel thread may have no user frame."""
    starters: dict[int, list[Place]] = {}

    def start(original: Function, thread: Any) -> None:
        starters[id(thread)] = stack(sys._getframe())
        original(thread)

    def run(original: Function, thread: Any) -> None:
        _thread.callers = starters.pop(id(thread), [])
        original(thread)

    def submit(original: Function, pool: Any, job: Function, /, *args: Any, **keywords: Any) -> Any:
        callers = stack(sys._getframe())

        def run_job(*args: Any, **keywords: Any) -> Any:
            _thread.callers = callers
            return job(*args, **keywords)

        return original(pool, run_job, *args, **keywords)

    _thread.callers = []
    wrap(threading.Thread, "start", start)
    wrap(threading.Thread, "_bootstrap_inner", run)
    when_imported("concurrent.futures.thread", lambda pools: wrap(pools.ThreadPoolExecutor, "submit", submit))


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack(frame: FrameType | None) -> list[Place]:
    """The innermost first."""
    own = [of_frame(outer, outer.f_code) for outer in frames(frame) if is_users(outer)] if frame else []
    return own + _callers()[:MAX_CALLERS]


def of_traceback(traceback: TracebackType | None) -> list[Place]:
    found: list[Place] = []
    while traceback is not None:
        if is_users(traceback.tb_frame):
            found.insert(0, _place(traceback.tb_frame.f_code, traceback.tb_lasti, traceback.tb_lineno))
        traceback = traceback.tb_next
    return found


def send_lines() -> None:
    if _unsent:
        count = len(_unsent)
        channel.send("lines", places=_unsent[:count])
        del _unsent[:count]


def send_fault(kind: str, at: list[Place | None], error: str = "", links: Any = (), **facts: Any) -> None:
    """`links` has a place, None or a list of places for each role."""
    global latest_error
    listed = {role: place if isinstance(place, list) else [place] for role, place in dict(links).items()}
    known = {role: [place for place in found if place] for role, found in listed.items()}
    latest_error = error or latest_error
    send_lines()
    channel.send(
        "fault", kind=kind, stack=[place for place in at if place], error=error, links=known, facts=facts
    )
