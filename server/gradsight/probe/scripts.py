"""Which files are scripts, and which of those train."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from gradsight.engine.roots import roots_of
from gradsight.libraries import vocabulary
from gradsight.project.files import Project
from gradsight.project.resolver import Resolver
from gradsight.syntax.files import SourceFile, own_nodes
from gradsight.syntax.navigation import callee_name
from gradsight.syntax.notebooks import is_notebook
from gradsight.syntax.text import UnreadableSource

MAX_IMPORTERS = 60
# The methods by which PyTorch, Lightning and transformers are made to train.
_TRAINS = {"backward", "manual_backward", "step", "fit", "train"}


def is_script(project: Project, path: Path) -> bool:
    return (file := parsed(project, path)) is not None and _is_script(project, file)


def runs_itself(project: Project, path: Path) -> bool:
    """Whether to probe the file itself: a script that trains, a notebook, or an unreadable file."""
    file = parsed(project, path)
    return file is None or is_notebook(path) or (_is_script(project, file) and _trains(project, file))


def scripts_reaching(project: Project, path: Path) -> list[Path]:
    """The scripts that import the file, nearest first, then the file itself, often only a demo."""
    importers = roots_of(project, path)[1 : MAX_IMPORTERS + 1]
    return [other for other in (*importers, path) if is_script(project, other)]


def likeliest(project: Project, scripts: list[Path]) -> list[Path]:
    """The best candidates: other scripts before tests, and then those that train before those that do not."""
    ranks = {script: (_is_test(script), not _trains(project, project.file(script))) for script in scripts}
    return [script for script in scripts if ranks[script] == min(ranks.values())]


def parsed(project: Project, path: Path) -> SourceFile | None:
    try:
        return project.file(path)
    except UnreadableSource:
        return None


def _is_test(path: Path) -> bool:
    return path.name.startswith("test_") or path.stem.endswith("_test") or path.parent.name == "tests"


def _calls_training(code: ast.AST) -> bool:
    calls = (node for node in ast.walk(code) if isinstance(node, ast.Call))
    return any(isinstance(call.func, ast.Attribute) and call.func.attr in _TRAINS for call in calls)


def _trains(project: Project, file: SourceFile) -> bool:
    """Whether it has training code, or calls a function or class of the project's that has."""
    return _calls_training(file.tree) or any(
        _calls_training(definition) for definition in _called_definitions(project, file, ast.walk(file.tree))
    )


def _called_definitions(project: Project, file: SourceFile, nodes: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """The top-level functions and classes, of the file or of those that it imports, that `nodes` call."""
    aliases = {node.asname: node.name for node in ast.walk(file.tree) if isinstance(node, ast.alias)}
    called = {aliases.get(name, name) for name in map(callee_name, nodes)}
    imported = Resolver(project, file.path, vocabulary.OWNED_PACKAGES).imported_files(file.path)
    own = (parsed(project, path) for path in imported if not project.is_installed(path))
    for source in filter(None, (file, *own)):
        for node in source.tree.body:
            if (
                isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
                and node.name in called
            ):
                yield node


def _is_script(project: Project, file: SourceFile) -> bool:
    """Whether running it does more than define things."""
    nodes = list(own_nodes(file.tree))
    for node in nodes:
        if isinstance(node, ast.Constant) and node.value == "__main__":
            return True
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _TRAINS:
            return True
    for_effect = [node.value for node in nodes if isinstance(node, ast.Expr)]
    called = set(map(callee_name, for_effect))

    def is_run(definition: ast.stmt) -> bool:
        """A called function always counts as run, and a class only if one of its methods is called."""
        if isinstance(definition, ast.ClassDef):
            return any(isinstance(node, ast.FunctionDef) and node.name in called for node in definition.body)
        return isinstance(definition, ast.FunctionDef)

    return any(_called_definitions(project, file, for_effect)) or any(
        is_run(definition) and _calls_training(definition)
        for definition in _called_definitions(project, file, nodes)
    )
