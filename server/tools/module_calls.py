"""One real forward pass, as a tree of module calls with what each was given, returned and saved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn


def memory_of(tensor: torch.Tensor) -> int:
    """An identity for the tensor's storage. Unlike an address, it also works on the meta device."""
    return int(tensor.untyped_storage()._cdata)


@dataclass
class ModuleCall:
    module: nn.Module
    given: torch.Tensor | None  # its only argument, if that is a tensor
    version_before: int
    result: Any = None
    version_after: int = 0
    inner: list[ModuleCall] = field(default_factory=list)
    saved: set[int] = field(default_factory=set)  # the storages that it saves for backward


def record(model: nn.Module, forward: Callable[[], Any]) -> dict[nn.Module, ModuleCall]:
    """The first call of each module."""
    first: dict[nn.Module, ModuleCall] = {}
    running: list[ModuleCall] = []

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        values = [value for value in (*args, *kwargs.values()) if value is not None]
        given = values[0] if len(values) == 1 and isinstance(values[0], torch.Tensor) else None
        call = ModuleCall(module, given, 0 if given is None else given._version)
        first.setdefault(module, call)
        if running:
            running[-1].inner.append(call)
        running.append(call)

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        call = running.pop()
        call.result, call.version_after = result, getattr(result, "_version", 0)

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        for call in running:
            call.saved.add(memory_of(tensor))
        return tensor

    handles = [module.register_forward_pre_hook(enter, with_kwargs=True) for module in model.modules()]
    handles += [module.register_forward_hook(leave) for module in model.modules()]
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    for handle in handles:
        handle.remove()
    return first
