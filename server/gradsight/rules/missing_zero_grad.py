"""A loop calls `backward()` and `step()`, but never `zero_grad()` for that optimizer.

`backward()` adds to `.grad`, so each step also applies the gradients of all earlier batches. A
hand-written update such as `w -= lr * w.grad` counts as a step, and clipping by hand clears nothing.

Wrong:

```python
for _ in range(3):
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
```

Right:

```python
for _ in range(3):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
```

Fix: insert `zero_grad()`. It is never safe, because it changes the gradients that each step applies. The call
goes behind a step that waits for a count. It goes before the backward if a bad loss or an exception can skip
the step, and below any backward that is made for an input's gradient or for another optimizer. Where no one
place does all that, or the code does not show what a flag or a backward is for, there is no fix.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from gradsight.diagnostics.certainty import Tally
from gradsight.diagnostics.cycles import Cycle, cycle
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.frames import uncalled
from gradsight.diagnostics.phrases import named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.timelines import (
    MAX_NODES,
    Timeline,
    may_clear,
    some_of,
    timelines,
    without,
)
from gradsight.domain.events import Backward, Clear, GradientAccess, Step
from gradsight.domain.guards import FALSE, TRUE, Guard, Origin
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Entry, Event, Trace
from gradsight.fixes import clears, reads
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import (
    argument,
    receiver,
)


@dataclass(frozen=True)
class StaleGradients(Fault):
    owner: Site | None  # the optimizer, or the weight of a hand-written update
    backward: Site | None  # the first backward that leads up to the step
    is_by_hand: bool
    cycle: Cycle | None


def detect(trace: Trace) -> Iterator[StaleGradients]:
    tally = Tally[Step](trace)
    for entry in trace.entries:
        if not entry.complete:
            continue
        stale: dict[Step, list[Guard]] = {}
        clean: dict[Step, list[Guard]] = {}
        for timeline in timelines(entry):
            if _is_optimizer(entry, timeline) and not _may_be_cleared(trace, timeline):
                _follow(timeline, stale, clean)
        # Where gradients are cleared one by one, a loop that was sampled may have missed some.
        by_hand = any(isinstance(event.owner, Tensor) for event in entry.all(Clear))
        for step, runs in stale.items():
            if step.at.loop is not None:
                tally.add(step.at, without(some_of(runs), clean[step] if by_hand else ()), step)
    for step, verdict in tally.verdicts():
        backward = _first_backward(step)
        yield StaleGradients(
            step.at.site,
            verdict,
            _optimizer_expression(step),
            backward.at.site if backward else None,
            isinstance(step.optimizer, Tensor),
            cycle(step),
        )


def _is_optimizer(entry: Entry, timeline: Timeline) -> bool:
    """False for an unknown object that has `step()` but no `zero_grad()`, and so may be a scheduler.

    If nothing is cleared at all, one that steps right after a backward counts as the optimizer.
    """
    owner, cleared = timeline.unknown_optimizer, entry.all(Clear)
    if owner is None or cleared:
        return owner is None or any(clear.owner is owner for clear in cleared)
    events = [event for event in entry.events if isinstance(event, Step | Backward)]
    return not any(isinstance(event, Step) and event.parameters for event in events) and any(
        isinstance(before, Backward) and isinstance(event, Step) and event.optimizer is owner
        for before, event in pairwise(events)
    )


def _may_be_cleared(trace: Trace, timeline: Timeline) -> bool:
    """Whether the gradients may be cleared in a way that is not tracked.

    A buffer that was assigned to `.grad` can be zeroed under its own name. A clear and a step that each come
    on every Nth pass may be in sync, as with `i % n == 0` and `(i + 1) % n == 0`.
    """
    events = [event for event, _ in timeline.events]
    changes = (e for e in events if isinstance(e, GradientAccess) and e.leaf is not None and may_clear(e))
    if any(isinstance(getattr(e.at.site.node, "ctx", None), ast.Store) for e in changes):
        return True

    def remainders(kind: type[Event]) -> set[int]:
        ranks = (rank for event in events if isinstance(event, kind) for rank in event.at.guard.ranks())
        return {rank for rank in ranks if trace.logic.origins.get(rank) is Origin.PERIODIC}

    # What the backward depends on too, such as a logger's interval, does not tell the two apart.
    return all((own := remainders(kind)) and own - remainders(Backward) for kind in (Clear, Step))


def _follow(timeline: Timeline, stale: dict[Step, list[Guard]], clean: dict[Step, list[Guard]]) -> None:
    fresh = FALSE
    applied: dict[object, Guard] = {}  # by optimizer and loop, since several may share a parameter
    for event, guard in timeline.events:
        if any(runs.is_larger_than(MAX_NODES) for runs in (fresh, *applied.values())):
            # The guards are too large to follow, so these parameters count as cleared.
            for step in (step for step, _ in timeline.events if isinstance(step, Step)):
                clean.setdefault(step, []).append(TRUE)
            return
        if isinstance(event, Backward):
            fresh |= guard
        elif isinstance(event, Step):
            if event.parameters is None and timeline.unknown_optimizer is None:
                continue
            key = (event.optimizer, event.at.loop and event.at.loop.loop)
            old = applied.get(key, FALSE)
            stale.setdefault(event, []).append(guard & old & fresh)
            clean.setdefault(event, []).append(guard & ~old & fresh)
            applied[key], fresh = old | (guard & fresh), fresh & ~guard
        elif not isinstance(event, GradientAccess) or may_clear(event):
            fresh &= ~guard
            applied = {owner: left for owner, old in applied.items() if (left := old & ~guard)}


def _optimizer_expression(step: Step) -> Site | None:
    """`optimizer` in `optimizer.step()` and in `scaler.step(optimizer)`."""
    if isinstance(step.at.site.node, ast.Attribute):  # the `w.grad` of a hand-written step
        return step.at.site.at(step.at.site.node.value)
    given = argument(step.at.site, 0)
    return given if given is not None and not step.has_closure else receiver(step.at.site)


def _first_backward(step: Step) -> Backward | None:
    """The first of the backward calls that lead up to this step."""
    events = step.at.entry.events
    first = None
    for event in reversed(events[: events.index(step)]):
        if isinstance(event, Backward):
            first = event
        elif isinstance(event, Step) and first is not None:
            break
    return first


def render(fault: StaleGradients) -> Wording:
    problem = (
        f"The gradients of {named(fault.owner, 'this optimizer')} are never cleared between its steps"
        f"{fault.verdict.when}, so each step also applies those of all earlier batches."
    )
    return Wording(problem, [Link(fault.backward, "this adds to them")])


def fixes(fault: StaleGradients) -> Iterator[Fix | None]:
    if slip := uncalled(fault.site, "zero_grad"):
        yield reads.called(slip)
    elif fault.owner is not None and fault.cycle is not None:
        yield clears.inserted(fault.cycle, fault.owner, fault.site, fault.is_by_hand)


RULE = Rule(
    name="missing-zero-grad",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
)
