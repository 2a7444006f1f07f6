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

from gradsight.diagnostics.certainty import judge
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain.events import LossCall
from gradsight.domain.trace import Trace
from gradsight.fixes import rewrites

NAME = "kl-div-reduction"
_MESSAGE = (
    'With reduction "mean", KL divergence is also divided by the number of classes. '
    '"batchmean" gives the divergence per sample.'
)


def check(trace: Trace) -> Iterator[Finding]:
    for event in trace.all(LossCall):
        if (
            event.function == "kl_div"
            and event.reduction == "mean"
            and judge(trace, event.at.guard, event.at.context)
        ):
            fix = Fix(
                'Use `reduction="batchmean"`', rewrites.set_keyword(event.chosen_at, "reduction", "batchmean")
            )
            finding = Finding(NAME, "hint", _MESSAGE, event.at.site.span)
            yield finding.link(event.chosen_at, "the reduction is chosen here").propose(fix)
