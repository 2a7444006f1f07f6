"""The calls that an error passed through."""

from __future__ import annotations

import os
import re
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

import torch

from .. import places
from ..places import Place
from ..tape import operation_of

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = (_TORCH + "nn" + os.sep, _TORCH + "overrides.py", os.path.dirname(places.__file__) + os.sep)
_OF_DTYPES = re.compile(r"dtype|bool tensor|(scalar|Input|result) type")


class Failure(NamedTuple):
    error: str
    stack: list[Place]  # the user's part, the innermost first
    inside: list[FrameType]  # the libraries' frames below the user's last line, the innermost first

    @staticmethod
    def here(error: str) -> Failure:
        inside = list(takewhile(lambda frame: not places.is_users(frame), places.frames()))
        return Failure(error, places.stack(inside[0]), inside)

    @staticmethod
    def of(error: BaseException, stack: list[Place]) -> Failure:
        inside: list[FrameType] = []
        traceback = error.__traceback__
        while traceback is not None:
            inside = [] if places.is_users(traceback.tb_frame) else [traceback.tb_frame, *inside]
            traceback = traceback.tb_next
        return Failure(str(error), stack, inside)

    def variables(self, function: str) -> dict[str, Any] | None:
        """The locals of the innermost call of torch's `function`, if the error came out of one."""
        frames = (frame for frame in self.inside if frame.f_code.co_name == function and is_torchs(frame))
        return next((frame.f_locals for frame in frames), None)

    @property
    def is_direct(self) -> bool:
        """Whether the user's call hands its own arguments on, which a `Sequential` does not."""
        frames = self.inside
        forwards = sum(frame.f_code.co_name == "forward" for frame in frames)
        return forwards < 2 and all(frame.f_code.co_filename.startswith(_PLUMBING) for frame in frames)

    def send(self, kind: str, links: Any = (), **facts: Any) -> None:
        places.send_fault(kind, [*self.stack], self.error, links, **facts)


def is_torchs(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def described(tensor: torch.Tensor) -> dict[str, Any]:
    return {"shape": list(tensor.shape), "dtype": dtype_name(tensor)}


def made_at(tensor: torch.Tensor) -> Place | None:
    operation = operation_of(tensor.grad_fn)
    return operation.place if operation else None


def refuses_dtype(error: str, tensor: torch.Tensor) -> bool:
    """Whether the error is about a dtype. A missing kernel for a float dtype is the device's limit."""
    return bool(_OF_DTYPES.search(error)) or (
        "not implemented for" in error and not tensor.is_floating_point()
    )
