"""Each file's index, kept in memory and in the disk cache by the hash of its text.

An index holds names, but no positions or other constants. So a result that depends on only one part of it
stays valid through most edits.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gradsight.index.files import Bindings, FileIndex, TopLevelName, index_file
from gradsight.index.search_path import AddedFolder
from gradsight.project.cache import digest
from gradsight.project.files import Project
from gradsight.project.observations import question_about_one_text
from gradsight.syntax.outline import Imported
from gradsight.syntax.text import UnreadableSource

_EMPTY = FileIndex()
_CODE = (".py", ".ipynb")


class _Registered(NamedTuple):
    keys: frozenset[str]


def index_of(project: Project, path: Path) -> FileIndex:
    return project.observe(_index, path)


@question_about_one_text
def _index(project: Project, path: Path) -> FileIndex:
    """Empty for a folder and for a file that cannot be read."""
    try:
        return _index_of_text(project, path, project.text(path)) if path.suffix in _CODE else _EMPTY
    except UnreadableSource:
        return _EMPTY


@question_about_one_text
def bindings(project: Project, path: Path) -> Bindings:
    return index_of(project, path).bindings


@question_about_one_text
def definition(project: Project, path: Path, name: str) -> TopLevelName | None:
    return index_of(project, path).names.get(name)


@question_about_one_text
def everything_imported(project: Project, path: Path) -> tuple[Imported, ...]:
    return index_of(project, path).everything_imported


@question_about_one_text
def registered_keys(project: Project, path: Path) -> frozenset[str]:
    """A key that a registry lacks is sought in a whole package, so the keys have an entry of their own."""
    if path.suffix in _CODE and path not in project.indexes:
        with suppress(UnreadableSource):
            if known := project.cache.get(_Registered, _key(path, project.text(path))):
                return known.keys
    return index_of(project, path).registered_keys


@question_about_one_text
def path_edits(project: Project, path: Path) -> tuple[AddedFolder, ...]:
    return index_of(project, path).added_folders


@question_about_one_text
def unused_imports(project: Project, path: Path) -> tuple[str, ...]:
    return index_of(project, path).unused_imports


def _key(path: Path, text: str) -> str:
    return f"{path.suffix} {digest(text)}"


def _index_of_text(project: Project, path: Path, text: str) -> FileIndex:
    known, key = project.indexes.get(path), _key(path, text)
    if known is not None and known[0] == key:
        return known[1]
    index = project.cache.get(FileIndex, key)
    if index is None:
        index = index_file(project.parsed(path, text))
        if path not in project.unsaved:  # unsaved text rarely recurs, so it is not cached on disk
            project.cache.put(key, index)
            project.cache.put(key, _Registered(index.registered_keys))
    project.indexes[path] = key, index
    return index
