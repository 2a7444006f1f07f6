"""What hover says. Anywhere else it says nothing, to sit well beside a type checker."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from gradsight.domain import shapes
from gradsight.domain.choices import options
from gradsight.domain.events import Backward, LossCall, Reduction
from gradsight.domain.guards import KNOWN, UNSURE
from gradsight.domain.tensors import Snapshot
from gradsight.domain.trace import ObservedValue, Trace
from gradsight.domain.values import Function, Instance, constant
from gradsight.engine.analysis import Analysis
from gradsight.fixes import losses, rewrites
from gradsight.ide import hover_backward
from gradsight.ide.hover_facts import (
    is_loss,
    most_telling,
    reductions_of,
    shapes_of,
    tells_shape,
    traces_of,
    verdict_on,
)
from gradsight.ide.hover_text import Hover
from gradsight.libraries.torch.losses import SPECS, Spec, spec_of
from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.text import Position, Span, UnreadableSource


def hover(analysis: Analysis, path: Path, position: Position) -> Hover | None:
    try:
        found = _name_at(analysis.project.file(path), position)
    except (UnreadableSource, RecursionError):
        return None
    if found is None:
        return None
    site, span, call = found
    traces = traces_of(analysis, path)
    lines = _lines(analysis, traces, site, call)
    if not lines and (focused := analysis.focused(path, position.line)):
        lines = _lines(analysis, [focused], site, call)
    return Hover(span, tuple(lines)) if lines else None


def _lines(analysis: Analysis, traces: list[Trace], site: Site, call: Site | None) -> list[str]:
    seen = [observed for trace in traces for observed in trace.observed.get(site.node, [])]
    lines = (
        (call and _on_call(analysis, traces, call))
        or _on_criterion(site, seen)
        or _on_loss(site, seen, traces)
    )
    return [*(lines or []), *_on_saved(site, seen, has_title=bool(lines))]


def _nodes_on_line(tree: ast.AST, line: int) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each node that touches a line, with its parent, without a walk through the whole file."""
    for child in ast.iter_child_nodes(tree):
        decorators = getattr(child, "decorator_list", None)
        first = decorators[0].lineno if decorators else getattr(child, "lineno", line)
        if first <= line <= getattr(child, "end_lineno", line):
            yield child, tree
            yield from _nodes_on_line(child, line)


def _name_at(file: SourceFile, position: Position) -> tuple[Site, Span, Site | None] | None:
    """The name, its last part, and the call if it is the one called."""
    for node, parent in _nodes_on_line(file.tree, position.line):
        if isinstance(node, ast.Name | ast.Attribute | ast.arg):
            site = Site(file, node)
            span = rewrites.name_span(site)
            if isinstance(node, ast.arg):
                span = span._replace(end=Position(span.start.line, span.start.column + len(node.arg)))
            if span.start <= position < span.end:
                return (
                    site,
                    span,
                    site.at(parent) if isinstance(parent, ast.Call) and parent.func is node else None,
                )
    return None


def _title(site: Site) -> str:
    node = site.node
    return (
        node.arg if isinstance(node, ast.arg) else node.attr if isinstance(node, ast.Attribute) else site.text
    )


def _either(names: Iterable[str]) -> str:
    return " or ".join(f"`{name}`" for name in names)


def _shapes(values: list[Snapshot]) -> str:
    return _either(shapes_of(values))


def _cited(site: Site) -> str:
    return f"{site.quoted()}, {site.place()}"


def _on_call(analysis: Analysis, traces: list[Trace], call: Site) -> list[str] | None:
    events = [
        event
        for trace in traces
        for entry in trace.entries
        for event in entry.events
        if event.at.site == call
    ]
    if lines := hover_backward.describe(
        analysis, call, [event for event in events if isinstance(event, Backward)]
    ):
        return lines
    if reductions := [
        event for event in events if isinstance(event, Reduction) and is_loss(event.before, event.after)
    ]:
        return _on_reduction(call, reductions)
    callee = call.at(call.node.func) if isinstance(call.node, ast.Call) else call
    computed = [event for event in events if isinstance(event, LossCall) and event.chosen_at == call]
    if computed:
        spec = next(spec for spec in SPECS if spec.function == computed[0].function)
        return _criterion_lines(callee, spec, {event.reduction for event in computed}, None)
    built = [seen for trace in traces for seen in trace.observed.get(call.node, [])]
    return _on_criterion(callee, [seen for seen in built if getattr(seen.value, "site", None) == call])


