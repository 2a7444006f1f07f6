"""Who saved a tensor for backward, and who then wrote to it.

Hooks on saved tensors turn torch's own version check off, so the same check is made here.
"""

from __future__ import annotations

import json
import re
import sys
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch._C import DisableTorchFunction

from . import places, rehearsal
from .places import Place
from .tape import ByIdentity, Operation, storage_key

ERROR = "one of the variables needed for gradient computation has been modified by an inplace operation"
MAX_WRITES = 5
MAX_SAVERS = 4
_TIDY_EVERY = 50_000


class HarmfulWrite:
    """A write that damages a saved tensor, with the stack and the variables at that moment."""

    def __init__(self, operation: str, modules: ByIdentity) -> None:
        self.operation, self.stack = operation, places.stack(sys._getframe(1))
        layers: list[Any] = []  # between the write and the user's code
        self.variables: dict[str, str] = {}  # what the names at the write hold, for its fixes
        for frame in places.frames():
            if places.is_users(frame):
                kinds = {torch.Tensor: "tensor", list: "container", dict: "container"}
                self.variables = {
                    name: kinds[type(v)] for name, v in frame.f_locals.items() if type(v) in kinds
                }
                break
            if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
                layers.append(frame.f_locals["self"])
        self.has_switch = bool(layers) and getattr(layers[0], "inplace", False) is True
        self.layer: Place | None = modules.get(layers[0]) if layers else None
        self.in_container = len(layers) > 1

    def send(self, kind: str, error: str, links: dict[str, Any], **facts: Any) -> None:
        outside = links.pop("outside", ())
        caller = next((place for place in self.stack[1:] if place not in outside), None)
        facts.update(operation=self.operation, in_container=self.in_container, has_switch=self.has_switch)
        facts["variables"] = self.variables
        places.send_fault(
            kind, [*self.stack], error, {**links, "layer": self.layer, "caller": caller}, **facts
        )


class SavedTensor:
    """A tensor saved for backward. It has no constructor, for speed: `Saves.add` sets its fields."""

    __slots__ = ("__weakref__", "key", "names", "operation", "tensor", "version", "write")
    tensor: torch.Tensor
    version: int
    key: int
    operation: Operation
    write: HarmfulWrite | None
    names: list[str]  # of the variables that held it at the write, if there was one

    @property
    def is_result(self) -> bool:
        return self.key in self.operation.results

    @property
    def is_direct(self) -> bool:
        """Whether it is an argument of a traced operation, or its only result."""
        return self.operation.is_traced and (self.operation.has_one_result or not self.is_result)


