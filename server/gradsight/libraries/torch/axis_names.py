"""The names that the code gives to axes, for hover. No finding rests on them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import partial, reduce

from gradsight.domain import shapes
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import TRUE, Guard
from gradsight.domain.shapes import Dim, Shape
from gradsight.domain.sightings import AxisName, AxisNames
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import MISSING, Call, Seq, Unknown, Value, integer
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch.operands import Match
from gradsight.libraries.torch.rank_from_use import number_in
from gradsight.libraries.torch.shape_rules import RULES
from gradsight.syntax import navigation

_TAKE_SIZES = frozenset({"view", "reshape", "expand", "broadcast_to"})


def names_of(run: Interpreter, value: Value, runs: Guard) -> AxisNames:
    """The axis names that still hold here: given in this scope, on these runs, and not reassigned since."""
    sightings, current = run.trace.sightings, {}
    for axis, name in sightings.axis_names[value].items() if value in sightings.axis_names else ():
        text, scope, binding, given_on = name
        if scope is run.frame.scope and (binding is None or binding == sightings.bindings[scope, text]):
            if given_on is TRUE:
                current[axis] = name
            elif given_on is runs or runs.implies(given_on):
                current[axis] = AxisName(text, scope, binding)
    return current


def _variable(run: Interpreter, name: ast.Name, runs: Guard = TRUE) -> AxisName:
    scope = run.frame.scope
    return AxisName(name.id, scope, run.trace.sightings.bindings[scope, name.id], runs)


def give(run: Interpreter, value: Value, names: AxisNames) -> None:
    if names:
        known = run.trace.sightings.axis_names
        known[value] = {**known.get(value, {}), **names}


def carry(run: Interpreter, source: Value, copy: Value) -> None:
    if copy is not source:
        give(run, copy, names_of(run, source, run.pc))


def _axis_read(size: ast.expr) -> tuple[ast.expr, int] | None:
    """The tensor and axis of `x.size(0)`, `x.shape[0]` or `len(x)`."""
    match size:
        case ast.Call(ast.Attribute(owner, "size"), [axis], []) | ast.Call(
            ast.Attribute(owner, "size"), [], [ast.keyword("dim", axis)]
        ):
            return None if (number := number_in(axis)) is None else (owner, number)
        case ast.Subscript(whole, axis) if (shaped := _shape_read(whole)) is not None:
            return None if (number := number_in(axis)) is None else (shaped, number)
        case ast.Call(ast.Name("len"), [owner], []):
            return owner, 0
    return None


def _shape_read(node: ast.expr) -> ast.expr | None:
    match node:
        case ast.Attribute(owner, "shape") | ast.Call(ast.Attribute(owner, "size"), [], []):
            return owner
    return None


def _axis_unpacked(target: ast.Name, items: list[ast.expr], sizes: ast.expr) -> tuple[ast.expr, int] | None:
    """The tensor and axis that `target` gets in `b, c, h, w = x.shape` or `h, w = x.shape[-2:]`."""
    at = items.index(target)
    if any(isinstance(item, ast.Starred) for item in items[:at]):
        at -= len(items)
    if isinstance(sizes, ast.Tuple):
        is_plain = not any(isinstance(item, ast.Starred) for item in sizes.elts)
        return _axis_read(sizes.elts[at]) if is_plain and -len(sizes.elts) <= at < len(sizes.elts) else None
    if (owner := _shape_read(sizes)) is not None:
        return owner, at
    match sizes:
        case ast.Subscript(whole, ast.Slice(lower, upper, None)) if (owner := _shape_read(whole)) is not None:
            end = lower if at >= 0 else upper
            offset = 0 if end is None else number_in(end)
            # A slice may ask for more axes than there are, so count only from the bound next to the item.
            if offset is not None and (at >= 0 or offset <= 0):
                return owner, offset + at
    return None


def note_binding(run: Interpreter, target: ast.Name) -> Iterator[tuple[Guard, Tensor | Unknown, int]]:
    """If the variable gets an axis's size, as in `b = x.size(0)`, yield the runs, the tensor and the axis."""
    parents = run.frame.scope.file.parents
    parent, read = parents.get(target), None
    if isinstance(parent, ast.Assign | ast.AnnAssign) and parent.value is not None:
        read = _axis_read(parent.value)
    elif isinstance(parent, ast.Tuple | ast.List) and isinstance(whole := parents.get(parent), ast.Assign):
        read = _axis_unpacked(target, parent.elts, whole.value)
    if read is None or not target.id.strip("_"):
        return
    for guard, option in options(run.trace.sightings.latest.get(read[0], MISSING), run.pc):
        if isinstance(owner := tensor_behind(option) or option, Tensor | Unknown):
            axis = read[1] % rank if (rank := shapes.rank(owner.shape)) else read[1]
            give(run, owner, {axis: _variable(run, target, guard)})
            yield guard, owner, axis


