"""Applying an operation from `operations.json`: its result, its graph node, and what it writes."""

from __future__ import annotations

from functools import reduce
from operator import attrgetter

from gradsight.domain import shapes
from gradsight.domain.events import Clear, ForbiddenWrite, GradientAccess, NotTaken, Step, Use, Write
from gradsight.domain.guards import ASSUMED, FALSE, KNOWN, TRUE, UNSURE, Guard
from gradsight.domain.lineage import Lineage
from gradsight.domain.mode_events import Comparison
from gradsight.domain.shapes import ANY, ANY_BATCH, Shape
from gradsight.domain.tape import edges_to, formula_of, refresh, runs_along, save
from gradsight.domain.tensors import Cut, Edge, Node, Tensor
from gradsight.domain.values import Call, External, Unknown, Value, constant, is_none
from gradsight.interp.builtins import containers
from gradsight.interp.core import calls
from gradsight.interp.state import Interpreter
from gradsight.libraries.records import named_tuple_class
from gradsight.libraries.torch import (
    formulas,
    lineages,
    meaning,
    proven_shapes,
    rank_from_use,
    replacements,
    watching,
)
from gradsight.libraries.torch.operands import Match, as_tensor, match
from gradsight.libraries.torch.shape_rules import RULES
from gradsight.syntax.files import Site

_VALUES_AND_INDICES = named_tuple_class("torch.return_types", ("values", "indices"))
# These work on a copy of an input that is cast by autocast, or that is not contiguous.
_MATRIX_PRODUCTS = frozenset(
    (
        "linear matmul mm bmm addmm baddbmm einsum prelu scaled_dot_product_attention group_norm LSTM "
        "GRU RNN LSTMCell GRUCell RNNCell MultiheadAttention TransformerEncoderLayer "
        "TransformerDecoderLayer"
    ).split()
)
_COPY_IF_NEEDED = frozenset({"reshape", "reshape_as", "flatten", "ravel", "contiguous"})
_KEEP_LAYOUT = _COPY_IF_NEEDED | {"view", "view_as", "squeeze", "unsqueeze", "unflatten"}
_KEEP_SCALARS = frozenset({"transpose", "swapaxes", "swapdims", "topk", "index_select", "movedim"})
_RESHAPING = frozenset({"squeeze", "unsqueeze", "transpose", "t"})
_MOVE_AXES = frozenset({"transpose", "swapaxes", "swapdims", "permute", "movedim", "t", "T", "mT"})
_RESULT_PER_INPUT = frozenset({"broadcast_tensors", "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d"})
_FRESH_LAYOUT = frozenset({"linear", "matmul", "mm", "bmm", "cat", "stack", "softmax", "log_softmax"})
_is_contiguous = attrgetter("contiguous")
# An operation on masks gives a mask, as `a * b` does. These give integers: the first always, and the second
# if a number is among the operands.
_COUNTING = frozenset("sum nansum prod cumsum cumprod square trace".split())
_PROMOTING = frozenset(
    (
        "add sub subtract rsub mul multiply pow floor_divide remainder fmod clamp clamp_min clamp_max clip "
        "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
    ).split()
)


def apply(
    run: Interpreter, name: str, call: Call, switch: Site | None = None, shape: Shape | None = None
) -> Value:
    """Run the operation `name`, as spelled in the table. No argument may be a Choice."""
    if "out" in call.kwargs and not is_none(out := call.kwargs["out"]):
        result = apply(run, name, Call(call.args, {k: v for k, v in call.kwargs.items() if k != "out"}))
        target = as_tensor(run, out)
        if target is not None:
            write(run, target, "out=")
            target.shape = shapes.common(target.shape, getattr(result, "shape", ANY))  # torch resizes it
            if run.watched:
                lineages.note_write(run, target, getattr(result, "lineage", None))
        return out if target and out else result
    found = match(run, name, call)
    if found is None or not found.slots:
        return run.library.call_unknown(run, External(f"torch.{name}"), call)
    short = name.rpartition(".")[2]
    if short.endswith("_"):
        return _in_place(run, short, found, call, switch)
    first = found.tensors[0]
    if (short == "contiguous" and first.contiguous) or (short == "flatten" and shapes.rank(first.shape) == 1):
        return call.args[0] if call.args else first  # the tensor itself, not a view
    results = make_results(run, short, found, call, [shape] if shape is not None else None)
    if short == "contiguous" and first.grad and not results[0].grad:  # it may still be the tensor itself
        results[0].grad, results[0].node = first.grad & UNSURE, Node(run.here, [])
    if run.audit is not None:
        replacements.note_operation(run, short, found.tensors)
    if len(results) == 2 and found.facts.outputs[1] == "int":
        return calls.instantiate(run, _VALUES_AND_INDICES, Call(list(results)))
    return results[0] if len(results) == 1 else containers.new_list(run, list(results), "tuple")


