"""`zero_grad`, `backward` and `step` are in an order that throws gradients away.

`zero_grad()` stands between the backward and the step, or inside the loop that should accumulate; the
optimizer steps though nothing calls backward; or it never steps. Nothing raises, and the model does not
learn from those batches.

Wrong:

```python
for _ in range(3):
    F.cross_entropy(model(x), y).backward()
    optimizer.zero_grad()
    optimizer.step()
```

Right:

```python
for _ in range(3):
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
```

Fixes: move `zero_grad()` behind the step, or add the missing call.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradsight.diagnostics.certainty import judge
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.diagnostics.pending_calls import may_yet_call_backward, may_yet_step
from gradsight.diagnostics.timelines import Timeline, timelines
from gradsight.domain import shapes
from gradsight.domain.choices import tensor_behind
from gradsight.domain.events import (
    Backward,
    Bind,
    Clear,
    Escape,
    GradientAccess,
    OptimizerMade,
    Step,
)
from gradsight.domain.guards import FALSE, Guard, Origin
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Entry, Trace
from gradsight.fixes import losses, rewrites

NAME = "step-order"


def check(trace: Trace) -> Iterator[Finding]:
    for entry in trace.entries:
        if entry.complete and not trace.has_gradient_hooks:
            yield from _cleared_too_early(trace, entry)
        if entry.complete and entry.finished:
            yield from _without_backward(entry)
            yield from _never_stepped(trace, entry)


def _cleared_too_early(trace: Trace, entry: Entry) -> Iterator[Finding]:
    """A backward all of whose gradients are cleared unused. A GAN rightly clears some of them."""
    used: dict[Backward, Guard] = {}
    lost: dict[Backward, list[tuple[Guard, Clear, Step]]] = {}
    for timeline in timelines(entry):
        for index, (event, guard) in enumerate(timeline.events):
            if isinstance(event, Backward):
                _follow(trace, timeline, index, event, guard, used, lost.setdefault(event, []))
    for backward, clears in lost.items():
        for guard, clear, step in clears[:3]:
            verdict = judge(trace, guard & ~used.get(backward, FALSE), backward.at.guard)
            if verdict is None or not _is_misplaced(entry, backward, clear, step):
                continue
            site = clear.at.site
            message = (
                f"{site.quoted()} clears the gradients of the backward at {backward.at.site.place(site)} "
                f"before a step has used them{verdict.when}."
            )
            finding = Finding(NAME, "warning", message, site.span).link(
                backward.at.site, "they are computed here"
            )
            yield finding.link(step.at.site, "the step").propose(*_reorder(backward, clear, step))
            break


def _is_misplaced(entry: Entry, backward: Backward, clear: Clear, step: Step) -> bool:
    """A warm-up pass, or what is left over when an accumulating loop ends, is rightly dropped."""
    own, around = backward.at.loop, clear.at.loop
    while around is not None and own is not None and around.loop != own.loop:
        around = around.outer
    between = entry.events[entry.events.index(clear) : entry.events.index(step)]
    return (own is not None and around is not None) or not any(isinstance(e, Backward) for e in between)


def _follow(
    trace: Trace,
    timeline: Timeline,
    index: int,
    backward: Backward,
    pending: Guard,
    used: dict[Backward, Guard],
    lost: list[tuple[Guard, Clear, Step]],
) -> None:
    later = timeline.events[index + 1 :]
    for position, (event, guard) in enumerate(later):
        if isinstance(event, Backward) or not (met := pending & guard):
            continue
        owner = timeline.unknown_optimizer
        if isinstance(event, Escape) and owner is not None:
            if not any(value in (owner, getattr(owner, "owner", None)) for value in event.objects):
                continue  # whoever gets only the model cannot step
        if not isinstance(event, Clear):
            used[backward] = used.get(backward, FALSE) | met
            continue
        if (event.parameters is None) != (owner is not None) or (
            owner is not None and event.owner is not owner
        ):
            continue  # it may be about other parameters
        step = next((e for e, _ in later[position:] if isinstance(e, Step)), None)
        # A clear on every Nth pass is tied to the step's own count in a way that is not followed.
        own = guard.ranks() - backward.at.guard.ranks()
        is_periodic = any(trace.logic.origins.get(rank) is Origin.PERIODIC for rank in own)
        if step is not None and (not is_periodic or event.at.guard is step.at.guard):
            lost.append((met, event, step))
        pending &= ~guard


def _reorder(backward: Backward, clear: Clear, step: Step) -> Iterator[Fix]:
    first, second, third = (rewrites.statement_of(event.at.site) for event in (backward, clear, step))
    if not first.scope is second.scope is third.scope:
        return
    block = rewrites.siblings(first)
    if third.node in block[: block.index(first.statement)]:
        yield Fix(
            f"Move {third.quoted(30)} behind the backward", rewrites.move_after(third, first), group="order"
        )
    yield Fix(f"Move {second.quoted(30)} behind the step", rewrites.move_after(second, third), group="order")


def _is_handled_elsewhere(entry: Entry, parameters: dict[Tensor, Guard]) -> bool:
    return any(event.leaf is None or event.leaf in parameters for event in entry.all(GradientAccess)) or any(
        tensor in parameters for event in entry.all(Escape) for tensor in event.parameters
    )


def _without_backward(entry: Entry) -> Iterator[Finding]:
    backwards = entry.all(Backward)
    escapes = (value for event in entry.all(Escape) for value in event.objects)
    if any(tensor and tensor.loss and tensor.grad for tensor in map(tensor_behind, escapes)):
        return
    for step in entry.all(Step):
        parameters, loop = step.parameters or {}, step.at.loop
        is_optimizer = parameters or any(clear.owner is step.optimizer for clear in entry.all(Clear))
        if loop is None or not is_optimizer or _is_handled_elsewhere(entry, parameters):
            continue
        if backwards or may_yet_call_backward(entry):
            continue
        computed = [
            bind
            for bind in entry.all(Bind)
            if bind.at.loop is loop and bind.holder and bind.value.loss and bind.value.grad
            if shapes.is_single(bind.value.shape) and entry.events.index(bind) < entry.events.index(step)
        ]
        if computed:
            message = (
                f"{step.at.site.quoted()} has no gradients to apply: nothing calls backward on the loss."
            )
            loss, statement = computed[-1].at.site, rewrites.statement_of(step.at.site)
            code = f"{loss.text}.backward()"
            fix = (
                Fix(f"Insert `{code}`", rewrites.line_before(statement, code))
                if loss.scope is statement.scope
                else None
            )
            yield Finding(NAME, "warning", message, step.at.site.span).link(loss, "the loss").propose(fix)


def _never_stepped(trace: Trace, entry: Entry) -> Iterator[Finding]:
    steps = entry.all(Step)
    if any(step.parameters is None for step in steps) or not any(b.at.loop for b in entry.all(Backward)):
        return
    if may_yet_step(entry):
        return
    stepped = {tensor for step in steps for tensor in step.parameters or ()}
    for made in trace.all(OptimizerMade):
        clears = [clear for clear in entry.all(Clear) if clear.owner is made.optimizer and clear.at.loop]
        is_in_use = clears or (not steps and made.at.entry is entry and entry.function is None)
        if not is_in_use or stepped & made.parameters.keys() or _is_handled_elsewhere(entry, made.parameters):
            continue
        for event in losses.real_backwards(entry):
            feeds_it = any(leaf in made.parameters for leaf in event.leaves)
            if event.at.loop is None or not feeds_it or stepped & event.leaves.keys():
                continue
            site = event.at.site
            message = f"The optimizer from {made.at.site.place(site)} never steps, so no weight changes."
            finding = Finding(NAME, "warning", message, site.span).link(made.at.site, "the optimizer")
            owner = rewrites.receiver(clears[0].at.site) if clears else None
            if owner is not None and owner.scope is site.scope:
                code = f"{owner.text}.step()"
                finding.propose(
                    Fix(f"Insert `{code}`", rewrites.line_after(rewrites.statement_of(site), code))
                )
            yield finding
            break