def _on_reduction(call: Site, events: list[Reduction]) -> list[str]:
    before, how = [event.before for event in events], events[0].operation
    name, verdict = (
        losses.named(rewrites.receiver(call) if not rewrites.argument(call, 0) else None),
        verdict_on(before),
    )
    title = f".{how}()"
    if verdict == "scalar":
        return [f"{title}: changes nothing, because {name} is already a scalar", *_facts(before)]
    if verdict == "unknown":
        return [f"{title}: {'averages' if how == 'mean' else 'adds up'} {name}, whose shape is unknown"]
    many = next(value for value in before if shapes.has_many(value.shape))
    action = f"{'averages' if how == 'mean' else 'adds up'} {losses.what_it_holds(many)}"
    lines = [
        f"{title}: {action}, from shape {_shapes([many])} to {_shapes([event.after for event in events])}"
    ]
    if verdict == "depends":
        lines.append(f"It changes nothing {'on one GPU' if losses.is_gathered(many) else 'for a scalar'}.")
    return lines


def _on_loss(site: Site, seen: list[ObservedValue], traces: list[Trace]) -> list[str] | None:
    values = most_telling(seen)
    if not is_loss(*values):
        return None
    verdict = verdict_on(values)
    many = next((value for value in values if shapes.has_many(value.shape)), None)
    leading = many or values[0]
    if many is not None and many.loss is not None and many.loss.gathered_at is not None:
        verdict, headline = "depends", "scalar on one GPU, one value per GPU on several"
        advice = [
            f"Gathered by {_cited(many.loss.gathered_at)}",
            _advice(many, traces),
            "The `.sum()` of these sums is exact."
            if many.loss.reduction == "sum"
            else "A mean of means is exact only if each GPU gets an equal share of the batch.",
            "PyTorch's warning about gathering scalars is harmless here.",
        ]
    elif many is not None and [dim for dim in many.shape if dim != 1] == [shapes.Batch.MASKED_SAMPLES]:
        verdict, headline = "depends", "one value for each sample that the mask selects"
        advice = [_advice(many, traces)]
    elif many is not None:
        headline = losses.what_it_holds(many) + (
            " on some paths, scalar on others" if verdict == "depends" else ""
        )
        advice = [_advice(many, traces)]
    elif verdict == "scalar":
        headline, advice = "", ["A `.mean()` or `.sum()` on it changes nothing."]
    else:
        headline, advice = "its shape comes from code that is out of sight", []
    origin = [f"From {_cited(leading.loss.chosen_at)}"] if leading.loss else []
    return [
        f"{_title(site)}: {verdict}{', ' if headline else ''}{headline}",
        *_facts(values),
        *origin,
        *advice,
    ]


def _advice(value: Snapshot, traces: list[Trace]) -> str:
    roots = (root for trace in traces for event in trace.all(Backward) for root in event.roots)
    if any(root.value.tensor is value.tensor and root.gradient is not None for root in roots):
        return "`backward()` accepts it, because it is given a gradient."
    return "`backward()` needs one number: use `.mean()` or `.sum()`."


def _facts(values: list[Snapshot]) -> list[str]:
    parts = [f"shape {_shapes(values)}"] if tells_shape(values) else []
    parts.append(f"reduction: {_either(reductions_of(values))}")
    if all(value.grad & KNOWN for value in values):
        parts.append("requires grad")
    elif not any(value.grad for value in values):
        parts.append("does not require grad")
    return [" · ".join(parts)]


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
                f"{_title(site)}: returns a loss: {verdict_on(criterion.returned)}",
                *_facts(criterion.returned),
            ]
    return None


def _criterion_lines(site: Site, spec: Spec, reductions: set[str], chosen_at: Site | None) -> list[str]:
    unreduced = "one value per element" if spec.unreduced == "element" else "one value per sample"
    results = {
        unreduced if name == "none" else "a loss of unknown shape" if name == "unknown" else "a scalar"
        for name in reductions
    }
    lines = [
        f"{_title(site)}: returns {' or '.join(sorted(results))}",
        f"reduction: {_either(sorted(reductions))}",
    ]
    if chosen_at is not None:
        lines.append(f"From {_cited(chosen_at)}")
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
                what = f"{_cited(saved.site)}, saves it for backward"
                advice = "Writing to it in place between there and the backward is not safe."
                return [f"{what}." if has_title else f"{_title(site)}: {what}", advice]
    return []