def _result_shape(run: Interpreter, name: str, found: Match, call: Call) -> Shape:
    inputs = rank_from_use.operand_shapes(run, name, found.tensors, call)
    if not inputs[0] and name in _KEEP_SCALARS:
        return shapes.SCALAR
    if name in RULES:
        shape = shapes.tidy(RULES[name](inputs, call))
    else:
        shape = reduce(shapes.broadcast, inputs) if found.facts.broadcasts else ANY
    if name in _MOVE_AXES and (1 in inputs[0] or shapes.Batch.LONE in inputs[0]):
        return shapes.from_lone(shape)  # the axis of size one may now come first
    return rank_from_use.computed_from(shape, found.tensors)


def make_results(
    run: Interpreter, name: str, found: Match, call: Call, result_shapes: list[Shape] | None = None
) -> list[Tensor]:
    facts, inputs = found.facts, found.tensors
    first = inputs[0]
    result_shapes = result_shapes or [_result_shape(run, name, found, call)] * len(facts.outputs)
    node = _node(run, name, found, call, run.modes.grad)
    grad = run.settle(runs_along(node.edges)) if node else FALSE
    is_view = facts.view == "must" or (
        name in _COPY_IF_NEEDED and (first.contiguous or shapes.is_single(first.shape))
    )
    results = []
    for index, shape in enumerate(result_shapes):
        result = Tensor(shape, run.here, device=first.device, born=run.pc)
        result.dtype = _dtype(run, name, facts.output(index), inputs, call)
        if grad is not FALSE and result.dtype not in ("int", "bool"):
            result.grad, result.node = grad, node
        else:
            result.cut = cut_of(run, name, inputs, call.args)
        if is_view and index == 0:
            make_view(run, result, first)
            result.contiguous = first.contiguous and name in _KEEP_LAYOUT
        else:
            if facts.view or "dropout" in name or (name == "einsum" and len(inputs) == 1):
                result.storage.perhaps_same_as = first.storage  # torch may return the input or a view of it
            result.contiguous = (
                name in _FRESH_LAYOUT or name in _COPY_IF_NEEDED or all(map(_is_contiguous, inputs))
            )
        result.is_answer = shape == ANY_BATCH and any(tensor.is_answer for tensor in inputs)
        if run.watched:
            result.lineage = _lineage(run, name, found, call, result.grad if result.node is node else FALSE)
            if name in _RESULT_PER_INPUT and len(inputs) > 1:
                lineages.note_doubt(result, f"The results of `{name}` are not told apart")
        results.append(result)
    if node and facts.saved_results:
        _save_results(run, node, name, found, results, run.modes.grad)
    if run.audit is not None:
        replacements.note_results(run, name, found, call, results)
    watching.note_results(run, name, found, call, results)
    formulas.note(run, results[0], name, formulas.of_call(call))
    meaning.derive(run, name, found, call, results[0])
    return results


def _lineage(run: Interpreter, name: str, found: Match, call: Call, flows: Guard) -> Lineage | None:
    used = found.operands[:1] if name.endswith("_as") else found.operands  # the other gives only its shape
    return lineages.of_operation(run, name, used, flows, call.args)


def make_view(run: Interpreter, view: Tensor, source: Tensor) -> None:
    view.storage, view.seen_version, view.split_by = (
        source.storage,
        len(source.storage.writes),
        source.split_by,
    )
    view.piece = source.piece
    if run.settle(run.modes.grad) is not FALSE:
        view.base = source.base or source
    elif source.grad & run.pc & ~UNSURE:
        # It still requires grad, though none flows back through it.
        view.base, view.split_by = source.base or source, "no_grad"
        view.grad, view.node = source.grad & (ASSUMED | UNSURE), Node(run.here, [])


def _dtype(run: Interpreter, name: str, kind: str, inputs: list[Tensor], call: Call) -> str:
    if kind in ("int", "bool"):
        return kind
    types = set()
    for tensor in inputs:
        if tensor.dtype in ("", "other float"):
            return ""
        types.add(tensor.dtype)
    if "dtype" in call.kwargs or (run.modes.autocast is not FALSE and run.modes.autocast & run.pc):
        return ""
    if kind == "float" or "float" in types or any(isinstance(constant(value), float) for value in call.args):
        return "float"
    if any(isinstance(value, Unknown) for value in call.args) or name in ("div", "where"):
        return ""
    has_integer = any(type(constant(value)) is int for value in call.values)
    return "int" if "int" in types or name in _COUNTING or (has_integer and name in _PROMOTING) else "bool"


