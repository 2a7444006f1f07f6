"""jedi says what a name is: what an annotation or an installed name stands for.

An answer is kept with the files that jedi read and the places where it looked for modules, and holds for as
long as those stay as they are.
"""

from __future__ import annotations

import hashlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

from gradsight.project import records, tally
from gradsight.project.files import Definition, Project
from gradsight.project.observations import Recorded, question
from gradsight.project.tally import Inferred, Work
from gradsight.syntax.files import Site
from gradsight.syntax.text import Position

# Inferring through these takes seconds, and the models know them by name.
_KEPT_OUT = frozenset({"torch", "numpy", "transformers", "tensorflow", "jax", "scipy", "pandas"})
_MODULE_ENDINGS = ("", ".pyi", "/__init__.py", "/__init__.pyi", "-stubs/__init__.pyi", *all_suffixes())
MAX_REMEMBERED = 1_000  # answers, in memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Answer:
    definition: Definition | None


@dataclass
class _Sources:
    """What jedi has looked at for one question."""

    files: dict[Path, None] = field(default_factory=dict)
    modules: dict[tuple[Path, str], None] = field(default_factory=dict)  # each folder, and the name sought


_remembered: dict[str, Recorded[_Answer]] = {}
_sources = _Sources()


def annotated_class(project: Project, parameter: Site) -> Definition | None:
    """The class that jedi infers for a parameter."""
    return project.observe(_annotated_class, parameter.file.path, parameter.span.start)


@question
def _annotated_class(project: Project, path: Path, position: Position) -> Definition | None:
    line, column = position

    # Script.infer finds nothing at a parameter's definition, which it looks up in the module's scope.
    def infer(script: Any) -> Definition | None:
        names = [value for name in script.goto(line, column - 1) for value in name.infer()]
        return _only(name for name in names if name.type == "instance" and name.module_name != "builtins")

    asked, roots = Inferred(path, line, column), project.import_roots(path)
    return _answer(project, asked, roots, path, lambda: project.text(path), infer)


def is_installed(project: Project, dotted: str) -> bool:
    package = dotted.partition(".")[0]
    if not package or package in _KEPT_OUT or package in sys.stdlib_module_names:
        return False
    return project.observe(_is_installed, package)


@question
def _is_installed(project: Project, package: str) -> bool:
    return any(project.find_in(folder, package) for folder in project.site_packages)


def installed_definition(project: Project, dotted: str) -> Definition | None:
    """Where an installed package defines the class or function that it exports as `dotted`."""
    if "." not in dotted or not is_installed(project, dotted):
        return None
    return project.observe(_installed_definition, dotted)


@question
def _installed_definition(project: Project, dotted: str) -> Definition | None:
    module, _, member = dotted.rpartition(".")
    code = f"from {module} import {member}"

    def goto(script: Any) -> Definition | None:
        names = script.goto(1, len(code), follow_imports=True)
        return _only(name for name in names if name.type in ("class", "function"))

    return _answer(project, Inferred(dotted), [], None, lambda: code, goto)


def _only(names: Iterable[Any]) -> Definition | None:
    found = {Definition(name.module_path, name.name) for name in names if name.module_path}
    return found.pop() if len(found) == 1 and next(iter(found)).path.suffix == ".py" else None


def _answer(
    project: Project,
    asked: Inferred,
    roots: list[Path],
    path: Path | None,
    code: Callable[[], str],
    ask: Callable[[Any], Definition | None],
) -> Definition | None:
    """From memory, from the disk cache, or from jedi."""
    search = [str(folder) for folder in (*roots, *project.site_packages)]
    key, counts = repr((asked, project.root, search)), tally.current()
    known = _remembered.pop(key, None)
    if known is None or not project.agrees_with(known.observations):
        if known := records.recall(project, _Answer, key):
            counts.saved[Work.INFERENCE] += 1
        else:
            known = project.record(lambda: _ask(project, search, path, code(), ask))
            counts.done[Work.INFERENCE] += 1
            if records.is_saved(project, known.observations):
                records.keep(project, key, known)
    _remembered[key] = known
    if len(_remembered) > MAX_REMEMBERED:
        del _remembered[next(iter(_remembered))]
    counts.inferred[asked] = known.value.definition
    return known.value.definition


def _ask(
    project: Project, search: list[str], path: Path | None, code: str, ask: Callable[[Any], Definition | None]
) -> _Answer:
    global _sources
    jedi, environment = _confined_jedi()
    home = jedi.Project(project.root, sys_path=search, smart_sys_path=False, load_unsafe_extensions=False)
    sources = _sources = _Sources()
    try:
        found = ask(jedi.Script(code, path=path, project=home, environment=environment))
    except Exception:  # jedi fails on some valid code, which only means that it has no answer
        log.debug("jedi failed on %s", path, exc_info=True)
        found = None
    for folder, name in sources.modules:
        project.observe(_module_files, folder, name)
    for file in sources.files:
        project.observe(_saved_content, file)
    return _Answer(found)


@question
def _module_files(project: Project, folder: Path, name: str) -> tuple[str, ...]:
    """The forms in which a folder holds a module."""
    stem = os.path.join(folder, name)
    return tuple(ending for ending in _MODULE_ENDINGS if os.path.exists(stem + ending))


@question
def _saved_content(project: Project, path: Path) -> str | None:
    """jedi reads the disk, whatever the editor holds."""
    with suppress(OSError):
        if path.is_file():
            return hashlib.sha256(path.read_bytes()).hexdigest()
    return None


@cache
def _confined_jedi() -> tuple[Any, Any]:
    """jedi, loaded on first use and set up to read files but never import them, and to tell what it reads."""
    import jedi
    import parso
    from jedi.inference import InferenceState, imports
    from jedi.inference.base_value import NO_VALUES

    class ReadOnlyEnvironment(jedi.InterpreterEnvironment):  # type: ignore[misc]
        # jedi imports compiled modules that lie on this path.
        def get_sys_path(self) -> list[str]:
            return []

    import_module, parse = imports.import_module, InferenceState.parse_and_get_code

    def import_outside_torch(
        state: Any, names: tuple[str, ...], parent: Any, sys_path: Any, **options: Any
    ) -> Any:
        if names[0] in _KEPT_OUT:
            return NO_VALUES
        folders = sys_path if parent is None else getattr(parent, "py__path__", list)()
        _sources.modules.update({(Path(folder), names[-1]): None for folder in folders or ()})
        return import_module(state, names, parent, sys_path, **options)

    def parse_as_it_is(state: Any, code: Any = None, path: Any = None, **options: Any) -> Any:
        """A tree is used again only for the same text.

        parso's own cache goes by a file's time and unpickles from disk, and its diff parser patches the tree
        of a file's last text. Both make answers depend on history.
        """
        if file := options.get("file_io"):
            path, code = file.path, file.read() if code is None else code
            _sources.files[Path(path)] = None
        text = parso.utils.python_bytes_to_unicode(code, errors="replace")
        for trees in parso.cache.parser_cache.values():
            if path in trees and "".join(trees[path].lines) != text:
                del trees[path]
        parsed = parse(state, code, path, **{**options, "cache": False, "diff_cache": True})
        for trees in parso.cache.parser_cache.values():
            if path in trees:
                trees[path].last_used = time.time()  # or it may be dropped while jedi still needs it
        return parsed

    imports.import_module, InferenceState.parse_and_get_code = import_outside_torch, parse_as_it_is
    jedi.settings.auto_import_modules = []
    return jedi, ReadOnlyEnvironment()
