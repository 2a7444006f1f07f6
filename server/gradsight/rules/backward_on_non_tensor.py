"""`backward()` is called on something that is no tensor.

PyTorch never gets to run: Python raises "object has no attribute 'backward'". It happens to a number
from `.item()`, a total that stayed `0`, a tuple or dict that a model returned, `None`, a criterion, and a
method without its brackets, as in `loss.mean.backward()`.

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

Fixes: add `()`, drop `.item()`, take the loss out of its tuple or dict, or add up several.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import Tally
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.events import Backward, NonTensorBackward, Read
from gradsight.domain.guards import FALSE
from gradsight.domain.trace import Trace
from gradsight.domain.values import Const, Dict, Seq, Unknown, Value
from gradsight.fixes import losses, rewrites
from gradsight.syntax.files import Site

NAME = "backward-on-non-tensor"
_METHODS = ("builtin_function_or_method", "function")
_DESCRIPTIONS = {
    "NoneType": "None",
    "int": "a Python number",
    "float": "a Python number",
    "numpy.ndarray": "a numpy value",
    **dict.fromkeys(_METHODS, "a method that is never called"),
}


def check(trace: Trace) -> Iterator[Finding]:
    tally = Tally[NonTensorBackward | None](trace)
    for event in trace.all(NonTensorBackward):
        tally.add(event.at, event.at.guard, event)
    for fine in trace.all(Backward):
        tally.add(fine.at, FALSE, None)
    for found, verdict in tally.verdicts():
        if found is not None:
            expression = rewrites.receiver(found.at.site)
            described = _DESCRIPTIONS.get(found.type_name, f"a `{found.type_name}`")
            cut = found.receiver.cut if isinstance(found.receiver, Unknown) else None
            if cut is not None:
                described += f" from {cut.site.quoted(30)}"
            message = (
                f"{losses.sentence(losses.named(expression, 'this'))} is {described}, not a tensor. "
                f"Python raises \"'{found.type_name}' object has no attribute 'backward'\"{verdict.when}."
            )
            finding = Finding(NAME, verdict.severity, message, found.at.site.span)
            finding.link(cut and cut.site, "the tensor leaves the graph here")
            yield finding.propose(*_fixes(found, expression)) if expression else finding


def _fixes(event: NonTensorBackward, expression: Site) -> Iterator[Fix]:
    value = event.receiver
    if event.type_name in _METHODS:
        yield Fix("Call it: add `()`", (rewrites.after(expression, "()"),))
    elif isinstance(value, Unknown) and value.cut is not None and value.cut.how == "item":
        # A sum may have several terms, all of which have to stay in the graph.
        statement = value.cut.site.statement
        reads = {read.at.site for read in event.at.entry.all(Read) if read.how == "item" and read.value.grad}
        sites = sorted((site for site in reads if site.statement is statement), key=lambda site: site.span)
        edits = tuple(edit for site in sites for edit in rewrites.drop_method(site))
        yield Fix("Drop `.item()` to keep the tensor", edits)
    elif (
        1
        < len(keys := _keys_of_losses(value))
        == len(getattr(value, "entries", None) or getattr(value, "items", ()))
    ):
        closing = ".values())" if isinstance(value, Dict) else ")"
        yield Fix(
            "Add them up with `sum`",
            (rewrites.before(expression, "sum("), rewrites.after(expression, closing)),
        )
    elif len(keys) == 1:
        key = rewrites.quote(expression.file, keys[0]) if isinstance(keys[0], str) else keys[0]
        if isinstance(expression.node, ast.Name | ast.Attribute | ast.Call):
            yield Fix(f"Take the loss out: `[{key}]`", rewrites.suffixed(expression, f"[{key}]"))


def _keys_of_losses(container: Value) -> list[object]:
    items: list[tuple[object, Value]] = []
    if isinstance(container, Seq) and container.gap is None:
        items = list(enumerate(container.values))
    elif isinstance(container, Dict):
        items = [(k.value, container.entries[h]) for h, k in container.keys.items() if isinstance(k, Const)]
    return [
        key for key, item in items if any(getattr(tensor_behind(v), "loss", None) for _, v in options(item))
    ]
