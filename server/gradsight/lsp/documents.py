"""The editor's open files and notebooks, and the paths that its URIs stand for."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from lsprotocol import types
from pygls.uris import to_fs_path, urlparse

from gradsight.lsp.positions import Lines
from gradsight.syntax.configs import is_config
from gradsight.syntax.notebooks import is_notebook, join_cells

Changes = Sequence[types.TextDocumentContentChangeEvent]


@dataclass(frozen=True)
class Buffer:
    """The text of a file or of a cell."""

    uri: str  # as the editor spells it
    version: int
    text: str
    is_python: bool = True


@dataclass(frozen=True, eq=False)
class Document:
    """One program, or a config."""

    uri: str
    path: Path  # made up for what is not on disk
    buffers: tuple[Buffer, ...]  # a notebook's cells in order, Markdown too
    is_notebook: bool = False
    is_untitled: bool = False
    is_dirty: bool = False  # changed since it was opened or saved

    @cached_property
    def text(self) -> str:
        if not self.is_notebook:
            return self.buffers[0].text
        return join_cells(
            (number, cell.text) for number, cell in enumerate(self.buffers, 1) if cell.is_python
        )

    @property
    def python_buffers(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.is_python]


def path_of(uri: object) -> Path | None:
    """None for what is not on disk, such as an untitled buffer or one side of a diff."""
    try:
        name = to_fs_path(uri) if isinstance(uri, str) else None
        is_valid = name and os.path.isabs(name) and b"\0" not in os.fsencode(name)
    except ValueError:
        return None
    return Path(os.path.normpath(name)) if name and is_valid else None


def _untitled_name(uri: str) -> str | None:
    if uri.startswith("untitled:"):
        name = urlparse("untitled:/" + uri.partition(":")[2].lstrip("/"))[2].rpartition("/")[2]
        # Without a suffix it cannot stand in for a module that others import.
        return "".join(c for c in name.partition(".")[0][:60] if c.isalnum() or c in " -_") or "Untitled"
    return None


class Documents:
    """Each change gives the new document, or None if it was about none that is open."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self.by_path: dict[Path, Document] = {}  # the one touched last comes last

    def holding(self, uri: str) -> Document | None:
        """The document that has this URI, or such a cell."""
        for document in reversed(self.by_path.values()):
            if document.uri == uri or any(buffer.uri == uri for buffer in document.buffers):
                return document
        return None

    def open(self, item: types.TextDocumentItem, home: Path) -> Document | None:
        """`home` is the folder that an untitled buffer counts as lying in."""
        is_python = not is_config(path_of(item.uri) or Path())
        return self._open(item.uri, (Buffer(item.uri, item.version, item.text, is_python),), home, False)

    def open_notebook(self, params: types.DidOpenNotebookDocumentParams, home: Path) -> Document | None:
        notebook = params.notebook_document
        return self._open(notebook.uri, _cells(notebook.cells, params.cell_text_documents, ()), home, True)

    def change(self, identifier: types.VersionedTextDocumentIdentifier, changes: Changes) -> Document | None:
        if (document := self.holding(identifier.uri)) is None:
            return None
        buffers = tuple(
            self._changed(buffer, identifier.version, changes) if buffer.uri == identifier.uri else buffer
            for buffer in document.buffers
        )
        return self._put(replace(document, buffers=buffers, is_dirty=True))

    def change_notebook(self, params: types.DidChangeNotebookDocumentParams) -> Document | None:
        """None too if only outputs or metadata changed, as they do whenever a cell runs."""
        uri, changed = params.notebook_document.uri, params.change.cells
        document = self.holding(uri)
        if document is None or not document.is_notebook or changed is None:
            return None
        cells = list(document.buffers)
        if structure := changed.structure:
            start, end = structure.array.start, structure.array.start + structure.array.delete_count
            cells[start:end] = _cells(structure.array.cells or (), structure.did_open or (), cells)
        if tuple(cells) == document.buffers and not changed.text_content:
            return None
        self._put(replace(document, buffers=tuple(cells), is_dirty=True))
        for content in changed.text_content or ():
            self.change(content.document, content.changes)
        return self.holding(uri)

    def save(self, uri: str) -> Document | None:
        document = self.holding(uri)
        return document and self._put(replace(document, is_dirty=False))

    def close(self, uri: str) -> Document | None:
        document = self.holding(uri)
        return self.by_path.pop(document.path) if document and document.uri == uri else None

    def _open(self, uri: str, buffers: tuple[Buffer, ...], home: Path, has_cells: bool) -> Document | None:
        self.close(uri)
        path, name = path_of(uri), _untitled_name(uri)
        if has_cells and not (path and is_notebook(path)):
            path, name = None, name or "Untitled"
        if path is None and name is not None:
            names = (f"{name}{f' ({n})' if n > 1 else ''}{'.ipynb' * has_cells}" for n in count(1))
            path = next(
                home / n for n in names if home / n not in self.by_path and not os.path.lexists(home / n)
            )
        if path is None:
            return None
        return self._put(Document(uri, path, buffers, has_cells, is_untitled=name is not None))

    def _put(self, document: Document) -> Document:
        self.by_path.pop(document.path, None)
        self.by_path[document.path] = document
        return document

    def _changed(self, buffer: Buffer, version: int, changes: Changes) -> Buffer:
        text = buffer.text
        for change in changes:
            if isinstance(change, types.TextDocumentContentChangePartial):
                text = Lines(text, self._encoding).changed(change.range, change.text)
            else:
                text = change.text
        return replace(buffer, version=version, text=text)


def _cells(
    cells: Iterable[types.NotebookCell], opened: Iterable[types.TextDocumentItem], known: Iterable[Buffer]
) -> tuple[Buffer, ...]:
    """The cells' buffers. A cell that only moved is not sent again, so it is taken from `known`."""
    buffers = {buffer.uri: buffer for buffer in known}
    for item in opened:
        buffers[item.uri] = Buffer(item.uri, item.version, item.text, item.language_id == "python")
    return tuple(buffers.get(cell.document) or Buffer(cell.document, 0, "", False) for cell in cells)
