"""What the user's code calls its modules, parameters and optimizers."""

from __future__ import annotations

import inspect
import sys
from types import FrameType, ModuleType
from typing import Any, Iterator, Tuple

import torch

from . import places

Name = Tuple[str, ...]  # "model", ".blocks", "[0]"
MAX_DEPTH = 3  # through objects and containers that are no modules
MAX_ITEMS = 200  # of each of those
MAX_OBJECTS = 5_000


class Variables:
    """Finds the names in the user's frames. It reads only dictionaries, so that no property runs."""

    def __init__(self, wanted: set[int]) -> None:
        self.names: dict[int, Name] = {}  # by identity
        self.modules: dict[Name, Any] = {}
        self.parameters: dict[int, Name] = {}  # of those modules
        self._seen: set[int] = set()
        frames = [frame for frame in places.frames() if places.is_users(frame)][::-1]
        scopes = [*map(_locals, frames), *(frame.f_globals for frame in frames)]
        level: list[tuple[Name, Any]] = [((name,), v) for scope in scopes for name, v in list(scope.items())]
        tensors, optimizers = [], []
        for _ in range(MAX_DEPTH + 1):
            level = [(name, value) for name, value in level if not name[-1].lstrip(".").startswith("__")]
            self._add_modules([pair for pair in level if issubclass(type(pair[1]), torch.nn.Module)])
            tensors += [pair for pair in level if id(pair[1]) in wanted]
            optimizers += [pair for pair in level if issubclass(type(pair[1]), torch.optim.Optimizer)]
            level = [inner for pair in level for inner in self._inside(*pair)]
        for name, value in [*tensors, *optimizers]:
            self.names.setdefault(id(value), name)

    def add_unnamed(self, modules: list[Any]) -> None:
        """Name the modules that no variable leads to after their class."""
        for module in _outermost(modules):
            kind = type(module).__name__
            names = ((f"{kind} {count}" if count > 1 else kind,) for count in range(1, len(self.modules) + 2))
            self._add_module(next(name for name in names if name not in self.modules), module)

    def _add_modules(self, found: list[tuple[Name, Any]]) -> None:
        """Name only outermost modules: a loop variable that holds a submodule is a poor name for it."""
        outermost = set(map(id, _outermost([module for _, module in found])))
        for name, module in found:
            if id(module) in outermost and name not in self.modules:
                self._add_module(name, module)

    def _add_module(self, name: Name, module: Any) -> None:
        if id(module) in self.names:
            return
        self.names[id(module)], self.modules[name] = name, module
        has_keys = isinstance(module, (torch.nn.ModuleDict, torch.nn.ParameterDict))
        for key, part in [*vars(module).get("_parameters", {}).items(), *_children(module)]:
            inner = (*name, f"[{key}]" if key.isdigit() else f'["{key}"]' if has_keys else f".{key}")
            if isinstance(part, torch.nn.Module):  # a compiled module has the attributes of its original
                self._add_module(name if key == "_orig_mod" else inner, part)
            elif part is not None:
                self.parameters[id(part)] = self.names.setdefault(id(part), inner)

    def _inside(self, name: Name, value: Any) -> Iterator[tuple[Name, Any]]:
        kind = type(value)
        if id(value) in self._seen or len(self._seen) > MAX_OBJECTS:
            return
        if issubclass(kind, (type, ModuleType, torch.Tensor, torch.optim.Optimizer, str, int, float)):
            return
        self._seen.add(id(value))
        if issubclass(kind, dict):
            items = list(dict.items(value)) if dict.__len__(value) <= MAX_ITEMS else []
            yield from (((*name, f'["{key}"]'), part) for key, part in items if type(key) is str)
        elif kind in (list, tuple):
            yield from (((*name, f"[{index}]"), part) for index, part in enumerate(value[:MAX_ITEMS]))
        else:
            try:
                attributes = list(object.__getattribute__(value, "__dict__").items())
            except Exception:  # it has none, or is a proxy
                return
            public = [(key, part) for key, part in attributes[:MAX_ITEMS] if not str(key).startswith("_")]
            yield from (((*name, f".{key}"), part) for key, part in public)


def _children(module: Any) -> list[tuple[str, Any]]:
    return [(key, part) for key, part in vars(module).get("_modules", {}).items() if part is not None]


def _outermost(modules: list[Any]) -> list[Any]:
    inner, waiting = set(), list(modules)
    while waiting:
        for _, part in _children(waiting.pop()):
            if id(part) not in inner:
                inner.add(id(part))
                waiting.append(part)
    return [module for module in modules if id(module) not in inner]


def _locals(frame: FrameType) -> dict[str, Any]:
    found = frame.f_locals
    copy = dict(found)
    # Before Python 3.13 the frame keeps this dict, and old graphs with it. Clear it, unless the program holds
    # it.
    if type(found) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(found) <= 3:
        found.clear()
    return copy
