"""What one backward does to each parameter, over all its passes, and what is out of sight."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsight.domain.events import Backward, Escape, Step
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.tape import any_of, reach
from gradsight.domain.tensors import Node, Snapshot, Tensor
from gradsight.domain.trace import Entry, LoopPass, Trace
from gradsight.domain.values import Value
from gradsight.flow.defaults import LIKELY, Defaults, is_in_doubt
from gradsight.flow.model import Link, Status, Stop
from gradsight.flow.terms import TracedTerm, stop_at
from gradsight.flow.updates import Fate, fates_after
from gradsight.flow.uses import uses_of
from gradsight.syntax.files import Site

MAX_PASSES = 12  # passes of one backward that are read; a graph carried between them makes each dearer
# If a parameter's uses differ in status, the first in this list wins. TRAINED here means "gets a gradient".
_PRECEDENCE = (Status.TRAINED, Status.UNKNOWN, Status.CUT, Status.FROZEN)


class Use(NamedTuple):
    status: Status
    cut: Stop | None = None


class Answer(NamedTuple):
    """What the backward does to one parameter. Parameters with equal answers may form a group."""

    status: Status
    links: tuple[Link, ...]
    cut: Stop | None
    optimizers: tuple[Value, ...]


@dataclass
class Answers:
    trace: Trace
    defaults: Defaults
    whole: dict[Tensor, Use] = field(default_factory=dict)
    by_term: dict[str, dict[Tensor, Use]] = field(default_factory=dict)
    fates: dict[Tensor, Fate] = field(default_factory=dict)
    filled: set[Tensor] = field(default_factory=set)  # the leaves that `inputs=` does not leave out
    passes: list[set[Tensor]] = field(default_factory=list)  # the parameters that each pass reaches
    loops: set[LoopPass] = field(default_factory=set)  # in which parameters were used
    unseen: dict[Site, None] = field(default_factory=dict)  # where a graph goes out of sight
    doubts: dict[str, None] = field(default_factory=dict)  # why some edges of the tape may be wrong
    assumed: set[Tensor] = field(default_factory=set)  # reached only if unknown code behaves as usual
    occasional: set[Tensor] = field(default_factory=set)  # reached for some data only
    since_frozen: set[Tensor] = field(default_factory=set)
    lent: dict[Entry, set[Tensor]] = field(default_factory=dict)  # parameters given to code out of sight

    def add_passes(self, events: list[Backward]) -> None:
        for event in sampled([event for event in events if self.defaults.of(event.at.guard)], MAX_PASSES):
            self._add_pass(event, self.defaults.of(event.at.guard))

    def _add_pass(self, event: Backward, runs: Guard) -> None:
        arrivals = {}
        self.filled.update(event.leaves)
        for leaf, guard in event.leaves.items():
            if arrives := runs & self.defaults.of(guard):
                if not leaf.is_parameter and not arrives & LIKELY:
                    continue
                if arrives & LIKELY & self.defaults.of(event.since_frozen.get(leaf, FALSE)):
                    self.since_frozen.add(leaf)
                elif not (runs & LIKELY).implies(arrives) and arrives & LIKELY:
                    self.occasional.add(leaf)
                elif not runs.implies(arrives):
                    self.assumed.add(leaf)
                arrivals[leaf] = arrives
        self.passes.append({leaf for leaf in arrivals if leaf.is_parameter})
        likely = {leaf: arrives & LIKELY for leaf, arrives in arrivals.items() if arrives & LIKELY}
        for leaf, fate in fates_after(event, likely, self.defaults).items():
            known = self.fates.setdefault(leaf, Fate())
            known.optimizers |= fate.optimizers
            known.doubt = known.doubt or fate.doubt
        self._add(self.whole, event, runs, [root.value for root in event.roots], event.reached)

    def add_term(self, event: Backward, traced: TracedTerm) -> None:
        runs = self.defaults.of(traced.runs)
        uses = self.by_term.setdefault(traced.term.name, {})
        starts = [(runs & self.defaults.of(v.grad), v.node) for v in traced.values if v.node is not None]
        self._add(uses, event, runs, traced.values, reach(starts), traced.term.cut)
        for leaf, use in uses.items():
            if use.status in (Status.CUT, Status.FROZEN):
                _keep(self.whole, leaf, use)

    def _add(
        self,
        found: dict[Tensor, Use],
        event: Backward,
        runs: Guard,
        values: Iterable[Snapshot],
        reached: dict[Node, Guard],
        cut: Stop | None = None,
    ) -> None:
        arriving = {node: here for node, guard in reached.items() if (here := runs & self.defaults.of(guard))}
        unseen = [] if cut else self._unseen(arriving)
        self.unseen.update(dict.fromkeys(unseen))
        for node, arrives in arriving.items():
            if (leaf := node.leaf) is None:
                continue
            if cut or leaf not in self.filled:
                _keep(found, leaf, Use(Status.CUT, cut or Stop(event.at.site.span, "inputs=")))
            else:
                is_shown = arrives & LIKELY and leaf not in self.since_frozen
                _keep(found, leaf, Use(Status.TRAINED if is_shown else Status.UNKNOWN))
        uses = uses_of((value.lineage for value in values), self.defaults, runs)
        self.loops |= uses.loops
        self.doubts |= {} if cut else uses.doubts
        for leaf, why in uses.trainable.items():
            if stop := cut or (why and stop_at(why)):
                is_open = bool(unseen) and self._may_be_reached_unseen(leaf, event.at.entry)
                _keep(found, leaf, Use(Status.UNKNOWN if is_open else Status.CUT, stop))
        for leaf in uses.frozen:
            _keep(found, leaf, Use(Status.FROZEN))

    def _may_be_reached_unseen(self, leaf: Tensor, entry: Entry) -> bool:
        """Whether unseen code may give the leaf a gradient. A target network's never enters a graph."""
        if entry not in self.lent:
            self.lent[entry] = {tensor for escape in entry.all(Escape) for tensor in escape.parameters}
        is_followed = not any(cutoff.entry is entry for cutoff in self.trace.cutoffs)
        is_stand_in = is_in_doubt(leaf.grad)
        return leaf in self.trace.graphed or leaf in self.lent[entry] or is_stand_in or not is_followed

    def _unseen(self, arriving: dict[Node, Guard]) -> list[Site]:
        """Where the graph goes out of sight: at a first doubtful edge, or at an unknown history."""
        verdicts: dict[Guard, bool] = {}
        doubtful: set[Node] = set()
        found = []
        for node in reversed(arriving):
            is_start = node.leaf is None and not node.edges
            for flows, parent in node.edges:
                if parent in arriving:
                    if flows not in verdicts:
                        verdicts[flows] = is_in_doubt(self.defaults.of(flows))
                    if verdicts[flows]:
                        doubtful.add(node)
                        is_start |= parent not in doubtful
            if is_start:
                doubtful.add(node)
                found.append(node.site)
        return found

    def of_each(self) -> dict[Tensor, Answer]:
        """The answer for every parameter that is used, and every other leaf that something updates."""
        found = {}
        for leaf, use in self.whole.items():
            fate = self.fates.get(leaf, Fate())
            if not leaf.is_parameter and not fate.optimizers:
                continue
            outcome = Status.TRAINED if fate.optimizers else Status.NOT_OPTIMIZED
            if not fate.optimizers and (fate.doubt or leaf in self.assumed):
                outcome = Status.UNKNOWN
            links = tuple(
                Link(
                    term,
                    outcome if uses[leaf].status is Status.TRAINED else uses[leaf].status,
                    uses[leaf].cut,
                )
                for term, uses in self.by_term.items()
                if leaf in uses
            )
            status = outcome if use.status is Status.TRAINED else use.status
            found[leaf] = Answer(status, links, use.cut, tuple(filter(None, fate.optimizers)))
        return found


