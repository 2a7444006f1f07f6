"""jedi, set up to import nothing, to tell what it read, and to admit what it does not know."""

from __future__ import annotations

import hashlib
import logging
import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any, TypeVar

from gradsight.project.files import Project
from gradsight.project.observations import question
from gradsight.project.search_path import named_folders
from gradsight.syntax.text import Position, UnreadableSource

# Inference through these packages takes seconds, and `libraries/` models them by name anyway.
KEPT_OUT = frozenset({"torch", "numpy", "transformers", "tensorflow", "jax", "scipy", "pandas"})
# jedi prefers its stubs of these, but would parse their source too. It cannot do without the real builtins.
_STUBS_ONLY = sys.stdlib_module_names - {"builtins"} | {"typing_extensions"}
STUBS = Path(__file__).parent / "stubs"
MAX_NODES = 2_000  # that jedi may infer for one question
MAX_KEPT_LINES = 8_000  # of parsed files, at about 2 kB each; parso itself would keep 600 files
_MODULE_ENDINGS = ("", ".pyi", "/__init__.py", "/__init__.pyi", "-stubs/__init__.pyi", *all_suffixes())

log = logging.getLogger(__name__)
T = TypeVar("T")


class _NoAnswer(Exception):
    pass


@dataclass
class _Question:
    """What jedi has looked at so far."""

    project: Project
    files: dict[Path, None] = field(default_factory=dict)
    modules: dict[tuple[Path, str], None] = field(default_factory=dict)  # each folder, and the name sought
    nodes: int = 0
    must_be_complete: bool = False

    def is_own(self, path: Path) -> bool:
        return path.suffix == ".py" and self.project.root in path.parents


_open: list[_Question] = []


def ask(
    project: Project, search: list[str], path: Path | None, code: str, action: Callable[[Any], T]
) -> T | None:
    """What `action` finds with a `jedi.Script`. All that jedi reads becomes an observation of the project."""
    jedi, environment = _jedi()
    home = jedi.Project(project.root, sys_path=search, smart_sys_path=False, load_unsafe_extensions=False)
    _open.append(asked := _Question(project))
    found, started = None, time.time()
    try:
        found = action(jedi.Script(code, path=path, project=home, environment=environment))
    except _NoAnswer:
        pass
    except Exception:  # jedi fails on some valid code, which only means that it has no answer
        log.debug("jedi failed on %s", path, exc_info=True)
    finally:
        _open.pop()
    _drop_old_trees(started, MAX_KEPT_LINES)
    for folder, name in asked.modules:
        project.observe(_module_files, folder, name)
    for file in asked.files:
        project.observe(_saved_content, file)
    return found


def release_trees() -> None:
    if "parso" in sys.modules:
        _drop_old_trees(math.inf, 0)


def _drop_old_trees(before: float, lines: int) -> None:
    """Keep the trees that were used last. The next question is likely to need those of this one."""
    from parso.cache import parser_cache

    for trees in () if _open else parser_cache.values():
        room = lines
        for path, tree in sorted(trees.items(), key=lambda item: -item[1].last_used):
            room -= len(tree.lines)
            if room < 0 and tree.last_used < before:
                del trees[path]


def complete_values(script: Any, end: Position) -> list[Any]:
    """The values of the expression that ends there, without None.

    If jedi cannot infer one of several assignments or returns, it normally answers with the rest. A partial
    answer would mislead, so here there is then no answer at all.
    """
    from jedi.api import helpers

    _open[-1].must_be_complete = True
    script._inference_state.flow_analysis_enabled = False  # it would need the values of conditions
    leaf = script._module_node.get_leaf_for_position((end.line, end.column - 1))
    values = helpers.infer(script._inference_state, script._get_module_context().create_context(leaf), leaf)
    return [value for value in values if value.name.string_name not in ("None", "NoneType")]


@question
def _module_files(project: Project, folder: Path, name: str) -> tuple[str, ...]:
    """The forms in which a folder holds a module."""
    stem = os.path.join(folder, name)
    return tuple(ending for ending in _MODULE_ENDINGS if os.path.exists(stem + ending))


@question
def _saved_content(project: Project, path: Path) -> str | None:
    with suppress(OSError):
        if path.is_file():
            return hashlib.sha256(path.read_bytes()).hexdigest()
    return None


