"""The autograd tape: how graphs grow, how writes change them, and what a backward meets."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from gradsight.domain.events import Backward, Overwritten, Refreed
from gradsight.domain.formulas import EITHER, Alternative, Formula
from gradsight.domain.guards import ASSUMED, FALSE, KNOWN, TRUE, UNSURE, Guard
from gradsight.domain.lineage import merged
from gradsight.domain.tensors import Edge, Node, Saved, Tensor
from gradsight.syntax.files import Site

MAX_GRAD_NODES = 100
MAX_ARRIVAL_NODES = 600  # for the guard under which a backward reaches a node; a larger one becomes UNSURE
MAX_UNSURE_PATHS = 32  # the same for a guard that needs UNSURE anyway, so that no finding can rest on it
_SMOOTH = ("tanh", "sigmoid", "exp", "softmax", "log_softmax", "sqrt")


@dataclass
class Modes:
    grad: Guard = TRUE
    grad_switched_at: Site | None = None
    autocast: Guard = FALSE
    hooked: Guard = FALSE  # saved-tensor hooks are active, so torch checks no versions


def refresh(tensor: Tensor) -> None:
    """A view takes on its base's history once their memory has been written, as in torch."""
    base = tensor.base
    if base is None or tensor.split_by or tensor.seen_version == len(tensor.storage.writes):
        return
    written = any_of(write.at.guard for write in tensor.storage.writes[tensor.seen_version :])
    tensor.seen_version, tensor.formula = len(tensor.storage.writes), None
    if base.lineage is not None:
        tensor.lineage = merged([(written, base), (TRUE, tensor)])
    if base.grad:
        edges = edges_to(base, written)
        if tensor.node is not None:
            edges.append((~written, tensor.node))
        tensor.node = Node(tensor.site, edges)
        tensor.grad |= base.grad & written


def formula_of(tensor: Tensor) -> Formula:
    """The tensor's formula. If it has none, it gets one without arguments, which identifies it."""
    formula = tensor.formula
    if formula is None:
        start = "parameter" if tensor.is_parameter else "detach" if tensor.detached_from else ""
        formula = tensor.formula = Formula(start, tensor.site, tensor.shape, tensor.grad, tensor.dtype)
    formula.shape, formula.dtype = tensor.shape, tensor.dtype  # they may have been refined since
    return formula


def either(tensor: Tensor, parts: Iterable[tuple[Guard, Formula]]) -> Formula:
    alternatives = tuple(Alternative(*part) for part in parts)
    return Formula(EITHER, tensor.site, tensor.shape, tensor.grad, tensor.dtype, alternatives)


def untangled(flows: Guard) -> Guard:
    """`flows`, or UNSURE if that guard is so large that it would slow every later operation."""
    return UNSURE if flows.is_larger_than(MAX_GRAD_NODES) else flows


def edges_to(tensor: Tensor, guard: Guard) -> list[Edge]:
    """The edge along which gradient flows into `tensor` on the runs of `guard`, if any."""
    if tensor.base is not None:
        refresh(tensor)
    if tensor.grad is FALSE:
        return []
    if tensor.grad is not TRUE:
        tensor.grad = untangled(tensor.grad)
        guard &= tensor.grad
    if guard is FALSE:
        return []
    if tensor.node is None:
        tensor.node = Node(tensor.site, [], leaf=tensor)
    return [(guard, tensor.node)]


def runs_along(edges: list[Edge]) -> Guard:
    """The runs on which gradient flows along any of `edges`."""
    total = FALSE
    for guard, _ in edges:
        total = guard if total is FALSE or total is guard else total | guard
    return total


def any_of(guards: Iterable[Guard]) -> Guard:
    total = FALSE
    for guard in guards:
        total |= guard
    return total


def save(
    node: Node,
    tensor: Tensor,
    guard: Guard,
    operation: str,
    is_result: bool = False,
    positions: tuple[int, ...] = (),
    is_sure: bool = True,
) -> None:
    if guard:
        storage = tensor.storage
        saved = Saved(
            guard, storage, len(storage.writes), operation, is_result, node.site, positions, is_sure
        )
        if is_sure:
            node.saved.append(saved)
            storage.saves.append(saved)
        else:
            node.perhaps_saved += (saved,)


