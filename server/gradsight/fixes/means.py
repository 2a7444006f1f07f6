"""Where and how to reduce a loss of many values that a backward is called on."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsight.diagnostics import losses
from gradsight.diagnostics.assignments import sole_value
from gradsight.diagnostics.backwards import real_backwards
from gradsight.diagnostics.findings import Fix
from gradsight.domain import shapes
from gradsight.domain.events import Backward, Bind, Read
from gradsight.domain.tensors import Tensor
from gradsight.fixes import divisors, reads, reductions, rewrites
from gradsight.fixes.divisors import Divisor
from gradsight.fixes.loss_uses import Uses, code_within
from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, assigned, assigned_value, is_same_expression, statement_of

MAX_CHAIN = 8
MAX_PLACES = 3
_OVER_GPUS = {
    "mean": "Average over the GPUs with `.mean()`: the same scale as one GPU's mean",
    "sum": "Add up the GPUs with `.sum()`: the same scale as one GPU's sum",
}
_OVER_SAMPLES = {
    "mean": "Average with `.mean()`: the gradient does not grow with the batch",
    "sum": "Add up with `.sum()`: the gradient grows with the batch",
}


class Place(NamedTuple):
    code: Site  # the expression to reduce, or a variable to reduce on a new line
    others: tuple[Site, ...] = ()  # reads that need one number, and that reducing here does not mend
    is_target: bool = False

    def edits(self, suffix: str, for_others: str = "") -> rewrites.Edits:
        if self.is_target:
            own = rewrites.line_after(statement_of(self.code), f"{self.code.text} = {self.code.text}{suffix}")
        else:
            own = rewrites.reduced_with(self.code, suffix)
        others = (edit for code in self.others for edit in rewrites.suffixed(code, for_others or suffix))
        return own and (*own, *others)


@dataclass(frozen=True)
class Plan:
    places: list[Place] = field(default_factory=list)  # where a plain mean can go, the best first
    criterion: Site | None = None  # where `reduction=` may be changed, since nothing needs the elements
    divisor: Divisor | None = None
    counted_at: list[tuple[Place, str]] = field(default_factory=list)  # each with the code to divide by
    by_term: list[tuple[Site, str]] = field(default_factory=list)  # the same for each term; "" for a mean
    is_padded: bool = False  # a plain mean would count elements that are masked or ignored
    class_axis: int | None = None  # of an unreduced KL divergence

    @classmethod
    def without_trace(cls, loss: Site | None) -> Plan:
        return cls([Place(code) for code in (loss, *reductions.last_definition(loss))] if loss else [])


def plan(uses: Uses, backward: Backward, root: Tensor, loss: Site | None) -> Plan:
    """How to reduce `root`. `loss` is the code that gives it to the backward."""
    chain = _chain(root)
    failing = _reads_to_mend(uses, backward, chain)
    first = chain[-1]
    criterion = first.loss.chosen_at if first.loss and losses.is_fresh(first) else None
    counted = [(tensor, divisor) for tensor in chain if (divisor := divisors.of(tensor))]
    counted_at = [
        found for tensor, divisor in counted[::-1] for found in _counted_at(uses, tensor, divisor, failing)
    ]
    for tensor, divisor in counted:
        consumer = chain[chain.index(tensor) - 1].site
        if code := loss if tensor is root else code_within(consumer, [tensor]):
            counted_at += _dividing(Place(code, _unmended(failing, ())), divisor)
    return Plan(
        _places(uses, chain, loss, failing),
        criterion if criterion and uses.may_change(criterion) else None,
        counted[0][1] if counted else None,
        sorted(counted_at, key=lambda found: not found[1])[:MAX_PLACES],
        [] if counted else _by_term(uses, first, failing),
        any((d := divisors.of(source)) and d.is_likely for source in _elementwise(root)),
        _class_axis(first),
    )


def _reads_to_mend(uses: Uses, backward: Backward, chain: list[Tensor]) -> list[Read]:
    """The reads that fail for the same cause, apart from those that the fix of another backward covers."""
    entry, site = backward.at.entry, backward.at.site
    if not (reads := [read for read in uses.reads_like(chain[0]) if read.at.entry is entry]):
        return []
    events = (event for event in real_backwards(entry) if event.at.site != site)
    roots = (root.value for event in events for root in event.roots if root.gradient is None)
    others = {_chain(root.tensor)[-1] for root in roots if shapes.has_many(root.shape)} - {chain[-1]}
    return [read for read in reads if not losses.keeps_mean(read.value.tensor, others)]


def _places(uses: Uses, chain: list[Tensor], loss: Site | None, failing: list[Read]) -> list[Place]:
    """Where to reduce, the best first. An assignment is better than the backward if it also fixes a read."""
    found = [each for tensor in chain for each in _assignments(uses, tensor)]
    mended = {
        place: sum(losses.keeps_mean(read.value.tensor, family) for read in failing) + uses.is_logged(family)
        for place, family in found
    }
    found.sort(key=lambda each: -mended[each[0]])
    assignments = [
        place._replace(others=tuple(c for c in _unmended(failing, family) if not _gets_only(c, place.code)))
        for place, family in found
    ]
    at_backward = [Place(loss, _unmended(failing, ()))] if loss else []
    if any(mended.values()):
        return [*assignments[:MAX_PLACES], *at_backward]
    return [*at_backward, *assignments[:1]]


def _gets_only(variable: Site, value: Site) -> bool:
    """Whether the statement of `value` is the only one that assigns to `variable`."""
    if not isinstance(variable.node, ast.Name) or variable.scope is not value.scope:
        return False
    stores = [variable.at(each.node).statement for each in variables.accesses(variable) if not each.reads]
    return stores == [value.statement] and is_same_expression(assigned(value.statement), [variable.node])


def _by_term(uses: Uses, total: Tensor, failing: list[Read]) -> list[tuple[Site, str]]:
    """Each term of a sum with its own divisor, for terms that are masked differently."""
    terms, todo = [], [total]
    for tensor in todo:
        if (
            not tensor.derivation
            or tensor.derivation.operation not in ("add", "sub")
            or len(todo) > MAX_CHAIN
        ):
            return []
        for part in losses.linear_parts(tensor):
            code, divisor = code_within(tensor.site, [part]), divisors.of(part)
            if code is None or (divisor and not divisor.is_visible(code)):
                return []
            if not divisor and code == part.site and len(losses.linear_parts(part)) > 1:
                todo.append(part)
            else:
                terms.append((code, divisor.code if divisor and not divisor.doubt else ""))
    if not any(count for _, count in terms) or not (family := uses.may_reduce(total.site)):
        return []
    return [*terms, *((code, "") for code in _unmended(failing, family))]


def _chain(root: Tensor) -> list[Tensor]:
    """The root, then each tensor that it is only a copy, or a scaled or shifted form, of."""
    chain = [root]
    while len(chain) < MAX_CHAIN and len(parts := losses.linear_parts(chain[-1])) == 1:
        chain.append(parts[0])
    return chain


def _elementwise(root: Tensor) -> list[Tensor]:
    found = [root]
    for tensor in found:
        if tensor.reduced_by in ("", "mean") and len(found) < 4 * MAX_CHAIN:
            found += [part for part in losses.parts(tensor) if part.loss and part not in found]
    return found


def _class_axis(tensor: Tensor) -> int | None:
    made = tensor.derivation
    given = made.arguments[0] if made and made.operation == "kl_div" else None
    is_batch = isinstance(given, Tensor) and shapes.rank(given.shape) != 1
    return given.domain.axis if isinstance(given, Tensor) and is_batch and given.domain else None


def _unmended(failing: list[Read], family: Collection[Tensor]) -> tuple[Site, ...]:
    left = (read for read in failing if not losses.keeps_mean(read.value.tensor, family))
    return tuple(dict.fromkeys(filter(None, map(reads.to_reduce, left))))


def _assignments(uses: Uses, tensor: Tensor) -> Iterator[tuple[Place, set[Tensor]]]:
    """The assignments that may reduce the tensor, the latest first, each with all that it assigns."""
    binds = [bind for bind in uses.binds if bind.value.tensor is tensor]
    if not tensor.loss and assigned(tensor.site.file.parents.get(tensor.site.node, tensor.site.node)):
        if family := uses.may_reduce(tensor.site):
            yield Place(tensor.site), family
    for bind in reversed(binds):
        target, value = bind.at.site, sole_value(bind.at.site)
        is_alias = bind is not binds[0] and isinstance(value, ast.Name | ast.Attribute | ast.Subscript)
        if is_alias or not assigned_value(statement_of(target)) or _is_read_before(uses, bind):
            continue
        family = {other.value.tensor for other in uses.binds if other.at.site == target}
        if not uses.need_elements(family, after=statement_of(target)):
            yield Place(target.at(value)) if value else Place(target, is_target=True), family


def _is_read_before(uses: Uses, bind: Bind) -> bool:
    """Whether the loss is read before this assignment, as by a helper that prints it and then returns it."""
    own = [read for read in uses.reads if losses.keeps_mean(read.value.tensor, [bind.value.tensor])]
    events = bind.at.entry.events
    return bool(own) and own[0] in events[: events.index(bind)]


def _counted_at(
    uses: Uses, tensor: Tensor, divisor: Divisor, failing: list[Read]
) -> Iterator[tuple[Place, str]]:
    """Divide right where the tensor is made, if nothing needs its elements."""
    if isinstance(tensor.site.node, ast.expr) and not tensor.storage.writes:
        if family := uses.may_reduce(tensor.site):
            yield from _dividing(Place(tensor.site, _unmended(failing, family)), divisor)


def _dividing(place: Place, divisor: Divisor) -> list[tuple[Place, str]]:
    return [(place, divisor.code if divisor.is_visible(place.code) else "")]


def _counted_means(found: Plan) -> Iterator[Fix]:
    if found.by_term:
        suffixes = ((code, f".sum() / {count}" if count else ".mean()") for code, count in found.by_term)
        edits = tuple(edit for each in suffixes for edit in rewrites.reduced_with(*each))
        yield Fix("Average each term over its counted elements", edits)
    if (divisor := found.divisor) is None:
        return
    over = "with the class weights" if divisor.is_weight else "over the counted elements"
    if divisor.is_built_in and found.criterion:
        own = reductions.with_reduction(found.criterion, "mean")
        doubt = "" if found.criterion == divisor.written_at else " (check other scripts that use it)"
        yield Fix(f"{own.title}: it averages {over}{doubt}", own.edits, group="counted")
    for place, count in found.counted_at:
        doubt = divisor.doubt
        if not count and not divisor.is_weight and isinstance(place.code.node, ast.Name):
            count, doubt = f"{place.code.text}.count_nonzero()", "check that none of them is exactly zero"
        if count:
            title = f"Average {over}: `.sum() / {count}`" + (f" ({doubt})" if doubt else "")
            yield Fix(title, _with_count(place, divisor, count), group="counted")


def _with_count(place: Place, divisor: Divisor, count: str) -> rewrites.Edits:
    """Reduce with `.sum() / count`. Other reads get the same if `count` is valid there, or else `.mean()`."""
    edits = list(rewrites.reduced_with(place.code, f".sum() / {count}"))
    for code in place.others:
        is_same = divisor.is_visible(code) and ast.dump(code.node) == ast.dump(place.code.node)
        edits += rewrites.reduced_with(code, f".sum() / {count}" if is_same else ".mean()")
    return tuple(edits)


def fixes(found: Plan, prefers_sum: bool, is_gathered: bool) -> Iterator[Fix]:
    counted = [] if prefers_sum or is_gathered else list(_counted_means(found))
    is_counted_first = found.divisor is None or found.divisor.is_likely
    yield from counted if is_counted_first else ()
    if found.class_axis is not None:
        suffix = f".sum({found.class_axis}).mean()"
        title = f"Add up the classes, then average: `{suffix}`"
        yield from (Fix(title, place.edits(suffix), group="classes") for place in found.places)
    titles = dict(_OVER_GPUS if is_gathered else _OVER_SAMPLES)
    if found.divisor and found.divisor.is_weight:
        titles["mean"] = "Average with `.mean()`: it divides by the number of targets, not by their weights"
    elif found.is_padded and not (is_gathered or prefers_sum):
        titles["mean"] = "Average with `.mean()`: it counts the padding too, so the loss comes out smaller"
    for how in reductions.ways(prefers_sum):
        yield from (Fix(titles[how], place.edits(f".{how}()"), group=how) for place in found.places)
        yield from counted if how == "mean" and not is_counted_first else ()


def by_criterion(found: Plan, function: str) -> Fix | None:
    """Change the criterion's `reduction=`, unless `_counted_means` has proposed that already."""
    if found.criterion is None or not argument(found.criterion, None, "reduction"):
        return None
    if found.divisor and found.divisor.is_built_in:
        return None
    return reductions.with_reduction(found.criterion, "batchmean" if function == "kl_div" else "mean")
