"""What hover says. Anywhere else it says nothing, to sit well beside a type checker."""

from __future__ import annotations

import ast
from dataclasses import replace
from pathlib import Path

from gradsight.diagnostics.losses import is_gathered, what_it_holds
from gradsight.diagnostics.phrases import named
from gradsight.domain import shapes
from gradsight.domain.choices import options
from gradsight.domain.events import Backward, LossCall, Reduction
from gradsight.domain.guards import UNSURE
from gradsight.domain.trace import Event, ObservedValue, Trace
from gradsight.domain.values import Function, Instance, Unknown, constant
from gradsight.engine import excerpts
from gradsight.engine.analysis import Analysis
from gradsight.ide import hover_backward, hover_loss, hover_optimizer, hover_tensor
from gradsight.ide.hover_facts import (
    is_loss,
    is_reached,
    observed_at,
    traces_of,
    traces_under_other_configs,
    verdict_on,
)
from gradsight.ide.hover_phrases import cited, either, facts, shape_list, title_of
from gradsight.ide.hover_text import Hover
from gradsight.ide.hovered_names import Name, hovered_name
from gradsight.libraries.torch.losses import SPECS, Spec, spec_of
from gradsight.syntax import navigation
from gradsight.syntax.files import Site
from gradsight.syntax.text import Position


def hover(analysis: Analysis, path: Path, position: Position, on_tensors: bool = True) -> Hover | None:
    if (name := hovered_name(analysis.project, path, position)) is None:
        return None
    at_hand: dict[Path, Trace] = {}
    found = _about_training(analysis, path, name, at_hand)
    if on_tensors and (found is None or found.is_plain_tensor):
        if line := hover_tensor.describe(name.site, at_hand):
            saved = _on_saved(name.site, observed_at(list(at_hand.values()), name.site.node), has_title=True)
            return Hover(name.span, (f"{title_of(name.site)}: {line}", *saved), is_plain_tensor=True)
    return found


def _about_training(analysis: Analysis, path: Path, name: Name, first: dict[Path, Trace]) -> Hover | None:
    """The hover on a loss, a backward, a criterion or an optimizer. `first` gets the traces that it read."""
    found = None
    for script, trace in traces_of(analysis, path):
        first[script] = trace
        found = _on_name(analysis, traces := list(first.values()), name)
        if _is_settled(found, name, traces):
            return found
    found = found if first else _on_name(analysis, [], name)
    return (found and found.is_unknown and _on_unknown(analysis, first, name)) or found


def _on_unknown(analysis: Analysis, first: dict[Path, Trace], name: Name) -> Hover | None:
    traces, found = list(first.values()), None
    reached = is_reached(traces, name.site.node)
    if not reached and (found := _on_unreached(analysis, name)):
        return found
    for trace in traces_under_other_configs(analysis, first, reached):
        traces.append(trace)
        found = _on_name(analysis, traces, name)
        if found and not found.is_unknown:
            return found
    return found


def _on_unreached(analysis: Analysis, name: Name) -> Hover | None:
    found = hover_loss.describe(name.site, name.span, [excerpts.trace_to(analysis.project, name.site)])
    if found is None or found.is_unknown:
        return None
    caveat = "No analysed run reaches this line, so only the statements that lead to it were read."
    return replace(found, lines=(*found.lines, caveat))


def _is_settled(found: Hover | None, name: Name, traces: list[Trace]) -> bool:
    """Whether the answer is final, so that no more callers need to be analysed."""
    if found is not None:
        return not found.is_unknown and not found.is_backward
    values = [observed.value for observed in observed_at(traces, name.site.node)]
    return is_reached(traces, name.site.node) and not any(isinstance(value, Unknown) for value in values)


def _on_name(analysis: Analysis, traces: list[Trace], name: Name) -> Hover | None:
    site, span, call = name
    events = [e for trace in traces for e in trace.all(Event) if e.at.site == call] if call else []
    backwards = [event for event in events if isinstance(event, Backward)]
    if call and (on_backward := hover_backward.describe(analysis, call, span, backwards)):
        return on_backward
    seen = observed_at(traces, site.node)
    lines = (call and _on_call(traces, call, events)) or _on_criterion(site, seen)
    lines = lines or hover_optimizer.describe(site, traces)
    found = Hover(span, tuple(lines)) if lines else hover_loss.describe(site, span, traces)
    if found is None and isinstance(item := site.file.parents[site.node], ast.Subscript):
        found = hover_loss.describe(site.at(item), span, traces)  # the `losses` of `losses["total"]`
    saved = _on_saved(site, seen, has_title=found is not None)
    if found is None:
        return Hover(span, tuple(saved), is_plain_tensor=True) if saved else None
    return replace(found, lines=(*found.lines, *saved))


