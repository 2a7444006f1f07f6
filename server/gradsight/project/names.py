"""Following a name through imports and re-exports to the function or class that it stands for."""

from __future__ import annotations

from pathlib import Path

from gradsight.project.files import Definition, Project
from gradsight.syntax.outline import Imported
from gradsight.syntax.text import UnreadableSource

# Past this, finding one name would mean reading a whole library, as in transformers.
MAX_STAR_IMPORTS = 150


def definition_of(project: Project, path: Path, dotted: str) -> Definition | None:
    """What a dotted name in the file at `path` starts with, if the project defines that."""
    return project.observe(_definition_of, path, dotted)


def _definition_of(project: Project, path: Path, dotted: str) -> Definition | None:
    return _Search(project, path).member(path, dotted.split("."))


def imported_files(project: Project, path: Path) -> list[Path]:
    """The project's files that the file at `path` imports."""
    return project.observe(_imported_files, path)


def _imported_files(project: Project, path: Path) -> list[Path]:
    try:
        origins = dict.fromkeys(project.file(path).outline.everything_imported)
    except UnreadableSource:
        return []
    search, found = _Search(project, path), list[Path | None]()
    for origin in origins:
        if module := search.module(path, origin):
            found += [module, search.submodule(module, origin.member) if origin.member else None]
    return [file for file in dict.fromkeys(found) if file and file.suffix == ".py"]


class _Search:
    def __init__(self, project: Project, script: Path) -> None:
        self.project, self.script = project, script
        self.seen: set[tuple[Path, str]] = set()

    def member(self, module: Path, parts: list[str]) -> Definition | None:
        if not parts:
            return None
        name = parts[0]
        if module.suffix in (".py", ".ipynb") and (module, name) not in self.seen:
            self.seen.add((module, name))
            if found := self._bound(module, parts):
                return found
        inner = self.submodule(module, name)
        return self.member(inner, parts[1:]) if inner else None

    def _bound(self, path: Path, parts: list[str]) -> Definition | None:
        name, project = parts[0], self.project
        if not project.mentions(path, name) and not project.mentions(path, "import *"):
            return None
        try:
            outline = project.file(path).outline
        except UnreadableSource:
            return None
        if name in outline.declarations:
            return Definition(path, name)
        if (origin := outline.imports.get(name)) is not None:
            module, rest = self.module(path, origin), parts[1:]
            return self.member(module, [origin.member, *rest] if origin.member else rest) if module else None
        for origin in reversed(outline.star_imports) if len(outline.star_imports) <= MAX_STAR_IMPORTS else ():
            if (module := self.module(path, origin)) and (found := self.member(module, parts)):
                return found
        return None

    def module(self, importer: Path, origin: Imported) -> Path | None:
        parts, module = list(origin.module), None
        if not origin.level:
            module = self.project.find_import(parts.pop(0), importer, self.script)
        elif origin.level < len(importer.parents):
            module = self.project.package_at(importer.parents[origin.level - 1])
        for part in parts:
            module = module and self.submodule(module, part)
        return module

    def submodule(self, module: Path, name: str) -> Path | None:
        if module.name == "__init__.py":
            return self.project.find_in(module.parent, name)
        return None if module.suffix == ".py" else self.project.find_in(module, name)
