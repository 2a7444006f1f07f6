"""Which files a folder holds that are the project's own."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from gradsight.project.environment import is_environment

SUFFIXES = (".py", ".ipynb")
MAX_FOLDER_ENTRIES = 1_000
MAX_PROJECT_ENTRIES = 20_000
_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}


class Patterns:
    """Patterns in the syntax of .gitignore, relative to a folder."""

    def __init__(self, folder: Path, lines: Iterable[str]) -> None:
        from pathspec import GitIgnoreSpec

        self.folder = folder
        self.invalid: list[str] = []
        patterns: list[Any] = []
        for line in lines:
            try:
                patterns += GitIgnoreSpec.from_lines([line]).patterns
            except Exception:  # pathspec raises its own errors, and those of `re`
                self.invalid.append(line)
        self._spec = GitIgnoreSpec(patterns)

    def verdict(self, path: Path, is_folder: bool = False) -> bool | None:
        """True if a pattern leaves the path out, False if one takes it back in, None if none is about it."""
        if path == self.folder or not path.is_relative_to(self.folder):
            return None
        return self._spec.check_file(path.relative_to(self.folder).as_posix() + "/" * is_folder).include


def _is_skipped(folder: Path) -> bool:
    return folder.name.startswith(".") or folder.name in _SKIPPED_FOLDERS or is_environment(folder)


def python_files(
    folder: Path,
    is_excluded: Callable[[Path, bool], bool] = lambda path, is_folder: False,
    on_error: Callable[[OSError], None] = lambda error: None,
    most_entries: int | None = None,
    follows_git: bool = True,
    suffixes: tuple[str, ...] = SUFFIXES,
) -> Iterator[Path]:
    """The .py files and notebooks under `folder`, or those with other `suffixes`, the shallowest first.

    Hidden folders, environments and what git ignores are left out. Links to folders are not followed.
    `most_entries` bounds a search that nobody asked for, since a project may hold a data set of any size.
    """
    todo, seen = deque([(folder, _ignored_from_above(folder) if follows_git else [])]), 0
    while todo and (most_entries is None or seen < most_entries):
        parent, ignored = todo.popleft()
        try:
            with os.scandir(parent) as listing:
                listed = islice(listing, most_entries and MAX_FOLDER_ENTRIES)
                entries = {entry.name: entry for entry in listed}
        except OSError as error:
            on_error(error)
            continue
        seen += len(entries) + 1
        if follows_git and ".git" in entries:
            ignored = _patterns_in(parent, ".git/info/exclude")
        if follows_git and ".gitignore" in entries:
            ignored = [*ignored, *_patterns_in(parent, ".gitignore")]
        for name, entry in sorted(entries.items()):
            is_folder = entry.is_dir(follow_symlinks=False)
            if not (is_folder or name.endswith(suffixes)):
                continue
            if _is_ignored(ignored, path := parent / name, is_folder) or is_excluded(path, is_folder):
                continue
            if is_folder and not _is_skipped(path):
                todo.append((path, ignored))
            elif os.path.isfile(path):  # Emacs's locks, for one, are links to nowhere
                yield path


def _patterns_in(folder: Path, name: str) -> list[Patterns]:
    with suppress(OSError):
        if (folder / name).is_file():
            lines = (folder / name).read_text("utf-8-sig", "surrogateescape").splitlines()
            stated = tuple(line for line in lines if line.strip() and not line.startswith("#"))
            return [_compiled(folder, stated)] if stated else []
    return []


# Each state of a project is listed anew, and matching the patterns is most of that work.
_compiled = lru_cache(maxsize=256)(Patterns)
_verdict = lru_cache(maxsize=MAX_PROJECT_ENTRIES)(Patterns.verdict)


def _is_ignored(ignored: list[Patterns], path: Path, is_folder: bool) -> bool:
    verdicts = (_verdict(patterns, path, is_folder) for patterns in reversed(ignored))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _ignored_from_above(folder: Path) -> list[Patterns]:
    """The ignore patterns of the folders above, up to the repository root or else the working directory."""
    top = next((above for above in (folder, *folder.parents) if os.path.exists(above / ".git")), Path.cwd())
    above = [parent for parent in reversed(folder.parents) if parent.is_relative_to(top)]
    found = _patterns_in(top, ".git/info/exclude") if above else []
    found += [patterns for parent in above for patterns in _patterns_in(parent, ".gitignore")]
    # Someone who names an ignored folder wants it checked.
    return [] if _is_ignored(found, folder, True) else found


def nearby_files(folder: Path, most_entries: int) -> Iterator[Path]:
    """The files that Python could import, which include those that git ignores."""
    found = python_files(folder, most_entries=most_entries, follows_git=False)
    return (path for path in found if path.suffix == ".py")
