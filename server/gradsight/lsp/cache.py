"""The rules' pages as files in the user's cache, so that a link to one works offline in any editor."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from gradsight import __version__
from gradsight.project.cache import cache_folder

_written: set[Path] = set()


def page_uri(rule: str) -> str | None:
    """None where the page cannot be written."""
    file = cache_folder() / __version__ / "rules" / f"{rule}.md"
    if file not in _written or not os.path.isfile(file):
        from gradsight.ide import rule_pages  # imported late, as it loads the rules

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
