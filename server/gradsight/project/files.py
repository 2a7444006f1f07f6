"""The files of a project: read from the editor or the disk, parsed once, and found by import name."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gradsight.project.discovery import MAX_FOLDER_ENTRIES, nearby_files
from gradsight.project.environment import site_packages
from gradsight.source.files import SourceFile
from gradsight.source.notebook_files import read_notebook
from gradsight.source.notebooks import is_notebook
from gradsight.source.text import UnreadableSource, decode

MAX_FILE_BYTES = 4_000_000
MAX_NOTEBOOK_BYTES = 200_000_000  # most of it is outputs
MAX_CACHED_FILES = 400
MAX_PROJECT_ENTRIES = 20_000
_ROOT_MARKERS = (".git", "pyproject.toml", "setup.py")


class Definition(NamedTuple):
    path: Path
    name: str


def read_bytes(path: Path) -> bytes:
    most = MAX_NOTEBOOK_BYTES if is_notebook(path) else MAX_FILE_BYTES
    try:
        if not path.is_file():
            raise UnreadableSource("it is not a regular file")
        if path.stat().st_size > most:
            raise UnreadableSource(f"it is larger than {most // 1_000_000} MB")
        return path.read_bytes()
    except OSError as error:
        raise UnreadableSource(f"it cannot be read: {error.strerror}") from error


def text_of(path: Path, content: bytes) -> str:
    """The program that a file holds. For a notebook, that is its cells joined."""
    return _within_limit(read_notebook(content) if is_notebook(path) else decode(content))


def _within_limit(text: str) -> str:
    if len(text) > MAX_FILE_BYTES:
        raise UnreadableSource(f"its code is larger than {MAX_FILE_BYTES // 1_000_000} MB")
    return text


def root_of(path: Path) -> Path:
    """The project folder of a file that lies in no workspace."""
    marked = (folder for folder in path.parents if any((folder / m).exists() for m in _ROOT_MARKERS))
    outside_package = (folder for folder in path.parents if not (folder / "__init__.py").exists())
    return next(marked, None) or next(outside_package, path.parent)


class Project:
    """One state of a project. An edit makes a new one, which shares the parsed files."""

    def __init__(
        self,
        root: Path,
        unsaved: Mapping[Path, str] | None = None,
        earlier: Project | None = None,
        src: Iterable[Path] = (),
        interpreter: Path | None = None,
    ) -> None:
        self.root = root
        self.src = tuple(src)  # more import roots
        self.interpreter = interpreter  # whose packages come first; it is never run
        self.unsaved = dict(unsaved or {})
        self._parsed: dict[Path, SourceFile] = earlier._parsed if earlier else {}
        self.installed_names: dict[str, Definition | None] = earlier.installed_names if earlier else {}
        self._texts: dict[Path, str] = {}
        self._found: dict[tuple[Path, str], Path | None] = {}

    def with_texts(self, texts: Mapping[Path, str]) -> Project:
        """A trial copy with other texts, which leaves this project's parsed files alone."""
        trial = Project(self.root, {**self.unsaved, **texts}, self, self.src, self.interpreter)
        trial._parsed, trial._texts, trial._found = dict(self._parsed), self._texts, self._found
        return trial

    def text(self, path: Path) -> str:
        if path in self.unsaved:
            return _within_limit(self.unsaved[path])
        if path not in self._texts:
            self._texts[path] = text_of(path, read_bytes(path))
        return self._texts[path]

    def mentions(self, path: Path, word: str) -> bool:
        try:
            return word in self.text(path)
        except UnreadableSource:
            return False

    def file(self, path: Path) -> SourceFile:
        text = self.text(path)
        parsed = self._parsed.pop(path, None)
        if parsed is None or parsed.text != text:
            parsed = SourceFile(path, text)
        self._parsed[path] = parsed
        if len(self._parsed) > MAX_CACHED_FILES:
            del self._parsed[next(iter(self._parsed))]
        return parsed

    @cached_property
    def possible_callers(self) -> list[Path]:
        return list(nearby_files(self.root, MAX_PROJECT_ENTRIES))

    @cached_property
    def site_packages(self) -> list[Path]:
        return site_packages(self.root, self.interpreter)

    def is_installed(self, path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in self.site_packages)

    def import_roots(self, path: Path) -> list[Path]:
        """Where a file's absolute imports may start: scripts are run from any folder above them."""
        top = self.root if path.is_relative_to(self.root) else root_of(path)
        folders = [folder for folder in path.parents if folder.is_relative_to(top)]
        if self._exists(top / "__init__.py"):
            folders.append(top.parent)
        # Inside a package, a sibling is reached by its bare name only if nothing else has that name.
        folders.sort(key=lambda folder: self._exists(folder / "__init__.py"))
        return [*folders, *self.src, top / "src"]

    def find_import(self, name: str, importer: Path, script: Path) -> Path | None:
        """The project's own top-level module or package called `name`."""
        if self.is_installed(importer) and not self.is_installed(script):
            home = next(folder for folder in self.site_packages if importer.is_relative_to(folder))
            return self.find_in(home, name) if importer.is_relative_to(home / name) else None
        if name in sys.stdlib_module_names:
            return None
        roots = dict.fromkeys([*self.import_roots(script), *self.import_roots(importer)])
        found = [path for root in roots if (path := self.find_in(root, name))]
        # As in Python, a folder without __init__.py is the last resort.
        return min(found, key=lambda path: path.suffix != ".py", default=None)

    def find_in(self, folder: Path, name: str) -> Path | None:
        """The module `name` in `folder`: a file, or a folder for a namespace package."""
        if (folder, name) not in self._found:
            files = (folder / name / "__init__.py", folder / f"{name}.py")
            found = next((path for path in files if self._exists(path)), None)
            if found is None and next(nearby_files(folder / name, MAX_FOLDER_ENTRIES), None):
                found = folder / name
            self._found[folder, name] = found
        return self._found[folder, name]

    def _exists(self, path: Path) -> bool:
        return path in self.unsaved or os.path.isfile(path)
