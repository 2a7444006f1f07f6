"""Replacing functions, also those of modules that are imported later."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, Union

from . import channel

Function = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Function) -> None:
    """Calls of `owner.name` go to `wrapper`, with the original first. A missing name is left alone."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, _Class(original, replacement) if isinstance(original, type) else replacement)


class _Class:
    """Wraps a class: calls go to the replacement, and everything else to the original."""

    def __init__(self, original: type, make: Function) -> None:
        self._original, self._make = original, make

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._make(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (self._original,)

    def __or__(self, other: Any) -> Any:
        return Union[self._original, other]

    __ror__ = __or__


def when_imported(module: str, action: Function) -> None:
    if module in sys.modules:
        action(sys.modules[module])
        return
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.actions.setdefault(module, []).append(action)


class _Finder:
    def __init__(self) -> None:
        self.actions: dict[str, list[Function]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.actions:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self.actions[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, actions: list[Function]) -> None:
        self._loader, self._actions = loader, actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in self._actions:
            try:
                action(sys.modules.get(name, module))
            except Exception:
                channel.own_error()


_FINDER = _Finder()
