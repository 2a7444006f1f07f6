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
from dataclasses import dataclass
from typing import NamedTuple

from gradsight.diagnostics.certainty import Tally, judge
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.phrases import named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import shapes
from gradsight.domain.events import Backward, LossCall, OuterDifference
from gradsight.domain.guards import FALSE, UNSURE
from gradsight.domain.shapes import Shape
from gradsight.domain.tensors import Snapshot
from gradsight.domain.trace import Trace
from gradsight.fixes import rewrites
from gradsight.libraries.torch.losses import SPECS
from gradsight.libraries.torch.meaning import spare_axis
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import (
    argument,
)

_ELEMENTWISE = {spec.function for spec in SPECS if spec.unreduced == "element"} - {"margin_ranking_loss"}
_ERRORS = {
    "binary_cross_entropy": "Using a target size that is different to the input size is deprecated",
    "binary_cross_entropy_with_logits": "Target size must be the same as input size",
}
_EXPLAINED = (
    "Using a target size … that is different to the input size",
    "Target size … must be the same as input size",
)


class Side(NamedTuple):
    """One of the two tensors that are compared."""

    shape: Shape
    code: Site | None
    made_at: Site | None = None


@dataclass(frozen=True)
class BroadcastLoss(Fault):
    input: Side
    target: Side
    function: str = ""  # empty for a hand-written difference
    result: Shape | None = None  # the shape that the probe saw them broadcast to

    @property
    def column_first(self) -> tuple[Side, Side]:
        is_target = self.target.shape.count(1) > self.input.shape.count(1)
        return (self.target, self.input) if is_target else (self.input, self.target)


def compared(site: Site) -> tuple[Site | None, Site | None]:
    """The code on each side of a subtraction, or the input and the target of a loss."""
    if isinstance(site.node, ast.BinOp):
        return site.at(site.node.left), site.at(site.node.right)
    return argument(site, 0, "input"), argument(site, 1, "target")


def detect(trace: Trace) -> Iterator[BroadcastLoss]:
    tally = Tally[LossCall](trace)
    for call in trace.all(LossCall):
        is_wrong = call.function in _ELEMENTWISE and _mismatch(call.inputs[0].shape, call.inputs[1].shape)
        tally.add(call.at, call.at.guard if is_wrong else FALSE, call)
    for call, verdict in tally.verdicts():
        left, right = map(_side, call.inputs, compared(call.at.site))
        yield BroadcastLoss(call.at.site, verdict, left, right, call.function)
    for event in trace.all(OuterDifference):
        pair, site = [event.left, event.right], event.at.site
        is_prediction_and_target = sum(bool(side.grad & ~UNSURE) for side in pair) == 1
        if not is_prediction_and_target or any(side.tensor.axis_added for side in pair):
            continue
        is_trained = any(event.node in backward.reached for backward in event.at.entry.all(Backward))
        if is_trained and (found := judge(trace, event.at.guard, event.at.context)):
            left, right = map(
                _side, pair, compared(site) if isinstance(site.node, ast.BinOp) else (None, None)
            )
            yield BroadcastLoss(site, found, left, right)


def _side(value: Snapshot, code: Site | None) -> Side:
    return Side(value.shape, code, value.tensor.site)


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


def render(fault: BroadcastLoss) -> Wording:
    error = fault.verdict.observed_error or _ERRORS.get(fault.function, "")
    problem = (
        f"{named(fault.input.code, 'the input')} has shape {shapes.render(fault.input.shape)}, "
        f"but {named(fault.target.code, 'the target')} has shape {shapes.render(fault.target.shape)}."
    )
    if not error:
        result = f" to {shapes.render(fault.result)}" if fault.result else ""
        problem += (
            f" They broadcast{result}, so each prediction is compared with every target{fault.verdict.when}."
        )
    return Wording(
        problem, [Link(fault.column_first[0].made_at, "the axis of size one comes from here")], error
    )


def fixes(fault: BroadcastLoss) -> Iterator[Fix]:
    axis = spare_axis(fault.input.shape, fault.target.shape)
    for side, method in zip(fault.column_first, ("squeeze", "unsqueeze"), strict=True):
        if side.code is not None and axis is not None:
            yield rewrites.appending(
                f"{method.capitalize()} {named(side.code)}", side.code, f".{method}({axis})"
            )


RULE = Rule(
    name="loss-broadcast",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=_EXPLAINED,
)
