"""What hover says on a loss. It always answers: for an unknown one, it names where sight was lost."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.losses import what_it_holds
from gradsight.domain import shapes
from gradsight.domain.blind_spots import BlindSpot, Obstacle
from gradsight.domain.choices import tensor_behind
from gradsight.domain.events import Backward, NonTensorBackward
from gradsight.domain.guards import ASSUMED
from gradsight.domain.inferences import InferredCall
from gradsight.domain.tensors import Snapshot, Tensor
from gradsight.domain.trace import ObservedValue, Trace
from gradsight.domain.values import Unknown, Value
from gradsight.ide.hover_facts import (
    Telling,
    is_loss,
    is_reached,
    most_telling,
    observed_at,
    reductions_by_terms,
    snapshots,
    verdict_on,
)
from gradsight.ide.hover_phrases import cited, either, facts, title_of
from gradsight.ide.hover_terms import Breakdown, breakdown
from gradsight.ide.hover_text import Hover
from gradsight.ide.loss_places import losses_beside
from gradsight.interp.core import sight
from gradsight.libraries.escapes import Reachable
from gradsight.syntax import variables
from gradsight.syntax.files import FunctionNode, Site
from gradsight.syntax.text import Span

MAX_NAMED = 3
_OBSTACLES = {
    Obstacle.CALL: "What that call returns is not known.",
    Obstacle.UNFOLLOWED: "That call was not followed.",
    Obstacle.WIDENING: "From there on, it has too many alternatives to tell apart.",
}


def describe(site: Site, span: Span, traces: list[Trace]) -> Hover | None:
    seen = observed_at(traces, site.node)
    telling = most_telling(seen, traces)
    values = snapshots(telling.seen)
    if not is_loss(*values) and not _goes_into_backward(site, traces):
        return None
    if verdict_on(values) == "unknown" and (passed := _as_passed(site, span, seen, traces)):
        return passed
    if not values:
        return _without_tensor(site, span, traces)
    return _told(site, span, telling, traces)


def _told(site: Site, span: Span, telling: Telling, traces: list[Trace], *caveats: str) -> Hover:
    terms = breakdown(site, telling.seen, traces)
    lines = (*_lines(site, telling.seen, terms, traces), *_limits(telling, traces), *caveats)
    return Hover(span, lines, is_unknown=verdict_on(snapshots(telling.seen)) == "unknown", table=terms.table)


def _as_passed(site: Site, span: Span, seen: list[ObservedValue], traces: list[Trace]) -> Hover | None:
    """The hover from what callers pass, for a parameter in an untaken branch such as `if use_amp`."""
    parameter = _parameter(site)
    if parameter is None or any(observed.entry.function is None for observed in seen):
        return None
    if not all(access.reads for access in variables.accesses(site)):
        return None
    telling = most_telling(observed_at(traces, parameter), traces)
    if verdict_on(snapshots(telling.seen)) == "unknown":
        return None
    caveat = "That is what the callers pass, though none of them gets to this line."
    return _told(site, span, telling, traces, caveat)


def _goes_into_backward(site: Site, traces: list[Trace]) -> bool:
    """Whether the name goes into a backward, here or as part of a later value of the same variable."""
    places = losses_beside(site, traces)
    if site.node in places:
        return True
    variable = getattr(site.node, "id", None) or getattr(site.node, "arg", None)
    later = [place for place in places if isinstance(place, ast.Name) and place.id == variable]
    if not is_reached(traces, site.node):
        return any(not is_reached(traces, place) for place in later)
    parts = _parts_of([observed.value for place in later for observed in observed_at(traces, place)])
    own = (observed.value for observed in observed_at(traces, site.node))
    return any(value in parts or tensor_behind(value) in parts for value in own)


def _parts_of(values: list[Value]) -> set[Value]:
    """The values, and all that they were added up from."""
    todo, parts = list(values), set(values)
    for value in todo:
        if tensor := tensor_behind(value):
            todo += (fresh := {tensor, *tensor.terms} - parts)
            parts |= fresh
    return parts


def _without_tensor(site: Site, span: Span, traces: list[Trace]) -> Hover:
    types = {
        event.type_name
        for trace in traces
        for event in trace.all(NonTensorBackward)
        if event.at.site.file is site.file and site.node in ast.walk(event.at.site.node)
    }
    if types:
        verdict = f"not a scalar tensor, but of type `{min(types)}`, which has no `backward()`"
    elif is_reached(traces, site.node):
        verdict = "unknown, it holds no tensor on the analysed runs"
    else:
        verdict = "unknown, no analysed run reaches this line"
    return Hover(span, (f"{title_of(site)}: {verdict}", "reduction: `unknown`"), is_unknown=not types)


def _lines(site: Site, seen: list[ObservedValue], terms: Breakdown, traces: list[Trace]) -> list[str]:
    values = snapshots(seen)
    verdict = verdict_on(values)
    many = next((value for value in values if shapes.has_many(value.shape)), None)
    leading = many or values[0]
    if many is not None and many.loss is not None and many.loss.gathered_at is not None:
        verdict, headline = "depends", "scalar on one GPU, one value per GPU on several"
        advice = [
            f"Gathered by {cited(many.loss.gathered_at)}",
            _advice(many, traces),
            "The `.sum()` of these sums is exact."
            if many.loss.reduction == "sum"
            else "A mean of means is exact only if each GPU gets an equal share of the batch.",
            "PyTorch's warning about gathering scalars is harmless here.",
        ]
    elif many is not None and [dim for dim in many.shape if dim != 1] == [shapes.Batch.MASKED_SAMPLES]:
        verdict, headline = "depends", "one value for each sample that the mask selects"
        advice = [_advice(many, traces)]
    elif many is not None and verdict != "unknown":
        headline = what_it_holds(many) + (" on some paths, scalar on others" if verdict == "depends" else "")
        advice = [_advice(many, traces)]
    elif verdict == "scalar":
        headline, advice = "", ["A `.mean()` or `.sum()` on it changes nothing."]
    else:
        headline, *advice = _why_unknown(site, seen)
        if many is not None:
            advice += [f"On some paths it holds {what_it_holds(many)}.", _advice(many, traces)]
    # The table gives the place of each term.
    is_told = terms.table and not many
    origin = [f"From {cited(leading.loss.chosen_at)}"] if leading.loss and not is_told else []
    return [
        f"{title_of(site)}: {verdict}{', ' if headline else ''}{headline}",
        *facts(values, reductions_by_terms(seen, traces)),
        *terms.notes,
        *origin,
        *([f"trains: {terms.trains}"] if terms.trains else []),
        *_inferences(seen),
        *advice,
    ]


def _limits(telling: Telling, traces: list[Trace]) -> Iterator[str]:
    configs = dict.fromkeys(
        config.name
        for trace in traces
        for config in trace.configs
        if any(seen.entry in trace.entries and seen.guard & config.runs for seen in telling.seen)
    )
    if configs:
        yield f"Under {' and '.join(list(configs)[:MAX_NAMED])}."
    if names := [f"`{name}`" for name in telling.defaults]:
        listed = ", ".join(names[:MAX_NAMED]) + (" and others" if names[MAX_NAMED:] else "")
        kept = "their defaults" if names[1:] else "its default"
        yield f"That is with {listed} at {kept}. Otherwise it is unknown."
    if telling.is_partial:
        yield "On some other runs it is unknown."


def _inferences(seen: list[ObservedValue]) -> list[str]:
    """A line for each call that jedi's type inference resolved, and whose result is in these values."""
    entries = dict.fromkeys(observed.entry for observed in seen if observed.guard.implies(ASSUMED))
    events = [event for entry in entries for event in entry.all(InferredCall)]
    parts = _parts_of([observed.value for observed in seen]) if events else set()
    direct = [e for e in events if any(tensor in parts for _, tensor in Reachable().add(e.result).tensors)]
    return [
        f"It rests on type inference: {cited(subject)}, is taken for {either(names)}."
        for subject, names in dict.fromkeys((event.subject, event.names) for event in direct or events[-1:])
    ]


