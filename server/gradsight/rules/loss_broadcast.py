"""An elementwise loss compares a column of shape `(N, 1)` with a vector of shape `(N,)`.

The same goes for `(N, 1, H, W)` against `(N, H, W)`.
The two broadcast to `(N, N)`, so each prediction is compared with every target and the model learns their
mean. A hand-written difference is flagged too, unless an `unsqueeze` or a `[:, None]` shows that all pairs
are wanted.

PyTorch warns "Using a target size … that is different to the input size". The BCE losses raise that, or
"Target size … must be the same as input size".

Wrong:

```python
F.mse_loss(model(x)[:, :1], torch.rand(8)).backward()
```

Right:

```python
F.mse_loss(model(x)[:, :1].squeeze(-1), torch.rand(8)).backward()
```

Fixes: squeeze the column, or unsqueeze the vector.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import Tally, Verdict, judge
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain import shapes
from gradsight.domain.events import Backward, LossCall, OuterDifference
from gradsight.domain.guards import FALSE, UNSURE
from gradsight.domain.shapes import Shape
from gradsight.domain.tensors import Snapshot
from gradsight.domain.trace import Trace
from gradsight.fixes import losses, rewrites
from gradsight.libraries.torch.losses import SPECS
from gradsight.libraries.torch.meaning import spare_axis
from gradsight.syntax.files import Site

NAME = "loss-broadcast"
_ELEMENTWISE = {spec.function for spec in SPECS if spec.unreduced == "element"} - {"margin_ranking_loss"}
_ERRORS = {
    "binary_cross_entropy": "Using a target size that is different to the input size is deprecated",
    "binary_cross_entropy_with_logits": "Target size must be the same as input size",
}


def check(trace: Trace) -> Iterator[Finding]:
    tally = Tally[LossCall](trace)
    for call in trace.all(LossCall):
        is_wrong = call.function in _ELEMENTWISE and _mismatch(call.inputs[0].shape, call.inputs[1].shape)
        tally.add(call.at, call.at.guard if is_wrong else FALSE, call)
    for call, verdict in tally.verdicts():
        operands = [
            rewrites.argument(call.at.site, index, name) for index, name in enumerate(("input", "target"))
        ]
        yield _finding(call.at.site, call.inputs[:2], operands, verdict, _ERRORS.get(call.function))
    for event in trace.all(OuterDifference):
        pair, site = [event.left, event.right], event.at.site
        is_prediction_and_target = sum(bool(side.grad & ~UNSURE) for side in pair) == 1
        if not is_prediction_and_target or any(side.tensor.axis_added for side in pair):
            continue
        is_trained = any(event.node in backward.reached for backward in event.at.entry.all(Backward))
        if is_trained and (found := judge(trace, event.at.guard, event.at.context)):
            node = site.node
            sides: list[Site | None] = (
                [site.at(node.left), site.at(node.right)] if isinstance(node, ast.BinOp) else [None, None]
            )
            yield _finding(site, pair, sides, found, None)


def _mismatch(left: Shape, right: Shape) -> bool:
    """`(N, 1)` against `(N, N)` is the same slip, made while computing one side."""
    for column, square in ((left, right), (right, left)):
        if (
            len(column) == 2
            and column[1] == 1
            and shapes.is_many(column[0])
            and square == (column[0], column[0])
        ):
            return True
    return spare_axis(left, right) is not None


def _finding(
    site: Site, pair: list[Snapshot], operands: list[Site | None], verdict: Verdict, error: str | None
) -> Finding:
    described = [
        f"{losses.named(operand, role)} has shape {shapes.render(side.shape)}"
        for side, operand, role in zip(pair, operands, ("the input", "the target"), strict=True)
    ]
    outcome = f"They broadcast, so each prediction is compared with every target{verdict.when}."
    message = (
        f"{losses.sentence(described[0])}, but {described[1]}. {verdict.raises(error) if error else outcome}"
    )
    finding = Finding(NAME, verdict.severity if error else "warning", message, site.span)
    column = int(pair[1].shape.count(1) > pair[0].shape.count(1))
    axis = spare_axis(pair[0].shape, pair[1].shape)
    for operand, method in ((operands[column], "squeeze"), (operands[1 - column], "unsqueeze")):
        if operand is not None and axis is not None:
            finding.propose(
                Fix(
                    f"{method.capitalize()} {losses.named(operand)}",
                    rewrites.suffixed(operand, f".{method}({axis})"),
                )
            )
    return finding.link(pair[column].tensor.site, "the axis of size one comes from here")
