"""The loss, or a term that is added to it, is cut off from every parameter.

For the whole loss PyTorch raises "element 0 of tensors does not require grad and does not have a grad_fn".
Setting `requires_grad` on it hides the error, and still nothing trains. A cut term raises nothing and has no
effect. `.detach()`, `.data`, `.item()`, `torch.tensor(...)`, `argmax`, comparisons, `no_grad` and freezing
every parameter all cut.

Wrong:

```python
terms = [F.cross_entropy(model(x), y), model.weight.pow(2).sum()]
torch.tensor(terms).sum().backward()
```

Right:

```python
terms = [F.cross_entropy(model(x), y), model.weight.pow(2).sum()]
torch.stack(terms).sum().backward()
```

Fixes: remove the cut, `torch.stack`, or `create_graph=True` for a gradient penalty.
An operation without a gradient, such as `argmax`, has no fix.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import Tally, judge
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain.events import Backward, DeadTerm, Escape, GradientAccess, OptimizerMade, Step
from gradsight.domain.guards import ASSUMED, UNSURE
from gradsight.domain.sums import has_twins, signed_terms
from gradsight.domain.tensors import Cut, Tensor
from gradsight.domain.trace import Entry, Trace
from gradsight.fixes import losses, rewrites
from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.text import Edit

NAME = "detached-loss"
ERROR = "element 0 of tensors does not require grad and does not have a grad_fn"
_DELIBERATE = ("detach", "data", "no_grad", "item", "float")
_NOTES = {"no_grad": "grad mode is switched off here", "frozen": "the parameters are frozen here"}


def check(trace: Trace) -> Iterator[Finding]:
    tally = Tally[tuple[Backward, int]](trace)
    for entry in trace.entries:
        for event in losses.real_backwards(entry):
            for index, root in enumerate(event.roots):
                tally.add(event.at, event.at.guard & ~root.value.grad, (event, index))
        yield from _made_a_leaf_again(trace, entry)
        yield from _dead_terms(trace, entry)
    for (event, index), verdict in tally.verdicts():
        cut, site = event.roots[index].cut, event.at.site
        cause = f": {cut.site.quoted(40)} ({cut.site.place(site)}) cuts it off" if cut else ""
        name = losses.sentence(losses.named(losses.loss_expression(event, index)))
        message = f"{name} depends on nothing that requires grad{cause}. {verdict.raises(ERROR)}"
        yield _with_cut(Finding(NAME, verdict.severity, message, site.span), cut)


def _with_cut(finding: Finding, cut: Cut | None) -> Finding:
    if cut is None:
        return finding
    return finding.link(cut.site, _NOTES.get(cut.how, "the graph is cut here")).propose(_removal(cut))


def _made_a_leaf_again(trace: Trace, entry: Entry) -> Iterator[Finding]:
    """A cut value was given `requires_grad`, and nobody looks at the gradient that it collects."""
    accessed = {event.leaf for event in entry.all(GradientAccess)}
    if not entry.all(Step) or not (entry.complete and entry.finished) or None in accessed:
        return
    accessed.update(leaf for made in trace.all(OptimizerMade) for leaf in made.parameters)
    accessed.update(
        value for escape in entry.all(Escape) for value in escape.objects if isinstance(value, Tensor)
    )
    for event in losses.real_backwards(entry):
        dead = [leaf for leaf in event.leaves if leaf.cut and leaf not in accessed and not leaf.is_parameter]
        all_known = not any(guard.ranks() & {ASSUMED.rank, UNSURE.rank} for guard in event.reached.values())
        is_whole = len(dead) == len(event.leaves) and all_known
        for leaf in dead:
            if (
                (is_whole or leaf.is_differentiated)
                and leaf.cut
                and judge(trace, event.leaves[leaf], event.at.context)
            ):
                site, cut = event.at.site, leaf.cut
                message = (
                    f"{'The loss' if is_whole else 'A term of the loss'} trains nothing: "
                    f"{cut.site.quoted(40)} ({cut.site.place(site)}) cuts it off, "
                    "and setting `requires_grad` only hides that."
                )
                finding = Finding(NAME, "warning", message, site.span).link(cut.site, "the graph is cut here")
                yield finding.propose(_unwrap(leaf.site, cut))


def _dead_terms(trace: Trace, entry: Entry) -> Iterator[Finding]:
    events = [event for event in entry.all(DeadTerm) if event.total.is_differentiated]
    estimates = _straight_through_sums(entry, events) if events else set()
    for event in events:
        cut, addition = event.cut, event.at.site
        is_meant = cut.how == "frozen" or event.total in estimates or _is_baseline(event)
        # A condition may switch a term off on purpose, but not by means of argmax or a comparison.
        context = event.at.context if cut.how in _DELIBERATE else event.at.guard
        if is_meant or not judge(trace, event.at.guard, context):
            continue
        site = addition if cut.how == "no_grad" else cut.site
        message = (
            f"A term that is added to the loss at {addition.place(site)} trains nothing: "
            f"{cut.site.quoted(40)} cuts it off from the parameters."
        )
        yield _with_cut(Finding(NAME, "warning", message, site.span).link(addition, "it is added here"), cut)


def _straight_through_sums(entry: Entry, events: list[DeadTerm]) -> set[Tensor]:
    """The parts of sums like `hard + soft - soft.detach()`, where `hard` is there for its value alone."""
    roots = {root.value.tensor for event in entry.all(Backward) for root in event.roots}
    sums = map(signed_terms, roots | {event.total for event in events})
    return {term.tensor for terms in sums if has_twins(terms) for term in terms}


def _is_baseline(event: DeadTerm) -> bool:
    """A detached number that the loss is measured against, as in `loss - best.detach()`."""
    cut = event.cut
    if not cut.of_scalar or cut.how not in ("detach", "data"):
        return False
    return event.in_difference or any(
        term.is_negative and term.tensor.cut is cut for term in signed_terms(event.total)
    )


def _unwrap(made: Site, cut: Cut) -> Fix | None:
    """`Variable(loss.data, requires_grad=True)` becomes `loss`."""
    if cut.site == made:
        return _removal(cut)
    node = cut.site.node.func if isinstance(cut.site.node, ast.Call) else cut.site.node
    if rewrites.argument(made, 0) != cut.site or not isinstance(node, ast.Attribute):
        return None
    if cut.how not in ("detach", "data", "item") or not isinstance(node.value, ast.Name | ast.Call):
        return None
    return Fix("Use the tensor itself", (rewrites.replace(made, made.at(node.value).text),))


def _is_also_recorded(site: Site) -> bool:
    """Whether the variable that gets this value is, besides its other use, kept in some object's log."""
    statement = site.statement
    targets = (
        [statement.target] if isinstance(statement, ast.AnnAssign) else getattr(statement, "targets", [])
    )
    uses = [
        site.file.parents[access.node]
        for target in targets
        for access in variables.accesses(site.at(target))
        if access.reads
    ]
    logs = [log for use in uses for log in _stored_in(use)]
    return len(uses) > 1 and any(isinstance(part, ast.Attribute) for log in logs for part in ast.walk(log))


