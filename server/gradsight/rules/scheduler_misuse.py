"""The learning rate does not follow the schedule that was written.

A scheduler moves one step for each call of its `step()`, and only the optimizer that it was made with.

| The mistake | What happens |
|---|---|
| Stepped for each batch, with a length in epochs | The schedule is over within the first epochs. `OneCycleLR` raises "Tried to step … times. The specified number of total steps is …" |
| Stepped for each epoch, with a length in batches | It never gets past its start |
| Never stepped, or only after the training | The rate keeps its first value |
| Its optimizer was replaced | The new optimizer's rate never changes |
| `ReduceLROnPlateau.step()` with no metric | Python raises "ReduceLROnPlateau.step() missing 1 required positional argument: 'metrics'" |
| Stepped before the optimizer's first step (a hint) | The first rate is skipped, and PyTorch warns "Detected call of `lr_scheduler.step()` before `optimizer.step()`" |

gradsight can tell epochs from batches only if the length is computed from your loops' bounds, as in
`T_max=epochs` with `range(epochs)`, or `epochs * len(loader)`. Warm restarts, cyclic schedules and
`step(epoch)` are not checked.

Wrong:

```python
epochs, batches = 3, [(x, y)] * 5
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=epochs)
for _ in range(epochs):
    for inputs, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        scheduler.step()
```

Right:

```python
epochs, batches = 3, [(x, y)] * 5
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=epochs)
for _ in range(epochs):
    for inputs, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    scheduler.step()
```

Fixes: move or add the step, pass the metric, or create the scheduler again. All are unsafe, because each
changes the learning rates. With gradient accumulation, a length that counts every batch gets a step for every
batch.
"""  # noqa: E501

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.backwards import loss_expression, real_backwards
from gradsight.diagnostics.certainty import Tally, Verdict, judge
from gradsight.diagnostics.findings import Fix, Premise, Role
from gradsight.diagnostics.frames import beside
from gradsight.diagnostics.gates import Facts, Reason, gates
from gradsight.diagnostics.passes import is_in_try, is_run_by_framework, shared_depth
from gradsight.diagnostics.phrases import cited
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.schedules import Schedule, schedules
from gradsight.domain.events import Bind, Step
from gradsight.domain.step_events import SchedulerStep
from gradsight.domain.trace import Trace
from gradsight.domain.values import integer
from gradsight.fixes import schedulers
from gradsight.syntax.files import Site

NO_METRIC = "ReduceLROnPlateau.step() missing 1 required positional argument: 'metrics'"
OVERRUN = "Tried to step … times. The specified number of total steps is …"
TOO_EARLY = "Detected call of `lr_scheduler.step()` before `optimizer.step()`"


@dataclass(frozen=True)
class WrongUnit(Fault):
    made_at: Site
    is_too_often: bool
    counted: Site  # the loop whose passes the length counts
    training: Site  # the code that the step should follow
    raises: bool = False


@dataclass(frozen=True)
class NeverStepped(Fault):
    step: Site  # the optimizer's step
    training: Site | None  # the code that a step should follow; None if it needs a metric
    is_per_batch: bool
    late_step: Site | None = None  # the scheduler's only step, after the training


@dataclass(frozen=True)
class ReplacedOptimizer(Fault):
    made_at: Site
    replacement: Site
    step: Site  # the new optimizer's step
    making: tuple[Site, Site]  # the code that leads to `made_at` and to `replacement`, in one function


@dataclass(frozen=True)
class MissingMetric(Fault):
    made_at: Site
    loss: Site | None  # the variable with the latest loss


@dataclass(frozen=True)
class EarlyStep(Fault):
    step: Site  # the optimizer's step
    call: Site
    training: Site


@dataclass(frozen=True)
class Overrun(Fault):
    """The probe saw the scheduler raise for too many steps, but cannot tell which loop its length counts."""

    made_at: Site | None
    length: int


Misuse = WrongUnit | NeverStepped | ReplacedOptimizer | MissingMetric | EarlyStep | Overrun


