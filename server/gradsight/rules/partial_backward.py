"""`backward()` starts from one element of a per-sample or per-GPU loss.

`loss[0].backward()` silences the error about scalar outputs, and trains on that one sample, or on the
first GPU's share of each batch. All other samples are dropped.

Wrong:

```python
loss = F.cross_entropy(model(x), y, reduction="none")
loss[0].backward()
```

Right:

```python
loss = F.cross_entropy(model(x), y, reduction="none")
loss.mean().backward()
```

Fixes: `.mean()` or `.sum()`. A loop that calls backward on every element is right, and gets no finding.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import judge
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain.events import Backward, Pick, Step
from gradsight.domain.trace import Entry, Trace
from gradsight.fixes import losses, rewrites

NAME = "partial-backward"


def check(trace: Trace) -> Iterator[Finding]:
    for entry in trace.entries:
        picks = [
            pick
            for pick in entry.all(Pick)
            if _is_fixed(pick) and losses.many_elements(pick.source.shape, pick.at.guard)
        ]
        backwards = (
            [e for e in losses.real_backwards(entry) if e.function != "autograd.grad"] if picks else []
        )
        for pick in picks:
            event = next((event for event in backwards if pick.node in event.reached), None)
            if event is None or (pick.is_guess and event.roots[0].value.node is not pick.node):
                continue
            if not pick.is_guess and _rest_is_used(entry, pick, backwards):
                continue
            if (verdict := judge(trace, event.reached[pick.node], event.at.context)) is None:
                continue
            site, is_per_gpu = pick.at.site, losses.is_gathered(pick.source)
            kept = (
                "one GPU's loss, so the other GPUs' samples"
                if is_per_gpu
                else "one sample's loss, so the others"
            )
            message = f"{site.quoted()} is only {kept} are never trained on{verdict.when}."
            if pick.is_guess:
                message += " If the model returns a tuple, it is one value per GPU, and backward raises."
            elif is_per_gpu:
                message += " On one GPU the loss is a scalar, and the index raises."
            finding = Finding(NAME, "warning", message, event.at.site.span).link(
                site, "one element is taken here"
            )
            yield losses.link_origin(finding, pick.source).propose(*(() if pick.is_guess else _fixes(pick)))


def _is_fixed(pick: Pick) -> bool:
    node = pick.at.site.node
    return isinstance(node, ast.Subscript) and not any(isinstance(n, ast.Name) for n in ast.walk(node.slice))


def _rest_is_used(entry: Entry, pick: Pick, backwards: list[Backward]) -> bool:
    if not pick.source.tensor.is_torch_loss and not (entry.all(Step) and pick.result.is_differentiated):
        return True  # a row of a Jacobian, or a value on its way into the loss
    return any(
        node.site != pick.node.site and any(parent is pick.source.node for _, parent in node.edges)
        for event in backwards
        for node in event.reached
    )


def _fixes(pick: Pick) -> Iterator[Fix]:
    site, loss = pick.at.site, pick.source.loss
    if isinstance(site.node, ast.Subscript) and isinstance(
        site.node.value, ast.Name | ast.Attribute | ast.Call
    ):
        start = site.at(site.node.value).span.end
        for how in ("sum", "mean") if loss and loss.reduction == "sum" else ("mean", "sum"):
            yield Fix(
                f"Use all of them: `.{how}()`", (rewrites.between(site, start, site.span.end, f".{how}()"),)
            )
