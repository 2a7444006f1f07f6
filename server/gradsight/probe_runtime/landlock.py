"""On Linux 5.19 and newer, has the kernel refuse the writes that native code makes past the guard."""

from __future__ import annotations

import os
import struct
import sys
from contextlib import suppress

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _REMOVE_MAKE_AND_MOVE, _TRUNCATE = 1 << 1, 0x3FF0, 1 << 14


def allow_writes_only_in(folders: list[str]) -> bool:
    """For this thread, and the threads and processes that it starts."""
    try:
        import ctypes
    except ImportError:
        return False
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)

    def call(*args: int | bytes | None) -> int:
        return int(libc.syscall(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)))

    version = call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    if version < 2:  # the first forbids every move between folders
        return False
    rights = _WRITE_FILE | _REMOVE_MAKE_AND_MOVE | (_TRUNCATE if version > 2 else 0)
    ruleset = call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    if ruleset < 0:
        return False
    for folder in folders:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_PATH)
            call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    libc.prctl(*map(ctypes.c_long, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    is_restricted = call(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return is_restricted
