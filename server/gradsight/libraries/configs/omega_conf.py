"""OmegaConf."""

from __future__ import annotations

from collections.abc import Callable

from gradsight.domain.choices import boolean
from gradsight.domain.values import (
    NO,
    NONE,
    YES,
    Call,
    Class,
    Const,
    Dict,
    External,
    Instance,
    Native,
    Seq,
    Unknown,
    Value,
    constant,
)
from gradsight.interp.builtins import container_methods, containers
from gradsight.interp.builtins.builtin_functions import LIST_NODE, TYPES
from gradsight.interp.core import attributes, calls, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.configs import choosing, interpolation, loaders, nodes
from gradsight.libraries.configs.attribute_dicts import EASY_DICT
from gradsight.libraries.configs.nodes import DICT_CONFIG
from gradsight.libraries.registry import NAMES, Handler, function, method
from gradsight.syntax.configs import MAX_DEPTH


def _static(*names: str, arity: int = 0, spreads: bool = True) -> Callable[[Handler], Handler]:
    owners = ("omegaconf.OmegaConf", "omegaconf.omegaconf.OmegaConf")
    return function(*(f"{owner}.{name}" for owner in owners for name in names), arity=arity, spreads=spreads)


def _out_of_sight(run: Interpreter, call: Call) -> Value:
    return nodes.unread(run.library.call_unknown(run, External("builtins.OmegaConf"), call))


@_static("load", spreads=False)
def _load(run: Interpreter, call: Call) -> Value:
    found = loaders.load(run, call.get(0, "file_") or NONE, "YAML", DICT_CONFIG)
    return interpolation.resolve(run, found) if found else _out_of_sight(run, call)


@_static("create", "structured")
def _create(run: Interpreter, call: Call) -> Value:
    source = structured(run, call.get(0, "obj", "content") or Dict())
    if not isinstance(containers.payload(source), Dict | Seq):
        return _out_of_sight(run, call)
    return interpolation.resolve(run, nodes.rebuilt(run, source, DICT_CONFIG))


DICT_CONFIG.construct = Native("DictConfig", _create)


def structured(run: Interpreter, value: Value, depth: int = 0) -> Value:
    """A dataclass, or an instance of one, as a config."""
    if isinstance(value, Class) and value.site and value.fields and not depth:
        value = calls.instantiate(run, value, Call([]))
    if not (isinstance(value, Instance) and value.cls.fields and value.payload is None) or depth > MAX_DEPTH:
        return value
    node, table = nodes.new_node(run, DICT_CONFIG, value.cls.opaque)
    for name in value.cls.fields:
        field = structured(run, attributes.get_attribute(run, value, name), depth + 1)
        if isinstance(field, Unknown) and field.symbol.has_default and name.startswith("_"):
            field = Const(field.symbol.default)  # `_target_` and its like
        containers.set_key(run, table, Const(name), field)
    return node


@_static("from_cli", "from_dotlist")
def _from_command_line(run: Interpreter, call: Call) -> Value:
    """Mark unknown overrides so that a merge skips them, since findings name the config as written."""
    items, overrides = call.get(0), _out_of_sight(run, call)
    if not (isinstance(items, Seq) and any(map(constant, items.values))):
        run.memo["overrides", overrides] = True
    return overrides


@_static("merge", "unsafe_merge")
def _merge(run: Interpreter, call: Call) -> Value:
    parts = [structured(run, part) for part in call.args]
    if not any(map(nodes.table_of, parts)):
        return _out_of_sight(run, call)
    merged, _ = nodes.new_node(run, DICT_CONFIG)
    return merge_all(run, merged, parts, call.more_args)


def merge_all(run: Interpreter, target: Value, parts: list[Value], has_more: bool = False) -> Value:
    table = nodes.table_of(target) or Dict()
    for part in parts:
        if ("overrides", part) in run.memo and run.trace.configs:
            continue
        if (more := nodes.table_of(interpolation.unresolved(run, part))) is None:
            nodes.forget_values(run, target)
        else:
            nodes.merge_into(run, table, more, DICT_CONFIG)
    # In a list of files from the command line, the config that was chosen stands for them all.
    if has_more and choosing.choice_of(run) is None:
        nodes.forget_values(run, target)
    return interpolation.resolve(run, target)


