"""Listings of the project's files, and of one folder for code that scans it for modules to import."""

from __future__ import annotations

from itertools import islice
from pathlib import Path

from gradsight.project.discovery import MAX_FOLDER_ENTRIES, MAX_PROJECT_ENTRIES, nearby_files, python_files
from gradsight.project.files import Project
from gradsight.project.observations import question

MAX_MODULES = 300


@question
def project_files(project: Project) -> tuple[Path, ...]:
    """The saved files of code, among which each file's roots are sought."""
    return tuple(python_files(project.root, most_entries=MAX_PROJECT_ENTRIES))


def possible_roots(project: Project) -> set[Path]:
    unsaved = (path for path in project.unsaved if path.is_relative_to(project.root))
    return {*project.observe(project_files), *unsaved}


def modules_under(project: Project, folder: Path) -> tuple[Path, ...]:
    """The shallowest first. Empty for a folder outside the project."""
    return project.observe(_modules_under, folder)


@question
def _modules_under(project: Project, folder: Path) -> tuple[Path, ...]:
    if not folder.is_relative_to(project.root):
        return ()
    found = set(islice(nearby_files(folder, MAX_FOLDER_ENTRIES), MAX_MODULES))
    found.update(path for path in project.unsaved if path.suffix == ".py" and path.is_relative_to(folder))
    return tuple(sorted(found, key=lambda path: (len(path.parts), path)))