def detect(trace: Trace) -> Iterator[Misuse]:
    yield from _without_metric(trace)
    for entry in trace.entries:
        for schedule in schedules(trace, entry) if not is_run_by_framework(entry) else ():
            checks = (_replaced, _never_stepped, _wrong_unit, _too_early)
            if fault := next(filter(None, (check(trace, schedule) for check in checks)), None):
                yield fault


def _without_metric(trace: Trace) -> Iterator[MissingMetric]:
    tally = Tally[SchedulerStep](trace)
    for step in trace.all(SchedulerStep):
        if step.lacks_metric and not is_in_try(step.at.site):
            tally.add(step.at, step.at.guard, step)
    for step, verdict in tally.verdicts():
        yield MissingMetric(step.at.site, verdict, step.made.at.site, _latest_loss(step))


def _latest_loss(step: SchedulerStep) -> Site | None:
    events, scope = step.at.entry.events, step.at.site.scope
    binds = (e for e in reversed(events[: events.index(step)]) if isinstance(e, Bind) and e.holder)
    found = [bind.at.site for bind in binds if bind.value.loss and bind.at.site.scope is scope]
    found += filter(None, map(loss_expression, real_backwards(step.at.entry)))
    return next((site for site in found if site.scope is scope and hasattr(site.node, "ctx")), None)


def _work(schedule: Schedule, update: Step, depth: int) -> Site:
    """What a step should follow. A length that counts all passes needs one on each, even in accumulation."""
    training, unit = schedule.work_in(update, depth), schedule.unit(update)
    loop = schedule.loops(update)[depth - 1].loop
    if unit and unit.is_exact and depth - 1 in unit.loops and isinstance(loop.node, ast.For):
        return _outside(update, training, loop.at(loop.node.body[0]), Reason.COUNT)
    return training


def _outside(update: Step, training: Site, start: Site, *reasons: Reason) -> Site:
    """The outermost `if` below `start` that gates the training for such a reason, or else the training."""
    if training.scope is not start.scope:
        return training
    found = gates(start, [training], Facts(update.at.entry.accumulation_flags))
    return next((gate.statement for gate in found if gate.reason in reasons and not gate.is_exit), training)


def _replaced(trace: Trace, schedule: Schedule) -> ReplacedOptimizer | None:
    for step, new, other, runs in schedule.steps_beside_replacement():
        if verdict := judge(trace, runs, step.at.guard & other.at.guard):
            made = schedule.made.at
            making = beside(made, new.at), beside(new.at, made)
            return ReplacedOptimizer(step.at.site, verdict, made.site, new.at.site, other.at.site, making)
    return None


def _never_stepped(trace: Trace, schedule: Schedule) -> NeverStepped | None:
    made = schedule.made
    if not schedule.is_idle() or (verdict := judge(trace, made.at.guard, made.at.context)) is None:
        return None
    update = schedule.updates[0]
    loops, unit = schedule.loops(update), schedule.unit(update)
    # If the length does not show that it counts batches, assume epochs.
    is_per_batch = len(loops) == 1 or bool(unit and len(loops) - 1 in unit.loops)
    training = None if schedule.needs_metric else _work(schedule, update, len(loops) if is_per_batch else 1)
    late = schedule.steps[0].at.site if schedule.steps else None
    return NeverStepped(late or made.at.site, verdict, update.at.site, training, is_per_batch, late)


def _wrong_unit(trace: Trace, schedule: Schedule) -> WrongUnit | None:
    if (mismatch := schedule.mismatch()) is None:
        return None
    step, update, unit, depth = mismatch
    if (verdict := judge(trace, step.at.guard, step.at.context)) is None:
        return None
    loops = schedule.loops(update)
    is_too_often = depth < len(schedule.loops(step))
    raises = is_too_often and unit.is_exact and schedule.ends_with_error
    if raises and not any((integer(n) or 0) > 1 for n in trace.loop_lengths.get(loops[-1].number, ())):
        verdict = verdict.given(Premise.DATA, "an epoch has more than one batch")
    training = _work(schedule, update, depth)
    counted = loops[depth - 1].loop
    return WrongUnit(step.at.site, verdict, schedule.made.at.site, is_too_often, counted, training, raises)


