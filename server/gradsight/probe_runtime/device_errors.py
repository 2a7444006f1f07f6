"""The errors of a device. A GPU runs asynchronously, so they surface in whichever call waits for it."""

from __future__ import annotations

import re

_FAILED = re.compile(r"(CUDA|HIP|cuDNN) error: ")
_OUT_OF_MEMORY = re.compile(r"(CUDA|HIP|MPS backend) out of memory")


def has_failed(error: BaseException | None) -> bool:
    """Whether a kernel failed, as with a device-side assert. Usually every later call fails too."""
    return isinstance(error, RuntimeError) and bool(_FAILED.match(str(error)))


def is_out_of_memory(error: BaseException | None) -> bool:
    is_named = type(error).__name__ == "OutOfMemoryError"
    return is_named or (isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.match(str(error))))
