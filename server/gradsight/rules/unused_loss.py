"""A loss is computed, and then overwritten or dropped before anything uses it.

`=` stands where `+=` was meant, a term is left out of the sum, or the result of `loss.mean()` or
`loss.add(...)` is thrown away. A loss that is only logged or returned counts as used.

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

Fixes: `+=`, add the term to the sum, or assign the result.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain import shapes
from gradsight.domain.events import Backward, Bind, Read
from gradsight.domain.guards import FALSE, TRUE, Guard
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Node, Tensor
from gradsight.domain.trace import Entry, Trace
from gradsight.fixes import losses, rewrites
from gradsight.syntax.files import Site

NAME = "unused-loss"
_PURE_METHODS = ("mean", "sum", "add", "sub", "mul", "div")


def check(trace: Trace) -> Iterator[Finding]:
    for entry in trace.entries:
        backwards = entry.all(Backward)
        if not backwards or not entry.all(Bind):
            continue
        used: dict[Node | None, Guard] = {}
        for node, guard in (pair for event in backwards for pair in event.reached.items()):
            used[node] = used.get(node, FALSE) | guard
        for read in entry.all(Read):
            used[read.value.node] = TRUE
        latest: dict[tuple[object, str], list[Bind]] = {}
        for event in entry.all(Bind):
            is_unused = event.value.node is not None and event.value.node not in used
            if event.holder is None:
                yield from _discarded(event) if is_unused else ()
                continue
            earlier = latest.setdefault((event.holder, event.at.site.text), [])
            for first in earlier[-3:]:
                replaced = (
                    any_of(guard for guard, old in event.old if old.node is first.value.node) & first.at.guard
                )
                if replaced and not replaced & used.get(first.value.node, FALSE):
                    yield from _overwritten(first, event, backwards)
            earlier.append(event)
            yield from _never_read(event) if is_unused else ()


def _is_discarded_method(event: Bind) -> bool:
    node = event.at.site.node
    return event.holder is None and getattr(getattr(node, "func", None), "attr", "") in _PURE_METHODS


def has_discarded_reduction(entry: Entry, tensor: Tensor) -> bool:
    return any(
        _is_discarded_method(event) and event.value.tensor.terms == (tensor,) and not event.value.shape
        for event in entry.all(Bind)
    )


def _discarded(event: Bind) -> Iterator[Finding]:
    site, tensor = event.at.site, event.value.tensor
    is_arithmetic = isinstance(site.node, ast.BinOp | ast.UnaryOp)
    changes_a_loss = any(term.is_differentiated for term in tensor.terms)
    is_lost = (_is_discarded_method(event) and changes_a_loss) or (
        is_arithmetic and (changes_a_loss or tensor.is_torch_loss)
    )
    if tensor.site != site or not is_lost:
        return
    message = f"{site.quoted()} returns a new tensor, which is thrown away. The loss stays as it was."
    owner = site.at(site.node.left) if isinstance(site.node, ast.BinOp) else rewrites.receiver(site)
    finding = Finding(NAME, "warning", message, site.span)
    is_variable = owner and any(
        bind.value.tensor in tensor.terms and bind.at.site.text == owner.text
        for bind in event.at.entry.all(Bind)
    )
    if owner is not None and is_variable:
        finding.propose(Fix(f"Assign it to `{owner.text}`", (rewrites.before(site, f"{owner.text} = "),)))
    yield finding


def _loads(site: Site, within: ast.AST) -> list[ast.expr]:
    """The reads of the variable that `site` assigns to, or of the dict that it is an entry of."""
    name = site.node.value if isinstance(site.node, ast.Subscript) else site.node
    parents = site.file.parents
    loads: list[ast.expr] = [
        node
        for node in ast.walk(within)
        if isinstance(node, ast.Name)
        and node.id in (getattr(name, "id", ""), "locals", "vars")
        and isinstance(node.ctx, ast.Load)
        and not isinstance(getattr(parents[node], "ctx", None), ast.Store)
    ]
    return loads + _broken_readers(site, getattr(name, "id", ""), within)


def _broken_readers(site: Site, name: str, within: ast.AST) -> list[ast.expr]:
    """Half-typed code that names the variable, or follows it in its block and may yet do so."""
    file = site.file
    if not file.broken_lines:
        return []
    block_end = rewrites.siblings(rewrites.statement_of(site))[-1].end_lineno or 0
    return [
        node
        for node in ast.walk(within)
        if isinstance(node, ast.Constant) and node.lineno in file.broken_lines
        if site.node.lineno < node.lineno <= block_end or name in file.lines[node.lineno - 1]
    ]


def _is_plain(event: Bind) -> bool:
    """Whether the statement computes a value and gives it this one name."""
    site, statement = event.at.site, event.at.site.statement
    is_variable = isinstance(site.node, ast.Name) or isinstance(getattr(site.node, "value", None), ast.Name)
    if isinstance(site.node, ast.Attribute) or not is_variable:
        return False
    if isinstance(statement, ast.Assign):
        return statement.targets == [site.node] and isinstance(
            statement.value, ast.Call | ast.BinOp | ast.UnaryOp
        )
    return isinstance(statement, ast.AugAssign)


def _is_a_loss(first: Bind, second: Bind, backwards: list[Backward]) -> bool:
    """A result of unknown code is one if the variable that held it gets a backward."""
    reaching = [event for event in backwards if second.value.node in event.reached]
    if first.value.tensor.is_torch_loss:
        return bool(reaching)
    if shapes.has_many(first.value.shape):
        return False
    name = second.at.site.text
    return second.value.tensor.is_differentiated or any(
        (loss := losses.loss_expression(event)) is not None
        and loss.scope is second.at.site.scope
        and any(getattr(node, "id", "") == name for node in ast.walk(loss.node))
        for event in reaching
    )


def _overwritten(first: Bind, second: Bind, backwards: list[Backward]) -> Iterator[Finding]:
    earlier, site = first.at.site, second.at.site
    statement, lost = site.statement, earlier.statement
    if not isinstance(statement, ast.Assign) or not (_is_plain(first) and _is_plain(second)):
        return
    if earlier.scope is not site.scope or not _is_a_loss(first, second, backwards):
        return
    if earlier == site:
        loop = second.at.loop
        if loop is None or site.node not in ast.walk(loop.loop.node) or _loads(site, loop.loop.node):
            return
        problem = "on each pass of the loop, so only the last one is trained on"
    else:
        lines = range((lost.end_lineno or 0) + 1, (statement.end_lineno or 0) + 1)
        if lost.lineno >= statement.lineno or any(load.lineno in lines for load in _loads(site, site.scope)):
            return
        if not _always_follows(earlier, site) and not (isinstance(lost, ast.AugAssign) and _adds_later(site)):
            return  # one loss that replaces another under a condition is a choice between them
        problem = f"before its value from {earlier.place(site)} is used, so that term is never trained on"
    finding = Finding(
        NAME, "warning", f"{site.quoted()} is overwritten {problem}.", rewrites.statement_of(site).span
    )
    finding.link(rewrites.statement_of(earlier), "this loss is lost")
    gap = site.file.text_between(site.span.end, site.at(statement.value).span.start)
    equals = site.span.end._replace(column=site.span.end.column + gap.index("="))
    value = statement.value
    if isinstance(value, ast.UnaryOp) and isinstance(value.op, ast.UAdd) and gap.endswith("="):
        end = equals._replace(column=equals.column + 2)
        finding.propose(Fix("`=+` stands for `+=`", (rewrites.between(site, equals, end, "+="),)))
    elif earlier != site or _starts_at_zero(site):
        # `+=` cannot make the total any larger.
        if not shapes.has_many(second.value.shape) or first.value.shape == second.value.shape:
            finding.propose(
                Fix("Add to it: `+=`", (rewrites.between(site, equals, equals, "+"),), group="add")
            )
        edit = rewrites.before(site.at(statement.value), f"{site.text} + ")
        finding.propose(Fix(f"Add to it: `{site.text} = {site.text} + …`", (edit,), group="add"))
    yield finding


def _always_follows(earlier: Site, later: Site) -> bool:
    block = rewrites.siblings(rewrites.statement_of(later))
    return any(node in block for node in earlier.file.ancestors(earlier.node))


def _adds_later(site: Site) -> bool:
    return any(
        isinstance(node, ast.AugAssign)
        and node.lineno > site.node.lineno
        and ast.unparse(node.target) == site.text
        for node in ast.walk(site.scope)
    )


def _starts_at_zero(site: Site) -> bool:
    return any(
        isinstance(node, ast.Assign)
        and node.lineno < site.node.lineno
        and ast.unparse(node.targets[0]) == site.text
        and getattr(node.value, "value", None) == 0
        for node in ast.walk(site.scope)
    )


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


def _never_read(event: Bind) -> Iterator[Finding]:
    site, value = event.at.site, event.value
    if not isinstance(site.node, ast.Name) or site.node.id.startswith("_") or not value.tensor.is_torch_loss:
        return
    scope = site.scope
    if not _is_plain(event) or isinstance(site.statement, ast.AugAssign) or _loads(site, scope):
        return
    if value.tensor.site.node not in ast.walk(site.statement) or any(
        isinstance(n, ast.Global | ast.Nonlocal) for n in ast.walk(scope)
    ):
        return
    events = event.at.entry.events
    trained = {
        other.at.site.text
        for other in event.at.entry.all(Bind)
        if other.holder is event.holder
        and other.at.loop is event.at.loop
        and other.value.tensor.is_differentiated
    }
    comes_first = any(
        isinstance(e, Backward) and e.at.loop is event.at.loop for e in events[events.index(event) :]
    )
    if trained and comes_first and not _is_trained_in_parts(value.tensor):
        message = f"The loss {site.quoted()} is never used, so it trains nothing."
        yield Finding(NAME, "warning", message, rewrites.statement_of(site).span).propose(
            _add_to_sum(site, trained)
        )


def _add_to_sum(term: Site, trained: set[str]) -> Fix | None:
    """The first sum of other loss terms that follows in the same block."""
    block = rewrites.siblings(rewrites.statement_of(term))
    for statement in block[block.index(term.statement) + 1 :]:
        total = statement.value if isinstance(statement, ast.Assign | ast.Return) else None
        if isinstance(total, ast.BinOp) and isinstance(total.op, ast.Add):
            if any(getattr(node, "id", "") in trained for node in ast.walk(total)):
                return Fix(
                    f"Add {term.quoted()} to the sum", (rewrites.after(term.at(total), f" + {term.text}"),)
                )
    return None