def _stored_in(use: ast.AST) -> list[ast.expr]:
    if isinstance(use, ast.Call) and isinstance(use.func, ast.Attribute):
        return [use.func.value] if use.func.attr in ("append", "add", "update", "put") else []
    if isinstance(use, ast.AugAssign):
        return [use.target]
    return use.targets if isinstance(use, ast.Assign) else []


def _removal(cut: Cut) -> Fix | None:
    site, node = cut.site, cut.site.node
    if any(getattr(part, "attr", "") == "numpy" for part in ast.walk(site.statement)):
        return None  # numpy cuts the graph too
    if cut.how in ("detach", "data", "item", "float") and _is_also_recorded(site):
        return None  # the log's readers may be in files that the trial does not run
    if cut.how == "sample" and isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        edit = Edit(rewrites.name_span(site.at(node.func)), "rsample")
        return Fix("Draw with `rsample`, which keeps the graph", (edit,))
    if cut.how in ("detach", "data", "item"):
        # Each operand of one expression is often cut in the same way.
        twins = [
            site.at(other)
            for other in ast.walk(site.statement)
            if type(other) is type(node)
            and isinstance(other, ast.Call | ast.Attribute)
            and getattr(getattr(other, "func", other), "attr", "") == cut.how
        ]
        edits = tuple(
            e for twin in (twins if cut.how == "item" else [site]) for e in rewrites.drop_method(twin)
        )
        return Fix(f"Remove `.{cut.how}{'' if cut.how == 'data' else '()'}`", edits)
    if cut.how == "create_graph" and rewrites.argument(site, 4, "create_graph") is None:
        return Fix(
            "Keep the gradient in the graph: `create_graph=True`",
            rewrites.add_argument(site, "create_graph=True"),
        )
    if cut.how == "torch.tensor of a list" and isinstance(node, ast.Call) and node.args:
        torch, imports = rewrites.torch_name(site.file)
        data = site.at(node.args[0])
        return Fix(
            "Join them with `torch.stack`", (rewrites.replace(site, f"{torch}.stack({data.text})"), *imports)
        )
    if cut.how in ("torch.tensor", "Variable", "float") and isinstance(node, ast.Call) and node.args:
        data = site.at(node.args[0])
        return Fix(
            "Use the tensor itself",
            (
                rewrites.replace(
                    site,
                    data.text
                    if isinstance(data.node, ast.Name | ast.Call | ast.Attribute)
                    else f"({data.text})",
                ),
            ),
        )
    return None
