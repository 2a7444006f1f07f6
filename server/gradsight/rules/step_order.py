"""`zero_grad`, `backward` and `step` are in an order that throws gradients away.

`zero_grad()` comes between the backward and the step, or inside the loop that should accumulate; the
optimizer steps though nothing calls backward; or it never steps, as with `optimizer.step` without `()`. Each
optimizer is checked separately. Nothing raises, and the model does not learn from those batches.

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

Fixes: move `zero_grad()` after the step, or add the missing call or its `()`. If the step can be skipped, as
for a loss that is not finite, `zero_grad()` moves before the backward instead. All are unsafe, because each
changes what is trained.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from gradsight.diagnostics.backwards import real_backwards
from gradsight.diagnostics.certainty import CERTAIN, Verdict, judge
from gradsight.diagnostics.clip_effects import is_norm_used
from gradsight.diagnostics.cycles import Cycle, cycle, gates_between
from gradsight.diagnostics.findings import Fix, Role
from gradsight.diagnostics.forwards import way_to
from gradsight.diagnostics.frames import beside, uncalled
from gradsight.diagnostics.gates import Gate
from gradsight.diagnostics.passes import passes, shared_depth
from gradsight.diagnostics.pending_calls import may_yet_call_backward, may_yet_step
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.timelines import MAX_NODES, Timeline, timelines, until_next_backward, without
from gradsight.domain import shapes
from gradsight.domain.choices import tensor_behind
from gradsight.domain.events import Backward, Bind, Clear, Escape, GradientAccess, OptimizerMade, Step
from gradsight.domain.guards import TRUE, UNSURE, Guard, Origin
from gradsight.domain.step_events import Clip
from gradsight.domain.tape import reach
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Entry, Event, Trace
from gradsight.domain.values import Unknown, Value
from gradsight.fixes import clears, reads, steps
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import (
    receiver,
)

_NO_UPDATE = {"zero_grad", "param_groups", "state_dict"}


@dataclass(frozen=True)
class EarlyClear(Fault):
    backward: Site
    step: Site
    cycle: Cycle | None
    last_step: Site  # of the steps that need the cleared gradients
    work: Site  # the backward, or the last clip or other change of its gradients


@dataclass(frozen=True)
class MissingBackward(Fault):
    loss: Site  # the variable that holds the loss
    gates: tuple[Gate, ...] = ()  # between the loss and the step


@dataclass(frozen=True)
class MissingStep(Fault):
    made_at: Site  # where the optimizer is made
    optimizer: Site | None  # `opt` in `opt.zero_grad()`
    is_unknown: bool = False  # the optimizer is unknown, so `made_at` equals `optimizer`


@dataclass(frozen=True)
class MissingBrackets(Fault):
    is_step: bool  # true for `step`, false for `backward`


@dataclass(frozen=True)
class EmptyStep(Fault):
    """The probe saw a step with no gradients, but not what cleared them."""

    backward: Site


Misordered = EarlyClear | EmptyStep | MissingBackward | MissingStep | MissingBrackets


class _Optimizers:
    """The optimizers that any entry makes, and the parameters that any entry steps."""

    def __init__(self, trace: Trace) -> None:
        self._made = trace.all(OptimizerMade)
        self._numbers: dict[int, list[int]] = {}  # by the optimizer's id
        for number, made in enumerate(self._made):
            self._numbers.setdefault(id(made.optimizer), []).append(number)
        self.stepped = _stepped(trace.all(Step))

    def made(self, ids: set[int]) -> list[OptimizerMade]:
        """Where the optimizers with these ids are made, in the trace's order."""
        return [self._made[n] for n in sorted(n for each in ids for n in self._numbers.get(each, ()))]


def _stepped(steps: list[Step]) -> set[Tensor]:
    return {tensor for step in steps for tensor in step.parameters or ()}


def detect(trace: Trace) -> Iterator[Misordered]:
    optimizers = _Optimizers(trace)
    for entry in trace.entries:
        if slips := list(_without_brackets(entry)):
            yield from slips
            continue
        is_hooked, is_whole = trace.has_gradient_hooks, entry.complete and entry.finished
        if entry.complete and not is_hooked:
            yield from _cleared_too_early(trace, optimizers, entry)
        if is_whole:
            yield from _without_backward(entry)
            yield from _never_stepped(optimizers, entry)
        if is_whole and not is_hooked:
            yield from _unknown_never_stepped(trace, entry)


