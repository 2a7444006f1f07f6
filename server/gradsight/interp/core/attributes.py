"""Reading and writing attributes and items."""

from __future__ import annotations

import ast
from collections.abc import Hashable
from dataclasses import replace

from gradsight.domain.choices import is_bound, narrow
from gradsight.domain.guards import FALSE, TRUE, Guard
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    MISSING,
    NONE,
    Bound,
    Call,
    Choice,
    Class,
    Const,
    Descriptor,
    Dict,
    External,
    Function,
    Instance,
    Native,
    Seq,
    Slice,
    Super,
    Unknown,
    Value,
    key_of,
)
from gradsight.interp import stand_ins
from gradsight.interp.builtins import builtin_functions, container_methods, containers, texts
from gradsight.interp.builtins.enum_members import membership
from gradsight.interp.core import by_name, calls, imports
from gradsight.interp.state import Interpreter, Table

_DATA = frozenset({Tensor, Unknown, Seq, Dict})  # most attributes are read from these


def get_attribute(run: Interpreter, value: Value, name: str) -> Value:
    if type(value) is Instance:
        return _of_instance(run, value, name)
    if type(value) is Choice:
        return run.each(value, lambda option: get_attribute(run, option, name))
    found = None if type(value) in _DATA else _of_code(run, value, name)
    found = found or run.library.attribute(run, value, name) or container_methods.method(value, name)
    if found is not None:
        return found
    if type(value) is Unknown:
        return _member(run, value, name)
    return Unknown(run.symbols.child((key_of(value), name)), owner=value, name=name)


def _of_code(run: Interpreter, value: Value, name: str) -> Value | None:
    """What Python itself gives for a module, a class, a function or a constant."""
    if isinstance(value, (External, imports.Module)):
        if name == "__dict__":
            return imports.Names(value)
        return imports.member(run, value, name) or Unknown(run.symbols.child((value, name)))
    if isinstance(value, imports.Names):
        return by_name.method_of_names(value, name)
    if isinstance(value, Super):
        return _of_super(run, value, name)
    if name in ("__name__", "__qualname__") and isinstance(value, (Class, Function)):
        return Const(value.name.rpartition(".")[2])
    if isinstance(value, Class) and (found := value.find(name)) is not None:
        return run.each(narrow(found, run.pc), lambda option: _bind_to_class(option, value))
    if isinstance(value, Class) and name == "__subclasses__":
        return Native(name, lambda run, _: by_name.subclasses(run, value))
    if isinstance(value, Const) and name == "value":
        # Only a member of an enumeration has this attribute.
        return Const(value.value) if membership(run, value) else value
    if isinstance(value, Const) and name == "name":
        return run.unknown_here("str", key=key_of(value))  # the name of an enumeration's member
    if value is builtin_functions.TYPES["dict"] and name in builtin_functions.DICT_METHODS:
        return builtin_functions.DICT_METHODS[name]
    if value is builtin_functions.TYPES["object"] and name == "__new__":
        return builtin_functions.NEW
    if isinstance(value, Function) and name in value.attributes:
        return narrow(value.attributes[name], run.pc)
    if isinstance(value, Descriptor) and name == "setter":
        return Native(name, lambda _, call: Descriptor(value.kind, value.function, call.get(0)))
    return None


def _of_instance(run: Interpreter, instance: Instance, name: str) -> Value:
    own = instance.attributes.get(name)
    if own is None and instance.namespace is not None:
        own = instance.namespace.entries.get(key_of(Const(name)))
    if own is None and instance.is_stand_in and instance.cls.find(name) is None:
        stand_ins.run_setup(run, instance, name)
        own = instance.attributes.get(name)
    if own is None:
        return _inherited(run, instance, name)
    found = narrow(own, run.pc)
    if found is MISSING or instance.cls.find(name) is not None:
        return run.branch(is_bound(own), lambda: found, lambda: _inherited(run, instance, name))
    return found


