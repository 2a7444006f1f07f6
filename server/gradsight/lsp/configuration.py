"""The workspace's folders and the editor's settings, as they stood at one moment."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradsight.engine.settings import Settings, settings_for
from gradsight.lsp.documents import Document
from gradsight.project.cache import cache_folder
from gradsight.project.files import root_of

SECTION = "gradsight"
_CLIENT_KEYS = ("trace",)  # vscode-languageclient's own
_KEYS_THAT_RUN = ("interpreter", "probe")


@dataclass(frozen=True)
class Configuration:
    folders: tuple[Path, ...] = ()
    general: Mapping[str, Any] = field(default_factory=dict)
    by_folder: Mapping[Path, Mapping[str, Any]] = field(default_factory=dict)
    is_trusted: bool = True
    _merged: dict[tuple[Settings, Path], Settings] = field(default_factory=dict, init=False, compare=False)

    @property
    def home(self) -> Path:
        """The folder that untitled buffers are taken to be in."""
        return self.folders[0] if self.folders else cache_folder() / "untitled"

    def folder_of(self, path: Path) -> Path | None:
        return next((folder for folder in path.parents if folder in self.folders), None)

    def root(self, document: Document) -> Path:
        if document.is_untitled:
            return document.path.parent
        return self.folder_of(document.path) or root_of(document.path)

    def settings(self, path: Path) -> Settings:
        """The settings of the file's pyproject.toml, with the editor's over them."""
        return self._over(settings_for(path.parent), self.folder_of(path) or root_of(path))

    def editor_settings(self, path: Path) -> Settings:
        """The editor's settings alone. Unlike `settings`, this does not read the disk."""
        return self._over(Settings(), self.folder_of(path) or self.home)

    def problems(self) -> list[str]:
        folders = self.folders or (self.home,)
        return [problem for folder in folders for problem in self._over(Settings(), folder).problems]

    def interpreter(self, path: Path) -> Path | None:
        """The chosen Python. Links are not resolved: a virtual environment's python is one."""
        name = self.editor_settings(path).interpreter
        if name is None:
            return None
        folder = self.folder_of(path) or root_of(path)
        name = os.path.expanduser(name.replace("${workspaceFolder}", str(folder)))
        on_path = None if os.path.dirname(name) else shutil.which(name)
        return Path(os.path.abspath(on_path or folder / name))

    def _over(self, base: Settings, folder: Path) -> Settings:
        if (base, folder) not in self._merged:
            left_out = _CLIENT_KEYS if self.is_trusted else _CLIENT_KEYS + _KEYS_THAT_RUN
            given = self.by_folder.get(folder, self.general)
            values = {key: value for key, value in given.items() if key not in left_out}
            self._merged[base, folder] = base.overridden(values, folder)
        return self._merged[base, folder]
