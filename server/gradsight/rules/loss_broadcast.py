"""An elementwise loss compares a column of shape `(N, 1)` with a vector of shape `(N,)`.

The two broadcast to `(N, N)`, so each prediction is compared with every target and the model learns their
mean. The same goes for `(N, 1, H, W)` against `(N, H, W)`, and for a prediction `(N, 1)` against a target
`(N, K)`. An `(N, N)` against a column is reported only if such a broadcast made it square. A hand-written
`prediction - target` is reported too, even a detached one that weights the loss, unless an `unsqueeze` or a
`[:, None]` shows that you want all pairs. So is a per-sample loss or log-probability that is multiplied by
weights or advantages of the other shape, `(N, 1, 1, 1)` included, and then averaged.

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

Fixes: squeeze or flatten the column, or unsqueeze the vector. All are unsafe, since each changes the loss.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from gradsight.diagnostics.certainty import Tally
from gradsight.diagnostics.crossings import is_square_by_slip
from gradsight.diagnostics.findings import Fix, Premise
from gradsight.diagnostics.formulas import readings
from gradsight.diagnostics.outer_products import OuterProduct, outer_products
from gradsight.diagnostics.phrases import named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import shapes
from gradsight.domain.events import Backward, LossCall, OuterDifference
from gradsight.domain.guards import FALSE, UNSURE, Guard
from gradsight.domain.shapes import Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.tape import any_of, formula_of
from gradsight.domain.tensors import Snapshot
from gradsight.domain.trace import Trace
from gradsight.fixes import rewrites
from gradsight.libraries.torch.losses import SPECS
from gradsight.libraries.torch.meaning import is_stacked_column, spare_axis
from gradsight.libraries.torch.sizes import is_width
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
    is_product: bool = False  # a per-sample loss times its weights
    twins: tuple[BroadcastLoss, ...] = ()  # further products in the same mean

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
        is_elementwise = call.function in _ELEMENTWISE
        wrong = _mismatched(call.inputs[0], call.inputs[1], call.at.guard) if is_elementwise else FALSE
        tally.add(call.at, wrong, call)
    for call, verdict in tally.verdicts():
        left, right = map(_side, call.inputs, compared(call.at.site))
        width = right.shape[-1]
        if _is_too_wide(left.shape, right.shape) and not shapes.is_surely_many(width):
            name = (
                f"`{width.name}`" if isinstance(width, Symbol) and width.has_default else "the target's width"
            )
            verdict = verdict.given(Premise.DATA, f"{name} is above one")
        yield BroadcastLoss(call.at.site, verdict, left, right, call.function)
    differences = Tally[OuterDifference](trace)
    for event in filter(_is_mistaken, trace.all(OuterDifference)):
        differences.add(event.at, event.at.guard, event)
    for event, verdict in differences.verdicts():
        site = event.at.site
        code = compared(site) if isinstance(site.node, ast.BinOp) else (None, None)
        left, right = map(_side, (event.left, event.right), code)
        yield BroadcastLoss(site, verdict, left, right)
    yield from _products(trace)


def _products(trace: Trace) -> Iterator[BroadcastLoss]:
    tally = Tally[OuterProduct](trace)
    for entry in trace.entries:
        for found in outer_products(entry):
            tally.add(found.backward.at._replace(site=found.product.site), found.runs, found)
    means: dict[Site, dict[Site, BroadcastLoss]] = {}
    for found, verdict in tally.verdicts():
        site = found.product.site
        code = compared(site) if isinstance(site.node, ast.BinOp) else (None, None)
        left, right = (Side(side.shape, at, side.site) for side, at in zip(found.sides, code, strict=True))
        means.setdefault(found.total.site, {})[site] = BroadcastLoss(
            site, verdict, left, right, is_product=True
        )
    for faults in means.values():
        first, *others = sorted(faults.values(), key=lambda fault: fault.site.span)
        yield replace(first, twins=tuple(others))


def _is_mistaken(event: OuterDifference) -> bool:
    """Whether it is between a prediction and a target, and something is trained on it."""
    pair = (event.left, event.right)
    has_grad = [bool(side.grad & ~UNSURE) for side in pair]
    is_predicted = has_grad if any(has_grad) else [_is_detached(side) for side in pair]
    if sum(is_predicted) != 1 or _wants_all_pairs(event):
        return False
    return any(event.node in backward.reached for backward in event.at.entry.all(Backward))


def _is_detached(value: Snapshot) -> bool:
    cut = value.tensor.cut
    return cut is not None and cut.how in ("detach", "data", "no_grad")


def _wants_all_pairs(event: OuterDifference) -> bool:
    """Whether a tensor meets itself, or an axis was added on purpose. An earlier reshape is no such sign."""
    column, other = sorted((event.left, event.right), key=lambda side: -len(side.shape))
    if column.tensor.storage is other.tensor.storage:
        return True
    if column.tensor.axis_added == "reshape" and not other.tensor.axis_added:
        is_as_long = column.shape[0] == other.shape[0] and isinstance(other.shape[0], int | Symbol)
        is_inline = column.tensor.site.statement is event.at.site.statement
        return is_inline or not is_as_long or bool(column.grad & ~UNSURE)
    return bool(column.tensor.axis_added or other.tensor.axis_added)


def _is_too_wide(prediction: Shape, target: Shape) -> bool:
    """Whether one number is predicted for each sample, but the target has several."""
    if prediction[-1:] != (1,) or len(prediction) < 2 or len(target) < 2:
        return False
    width = target[-1]
    if (
        shapes.rank(prediction) not in (None, 2)
        or shapes.rank(target) not in (None, 2)
        or width in target[:-1]
    ):
        return False
    return is_width(width) or (shapes.is_surely_many(width) and shapes.least_rank(target) == 2)


def _side(value: Snapshot, code: Site | None) -> Side:
    return Side(value.shape, code, value.tensor.site)


def _mismatched(first: Snapshot, second: Snapshot, runs: Guard) -> Guard:
    """Those of `runs` on which the two are broadcast by mistake."""
    left, right = first.shape, second.shape
    if spare_axis(left, right) is not None or is_stacked_column(left, right) or _is_too_wide(left, right):
        return runs
    return _square_by_slip(first, right, runs) | _square_by_slip(second, left, runs)


def _square_by_slip(square: Snapshot, column: Shape, runs: Guard) -> Guard:
    """The runs on which `(N, N)` meets `(N, 1)` because a column and a vector were broadcast before."""
    is_column = column[1:] == (1,) and shapes.is_many(column[0])
    if not is_column or square.shape != (column[0], column[0]):
        return FALSE
    tensor = square.tensor
    while tensor.detached_from is not None:  # a formula ends at a detach
        tensor = tensor.detached_from
    slips = readings(runs, lambda reader: is_square_by_slip(reader, formula_of(tensor)) or None)
    return any_of(found for found, _ in slips)


def render(fault: BroadcastLoss) -> Wording:
    error = fault.verdict.observed_error or _ERRORS.get(fault.function, "")
    first, second = ("one factor", "the other") if fault.is_product else ("the input", "the target")
    problem = (
        f"{named(fault.input.code, first)} has shape {shapes.render(fault.input.shape)}, "
        f"but {named(fault.target.code, second)} has shape {shapes.render(fault.target.shape)}."
    )
    if fault.is_product:
        problem += f" They broadcast, so each sample is weighted by the weights of all{fault.verdict.when}."
    elif not error:
        result = f" to {shapes.render(fault.result)}" if fault.result else ""
        is_wide = _is_too_wide(fault.input.shape, fault.target.shape)
        targets = "every target in its row" if is_wide else "every target"
        problem += (
            f" They broadcast{result}, so each prediction is compared with {targets}{fault.verdict.when}."
        )
    return Wording(
        problem, [Link(fault.column_first[0].made_at, "the axis of size one comes from here")], error
    )


def fixes(fault: BroadcastLoss) -> Iterator[Fix]:
    for mended in zip(*map(_mended, (fault, *fault.twins)), strict=True):
        if all(mended) and mended[0]:
            yield Fix(mended[0].title, tuple(edit for fix in mended if fix for edit in fix.edits))


def _mended(fault: BroadcastLoss) -> Iterator[Fix | None]:
    """Two alternative fixes: squeeze the column, or unsqueeze the vector."""
    axis = spare_axis(fault.input.shape, fault.target.shape)
    methods = ("", "") if axis is None else ("squeeze", "unsqueeze")
    if is_stacked_column(fault.input.shape, fault.target.shape):
        methods = ("flatten", "")
    for side, method in zip(fault.column_first, methods, strict=True):
        title, suffix = f"{method.capitalize()} {named(side.code)}", f".{method}({axis or ''})"
        yield rewrites.appending(title, side.code, suffix) if side.code and method else None


RULE = Rule(
    name="loss-broadcast",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=_EXPLAINED,
)
