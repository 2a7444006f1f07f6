"""Where the user's installed packages are, found without running any interpreter."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.isdir(folder / "conda-meta")


def site_packages(root: Path, interpreter: Path | None = None) -> list[Path]:
    """Those of the chosen interpreter, the active environment, the project's own, then gradsight's."""
    # An interpreter lies in bin/ or Scripts/, or on Windows also in the prefix itself.
    prefixes = list(interpreter.parents[:2]) if interpreter else []
    prefixes += [Path(os.environ[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)]
    prefixes += [root / ".venv", root / "venv"]
    folders = [
        folder
        for prefix in prefixes
        for pattern in ("lib/python*/site-packages", "Lib/site-packages")
        for folder in sorted(prefix.glob(pattern))
    ]
    folders += [Path(entry) for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return list(dict.fromkeys(folders))
