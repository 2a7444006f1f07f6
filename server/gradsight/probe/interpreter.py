"""Which Python runs the user's program."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_IN_ENVIRONMENT = ("Scripts/python.exe", "python.exe") if os.name == "nt" else ("bin/python", "bin/python3")


class NoInterpreter(Exception):
    """The message says what was looked for."""


def find_interpreter(chosen: str | None, folder: Path, start: Path | None = None) -> Path:
    """The chosen one, that of the active environment, the project's own, or else the one on PATH.

    `chosen` is a program, an environment's folder or a name on PATH, and is relative to `folder`.
    The project's environment is looked for from `start` upwards, then from `folder`.
    """
    if chosen:
        path = folder / os.path.expanduser(chosen)
        is_name = os.path.basename(chosen) == chosen
        found = (
            _of_environment(path) or (shutil.which(chosen) if is_name else None) or shutil.which(str(path))
        )
        if found is None:
            raise NoInterpreter(f"{chosen} is no Python interpreter, and no environment that has one")
    else:
        environments = (_of_environment(prefix) for prefix in _environments(start or folder, folder))
        found = next(filter(None, environments), None) or shutil.which("python") or shutil.which("python3")
        if found is None:
            raise NoInterpreter("there is no active environment, no .venv, and no python on PATH")
    return Path(os.path.abspath(found))  # not resolved: a venv's interpreter is a link out of it


def _environments(*starts: Path) -> Iterator[Path]:
    virtual, conda = (os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
    # Conda activates `base` in every shell, so it says nothing about this project and is tried last.
    is_base = os.environ.get("CONDA_DEFAULT_ENV") == "base"
    yield from (Path(prefix) for prefix in (virtual, None if is_base else conda) if prefix)
    for start in starts:
        for folder in (start, *start.parents):
            if _is_shared(folder):
                break
            yield from (folder / ".venv", folder / "venv")
            if os.path.exists(folder / ".git"):
                break
    if conda:
        yield Path(conda)


def _is_shared(folder: Path) -> bool:
    """Whether it is writable by all, like /tmp. Anybody could plant an interpreter there."""
    try:
        return os.name != "nt" and folder.stat().st_mode & 0o1002 == 0o1002
    except OSError:
        return False


def _of_environment(prefix: Path) -> str | None:
    return next(filter(None, (shutil.which(str(prefix / name)) for name in _IN_ENVIRONMENT)), None)
