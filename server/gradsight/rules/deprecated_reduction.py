"""A loss is given `size_average=` or `reduce=`, by name or by position.

They are deprecated, override `reduction=`, and are easy to misread: `reduce="none"` is a true value, and so
means `reduction="mean"`. This is a hint. PyTorch warns "size_average and reduce args will be deprecated".

Wrong:

```python
nn.CrossEntropyLoss(size_average=False)(model(x), y).backward()
```

Right:

```python
nn.CrossEntropyLoss(reduction="sum")(model(x), y).backward()
```

Fix: the equal `reduction=`. For `reduce="none"` and the like, the reduction that was meant.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.certainty import CERTAIN
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.rule import Fault, Rule, Wording
from gradsight.domain.events import LegacyReduction
from gradsight.domain.trace import Trace
from gradsight.fixes import reductions

WARNING = "size_average and reduce args will be deprecated"


@dataclass(frozen=True)
class DeprecatedArguments(Fault):
    reduction: str  # what they amount to; empty if that is unknown
    positions: tuple[int, ...]  # of those passed by position


def detect(trace: Trace) -> Iterator[DeprecatedArguments]:
    for event in trace.all(LegacyReduction):
        yield DeprecatedArguments(event.at.site, CERTAIN, event.reduction, tuple(event.positions))


def render(fault: DeprecatedArguments) -> Wording:
    equal = f' Here they amount to `reduction="{fault.reduction}"`.' if fault.reduction else ""
    return Wording(f"`size_average` and `reduce` are deprecated, and override `reduction`.{equal}")


def fixes(fault: DeprecatedArguments) -> Iterator[Fix | None]:
    yield reductions.without_legacy_arguments(fault.site, fault.positions, fault.reduction)


RULE = Rule(
    name="deprecated-reduction",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    level="hint",
    explains=(WARNING,),
    is_confirmed_by_running=True,
)
