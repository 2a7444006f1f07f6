"""Joining the values of different runs, and taking them apart again."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import reduce

from gradsight.domain.blind_spots import BlindSpot, Obstacle
from gradsight.domain.guards import FALSE, TRUE, UNSURE, Guard
from gradsight.domain.lineage import merged
from gradsight.domain.shapes import ANY, SCALAR, Shape, common, is_single
from gradsight.domain.symbols import Symbol
from gradsight.domain.tape import any_of, edges_to, either, formula_of, untangled
from gradsight.domain.tensors import Node, Tensor
from gradsight.domain.values import (
    MISSING,
    NO,
    YES,
    Choice,
    Const,
    Dict,
    External,
    Seq,
    Unknown,
    Value,
    is_integer,
    is_number,
)

MAX_OPTIONS = 12
MAX_VAGUE_OPTIONS = 2
MAX_NESTING = 2  # of the containers that a widened value still leads into
_EQUAL_BY_CONTENT = frozenset({Const, Unknown, External})

Options = list[tuple[Guard, Value]]


def options(value: Value, within: Guard = TRUE) -> Options:
    """What `value` is on the runs of `within`, each guard narrowed to them."""
    if type(value) is not Choice:
        return [(within, value)]
    if within is TRUE:
        return [part for part in value.options if part[0] is not FALSE]
    found: Options = []
    for guard, option in value.options:
        if (narrowed := guard & within) is not FALSE:
            found.append((narrowed, option))
            if narrowed is within:  # this option covers all of `within`, so no other can apply
                break
    return found


def narrow(value: Value, within: Guard) -> Value:
    """`value` without the options that cannot occur. Runs on which it is unbound would have raised."""
    if type(value) is not Choice:
        return value
    left: Options = []
    for guard, option in value.options:
        if option is not MISSING and (narrowed := guard & within) is not FALSE:
            # This option covers all of `within`, as after an assignment in this branch.
            if narrowed is within:
                return option
            left.append((guard, option))
    if len(left) == len(value.options):
        return value
    return Choice(left) if len(left) > 1 else left[0][1] if left else MISSING


def is_bound(value: Value | None) -> Guard:
    if type(value) is not Choice:
        return FALSE if value is None or value is MISSING else TRUE
    return ~any_of([guard for guard, option in value.options if option is MISSING])


def join(parts: Iterable[tuple[Guard, Value]]) -> Value:
    """Join the parts into one value. Their guards must be disjoint."""
    alike: dict[object, tuple[Guard, Value]] = {}
    for outer, part in parts:
        if outer is FALSE:
            continue
        for guard, value in options(part, outer) if type(part) is Choice else ((outer, part),):
            key = _identity(value) if type(value) in _EQUAL_BY_CONTENT else value
            earlier = alike.get(key)
            alike[key] = (guard, value) if earlier is None else (earlier[0] | guard, earlier[1])
    found = list(alike.values())
    if len(found) > MAX_VAGUE_OPTIONS:
        found = _without_vague_options(found)
    if len(found) < 2:
        return found[0][1] if found else MISSING
    return Choice(found) if len(found) <= MAX_OPTIONS else widen(found)


def _identity(value: Value) -> object:
    if isinstance(value, Const):
        return type(value.value), value.value
    if isinstance(value, Unknown) and value.kind in ("int", "float", "str"):
        return value.symbol, value.offset, value.cut
    return value.dotted if isinstance(value, External) else value


def _without_vague_options(parts: Options) -> Options:
    """Widen many numbers or unknowns into one. Keeping them apart shows nothing, and enlarges guards."""
    vague = [(guard, value) for guard, value in parts if _is_vague(value)]
    if len(vague) <= MAX_VAGUE_OPTIONS:
        return parts
    return [*(part for part in parts if not _is_vague(part[1])), (any_of(g for g, _ in vague), widen(vague))]


def _is_vague(value: Value) -> bool:
    if isinstance(value, Unknown):
        return value.tensor is None and value.weights is None
    return isinstance(value, Const) and type(value.value) in (int, float)


def widen(parts: Options) -> Unknown:
    """An unknown value in the place of too many options. Gradient may still flow into them."""
    unknown = Unknown(Symbol(max((guard for guard, _ in parts), key=lambda guard: guard.rank).logic))
    if all(is_number(value) for _, value in parts):
        unknown.kind = "int" if all(is_integer(value) for _, value in parts) else "float"
    else:
        unknown.is_setting = all(is_number(v) or getattr(v, "is_setting", False) for _, v in parts)
    tensors = [(guard, tensor) for guard, value in parts if (tensor := tensor_behind(value))]
    tensors += (
        (guard & UNSURE, tensor) for guard, value in parts for tensor in _graphs_in(value, MAX_NESTING)
    )
    if tensors:
        edges = [edge for guard, tensor in tensors for edge in edges_to(tensor, untangled(guard))]
        site, grad = tensors[0][1].site, UNSURE
        for guard, _ in edges:
            grad = untangled(grad | guard)
        unknown.shape = _shared_shape([value for _, value in parts])
        unknown.tensor = Tensor(unknown.shape, site, grad, Node(site, edges))
        unknown.tensor.lineage, unknown.tensor.proven_shape = merged(tensors), ANY
        if is_single(unknown.shape):
            unknown.tensor.loss = next((tensor.loss for _, tensor in tensors if tensor.loss), None)
        unknown.blind_spot = BlindSpot(site, Obstacle.WIDENING)
    spots = (value.blind_spot for _, value in parts if isinstance(value, Unknown | Tensor))
    unknown.blind_spot = next(filter(None, spots), unknown.blind_spot)
    return unknown


def _graphs_in(value: Value, depth: int) -> Iterator[Tensor]:
    """The tensors with a graph that a container holds, as the output of a model with several heads does."""
    items = value.values if type(value) is Seq else value.entries.values() if type(value) is Dict else ()
    for option in (option for item in items for _, option in options(item)):
        if (tensor := tensor_behind(option)) and tensor.grad and not tensor.is_leaf:
            yield tensor
        elif depth > 1:
            yield from _graphs_in(option, depth - 1)


def _shared_shape(values: list[Value]) -> Shape:
    """The shape that all values agree on. A number counts as a scalar, as in `total = 0; total += loss`."""
    found = (
        tensor.shape if (tensor := tensor_behind(value)) else SCALAR if is_number(value) else ANY
        for value in values
        if value is not MISSING
    )
    return reduce(common, found)


def tensor_behind(value: Value | None) -> Tensor | None:
    if type(value) is Tensor:
        return value
    return value.tensor if type(value) is Unknown else None


def boolean(guard: Guard) -> Value:
    return YES if guard is TRUE else NO if guard is FALSE else Choice([(guard, YES), (~guard, NO)])


def fuse(parts: Options, first_new: int) -> Options:
    """Make one tensor of new results that differ only in history, so that options do not multiply."""
    groups: dict[Hashable, list[tuple[Guard, Tensor]]] = {}
    others: Options = []
    for guard, value in parts:
        if type(value) is Tensor and value.storage.serial >= first_new and not value.storage.writes:
            loss = value.loss and (value.loss.reduction, value.loss.gathered_at, value.loss.function)
            facts = (value.shape, loss, value.domain, value.dtype, value.scaling, value.cut, value.is_leaf)
            groups.setdefault(facts, []).append((guard, value))
        else:
            others.append((guard, value))
    return others + [_fused(group) if len(group) > 1 else group[0] for group in groups.values()]


def _fused(group: list[tuple[Guard, Tensor]]) -> tuple[Guard, Value]:
    runs, first = any_of(guard for guard, _ in group), group[0][1]
    first.lineage = merged(group)
    grad = first.grad
    if any(tensor.grad is not grad for _, tensor in group):
        grad = any_of(guard & tensor.grad for guard, tensor in group)
    if not first.is_leaf:
        first.node = Node(first.site, [edge for guard, t in group for edge in edges_to(t, guard)])
    alternatives = [(guard, formula_of(tensor)) for guard, tensor in group]
    first.grad, first.born = grad, runs
    first.formula = either(first, alternatives)
    for _, tensor in group[1:]:
        first.exact_dtype = first.exact_dtype if first.exact_dtype == tensor.exact_dtype else ""
        first.caveats |= tensor.caveats
        first.extremes = first.extremes if first.extremes == tensor.extremes else None
        if first.proven_shape != tensor.proven_shape:
            first.proven_shape = common(first.proven, tensor.proven)
        first.terms += (*tensor.terms, tensor)
        first.storage.saves += tensor.storage.saves
        both = first.storage.allocations, tensor.storage.allocations
        first.storage.allocations = both[0] + both[1] if all(both) else ()
        tensor.storage.writes = first.storage.writes
    return runs, first
