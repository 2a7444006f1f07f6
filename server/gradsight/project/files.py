"""The files of a project: read from the editor or the disk, parsed once, and found by import name."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gradsight.index.files import FileIndex
from gradsight.project.cache import Cache
from gradsight.project.discovery import MAX_FOLDER_ENTRIES, nearby_files
from gradsight.project.environment import site_packages
from gradsight.project.observations import (
    ABOUT_ONE_TEXT,
    Observations,
    Observer,
    question,
    question_about_one_text,
    question_about_traces,
)
from gradsight.project.parsed import ParsedFiles
from gradsight.syntax.configs import FORMATS
from gradsight.syntax.files import SourceFile
from gradsight.syntax.layouts import Layout
from gradsight.syntax.limits import MAX_CODE_BYTES
from gradsight.syntax.notebook_files import read_notebook
from gradsight.syntax.notebooks import is_notebook
from gradsight.syntax.text import UnreadableSource, decode, decode_data

MAX_NOTEBOOK_BYTES = 200_000_000  # most of it is outputs
_ROOT_MARKERS = (".git", "pyproject.toml", "setup.py")


class Definition(NamedTuple):
    path: Path
    name: str


class _Unreadable(NamedTuple):
    cause: str


def read_bytes(path: Path) -> bytes:
    most = MAX_NOTEBOOK_BYTES if is_notebook(path) else MAX_CODE_BYTES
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
    if path.suffix in FORMATS:
        return _within_limit(decode_data(content))
    return _within_limit(read_notebook(content) if is_notebook(path) else decode(content))


def _within_limit(text: str) -> str:
    if len(text) > MAX_CODE_BYTES:
        raise UnreadableSource(f"its code is larger than {MAX_CODE_BYTES // 1_000_000} MB")
    return text


@lru_cache(maxsize=4096)
def folder_of(path: Path) -> Path:
    """As `path.parent`, which makes a new path each time, for observations to hash and to hold."""
    return path.parent


def root_of(path: Path) -> Path:
    """The project folder of a file that lies in no workspace."""
    marked = (folder for folder in path.parents if any((folder / m).exists() for m in _ROOT_MARKERS))
    outside_package = (folder for folder in path.parents if not (folder / "__init__.py").exists())
    return next(marked, None) or next(outside_package, path.parent)


class Project(Observer):
    """One state of a project. An edit makes a new one, which shares the parsed files."""

    def __init__(
        self,
        root: Path,
        unsaved: Mapping[Path, str] | None = None,
        earlier: Project | None = None,
        src: Iterable[Path] = (),
        interpreter: Path | None = None,
        cache: Cache | None = None,
    ) -> None:
        super().__init__(earlier)
        self.root = root
        self.src = tuple(src)  # more import roots
        self.interpreter = interpreter  # whose packages come first; it is never run
        self.cache: Cache = cache or (earlier.cache if earlier else Cache())
        self.unsaved = dict(unsaved or {})
        self.watched: frozenset[Path] = frozenset()  # hover looks up these files' nodes by identity
        self.wants_fixes = True  # a trial compares only the findings
        self.checkpoint: Callable[[], None] = lambda: None  # called often; it may raise to end the work
        self._parsed: ParsedFiles = earlier._parsed if earlier else ParsedFiles()
        # For each file: the cached result, with the text hash or file stamp that it is valid for.
        self.indexes: dict[Path, tuple[str, FileIndex]] = earlier.indexes if earlier else {}
        self.imported_names: dict[Path, tuple[object, frozenset[str]]] = (
            earlier.imported_names if earlier else {}
        )
        self.listings: dict[tuple[str, ...], list[Path]] = {}  # of the whole project, by suffixes
        self._on_disk: dict[Path, str] = {}
        # Kept results hold the texts that they read, so all states share one copy of each.
        self._last_read: dict[Path, str] = earlier._last_read if earlier else {}
        self._modules: dict[tuple[Path, str], Path | None] = {}
        self._import_roots: dict[Path, list[Path]] = {}

    def with_texts(self, texts: Mapping[Path, str]) -> Project:
        """A trial copy with other texts, which leaves this project's parsed files alone."""
        trial = Project(self.root, {**self.unsaved, **texts}, self, self.src, self.interpreter)
        trial._parsed, trial.checkpoint = self._parsed.copy(), self.checkpoint
        trial._on_disk, trial._modules, trial._import_roots = self._on_disk, self._modules, self._import_roots
        trial.site_packages, trial.listings = self.site_packages, self.listings
        return trial

    def keep_parsed(self, characters: int) -> None:
        self._parsed.capacity = characters

    def release_parsed(self) -> None:
        """Drop the trees that were not used lately."""
        self._parsed.trim(self._parsed.capacity // 2, self.watched)

    def text(self, path: Path) -> str:
        text = self.observe(Project._text, path)
        if isinstance(text, _Unreadable):
            raise UnreadableSource(text.cause)
        return text

    @question_about_one_text
    def _text(self, path: Path) -> str | _Unreadable:
        try:
            if path in self.unsaved:
                return _within_limit(self.unsaved[path])
            if path not in self._on_disk:
                text = text_of(path, read_bytes(path))
                if self._last_read.get(path) != text:
                    self._last_read[path] = text
                self._on_disk[path] = self._last_read[path]
            return self._on_disk[path]
        except UnreadableSource as error:
            return _Unreadable(str(error))

    def is_on_disk(self, path: Path) -> bool:
        """Whether this state's text is what the file holds now."""
        try:
            return self.observe_unrecorded((Project._text, path)) == text_of(path, read_bytes(path))
        except UnreadableSource:
            return False

    def file(self, path: Path) -> SourceFile:
        text = self.text(path)
        self.checkpoint()
        return self.observe(Project._watched_file, path) or self._parsed.get(path, text, self.watched)

    def parsed(self, path: Path, text: str) -> SourceFile:
        """Parse without recording a dependency. Only for results that keep none of the tree's nodes."""
        self.checkpoint()
        return self._parsed.glance(path, text, self.watched)

    def texts_before(self, observations: Observations) -> dict[Path, object]:
        """The old text of each file that was read in full and has changed since."""
        texts = ((asked, text) for asked, text in observations.items() if asked[0] is Project._text)
        return {asked[1]: text for asked, text in texts if self.observe_unrecorded(asked) != text}

    def lay_out(self, path: Path, old: str) -> Layout | None:
        """Move the tree of the `old` text to the current text's positions. Earlier states become invalid."""
        return self._parsed.lay_out(path, old, self.text(path), self.watched)

    @question_about_traces
    def _watched_file(self, path: Path) -> SourceFile | None:
        text = self._text(path) if path in self.watched else None
        with suppress(UnreadableSource):
            return self._parsed.get(path, text, self.watched) if isinstance(text, str) else None
        return None

    def texts_in(self, observations: Observations) -> set[Path]:
        """The files whose text, or any part of it, the observations depend on."""
        return {asked[1] for asked in observations if asked[0] in ABOUT_ONE_TEXT}

    @cached_property
    def site_packages(self) -> list[Path]:
        return site_packages(self.root, self.interpreter)

    def is_installed(self, path: Path) -> bool:
        folder = folder_of(path) if path.suffix == ".py" else path  # so that its files share the answer
        return self.observe(Project._installed_in, folder) is not None

    @question
    def _installed_in(self, path: Path) -> Path | None:
        return next((folder for folder in self.site_packages if _is_within(path, folder)), None)

    def import_roots(self, path: Path) -> list[Path]:
        """Where a file's absolute imports may start: scripts are run from any folder above them."""
        return self._import_roots_in(folder_of(path))

    def _import_roots_in(self, home: Path) -> list[Path]:
        if home not in self._import_roots:
            top = self.root if _is_within(home, self.root) else root_of(home / "__init__.py")
            folders = [folder for folder in (home, *home.parents) if _is_within(folder, top)]
            if self._exists(top / "__init__.py"):
                folders.append(top.parent)
            # Inside a package, a sibling is reached by its bare name only if nothing else has that name.
            folders.sort(key=lambda folder: self._exists(folder / "__init__.py"))
            self._import_roots[home] = [*folders, *self.src, top / "src"]
        return self._import_roots[home]

    def find_import(self, name: str, importer: Path, script: Path) -> Path | None:
        """The project's own top-level module or package called `name`."""
        if name in sys.stdlib_module_names:
            return None
        return self.observe(Project._find_import, name, folder_of(importer), folder_of(script))

    @question
    def _find_import(self, name: str, importer: Path, script: Path) -> Path | None:
        """`importer` and `script` are folders here, so that the files of one folder share the answer."""
        home = self.observe(Project._installed_in, importer)
        if home is not None and not self.is_installed(script):
            return self.find_in(home, name) if _is_within(importer, home / name) else None
        roots = dict.fromkeys([*self._import_roots_in(script), *self._import_roots_in(importer)])
        found = [path for root in roots if (path := self._find_in(root, name))]
        # As in Python, a folder without __init__.py is the last resort.
        return min(found, key=lambda path: path.suffix != ".py", default=None)

    def find_in(self, folder: Path, name: str) -> Path | None:
        """The module `name` in `folder`: a file, or a folder for a namespace package."""
        return self.observe(Project._find_in, folder, name)

    @question
    def _find_in(self, folder: Path, name: str) -> Path | None:
        if (folder, name) not in self._modules:
            entries, found = self.observe(Project._entries, folder), None
            is_folder = entries is None or name in entries
            if is_folder and self._exists(folder / name / "__init__.py"):
                found = folder / name / "__init__.py"
            elif (entries is None or f"{name}.py" in entries) and self._exists(folder / f"{name}.py"):
                found = folder / f"{name}.py"
            elif is_folder and next(nearby_files(folder / name, MAX_FOLDER_ENTRIES), None):
                found = folder / name
            self._modules[folder, name] = found
        return self._modules[folder, name]

    def _entries(self, folder: Path) -> set[str] | None:
        """The names in a folder, listed once to save many look-ups. None if the folder is too large."""
        depth = len(folder.parts)
        names = {path.parts[depth] for path in self.unsaved if _is_within(path, folder) and path != folder}
        with suppress(OSError, ValueError), os.scandir(folder) as listing:
            names.update(entry.name for entry in islice(listing, MAX_FOLDER_ENTRIES))
        return names if len(names) < MAX_FOLDER_ENTRIES else None

    def package_at(self, folder: Path) -> Path:
        """What a relative import that reaches `folder` starts from."""
        return self.observe(Project._package_at, folder)

    @question
    def _package_at(self, folder: Path) -> Path:
        return folder / "__init__.py" if self._exists(folder / "__init__.py") else folder

    def _exists(self, path: Path) -> bool:
        return path in self.unsaved or os.path.isfile(path)


def _is_within(path: Path, folder: Path) -> bool:
    """As `Path.is_relative_to`, which is thirty times slower."""
    return os.path.normcase(f"{path}{os.sep}").startswith(os.path.normcase(os.path.join(folder, "")))
