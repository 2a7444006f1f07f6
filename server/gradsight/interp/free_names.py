"""What a function can read from outside itself, found without running anything."""

from __future__ import annotations

from gradsight.domain.values import Function, Scope, Value
from gradsight.interp.core.imports import LazyImport, Module
from gradsight.interp.core.postponed import Postponed
from gradsight.interp.state import Interpreter

MAX_HOPS = 16  # re-exports of one name


def outer_values(run: Interpreter, function: Function) -> list[Value | None]:
    """The present values of its defaults, globals and captured variables. None for what has not run yet."""
    found: list[Value | None] = list(function.defaults.values())
    for name, *path in run.call_graph.free_names(function.node):
        scope: Scope | None = function.scope
        value = None
        while scope is not None and (value := _in_scope(scope, name, MAX_HOPS)) is None:
            scope = scope.parent
        while isinstance(value, Module) and path:
            value = _in_module(run, value, path.pop(0))
        found.append(value)
    return found


def _in_module(run: Interpreter, module: Module, name: str) -> Value | None:
    if module.scope and (value := _in_scope(module.scope, name, MAX_HOPS)):
        return value
    path = run.resolver.submodule(module.path, name) if module.folder else None
    return run.modules.get(path) if path else None


def _in_scope(scope: Scope, name: str, hops: int) -> Value | None:
    value = scope.names.get(name)
    if value is None and hops == MAX_HOPS:
        starred = (module.scope for module in reversed(scope.star_imports) if isinstance(module, Module))
        return next(
            (found for inner in starred if inner and (found := _in_scope(inner, name, hops - 1))), None
        )
    if not isinstance(value, LazyImport):
        return value
    if isinstance(value.module, Postponed):
        return value.module.value
    if isinstance(value.module, Module) and value.module.scope and hops:
        return _in_scope(value.module.scope, value.name, hops - 1)
    return None
