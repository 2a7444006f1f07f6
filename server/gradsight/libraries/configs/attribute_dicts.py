"""yacs, EasyDict, and the other dicts whose keys are attributes."""

from __future__ import annotations

import ast
import warnings
from contextlib import suppress

from gradsight.domain.values import NONE, Call, Const, Descriptor, Dict, Instance, Seq, Value, constant
from gradsight.interp.builtins import container_methods, containers
from gradsight.interp.builtins.builtin_functions import TYPES
from gradsight.interp.state import Interpreter
from gradsight.libraries.configs import loaders, nodes
from gradsight.libraries.registry import define_class, does_nothing, function, method, native

EASY_DICT = define_class(
    "easydict.EasyDict", nodes.ATTRIBUTE_DICT, "attrdict.AttrDict", "box.Box", "munch.Munch"
)
_ADDICT = define_class("addict.Dict", EASY_DICT)
CFG_NODE = define_class("yacs.config.CfgNode", nodes.ATTRIBUTE_DICT, "fvcore.common.config.CfgNode")
CONFIG_DICT = define_class("ml_collections.ConfigDict", nodes.ATTRIBUTE_DICT)
EASY_DICT.ancestors.append(TYPES["dict"])
CFG_NODE.ancestors.append(TYPES["dict"])


def _fill(run: Interpreter, node: Instance, call: Call) -> Value:
    given = containers.new_dict(run)
    sources = [source for source in call.args[:1] if constant(source, 0) is not None]
    container_methods.fill(run, given, call.with_args(*sources))
    table = nodes.table_of(node) or Dict()
    containers.update(run, table, nodes.table_of(nodes.rebuilt(run, given, node.cls)) or given)
    return NONE


method(EASY_DICT, "__init__", "update", spreads=True)(_fill)


@method(_ADDICT, "update", spreads=True)
def _update_deeply(run: Interpreter, node: Instance, call: Call) -> Value:
    given = containers.new_dict(run)
    container_methods.fill(run, given, call)
    return _merge(run, node, given)


function("munch.munchify", arity=1)(lambda run, call: nodes.rebuilt(run, call.args[0], EASY_DICT))
for _cls in (CFG_NODE, CONFIG_DICT):
    method(_cls, "__init__", spreads=True)(
        lambda run, node, call: _fill(
            run, node, Call([call.get(0, "init_dict", "initial_dictionary") or NONE])
        )
    )
for _cls in (EASY_DICT, CONFIG_DICT):
    method(_cls, "to_dict", "toDict")(lambda run, node, call: nodes.rebuilt(run, node, None))
method(CONFIG_DICT, "lock", "unlock")(lambda run, node, call: node)
method(CFG_NODE, "clone")(lambda run, node, call: nodes.rebuilt(run, node, node.cls))
method(CFG_NODE, "dump")(lambda run, node, call: run.unknown_here("str"))
does_nothing(CFG_NODE, "freeze", "defrost", "set_new_allowed")


def _merge(run: Interpreter, node: Instance, other: Value | None) -> Value:
    if (source := nodes.table_of(other)) is None:
        nodes.forget_values(run, node)
    else:
        nodes.merge_into(run, nodes.table_of(node) or Dict(), source, node.cls)
    return NONE


method(CFG_NODE, "merge_from_other_cfg", spreads=True)(lambda run, node, call: _merge(run, node, call.get(0)))


@method(CFG_NODE, "merge_from_file")
def _merge_from_file(run: Interpreter, node: Instance, call: Call) -> Value:
    found = loaders.load(run, call.get(0, "cfg_filename") or NONE, "YAML")
    if run.trace.setup.is_varied:
        node.payload = nodes.table_of(nodes.rebuilt(run, node, node.cls, lambda leaf: _varied(run, leaf)))
    if nodes.child(run, found, "_BASE_") is not None:
        nodes.forget_values(run, node)  # fvcore reads that file first
    return _merge(run, node, found and nodes.rebuilt(run, found, None, lambda leaf: _decoded(run, leaf)))


def _varied(run: Interpreter, leaf: Value) -> Value:
    return (
        nodes.varied(run, "", leaf.value) if isinstance(leaf, Const) and nodes.is_switch(leaf.value) else leaf
    )


def _decoded(run: Interpreter, leaf: Value) -> Value:
    """yacs reads a string as a Python literal where it is one: `(1, 2)`, `1e-4`, `None`."""
    if isinstance(text := constant(leaf), str) and len(text) < 200:
        with suppress(ValueError, SyntaxError, TypeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            literal = ast.literal_eval(text)
            return run.unknown() if isinstance(literal, dict | set) else container_methods.lift(run, literal)
    return leaf


@method(CFG_NODE, "merge_from_list", spreads=True)
def _merge_from_list(run: Interpreter, node: Instance, call: Call) -> Value:
    """Unknown overrides are ignored once a config was read, since findings name that config as written."""
    items = call.get(0)
    if not isinstance(items, Seq) or items.gap:
        return NONE if run.trace.configs else _merge(run, node, None)
    for key, value in zip(items.values[::2], items.values[1::2], strict=False):
        change = _decoded(run, value)
        for part in reversed(str(constant(key, "")).split(".")):
            change = containers.new_dict(run, {part: change})
        _merge(run, node, change if isinstance(key, Const) else None)
    return NONE


def _load_cfg(run: Interpreter, call: Call) -> Value:
    found = loaders.load(run, call.get(0) or NONE, "YAML")
    return (
        nodes.rebuilt(run, found, CFG_NODE, lambda leaf: _decoded(run, leaf)) if found else run.unknown_here()
    )


CFG_NODE.attributes["load_cfg"] = Descriptor("staticmethod", native("load_cfg", _load_cfg, spreads=False))
