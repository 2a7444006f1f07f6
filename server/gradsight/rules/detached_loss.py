"""The loss, or a term that is added to it, is cut off from every parameter.

For the whole loss PyTorch raises "element 0 of tensors does not require grad and does not have a grad_fn".
Setting `requires_grad` on it hides the error, and still nothing trains. On the integers of an `argmax` that
gives "only Tensors of floating point dtype can require gradients". A cut term raises nothing and has no
effect. `.detach()`, `.data`, `.item()`, `torch.tensor(...)`, `argmax`, comparisons, `no_grad` and freezing
every parameter all cut. A term that is detached after its own backward, as in a running average, is fine.
So is one that only sets the loss's value, such as the maximum in a log-sum-exp or the entropy of a target.

Two cases are reported although the term still has some gradient. One is an `autograd.grad` result without
`create_graph=True` that is combined with the same network's output, as in a physics-informed loss on
`du + u`. The other is a `sample()` that goes into a critic or a decoder, unless a weighted `log_prob` trains
its distribution, as in REINFORCE.

Wrong:

```python
terms = [F.cross_entropy(model(x), y), model.weight.pow(2).sum()]
torch.tensor(terms).sum().backward()
```

Right:

```python
terms = [F.cross_entropy(model(x), y), model.weight.pow(2).sum()]
torch.stack(terms).sum().backward()
```

Fixes: remove the cut, `torch.stack`, `rsample`, `create_graph=True` for each derivative in the loss,
`use_reentrant=False`, turn gradients back on, unfreeze the part that the optimizer holds, or drop a threshold
on probabilities. `argmax` has no fix. All are unsafe, because each changes what is trained.
"""

from __future__ import annotations

import ast
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import cache

from gradsight.diagnostics import lost_paths
from gradsight.diagnostics.backwards import loss_expression, real_backwards
from gradsight.diagnostics.certainty import Tally, judge
from gradsight.diagnostics.findings import Fix, Role
from gradsight.diagnostics.frames import comes_from_loop
from gradsight.diagnostics.phrases import cited, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain.events import Backward, DeadTerm, Escape, GradientAccess, LossCall, OptimizerMade, Step
from gradsight.domain.guards import ASSUMED, FALSE, TRUE, UNSURE
from gradsight.domain.sums import has_twins, signed_terms
from gradsight.domain.tape import reach
from gradsight.domain.tensors import Cut, Tensor
from gradsight.domain.trace import Entry, Trace
from gradsight.fixes import cuts, derivatives
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument

ERROR = "element 0 of tensors does not require grad and does not have a grad_fn"
_DELIBERATE = ("detach", "data", "no_grad", "item", "float")
_NOTES = {
    "no_grad": "grad mode is switched off here",
    "frozen": "the parameters are frozen here",
    "checkpoint": "no input requires grad, so a reentrant checkpoint builds no graph",
}


@dataclass(frozen=True)
class DetachedLoss(Fault):
    """The whole loss is cut off, so the backward raises."""

    loss: Site | None
    cut: Cut | None
    ran_without_grad_at: Site | None = None  # the probe sees this operation, not the `no_grad` itself
    derivatives: tuple[Site, ...] = ()  # the `autograd.grad` calls that need `create_graph=True`
    optimizer: Site | None = None  # if the parameters are frozen: where the only optimizer is made


@dataclass(frozen=True)
class NewLeaf(Fault):
    """A value that was cut off is given `requires_grad`, which hides the error."""

    cut: Cut
    made_at: Site
    is_whole_loss: bool


@dataclass(frozen=True)
class DetachedTerm(Fault):
    cut: Cut
    added_at: Site
    derivatives: tuple[Site, ...] = ()


@dataclass(frozen=True)
class DetachedPath(Fault):
    """The term has a gradient, but none through this derivative or sample."""

    cut: Cut
    used_at: Site
    derivatives: tuple[Site, ...] = ()


