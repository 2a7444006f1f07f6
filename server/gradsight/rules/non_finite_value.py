"""A loss or a gradient is NaN or infinite. Only the probe reports this.

PyTorch raises nothing, and one step later every weight that the gradient reached is NaN. The finding is at
the operation where such a value first appears: a `log` or `sqrt` of zero, a division, an overflow, or the
first layer that gets it from the data. Gradients are looked at when the optimizer uses them, so the early
overflows that `GradScaler` skips do not count. Under `detect_anomaly`, PyTorch raises
"returned nan values in its … output", and a clip with `error_if_nonfinite=True` says that the norm
"is non-finite, so it cannot be clipped".

Wrong:

```python
distance = (model(x) - model(x)).pow(2).sum().sqrt()
distance.backward()
optimizer.step()
```

Right:

```python
distance = ((model(x) - model(x)).pow(2).sum() + 1e-12).sqrt()
distance.backward()
optimizer.step()
```

There is no automatic fix. Add a small number under the root or the logarithm, clamp, use `log_softmax`, or
clean the data. `torch.where` does not help: the gradient still passes through the branch that it drops.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradsight.diagnostics.findings import Role
from gradsight.diagnostics.phrases import listed, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.syntax.files import Site


@dataclass(frozen=True)
class NonFiniteValue(Fault):
    value: Literal["NaN", "infinite"]
    is_gradient: bool  # or else it is the loss
    parameters: tuple[str, ...]  # whose gradient it is, as far as they have names
    origin: Literal["makes", "receives", "derivative", ""]  # what the operation at `site` has to do with it
    seen_at: Site | None
    is_read: bool  # `seen_at` is the program's own test of the loss, not a backward
    backward_number: int


def render(fault: NonFiniteValue) -> Wording:
    subject = "a gradient" if fault.is_gradient else "the loss"
    if fault.parameters:
        subject = f"the gradient of {listed(fault.parameters)}"
    origin = {
        "makes": f" It first appears in the result of {named(fault.site)}.",
        "receives": f" {named(fault.site)} already gets such values as its input.",
        "derivative": f" It first appears in the derivative of {named(fault.site)}.",
        "": "",
    }[fault.origin]
    when = "before" if fault.is_read else "at"
    return Wording(
        f"{subject} is {fault.value} {when} backward {fault.backward_number}.{origin}",
        [Link(fault.seen_at, "it is read here" if fault.is_read else "the backward", Role.USE)],
    )


RULE = Rule(
    name="non-finite-value",
    page=__doc__,
    detect=None,
    render=render,
    explains=("returned nan values in its … output", "is non-finite, so it cannot be clipped"),
    follows_from=("wrong-loss-input", "nan-gradient"),
)
