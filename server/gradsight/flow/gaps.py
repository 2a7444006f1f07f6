"""Why the picture of a backward may be incomplete."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator

from gradsight.diagnostics.phrases import listed
from gradsight.domain.events import Backward
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Entry, LoopPass, Trace
from gradsight.domain.values import Value
from gradsight.flow.answers import Answer, Answers
from gradsight.flow.defaults import is_in_doubt
from gradsight.flow.groups import Counter, Part
from gradsight.flow.model import Status
from gradsight.flow.names import Names
from gradsight.libraries.unknown_calls import LOGGING_METHODS
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name

MAX_PLACES = 4
_CHANGE_NO_GRAPH = LOGGING_METHODS | {"step", "zero_grad", "update", "save", "backward"}


def in_sight(trace: Trace, event: Backward, answers: Answers) -> Iterator[str]:
    """The gaps that come from code out of sight, in the run or in its graph."""
    entry = event.at.entry
    for cutoff in trace.cutoffs:
        if cutoff.entry is entry and not cutoff.ends_entry:
            yield f"The call at {cutoff.site.place()} was not followed: {cutoff.reason.value}."
    if _has_made_up_arguments(entry) and entry.function:
        yield f"No caller of the code at {entry.function.place()} is in sight, so its arguments are unknown."
    if is_in_doubt(answers.defaults.of(event.at.guard)):
        yield f"The way to {event.at.site.place()} rests on code that is out of sight."
    yield from answers.doubts
    if loop := _among(answers.loops, trace.sampling.optional):
        if not (event.at.loop and event.at.loop.lies_in(loop)):
            yield f"The loop at {loop.place()} may have no pass."
    places = list(answers.unseen)
    for site in places[:MAX_PLACES]:
        yield f"The graph goes out of sight at {site.quoted(40)}, {site.place()}."
    if len(places) > MAX_PLACES:
        yield f"It does so at {len(places) - MAX_PLACES} more places."


def _has_made_up_arguments(entry: Entry) -> bool:
    node = entry.start
    return node is not None and not (isinstance(node, ast.FunctionDef) and not node.args.args)


def of_parts(
    event: Backward, parts: list[Part], answers: Answers, each: dict[Tensor, Answer], counter: Counter
) -> Iterator[str]:
    def named(has: Callable[[Tensor], object]) -> str:
        return listed([part.name for part in parts if any(map(has, part.leaves))])

    place = event.at.site.place()
    if names := named(lambda leaf: leaf in answers.occasional):
        yield f"Whether {place} reaches {names} depends on values that are unknown."
    if names := named(lambda leaf: len({leaf in reached for reached in answers.passes}) > 1):
        yield f"Only some passes of {place} reach {names}."
    if names := named(lambda leaf: leaf in answers.since_frozen):
        yield f"Between the forward pass and {place}, {names} may have been frozen."
    doubts = (fate.doubt for leaf, fate in answers.fates.items() if leaf in each and not fate.optimizers)
    yield from filter(None, doubts)
    for part in parts:
        yield from _of_part(part, counter)
    if not answers.unseen and (names := named(lambda leaf: leaf in answers.assumed)):
        yield f"That {place} reaches {names} rests on code that is out of sight."


def _of_part(part: Part, counter: Counter) -> Iterator[str]:
    for leaf in part.leaves:
        if (making := leaf.making) is None:
            continue
        if loop := counter.sampled_loop(leaf):
            yield f"The loop at {loop.place()} was sampled, so the layers that it makes cannot be counted."
        elif counter.of(leaf) is None:
            yield f"The parameters of `{part.name}`, {leaf.site.place()}, cannot be counted."
        if making.opened_at is not None:
            yield f"Which parameters are picked at {making.opened_at.place()} is unknown."
        if loop := _among([making.toggled_in], counter.sampling.skipping):
            yield f"The loop at {loop.place()} was sampled, and may freeze or thaw more layers."


def _among(passes: Iterable[LoopPass | None], loops: set[Site]) -> Site | None:
    found = set()
    for inner in passes:
        while inner is not None:
            found.add(inner.loop)
            inner = inner.outer
    return min(found & loops, key=lambda loop: loop.span, default=None)


def of_the_rest(
    answers: Answers, each: dict[Tensor, Answer], names: Names, counter: Counter
) -> Iterator[str]:
    """The gaps about parameters that seem to get no gradient, but might on a pass that was not analysed."""
    known = (value for value in names.found if isinstance(value, Tensor) and value.is_parameter)
    unused = {leaf for leaf in known if leaf not in each and not counter.is_absent(leaf)}
    if loop := _among(answers.loops, counter.sampling.skipping):
        if any(_has_both(names, holder, unused, each) for holder in names.found):
            yield f"The loop at {loop.place()} was sampled, and may use more layers."
    if unused or any(answer.status in (Status.FROZEN, Status.CUT) for answer in each.values()):
        for waiting in counter.sampling.waiting.values():
            if _is_around(waiting.loop, counter) and not all(map(_changes_no_graph, waiting.branch)):
                yield f"No analysed pass takes the branch at {waiting.test.place()}, and another may."


def _has_both(names: Names, holder: Value, unused: set[Tensor], each: dict[Tensor, Answer]) -> bool:
    """Whether `holder` contains both used and unused parameters."""
    held = [leaf for _, part in names.members(holder) for leaf in (part, *names.parameters_in(part))]
    return not unused.isdisjoint(held) and not each.keys().isdisjoint(held)


def _is_around(inner: LoopPass | None, counter: Counter) -> bool:
    """Whether one of these passes belongs to a loop that holds the backward too."""
    while inner is not None and not (counter.loop and counter.loop.lies_in(inner.loop)):
        inner = inner.outer
    return inner is not None


def _changes_no_graph(code: Site) -> bool:
    node = code.node
    if isinstance(node, ast.Expr):
        return callee_name(node.value) in _CHANGE_NO_GRAPH
    return isinstance(node, ast.Break | ast.Continue | ast.Pass | ast.Raise)