def derived(run: Interpreter, shape: Shape, inputs: list[Tensor], name: str, holds: Guard = FALSE) -> Tensor:
    """A new tensor that depends on `inputs`, for what has no row in the table."""
    edges: list[Edge] = []
    for tensor in inputs:
        _check_base_unchanged(run, tensor)
        edges += edges_to(tensor, run.modes.grad)
    result = Tensor(shape, run.here, run.settle(runs_along(edges)), born=run.pc)
    if result.grad is not FALSE:
        result.node = Node(run.here, edges, holds=result.grad & holds)
    else:
        result.cut = cut_of(run, name, inputs)
    formulas.note(run, result, name, formulas.arguments(inputs))
    if not proven_shapes.are_plain(inputs):
        result.proven_shape = ANY
    return lineages.note(run, result, name, *inputs)


def cut_of(run: Interpreter, name: str, inputs: list[Tensor], args: list[Value] | None = None) -> Cut | None:
    """Why a result has no gradient, if any of its inputs ever had one."""
    for tensor in inputs:
        if tensor.grad not in (FALSE, UNSURE) and tensor.grad & run.pc & ~UNSURE:
            if run.settle(run.modes.grad) is FALSE:
                return Cut("no_grad", run.modes.grad_switched_at or run.here)
            return Cut(name, run.here, shapes.is_single(tensor.shape))
    for tensor in inputs:
        if tensor.cut:
            return tensor.cut
    for value in args or ():
        if type(value) is Unknown and value.cut:
            return value.cut
    return None


def _check_base_unchanged(run: Interpreter, view: Tensor) -> None:
    """A view that torch cannot give a new history must not enter the graph once its base was written."""
    if view.split_by and view.base is not None:
        for write in view.storage.writes[view.seen_version : view.seen_version + 1]:
            fault = write.at.guard & run.pc & run.modes.grad & view.base.grad
            # No finding if the base is only assumed to require grad: such a buffer nearly always holds data.
            if fault & KNOWN or fault & view.grad:
                at = write.at._replace(context=write.at.context & run.pc)
                run.emit(ForbiddenWrite(at, fault, write, view, None, run.here))


def _requires_grad(found: Match, slot: str) -> Guard:
    total = FALSE
    for there, tensor in found.slots.get(slot, ()):
        total |= there & tensor.grad
    return total


def _node(run: Interpreter, name: str, found: Match, call: Call, mode: Guard) -> Node | None:
    edges: list[Edge] = []
    flowing: dict[str, Guard] = {}  # by slot
    holds = FALSE
    for slot, _, frees, _ in found.facts.flows:
        into: list[Edge] = []
        for there, tensor in found.slots.get(slot, ()):
            _check_base_unchanged(run, tensor)
            into += edges_to(tensor, mode if there is TRUE else mode & there)
        if into:
            edges += into
            flowing[slot] = runs_along(into)
            if frees:
                holds |= flowing[slot]
    for tensor in found.strays:
        edges += edges_to(tensor, mode & UNSURE)
    if not edges:
        return None
    node = Node(run.here, edges, holds=holds)
    if found.facts.saved_inputs:
        _save_inputs(run, node, name, found, call, flowing)
    return node


def _save_inputs(
    run: Interpreter, node: Node, name: str, found: Match, call: Call, flowing: dict[str, Guard]
) -> None:
    saving = run.saving
    saves_inputs = FALSE if _saves_copies(name, found, call) else saving
    if run.modes.autocast is not FALSE and (name in _MATRIX_PRODUCTS or name.startswith("conv")):
        saves_inputs &= ~run.modes.autocast
    for slot, surely_for, perhaps_for in found.facts.saved_inputs:
        if (perhaps := _flowing_into(perhaps_for, flowing)) is FALSE:
            continue
        needed = perhaps if surely_for == perhaps_for else _flowing_into(surely_for, flowing)
        for there, tensor in found.slots.get(slot, ()):
            is_plain = tensor.contiguous or name not in _MATRIX_PRODUCTS or _is_matrix(tensor)
            sure = needed & there & saves_inputs if is_plain else FALSE
            guard = perhaps & there & saving if sure is FALSE else sure
            save(node, tensor, guard, name, False, run.positions_of(tensor), sure is not FALSE)


def _flowing_into(slots: tuple[str, ...], flowing: dict[str, Guard]) -> Guard:
    total = FALSE
    for slot in slots:
        if slot in flowing and flowing[slot] is not total:
            total |= flowing[slot]
    return total


