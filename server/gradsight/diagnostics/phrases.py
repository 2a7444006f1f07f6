"""Parts of messages that several rules and hover share."""

from __future__ import annotations

from collections.abc import Sequence

from gradsight.syntax.files import Site

MAX_LISTED = 4


def named(site: Site | None, otherwise: str = "the loss") -> str:
    return otherwise if site is None else site.quoted(40)


def cited(site: Site, seen_from: Site, limit: int = 40) -> str:
    """The code and where it is: "`h.exp()` (line 3)"."""
    return f"{site.quoted(limit)} ({site.place(seen_from)})"


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(f"`{name}`" for name in names[:MAX_LISTED]) + more
