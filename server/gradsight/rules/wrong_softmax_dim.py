"""A softmax runs over a dimension of size 1, or one that does not hold the classes.

Over one value a softmax is always 1 and passes no gradient, and cross-entropy on one logit is always 0. That
is reported if the 1 is a literal, as in `nn.Linear(width, 1)`. If it comes from an argument or a config, such
as `num_classes=1`, it may be meant, and is reported only if it leaves the loss with nothing to train.

Any other `dim` is reported only if a later loss, `gather`, `Categorical` or `multinomial` expects the classes
in a different one. Without `dim`, PyTorch picks dimension 0 of a 3-D tensor, and warns "Implicit dimension
choice for … has been deprecated". A square similarity matrix may use either dimension, and so may scores that
are normalised along both.

Wrong:

```python
F.nll_loss(F.log_softmax(model(x), dim=0), y).backward()
```

Right:

```python
F.nll_loss(F.log_softmax(model(x), dim=-1), y).backward()
```

Fixes: the right `dim`, a sigmoid for one logit, or binary cross-entropy with logits. All are unsafe, since
each changes what is trained.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

from gradsight.diagnostics import axes, class_axes
from gradsight.diagnostics.backwards import real_backwards
from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.class_axes import Mismatch
from gradsight.diagnostics.findings import Fix, Premise, Role
from gradsight.diagnostics.formulas import Reader, differentiated, readings, users, whole_number
from gradsight.diagnostics.phrases import cited, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import multiples, shapes
from gradsight.domain.events import Backward, LossCall
from gradsight.domain.formulas import Formula
from gradsight.domain.guards import Guard
from gradsight.domain.shapes import Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.tape import formula_of
from gradsight.domain.tensors import Node
from gradsight.domain.trace import Entry, Moment, Trace
from gradsight.domain.value_events import SoftmaxOfOne
from gradsight.fixes import softmaxes
from gradsight.fixes.softmaxes import Softmax
from gradsight.syntax.files import Site

WARNING = "Implicit dimension choice for … has been deprecated"
MAX_FOLLOWERS = 8  # operations after a softmax that are searched for a weighted sum


@dataclass(frozen=True)
class OtherAxis(Fault):
    softmaxes: tuple[Softmax, ...]  # this one, and that of the target if it has the same mistake
    shape: Shape
    axis: int | None  # None if there is no `dim`, and the rank is unknown
    classes: int  # the axis that `use` treats as the classes
    use: Site


@dataclass(frozen=True)
class SingleValue(Fault):
    softmax: Softmax
    shape: Shape
    is_logarithm: bool
    made_at: Site | None  # where the size is written
    pooled: int | None  # if the result is used as attention weights: the axis that is summed


@dataclass(frozen=True)
class SingleLogit(Fault):
    shape: Shape
    made_at: Site | None
    chosen_at: Site  # where the loss function or module is named
    calls: tuple[Site, ...]  # all calls of it


WrongAxis = OtherAxis | SingleValue | SingleLogit


def detect(trace: Trace) -> Iterator[WrongAxis]:
    singles = list(_single_values(trace))
    yield from singles
    yield from _single_logits(trace)
    tally = Tally[tuple[Mismatch, Site]](trace)
    for entry in trace.entries:
        for at, runs, found in class_axes.mismatches(entry):
            tally.add(at, runs, (found, at.site))
    reported = {fault.site for fault in singles}
    for (found, use), verdict in tally.verdicts():
        fault = _other_axis(found, use, verdict)
        if fault.site not in reported and not any(
            fault.site in class_axes.two_way_softmaxes(entry) for entry in trace.entries
        ):
            reported.update(softmax.site for softmax in fault.softmaxes)
            yield fault


def _other_axis(found: Mismatch, use: Site, verdict: Verdict) -> OtherAxis:
    formula, classes = found.classes
    written = tuple(dict.fromkeys(Softmax.of(each) for each in (formula, found.twin) if each))
    # Prefer `dim=-1`, which is right for an unbatched sample too.
    classes = -1 if axes.order(formula.shape, classes, -1) == 0 else classes
    return OtherAxis(
        written[0].site, verdict, written, formula.shape, axes.softmax_axis(formula), classes, use
    )


def _ones(at: Moment, runs: Guard, scores: object, axis: int) -> list[tuple[Guard, Site]]:
    return list(readings(runs, partial(axes.written_as_one, tensor=scores, index=axis, use=at.site)))


def _trains_nothing(entry: Entry, dead: Collection[Node | None]) -> bool:
    """Whether some backward reaches leaves only through the nodes `dead`."""
    for backward in real_backwards(entry):
        if any(node in backward.reached for node in dead):
            found = [root.value.node for root in backward.roots if root.value.node not in dead]
            seen = {*found, *dead}
            for node in found:
                if node is None or not node.edges:
                    break
                found += (new := {parent for _, parent in node.edges} - seen)
                seen |= new
            else:
                return True
    return False


def _has_samples(shape: Shape, axis: int) -> bool:
    """Whether the axis of size 1 cannot be explained by a batch of one."""
    return axes.order(shape, axis, 0) != 0 and not shapes.is_single(shape) and shape[:1] != (1,)


def _of_one_output(call: LossCall) -> SoftmaxOfOne | None:
    """A softmax with `dim=1` on `(N, …, 1)` that goes straight into a loss. Axis 1 is then hardly time."""
    is_binary = call.function == "binary_cross_entropy"
    if not is_binary and call.function not in ("cross_entropy", "nll_loss"):
        return None
    reader, given = Reader(call.at.guard), call.inputs[0]
    softmax = (reader.origin if is_binary else reader.tensor)(formula_of(given.tensor))
    if softmax is None or softmax.operation not in axes.SOFTMAXES or axes.class_axis(softmax.shape) != -1:
        return None
    if _has_third_axis(call, softmax.shape):
        return None
    at = call.at._replace(site=softmax.site, guard=reader.runs)
    return SoftmaxOfOne(at, softmax, -1, given.node) if softmax.get(1, "dim", "axis") in (1, None) else None


def _has_third_axis(call: LossCall, scores: Shape) -> bool:
    """Whether the target shows that scores of unknown rank have more than two axes, as in `(N, T, 1)`."""
    given, target = call.inputs[0], call.inputs[-1]
    has_class_axis = call.function != "binary_cross_entropy" and target.tensor.dtype == "int"
    is_squeezed = formula_of(given.tensor).operation == "squeeze"
    return shapes.rank(scores) is None and shapes.least_rank(target.shape) + has_class_axis + is_squeezed > 2


def _grows(event: SoftmaxOfOne) -> bool:
    """Whether the axis starts at size 1 and is longer on a later pass, like the keys of a decoder."""
    softmaxes = (formula for _, _, formula, _ in differentiated(event.at.entry, axes.SOFTMAXES))
    return any(
        each.site == event.at.site and shapes.size_at(each.shape, event.axis) != 1 for each in softmaxes
    )


def _single_values(trace: Trace) -> Iterator[SingleValue]:
    tally = Tally[tuple[SoftmaxOfOne, Site | None]](trace)
    for entry in trace.entries:
        events = [*entry.all(SoftmaxOfOne), *filter(None, map(_of_one_output, entry.all(LossCall)))]
        for event in events:
            ones = _ones(event.at, event.at.guard, event.result.get(0, "input"), event.axis)
            for runs, written in ones:
                if written.scope is not event.at.site.scope or not _grows(event):
                    tally.add(event.at, runs, (event, written))
            if not ones and event.node and _has_samples(event.result.shape, event.axis):
                if _trains_nothing(
                    entry, {each.node for each in events if each.at.site == event.at.site} - {None}
                ):
                    tally.add(event.at, event.at.guard, (event, None))
    for (event, made_at), verdict in filter(_holds_as_it_is, tally.verdicts()):
        softmax, result = Softmax.of(event.result), event.result
        if axes.softmax_axis(result) != event.axis:
            verdict = verdict.given(Premise.DATA, "that has two axes")
        is_logarithm = result.operation == "log_softmax"
        yield SingleValue(softmax.site, verdict, softmax, result.shape, is_logarithm, made_at, _pooled(event))


def _pooled(event: SoftmaxOfOne) -> int | None:
    """If the softmax gives attention weights, as in `(weights * x).sum(1)`: the axis that is summed."""
    shape, node = event.result.shape, event.node
    backward = next((each for each in event.at.entry.all(Backward) if node in each.reached), None)
    if backward is None or node is None or axes.order(shape, event.axis, -1) != 0:
        return None
    following, found = users(backward), [(node, False)]
    for each, has_weighed in found:
        formula = each.formula
        name = formula.operation if formula else ""
        if formula and name in ("matmul", "mm", "bmm"):
            return -2
        if formula and name in ("sum", "mean") and has_weighed:
            axis = whole_number(formula.get(1, "dim", "axis"))
            return axis if axis is not None and axes.order(shape, axis, -1) != 0 else None
        if len(found) < MAX_FOLLOWERS:
            found += ((user, has_weighed or name == "mul") for user in following.get(each, ()))
    return None


def _single_logits(trace: Trace) -> Iterator[SingleLogit]:
    tally = Tally[tuple[LossCall, Site | None]](trace)
    for entry in trace.entries:
        calls = {call.at.site: call for call in entry.all(LossCall) if call.function == "cross_entropy"}
        losses = list(differentiated(entry, ["cross_entropy"])) if calls else []
        for _, _, formula, reached in losses:
            call, logits = calls.get(formula.site), _logits(Reader(reached), formula)
            if call is None or logits is None or _has_third_axis(call, logits.shape):
                continue
            axis = axes.class_axis(logits.shape)
            ones = _ones(call.at, reached, logits, axis)
            for runs, written in ones:
                tally.add(call.at, runs, (call, written))
            dead = {node for _, node, other, _ in losses if other.site == formula.site}
            if not ones and _has_samples(logits.shape, axis) and _trains_nothing(entry, dead):
                tally.add(call.at, reached, (call, None))
    for (call, made_at), verdict in filter(_holds_as_it_is, tally.verdicts()):
        same = (each for each in trace.all(LossCall) if each.chosen_at == call.chosen_at)
        sites = tuple(dict.fromkeys(each.at.site for each in same))
        yield SingleLogit(call.at.site, verdict, call.inputs[0].shape, made_at, call.chosen_at, sites)


def _holds_as_it_is(found: tuple[object, Verdict]) -> bool:
    """Whether the fault needs no particular branch. An option for one output may go with another loss."""
    return all(condition.premise is not Premise.BRANCH for condition in found[1].conditions)


def _logits(reader: Reader, loss: Formula) -> Formula | None:
    """The loss's input, if it has one logit per sample. None after a softmax, which is reported instead."""
    logits, labels = loss.get(0), loss.get(1)
    if not isinstance(logits, Formula) or not isinstance(labels, Formula):
        return None
    if shapes.rank(logits.shape) == 1:
        # After a squeeze, torch takes the samples for classes. That is right in a ranking loss, so report it
        # only if the labels are a loader's batch.
        column = reader.origin(logits)
        is_column = column is not None and column.shape == (*logits.shape, 1)
        if column is None or not is_column or labels.dtype != "float" or not _is_batch(reader.origin(labels)):
            return None
        logits = column
    axis = axes.class_axis(logits.shape)
    size = shapes.size_at(logits.shape, axis)
    # A target of shape `(N, 1)` shows that an option for the width is meant to keep its default of 1.
    is_column = shapes.rank(labels.shape) == shapes.rank(logits.shape) == 2 and labels.shape[1] == 1
    is_single = len(logits.shape) > 1 and (size == 1 or (is_column and multiples.default_of(size) == 1))
    return logits if is_single and axes.in_softmax(reader, logits, axis) is None else None


