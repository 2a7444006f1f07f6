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

Fixes: detach a carried state or a value from before the loop, call backward once on the sum, or
`retain_graph=True`. That is offered only within one step: across steps it would keep every old graph, and
fail on the changed weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gradsight.diagnostics.backwards import BackwardSite, loss_expression, real_backwards
from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.phrases import cited, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain.events import Backward, Refreed, Step
from gradsight.domain.guards import FALSE, KNOWN
from gradsight.domain.tape import reach
from gradsight.domain.trace import Trace
from gradsight.fixes import graphs
from gradsight.syntax.files import Site

ERROR = "Trying to backward through the graph a second time"


@dataclass(frozen=True)
class SecondBackward(Fault):
    loss: Site | None
    shared: Site | None  # the operation whose buffers are gone
    earlier: BackwardSite | None  # which freed them
    is_same_step: bool  # and `earlier` is another call, not an earlier pass of this one
    may_retain: bool  # the graph is of this step, so keeping it does not keep every old one
    holders: Mapping[str, str] | None = (
        None  # the variables that the probe saw hold a graph, and in what form
    )
    taken_up_at: Site | None = None  # the one operation of this pass that uses a value of the old graph


def detect(trace: Trace) -> Iterator[SecondBackward]:
    tally = Tally[tuple[Backward, Refreed] | None](trace)
    for entry in trace.entries:
        for event in real_backwards(entry):
            tally.add(event.at, FALSE, None)
            for clash in event.refreed:
                if clash.guard & KNOWN or _has_known_weights(clash):
                    tally.add(event.at, clash.guard, (event, clash))
    for found, verdict in tally.verdicts():
        if found is not None:
            yield _fault(*found, verdict)


def _has_known_weights(clash: Refreed) -> bool:
    """What a module that is out of sight computes needs no graph if the module is frozen."""
    return any(node.leaf for node in reach([(clash.guard, clash.node)]))


def _fault(event: Backward, clash: Refreed, verdict: Verdict) -> SecondBackward:
    site, earlier = event.at.site, clash.earlier
    is_same_step = earlier.at.site != site and _encloses(earlier, event)
    is_new = earlier.first_node > clash.node.order > _start_of_loop(earlier)
    return SecondBackward(
        site,
        verdict,
        loss_expression(event),
        clash.node.site,
        BackwardSite.of(earlier),
        is_same_step,
        may_retain=is_same_step or (is_new and not _steps_between(earlier, event)),
        taken_up_at=_taken_up_at(event, earlier),
    )


def _encloses(earlier: Backward, later: Backward) -> bool:
    loop = later.at.loop
    while loop is not None and loop is not earlier.at.loop:
        loop = loop.outer
    return loop is earlier.at.loop


def _steps_between(earlier: Backward, later: Backward) -> bool:
    events = later.at.entry.events
    return earlier not in events or any(
        isinstance(e, Step) for e in events[events.index(earlier) : events.index(later)]
    )


def _start_of_loop(event: Backward) -> int:
    """The age of the pass of the outer loop, before which a value counts as computed once for all steps."""
    outer = event.at.loop and event.at.loop.outer
    return outer.number if outer else 0


def _taken_up_at(event: Backward, earlier: Backward) -> Site | None:
    new = [node for node in event.reached if node.order > earlier.first_node]
    takes_up = [node for node in new if any(p.edges and p.order < earlier.first_node for _, p in node.edges)]
    sites = {node.site for node in takes_up}
    # Where the same line also runs on new values, a cut there would shorten this pass's own graph.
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
    if fault.is_same_step and fault.earlier:
        yield graphs.one_backward(fault.earlier.call, fault.site)
    else:
        yield from graphs.detached_state(fault.site, fault.holders)
    if fault.may_retain and fault.earlier:
        yield graphs.retained(fault.earlier)
    if fault.taken_up_at:
        yield from graphs.detached_operands(fault.taken_up_at)


RULE = Rule(
    name="backward-twice",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(ERROR,),
    fails_backward=True,
)
