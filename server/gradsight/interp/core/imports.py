"""Imports. A module runs when something in it is first used, so unused parts of a project cost nothing."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from gradsight.domain.choices import narrow
from gradsight.domain.guards import FALSE, TRUE, TooComplex
from gradsight.domain.tape import Modes
from gradsight.domain.trace import Cutoff, Reason
from gradsight.domain.values import MISSING, Call, Const, External, Scope, Value, sequence
from gradsight.index.effects import Effect
from gradsight.interp.core import calls, postponed, statements
from gradsight.interp.state import Frame, Interpreter, Table
from gradsight.project import indexes, inference
from gradsight.project.listings import modules_under
from gradsight.project.resolver import MAX_STAR_IMPORTS
from gradsight.syntax.files import SourceFile
from gradsight.syntax.outline import Imported
from gradsight.syntax.text import UnreadableSource

MAX_PACKAGES = 24  # that are run for what they may register
MAX_WITH_KEY = 8  # modules that are run for one key
MAX_IMPORT_DEPTH = 30


@dataclass(eq=False, slots=True)
class Module(Value):
    path: Path  # a file, or a folder without __init__.py
    folder: Path | None  # where its submodules are
    scope: Scope | None = None
    started: bool = False
    name: str = ""  # as it was first imported, with dots
    has_hidden_names: bool = False  # `globals()` has been handed out, and may have been written to
    is_own_file: bool | None = None  # whether it is a file of the project; None until first needed


@dataclass(eq=False, slots=True)
class LazyImport(Value):
    """A name that `from module import name` has bound and nothing has used yet."""

    module: Value
    name: str
    resolving: bool = False


@dataclass(eq=False, slots=True)
class Names(Value):
    """A module's `__dict__`, or `globals()`."""

    module: Value


def module_at(run: Interpreter, path: Path) -> Module:
    if path not in run.modules:
        run.modules[path] = Module(path, _folder_of(path))
    return run.modules[path]


@lru_cache(maxsize=4096)
def _folder_of(module: Path) -> Path | None:
    if module.name == "__init__.py":
        return module.parent
    return None if module.suffix == ".py" else module


def module_scope(file: SourceFile, name: str) -> Scope:
    names: Table = {"__name__": Const(name), "__file__": Const(str(file.path))}
    if file.path.name == "__init__.py":
        names["__path__"] = sequence("list", [Const(str(file.path.parent))])
        names["__package__"] = names["__name__"]
    elif "." in name:
        names["__package__"] = Const(name.rpartition(".")[0])
    return Scope(file, names=names)


def may_have_more(module: Module) -> bool:
    """Whether a name that was not found in a module that has run may be there all the same."""
    scope = module.scope
    if scope is None or scope.star_imports or scope.file.broken_lines:
        return True
    return "__getattr__" in scope.names or module.has_hidden_names


def exec_import(run: Interpreter, node: ast.Import) -> None:
    for alias in node.names:
        parts = tuple(alias.name.split("."))
        found = imported(run, Imported(0, parts))
        statements.bind_name(run, alias.asname or parts[0], found[-1 if alias.asname else 0])


def exec_import_from(run: Interpreter, node: ast.ImportFrom) -> None:
    parts = tuple(node.module.split(".")) if node.module else ()
    module = imported(run, Imported(node.level, parts, node.names[0].name))[-1]
    for alias in node.names:
        if alias.name == "*":
            run.frame.scope.star_imports.append(module)
            continue
        if isinstance(module, Module) and module.folder:
            _submodule(run, module, alias.name)  # so that a registry can find it
        statements.bind_name(run, alias.asname or alias.name, LazyImport(module, alias.name))


def imported(run: Interpreter, origin: Imported) -> list[Value]:
    """The packages on the way to a module, and the module."""
    parts = ("", *origin.module) if origin.level else origin.module
    paths = run.resolver.modules(run.frame.scope.file.path, origin)
    found: list[Value] = []
    prefix = _package_name(run, origin.level)
    for count, path in enumerate(paths):
        name = ".".join(parts[: count + 1])
        found.append(_named(module_at(run, path), prefix + name) if path else External(name))
    return found


def _package_name(run: Interpreter, level: int) -> str:
    """The name of the package that a relative import in the running file starts from."""
    importer = run.modules.get(run.frame.scope.file.path) if level else None
    if importer is None:
        return ""
    parts = importer.name.split(".")
    return ".".join(parts[: max(0, len(parts) + bool(importer.folder) - level)])


def _named(module: Module, name: str) -> Module:
    if not module.name and not name.startswith("."):
        module.name = name
    return module


def _submodule(run: Interpreter, package: Module, name: str) -> Module | None:
    path = run.resolver.submodule(package.path, name)
    return _named(module_at(run, path), f"{package.name}.{name}") if path else None


def external(run: Interpreter, dotted: str) -> Value:
    return run.library.external(run, dotted) or External(dotted)


def resolve(run: Interpreter, value: Value) -> Value:
    if not isinstance(value, LazyImport):
        return value
    found = None
    if not value.resolving:
        value.resolving = True
        try:
            found = member(run, value.module, value.name)
        finally:
            value.resolving = False
    elif isinstance(value.module, Module):  # `from . import name` inside the package itself
        found = _submodule(run, value.module, value.name)
    return found or External(value.name)


