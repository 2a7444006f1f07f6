"""Which expressions are losses, because a backward starts from them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.domain.choices import tensor_behind
from gradsight.domain.events import Backward
from gradsight.domain.trace import Trace
from gradsight.domain.values import Function, Instance, Value
from gradsight.ide.hover_facts import is_loss, is_reached, observed_at, snapshots
from gradsight.syntax.files import Site, own_nodes

_LOSS_KEYWORDS = ("loss", "tensors", "tensor")  # of Accelerate and Lightning, of autograd, and of Fabric
# Methods whose result is still the same loss, only reduced, scaled or converted.
_PASSING_ON = frozenset("mean sum div mul neg float to squeeze".split())


def losses_beside(site: Site, traces: list[Trace]) -> list[ast.expr]:
    """The variables, attributes and items that go into a backward, in the function around `site`."""
    scope = site.scope
    is_step = isinstance(scope, ast.FunctionDef) and scope.name == "training_step"  # Lightning's hook
    starts: list[ast.expr] = []
    for node in own_nodes(scope):
        if isinstance(node, ast.Call):
            starts += _differentiated(site.at(node), traces)
        elif is_step and isinstance(node, ast.Return) and node.value:
            starts += [] if _is_no_tensor(node.value, traces) else [node.value]
    return [holder for start in starts for holder in _holders(start, traces)]


def _is_holder(node: ast.expr) -> bool:
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)


def _differentiated(call: Site, traces: list[Trace]) -> list[ast.expr]:
    """The loss of the call. Only the trace tells `out.backward(grad)` from `accelerator.backward(loss)`."""
    match call.node:
        case ast.Call(ast.Attribute(receiver, "backward" | "manual_backward"), arguments, keywords):
            given = [*arguments, *(keyword.value for keyword in keywords if keyword.arg in _LOSS_KEYWORDS)]
        case ast.Call(_, [first, *_]) if _runs_backward(call, traces):  # torch's function, under any name
            return [first]
        case _:
            return []
    values = [seen.value for seen in observed_at(traces, receiver)]
    if values and all(map(_has_other_backward, values)):
        return []
    if given and not _is_gradient(given[0], traces) and not any(map(tensor_behind, values)):
        return given[:1]
    return [] if values and all(isinstance(value, Instance) for value in values) else [receiver]


def _is_gradient(argument: ast.expr, traces: list[Trace]) -> bool:
    """Whether it looks like a gradient: a constant, or a tensor that is no loss and never required grad."""
    values = snapshots(observed_at(traces, argument))
    is_plain = not any(value.grad or value.loss or value.tensor.cut for value in values)
    return isinstance(argument, ast.Constant) or (bool(values) and is_plain)


def _has_other_backward(owner: Value) -> bool:
    """Whether the object's `backward` is unrelated to autograd, like a normalising flow's inverse."""
    if not isinstance(owner, Instance):
        return False
    member = owner.attributes.get("backward") or owner.cls.find("backward")
    if isinstance(member, Function):
        return not any(getattr(node, "attr", "") == "backward" for node in ast.walk(member.node))
    return isinstance(member, Instance)


def _runs_backward(call: Site, traces: list[Trace]) -> bool:
    events = (event for trace in traces for event in trace.all(Backward))
    return any(event.at.site == call and event.function == "autograd.backward" for event in events)


def _holders(node: ast.expr, traces: list[Trace]) -> Iterator[ast.expr]:
    if _is_holder(node):
        yield node
    for part in _parts(node, traces):
        yield from _holders(part, traces)


def _parts(node: ast.expr, traces: list[Trace]) -> list[ast.expr]:
    """What a loss is made of, without its weights and divisors."""
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub(), right) | ast.IfExp(_, left, right):
            return [part for part in (left, right) if not _is_no_tensor(part, traces)]
        case ast.BinOp(left, ast.Mult(), right):
            factors = [part for part in (left, right) if not _is_no_tensor(part, traces)]
            return [part for part in factors if is_loss(*snapshots(observed_at(traces, part)))] or factors
        case ast.BinOp(part, ast.Div()) | ast.UnaryOp(_, part):
            return [part]
        case ast.Call(ast.Attribute(_, "scale"), [part]):  # a gradient scaler
            return [part]
        case ast.Call(ast.Attribute(owner, name), arguments) if name in _PASSING_ON:
            is_function = arguments and not observed_at(traces, owner) and name in ("mean", "sum")
            return [arguments[0] if is_function else owner]
        case ast.List(parts) | ast.Tuple(parts):
            return parts
        case ast.Dict(keys, values):
            return [
                value for key, value in zip(keys, values, strict=True) if getattr(key, "value", 0) == "loss"
            ]
    return []


def _is_no_tensor(node: ast.expr, traces: list[Trace]) -> bool:
    is_plain = _is_holder(node) and is_reached(traces, node) and not snapshots(observed_at(traces, node))
    return is_plain or isinstance(node, ast.Constant)