def _inherited(run: Interpreter, instance: Instance, name: str) -> Value:
    if (found := instance.cls.find(name)) is not None:
        return _bind_each(run, found, instance)
    if name == "__class__":
        return instance.cls
    if name == "__dict__":
        return instance.namespace or as_dict(instance)
    if instance.payload is not None and _is_container_method(instance.payload, name):
        return container_methods.method(instance.payload, name) or run.unknown_here()
    if not name.startswith("__") and (fallback := special(run, instance, "__getattr__")):
        return calls.call_value(run, fallback, Call([Const(name)]))
    if (found := run.library.attribute(run, instance, name)) is not None:
        return found
    unknown = Unknown(symbol_of(run, instance).child(name), owner=instance, name=name)
    unknown.from_caller = instance.is_stand_in
    if instance.cls.opaque and _has_broken_method(instance.cls):
        unknown.kind = "broken"  # that method may set it
    if instance.is_stand_in or instance.cls.opaque:
        run.store(instance.attributes, name, unknown, instance.born)
    return unknown


def _has_broken_method(cls: Class) -> bool:
    members = (member for base in cls.order for member in base.attributes.values())
    return any(isinstance(member, Unknown) and member.kind == "broken" for member in members)


def _is_container_method(container: Seq | Dict, name: str) -> bool:
    return hasattr(dict if isinstance(container, Dict) else list, name)


def symbol_of(run: Interpreter, instance: Instance) -> Symbol:
    instance.symbol = instance.symbol or Symbol(run.logic)
    return instance.symbol


class _AttributeTable(dict[Hashable, Value]):
    """A dict's entries that write through to an instance's attributes."""

    def __init__(self, attributes: Table) -> None:
        super().__init__({key_of(Const(name)): value for name, value in attributes.items()})
        self.attributes = attributes

    def __setitem__(self, key: Hashable, value: Value) -> None:
        super().__setitem__(key, value)
        if isinstance(key, tuple) and key[:1] == ("const",):
            self.attributes[key[1]] = value


def as_dict(instance: Instance) -> Dict:
    names: Table = {key_of(Const(name)): Const(name) for name in instance.attributes}
    return Dict(_AttributeTable(instance.attributes), names, instance.born, is_open=instance.cls.opaque)


def _of_super(run: Interpreter, proxy: Super, name: str) -> Value:
    receiver = proxy.receiver
    cls = receiver.cls if isinstance(receiver, Instance) else receiver
    order = cls.order if isinstance(cls, Class) and cls.derives_from(proxy.after) else proxy.after.order
    for base in order[order.index(proxy.after) + 1 :]:
        if name in base.attributes:
            if isinstance(receiver, Class):
                return _bind_to_class(narrow(base.attributes[name], run.pc), receiver)
            return _bind_each(run, base.attributes[name], receiver)
    if isinstance(receiver, Instance):
        if name == "__setattr__":
            return Native(name, lambda _, call: _set_directly(run, receiver, call))
        if receiver.payload is not None and _is_container_method(receiver.payload, name):
            return container_methods.method(receiver.payload, name) or run.unknown_here()
    if name == "__new__" and not proxy.after.opaque:
        return builtin_functions.NEW
    if name == "__init__" and not proxy.after.opaque:
        return Native(name, lambda *_: NONE, spreads=False)
    return Unknown(run.symbols.child((receiver, "super", name)), owner=receiver, name=name)


def _set_directly(run: Interpreter, instance: Instance, call: Call) -> Value:
    if len(call.args) == 2 and isinstance(call.args[0], Const):
        run.store(instance.attributes, call.args[0].value, call.args[1], instance.born)
    return NONE


def bind(run: Interpreter, found: Value, receiver: Value) -> Value:
    """What a class attribute is when read from an instance."""
    if type(found) is Function or type(found) is Native:
        return Bound(found, (receiver,))
    if not isinstance(found, Descriptor):
        return found
    if found.kind in ("property", "cached_property"):
        result = calls.call_value(run, found.function, Call([receiver]))
        if found.kind == "cached_property" and isinstance(receiver, Instance):
            run.store(receiver.attributes, getattr(found.function, "name", ""), result, receiver.born)
        return result
    return _bind_to_class(found, receiver.cls) if isinstance(receiver, Instance) else found.function


