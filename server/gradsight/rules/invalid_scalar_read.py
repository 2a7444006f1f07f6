"""A tensor is read as a Python value in a way that it does not allow.

`.item()`, `float()` and `if` need exactly one element. `[0]` needs at least one dimension, which a reduced
loss has not had since PyTorch 0.4. `.numpy()` needs a tensor that does not require grad.

| Read | PyTorch raises |
|---|---|
| `.item()` | "a Tensor with … elements cannot be converted to Scalar" |
| `float()`, `int()` | "only one element tensors can be converted to Python scalars" |
| `if` | "Boolean value of Tensor with more than one value is ambiguous" |
| `[0]` | "invalid index of a 0-dim tensor" |
| `.numpy()` | "Can't call numpy() on Tensor that requires grad" |

Wrong:

```python
loss = F.cross_entropy(model(x), y, reduction="none")
print(loss.item())
```

Right:

```python
loss = F.cross_entropy(model(x), y, reduction="none")
print(loss.mean().item())
```

Fixes: reduce first, `.item()` for `[0]`, or `.detach()` before `.numpy()`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain import shapes
from gradsight.domain.events import Backward, Read
from gradsight.domain.guards import FALSE, KNOWN, Guard
from gradsight.domain.symbols import Symbol
from gradsight.domain.trace import Trace
from gradsight.fixes import losses, rewrites
from gradsight.rules import non_scalar_backward
from gradsight.syntax.files import Site

NAME = "invalid-scalar-read"
_ERRORS = {
    "item": "a Tensor with N elements cannot be converted to Scalar",
    "float": "only one element tensors can be converted to Python scalars",
    "int": "only one element tensors can be converted to Python scalars",
    "bool": "Boolean value of Tensor with more than one value is ambiguous",
    "index": "invalid index of a 0-dim tensor",
    "numpy": "Can't call numpy() on Tensor that requires grad",
}


def _fault(event: Read) -> Guard:
    value, entry = event.value, event.at.entry
    if event.in_try:
        return FALSE
    if event.how == "index":
        return event.at.guard
    if event.how == "numpy":
        # A caller that is out of sight may have switched grad mode off.
        knows_mode = entry.function is None or losses.real_backwards(entry)
        return event.at.guard & value.grad if knows_mode and value.grad & KNOWN else FALSE
    # Code that reads a prediction is often called with a batch of one.
    is_evident = any(
        shapes.is_surely_many(dim) or (isinstance(dim, Symbol) and dim.name in ("batch", "GPUs"))
        for dim in value.shape
    )
    return (
        losses.many_elements(value.shape, event.at.guard)
        if is_evident or value.tensor.is_torch_loss
        else FALSE
    )


def check(trace: Trace) -> Iterator[Finding]:
    tally = Tally[Read](trace)
    for event in trace.all(Read):
        tally.add(event.at, _fault(event), event)
    for event, verdict in tally.verdicts():
        if not _fails_at_backward(event):
            yield _finding(event, verdict)


def _fails_at_backward(read: Read) -> bool:
    """Then that is the finding, and its fixes cover this read."""
    return read.how != "numpy" and any(
        read.value.tensor in (root.value.tensor, *root.value.tensor.terms)
        and non_scalar_backward.fault(event, index)
        for event in read.at.entry.all(Backward)
        for index, root in enumerate(event.roots)
    )


def _item_fixes(site: Site, subject: Site | None) -> list[Fix]:
    """`loss.data[0]` becomes `loss.item()`. Where a tensor is wanted, only the index goes."""
    if subject is None or not isinstance(getattr(site.node, "ctx", None), ast.Load):
        return []
    if isinstance(site.file.parents[site.node], ast.Attribute | ast.Subscript):
        text = ""
    else:
        text = ".item()"
        if isinstance(subject.node, ast.Attribute) and subject.node.attr == "data":
            subject = subject.at(subject.node.value)
    if subject.span.start != site.span.start:
        return []  # it stands in brackets
    edit = rewrites.between(site, subject.span.end, site.span.end, text)
    return [Fix("Read it with `.item()`" if text else "Drop the index", (edit,))]


def _finding(event: Read, verdict: Verdict) -> Finding:
    site, value, node = event.at.site, event.value, event.at.site.node
    subject = {"item": rewrites.receiver(site), "numpy": rewrites.receiver(site), "bool": site}.get(event.how)
    subject = site.at(node.value) if event.how == "index" and isinstance(node, ast.Subscript) else subject
    subject = subject or rewrites.argument(site, 0)
    name = losses.sentence(losses.named(subject, "this tensor"))
    fixes: list[Fix] = []
    if event.how == "index":
        problem = "is a scalar, and has no element to index"
        fixes = _item_fixes(site, subject)
    elif event.how == "numpy":
        problem = "requires grad"
        fixes = (
            [Fix("Add `.detach()`", rewrites.suffixed(subject, ".detach()"), safe=True)] if subject else []
        )
    else:
        verdict = losses.with_batch(verdict, value)
        problem = f"has {losses.what_it_holds(value)}, shape {shapes.render(value.shape)}, not one"
        if subject is not None and event.how == "bool":
            fixes = [
                Fix(f"Test `.{how}()` of them", rewrites.suffixed(subject, f".{how}()"))
                for how in ("any", "all")
            ]
        elif subject is not None:
            ways = ("sum", "mean") if value.loss is None or value.loss.reduction == "sum" else ("mean", "sum")
            fixes = [
                Fix(f"Reduce with `.{how}()` first", rewrites.suffixed(subject, f".{how}()")) for how in ways
            ]
    error = _ERRORS[event.how].replace(" N ", f" {shapes.count(value.shape) or 'N'} ")
    finding = Finding(NAME, verdict.severity, f"{name} {problem}. {verdict.raises(error)}", site.span)
    return (
        losses.link_origin(finding, value) if shapes.has_many(value.shape) and value.loss else finding
    ).propose(*fixes)
