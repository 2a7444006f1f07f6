"""A module in `eval()` builds a graph that no backward uses, or a `no_grad` has no effect.

`eval()` changes dropout and batch norm, and leaves autograd on. Each call then keeps its activations for as
long as its result lives, which can end in "CUDA out of memory" at the first validation. `torch.no_grad()`
works only in a `with` or as a decorator. For `volatile=True`, PyTorch warns that
"volatile was removed and now has no effect".

Wrong:

```python
model.eval()
for batch in (x[:4], x[4:]):
    print(model(batch).argmax(1))
```

Right:

```python
model.eval()
with torch.no_grad():
    for batch in (x[:4], x[4:]):
        print(model(batch).argmax(1))
```

It does not report frozen weights, outputs that go into a backward or into unknown code, functions that
nothing calls, or a single prediction outside any loop in a training script. If the graphs also pile up across
batches, the finding is `graph-retained`.

Fixes: `with torch.no_grad():`, or the decorator. Neither is marked safe, since every caller loses the graph.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.backwards import real_backwards
from gradsight.diagnostics.certainty import judge
from gradsight.diagnostics.findings import Fix, Role
from gradsight.diagnostics.forwards import Forwards, call_way, switch_way, way_to
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.timelines import some_of
from gradsight.domain.events import Read
from gradsight.domain.guards import KNOWN, TRUE, UNSURE, Guard
from gradsight.domain.mode_events import Forward, IdleSwitch
from gradsight.domain.tape import reach
from gradsight.domain.tensors import Node
from gradsight.domain.trace import Trace
from gradsight.fixes import flows, modes, rewrites
from gradsight.fixes.scores import fate_of
from gradsight.rules.graph_retained import kept_graphs
from gradsight.syntax.files import FunctionNode, Site
from gradsight.syntax.navigation import argument

_PLAIN_DECORATORS = ("staticmethod", "classmethod", "property")


@dataclass(frozen=True)
class NeedlessGraph(Fault):
    """The site is the forward call, or the code that was meant to turn grad mode off."""

    idle: str = ""  # as in `IdleSwitch.how`; empty for a forward call
    forward: Site | None = None
    switch: Site | None = None  # the `eval()`
    stretch: Site | None = None  # the statement to put under `no_grad`
    may_decorate: bool = False  # no backward runs in its function


def detect(trace: Trace) -> Iterator[NeedlessGraph]:
    for entry in trace.entries:
        forwards, idle = Forwards(entry), entry.all(IdleSwitch)
        found = list(_needless(trace, forwards))
        if not found and not idle:
            continue
        graver = _of_graver_findings(trace, forwards)
        # One `no_grad` fixes all calls in a function, or all after one `eval()`, so report only one of them.
        done = {_reach_of(fault) for forward, fault in found if not graver.isdisjoint(forward.outputs)}
        for event in idle:
            site, scope = event.at.site, event.at.site.scope
            cured = [
                fault
                for forward, fault in found
                if forwards.position[forward] > forwards.position[event]
                if any(each.scope is scope for each in way_to(forward.at))
            ]
            is_known = scope in done or any(_reach_of(fault) in done for fault in cured)
            if not is_known and (verdict := judge(trace, event.at.guard, event.at.context)):
                first = cured[0] if cured else NeedlessGraph(site, verdict)
                stretch = first.stretch if first.stretch and first.stretch.scope is scope else None
                yield NeedlessGraph(
                    site, verdict, event.how, first.forward, None, stretch, first.may_decorate
                )
                done.update([scope, *map(_reach_of, cured)])
        for _, fault in found:
            if _reach_of(fault) not in done:
                done.add(_reach_of(fault))
                yield fault


def _reach_of(fault: NeedlessGraph) -> object:
    return fault.site.scope if fault.may_decorate else fault.switch


def _of_graver_findings(trace: Trace, forwards: Forwards) -> set[Node]:
    """The graphs that `graph-retained` or `invalid-scalar-read` reports already."""
    reads = (read.value for read in forwards.entry.all(Read) if read.how == "numpy" and read.at.guard)
    refused = reach((TRUE, value.node) for value in reads if value.node is not None and value.grad)
    return kept_graphs(trace, forwards.entry).union(refused)


def _needless(trace: Trace, forwards: Forwards) -> Iterator[tuple[Forward, NeedlessGraph]]:
    entry = forwards.entry
    candidates = [f for f in forwards.all if f.outputs and ~f.training & f.at.guard and not f.is_managed]
    # An uncalled function may be meant to run under `no_grad`, unless it has a backward of its own.
    if not candidates or not entry.finished or (entry.function is not None and not real_backwards(entry)):
        return
    # A call that is differentiated on one loop pass may be on any other.
    used = {way_to(f.at) for f in candidates if _is_used(forwards, f)}
    seen: set[tuple[Site, ...]] = set()
    training = forwards.training_sites
    training_scopes = {site.scope for site in training}
    backward_scopes = {site.scope for event in real_backwards(entry) for site in way_to(event.at)}
    for forward in candidates:
        at, runs = forward.at, forward.at.guard & ~forward.training
        if way_to(at) in used or way_to(at) in seen or not runs & forward.grad & KNOWN:
            continue
        switch = forwards.last_switch(forward.module, forwards.position[forward], runs)
        is_trial = at.loop is None and _is_one_look(forwards, forward)
        if switch is None or is_trial or _may_be_wrapped(forward, backward_scopes):
            continue
        verdict = judge(trace, runs & forward.grad & _trainable(forward), runs)
        seen.add(way_to(at))
        if verdict is None or _may_be_differentiated(forwards, forward):
            continue
        call = call_way(forward, switch_way(switch)[-1])[-1]
        is_shared = call in training
        may_decorate = isinstance(call.scope, FunctionNode) and call.scope not in training_scopes
        stretch = None if is_shared else modes.stretch_around(call, None, (*training, *switch_way(switch)))
        yield forward, NeedlessGraph(call, verdict, "", call, switch_way(switch)[-1], stretch, may_decorate)


def _is_one_look(forwards: Forwards, forward: Forward) -> bool:
    """Whether the call only tries out a new model, or is one unscored prediction in a training script."""
    if not forwards.knows_weights(forward):
        return True
    return bool(real_backwards(forwards.entry)) and fate_of(forwards, forward).scored_at is None


def _is_used(forwards: Forwards, forward: Forward) -> bool:
    in_eval = forward.at.guard & ~forward.training
    return forwards.escapes(forward) or any(e.at.guard & in_eval for e in forwards.backwards[forward])


def _trainable(forward: Forward) -> Guard:
    """The runs on which its graph leads to a weight."""
    reached = reach((TRUE, node) for node in forward.outputs)
    edges = (
        (guard, edge) for node, guard in reached.items() if node.order in forward.made for edge in node.edges
    )
    weights = (guard & flows for guard, (flows, to) in edges if to.leaf is not None and to.leaf.is_parameter)
    return some_of(guard for guard in weights if guard & ~UNSURE)


def _may_be_wrapped(forward: Forward, training: set[ast.AST]) -> bool:
    """Whether a decorator may turn grad mode off for the call. One on a function that trains cannot."""
    functions = (site.scope for site in way_to(forward.at) if site.scope not in training)
    decorators = (node for function in functions for node in getattr(function, "decorator_list", ()))
    return any(not (isinstance(node, ast.Name) and node.id in _PLAIN_DECORATORS) for node in decorators)


def _may_be_differentiated(forwards: Forwards, forward: Forward) -> bool:
    """Whether code that did not run, or a caller out of sight, may call backward on the result."""
    entry, at = forwards.entry, forward.at
    flow = flows.Flow([at.site], at.callers, flows.files_of(entry))
    # In a loop for both training and validation, the backward did run, and did not reach this call.
    ran = {site.node for event in real_backwards(entry) for site in way_to(event.at)}
    if flow.is_differentiated and ran.isdisjoint(flow.reached):
        return True
    if entry.function is not None:
        returns = (node for node in ast.walk(entry.function.node) if isinstance(node, ast.Return))
        if any(node.value in flow.reached for node in returns):
            return True
    return bool(flow.attributes) and not (entry.complete and entry.function is None)


def render(fault: NeedlessGraph) -> Wording:
    code = fault.site.quoted(50)
    if not fault.idle:
        return Wording(
            f"{code} records a graph that no backward uses{fault.verdict.when}: `eval()` leaves autograd on. "
            "`no_grad` would save its memory and time.",
            [Link(fault.switch, "the module is put in evaluation mode here")],
        )
    problems = {
        "statement": f"{code} has no effect as a statement of its own. It needs a `with` or an `@`.",
        "and": f"{code} is never entered, since `and` gives only its right side. Graphs are still recorded.",
        "volatile": f"{code} does not turn autograd off: `volatile` has had no effect since PyTorch 0.4.",
    }
    return Wording(problems[fault.idle], [Link(fault.forward, "this still records a graph", Role.USE)])


def fixes(fault: NeedlessGraph) -> Iterator[Fix | None]:
    if fault.idle == "statement":
        yield modes.entered(fault.site)
    elif fault.idle == "and":
        yield modes.both_entered(fault.site)
    elif fault.stretch is not None:
        flag = argument(fault.site, None, "volatile")
        is_inside = fault.site.node in ast.walk(fault.stretch.node)
        dropped = rewrites.drop_argument(fault.site, flag.node) if flag and not is_inside else ()
        for fix in modes.without_grad(fault.stretch, fault.may_decorate):
            yield Fix(fix.title, fix.edits + dropped)


RULE = Rule(
    name="missing-no-grad",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    level="hint",
    shows_late=True,
    explains=("CUDA out of memory", "volatile was removed and now has no effect"),
)
