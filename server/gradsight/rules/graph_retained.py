"""A total or a list that is kept only for logging holds on to each step's graph.

Memory then grows with every batch. In validation without `no_grad`, where no backward frees them, all the
activations stay too. It is one cause of a "CUDA out of memory" that comes only after many steps. On the CPU
that reads "DefaultCPUAllocator: can't allocate memory".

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

Fixes: `.detach()`, which keeps a tensor, or `.item()`. `.detach()` is safe if gradsight can see every use of
the total or list, in the callers too, and none of them can lead to a backward.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.backwards import real_backwards
from gradsight.diagnostics.certainty import Verdict, judge
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.frames import is_passed_in
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import shapes
from gradsight.domain.events import Append, Backward, Bind, Escape, LossCall, Read, Step
from gradsight.domain.guards import KNOWN, TRUE, UNSURE
from gradsight.domain.tape import any_of, reach
from gradsight.domain.tensors import Node, Snapshot, Tensor
from gradsight.domain.trace import Entry, Trace
from gradsight.domain.values import Instance
from gradsight.fixes import flows, rewrites
from gradsight.fixes.graphs import unless_doubted
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import (
    argument,
    assigned_value,
    is_same_expression,
    operands,
    receiver,
    statement_of,
)

MAX_TRIES = 4  # pairs of loop passes that are tried for one site
DOUBT = "check that nothing differentiates it later"


@dataclass(frozen=True)
class RetainedGraph(Fault):
    kept: Site | None  # the code for what is appended or added
    is_scalar: bool
    held_at: Site | None = None  # if the site is a call of a helper: the statement that keeps the value
    doubt: str = DOUBT  # empty if it is shown that nothing differentiates what is kept


def detect(trace: Trace) -> Iterator[RetainedGraph]:
    return (_fault(event, verdict) for event, verdict in _keepers(trace, trace.entries))


def kept_graphs(trace: Trace, entry: Entry) -> set[Node]:
    """The nodes that this rule's findings are about."""
    sites = {event.at.site for event, _ in _keepers(trace, [entry])}
    kept = (e.value.node for e in entry.events if isinstance(e, Bind | Append) and e.at.site in sites)
    return set(reach((TRUE, node) for node in kept if node is not None))


def _keepers(trace: Trace, entries: list[Entry]) -> Iterator[tuple[Bind | Append, Verdict]]:
    for entry in entries:
        if not real_backwards(entry) or not entry.finished:
            continue
        tries: dict[Site, int] = {}
        converted = _converted(entry)
        reported: list[tuple[Snapshot, Snapshot]] = []
        totals: set[Node | None] = set()  # each value that a reported variable had
        # Of several variables that carry one total, the one that adds to it is reported.
        for first, second in sorted(_repeats(entry), key=lambda pair: _rank(pair[1])):
            site, old, new = second.at.site, first.value, second.value
            tries[site] = tries.get(site, 0) + 1
            if isinstance(second, Bind):
                is_known = new.node in totals or any(_is_same_total(old, new, *known) for known in reported)
            else:
                is_known = (
                    any(t.node in totals for t in (new.tensor, *new.tensor.terms))
                    or first.value.tensor in converted
                )
            if tries[site] > MAX_TRIES or is_known:
                continue
            if _is_only_kept(first, second) and (verdict := _verdict(trace, second)):
                tries[site] = MAX_TRIES
                reported.append((old, new))
                totals.update(bind.value.node for bind in entry.all(Bind) if bind.at.site == site)
                yield second, verdict


def _rank(kept: Bind | Append) -> tuple[bool, bool]:
    return isinstance(kept, Append), len(kept.value.tensor.terms) < 2


def _converted(entry: Entry) -> set[Tensor]:
    """The tensors that are handed to numpy. That raises, which `invalid-scalar-read` reports instead."""
    reads = (read.value.tensor for read in entry.all(Read) if read.by_numpy)
    return {part for tensor in reads for part in (tensor, *tensor.terms)}


