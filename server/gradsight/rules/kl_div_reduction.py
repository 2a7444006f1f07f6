"""KL divergence is reduced with `"mean"`, its default.

That divides by the number of classes too, so the result is not the KL divergence, and its weight against
other terms is that much smaller. `"batchmean"` divides by the batch size alone. This is a hint.
PyTorch warns that "'mean' divides the total loss by both the batch size and the support size".

Wrong:

```python
F.kl_div(model(x).log_softmax(dim=1), torch.rand(8, 3).softmax(dim=1)).backward()
```

Right:

```python
F.kl_div(model(x).log_softmax(dim=1), torch.rand(8, 3).softmax(dim=1), reduction="batchmean").backward()
```

Fix: `reduction="batchmean"`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.certainty import judge
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain.events import LossCall
from gradsight.domain.trace import Trace
from gradsight.fixes import reductions
from gradsight.syntax.files import Site

WARNING = "'mean' divides the total loss by both the batch size and the support size"


@dataclass(frozen=True)
class MeanDivergence(Fault):
    chosen_at: Site


def detect(trace: Trace) -> Iterator[MeanDivergence]:
    for event in trace.all(LossCall):
        is_mean = event.function == "kl_div" and event.reduction == "mean"
        if is_mean and (verdict := judge(trace, event.at.guard, event.at.context)):
            yield MeanDivergence(event.at.site, verdict, event.chosen_at)


def render(fault: MeanDivergence) -> Wording:
    problem = (
        'With reduction "mean", KL divergence is also divided by the number of classes. '
        '"batchmean" gives the divergence per sample.'
    )
    return Wording(problem, [Link(fault.chosen_at, "the reduction is chosen here")])


def fixes(fault: MeanDivergence) -> Iterator[Fix]:
    yield reductions.with_reduction(fault.chosen_at, "batchmean")


RULE = Rule(
    name="kl-div-reduction",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    level="hint",
    explains=(WARNING,),
)