def _without_brackets(entry: Entry) -> Iterator[MissingBrackets]:
    """A bare `loss.backward` beside a step, or a bare `optimizer.step` beside a backward."""
    steps, backwards = entry.all(Step), real_backwards(entry)
    if not steps and not backwards:
        return
    for method, events in (("backward", steps), ("step", backwards)):
        scopes = {site.scope: site for event in events for site in (*event.at.callers, event.at.site)}
        for site in scopes.values():
            if slip := uncalled(site, method):
                yield MissingBrackets(slip, CERTAIN, method == "step")


def _cleared_too_early(
    trace: Trace, optimizers: _Optimizers, entry: Entry
) -> Iterator[EarlyClear | MissingStep]:
    """Backward calls whose gradients are all cleared unused. Clearing only some is normal, as in a GAN."""
    used: dict[Backward, list[Guard]] = {}
    lost: dict[Backward, list[tuple[Guard, Clear, Step]]] = {}
    acquitted: set[Backward] = set()  # those with a gradient that is used on every run
    for timeline in sorted(timelines(entry), key=_doubt):
        for index, (event, guard) in enumerate(timeline.events):
            if isinstance(event, Backward) and event not in acquitted:
                known = len(used.setdefault(event, []))
                _follow(trace, timeline, index, event, guard, used, lost.setdefault(event, []))
                if guard is event.at.guard and not without(guard, used[event][known:]):
                    acquitted.add(event)
                    del lost[event]
    for backward, losses in lost.items():
        # The first clear is to blame. A later one may be right to drop them, as that of a GAN's critic is.
        losses.sort(key=lambda lost: (len(lost[0].ranks()), entry.events.index(lost[1])))
        for guard, clear, step in losses[:3]:
            verdict = judge(trace, without(guard, used.get(backward, ())), backward.at.guard)
            if verdict is None or not _is_misplaced(entry, backward, clear, step):
                continue
            idle = (fault for fault in _never_stepped(optimizers, entry, backward) if entry.finished)
            yield next(idle, None) or _early_clear(backward, clear, step, verdict)
            break


def _doubt(timeline: Timeline) -> int:
    """The sort key: timelines with few conditional events come first, as they usually settle the question."""
    return sum(guard is not event.at.guard for event, guard in timeline.events)


def _early_clear(backward: Backward, clear: Clear, step: Step, verdict: Verdict) -> EarlyClear:
    """Blame the function that makes all three calls, and not the methods of an optimizer's wrapper."""
    sites = beside(clear.at, backward.at), beside(backward.at, clear.at), beside(step.at, clear.at)
    if len({site.scope for site in sites}) != 1 or len(set(sites)) != 3:
        sites = clear.at.site, backward.at.site, step.at.site
    last, work = _last_step(clear, step), _last_work(backward, step)
    # Only a later pass shows what the end of the pass before has left in the gradients.
    repeats = (each for each in step.at.entry.all(Step) if way_to(each.at) == way_to(last.at))
    again = [each for each in repeats if each.optimizer is last.optimizer][:2][-1]
    last_site = sites[2] if last is step else beside(last.at, clear.at)
    return EarlyClear(sites[0], verdict, *sites[1:], cycle(again, clear), last_site, beside(work.at, step.at))


def _last_step(clear: Clear, step: Step) -> Step:
    """One clear may serve several optimizers, as that of a whole model does."""
    cleared = (clear.parameters or {}).keys()
    later = (e for e in until_next_backward(step) if isinstance(e, Step) and e.at.loop is step.at.loop)
    return [step, *(e for e in later if not cleared.isdisjoint(e.parameters or ()))][-1]


def _last_work(backward: Backward, step: Step) -> Event:
    """The last event of the backward's pass that adds to the gradients or changes them."""
    events, depth = backward.at.entry.events, len(passes(step.at))
    later = takewhile(lambda e: not isinstance(e, Step | Clear), events[events.index(backward) :])
    work = (e for e in later if isinstance(e, Backward | Clip | GradientAccess))
    return [backward, *(e for e in work if shared_depth(e.at, backward.at) >= depth)][-1]


def _is_misplaced(entry: Entry, backward: Backward, clear: Clear, step: Step) -> bool:
    """Whether the clear is a mistake, unlike one after a warm-up or an accumulation's last batches."""
    start, middle, end = map(entry.events.index, (backward, clear, step))
    last = next((e for e in reversed(entry.events[middle:end]) if isinstance(e, Backward)), None)
    if last is None:
        return True
    own, around = backward.at.loop, clear.at.loop
    if own is None or around is None or not around.lies_in(own.loop) or _is_other_phase(backward, last, step):
        return False
    # Gradients may be computed only to be looked at, before another backward that does train.
    is_read = any(_reads(event, backward) for event in entry.events[start:middle])
    return not is_read or way_to(last.at) == way_to(backward.at)


