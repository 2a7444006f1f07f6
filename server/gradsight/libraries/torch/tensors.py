"""The attributes, methods and operators of a tensor, and the functions of the same names."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

from gradsight.domain import shapes
from gradsight.domain.choices import boolean, join, tensor_behind
from gradsight.domain.events import Clear, GradientAccess, Read
from gradsight.domain.gradient_events import EmptyGradientRead, GradientAsked, GradientKept
from gradsight.domain.guards import FALSE, KNOWN, TRUE, UNSURE
from gradsight.domain.shapes import ANY
from gradsight.domain.symbols import next_serial
from gradsight.domain.tensors import Node, Snapshot, Storage, Tensor
from gradsight.domain.values import (
    NO,
    NONE,
    YES,
    Call,
    Const,
    External,
    Native,
    Unknown,
    Value,
    is_none,
    is_number,
)
from gradsight.interp.core import iteration, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries import settings
from gradsight.libraries.arrays import array
from gradsight.libraries.registry import function, native
from gradsight.libraries.torch import (
    backward,
    creation,
    grad_modes,
    indexing,
    lineages,
    rank_from_use,
    train_modes,
)
from gradsight.libraries.torch.facts import is_operation
from gradsight.libraries.torch.operands import as_tensor, is_tensor, may_be_tensor, tensor_or_any
from gradsight.libraries.torch.operations import apply, cut_of, write
from gradsight.libraries.torch.sizes import from_size

TensorMethod = Callable[[Interpreter, Tensor, Call], Value]

_OPERATORS = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "pos": "positive",
}


def operation_of(operator_name: str) -> str:
    return _OPERATORS.get(operator_name, operator_name)


def operator(run: Interpreter, name: str, operands: list[Value], in_place: bool) -> Value | None:
    if Tensor not in map(type, operands):
        if not any(map(_has_tensor, operands)) or settings.are_plain(operands):
            return None
    if not all(map(_is_operand, operands)):
        return None
    name = operation_of(name)
    train_modes.note_comparison(run, name, operands)
    if is_number(operands[0]) and name not in ("add", "sub", "mul", "div", "pow"):
        name, operands = operators.MIRRORED.get(name, name), operands[::-1]
    if in_place and is_tensor(operands[0]) and is_operation(f"{name}_"):
        return apply(run, f"{name}_", Call(operands))
    result = apply(run, name, Call(operands), shape=settings.weighted_shape(name, operands))
    is_unseen = isinstance(operands[0], Unknown) and operands[0].kind in ("", "broken")
    if in_place and is_unseen and not run.modes.grad & run.pc:
        return Unknown(run.unknown_here().symbol)  # `w -= lr * w.grad` may leave a weight that requires grad
    return result if any(map(is_tensor, operands)) else in_doubt(run, result)


def _has_tensor(value: Value) -> bool:
    return type(value) is Unknown and (value.kind == "tensor" or value.tensor is not None)


def _is_operand(value: Value) -> bool:
    return may_be_tensor(value) or is_number(value) or (isinstance(value, Unknown) and value.kind == "array")


def in_doubt(run: Interpreter, result: Value) -> Value:
    """The result of treating something as a tensor that may not be one."""
    if not isinstance(result, Tensor):
        return result
    return Unknown(run.unknown_here().symbol, tensor=result, made_at=run.here)


def read(run: Interpreter, tensor: Tensor, how: str) -> Value:
    """Turn a tensor into a Python or numpy value."""
    run.emit(
        Read(
            run.moment(run.modes.grad if how == "numpy" else TRUE),
            how,
            Snapshot.of(tensor),
            run.try_depth > 0,
        )
    )
    tensor.symbol = tensor.symbol or run.unknown_here().symbol
    if how == "bool":
        return boolean(tensor.symbol.is_truthy())
    kind = {"float": "float", "int": "int"}.get(how, "int" if tensor.dtype == "int" else "float")
    result = array(run, tensor.shape) if how == "numpy" else Unknown(tensor.symbol, kind)
    result.cut, result.made_at = cut_of(run, how, [tensor]), run.here
    lineages.note_read(run, result, how, tensor)
    return result


def _numel(run: Interpreter, tensor: Tensor, call: Call) -> Value:
    size = shapes.product(tensor.shape)
    count = from_size(run, size)
    if isinstance(count, Const | Unknown):
        count.counts_elements = True
    if isinstance(count, Unknown) and size is shapes.Batch.SIZE:
        count.least = 2
    return count


def _to_list(run: Interpreter, tensor: Tensor, call: Call) -> Value:
    if not tensor.shape:
        return run.unknown_here("float")
    if shapes.rank(tensor.shape) != 1:
        return Unknown(run.unknown_here().symbol, shape=tensor.shape, is_data=True)
    return iteration.samples(lambda _: run.unknown("float"), from_size(run, tensor.shape[0]))


def _requires_grad(run: Interpreter, tensor: Tensor, call: Call) -> Value:
    _set_requires_grad(run, tensor, call.get(0, "requires_grad") or YES)
    return tensor


def _set_requires_grad(run: Interpreter, tensor: Tensor, flag: Value) -> None:
    wanted = operators.truth(run, flag)
    if wanted and not tensor.is_parameter and not tensor.grad & run.pc & KNOWN:
        train_modes.emit_outside_modules(run, GradientAsked(run.moment(), tensor, next_serial()))
    creation.set_requires_grad(run, tensor, wanted)


def _retain_grad(run: Interpreter, tensor: Tensor, call: Call) -> Value:
    run.emit(GradientKept(run.moment(), tensor))
    return NONE


def _detach_in_place(run: Interpreter, tensor: Tensor, call: Call) -> Value:
    tensor.cut = cut_of(run, "detach_", [tensor])
    if run.watched:
        tensor.lineage = lineages.of_operation(run, "detach_", [(TRUE, tensor)], ~run.pc)
    if run.covers(tensor.born):
        tensor.grad, tensor.node, tensor.base = FALSE, None, None
    else:
        tensor.grad &= ~run.pc
    return tensor


def _where(run: Interpreter, tensor: Tensor, call: Call) -> Value:
    return apply(run, "where", call.with_args(*call.args[:1], tensor, *call.args[1:]))


@function("torch.where")
def _where_or_indices(run: Interpreter, call: Call) -> Value:
    if len(call.values) > 1 or call.more_args or call.more_kwargs:
        as_tensor(run, call.get(0))
        return apply(run, "where", call)
    axes = rank_from_use.rank_of(run, tensor_or_any(run, call.get(0, "condition")))
    return iteration.samples(
        lambda _: Tensor((shapes.Batch.MASKED,), run.here, dtype="int", born=run.pc), axes
    )


def _type(run: Interpreter, tensor: Tensor, call: Call) -> Value:
    if not call.values:
        return run.unknown_here("str")
    like = tensor_behind(call.get(0))
    return creation.copy(run, tensor, like.dtype if like else creation.dtype_of(call.get(0, "dtype")))


_METHODS: dict[str, TensorMethod] = {
    "size": rank_from_use.size_of,
    "numel": _numel,
    "nelement": _numel,
    "dim": lambda run, tensor, call: rank_from_use.rank_of(run, tensor),
    "ndimension": lambda run, tensor, call: rank_from_use.rank_of(run, tensor),
    "item": lambda run, tensor, call: read(run, tensor, "item"),
    "numpy": lambda run, tensor, call: array(run) if call.values else read(run, tensor, "numpy"),
    "tolist": _to_list,
    "detach": lambda run, tensor, call: creation.detach(run, tensor),
    "detach_": _detach_in_place,
    "clone": lambda run, tensor, call: creation.clone(run, tensor),
    "requires_grad_": _requires_grad,
    "cpu": lambda run, tensor, call: creation.move(run, tensor, "cpu"),
    "cuda": lambda run, tensor, call: creation.move(run, tensor, "model"),
    "to": lambda run, tensor, call: creation.to(run, call.with_args(tensor, *call.args)),
    "type": _type,
    "type_as": _type,
    "where": _where,
    "backward": lambda run, tensor, call: backward.tensor_backward(run, tensor, call),
    "retain_grad": _retain_grad,
    "share_memory_": lambda run, tensor, call: tensor,
    "pin_memory": lambda run, tensor, call: creation.clone(run, tensor),
}
for _name in ("float", "double", "half", "bfloat16", "long", "int", "short", "bool", "byte"):
    _METHODS[_name] = partial(lambda name, run, tensor, call: creation.cast(run, tensor, name), _name)
for _name in ("chunk", "split", "unbind"):
    _METHODS[_name] = partial(lambda name, run, tensor, call: indexing.split(run, name, tensor, call), _name)


def _on_first(method: TensorMethod, run: Interpreter, call: Call) -> Value:
    return method(run, tensor_or_any(run, call.args[0]), call.rest)


for _name in ("chunk", "split", "unbind", "numel"):
    function(f"torch.{_name}", arity=1)(partial(_on_first, _METHODS[_name]))


@cache
def method_named(name: str) -> Native | None:
    """The method, unbound."""
    if name in _METHODS:
        return native(name, partial(_on_first, _METHODS[name]), arity=1)
    if name.startswith("new"):
        return native(name, partial(creation.new_like, name), arity=1)
    return operation_named(name)


@cache
def operation_named(name: str) -> Native | None:
    def call_operation(run: Interpreter, call: Call) -> Value:
        if may_be_tensor(call.get(0)) and name not in (
            "cat",
            "stack",
            "concat",
            "concatenate",
            "pow",
            "einsum",
        ):
            as_tensor(run, call.args[0])
        train_modes.note_comparison(run, name, call.args)
        return apply(run, name, call)

    return native(name, call_operation) if is_operation(name) else None


def attribute(run: Interpreter, value: Value, name: str) -> Value | None:
    """A data attribute of a tensor. None for a method."""
    if name not in _PROPERTIES:
        return None
    return _PROPERTIES[name](
        run, tensor_or_any(run, value) if name not in _METADATA else _quietly(run, value)
    )


def _quietly(run: Interpreter, value: Value) -> Tensor:
    return tensor_behind(value) or tensor_or_any(run, value)


def _gradient(run: Interpreter, tensor: Tensor) -> Value:
    if tensor.gradient is None:
        storage = Storage(gradient_of=tensor)
        tensor.gradient = Tensor(tensor.shape, run.here, UNSURE, storage=storage, dtype=tensor.dtype)
        tensor.gradient.node = Node(run.here, [])
    if (empty := ~tensor.has_gradient) & run.pc & ~UNSURE and not run.try_depth:
        run.emit(EmptyGradientRead(run.moment(), Snapshot.of(tensor), empty))
    run.emit(GradientAccess(run.moment(), tensor, changes=False))
    has = tensor.has_gradient | UNSURE
    return join([(has, tensor.gradient), (~has, NONE)])


_METADATA = {"shape", "ndim", "dtype", "device", "requires_grad", "grad", "_grad", "grad_fn", "is_leaf"}
_PROPERTIES: dict[str, Callable[[Interpreter, Tensor], Value]] = {
    "shape": rank_from_use.shape_of,
    "ndim": rank_from_use.rank_of,
    "data": lambda run, tensor: creation.detach(run, tensor, "data"),
    "grad": _gradient,
    "_grad": _gradient,
    "requires_grad": lambda run, tensor: boolean(run.settle(tensor.grad)),
    "grad_fn": lambda run, t: NONE if t.is_leaf else join([(t.grad, run.unknown("object")), (~t.grad, NONE)]),
    "device": lambda run, tensor: Const("cpu") if tensor.device == "cpu" else run.unknown_here("object"),
    "dtype": lambda run, tensor: (
        External("torch.float32") if tensor.dtype == "float" else run.unknown_here("object")
    ),
    "is_leaf": lambda run, tensor: run.unknown_here(),
    "is_cuda": lambda run, tensor: run.unknown_here(),
    "T": lambda run, tensor: apply(run, "T", Call([tensor])),
    "mT": lambda run, tensor: apply(run, "mT", Call([tensor])),
}


def set_attribute(run: Interpreter, tensor: Tensor, name: str, new: Value) -> None:
    if name == "requires_grad":
        _set_requires_grad(run, tensor, new)
    elif name == "volatile":
        grad_modes.note_volatile(run, new)
    elif name in ("grad", "_grad") and is_none(new):
        tensor.has_gradient &= ~run.pc
        run.emit(Clear(run.moment(), tensor, {tensor: run.pc}))
    elif name in ("grad", "_grad"):
        tensor.has_gradient |= run.pc
        run.emit(GradientAccess(run.moment(), tensor, changes=True))
    elif name == "data":
        source = tensor_behind(new)
        if tensor.has_gradient:
            run.trace.weights.updated.add(tensor)
        if run.watched:
            lineages.note_update(run, tensor, source.lineage if source else None)
        if source is None or source.shape != tensor.shape:
            tensor.shape = shapes.common(tensor.shape, source.shape) if source else ANY
        if (leaf := tensor.storage.gradient_of) is not None:
            run.emit(GradientAccess(run.moment(), leaf, changes=True))


@function("torch.is_tensor", arity=1)
def _is_tensor(run: Interpreter, call: Call) -> Value:
    value = call.args[0]
    if isinstance(value, Unknown) and not value.kind:
        return boolean(value.symbol.child("is_tensor").is_truthy())
    return YES if is_tensor(value) else NO


def initialise(run: Interpreter, call: Call) -> Value:
    """The functions of torch.nn.init, which write under no_grad."""
    if (tensor := as_tensor(run, call.get(0, "tensor"))) is None:
        return run.unknown_here()
    mode, run.modes.grad = run.modes.grad, FALSE
    write(run, tensor, "init")
    run.modes.grad = mode
    return tensor
