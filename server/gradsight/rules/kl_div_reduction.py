"""KL divergence is reduced with `"mean"`, its default.

That divides by the number of classes too, so the result is not the KL divergence, and its weight against
other terms is that much smaller. `"batchmean"` divides by the batch size alone. On `(B, T, V)` it
therefore adds up the `T` tokens, and is `T` times the divergence per token. This is a hint.
On `(N,)` or `(N, 1)` the two are the same, so only a softmax over that `N` is reported, which needs `"sum"`.
PyTorch warns that "'mean' divides the total loss by both the batch size and the support size".

Wrong:

```python
F.kl_div(model(x).log_softmax(dim=1), torch.rand(8, 3).softmax(dim=1)).backward()
```

Right:

```python
F.kl_div(model(x).log_softmax(dim=1), torch.rand(8, 3).softmax(dim=1), reduction="batchmean").backward()
```

Fixes: `reduction="batchmean"`. With more than two dimensions, the first fix is the mean per token:
`reduction="none"`, then a sum along the softmax's dimension and a mean. Both are unsafe, since each
changes the weight of the term.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gradsight.diagnostics.certainty import judge
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import shapes
from gradsight.domain.events import LossCall
from gradsight.domain.shapes import ANY, Shape
from gradsight.domain.trace import Trace
from gradsight.fixes import reductions
from gradsight.fixes.reductions import Divergence
from gradsight.syntax.files import Site, SourceFile

WARNING = "'mean' divides the total loss by both the batch size and the support size"


@dataclass(frozen=True)
class MeanDivergence(Fault):
    chosen_at: Site
    shape: Shape = ANY  # of the input
    calls: tuple[Divergence, ...] = ()  # all calls that share this reduction


def _class_axis(event: LossCall) -> int | None:
    return next((domain.axis for domain in event.domains if domain and domain.axis is not None), None)


def _is_one_axis(shape: Shape) -> bool:
    """Whether "mean" and "batchmean" both divide by the size of the first axis."""
    return bool(shapes.rank(shape)) and shapes.is_single(shape[1:])


def detect(trace: Trace) -> Iterator[MeanDivergence]:
    events = [e for e in trace.all(LossCall) if e.function == "kl_div" and e.reduction == "mean"]
    # Without a softmax, a single axis may hold samples, as in the two halves of a Bernoulli divergence.
    events = [e for e in events if not _is_one_axis(e.inputs[0].shape) or _class_axis(e) is not None]
    calls: dict[Site, dict[Site, int | None]] = {}
    for event in events:
        axes = calls.setdefault(event.setting or event.chosen_at, {})
        if axes.get(event.at.site) is None:
            axes[event.at.site] = _class_axis(event)
    # A helper may get inputs with and without a token axis. Go by the former: a mean per token suits both.
    events.sort(key=lambda event: -shapes.least_rank(event.inputs[0].shape))
    told: set[tuple[Site, SourceFile]] = set()
    for event in events:
        chosen_at = event.setting or event.chosen_at
        cause = (chosen_at, event.at.site.file)
        if cause not in told and (verdict := judge(trace, event.at.guard, event.at.context)):
            told.add(cause)
            sharing = tuple(Divergence(*call) for call in calls[chosen_at].items())
            yield MeanDivergence(event.at.site, verdict, chosen_at, event.inputs[0].shape, sharing)


def _tokens(fault: MeanDivergence) -> str:
    """How many distributions (tokens) a sample has, as text for a message. Empty if it has one."""
    if shapes.least_rank(fault.shape) <= 2:
        return ""
    axis = next((call.axis for call in fault.calls if call.site == fault.site), None) or -1
    count = shapes.count(shapes.reduce(fault.shape, [0, axis], keep=False))
    return "" if count == 1 else str(count or "T")


def render(fault: MeanDivergence) -> Wording:
    problem = 'With reduction "mean", KL divergence is also divided by the number of classes. '
    if tokens := _tokens(fault):
        problem += (
            f'On the shape {shapes.render(fault.shape)}, "batchmean" would add up the {tokens} tokens or '
            f"positions of a sample, and be {tokens} times the mean per token."
        )
    elif _is_one_axis(fault.shape):
        problem += 'Of a single distribution, "sum" gives the divergence.'
    else:
        problem += '"batchmean" gives the divergence per sample.'
    return Wording(problem, [Link(fault.chosen_at, "the reduction is chosen here")])


def fixes(fault: MeanDivergence) -> Iterator[Fix]:
    if _is_one_axis(fault.shape):
        yield reductions.with_reduction(fault.chosen_at, "sum")
        return
    per_sample, tokens = reductions.with_reduction(fault.chosen_at, "batchmean"), _tokens(fault)
    may_have_tokens = shapes.rank(fault.shape) is None and all(call.axis == -1 for call in fault.calls)
    if tokens or may_have_tokens:
        yield reductions.per_token(fault.chosen_at, fault.calls)
    if tokens:
        per_sample = replace(per_sample, title=f"{per_sample.title}: {tokens} times the mean per token")
    elif may_have_tokens:
        per_sample = replace(per_sample, title=f"{per_sample.title}: it adds up a sample's tokens, if any")
    yield per_sample


RULE = Rule(
    name="kl-div-reduction",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    level="hint",
    explains=(WARNING,),
)
