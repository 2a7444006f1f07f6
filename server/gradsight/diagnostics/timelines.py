"""The life of each parameter's gradient: added to, used, cleared."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from gradsight.domain.events import Backward, Clear, Escape, GradientAccess, Step
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Entry, Event
from gradsight.domain.values import Value
from gradsight.syntax.navigation import callee_name

MAX_NODES = 200  # the size limit of a guard that is combined from many timelines
_KEEP_GRADIENTS = ("clamp_", "clip_", "add_", "div_", "nan_to_num_", "norm")


class Timeline(NamedTuple):
    """The events that touch some parameters, each with the runs on which it does."""

    events: tuple[tuple[Event, Guard], ...]
    unknown_optimizer: Value | None = None  # set for an optimizer whose parameters are unknown


def _touched(event: Event) -> dict[Tensor, Guard] | None:
    """The parameters whose gradients the event touches, with the runs. None if it may touch any."""
    if isinstance(event, Backward):
        return event.leaves
    if isinstance(event, Step | Clear):
        return event.parameters
    if isinstance(event, GradientAccess):
        return None if event.leaf is None else {event.leaf: event.at.guard}
    # Outside a loop, code that is out of sight sets things up and does not train.
    return (
        dict.fromkeys(event.parameters, event.at.guard) if isinstance(event, Escape) and event.at.loop else {}
    )


def timelines(entry: Entry) -> list[Timeline]:
    """One timeline for each group of parameters with the same events, and one for each unknown optimizer."""
    if not entry.all(Step):
        return []
    events = [
        (event, _touched(event))
        for event in entry.events
        if isinstance(event, Step | Clear | GradientAccess | Escape)
        or (isinstance(event, Backward) and event.function not in ("implied", "autograd.grad"))
    ]
    leaves = dict.fromkeys(
        leaf for event, touched in events if isinstance(event, Backward) for leaf in touched or ()
    )
    touching: dict[Tensor | None, list[int]] = {None: []}  # under None, the events that may touch any
    for index, (_, touched) in enumerate(events):
        for touched_leaf in [None] if touched is None else touched:
            touching.setdefault(touched_leaf, []).append(index)
    found: dict[object, Timeline] = {}
    for leaf in leaves:
        steps = (
            (event, event.at.guard if touched is None else event.at.guard & touched[leaf])
            for event, touched in map(events.__getitem__, sorted(touching[leaf] + touching[None]))
        )
        timeline = Timeline(tuple(steps))
        found.setdefault(tuple(map(_gist, timeline.events)), timeline)
    for owner in dict.fromkeys(
        e.optimizer for e, touched in events if isinstance(e, Step) and touched is None
    ):
        found[owner] = Timeline(tuple((e, e.at.guard) for e, _ in events if _concerns(e, owner)), owner)
    return list(found.values())


def _gist(step: tuple[Event, Guard]) -> tuple[object, Guard]:
    """The key for comparing timelines. A loop's accesses to each parameter's `.grad` count as equal."""
    event, guard = step
    return may_clear(event) if isinstance(event, GradientAccess) else event, guard


def may_clear(access: GradientAccess) -> bool:
    """Whether the access may reset the gradient. Clipping it or adding a penalty does not."""
    node: ast.AST = access.at.site.node
    parents = access.at.site.file.parents
    # On an unknown object, the site is the `.grad` itself.
    while isinstance(node, ast.Attribute) and node.attr in ("grad", "data"):
        node = parents[node]
    if isinstance(node, ast.AugAssign):
        return access.changes and not isinstance(node.op, ast.Add | ast.Div)
    method = node.attr if isinstance(node, ast.Attribute) else callee_name(node)
    return access.changes and method not in _KEEP_GRADIENTS and not isinstance(node, ast.Compare)


def until_next_backward(event: Event) -> list[Event]:
    """What follows on the runs of the event."""
    events = event.at.entry.events
    later = (e for e in events[events.index(event) + 1 :] if e.at.guard & event.at.guard)
    return list(takewhile(lambda each: not isinstance(each, Backward), later))


def _concerns(event: Event, optimizer: Value) -> bool:
    if isinstance(event, Step):
        return event.optimizer is optimizer
    if not isinstance(event, Escape):
        return True
    # Whoever gets the optimizer, its owner or a model may clear the gradients.
    holders = (optimizer, getattr(optimizer, "owner", None))
    return event.at.loop is not None and any(
        v in holders or getattr(v, "is_layer", False) for v in event.objects
    )


# Hundreds of parameters may each train under conditions of their own, and the exact union of those is
# exponential. These two give some of the runs, and never one too many, so no false finding follows.


def some_of(guards: Iterable[Guard]) -> Guard:
    """The union of `guards`, or a part of it if the whole would grow too large."""
    total = FALSE
    for guard in _simplest_first(guards):
        if total.is_larger_than(MAX_NODES):
            break
        total |= guard
    return total


def without(runs: Guard, excluded: Iterable[Guard]) -> Guard:
    """The `runs` on which none of `excluded` holds. No runs, if the guard grows too large."""
    for guard in _simplest_first(excluded):
        left = runs & ~guard
        if not left or (left is not runs and left.is_larger_than(MAX_NODES)):
            return FALSE
        runs = left
    return runs


def _simplest_first(guards: Iterable[Guard]) -> list[Guard]:
    """Simple guards go first: one that always holds settles the result at once."""
    distinct = list(dict.fromkeys(guards))
    return sorted(distinct, key=lambda guard: len(guard.ranks())) if len(distinct) > 1 else distinct
