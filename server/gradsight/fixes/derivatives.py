"""A result of `autograd.grad` that is differentiated in turn needs `create_graph=True`."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable
from functools import cache
from weakref import WeakKeyDictionary

from gradsight.diagnostics.backwards import real_backwards
from gradsight.diagnostics.findings import Fix
from gradsight.domain.events import Backward
from gradsight.fixes import rewrites
from gradsight.fixes.flows import Flow, files_of
from gradsight.syntax.files import Site, own_nodes
from gradsight.syntax.navigation import argument, callee_name, is_same_expression, operands, receiver

MAX_NEIGHBOURS = 24  # backward calls before and after, that are searched for the rest of the same loss
CUTS = ("create_graph", "autograd.grad")  # the kinds of `Cut` that `create_graph=True` fixes
_FLOWS: WeakKeyDictionary[Backward, Flow] = WeakKeyDictionary()


def is_derivative(event: Backward) -> bool:
    return event.function == "autograd.grad"


def flow_of(derivative: Backward) -> Flow:
    """Where the result of an `autograd.grad` call goes. Cached, as each fault asks about nearby calls."""
    if derivative not in _FLOWS:
        at = derivative.at
        _FLOWS[derivative] = Flow([at.site], at.callers, files_of(at.entry))
    return _FLOWS[derivative]


def feeds(flow: Flow, calls: Iterable[Site]) -> bool:
    """Whether one of the calls that lead to a backward is given the value."""
    return any(
        part is not None and part.node in flow.reached
        for call in calls
        for part in (receiver(call), *operands(call)[:1], argument(call, None, "outputs", "tensors"))
    )


def differentiated_with(derivative: Backward) -> tuple[Site, ...]:
    """This `autograd.grad` call and the others that feed the same later backward. Empty if it feeds none.

    They are fixed together, because with only some of them fixed the program may run, and train on a
    constant.
    """
    events = real_backwards(derivative.at.entry) if is_derivative(derivative) else []
    if derivative not in events:
        return ()
    index = events.index(derivative)
    events = events[max(0, index - MAX_NEIGHBOURS) : index + MAX_NEIGHBOURS]

    @cache
    def users(source: Backward) -> set[Backward]:
        flow, found = flow_of(source), set[Backward]()
        for event in events[events.index(source) + 1 :]:
            if (event.at.site, event.at.callers) == (source.at.site, source.at.callers) and found:
                break
            new = (node.site.node for node in event.reached if node.order > source.first_node)
            own_calls = [call for call in event.at.callers if call not in source.at.callers]
            if not flow.reached.isdisjoint(new) or feeds(flow, [*own_calls, event.at.site]):
                found.add(event)
        return found

    if not (wanted := set(users(derivative))):
        return ()
    for event in filter(is_derivative, events):
        wanted |= users(event) if event in wanted else set()
    needed = [derivative]
    for event in filter(is_derivative, reversed(events)):
        # Leave alone a call that passes `create_graph` explicitly.
        if users(event) & wanted and _create_graph(event.at.site) is None:
            needed.append(event)
            wanted.add(event)
    return tuple(dict.fromkeys(event.at.site for event in needed))


def written_into(derivative: Site, backward: Site) -> tuple[Site, ...]:
    """Like `differentiated_with`, but by syntax alone and within one function, for a fault from the probe."""
    alike = [
        derivative.at(node)
        for node in own_nodes(derivative.scope)
        if isinstance(node, ast.Call)
        and is_same_expression(node.func, getattr(derivative.node, "func", None))
    ]
    files = dict.fromkeys([derivative.file, backward.file])
    used = []
    for call in alike:
        flow = Flow([call], (), files)
        if feeds(flow, [backward]) or any(callee_name(node) == "backward" for node in flow.reached):
            used.append(call)
    needed = (call for call in used if call == derivative or _create_graph(call) is None)
    return tuple(needed) if derivative in used else ()


def _create_graph(call: Site) -> Site | None:
    return argument(call, 4, "create_graph")


def with_graphs(calls: Collection[Site]) -> Fix | None:
    edits: list[rewrites.Edits] = []
    for call in calls:
        creates, retains = _create_graph(call), argument(call, 3, "retain_graph")
        if creates is None:
            edits.append(rewrites.add_argument(call, "create_graph=True"))
        else:
            edits.append((rewrites.replace(creates, "True"),) if _is_false(creates) else ())
        if retains is not None and _is_false(retains):
            edits.append((rewrites.replace(retains, "True"),))
    if not all(edits):
        return None
    title = f"Keep the gradient{'s' if len(calls) > 1 else ''} in the graph: `create_graph=True`"
    return Fix(title, tuple(edit for each in edits for edit in each))


def _is_false(code: Site) -> bool:
    return isinstance(code.node, ast.Constant) and code.node.value is False
