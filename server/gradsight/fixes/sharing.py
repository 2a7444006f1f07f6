"""What the trace says about two backward calls that share a graph, and which parameters each is for."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from functools import cached_property

from gradsight.diagnostics.pending_calls import may_yet_step
from gradsight.domain.events import (
    Backward,
    Clear,
    Escape,
    GradientAccess,
    NotTaken,
    OptimizerMade,
    Step,
)
from gradsight.domain.guards import TRUE
from gradsight.domain.tape import reach
from gradsight.domain.tensors import Node, Tensor
from gradsight.domain.trace import Event, Trace
from gradsight.fixes import derivatives
from gradsight.fixes.flows import attributes_named, files_of
from gradsight.index.effects import Effect
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name

# The trace ignores these wrappers, but they allow only one backward for each forward.
_ONE_PASS_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "fully_shard", "compile")
_LOG_PROBABILITIES = ("log_prob", "log_softmax", "log")


def leaves_behind(nodes: Iterable[Node]) -> set[Tensor]:
    return {node.leaf for node in reach((TRUE, node) for node in nodes) if node.leaf}


def built_on(nodes: Iterable[Node], backward: Backward) -> set[Node]:
    """`nodes`, and all nodes of the backward's graph that depend on them."""
    found = set(nodes)
    for node in reversed(backward.reached):  # oldest first
        if any(parent in found for _, parent in node.edges):
            found.add(node)
    return found


