"""Where the edits of `sys.path` make imports lead."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gradsight.index.search_path import THIS_FILE
from gradsight.project import indexes
from gradsight.project.files import Project, root_of

Folders = tuple[tuple[Path, bool], ...]  # each with whether it is searched before the script's own


def added_folders(project: Project, path: Path, working_folder: Path) -> Folders:
    """The folders that a file adds to `sys.path`, itself or through an import that it never uses."""
    find = partial(_added_folders, project, path, working_folder)
    return project.derived((_added_folders, path, working_folder), find)


def _added_folders(project: Project, path: Path, working_folder: Path) -> Folders:
    if project.is_installed(path):
        return ()
    editors = [path]
    for name in project.observe(indexes.unused_imports, path):
        if module := project.find_import(name, path, path):
            editors.append(module)
    top = project.root if path.is_relative_to(project.root) else root_of(path)
    # A script is run from its own folder or from the project's.
    found = (each for editor in editors for each in named_folders(project, editor, working_folder, top))
    return tuple(dict.fromkeys(each for each in found if _is_own(each[0], top)))


def named_folders(project: Project, editor: Path, *working_folders: Path) -> Iterator[tuple[Path, bool]]:
    """The folders that the file `editor` itself adds to `sys.path`, inside the project or not."""
    for text, comes_first in project.observe(indexes.path_edits, editor):
        starts = [editor] if text.startswith(THIS_FILE) else working_folders
        relative = "." + text.removeprefix(THIS_FILE) if text.startswith(THIS_FILE) else text
        yield from ((Path(os.path.normpath(start / relative)), comes_first) for start in starts)


def _is_own(folder: Path, top: Path) -> bool:
    return folder.is_relative_to(top) and "site-packages" not in folder.relative_to(top).parts
