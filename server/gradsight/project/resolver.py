"""From an import to its module, and from a name through imports and re-exports to its definition."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gradsight.project import indexes
from gradsight.project.files import Project, folder_of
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
        self.project, self.script, self._folder = project, script, folder_of(script)
        self._owned = owned  # packages that are never read

    @cached_property
    def start(self) -> Hashable:
        """A key for all that the script contributes. Resolvers with equal keys resolve imports alike."""
        return str(self._folder), self.project.is_installed(self.script), self._added_by_script, self._owned

    @cached_property
    def _added_by_script(self) -> Folders:
        return added_folders(self.project, self.script, self._folder)

    def modules(self, importer: Path, origin: Imported) -> list[Path | None]:
        """The packages on the way to an imported module, and then the module. None is outside the project."""
        parts, first = list(origin.module), None
        if not origin.level:
            name = parts.pop(0)
            first = None if name in self._owned else self._find(name, importer)
            first = first if parts or first is None else self._namesake(first, origin.member) or first
        elif origin.level < len(importer.parents):
            first = self.project.package_at(_folder_above(importer, origin.level))
        found = [first]
        for part in parts:
            found.append((last := found[-1]) and self.submodule(last, part))
        return found

    def _find(self, name: str, importer: Path) -> Path | None:
        usual = self.project.find_import(name, importer, self.script)
        added = added_folders(self.project, importer, self._folder)
        added += self._added_by_script if importer != self.script else ()
        if not added or name in sys.stdlib_module_names:
            return usual
        found = [usual]
        for folder, comes_first in added:
            found.insert(0 if comes_first else len(found), self.project.find_in(folder, name))
        # As in Python, a folder without __init__.py is the last resort.
        return min(filter(None, found), key=lambda path: path.suffix != ".py", default=None)

    def _namesake(self, package: Path, member: str) -> Path | None:
        """From a script in the folder `agent`, `import agent` finds `agent/agent.py`, not the package."""
        if package != self.script.with_name("__init__.py") or (member and self.submodule(package, member)):
            return None
        is_empty = not any(self.project.observe(indexes.bindings, package))
        return self.submodule(package, package.parent.name) if is_empty else None

    def submodule(self, module: Path, name: str) -> Path | None:
        """The submodule `name` of `module`, which is a file or a folder without `__init__.py`."""
        if module.name == "__init__.py":
            return self.project.find_in(folder_of(module), name)
        return None if module.suffix in (".py", ".ipynb") else self.project.find_in(module, name)

    def imported_files(self, importer: Path) -> list[Path]:
        """The project's files that the import statements of a file run."""
        found: list[Path | None] = []
        for origin in self.project.observe(indexes.everything_imported, importer):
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
        defined, imports, star_imports = self.project.observe(indexes.bindings, module)
        if name in defined:
            yield Target(module, name)
        origins = [(origin, rest) for origin in imports.get(name, ())]
        if name not in defined and not origins and len(star_imports) <= MAX_STAR_IMPORTS:
            origins = [(origin, parts) for origin in star_imports]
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


def _folder_above(path: Path, levels: int) -> Path:
    for _ in range(levels):
        path = folder_of(path)
    return path
