"""Each file's index, kept in memory and in the disk cache by the hash of its text."""

from __future__ import annotations

from pathlib import Path

from gradsight.index.files import FileIndex, index_file
from gradsight.project.cache import digest
from gradsight.project.files import Project
from gradsight.syntax.text import UnreadableSource

_EMPTY = FileIndex()


def index_of(project: Project, path: Path) -> FileIndex:
    """Empty for a folder and for a file that cannot be read. What asks for it rests on the file's text."""
    try:
        return _index_of_text(project, path, project.text(path)) if path.suffix in _CODE else _EMPTY
    except UnreadableSource:
        return _EMPTY


_CODE = (".py", ".ipynb")


def _index_of_text(project: Project, path: Path, text: str) -> FileIndex:
    known = project.indexes.get(path)
    if known is not None and known[0] == hash(text):
        return known[1]
    key = f"{path.suffix} {digest(text)}"
    index = project.cache.get(FileIndex, key)
    if index is None:
        index = index_file(project.parsed(path, text))
        if path not in project.unsaved:  # most states of a buffer never come back
            project.cache.put(key, index)
    project.indexes[path] = hash(text), index
    return index
