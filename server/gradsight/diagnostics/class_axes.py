"""The uses of a tensor that say which of its axes holds the classes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import permutations
from typing import NamedTuple

from gradsight.diagnostics import axes
from gradsight.diagnostics.axes import Axis
from gradsight.diagnostics.formulas import (
    COPIES,
    MATRIX_PRODUCTS,
    PRODUCTS,
    QUOTIENTS,
    Reader,
    differentiated,
    readings,
    users,
    whole_number,
)
from gradsight.domain import shapes
from gradsight.domain.events import Backward, LossCall
from gradsight.domain.formulas import Formula, Given
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.tape import formula_of
from gradsight.domain.tensors import Node
from gradsight.domain.trace import Entry, Moment
from gradsight.domain.value_events import ClassesChosen
from gradsight.libraries.torch.sizes import is_width
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name

MAX_FOLLOWERS = 12  # operations after a picked probability that are searched for its logarithm
MAX_PRODUCTS = 4  # chained matrix products that are followed back
_CLASS_AXES = {"nll_loss": 1, "cross_entropy": 1, "ctc_loss": -1, "kl_div": -1}
_PICKS = frozenset({"gather", "take_along_dim", "index"})
_SIMILARITIES = MATRIX_PRODUCTS | {"einsum", "cosine_similarity", "cdist", "sum", "norm"}


class Mismatch(NamedTuple):
    classes: Axis  # in the result of the softmax
    twin: Formula | None = None  # the softmax of the target, over the same axis


def mismatches(entry: Entry) -> Iterator[tuple[Moment, Guard, Mismatch]]:
    """Each use that treats one axis as the classes, though the softmax normalised another."""
    for call in entry.all(LossCall):
        if call.function in _CLASS_AXES and len(call.inputs) > 1:
            for runs, found in readings(call.at.guard, partial(_in_loss, call=call)):
                yield call.at, runs, found
    for event in entry.all(ClassesChosen):
        for runs, found in readings(event.at.guard, partial(_in_choice, event=event)):
            yield event.at, runs, found
    for backward, node, formula, reached in differentiated(entry, _PICKS | MATRIX_PRODUCTS | {"sum"}):
        match = _in_pick if formula.operation in _PICKS else _in_sum
        for runs, found in readings(reached, partial(match, formula=formula)):
            is_likelihood = found.classes.tensor.operation == "log_softmax" or match is _in_sum
            if is_likelihood or _is_taken_as_likelihood(backward, node):
                yield backward.at._replace(site=formula.site), runs, found


def two_way_softmaxes(entry: Entry) -> set[Site]:
    """The softmaxes of scores that are trained along two axes, as in matching. Both axes are then meant."""
    found: dict[Formula | None, list[Formula]] = {}
    for _, _, softmax, runs in differentiated(entry, axes.SOFTMAXES):
        found.setdefault(_scores_of(Reader(runs), softmax), []).append(softmax)
    return {
        one.site
        for group in found.values()
        for one, other in permutations(group, 2)
        if (first := axes.softmax_axis(one)) is not None and (second := axes.softmax_axis(other)) is not None
        if axes.order(one.shape, first, second)
    }


def _scores_of(reader: Reader, softmax: Formula) -> Formula | None:
    """The scores before any temperature, and before earlier rounds of normalising, as in Sinkhorn's."""
    passed = COPIES | axes.SOFTMAXES
    return reader.behind(
        softmax, lambda each: reader.first(each) if each.operation in passed else reader.scaled(each)
    )


def _other_axis(reader: Reader, tensor: object, index: int, labels: Formula | None = None) -> Axis | None:
    classes = axes.in_softmax(reader, tensor, index)
    if classes is None or classes.size == 1:
        return None
    softmax = classes.tensor
    normalised = axes.softmax_axis(softmax)
    if normalised is None and axes.is_implicit(softmax):
        normalised = 1  # without `dim`, torch picks axis 0 or 1, so only later axes are surely wrong
        if axes.order(softmax.shape, normalised, classes.position) != -1:
            return None
    if normalised is None or axes.order(softmax.shape, normalised, classes.position) in (0, None):
        return None
    return None if _may_match_pairs(reader, classes, Axis(softmax, normalised), labels) else classes


