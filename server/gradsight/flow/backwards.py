"""The flow of each backward that a file reaches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gradsight.diagnostics.backwards import loss_expression
from gradsight.domain.events import Backward
from gradsight.domain.guards import Guard, TooComplex
from gradsight.domain.tensors import Snapshot, Tensor
from gradsight.domain.trace import Entry, Trace
from gradsight.domain.values import Value
from gradsight.engine.analysis import Analysis
from gradsight.flow import gaps
from gradsight.flow.answers import Answers, conditions_of, passes_in, sampled
from gradsight.flow.defaults import Defaults
from gradsight.flow.groups import Counter, parts_of
from gradsight.flow.model import Flow, Group, Optimizer, Term
from gradsight.flow.names import Names
from gradsight.flow.terms import terms_among
from gradsight.syntax.files import Site

MAX_TERM_PASSES = 3
MAX_TERMS_OF_TERMS = 400


def flows_of(analysis: Analysis, path: Path) -> list[Flow]:
    """The flows of the backward calls that `path` runs, and of those in it that its callers run.

    The analysis must be watched.
    """
    if (own := analysis.trace(path)) is None:
        return []
    flows = _flows_in(own, path, own.entries)
    # If a backward ran only with stand-in arguments, prefer its flow under a real caller.
    wanted = {flow.span for flow in flows} - {site.span for site in passes_in(own.entries[0])}
    for script in analysis.roots(path)[1:] if wanted else ():
        if wanted and (trace := analysis.trace(script)):
            called = [flow for flow in _flows_in(trace, script, trace.entries[:1]) if flow.span in wanted]
            found = {flow.span for flow in called}
            flows, wanted = [flow for flow in flows if flow.span not in found] + called, wanted - found
    return flows


def _flows_in(trace: Trace, script: Path, entries: list[Entry]) -> list[Flow]:
    """The flows of each backward, from the first entry that reaches it."""
    flows: dict[Site, list[Flow]] = {}
    for entry in entries:
        for site, chains in passes_in(entry).items():
            if site not in flows:
                # If options choose between callers, show those that run under the defaults.
                defaults = Defaults(trace.logic, [event.at.guard for events in chains for event in events])
                shown = [events for events in chains if any(defaults.of(e.at.guard) for e in events)]
                flows[site] = list(
                    _told_apart([(events, _of_chain(trace, script, events)) for events in shown])
                )
    return [flow for at_site in flows.values() for flow in at_site]


def _of_chain(trace: Trace, script: Path, events: list[Backward]) -> Flow:
    """The flow under one chain of callers. Of equal networks for each seed or fold, the first is shown."""
    rounds: list[tuple[set[Tensor], list[Backward]]] = []
    for event in events:
        reached = {leaf for leaf in event.leaves if leaf.is_parameter}
        if not rounds or (reached and rounds[-1][0].isdisjoint(reached) and _follows(event, rounds[-1][1])):
            rounds.append((set(), []))
        rounds[-1][0].update(reached)
        rounds[-1][1].append(event)
    if len(rounds) > 1:
        first, *others = (_flow(trace, script, passes) for _, passes in rounds[:MAX_TERM_PASSES])
        if all(other.groups == first.groups and other.gaps == first.gaps for other in others):
            return first
    return _flow(trace, script, events)


def _follows(event: Backward, earlier: list[Backward]) -> bool:
    return all(leaf.serial > earlier[-1].first_node for leaf in event.leaves if leaf.is_parameter)


def _told_apart(flows: list[tuple[list[Backward], Flow]]) -> Iterator[Flow]:
    """One flow for each caller of a helper that gives it a different loss, labelled with that caller."""
    distinct: list[tuple[tuple[Site, ...], Flow]] = []
    for events, flow in flows:
        if not any(flow == known for _, known in distinct):
            distinct.append((events[0].at.callers, flow))
    depth = next(
        (at for at, sites in enumerate(zip(*(c for c, _ in distinct), strict=False)) if len(set(sites)) > 1),
        -1,
    )
    for callers, flow in distinct:
        if len(distinct) == 1 or not callers:
            yield flow
        else:
            condition = f"it is called from {callers[depth].place()}"
            yield replace(flow, caller=callers[depth].span, conditions=(condition, *flow.conditions))


def flow_of_loss(trace: Trace, script: Path, entry: Entry, loss: Snapshot) -> Flow | None:
    """For hover: the flow of the backward that `loss` goes into, if any, but with the terms of `loss`."""
    for events in (events for chains in passes_in(entry).values() for events in chains):
        for event in events:
            if loss.node in event.reached or any(_goes_into(loss, root.value) for root in event.roots):
                return _flow(trace, script, events, (event, loss))
    return None


def _goes_into(loss: Snapshot, root: Snapshot) -> bool:
    """Whether `loss` is a term of `root`, with or without a gradient."""
    todo = [root.tensor]
    for tensor in todo:
        if tensor is loss.tensor:
            return True
        if len(todo) < MAX_TERMS_OF_TERMS:
            todo += tensor.terms
    return False


def _flow(
    trace: Trace, script: Path, events: Sequence[Backward], part: tuple[Backward, Snapshot] | None = None
) -> Flow:
    """The flow of one backward's passes. With `part`, the terms are those of that value on that pass."""
    first = events[0]
    code = loss_expression(first) if len(first.roots) == 1 else None
    blank = Flow(first.at.site.span, script, (code or first.at.site).text, (), ())
    trace.logic.restart()
    try:
        return _filled(blank, trace, events, part)
    except (TooComplex, RecursionError):
        return replace(blank, gaps=(f"The graph at {first.at.site.place()} depends on too many conditions.",))


