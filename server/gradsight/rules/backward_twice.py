"""A backward goes through part of the graph that an earlier backward has freed.

PyTorch raises "Trying to backward through the graph a second time". Two losses share one forward pass, a
recurrent state is carried into the next step, or a value was computed once before the loop.

Wrong:

```python
out = model(x)
F.cross_entropy(out, y).backward()
out.pow(2).mean().backward()
```

Right:

```python
out = model(x)
(F.cross_entropy(out, y) + out.pow(2).mean()).backward()
```

The first fix depends on what is shared:

| The program | First fix |
|---|---|
| A result of `autograd.grad` goes into a loss | `create_graph=True`, on each call that the loss needs |
| Two optimizers' losses share a value, such as a GAN's sample | Detach it for the other network's loss |
| A value is computed from trained weights before the loop | Move it into the loop |
| A value from before the loop needs no trained weights, or is a network's old output | Detach it |
| A cache keeps a value that is computed from trained weights | Compute it in every iteration |
| A list still holds what earlier steps appended | Empty it after each update |
| A list is a memory of earlier steps, such as a bank of features | Detach what is appended |
| A state is carried into the next step | Detach it after each step |
| A total of losses is carried into the next step | Start it from zero for each step |
| The input of `autograd.grad` is computed before the loop | Move it into the loop, or make it a leaf |
| Two losses of one step | Call backward once on the sum, or `retain_graph=True` |

All fixes are unsafe, except that the two in the last row are safe if:

- Both backward calls feed one step of one optimizer, and no loss is in both.
- The two losses do not each pass the shared tensor through the same layer, as a GAN's do with its critic.
- No loss uses a result of `autograd.grad`, and nothing like `DistributedDataParallel` wraps the model.
- For the sum, the graph has no hooks or custom `Function`s.

`retain_graph=True` is not offered where it would keep every old graph, use weights that have changed since,
or train one network on another's loss.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain

from gradsight.diagnostics.backwards import BackwardSite, loss_expression, real_backwards
from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.phrases import cited, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain.events import Backward, Refreed
from gradsight.domain.guards import FALSE, KNOWN
from gradsight.domain.tape import reach
from gradsight.domain.trace import Trace
from gradsight.fixes import derivatives, graphs, hoists, leftovers, origins, states
from gradsight.fixes.sharing import Sharing, every_sharing
from gradsight.syntax.files import Site

ERROR = "Trying to backward through the graph a second time"
UNTRACED = "check that both losses are meant to train all that they reach"


@dataclass(frozen=True)
class SecondBackward(Fault):
    loss: Site | None
    shared: Site | None  # the operation whose buffers are gone
    earlier: BackwardSite | None  # the backward that freed them
    is_same_step: bool  # both calls belong to one training step
    may_retain: bool  # `retain_graph=True` would keep only this step's graph, not all old ones
    holders: Mapping[str, str] | None = (
        None  # the variables that the probe saw hold a graph, and in what form
    )
    is_traced: bool = False  # false for a fault that only the probe saw
    carried: tuple[states.Carried, ...] = ()  # alternative sets of variables that carry the graph
    taken_up_at: Site | None = None  # the one operation of this pass that uses a value of the old graph
    derivatives: tuple[Site, ...] = ()  # `autograd.grad` calls whose results go into a loss
    outsider: Site | None = None  # the loss that is not meant to train the shared part
    outsider_reads: tuple[tuple[Site, ...], ...] = ()  # alternative sets of reads to detach for it
    hoisted: tuple[hoists.Hoisted, ...] = ()  # alternative values to recompute on each pass
    lists: leftovers.Leftovers | None = None  # lists that still hold what earlier steps appended
    caches: tuple[Site, ...] = ()  # each `if` that computes the shared part only once
    is_computed_once: bool = False  # the shared part is computed before the loop or on its first pass
    is_old_prediction: bool = False  # the shared value comes from a network that has been stepped since
    may_be_trained: bool = True  # the leaves behind the shared part may be meant to train
    doubt_about_both: str = (
        UNTRACED  # what to check before retaining the graph. Empty if both calls are shown to be meant
    )
    doubt_about_sum: str = UNTRACED


def detect(trace: Trace) -> Iterator[SecondBackward]:
    tally = Tally[tuple[Backward, Refreed] | None](trace)
    for entry in trace.entries:
        for event in real_backwards(entry):
            tally.add(event.at, FALSE, None)
            for clash in event.refreed:
                if clash.guard & KNOWN or _is_likely(trace, event, clash):
                    tally.add(event.at, clash.guard, (event, clash))
    for found, verdict in tally.verdicts():
        if found is not None:
            fault = _fault(trace, *found, verdict)
            if not (fault.caches and trace.has_gradient_hooks):  # a hook may empty the cache
                yield fault


def _is_likely(trace: Trace, event: Backward, clash: Refreed) -> bool:
    """For a clash that rests on what unknown modules do."""
    if clash.earlier.at.site == event.at.site and not trace.logic.happens_by_default(clash.guard):
        return False  # a model that an option loads in the place of a known one may detach its state too
    # An unknown module may be frozen, with no graph, so a known leaf must lie behind the freed node.
    return any(node.leaf for node in reach([(clash.guard, clash.node)]))


def _fault(trace: Trace, event: Backward, clash: Refreed, verdict: Verdict) -> SecondBackward:
    site, earlier = event.at.site, clash.earlier
    sharing = Sharing(trace, earlier, event)
    alike = [sharing, *every_sharing(trace, earlier.at.site)]
    is_same_step = earlier.at.site != site and _encloses(earlier, event)
    is_new = earlier.first_node > clash.node.order > _start_of_loop(earlier)
    fault = SecondBackward(
        site,
        verdict,
        loss_expression(event),
        clash.node.site,
        BackwardSite.of(earlier),
        is_same_step,
        may_retain=(is_same_step or (is_new and not sharing.has_step_between)) and not sharing.is_outdated,
        is_traced=True,
        taken_up_at=_taken_up_at(event, earlier),
        derivatives=derivatives.differentiated_with(earlier),
        doubt_about_both=next(filter(None, map(Sharing.doubt_about_both, alike)), ""),
        doubt_about_sum=next(filter(None, map(Sharing.doubt_about_sum, alike)), ""),
    )
    # One helper function may also run the backward for each of two losses.
    if is_same_step or (earlier.at.loop is event.at.loop and earlier.at.callers != event.at.callers):
        return _of_two_losses(fault, sharing, alike)
    if earlier.at.site != site and _encloses(event, earlier) and sharing.outsider:
        return _of_two_losses(fault, sharing, alike)  # a GAN: the critic's last step, then the generator's
    if sharing.is_trained and not sharing.is_snapshot:
        fault = replace(fault, caches=leftovers.caches(sharing))
    if sharing.is_from_before_loop:
        return _of_value_before_loop(fault, sharing)
    if not sharing.is_renewed:
        return replace(fault, is_computed_once=True, may_be_trained=sharing.may_be_trained)
    return replace(fault, lists=leftovers.growing_lists(sharing), carried=states.carried(sharing))


def _of_two_losses(fault: SecondBackward, sharing: Sharing, alike: list[Sharing]) -> SecondBackward:
    if (outsider := sharing.outsider) is None:
        choices = [origins.shared_reads(*part) for part in sharing.foreign_parts()]
        return replace(fault, outsider_reads=_together(choices))
    own = _outsider_reads(sharing)
    # A helper function that runs the backward for each of two critics needs both fixed at once.
    others = [each for each in alike if each.later.at.site == fault.site and each.outsider]
    others = [each for each in others if each.later.at.callers != sharing.later.at.callers]
    return replace(
        fault,
        may_retain=fault.may_retain and not sharing.leaks,
        may_be_trained=sharing.may_be_trained,
        outsider=loss_expression(outsider),
        outsider_reads=(*(_together([own, *map(_outsider_reads, others)]) if others else ()), *own),
    )


def _outsider_reads(sharing: Sharing) -> list[tuple[Site, ...]]:
    pair = sharing.earlier, sharing.later
    outsider, other = pair if sharing.outsider is sharing.earlier else pair[::-1]
    return origins.shared_reads(outsider, other, sharing.nodes)


def _together(choices: list[list[tuple[Site, ...]]]) -> tuple[tuple[Site, ...], ...]:
    """Merge lists of alternatives by position: all the first ones together, then all the second ones."""
    return tuple(tuple(dict.fromkeys(chain(*reads))) for reads in zip(*choices, strict=False))


def _of_value_before_loop(fault: SecondBackward, sharing: Sharing) -> SecondBackward:
    values = hoists.hoisted(sharing)
    if not sharing.may_be_trained:
        return replace(fault, is_computed_once=True, may_be_trained=False, hoisted=tuple(values))
    if sharing.is_trained and sharing.outsider and not sharing.is_trained_in_loop:
        # For example, a critic takes several steps on one generated sample.
        reads = tuple(filter(None, map(hoists.reads_of, values)))
        return replace(fault, is_computed_once=True, outsider=fault.loss, outsider_reads=reads)
    # An old prediction that serves as a target must not be recomputed: it would equal the new one.
    is_target = sharing.is_snapshot and sharing.has_step_between
    return replace(fault, is_computed_once=True, hoisted=tuple(values), is_old_prediction=is_target)


def _encloses(earlier: Backward, later: Backward) -> bool:
    loop = later.at.loop
    while loop is not None and loop is not earlier.at.loop:
        loop = loop.outer
    return loop is earlier.at.loop


def _start_of_loop(event: Backward) -> int:
    """When the current pass of the outer loop began. Older values count as computed once for all steps."""
    outer = event.at.loop and event.at.loop.outer
    return outer.number if outer else 0


def _taken_up_at(event: Backward, earlier: Backward) -> Site | None:
    new = [node for node in event.reached if node.order > earlier.first_node]
    takes_up = [node for node in new if any(p.edges and p.order < earlier.first_node for _, p in node.edges)]
    sites = {node.site for node in takes_up}
    # If the same line also runs on new values, detaching there would cut this pass's own graph too.
    if len(sites) != 1 or any(node.site in sites and node not in takes_up and node.holds for node in new):
        return None
    return sites.pop()


def render(fault: SecondBackward) -> Wording:
    freed_at = fault.earlier.call if fault.earlier else None
    if freed_at == fault.site:
        freer = "this backward, on an earlier pass,"
    else:
        freer = f"the backward at {freed_at.place(fault.site)}" if freed_at else "an earlier backward"
    part = f"{cited(fault.shared, fault.site)}, whose graph" if fault.shared else "a graph that"
    links = [Link(fault.shared, "the shared part of the graph"), Link(freed_at, "it is freed here")]
    return Wording(f"{named(fault.loss)} depends on {part} {freer} has freed.", links, ERROR)


def fixes(fault: SecondBackward) -> Iterator[Fix | None]:
    earlier = fault.earlier
    calls = fault.derivatives or _derivative_in_loss(fault)
    if calls:
        yield derivatives.with_graphs(calls)
        return
    for reads in fault.outsider_reads:
        yield graphs.detached_for(fault.outsider, reads, fault.may_be_trained)
    yield from map(leftovers.uncached, fault.caches)
    if fault.lists:
        yield leftovers.stored_detached(fault.lists)
        yield leftovers.emptied(fault.lists)
    if fault.is_computed_once:
        yield from _computed_once(fault)
    elif not fault.is_same_step:
        for state in fault.carried or states.seen_to_carry(fault.site, fault.holders or {}):
            yield from states.cut(state)
    if fault.may_retain and earlier:
        if fault.is_same_step:
            yield graphs.one_backward(earlier.call, fault.site, fault.doubt_about_sum)
        yield graphs.retained(earlier, fault.doubt_about_both)
    if fault.taken_up_at and not (fault.is_computed_once or fault.is_same_step or fault.caches):
        yield from graphs.detached_operands(fault.taken_up_at, may_be_trained=True)


def _derivative_in_loss(fault: SecondBackward) -> tuple[Site, ...]:
    """The `autograd.grad` calls that feed the loss, found by syntax for a fault from the probe."""
    if fault.is_traced or not fault.earlier or fault.earlier.function != "autograd.grad":
        return ()
    return derivatives.written_into(fault.earlier.call, fault.site)


def _computed_once(fault: SecondBackward) -> Iterator[Fix | None]:
    if fault.may_be_trained and not fault.is_old_prediction:
        # If both backward calls are known to be intended, retaining the graph is cheaper than recomputing.
        yield from map(hoists.moved_in, fault.hoisted if fault.doubt_about_both else ())
        return
    # A value that `autograd.grad` differentiates by must be recomputed, not detached.
    differentiated = [value for value in fault.hoisted if value.differentiated]
    yield from map(hoists.moved_in, differentiated)
    yield from (hoists.detached(value, fault.is_old_prediction) for value in fault.hoisted)
    if fault.taken_up_at and not differentiated:
        yield from graphs.detached_operands(fault.taken_up_at, fault.may_be_trained)
    if fault.is_old_prediction:
        yield from map(hoists.moved_in, filter(hoists.has_own_input, fault.hoisted))


RULE = Rule(
    name="backward-twice",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(ERROR,),
    fails_backward=True,
)