def note_sizes(run: Interpreter, name: str, result: Tensor, call: Call) -> None:
    """Name axes after the variables in a call such as `x.view(b, c)`. `call` has no receiver."""
    node, first = run.here.node, call.get(0, "size", "shape")
    if not isinstance(node, ast.Call) or navigation.callee_name(node) != name or first is None:
        return
    sizes, written = call.args, node.args
    if isinstance(first, Seq):
        given = (*node.args, *(keyword.value for keyword in node.keywords))
        lists = (part.elts for part in given if isinstance(part, ast.Tuple | ast.List))
        sizes, written = first.values, next(lists, [])
    if len(sizes) != len(written) or len(sizes) != shapes.rank(result.shape):
        return
    if not any(isinstance(part, ast.Starred) for part in written):
        for axis, (part, size) in enumerate(zip(written, sizes, strict=True)):
            if isinstance(part, ast.Name) and integer(size) != -1:
                give(run, result, {axis: _variable(run, part)})


def _marked(run: Interpreter, tensor: Tensor, marks: dict[AxisName, Symbol]) -> Shape:
    shape = tensor.shape
    for axis, name in names_of(run, tensor, run.pc).items():
        if name not in marks:
            marks[name] = Symbol(run.logic, many=shapes.is_many(shapes.size_at(tensor.shape, axis)))
        shape = shapes.replace(shape, axis, marks[name])
    return shape


def note_rule(
    run: Interpreter, inputs: list[Tensor], result: Tensor, rule: Callable[[list[Shape]], Shape]
) -> None:
    """Run the `rule` for the result's shape with a symbol for each named size, to see where those go."""
    if run.trace.sightings.axis_names.keys().isdisjoint(inputs):
        return
    marks: dict[AxisName, Symbol] = {}
    given = [_marked(run, tensor, marks) for tensor in inputs]
    if marks and shapes.rank(shape := shapes.tidy(rule(given))) == shapes.rank(result.shape):
        named: dict[Dim, AxisName] = {mark: name for name, mark in marks.items()}
        give(run, result, {_number(shape, at): named[dim] for at, dim in enumerate(shape) if dim in named})


def _number(shape: Shape, index: int) -> int:
    """The key of an axis in `AxisNames`."""
    rest = shapes.rest_index(shape)
    return index if rest is None or index < rest else index - len(shape)


def note_result(run: Interpreter, name: str, found: Match, call: Call, result: Tensor) -> None:
    if not run.trace.sightings.axis_names.keys().isdisjoint(found.tensors):
        if name in RULES:
            note_rule(run, found.tensors, result, lambda given: RULES[name](given, call))
        elif found.facts.broadcasts:
            _note_broadcast(run, found.tensors, result)
    if name in _TAKE_SIZES:
        note_sizes(run, name, result, call.rest)


def _note_broadcast(run: Interpreter, inputs: list[Tensor], result: Tensor) -> None:
    if len(inputs) == 1 and min(run.trace.sightings.axis_names[inputs[0]], default=0) >= 0:
        carry(run, inputs[0], result)  # no axis counts from the end, so each keeps its number
        return
    # Where a rank is unknown, which axes meet is only a guess.
    if len(inputs) == 1 or shapes.rank(result.shape) is not None:
        note_rule(run, inputs, result, partial(reduce, shapes.broadcast))
    for tensor in inputs:
        is_whole = tensor.shape == result.shape and shapes.count(tensor.shape) is not None
        if is_whole or all(other is tensor or not other.shape for other in inputs):
            carry(run, tensor, result)
