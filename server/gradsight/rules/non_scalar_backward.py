"""`backward()` is called on a tensor with many elements, and no gradient is given.

PyTorch raises "grad can be implicitly created only for scalar outputs". The usual causes are
`reduction="none"`, a reduction over some dimensions only, a term that broadcasts, and a loss computed
inside `nn.DataParallel`, which is one number on one GPU and one number per GPU on several. The warning
"Was asked to gather along dimension 0, but all input tensors were scalars" is harmless once that is reduced.
A complex loss gives "grad can be implicitly created only for real scalar outputs": take its `.abs()` first.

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
`backward(torch.ones_like(loss))` is the same as `loss.sum().backward()`. All are unsafe, since each
chooses a scale.

| The loss | First fix |
|---|---|
| is also printed, compared or passed to a scheduler | `.mean()` where it is assigned |
| is also used per sample, as for priorities | `.mean()` at the backward and wherever one number is needed |
| has an `ignore_index` or class weights | `reduction="mean"`, or that division written out |
| is multiplied by a mask, or goes through `masked_fill` | `.sum() / mask.sum()` |
| is a KL divergence | The sum over the classes, then the mean |
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics import losses
from gradsight.diagnostics.backwards import BackwardSite
from gradsight.diagnostics.certainty import Tally
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.losses import ManyValues
from gradsight.diagnostics.phrases import named
from gradsight.diagnostics.rule import Fault, Rule, Wording
from gradsight.domain import shapes
from gradsight.domain.events import Backward, Step
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.shapes import Batch
from gradsight.domain.tensors import Snapshot
from gradsight.domain.trace import Trace
from gradsight.fixes import gradients, means
from gradsight.fixes.loss_uses import Uses
from gradsight.rules import unused_loss

ERROR = "grad can be implicitly created only for scalar outputs"
GATHER_WARNING = "Was asked to gather along dimension 0, but all input tensors were scalars"


@dataclass(frozen=True)
class NonScalarLoss(Fault):
    backward: BackwardSite
    values: ManyValues
    is_derivative: bool  # `autograd.grad` of a non-loss, which usually wants a derivative at each point
    plan: means.Plan | None = None  # where to reduce; None for a fault from the probe


def failing_runs(event: Backward, index: int) -> Guard:
    root = event.roots[index]
    if event.is_implied or root.gradient is not None or not root.value.grad & event.at.guard:
        return FALSE
    runs = losses.many_elements(root.value.shape, event.at.guard)
    return FALSE if runs and _explains_one_sample(event, root.value) else runs


def _explains_one_sample(event: Backward, root: Snapshot) -> bool:
    """Whether this looks like saliency code, which trains nothing and is called with a batch of one."""
    entry = event.at.entry
    if event.function != "backward" or root.loss is not None or entry.function is None:
        return False
    is_presumed = all(dim is Batch.SIZE for dim in root.shape if shapes.is_many(dim))
    return is_presumed and next(iter(entry.all(Step)), None) is None


def detect(trace: Trace) -> Iterator[NonScalarLoss]:
    tally = Tally[tuple[Backward, int]](trace)
    for event in trace.all(Backward):
        for index in range(len(event.roots)):
            tally.add(event.at, failing_runs(event, index), (event, index))
    uses = Uses(trace)
    for (event, index), verdict in tally.verdicts():
        value = event.roots[index].value
        if not unused_loss.has_discarded_reduction(event.at.entry, value.tensor):
            backward = BackwardSite.of(event, index)
            yield NonScalarLoss(
                event.at.site,
                losses.with_batch(verdict, value),
                backward,
                ManyValues.of(value),
                is_derivative=event.function == "autograd.grad" and not value.tensor.is_torch_loss,
                plan=means.plan(uses, event, value.tensor, backward.loss),
            )


def render(fault: NonScalarLoss) -> Wording:
    values = fault.values
    problem = (
        f"{named(fault.backward.loss)} is not a scalar: it has {values.description}, "
        f"shape {shapes.render(values.shape)}{', from DataParallel' if values.is_gathered else ''}."
    )
    return Wording(problem, values.origin, ERROR)


def fixes(fault: NonScalarLoss) -> Iterator[Fix | None]:
    values, loss = fault.values, fault.values.loss
    if fault.is_derivative:
        yield gradients.of_ones(fault.backward)
    plan = fault.plan or means.Plan.without_trace(fault.backward.loss)
    is_gathered = values.is_gathered or bool(loss and loss.gathered_at)
    prefers_sum = fault.is_derivative or (is_gathered and values.reduction == "sum")
    yield from means.fixes(plan, prefers_sum, is_gathered)
    yield means.by_criterion(plan, loss.function if loss else "")


RULE = Rule(
    name="non-scalar-backward",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(ERROR, GATHER_WARNING, "grad can be implicitly created only for real scalar outputs"),
    fails_backward=True,
)