def _is_batch(labels: Formula | None) -> bool:
    """Whether the labels are a `DataLoader`'s batch, which the analysis models as a stack of one sample."""
    if labels is None or not labels.shape:
        return False
    is_loaded = not labels.operation and isinstance(labels.shape[0], Symbol) and labels.shape[0].is_batch_size
    return is_loaded or (labels.operation == "stack" and isinstance(labels.get(0), Formula))


def render(fault: WrongAxis) -> Wording:
    shape, when = shapes.render(fault.shape), fault.verdict.when
    if isinstance(fault, OtherAxis):
        axis = "the first or second axis" if fault.axis is None else f"axis {fault.axis}"
        lead = "Without `dim`, " if fault.softmaxes[0].is_implicit else ""
        classes = "the last axis" if fault.classes == -1 else f"axis {fault.classes}"
        problem = (
            f"{lead}{named(fault.site)} normalises {axis} of {shape}{when}, "
            f"but {cited(fault.use, fault.site)} takes {classes} for the classes. "
            "Their probabilities do not add up to 1."
        )
        twins = (Link(twin.site, "the target has the same axis") for twin in fault.softmaxes[1:])
        return Wording(problem, [Link(fault.use, "this takes another axis", Role.USE), *twins])
    links = [Link(fault.made_at, "the size of 1 comes from here")]
    if isinstance(fault, SingleValue):
        problem = (
            f"{named(fault.site)} normalises an axis of size 1 in {shape}{when}, "
            f"so its result is always {0 if fault.is_logarithm else 1} and no gradient passes it."
        )
        return Wording(problem, links)
    consequence = (
        "It takes the samples of the batch for the classes."
        if shapes.rank(fault.shape) == 1
        else "With a single class the loss is always 0, and any other label is out of range."
    )
    return Wording(f"Cross-entropy gets one logit for each sample, shape {shape}{when}. {consequence}", links)


def fixes(fault: WrongAxis) -> Iterator[Fix | None]:
    if isinstance(fault, OtherAxis):
        yield softmaxes.over_axis(fault.softmaxes, fault.classes)
    elif isinstance(fault, SingleLogit):
        yield softmaxes.as_binary_loss(fault.chosen_at, fault.calls)
    elif fault.pooled is not None:
        yield softmaxes.over_axis([fault.softmax], fault.pooled)
    else:
        yield softmaxes.as_sigmoid(fault.softmax)


RULE = Rule(
    name="wrong-softmax-dim",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(WARNING,),
)
