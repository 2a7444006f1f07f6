"""A gradient becomes NaN at a point with an infinite slope, such as `sqrt` at 0.

The loss may look fine, and one step later the weights are NaN. A gradient of 0 does not help: 0 times an
infinite slope is NaN too, so masking the result comes too late.

| Operation | Reported when applied to |
|---|---|
| `sqrt`, a power below 1 | pairwise squared distances within one set, which are 0 on the diagonal |
| `sqrt`, `log`, a fractional power, a division | `x`, as in `torch.where(x > 0, x.sqrt(), 0)` |
| `acos`, `asin`, `acosh` | a clamp to exactly ±1 |
| `log` | a softmax with masked entries |

`norm`, `std`, `cdist` and `relu(x).sqrt()` have a finite gradient at 0. `sqrt(mse)` and a plain
`log(softmax(x))` fail only for some values, so they are left to the probe's `non-finite-value`. Under
`detect_anomaly`, PyTorch raises "returned nan values in its … output".

Wrong:

```python
points = model(x)
(points[:, None] - points[None]).pow(2).sum(-1).sqrt().mean().backward()
```

Right:

```python
points = model(x)
(points[:, None] - points[None]).pow(2).sum(-1).clamp_min(1e-12).sqrt().mean().backward()
```

Fixes: `clamp_min` on the input, a divisor without zeros, a tighter clamp, or `log_softmax`. All are
unsafe, since each changes the values near that point.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from gradsight.diagnostics import singularities
from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.formulas import (
    CLAMPS,
    PRODUCTS,
    QUOTIENTS,
    Reader,
    bounds,
    differentiated,
    exponent,
    number,
    readings,
    users,
)
from gradsight.diagnostics.phrases import cited, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.singularities import Cause, Singularity
from gradsight.domain.events import Backward
from gradsight.domain.formulas import Formula
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Node
from gradsight.domain.trace import Trace
from gradsight.fixes import singular_points
from gradsight.fixes.singular_points import code_of
from gradsight.syntax.files import Site

_NOTES = {
    "self-distance": "each point is compared with itself here",
    "selection": "this drops the values, and not their gradient",
    "clamp": "this lets the bound itself through",
    "mask": "the entries are masked here",
}


@dataclass(frozen=True)
class SingularGradient(Fault):
    cause: Cause
    operation: str
    operand: Site | None  # the code for what reaches the singular point
    evidence: Site  # the subtraction, selection, clamp or mask that shows it
    is_divisor: bool = False
    bounds: tuple[Site | None, Site | None] = (None, None)  # the clamp's bounds that allow the singular point
    is_weighted: bool = False  # the result is multiplied, so it must not be infinite either


def detect(trace: Trace) -> Iterator[SingularGradient]:
    tally = Tally[tuple[Singularity, Reader, Backward, Node]](trace)
    for entry in trace.entries:
        for backward, node, formula, reached in differentiated(entry, singularities.OPERATIONS):
            flowing = reached & any_of(guard for guard, _ in node.edges)
            for runs, points in readings(flowing, partial(singularities.find, formula=formula)):
                for each in points:
                    at = backward.at._replace(site=each.operation.site)
                    tally.add(at, runs & each.flows, (each, Reader(runs), backward, node))
    causes: set[tuple[Site, Site | None]] = set()
    for (found, reader, backward, node), verdict in tally.verdicts():
        fault = _fault(found, reader, verdict)
        if found.cause == "mask":
            uses = (user.formula for user in users(backward).get(node, ()))
            fault = replace(fault, is_weighted=any(use and use.operation in PRODUCTS for use in uses))
        if (cause := (fault.evidence, fault.site if found.cause == "selection" else None)) not in causes:
            causes.add(cause)
            yield fault


def _fault(found: Singularity, reader: Reader, verdict: Verdict) -> SingularGradient:
    formula = found.operation
    is_divisor = formula.operation in QUOTIENTS | {"reciprocal"} or exponent(formula) in (
        -1,
        -2,
    )
    clamp = found.evidence if found.cause == "clamp" else reader.origin(formula.get(found.position, "input"))
    return SingularGradient(
        formula.site,
        verdict,
        found.cause,
        formula.operation,
        code_of(formula, found.position, "other" if found.position else "input"),
        found.evidence.site,
        is_divisor,
        _loose_bounds(clamp, found.cause) if clamp and clamp.operation in CLAMPS else (None, None),
    )


def _loose_bounds(clamp: Formula, cause: Cause) -> tuple[Site | None, Site | None]:
    low, high = (number(bound) for bound in bounds(clamp))
    lower, upper = code_of(clamp, 1, "min"), code_of(clamp, 1 if clamp.operation == "clamp_max" else 2, "max")
    if cause != "clamp":
        return lower if low == 0 else None, None
    least = singularities.ROUNDS_TO_ONE
    return lower if abs(low or 0) >= least else None, upper if least <= (high or 0) <= 1 else None


def render(fault: SingularGradient) -> Wording:
    operand, evidence = named(fault.operand, "its input"), cited(fault.evidence, fault.site)
    operation = {"pow": "the power", "div": "the division"}.get(fault.operation, f"`{fault.operation}`")
    problem = {
        "self-distance": f"{operand} holds each point's distance to itself, which is 0, "
        f"and there {operation} has an infinite slope",
        "selection": f"{operation} also runs on the elements of {operand} that {evidence} drops, "
        "and 0 times its slope there is NaN",
        "clamp": f"{evidence} lets a value be exactly {'1' if fault.operation.endswith('h') else '±1'}, "
        f"where {operation} has an infinite slope",
        "mask": f"{evidence} makes some probabilities exactly 0, where {operation} has an infinite slope, "
        "even if those entries are never used",
    }[fault.cause]
    return Wording(
        f"The gradient becomes NaN{fault.verdict.when}: {problem}.",
        [Link(fault.evidence, _NOTES[fault.cause])],
    )


def fixes(fault: SingularGradient) -> Iterator[Fix | None]:
    if fault.cause == "clamp":
        if any(fault.bounds):
            yield singular_points.tightened(*fault.bounds)
        elif fault.operand is not None and not fault.operation.endswith("h"):
            yield singular_points.inside_one(fault.operand)
    elif fault.bounds[0] is not None:
        yield singular_points.raised_floor(fault.bounds[0])
    elif fault.operand is not None and fault.is_divisor:
        yield singular_points.without_zeros(fault.operand)
    elif fault.operand is not None:
        if fault.cause == "mask" and not fault.is_weighted:
            yield singular_points.as_log_softmax(fault.site, fault.operand)
        yield singular_points.floored(fault.operand)


RULE = Rule(
    name="nan-gradient",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=("returned nan values in its … output",),
)
