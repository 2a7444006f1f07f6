"""A custom `Function` returns wrong gradients, or a backward raises for another reason.

Its `backward` must return one value for each argument of `apply`: None for what is no tensor, and otherwise a
gradient of that input's shape, or of one that the input broadcasts to. Surplus trailing `None`s are legal.
PyTorch raises "returned an incorrect number of gradients", "returned a gradient different than None" or
"returned an invalid gradient". A value that is no tensor gives "expected Variable or None", and a missing
`backward` gives "You must implement either the backward or vjp method".

The probe also compares the `backward` of a smooth function with finite differences, and warns if they are
over 5% apart. It does not report those that differ on purpose, such as straight-through estimators and
gradient reversal.

Only the probe reports any other error that no rule covers, such as one in a hook, and quotes it.
For an operation that has no gradient, such as `//` or `unique`, that is
"derivative for … is not implemented".

Wrong:

```python
class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features, strength):
        ctx.strength = strength
        return features.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient


Reverse.apply(model(x), 0.5).sum().backward()
```

Right:

```python
class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features, strength):
        ctx.strength = strength
        return features.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


Reverse.apply(model(x), 0.5).sum().backward()
```

Fixes: if `backward` returns too few gradients, add `None` for the last arguments, provided that they do not
require grad. If a gradient has shape `(m, n)` instead of `(n, m)`, transpose it. Both are unsafe: the missing
gradient may belong to an earlier argument, and the right shape does not prove the right values.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.certainty import Tally
from gradsight.diagnostics.findings import Fix, Premise, Role
from gradsight.diagnostics.phrases import cited, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import shapes
from gradsight.domain.events import Backward
from gradsight.domain.trace import Trace
from gradsight.domain.value_events import Refusal, RefusedGradients
from gradsight.fixes import rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument

_ERRORS = {
    "count": "returned an incorrect number of gradients",
    "no tensor": "returned a gradient different than None",
    "shape": "returned an invalid gradient",
}


@dataclass(frozen=True)
class FailedBackward(Fault):
    """A backward that raised in the probe's run."""

    loss: Site | None


@dataclass(frozen=True)
class WrongGradients(Fault):
    """A custom `backward` returns gradients that torch refuses. The site is its `return` statement."""

    function: str
    refusal: Refusal
    applied_at: Site
    backward: Site | None


@dataclass(frozen=True)
class WrongDerivative(Fault):
    """The probe found that finite differences give another gradient."""

    function: str
    position: int  # of the argument
    share: float  # the error, relative to the true gradient
    applied_at: Site | None


BadBackward = FailedBackward | WrongGradients | WrongDerivative


def detect(trace: Trace) -> Iterator[WrongGradients]:
    tally = Tally[tuple[RefusedGradients, Backward]](trace)
    for entry in trace.entries:
        for event in entry.all(RefusedGradients):
            # `autograd.grad` runs only the nodes on the way to its inputs.
            for backward in entry.all(Backward):
                if event.node in backward.reached and backward.function != "autograd.grad":
                    at = event.at._replace(
                        site=event.returned_at, context=event.at.context & backward.at.context
                    )
                    tally.add(at, event.at.guard & backward.reached[event.node], (event, backward))
    for (event, backward), verdict in tally.verdicts():
        if backward.is_implied:
            if verdict.runs and any(trace.logic.options_changed_on(verdict.runs)):
                continue  # it needs arguments that no caller in sight passes
            verdict = verdict.given(Premise.DIFFERENTIATED, "its result is differentiated")
        fails_at = None if backward.is_implied else backward.at.site
        yield WrongGradients(
            event.returned_at, verdict, event.function, event.refusal, event.at.site, fails_at
        )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def render(fault: BadBackward) -> Wording:
    if isinstance(fault, FailedBackward):
        return Wording(f"The backward of {named(fault.loss)} fails.")
    if isinstance(fault, WrongDerivative):
        code = fault.applied_at and argument(fault.applied_at, fault.position)
        problem = (
            f"`{fault.function}.backward` is not the derivative of its `forward`: the gradient for "
            f"{named(code, f'argument {fault.position + 1}')} differs from finite differences by about "
            f"{fault.share:.0%}. `torch.autograd.gradcheck` shows where."
        )
        return Wording(problem, [Link(fault.applied_at, "the function is applied here", Role.USE)])
    refusal = fault.refusal
    given = named(argument(fault.applied_at, refusal.position), f"argument {refusal.position + 1}")
    problem = {
        "count": f"{_counted(refusal.gradients, 'value')}, but {cited(fault.applied_at, fault.site)} "
        f"has {_counted(refusal.arguments, 'argument')}",
        "no tensor": f"a gradient for {given}, which is no tensor",
        "shape": f"a gradient of shape {shapes.render(refusal.shape)} for {given}, "
        f"which has shape {shapes.render(refusal.wanted)}",
    }[refusal.problem]
    links = [
        Link(fault.applied_at, "the function is applied here"),
        Link(fault.backward, "this backward raises", Role.FAILING_BACKWARD),
    ]
    return Wording(f"`{fault.function}.backward` returns {problem}.", links, _ERRORS[refusal.problem])


def fixes(fault: BadBackward) -> Iterator[Fix]:
    returned = getattr(fault.site.node, "value", None)
    if not isinstance(fault, WrongGradients) or returned is None:
        return
    items, refusal = returned.elts if isinstance(returned, ast.Tuple) else [returned], fault.refusal
    if len(items) != refusal.gradients or any(isinstance(item, ast.Starred) for item in items):
        return
    if (
        refusal.problem == "shape"
        and shapes.rank(refusal.shape) == 2
        and refusal.shape[::-1] == refusal.wanted
    ):
        yield rewrites.appending("Transpose the gradient", fault.site.at(items[refusal.position]), ".t()")
    elif refusal.lacks_only_nones:
        missing = fault.refusal.arguments - fault.refusal.gradients
        # For `return (x)`, insert after the whole statement, and so outside the brackets.
        last = fault.site.at(items[-1]) if isinstance(returned, ast.Tuple) else fault.site
        yield Fix(
            f"Return None for {_counted(missing, 'more argument')} (check the order of the others)",
            (rewrites.after(last, ", None" * missing),),
        )


RULE = Rule(
    name="backward-fails",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(
        *_ERRORS.values(),
        "expected Variable or None",
        "You must implement either the backward or vjp method",
        "derivative for … is not implemented",
    ),
    fails_backward=True,
)