def member(run: Interpreter, module: Value, name: str) -> Value | None:
    if isinstance(module, External):
        return external(run, f"{module.dotted}.{name}")
    if not isinstance(module, Module):
        return postponed.catch_up(run, module) if isinstance(module, postponed.Postponed) else None
    scope = load(run, module)
    if scope is not None and (found := narrow(scope.names.get(name, MISSING), run.pc)) is not MISSING:
        return run.each(found, lambda option: resolve(run, option))
    indirect = (scope and starred(run, scope, name)) or _submodule(run, module, name)
    return indirect or _computed_member(run, module, name)


def _computed_member(run: Interpreter, module: Module, name: str) -> Value | None:
    """A package that imports lazily defines `__getattr__`."""
    hook = module.scope.names.get("__getattr__") if module.scope else None
    if hook is None or name.startswith("__"):
        return None
    return calls.call_value(run, resolve(run, hook), Call([Const(name)]))


def starred(run: Interpreter, scope: Scope, name: str) -> Value | None:
    """The value that a `from module import *` has given `name`."""
    # Modules that import each other's names are searched once each, not once for each way to them.
    searched: set[Scope] = run.memo.setdefault(("starred", name), set())
    if scope in searched or len(scope.star_imports) > MAX_STAR_IMPORTS:
        return None
    is_outermost = not searched
    searched.add(scope)
    try:
        for module in reversed(scope.star_imports):
            if isinstance(module, External):
                found = run.library.external(run, f"{module.dotted}.{name}")
            else:
                found = None if name.startswith("_") else member(run, module, name)
            if found is not None:
                searched.discard(scope)
                return found
        return None
    finally:
        if is_outermost:
            searched.clear()


def load(run: Interpreter, module: Module) -> Scope | None:
    if module.started or module.path.suffix != ".py" or run.importing > MAX_IMPORT_DEPTH:
        return module.scope
    module.started = True
    try:
        file = run.project.file(module.path)
    except UnreadableSource:
        return None
    module.scope = module_scope(file, module.name or (module.folder or module.path).stem)
    frame = Frame(module.scope, run.symbols.child(module.path))
    run_at_import(run, frame, lambda: postponed.exec_module(run, file.tree.body))
    return module.scope


def run_at_import(run: Interpreter, frame: Frame, action: Callable[[], None]) -> None:
    """Run import-time code from a clean state, since it would really have run before the present code."""
    flow = run.flow()
    budget = (run.steps, run.allowance, run.last_step)
    run.frame = frame
    run.pc, run.alive, run.raised, run.loop, run.modes, run.try_depth = TRUE, TRUE, FALSE, None, Modes(), 0
    run.share(run.budget.entry)
    run.importing += 1
    try:
        action()
    except TooComplex:
        reason = Reason.STEPS if run.steps > run.last_step else Reason.CONDITIONS
        run.trace.cutoffs.append(Cutoff(run.here, reason, (*flow.frame.callers, flow.here), run.entry))
    finally:
        run.importing -= 1
        run.resume(flow)
        run.steps, run.allowance, run.last_step = budget


def mention_neighbours(run: Interpreter) -> None:
    """A module that imports by names that are out of sight is taken to import the files beside it."""
    running: Frame | None = run.frame
    while running is not None and running.caller is not None:
        running = running.caller  # the importing module, not the helper that it calls
    path = (running or run.frame).scope.file.path
    if run.importing and not run.project.is_installed(path):
        for neighbour in modules_under(run.project, path.parent):
            module_at(run, neighbour)


def run_registrations(run: Interpreter, key: str) -> None:
    """Run the imported modules that may have put `key` into a registry, and the packages on the way."""
    if run.importing or ("registered", key) in run.memo:
        return
    run.memo["registered", key] = True

    def is_waiting(module: Module) -> bool:
        if module.is_own_file is None and not module.started:
            module.is_own_file = module.path.suffix == ".py" and not run.project.is_installed(module.path)
        return not module.started and bool(module.is_own_file)

    def has_key(module: Module) -> bool:
        return is_waiting(module) and key.lower() in run.project.observe(indexes.registered_keys, module.path)

    # A package's own imports bring more modules into sight.
    while run.registrations < MAX_PACKAGES:
        package = next((m for m in list(run.modules.values()) if m.folder and is_waiting(m)), None)
        if package is None:
            break
        run.registrations += 1
        load(run, package)
    for module in list(islice(filter(has_key, list(run.modules.values())), MAX_WITH_KEY)):
        load(run, module)
    postponed.catch_up_registrations(run, key)


def installed_loss(run: Interpreter, dotted: str) -> Value | None:
    """The class or function behind a name of an installed package, if its file deals with losses."""
    if dotted.partition(".")[0] in run.library.packages:
        return None
    found = inference.installed_definition(run.project, dotted)
    if found is None:
        return None
    # Only to bound the work: the rest of a large package is not worth reading.
    if not run.call_graph.effects_in_file(found.path) & (Effect.LOSS | Effect.REDUCTION):
        return None
    return member(run, module_at(run, found.path), found.name)
