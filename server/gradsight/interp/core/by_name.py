"""Modules, classes and functions that a program names in a string."""

from __future__ import annotations

import ast
from collections.abc import Callable

from gradsight.domain.choices import boolean, join
from gradsight.domain.guards import TRUE, Guard
from gradsight.domain.values import (
    NONE,
    Bound,
    Call,
    Class,
    Const,
    Dict,
    Function,
    Instance,
    Native,
    Unknown,
    Value,
    constant,
    key_of,
)
from gradsight.interp.builtins import container_methods, containers
from gradsight.interp.core import attributes, calls, expressions, imports, operators
from gradsight.interp.state import Interpreter
from gradsight.syntax.outline import Imported

MAX_MEMBERS = 80
MAX_EVALUATED = 200  # characters


def with_name(run: Interpreter, name: Value, action: Callable[[str], Value], key: object = None) -> Value:
    """Apply `action` to each text that `name` is known to be. On the other runs the result is unknown."""

    def apply(option: Value) -> Value:
        if isinstance(text := constant(option), str):
            return action(text)
        return Unknown(run.symbols.child(("named", key, key_of(option))))

    def split(option: Value) -> Value:
        return run.each(
            containers.likely_values(run, option) if isinstance(option, Unknown) else option, apply
        )

    return run.each(name, split)


def resolve(run: Interpreter, dotted: str) -> Value:
    """What `package.module.name` or `package.module:name` stands for, as if the running file imported it.

    A name outside the project is a library's model or an External. One that the project lacks is unknown.
    """
    parts = dotted.replace(":", ".").split(".")
    if not all(parts):
        return run.unknown_here(key=dotted)
    found = imports.imported(run, Imported(0, tuple(parts)))
    count = max(1, sum(isinstance(module, imports.Module) for module in found))
    # A package may bind a class to the name of the submodule that defines it.
    count -= count == len(parts) > 1
    value = found[count - 1]
    for name in parts[count:]:
        value = attributes.get_attribute(run, value, name)
    return value


def attribute(run: Interpreter, owner: Value, name: Value, default: Value | None = None) -> Value:
    """`getattr`."""

    def read(text: str) -> Value:
        if default is None or not isinstance(owner, Instance | Const | imports.Module):
            return attributes.get_attribute(run, owner, text)
        there = attributes.has_attribute(run, owner, text)
        return run.branch(there, lambda: attributes.get_attribute(run, owner, text), lambda: default)

    return with_name(run, name, read, key_of(owner))


def has_attribute(run: Interpreter, owner: Value, name: Value) -> Guard:
    def ask(text: str) -> Value:
        return boolean(attributes.has_attribute(run, owner, text))

    return operators.truth(run, with_name(run, name, ask, ("hasattr", key_of(owner))))


def chosen_code(run: Interpreter, table: Dict, key: Unknown) -> Value | None:
    """For an unknown key, a Choice among a small table's classes or functions. Other keys would raise."""
    if (
        table.is_open
        or table.is_registry
        or table.factory
        or not 0 < len(table.entries) <= containers.MAX_COMPARED
    ):
        return None
    names = [constant(name) for name in table.keys.values()]
    is_code = all(isinstance(value, Class | Function | Native | Bound) for value in table.entries.values())
    if key.offset or key.sources or not is_code or not all(isinstance(name, str) for name in names):
        return None
    parts, rest = [], TRUE
    for name, value in zip(names, table.entries.values(), strict=True):
        guard = rest if name == names[-1] else key.symbol.equals(name)
        rest &= ~guard
        if key.symbol.name:
            run.may_assume(guard, run.here, wording=f"`{key.symbol.name}` is {name!r}")
        parts.append((guard, value))
    return join(parts)


def own_names(run: Interpreter) -> Value:
    module = imports.module_at(run, run.frame.scope.file.path)
    module.has_hidden_names = True
    return imports.Names(module)


def members(run: Interpreter, module: Value) -> Dict:
    """What a module of the project holds, for code that searches through it."""
    table = containers.new_dict(run, {})
    scope = imports.load(run, module) if isinstance(module, imports.Module) else None
    table.is_open = scope is None or bool(scope.star_imports) or len(scope.names) > MAX_MEMBERS
    if scope is not None and len(scope.names) <= MAX_MEMBERS:
        for name in list(scope.names):
            if isinstance(name, str) and (value := imports.member(run, module, name)):
                containers.set_key(run, table, Const(name), value)
    return table


