"""Between two steps of an optimizer: which backward calls are meant for it, and which are not."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from gradsight.diagnostics.backwards import loss_expression
from gradsight.diagnostics.forwards import way_to
from gradsight.diagnostics.frames import beside
from gradsight.diagnostics.gates import Facts, Gate, gates, is_in_loop
from gradsight.diagnostics.strays import feeding, stray_backwards
from gradsight.domain.events import Backward, Bind, Clear, GradientAccess, Read, Step
from gradsight.domain.step_events import Clip
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Event, Moment
from gradsight.syntax.files import Site


@dataclass(frozen=True)
class Cycle:
    """The way to a step. `start` and `end` lead to its first backward and to it, in one function."""

    start: Site
    end: Site
    gates: tuple[Gate, ...]
    strays: tuple[Site, ...]  # these lead to earlier backward calls, whose gradients the step must not get
    is_closure: bool  # `start` is in the step's closure, and `end` is the step


def cycle(step: Step, misplaced: Clear | None = None) -> Cycle | None:
    """None if no one clear can part the gradients that are meant for the step from the others."""
    others = (each for each in step.at.entry.all(Step) if not isinstance(each.optimizer, Tensor))
    if isinstance(step.optimizer, Tensor) and any(step.optimizer in (e.parameters or ()) for e in others):
        return None  # the write only perturbs a weight whose gradient an optimizer still needs
    events = since_last_step(step, misplaced)
    backwards, strays = feeding(step, events), stray_backwards(step, events)
    own = [event for event in backwards if event not in strays]
    if not own or backwards[len(strays) :] != own or None in strays.values():
        return None
    first, way = own[0], way_to(step.at)
    if not {way_to(event.at) for event in own}.isdisjoint(way_to(event.at) for event in strays):
        return None
    leads = tuple(dict.fromkeys(site for event in strays for site in way_to(event.at)))
    if step.has_closure and first.at.callers[: len(way)] == way:
        return Cycle(way_to(first.at)[len(way)], step.at.site, (), leads, True)
    losses = [name for event in own if (loss := loss_expression(event)) for name in _losses_in(loss.node)]
    between = gates_between(first.at, step.at, losses)
    return Cycle(beside(first.at, step.at), beside(step.at, first.at), between, leads, False)


def gates_between(start: Moment, end: Moment, losses: Sequence[ast.AST] = ()) -> tuple[Gate, ...]:
    readers = (e for e in end.entry.events if isinstance(e, Read | Clip | GradientAccess))
    measures: set[ast.AST] = {site.node for event in readers for site in way_to(event.at)}
    way = way_to(end)
    moments = [event.at for event in end.entry.events if isinstance(event, Backward | Step | Bind)]
    is_steady = _is_steady(start, end, moments)
    facts = Facts(end.entry.accumulation_flags, measures, losses, _calls(moments), _outer(end), is_steady)
    return tuple(gates(beside(start, end), way[way.index(beside(end, start)) :], facts))


def _calls(moments: Sequence[Moment]) -> dict[ast.AST, list[Site]]:
    """For each function on the way to one of the moments, the calls that entered it."""
    found: dict[ast.AST, list[Site]] = {}
    for call, inside in dict.fromkeys(pair for at in moments for pair in pairwise(way_to(at))):
        if call not in (known := found.setdefault(inside.scope, [])):
            known.append(call)
    return found


def _outer(at: Moment) -> set[ast.AST]:
    """The functions down to the one with the outermost loop. Without a loop, any may run for each batch."""
    way = way_to(at)
    depth = next((index + 1 for index, site in enumerate(way) if is_in_loop(site)), 0)
    return {site.scope for site in way[:depth]}


def _is_steady(start: Moment, end: Moment, moments: Sequence[Moment]) -> bool:
    """Whether several passes ran, and each came from `start` to `end` under the same tests."""
    starts, ends = ([at for at in moments if way_to(at) == way] for way in map(way_to, (start, end)))
    tests = {frozenset(b.guard.ranks() - a.guard.ranks()) for a, b in zip(starts, ends, strict=False)}
    return len(starts) == len(ends) > 1 and len(tests) == 1


def _losses_in(node: ast.AST) -> list[ast.AST]:
    """`loss` of `scaler.scale(loss / n)` and of `loss.mean()`."""
    if isinstance(node, ast.BinOp):
        return _losses_in(node.left) + (_losses_in(node.right) if isinstance(node.op, ast.Add) else [])
    if isinstance(node, ast.Call):
        parts = node.args or ([node.func.value] if isinstance(node.func, ast.Attribute) else [])
        return _losses_in(parts[0]) if len(parts) == 1 else []
    return [node]


def since_last_step(step: Step, misplaced: Clear | None = None) -> list[Event]:
    """The events on the step's runs since its optimizer last stepped or was surely cleared."""

    def is_within(event: Event) -> bool:
        if isinstance(event, Clear) and misplaced and way_to(event.at) != way_to(misplaced.at):
            return event.owner is not misplaced.owner or not step.at.guard.implies(event.at.guard)
        return not isinstance(event, Step) or event.optimizer is not step.optimizer

    events = step.at.entry.events
    earlier = (e for e in reversed(events[: events.index(step)]) if e.at.guard & step.at.guard)
    return list(takewhile(is_within, earlier))[::-1]