def reach(starts: Iterable[Edge]) -> dict[Node, Guard]:
    """The runs on which gradient arrives at each node, newest node first."""
    arriving: dict[Node, Guard] = {}
    queue: list[tuple[int, Node]] = []

    def pass_on(runs: Guard, edges: Iterable[Edge], is_widened: bool = False) -> None:
        for flows, node in edges:
            guard = runs if flows is TRUE or (is_widened and flows is not FALSE) else runs & flows
            if guard is FALSE:
                continue
            if (earlier := arriving.get(node)) is None:
                arriving[node] = guard
                heapq.heappush(queue, (-node.order, node))
            elif earlier is not guard:
                arriving[node] = earlier | guard

    pass_on(TRUE, starts)
    started = any_of(arriving.values())
    widened: Guard | None = None
    reached: dict[Node, Guard] = {}
    while queue:
        _, node = heapq.heappop(queue)
        guard = arriving[node]
        if guard is not widened and _is_tangled(guard):
            guard = widened = started & UNSURE
        reached[node] = guard
        if node.edges:
            pass_on(guard, node.edges, guard is widened)
    return reached


def _is_tangled(arrival: Guard) -> bool:
    if arrival.holds_beside_unsure():
        return arrival.is_larger_than(MAX_ARRIVAL_NODES)
    return arrival.paths > MAX_UNSURE_PATHS


def run_backward(event: Backward, starts: list[Edge], frees: Guard, wanted: dict[Node, Guard] | None) -> None:
    """Fill in `event`. With `wanted`, only nodes on the way to those run, as with `inputs=`."""
    event.reached = reach(starts)
    running = event.reached if wanted is None else _leading_to(wanted, event.reached)
    if wanted is not None and event.function != "autograd.grad":
        # To fill the .grad of a non-leaf, torch runs its last node, which may be the one with buffers.
        own = {
            node: guard & event.reached[node] & ASSUMED
            for node, guard in wanted.items()
            if node in event.reached
        }
        running = {**own, **running}
    event.is_linear = not any(node.holds or not guard & KNOWN for node, guard in running.items())
    event.is_curved = any(map(_is_curved, running))
    for node, guard in running.items():
        guard.logic.overflows = 0  # count overflows per node, so that a large graph alone hits no bound
        if node.saved or node.freed_by:
            _check_buffers(event, node, guard)
        if node.holds is not FALSE and (freed := guard & frees & node.holds):
            node.freed_by.append((freed, event))
    if event.function == "autograd.grad":
        return
    for node, guard in event.reached.items():
        if node.leaf is not None and (wanted is None or (guard := guard & wanted.get(node, FALSE))):
            event.leaves[node.leaf] = guard
            node.leaf.has_gradient |= guard


def _is_curved(node: Node) -> bool:
    """Whether its derivative needs its own result or a trained weight."""
    if not node.saved:
        return False
    is_smooth = any(saved.is_result and saved.operation in _SMOOTH for saved in node.saved)
    has_weight = any(parent.leaf is not None and parent.leaf.is_parameter for _, parent in node.edges)
    return is_smooth or (has_weight and len(node.edges) > 1)


def _leading_to(wanted: dict[Node, Guard], reached: dict[Node, Guard]) -> dict[Node, Guard]:
    leads: dict[Node, Guard] = {}
    for node in reversed(reached):
        leads[node] = any_of(
            flows & (wanted.get(parent, FALSE) | leads.get(parent, FALSE)) for flows, parent in node.edges
        )
    return {node: guard for node in reached if (guard := reached[node] & leads[node])}


def _check_buffers(event: Backward, node: Node, guard: Guard) -> None:
    for freed, earlier in node.freed_by:
        if clash := guard & freed:
            event.refreed.append(Refreed(clash, node, earlier))
            guard &= ~freed
    for saved in node.saved:
        if len(saved.storage.writes) <= saved.version:
            continue
        intact = guard & saved.guard
        # Only the first write after the save is to blame.
        for write in saved.storage.writes[saved.version :]:
            if clash := intact & write.at.guard:
                event.overwritten.append(Overwritten(clash, node, saved, write))
                intact &= ~write.at.guard
