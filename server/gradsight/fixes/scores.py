"""What becomes of a result that is not differentiated: a score, a prediction, or an input of the training."""

from __future__ import annotations

import ast
from typing import NamedTuple

from gradsight.diagnostics.forwards import Forwards, way_to
from gradsight.diagnostics.imported import is_metric
from gradsight.domain import shapes
from gradsight.domain.events import Backward, Bind, LossCall, Read
from gradsight.domain.mode_events import Comparison, Forward
from gradsight.domain.trace import Event
from gradsight.fixes import flows
from gradsight.fixes.value_flows import ValueFlow
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, callee_name, operands, receiver

_MAGNITUDES = frozenset("abs pow square norm".split())
_SPREADS = frozenset("std var std_mean var_mean".split())
_DECISIONS = frozenset("argmax topk".split())


class Fate(NamedTuple):
    trains: bool  # a backward may depend on its numbers
    scored_at: Site | None  # it is compared with something
    decided_at: Site | None  # a class is picked from it
    is_sampled: bool  # its spread along an axis is taken, as over Monte Carlo samples


def fate_of(forwards: Forwards, forward: Forward) -> Fate:
    entry, way = forwards.entry, way_to(forward.at)
    flow = ValueFlow(forward.at.site, forward.at.callers, flows.files_of(entry))
    taking = {forward.at.site.node: forward.at.site, **flow.operations}
    # The same line may train on other passes, so look only at the events before its next call.
    is_shared = any(forwards.backwards[other] for other in forwards.all if other.at.site == forward.at.site)
    trains, scored_at = False, None
    for event in entry.events[forwards.position[forward] + 1 :]:
        if isinstance(event, Forward) and event.at.site == forward.at.site:
            if way_to(event.at) == way or forwards.backwards[event]:
                break
        taker = next((site for site in way_to(event.at) if site.node in taking), None)
        if isinstance(event, Backward):
            trains |= taker is not None or any(node.site.node in flow.operations for node in event.reached)
        elif scored_at is None:
            scored_at = taker if _compares(event) else _scoring_call(event, flow)
    uses = list(flow.operations.values())
    if not is_shared:  # also search the syntax: the backward may run only in a later epoch
        trains |= any(callee_name(use.node) in ("backward", "manual_backward") for use in uses)
    scored_at = scored_at or next(filter(_is_score, uses), None)
    return Fate(trains, scored_at, next(filter(_is_decision, uses), None), any(map(_is_spread, uses)))


def _is_spread(use: Site) -> bool:
    """`p.std(0)` or `torch.var(p, dim=0)`, but not `np.std(accuracies)`."""
    axes = (argument(use, position, "dim", "axis") for position in (0, 1))
    return callee_name(use.node) in _SPREADS and any(isinstance(a.node, ast.Constant) for a in axes if a)


def _compares(event: Event) -> bool:
    if isinstance(event, Comparison):
        return not event.is_difference or _is_error(event.at.site)
    return isinstance(event, LossCall)


def _scoring_call(event: Event, flow: ValueFlow) -> Site | None:
    """A call like `accuracy(out, y)`, of a user's function that reduces its arguments to one number."""
    if not (isinstance(event, Bind | Read) and event.value.loss and shapes.is_single(event.value.shape)):
        return None
    made_in = getattr(event.value.tensor.site.scope, "name", None)
    calls = (flow.operations[node] for node in ast.walk(event.at.site.statement) if node in flow.operations)
    return next(
        (call for call in calls if callee_name(call.node) == made_in and len(operands(call)) > 1), None
    )


def _is_error(difference: Site) -> bool:
    """Whether only the magnitude of a difference is used, as in `(a - b) ** 2` or `abs(a - b)`."""
    user = difference.file.parents[difference.node]
    if isinstance(user, ast.BinOp):
        return isinstance(user.op, ast.Pow)
    return (callee_name(user) or getattr(user, "attr", "")) in _MAGNITUDES


def _is_score(use: Site) -> bool:
    node = use.node
    if isinstance(node, ast.Compare):
        is_equality = isinstance(node.ops[0], ast.Eq | ast.NotEq)
        is_counted = isinstance(use.file.parents[node], ast.Attribute | ast.Call | ast.AugAssign)
        sides = (node.left, *node.comparators)
        return is_equality and is_counted and not any(isinstance(side, ast.Constant) for side in sides)
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.Sub) and len(operands(use)) == 2 and _is_error(use)
    return is_metric(use)


def _is_decision(use: Site) -> bool:
    """`argmax`, or the `max` along an axis that gives values and indices."""
    name = callee_name(use.node)
    if name == "max" and isinstance(use.node, ast.Call) and receiver(use):
        has_axis = any(isinstance(part, ast.Constant) and part.value == 1 for part in use.node.args)
        return has_axis or any(keyword.arg == "dim" for keyword in use.node.keywords)
    return name in _DECISIONS
