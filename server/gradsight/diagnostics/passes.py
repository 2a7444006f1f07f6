"""Which loop passes an event lies in, and which branches no analysed pass entered."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from gradsight.domain.events import Backward, NotTaken, Step
from gradsight.domain.step_events import SchedulerStep
from gradsight.domain.trace import Entry, Event, LoopPass, Moment
from gradsight.index.effects import Effect
from gradsight.syntax.files import Site


def passes(at: Moment) -> list[LoopPass]:
    """The loop passes that are running at this moment, outermost first."""
    found, loop = [], at.loop
    while loop is not None:
        found.append(loop)
        loop = loop.outer
    return found[::-1]


def shared_depth(one: Moment, other: Moment) -> int:
    """How many loops are in the same pass at both moments."""
    return len({each.number for each in passes(one)} & {each.number for each in passes(other)})


def waiting(entry: Entry, effects: Effect) -> list[NotTaken]:
    """The code with such effects that no pass has entered, though a later one may."""
    skipped = [event for event in entry.all(NotTaken) if event.effects & effects and not event.is_ruled_out]
    # A branch outside any loop of a script gets no second chance to run.
    skipped = [event for event in skipped if event.at.loop or entry.function]
    done: Iterable[Event] = (e for e in entry.events if isinstance(e, Step | SchedulerStep | Backward))
    sites = {site for event in (done if skipped else ()) for site in (event.at.site, *event.at.callers)}
    taken = {node for site in sites for node in (site.node, *site.file.ancestors(site.node))}
    return [event for event in skipped if taken.isdisjoint(site.node for site in event.branch)]


def is_in_try(call: Site) -> bool:
    """Whether the call stands directly in a `try` with handlers, and so is expected to fail."""
    parent = call.file.parents.get(call.statement)
    return isinstance(parent, ast.Try) and bool(parent.handlers)


def is_run_by_framework(entry: Entry) -> bool:
    """Whether Lightning runs the loop. Its optimizer and scheduler steps are not in the trace."""
    return any(event.function == "lightning" for event in entry.all(Backward))
