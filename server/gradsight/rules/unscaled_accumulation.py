"""Gradients are accumulated over several batches, but the loss is not divided by their number.

Gradients add up, so backward per sample or per micro-batch equals one backward of the sum. To get the
gradient of the mean over all of them, divide each loss by their number. Summing may be meant, so this is
a hint.

Wrong:

```python
for part, labels in zip(x.chunk(4), y.chunk(4)):
    F.cross_entropy(model(part), labels).backward()
optimizer.step()
```

Right:

```python
for part, labels in zip(x.chunk(4), y.chunk(4)):
    (F.cross_entropy(model(part), labels) / 4).backward()
optimizer.step()
```

Fix: divide by the count, where the loop or the step's condition shows it. It is never safe, since it changes
the size of the step.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from gradsight.diagnostics.backwards import BackwardSite
from gradsight.diagnostics.certainty import judge
from gradsight.diagnostics.cycles import since_last_step
from gradsight.diagnostics.findings import Fix, Role
from gradsight.diagnostics.forwards import Way, way_to
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.strays import stray_backwards
from gradsight.diagnostics.timelines import Timeline, timelines
from gradsight.domain.events import Backward, GradientAccess, Step
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Trace
from gradsight.fixes import reductions
from gradsight.syntax.files import Site


@dataclass(frozen=True)
class UndividedLoss(Fault):
    backward: BackwardSite
    has_gradient: bool  # the backward is given a `gradient` argument
    step: Site


def detect(trace: Trace) -> Iterator[UndividedLoss]:
    stray_ways = cache(_stray_ways)
    for entry in trace.entries if not trace.has_gradient_hooks else ():  # a hook may divide the gradients
        if not entry.complete or any(event.changes for event in entry.all(GradientAccess)):
            continue
        for timeline in timelines(entry):
            for runs, event, step in _accumulations(timeline):
                verdict = judge(trace, runs, step.at.guard)
                if verdict and way_to(event.at) not in stray_ways(step):
                    has_gradient = any(root.gradient is not None for root in event.roots)
                    yield UndividedLoss(
                        event.at.site, verdict, BackwardSite.of(event), has_gradient, step.at.site
                    )


def _accumulations(timeline: Timeline) -> Iterator[tuple[Guard, Backward, Step]]:
    once: dict[object, Guard] = {}
    twice: dict[Backward, Guard] = {}
    for event, guard in timeline.events:
        if isinstance(event, Backward):
            if (
                event.at.loop
                and event.function != "wrapper"
                and all(r.scaling == "mean" for r in event.roots)
            ):
                # Backward calls on different losses add up terms, not batches.
                key = (event.at.site, event.at.callers, *(root.value.tensor.site for root in event.roots))
                twice[event] = guard & once.get(key, FALSE)
                once[key] = guard | once.get(key, FALSE)
        elif not isinstance(event, GradientAccess):
            if isinstance(event, Step) and not _divides(event):
                yield from (
                    (fault & guard, backward, event) for backward, fault in twice.items() if fault & guard
                )
            once = {key: left for key, held in once.items() if (left := held & ~guard)}
            twice = {key: left for key, held in twice.items() if (left := held & ~guard)}


def _stray_ways(step: Step) -> set[Way]:
    """The ways to backward calls that are not made for this step at all, as in an attack's iterations."""
    strays = stray_backwards(step, since_last_step(step))
    return {way_to(each.at) for each, is_sure in strays.items() if is_sure}


def _divides(step: Step) -> bool:
    """Whether it is a hand-written update with a division, such as `w -= lr * w.grad / n`."""
    code = ast.walk(step.at.site.statement)
    return isinstance(step.optimizer, Tensor) and any(isinstance(node, ast.Div) for node in code)


def render(fault: UndividedLoss) -> Wording:
    problem = (
        "Several mean losses add their gradients here before one step, so the step is that many times larger "
        "than for their mean. Divide by their number, unless the sum is meant."
    )
    return Wording(problem, [Link(fault.step, "the step", Role.USE)])


def fixes(fault: UndividedLoss) -> Iterator[Fix | None]:
    yield reductions.divided(fault.backward, fault.has_gradient, fault.step)


RULE = Rule(
    name="unscaled-accumulation",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    level="hint",
)
