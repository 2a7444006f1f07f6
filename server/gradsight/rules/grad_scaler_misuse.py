"""The order of a `GradScaler`'s `scale`, `unscale_`, `step` and `update` is broken.

A scaled backward leaves gradients that are some 65536 times too large, until `scaler.unscale_` or
`scaler.step` divides them. A clip or a plain `optimizer.step()` before that works on the wrong numbers, and
the gradients of a backward that was not scaled are divided all the same. Each optimizer may be unscaled once
and stepped once between two calls of `update`.

| The mistake | PyTorch raises |
|---|---|
| `unscale_` twice | "unscale_() has already been called on this optimizer since the last update()" |
| `unscale_` after `step` | "unscale_() is being called after step()" |
| `step` twice | "step() has already been called since the last update()" |
| `update` with no step | "No inf checks were recorded prior to update" |
| `unscale_` before the backward | "No inf checks were recorded for this optimizer" |
| No loss is scaled | "Attempted … but _scale is None" |

A CUDA scaler turns itself off without a GPU, so none of this shows on a CPU.

Wrong:

```python
scaler = torch.amp.GradScaler("cpu")
for _ in range(3):
    optimizer.zero_grad()
    scaler.scale(F.cross_entropy(model(x), y)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
```

Right:

```python
scaler = torch.amp.GradScaler("cpu")
for _ in range(3):
    optimizer.zero_grad()
    scaler.scale(F.cross_entropy(model(x), y)).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
```

Fixes: insert or move `unscale_` or `update`, use `scaler.step(optimizer)`, or scale the loss. All are
unsafe, because each changes the steps.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from gradsight.diagnostics.certainty import Verdict, judge
from gradsight.diagnostics.findings import Fix, Premise, Role
from gradsight.diagnostics.frames import beside
from gradsight.diagnostics.passes import is_in_try, is_run_by_framework, passes, shared_depth
from gradsight.diagnostics.phrases import cited
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.scaler_states import Breach, Machine, Slip
from gradsight.diagnostics.timelines import some_of
from gradsight.domain.events import Backward, Escape, NotTaken
from gradsight.domain.guards import ASSUMED, FIRST_OWN_RANK, Guard, Origin
from gradsight.domain.step_events import Clip, Scaler, ScalerCall
from gradsight.domain.trace import Entry, Event, Trace
from gradsight.domain.values import Unknown
from gradsight.fixes import scalers
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name

NEVER_SCALED = "Attempted … but _scale is None"
ERRORS = {
    Breach.UNSCALED_TWICE: "unscale_() has already been called on this optimizer since the last update()",
    Breach.UNSCALED_AFTER_STEP: "unscale_() is being called after step()",
    Breach.STEPPED_TWICE: "step() has already been called since the last update()",
    Breach.IDLE_UPDATE: "No inf checks were recorded prior to update",
    Breach.UNSCALED_TOO_EARLY: "No inf checks were recorded for this optimizer",
}
_REPEATS = (Breach.UNSCALED_TWICE, Breach.UNSCALED_AFTER_STEP, Breach.STEPPED_TWICE)


@dataclass(frozen=True)
class OutOfOrder(Fault):
    breach: Breach
    other: Site | None  # the backward or the scaler's call with which it clashes
    error: str = ""
    call: Site | None = None  # the clip, or the call that leads to it, in the function of `step`
    step: Site | None = None  # the scaler's next step, or for a clip the call that unscales
    scaling: Site | None = None  # the last call of `scale`
    clip: Site | None = None  # the next clip after an `unscale_`
    skip: Site | None = None  # the test that lets a pass end without an update
    update: Site | None = None  # the next call of `update`
    plain_steps: tuple[Site, ...] = ()  # all that apply the scaled gradients of one backward


def detect(trace: Trace) -> Iterator[OutOfOrder]:
    for entry in trace.entries:
        calls = entry.all(ScalerCall)
        if calls and not is_run_by_framework(entry):
            for scaler in dict.fromkeys(call.scaler for call in calls):
                yield from _of_scaler(trace, entry, scaler, [call for call in calls if call.scaler is scaler])


def _of_scaler(trace: Trace, entry: Entry, scaler: Scaler, calls: list[ScalerCall]) -> Iterator[OutOfOrder]:
    groups: dict[tuple[Site, Breach], list[Slip]] = {}
    for slip in Machine(trace, entry, scaler).slips():
        if _is_real(trace, slip, calls):
            groups.setdefault((slip.event.at.site, slip.breach), []).append(slip)
    if not groups and (repeat := _never_updated(entry, calls)):
        groups[repeat.event.at.site, repeat.breach] = [repeat]
    reported = set[Breach]()
    for slips in groups.values():
        # An error would end the program, so it counts only if it is the first fault.
        if reported and slips[0].breach in ERRORS:
            continue
        if (fault := _judged(trace, scaler, slips, calls)) is not None:
            reported.add(fault.breach)
            yield replace(fault, plain_steps=_plain_steps(slips[0], groups.values()))
            if fault.breach in ERRORS:
                return


def _plain_steps(slip: Slip, groups: Iterable[list[Slip]]) -> tuple[Site, ...]:
    steps = (each for group in groups for each in group if each.breach is slip.breach is Breach.SCALED_STEP)
    return tuple(dict.fromkeys(each.event.at.site for each in steps if each.earlier is slip.earlier))


def _is_real(trace: Trace, slip: Slip, calls: list[ScalerCall]) -> bool:
    if slip.breach is Breach.IDLE_UPDATE:
        # With no step at all, the missing step is the finding.
        return any(call.method == "step" for call in calls)
    if slip.breach in _REPEATS and (_may_be_another(slip) or is_in_try(slip.event.at.site)):
        return False
    if slip.breach not in _REPEATS or slip.earlier is None or slip.earlier.at.loop is slip.event.at.loop:
        return True
    # A call on every Nth pass may have an update before it in the passes that were skipped.
    is_periodic = Origin.PERIODIC in trace.logic.origins_of(slip.event.at.guard)
    return not is_periodic or all(call.method not in ("update", "set_scale") for call in calls)


def _may_be_another(slip: Slip) -> bool:
    """Whether the unknown optimizer may be a different one each time, as in `for opt in optimizers`."""
    again, first = slip.event, slip.earlier
    if not isinstance(again, ScalerCall) or not isinstance(again.optimizer, Unknown) or first is None:
        return False
    return again.at.loop is not first.at.loop and _backward_before(again) is _backward_before(first)


def _never_updated(entry: Entry, calls: list[ScalerCall]) -> Slip | None:
    """A `step` in a loop with no `update` anywhere. It repeats, even if only one analysed pass has it."""
    made, steps = calls[0], [call for call in calls if call.method == "step"]
    if not steps or not entry.complete or any(call.method in ("update", "set_scale") for call in calls):
        return None
    skipped = (node for event in entry.all(NotTaken) for site in event.branch for node in ast.walk(site.node))
    is_handed_on = any(made.scaler.instance in event.objects for event in entry.all(Escape))
    if made.method != "__init__" or is_handed_on or any(callee_name(node) == "update" for node in skipped):
        return None
    for step in steps:
        loops = passes(step.at)[shared_depth(step.at, made.at) :]
        is_left = any(isinstance(node, ast.Break) for loop in loops for node in ast.walk(loop.loop.node))
        if loops and not is_left and step.at.guard is not made.at.guard:
            return Slip(Breach.STEPPED_TWICE, step, step.at.guard & made.scaler.enabled, step)
    return None


def _judged(trace: Trace, scaler: Scaler, slips: list[Slip], calls: list[ScalerCall]) -> OutOfOrder | None:
    for slip in slips:
        # The runs that get to the call which does the harm.
        harm = slip.later or (slip.earlier if slip.breach is Breach.UNSCALED_BACKWARD else None) or slip.event
        context = slip.event.at.guard & harm.at.guard & scaler.enabled
        if _opaque(trace, scaler.enabled) and not _is_tied(trace, slip, scaler):
            continue
        runs = some_of(each.guard for each in slips if each.event is slip.event)
        verdict, skip = judge(trace, runs, context), None
        if verdict is None and slip.breach is Breach.UNSCALED_TWICE:
            verdict, skip = _by_data(trace, slip, runs, context)
        if verdict is None:
            continue
        if slip.event.at.guard.implies(scaler.enabled) and not scaler.needs_gpu:
            return _fault(slip, verdict, skip, calls)
        clause = "the scaler is enabled" + (" (on a GPU)" if scaler.needs_gpu else "")
        return _fault(slip, verdict.given(Premise.BRANCH, clause), skip, calls)
    return None


def _opaque(trace: Trace, guard: Guard) -> set[int]:
    ranks = (rank for rank in guard.ranks() if rank >= FIRST_OWN_RANK)
    return {rank for rank in ranks if trace.logic.origins.get(rank, Origin.OPAQUE) is Origin.OPAQUE}


def _is_tied(trace: Trace, slip: Slip, scaler: Scaler) -> bool:
    """False if a plain step lies under an unknown test of its own, which may mean that the scaler is off."""
    known = _opaque(trace, scaler.enabled) | (
        _opaque(trace, slip.earlier.at.guard) if slip.earlier else set()
    )
    return slip.breach is not Breach.SCALED_STEP or _opaque(trace, slip.event.at.guard) <= known


def _by_data(trace: Trace, slip: Slip, runs: Guard, context: Guard) -> tuple[Verdict | None, Site | None]:
    """For a second `unscale_`: the verdict, and the test (say for NaN) that skips step and update."""
    first = slip.earlier
    if first is None or (backward := _backward_before(first)) is None:
        return None, None
    if not _opaque(trace, first.at.guard) <= _opaque(trace, backward.at.guard):
        return None, None  # the test before `unscale_` may be the same as the one before the update
    own = runs.ranks() - first.at.guard.ranks()
    for assumption in trace.assumptions.values():
        for holds, side in ((assumption.holds, assumption.guard), (not assumption.holds, ~assumption.guard)):
            if side.rank in own and (narrowed := context & side & first.at.guard & ASSUMED):
                if narrowed.implies(runs):
                    clause = f"{assumption.site.quoted()} is {'true' if holds else 'false'} for a batch"
                    return Verdict(False, (), narrowed).given(Premise.DATA, clause), assumption.site
    return None, None


def _backward_before(before: Event) -> Backward | None:
    events = before.at.entry.events
    return next((e for e in reversed(events[: events.index(before)]) if isinstance(e, Backward)), None)


def _fault(slip: Slip, verdict: Verdict, skip: Site | None, calls: list[ScalerCall]) -> OutOfOrder:
    event, events = slip.event, slip.event.at.entry.events
    index = events.index(event)
    later = [e for e in events[index + 1 :] if isinstance(e, Clip) or e in calls if e.at.guard & slip.guard]
    scalings = [call for call in calls if call.method == "scale" and events.index(call) < index]
    steps = (e for e in (*later, *calls) if isinstance(e, ScalerCall) and e.method == "step")
    updates = (e.at.site for e in (*later, *calls) if isinstance(e, ScalerCall) and e.method == "update")
    step = slip.later or next(steps, None)
    before_step = takewhile(lambda each: each is not step, later)
    clip = next((each for each in before_step if isinstance(each, Clip)), None)
    return OutOfOrder(
        event.at.site,
        verdict,
        slip.breach,
        slip.earlier.at.site if slip.earlier else None,
        _error(slip, calls, bool(scalings), later),
        beside(event.at, step.at) if step else None,
        step.at.site if step else None,
        scalings[-1].at.site if scalings else None,
        clip.at.site if clip else None,
        skip,
        next(updates, None),
    )


def _error(slip: Slip, calls: list[ScalerCall], has_scaled: bool, later: Sequence[Event]) -> str:
    is_new = calls[0].method == "__init__"
    if slip.breach is Breach.UNSCALED_BACKWARD and isinstance(slip.earlier, ScalerCall):
        is_first = is_new and all(call.method != "scale" for call in calls[: calls.index(slip.earlier)])
        return NEVER_SCALED.replace("…", slip.earlier.method) if is_first else ""
    if slip.breach is Breach.UNSCALED_TOO_EARLY and is_new and not has_scaled:
        return NEVER_SCALED.replace("…", "unscale_")
    if slip.breach is Breach.SCALED_STEP:
        is_checked = any(call.optimizer is not None for call in calls)
        is_updated = any(isinstance(call, ScalerCall) and call.method == "update" for call in later)
        return ERRORS[Breach.IDLE_UPDATE] if is_updated and not is_checked else ""
    return ERRORS.get(slip.breach, "")


def render(fault: OutOfOrder) -> Wording:
    site, other = fault.site, fault.other or fault.site
    code, when = site.quoted(40), "" if fault.error else fault.verdict.when
    again = "runs again" if other == site else f"follows {cited(other, site)}"
    problems = {
        Breach.SCALED_CLIP: f"This clips gradients that are still scaled{when}. They are divided by the "
        "scale afterwards, so each step is far too small.",
        Breach.SCALED_STEP: f"{code} applies gradients that are still scaled{when}, and does not skip those "
        "that overflowed.",
        Breach.UNSCALED_BACKWARD: f"This backward is not scaled, but {cited(other, site)} divides its "
        f"gradients by the scale{when}.",
        Breach.UNSCALED_TOO_EARLY: f"{code} comes before the backward at {other.place(site)}, so it has no "
        "gradients to unscale.",
        Breach.IDLE_UPDATE: f"{code} has no step of the scaler before it since the last update.",
    }
    problem = problems.get(fault.breach, f"{code} {again} with no `update()` between.")
    links = [Link(fault.skip, "this skips the update")]
    if fault.breach is Breach.UNSCALED_BACKWARD:
        links.append(Link(fault.other, "this unscales them", Role.USE))
    elif fault.breach in (*_REPEATS, Breach.IDLE_UPDATE):
        links.append(Link(fault.other, "the earlier call"))
    else:
        links.append(Link(fault.other, "the scaled backward"))
    return Wording(problem, links, fault.error)


def fixes(fault: OutOfOrder) -> Iterator[Fix | None]:
    site, breach, step = fault.site, fault.breach, fault.step
    if breach is Breach.SCALED_STEP and fault.scaling:
        yield scalers.stepped_by_scaler(fault.plain_steps or [site], fault.scaling, fault.update is not None)
    elif breach is Breach.UNSCALED_BACKWARD and fault.other:
        yield scalers.scaled(site, fault.other)
    elif fault.skip:
        yield scalers.updated_on_exit(fault.skip, site)
    elif breach is Breach.SCALED_CLIP and step and fault.call:
        for fix in (scalers.unscaled_first(fault.call, step), scalers.clipped_at_step(fault.call, step)):
            yield fix and replace(fix, group="unscale")
    elif breach is Breach.IDLE_UPDATE and step:
        yield scalers.updated_at_step(site, step)
    elif breach is Breach.UNSCALED_AFTER_STEP and fault.other and scalers.is_above(fault.other, site):
        yield scalers.unscaled_at_step(site, fault.other, fault.clip)
    elif breach in (Breach.STEPPED_TWICE, Breach.UNSCALED_AFTER_STEP) and fault.other:
        moved = fault.update and scalers.updated_at_step(fault.update, fault.other)
        for fix in (scalers.updated_after(fault.other), moved):
            yield fix and replace(fix, group="update")
    elif step:
        yield scalers.unscaled_at_step(site, step, fault.clip)


RULE = Rule(
    name="grad-scaler-misuse",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(*ERRORS.values(), NEVER_SCALED),
)
