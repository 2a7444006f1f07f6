"""Makes torch differentiate the maths as written: it saves copies, and frees no graph.

Nothing writes to a copy, so no version check fails.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from .patching import Function, wrap
from .tape import has_values, storage_key
from .tracer import running_operation


def install(on_save: Function) -> None:
    """Call before the tracer is installed, so that every saved-tensor hook gets the copies."""
    copies: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()

    def copy_of(tensor: torch.Tensor) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            on_save(tensor)
            if running_operation().startswith("rrelu") and not tensor.requires_grad:
                return tensor  # rrelu fills its noise tensor only after saving it
            if not has_values(tensor):
                return tensor.detach().clone()
            # A loop saves the same weights in each pass, so reuse the copy while it is still equal.
            key = storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
            copy = copies.get(key)
            if copy is None or copy.device != tensor.device or not torch.equal(copy, tensor):
                copy = copies[key] = tensor.detach().clone()
            return copy

    def push(original: Function, pack: Function, unpack: Function) -> None:
        original(lambda tensor: pack(copy_of(tensor)), unpack)

    wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", push)
    variable: Any = torch.autograd.Variable
    variable._execution_engine = _KeepingGraphs(variable._execution_engine)


class _KeepingGraphs:
    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **keywords: Any) -> Any:
        if len(args) > 2:
            return self._engine.run_backward(*args[:2], True, *args[3:], **keywords)
        return self._engine.run_backward(*args, **{**keywords, "keep_graph": True})
