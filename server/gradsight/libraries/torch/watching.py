"""Following each tensor: its exact dtype, its proven shape and the range of its labels.

A watched analysis adds what only hover needs: the names of its axes, and where the code meets it.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import partial

from gradsight.domain import caveats, shapes
from gradsight.domain.applications import Application
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import FALSE, UNSURE, Guard
from gradsight.domain.shapes import Shape
from gradsight.domain.sightings import Sighting
from gradsight.domain.symbols import next_serial
from gradsight.domain.tape import refresh
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    MISSING,
    NO,
    Bound,
    Call,
    Choice,
    External,
    Function,
    Instance,
    Native,
    Seq,
    Unknown,
    Value,
    is_integer,
)
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import Handler
from gradsight.libraries.torch import axis_names, dtype_sources, dtypes, label_ranges, proven_shapes
from gradsight.libraries.torch.operands import Match, may_be_tensor
from gradsight.libraries.torch.rank_from_use import number_in
from gradsight.libraries.torch.shape_rules import REDUCTIONS, reduction_dim

_CHANGING = proven_shapes.RESIZING | proven_shapes.MOVING_AXES
_ASKING_DTYPE = frozenset({"is_floating_point", "is_complex"})
_CHECKPOINTS = frozenset(f"torch.utils.checkpoint.checkpoint{kind}" for kind in ("", "_sequential"))
_GIVE_DEVICES = (
    "torch.accelerator.current_accelerator",
    "torch.cuda.current_device",
    "torch.get_default_device",
)
_ONE_FOR_EACH = frozenset({"atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid"})
_SIZED = frozenset(
    f"{prefix}{name}"
    for prefix in ("torch.", "new_")
    for name in "zeros ones empty rand randn full arange randperm".split()
)
_MAKING = frozenset({*dtype_sources.COPIES, *dtype_sources.FACTORIES})
_ASKING = frozenset({"isinstance", "hasattr", "type", "torch.is_tensor"})
_FOLLOWED = _MAKING | _ASKING | _CHECKPOINTS | dtype_sources.MODULE_METHODS
_FOLLOWED |= {"torch.device", "torch.autograd.grad", "Buffer"}


def note_value(run: Interpreter, node: ast.AST, value: Value) -> None:
    """An expression of a watched file has this value, or a target is about to get it."""
    sightings = run.trace.sightings
    sightings.latest[node] = value
    if type(node) is ast.Call:
        if node.keywords or (type(node.func) is ast.Attribute and node.func.attr in _CHANGING):
            _note_changes(run, node)
        return
    if type(node) is ast.Name and type(node.ctx) is ast.Store:
        sightings.bindings[run.frame.scope, node.id] += 1
        if _is_integer_here(run, value):
            _note_size(run, node)
    elif type(node) is ast.Subscript and type(value) is Unknown and number_in(node.slice) is not None:
        sightings.numbered_items.add(value)
    if node in sightings.not_tensors:
        return
    for guard, option in options(value, run.pc) if type(value) is Choice else [(run.pc, value)]:
        if type(option) is Tensor or (type(option) is Unknown and may_be_tensor(option)):
            seen = _sighting(run, guard, option)
            sightings.by_node.setdefault(node, []).append(seen)
            holder = option.tensor or option if type(option) is Unknown else option
            sightings.by_value.setdefault((run.frame.scope, holder), []).append(seen)
        elif option is not MISSING:
            sightings.not_tensors.add(node)


def _is_integer_here(run: Interpreter, value: Value) -> bool:
    if type(value) is not Choice:
        return is_integer(value)
    return all(is_integer(option) or not guard & run.pc for guard, option in value.options)


def _note_changes(run: Interpreter, call: ast.Call) -> None:
    """Note the changes of shape that a call makes in place, as with `resize_` or `out=`."""
    sightings = run.trace.sightings
    changed = [(keyword.value, "out") for keyword in call.keywords if keyword.arg == "out"]
    if isinstance(call.func, ast.Attribute) and call.func.attr in _CHANGING:
        changed.append((call.func.value, call.func.attr))
    for node, how in changed:
        for _, owner in options(sightings.latest.get(node, MISSING)):
            if tensor := tensor_behind(owner):
                sightings.axis_names.pop(tensor, None)
                tensor.caveats |= 0 if how in proven_shapes.MOVING_AXES else caveats.RANK


def _sighting(run: Interpreter, guard: Guard, value: Tensor | Unknown) -> Sighting:
    sightings = run.trace.sightings
    tensor, unproven = (value, None) if isinstance(value, Tensor) else (value.tensor, value)
    seen = Sighting(run.entry, guard, value.shape, {}, "", UNSURE, sightings.caveats, unproven)
    if unproven is not None:
        seen.caveats |= sightings.caveats_on(unproven)
    for holder in (unproven, tensor):
        if holder is not None and holder in sightings.axis_names:
            for axis, name in axis_names.names_of(run, holder, guard).items():
                seen.names[axis] = name.text
    if tensor is not None:
        if tensor.base is not None:
            refresh(tensor)
        seen.shape, seen.dtype, seen.grad = tensor.shape, dtypes.dtype_of(run, tensor), tensor.grad
        seen.caveats |= tensor.caveats
    return seen


def _note_size(run: Interpreter, target: ast.Name) -> None:
    """After `b = x.size(0)`, also show the name `b` at earlier uses of `x`, such as its parameter."""
    scope = run.frame.scope
    for guard, owner, axis in axis_names.note_binding(run, target):
        met = run.trace.sightings.by_value.get((scope, owner), [])
        for seen in met[-1:] if target.id in scope.names else met:
            is_same = seen.shape == owner.shape or shapes.is_blank(seen.shape)
            if is_same and (seen.guard & run.alive).implies(guard):
                seen.shape, seen.names[axis] = owner.shape, target.id
                seen.caveats |= getattr(owner, "caveats", 0)


def note_results(run: Interpreter, name: str, found: Match, call: Call, results: list[Tensor]) -> None:
    """An operation of the table has run."""
    for index, result in enumerate(results):
        result.exact_dtype = dtypes.of_result(run, name, found, call, index)
        proven_shapes.note_result(run, name, found, call, result)
        _inherit(found.tensors, result)
        if found.tensors[0].extremes is not None:
            result.extremes = label_ranges.after(name, found.tensors[0], call)
        if not run.watched:
            continue
        axis_names.note_result(run, name, found, call, result)
        result.caveats |= _caveats(run, name, found, result, index)
        if name in REDUCTIONS and reduction_dim(name, call):
            _note_rank_guess(found.tensors[0], result)


def _caveats(run: Interpreter, name: str, found: Match, result: Tensor, index: int) -> int:
    """The caveats on a result for which `operations.json` does not tell all that torch does."""
    if name in _ONE_FOR_EACH:
        return caveats.DTYPE | caveats.GRAD
    if name == "MultiheadAttention" and index:
        return caveats.PRESENCE  # with `need_weights=False`
    if name == "polygamma" or (name == "linear" and shapes.rank(found.tensors[1].shape) == 1):
        return caveats.RANK
    if result.grad is not FALSE or result.dtype in ("int", "bool"):
        return 0
    # torch may still set requires_grad: on an operation with no derivative, or on a view under no_grad.
    runs = run.pc if found.facts.view else run.modes.grad & run.pc
    for tensor in found.tensors:
        if tensor.grad is not FALSE and tensor.grad & runs:
            return caveats.GRAD
    return 0


def note_part(run: Interpreter, source: Tensor, part: Tensor) -> None:
    """`part` holds elements of `source`, in another shape."""
    part.exact_dtype = dtypes.dtype_of(run, source)
    _inherit([source], part)


def note_index(
    run: Interpreter, source: Tensor, part: Tensor, index: list[Value], rule: Callable[[list[Shape]], Shape]
) -> None:
    """`rule` gives the shape of `part` from that of `source`."""
    if source.extremes is not None:
        part.extremes = label_ranges.of_part(source, index)
    if run.watched:
        axis_names.note_rule(run, [source], part, rule)
        run.trace.applications.add(Application("index", [source], part, rule=rule))
        _note_rank_guess(source, part)


def note_write(target: Tensor, operation: str) -> None:
    proven_shapes.note_write(target, operation)
    (target.storage.data_of or target).extremes = None


def _note_rank_guess(source: Tensor, result: Tensor) -> None:
    """Code that lists some axes is taken to list them all, which is likely and no more."""
    if shapes.rank(source.shape) is None and shapes.rank(result.shape) is not None:
        result.caveats |= caveats.RANK


def note_attribute(run: Interpreter, owner: Value, name: str, value: Value) -> None:
    if (tensor := tensor_behind(owner)) is None:
        return
    if name == "dtype":
        run.trace.sightings.dtype_values[value] = dtypes.dtype_of(run, tensor)
        if not isinstance(
            run.here.file.parents.get(run.here.node), ast.Call | ast.keyword | ast.FormattedValue
        ):
            tensor.caveats |= caveats.UNPROVEN_DTYPE
    elif name == "device":
        dtype_sources.note_device(run, value)
    elif name == "data" and isinstance(value, Tensor):
        note_part(run, tensor, value)
        value.proven_shape = tensor.proven_shape
        if run.watched:
            axis_names.carry(run, tensor, value)


def note_new_data(run: Interpreter, owner: Value, data: Value) -> None:
    """`owner.data = data`."""
    if (tensor := tensor_behind(owner)) is not None:
        run.trace.sightings.axis_names.pop(tensor, None)
        if not isinstance(data, Tensor) or data.exact_dtype != tensor.exact_dtype:
            tensor.exact_dtype = ""
        if not isinstance(data, Tensor) or data.proven != tensor.proven:
            tensor.proven_shape = shapes.ANY
        tensor.extremes = None


def note_unknown_call(run: Interpreter, callee: Value, call: Call, result: Value) -> None:
    dotted = callee.dotted if isinstance(callee, External) else ""
    owner, name = (
        (callee.owner, callee.name) if isinstance(callee, Unknown) else (None, dotted.rpartition(".")[2])
    )
    if dotted in _GIVE_DEVICES:
        dtype_sources.note_device(run, result)
    elif isinstance(owner, Instance) and name == "_apply":
        dtype_sources.cast_module(run, owner, "")
    elif (name in _ASKING_DTYPE or name.endswith("_")) and (tensor := tensor_behind(owner or call.get(0))):
        tensor.caveats |= caveats.UNPROVEN_DTYPE if name in _ASKING_DTYPE else 0
        note_write(tensor, name)
    # A function that is passed to unknown code may be called with anything.
    for value in call.values if run.watched else ():
        if isinstance(callback := value.function if isinstance(value, Bound) else value, Function):
            run.trace.sightings.unfollowed.add(callback.node)


def _inherit(inputs: list[Tensor], result: Tensor) -> None:
    for tensor in inputs:
        result.caveats |= tensor.caveats & caveats.INHERITED


def handler_of(native: Native) -> Handler:
    return partial(_follow, native) if native.name in _FOLLOWED else native.handler


def _follow(native: Native, run: Interpreter, call: Call) -> Value:
    name, sightings, first_new = native.name, run.trace.sightings, next_serial()
    if name in _CHECKPOINTS:
        return _checkpointed(native, run, call)
    result = native.handler(run, call)
    for _, first in options(call.args[0], run.pc) if call.args else ():
        if type(first) is Instance:
            if name in dtype_sources.MODULE_METHODS and (first.cls.opaque or first.cls.find(name)):
                dtype_sources.note_module_call(run, name, first, call, first_new)
        elif name in _ASKING and type(first) is Unknown and not first.kind:
            sightings.asked_about.add(first)
        elif type(first) is Tensor and _asks_for_dtype(name, call):
            first.caveats |= caveats.UNPROVEN_DTYPE
    if name == "torch.device":
        dtype_sources.note_device(run, result)
    elif name == "Buffer":
        sightings.buffers.add(result)
    elif name == "torch.autograd.grad" and isinstance(result, Seq):
        for gradient in filter(None, map(tensor_behind, result.values)):
            gradient.caveats |= caveats.PRESENCE if call.get(6, "allow_unused") else 0
            gradient.caveats |= caveats.GRAD if call.get(4, "create_graph") else 0
    elif name in _MAKING and isinstance(result, Tensor):
        _note_made(run, name, call, result, result.serial > first_new)
    return result


def _asks_for_dtype(name: str, call: Call) -> bool:
    """`x.type()`, or `isinstance(x, torch.LongTensor)`."""
    if name == "isinstance":
        kinds = call.args[-1].values if isinstance(call.args[-1], Seq) else call.args[-1:]
        return any(getattr(kind, "name", "") in dtype_sources.FACTORIES for kind in kinds)
    return name == "type" and len(call.values) == 1


def _checkpointed(native: Native, run: Interpreter, call: Call) -> Value:
    """A reentrant checkpoint runs its function twice, first without gradients, so add the GRAD caveat."""
    sightings = run.trace.sightings
    outside = sightings.caveats
    sightings.caveats |= 0 if call.get(None, "use_reentrant") is NO else caveats.GRAD
    try:
        return native.handler(run, call)
    finally:
        sightings.caveats = outside


def _note_made(run: Interpreter, name: str, call: Call, result: Tensor, is_new: bool) -> None:
    dtype = dtype_sources.of_call(run, name, call)
    dtype_sources.note_device(run, call.kwargs.get("device", MISSING))
    if is_new:
        result.exact_dtype = dtype
    elif dtype != dtypes.dtype_of(run, result):
        result.exact_dtype = ""  # the cast was modelled as a no-op, so this tensor has either dtype
    if result.grad and name in ("to", "type", "type_as") and dtype_sources.may_leave_floats(run, call):
        result.caveats |= caveats.GRAD
    if name in dtype_sources.COPIES and (source := tensor_behind(call.get(0))):
        _inherit([source], result)
        if is_new:
            proven_shapes.settle(result, source.proven)
            result.extremes = label_ranges.after(name, source, call)
        if run.watched:
            run.trace.applications.add(Application(name, [source], result))
            axis_names.carry(run, source, result)
    elif is_new and (source := tensor_behind(call.get(0))) and not name.startswith("new_"):
        _inherit([source], result)
        result.proven_shape = source.proven_shape
    elif is_new:
        result.extremes = label_ranges.made_by(name, call)
    if name in _SIZED and proven_shapes.may_pass_guesses(run):
        proven_shapes.settle(result, shapes.ANY)
    if name in _SIZED and run.watched:
        sizes = call.rest if name.startswith("new_") else call
        axis_names.note_sizes(run, name.removeprefix("torch."), result, sizes)
