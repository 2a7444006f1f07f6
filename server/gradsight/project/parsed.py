"""The files that were parsed last."""

from __future__ import annotations

from collections.abc import Container
from pathlib import Path
from weakref import WeakValueDictionary

from gradsight.syntax.configs import source_file
from gradsight.syntax.files import SourceFile
from gradsight.syntax.layouts import Layout

MAX_CHARACTERS = 1_500_000
AMPLE_SHARE = 0.25


class ParsedFiles:
    def __init__(self) -> None:
        self._files: dict[Path, SourceFile] = {}  # the one used last comes last
        # Includes evicted files that a trace still holds, so that no text gets a second tree.
        self._alive: WeakValueDictionary[tuple[Path, str], SourceFile] = WeakValueDictionary()
        self._characters = 0
        self.capacity = MAX_CHARACTERS

    def copy(self) -> ParsedFiles:
        made = ParsedFiles()
        made._files, made._characters = dict(self._files), self._characters
        made.capacity = self.capacity
        return made

    @property
    def _is_nearly_empty(self) -> bool:
        """Until then, memory is not worth the time of parsing anything twice."""
        return self._characters < self.capacity * AMPLE_SHARE

    def get(self, path: Path, text: str, pinned: Container[Path]) -> SourceFile:
        file = self._files.get(path)
        if file is not None and file.text == text:
            self._files[path] = self._files.pop(path)
            return file
        if (file := self._alive.get((path, text))) is None:
            file = self._alive[path, text] = source_file(path, text)
            if path not in pinned and not self._is_nearly_empty:
                file.fold()
        self._drop(path)
        self.trim(self.capacity, pinned)
        self._files[path] = file
        self._characters += len(text)
        return file

    def trim(self, characters: int, pinned: Container[Path]) -> None:
        for old in [old for old in self._files if old not in pinned] if self._characters > characters else ():
            if self._characters > characters:
                self._drop(old)

    def glance(self, path: Path, text: str, pinned: Container[Path]) -> SourceFile:
        """For a file that may never be needed again, which is kept only while the cache is nearly empty."""
        if path in pinned or path in self._files or self._is_nearly_empty:
            return self.get(path, text, pinned)
        return self._alive.get((path, text)) or source_file(path, text)

    def lay_out(self, path: Path, old: str, new: str, pinned: Container[Path]) -> Layout | None:
        """If both texts are the same program, move the old tree to the new text's positions and reuse it."""
        file = self.get(path, old, pinned)
        if layout := Layout.between(file, self.get(path, new, pinned)):
            layout.apply()
            del self._alive[path, old]
            self._files[path] = self._alive[path, new] = file
        return layout

    def _drop(self, path: Path) -> None:
        if path in self._files:
            self._characters -= len(self._files.pop(path).text)
