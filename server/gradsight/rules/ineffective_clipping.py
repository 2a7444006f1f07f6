"""Gradient clipping has no effect on any optimizer step.

`clip_grad_norm_` and `clip_grad_value_` change the gradients that are there when they are called. They do
nothing before the backward, after the step, or on another network than the one that steps. `parameters()`,
`filter` and `chain` return iterators, which are empty once something, such as the optimizer, has read them.
For a generator PyTorch then warns "`parameters` is an empty generator, no gradient clipping will occur".
Where there is no gradient at all, `clip_grad_value_` raises "Expected !nested_tensorlist[0].empty() to be
true, but got false".

A call with an infinite `max_norm` only measures, and is not reported.

Wrong:

```python
for _ in range(3):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
```

Right:

```python
for _ in range(3):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
```

Fixes: move the clip between the backward and the step, make a list of the iterator, or clip the parameters
that step. All are unsafe, because the steps are then clipped.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.certainty import Tally, Verdict, judge
from gradsight.diagnostics.clip_effects import Clips, Missed, is_cleared_at_once, only_measures
from gradsight.diagnostics.cycles import gates_between
from gradsight.diagnostics.findings import Fix, Role
from gradsight.diagnostics.frames import beside
from gradsight.diagnostics.gates import Gate
from gradsight.diagnostics.passes import is_run_by_framework, shared_depth
from gradsight.diagnostics.phrases import cited, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.timelines import until_next_backward
from gradsight.domain.events import OptimizerMade, Step
from gradsight.domain.step_events import Clip, ScalerCall, Spent
from gradsight.domain.trace import Entry, Event, Trace
from gradsight.fixes import clips
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument

NO_GRADIENTS = "Expected !nested_tensorlist[0].empty() to be true, but got false"
EMPTY_GENERATOR = "`parameters` is an empty generator, no gradient clipping will occur"


@dataclass(frozen=True)
class MisplacedClip(Fault):
    is_early: bool  # before the backward; otherwise it is after the step
    backward: Site
    step: Site
    call: Site  # the clip, or the call that leads to it, in the function that also leads to the step
    step_call: Site  # the same for the step
    is_scaled: bool = False  # the gradients are still scaled when the step is called
    raises: bool = False
    other_steps: tuple[Site, ...] = ()  # like `step_call`, for other steps that apply the clipped gradients
    gates: tuple[Gate, ...] = ()  # between the backward and the step


@dataclass(frozen=True)
class UsedUpParameters(Fault):
    iterator: Site
    used_at: Site | None  # the probe may not have seen it
    raises: bool = False


@dataclass(frozen=True)
class OtherParameters(Fault):
    step: Site
    optimizer: Site | None  # where it is made
    raises: bool = False


@dataclass(frozen=True)
class NoGradients(Fault):
    """The probe saw the clip raise for lack of gradients, but cannot tell why there are none."""

    raises: bool = True


Ineffective = MisplacedClip | UsedUpParameters | OtherParameters | NoGradients


def detect(trace: Trace) -> Iterator[Ineffective]:
    for entry in trace.entries:
        if not (found := [clip for clip in entry.all(Clip) if not only_measures(clip)]):
            continue
        used_up = list(_used_up(trace, found))
        yield from used_up
        if not is_run_by_framework(entry):
            left_out = {fault.site for fault in used_up}
            if not (entry.complete and entry.finished):
                left_out |= {clip.at.site for clip in found if not is_cleared_at_once(clip)}
            yield from _out_of_reach(trace, entry, [clip for clip in found if clip.at.site not in left_out])


def _used_up(trace: Trace, found: list[Clip]) -> Iterator[UsedUpParameters]:
    tally = Tally[tuple[Clip, Spent]](trace)
    for clip in found:
        for read in clip.spent:
            tally.add(clip.at, read.guard & clip.at.guard, (clip, read))
    for (clip, read), verdict in tally.verdicts():
        yield UsedUpParameters(clip.at.site, verdict, read.made_at, read.used_at, clip.is_by_value)


def _out_of_reach(trace: Trace, entry: Entry, found: list[Clip]) -> Iterator[Ineffective]:
    """Clips that affect no step on any loop pass. One idle pass, such as the first, is no fault."""
    effects = Clips(entry)
    by_call: dict[tuple[Site, ...], list[Clip]] = {}
    for clip in found:
        by_call.setdefault((*clip.at.callers, clip.at.site), []).append(clip)
    for passes in by_call.values():
        if any(map(effects.may_matter, passes)):
            continue
        for clip in passes:
            verdict = judge(trace, clip.at.guard, clip.at.context)
            if verdict and (fault := _cause(trace, effects, clip, verdict)):
                yield fault
                break


def _cause(trace: Trace, effects: Clips, clip: Clip, verdict: Verdict) -> Ineffective | None:
    raises = clip.is_by_value and effects.finds_no_gradient(clip)
    if missed := effects.missed_beside(clip):
        made = (each.at.site for each in trace.all(OptimizerMade) if each.optimizer is missed.step.optimizer)
        return OtherParameters(clip.at.site, verdict, missed.step.at.site, next(made, None), raises)
    earlier, later = effects.missed_earlier(clip), effects.missed_later(clip)
    if not (candidates := [each for each in (earlier, later) if each]):
        return None
    missed = max(candidates, key=lambda each: _nearness(clip, each))
    backward, step = missed
    sites = backward.at.site, step.at.site, beside(clip.at, step.at), beside(step.at, clip.at)
    others = tuple(dict.fromkeys(beside(each.at, clip.at) for each in _other_steps(clip, backward, step)))
    gates, is_scaled = gates_between(backward.at, step.at), _is_scaled(step, backward)
    return MisplacedClip(clip.at.site, verdict, missed is later, *sites, is_scaled, raises, others, gates)


def _other_steps(clip: Clip, backward: Event, step: Step) -> Iterator[Step]:
    """Those of another optimizer that holds clipped parameters, and those in another branch."""
    for event in until_next_backward(backward):
        if isinstance(event, Step) and event is not step and event.at.loop is step.at.loop:
            is_clipped = not clip.parameters.keys().isdisjoint(event.parameters or ())
            if is_clipped or event.optimizer is step.optimizer:
                yield event


def _nearness(clip: Clip, missed: Missed) -> int:
    return shared_depth(clip.at, missed.step.at)


def _is_scaled(step: Step, backward: Event) -> bool:
    events = step.at.entry.events
    between = events[events.index(backward) : events.index(step)]
    methods = [e.method for e in between if isinstance(e, ScalerCall) and e.optimizer is step.optimizer]
    return "step" in methods and "unscale_" not in methods


def render(fault: Ineffective) -> Wording:
    site, error = fault.site, NO_GRADIENTS if fault.raises else ""
    when = "" if error else fault.verdict.when
    parameters = named(argument(site, 0, "parameters"), "its argument")
    match fault:
        case UsedUpParameters():
            reader = cited(fault.used_at, site) if fault.used_at else "earlier code"
            reader = "its own first call" if fault.used_at == site else reader
            problem = (
                f"This clip sees no parameters{when}: {cited(fault.iterator, site)} gives its items only "
                f"once, and {reader} has used them up."
            )
            links = [Link(fault.iterator, "the iterator"), Link(fault.used_at, "it is used up here")]
        case OtherParameters():
            problem = (
                f"This clips {parameters}, but {cited(fault.step, site)} steps other parameters, "
                f"whose gradients stay unclipped{when}."
            )
            links = [Link(fault.step, "the step", Role.USE), Link(fault.optimizer, "its optimizer")]
        case NoGradients():
            problem, links = f"This clip finds no gradient in {parameters}.", []
        case MisplacedClip():
            place = (
                f"before the backward at {fault.backward.place(site)} has computed the gradients"
                if fault.is_early
                else f"after {cited(fault.step, site)} has applied the gradients"
            )
            problem = f"This clips {parameters} {place}, so no step is clipped{when}."
            links = [Link(fault.backward, "the backward"), Link(fault.step, "the step", Role.USE)]
    return Wording(problem, links, error)


def fixes(fault: Ineffective) -> Iterator[Fix | None]:
    match fault:
        case UsedUpParameters():
            yield clips.listed(fault.iterator)
        case OtherParameters():
            yield clips.of_optimizer(fault.site, fault.step, fault.optimizer)
        case MisplacedClip():
            steps, unscales = [fault.step_call, *fault.other_steps], fault.step_call == fault.step
            yield clips.before_step(fault.call, steps, fault.gates, fault.is_scaled and unscales)


RULE = Rule(
    name="ineffective-clipping",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(NO_GRADIENTS, EMPTY_GENERATOR),
)
