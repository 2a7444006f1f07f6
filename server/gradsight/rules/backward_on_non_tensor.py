"""`backward()` is called on something that is not a tensor.

PyTorch never gets to run: Python raises "object has no attribute 'backward'". It happens to a number
from `.item()`, a total that stayed `0`, a tuple or dict that a model returned, `None`, a loss module that was
never called, and a method without its parentheses, as in `loss.mean.backward()`. Lightning refuses the same
with "In automatic optimization, `training_step` must return a Tensor, a dict, or None".

Wrong:

```python
total = F.cross_entropy(model(x), y).item()
total.backward()
```

Right:

```python
total = F.cross_entropy(model(x), y)
total.backward()
```

Fixes: add `()`, drop `.item()`, take the loss or the total out of its tuple or dict, add up several losses,
or skip the batches whose loss is a plain number. All are unsafe, because the program does not say which
loss was meant.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.certainty import Tally
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.phrases import named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import shapes
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.events import Backward, NonTensorBackward, Read
from gradsight.domain.guards import FALSE, TRUE
from gradsight.domain.sums import signed_terms
from gradsight.domain.tape import reach
from gradsight.domain.trace import Entry, Trace
from gradsight.domain.values import Const, Dict, Seq, Unknown, Value
from gradsight.fixes import reads, steps
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import receiver

ERROR = "object has no attribute 'backward'"
LIGHTNING_ERROR = "In automatic optimization, `training_step` must return a Tensor, a dict, or None"
_METHODS = ("builtin_function_or_method", "function", "method")
_DESCRIPTIONS = {
    "NoneType": "None",
    "int": "a Python number",
    "float": "a Python number",
    "numpy.ndarray": "a numpy value",
    **dict.fromkeys(_METHODS, "a method that is never called"),
}


@dataclass(frozen=True)
class NonTensorLoss(Fault):
    receiver: Site | None
    type_name: str
    cut_at: Site | None = None  # where the tensor became a Python value
    item_calls: tuple[Site, ...] = ()  # the `.item()` calls in the statement that made the number
    loss_keys: tuple[object, ...] = ()  # the indices or keys of the losses, in a tuple, list or dict
    holds_only_losses: bool = False
    is_dict: bool = False
    is_returned: bool = False  # it is returned to Lightning, which calls backward on it
    is_placeholder: bool = False  # a constant for a batch without a loss: other passes have a tensor


def detect(trace: Trace) -> Iterator[NonTensorLoss]:
    tally = Tally[NonTensorBackward | None](trace)
    for event in trace.all(NonTensorBackward):
        tally.add(event.at, event.at.guard, event)
    for fine in trace.all(Backward):
        tally.add(fine.at, FALSE, None)
    for found, verdict in tally.verdicts():
        if found is not None:
            value, keys = found.receiver, _keys_of_losses(found.receiver)
            cut = value.cut if isinstance(value, Unknown) else None
            yield NonTensorLoss(
                found.at.site,
                verdict,
                found.at.site if found.is_returned else receiver(found.at.site),
                found.type_name,
                cut.site if cut else None,
                _item_calls(found.at.entry, cut.site.statement) if cut and cut.how == "item" else (),
                tuple(keys),
                len(keys) == len(getattr(value, "entries", None) or getattr(value, "items", ())),
                isinstance(value, Dict),
                found.is_returned,
                isinstance(value, Const) and any(e.at.site == found.at.site for e in trace.all(Backward)),
            )


def _item_calls(entry: Entry, statement: ast.stmt) -> tuple[Site, ...]:
    sites = {read.at.site for read in entry.all(Read) if read.how == "item" and read.value.grad}
    return tuple(sorted((site for site in sites if site.statement is statement), key=lambda site: site.span))


def _keys_of_losses(container: Value) -> list[object]:
    items: list[tuple[object, Value]] = []
    if isinstance(container, Seq) and container.gap is None:
        items = list(enumerate(container.values))
    elif isinstance(container, Dict):
        items = [(k.value, container.entries[h]) for h, k in container.keys.items() if isinstance(k, Const)]
    tensors = {key: [t for _, v in options(item) if (t := tensor_behind(v))] for key, item in items}
    losses = {key: {t for t in found if t.loss and t.grad} for key, found in tensors.items()}
    # A total is often returned beside its own terms, for logging. Summing them all would count those twice.
    terms = {
        key: {term.tensor for t in found if shapes.is_single(t.shape) for term in signed_terms(t)} - {*found}
        for key, found in tensors.items()
    }
    totals = [key for key in terms if any(terms[key] & each for each in losses.values())]
    parts = {term for key in totals for term in terms[key]}
    nodes = {key: {t.node for t in found if t.node} for key, found in tensors.items()}
    keys = [key for key in tensors if (losses[key] or key in totals) and parts.isdisjoint(tensors[key])]
    # What is computed from a loss in another way, such as a perplexity, is a metric.
    behind = {key: reach((TRUE, node) for node in nodes[key]).keys() - nodes[key] for key in keys}
    return [key for key in keys if not any(nodes[other] & behind[key] for other in keys)]


def render(fault: NonTensorLoss) -> Wording:
    described = _DESCRIPTIONS.get(fault.type_name, f"a `{fault.type_name}`")
    source = f" from {fault.cut_at.quoted(30)}" if fault.cut_at else ""
    return Wording(
        f"{named(fault.receiver, 'this')} is {described}{source}, not a tensor.",
        [Link(fault.cut_at, "the tensor leaves the graph here")],
        LIGHTNING_ERROR if fault.is_returned else f"'{fault.type_name}' {ERROR}",
        raiser="Lightning" if fault.is_returned else "Python",
    )


def fixes(fault: NonTensorLoss) -> Iterator[Fix | None]:
    if fault.receiver is None:
        return
    if fault.type_name in _METHODS:
        yield reads.called(fault.receiver)
    elif fault.item_calls:
        yield reads.without_items(fault.item_calls)
    elif len(fault.loss_keys) == 1:
        yield reads.taken_out(fault.receiver, fault.loss_keys[0])
    elif fault.loss_keys and fault.holds_only_losses:
        yield reads.summed(fault.receiver, fault.is_dict)
    elif fault.is_placeholder:
        yield steps.skipped_unless_tensor(fault.site, fault.receiver)


RULE = Rule(
    name="backward-on-non-tensor",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(ERROR, LIGHTNING_ERROR),
    fails_backward=True,
)