def passes_in(entry: Entry) -> dict[Site, list[list[Backward]]]:
    """For each call of backward, its passes under each chain of callers."""
    chains: dict[Site, dict[tuple[Site, ...], list[Backward]]] = {}
    for event in entry.all(Backward):
        if event.holdings and event.roots and event.at.guard:
            chains.setdefault(event.at.site, {}).setdefault(event.at.callers, []).append(event)
    return {site: list(by_callers.values()) for site, by_callers in chains.items()}


def conditions_of(events: Sequence[Backward], defaults: Defaults) -> list[str]:
    """The conditions on those options that change what these backward calls reach, or what is stepped."""
    facts: dict[Guard, set[Hashable]] = defaultdict(set)
    for event in sampled(list(events), MAX_PASSES):
        for node, guard in event.reached.items():
            facts[guard & node.leaf.making.there if node.leaf and node.leaf.making else guard].add(node.site)
    leaves = {leaf for event in events for leaf in event.leaves}
    for step in events[0].at.entry.all(Step) if events else ():
        for leaf, held in (step.parameters or {}).items():
            if leaf in leaves:
                facts[held & step.at.guard].add((step.at.site, leaf.site))
    for event in events:
        for leaf, guard in event.leaves.items():
            facts[guard].update([leaf] if leaf.is_parameter else [])
    return defaults.conditions(any_of(event.at.guard for event in events), facts)


def sampled(events: list[Backward], most: int) -> list[Backward]:
    return events if len(events) <= most else [*events[: most - 1], events[-1]]


def _keep(found: dict[Tensor, Use], leaf: Tensor, use: Use) -> None:
    if leaf not in found or _PRECEDENCE.index(use.status) < _PRECEDENCE.index(found[leaf].status):
        found[leaf] = use
