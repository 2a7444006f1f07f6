"""Subclasses of `torch.autograd.Function`."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from gradsight.domain.choices import boolean, options, tensor_behind
from gradsight.domain.guards import FALSE, UNSURE, Guard
from gradsight.domain.shapes import ANY
from gradsight.domain.tape import any_of, edges_to, save
from gradsight.domain.tensors import Node, Tensor
from gradsight.domain.trace import Entry
from gradsight.domain.values import (
    NO,
    NONE,
    Call,
    Class,
    Const,
    Descriptor,
    Function,
    Instance,
    Seq,
    Unknown,
    Value,
    pack,
)
from gradsight.interp.builtins import containers
from gradsight.interp.core import attributes, calls
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import NAMES, define_class, does_nothing, first_argument, method, native
from gradsight.libraries.torch import function_gradients, lineages
from gradsight.libraries.torch.function_gradients import Returns
from gradsight.libraries.torch.operands import as_tensor, may_be_tensor
from gradsight.syntax.files import own_nodes

FUNCTION = define_class("torch.autograd.Function")
_CONTEXT = Class("torch.autograd.function.FunctionCtx")
does_nothing(_CONTEXT, "set_materialize_grads")
NAMES["torch.autograd.function.once_differentiable"] = native("once_differentiable", first_argument)


@dataclass
class _ContextState:
    """What `forward` stored on `ctx`, and whether `backward` read it."""

    saved: list[Value] = field(default_factory=list)
    dirty: list[Tensor] = field(default_factory=list)
    non_differentiable: list[Tensor] = field(default_factory=list)
    unpacked: Guard = FALSE  # the runs on which `saved_tensors` was read


def _tensors(values: list[Value]) -> list[Tensor]:
    return [tensor for value in values for _, option in options(value) if (tensor := tensor_behind(option))]


@method(_CONTEXT, "save_for_backward")
def _save(run: Interpreter, context: Instance, call: Call) -> Value:
    context.state.saved = call.args
    if run.audit is not None:
        run.audit.escapes.only_read(call.values)  # saving them for backward is not an escape
    return NONE


@method(_CONTEXT, "mark_dirty")
def _mark_dirty(run: Interpreter, context: Instance, call: Call) -> Value:
    context.state.dirty = _tensors(call.args)
    return NONE


@method(_CONTEXT, "mark_non_differentiable")
def _mark_non_differentiable(run: Interpreter, context: Instance, call: Call) -> Value:
    context.state.non_differentiable = _tensors(call.args)
    return NONE


@method(_CONTEXT, "saved_tensors", "saved_variables")
def _unpack(run: Interpreter, context: Instance, call: Call) -> Value:
    context.state.unpacked |= run.pc
    return pack(*context.state.saved)


for _name in ("saved_tensors", "saved_variables"):
    _CONTEXT.attributes[_name] = Descriptor("property", _CONTEXT.attributes[_name])


def _apply(run: Interpreter, call: Call) -> Value:
    """`forward` runs once, however many options its arguments have."""
    cls, args = call.args[0], call.args[1:]
    if not isinstance(cls, Class) or cls.find("forward") is None:
        return run.library.call_unknown(run, run.unknown_here(), call.rest)
    given = [
        (guard, tensor)
        for value in args
        for guard, option in options(value)
        if tensor_behind(option) and guard & run.pc and (tensor := as_tensor(run, option, proves=False))
    ]
    inputs = [tensor for _, tensor in given]
    node = Node(run.here, [edge for guard, t in given for edge in edges_to(t, guard & run.modes.grad)])
    context = Instance(_CONTEXT, run.pc, state=_ContextState())
    needed = [run.each(value, partial(_needs_gradient, run)) for value in args]
    context.attributes["needs_input_grad"] = run.unknown_here() if call.more_args else pack(*needed)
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
    saved = [
        (g, t) for value in context.state.saved for g, part in options(value) if (t := tensor_behind(part))
    ]
    unpacks, returns = _rehearse_backward(run, cls, context, result)
    unpacks = unpacks if saved else FALSE
    if not (call.more_args or call.more_kwargs or call.kwargs):
        function_gradients.check(run, cls, node, args, returns)
    node.holds = unpacks.select(grad, UNSURE)
    for guard, tensor in saved:
        save(
            node,
            tensor,
            guard & grad & unpacks & run.saving,
            f"{cls.name}.apply",
            is_result=tensor not in inputs,
        )

    def attach(value: Value) -> Value:
        if isinstance(value, Seq):
            return containers.new_list(run, [run.each(item, attach) for item in value.values], value.kind)
        tensor = as_tensor(run, value, proves=False) if isinstance(value, Tensor | Unknown) else None
        if tensor is None or tensor.dtype in ("int", "bool"):
            return value
        if tensor in context.state.non_differentiable:
            return value
        if tensor not in context.state.dirty:
            proven = tensor.proven_shape
            tensor = Tensor(tensor.shape, run.here, storage=tensor.storage, dtype=tensor.dtype, born=run.pc)
            tensor.proven_shape = proven
        tensor.grad, tensor.node, tensor.cut = grad, node, None
        lineages.note(run, tensor, cls.name, *inputs)
        if run.watched and _withholds_gradient(run, cls, args):
            lineages.note_doubt(tensor, f"`{cls.name}.backward` may give an input no gradient")
        return tensor

    return run.each(result, attach)


def _withholds_gradient(run: Interpreter, cls: Class, args: list[Value]) -> bool:
    """Whether `backward` returns a literal None in the place of an input that requires grad."""
    backward = cls.find("backward")
    backward = backward.function if isinstance(backward, Descriptor) else backward
    for node in own_nodes(backward.node) if isinstance(backward, Function) else ():
        returned = getattr(node.value, "elts", [node.value]) if isinstance(node, ast.Return) else []
        for given, gradient in zip(args, returned, strict=False):
            held = (tensor_behind(option) for _, option in options(given, run.pc))
            if isinstance(gradient, ast.Constant) and any(tensor and tensor.grad for tensor in held):
                return True
    return False


def _needs_gradient(run: Interpreter, value: Value) -> Value:
    if tensor := tensor_behind(value):
        return boolean(run.settle(tensor.grad))
    return run.unknown_here(key=value) if may_be_tensor(value) else NO


def _rehearse_backward(
    run: Interpreter, cls: Class, context: Instance, result: Value
) -> tuple[Guard, Returns]:
    """The runs on which `backward` asks for the saved tensors, and what it returns.

    It runs here and now, on copies and off the trace, so that nothing else that it does takes effect early.
    """
    name = "backward" if cls.find("backward") else "vjp"
    if cls.find(name) is None:
        return FALSE, []
    copied = {key: _copy(run, value) for key, value in context.attributes.items()}
    state = _ContextState([_copy(run, value) for value in context.state.saved])
    outputs = map(tensor_behind, result.values if isinstance(result, Seq) else [result])
    gradients = [Tensor(output.shape if output else ANY, run.here) for output in outputs]
    call = Call([Instance(_CONTEXT, run.pc, attributes=copied, state=state), *gradients])
    with _off_the_trace(run):
        run.modes.grad = FALSE
        backward = attributes.get_attribute(run, cls, name)
        nodes = own_nodes(backward.node) if isinstance(backward, Function) else ()
        exits = [node for node in nodes if isinstance(node, ast.Return)]
        run.returned.update(dict.fromkeys(exits, FALSE))
        returned = calls.call_value(run, backward, call)
    returns = [
        (guard, backward.definition.at(node), option)
        for node in exits
        for guard, option in options(returned, run.returned[node] & run.pc)
        if guard and isinstance(backward, Function)
    ]
    return run.settle(state.unpacked), returns


def _copy(run: Interpreter, value: Value) -> Value:
    """A copy of `value` that `backward` can change freely. Lists and objects become unknown."""

    def copy(option: Value) -> Value:
        if isinstance(option, Tensor):
            return Tensor(option.shape, option.site, option.grad, dtype=option.dtype, born=run.pc)
        if isinstance(option, Seq) and option.kind == "tuple" and option.gap is None:
            return Seq("tuple", [(guard, _copy(run, item)) for guard, item in option.items])
        if isinstance(option, Unknown):
            return Unknown(option.symbol, option.kind, option.offset)
        return option if isinstance(option, Const) else run.unknown()

    return run.each(value, copy)


@contextmanager
def _off_the_trace(run: Interpreter) -> Iterator[None]:
    flow, trace = run.flow(), run.trace
    outside = run.entry, run.watched, run.audit, run.backward_calls, trace.calls, trace.type_mixups
    run.entry, run.watched, run.audit, trace.calls = (
        Entry(run.here, guard=run.pc, may_differentiate=False),
        frozenset(),
        None,
        {},
    )
    try:
        yield
    finally:
        run.entry, run.watched, run.audit, run.backward_calls, trace.calls, trace.type_mixups = outside
        run.resume(flow)


FUNCTION.attributes["apply"] = Descriptor("classmethod", native("apply", _apply, arity=1, spreads=False))