Detached = DetachedLoss | NewLeaf | DetachedTerm | DetachedPath


def detect(trace: Trace) -> Iterator[Detached]:
    faults = list(_faults(trace))
    reported = {fault.cut.site for fault in faults if fault.cut}
    backwards = {event.at.site: event for event in reversed(trace.all(Backward))}
    made = {event.at.site for event in trace.all(OptimizerMade)}

    @cache
    def mended_with(cut: Site) -> tuple[Site, ...]:
        """If `cut` calls `autograd.grad`: all such calls that need `create_graph=True` for the same loss."""
        return derivatives.differentiated_with(backwards[cut]) if cut in backwards else ()

    reported.update(site for cut in list(reported) for site in mended_with(cut))
    for path in _dead_paths(trace):
        if path.site not in reported:
            reported.update((path.site, *mended_with(path.site)))
            faults.append(path)
    for fault in faults:
        if not isinstance(fault, NewLeaf) and fault.cut is not None and fault.cut.how in derivatives.CUTS:
            fault = replace(fault, derivatives=mended_with(fault.cut.site))
        if isinstance(fault, DetachedLoss) and fault.cut and fault.cut.how == "frozen" and len(made) == 1:
            fault = replace(fault, optimizer=next(iter(made)))
        yield fault


def _dead_paths(trace: Trace) -> Iterator[DetachedPath]:
    tally = Tally[tuple[Cut, Site]](trace)
    for entry in trace.entries:
        for how, find in (("create_graph", lost_paths.dead_derivatives), ("sample", lost_paths.dead_samples)):
            for backward, runs, site, used_at in find(entry):
                tally.add(backward.at._replace(site=site), runs, (Cut(how, site), used_at))
    for (cut, used_at), verdict in tally.verdicts():
        yield DetachedPath(cut.site, verdict, cut, used_at)


def _faults(trace: Trace) -> Iterator[Detached]:
    tally = Tally[tuple[Backward, int]](trace)
    optimized = {leaf for made in trace.all(OptimizerMade) for leaf in made.parameters}
    for entry in trace.entries:
        for event in real_backwards(entry):
            for index, root in enumerate(event.roots):
                tally.add(event.at, event.at.guard & ~root.value.grad, (event, index))
        yield from _made_a_leaf_again(trace, entry, optimized)
        yield from _dead_terms(trace, entry)
        yield from _dead_losses(trace, entry)
    for (event, index), verdict in tally.verdicts():
        yield DetachedLoss(event.at.site, verdict, loss_expression(event, index), event.roots[index].cut)


def _made_a_leaf_again(trace: Trace, entry: Entry, optimized: set[Tensor]) -> Iterator[NewLeaf]:
    """Values that were cut off and then given `requires_grad`, though nothing uses their gradient."""
    accessed = {event.leaf for event in entry.all(GradientAccess)}
    if not entry.all(Step) or not (entry.complete and entry.finished) or None in accessed:
        return
    accessed.update(
        value for escape in entry.all(Escape) for value in escape.objects if isinstance(value, Tensor)
    )
    for event in real_backwards(entry):
        cut = (leaf for leaf in event.leaves if leaf.cut and not leaf.is_parameter)
        dead = [leaf for leaf in cut if leaf not in accessed and leaf not in optimized]
        unknowns = (guard.ranks() & {ASSUMED.rank, UNSURE.rank} for guard in event.reached.values())
        is_whole = len(dead) == len(event.leaves) and not any(unknowns)
        for leaf in dead:
            is_loss = is_whole or leaf.is_differentiated
            if is_loss and leaf.cut and (verdict := judge(trace, event.leaves[leaf], event.at.context)):
                yield NewLeaf(event.at.site, verdict, leaf.cut, leaf.site, is_whole)


