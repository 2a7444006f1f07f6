"""The probe's own calls into torch, hidden from the program."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch
from torch.utils import _python_dispatch

from . import channel, device_errors


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hide the block from the program's torch modes, such as a FLOP counter, and swallow its errors."""
    try:
        has_modes = torch._C._len_torch_dispatch_stack() > 0  # disabling modes is slow, even with none active
        without_modes = _python_dispatch._disable_current_modes() if has_modes else contextlib.nullcontext()
        with torch._C.DisableTorchFunction(), without_modes, torch.no_grad():
            yield
    except Exception as error:
        if device_errors.is_out_of_memory(error):  # measuring takes memory that the program does not need
            channel.note("The device had no memory to spare, so the probe left out some of its measurements.")
        else:
            channel.own_error()