@method(DICT_CONFIG, "merge_with", spreads=True)
def _merge_with(run: Interpreter, node: Instance, call: Call) -> Value:
    merge_all(run, node, call.args, call.more_args)
    return NONE


@method(DICT_CONFIG, "copy")
def _copy(run: Interpreter, node: Instance, call: Call) -> Value:
    made = nodes.rebuilt(run, node, DICT_CONFIG)
    interpolation.note_copy(run, node, made)
    return made


@method(DICT_CONFIG, "update", spreads=True)
def _assign_each(run: Interpreter, node: Instance, call: Call) -> Value:
    table = nodes.table_of(node) or Dict()
    args = [nodes.adopted(run, value, DICT_CONFIG) for value in call.args]
    kwargs = {name: nodes.adopted(run, value, DICT_CONFIG) for name, value in call.kwargs.items()}
    container_methods.fill(run, table, Call(args, kwargs, call.more_args, call.more_kwargs))
    interpolation.refresh(run, *table.keys.values())
    return NONE


@method(DICT_CONFIG, "__contains__")
def _contains(run: Interpreter, node: Instance, call: Call) -> Value:
    key = call.get(0) or NONE
    if (found := nodes.child(run, node, constant(key))) is not None and nodes.is_missing(run, found):
        return run.unknown_here(key=found)  # it is there once the command line has filled it in
    return boolean(containers.has_key(run, nodes.table_of(node) or Dict(), key))


@_static("resolve", arity=1)
def _resolve(run: Interpreter, call: Call) -> Value:
    interpolation.freeze(run, call.args[0])
    return NONE


@_static("to_container", arity=1)
def _to_container(run: Interpreter, call: Call) -> Value:
    node = call.args[0]
    return run.branch(
        operators.truth(run, (call.get(None, "resolve") or NO) if run.memo.get("templates") else YES),
        lambda: nodes.rebuilt(run, node, None),
        lambda: nodes.rebuilt(run, interpolation.unresolved(run, node), None),
    )


# `to_object` gives dicts or dataclasses. An EasyDict can be read as either.
_static("to_object", arity=1)(lambda run, call: nodes.rebuilt(run, call.args[0], EASY_DICT))


@_static("select", arity=2)
def _select(run: Interpreter, call: Call) -> Value:
    node, dotted = call.args[0], constant(call.args[1])
    for key in dotted.split(".") if isinstance(dotted, str) and "[" not in dotted else [None]:
        table, found = nodes.table_of(node), nodes.child(run, node, key)
        if found is None:
            is_absent = key is not None and table is not None and not table.is_open
            return call.get(None, "default") or NONE if is_absent else run.unknown_here()
        node = found
    return node


@_static("update", arity=3)
def _update(run: Interpreter, call: Call) -> Value:
    change, dotted = call.args[2], constant(call.args[1])
    if not isinstance(dotted, str) or "[" in dotted or constant(call.get(None, "merge"), True) is not True:
        nodes.forget_values(run, call.args[0])
    elif nodes.table_of(call.args[0]) is not None:
        for key in reversed(dotted.split(".")):
            change = containers.new_dict(run, {key: change})
        merge_all(run, call.args[0], [change])
    return NONE


@_static("is_config", "is_dict", arity=1)
def _is_config(run: Interpreter, call: Call) -> Value:
    value = call.args[0]
    if isinstance(value, Instance | Const | Dict):
        return YES if isinstance(value, Instance) and value.cls is DICT_CONFIG else NO
    return run.unknown_here()


_static(
    "set_struct",
    "set_readonly",
    "save",
    "register_new_resolver",
    "register_resolver",
    spreads=False,
)(lambda run, call: NONE)
_static("to_yaml", spreads=False)(lambda run, call: run.unknown_here("str"))
function("omegaconf.open_dict", "omegaconf.read_write", "omegaconf.flag_override", spreads=False)(
    lambda run, call: run.unknown_here("object")
)
NAMES["omegaconf.MISSING"] = Const("???")
NAMES["omegaconf.ListConfig"] = LIST_NODE
LIST_NODE.construct = Native(
    "ListConfig",
    lambda run, call: nodes.rebuilt(run, calls.call_value(run, TYPES["list"], call), DICT_CONFIG),
)
