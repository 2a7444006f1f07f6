"""The files that can run a file's code, from the index alone."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from gradsight.index.facts import ANY_MODULE
from gradsight.index.files import FileIndex
from gradsight.project import configs
from gradsight.project.files import Project
from gradsight.project.indexes import index_of
from gradsight.project.listings import possible_roots
from gradsight.project.observations import question_about_one_text
from gradsight.project.resolver import Resolver
from gradsight.syntax.outline import Imported

# These import the dotted name that they are given, by package.
_LOADERS = {"hydra": ("instantiate", "get_class", "get_method", "call"), "pydoc": ("locate",)}


class Usage(NamedTuple):
    """The part of a file's index that tells which other files' code it can run. Most edits leave it alone."""

    imported: tuple[Imported, ...]
    references: tuple[str, ...]  # dotted names that may start with an imported name
    patterns: frozenset[str]  # of the modules that it imports by a string
    evaluates: bool  # it uses `eval` or `globals`, and so may reach any of its names
    is_script: bool


@question_about_one_text
def usage(project: Project, path: Path) -> Usage:
    index = index_of(project, path)
    references = {dotted for facts in index.all_facts() for dotted in facts.references}
    foreign = (name for name in references if index.star_imports or name.partition(".")[0] in index.imports)
    return Usage(
        index.everything_imported,
        tuple(sorted(foreign)),
        frozenset(_module_patterns(index)),
        not references.isdisjoint(("eval", "globals")),
        index.is_script,
    )


@question_about_one_text
def _texts(project: Project, path: Path) -> frozenset[str]:
    return frozenset().union(*(facts.texts for facts in index_of(project, path).all_facts()))


class _Edges(NamedTuple):
    used: list[Path]  # the files whose names it uses
    imported: list[Path]
    trains: bool


class Importers:
    """A file runs the files whose names it uses, and so on.

    One that trains may run all that it imports, since trainers take models and losses from registries.
    A script that imports by a computed name may run every module of the package that the name starts with.
    Where nothing of the name is written there, it runs the modules that its strings and the configs name.
    """

    def __init__(self, project: Project, owned: frozenset[str], trains: Callable[[Path], bool]) -> None:
        self._project, self._owned, self._trains = project, owned, trains
        self._reach: dict[Path, dict[Path, int]] = {}

    def of(self, path: Path) -> list[Path]:
        """The files that can run the code of `path`, those with the shortest chain of imports first."""
        found = [(self._reach_of(other).get(path), other) for other in self._candidates({path})]
        if path.suffix == ".py" and not _is_test(path):
            homes = (path, *path.parents)
            found += [
                (hops, script) for script, places, hops in self._searched if not places.isdisjoint(homes)
            ]
        nearest = sorted((hops, other) for hops, other in found if hops is not None and other != path)
        return list(dict.fromkeys(other for _, other in nearest))

    def _usage(self, path: Path) -> Usage:
        return self._project.observe(usage, path)

    @cached_property
    def _searched(self) -> list[tuple[Path, frozenset[Path], int]]:
        """Each script with the folders and files that it may import by name, and the hops to there."""
        found, searchers = [], self._by_module_name.get(ANY_MODULE, set())
        for script in self._candidates(searchers):
            if _is_test(script) or script.stem == "__init__" or not self._usage(script).is_script:
                continue
            resolver, reach = Resolver(self._project, script, self._owned), self._reach_of(script)
            for path in searchers & reach.keys():
                places = _searched_folders(resolver, path)
                if ANY_MODULE in self._usage(path).patterns:
                    places += self._named_places(resolver, path)
                found.append((script, frozenset(places), reach[path] + 1))
        return found

    def _named_places(self, resolver: Resolver, importer: Path) -> list[Path]:
        """The modules that a config or a string in the script's code names, and what those import."""
        project, script = self._project, resolver.script
        texts = {word for config in project.observe(configs.catalogue).values() for word in config.words}
        for path in self._reach_of(script):
            texts.update(project.observe(_texts, path))
        origins = (_origin(text.replace(":", ".")) for text in texts)
        named = [resolver.modules(importer, origin) for origin in origins if origin.module[0] in self._stems]
        found = dict.fromkeys(path for modules in named for path in modules if path and path.suffix == ".py")
        todo = list(found)
        while todo:
            todo += (
                new := [path for path in self._edges_of(todo.pop(), resolver).imported if path not in found]
            )
            found.update(dict.fromkeys(new))
        # Code may list a package that it names, and import whatever it finds there.
        return [*found, *(_as_folder(modules[-1]) for modules in named if modules[-1])]

    @cached_property
    def _files(self) -> set[Path]:
        return possible_roots(self._project)

    @cached_property
    def _stems(self) -> set[str]:
        """Every name with which an import of a project module can start."""
        return {name for path in self._files for name in (path.stem, *path.parent.parts)}

    def _candidates(self, paths: set[Path]) -> set[Path]:
        """The files that may import `paths`, directly or not. Only names are compared, so some do not."""
        found, todo, asked = set(paths), list(paths), set[str]()
        while todo:
            file = todo.pop()
            name = file.parent.name if file.name == "__init__.py" else file.stem
            if name not in asked and file.suffix == ".py":
                asked.add(name)
                todo += (new := self._by_module_name.get(name, set()) - found)
                found |= new
        return found

    @cached_property
    def _by_module_name(self) -> dict[str, set[Path]]:
        importers: dict[str, set[Path]] = {}
        for path in self._files:
            self._project.checkpoint()
            for name in self._imported_names(path):
                importers.setdefault(name, set()).add(path)
        return importers

    def _imported_names(self, path: Path) -> frozenset[str]:
        """Kept while the file stays as it is, because reading a whole project is too slow for each edit."""
        project, stamp = self._project, None
        if path not in project.unsaved:
            with suppress(OSError):
                status = path.stat()
                stamp = (status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino)
        known = project.imported_names.get(path)
        if stamp is None or known is None or known[0] != stamp:
            used = self._usage(path)
            names = {name for pattern in used.patterns for name in pattern.split(".")}
            for origin in used.imported:
                names.update((*origin.module, origin.member))
                if 0 < origin.level < len(path.parents):
                    names.add(path.parents[origin.level - 1].name)
            # This state may have read its text before the save that the stamp is from.
            stamp = stamp if stamp and project.is_on_disk(path) else None
            known = project.imported_names[path] = stamp, frozenset(names)
        return known[1]

    def _reach_of(self, script: Path) -> dict[Path, int]:
        if script not in self._reach:
            hops, trains = self._walk(script, everything=False)
            if trains:  # it may run all its imports, but those used by name rank first
                further = self._walk(script, everything=True)[0]
                hops = {**{path: len(hops) + count for path, count in further.items()}, **hops}
            self._reach[script] = hops
        return self._reach[script]

    def _walk(self, script: Path, everything: bool) -> tuple[dict[Path, int], bool]:
        hops, order, trains = {script: 0}, [script], False
        resolver = Resolver(self._project, script, self._owned)
        for path in order:
            used, imported, has_backward = self._edges_of(path, resolver)
            trains |= has_backward
            for other in imported if everything else used:
                if other not in hops:
                    hops[other] = hops[path] + 1
                    order.append(other)
        return hops, trains

    def _edges_of(self, path: Path, resolver: Resolver) -> _Edges:
        return self._project.derived(
            (_Edges, resolver.start, path), partial(self._find_edges, path, resolver)
        )

    def _find_edges(self, path: Path, resolver: Resolver) -> _Edges:
        self._project.checkpoint()
        imported, own = resolver.imported_files(path), Resolver(self._project, path, self._owned)
        # If its imports resolve the same from its own folder, as is usual, share that one cached answer.
        if resolver.start != own.start and own.imported_files(path) == imported:
            return self._edges_of(path, own)
        return _Edges(_used_files(resolver, path, self._usage(path)), imported, self._trains(path))