def _may_match_pairs(reader: Reader, classes: Axis, normalised: Axis, labels: Formula | None) -> bool:
    """Whether the scores may be a square similarity matrix, where a softmax over either axis is right."""
    sizes = classes.size, normalised.size
    if all(isinstance(size, int) for size in sizes) and sizes[0] != sizes[1]:
        return False
    origin = axes.start(reader, classes.tensor.get(0, "input"), classes.position)
    if origin is None or origin.tensor.operation in _SIMILARITIES:
        return origin is None or not _are_features(reader, origin)
    is_known = (isinstance(sizes[0], int) or is_width(sizes[0])) and sizes[0] != sizes[1]
    has_three_axes = classes.position > 1 or shapes.least_rank(classes.tensor.shape) > 2
    if is_known or has_three_axes or origin.tensor.operation in axes.LAYERS:
        return False
    source = reader.origin(labels)
    return source is None or source.grad is not FALSE or _counts(reader, source)


def _are_features(reader: Reader, axis: Axis | None) -> bool:
    """Whether the last axis of a matrix product comes from a weight, and so holds features, not samples."""
    for _ in range(MAX_PRODUCTS):
        if axis is None or axis.tensor.operation == "parameter":
            return axis is not None
        is_last = axes.order(axis.tensor.shape, axis.position, -1) == 0
        if not is_last or axis.tensor.operation not in MATRIX_PRODUCTS:
            return is_last and axis.tensor.operation == "linear"
        axis = axes.start(reader, reader.second(axis.tensor), -1)
    return False


def _counts(reader: Reader, argument: object) -> bool:
    """Whether it is `arange(n)` or `range(n)`."""
    if isinstance(argument, tuple):
        return len(argument) > 1 and argument == tuple(range(len(argument)))
    source = reader.origin(argument)
    return argument is Given.COUNTING or (source is not None and callee_name(source.site.node) == "arange")


def _in_loss(reader: Reader, call: LossCall) -> Mismatch | None:
    given, target = (formula_of(seen.tensor) for seen in call.inputs[:2])
    # Passing probabilities to these losses is a different mistake, whose fix may remove the softmax.
    if shapes.rank(given.shape) == 1 or not _may_run(call) or (call.domains[0] or ("",))[0] == "softmax":
        return None
    if call.function == "kl_div":
        return _in_divergence(reader, given, target, call.reduction)
    classes = _other_axis(reader, given, _CLASS_AXES[call.function], target)
    return classes and Mismatch(classes)


def _in_divergence(reader: Reader, given: Formula, target: Formula, reduction: str) -> Mismatch | None:
    """`kl_div` names no class axis, but both sides must share one, and `batchmean` divides by axis 0."""
    over_samples, over_last = [], []
    for side in (given, target):
        first, last = (axes.in_softmax(reader, side, index) for index in (0, -1))
        if last is not None and (normalised := axes.softmax_axis(last.tensor)) is not None:
            if axes.order(last.tensor.shape, normalised, last.position) == 0:
                over_last.append(last)
            elif first and normalised == first.position == 0 and _other_axis(reader, side, -1):
                over_samples.append(last)
    if over_samples and (over_last or reduction == "batchmean"):
        return Mismatch(over_samples[0], over_samples[1].tensor if over_samples[1:] else None)
    return None