def _on_call(traces: list[Trace], call: Site, events: list[Event]) -> list[str] | None:
    if reductions := [
        event for event in events if isinstance(event, Reduction) and is_loss(event.before, event.after)
    ]:
        return _on_reduction(call, reductions)
    callee = call.at(call.node.func) if isinstance(call.node, ast.Call) else call
    computed = [event for event in events if isinstance(event, LossCall) and event.chosen_at == call]
    if computed:
        spec = next(spec for spec in SPECS if spec.function == computed[0].function)
        return _criterion_lines(callee, spec, {event.reduction for event in computed}, None)
    built = observed_at(traces, call.node)
    return _on_criterion(callee, [seen for seen in built if getattr(seen.value, "site", None) == call])


def _on_reduction(call: Site, events: list[Reduction]) -> list[str]:
    before, how = [event.before for event in events], events[0].operation
    name, verdict = (
        named(navigation.receiver(call) if not navigation.argument(call, 0) else None),
        verdict_on(before),
    )
    title = f".{how}()"
    if verdict == "scalar":
        return [f"{title}: changes nothing, because {name} is already a scalar", *facts(before)]
    if verdict == "unknown":
        return [f"{title}: {'averages' if how == 'mean' else 'adds up'} {name}, whose shape is unknown"]
    many = next(value for value in before if shapes.has_many(value.shape))
    action = f"{'averages' if how == 'mean' else 'adds up'} {what_it_holds(many)}"
    after = shape_list([event.after for event in events])
    lines = [f"{title}: {action}, from shape {shape_list([many])} to {after}"]
    if verdict == "depends":
        lines.append(f"It changes nothing {'on one GPU' if is_gathered(many) else 'for a scalar'}.")
    return lines


def _on_criterion(site: Site, seen: list[ObservedValue]) -> list[str] | None:
    values = [(observed, getattr(observed.value, "found", None) or observed.value) for observed in seen]
    criteria = [
        (s, value) for s, value in values if isinstance(value, Instance) and value.cls.find("forward")
    ]
    for observed, criterion in criteria:
        spec = spec_of(criterion.cls)
        if spec is not None and not isinstance(criterion.cls.find("forward"), Function):
            chosen = criterion.attributes.get("reduction", criterion)
            reductions = {str(constant(option, "unknown")) for _, option in options(chosen, observed.guard)}
            return _criterion_lines(site, spec, reductions, criterion.state)
        if criterion.returned and is_loss(*criterion.returned):
            return [
                f"{title_of(site)}: returns a loss: {verdict_on(criterion.returned)}",
                *facts(criterion.returned),
            ]
    return None


def _criterion_lines(site: Site, spec: Spec, reductions: set[str], chosen_at: Site | None) -> list[str]:
    unreduced = "one value per element" if spec.unreduced == "element" else "one value per sample"
    results = {
        unreduced if name == "none" else "a loss of unknown shape" if name == "unknown" else "a scalar"
        for name in reductions
    }
    lines = [
        f"{title_of(site)}: returns {' or '.join(sorted(results))}",
        f"reduction: {either(sorted(reductions))}",
    ]
    if chosen_at is not None:
        lines.append(f"From {cited(chosen_at)}")
    return [*lines, f"Its input must be {spec.expects}."] if spec.expects else lines


def _is_target(site: Site, write: Site) -> bool:
    return isinstance(write.node, ast.AugAssign) and write.node.target is site.node


def _on_saved(site: Site, seen: list[ObservedValue], has_title: bool) -> list[str]:
    for observed in seen:
        if (value := observed.snapshot) is None:
            continue
        storage = value.tensor.storage
        # The `x` of `x += y` is seen after the write, but what matters is who saved it before.
        is_written = value.version > 0 and _is_target(site, storage.writes[value.version - 1].at.site)
        for saved in storage.saves:
            if saved.version == value.version - is_written and saved.guard & observed.guard & ~UNSURE:
                what = f"{cited(saved.site)}, saves it for backward"
                advice = "Writing to it in place between there and the backward is not safe."
                return [f"{what}." if has_title else f"{title_of(site)}: {what}", advice]
    return []
