"""Optimizers that were given the wrong network, so that the one with the gradients is never updated."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradsight.diagnostics.certainty import Verdict, judge
from gradsight.diagnostics.completeness import why_a_step_may_be_unseen
from gradsight.diagnostics.lost_results import Follower
from gradsight.diagnostics.mentions import names_in
from gradsight.diagnostics.neglect import may_be_added_later, when_neglected
from gradsight.diagnostics.timelines import without
from gradsight.diagnostics.weights import Weights
from gradsight.domain.events import Backward, Step
from gradsight.domain.guards import KNOWN
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Instance
from gradsight.domain.weights import Handover
from gradsight.libraries.torch.modules import MOVES
from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.navigation import assigned, callee_name, receiver
from gradsight.syntax.outline import statements
from gradsight.syntax.per_file import once_per_file
from gradsight.syntax.variables import accesses


class Mismatch(NamedTuple):
    optimizer: Site
    backward: Site
    network: Instance  # the one that gets the gradients
    verdict: Verdict
    twin: Site | None  # another optimizer of the same parameters


def mismatch(weights: Weights) -> Mismatch | None:
    """The optimizer to blame. Of two with the same weights: one without gradients, or else the later."""
    if all(leaf in weights.held or not leaf.is_parameter for leaf in weights.reached):
        return None
    if any(step.parameters is None for step in weights.steps) or may_be_added_later(weights):
        return None
    return max(_candidates(weights), key=lambda ranked: ranked[0], default=(None, None))[1]


def reloads(weights: Weights) -> Iterator[tuple[Site, Site, Verdict]]:
    """Optimizers whose model is later replaced by `model = torch.load(...)`, each with that target."""
    for handover in weights.facts.handovers:
        model = receiver(handover.listings[0].at.site) if handover.is_as_listed else None
        if model is None or (target := _reloaded(model)) is None:
            continue
        modules = [listing.module for listing in handover.listings]
        used = any_of(call.at.guard for module in modules for call in weights.calls.get(module, ()))
        arrivals = (e.leaves[t] for t in weights.tensors_of(*modules) for e in weights.reached.get(t, ()))
        unfed = without(any_of(event.at.guard for event in weights.backwards) & ~used, arrivals)
        for at in (step.at for step in weights.steps if step.optimizer is handover.optimizer):
            outermost = next((site for site in (*at.callers, at.site) if site.scope is target.scope), None)
            if outermost is not None and outermost.span > target.span:
                if verdict := judge(weights.trace, unfed & at.guard, at.guard):
                    yield handover.at.site, target, verdict._replace(is_certain=False)
                break


def _reloaded(variable: Site) -> Site | None:
    if not isinstance(variable.node, ast.Name) or not (loaded := _loaded(variable.file)):
        return None
    targets = (variable.at(access.node) for access in accesses(variable) if access.node in loaded)
    return next((target for target in targets if target.span > variable.span), None)


@once_per_file
def _loaded(file: SourceFile) -> set[ast.expr]:
    """The targets that get the result of `torch.load`."""
    found: set[ast.expr] = set()
    for statement in statements(file.tree, nested=True):
        value = getattr(statement, "value", None) if len(assigned(statement)) == 1 else None
        while value and callee_name(value) in MOVES:
            value = getattr(value.func, "value", None)
        if (
            isinstance(value, ast.Call)
            and callee_name(value) == "load"
            and names_in([value.func]) == {"torch", "load"}
        ):
            found.update(assigned(statement))
    return found


def _candidates(weights: Weights) -> Iterator[tuple[tuple[bool, int], Mismatch]]:
    made = {handover.optimizer: handover for handover in reversed(weights.facts.handovers)}
    for backward, steps in _rounds(weights):
        is_idle = all(backward.leaves.keys().isdisjoint(step.parameters or ()) for step in steps)
        for step in steps:
            handover = made.get(step.optimizer) if isinstance(step.optimizer, Instance) else None
            held = {tensor for tensor in step.parameters or () if tensor.is_parameter}
            if handover is None or not held or (step.is_partial and not handover.is_as_listed):
                continue
            twin = _twin(weights, handover, held)
            is_wrong = twin or (is_idle and not _may_be_reached_unseen(weights, backward, held))
            networks = _reached_modules(weights, backward) if is_wrong else []
            if twin and not is_idle and len(twin.parameters or ()) > len(held):
                # Two optimizers may share a part on purpose, beside a pretrained backbone or critic.
                networks = [first for first in networks[:1] if _is_all_in_sight(weights, first)]
            for network in networks:
                if (verdict := _when_orphaned(weights, network)) and verdict.runs & step.at.guard:
                    other = getattr(twin.optimizer, "site", None) if twin else None
                    found = Mismatch(handover.at.site, backward.at.site, network, verdict, other)
                    yield (is_idle, handover.serial), found
                    break


def _may_be_reached_unseen(weights: Weights, backward: Backward, held: set[Tensor]) -> bool:
    """Whether the graph starts at a value from unseen code, which may have been computed from `held`."""
    if all(node.edges or node.leaf for node in backward.reached):
        return False
    if not weights.lent.isdisjoint(tensor for tensor in held if tensor.grad & KNOWN):
        return True
    follower = Follower(weights.trace, cuts_lose=True)
    modules = (m for m in weights.calls if any(t in held and t.grad for t in weights.tensors_of(m)))
    calls = (call.at for m in modules for call in weights.calls[m] if call.grad_mode & call.at.guard)
    return not all(follower.is_lost(at.site, at.callers) for at in calls)


def _is_all_in_sight(weights: Weights, network: Instance) -> bool:
    parts = (part for part in weights.parts_of(network) if isinstance(part, Instance))
    return network.cls.site is not None and not any(part.cls.opaque for part in parts)


def _rounds(weights: Weights) -> list[tuple[Backward, list[Step]]]:
    """Each backward with the steps that follow it, unless an earlier backward fed them other parameters."""
    found: list[tuple[Backward, list[Step]]] = []
    for entry in weights.trace.entries:
        pending: list[Backward] = []
        steps: list[Step] = []
        for event in entry.events if not why_a_step_may_be_unseen(entry) else ():
            if isinstance(event, Backward) and event.leaves and not event.is_implied:
                pending, steps = [*([] if steps else pending), event], []
            elif isinstance(event, Step) and pending:
                if not steps and all(other.leaves.keys() <= pending[-1].leaves.keys() for other in pending):
                    found.append((pending[-1], steps))
                steps.append(event)
    return found


def _twin(weights: Weights, handover: Handover, held: set[Tensor]) -> Step | None:
    """The step, in the same loop, of another optimizer that has all of these parameters too."""
    loops = {step.at.loop for step in weights.steps if step.optimizer is handover.optimizer} - {None}
    for step in weights.steps:
        if isinstance(other := step.optimizer, Instance) and other.site != handover.optimizer.site:
            is_together = other.born is handover.at.guard and step.at.loop in loops
            if is_together and held <= (step.parameters or {}).keys():
                return step
    return None


def _reached_modules(weights: Weights, backward: Backward) -> list[Instance]:
    """The modules that the backward reaches, outermost first."""
    return [
        module
        for module in weights.calls
        if isinstance(module, Instance) and any(t in backward.leaves for t in weights.tensors_of(module))
    ]


def _when_orphaned(weights: Weights, network: Instance) -> Verdict | None:
    tensors = weights.tensors_of(network)
    if weights.is_only_evaluated(network) or any(tensor in weights.held for tensor in tensors):
        return None
    # Skip the placeholder weights of unknown submodules, which count as lent whenever those modules are.
    return when_neglected(weights, [t for t in tensors if t.grad & KNOWN or t not in weights.lent])
