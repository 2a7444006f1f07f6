"""Room on Python's stack for an analysis, in which one call of the user's takes dozens of frames."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import TypeVar

RECURSION_LIMIT = 6_000
_FRAME_WORDS = 2**17
_thread = threading.local()

T = TypeVar("T")


def _in_large_frame(action: Callable[[], T]) -> T:
    return action()


# CPython 3.11 and later keep frames in blocks of 16 kB, and map or unmap one whenever the stack crosses a
# border. A frame of this size gets a block of twice the size, which then holds all the frames below it.
_in_large_frame.__code__ = _in_large_frame.__code__.replace(co_stacksize=_FRAME_WORDS)


def with_deep_stack(action: Callable[[], T]) -> T:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))
    if getattr(_thread, "has_room", False):
        return action()
    _thread.has_room = True
    try:
        return _in_large_frame(action)
    finally:
        _thread.has_room = False