class Sharing:
    def __init__(self, trace: Trace, earlier: Backward, later: Backward) -> None:
        self.trace, self.earlier, self.later = trace, earlier, later
        self.entry = later.at.entry
        self.nodes = {node for node in later.reached if node.edges and node in earlier.reached}
        self.leaves = leaves_behind(self.nodes)

    @cached_property
    def _between(self) -> list[Event]:
        events = self.entry.events
        start = events.index(self.earlier) if self.earlier in events else 0
        return events[start : events.index(self.later)]

    @property
    def has_step_between(self) -> bool:
        return self.earlier.at.entry is not self.entry or any(isinstance(e, Step) for e in self._between)

    @cached_property
    def is_from_before_loop(self) -> bool:
        """Whether the two calls are passes of one loop, and the shared nodes were made before it."""
        first, second = self.earlier.at.loop, self.later.at.loop
        if first is None or second is None or first is second or first.loop != second.loop:
            return False
        inside = set(ast.walk(first.loop.node))
        return all(node.order < first.number and node.site.node not in inside for node in self.nodes)

    @property
    def is_renewed(self) -> bool:
        """Whether the later pass repeats a shared operation, as for a carried state and not for a cache."""
        sites = {node.site for node in self.nodes}
        return any(node.edges and node.site in sites for node in self.later.reached.keys() - self.nodes)

    @property
    def is_trained_in_loop(self) -> bool:
        """Whether the loop around the later backward may step a leaf behind the shared nodes."""
        loop = self.later.at.loop
        steps = [e for e in self.entry.all(Step) if loop and e.at.loop and e.at.loop.lies_in(loop.loop)]
        return may_yet_step(self.entry) or any(
            step.parameters is None or not self.leaves.isdisjoint(step.parameters) for step in steps
        )

    @property
    def is_trained(self) -> bool:
        """Whether something is seen to update a leaf behind the shared nodes."""
        holders: list[Step | OptimizerMade] = [*self.trace.all(Step), *self.trace.all(OptimizerMade)]
        return any(not self.leaves.isdisjoint(holder.parameters or ()) for holder in holders)

    @property
    def may_be_trained(self) -> bool:
        steps = self.entry.all(Step)
        return (
            self.is_trained
            or not steps
            or any(step.parameters is None for step in steps)
            or any(access.leaf in (None, *self.leaves) for access in self.entry.all(GradientAccess))
            or not self.entry.complete
            or self.entry.function is not None
        )

    @property
    def is_snapshot(self) -> bool:
        """Whether the later pass reruns a shared layer, so the old result may be a fixed target."""
        fresh = (node for node in self.later.reached if node not in self.nodes)
        return not _uses_of_weights(self.nodes).isdisjoint(_uses_of_weights(fresh))

    def _trained_by(self, backward: Backward) -> set[Tensor] | None:
        """The parameters that are stepped next, without those that are cleared first. None if unknown."""
        events, held, cleared = self.entry.events, set[Tensor](), set[Tensor]()
        for event in events[events.index(backward) + 1 :] if backward in events else ():
            if isinstance(event, Backward) and held:
                break
            if isinstance(event, Clear):
                cleared.update(event.parameters or ())
            elif isinstance(event, Step):
                if event.parameters is None:
                    return None
                held |= event.parameters.keys() - cleared
        if backward is self.later and not self.has_step_between:
            # If all steps come last, a `zero_grad()` between the calls shows what the later one is for.
            fresh = {leaf for e in self._between if isinstance(e, Clear) for leaf in e.parameters or ()}
            held &= fresh or held
        return held or None

    @cached_property
    def outsider(self) -> Backward | None:
        """The backward that should not train the shared part, like a GAN critic's on a fake image."""
        for backward in (self.earlier, self.later):
            held = None if derivatives.is_derivative(backward) else self._trained_by(backward)
            if held and held.isdisjoint(self.leaves) and not held.isdisjoint(backward.leaves):
                return backward
        pair = self.earlier, self.later
        return next(
            (one for one, other in (pair, pair[::-1]) if self._weighs_log_probability(one, other)), None
        )

    def _weighs_log_probability(self, policy: Backward, critic: Backward) -> bool:
        """Whether `policy` is `log_prob * advantage`, and `critic` trains the advantage separately."""
        own = policy.leaves.keys() - self.leaves
        if not own or not critic.leaves or not critic.leaves.keys() <= self.leaves:
            return False
        if any(
            not own.isdisjoint(made.parameters) and not self.leaves.isdisjoint(made.parameters)
            for made in self.trace.all(OptimizerMade)
        ):
            return False
        fresh = policy.reached.keys() - self.nodes
        borders = [node for node in fresh if any(parent in self.nodes for _, parent in node.edges)]
        behind = reach(edge for node in borders for edge in node.edges if edge[1] in fresh)
        is_factor = all(isinstance(getattr(node.site.node, "op", None), ast.Mult) for node in borders)
        return is_factor and any(callee_name(node.site.node) in _LOG_PROBABILITIES for node in behind)

    def foreign_parts(self) -> list[tuple[Backward, Backward, set[Node]]]:
        """For two networks that learn from each other: (backward, other, nodes that only `other` trains)."""
        pair, found = (self.earlier, self.later), []
        for backward, other in (pair, pair[::-1]) if self.has_step_between else ():
            held = self._trained_by(backward) or self.leaves
            own = built_on((node for node in backward.reached if node.leaf in held), backward)
            found.append((backward, other, self.nodes - own))
        is_split = bool(found) and found[0][2] == self.nodes - found[1][2]
        return found if is_split and all(nodes for _, _, nodes in found) else []

    @property
    def is_outdated(self) -> bool:
        """Whether a shared weight is stepped between the two calls, which torch may not notice."""
        steps = (event for event in self._between if isinstance(event, Step))
        return any(not self.leaves.isdisjoint(step.parameters or ()) for step in steps)

    @property
    def leaks(self) -> bool:
        """Whether, if the graph is kept, a step applies the outsider's gradient to shared weights."""
        events, pending = self.entry.events, set(self.leaves)
        for event in events[events.index(self.outsider) :] if self.outsider else ():
            if isinstance(event, Clear) and event.parameters is not None:
                pending -= event.parameters.keys()
            elif isinstance(event, Step) and not pending.isdisjoint(event.parameters or ()):
                return True
        return False

    def doubt_about_both(self) -> str:
        """What the user must check before keeping both calls. Empty if both are shown to be meant."""
        pair = self.earlier, self.later
        for event in filter(derivatives.is_derivative, pair):
            flow = derivatives.flow_of(event)
            if (
                flow.is_lost
                or flow.attributes
                or flow.is_differentiated
                or derivatives.differentiated_with(event)
            ):
                return "check that no loss depends on the derivative, which stays a constant"
        plain = [event for event in pair if not derivatives.is_derivative(event)]
        if len(plain) == 2 and any(_contains(one, other) for one, other in (pair, pair[::-1])):
            return "check that the same loss is meant to count twice"
        if not self._has_one_optimizer({leaf for event in plain for leaf in event.leaves}, len(plain)):
            return "check that each loss is meant to train all that it reaches"
        if len(plain) == 2 and self._are_rivals():
            return "check that each loss is meant to train the layers that both run"
        if not self._is_one_step():
            return "check that both belong to one step"
        if any(event.function in ("wrapper", "lightning") for event in pair) or self._is_wrapped():
            return "check that the model's wrapper allows two backward passes"
        at = self.earlier.at
        if at.callers and at.callers[0].file is not at.site.file:
            return "check the other scripts that run this code"  # they may pass it other losses
        return ""

    def doubt_about_sum(self) -> str:
        """What to check before merging the calls. A hook would then see one gradient instead of two."""
        if self.trace.has_gradient_hooks or any(callee_name(n.site.node) == "apply" for n in self.nodes):
            return "check the hooks and custom backward methods, which then run once"
        return self.doubt_about_both()

    def _are_rivals(self) -> bool:
        """Whether both losses run one network on the shared value, as a GAN's two losses run the critic."""
        first, second = (built_on(self.nodes, each) - self.nodes for each in (self.earlier, self.later))
        is_same_code = (self.earlier.at.site, self.earlier.at.callers) == (
            self.later.at.site,
            self.later.at.callers,
        )
        return not is_same_code and not _uses_of_weights(first).isdisjoint(_uses_of_weights(second))

    def _is_one_step(self) -> bool:
        if self.has_step_between or not (self.entry.complete and self.entry.finished):
            return False
        if any(isinstance(e, Clear) and e.parameters is None for e in self._between):
            return False
        if any(isinstance(e, Escape) and e.parameters for e in self._between):
            return False
        if any(isinstance(e, NotTaken) and Effect.STEP in e.effects for e in self._between):
            return False
        loop = self.later.at.loop
        if loop is self.earlier.at.loop or loop is None:
            return True
        # Two passes of one loop belong to one step if the step comes only after that loop.
        has_step = any(step.at.loop and step.at.loop.lies_in(loop.loop) for step in self.entry.all(Step))
        is_followed = any(step.at.loop is loop.outer for step in self.entry.all(Step))
        return self.is_from_before_loop and is_followed and not has_step and not may_yet_step(self.entry)

    def _has_one_optimizer(self, leaves: set[Tensor], backwards: int) -> bool:
        if backwards < 2:
            return True
        steps = self.entry.all(Step)
        if any(step.parameters is None for step in steps) or (not steps and self.entry.function):
            return False
        holders: list[Step | OptimizerMade] = [*steps, *self.trace.all(OptimizerMade)]
        return len({each.optimizer for each in holders if not leaves.isdisjoint(each.parameters or ())}) < 2

    def _is_wrapped(self) -> bool:
        for file in files_of(self.entry):
            names = [imported.member for imported in file.outline.everything_imported]
            if any(name in names or attributes_named(name, [file]) for name in _ONE_PASS_WRAPPERS):
                return True
        return False


def every_sharing(trace: Trace, freeing: Site) -> list[Sharing]:
    """Every pair in which the backward at `freeing` frees what another needs. An edit affects them all."""
    pairs = {
        (clash.earlier.at.callers, event.at.site, event.at.callers, event.at.entry): (clash.earlier, event)
        for event in reversed(trace.all(Backward))
        for clash in event.refreed
        if clash.earlier.at.site == freeing and not event.is_implied
    }
    return [Sharing(trace, *pair) for pair in pairs.values()]


def _contains(whole: Backward, part: Backward) -> bool:
    """Whether the loss of `part` is in that of `whole`, also where a scaler has copied it."""
    nodes = [root.value.node for root in part.roots if root.value.node]
    nodes += [node.edges[0][1] for node in nodes if callee_name(node.site.node) == "scale" and node.edges]
    return any(node in whole.reached for node in nodes)


def _uses_of_weights(nodes: Iterable[Node]) -> set[tuple[Tensor, str]]:
    return {
        (parent.leaf, saved.operation)
        for node in nodes
        for _, parent in node.edges
        if parent.leaf is not None and parent.leaf.is_parameter
        for saved in node.saved
    }
