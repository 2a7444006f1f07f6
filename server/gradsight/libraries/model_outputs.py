"""`ModelOutput` of transformers and `BaseOutput` of diffusers.

Such an output is a record whose fields are attributes, and a dict of those fields that are not None.
An integer indexes that dict's values, and iterating gives its keys.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from gradsight.domain.choices import boolean, is_bound, join, narrow, options
from gradsight.domain.guards import ASSUMED, FALSE, TRUE, UNSURE, Guard
from gradsight.domain.tape import any_of
from gradsight.domain.values import (
    MISSING,
    NONE,
    Call,
    Class,
    Const,
    Dict,
    External,
    Instance,
    Seq,
    Unknown,
    Value,
    constant,
    is_none,
)
from gradsight.interp.builtins import containers
from gradsight.interp.builtins.builtin_functions import TYPES
from gradsight.interp.core import attributes
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import define_class, method, put

OUTPUT = define_class("transformers.ModelOutput", TYPES["dict"], "diffusers.BaseOutput", payload_kind="dict")
# Whichever of these a class of transformers.modeling_outputs has, they come first, and in this order.
LEADING_FIELDS = "loss aux_loss logits start_logits end_logits last_hidden_state pooler_output".split()


class _Layout(NamedTuple):
    names: tuple[str, ...]
    placed: int  # how many of the first names have a known position
    is_open: bool  # there may be further fields
    present: dict[str, Guard]  # fields that are there on some runs only, unless they are asked for by name


def model_output(
    run: Interpreter,
    fields: dict[str, Value],
    is_open: bool = False,
    name: str = "ModelOutput",
    present: dict[str, Guard] | None = None,
) -> Instance:
    """The output of a model that is out of sight, with `fields` in their real order."""
    output = Instance(_class_named(name), run.pc, run.here, dict(fields.items()), containers.new_dict(run))
    output.state = _Layout(tuple(fields), len(fields), is_open, present or {})
    _entries(run, output)
    return output


@cache
def _class_named(name: str) -> Class:
    return Class(name, OUTPUT.order)


@cache
def stock_output(name: str) -> Class:
    """A class of transformers.modeling_outputs."""
    cls = Class(name, OUTPUT.order, attributes={"loss": NONE})
    method(cls, "__init__")(_init_stock)
    return cls


def _init_stock(run: Interpreter, output: Instance, call: Call) -> Value:
    leading = [name for name in LEADING_FIELDS if name in call.kwargs]
    others = [name for name in call.kwargs if name not in leading]
    is_open = bool(call.args) or call.more_args or call.more_kwargs
    output.attributes.update(call.kwargs.items())
    if is_open:
        output.attributes.setdefault("loss", run.unknown())
    output.state = _Layout((*leading, *others), 0 if is_open else len(leading), is_open, {})
    _entries(run, output)
    return NONE


@method(OUTPUT, "__init__")
def _init(run: Interpreter, output: Instance, call: Call) -> Value:
    output.attributes.update(call.kwargs.items())
    output.state = _Layout(tuple(call.kwargs), len(call.kwargs), bool(call.args) or call.more_kwargs, {})
    _entries(run, output)
    return NONE


@method(OUTPUT, "__post_init__")
def _after_dataclass_init(run: Interpreter, output: Instance, call: Call) -> Value:
    names = tuple(output.cls.fields)
    inherits_fields = output.cls.opaque or any("loss" in b.attributes for b in output.cls.order if not b.site)
    output.state = _Layout(names, 0 if inherits_fields else len(names), inherits_fields, {})
    _entries(run, output)
    return NONE


def _layout(output: Instance) -> _Layout:
    return output.state if isinstance(output.state, _Layout) else _Layout((), 0, True, {})


def _holds_value(value: Value) -> Guard:
    """The runs on which a field is not None."""

    def of_option(option: Value) -> Guard:
        if isinstance(option, Unknown) and not option.kind and option.tensor is None:
            return ~option.symbol.is_none()
        return FALSE if option is MISSING or is_none(option) else TRUE

    return any_of(guard & of_option(option) for guard, option in options(value))


def _entries(run: Interpreter, output: Instance) -> Dict:
    """The dict, brought up to date with the attributes."""
    table, layout = output.payload, _layout(output)
    assert isinstance(table, Dict)
    table.is_open |= layout.is_open
    for name in layout.names:
        value = output.attributes.get(name, NONE)
        if there := run.settle(_holds_value(value)):
            entry = value if there is TRUE else join([(there, value), (~there, MISSING)])
            containers.set_key(run, table, Const(name), entry)
    return table


def as_tuple(run: Interpreter, output: Instance) -> Seq:
    """What the model returns with `return_dict=False`."""
    layout, made = _layout(output), containers.new_list(run, kind="tuple")
    placed = 0
    for guard, key, value in containers.entries(run, _entries(run, output)):
        made.items.append((run.settle(guard & layout.present.get(constant(key), TRUE)), value))
        placed += constant(key) in layout.names[: layout.placed] and placed == len(made.items) - 1
    if layout.is_open or len(made.items) > placed + 1:
        made.gap = (placed, len(made.items))
    return made


method(OUTPUT, "to_tuple", "values")(lambda run, output, call: as_tuple(run, output))


@method(OUTPUT, "__getitem__", "get", spreads=True)
def _item(run: Interpreter, output: Instance, call: Call) -> Value:
    key, table = call.get(0, "key") or NONE, _entries(run, output)
    if not isinstance(name := constant(key), str):
        found = attributes.subscript(run, as_tuple(run, output), key)
        return _unseen_field(run, output) if isinstance(found, Unknown) and found.tensor is None else found
    stored = table.entries.get(("const", name), MISSING)

    def absent() -> Value:
        if table.is_open and name not in _layout(output).names:
            return _unseen_field(run, output)
        return call.get(1, "default") or NONE

    return run.branch(is_bound(stored), lambda: narrow(stored, run.pc), absent)


@method(OUTPUT, "__getattr__")
def _other_attribute(run: Interpreter, output: Instance, call: Call) -> Value:
    return _unseen_field(run, output)


def _unseen_field(run: Interpreter, output: Instance) -> Value:
    """A field that is not modelled. It may depend on whatever the other fields depend on."""
    return run.library.call_unknown(run, External("operator.getitem"), Call([output]))


@method(OUTPUT, "__setitem__")
def _set_item(run: Interpreter, output: Instance, call: Call) -> Value:
    key, value = call.get(0) or NONE, call.get(1) or NONE
    containers.set_key(run, _entries(run, output), key, value)
    if isinstance(name := constant(key), str):
        put(run, output, name, value)
    return NONE


@method(OUTPUT, "__contains__")
def _contains(run: Interpreter, output: Instance, call: Call) -> Value:
    key = call.get(0) or NONE
    there = containers.has_key(run, _entries(run, output), key)
    return boolean(run.settle(there & _layout(output).present.get(constant(key), TRUE)))


@method(OUTPUT, "__iter__", "keys")
def _keys(run: Interpreter, output: Instance, call: Call) -> Value:
    layout, keys = _layout(output), containers.keys(run, _entries(run, output))
    # The config of a model that is out of sight may ask for plain tuples, though it rarely does.
    usual = ASSUMED | UNSURE if layout.is_open else TRUE
    items = [
        (guard & layout.present.get(constant(key), TRUE), join([(usual, key), (~usual, run.unknown())]))
        for guard, key in keys.items
    ]
    return Seq("list", items, run.pc, keys.gap)