def _bind_each(run: Interpreter, found: Value, receiver: Value) -> Value:
    if type(found) is not Choice:
        return bind(run, found, receiver)
    return run.each(narrow(found, run.pc), lambda option: bind(run, option, receiver))


def _bind_to_class(found: Value, cls: Class) -> Value:
    if isinstance(found, Descriptor) and found.kind in ("staticmethod", "classmethod"):
        return Bound(found.function, (cls,)) if found.kind == "classmethod" else found.function
    return found


def special(run: Interpreter, instance: Instance, name: str) -> Value | None:
    """A special method, which Python looks up on the class."""
    found = instance.cls.find(name)
    return None if found is None else _bind_each(run, found, instance)


def has_attribute(run: Interpreter, value: Value, name: str) -> Guard:
    in_doubt = run.symbols.child(("hasattr", key_of(value), name))
    if isinstance(value, Instance):
        own = value.attributes.get(name)
        if own is None and value.namespace is not None:
            own = value.namespace.entries.get(key_of(Const(name)))
        if value.cls.find(name) is not None:
            return TRUE
        fallback = value.cls.find("__getattr__")
        if (
            isinstance(value.payload, Dict)
            and isinstance(fallback, Native)
            and fallback.name == "__getattr__"
        ):
            if not _is_container_method(value.payload, name):  # a dict whose keys are its attributes
                return is_bound(own) | containers.has_key(run, value.payload, Const(name))
        is_guess = isinstance(own, Unknown) and own.owner is value
        found = FALSE if is_guess else is_bound(own)
        if value.is_stand_in or value.cls.opaque or value.payload or value.cls.find("__getattr__"):
            return found | in_doubt.is_truthy()
        return found
    if isinstance(value, imports.Module):
        return (
            TRUE
            if imports.member(run, value, name)
            else in_doubt.is_truthy()
            if imports.may_have_more(value)
            else FALSE
        )
    if isinstance(value, Class) and value.find(name) is not None:
        return TRUE
    if isinstance(value, Const) and membership(run, value) and not hasattr(value.value, name):
        return TRUE if name in ("name", "value") else in_doubt.is_truthy()
    if isinstance(value, Const):
        return TRUE if hasattr(value.value, name) else FALSE
    if isinstance(value, (Seq, Dict)):
        return TRUE if _is_container_method(value, name) else FALSE
    if isinstance(value, Unknown) and value.is_number:
        return TRUE if hasattr(0.0, name) else FALSE
    is_method = run.library.class_of(value) and isinstance(run.library.attribute(run, value, name), Bound)
    return TRUE if is_method else in_doubt.is_truthy()


def set_attribute(run: Interpreter, target: Value, name: str, new: Value) -> None:
    def assign(value: Value) -> Value:
        if run.library.set_attribute(run, value, name, new):
            return NONE
        if isinstance(value, Instance):
            found = value.cls.find(name)
            if isinstance(found, Descriptor) and found.setter is not None:
                return calls.call_value(run, found.setter, Call([value, new]))
            run.trace.type_mixups += _is_read_only(value, name)
            if name == "__dict__":
                table = containers.payload(new)
                value.namespace = table if isinstance(table, Dict) and run.covers(value.born) else None
                # If the new `__dict__` is not fully known, neither are the attributes from here on.
                value.is_stand_in |= value.namespace is None or value.namespace.is_open
                if value.namespace is not None:
                    value.attributes.clear()
            elif value.namespace is not None:
                containers.set_key(run, value.namespace, Const(name), new)
            elif isinstance(value.payload, Dict) and (setter := value.cls.find("__setattr__")) is not None:
                if isinstance(setter, Native):
                    return calls.call_value(run, setter, Call([value, Const(name), new]))
                containers.set_key(run, value.payload, Const(name), new)
            else:
                run.store(value.attributes, name, new, value.born)
        elif isinstance(value, Unknown):
            run.store(value.members, name, _as_kept(value, new), TRUE, unbound=part_of(run, value, name))
        elif isinstance(value, Function) or (isinstance(value, Class) and value.site is not None):
            run.store(value.attributes, name, new, TRUE, unbound=None)
        elif isinstance(value, imports.Module) and (scope := imports.load(run, value)):
            run.store(scope.names, name, new, TRUE, unbound=None)
        return NONE

    run.each(target, assign)


