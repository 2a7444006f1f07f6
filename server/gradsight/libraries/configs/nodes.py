"""A config as the interpreter's values: dicts whose keys are attributes too, lists, and constants."""

from __future__ import annotations

import re
from collections.abc import Callable

from gradsight.domain.choices import narrow
from gradsight.domain.guards import Origin
from gradsight.domain.symbols import Symbol
from gradsight.domain.values import (
    MISSING,
    NONE,
    Call,
    Choice,
    Class,
    Const,
    Dict,
    Instance,
    Seq,
    Unknown,
    Value,
    constant,
    key_of,
)
from gradsight.interp.builtins import container_methods, containers
from gradsight.interp.builtins.builtin_functions import LIST_NODE
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import define_class, method
from gradsight.project.configs import is_name
from gradsight.syntax.configs import MAX_DEPTH, OPAQUE, Leaf, Tree

EXPONENT = re.compile(r"[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+")  # a float, except to PyYAML

ATTRIBUTE_DICT = Class("attribute dict", payload_kind="dict")
DICT_CONFIG = define_class("omegaconf.DictConfig", ATTRIBUTE_DICT)


@method(ATTRIBUTE_DICT, "__getattr__")
def _get(run: Interpreter, node: Instance, call: Call) -> Value:
    return containers.lookup(run, table_of(node) or Dict(), call.get(0) or NONE)


@method(ATTRIBUTE_DICT, "__setattr__", "__setitem__")
def _set(run: Interpreter, node: Instance, call: Call) -> Value:
    if len(call.args) == 2:
        containers.set_key(run, table_of(node) or Dict(), call.args[0], adopted(run, call.args[1], node.cls))
        if (refresh := run.memo.get("refresh interpolations")) is not None:
            refresh(call.args[0])
    return NONE


def table_of(value: Value | None) -> Dict | None:
    held = value and containers.payload(value)
    return held if isinstance(held, Dict) else None


def child(run: Interpreter, node: Value | None, key: object) -> Value | None:
    """The item of a dict or list, if it surely has one."""
    found: Value = MISSING
    if (table := table_of(node)) is not None:
        found = narrow(table.entries.get(key_of(Const(key)), MISSING), run.pc)
    elif isinstance(node, Seq) and node.gap is None and str(key).isdecimal() and len(str(key)) < 9:
        found = next(iter(node.values[int(str(key)) :]), MISSING)
    return None if found is MISSING else found


def new_node(run: Interpreter, cls: Class | None, is_open: bool = False) -> tuple[Value, Dict]:
    """An empty mapping and its table. With no class it is a plain dict."""
    table = Dict(born=run.pc, is_open=is_open)
    return Instance(cls, run.pc, run.here, payload=table) if cls else table, table


def as_part_of(run: Interpreter, items: Seq, cls: Class | None) -> Seq:
    """Among OmegaConf's nodes a list is a `ListConfig`."""
    if cls is DICT_CONFIG:
        run.memo.setdefault(LIST_NODE, set()).add(items)
    return items


def from_tree(run: Interpreter, root: Tree, cls: Class | None = None, is_open: bool = False) -> Value:
    """Turn a parsed config into values. A YAML alias shares its anchor's dict, unless `cls` is given."""
    mappings: dict[int, Value] = {}

    def made(tree: Tree, is_open: bool) -> Value:
        if isinstance(tree, Leaf):
            return _from_leaf(run, tree, cls)
        if isinstance(tree, list):
            items = containers.new_list(run, [made(part, False) for part in tree[: containers.MAX_ITEMS]])
            if len(tree) > containers.MAX_ITEMS:
                items.open()
            return as_part_of(run, items, cls)
        if cls is not None or id(tree) not in mappings:
            mappings[id(tree)], table = new_node(run, cls, is_open)
            for key, part in tree.items():
                name = Const(key)
                table.keys[key_of(name)], table.entries[key_of(name)] = name, made(part, is_open)
        return mappings[id(tree)]

    return made(root, is_open)


