"""What hover says on a backward call."""

from __future__ import annotations

from gradsight.diagnostics.backwards import loss_expression
from gradsight.diagnostics.findings import Finding, Role
from gradsight.diagnostics.phrases import named
from gradsight.domain import shapes
from gradsight.domain.events import Backward, Clear, Step
from gradsight.domain.guards import ASSUMED, UNSURE
from gradsight.engine.analysis import Analysis
from gradsight.ide.hover_text import Hover
from gradsight.rules import backward_on_non_tensor
from gradsight.rules.catalog import RULES
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name
from gradsight.syntax.notebooks import is_notebook
from gradsight.syntax.text import Span


def describe(analysis: Analysis, call: Site, name: Span, events: list[Backward]) -> Hover | None:
    faults = [
        finding
        for root in analysis.roots(call.file.path)
        for finding in analysis.outcome(root).findings
        if _raises_at(finding, call) and (events or finding.rule == backward_on_non_tensor.RULE.name)
    ]
    if faults:
        return _on_fault(call, name, min(faults, key=lambda finding: finding.severity))
    if not events or analysis.trace(call.file.path) is None:  # with no trace, the rules may have crashed
        return None
    known = [event for event in events if _is_fully_known(event)]
    status = (
        "will run"
        if len(known) == len(events)
        else "no fault found, though part of the graph is out of sight"
    )
    lines = f"backward: {status}", *_explicit_gradient(events[0]), *_accumulation(events)
    return Hover(name, lines, is_backward=True)


def _on_fault(call: Site, name: Span, fault: Finding) -> Hover:
    path, told = fault.span.path, [fault.message]
    if path != call.file.path:
        place = path.name if is_notebook(path) else f"{path.name}:{fault.span.start.line}"
        told = [f"The fault is in {place}.", fault.distant_message]
    lines = f"backward: {'will' if fault.severity == 'error' else 'can'} fail", *told
    places = fault.span, *(place.span for place in fault.related)
    return Hover(name, lines, links=places, is_backward=True)


def _raises_at(finding: Finding, call: Site) -> bool:
    places = [finding.span, *(place.span for place in finding.related if place.role is Role.FAILING_BACKWARD)]
    return bool(finding.raises) and RULES[finding.rule].fails_backward and call.span in places


def _is_fully_known(event: Backward) -> bool:
    has_shapes = all(shapes.is_single(root.value.shape) or root.gradient is not None for root in event.roots)
    doubts = {ASSUMED.rank, UNSURE.rank}
    is_clean = not event.overwritten and not event.refreed and bool(event.reached)
    return (
        has_shapes and is_clean and not any(guard.ranks() & doubts for guard in set(event.reached.values()))
    )


def _explicit_gradient(event: Backward) -> list[str]:
    gradient = event.roots[0].gradient
    if gradient is None:
        return []
    name = named(loss_expression(event), "the output")
    made = getattr(gradient, "site", None)
    if made is not None and callee_name(made.node) in ("ones", "ones_like", "new_ones"):
        return [f"With a gradient of ones, it is the same as calling backward on the `.sum()` of {name}."]
    return [f"The gradient weights each element, as in backward on the sum of {name} times the gradient."]


def _accumulation(events: list[Backward]) -> list[str]:
    if events[0].function == "autograd.grad":
        return ["It returns the gradients, and leaves `.grad` alone."]
    if any(_shares_a_step(event) for event in events):
        return ["Gradients add up over several calls before the step, which equals one backward of the sum."]
    if any(event.at.entry.all(Step) for event in events):
        return [
            "It is the only backward before the step. Gradients add up in `.grad` until they are cleared."
        ]
    return ["Gradients add up in `.grad` over calls, which equals one backward of the summed losses."]


def _shares_a_step(event: Backward) -> bool:
    """Whether another backward adds to the same gradients with no step or clear in between."""
    events = event.at.entry.events
    index = events.index(event)
    for others in (events[index + 1 :], reversed(events[:index])):
        together = event.at.guard
        for other in others:
            if isinstance(other, Step | Clear):
                together &= ~other.at.guard
            elif (
                isinstance(other, Backward)
                and together & other.at.guard
                and other.function != "autograd.grad"
            ):
                if not event.leaves or event.leaves.keys() & other.leaves.keys():
                    return bool(event.at.entry.all(Step))
    return False
