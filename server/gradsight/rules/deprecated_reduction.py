"""A loss is given `size_average=` or `reduce=`, by name or by position.

They are deprecated, override `reduction=`, and are easy to misread: `reduce="none"` is truthy, and so means
`reduction="mean"`. This is a hint. PyTorch warns "size_average and reduce args will be deprecated".

Wrong:

```python
nn.CrossEntropyLoss(size_average=False)(model(x), y).backward()
```

Right:

```python
nn.CrossEntropyLoss(reduction="sum")(model(x), y).backward()
```

Fix: the equivalent `reduction=`. For `reduce="none"` and the like, the reduction that was meant. It is safe
where the call names a torch loss, its old arguments are constants, and no `reduction=` or `**kwargs` beside
them says otherwise.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.certainty import CERTAIN
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.rule import Fault, Rule, Wording
from gradsight.domain.events import LegacyReduction
from gradsight.domain.trace import Trace
from gradsight.fixes import reductions
from gradsight.libraries.torch.losses import SPECS
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name

WARNING = "size_average and reduce args will be deprecated"
_TORCH_LOSSES = {name for spec in SPECS for name in (spec.module, spec.function)}


@dataclass(frozen=True)
class DeprecatedArguments(Fault):
    reduction: str  # the equivalent `reduction`; empty if that is unknown
    positions: tuple[int, ...]  # the positions of those that are not passed by name
    is_direct: bool = False  # the call can only be of a torch loss


def detect(trace: Trace) -> Iterator[DeprecatedArguments]:
    for event in trace.all(LegacyReduction):
        site = event.at.site
        yield DeprecatedArguments(site, CERTAIN, event.reduction, tuple(event.positions), _is_direct(site))


def _is_direct(call: Site) -> bool:
    """Whether the call names a torch loss. A variable might hold another callee that has no `reduction=`."""
    if callee_name(call.node) == "__init__":
        owner = next((n for n in call.file.ancestors(call.node) if isinstance(n, ast.ClassDef)), None)
        return owner is not None and len(owner.bases) == 1
    return callee_name(call.node) in _TORCH_LOSSES


def render(fault: DeprecatedArguments) -> Wording:
    equal = f' Here they amount to `reduction="{fault.reduction}"`.' if fault.reduction else ""
    return Wording(f"`size_average` and `reduce` are deprecated, and override `reduction`.{equal}")


def fixes(fault: DeprecatedArguments) -> Iterator[Fix | None]:
    yield reductions.without_legacy_arguments(fault.site, fault.positions, fault.reduction, fault.is_direct)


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