def _from_leaf(run: Interpreter, leaf: Leaf, cls: Class | None) -> Value:
    value = leaf.value
    if value is OPAQUE:
        return unread(run.unknown())
    if cls is DICT_CONFIG and isinstance(value, str) and EXPONENT.fullmatch(value):
        value = float(value.replace("_", ""))
    if (
        run.trace.setup.is_varied
        and is_switch(value)
        and not isinstance(leaf.keys[-1:] and leaf.keys[-1], int)
    ):
        return varied(run, ".".join(map(str, leaf.keys)), value)
    made = container_methods.bounded(run, value)
    run.trace.settings[made] = leaf
    return made


def is_switch(value: object) -> bool:
    """Whether a value is likely a switch that code tests. Sizes and class names are not."""
    if isinstance(value, str):
        return value.isidentifier() and not is_name(value)
    return value is None or isinstance(value, float) or value in (-1, 0, 1)


def varied(run: Interpreter, name: str, default: object) -> Unknown:
    kind = type(default).__name__ if type(default) in (int, float, str) else ""
    return Unknown(Symbol(run.logic, name, Origin.OPTION, default), kind)


def rebuilt(
    run: Interpreter, root: Value, cls: Class | None, change: Callable[[Value], Value] = lambda leaf: leaf
) -> Value:
    """A deep copy whose mappings have the class `cls`. Interpolations share parts, which are copied once."""
    copies: dict[Value, Value] = {}

    def copied(value: Value) -> Value:
        if isinstance(value, Choice) and any(table_of(option) for _, option in value.options):
            return run.each(value, lambda option: rebuilt(run, option, cls, change))
        source = table_of(value) or value
        if source not in copies and isinstance(source, Seq):
            run.spend(1)
            items = copies[source] = as_part_of(run, containers.copy_of(run, source, source.kind), cls)
            items.items = [(guard, copied(item)) for guard, item in source.items]
        elif source not in copies and isinstance(source, Dict):
            run.spend(1 + len(source.entries) // 8)
            copies[source], table = new_node(run, cls, source.is_open)
            table.keys = dict(source.keys)
            table.entries = {key: copied(item) for key, item in source.entries.items()}
        return copies.get(source) or change(value)

    return copied(root)


def adopted(run: Interpreter, value: Value, cls: Class) -> Value:
    """What a node keeps of a value that is put into it: plain dicts become nodes, and OmegaConf copies."""
    if cls is DICT_CONFIG and (isinstance(value, Seq) or getattr(value, "cls", None) is cls):
        return rebuilt(run, value, cls)
    is_plain = isinstance(value, Dict) or (isinstance(value, Seq) and any(map(table_of, value.values)))
    return rebuilt(run, value, cls) if is_plain else value


def merge_into(run: Interpreter, target: Dict, source: Dict, cls: Class | None, depth: int = 0) -> None:
    """Mappings merge key by key, and anything else replaces what is there."""
    was_open = target.is_open
    target.is_open |= source.is_open
    before = run.pc
    for guard, key, value in containers.entries(run, source):
        run.pc = before & guard
        old = target.entries.get(key_of(key))
        inner, more = table_of(old and narrow(old, run.pc)), table_of(value)
        if more is not None and (isinstance(old, Unknown) or (old is None and was_open)):
            # It is merged with a mapping that is out of sight.
            node, inner = new_node(run, cls, is_open=True)
            containers.set_key(run, target, key, node)
        if inner is not None and more is not None and depth < MAX_DEPTH:
            merge_into(run, inner, more, cls, depth + 1)
        elif old is None or not is_missing(run, value):
            containers.set_key(run, target, key, rebuilt(run, value, cls))
    run.pc = before


def forget_values(run: Interpreter, node: Value) -> None:
    """Something out of sight was merged in, which may have set any value."""
    tables = [table] if (table := table_of(node)) else []
    for table in tables:
        table.is_open = True
        for _, key, value in containers.entries(run, table):
            if (inner := table_of(value)) is None:
                containers.set_key(run, table, key, unread(run.unknown()))
            elif inner not in tables:
                tables.append(inner)


def unread(value: Value) -> Value:
    """Mark the unknown value that stands for a config, or for a part of one."""
    if isinstance(value, Unknown) and value.tensor is None:
        value.is_setting = True
    return value


def is_missing(run: Interpreter, value: Value) -> bool:
    """OmegaConf's `???`, which the command line must fill in."""
    return constant(value) == "???" or value in run.memo.get("missing", ())