def _advice(value: Snapshot, traces: list[Trace]) -> str:
    roots = (root for trace in traces for event in trace.all(Backward) for root in event.roots)
    if any(root.value.tensor is value.tensor and root.gradient is not None for root in roots):
        return "`backward()` accepts it, because it is given a gradient."
    return "`backward()` needs one number: use `.mean()` or `.sum()`."


def _why_unknown(site: Site, seen: list[ObservedValue]) -> list[str]:
    """Why the loss is unknown: the end of the hover's first line, then any further lines."""
    unknown = [observed for observed in seen if verdict_on(snapshots([observed])) == "unknown"]
    # Prefer a script's run, which has real arguments. Otherwise later values have come through more callers.
    real = [observed for observed in unknown if observed.entry.function is None]
    values = [observed.value for observed in real or reversed(unknown)]
    spots = (value.blind_spot for value in values if isinstance(value, Tensor | Unknown))
    spot = sight.most_telling(filter(None, spots)) or BlindSpot(site)
    lines = [f"sight was lost at {_place(spot.site)}"]
    if spot.callee and spot.callee.site.statement is not spot.site.statement:
        lines.append(f"What is called there comes from {_place(spot.callee.site)}.")
    elif spot.obstacle in _OBSTACLES:
        lines.append(_OBSTACLES[spot.obstacle])
    elif _parameter(spot.site):
        lines.append("No analysed caller tells what it is.")
    if spot.part and spot.part.node is not site.node:
        lines.append(f"It enters the loss as {cited(spot.part)}.")
    return lines


def _parameter(site: Site) -> ast.arg | None:
    scope = site.scope
    if not isinstance(site.node, ast.Name) or isinstance(site.node.ctx, ast.Store):
        return None
    declared = ast.iter_child_nodes(scope.args) if isinstance(scope, FunctionNode) else ()
    return next((node for node in declared if isinstance(node, ast.arg) and node.arg == site.node.id), None)


def _place(site: Site) -> str:
    if parameter := _parameter(site):
        return f"the parameter `{parameter.arg}`, {site.at(parameter).place()}"
    return cited(site)