def method_of_names(names: imports.Names, method: str) -> Value:
    def apply(run: Interpreter, call: Call) -> Value:
        if method == "get":
            return attribute(run, names.module, call.get(0) or NONE, call.get(1) or NONE)
        if method in ("items", "keys", "values", "copy"):
            return calls.call_method(run, members(run, names.module), method)
        return run.unknown_here()

    return Native(method, apply)


def listed_names(run: Interpreter, owner: Value) -> Value:
    """`dir`."""
    return (
        containers.keys(run, members(run, owner)) if isinstance(owner, imports.Module) else run.unknown_here()
    )


def local_names(run: Interpreter) -> Value:
    if run.frame.function is None:
        return own_names(run)
    names = [name for name in run.frame.scope.names if isinstance(name, str)]
    return containers.new_dict(run, {name: v for name in names if (v := expressions.load_name(run, name))})


def subclasses(run: Interpreter, cls: Class) -> Value:
    """`__subclasses__()`. The list stays open, since definitions only run when they are first used."""
    found = containers.new_list(run, list(run.memo.get(("subclasses", cls), ())))
    found.gap = (0, len(found.items))
    return found if found.items else run.unknown_here()


def import_module(run: Interpreter, name: Value, package: Value = NONE) -> Value:
    def load(dotted: str) -> Value:
        relative = dotted.lstrip(".")
        if level := len(dotted) - len(relative):
            anchor = str(constant(package) or "").split(".")
            if isinstance(package, Unknown) or ".".join(anchor) == constant(
                expressions.load_name(run, "__package__")
            ):
                return imports.imported(run, Imported(level, tuple(filter(None, relative.split(".")))))[-1]
            dotted = ".".join(filter(None, [*anchor[: len(anchor) + 1 - level], relative]))
        parts = tuple(dotted.split("."))
        return imports.imported(run, Imported(0, parts))[-1] if all(parts) else run.unknown_here()

    if isinstance(name, Unknown) and not name.symbol.has_default:
        imports.mention_neighbours(run)
    return with_name(run, name, load, "import")


def loaded_module(run: Interpreter, name: Value) -> Value:
    """`sys.modules[name]`."""
    if constant(name) is not None and constant(name) == constant(expressions.load_name(run, "__name__")):
        return imports.module_at(run, run.frame.scope.file.path)
    return import_module(run, name)


def import_statement(run: Interpreter, call: Call) -> Value:
    """`__import__`, which gives the outermost package unless it is told what to take from the module."""
    if constant(call.get(4, "level") or Const(0)) != 0:
        return run.unknown_here()
    module = import_module(run, call.args[0])

    def outermost() -> Value:
        return with_name(run, call.args[0], lambda name: import_module(run, Const(name.partition(".")[0])))

    return run.branch(operators.truth(run, call.get(3, "fromlist") or NONE), lambda: module, outermost)


def evaluate(run: Interpreter, call: Call) -> Value:
    """`eval` of a dotted name, a literal, or a call of those. The text is parsed, and never run."""

    def parse(text: str) -> Value:
        try:
            tree = ast.parse(text.strip(), mode="eval") if len(text) <= MAX_EVALUATED else None
        except (SyntaxError, ValueError):
            tree = None
        return (tree and _value_of(run, tree.body)) or run.unknown_here()

    return with_name(run, call.args[0], parse, "eval") if len(call.values) == 1 else run.unknown_here()


def _value_of(run: Interpreter, node: ast.expr) -> Value | None:
    """Evaluate a node of `eval`'s text. It lies in no file, so its events are placed at the `eval` call."""
    if isinstance(node, ast.Constant):
        return container_methods.bounded(run, node.value)
    if isinstance(node, ast.Name):
        return None if node.id == "eval" else expressions.load_name(run, node.id)
    if isinstance(node, ast.Attribute) and (owner := _value_of(run, node.value)):
        return attributes.get_attribute(run, owner, node.attr)
    if isinstance(node, ast.Call) and (callee := _value_of(run, node.func)):
        call = Call([], more_args=any(isinstance(part, ast.Starred) for part in node.args))
        call.args = [_value_of(run, part) or run.unknown() for part in node.args if not call.more_args]
        call.kwargs = {
            key.arg: _value_of(run, key.value) or run.unknown() for key in node.keywords if key.arg
        }
        call.more_kwargs = len(call.kwargs) < len(node.keywords)
        return calls.call_value(run, callee, call)
    return None
