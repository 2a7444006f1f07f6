"""A loss is computed, and then overwritten or dropped before anything uses it.

`=` is written where `+=` was meant, a term is left out of the sum, or the result of `loss.mean()` or
`loss.add(...)` is thrown away. A loss that is only logged or returned counts as used, as does one that ends a
notebook's cell. To drop one on purpose, assign it to `_`.

Wrong:

```python
loss = F.cross_entropy(model(x), y)
loss = F.mse_loss(model(x), torch.zeros(8, 3))
loss.backward()
```

Right:

```python
loss = F.cross_entropy(model(x), y)
loss += F.mse_loss(model(x), torch.zeros(8, 3))
loss.backward()
```

Fixes: `+=`, add the term to the sum, or assign the result. All are unsafe, because each changes the loss.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, takewhile

from gradsight.diagnostics.assignments import (
    accesses_around,
    adds_to,
    always_follows,
    is_being_typed,
    is_displayed,
    is_ever_read,
    is_optional_term,
    is_picked_in,
    is_set_to_zero,
    name_of,
    same_targets,
    sole_value,
    variable_of,
)
from gradsight.diagnostics.backwards import loss_expression
from gradsight.diagnostics.certainty import CERTAIN
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import shapes
from gradsight.domain.events import Backward, Bind, LossCall, NotTaken, Read, Reduction, Use
from gradsight.domain.guards import TRUE, UNSURE, Guard
from gradsight.domain.mode_events import Comparison, Forward
from gradsight.domain.sums import signed_terms
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Node, Snapshot, Tensor
from gradsight.domain.trace import Entry, Trace
from gradsight.fixes import (
    totals,
)
from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import (
    is_same_expression,
    receiver,
    statement_of,
)

_THROWAWAY = "_"  # Python's own way to say that a value is not wanted
_PURE_METHODS = ("mean", "sum", "add", "sub", "mul", "div")


@dataclass(frozen=True)
class DiscardedResult(Fault):
    variable: Site | None  # the variable whose loss the result was computed from


@dataclass(frozen=True)
class OverwrittenLoss(Fault):
    target: Site
    earlier: Site  # the target that got the lost value; the same one, in a loop
    has_total: bool  # there is a value to add to, on the first pass too
    fits_in_place: bool  # `+=` cannot make the total any larger


@dataclass(frozen=True)
class UnreadLoss(Fault):
    target: Site
    trained: frozenset[str]  # other variables of that scope whose losses get a backward


Unused = DiscardedResult | OverwrittenLoss | UnreadLoss


def detect(trace: Trace) -> Iterator[Unused]:
    for entry in trace.entries:
        backwards = entry.all(Backward)
        if not backwards or not entry.all(Bind):
            continue
        used: dict[Node | None, list[Guard]] = {}
        for node, guard in (pair for event in backwards for pair in event.reached.items()):
            used.setdefault(node, []).append(guard)
        for read in entry.all(Read):
            used[read.value.node] = [TRUE]
        read_so_far: set[Bind] = set()
        ever_read = {use.bind for use in entry.all(Use)}
        latest: dict[tuple[object, str], list[Bind]] = {}
        for event in entry.events:
            if isinstance(event, Use):
                read_so_far.add(event.bind)
            if not isinstance(event, Bind):
                continue
            is_unused = event.value.node is not None and event.value.node not in used
            if event.holder is None:
                yield from _discarded(event) if is_unused else ()
                continue
            earlier = latest.setdefault((event.holder, name_of(variable_of(event.at.site).node)), [])
            for first in earlier[-3:]:
                replaced = (
                    any_of(guard for guard, old in event.old if old.node is first.value.node) & first.at.guard
                )
                is_used = first in read_so_far or any(replaced & g for g in used.get(first.value.node, ()))
                if replaced and not is_used:
                    yield from _overwritten(first, event, backwards)
            earlier.append(event)
            yield from _never_read(event) if is_unused and event not in ever_read else ()


def _is_discarded_method(event: Bind) -> bool:
    node = event.at.site.node
    is_pure = getattr(getattr(node, "func", None), "attr", "") in _PURE_METHODS
    return event.holder is None and is_pure and not is_displayed(event.at.site)


def has_discarded_reduction(entry: Entry, tensor: Tensor) -> bool:
    return any(
        _is_discarded_method(event) and event.value.tensor.terms == (tensor,) and not event.value.shape
        for event in entry.all(Bind)
    )


def _discarded(event: Bind) -> Iterator[DiscardedResult]:
    site, tensor = event.at.site, event.value.tensor
    is_arithmetic = isinstance(site.node, ast.BinOp | ast.UnaryOp) and not is_displayed(site)
    changes_a_loss = any(term.is_differentiated for term in tensor.terms)
    is_lost = (_is_discarded_method(event) and changes_a_loss) or (
        is_arithmetic and (changes_a_loss or tensor.is_torch_loss)
    )
    if tensor.site != site or not is_lost:
        return
    owner = site.at(site.node.left) if isinstance(site.node, ast.BinOp) else receiver(site)
    is_variable = owner and any(
        bind.value.tensor in tensor.terms and is_same_expression(bind.at.site.node, owner.node)
        for bind in event.at.entry.all(Bind)
    )
    yield DiscardedResult(site, CERTAIN, owner if is_variable else None)


def _is_plain(event: Bind) -> bool:
    """Whether the statement computes a value and gives it this one name."""
    site = event.at.site
    if not name_of(variable_of(site).node):
        return False
    is_computed = isinstance(sole_value(site), ast.Call | ast.BinOp | ast.UnaryOp)
    return is_computed or isinstance(site.statement, ast.AugAssign)


def _is_a_loss(first: Bind, second: Bind, backwards: list[Backward]) -> bool:
    """Whether the overwritten value is a loss. An unknown one is, if its variable gets a backward."""
    reaching = [event for event in backwards if second.value.node in event.reached]
    if first.value.tensor.is_torch_loss:
        return bool(reaching)
    if shapes.has_many(first.value.shape):
        return False
    if second.value.tensor.is_differentiated:
        return True
    given = {node for event in reaching if (loss := loss_expression(event)) for node in ast.walk(loss.node)}
    return bool(given) and any(access.node in given for access in variables.accesses(second.at.site))


def _overwritten(first: Bind, second: Bind, backwards: list[Backward]) -> Iterator[OverwrittenLoss]:
    """The fault, if nothing reads the first value before it is replaced, even in code that did not run."""
    earlier, site = first.at.site, second.at.site
    if sole_value(site) is None or not (_is_plain(first) and _is_plain(second)):
        return
    if earlier.scope is not site.scope or not _is_a_loss(first, second, backwards) or is_being_typed(earlier):
        return
    before, after = accesses_around(site)
    if earlier == site:
        inside = set(ast.walk(second.at.loop.loop.node)) if second.at.loop else set()
        if site.node not in inside or any(
            access.reads and access.node in inside for access in [*before, *after]
        ):
            return
    else:
        between = set(before) & set(accesses_around(earlier)[1])
        is_earlier = any(access.node is variable_of(earlier).node for access in before)
        if not is_earlier or any(access.reads and not access.is_deferred for access in between):
            return
        is_running_sum = adds_to(earlier) and any(map(adds_to, same_targets(site, after)))
        is_running_sum |= adds_to(earlier) and is_optional_term(site, second.value.tensor.site)
        if not always_follows(earlier, site) and not is_running_sum:
            return  # one loss that replaces another under a condition is a choice between them
    has_total = earlier != site or any(map(is_set_to_zero, same_targets(site, before)))
    if not has_total and second.at.loop and is_picked_in(second.at.loop.loop.node, site):
        return
    fits = not shapes.has_many(second.value.shape) or first.value.shape == second.value.shape
    yield OverwrittenLoss(statement_of(site), CERTAIN, site, earlier, has_total, fits)


def _is_trained_in_parts(total: Tensor) -> bool:
    todo, seen = [total], {total}  # an in-place operation makes a tensor one of its own terms
    while todo:
        terms = [term for term in todo.pop().terms if term.loss]
        if not terms:
            return False
        fresh = [term for term in terms if not term.is_differentiated and term not in seen]
        seen.update(fresh)
        todo += fresh
    return any(term.is_differentiated for tensor in seen for term in tensor.terms)


def _comes_from_pure_call(event: Bind) -> bool:
    """Whether a call in the statement computed the loss, and did nothing with it but return it."""
    parts, events = set(ast.walk(event.at.site.statement)), event.at.entry.events
    notes = Use | NotTaken | Forward | Comparison
    earlier = (e for e in reversed(events[: events.index(event)]) if not isinstance(e, notes))
    others = dropwhile(lambda e: e.at.site == event.at.site, earlier)  # the same assignment on other runs
    inside = list(takewhile(lambda e: any(caller.node in parts for caller in e.at.callers), others))
    is_made_inside = any(
        isinstance(e, LossCall) or (isinstance(e, Bind) and e.value.tensor is event.value.tensor)
        for e in inside
    )
    return (is_made_inside or _is_returned_at_once(event)) and all(
        _is_only_passed_on(e, event.value.tensor)
        if isinstance(e, Bind)
        else isinstance(e, LossCall | Reduction)
        for e in inside
    )


def _is_returned_at_once(event: Bind) -> bool:
    """Whether the value comes straight from a `return a + b`, so that nothing else can have kept it."""
    tensor = event.value.tensor
    first = next(bind for bind in event.at.entry.all(Bind) if bind.value.tensor is tensor)
    statement = tensor.site.statement
    return (
        first.at.site == event.at.site
        and isinstance(statement, ast.Return)
        and statement.value is tensor.site.node
    )


def _is_only_passed_on(inner: Bind, result: Tensor) -> bool:
    site = inner.at.site
    if not name_of(site.node) or not variables.is_local(site):
        return False
    reads = (access.node for access in variables.accesses(site) if access.reads)
    return inner.value.tensor is not result or all(
        isinstance(site.file.parents[n], ast.Return) for n in reads
    )


def _is_written_loss(value: Snapshot) -> bool:
    """Whether it is a hand-written loss: a reduced scalar with a graph, not made of trained losses."""
    is_reduced = value.loss is not None and value.loss.reduction in ("mean", "masked mean", "sum", "norm")
    is_metric = any(term.tensor.is_differentiated for term in signed_terms(value.tensor))
    return is_reduced and shapes.is_single(value.shape) and bool(value.grad & ~UNSURE) and not is_metric


def _never_read(event: Bind) -> Iterator[UnreadLoss]:
    site, value = event.at.site, event.value
    if (
        name_of(site.node) in ("", _THROWAWAY)
        or not _is_plain(event)
        or isinstance(site.statement, ast.AugAssign)
    ):
        return
    is_computed_here = value.tensor.site.node in ast.walk(site.statement)
    if not value.tensor.is_torch_loss and (is_computed_here or not _is_written_loss(value)):
        return
    if not is_computed_here and not _comes_from_pure_call(event):
        return
    if is_ever_read(site) or is_being_typed(site):
        return  # code that no analysed run reached may read it
    events = event.at.entry.events
    trained = {
        name_of(other.at.site.node)
        for other in event.at.entry.all(Bind)
        if other.holder is event.holder
        and other.at.loop is event.at.loop
        and other.value.tensor.is_differentiated
    }
    comes_first = any(
        isinstance(e, Backward) and e.at.loop is event.at.loop for e in events[events.index(event) :]
    )
    if trained and comes_first and not _is_trained_in_parts(value.tensor):
        yield UnreadLoss(statement_of(site), CERTAIN, site, frozenset(trained))


def render(fault: Unused) -> Wording:
    match fault:
        case DiscardedResult():
            return Wording(
                f"{fault.site.quoted()} returns a new tensor, which is thrown away. The loss stays as it was."
            )
        case OverwrittenLoss(target=target, earlier=earlier):
            if earlier == target:
                when = "on each pass of the loop, so only the last one is trained on"
            else:
                when = (
                    f"before its value from {earlier.place(target)} is used, so that term is never trained on"
                )
            return Wording(
                f"{target.quoted()} is overwritten {when}.",
                [Link(statement_of(earlier), "this loss is lost")],
            )
        case UnreadLoss():
            return Wording(f"The loss {fault.target.quoted()} is never used, so it trains nothing.")


def fixes(fault: Unused) -> Iterator[Fix | None]:
    match fault:
        case DiscardedResult(variable=Site() as variable):
            yield totals.assigned_to(variable, fault.site)
        case DiscardedResult():
            yield totals.continued(fault.site)
        case OverwrittenLoss():
            yield from totals.accumulated(fault.target, fault.has_total, fault.fits_in_place)
        case UnreadLoss():
            yield totals.added_to_sum(fault.target, fault.trained)


RULE = Rule(
    name="unused-loss",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
)