def _fault(event: Bind | Append, verdict: Verdict) -> RetainedGraph:
    site, is_scalar = event.at.site, shapes.is_single(event.value.shape)
    statement = statement_of(site)
    is_call = isinstance(event, Append) or event.holder is None
    kept = argument(site, 0) if is_call else assigned_value(statement)
    call = event.at.callers[-1] if event.at.callers else None
    # A helper like `AverageMeter.update` is fine for plain numbers, so its caller is to blame. Under a
    # framework, the loop's node is the hook that it calls, and that is no helper.
    loop = event.at.loop.loop if event.at.loop else None
    is_meter = kept and is_passed_in(kept) and loop and site.scope not in (loop.scope, loop.node)
    if is_meter and call and isinstance(call.node, ast.Call) and operands(call):
        # The helper may do more with its arguments than keep them.
        names = (site.at(node) for node in ast.walk(site.scope) if isinstance(node, ast.Name))
        given = [
            name
            for name in names
            if flows.is_read(name) and flows.is_parameter(name) and not flows.is_receiver(name)
        ]
        return RetainedGraph(call, verdict, call, is_scalar, statement, _doubt(event, given))
    return RetainedGraph(statement, verdict, kept, is_scalar, doubt=_doubt(event, [kept] if kept else []))


def _doubt(event: Bind | Append, sources: list[Site]) -> str:
    entry = event.at.entry
    flow = flows.Flow(sources, event.at.callers, flows.files_of(entry))
    if not sources or flow.is_lost or flow.is_differentiated:
        return DOUBT
    # Whoever has the object can read its attributes: a caller, or code out of sight.
    holder = event.container if isinstance(event, Append) else event.holder
    is_given_away = any(
        value is holder or (isinstance(value, Instance) and not flow.attributes.isdisjoint(value.attributes))
        for escape in entry.all(Escape)
        for value in escape.objects
    )
    is_open = entry.function is not None or not entry.complete
    return DOUBT if is_given_away or (flow.attributes and is_open) else ""


def _verdict(trace: Trace, kept: Bind | Append) -> Verdict | None:
    at = kept.at
    # On other runs the same statement may keep another tensor, or a plain number.
    same = (e for e in at.entry.all(type(kept)) if e.at.site == at.site and e.at.loop is at.loop)
    return judge(trace, any_of(e.at.guard & e.value.grad for e in same), at.context)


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
            if first.value.tensor in event.beside and not _is_trimmed(event):
                yield first, event
        elif _holds_a_loss(event.value) and _is_term_of(first.value, event.value):
            if (
                any(old.node is first.value.node for _, old in event.old)
                or first.value.tensor is event.value.tensor
            ):
                yield first, event


def _is_trimmed(append: Append) -> bool:
    """Whether the loop also takes items out of the list, which keeps only a window of the last ones."""
    items, loop = receiver(append.at.site), append.at.loop
    if items is None or loop is None:
        return False
    return any(
        is_same_expression(node.value, items.node)
        for node in ast.walk(loop.loop.node if loop.loop.scope is items.scope else items.scope)
        if (isinstance(node, ast.Attribute) and node.attr in ("pop", "popleft"))
        or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Del))
    )


def _holds_a_loss(total: Snapshot) -> bool:
    """Whether the total contains a loss. The result of unknown code counts as one if it gets a backward."""
    parts = (part for term in total.tensor.terms for part in (term, *term.terms))
    return total.loss is not None or any(part.is_differentiated for part in parts)


def _is_same_total(old: Snapshot, new: Snapshot, known_old: Snapshot, known_new: Snapshot) -> bool:
    """Whether a variable only passes on a known total, on a later pass or on the same one."""
    return _is_term_of(known_new, new) or (_is_term_of(known_old, new) and _is_term_of(old, known_new))


def _is_term_of(old: Snapshot, new: Snapshot) -> bool:
    """Whether the new total was added up or scaled from the old one, in place or not."""
    todo, seen = [new.tensor], set[Tensor]()
    while todo:
        terms = set(todo.pop().terms) - seen
        seen |= terms
        todo += [term for term in terms if term.serial > old.tensor.serial]
    return old.tensor in seen or (old.tensor is new.tensor and old.version < new.version)


def _history(value: Snapshot) -> set[Node]:
    return {node for node in reach([(TRUE, value.node)] if value.node else []) if node.edges}


