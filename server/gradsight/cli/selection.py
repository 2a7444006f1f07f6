"""Which files a run is about, and the settings of each."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from gradsight.cli.reports import Problem, shown
from gradsight.cli.status import WrongUse
from gradsight.engine.settings import Settings, settings_for
from gradsight.project.cache import Cache
from gradsight.project.discovery import python_files
from gradsight.project.files import Project, root_of


class CommandConfiguration:
    """Each file's nearest settings, overridden by the flags. A broken setting ends the run."""

    def __init__(self, select: list[str] | None, ignore: list[str] | None) -> None:
        flags = (
            Settings()
            .overridden({"select": select}, Path.cwd(), "")
            .overridden({"ignore": ignore}, Path.cwd(), "")
        )
        if flags.problems:
            raise WrongUse(*(f"--{problem}" for problem in flags.problems))
        self._flags = flags
        self._by_folder: dict[Path, Settings] = {}

    def of(self, path: Path) -> Settings:
        if path.parent not in self._by_folder:
            self._by_folder[path.parent] = self._under_flags(settings_for(path.parent))
        return self._by_folder[path.parent]

    def _under_flags(self, settings: Settings) -> Settings:
        if settings.problems and settings.file:
            full, short = str(settings.file), shown(settings.file)
            raise WrongUse(*(problem.replace(full, short, 1) for problem in settings.problems))
        # As in ruff: --select starts afresh, and --ignore adds to the file's list.
        if self._flags.select is not None:
            settings = replace(settings, select=self._flags.select, ignore=frozenset())
        return replace(settings, ignore=settings.ignore | self._flags.ignore)

    def excludes(self, path: Path, is_folder: bool = False) -> bool:
        """Whether a walk from above would leave the path out."""
        for folder in reversed(path.parents):
            inner = folder / path.relative_to(folder).parts[0]
            if settings_for(folder).is_excluded(inner, is_folder or inner != path):
                return True
        return False


class Selection:
    def __init__(
        self, given: list[Path], configuration: CommandConfiguration, force_exclude: bool, cache: Cache
    ) -> None:
        self.given, self.configuration, self.cache = given, configuration, cache
        self.problems: list[Problem] = []
        wanted = [
            path for path in given if not (force_exclude and configuration.excludes(path, path.is_dir()))
        ]
        found = [file for path in wanted for file in (self._walk(path) if path.is_dir() else [path])]
        self.files = _once_each(found)
        self._real = [Path(os.path.realpath(path)) for path in given]

    def _walk(self, folder: Path) -> Iterator[Path]:
        def is_excluded(path: Path, is_folder: bool) -> bool:
            settings = self.configuration.of(path)
            # Someone who names an excluded folder wants it checked.
            return settings.is_excluded(path, is_folder) and not settings.is_excluded(folder, True)

        def unreadable(error: OSError) -> None:
            self.problems.append(Problem(Path(error.filename), f"it cannot be read: {error.strerror}"))

        return python_files(folder, is_excluded, unreadable)

    def holds(self, path: Path) -> bool:
        """False for a link that leads out of the given paths."""
        real = Path(os.path.realpath(path))
        return any(real.is_relative_to(given) for given in self._real)

    def projects(self, texts: Mapping[Path, str]) -> list[tuple[Project, list[Path]]]:
        """The files, by the project that they may import from. `texts` stand in for what is on disk."""
        groups: dict[tuple[Path, tuple[Path, ...]], list[Path]] = {}
        folders = [Path.cwd(), *(path for path in self.given if path.is_dir())]
        roots: dict[Path, Path] = {}
        for path in self.files:
            if path.parent not in roots:
                around = [*(folder for folder in folders if path.is_relative_to(folder)), root_of(path)]
                roots[path.parent] = min(around, key=lambda folder: len(folder.parts))
            groups.setdefault((roots[path.parent], self.configuration.of(path).src), []).append(path)
        return [
            (Project(root, texts, src=src, cache=self.cache), files) for (root, src), files in groups.items()
        ]


def _once_each(paths: Iterable[Path]) -> list[Path]:
    """A file that is reached through a link too is checked under its own name."""
    by_target: dict[str, Path] = {}
    for path in paths:
        target = os.path.realpath(path)
        if target not in by_target or by_target[target].is_symlink():
            by_target[target] = path
    return list(by_target.values())