def _is_other_phase(backward: Backward, last: Backward, step: Step) -> bool:
    """Whether the step and its `last` backward come only in a later loop or epoch than this backward."""
    depth = shared_depth(backward.at, step.at)
    loops = [each.loop for each in passes(backward.at)[depth:]]
    return shared_depth(last.at, step.at) > depth and loops not in ([], [passes(step.at)[depth].loop])


def _reads(event: Event, backward: Backward) -> bool:
    """Whether it takes the gradients' norm from a clip, or reads the gradient of an activation."""
    if isinstance(event, GradientAccess):
        return event.leaf is not None and not event.leaf.is_leaf and event.leaf.node in backward.reached
    return isinstance(event, Clip) and is_norm_used(event)


def _follow(
    trace: Trace,
    timeline: Timeline,
    index: int,
    backward: Backward,
    pending: Guard,
    used: dict[Backward, list[Guard]],
    lost: list[tuple[Guard, Clear, Step]],
) -> None:
    later, start = timeline.events[index + 1 :], pending
    for position, (event, guard) in enumerate(later):
        if not pending or (pending is not start and pending.is_larger_than(MAX_NODES)):
            used.setdefault(backward, []).append(pending)  # too large to follow, so count it as used
            return
        if isinstance(event, Backward) or not (met := pending & guard):
            continue
        owner = timeline.unknown_optimizer
        if isinstance(event, Escape) and owner is not None:
            if not any(value in (owner, getattr(owner, "owner", None)) for value in event.objects):
                continue  # code that gets only the model cannot step the optimizer
        if not isinstance(event, Clear):
            used.setdefault(backward, []).append(met)
            pending &= ~guard
            continue
        if (event.parameters is None) != (owner is not None) or (
            owner is not None and event.owner is not owner
        ):
            continue  # the clear may be for other parameters
        step = next((e for e, runs in later[position:] if isinstance(e, Step) and runs & met), None)
        # A clear on every Nth pass may be in sync with the step in a way that is not tracked.
        own = guard.ranks() - backward.at.guard.ranks()
        is_periodic = any(trace.logic.origins.get(rank) is Origin.PERIODIC for rank in own)
        if step is not None and (not is_periodic or event.at.guard is step.at.guard):
            lost.append((met, event, step))
        pending &= ~guard


def _is_handled_elsewhere(entry: Entry, parameters: dict[Tensor, Guard], optimizer: Value) -> bool:
    """Whether other code may compute or apply the gradients.

    Code out of sight that gets only the model, and not with every batch, is taken to evaluate or save it.
    """
    loops = {clear.at.loop.loop for clear in entry.all(Clear) if clear.owner is optimizer and clear.at.loop}
    return any(event.leaf is None or event.leaf in parameters for event in entry.all(GradientAccess)) or any(
        not parameters.keys().isdisjoint(event.parameters)
        for event in entry.all(Escape)
        if event.at.loop is None
        or not loops
        or optimizer in event.objects
        or any(map(event.at.loop.lies_in, loops))
    )


def _without_backward(entry: Entry) -> Iterator[MissingBackward]:
    backwards = entry.all(Backward)
    escapes = (value for event in entry.all(Escape) for value in event.objects)
    if any(tensor and tensor.loss and tensor.grad for tensor in map(tensor_behind, escapes)):
        return
    fed = {node.leaf for event in backwards for node in event.reached}
    for step in entry.all(Step):
        parameters, loop = step.parameters or {}, step.at.loop
        if loop is None or (backwards and not (parameters and fed.isdisjoint(parameters))):
            continue
        is_optimizer = parameters or any(clear.owner is step.optimizer for clear in entry.all(Clear))
        if (
            not is_optimizer
            or _is_handled_elsewhere(entry, parameters, step.optimizer)
            or may_yet_call_backward(entry)
        ):
            continue
        computed = [
            bind
            for bind in entry.events[: entry.events.index(step)]
            if isinstance(bind, Bind) and bind.at.loop is loop and bind.holder and bind.value.loss
            if bind.value.grad and shapes.is_single(bind.value.shape)
        ]
        if computed and (not backwards or _is_meant_for(computed[-1], step)):
            loss = computed[-1].at
            yield MissingBackward(
                step.at.site, CERTAIN, loss.site, gates_between(loss, step.at, [loss.site.node])
            )
            return  # the other optimizers lack the same backward


def _is_meant_for(loss: Bind, step: Step) -> bool:
    """Whether the loss would train this step's parameters, and the step does not follow another backward."""
    events = step.at.entry.events
    earlier = [event for event in events[: events.index(step)] if isinstance(event, Backward | Step)]
    if earlier and isinstance(earlier[-1], Backward):
        return False
    history = reach([(TRUE, loss.value.node)] if loss.value.node else [])
    return any(node.leaf in (step.parameters or ()) and runs & ~UNSURE for node, runs in history.items())


