"""jedi says what a name is: what an annotation or an installed name stands for."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from gradsight.project.files import Definition, Project
from gradsight.syntax.files import Site
from gradsight.syntax.text import Position

# Inferring through these takes seconds, and the models know them by name.
_KEPT_OUT = frozenset({"torch", "numpy", "transformers", "tensorflow", "jax", "scipy", "pandas"})

log = logging.getLogger(__name__)


def annotated_class(project: Project, parameter: Site) -> Definition | None:
    """The class that jedi infers for a parameter."""
    return project.observe(_annotated_class, parameter.file.path, parameter.span.start)


def _annotated_class(project: Project, path: Path, position: Position) -> Definition | None:
    line, column = position

    # Script.infer finds nothing at a parameter's definition, which it looks up in the module's scope.
    def infer(script: Any) -> list[Any]:
        return [value for name in script.goto(line, column - 1) for value in name.infer()]

    names = _ask(project, path, project.text(path), infer)
    return _only(name for name in names if name.type == "instance" and name.module_name != "builtins")


def is_installed(project: Project, dotted: str) -> bool:
    package = dotted.partition(".")[0]
    if not package or package in _KEPT_OUT or package in sys.stdlib_module_names:
        return False
    return project.observe(_is_installed, package)


def _is_installed(project: Project, package: str) -> bool:
    return any(project.find_in(folder, package) for folder in project.site_packages)


def installed_definition(project: Project, dotted: str) -> Definition | None:
    """Where an installed package defines the class or function that it exports as `dotted`."""
    if "." not in dotted or not is_installed(project, dotted):
        return None
    return project.observe(_installed_definition, dotted)


def _installed_definition(project: Project, dotted: str) -> Definition | None:
    key = (dotted, *project.site_packages)
    if key not in project.installed_names:
        module, _, name = dotted.rpartition(".")
        code = f"from {module} import {name}"
        names = _ask(project, None, code, lambda script: script.goto(1, len(code), follow_imports=True))
        project.installed_names[key] = _only(name for name in names if name.type in ("class", "function"))
    return project.installed_names[key]


def _only(names: Iterable[Any]) -> Definition | None:
    found = {Definition(name.module_path, name.name) for name in names if name.module_path}
    return found.pop() if len(found) == 1 and next(iter(found)).path.suffix == ".py" else None


def _ask(project: Project, path: Path | None, code: str, question: Callable[[Any], list[Any]]) -> list[Any]:
    jedi, environment = _confined_jedi()
    roots = project.import_roots(path) if path else []
    search = [str(folder) for folder in (*roots, *project.site_packages)]
    home = jedi.Project(project.root, sys_path=search, smart_sys_path=False, load_unsafe_extensions=False)
    _forget(path)
    try:
        return question(jedi.Script(code, path=path, project=home, environment=environment))
    except Exception:  # jedi fails on some valid code, which only means that it has no answer
        log.debug("jedi failed on %s", path, exc_info=True)
        return []
    finally:
        _forget(path)


def _forget(path: Path | None) -> None:
    """The diff parser patches the tree of a file's last text, which makes answers depend on history."""
    from parso.cache import parser_cache

    for trees in parser_cache.values():
        trees.pop(path, None)


@cache
def _confined_jedi() -> tuple[Any, Any]:
    """jedi, loaded on first use and set up to read files but never import them."""
    import jedi
    from jedi.inference import imports
    from jedi.inference.base_value import NO_VALUES

    class ReadOnlyEnvironment(jedi.InterpreterEnvironment):  # type: ignore[misc]
        # jedi imports compiled modules that lie on this path.
        def get_sys_path(self) -> list[str]:
            return []

    import_module = imports.import_module

    def import_outside_torch(state: Any, names: tuple[str, ...], *rest: Any, **options: Any) -> Any:
        return NO_VALUES if names[0] in _KEPT_OUT else import_module(state, names, *rest, **options)

    imports.import_module = import_outside_torch
    jedi.settings.auto_import_modules = []
    return jedi, ReadOnlyEnvironment()
