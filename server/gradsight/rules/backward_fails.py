"""A backward raises an error that no other rule covers. Only the probe reports this.

The finding quotes the error. Common ones are "appears to not have been used in the graph" from
`autograd.grad`, "returned an incorrect number of gradients" or "returned an invalid gradient" from a custom
`Function`, and an exception in a hook.

Wrong:

```python
torch.autograd.grad(model.weight.sum(), [model.weight, model.bias])
```

Right:

```python
torch.autograd.grad(model.weight.sum(), [model.weight, model.bias], allow_unused=True)
```

There is no automatic fix.
"""

from __future__ import annotations

from dataclasses import dataclass

from gradsight.diagnostics.phrases import named
from gradsight.diagnostics.rule import Fault, Rule, Wording
from gradsight.syntax.files import Site


@dataclass(frozen=True)
class FailedBackward(Fault):
    loss: Site | None


def render(fault: FailedBackward) -> Wording:
    return Wording(f"The backward of {named(fault.loss)} fails.")


RULE = Rule(
    name="backward-fails",
    page=__doc__,
    detect=None,
    render=render,
    explains=(
        "appears to not have been used in the graph",
        "returned an incorrect number of gradients",
        "returned an invalid gradient",
    ),
    fails_backward=True,
)
