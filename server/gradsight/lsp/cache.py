"""The rules' pages as files in the user's cache, so that a link to one works offline in any editor."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

from gradsight import __version__
from gradsight.ide import rule_pages

_written: set[Path] = set()


def cache_folder() -> Path:
    chosen = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or ""
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(chosen if os.path.isabs(chosen) else os.path.abspath(os.path.expanduser(usual)), "gradsight")


def page_uri(rule: str) -> str | None:
    """None where the page cannot be written."""
    file = cache_folder() / __version__ / "rules" / f"{rule}.md"
    if file not in _written or not os.path.isfile(file):
        draft = file.with_suffix(f".{os.getpid()}")  # another server may be writing the same page
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(rule_pages.page(rule), encoding="utf-8")
            draft.replace(file)
        except OSError:
            with suppress(OSError):
                draft.unlink()
            return file.as_uri() if os.path.isfile(file) else None
        _written.add(file)
    return file.as_uri()