def _never_stepped(
    optimizers: _Optimizers, entry: Entry, wasted: Backward | None = None
) -> Iterator[MissingStep]:
    """Optimizers that get gradients and never step.

    `wasted` is a backward that also reaches other optimizers, whose gradients are cleared before their steps.
    """
    steps = entry.all(Step)
    if any(step.parameters is None for step in steps) or not any(b.at.loop for b in entry.all(Backward)):
        return
    if may_yet_step(entry):
        return
    # An uncalled method may leave the step to another method.
    stepped = _stepped(steps) if entry.function is None else optimizers.stepped
    in_loops: dict[int, list[Clear]] = {}
    for clear in entry.all(Clear):
        if clear.at.loop:
            in_loops.setdefault(id(clear.owner), []).append(clear)
    for made in optimizers.made({*in_loops, *(id(made.optimizer) for made in entry.all(OptimizerMade))}):
        cleared = in_loops.get(id(made.optimizer))
        is_in_use = cleared or (not steps and made.at.entry is entry and entry.function is None)
        if not is_in_use or not stepped.isdisjoint(made.parameters):
            continue
        if _is_handled_elsewhere(entry, made.parameters, made.optimizer):
            continue
        for event in [wasted] if wasted else real_backwards(entry):
            feeds_it = any(leaf in made.parameters for leaf in event.leaves)
            if event.at.loop is None or not feeds_it or (not wasted and not stepped.isdisjoint(event.leaves)):
                continue
            owner = receiver(cleared[0].at.site) if cleared else None
            yield MissingStep(event.at.site, CERTAIN, made.at.site, owner)
            break


def _unknown_never_stepped(trace: Trace, entry: Entry) -> Iterator[MissingStep]:
    """A loop clears an unknown optimizer and calls backward, and nothing ever looks at the gradients."""
    if any(isinstance(event, Step | GradientAccess) for event in entry.events) or may_yet_step(entry):
        return
    for clear in entry.all(Clear):
        owner, loop, code = clear.owner, clear.at.loop, receiver(clear.at.site)
        if loop is None or code is None or not isinstance(owner, Unknown) or owner.is_layer:
            continue
        # An optimizer in an attribute may be stepped by any method of its owner.
        if owner.owner is not None or not owner.members.keys() <= _NO_UPDATE:
            continue
        if any(owner in event.objects or event.parameters for event in entry.all(Escape)):
            continue
        for event in real_backwards(entry):
            if event.at.loop is loop and event.function == "backward":
                yield MissingStep(event.at.site, CERTAIN, code, code, is_unknown=True)
                return


def render(fault: Misordered) -> Wording:
    site = fault.site
    match fault:
        case EarlyClear():
            problem = (
                f"{site.quoted()} clears the gradients of the backward at {fault.backward.place(site)} "
                f"before a step has used them{fault.verdict.when}."
            )
            links = [Link(fault.backward, "they are computed here"), Link(fault.step, "the step", Role.USE)]
            return Wording(problem, links)
        case EmptyStep():
            problem = (
                f"The gradients of the backward at {fault.backward.place(site)} are cleared before "
                f"{site.quoted()} can apply them, so no weight changes."
            )
            return Wording(problem, [Link(fault.backward, "they are computed here")])
        case MissingBrackets():
            effect = "no weight changes" if fault.is_step else "it computes no gradients"
            return Wording(f"{site.quoted()} is looked up but never called, so {effect}.")
        case MissingBackward():
            problem = f"{site.quoted()} has no gradients to apply: nothing calls backward on the loss."
            return Wording(problem, [Link(fault.loss, "the loss")])
        case MissingStep():
            made = fault.made_at
            name = made.quoted() if fault.is_unknown else f"The optimizer from {made.place(site)}"
            problem = f"{name} never steps, so its parameters never change."
            return Wording(problem, [Link(fault.made_at, "the optimizer")])


def fixes(fault: Misordered) -> Iterator[Fix | None]:
    match fault:
        case EarlyClear():
            yield steps.behind_backward(fault.step, fault.work)
            yield from clears.moved(fault.cycle, fault.site, fault.last_step) if fault.cycle else ()
        case MissingBrackets():
            yield reads.called(fault.site)
        case MissingBackward():
            yield steps.backward_before(fault.site, fault.loss, fault.gates)
        case MissingStep(optimizer=Site() as optimizer):
            yield steps.step_after(fault.site, optimizer)


RULE = Rule(
    name="step-order",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
)
