"""The gradient passed to `backward()` does not have the shape of the output.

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

Fixes: reshape a one-element gradient, which keeps its value and sign; use `ones_like`; or remove the
gradient. Only reshaping can be safe: if the shapes always differ only in dimensions of size 1, and the edit
is inside the `backward()` call.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.backwards import BackwardSite
from gradsight.diagnostics.certainty import Tally
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.phrases import named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import shapes
from gradsight.domain.events import Backward, Root
from gradsight.domain.guards import FALSE
from gradsight.domain.shapes import Shape
from gradsight.domain.trace import Trace
from gradsight.fixes import gradients
from gradsight.syntax.files import Site

ERROR = "Mismatch in shape"


@dataclass(frozen=True)
class MismatchedGradient(Fault):
    backward: BackwardSite
    shape: Shape  # of the output
    gradient_shape: Shape
    gradient_made_at: Site | None = None
    is_constant: bool = False  # all runs have this shape, and a gradient that fits it once reshaped


def _differs(root: Root) -> bool:
    output, gradient = root.value.shape, root.gradient_shape
    if gradient is None or shapes.rank(output) is None or shapes.rank(gradient) is None:
        return False
    pairs = zip(output, gradient, strict=False)
    return len(output) != len(gradient) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs
    )


def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _is_constant(trace: Trace, site: Site, index: int, shape: Shape) -> bool:
    roots = (event.roots[index : index + 1] for event in trace.all(Backward) if event.at.site == site)
    return all(
        root.value.shape == shape
        and root.gradient_shape is not None
        and _long_axes(root.gradient_shape) == _long_axes(shape)
        for found in roots
        for root in found
    )


def detect(trace: Trace) -> Iterator[MismatchedGradient]:
    tally = Tally[tuple[Backward, int]](trace)
    for event in trace.all(Backward):
        for index, root in enumerate(event.roots):
            tally.add(event.at, event.at.guard if _differs(root) else FALSE, (event, index))
    for (event, index), verdict in tally.verdicts():
        root, backward = event.roots[index], BackwardSite.of(event, index)
        made_at = getattr(root.gradient, "site", None)
        is_constant = _is_constant(trace, event.at.site, index, root.value.shape)
        yield MismatchedGradient(
            event.at.site,
            verdict,
            backward,
            root.value.shape,
            root.gradient_shape or (),
            made_at,
            is_constant,
        )


def render(fault: MismatchedGradient) -> Wording:
    problem = (
        f"The gradient has shape {shapes.render(fault.gradient_shape)}, "
        f"but {named(fault.backward.loss, 'the output')} has shape {shapes.render(fault.shape)}."
    )
    return Wording(problem, [Link(fault.gradient_made_at, "the gradient is made here")], ERROR)


def fixes(fault: MismatchedGradient) -> Iterator[Fix | None]:
    backward, given, count = fault.backward, fault.backward.gradient, shapes.count(fault.shape)
    if count is not None and count == shapes.count(fault.gradient_shape):
        is_reordered = _long_axes(fault.shape) != _long_axes(fault.gradient_shape)
        order = "the order of its elements" if is_reordered else ""
        if given is not None:
            yield gradients.reshaped(given, fault.shape, "" if fault.is_constant else order or "every caller")
            yield None if is_reordered else gradients.reshaped_as(given, backward.loss)
        if fault.gradient_made_at is not None:
            yield gradients.reshaped(fault.gradient_made_at, fault.shape, order or "its other uses")
            if not gradients.is_of_ones(fault.gradient_made_at):
                return  # replacing it with ones would lose its sign or its weights
    if given is not None:
        needs_none = count == 1 and backward.roots == 1
        yield gradients.dropped(backward.call, given) if needs_none else gradients.of_ones(backward)


RULE = Rule(
    name="gradient-shape-mismatch",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(ERROR,),
    fails_backward=True,
)
