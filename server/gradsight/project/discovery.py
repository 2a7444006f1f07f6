"""Which files a folder holds that are the project's own."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from gradsight.project.environment import is_environment

SUFFIXES = (".py", ".ipynb")
MAX_FOLDER_ENTRIES = 1_000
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
    on_error: Callable[[OSError], None] | None = None,
) -> Iterator[Path]:
    """The .py files and notebooks under `folder`, in a fixed order.

    Hidden folders, environments and what git ignores are left out. Links to folders are not followed.
    """
    inherited = {folder: _ignored_from_above(folder)}
    for name, folders, files in os.walk(folder, onerror=on_error):
        parent = Path(name)
        ignored = inherited.pop(parent, [])
        if ".git" in folders or ".git" in files:
            ignored = _patterns_in(parent, ".git/info/exclude")
        if ".gitignore" in files:
            ignored = [*ignored, *_patterns_in(parent, ".gitignore")]
        folders[:] = [
            child.name
            for child in (parent / child for child in sorted(folders))
            if not (_is_skipped(child) or _is_ignored(ignored, child, True) or is_excluded(child, True))
        ]
        inherited.update({parent / child: ignored for child in folders})
        for path in (parent / file for file in sorted(files) if file.endswith(SUFFIXES)):
            # Not every entry is a file: Emacs's locks, for one, are links to nowhere.
            if not (_is_ignored(ignored, path, False) or is_excluded(path, False)) and os.path.isfile(path):
                yield path


def _patterns_in(folder: Path, name: str) -> list[Patterns]:
    with suppress(OSError):
        if (folder / name).is_file():
            lines = (folder / name).read_text("utf-8-sig", "surrogateescape").splitlines()
            lines = [line for line in lines if line.strip() and not line.startswith("#")]
            return [Patterns(folder, lines)] if lines else []
    return []


def _is_ignored(ignored: list[Patterns], path: Path, is_folder: bool) -> bool:
    verdicts = (patterns.verdict(path, is_folder) for patterns in reversed(ignored))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _ignored_from_above(folder: Path) -> list[Patterns]:
    """The patterns of the folders above, up to the repository's, or without one the working directory."""
    top = next((above for above in (folder, *folder.parents) if os.path.exists(above / ".git")), Path.cwd())
    above = [parent for parent in reversed(folder.parents) if parent.is_relative_to(top)]
    found = _patterns_in(top, ".git/info/exclude") if above else []
    found += [patterns for parent in above for patterns in _patterns_in(parent, ".gitignore")]
    # Someone who names an ignored folder wants it checked.
    return [] if _is_ignored(found, folder, True) else found


def nearby_files(folder: Path, most_entries: int) -> Iterator[Path]:
    """The .py files, shallowest first and within a bound, since a project may hold a data set of any size."""
    todo = deque([folder])
    while todo and most_entries > 0:
        try:
            with os.scandir(todo.popleft()) as listing:
                entries = sorted(islice(listing, MAX_FOLDER_ENTRIES), key=lambda entry: entry.name)
        except OSError:
            continue
        most_entries -= len(entries) + 1
        yield from (Path(entry) for entry in entries if entry.name.endswith(".py"))
        folders = (Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False))
        todo += [child for child in folders if not _is_skipped(child)]