def _is_read_only(instance: Instance, name: str) -> bool:
    is_property = getattr(instance.cls.find(name), "kind", "") == "property"
    is_field = name in instance.cls.fields and getattr(instance.payload, "kind", "") == "tuple"
    return is_property or is_field or any(base.is_frozen for base in instance.cls.order)


def _as_kept(whole: Unknown, new: Value) -> Value:
    """A config copies a section that is assigned to it, so later changes to one do not reach the other."""
    if whole.is_setting and isinstance(new, Unknown) and new.is_setting and new.tensor is None:
        return replace(new, members={})
    return new


def part_of(run: Interpreter, whole: Unknown, key: Hashable) -> Unknown:
    part = Unknown(whole.symbol.child(key), from_caller=whole.from_caller, is_setting=whole.is_setting)
    if spot := whole.blind_spot:
        is_read = isinstance(run.here.node, (ast.Attribute, ast.Subscript))
        part.blind_spot = spot._replace(part=run.here) if is_read else spot
    run.library.inherit(run, whole, part)
    return part


def _member(run: Interpreter, whole: Unknown, key: Hashable) -> Value:
    if key not in whole.members:
        part = whole.members[key] = part_of(run, whole, key)
        if isinstance(key, str):
            part.owner, part.name = whole, key
    return narrow(whole.members[key], run.pc)


def item_of(run: Interpreter, whole: Unknown, index: Value) -> Value:
    return _member(run, whole, ("item", key_of(index)))


def subscript(run: Interpreter, value: Value, index: Value) -> Value:
    if type(value) is Choice or type(index) is Choice:
        return run.spread([value, index], lambda pair: subscript(run, *pair))
    if type(value) is Tensor and (found := run.library.subscript(run, value, index)) is not None:
        return found
    if isinstance(value, Instance) and (method := special(run, value, "__getitem__")):
        return calls.call_value(run, method, Call([index]))
    container = containers.payload(value)
    if isinstance(container, Seq):
        return containers.item(run, container, index)
    if isinstance(container, Dict):
        return containers.lookup(run, container, index)
    if isinstance(value, imports.Names):
        return by_name.attribute(run, value.module, index)
    if isinstance(value, Class) and isinstance(pick := value.find("__class_getitem__"), Native):
        return calls.call_value(run, pick, Call([index]))
    if isinstance(value, External) and value.dotted == "sys.modules":
        return by_name.loaded_module(run, index)
    if (found := texts.item(run, value, index) or run.library.subscript(run, value, index)) is not None:
        return found
    if isinstance(value, Unknown):
        return item_of(run, value, index)
    if isinstance(value, (Class, External)) and not isinstance(index, (Const, Unknown, Slice)):
        return value  # a generic type
    return run.unknown_here(key=key_of(index))


def set_subscript(run: Interpreter, target: Value, index: Value, new: Value) -> None:
    def assign(pair: list[Value]) -> Value:
        value, key = pair
        if isinstance(value, Instance) and (method := special(run, value, "__setitem__")):
            return calls.call_value(run, method, Call([key, new]))
        container = containers.payload(value)
        if isinstance(value, imports.Names) and isinstance(key, Const) and isinstance(key.value, str):
            set_attribute(run, value.module, key.value, new)
        elif isinstance(container, Seq):
            containers.set_item(run, container, key, new)
        elif isinstance(container, Dict):
            containers.set_key(run, container, key, new)
        elif not run.library.set_subscript(run, value, key, new) and isinstance(value, Unknown):
            run.store(value.members, ("item", key_of(key)), new, TRUE, unbound=item_of(run, value, key))
        return NONE

    run.spread([target, index], assign)
