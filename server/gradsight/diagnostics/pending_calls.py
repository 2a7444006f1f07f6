"""Calls in branches that no analysed pass took, but that a later pass may, as under `if i % 100 == 0`."""

from __future__ import annotations

from gradsight.domain.events import NotTaken, Step
from gradsight.domain.trace import Entry
from gradsight.index.effects import Effect


def may_yet_call_backward(entry: Entry) -> bool:
    return any(Effect.BACKWARD in event.effects for event in entry.all(NotTaken))


def may_yet_step(entry: Entry) -> bool:
    """Whether a branch with a step was never entered. If some pass entered it, its steps are in the trace."""
    branches = [
        event.branch
        for event in entry.all(NotTaken)
        if Effect.STEP in event.effects and not event.is_ruled_out
    ]
    taken = {
        node
        for step in (entry.all(Step) if branches else ())
        for site in (step.at.site, *step.at.callers)
        for node in (site.node, *site.file.ancestors(site.node))
    }
    return any(taken.isdisjoint(site.node for site in branch) for branch in branches)
