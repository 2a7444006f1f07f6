"""Notices changes on disk by looking, since many editors watch no files, and none outside its workspace."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from itertools import chain
from pathlib import Path

from lsprotocol import types

from gradsight.lsp.documents import Document
from gradsight.project.discovery import MAX_PROJECT_ENTRIES, python_files
from gradsight.project.files import read_bytes, text_of
from gradsight.syntax.text import UnreadableSource

POLL_SECONDS = 1.0
# A large project or a slow disk is looked at less often.
MAX_CPU_SHARE = 0.01
MAX_TIME_SHARE = 0.25

_SUFFIXES = (".py", ".yaml", ".yml", ".toml")
WATCHED_SUFFIXES = (*_SUFFIXES, ".json")
WATCHERS = [
    *({"globPattern": f"**/*{suffix}"} for suffix in WATCHED_SUFFIXES),
    # Moving a folder sends one event, and none for its files. No glob matches only folders, so watch all.
    {"globPattern": "**/*", "kind": types.WatchKind.Create | types.WatchKind.Delete},
]
_Stamp = tuple[int, int, int, int] | None


def files_under(roots: Iterable[Path]) -> Iterable[Path]:
    """Lazy, so that the walk happens off the event loop."""
    return chain.from_iterable(
        python_files(root, most_entries=MAX_PROJECT_ENTRIES, follows_git=False, suffixes=_SUFFIXES)
        for root in roots
    )


def files_moved_with(paths: set[Path], known: Iterable[Path]) -> set[Path]:
    """The files that appeared or vanished with the folders among `paths`. It blocks on the disk."""
    gone = {file for file in known if not paths.isdisjoint(file.parents)}
    return gone.union(files_under(filter(os.path.isdir, paths)))


def is_saved(document: Document) -> bool:
    """Whether the file on disk has the same text, apart from line endings. It blocks on the disk."""
    try:
        return text_of(document.path, read_bytes(document.path)).splitlines() == document.text.splitlines()
    except UnreadableSource:
        return False


async def changes(listing: Callable[[], Iterable[Path]]) -> AsyncIterator[set[Path]]:
    """A file counts as changed when it is first listed too: it may have been read before that."""
    known: dict[Path, _Stamp] = {}
    pause = POLL_SECONDS
    while True:
        await asyncio.sleep(pause)
        known, changed, cost = await asyncio.to_thread(_compare, known, listing())
        pause = max(POLL_SECONDS, cost)
        if changed:
            yield changed


def _compare(known: dict[Path, _Stamp], paths: Iterable[Path]) -> tuple[dict[Path, _Stamp], set[Path], float]:
    cpu, clock = time.thread_time(), time.monotonic()
    now = {path: _stamp(path) for path in paths}
    changed = {path for path, stamp in now.items() if path not in known or known[path] != stamp}
    changed.update(path for path, stamp in known.items() if path not in now and _stamp(path) != stamp)
    cost = max((time.thread_time() - cpu) / MAX_CPU_SHARE, (time.monotonic() - clock) / MAX_TIME_SHARE)
    return now, changed, cost


def _stamp(path: Path) -> _Stamp:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_ctime_ns, found.st_size, found.st_ino