def _too_early(trace: Trace, schedule: Schedule) -> EarlyStep | None:
    if (pair := schedule.first_steps_reversed()) is None:
        return None
    step, update = pair
    verdict: Verdict | None = judge(trace, step.at.guard, update.at.guard & schedule.made.at.guard)
    depth = shared_depth(step.at, update.at) - shared_depth(step.at, schedule.made.at)
    training = schedule.work_in(update, depth)
    if training.scope is not (call := beside(step.at, update.at)).scope:
        training = beside(update.at, step.at)
    unit = schedule.unit(update)
    if not (unit and unit.loops and not unit.is_exact):  # a divided length counts the optimizer's steps
        training = _outside(update, training, call, Reason.COUNT, Reason.UNKNOWN)
    return verdict and EarlyStep(step.at.site, verdict, update.at.site, call, training)


def render(fault: Misuse) -> Wording:
    site, when = fault.site, fault.verdict.when
    match fault:
        case WrongUnit():
            made, loop = fault.made_at.place(site), fault.counted.place(site)
            problem = (
                f"{site.quoted()} runs for each batch, but the length of the schedule from {made} counts the "
                f"epochs of the loop at {loop}, so the schedule is over far too soon"
                if fault.is_too_often
                else f"{site.quoted()} runs once an epoch, but the length of the schedule from {made} counts "
                f"the batches of the loop at {loop}, so the schedule never gets past its start"
            )
            links = [Link(fault.made_at, "the scheduler")]
            return Wording(
                f"{problem}{'' if fault.raises else when}.", links, OVERRUN if fault.raises else ""
            )
        case NeverStepped():
            problem = (
                f"{site.quoted()} runs only after the training"
                if fault.late_step
                else "Nothing steps this scheduler"
            )
            problem += f"{when}, so the learning rate keeps its first value."
            return Wording(problem, [Link(fault.step, "the optimizer steps here", Role.USE)])
        case ReplacedOptimizer():
            problem = (
                f"The scheduler from {fault.made_at.place(site)} is tied to an optimizer that no longer steps"
                f"{when}. {cited(fault.step, site)} uses the one from {fault.replacement.place(site)}, whose "
                "learning rate it does not change."
            )
            return Wording(
                problem, [Link(fault.made_at, "the scheduler"), Link(fault.replacement, "the new optimizer")]
            )
        case MissingMetric():
            problem = f"{site.quoted()} gives a `ReduceLROnPlateau` no metric to watch."
            return Wording(problem, [Link(fault.made_at, "the scheduler")], NO_METRIC, "Python")
        case Overrun():
            problem = f"{site.quoted()} runs more often than its schedule has steps, which is {fault.length}."
            return Wording(problem, [Link(fault.made_at, "the scheduler")], OVERRUN)
        case EarlyStep():
            problem = (
                f"{site.quoted()} runs before the optimizer's first step{when}, so the first learning rate "
                "is skipped and every later one comes a step early."
            )
            return Wording(problem, [Link(fault.step, "the optimizer's step", Role.USE)], level="hint")


def fixes(fault: Misuse) -> Iterator[Fix | None]:
    match fault:
        case WrongUnit():
            title = f"Step it once for each {'epoch' if fault.is_too_often else 'batch'}"
            yield schedulers.moved_behind(fault.site, fault.training, title)
        case NeverStepped(training=Site() as training):
            unit = "step" if fault.is_per_batch else "epoch"
            if fault.late_step:
                yield schedulers.moved_behind(fault.late_step, training, f"Step it once for each {unit}")
            else:
                yield schedulers.stepped_behind(fault.site, training, unit)
        case ReplacedOptimizer():
            yield schedulers.made_anew(*fault.making)
        case MissingMetric(loss=Site() as loss):
            yield schedulers.given_metric(fault.site, loss)
        case EarlyStep():
            yield schedulers.moved_behind(fault.call, fault.training, "Step it after the optimizer")


RULE = Rule(
    name="scheduler-misuse",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    shows_late=True,
    explains=(NO_METRIC, OVERRUN, TOO_EARLY),
)
