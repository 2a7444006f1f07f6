"""Whose analyses count for a file. It depends on the project alone, not on what is open or was named."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gradsight.index.effects import Effect
from gradsight.index.files import FileIndex
from gradsight.libraries import vocabulary
from gradsight.project import configs, records
from gradsight.project.files import Project
from gradsight.project.importers import Importers, usage
from gradsight.project.indexes import index_of
from gradsight.project.listings import project_files
from gradsight.project.observations import question_about_one_text

MAX_USERS = 12  # of a file's importers, those that are looked up in the configs
MAX_TRAINERS = 8


def roots_of(project: Project, path: Path) -> list[Path]:
    """The file, and then each file of the project that can run its code, nearest first."""
    return project.observe(_Search).roots(path)


@dataclass
class _Roots:
    of_each: list[list[Path]]


def roots_of_each(project: Project, paths: Sequence[Path]) -> list[list[Path]]:
    """The roots of each file. Cached on disk until a file changes what it uses, defines or trains."""

    def search() -> _Roots:
        # The search skips files that it knows are unchanged. Observe them too, as the result depends on them.
        for path in project.observe(project_files):
            project.observe(usage, path)
            project.observe(_definitions, path)
        return _Roots(list(map(_Search(project).roots, paths)))

    key = repr((paths, sorted(project.unsaved)))
    if (known := records.recall(project, _Roots, key)) is None:
        known = project.record(search)
        if records.is_saved(project, known.observations):
            records.keep(project, key, known)
    return known.value.of_each


class _Search:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._importers = Importers(
            project, vocabulary.OWNED_PACKAGES, lambda path: project.observe(_definitions, path).trains
        )
        self._configured: dict[Path, list[Path]] = {}

    def roots(self, path: Path) -> list[Path]:
        if self._project.is_installed(path):
            return [path]
        importers = self._importers.of(path)
        users = importers[:MAX_USERS]
        further = islice(
            dict.fromkeys(root for user in users for root in self._configured_with(user)), MAX_TRAINERS
        )
        return list(dict.fromkeys([path, *self._configured_with(path), *importers, *further]))

    def _configured_with(self, path: Path) -> list[Path]:
        """The files of the training classes that a config names together with a class of this file."""
        if path not in self._configured:
            project = self._project
            classes, trains = project.observe(_definitions, path)
            files = {
                config
                for name in (() if trains else classes)
                for config in project.observe(configs.naming, name)
            }
            named = {
                name.rpartition(".")[2]
                for config in files
                for name in project.observe(configs.contents_of, config).names
            }
            found = {file for name in named for file in self._trainers.get(name, ())}
            self._configured[path] = sorted(found)[:MAX_TRAINERS]
        return self._configured[path]

    @cached_property
    def _trainers(self) -> dict[str, list[Path]]:
        """For each class that a config names, the files that define it and contain a backward."""
        project, found = self._project, dict[str, list[Path]]()
        for path in project.observe(project_files):
            # The search for importers has just renewed the index of each file that changed.
            index = known[1] if (known := project.indexes.get(path)) else index_of(project, path)
            for name in _classes(index):
                if project.observe(configs.naming, name) and _has_backward(index):
                    found.setdefault(name, []).append(path)
        return found


class _Definitions(NamedTuple):
    classes: list[str]
    trains: bool


@question_about_one_text
def _definitions(project: Project, path: Path) -> _Definitions:
    index = index_of(project, path)
    return _Definitions(_classes(index), _has_backward(index))


def _classes(index: FileIndex) -> list[str]:
    return [name for name, definition in index.names.items() if definition.methods]


def _has_backward(index: FileIndex) -> bool:
    attributes = {name for facts in index.all_facts() for name in facts.attributes}
    methods = {method for name in index.names.values() for method in name.methods}
    effects = (*map(vocabulary.effect_of_attribute, attributes), *map(vocabulary.effect_of_method, methods))
    return any(Effect.BACKWARD in effect for effect in effects)
