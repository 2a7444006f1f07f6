"""`backward()` is called on a tensor with many elements, and no gradient is given.

PyTorch raises "grad can be implicitly created only for scalar outputs". The usual causes are
`reduction="none"`, a reduction over some dimensions only, a term that broadcasts, and a loss computed
inside `nn.DataParallel`, which is one number on one GPU and one number per GPU on several. The warning
"Was asked to gather along dimension 0, but all input tensors were scalars" is harmless once that is reduced.

Wrong:

```python
loss = nn.CrossEntropyLoss(reduction="none")(model(x), y)
loss.backward()
```

Right:

```python
loss = nn.CrossEntropyLoss(reduction="none")(model(x), y)
loss.mean().backward()
```

Fixes: `.mean()`, `.sum()`, another `reduction=`, or for `autograd.grad` a gradient of ones.
`backward(torch.ones_like(loss))` is the same as `loss.sum().backward()`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain import shapes
from gradsight.domain.events import Backward
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.tensors import Snapshot
from gradsight.domain.trace import Trace
from gradsight.fixes import losses, rewrites
from gradsight.rules import unused_loss
from gradsight.syntax.files import Site

NAME = "non-scalar-backward"
ERROR = "grad can be implicitly created only for scalar outputs"


def fault(event: Backward, index: int) -> Guard:
    root = event.roots[index]
    if event.is_implied or root.gradient is not None or not root.value.grad & event.at.guard:
        return FALSE
    return losses.many_elements(root.value.shape, event.at.guard)


def check(trace: Trace) -> Iterator[Finding]:
    tally = Tally[tuple[Backward, int]](trace)
    for event in trace.all(Backward):
        for index in range(len(event.roots)):
            tally.add(event.at, fault(event, index), (event, index))
    for (event, index), verdict in tally.verdicts():
        value = event.roots[index].value
        if not unused_loss.has_discarded_reduction(event.at.entry, value.tensor):
            yield _finding(event, losses.loss_expression(event, index), value, verdict)


def _finding(event: Backward, expression: Site | None, value: Snapshot, verdict: Verdict) -> Finding:
    verdict = losses.with_batch(verdict, value)
    message = (
        f"{losses.sentence(losses.named(expression))} is not a scalar: it has {losses.what_it_holds(value)}, "
        f"shape {shapes.render(value.shape)}{', from DataParallel' if losses.is_gathered(value) else ''}. "
        f"{verdict.raises(ERROR)}"
    )
    finding = losses.link_origin(Finding(NAME, verdict.severity, message, event.at.site.span), value)
    ones = _gradient_of_ones(event, expression)
    reductions = losses.reducing_fixes(expression, value)
    # A derivative at each point, not a loss, is what autograd.grad is usually after.
    fixes = (
        [ones, *reductions]
        if event.function == "autograd.grad" and not value.tensor.is_torch_loss
        else reductions
    )
    return finding.propose(*fixes, _other_reduction(value))


def _gradient_of_ones(event: Backward, expression: Site | None) -> Fix | None:
    if expression is None or not isinstance(expression.node, ast.Name) or len(event.roots) > 1:
        return None
    torch, imports = rewrites.torch_name(expression.file)
    edits = rewrites.add_argument(event.at.site, f"grad_outputs={torch}.ones_like({expression.text})")
    return Fix("Pass a gradient of ones: the same as `.sum()`", edits and edits + imports)


def _other_reduction(value: Snapshot) -> Fix | None:
    loss = value.loss
    if value.tensor.terms:
        return None  # per-sample maths follows the loss, and would be lost
    if (
        loss is None
        or loss.reduction != "none"
        or rewrites.argument(loss.chosen_at, None, "reduction") is None
    ):
        return None
    wanted = "batchmean" if loss.function == "kl_div" else "mean"
    return Fix(f'Change to `reduction="{wanted}"`', rewrites.set_keyword(loss.chosen_at, "reduction", wanted))
