"""Whose analyses count for a file. It depends on the project alone, not on what is open or was named."""

from __future__ import annotations

from pathlib import Path

from gradsight.index.effects import Effect
from gradsight.index.files import FileIndex
from gradsight.libraries import vocabulary
from gradsight.project.files import Project
from gradsight.project.importers import Importers


def roots_of(project: Project, path: Path) -> list[Path]:
    """The file, and then each file of the project that can run its code, nearest first."""
    return [path] if project.is_installed(path) else [path, *project.observe(_importers).of(path)]


def _importers(project: Project) -> Importers:
    return Importers(project, vocabulary.OWNED_PACKAGES, _has_backward)


def _has_backward(index: FileIndex) -> bool:
    attributes = {name for facts in index.all_facts() for name in facts.attributes}
    methods = {method for name in index.names.values() for method in name.methods}
    effects = (*map(vocabulary.effect_of_attribute, attributes), *map(vocabulary.effect_of_method, methods))
    return any(Effect.BACKWARD in effect for effect in effects)