def _dead_terms(trace: Trace, entry: Entry) -> Iterator[DetachedTerm]:
    events = [event for event in entry.all(DeadTerm) if event.total.is_differentiated]
    estimates = _straight_through_sums(entry, events) if events else set()
    for event in events:
        cut, addition = event.cut, event.at.site
        is_meant = cut.how == "frozen" or event.total in estimates or _is_baseline(event)
        is_meant = is_meant or _has_had_backward(event) or _only_sets_value(event)
        # A `detach` or the like under a condition may switch a term off on purpose. An argmax or a comparison
        # is a mistake on any branch.
        context = event.at.context if cut.how in _DELIBERATE else event.at.guard
        if not is_meant and (verdict := judge(trace, event.at.guard, context)):
            yield DetachedTerm(addition if cut.how == "no_grad" else cut.site, verdict, cut, addition)


def _is_dead(call: LossCall) -> bool:
    """Whether the prediction is cut off, and the target needs no grad or is a training batch."""
    prediction, *others = call.inputs
    cut, runs = prediction.tensor.cut, call.at.guard
    if cut is None or cut.how == "frozen" or prediction.grad & runs:
        return False
    if not any(other.grad & runs for other in others):
        return cut.how in ("detach", "data")
    target, loop = argument(call.at.site, 1, "target"), call.at.loop
    if target is None or loop is None or any(other.grad & runs & ~UNSURE for other in others):
        return False
    is_training = any(step.at.loop is loop for step in call.at.entry.all(Step))
    return is_training and comes_from_loop(target, loop.loop)


def _dead_losses(trace: Trace, entry: Entry) -> Iterator[DetachedLoss | DetachedTerm]:
    """Torch losses with a cut-off prediction, which seem to require grad only through an unknown operand."""
    tally = Tally[LossCall](trace)
    for call in entry.all(LossCall):
        tally.add(call.at, call.at.guard if call.inputs and _is_dead(call) else FALSE, call)
    dead = {
        call.at.site: (cut, verdict._replace(is_certain=False))
        for call, verdict in tally.verdicts()
        if (cut := call.inputs[0].tensor.cut)
    }
    for event in real_backwards(entry) if dead else ():
        root = event.roots[0].value
        terms = signed_terms(root.tensor)
        if has_twins(terms) or not root.grad & event.at.guard:
            continue
        added = sorted(
            (t.tensor for t in terms if not t.is_detached and not t.is_negative), key=lambda t: t.serial
        )
        if not root.grad & ~UNSURE:
            is_whole = all(term.site in dead or not term.grad for term in added if not term.terms)
            for cut, verdict in [dead[term.site] for term in added if is_whole and term.site in dead][:1]:
                yield DetachedLoss(event.at.site, verdict, loss_expression(event), cut)
            continue
        for total in added:
            for term in total.terms:
                if term.site in dead and term in added and not term.shape and not term.grad & ~UNSURE:
                    if _has_no_history(total, dead) or (term.grad and _is_sum(total)):
                        cut, verdict = dead[term.site]
                        yield DetachedTerm(
                            total.site if cut.how == "no_grad" else cut.site, verdict, cut, total.site
                        )


def _is_sum(tensor: Tensor) -> bool:
    return isinstance(getattr(tensor.site.node, "op", None), ast.Add)


def _has_no_history(tensor: Tensor, losses: Container[Site]) -> bool:
    """Whether the tensor could require grad only through an unknown value, with no leaf or call behind it."""
    if tensor.node is None or tensor.grad & ~UNSURE:
        return False
    history = reach([(TRUE, tensor.node)])
    return not any(
        node.leaf or (isinstance(node.site.node, ast.Call) and node.site not in losses) for node in history
    )


def _straight_through_sums(entry: Entry, events: list[DeadTerm]) -> set[Tensor]:
    """The parts of sums like `hard + soft - soft.detach()`, where `hard` is there for its value alone."""
    roots = {root.value.tensor for event in entry.all(Backward) for root in event.roots}
    sums = map(signed_terms, roots | {event.total for event in events})
    return {term.tensor for terms in sums if has_twins(terms) for term in terms}