@cache
def _jedi() -> tuple[Any, Any]:
    """Loaded on first use."""
    import jedi

    class ReadOnlyEnvironment(jedi.InterpreterEnvironment):  # type: ignore[misc]
        # jedi imports the compiled modules on this path, so keep it empty.
        def get_sys_path(self) -> list[str]:
            return []

    jedi.settings.auto_import_modules = []
    jedi.settings.dynamic_params = False  # the interpreter knows the callers
    _confine_imports()
    _share_search_path()
    _read_through_project()
    _ignore_comments()
    _stop_at_gaps()
    return jedi, ReadOnlyEnvironment()


def _confine_imports() -> None:
    from jedi.inference import imports
    from jedi.inference.base_value import NO_VALUES

    import_module = imports.import_module

    def confined(state: Any, names: tuple[str, ...], parent: Any, sys_path: Any, **options: Any) -> Any:
        if names[0] == "torch":
            return import_module(state, names, parent, [str(STUBS)], **options)
        if names[0] in KEPT_OUT:
            return NO_VALUES
        if names[0] in _STUBS_ONLY:
            state.module_cache.add(names, NO_VALUES)  # as if jedi had found no source
        folders = sys_path if parent is None else getattr(parent, "py__path__", list)()
        _open[-1].modules.update({(Path(folder), names[-1]): None for folder in folders or ()})
        return import_module(state, names, parent, sys_path, **options)

    imports.import_module = confined


def _share_search_path() -> None:
    """Give jedi the index's record of a file's `sys.path` edits, which it is slow to infer itself."""
    from jedi.inference import sys_path

    infer = sys_path.check_sys_path_modifications

    def added_by(module: Any) -> Any:
        path, asked = module.py__file__(), _open[-1]
        if path is None or not asked.is_own(path):
            return infer(module)
        return [folder for folder, _ in named_folders(asked.project, path, path.parent)]

    sys_path.check_sys_path_modifications = added_by


def _read_through_project() -> None:
    """Make jedi read the project's texts, unsaved ones included, and reuse a tree only for the same text.

    parso's own cache goes by a file's time and unpickles from disk, and its diff parser patches the tree of a
    file's last text. Both make answers depend on history.
    """
    import parso
    from jedi.inference import InferenceState

    parse = InferenceState.parse_and_get_code

    def parse_as_it_is(state: Any, code: Any = None, path: Any = None, **options: Any) -> Any:
        if file := options.get("file_io"):
            path = file.path
            if _open[-1].is_own(Path(path)):
                code = ""
                with suppress(UnreadableSource):
                    code = _open[-1].project.text(Path(path))
            else:
                code = file.read() if code is None else code
                _open[-1].files[Path(path)] = None
        text = parso.utils.python_bytes_to_unicode(code, errors="replace")
        for trees in parso.cache.parser_cache.values():
            if path in trees and "".join(trees[path].lines) != text:
                del trees[path]
        parsed = parse(state, code, path, **{**options, "cache": False, "diff_cache": True})
        for trees in parso.cache.parser_cache.values():
            if path in trees:
                trees[path].last_used = time.time()  # or it may be dropped while jedi still needs it
        return parsed

    InferenceState.parse_and_get_code = parse_as_it_is


def _ignore_comments() -> None:
    """Keep jedi from inferring types from comments and docstrings, which may be wrong."""
    from jedi import parser_utils
    from jedi.inference import docstrings
    from jedi.inference.base_value import NO_VALUES

    parser_utils.get_following_comment_same_line = lambda node: None
    docstrings.infer_param = docstrings.infer_return_types = lambda *_: NO_VALUES


def _stop_at_gaps() -> None:
    from jedi.inference import names, syntax_tree

    infer_node, infer_parameter = syntax_tree.infer_node, names.AnonymousParamName.infer

    def counted(context: Any, node: Any) -> Any:
        asked = _open[-1]
        asked.nodes += 1
        if asked.nodes > MAX_NODES:
            raise _NoAnswer
        values = infer_node(context, node)
        if not values and asked.must_be_complete and _is_computed(node) and not context.is_stub():
            raise _NoAnswer
        return values

    def declared(name: Any) -> Any:
        """Infer a parameter from its annotation alone, since a default is only one of its values."""
        if not _open[-1].must_be_complete:
            return infer_parameter(name)
        if not (values := name.infer_annotation()):
            raise _NoAnswer
        return values

    syntax_tree.infer_node, names.AnonymousParamName.infer = counted, declared


def _is_computed(node: Any) -> bool:
    """Whether it is part of a statement that computes, and not a base class, decorator or annotation."""
    around = node.search_ancestor("simple_stmt", "suite", "classdef", "decorator", "funcdef", "for_stmt")
    return around is not None and around.type in ("simple_stmt", "suite", "for_stmt")
