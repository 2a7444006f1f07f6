"""From an import to its module, and from a name through imports and re-exports to its definition."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gradsight.project.files import Project
from gradsight.project.indexes import index_of
from gradsight.project.search_path import Folders, added_folders
from gradsight.syntax.outline import Imported

# Past this, finding one name would mean reading a whole library, as in transformers.
MAX_STAR_IMPORTS = 150


class Target(NamedTuple):
    """A top-level name of a file. With no name it is the module; with no path, a name from outside."""

    path: Path | None
    name: str = ""


class Resolver:
    """Where an absolute import leads depends on the script that runs, since its folder is searched first."""

    def __init__(self, project: Project, script: Path, owned: frozenset[str] = frozenset()) -> None:
        self.project, self.script = project, script
        self._owned = owned  # packages that are never read
        self._added: dict[Path, Folders] = {}

    def modules(self, importer: Path, origin: Imported) -> list[Path | None]:
        """The packages on the way to an imported module, and then the module. None is outside the project."""
        parts, first = list(origin.module), None
        if not origin.level:
            name = parts.pop(0)
            first = None if name in self._owned else self._find(name, importer)
            first = first if parts or first is None else self._namesake(first, origin.member) or first
        elif origin.level < len(importer.parents):
            first = self.project.package_at(importer.parents[origin.level - 1])
        found = [first]
        for part in parts:
            found.append((last := found[-1]) and self.submodule(last, part))
        return found

    def _find(self, name: str, importer: Path) -> Path | None:
        usual = self.project.find_import(name, importer, self.script)
        if importer not in self._added:
            files = dict.fromkeys([importer, self.script])
            self._added[importer] = sum(
                (added_folders(self.project, path, self.script) for path in files), ()
            )
        if not self._added[importer] or name in sys.stdlib_module_names:
            return usual
        found = [usual]
        for folder, comes_first in self._added[importer]:
            found.insert(0 if comes_first else len(found), self.project.find_in(folder, name))
        # As in Python, a folder without __init__.py is the last resort.
        return min(filter(None, found), key=lambda path: path.suffix != ".py", default=None)

    def _namesake(self, package: Path, member: str) -> Path | None:
        """From a script in the folder `agent`, `import agent` finds `agent/agent.py`, not the package."""
        if package != self.script.with_name("__init__.py") or (member and self.submodule(package, member)):
            return None
        index = index_of(self.project, package)
        is_empty = not (index.names or index.imports or index.star_imports)
        return self.submodule(package, package.parent.name) if is_empty else None

    def submodule(self, module: Path, name: str) -> Path | None:
        """The submodule `name` of `module`, which is a file or a folder without `__init__.py`."""
        if module.name == "__init__.py":
            return self.project.find_in(module.parent, name)
        return None if module.suffix in (".py", ".ipynb") else self.project.find_in(module, name)

    def imported_files(self, importer: Path) -> list[Path]:
        """The project's files that the import statements of a file run."""
        found: list[Path | None] = []
        for origin in index_of(self.project, importer).everything_imported:
            found += self.modules(importer, origin)
            if (module := found[-1]) and origin.member:
                found.append(self.submodule(module, origin.member))
        return [path for path in dict.fromkeys(found) if path and path.suffix == ".py"]

    def targets(self, path: Path, dotted: str, visited: list[Path] | None = None) -> list[Target]:
        """The definitions that a dotted name in `path` may refer to. `visited` collects the files read."""
        return list(self._member(path, dotted.split("."), set(), [] if visited is None else visited))

    def _member(
        self, module: Path, parts: Sequence[str], seen: set[tuple[Path, str]], visited: list[Path]
    ) -> Iterator[Target]:
        if not parts:
            yield Target(module)
            return
        name, rest = parts[0], parts[1:]
        if (module, name) in seen:
            return
        is_outermost = not seen
        seen.add((module, name))
        visited.append(module)
        index = index_of(self.project, module)
        if name in index.names:
            yield Target(module, name)
        origins = [(origin, rest) for origin in index.imports.get(name, ())]
        if name not in index.names and not origins and len(index.star_imports) <= MAX_STAR_IMPORTS:
            origins = [(origin, parts) for origin in index.star_imports]
        for origin, tail in origins:
            path = [origin.member, *tail] if origin.member else tail
            if source := self.modules(module, origin)[-1]:
                yield from self._member(source, path, seen, visited)
                if source == module and (inner := self.submodule(module, path[0]) if path else None):
                    yield from self._member(inner, path[1:], seen, visited)  # `from . import name`
            else:
                yield Target(None, ".".join([*origin.module, *path]))
        if not is_outermost and (inner := self.submodule(module, name)):
            yield from self._member(inner, rest, seen, visited)
