"""The index of one file. It is plain data that depends on the file's text alone, so it can be cached."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gradsight.index.facts import Facts, facts_of
from gradsight.index.registrations import registered_keys
from gradsight.index.search_path import AddedFolder, added_folders
from gradsight.syntax.files import SourceFile
from gradsight.syntax.outline import Imported, statements

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_CONTAINERS = ("list", "dict", "set", "defaultdict", "OrderedDict", "deque", "SimpleNamespace")
_Source = tuple[set[str], list[ast.AST]]  # variables, and code that assigns or fills them


@dataclass
class TopLevelName:
    """A function, class or variable. Several definitions of one name count together."""

    facts: Facts  # of a class: without its methods; of a variable: the references of what is put in it
    methods: dict[str, Facts] = field(default_factory=dict)


class Bindings(NamedTuple):
    """Where a file's names come from."""

    defined: frozenset[str]
    imports: dict[str, tuple[Imported, ...]]
    star_imports: tuple[Imported, ...]


@dataclass
class FileIndex:
    imports: dict[str, tuple[Imported, ...]] = field(default_factory=dict)  # by the name bound, in any scope
    star_imports: tuple[Imported, ...] = ()
    everything_imported: tuple[Imported, ...] = ()
    names: dict[str, TopLevelName] = field(default_factory=dict)
    top_level: Facts = field(default_factory=Facts)  # of the statements outside functions and classes
    registered_keys: frozenset[str] = frozenset()
    added_folders: tuple[AddedFolder, ...] = ()  # to `sys.path`
    unused_imports: tuple[str, ...] = ()  # modules imported only for their side effects
    is_script: bool = False  # its top level does more than define things

    @cached_property
    def bindings(self) -> Bindings:
        return Bindings(frozenset(self.names), self.imports, self.star_imports)

    def all_facts(self) -> Iterator[Facts]:
        yield self.top_level
        for name in self.names.values():
            yield name.facts
            yield from name.methods.values()


def index_file(file: SourceFile) -> FileIndex:
    outline, top = file.outline, list(statements(file.tree))
    sources: list[_Source] = []
    code: dict[str, list[ast.AST]] = {}
    methods: dict[str, dict[str, list[ast.AST]]] = {}
    loose: list[ast.AST] = []
    for statement in top:
        if isinstance(statement, ast.ClassDef):
            code.setdefault(statement.name, []).extend(_header(statement))
            for part in statement.body:
                if isinstance(part, _Function):
                    methods.setdefault(statement.name, {}).setdefault(part.name, []).append(part)
                else:
                    code[statement.name].append(part)
        elif isinstance(statement, _Function):
            code.setdefault(statement.name, []).append(statement)
        else:
            loose += (parts := _header(statement))
            if variables := _variables(statement):
                sources.append((variables, parts))
    containers = {name for filled, parts in sources if any(map(_is_container, parts)) for name in filled}
    sources += _changed_by_functions(file, containers)
    outer = frozenset((*code, *outline.imports)).union(*(variables for variables, _ in sources))
    names = {name: TopLevelName(Facts(found)) for name, found in _references(sources, outer).items()}
    for variables, parts in sources:
        for name in variables & code.keys():
            code[name] += parts
    for name, parts in code.items():
        own = {method: facts_of(nodes, outer) for method, nodes in methods.get(name, {}).items()}
        names[name] = TopLevelName(facts_of(parts, outer), own)
    index = FileIndex(
        {name: tuple(origins) for name, origins in outline.imports.items()},
        tuple(outline.star_imports),
        tuple(dict.fromkeys(outline.everything_imported)),
        names,
        facts_of(loose),
        frozenset(key for statement in top for key in registered_keys(statement)),
        added_folders(file.tree) if "sys" in outline.imports or "site" in outline.imports else (),
        is_script=any(map(_starts_work, file.tree.body)),
    )
    used = {dotted.partition(".")[0] for facts in index.all_facts() for dotted in facts.references}
    plain = (name for name, origins in outline.imports.items() if Imported(0, (name,)) in origins)
    index.unused_imports = tuple(name for name in plain if name not in used)
    return index


def _references(sources: list[_Source], outer_names: frozenset[str]) -> dict[str, tuple[str, ...]]:
    """What each variable is made from. The variables of one statement share one reading of it."""
    found: dict[str, list[tuple[str, ...]]] = {}
    for variables, parts in sources:
        references = facts_of(parts, outer_names).references
        for name in variables:
            found.setdefault(name, []).append(references)
    return {
        name: tuple(sorted(set(first).union(*others))) if others else first
        for name, (first, *others) in found.items()
    }


def _starts_work(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If) and isinstance(statement.test, ast.Compare):
        return getattr(statement.test.left, "id", "") == "__name__"
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Call) and isinstance(statement.value.func, ast.Name)
    return isinstance(statement, ast.For | ast.While)


def _header(statement: ast.AST) -> list[ast.AST]:
    """A statement's own parts, without the statements in its blocks."""
    blocks = ast.stmt | ast.ExceptHandler | ast.match_case
    return [part for part in ast.iter_child_nodes(statement) if not isinstance(part, blocks)]


def _variables(statement: ast.AST) -> set[str]:
    """The names that a statement binds, or puts something into, as `TABLE["a"] = f` and `HOOKS.add(f)` do."""
    targets = [*getattr(statement, "targets", ()), getattr(statement, "target", None)]
    targets += [item.optional_vars for item in getattr(statement, "items", ())]
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        targets.append(call.func.value if isinstance(call.func, ast.Attribute) and call.args else None)
    found = set()
    for target in targets:
        if isinstance(target, ast.Name):
            found.add(target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            targets += target.elts
        elif isinstance(target, ast.Attribute | ast.Subscript | ast.Starred):
            targets.append(target.value)
    return found


def _is_container(value: ast.AST) -> bool:
    if isinstance(value, ast.Call):
        return (getattr(value.func, "id", None) or getattr(value.func, "attr", None)) in _CONTAINERS
    return isinstance(value, ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp)


def _changed_by_functions(file: SourceFile, containers: set[str]) -> Iterator[_Source]:
    """The top-level variables that each function may assign, and the containers that it may fill."""
    for function in file.outline.parents:
        names: set[str] = set()
        for statement in statements(function) if isinstance(function, _Function) else ():
            if isinstance(statement, ast.Global):
                names.update(statement.names)
            elif containers and not isinstance(getattr(statement, "targets", [None])[0], ast.Name):
                names |= _variables(statement) & containers
        if names:
            yield names, [function]