def _may_run(call: LossCall) -> bool:
    """False if the softmax over the last axis may be right, and the loss was given the wrong layout."""
    given, target = (seen.shape for seen in call.inputs[:2])
    if _CLASS_AXES[call.function] != 1 or axes.least_rank(given) < 3:
        return True
    softmax = call.domains[0]
    if softmax is None or softmax.axis != -1:
        return True
    origin = axes.start(Reader(call.at.guard), formula_of(call.inputs[0].tensor), 1)
    scores = origin and axes.start(Reader(call.at.guard), origin.tensor.get(0, "input"), origin.position)
    has_channels = (
        scores is not None and scores.tensor.operation in axes.LAYERS - {"linear"} and scores.position == 1
    )
    return has_channels or (target == (given[0], *given[2:]) and target != given[:-1])


def _in_choice(reader: Reader, event: ClassesChosen) -> Mismatch | None:
    classes = _other_axis(reader, event.weights, -1)
    return classes and Mismatch(classes)


def _in_pick(reader: Reader, formula: Formula) -> Mismatch | None:
    """For picking one class per sample, as in `p[arange(n), y]`. Picking whole rows proves nothing."""
    source = reader.first(formula)
    if source is None:
        return None
    if formula.operation == "index":
        rows, labels = formula.get(1), reader.tensor(formula.get(2))
        is_pick = (
            len(formula.arguments) == 3 and labels is not None and shapes.rank(source.shape) in (2, None)
        )
        if not is_pick or shapes.least_rank(source.shape) > 2 or not _counts(reader, rows):
            return None
        classes = _other_axis(reader, source, 1, labels)
        return classes and Mismatch(classes)
    is_gather = formula.operation == "gather"
    index = whole_number(formula.get(1 if is_gather else 2, "dim"))
    labels = reader.tensor(formula.get(2 if is_gather else 1, "index", "indices"))
    if index is None or labels is None or shapes.is_many(shapes.size_at(labels.shape, index)):
        return None
    classes = _other_axis(reader, source, index, labels)
    if classes is None:
        return None
    is_last = axes.order(source.shape, index, -1) == 0
    is_map = index == 1 and shapes.least_rank(source.shape) > 3 and labels.operation == "unsqueeze"
    return Mismatch(classes) if is_last or is_map or _is_over_first(classes) else None


def _is_over_first(classes: Axis) -> bool:
    return axes.softmax_axis(classes.tensor) == 0


def _in_sum(reader: Reader, formula: Formula) -> Mismatch | None:
    """For `(target * log_probabilities).sum(1)`, or a sum weighted by a softmax that was given no `dim`."""
    factors, index = [reader.first(formula)], -1 if formula.operation != "sum" else None
    if formula.operation == "sum":
        index = whole_number(formula.get(1, "dim", "axis"))
        product = reader.behind(
            formula.get(0, "input"), lambda each: reader.first(each) if each.operation == "neg" else None
        )
        is_product = product is not None and product.operation in PRODUCTS
        factors = [*reader.operands(product)] if product and is_product else []
        if product is None or len(factors) != 2:
            return None
        factors = [each for each in factors if each and shapes.rank(each.shape) == shapes.rank(product.shape)]
    for factor in factors if index is not None else ():
        classes = _other_axis(reader, factor, index or 0)
        if classes is not None and _is_over_first(classes):
            is_loss = classes.tensor.operation == "log_softmax" and formula.operation == "sum"
            if is_loss or axes.is_implicit(classes.tensor):
                return Mismatch(classes)
    return None


def _is_taken_as_likelihood(backward: Backward, pick: Node) -> bool:
    """Whether the picked value goes into a logarithm or a ratio. If not, it may be an attention weight."""
    following, found = users(backward), [pick]
    for node in found:
        name = node.formula.operation if node.formula else ""
        if name == "log" or name in QUOTIENTS:
            return True
        if name not in ("sum", "mean", *MATRIX_PRODUCTS) and len(found) < MAX_FOLLOWERS:
            found += following.get(node, ())
    operand = pick.formula and pick.formula.get(0, "input")
    return isinstance(operand, Formula) and operand.operation == "log"
