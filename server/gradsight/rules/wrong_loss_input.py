"""A loss gets another kind of numbers than it is defined for.

| Loss | Input | Flagged |
|---|---|---|
| cross-entropy | logits | softmax |
| NLL, CTC | log-probabilities | softmax, logits |
| BCE with logits | logits | sigmoid |
| BCE | probabilities | logits, log-probabilities |
| KL divergence | log-probabilities | softmax, sigmoid, logits |

The target of KL divergence must be a distribution, or its logarithm with `log_target=True`. Values that were
only clamped or scaled are none, and the loss then goes negative. Slicing a softmax leaves probabilities.

Only BCE raises: "all elements of input should be between 0 and 1". The others train on the wrong numbers.

Wrong:

```python
F.cross_entropy(model(x).softmax(dim=1), y).backward()
```

Right:

```python
F.cross_entropy(model(x), y).backward()
```

Fixes: the right activation, or the loss that fits the one in place.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain.events import LossCall
from gradsight.domain.guards import FALSE
from gradsight.domain.tensors import Domain
from gradsight.domain.trace import Trace
from gradsight.fixes import losses, rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.text import Edit

NAME = "wrong-loss-input"
_TO_LOG = ".clamp_min(1e-12).log()"
# For each loss and operand: what it needs, and for each wrong kind what turns it into that.
_NEEDS: dict[tuple[str, str], tuple[str, dict[str, str]]] = {
    ("cross_entropy", "input"): ("logits, and applies softmax itself", {"softmax": _TO_LOG}),
    ("nll_loss", "input"): ("log-probabilities", {"softmax": _TO_LOG, "logits": ".log_softmax(dim=1)"}),
    ("ctc_loss", "input"): ("log-probabilities", {"softmax": _TO_LOG, "logits": ".log_softmax(dim=-1)"}),
    ("binary_cross_entropy_with_logits", "input"): (
        "logits, and applies sigmoid itself",
        {"sigmoid": ".logit(1e-7)"},
    ),
    ("multilabel_soft_margin_loss", "input"): (
        "logits, and applies sigmoid itself",
        {"sigmoid": ".logit(1e-7)"},
    ),
    ("binary_cross_entropy", "input"): (
        "probabilities",
        {"logits": ".sigmoid()", "log_softmax": ".exp()", "log_sigmoid": ".exp()"},
    ),
    ("kl_div", "input"): (
        "log-probabilities",
        {"softmax": _TO_LOG, "sigmoid": _TO_LOG, "logits": ".log_softmax(dim=-1)"},
    ),
    ("kl_div", "target"): (
        "a distribution",
        {"logits": ".softmax(dim=-1)", "log_softmax": ".exp()", "clamped": ""},
    ),
    ("kl_div", "log target"): ("log-probabilities", {"softmax": _TO_LOG, "logits": ".log_softmax(dim=-1)"}),
}
_KINDS = {
    "softmax": "probabilities",
    "sigmoid": "probabilities",
    "logits": "raw logits",
    "log_softmax": "log-probabilities",
    "log_sigmoid": "log-probabilities",
    "clamped": "values that were only clamped or scaled",
}


def _faults(event: LossCall) -> list[tuple[int, str, Domain]]:
    # Unreduced NLL is also a way to pick each row's entry.
    if event.function == "nll_loss" and event.reduction == "none":
        return []
    roles = ["input", {False: "target", True: "log target", None: ""}[event.log_target]]
    return [
        (index, role, domain)
        for index, (role, domain) in enumerate(zip(roles, event.domains, strict=False))
        if domain is not None and domain.kind in _NEEDS.get((event.function, role), ("", {}))[1]
    ]


def check(trace: Trace) -> Iterator[Finding]:
    tally = Tally[LossCall](trace)
    for event in trace.all(LossCall):
        tally.add(event.at, event.at.guard if _faults(event) else FALSE, event)
    for event, verdict in tally.verdicts():
        yield _finding(event, verdict)


def _finding(event: LossCall, verdict: Verdict) -> Finding:
    site, faults = event.at.site, _faults(event)
    problems = [
        f"its {role.split()[-1]} to be {_NEEDS[event.function, role][0]}, but gets {_KINDS[domain.kind]} "
        f"from {domain.site.quoted(30)} ({domain.site.place(site)})"
        for _, role, domain in faults
    ]
    message = f"`{event.function}` expects {'; and '.join(problems)}{verdict.when}."
    if event.function == "kl_div":
        message += " The result is no divergence, and can be negative or NaN."
    elif "itself" in message:
        message += " Applied twice, it flattens the gradients."
    elif event.function == "binary_cross_entropy":
        message += ' PyTorch raises "all elements of input should be between 0 and 1" once one is not.'
    finding = Finding(NAME, "warning", message, site.span)
    for _, _, domain in faults:
        finding.link(domain.site, f"{_KINDS[domain.kind]} come from here")
    return finding.propose(*_fixes(event, faults))


def _fixes(event: LossCall, faults: list[tuple[int, str, Domain]]) -> Iterator[Fix]:
    given = [rewrites.argument(event.at.site, index, name) for index, name in enumerate(("input", "target"))]
    first, second = given
    if [domain.kind for _, _, domain in faults] == ["softmax", "log_softmax"] and first and second:
        edits = (rewrites.replace(first, second.text), rewrites.replace(second, first.text))
        yield Fix("Swap the arguments: the prediction comes first", edits)
    if len(faults) > 1 or (operand := given[faults[0][0]]) is None:
        return
    _, role, domain = faults[0]
    if operand == domain.site and domain.kind in ("softmax", "sigmoid"):
        yield _other_activation(event.function, operand)
    if event.function == "binary_cross_entropy" and domain.kind == "logits":
        yield _renamed(
            event.chosen_at, {"BCELoss": "BCEWithLogitsLoss", event.function: f"{event.function}_with_logits"}
        )
    if suffix := _NEEDS[event.function, role][1][domain.kind]:
        yield Fix(
            f"Convert {losses.named(operand)} with `{suffix}`",
            rewrites.suffixed(operand, suffix),
            group="input",
        )
    if operand != domain.site and domain.kind in ("softmax", "sigmoid") and role == "input":
        at_source = _other_activation(event.function, domain.site)
        yield Fix(f"{at_source.title} ({domain.site.place(operand)}, for all its users)", at_source.edits)


def _renamed(call: Site, names: dict[str, str]) -> Fix:
    callee = call.node.func if isinstance(call.node, ast.Call) else None
    if not isinstance(callee, ast.Attribute) or callee.attr not in names:
        return Fix("", ())
    edit = Edit(rewrites.name_span(call.at(callee)), names[callee.attr])
    return Fix(f"Use `{names[callee.attr]}`", (edit,), group="input")


def _other_activation(function: str, call: Site) -> Fix:
    if function in ("nll_loss", "ctc_loss", "kl_div"):
        return _renamed(call, {"softmax": "log_softmax"})
    node = call.node
    if not isinstance(node, ast.Call) or getattr(node.func, "attr", "") not in ("softmax", "sigmoid"):
        return Fix("", ())
    is_method = not node.args or isinstance(node.args[0], ast.Constant | ast.UnaryOp)
    edits = rewrites.drop_method(call) if is_method else (rewrites.replace(call, call.at(node.args[0]).text),)
    return Fix("Remove the activation", edits, group="input")
