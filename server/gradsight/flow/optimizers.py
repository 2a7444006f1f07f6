"""What an optimizer holds, and which backward calls give that its gradients."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from gradsight.diagnostics.backwards import loss_expression
from gradsight.diagnostics.pending_calls import may_yet_call_backward
from gradsight.domain.events import Backward, Escape, OptimizerMade, Step
from gradsight.domain.guards import TooComplex
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Entry, Trace
from gradsight.domain.values import Instance
from gradsight.flow.answers import Answers, conditions_of, passes_in
from gradsight.flow.defaults import Defaults
from gradsight.flow.groups import Counter, parts_of
from gradsight.flow.names import Names
from gradsight.syntax.files import Site


class Feed(NamedTuple):
    loss: Site
    names: list[str]


class Holding(NamedTuple):
    kind: str
    names: list[str]
    tensors: int | None
    is_partial: bool
    feeds: list[Feed]
    unfed: list[str]
    is_complete: bool  # no other backward can feed it
    is_real: bool  # the script makes it, not an uncalled function
    conditions: list[str]


def holding_of(trace: Trace, entry: Entry, optimizer: Instance) -> Holding | None:
    """What the optimizer holds under the options' defaults. None if it is not seen to be made then."""
    made = [event for event in trace.all(OptimizerMade) if event.optimizer is optimizer]
    rivals = [
        event.at.guard for event in trace.all(OptimizerMade) if made and event.at.site == made[0].at.site
    ]
    trace.logic.restart()
    try:
        defaults = Defaults(trace.logic, rivals) if made else None
        return (
            _holding(trace, entry, made[0], defaults) if defaults and defaults.of(made[0].at.guard) else None
        )
    except (TooComplex, RecursionError):
        return None


def _holding(trace: Trace, entry: Entry, made: OptimizerMade, defaults: Defaults) -> Holding | None:
    optimizer, runs = made.optimizer, defaults.of(made.at.guard)
    if made.holdings is None or not isinstance(optimizer, Instance):
        return None
    steps = [step for step in entry.all(Step) if step.optimizer is optimizer]
    latest = steps[-1] if steps else made  # groups may have been added
    held = [leaf for leaf, there in (latest.parameters or {}).items() if runs & defaults.of(there)]
    feeding: list[Backward] = []
    fed: list[tuple[Backward, list[Tensor]]] = []
    is_complete = (
        entry.complete and entry.finished and not entry.function and not may_yet_call_backward(entry)
    )
    is_complete &= not any(escape.nodes or escape.parameters for escape in entry.all(Escape))
    for chains in passes_in(entry).values():
        for events in chains:
            answers = Answers(trace, defaults)
            answers.add_passes(events)
            is_complete &= not answers.unseen and not any(
                fate.doubt and optimizer not in fate.optimizers for fate in answers.fates.values()
            )
            if leaves := [leaf for leaf, fate in answers.fates.items() if optimizer in fate.optimizers]:
                fed.append((events[0], leaves))
                feeding += events
    named_at = fed[0][0] if fed else made
    names = Names(named_at.holdings or made.holdings, defaults, runs)
    counter = Counter(trace.sampling, defaults, runs, named_at.at.loop)

    def named(leaves: Iterable[Tensor]) -> list[str]:
        present = {
            leaf: None for leaf in sorted(leaves, key=lambda t: t.serial) if not counter.is_absent(leaf)
        }
        return [part.name for part in parts_of(present, names, counter, is_exact=False)]

    feeds = {
        (loss := loss_expression(event) or event.at.site, *named(leaves)): Feed(loss, named(leaves))
        for event, leaves in fed
    }
    is_sure = all(runs.implies(defaults.of((latest.parameters or {})[leaf])) for leaf in held)
    is_sure &= not any(leaf.making and leaf.making.opened_at for leaf in held)
    counts = [counter.of(leaf) if leaf.is_parameter else 1 for leaf in held]
    return Holding(
        optimizer.cls.name.rpartition(".")[2],
        named(held),
        sum(filter(None, counts)) if is_sure and None not in counts and not latest.is_partial else None,
        latest.is_partial,
        list(feeds.values()),
        named(set(held).difference(*(leaves for _, leaves in fed))),
        is_complete and is_sure and not trace.sampling.waiting,
        made.at.entry.function is None,
        conditions_of(feeding, defaults),
    )
