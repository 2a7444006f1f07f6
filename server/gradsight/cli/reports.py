"""The findings and problems of a check, with their places as the user sees them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from gradsight.diagnostics.findings import Finding, Fix, Severity
from gradsight.project.files import Project
from gradsight.syntax.notebooks import Notebook, is_notebook
from gradsight.syntax.text import Edit, Span, UnreadableSource


class ShownPlace(NamedTuple):
    span: Span  # within the cell, if there is one
    cell: int | None

    def __str__(self) -> str:
        cell = "" if self.cell is None else f"cell {self.cell}:"
        return f"{shown(self.span.path)}:{cell}{self.span.start.line}:{self.span.start.column}"


class ShownFinding(NamedTuple):
    finding: Finding
    severity: Severity  # as the settings have it
    fixes: list[Fix]  # verified, the preferred one first
    project: Project

    def place(self, span: Span) -> ShownPlace:
        return place_in(self.project, span)

    def place_of_edit(self, edit: Edit) -> ShownPlace:
        if (notebook := _notebook(self.project, edit.span.path)) is None:
            return ShownPlace(edit.span, None)
        cell, inside = notebook.edit_in_cell(edit)
        return ShownPlace(inside.span, cell)


class Problem(NamedTuple):
    """Why a file or folder could not be checked in full, or why it fails though no finding lies in it."""

    path: Path
    cause: str
    place: ShownPlace | None = None
    is_failure: bool = True  # the check of that file or folder gave no result at all


def shown(path: Path, start: Path | None = None) -> str:
    try:
        return Path(os.path.relpath(path, start)).as_posix()
    except ValueError:  # on another drive
        return path.as_posix()


def place_in(project: Project, span: Span) -> ShownPlace:
    if (notebook := _notebook(project, span.path)) is None:
        return ShownPlace(span, None)
    cell, inside = notebook.to_cell(span)
    return ShownPlace(inside, cell)


def _notebook(project: Project, path: Path) -> Notebook | None:
    try:
        return project.file(path).notebook if is_notebook(path) else None
    except UnreadableSource:  # it has changed since it was checked
        return None