def _is_baseline(event: DeadTerm) -> bool:
    """A detached number that the loss is measured against, as in `loss - best.detach()`."""
    cut = event.cut
    if not cut.of_scalar or cut.how not in ("detach", "data"):
        return False
    return event.in_difference or any(
        term.is_negative and term.tensor.cut is cut for term in signed_terms(event.total)
    )


def _only_sets_value(event: DeadTerm) -> bool:
    """Whether the term is an offset, or swaps the loss's value for another: `a + (b - a)` under `no_grad`."""
    total = event.total
    dead = [term for term in total.terms if term.cut is event.cut]
    backward = next((each for each in event.at.entry.all(Backward) if total.node in each.reached), None)
    if not dead or total.node is None or backward is None:
        return False
    subtracted = {part.tensor for part in signed_terms(dead[0]) if part.is_negative}
    if any(term.grad and term in subtracted for term in total.terms):
        return True
    return all(lost_paths.is_offset(term, total.node, backward) for term in dead)


def _has_had_backward(event: DeadTerm) -> bool:
    """Whether the term was detached after its own backward, like the old part of a running average."""
    parts = (term.tensor for term in signed_terms(event.total) if term.tensor.cut is event.cut)
    sources = [(part, part.detached_from.node) for part in parts if part.detached_from]
    return any(
        backward.first_node < part.serial and node in backward.reached and backward.leaves
        for part, node in sources
        for backward in real_backwards(event.at.entry)
    )


def render(fault: Detached) -> Wording:
    cut = fault.cut
    links = [Link(cut.site, _NOTES.get(cut.how, "the graph is cut here"))] if cut else []
    match fault:
        case DetachedLoss():
            cause = f": {cited(cut.site, fault.site)} cuts it off" if cut else ""
            if (operation := fault.ran_without_grad_at) is not None:
                cause = f": {cited(operation, fault.site)} runs with grad mode off"
                links = [Link(operation, "the graph is cut here")]
            return Wording(f"{named(fault.loss)} depends on nothing that requires grad{cause}.", links, ERROR)
        case NewLeaf():
            problem = (
                f"{'The loss' if fault.is_whole_loss else 'A term of the loss'} trains nothing: "
                f"{cited(fault.cut.site, fault.site)} cuts it off, "
                "and setting `requires_grad` only hides that."
            )
            return Wording(problem, links)
        case DetachedTerm():
            problem = (
                f"A term that is added to the loss at {fault.added_at.place(fault.site)} trains nothing: "
                f"{named(fault.cut.site)} cuts it off from the parameters."
            )
            return Wording(problem, [Link(fault.added_at, "it is added here", Role.USE), *links])
        case DetachedPath():
            consequence = (
                "cannot train the distribution that it is drawn from"
                if fault.cut.how == "sample"
                else "treats the derivative as a constant"
            )
            problem = (
                f"{named(fault.site)} has no graph{fault.verdict.when}, "
                f"so the loss at {fault.used_at.place(fault.site)} {consequence}."
            )
            return Wording(problem, [Link(fault.used_at, "it enters the loss here", Role.USE)])


def fixes(fault: Detached) -> Iterator[Fix | None]:
    if isinstance(fault, NewLeaf):
        yield cuts.unwrapped(fault.made_at, fault.cut, fault.site)
    elif isinstance(fault, DetachedLoss) and fault.optimizer:
        yield cuts.thawed(fault.optimizer)
    elif fault.derivatives:
        yield derivatives.with_graphs(fault.derivatives)
    elif fault.cut is not None:
        yield cuts.removed(fault.cut)


RULE = Rule(
    name="detached-loss",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(ERROR, "only Tensors of floating point dtype can require gradients"),
    fails_backward=True,
)