def _used_files(resolver: Resolver, path: Path, own: Usage) -> list[Path]:
    used: list[Path] = []
    for pattern in sorted(own.patterns):
        if not pattern.endswith(ANY_MODULE):
            used += filter(None, resolver.modules(path, _origin(pattern)))
    if own.evaluates:
        used += resolver.imported_files(path)
    for dotted in own.references:
        for target in resolver.targets(path, dotted, used):
            if target.path is not None and not target.name:  # `getattr` may pick anything from a module
                used += [target.path, *resolver.imported_files(target.path)]
    return list(dict.fromkeys(used))


def _is_test(path: Path) -> bool:
    return path.name.startswith("test_") or path.stem.endswith("_test") or path.stem == "conftest"


def _module_patterns(index: FileIndex) -> set[str]:
    patterns = {pattern for facts in index.all_facts() for pattern in facts.modules if pattern}
    for package in _LOADERS.keys() & {
        origin.module[0] for origin in index.everything_imported if origin.module
    }:
        used = (dotted.rpartition(".")[2] for facts in index.all_facts() for dotted in facts.references)
        if any(name in _LOADERS[package] for name in used):
            patterns.add(ANY_MODULE)
    return patterns


def _origin(dotted: str) -> Imported:
    relative = dotted.lstrip(".")
    return Imported(len(dotted) - len(relative), tuple(filter(None, relative.split("."))))


def _searched_folders(resolver: Resolver, path: Path) -> list[Path]:
    folders = []
    for pattern in resolver.project.observe(usage, path).patterns:
        is_in_package = pattern.endswith("." + ANY_MODULE)
        if is_in_package and (package := resolver.modules(path, _origin(pattern[:-1]))[-1]):
            folders.append(_as_folder(package))
    return folders


def _as_folder(module: Path) -> Path:
    """A package's folder. A plain module stays as it is."""
    return module.parent if module.name == "__init__.py" else module
