"""Between two steps of an optimizer: which backward calls are meant for it, and which are not."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from gradsight.diagnostics.backwards import loss_expression
from gradsight.diagnostics.forwards import way_to
from gradsight.diagnostics.frames import beside
from gradsight.diagnostics.gates import Gate, gates
from gradsight.domain.events import Backward, Clear, GradientAccess, Read, Step
from gradsight.domain.step_events import Clip
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Event, Moment
from gradsight.syntax.files import Site, own_nodes
from gradsight.syntax.navigation import assigned, is_same_expression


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
    events = since_last_step(step, misplaced)
    backwards, strays = _feeding(step, events), stray_backwards(step, events)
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
    return tuple(gates(beside(start, end), way[way.index(beside(end, start)) :], measures, losses))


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


def until_next_backward(event: Event) -> list[Event]:
    """What follows on the runs of the event."""
    events = event.at.entry.events
    later = (e for e in events[events.index(event) + 1 :] if e.at.guard & event.at.guard)
    return list(takewhile(lambda each: not isinstance(each, Backward), later))


def _feeding(step: Step, events: list[Event]) -> list[Backward]:
    backwards = [
        e for e in events if isinstance(e, Backward) and e.function not in ("implied", "autograd.grad")
    ]
    held = (step.parameters or {}).keys()
    return [event for event in backwards if not held.isdisjoint(event.leaves)] or backwards


def stray_backwards(step: Step, events: list[Event]) -> dict[Backward, bool | None]:
    """The backward calls among `events` that are made for an input's gradient, or for another optimizer.

    The value is None where that is only possible. The last backward is always meant for the step.
    """
    backwards, found = _feeding(step, events), dict[Backward, bool | None]()
    if len({way_to(event.at) for event in backwards}) < 2:
        return found
    together = (e for e in until_next_backward(backwards[-1]) if isinstance(e, Step))
    trained = {leaf for each in (step, *together) for leaf in each.parameters or ()}
    for index, (backward, following) in enumerate(pairwise(backwards)):
        if way_to(backward.at) == way_to(backwards[-1].at):
            continue
        for event in events[events.index(backward) + 1 : events.index(following)]:
            if isinstance(event, Step) and event.at.guard & backward.at.guard:
                if event.parameters is None or any(leaf.is_parameter for leaf in event.parameters):
                    found.update(dict.fromkeys(backwards[: index + 1], True))
                elif trained.isdisjoint(event.parameters):
                    found[backward] = True
            elif isinstance(event, GradientAccess) and not found.get(backward) and not _goes_on(following):
                if (is_input := _is_of_input(event, trained)) is not False:
                    found[backward] = is_input
    # A parameter that gets its gradient from no other backward suggests that this one trains too.
    unfed = (step.parameters or {}).keys() - {leaf for e in backwards if e not in found for leaf in e.leaves}
    return {event: is_sure if unfed.isdisjoint(event.leaves) else None for event, is_sure in found.items()}


def _goes_on(backward: Backward) -> bool:
    """Whether it is given a gradient, and so may continue the backward before it, as in a pipeline."""
    return any(root.gradient is not None for root in backward.roots)


def _is_of_input(access: GradientAccess, trained: set[Tensor]) -> bool | None:
    """Whether the gradient is that of an input. None for an activation's, or an unknown tensor's."""
    if (leaf := access.leaf) is not None:
        return False if leaf.is_parameter or leaf in trained else leaf.is_leaf or None
    site = access.at.site
    owner = getattr(site.node, "value", None)
    return any(_asks_for_gradient(node, owner) for node in own_nodes(site.scope)) or None


def _asks_for_gradient(node: ast.AST, variable: ast.AST | None) -> bool:
    """Whether it is `variable.requires_grad`, or gives the variable a value that is made to require grad."""
    asks = ("requires_grad", "requires_grad_")
    if isinstance(node, ast.Attribute):
        is_set = node.attr == asks[1] or (node.attr == asks[0] and isinstance(node.ctx, ast.Store))
        return is_set and is_same_expression(node.value, variable)
    return any(is_same_expression(target, variable) for target in assigned(node)) and any(
        getattr(part, "attr", getattr(part, "arg", "")) in asks for part in ast.walk(node)
    )