def _is_matrix(tensor: Tensor) -> bool:
    """Whether a product uses it without a copy: it is a matrix or a vector, or is not a view."""
    return tensor.base is None or shapes.rank(tensor.shape) in (1, 2)


def _saves_copies(name: str, found: Match, call: Call) -> bool:
    """Whether torch takes a special path for this call, to which the measured saves do not apply."""
    if call.kwargs and not is_none(call.get(None, "rounding_mode", "dtype")):
        return True
    if name.startswith("conv"):
        return bool(constant(call.get(4, "padding")) == "same")
    if name == "matmul" and len(found.tensors) == 2:
        left, right = (tensor.shape for tensor in found.tensors)
        return len(right) > 2 and left[:-2] != right[:-2]
    if name in ("norm", "vector_norm"):
        return constant(call.get(1, "p", "ord"), 2) in (0, "nuc")
    return name == "pow" and constant(call.get(1, "exponent"), 1) == 0


def _save_results(
    run: Interpreter, node: Node, name: str, found: Match, results: list[Tensor], mode: Guard
) -> None:
    for result, need in zip(results, found.facts.saved_results, strict=False):
        needed = FALSE
        for slot in need.surely_for:
            needed |= mode & _requires_grad(found, slot)
        if needed:
            save(node, result, needed & run.saving, name, is_result=True)


def _in_place(run: Interpreter, name: str, found: Match, call: Call, switch: Site | None) -> Value:
    target = found.tensors[0]
    pure = name.removesuffix("_")
    outcome = Tensor(RULES[pure]([target.shape], call) if pure in _RESHAPING else target.shape, run.here)
    mode = run.modes.grad & run.pc
    node = _node(run, name, found, call, mode)
    changes_type = target.dtype != "other float" and any(t.dtype == "other float" for t in found.tensors)
    written = _lineage(run, name, found, call, run.modes.grad) if run.watched else None
    before, given = formula_of(target), formulas.of_call(call)
    if write(run, target, name, node, switch, changes_type) and node:
        _save_results(run, node, name, found, [target], mode)
    if run.watched:
        lineages.note_write(run, target, written)
    if target.storage.gradient_of is None:
        meaning.derive_in_place(run, pure, found, call, outcome)
        formulas.note_write(run, target, before, pure, given)
    return call.args[0] if call.args else target


def _note_descent(run: Interpreter, leaf: Tensor) -> None:
    """A statement that reads a leaf's gradient and writes to the leaf is a hand-written optimizer step."""
    if not leaf.has_gradient:
        return
    run.trace.weights.updated.add(leaf)
    events = reversed(run.entry.events)
    last = next((event for event in events if not isinstance(event, Use | NotTaken | Comparison)), None)
    if (
        isinstance(last, GradientAccess)
        and last.leaf is leaf
        and last.at.site.statement is run.here.statement
    ):
        run.emit(Step(last.at, leaf, {leaf: run.pc}))


def write(
    run: Interpreter,
    target: Tensor,
    operation: str,
    node: Node | None = None,
    switch: Site | None = None,
    changes_type: bool = False,
) -> bool:
    """Change `target`'s memory, with `node` as its new history. False if torch refuses to."""
    event = Write(run.moment(), operation, switch, changes_type)
    watching.note_write(target, operation)
    if (leaf := target.storage.gradient_of) is not None:
        if operation in ("zero_", "fill_"):
            run.emit(Clear(event.at, leaf, {leaf: run.pc}))
        else:
            run.emit(GradientAccess(event.at, leaf, changes=True))
    base = target.base or target
    tracked = runs_along(node.edges) if node else run.modes.grad & run.pc & target.grad
    culprit = base if base.is_leaf and base.grad & run.pc else None
    refused = run.pc & run.modes.grad & base.grad if culprit else tracked if target.split_by else FALSE
    if not culprit and not target.grad & run.pc and not refused & KNOWN:
        refused = FALSE  # filling a buffer's rows: the values are nearly always plain data
    if refused:
        run.emit(ForbiddenWrite(event.at, refused, event, target, culprit))
        if run.pc.implies(refused):
            return False
        event.at = event.at._replace(guard=run.pc & ~refused)
    _note_descent(run, target.storage.data_of or base)
    run.emit(event)
    if node is not None and culprit is None:
        # On the runs that skip this write, and through the rest of a base, gradient flows as before.
        node.edges += edges_to(base, TRUE)
        base.node = node
        base.grad |= tracked
        base.cut = None if base.grad else base.cut
    target.storage.writes.append(event)
    for alias in filter(None, (target, base, base.detached_from)):
        alias.formula = None
    refresh(target)
    return True
