"""The gradient passed to `backward()` has another shape than the output.

PyTorch raises "Mismatch in shape". Old code often passes `torch.FloatTensor([1])`, of shape `(1,)`,
for a loss that has shape `()` today.

Wrong:

```python
loss = F.cross_entropy(model(x), y)
loss.backward(torch.tensor([1.0]))
```

Right:

```python
loss = F.cross_entropy(model(x), y)
loss.backward()
```

Fixes: give a one-element gradient the output's shape, which keeps its sign; `ones_like`; or drop it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import Tally
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain import shapes
from gradsight.domain.events import Backward, Root
from gradsight.domain.guards import FALSE
from gradsight.domain.trace import Trace
from gradsight.fixes import losses, rewrites

NAME = "gradient-shape-mismatch"
ERROR = "Mismatch in shape"


def _differs(root: Root) -> bool:
    output, gradient = root.value.shape, root.gradient_shape
    if gradient is None or shapes.rank(output) is None or shapes.rank(gradient) is None:
        return False
    pairs = zip(output, gradient, strict=False)
    return len(output) != len(gradient) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs
    )


def check(trace: Trace) -> Iterator[Finding]:
    tally = Tally[tuple[Backward, int]](trace)
    for event in trace.all(Backward):
        for index, root in enumerate(event.roots):
            tally.add(event.at, event.at.guard if _differs(root) else FALSE, (event, index))
    for (event, index), verdict in tally.verdicts():
        root = event.roots[index]
        message = (
            f"The gradient has shape {shapes.render(root.gradient_shape or ())}, but "
            f"{losses.named(losses.loss_expression(event, index), 'the output')} has shape "
            f"{shapes.render(root.value.shape)}. {verdict.raises(ERROR)}"
        )
        finding = Finding(NAME, verdict.severity, message, event.at.site.span)
        yield finding.link(getattr(root.gradient, "site", None), "the gradient is made here").propose(
            *_fixes(event, index)
        )


def _fixes(event: Backward, index: int) -> Iterator[Fix]:
    call, root, output = event.at.site, event.roots[index], losses.loss_expression(event, index)
    position = {"backward": 0, "autograd.grad": 2}.get(event.function, 1)
    given = rewrites.argument(call, position, "gradient", "grad_tensors", "grad_outputs")
    if given is not None and isinstance(given.node, ast.List | ast.Tuple) and len(given.node.elts) > index:
        given = given.at(given.node.elts[index])
    elif len(event.roots) > 1:
        given = None
    count = shapes.count(root.value.shape)
    if count is not None and count == shapes.count(root.gradient_shape or ()):
        wanted = shapes.render(root.value.shape)
        for place in (given, getattr(root.gradient, "site", None)):
            if place is not None and isinstance(place.node, ast.expr):
                yield Fix(
                    f"Reshape the gradient to {wanted}",
                    rewrites.suffixed(place, f".reshape({wanted})"),
                    True,
                    group="shape",
                )
    if given is None:
        return
    if count == 1 and len(event.roots) == 1:
        yield Fix("Drop the gradient: a scalar needs none", rewrites.drop_argument(call, given.node))
    elif output is not None and isinstance(output.node, ast.Name):
        torch, imports = rewrites.torch_name(call.file)
        edit = rewrites.replace(given, f"{torch}.ones_like({output.text})")
        yield Fix("Pass a gradient of ones: the same as `.sum()`", (edit, *imports))
