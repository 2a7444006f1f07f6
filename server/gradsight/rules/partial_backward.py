"""`backward()` starts from one element of a per-sample or per-GPU loss.

`loss[0].backward()` silences the error about scalar outputs, and trains on that one sample, or on the
first GPU's share of each batch. All other samples are dropped.

Wrong:

```python
loss = F.cross_entropy(model(x), y, reduction="none")
loss[0].backward()
```

Right:

```python
loss = F.cross_entropy(model(x), y, reduction="none")
loss.mean().backward()
```

Fixes: `.mean()` or `.sum()`. Both are unsafe, because each changes the loss. A loop that calls backward
on every element is right, and gets no finding.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics import formulas, losses
from gradsight.diagnostics.backwards import real_backwards
from gradsight.diagnostics.certainty import judge
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.losses import ManyValues
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain.events import GradientAccess, Pick, Step
from gradsight.domain.tensors import Node
from gradsight.domain.trace import Entry, Trace
from gradsight.fixes import reductions
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, callee_name


@dataclass(frozen=True)
class PartialBackward(Fault):
    pick: Site  # such as `loss[0]`
    values: ManyValues
    may_be_tuple: bool  # what is indexed may be a tuple that a model returned


def detect(trace: Trace) -> Iterator[PartialBackward]:
    for entry in trace.entries:
        picks = [
            pick
            for pick in entry.all(Pick)
            if _is_fixed(pick) and losses.many_elements(pick.source.shape, pick.at.guard)
        ]
        if not picks or (entry.all(GradientAccess) and not entry.all(Step)):
            continue  # one sample's gradient is inspected, and nothing is trained
        backwards = [e for e in real_backwards(entry) if e.function != "autograd.grad"]
        users = [formulas.users(event) for event in real_backwards(entry)]
        for pick in picks:
            event = next((event for event in backwards if pick.node in event.reached), None)
            if event is None or (pick.is_guess and event.roots[0].value.node is not pick.node):
                continue
            if not pick.is_guess and (_lists_losses(pick) or _rest_is_used(entry, pick, users)):
                continue
            if (verdict := judge(trace, event.reached[pick.node], event.at.context)) is None:
                continue
            yield PartialBackward(
                event.at.site, verdict, pick.at.site, ManyValues.of(pick.source), pick.is_guess
            )


def _is_fixed(pick: Pick) -> bool:
    node = pick.at.site.node
    return isinstance(node, ast.Subscript) and not any(isinstance(n, ast.Name) for n in ast.walk(node.slice))


def _lists_losses(pick: Pick) -> bool:
    """As in `torch.stack([total, data_loss, penalty])`, whose elements are no samples."""
    made = pick.source.tensor.site
    parts = argument(made, 0, "tensors") if callee_name(made.node) in ("stack", "cat") else None
    return parts is not None and isinstance(parts.node, ast.List | ast.Tuple)


def _rest_is_used(entry: Entry, pick: Pick, users: list[dict[Node, list[Node]]]) -> bool:
    if not pick.source.tensor.is_torch_loss and not (entry.all(Step) and pick.result.is_differentiated):
        return True  # a row of a Jacobian, or a value on its way into the loss
    source = pick.source.node
    return source is not None and any(
        user.site != pick.node.site for each in users for user in each.get(source, ())
    )


def render(fault: PartialBackward) -> Wording:
    is_per_gpu = fault.values.is_gathered
    kept = "one GPU's loss, so the other GPUs' samples" if is_per_gpu else "one sample's loss, so the others"
    problem = f"{fault.pick.quoted()} is only {kept} are never trained on{fault.verdict.when}."
    if fault.may_be_tuple:
        problem += " If the model returns a tuple, it is one value per GPU, and backward raises."
    elif is_per_gpu:
        problem += " On one GPU the loss is a scalar, and the index raises."
    return Wording(problem, [Link(fault.pick, "one element is taken here"), *fault.values.origin])


def fixes(fault: PartialBackward) -> Iterator[Fix]:
    if not fault.may_be_tuple:
        yield from reductions.instead_of_index(fault.pick, prefers_sum=fault.values.reduction == "sum")


RULE = Rule(
    name="partial-backward",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
)
