"""jedi says what a name is: what an expression, an annotation or an installed name stands for.

An answer is kept with the files that jedi read and the places where it looked for modules, and holds for as
long as those stay as they are.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from gradsight.project import confined_jedi, records, tally
from gradsight.project.confined_jedi import KEPT_OUT, STUBS
from gradsight.project.files import Definition, Project
from gradsight.project.observations import Observations, Recorded, question
from gradsight.project.tally import Inferred, Work
from gradsight.syntax.files import Site
from gradsight.syntax.layouts import Layout
from gradsight.syntax.text import Position

MAX_REMEMBERED = 1_000  # answers, in memory
MAX_CANDIDATES = 4


@dataclass(frozen=True)
class Candidate:
    """One thing that an expression may be: a function or class, or an instance of that class."""

    name: str  # dotted, for a name of torch
    path: Path | None  # None for a name of torch
    is_instance: bool = False
    built_in: Path | None = None  # the file of the constructor call, if there is one
    built_at: Position | None = None


@dataclass(frozen=True)
class _Answer:
    candidates: tuple[Candidate, ...]

    @property
    def definition(self) -> Definition | None:
        if len(self.candidates) != 1 or (only := self.candidates[0]).path is None:
            return None
        return Definition(only.path, only.name)


_remembered: dict[str, Recorded[_Answer]] = {}


def candidates(project: Project, expression: Site) -> tuple[Candidate, ...]:
    """What an expression may be, apart from None. Empty unless jedi knows every possibility."""
    return project.observe(_candidates, expression.file.path, expression.span.end)


@question
def _candidates(project: Project, path: Path, end: Position) -> tuple[Candidate, ...]:
    def infer(script: Any) -> list[Candidate]:
        found = [_candidate(value) for value in confined_jedi.complete_values(script, end)]
        known = sorted({candidate for candidate in found if candidate}, key=repr)
        return known if all(found) and len(known) <= MAX_CANDIDATES else []

    asked, roots = Inferred(path, end.line, end.column - 1), project.import_roots(path)
    return _answer(project, asked, roots, path, lambda: project.text(path), infer).candidates


def _candidate(value: Any) -> Candidate | None:
    """None for a value that no module exports, and for one of Python's own."""
    is_instance = value.is_instance()
    definition = value.class_value if is_instance else value
    if definition.is_compiled() or not (definition.is_class() or definition.is_function()):
        return None
    if len(names := definition.get_qualified_names() or ()) != 1:
        return None
    module = definition.get_root_context()
    path: Path | None = module.py__file__()
    if path is not None and STUBS in path.parents:
        name, path = ".".join((*module.string_names, *names)), None
    elif path is not None and path.suffix != ".pyi":
        name = "".join(names)
    else:
        return None
    arguments = getattr(value, "_arguments", None) if is_instance else None
    if arguments is None or (brackets := getattr(arguments, "trailer", None)) is None:
        return Candidate(name, path, is_instance)
    line, column = brackets.end_pos
    return Candidate(
        name, path, True, arguments.context.get_root_context().py__file__(), Position(line, column + 1)
    )


def annotated_class(project: Project, parameter: Site) -> Definition | None:
    """The class that jedi infers for a parameter."""
    return project.observe(_annotated_class, parameter.file.path, parameter.span.start)


@question
def _annotated_class(project: Project, path: Path, position: Position) -> Definition | None:
    line, column = position

    # Script.infer finds nothing at a parameter's definition, which it looks up in the module's scope.
    def infer(script: Any) -> list[Candidate]:
        names = [value for name in script.goto(line, column - 1) for value in name.infer()]
        return _defined(name for name in names if name.type == "instance" and name.module_name != "builtins")

    asked, roots = Inferred(path, line, column), project.import_roots(path)
    return _answer(project, asked, roots, path, lambda: project.text(path), infer).definition


def follow_layouts(observations: Observations, layouts: Mapping[Path, Layout]) -> Observations | None:
    """The observations, with the positions in jedi's questions and answers moved. None if one is gone."""
    moved = Observations()
    for asked, answer in observations.items():
        if asked[0] in (_candidates, _annotated_class) and (layout := layouts.get(asked[1])):
            if not (now := (layout.ends if asked[0] is _candidates else layout.starts).get(asked[2])):
                return None
            asked = (*asked[:2], now)
        if asked[0] is _candidates:
            answer = tuple(_moved(each, layouts) for each in cast(tuple[Candidate, ...], answer))
        moved[asked] = answer
    return moved


def _moved(found: Candidate, layouts: Mapping[Path, Layout]) -> Candidate:
    if found.built_at and found.built_in and found.built_in in layouts:
        return replace(found, built_at=layouts[found.built_in].ends.get(found.built_at))
    return found


def is_installed(project: Project, dotted: str) -> bool:
    package = dotted.partition(".")[0]
    if not package or package in KEPT_OUT or package in sys.stdlib_module_names:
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

    def goto(script: Any) -> list[Candidate]:
        names = script.goto(1, len(code), follow_imports=True)
        return _defined(name for name in names if name.type in ("class", "function"))

    return _answer(project, Inferred(dotted), [], None, lambda: code, goto).definition


def _defined(names: Iterable[Any]) -> list[Candidate]:
    found = {Candidate(name.name, name.module_path) for name in names if name.module_path}
    return [*found] if len(found) == 1 and all(c.path and c.path.suffix == ".py" for c in found) else []


def _answer(
    project: Project,
    asked: Inferred,
    roots: list[Path],
    path: Path | None,
    code: Callable[[], str],
    ask: Callable[[Any], list[Candidate]],
) -> _Answer:
    """From memory, from the disk cache, or from jedi."""
    search = [str(folder) for folder in (*roots, *project.site_packages)]
    key, counts = repr((asked, ask.__qualname__, project.root, search)), tally.current()

    def run_jedi() -> _Answer:
        return _Answer(tuple(confined_jedi.ask(project, search, path, code(), ask) or ()))

    known = _remembered.pop(key, None)
    if known is None or not project.agrees_with(known.observations):
        if known := records.recall(project, _Answer, key):
            counts.saved[Work.INFERENCE] += 1
        else:
            known = project.record(run_jedi)
            counts.done[Work.INFERENCE] += 1
            if records.is_saved(project, known.observations):
                records.keep(project, key, known)
    _remembered[key] = known
    if len(_remembered) > MAX_REMEMBERED:
        del _remembered[next(iter(_remembered))]
    counts.inferred[asked] = tuple((found.name, found.path) for found in known.value.candidates)
    return known.value
