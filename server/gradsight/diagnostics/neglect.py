"""Whether a weight that gets gradients is surely left without an update."""

from __future__ import annotations

from gradsight.diagnostics.certainty import Verdict
from gradsight.diagnostics.weights import Weights
from gradsight.domain.tensors import Tensor

LISTS_WEIGHTS = frozenset({"parameters", "named_parameters", "add_param_group"})


def when_neglected(weights: Weights, tensors: list[Tensor]) -> Verdict | None:
    """The verdict that these weights get gradients and no update. None if any one of them may be updated."""
    served = (weights.held, weights.lent, weights.accessed, weights.facts.updated, weights.facts.derived_by)
    if any(tensor in group for group in served for tensor in tensors):
        return None
    for tensor in tensors:
        if tensor in weights.listed and _may_be_held_unseen(weights, tensor):
            return None
    return weights.when_reached(tensors)


def _may_be_held_unseen(weights: Weights, tensor: Tensor) -> bool:
    """Whether a `parameters()` list that had the tensor may have reached an optimizer out of sight."""
    handovers = weights.facts.handovers
    vague = (handover for handover in handovers if handover.is_partial and not handover.is_as_listed)
    if None in weights.accessed or any(handover.serial > tensor.serial for handover in vague):
        return True
    was_partial = {handover.optimizer for handover in handovers if handover.is_partial}
    entries = {event.at.entry for event in weights.reached.get(tensor, ())}
    return any(not (entry.complete and entry.finished) for entry in entries) or any(
        step.parameters is None or (step.is_partial and step.optimizer not in was_partial)
        for step in weights.steps
    )


def may_be_added_later(weights: Weights) -> bool:
    """Whether a skipped branch of a loop, such as `if epoch == 10`, may hand weights to an optimizer."""
    waiting = (event for event in weights.code.untaken if event.at.loop and not event.is_ruled_out)
    return any(names & LISTS_WEIGHTS for event in waiting for names in weights.code.names_behind(event))
