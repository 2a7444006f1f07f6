"""The target does not fit the loss: in dtype, in shape, in range, or in the order of the arguments.

Cross-entropy takes scores `(N, C, …)` with the classes in dimension 1. Its target is either int64 indices
`(N, …)` from 0 to `C - 1`, or float probabilities of the scores' own shape. The BCE losses take a float
target of their input's shape. In all of them the prediction comes first. With the two swapped BCE still runs,
and minimises something else. With labels of exactly 0 and 1 its gradient is then infinite. A reverse term
is not reported: one whose input is a logarithm, or whose target another call takes first.

PyTorch raises "expected target dtype to be Long or Byte", "expected scalar type Long but found",
"Expected floating point type for target with class probabilities", "0D or 1D target tensor expected,
multi-target not supported", "only batches of spatial targets supported", "Expected target size",
"Expected input batch_size … to match target batch_size", "Target … is out of bounds",
"Found dtype … but expected" or "result type Float can't be cast to the desired output type".
Rarer are "size mismatch (got input: … target:", "For 1D input, 1D target must have size 1" and, for BCE,
"all elements of target should be between 0 and 1". Integer labels in the place of the scores give
"log_softmax_lastdim_kernel_impl not implemented for" or "nll_loss_out_frame not implemented for".

Wrong:

```python
F.cross_entropy(model(x), y.float()).backward()
```

Right:

```python
F.cross_entropy(model(x), y.long()).backward()
```

A float target of unknown shape gets no finding, since it may hold soft labels. `(N, 1)` against `(N,)` in BCE
is `loss-broadcast`.

Fixes: cast the target with `.long()` or `.float()`, squeeze its extra dimension, move the class dimension, or
swap the arguments. All are unsafe, since the analysis does not know what the numbers stand for.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics import mismatches
from gradsight.diagnostics.findings import Fix, Premise, Role
from gradsight.diagnostics.formulas import CLAMPS, Reader
from gradsight.diagnostics.phrases import named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import multiples, shapes
from gradsight.domain.events import LossCall
from gradsight.domain.mismatches import TargetMisfit, TargetMismatch
from gradsight.domain.tape import formula_of
from gradsight.domain.trace import Trace
from gradsight.fixes import casts, rewrites
from gradsight.libraries.torch.dtypes import FLOATS
from gradsight.libraries.torch.loss_targets import OF_CLASSES
from gradsight.rules import loss_broadcast
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name

_FACTORIES = frozenset("full tensor as_tensor from_numpy zeros ones randint".split())
_ACTIVATIONS = CLAMPS | {"softmax", "sigmoid"}
_EXPLAINED = (
    "expected target dtype to be Long or Byte",
    "expected scalar type Long but found",
    "Expected floating point type for target with class probabilities",
    "0D or 1D target tensor expected, multi-target not supported",
    "only batches of spatial targets supported",
    "Expected target size",
    "Expected input batch_size … to match target batch_size",
    "Target … is out of bounds",
    "Found dtype … but expected",
    "result type Float can't be cast to the desired output type",
    "size mismatch (got input: … target:",
    "For 1D input, 1D target must have size 1",
    "all elements of target should be between 0 and 1",
    "log_softmax_lastdim_kernel_impl not implemented for",
    "nll_loss_out_frame not implemented for",
)


@dataclass(frozen=True)
class WrongTarget(Fault):
    misfit: TargetMisfit
    others: tuple[Site, ...] = ()  # further losses that refuse the dtype of the same target


def detect(trace: Trace) -> Iterator[WrongTarget]:
    found = list(mismatches.verdicts(trace, TargetMismatch, lambda event: event.misfit.problem))
    has_shapes = any(event.misfit.problem == "shape" for event, _ in found)
    broadcast = {fault.site for fault in loss_broadcast.detect(trace)} if has_shapes else set()
    uses: dict[Site, dict[Site, None]] = {}
    for event, _ in found:
        if source := _factory(event.misfit):
            uses.setdefault(source, {})[event.at.site] = None
    for event, verdict in found:
        source = _factory(event.misfit)
        first, *others = uses[source] if source else [event.at.site]
        if first != event.at.site or (not event.misfit.error and _is_reverse_term(event)):
            continue
        if event.is_drawn:
            verdict = verdict.given(Premise.DATA, f"the label {event.misfit.label} is drawn")
        if event.misfit.problem != "shape" or event.at.site not in broadcast:
            yield WrongTarget(event.at.site, verdict, event.misfit, tuple(others))


def _is_reverse_term(event: TargetMismatch) -> bool:
    """Whether the prediction is meant to be the target, as in symmetric cross-entropy.

    The input is then a logarithm, which labels are not, or another call takes the prediction first.
    """
    reader = Reader(event.at.guard)
    calls = [
        (call.at.site, [reader.origin(formula_of(seen.tensor), _ACTIVATIONS) for seen in call.inputs[:2]])
        for call in event.at.entry.all(LossCall)
        if call.function == event.misfit.function and len(call.inputs) > 1
    ]
    return any(
        (given and given.operation == "log") or any(reader.are_same(target, first) for _, (first, _) in calls)
        for site, (given, target) in calls
        if site == event.at.site
    )


def _factory(misfit: TargetMisfit) -> Site | None:
    """The call that chose a wrong dtype, if the target comes straight from it."""
    made_at = misfit.target.made_at
    return (
        made_at if misfit.problem == "dtype" and made_at and callee_name(made_at.node) in _FACTORIES else None
    )


def _problem(misfit: TargetMisfit) -> str:
    scores, target = named(misfit.input.code, "the input"), named(misfit.target.code, "the target")
    loss, dtype = f"`{misfit.function}`", misfit.target.dtype
    left, right = multiples.render(misfit.input.shape), multiples.render(misfit.target.shape)
    both = f"{scores} has shape {left} and {target} has shape {right}"
    wanted = (
        "int64 class indices"
        if misfit.function in OF_CLASSES
        else f"a {misfit.input.dtype or 'float'} target"
    )
    last = multiples.describe(shapes.size_at(misfit.input.shape, 1))
    return {
        "dtype": f"{target} is {dtype}, but {loss} takes {wanted}.",
        "one-hot": f"{target} is {dtype}, but {loss} takes a target of the scores' shape as floats.",
        "spare axis": f"{both}, but {loss} takes class indices without an axis for the classes.",
        "class axis": f"{both}, but {loss} takes the classes on the second axis, not on the last.",
        "batch": f"{both}, so they differ in the size of the batch.",
        "shape": f"{both}, which {loss} cannot pair up.",
        "range": f"{target} can hold the label {misfit.label}, but "
        + ("classes count from 0." if misfit.label < 0 else f"{scores} has {last} classes, counted from 0."),
        "swapped": f"{target} is the prediction and {scores} is not, but {loss} takes the prediction first.",
    }[misfit.problem]


def render(fault: WrongTarget) -> Wording:
    misfit = fault.misfit
    problem = _problem(misfit)
    if not misfit.error:
        problem += f" The loss is not symmetric, so another one is minimised{fault.verdict.when}."
    links = [Link(misfit.target.made_at, "the target is made here")]
    if misfit.problem == "swapped":
        links = [Link(misfit.target.made_at, "the prediction is made here")]
    elif misfit.problem not in ("dtype", "one-hot", "spare axis"):
        links.append(Link(misfit.input.made_at, "the input is made here"))
    links += (Link(site, "this loss gets it too", Role.USE) for site in fault.others)
    return Wording(problem, links, misfit.error)


def fixes(fault: WrongTarget) -> Iterator[Fix]:
    misfit = fault.misfit
    scores, target = misfit.input.code, misfit.target.code
    if fault.others and misfit.target.made_at:
        yield _cast(misfit, misfit.target.made_at)
    elif misfit.problem == "swapped" and scores and target:
        edits = rewrites.replace(scores, target.text), rewrites.replace(target, scores.text)
        yield Fix("Swap the arguments", edits)
    elif misfit.problem == "class axis" and scores:
        suffix = ".transpose(1, 2)" if shapes.rank(misfit.input.shape) == 3 else ".movedim(-1, 1)"
        yield rewrites.appending(f"Move the classes of {named(scores)} to the second axis", scores, suffix)
    elif misfit.problem == "spare axis" and target and shapes.size_at(misfit.input.shape, 1) != 1:
        suffix = ".squeeze(1)" + (".long()" if misfit.target.dtype not in ("", "int64") else "")
        yield rewrites.appending(f"Add `{suffix}` to {named(target)}", target, suffix)
    elif misfit.problem in ("dtype", "one-hot") and target:
        yield _cast(misfit, target)


def _cast(misfit: TargetMisfit, target: Site) -> Fix:
    if misfit.problem == "dtype" and misfit.function in OF_CLASSES:
        return casts.cast(
            target, "long", "that it holds whole numbers" if misfit.target.dtype in FLOATS else ""
        )
    return casts.cast(target, "double" if misfit.input.dtype == "float64" else "float")


RULE = Rule(
    name="wrong-loss-target",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=_EXPLAINED,
)