def _filled(
    flow: Flow, trace: Trace, events: Sequence[Backward], part: tuple[Backward, Snapshot] | None
) -> Flow:
    defaults = Defaults(trace.logic, [part[0].at.guard] if part else [event.at.guard for event in events])
    conditions = [] if part else conditions_of(events, defaults)  # `part` is for a hover, which shows none
    events = [event for event in events if defaults.of(event.at.guard)]
    answers, terms = Answers(trace, defaults), dict[str, Term]()
    answers.add_passes(events)
    event = part[0] if part else events[0]
    for losses in [[(part[1], event.at.guard)]] if part else _roots(sampled(events, MAX_TERM_PASSES)):
        at_defaults = [(loss, defaults.narrowed(guard)) for loss, guard in losses]
        for traced in terms_among(trace, event.at.entry, at_defaults):
            terms.setdefault(traced.term.name, traced.term)
            answers.add_term(event, traced)
    assert event.holdings is not None
    runs = defaults.of(event.at.guard)
    names, counter = (
        Names(event.holdings, defaults, runs),
        Counter(trace.sampling, defaults, runs, event.at.loop),
    )
    each = answers.of_each()
    each = {leaf: each[leaf] for leaf in sorted(each, key=_age) if not counter.is_absent(leaf)}
    found = [*gaps.in_sight(trace, event, answers), *gaps.of_the_rest(answers, each, names, counter)]
    parts = parts_of(each, names, counter, is_exact=False)
    found += gaps.of_parts(event, parts, answers, each, counter)
    if not found:
        parts = parts_of(each, names, counter, is_exact=True)
    stepping = dict.fromkeys(optimizer for answer in each.values() for optimizer in answer.optimizers)
    optimizers = {value: _optimizer(value, names) for value in stepping}
    groups = []
    for name, site, leaves in parts:
        answer = each[leaves[0]]
        by = tuple(dict.fromkeys(optimizers[value].name for value in answer.optimizers))
        count = counter.total(leaves)
        groups.append(Group(name, site and site.span, count, answer.status, answer.links, answer.cut, by))
    configs = (f"the config is {use.name}" for use in trace.configs if use.is_chosen and use.runs & runs)
    return replace(
        flow,
        terms=tuple(terms.values()),
        groups=tuple(groups),
        optimizers=tuple(dict.fromkeys(optimizers.values())),
        gaps=tuple(dict.fromkeys(found)),
        conditions=(*dict.fromkeys(configs), *conditions, *_plain_options(trace, event)),
    )


def _roots(events: list[Backward]) -> list[list[tuple[Snapshot, Guard]]]:
    """Each tensor that the backward starts from, as it was on each pass."""
    return [
        [(event.roots[index].value, event.at.guard) for event in events if index < len(event.roots)]
        for index in range(max(len(event.roots) for event in events))
    ]


def _plain_options(trace: Trace, event: Backward) -> list[str]:
    return ["most options have their defaults"] if event.at.entry in trace.at_defaults else []


def _age(leaf: Tensor) -> int:
    return leaf.serial


def _optimizer(value: Value, names: Names) -> Optimizer:
    site: Site | None = getattr(value, "site", None)
    return Optimizer(names.of(value, site), site and site.span)
