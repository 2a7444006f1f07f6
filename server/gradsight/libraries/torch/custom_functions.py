"""Subclasses of `torch.autograd.Function`."""

from __future__ import annotations

from gradsight.domain.choices import tensor_behind
from gradsight.domain.guards import FALSE, UNSURE
from gradsight.domain.tape import any_of, edges_to, save
from gradsight.domain.tensors import Node, Tensor
from gradsight.domain.values import NONE, Call, Class, Descriptor, Function, Instance, Seq, Unknown, Value
from gradsight.interp.builtins import containers
from gradsight.interp.core import attributes, calls
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import NAMES, define_class, does_nothing, first_argument, method, native
from gradsight.libraries.torch.operands import as_tensor

FUNCTION = define_class("torch.autograd.Function")
_CONTEXT = Class("torch.autograd.function.FunctionCtx")
does_nothing(_CONTEXT, "set_materialize_grads")
NAMES["torch.autograd.function.once_differentiable"] = native("once_differentiable", first_argument)

for _name in ("save_for_backward", "mark_dirty", "mark_non_differentiable"):

    @method(_CONTEXT, _name)
    def _remember(run: Interpreter, context: Instance, call: Call, name: str = _name) -> Value:
        context.state[name] = [tensor for value in call.args if (tensor := tensor_behind(value))]
        return NONE


def _apply(run: Interpreter, call: Call) -> Value:
    cls, args = call.args[0], call.args[1:]
    if not isinstance(cls, Class) or cls.find("forward") is None:
        return run.library.call_unknown(run, run.unknown_here(), call.rest)
    inputs = [
        tensor for value in args if tensor_behind(value) and (tensor := as_tensor(run, value, proves=False))
    ]
    node = Node(run.here, [edge for tensor in inputs for edge in edges_to(tensor, run.modes.grad)])
    context = Instance(_CONTEXT, run.pc, state={})
    mode, run.modes.grad = run.modes.grad, FALSE
    forward = attributes.get_attribute(run, cls, "forward")
    if cls.find("setup_context") is None:
        result = calls.call_value(run, forward, call.with_args(context, *args))
    else:
        result = calls.call_value(run, forward, call.rest)
        calls.call_method(run, cls, "setup_context", context, containers.new_list(run, args, "tuple"), result)
    run.modes.grad = mode
    grad = run.settle(any_of(guard for guard, _ in node.edges))
    if not grad:
        return result
    node.holds = UNSURE
    if _reads_saved_tensors(cls):
        for tensor in context.state.get("save_for_backward", ()):
            node.holds = grad
            save(node, tensor, grad & run.saving, f"{cls.name}.apply", is_result=tensor not in inputs)

    def attach(value: Value) -> Value:
        if isinstance(value, Seq):
            return containers.new_list(run, [run.each(item, attach) for item in value.values], value.kind)
        tensor = as_tensor(run, value, proves=False) if isinstance(value, Tensor | Unknown) else None
        if tensor is None or tensor.dtype in ("int", "bool"):
            return value
        if tensor in context.state.get("mark_non_differentiable", ()):
            return value
        if tensor not in context.state.get("mark_dirty", ()):
            tensor = Tensor(tensor.shape, run.here, storage=tensor.storage, dtype=tensor.dtype, born=run.pc)
        tensor.grad, tensor.node, tensor.cut = grad, node, None
        return tensor

    return run.each(result, attach)


def _reads_saved_tensors(cls: Class) -> bool:
    """torch checks saved tensors only when `backward` asks for them."""
    found = cls.find("backward")
    function = found.function if isinstance(found, Descriptor) else found
    return isinstance(function, Function) and ".saved_" in function.scope.file.text_of(function.node)


FUNCTION.attributes["apply"] = Descriptor("classmethod", native("apply", _apply, arity=1))
