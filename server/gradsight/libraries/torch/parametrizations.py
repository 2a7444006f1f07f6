"""`torch.nn.utils.parametrize`: a layer's weight becomes a function of the original one."""

from __future__ import annotations

from gradsight.domain.values import MISSING, NONE, Call, Class, Const, Descriptor, Instance, Value, constant
from gradsight.interp.core import attributes, calls
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import field, function, method, native, put
from gradsight.libraries.torch.module_containers import MODULE_DICT, MODULE_LIST

_CHAIN = Class("torch.nn.utils.parametrize.ParametrizationList", MODULE_LIST.order)


@method(_CHAIN, "forward")
def _compute(run: Interpreter, chain: Instance, call: Call) -> Value:
    value = field(run, chain, "original")
    for parametrization in getattr(chain.payload, "values", ()):
        value = calls.call_value(run, parametrization, Call([value]))
    return value


def _chain_of(run: Interpreter, module: Value, name: str) -> Value:
    return attributes.subscript(run, attributes.get_attribute(run, module, "parametrizations"), Const(name))


@function("torch.nn.utils.parametrize.register_parametrization")
def _register(run: Interpreter, call: Call) -> Value:
    module, name = call.get(0, "module"), constant(call.get(1, "tensor_name"))
    parametrization = call.get(2, "parametrization")
    if not isinstance(module, Instance) or not isinstance(name, str) or parametrization is None:
        return run.library.call_unknown(run, run.unknown_here(), call)
    if not isinstance(module.cls.find(name), Descriptor):
        module.cls = _parametrized(module.cls, name)
        chain = calls.blank_instance(run, _CHAIN)
        chain.attributes["original"] = field(run, module, name)
        chains = module.attributes.setdefault("parametrizations", calls.blank_instance(run, MODULE_DICT))
        attributes.set_subscript(run, chains, Const(name), chain)
        put(run, module, name, MISSING)
    calls.call_method(run, _chain_of(run, module, name), "append", parametrization)
    return module


def _parametrized(base: Class, name: str) -> Class:
    """As in torch, the module gets a class of its own, in which the tensor is a property."""
    cls = Class(base.name, base.order, site=base.site, opaque=base.opaque)

    def read(run: Interpreter, call: Call) -> Value:
        return calls.call_value(run, _chain_of(run, call.args[0], name), Call([]))

    cls.attributes[name] = Descriptor("property", native(name, read, arity=1))

    @method(cls, "forward")
    def _forward(run: Interpreter, module: Instance, call: Call) -> Value:
        # The code that models a layer reads its weight from `attributes`, so put the computed one there.
        stored = module.attributes.get(name, MISSING)
        module.attributes[name] = attributes.get_attribute(run, module, name)
        result = calls.call_value(run, attributes.bind(run, base.find("forward") or NONE, module), call)
        module.attributes[name] = stored
        return result

    return cls


@function("torch.nn.utils.parametrize.remove_parametrizations")
def _remove(run: Interpreter, call: Call) -> Value:
    """The original tensor is a parameter again, whichever values it is left with."""
    module, name = call.get(0, "module"), constant(call.get(1, "tensor_name"))
    if not isinstance(module, Instance) or not isinstance(name, str):
        return run.library.call_unknown(run, run.unknown_here(), call)
    put(run, module, name, attributes.get_attribute(run, _chain_of(run, module, name), "original"))
    attributes.set_subscript(run, field(run, module, "parametrizations"), Const(name), MISSING)
    return module
