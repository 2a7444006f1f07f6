"""On Linux 5.19 and newer, has the kernel refuse the writes that native code makes past the guard."""

from __future__ import annotations

import os
import struct
import sys
from contextlib import suppress
from typing import Any

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _REMOVE_MAKE_AND_MOVE, _TRUNCATE = 1 << 1, 0x3FF0, 1 << 14


def _libc() -> Any:
    import ctypes  # which some builds of Python lack

    return ctypes.CDLL(None)


def _call(*args: int | bytes | None) -> int:
    import ctypes

    return int(_libc().syscall(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)))


def version() -> int:
    """The Landlock version, or 0. Version 1 counts as none, since it forbids moves between folders."""
    try:
        found = _call(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    except ImportError:
        return 0
    return found if found > 1 else 0


def allow_writes_only_in(folders: list[str]) -> bool:
    """Restrict this thread, and the threads and processes that it starts. False if that fails."""
    # The first use of CUDA after a boot runs a setuid helper, which Landlock would strip of its rights.
    if not version() or (os.path.exists("/proc/driver/nvidia") and not os.path.exists("/dev/nvidia-uvm")):
        return False
    rights = _WRITE_FILE | _REMOVE_MAKE_AND_MOVE | (_TRUNCATE if version() > 2 else 0)
    ruleset = _call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    if ruleset < 0:
        return False
    for folder in folders:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_PATH)
            _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    _libc().prctl(_PR_SET_NO_NEW_PRIVS, 1, None, None, None)
    is_restricted = _call(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return is_restricted
