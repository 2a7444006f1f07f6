"""A trainable parameter gets no gradient. Only the probe reports this.

It requires grad and its optimizer stepped, but no backward of the run reached it, so it keeps its first
values. A layer is left out of `forward`, or its result is cut off or overwritten. Frozen parameters, and
those that are in no optimizer, do not count. A branch that only later batches take looks the same within two
steps, so this is a hint.

Wrong:

```python
head = nn.Linear(3, 3)
optimizer.add_param_group({"params": head.parameters()})
F.cross_entropy(model(x), y).backward()
optimizer.step()
```

Right:

```python
head = nn.Linear(3, 3)
optimizer.add_param_group({"params": head.parameters()})
F.cross_entropy(head(model(x)), y).backward()
optimizer.step()
```

There is no automatic fix. Use the layer, remove it, or freeze it with `requires_grad_(False)`.
"""

from __future__ import annotations

from dataclasses import dataclass

from gradsight.diagnostics.findings import Role
from gradsight.diagnostics.phrases import listed
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.syntax.files import Site


@dataclass(frozen=True)
class IdleParameters(Fault):
    names: tuple[str, ...]
    step: Site | None


def render(fault: IdleParameters) -> Wording:
    they_are, them = ("it is", "it") if len(fault.names) == 1 else ("they are", "them")
    problem = (
        f"{listed(fault.names)} got no gradient in this run, though {they_are} trainable: "
        f"no loss that was differentiated depends on {them}."
    )
    return Wording(problem, [Link(fault.step, "this step passes over them", Role.USE)])


RULE = Rule(
    name="parameter-without-gradient",
    page=__doc__,
    detect=None,
    render=render,
    level="hint",
    follows_from=("unused-loss", "detached-loss", "step-order"),
)
