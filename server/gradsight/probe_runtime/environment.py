"""Environment variables that the program sets after the probe has loaded torch, or that the probe fixes."""

from __future__ import annotations

import builtins
import contextlib
import itertools
import json
import os
import sys
from typing import Any, Iterator, Mapping, Optional

from . import channel, places
from .overlay import real
from .patching import Function, wrap

Variables = Mapping[str, Optional[str]]  # None for one that is removed

# Prefixes that scripts often set, and that do not bear on how torch loads. Any other name may.
_READ_LATER = tuple(
    "CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUDA_LAUNCH_BLOCKING MASTER_ PYTHON PATH MPL "
    "HF_ TRANSFORMERS_ TOKENIZERS_ WANDB_ TF_".split()
)


def _on_change(listener: Function) -> None:
    def change(original: Function, name: Any, *value: Any) -> None:
        original(name, *value)
        listener(os.fsdecode(name), os.fsdecode(value[0]) if value else None)

    for owner in (os, os.environ):  # in Python 3.8, `os.environ` has its own putenv
        wrap(owner, "putenv", change)
        wrap(owner, "unsetenv", change)


def pin(name: str, value: str) -> None:
    """Native code sees this value for good. The program can still read back what it sets."""
    os.environ[name] = value
    _on_change(lambda changed, _: changed == name and real.putenv(name, value))


def _assign(variables: Variables) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class EarlyVariables:
    """The environment variables that the program sets above `import torch`.

    The probe loads torch before the program starts, with the variables that gradsight expects. If the
    program turns out to set others, the run ends at that import, and gradsight starts it again with them.
    """

    def __init__(self, scratch: str) -> None:
        self._expected: Variables = {}
        self._may_restart = False
        with contextlib.suppress(FileNotFoundError), open(os.path.join(scratch, "variables")) as file:
            self._expected, self._may_restart = json.load(file)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Set the variables only inside the block, since the program may append to one or test for it."""
        before = {name: os.environ.get(name) for name in self._expected}
        _assign(self._expected)
        yield
        _assign(before)

    def watch(self) -> None:
        if not self._may_restart:
            return
        before, process, original = dict(os.environ), os.getpid(), builtins.__import__
        changed: dict[str, str | None] = {}

        def note(name: str, value: str | None) -> None:
            if self._may_restart and not name.startswith(_READ_LATER) and _is_the_programs_doing():
                changed[name] = value

        def importing(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            importer = str((globals or {}).get("__name__")).partition(".")[0]
            is_torch = not level and name.partition(".")[0] == "torch"
            if is_torch and self._may_restart and importer not in ("torch", __package__):
                self._may_restart = False
                if builtins.__import__ is importing:
                    builtins.__import__ = original
                wanted = {name: value for name, value in changed.items() if before.get(name) != value}
                if wanted != self._expected and os.getpid() == process:
                    channel.end("restart", variables=wanted)
            return original(name, globals, locals, fromlist, level)

        _on_change(note)
        builtins.__import__ = importing


def _is_the_programs_doing() -> bool:
    """Whether the user's code is setting a variable, and not a library that is being imported."""
    modules = (frame for frame in places.frames(sys._getframe()) if frame.f_code.co_name == "<module>")
    return any(map(places.is_users, itertools.islice(modules, 1)))