def _freers(nodes: set[Node], entry: Entry) -> set[Backward]:
    """The backward calls that free these nodes. Doubtful nodes, as for loaded data, do not count."""
    freers = {event for node in nodes for runs, event in node.freed_by if runs & ~UNSURE}
    # A model out of sight has no known buffers, so look for a backward that starts at these nodes.
    return freers or {event for event in real_backwards(entry) if event.roots[0].value.node in nodes}


def _is_only_kept(first: Bind | Append, second: Bind | Append) -> bool:
    nodes = {second.value.node, first.value.node} if isinstance(second, Append) else {second.value.node}
    if any(nodes <= event.reached.keys() for event in second.at.entry.all(Backward)):
        return False
    old = _history(first.value)
    own = _history(second.value) - old
    earlier, later = (_freers(part, second.at.entry) for part in (old, own))
    if not earlier and not later:
        return _is_validation(second, old, own)
    return bool(earlier and later) and not earlier & later and _is_spent(first, second, earlier)


def _is_spent(first: Bind | Append, second: Bind | Append, earlier: set[Backward]) -> bool:
    """Whether each pass had its own backward, so that the kept graphs are of no further use."""
    entry = second.at.entry
    start, end = entry.events.index(first), entry.events.index(second)
    if not earlier.intersection(entry.events[:end]):
        return False  # the list feeds those backward calls
    if not any(isinstance(event, Backward) for event in entry.events[start:end]):
        return False  # the loop only goes over the losses of one step
    is_one_step = entry.all(Step) and not any(isinstance(event, Step) for event in entry.events[start:end])
    if is_one_step and not second.value.tensor.is_torch_loss:
        return False
    is_reused = isinstance(second, Bind) and any(first.value.node in e.reached for e in entry.all(Backward))
    return not is_reused or first.value.tensor is second.value.tensor


def _is_validation(kept: Bind | Append, old: set[Node], own: set[Node]) -> bool:
    """Whether it is a validation without `no_grad`: losses or predictions are kept, with no backward."""
    entry, value = kept.at.entry, kept.value
    if entry.function is not None or not entry.complete or not value.grad & KNOWN:
        return False
    is_scored = any(value.node is call.inputs[0].node for call in entry.all(LossCall))
    if not is_scored and not (value.loss and shapes.is_single(value.shape)):
        return False  # the list or total is only part of a larger computation
    # Loop passes that share one forward are the terms of one loss, not separate batches.
    if any(parent in old for node in own - {value.node} if node.holds for _, parent in node.edges):
        return False
    escaped = reach((TRUE, node) for event in entry.all(Escape) for node in event.nodes)
    if value.node in escaped or not any(parent.leaf for node in own for _, parent in node.edges):
        return False
    # The tape does not show a backward on an item whose index is unknown.
    items = argument(kept.at.site, 0) if isinstance(kept, Append) else None
    reached = flows.Flow([items], kept.at.callers, flows.files_of(entry)).reached if items else set()
    calls = (site for event in real_backwards(entry) for site in (*event.at.callers, event.at.site))
    return not any(part.node in reached for call in calls for part in (call, *operands(call)))


def render(fault: RetainedGraph) -> Wording:
    code, when = fault.site.quoted(), fault.verdict.when
    problem = f"{code} keeps the graph of every pass alive{when}, though no backward uses what it collects."
    return Wording(problem, [Link(fault.held_at, "it is kept here")])


def fixes(fault: RetainedGraph) -> Iterator[Fix]:
    kept = fault.kept
    if kept is not None and (fault.held_at or isinstance(kept.node, ast.Tuple | ast.List | ast.Dict)):
        for part in operands(kept):
            yield unless_doubted(
                f"Detach {part.quoted(30)}", rewrites.suffixed(part, ".detach()"), fault.doubt, "part"
            )
    elif kept is not None:
        yield unless_doubted(
            "Keep the value only: `.detach()`", rewrites.suffixed(kept, ".detach()"), fault.doubt
        )
        if fault.is_scalar:
            yield rewrites.appending("Keep a Python number: `.item()`", kept, ".item()")


RULE = Rule(
    name="graph-retained",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=("CUDA out of memory", "DefaultCPUAllocator: can't allocate memory"),
    confirmed_anywhere_by="loss-kept",  # the probe sees that a loss lives on, but not where
)
