"""Making the module that a summary describes, and telling what a program has changed in it since.

Its layers of torch.nn and its containers are the usual ones, so a program may read, replace, slice or freeze
them. Any other part is closed: one tensor stands for its parameters, and its attributes are unknown.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import ASSUMED, UNSURE
from gradsight.domain.shapes import ANY
from gradsight.domain.values import (
    MISSING,
    YES,
    Call,
    Class,
    Const,
    Dict,
    Instance,
    Seq,
    Unknown,
    Value,
    constant,
    pack,
)
from gradsight.interp.builtins import containers
from gradsight.interp.core import attributes, calls
from gradsight.interp.state import Interpreter
from gradsight.libraries.installed.sizes import argument_named
from gradsight.libraries.installed.summary import ModuleSummary
from gradsight.libraries.registry import NAMES, method, put
from gradsight.libraries.torch import creation, modules

SUMMARISED = Class("summarised module", modules.MODULE.order, opaque=True)
# Keys of attributes that no code can name.
_GROUP, _ARGUMENTS, _BUILT, _CALLED = ("group",), ("arguments",), ("built",), ("called",)
_HARMLESS_METHODS = ("no_weight_decay", "no_weight_decay_keywords", "set_grad_checkpointing")
MAX_REACH = 8


class Change(IntEnum):
    """How much a program has changed a module. Each level includes those before it."""

    NONE = 0
    REACHED = 1  # it holds parameters of a closed part, and may have frozen or thawed them
    SETTING = 2  # it has set a value inside a part
    PART = 3  # it has replaced a part
    OWN = 4  # it has set one of the module's own values, or called a method that may do so


def summary_of(run: Interpreter, module: Instance) -> ModuleSummary | None:
    known = run.memo.get("module summaries", {}) if type(module.state) is int else {}
    found: ModuleSummary | None = known.get(module.state)
    return found


def arguments_of(module: Instance) -> dict[str, Value]:
    table = module.attributes.get(_ARGUMENTS)
    return {constant(table.keys[k]): v for k, v in table.entries.items()} if isinstance(table, Dict) else {}


def fill(run: Interpreter, module: Instance, summary: ModuleSummary, arguments: Mapping[str, Value]) -> None:
    # Store only an id, so that a call of the user's module that wraps this one can still be summarised.
    module.state = id(summary)
    run.memo.setdefault("module summaries", {})[module.state] = summary
    module.attributes[_ARGUMENTS] = containers.new_dict(run, dict(arguments))
    for name in summary.parameters:
        module.attributes[name] = creation.parameter(run, ANY)
    for name, child in summary.children.items():
        module.attributes[name] = build(run, child, arguments)
    if summary.has_group:
        group = module.attributes[_GROUP] = creation.parameter(run, ANY, tensors=None)
        group.grad = group.grad if summary.complete else ASSUMED | UNSURE
    if summary.children and not summary.chain:
        module.attributes[_BUILT] = pack(*_parts(run, module))


def build(run: Interpreter, summary: ModuleSummary, arguments: Mapping[str, Value]) -> Value:
    run.spend(1)
    if summary.arguments is not None:
        given = {name: _value(run, value, arguments) for name, value in summary.arguments.items()}
        return calls.call_value(run, NAMES[f"torch.nn.{summary.name}"], Call([], given))
    if summary.name in ("Sequential", "ModuleList"):
        return _container(run, summary, arguments)
    module = Instance(_class_named(run, summary.name), run.pc, run.here)
    fill(run, module, summary, arguments)
    return module


def _class_named(run: Interpreter, name: str) -> Class:
    classes: dict[str, Class] = run.memo.setdefault("summarised classes", {})
    return classes.get(name) or classes.setdefault(name, Class(name, SUMMARISED.order, opaque=True))


def _value(run: Interpreter, value: Any, arguments: Mapping[str, Value]) -> Value:
    if isinstance(value, list):
        return pack(*map(Const, value))
    if isinstance(value, str) and value.startswith("$"):
        return argument_named(value, arguments) or run.unknown("float" if value == "$dropout" else "int")
    return Const(value)


def _container(run: Interpreter, summary: ModuleSummary, arguments: Mapping[str, Value]) -> Value:
    cls, children = NAMES[f"torch.nn.{summary.name}"], summary.children
    if not all(name.isdigit() for name in children):
        named = {name: build(run, child, arguments) for name, child in children.items()}
        return calls.call_value(run, cls, Call([containers.new_dict(run, named)]))
    members = [build(run, child, arguments) for child in children.values() for _ in range(child.copies)]
    given = members if summary.name == "Sequential" else [containers.new_list(run, members)]
    return calls.call_value(run, cls, Call(list(given)))


def _parts(run: Interpreter, module: Instance) -> list[Value]:
    found = modules.contents(run, module)
    return [value for _, _, value in (*found.modules[1:], *found.parameters)]


@method(SUMMARISED, "__getattr__")
def _unlisted(run: Interpreter, module: Instance, call: Call) -> Value:
    """An attribute that the summary leaves out. It is kept, to show later what was done with it."""
    name = constant(call.get(0))
    if not isinstance(name, str):
        return run.unknown_here()
    if (found := run.library.attribute(run, module, name)) is not None:
        return found

    def note_call(later: Call) -> None:
        computes = any(tensor_behind(v) or getattr(v, "is_data", False) for v in later.values)
        if not computes and name not in _HARMLESS_METHODS:
            module.attributes[_CALLED] = YES

    unknown = Unknown(
        attributes.symbol_of(run, module).child(name), owner=module, name=name, lookup=note_call
    )
    put(run, module, name, unknown)
    return unknown


@method(SUMMARISED, "__getitem__")
def _item(run: Interpreter, module: Instance, call: Call) -> Value:
    """Indexing is allowed, because a closed part may be a container."""
    return attributes.subscript(run, attributes.get_attribute(run, module, "_items"), call.args[0])


@method(SUMMARISED, "__setitem__")
def _set_item(run: Interpreter, module: Instance, call: Call) -> Value:
    put(run, module, "_replaced_item", call.args[-1])
    return module


for _prefix in ("", "named_"):

    @method(SUMMARISED, f"{_prefix}children")
    def _children(run: Interpreter, module: Instance, call: Call, named: bool = bool(_prefix)) -> Value:
        summary = summary_of(run, module)
        is_listed = summary is not None and summary.complete and bool(summary.children)
        if summary is None or not is_listed or own_change(module, summary) >= Change.PART:
            module.attributes[_CALLED] = YES  # whatever it does with them is out of sight
            return run.unknown_here()
        listed = containers.new_list(run)
        for name in summary.children:
            for guard, child in options(module.attributes.get(name, YES), run.pc):
                if isinstance(child, Instance | Unknown):
                    listed.items.append((run.settle(guard), pack(Const(name), child) if named else child))
        return listed


def _inside(whole: Unknown, depth: int = 0) -> Change:
    found = Change.REACHED if whole.weights is not None or depth > MAX_REACH else Change.NONE
    for key, member in whole.members.items() if depth <= MAX_REACH else ():
        if isinstance(member, Unknown) and member.symbol is whole.symbol.children.get(key):
            found = max(found, _inside(member, depth + 1))  # it was only read
        else:
            found = max(found, Change.PART if _may_be_module(member) else Change.SETTING)
    return found


def _may_be_module(value: Value) -> bool:
    held = (option for _, option in options(value))
    return any(modules.is_module(part) or (isinstance(part, Unknown) and not part.kind) for part in held)


def own_change(module: Instance, summary: ModuleSummary) -> Change:
    """What was done to it, apart from the children and parameters that the summary lists."""
    found = Change.OWN if _CALLED in module.attributes or module.cls.site is not None else Change.NONE
    for name, value in module.attributes.items():
        if not isinstance(name, str) or name in ("training", "config", *summary.parameters):
            continue
        for _, option in options(value) if name not in summary.children else ():
            if isinstance(option, Unknown) and option.owner is module:
                found = max(found, _inside(option))
            elif isinstance(option, Unknown) and option.kind == "str" and not option.symbol.has_default:
                continue  # a computed string is only a label; a mode would be a literal or an option
            elif option is not MISSING:
                found = max(found, Change.PART if _may_be_module(option) else Change.OWN)
    return found


def is_opened(module: Instance) -> bool:
    """Whether the program has reached inside the module, and so may have added something that trains."""
    held = (option for value in module.attributes.values() for _, option in options(value))
    return modules.WALKED in module.attributes or any(
        isinstance(option, Unknown) and option.owner is module for option in held
    )


def whole_change(run: Interpreter, module: Instance, summary: ModuleSummary) -> Change:
    found, built = own_change(module, summary), module.attributes.get(_BUILT)
    if not isinstance(built, Seq):
        return found
    for name, child in summary.children.items():
        held = module.attributes.get(name)
        # A child whose output is not described may decide the structure of the whole module's output.
        is_structural = child.output is None and child.arguments is None and not child.children
        if held not in built.values and (is_structural or not modules.is_module(held)):
            return Change.OWN
    parts = _parts(run, module)
    if parts != built.values:
        return max(found, Change.PART)
    for part in parts:
        if isinstance(part, Instance) and (inner := summary_of(run, part)) is not None:
            found = max(found, min(own_change(part, inner), Change.PART))
    return found
