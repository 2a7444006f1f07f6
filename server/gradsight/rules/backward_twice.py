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

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain.events import Backward, Refreed, Step
from gradsight.domain.guards import FALSE, KNOWN
from gradsight.domain.tape import reach
from gradsight.domain.trace import Trace
from gradsight.fixes import losses, rewrites
from gradsight.syntax.files import own_nodes

NAME = "backward-twice"
ERROR = "Trying to backward through the graph a second time"


def check(trace: Trace) -> Iterator[Finding]:
    tally = Tally[tuple[Backward, Refreed] | None](trace)
    for entry in trace.entries:
        for event in losses.real_backwards(entry):
            tally.add(event.at, FALSE, None)
            for clash in event.refreed:
                if clash.guard & KNOWN or _has_known_weights(clash):
                    tally.add(event.at, clash.guard, (event, clash))
    for found, verdict in tally.verdicts():
        if found is not None:
            yield _finding(*found, verdict)


def _has_known_weights(clash: Refreed) -> bool:
    """What a module that is out of sight computes needs no graph if the module is frozen."""
    return any(node.leaf for node in reach([(clash.guard, clash.node)]))


def _finding(event: Backward, clash: Refreed, verdict: Verdict) -> Finding:
    site, earlier, shared = event.at.site, clash.earlier, clash.node.site
    same_step = earlier.at.loop is event.at.loop or (earlier.at.site != site and _encloses(earlier, event))
    freer = (
        "this backward, on an earlier pass,"
        if earlier.at.site == site
        else f"the backward at {earlier.at.site.place(site)}"
    )
    message = (
        f"{losses.sentence(losses.named(losses.loss_expression(event)))} depends on {shared.quoted(40)} "
        f"({shared.place(site)}), whose graph {freer} has freed. {verdict.raises(ERROR)}"
    )
    finding = Finding(NAME, verdict.severity, message, site.span)
    finding.link(shared, "the shared part of the graph").link(earlier.at.site, "it is freed here")
    if same_step and earlier.at.site != site:
        return finding.propose(
            _one_backward(earlier, event), _retain(earlier), *_detach_old_value(event, earlier)
        )
    finding.propose(*_detach_state(event))
    if not _steps_between(earlier, event) and earlier.first_node > clash.node.order > _start_of_loop(earlier):
        finding.propose(_retain(earlier))
    return finding.propose(*_detach_old_value(event, earlier))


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


def _retain(earlier: Backward) -> Fix | None:
    call = earlier.at.site
    position = {"backward": 1, "autograd.grad": 3}.get(earlier.function, 2)
    given = rewrites.argument(call, position, "retain_graph")
    edits = (rewrites.replace(given, "True"),) if given else rewrites.add_argument(call, "retain_graph=True")
    return Fix(f"Keep the graph at {call.place(call)}: `retain_graph=True`", edits, safe=True)


def _one_backward(earlier: Backward, later: Backward) -> Fix | None:
    """Only for two plain calls with nothing between them."""
    first, second = (rewrites.statement_of(event.at.site) for event in (earlier, later))
    parts = [rewrites.receiver(event.at.site) for event in (earlier, later)]
    names = [part.text for part in parts if part is not None and isinstance(part.node, ast.Name)]
    is_plain = all(statement.text.endswith(".backward()") for statement in (first, second))
    if (
        len(set(names)) != 2
        or not is_plain
        or first.file.text_between(first.span.end, second.span.start).strip()
    ):
        return None
    if first.node not in rewrites.siblings(second):
        return None
    edit = rewrites.between(first, first.span.start, second.span.end, f"({names[0]} + {names[1]}).backward()")
    return Fix("Call backward once, on the sum", (edit,), safe=True)


def _detach_state(event: Backward) -> Iterator[Fix]:
    """Cut the variables that the loop feeds back into their own next value."""
    loop, backward = event.at.loop, rewrites.statement_of(event.at.site)
    if (
        loop is None
        or loop.loop.file is not backward.file
        or not isinstance(loop.loop.node, ast.For | ast.While)
    ):
        return
    names: dict[str, None] = {}
    for node in own_nodes(loop.loop.node):
        if isinstance(node, ast.Assign):
            stored = {
                ast.unparse(n)
                for t in node.targets
                for n in ast.walk(t)
                if isinstance(n, ast.Name | ast.Attribute) and isinstance(n.ctx, ast.Store)
            }
            loaded = {ast.unparse(n) for n in ast.walk(node.value) if isinstance(n, ast.Name | ast.Attribute)}
            names.update(
                dict.fromkeys(
                    sorted(name for name in stored & loaded if _is_carried(loop.loop.node, name, node))
                )
            )
    if not names or backward.node not in loop.loop.node.body:
        return
    listed, last = ", ".join(names), backward.at(loop.loop.node.body[-1])
    for form in ("{}.detach()", "tuple(part.detach() for part in {})"):
        code = f"{listed} = {', '.join(form.format(name) for name in names)}"
        yield Fix(
            f"Detach `{listed}` after each step",
            rewrites.line_after(last, code),
            group="detach",
            cuts_graph=True,
        )


def _detach_old_value(event: Backward, earlier: Backward) -> Iterator[Fix]:
    """Cut the graph where this pass takes up a value from before the earlier backward."""
    new = [node for node in event.reached if node.order > earlier.first_node]
    takes_up = [node for node in new if any(p.edges and p.order < earlier.first_node for _, p in node.edges)]
    sites = {node.site for node in takes_up}
    # Where the same line also runs on new values, a cut there would shorten this pass's own graph.
    if len(sites) != 1 or any(node.site in sites and node not in takes_up and node.holds for node in new):
        return
    for operand in rewrites.operands(sites.pop())[:3]:
        if isinstance(operand.node, ast.Name | ast.Attribute | ast.Subscript):
            title = f"Treat {operand.quoted(30)} as a constant: `.detach()`"
            yield Fix(title, rewrites.suffixed(operand, ".detach()"), group="detach", cuts_graph=True)


def _is_carried(loop: ast.For | ast.While, name: str, assignment: ast.Assign) -> bool:
    """Whether nothing earlier in the loop's body gives it a new value."""
    return not any(
        isinstance(node, ast.Name | ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and node.lineno < assignment.lineno
        and ast.unparse(node) == name
        for node in own_nodes(loop)
    )
