"""A gradient is used that autograd never fills, so it is `None`.

A backward fills `.grad` only for leaves that required grad during the forward, and `zero_grad()` sets it back
to `None`. Using it then raises an error such as "'NoneType' object has no attribute …",
"'NoneType' object is not subscriptable", "unsupported operand type(s) for …",
"must be Tensor, not NoneType" or "expected Tensor as element … but got NoneType". For a computed
tensor, PyTorch first warns: "The .grad attribute of a Tensor that is not a leaf Tensor is being accessed".

`autograd.grad` needs the very tensor that the forward used. For a slice or a copy made afterwards, it
says that the tensor "appears to not have been used in the graph". An input needs `requires_grad_()` before
the forward, or you get "One of the differentiated Tensors does not require grad",
"can't retain_grad on Tensor that has requires_grad=False" or
"cannot register a hook on a tensor that doesn't require gradient".

Wrong:

```python
hidden = model(x)
F.cross_entropy(hidden, y).backward()
print(hidden.grad.norm())
```

Right:

```python
hidden = model(x)
hidden.retain_grad()
F.cross_entropy(hidden, y).backward()
print(hidden.grad.norm())
```

A `None` that is only stored or printed is a warning. A use inside `if x.grad is not None` is not reported.

Fixes: `retain_grad()`, making the tensor a leaf with `.detach().requires_grad_()`, updating it under
`no_grad`, moving the read, or slicing the result of `autograd.grad`. Each guesses which gradient was meant,
so all are unsafe.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.certainty import judge
from gradsight.diagnostics.empty_gradients import Absence, Gradients, Reason, input_of
from gradsight.diagnostics.findings import Fix, Premise, Role
from gradsight.diagnostics.frames import beside
from gradsight.diagnostics.none_uses import NoneUse, use_of
from gradsight.diagnostics.phrases import cited, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain.gradient_events import EmptyGradientRead, UnreachedInput
from gradsight.domain.trace import Trace
from gradsight.fixes import leaves
from gradsight.syntax.files import Site

UNUSED = "not have been used in the graph"
NOT_REQUIRED = "does not require grad"


@dataclass(frozen=True)
class MissingGradient(Fault):
    """The site is the read of `.grad`, or the call of `autograd.grad`."""

    reason: Reason
    tensor: Site | None  # the code for the tensor
    cause: Site | None  # where it was computed, made or cleared
    error: str = ""  # empty where the None is only stored
    use: Site | None = None
    backward: Site | None = None  # the backward, or the call in the read's function that leads to it
    is_derivative: bool = False  # the tensor is an input of `autograd.grad`
    is_input: bool = False  # the tensor is no activation, so it may be meant as a leaf
    reordered: tuple[Site, Site] | None = None  # two statements, of which the first belongs after the second


def detect(trace: Trace) -> Iterator[MissingGradient]:
    for entry in trace.entries:
        gradients, causes = Gradients(trace, entry), set[object]()
        for event in entry.events:
            if isinstance(event, EmptyGradientRead):
                fault = _of_read(trace, gradients, event)
            elif isinstance(event, UnreachedInput):
                fault = _of_input(trace, gradients, event)
            else:
                continue
            if fault is not None and causes.isdisjoint(keys := (fault.cause or fault.site, fault.site)):
                causes.update(keys)
                yield fault
                if fault.error and fault.verdict.is_certain:
                    break  # the program ends here


def _of_read(trace: Trace, gradients: Gradients, event: EmptyGradientRead) -> MissingGradient | None:
    at, node = event.at, event.at.site.node
    if not isinstance(node, ast.Attribute) or (use := use_of(at.site, at.callers)) is None:
        return None
    absence = gradients.of_read(event)
    if absence is None or (verdict := judge(trace, absence.runs, at.context)) is None:
        return None
    if not use.error and _may_be_meant(gradients, event, absence, use):
        return None
    if absence.needs_device:
        verdict = verdict.given(Premise.BRANCH, "the device is not the CPU")
    other = absence.backward
    return MissingGradient(
        at.site,
        verdict,
        absence.reason,
        at.site.at(node.value),
        absence.cause,
        use.error,
        use.site,
        beside(other.at, at) if other else None,
        is_input=absence.is_input,
        reordered=_reordered(absence, event),
    )


def _may_be_meant(gradients: Gradients, read: EmptyGradientRead, absence: Absence, use: NoneUse) -> bool:
    """Whether a None that raises nothing may be expected, as in code that loops over all the weights."""
    if absence.reason is Reason.CLEARED or (absence.reason is Reason.EARLY and absence.backward is not None):
        # A tutorial prints a gradient before and after a backward or a `zero_grad()`, to show the change.
        return use.is_handed_on or gradients.is_shown_later(read)
    return absence.reason is Reason.EARLY or read.value.tensor.is_parameter


def _reordered(absence: Absence, read: EmptyGradientRead) -> tuple[Site, Site] | None:
    if absence.clear is not None:
        return beside(absence.clear.at, read.at), beside(read.at, absence.clear.at)
    if absence.reason is Reason.EARLY and absence.backward is not None:
        return beside(read.at, absence.backward.at), beside(absence.backward.at, read.at)
    return None


def _of_input(trace: Trace, gradients: Gradients, event: UnreachedInput) -> MissingGradient | None:
    absence = gradients.of_input(event)
    if absence is None or (verdict := judge(trace, absence.runs, event.at.context)) is None:
        return None
    error = NOT_REQUIRED if absence.reason is Reason.NOT_REQUIRED else UNUSED
    tensor = input_of(event)
    return MissingGradient(
        event.at.site, verdict, absence.reason, tensor, absence.cause, error, None, event.at.site, True
    )


def _why(fault: MissingGradient) -> tuple[str, str]:
    """The reason, and the label of its place."""
    tensor, cause = named(fault.tensor, "the tensor"), fault.cause
    where = cited(cause, fault.site) if cause else "an operation"
    if fault.reason is Reason.NON_LEAF:
        return (
            f"{tensor} is computed by {where}, and a backward fills only the `.grad` of leaves",
            "this is no leaf",
        )
    if fault.reason is Reason.NOT_REQUIRED:
        return f"{tensor} does not require grad", "from here on it does not require grad"
    if fault.reason is Reason.LATE:
        return f"{where} comes after the forward, which has recorded nothing for {tensor}", "this is too late"
    if fault.reason is Reason.CLEARED:
        return f"{where} has cleared it, and no backward has run since", "this sets it to None"
    if fault.reason is Reason.COPY:
        origin = "it" if cause == fault.tensor else where
        return (
            f"{origin} is a new tensor, and the forward used the one that it is made from",
            "this is a new tensor",
        )
    if fault.reason is Reason.UNUSED:
        return "the outputs are not computed from it, or only through a cut", "it is made here"
    return "no `backward()` has run yet", ""


def render(fault: MissingGradient) -> Wording:
    why, label = _why(fault)
    links = [Link(fault.cause, label), Link(fault.use, "the None is used here", Role.USE)]
    if fault.is_derivative:
        return Wording(
            f"there is no gradient for {named(fault.tensor, 'an input')}: {why}.", links, fault.error
        )
    when = "" if fault.error else fault.verdict.when
    return Wording(f"{fault.site.quoted(40)} is `None`{when}: {why}.", links, fault.error, "Python")


def fixes(fault: MissingGradient) -> Iterator[Fix | None]:
    tensor, cause, reason = fault.tensor, fault.cause, fault.reason
    if tensor is None:
        return
    if reason is Reason.NON_LEAF and cause is not None:
        if fault.is_input:
            yield leaves.updated_in_place(cause)
        if fault.backward is not None:
            kept, cut = leaves.retained(tensor, cause, fault.backward), leaves.made_leaf(cause)
            cures = [kept, cut] if fault.is_input else [kept]
            yield from reversed(cures) if leaves.hides_its_leaf(cause) else cures
    elif reason in (Reason.NOT_REQUIRED, Reason.LATE) and fault.backward is not None:
        yield leaves.required_in_time(tensor, fault.backward)
    elif reason is Reason.COPY:
        yield leaves.sliced_afterwards(fault.site, tensor)
    elif reason in (Reason.EARLY, Reason.CLEARED):
        yield leaves.cleared_to_none(fault.site) or (fault.reordered and leaves.moved(*fault.reordered))


RULE = Rule(
    name="grad-is-none",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(
        "'NoneType' object has no attribute …",
        "'NoneType' object is not subscriptable",
        "unsupported operand type(s) for …",
        "must be Tensor, not NoneType",
        "expected Tensor as element … but got NoneType",
        "The .grad attribute of a Tensor that is not a leaf Tensor is being accessed",
        "appears to not have been used in the graph",
        "One of the differentiated Tensors does not require grad",
        "can't retain_grad on Tensor that has requires_grad=False",
        "cannot register a hook on a tensor that doesn't require gradient",
    ),
)
