"""Where the user's installed packages are, found without running any interpreter."""

from __future__ import annotations

import os
import sys
from pathlib import Path

_LAYOUTS = ("lib/python*/site-packages", "Lib/site-packages", "local/lib/python*/dist-packages")


def is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.isdir(folder / "conda-meta")


def site_packages(root: Path, interpreter: Path | None = None) -> list[Path]:
    """The package folders: of the chosen interpreter, the active environment, the project, then gradsight."""
    prefixes = _prefixes(interpreter) if interpreter else []
    prefixes += [Path(os.environ[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)]
    prefixes += [root / ".venv", root / "venv"]
    if sys.flags.no_site:  # the editor's bundled server has no site-packages on its path
        prefixes += _prefixes(Path(sys.executable))
    folders = [folder for prefix in prefixes for layout in _LAYOUTS for folder in sorted(prefix.glob(layout))]
    folders += [Path(entry) for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return list(dict.fromkeys(folders))


def _prefixes(interpreter: Path) -> list[Path]:
    """The environment folders that an interpreter may belong to. A setting may also name such a folder."""
    prefixes = [interpreter, *interpreter.parents[:2]]
    is_isolated = any(os.path.exists(prefix / "pyvenv.cfg") for prefix in prefixes)
    return prefixes if is_isolated else [*prefixes, Path(os.path.expanduser("~/.local"))]
