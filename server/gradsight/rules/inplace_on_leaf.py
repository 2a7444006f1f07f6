"""A leaf tensor that requires grad, such as a weight, is changed in place outside `no_grad`.

PyTorch raises "a leaf Variable that requires grad is being used in an in-place operation". The same goes
for a view of such a leaf, for the views that `chunk`, `split` and `unbind` return, and for a view made
under `no_grad`: there it says that the view "is being modified inplace". Those views also cannot be used once
"its base or another view of its base has been modified inplace". To assign the result to the weight instead
gives "cannot assign … as parameter".

Wrong:

```python
F.cross_entropy(model(x), y).backward()
model.weight -= 0.1 * model.weight.grad
```

Right:

```python
F.cross_entropy(model(x), y).backward()
with torch.no_grad():
    model.weight -= 0.1 * model.weight.grad
```

Fixes: `torch.no_grad()` to update or initialise a weight, which is never safe. Otherwise the out-of-place
form, also where a `forward` computes with `+=` on a variable that holds a weight. That is safe only for a
piece from `chunk`, `split` or `unbind` that nothing else refers to. For a leaf it is not: after `w = w + 1`,
`w` is no longer a leaf, and gets no `.grad`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from gradsight.diagnostics.backwards import real_backwards
from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Fix, Role
from gradsight.diagnostics.phrases import named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.writes import WriteSite
from gradsight.domain.events import ForbiddenWrite, GradientAccess, OptimizerMade, Write
from gradsight.domain.guards import FALSE, KNOWN
from gradsight.domain.trace import Entry, Trace
from gradsight.fixes import out_of_place, steps
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import (
    callee_name,
    statement_of,
)
from gradsight.syntax.variables import accesses

ERROR = "a leaf Variable that requires grad is being used in an in-place operation"
VIEW_ERROR = "is being modified inplace"
BASE_ERROR = "its base or another view of its base has been modified inplace"


@dataclass(frozen=True)
class WriteToLeaf(Fault):
    write: WriteSite
    # "view" is a write to a view that torch protects, as from `chunk`, and "base" is one to its base.
    target: Literal["parameter", "leaf", "view", "base"]
    is_trained: bool = False
    made_at: Site | None = None
    is_through_view: bool = False  # the write goes through a view of the parameter or leaf
    split_by: str = ""  # what made the view: "chunk", "no_grad"...
    used_at: Site | None = None  # where the view is used after the write to its base
    overlaps: bool = False  # its elements share memory, so no write to it can work


def _is_evident(trace: Trace, event: ForbiddenWrite) -> bool:
    entry, leaf = event.at.entry, event.leaf
    if leaf is not None and not event.fault & KNOWN and not leaf.has_gradient:
        return False  # a module that is out of sight may be frozen
    if entry.function is None or real_backwards(entry):
        return True
    # A caller out of sight may use `no_grad`, but hardly around a constructor or a `forward`.
    return trace.logic.happens_by_default(event.fault) and _builds_or_runs_module(entry)


def _builds_or_runs_module(entry: Entry) -> bool:
    node = entry.function and entry.function.node
    return isinstance(node, ast.ClassDef) or getattr(node, "name", "") == "forward"


def detect(trace: Trace) -> Iterator[WriteToLeaf]:
    tally = Tally[ForbiddenWrite | None](trace)
    for event in trace.all(ForbiddenWrite):
        tally.add(event.at, event.fault if _is_evident(trace, event) else FALSE, event)
    for write in trace.all(Write):
        if (write.at.site, write.at.entry) in tally.sites:
            tally.add(write.at, FALSE, None)
    seen = set()
    for found, verdict in tally.verdicts():
        # In `x.mul_(a).add_(b)` only the first write gets to raise.
        if found is not None and (key := (found.at.site.statement, found.target)) not in seen:
            seen.add(key)
            yield _fault(trace, found, verdict)


def _fault(trace: Trace, event: ForbiddenWrite, verdict: Verdict) -> WriteToLeaf:
    write, leaf = WriteSite.of(trace, event.write), event.leaf
    target: Literal["parameter", "leaf", "view", "base"]
    if event.used_at is not None:
        target = "base"
    elif leaf is None or event.target.split_by == "no_grad":
        target = "view"
    else:
        target = "parameter" if leaf.is_parameter else "leaf"
    is_trained = leaf is not None and bool(
        leaf.is_parameter
        or any(access.leaf is leaf for access in trace.all(GradientAccess))
        or any(leaf in made.parameters for made in trace.all(OptimizerMade))
    )
    return WriteToLeaf(
        write.underlined,
        verdict,
        write,
        target,
        is_trained,
        made_at=(leaf or event.target).site,
        is_through_view=leaf is not event.target or write.operation == "setitem",
        split_by=event.target.split_by,
        used_at=event.used_at,
        overlaps=callee_name(event.target.site.node) in ("expand", "expand_as"),
    )


def render(fault: WriteToLeaf) -> Wording:
    origins = {"no_grad": "made under `no_grad`", "": "that autograd cannot give a new history"}
    view = f"a view {origins.get(fault.split_by, f'from `{fault.split_by}`')}"
    if fault.target == "base":
        again = f", which is used again at {fault.used_at.place(fault.site)}" if fault.used_at else ""
        target, error = f"the base of {view}{again}", BASE_ERROR
    elif fault.target == "view":
        target, error = view, VIEW_ERROR
    else:
        target = "a parameter" if fault.target == "parameter" else "a leaf that requires grad"
        error = f"a view of {ERROR}" if fault.is_through_view else ERROR
    links = [
        Link(fault.made_at, "it is made here"),
        *fault.write.links,
        Link(fault.used_at, "the view is used here", Role.USE),
    ]
    return Wording(f"{named(fault.site)} changes {target}.", links, error)


def _is_part_of_output(write: Site) -> bool:
    """As in `h = self.position; h += self.embed(x)`, where `no_grad` would cut `embed` off."""
    node = write.node
    if getattr(write.scope, "name", "") != "forward" or not isinstance(node, ast.AugAssign):
        return False
    found = accesses(write.at(node.target)) if isinstance(node.target, ast.Name) else []
    return any(access.reads and write.at(access.node).span.start >= write.span.end for access in found)


def fixes(fault: WriteToLeaf) -> Iterator[Fix | None]:
    is_computing = _is_part_of_output(fault.write.site)
    # An out-of-place write to the base would not show in the view. Only a trial can tell if that matters.
    if (fault.overlaps and not is_computing) or (fault.target == "base" and not fault.write.is_analysed):
        return
    if fault.is_trained and fault.write.switch is None and not is_computing:
        fix = steps.under_no_grad(statement_of(fault.site))
        yield fix and replace(fix, title=f"{fix.title} (check that no gradient should flow through it)")
    elif fault.write.is_analysed:
        yield from out_of_place.fixes(fault.write)
    else:
        yield out_of_place.guess(fault.write)


RULE = Rule(
    name="inplace-on-leaf",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(ERROR, VIEW_ERROR, BASE_ERROR, "cannot assign … as parameter"),
)
