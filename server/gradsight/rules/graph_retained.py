"""A total or a list that is kept only for logging holds on to each step's graph.

Memory then grows with every batch. In validation without `no_grad`, where no backward frees them, all the
activations stay too. It is one cause of a "CUDA out of memory" that comes only after many steps.

Wrong:

```python
total = 0
for _ in range(3):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    total += loss
```

Right:

```python
total = 0
for _ in range(3):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    total += loss.detach()
```

Fixes: `.detach()`, which keeps a tensor, or `.item()`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import judge
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain import shapes
from gradsight.domain.events import Append, Backward, Bind, Escape, LossCall, Step
from gradsight.domain.guards import KNOWN, TRUE
from gradsight.domain.tape import any_of, reach
from gradsight.domain.tensors import Node, Snapshot
from gradsight.domain.trace import Entry, Trace
from gradsight.fixes import losses, rewrites
from gradsight.syntax.files import Site

NAME = "graph-retained"
MAX_TRIES = 4  # for one site


def check(trace: Trace) -> Iterator[Finding]:
    for entry in trace.entries:
        if not losses.real_backwards(entry) or not entry.finished:
            continue
        tries: dict[Site, int] = {}
        for first, second in _repeats(entry):
            site = second.at.site
            tries[site] = tries.get(site, 0) + 1
            if tries[site] <= MAX_TRIES and _is_only_kept(first, second):
                if _is_sure(trace, second):
                    tries[site] = MAX_TRIES
                    yield _finding(second)


def _is_sure(trace: Trace, kept: Bind | Append) -> bool:
    at = kept.at
    if isinstance(kept, Bind):
        return bool(judge(trace, at.guard & kept.value.grad, at.guard))
    # On other runs the same statement may append another tensor, or a plain number.
    same = (e for e in at.entry.all(Append) if e.at.site == at.site and e.at.loop is at.loop)
    return bool(judge(trace, any_of(e.at.guard & e.value.grad for e in same), at.context))


def _repeats(entry: Entry) -> Iterator[tuple[Bind | Append, Bind | Append]]:
    """Two passes through one statement that add to the same total or list."""
    previous: dict[tuple[Site, object], Bind | Append] = {}
    for event in entry.events:
        if not isinstance(event, Bind | Append) or event.at.loop is None or event.value.node is None:
            continue
        key = (
            event.at.site,
            (event.container, event.value.tensor.site) if isinstance(event, Append) else event.holder,
        )
        first, previous[key] = previous.get(key), event
        if first is None or first.at.loop is event.at.loop or event.value.tensor.is_leaf:
            continue
        if isinstance(event, Append):
            if first.value.tensor in event.beside:
                yield first, event
        elif event.value.loss and _adds_to_itself(event.at.site):
            if (
                any(old.node is first.value.node for _, old in event.old)
                or first.value.tensor is event.value.tensor
            ):
                yield first, event


def _adds_to_itself(target: Site) -> bool:
    statement = target.statement
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.BinOp):
        return any(
            isinstance(n, ast.expr) and ast.unparse(n) == ast.unparse(target.node)
            for n in ast.walk(statement.value)
        )
    return isinstance(statement, ast.AugAssign)


def _history(value: Snapshot) -> set[Node]:
    return {node for node in reach([(TRUE, value.node)] if value.node else []) if node.edges}


def _is_only_kept(first: Bind | Append, second: Bind | Append) -> bool:
    nodes = {second.value.node, first.value.node} if isinstance(second, Append) else {second.value.node}
    if any(nodes <= event.reached.keys() for event in second.at.entry.all(Backward)):
        return False
    old = _history(first.value)
    own = _history(second.value) - old
    earlier, later = ({event for node in part for _, event in node.freed_by} for part in (old, own))
    if not earlier and not later:
        return _is_validation(second, old, own)
    return bool(earlier and later) and not earlier & later and _is_spent(first, second, earlier)


def _is_spent(first: Bind | Append, second: Bind | Append, earlier: set[Backward]) -> bool:
    """Each pass has its own backward, so nothing is left to differentiate."""
    entry = second.at.entry
    start, end = entry.events.index(first), entry.events.index(second)
    if not earlier.intersection(entry.events[:end]):
        return False  # the list feeds those backward calls
    is_one_step = entry.all(Step) and not any(isinstance(event, Step) for event in entry.events[start:end])
    if is_one_step and not second.value.tensor.is_torch_loss:
        return False
    is_reused = isinstance(second, Bind) and any(first.value.node in e.reached for e in entry.all(Backward))
    return not is_reused or first.value.tensor is second.value.tensor


def _is_validation(kept: Bind | Append, old: set[Node], own: set[Node]) -> bool:
    """No pass has a backward, in a script whose grad mode is surely on."""
    entry, value = kept.at.entry, kept.value
    if entry.function is not None or not entry.complete or not value.grad & KNOWN:
        return False
    is_scored = any(value.node is call.inputs[0].node for call in entry.all(LossCall))
    if not is_scored and not (value.loss and shapes.is_single(value.shape)):
        return False  # a computation that collects its parts
    # Passes that share a forward pass are the terms of one loss, not batches.
    if any(parent in old for node in own - {value.node} if node.holds for _, parent in node.edges):
        return False
    escaped = reach((TRUE, node) for event in entry.all(Escape) for node in event.nodes)
    return value.node not in escaped and any(parent.leaf for node in own for _, parent in node.edges)


def _finding(event: Bind | Append) -> Finding:
    site = rewrites.statement_of(event.at.site)
    message = (
        f"{site.quoted()} keeps the graph of every pass alive, though no backward uses what it collects."
    )
    finding = Finding(NAME, "warning", message, site.span)
    kept = rewrites.argument(event.at.site, 0) if isinstance(event, Append) else None
    if isinstance(event, Bind) and isinstance(site.node, ast.Assign | ast.AugAssign):
        kept = site.at(site.node.value)
    if kept is not None and isinstance(kept.node, ast.Tuple | ast.List | ast.Dict):
        for part in rewrites.operands(kept):
            finding.propose(
                Fix(f"Detach {part.quoted(30)}", rewrites.suffixed(part, ".detach()"), True, group="part")
            )
    elif kept is not None:
        finding.propose(
            Fix("Keep the value only: `.detach()`", rewrites.suffixed(kept, ".detach()"), safe=True)
        )
        if shapes.is_single(event.value.shape):
            finding.propose(Fix("Keep a Python number: `.item()`", rewrites.suffixed(kept, ".item()")))
    return finding
