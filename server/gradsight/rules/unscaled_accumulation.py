"""Several mean-reduced backward passes feed one step, undivided.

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

Fix: divide by the count, where the loop or the step's condition shows it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import judge
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.diagnostics.timelines import Timeline, timelines
from gradsight.domain.events import Backward, GradientAccess, Step
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.trace import Trace
from gradsight.fixes import losses, rewrites

NAME = "unscaled-accumulation"
_MESSAGE = (
    "Several mean losses add their gradients here before one step, so the step is that many times larger "
    "than for their mean. Divide by their number, unless the sum is meant."
)


def check(trace: Trace) -> Iterator[Finding]:
    for entry in trace.entries:
        if not entry.complete or any(event.changes for event in entry.all(GradientAccess)):
            continue
        for timeline in timelines(entry):
            for fault, backward, step in _accumulations(timeline):
                if judge(trace, fault, step.at.guard):
                    finding = Finding(NAME, "hint", _MESSAGE, backward.at.site.span)
                    yield finding.link(step.at.site, "the step").propose(_divide(backward, step))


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
                # Passes over different losses are a sum of terms, not of batches.
                key = (event.at.site, event.at.callers, *(root.value.tensor.site for root in event.roots))
                twice[event] = guard & once.get(key, FALSE)
                once[key] = guard | once.get(key, FALSE)
        elif not isinstance(event, GradientAccess):
            if isinstance(event, Step):
                yield from (
                    (fault & guard, backward, event) for backward, fault in twice.items() if fault & guard
                )
            once = {key: held & ~guard for key, held in once.items()}
            twice = {key: left for key, held in twice.items() if (left := held & ~guard)}


def _count(backward: Backward, step: Step) -> str | None:
    site = backward.at.site
    for node in step.at.site.file.ancestors(step.at.site.node) if step.at.site.scope is site.scope else ():
        for part in ast.walk(node.test) if isinstance(node, ast.If) else ():
            if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Mod):
                return ast.unparse(part.right) if not isinstance(part.right, ast.BinOp) else None
    loop = next((node for node in site.file.ancestors(site.node) if isinstance(node, ast.For)), None)
    if loop is None or step.at.site.node in ast.walk(loop):
        return None
    source = loop.iter
    while (
        isinstance(source, ast.Call)
        and getattr(source.func, "id", "") in ("enumerate", "zip")
        and source.args
    ):
        source = source.args[0]
    if isinstance(source, ast.Call) and len(source.args) == 1 and not isinstance(source.args[0], ast.BinOp):
        is_count = getattr(source.func, "id", "") == "range" or getattr(source.func, "attr", "") == "chunk"
        return ast.unparse(source.args[0]) if is_count else None
    return f"len({ast.unparse(source)})" if isinstance(source, ast.Name | ast.Attribute) else None


def _divide(backward: Backward, step: Step) -> Fix | None:
    count, loss = _count(backward, step), losses.loss_expression(backward)
    if backward.roots[0].gradient is not None:
        loss = rewrites.argument(
            backward.at.site, int(backward.function != "backward"), "gradient", "grad_tensors"
        )
        if loss is not None and isinstance(loss.node, ast.List | ast.Tuple):
            loss = loss.at(loss.node.elts[0]) if len(loss.node.elts) == 1 else None
    if count is None or loss is None:
        return None
    is_receiver = isinstance(loss.file.parents[loss.node], ast.Attribute)
    edits = rewrites.suffixed(loss, f" / {count}")
    if is_receiver and len(edits) == 1:
        edits = (rewrites.before(loss, "("), rewrites.after(loss, f" / {count})"))
    return Fix(f"Divide by `{count}`", edits)
