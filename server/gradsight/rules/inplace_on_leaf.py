"""A leaf that requires grad is changed in place while grad mode is on.

PyTorch raises "a leaf Variable that requires grad is being used in an in-place operation". The same goes
for a view of such a leaf, for the views that `chunk`, `split` and `unbind` return, and for a view made
under `no_grad`: there it says that the view "is being modified inplace". Those views also cannot be used once
"its base or another view of its base has been modified inplace".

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

Fixes: `torch.no_grad()` to update or initialise a weight, and otherwise the out-of-place form.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import Tally, Verdict, happens_by_default
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain.events import ForbiddenWrite, OptimizerMade, Write
from gradsight.domain.guards import FALSE, KNOWN
from gradsight.domain.trace import Entry, Trace
from gradsight.fixes import losses, out_of_place, rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.text import Position

NAME = "inplace-on-leaf"
ERROR = "a leaf Variable that requires grad is being used in an in-place operation"


def _is_evident(trace: Trace, event: ForbiddenWrite) -> bool:
    entry, leaf = event.at.entry, event.leaf
    if leaf is not None and not event.fault & KNOWN and not leaf.has_gradient:
        return False  # a module that is out of sight may be frozen
    if entry.function is None or losses.real_backwards(entry):
        return True
    # A caller that is out of sight may have switched grad mode off, but not to build or train a module.
    return happens_by_default(trace, event.fault) and _builds_or_runs_module(entry)


def _builds_or_runs_module(entry: Entry) -> bool:
    node = entry.function and entry.function.node
    return isinstance(node, ast.ClassDef) or getattr(node, "name", "") == "forward"


def check(trace: Trace) -> Iterator[Finding]:
    tally = Tally[ForbiddenWrite | None](trace)
    for event in trace.all(ForbiddenWrite):
        tally.add(event.at, event.fault if _is_evident(trace, event) else FALSE, event)
    for write in trace.all(Write):
        if (write.at.site, write.at.entry) in tally.sites:
            tally.add(write.at, FALSE, None)
    for found, verdict in tally.verdicts():
        if found is not None:
            yield _finding(trace, found, verdict)


def _finding(trace: Trace, event: ForbiddenWrite, verdict: Verdict) -> Finding:
    site, leaf = out_of_place.write_site(trace, event.write), event.leaf
    origin = (
        "made under `no_grad`" if event.target.split_by == "no_grad" else f"from `{event.target.split_by}`"
    )
    if event.used_at is not None:
        target = f"the base of a view {origin}, which is used again at {event.used_at.place(site)}"
        error = "its base or another view of its base has been modified inplace"
    elif leaf is None or event.target.split_by == "no_grad":
        target, error = f"a view {origin}", "is being modified inplace"
    else:
        is_view = leaf is not event.target or event.write.operation == "setitem"
        target = "a parameter" if leaf.is_parameter else "a leaf that requires grad"
        error = f"a view of {ERROR}" if is_view else ERROR
    finding = Finding(
        NAME, verdict.severity, f"{site.quoted(40)} changes {target}. {verdict.raises(error)}", site.span
    )
    finding.link((leaf or event.target).site, "it is made here").link(
        event.write.switch, "this asks for the write"
    )
    finding.link(event.used_at, "the view is used here")
    finding.link(event.at.site if event.write.switch else None, "it runs here")
    is_trained = leaf is not None and (
        leaf.is_parameter
        or leaf.has_gradient
        or any(leaf in made.parameters for made in trace.all(OptimizerMade))
    )
    if getattr(getattr(event.target.site.node, "func", None), "attr", "") in ("expand", "expand_as"):
        return finding  # its elements overlap, so no write to it can work
    if is_trained and event.write.switch is None:
        return finding.propose(under_no_grad(rewrites.statement_of(site)))
    return finding.propose(*out_of_place.fixes(trace, event.write))


def under_no_grad(statement: Site) -> Fix | None:
    indent, file, node = rewrites.indent_of(statement), statement.file, statement.node
    binds_name = isinstance(node, ast.Assign) and not all(isinstance(t, ast.Subscript) for t in node.targets)
    if indent is None or binds_name or not isinstance(node, ast.Assign | ast.AugAssign | ast.Expr):
        return None
    torch, imports = rewrites.torch_name(file)
    unit = "\t" if "\t" in indent else "    "
    edits = [rewrites.before(statement, f"with {torch}.no_grad():{file.newline}{indent}{unit}")]
    if not any(isinstance(part, ast.Constant) and part.lineno != part.end_lineno for part in ast.walk(node)):
        starts = (Position(line, 1) for line in range(node.lineno + 1, statement.span.end.line + 1))
        edits += [rewrites.between(statement, start, start, unit) for start in starts]
    return Fix(f"Do it under `{torch}.no_grad()`", (*edits, *imports))
