"""Backward and step repeat, and that optimizer's gradients are never cleared in between.

`backward()` adds to `.grad`, so each step also applies the gradients of all earlier batches. A
hand-written update such as `w -= lr * w.grad` counts as a step.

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

Fix: insert `zero_grad()`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import Tally
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.diagnostics.timelines import Timeline, timelines
from gradsight.domain.events import Backward, Clear, GradientAccess, Step
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Entry, Trace
from gradsight.fixes import losses, rewrites
from gradsight.syntax.files import Site

NAME = "missing-zero-grad"


def check(trace: Trace) -> Iterator[Finding]:
    tally = Tally[Step](trace)
    for entry in trace.entries:
        if not entry.complete:
            continue
        stale: dict[Step, Guard] = {}
        clean: dict[Step, Guard] = {}
        for timeline in timelines(entry):
            if _is_optimizer(entry, timeline):
                _follow(timeline, stale, clean)
        # Where gradients are cleared one by one, a loop that was sampled may have missed some.
        by_hand = any(isinstance(event.owner, Tensor) for event in entry.all(Clear))
        for step, fault in stale.items():
            if step.at.loop is not None:
                tally.add(step.at, fault & ~clean[step] if by_hand else fault, step)
    for step, verdict in tally.verdicts():
        name = losses.named(optimizer_expression(step), "this optimizer")
        message = (
            f"The gradients of {name} are never cleared between its steps{verdict.when}, "
            "so each step also applies those of all earlier batches."
        )
        backward = _first_backward(step)
        finding = Finding(NAME, "warning", message, step.at.site.span)
        yield finding.link(backward.at.site if backward else None, "this adds to them").propose(
            _fix(step, backward)
        )


def _is_optimizer(entry: Entry, timeline: Timeline) -> bool:
    """Something unknown that is stepped but never cleared may be a scheduler."""
    owner, clears = timeline.unknown_optimizer, entry.all(Clear)
    return owner is None or not clears or any(clear.owner is owner for clear in clears)


def _follow(timeline: Timeline, stale: dict[Step, Guard], clean: dict[Step, Guard]) -> None:
    fresh = FALSE
    applied: dict[object, Guard] = {}  # by optimizer and loop, since several may share a parameter
    for event, guard in timeline.events:
        if isinstance(event, Backward):
            fresh |= guard
        elif isinstance(event, Step):
            if event.parameters is None and timeline.unknown_optimizer is None:
                continue
            key = (event.optimizer, event.at.loop and event.at.loop.loop)
            old = applied.get(key, FALSE)
            stale[event] = stale.get(event, FALSE) | (guard & old & fresh)
            clean[event] = clean.get(event, FALSE) | (guard & ~old & fresh)
            applied[key], fresh = old | (guard & fresh), fresh & ~guard
        elif not isinstance(event, GradientAccess) or event.changes:
            fresh &= ~guard
            applied = {owner: old & ~guard for owner, old in applied.items()}


def optimizer_expression(step: Step) -> Site | None:
    """`optimizer` in `optimizer.step()` and in `scaler.step(optimizer)`."""
    if isinstance(step.at.site.node, ast.Attribute):  # the `w.grad` of a hand-written step
        return step.at.site.at(step.at.site.node.value)
    given = rewrites.argument(step.at.site, 0)
    return given if given is not None and not step.has_closure else rewrites.receiver(step.at.site)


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


def _fix(step: Step, backward: Backward | None) -> Fix | None:
    owner, statement = optimizer_expression(step), rewrites.statement_of(step.at.site)
    if owner is None:
        return None
    if isinstance(step.optimizer, Tensor):
        code = f"{owner.text}.grad = None"
        return Fix(f"Insert `{code}` after the update", rewrites.line_after(statement, code))
    code = f"{owner.text}.zero_grad()"
    start = backward and rewrites.statement_of(backward.at.site)
    if start and (step.has_closure or start.node in rewrites.siblings(statement)):
        return Fix(f"Insert `{code}` before the backward", rewrites.line_before(start, code))
    return Fix(f"Insert `{code}` after the step", rewrites.line_after(statement, code))
