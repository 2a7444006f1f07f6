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

import ast
from collections.abc import Iterator

from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain.events import LegacyReduction
from gradsight.domain.trace import Trace
from gradsight.fixes import rewrites

NAME = "deprecated-reduction"


def check(trace: Trace) -> Iterator[Finding]:
    for event in trace.all(LegacyReduction):
        equal = f' Here they amount to `reduction="{event.reduction}"`.' if event.reduction else ""
        message = f"`size_average` and `reduce` are deprecated, and override `reduction`.{equal}"
        yield Finding(NAME, "hint", message, event.at.site.span).propose(_fix(event))


def _fix(event: LegacyReduction) -> Fix | None:
    call, node = event.at.site, event.at.site.node
    if not isinstance(node, ast.Call) or not event.reduction:
        return None
    # Positions are counted with the receiver left out, as they are written.
    positional = [node.args[index] for index in event.positions if index < len(node.args)]
    named = [key for key in node.keywords if key.arg in ("size_average", "reduce", "reduction")]
    values = [*positional, *(key.value for key in named)]
    constants = [value.value for value in values if isinstance(value, ast.Constant)]
    if (
        not values
        or len(constants) < len(values)
        or node.args[len(node.args) - len(positional) :] != positional
    ):
        return None
    is_old = [*[True] * len(positional), *(key.arg != "reduction" for key in named)]
    meant = [
        c
        for c, old in zip(constants, is_old, strict=True)
        if old and c in ("none", "mean", "sum", "batchmean")
    ]
    wanted = str(meant[0]) if meant else event.reduction
    parts: list[ast.expr | ast.keyword] = [*positional, *named]
    first, *others = parts
    drops = [
        rewrites.drop_argument(call, getattr(o, "value", o) if isinstance(o, ast.keyword) else o)
        for o in others
    ]
    if not all(drops):
        return None
    edits = (
        rewrites.replace(call.at(first), f"reduction={rewrites.quote(call.file, wanted)}"),
        *(e for d in drops for e in d),
    )
    return Fix(f'Use `reduction="{wanted}"`', edits, safe=wanted == event.reduction)