class Saves:
    def __init__(self, modules: ByIdentity) -> None:
        self.modules = modules
        self.intact: dict[int, list[Any]] = defaultdict(list)  # weak references, by storage
        self.last_write: dict[Any, Operation] = {}  # by storage, and by shape and version
        self.damaged: list[SavedTensor] | None = None  # a list while a backward runs
        self._count = 0
        self.reported = ""

    def add(self, tensor: torch.Tensor, operation: Operation) -> SavedTensor:
        saved = SavedTensor()
        # Detach a result, or it would keep its own node alive. Keep a leaf, so that a new `.data` shows.
        saved.tensor = tensor if tensor.is_leaf else tensor.detach()
        saved.version, saved.key = tensor._version, storage_key(tensor)
        saved.operation, saved.write, operation.has_saved = operation, None, True
        self.intact[saved.key].append(weakref.ref(saved))
        self._count += 1
        if self._count % _TIDY_EVERY == 0:
            self._tidy()
        return saved

    def unpack(self, saved: SavedTensor) -> torch.Tensor:
        with DisableTorchFunction():
            if rehearsal.state.is_running:
                rehearsal.check_saved(saved.tensor, saved.version)
            if saved.tensor._version != saved.version:
                if self.damaged is None:
                    raise self.report([saved], places.stack(sys._getframe()))
                self.damaged.append(saved)  # go on, to find the other damaged tensors too
        return saved.tensor

    def _tidy(self) -> None:
        alive = ((key, [ref for ref in refs if ref() is not None]) for key, refs in list(self.intact.items()))
        self.intact = defaultdict(list, {key: refs for key, refs in alive if refs})
        self.last_write = dict(list(self.last_write.items())[-_TIDY_EVERY:])

    def alive(self) -> list[SavedTensor]:
        found = (reference() for references in list(self.intact.values()) for reference in references)
        return [saved for saved in found if saved is not None]

    def blame(self, tensor: torch.Tensor, operation: Operation, is_step: bool) -> None:
        key = storage_key(tensor)
        self.last_write[key] = self.last_write[tensor.shape, tensor._version] = operation
        write, left = None, []
        for reference in self.intact.pop(key, ()):
            saved = reference()
            if saved is None:
                continue
            if saved.tensor._version == saved.version:
                left.append(reference)
                continue
            write = saved.write = write or HarmfulWrite("step" if is_step else operation.name, self.modules)
            saved.names = [] if is_step else _names_of(saved)
        if left:
            self.intact[key] = left

    def report_unseen(self, error: str, backward: list[Place]) -> None:
        """Report torch's own error for a tensor saved outside these hooks, by its shape and version."""
        found = re.search(r"(\[[\d, ]*\])\].* is at version (\d+)", error)
        write = self.last_write.get((tuple(json.loads(found[1])), int(found[2]))) if found else None
        at: list[Any] = [write.place, *backward] if write else backward
        self.reported = error
        facts: dict[str, Any] = {"operation": write and write.name, "variables": {}, "in_backward": True}
        places.send_fault("overwritten", at, error, {"backward": backward[:1]}, saves=[], savers=0, **facts)

    def report(self, damaged: list[SavedTensor], backward: list[Place]) -> RuntimeError:
        """Sends a fault for each place that wrote, and gives the error that torch would have raised."""
        first = damaged[0]
        error = (
            f"{ERROR}: [{first.tensor.type()} {list(first.tensor.shape)}] is at version "
            f"{first.tensor._version}; expected version {first.version} instead."
        )
        by_write: dict[Any, list[SavedTensor]] = {}
        for saved in damaged:
            write = saved.write
            by_write.setdefault(write and (*write.stack[:1], write.layer), []).append(saved)
        for group in list(by_write.values())[:MAX_WRITES]:
            self._send(group, error, backward)
        self.reported = error
        return RuntimeError(error)

    def _send(self, group: list[SavedTensor], error: str, backward: list[Place]) -> None:
        write = group[0].write
        ordered = sorted(group, key=lambda saved: saved.operation.number)
        savers = list({s.operation.place: s for s in reversed(ordered) if s.operation.place}.values())
        savers.sort(key=lambda saved: saved.operation.number)
        links = {"saved": [saved.operation.place for saved in savers[:MAX_SAVERS]], "backward": backward[:1]}
        saves = [
            {
                "operation": saved.operation.name.strip("_"),
                "is_result": saved.is_result,
                "is_write": saved.operation.is_write,
                "is_direct": saved.is_direct
                and write is not None
                and saved.operation.place not in write.stack,
                "names": saved.names if saved.write else [],
            }
            for saved in savers[:MAX_SAVERS]
        ]
        facts: dict[str, Any] = {"saves": saves, "savers": len(savers), "in_backward": True}
        if write is None:
            places.send_fault("overwritten", [*backward], error, links, **facts)
        else:
            write.send("overwritten", error, {**links, "outside": backward}, **facts)


def _names_of(saved: SavedTensor) -> list[str]:
    """The variables that hold the saved tensor, in the function that saved it if that is still running."""
    place = saved.operation.place
    for frame in places.frames():
        code = frame.f_code
        if (
            place
            and places.is_users(frame)
            and code.co_filename == place[0]
            and code.co_firstlineno <= place[1]
        ):
            tensors = [(name, value) for name, value in frame.f_locals.items() if type(value) is torch.Tensor]
            return [name for name, tensor in tensors if storage_key(tensor) == saved.key]
    return []
