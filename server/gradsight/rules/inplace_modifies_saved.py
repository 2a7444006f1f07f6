"""A tensor that autograd saved for backward is overwritten before the backward runs.

PyTorch raises "one of the variables needed for gradient computation has been modified by an inplace
operation", at the backward, far from the write. ReLU, sigmoid and softmax save their result, and most other
operations their input. `+=`, slice assignment, `op_()`, `inplace=True`, `out=` and `optimizer.step()` all
write, also through a view, an alias or `.detach()`.

Wrong:

```python
out = torch.relu(model(x))
out += 1
out.sum().backward()
```

Right:

```python
out = torch.relu(model(x))
out = out + 1
out.sum().backward()
```

Fixes: the out-of-place form, dropping `inplace=True`, or `.clone()` for every operation that saved the
tensor. No fix removes a write that other code relies on. If the write is an `optimizer.step()` between two
backward calls, as in a GAN, the fix moves it after the second and limits that backward to its own parameters.
That is never safe.

The out-of-place form is safe if gradsight saw the tensor being created, its dtype stays the same, and no
other variable, view, container, hook, caller or unknown code still refers to it. Otherwise the fix is
`.clone()`, as in `y = layer(x.clone())`: autograd saves the copy, and the write still changes `x`. That is
safe if no other code gets the copy.

A module's `forward` is checked even if nothing calls it, assuming that a backward goes through its output. If
it starts with a write to its input, such as `x *= x`, that does harm only if the input requires grad, and a
batch of data does not. So in a project that trains, such a write is reported only if some code feeds the
module another layer's output.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice, product

from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Fix, Premise, Role
from gradsight.diagnostics.inputs import is_learned_number, rests_on_input
from gradsight.diagnostics.phrases import cited, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.writes import Copy, SaveSite, WriteSite
from gradsight.domain.events import Backward, Overwritten, Step, Write
from gradsight.domain.guards import FALSE
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Saved, Storage
from gradsight.domain.trace import Trace
from gradsight.fixes import out_of_place, steps
from gradsight.syntax.files import Site

MAX_SAVERS = 3
MAX_COPIES = 4
ERROR = "one of the variables needed for gradient computation has been modified by an inplace operation"


@dataclass(frozen=True)
class OverwrittenSave(Fault):
    write: WriteSite
    saves: tuple[SaveSite, ...]  # the first is the one that the message names
    backward: Site | None
    copies: tuple[tuple[Copy, ...], ...] = ()  # alternative sets of expressions to clone
    next_step: Site | None = None  # if a step comes too early: the next step after the backward
    has_no_alias: bool = False  # no other name refers to the written tensor
    own_copies: tuple[tuple[Copy, ...], ...] = ()  # like `copies`, for the saves in the writing statement


def detect(trace: Trace) -> Iterator[OverwrittenSave]:
    at_write, at_backward = (Tally[tuple[Backward, Overwritten] | None](trace) for _ in range(2))
    # With no backward in sight, a write that is off by default may be meant to save memory in inference. That
    # excuse does not hold for a learned scalar, such as a temperature.
    by_default = {
        (clash.write.at.site, event.at.entry)
        for event in trace.all(Backward)
        for clash in (event.overwritten if event.is_implied else ())
        if trace.logic.happens_by_default(clash.write.at.context) or is_learned_number(clash.node)
    }
    for event in trace.all(Backward):
        for clash in event.overwritten:
            # Backward runs the newest node first, so a newer node that was freed raises before this one.
            freed = any_of(other.guard for other in event.refreed if other.node.order > clash.node.order)
            fault, at = clash.guard & ~freed, clash.write.at
            if not event.is_implied:
                at_write.add(at, fault, (event, clash))
                at_backward.add(at, fault, (event, clash), event.at.context)
            elif (at.site, event.at.entry) in by_default:
                at_backward.add(at, fault, (event, clash), at.context & event.at.context)
    for write in trace.all(Write):
        if (write.at.site, write.at.entry) in at_write.sites:
            at_write.add(write.at, FALSE, None)
    spoiled = cache(partial(_spoiled, trace))
    for tally in (at_write, at_backward):
        for found, verdict in tally.verdicts():
            if found is not None:
                verdict = verdict if tally is at_write else verdict._replace(is_certain=False)
                yield _fault(trace, *found, verdict, spoiled()[found[1].write.at.site])


def _fault(
    trace: Trace, event: Backward, clash: Overwritten, verdict: Verdict, spoiled: list[Saved]
) -> OverwrittenSave:
    at, is_step = clash.write.at, clash.write.operation == "step"
    damaged = (other.saved for other in event.overwritten if other.write.at.site == at.site)
    savers = {saved.site: saved for saved in sorted(damaged, key=lambda saved: saved.site.span)}
    # Name a save in another statement first: the user is less likely to see that one.
    first = clash.saved
    if first.site.statement is at.site.statement:
        first = next((s for s in savers.values() if s.site.statement is not first.site.statement), first)
    saves = tuple(
        SaveSite(saved.site, saved.operation, saved.is_result, saved.site in trace.container_calls)
        for saved in (first, *list(savers.values())[: 0 if is_step else MAX_SAVERS])
    )
    calls = (call for call in reversed(at.callers) if call not in event.at.callers)
    write = WriteSite.of(trace, clash.write, next((c for c in calls if isinstance(c.node, ast.Call)), None))
    if event.is_implied:
        verdict = verdict.given(Premise.DIFFERENTIATED, "the result is differentiated")
        if all(rests_on_input(event, other) for other in event.overwritten if other.write is clash.write):
            verdict = verdict.given(Premise.DATA, "the input requires grad, as another layer's output does")
    return OverwrittenSave(
        write.underlined,
        verdict,
        write,
        saves,
        None if event.is_implied else event.at.site,
        _copies(spoiled),
        _next_step(event, at.site) if is_step else None,
        own_copies=_copies([saved for saved in spoiled if saved.site.statement is at.site.statement]),
    )


def _spoiled(trace: Trace) -> dict[Site, list[Saved]]:
    """For each write, all that it may overwrite before a backward needs it, surely or perhaps."""
    found: dict[Site, list[Saved]] = defaultdict(list)
    for event in trace.all(Backward):
        by_origin: dict[Storage, list[Saved]] = defaultdict(list)
        for node in event.reached:
            for saved in (*node.saved, *node.perhaps_saved):
                by_origin[saved.storage.origin].append(saved)
                for write in () if saved.is_sure else saved.storage.writes[saved.version :]:
                    found[write.at.site].append(saved)
        for _, _, saved, write in event.overwritten:
            aliases = (s for s in by_origin[saved.storage.origin] if s.storage is not saved.storage)
            found[write.at.site] += (saved, *(s for s in aliases if s.order < write.order))
    return found


def _copies(damaged: list[Saved]) -> tuple[tuple[Copy, ...], ...]:
    """Alternative sets of expressions to clone, as the saved operand may be a guess. Each covers all."""
    saves = {SaveSite(s.site, s.operation, s.is_result, positions=s.positions): None for s in damaged}
    ways = islice(product(*(save.ways_to_copy for save in saves)), MAX_COPIES)
    return tuple(tuple(dict.fromkeys(chain.from_iterable(way))) for way in ways)


def _next_step(event: Backward, early_step: Site) -> Site | None:
    events = event.at.entry.events
    following = next((e.at.site for e in events[events.index(event) :] if isinstance(e, Step)), None)
    return following if event.function == "backward" and following != early_step else None


def render(fault: OverwrittenSave) -> Wording:
    saver, what = "an earlier operation", "a tensor"
    if fault.saves:
        first = fault.saves[0]
        saver, what = cited(first.site, fault.site), "the result" if first.is_result else "an input"
        if first.in_container:
            saver = f"the {first.operation.rstrip('_')} in {saver}"
    if not fault.write.operation:
        problem = f"A tensor that {saver} saved for backward was overwritten by code that cannot be traced."
    elif fault.write.operation == "step":
        problem = f"{named(fault.site)} changes weights that {saver} saved for a backward that comes later."
    else:
        problem = f"{named(fault.site)} overwrites {what} that {saver} saved for backward."
    saves = (
        Link(save.site, f"{save.operation} saves its {'result' if save.is_result else 'input'} here")
        for save in fault.saves
    )
    backward = Link(fault.backward, "backward needs it here", Role.FAILING_BACKWARD)
    return Wording(problem, [*saves, *fault.write.links, backward], ERROR)


def fixes(fault: OverwrittenSave) -> Iterator[Fix | None]:
    write = fault.write
    if write.operation == "step" and fault.backward and fault.next_step:
        yield steps.stepped_later(write.site, fault.backward, fault.next_step)
    if write.operation in ("step", ""):
        return
    copies = [out_of_place.saving_copies(saved) for saved in fault.copies]
    if write.is_analysed:
        yield from out_of_place.fixes(write, copies, fault.own_copies)
    elif _reads_what_it_writes(fault):
        yield from copies
    elif fault.has_no_alias:
        yield from (out_of_place.guess(write), *copies)
    else:
        yield from (*copies, out_of_place.guess(write))


def _reads_what_it_writes(fault: OverwrittenSave) -> bool:
    """Whether the write is like `m[i] = f(m[i])`, where a copy of `m` would be saved and overwritten too."""
    site = fault.write.site
    return isinstance(site.node, ast.Subscript) and any(
        s.site.statement is site.statement for s in fault.saves
    )


RULE = Rule(
    name="inplace-modifies-saved",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(ERROR,),
    fails_backward=True,
    shares_links=True,
)
