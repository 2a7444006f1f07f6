"""`Sequential`, `ModuleList` and `ModuleDict`."""

from __future__ import annotations

from functools import partial

from gradsight.domain.choices import is_bound, join, narrow, options
from gradsight.domain.guards import TRUE
from gradsight.domain.symbols import next_serial
from gradsight.domain.values import (
    MISSING,
    NONE,
    Call,
    Dict,
    Instance,
    Seq,
    Slice,
    Value,
    constant,
)
from gradsight.interp import skipped_passes
from gradsight.interp.builtins import container_methods, containers
from gradsight.interp.core import attributes, calls, iteration
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import (
    define_class,
    method,
)
from gradsight.libraries.torch.modules import MODULE, is_module, register

MODULE_LIST = define_class("torch.nn.ModuleList", MODULE, "torch.nn.ParameterList", payload_kind="list")
MODULE_DICT = define_class("torch.nn.ModuleDict", MODULE, "torch.nn.ParameterDict", payload_kind="dict")
SEQUENTIAL = define_class("torch.nn.Sequential", MODULE, payload_kind="list")


def _held(module: Instance) -> Seq:
    assert isinstance(module.payload, Seq)
    return module.payload


@method(MODULE_LIST, "__init__")
def _init_list(run: Interpreter, module: Instance, call: Call) -> Value:
    if call.values and constant(call.values[0], True):
        source = iteration.elements(run, call.values[0])
        containers.extend(run, _held(module), source)
        _held(module).length = source.length
    return NONE


@method(MODULE_DICT, "__init__")
def _init_dict(run: Interpreter, module: Instance, call: Call) -> Value:
    if isinstance(module.payload, Dict) and call.values and constant(call.values[0], True):
        container_methods.fill(run, module.payload, Call(call.values[:1]))
    return NONE


@method(MODULE_DICT, "__getattr__")
def _named_child(run: Interpreter, module: Instance, call: Call) -> Value:
    return attributes.subscript(run, module, call.args[0])


@method(SEQUENTIAL, "__init__")
def _init_sequential(run: Interpreter, module: Instance, call: Call) -> Value:
    first = containers.payload(call.get(0) or NONE)
    if isinstance(first, Dict) and not is_module(call.args[0]):
        for guard, name, layer in containers.entries(run, first):
            run.branch(guard, partial(_add_module, run, module, Call([name, layer])), lambda: NONE)
    else:
        for layer in call.args:
            containers.append(run, _held(module), narrow(layer, run.pc), is_bound(layer))
    if call.more_args or getattr(first, "is_open", False):
        # If the layers come from a loop that was cut short, only the first and perhaps the last are known.
        first_end = min(1, len(call.args))
        _held(module).gap = (first_end, max(len(call.args) - 1, first_end))
        if not call.args:
            _held(module).items.append((TRUE, run.unknown()))
    return NONE


@method(MODULE_LIST, "add_module")
@method(SEQUENTIAL, "add_module")
def _add_module(run: Interpreter, module: Instance, call: Call) -> Value:
    containers.append(run, _held(module), call.get(1, "module") or NONE)
    return register(run, module, call)


@method(MODULE_DICT, "add_module")
def _add_entry(run: Interpreter, module: Instance, call: Call) -> Value:
    if isinstance(module.payload, Dict):
        containers.set_key(run, module.payload, call.get(0, "name") or NONE, call.get(1, "module") or NONE)
    return NONE


def replace_layer(run: Interpreter, module: Instance, name: str, new: Value) -> None:
    """Assigning to a layer's name puts the new layer in its place."""
    held = _held(module)
    old = module.attributes.get(name)
    places = [index for index, value in enumerate(held.values) if value is old or str(index) == name]
    for index in places[:1]:
        guard, layer = held.items[index]
        if new is MISSING:
            held.items[index] = (guard & ~run.pc, layer)
        else:
            held.items[index] = (
                guard,
                new if run.covers(held.born) else join([(run.pc, new), (~run.pc, layer)]),
            )


@method(SEQUENTIAL, "__getitem__")
def _part_of_sequential(run: Interpreter, module: Instance, call: Call) -> Value:
    found = attributes.subscript(run, _held(module), call.args[0])
    if isinstance(call.args[0], Slice) and isinstance(found, Seq):
        return Instance(SEQUENTIAL, run.pc, run.here, payload=found)
    return found


@method(SEQUENTIAL, "forward")
def _run_in_order(run: Interpreter, module: Instance, call: Call) -> Value:
    value = call.get(0, "input") or run.unknown()
    layers = containers.present(run, _held(module))
    run.trace.container_calls.add(run.here)
    # Layers may also be assigned as attributes.
    listed = {option for layer in _held(module).values for _, option in options(layer)}
    named = [
        (run.settle(guard), layer)
        for value in list(module.attributes.values())
        for guard, layer in options(value)
        if is_module(layer) and layer not in listed
    ]
    first_new = next_serial()
    for index, (guard, layer) in enumerate([*layers.items, *named]):
        is_beside_gap = layers.gap and layers.gap[0] <= index <= layers.gap[1]
        if is_beside_gap or (named and skipped_passes.lacks_attributes(module)):
            skipped_passes.doubt(value, first_new)
        through = partial(calls.call_value, run, narrow(layer, run.pc), Call([value]))
        value = run.branch(guard, through, partial(narrow, value, run.pc))
    if layers.gap and layers.gap[1] >= len(layers.items):
        return run.library.call_unknown(run, run.unknown_here(), Call([value]))
    return value
