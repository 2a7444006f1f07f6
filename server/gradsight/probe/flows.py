"""The flow of each backward that a run measured."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gradsight.engine.analysis import Analysis
from gradsight.flow.model import Flow, Group, Optimizer, Status
from gradsight.flow.of_file import flows_of_file
from gradsight.probe.flow_groups import MeasuredGroup, measured_groups
from gradsight.probe.flow_terms import Locator, measured_terms
from gradsight.probe.located import is_backward
from gradsight.probe.measurements import Cause, Measurement
from gradsight.probe.places import line_name, site_at
from gradsight.probe.report import Report
from gradsight.project.files import Project
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, receiver

MAX_NAMED = 3  # groups that one sentence names


def flows_of_run(report: Report, analysis: Analysis, script: Path | None) -> tuple[list[Flow], list[str]]:
    """The measured flows, and notes on the numbers that could not be measured."""
    project = analysis.project
    by_stack: dict[object, Measurement] = {}
    for measured in report.measurements.values():  # if several processes report one stack, keep the first
        by_stack.setdefault(tuple(measured.stack), measured)
    static = _static_flows(analysis, script) if script and by_stack else []
    locate = functools.cache(functools.partial(site_at, project))
    flows, notes = [], []
    for measured in by_stack.values():
        # With --call no code of the user's runs the backward.
        places = [*measured.stack, *(step.stack[-1] for part in measured.parts for step in part.steps)]
        if call := next(filter(None, (site_at(project, place, is_backward) for place in places)), None):
            same = [other.stack for other in by_stack.values() if other.stack[:1] == measured.stack[:1]]
            twin = _twin(measured, call, static, locate, is_only=len(same) == 1)
            flow, groups = _flow(measured, call, twin, script or call.file.path, locate)
            # One helper may run the backward of several losses.
            own = (place for place in measured.stack if not all(place in stack for stack in same))
            if (caller := next(own, None)) and (site := locate(caller)):
                condition = f"it is called from {line_name(project, caller.path, caller.line)}"
                flow = replace(flow, caller=site.span, conditions=(condition,))
            flows.append(flow)
            notes += _notes(flow, groups, project)
    return flows, notes


def _static_flows(analysis: Analysis, script: Path) -> list[Flow]:
    if script not in analysis.watched:  # only a watched trace records what a flow needs
        analysis = Analysis(analysis.project.with_texts({}), [script])
    return flows_of_file(analysis, script).flows


def _flow(
    measured: Measurement, call: Site, twin: Flow | None, script: Path, locate: Locator
) -> tuple[Flow, list[MeasuredGroup]]:
    twin = twin or Flow(call.span, script, _loss(call, measured), (), ())
    terms = measured_terms(measured.parts, twin.terms, call, locate)
    groups = measured_groups(measured, terms, locate)
    groups = [each._replace(group=_renamed(each.group, groups, twin.groups)) for each in groups]
    used = {name for group, _ in groups for name in group.optimizers}
    places = {name: place and locate(place) for name, place in measured.optimizers.values() if name in used}
    optimizers = tuple(Optimizer(name, site.span if site else None) for name, site in places.items())
    unknown = _listed([group for group, _ in groups if group.status is Status.UNKNOWN])
    gaps = [f"The run ended before it showed whether anything updates {unknown}."] if unknown else []
    # The run cannot trace a plain number back, but the analysis can if it knows the term.
    numbers = [term for term, parts in terms if not all(measured.parts[part].is_tensor for part in parts)]
    known = {term.name for term in twin.terms} & {term.name for term in numbers}
    gaps += (
        f"`{term.name}` is a plain number, so the run cannot tell what it was computed from."
        for term in numbers
        if term.name not in known or not twin.is_complete
    )
    every = _with_cut([group for group, _ in groups], twin.groups, known)
    flow = Flow(
        twin.span, script, twin.loss, tuple(term for term, _ in terms), every, optimizers, tuple(gaps)
    )
    return flow, groups


def _with_cut(groups: list[Group], static: Sequence[Group], terms: set[str]) -> tuple[Group, ...]:
    """Add the analysis's cut links for `terms`, which are plain numbers that the run could not trace."""
    found = {group.name: group for group in groups}
    for other in static:
        links = tuple(link for link in other.links if link.term in terms and link.term not in other.terms)
        if links and (same := found.get(other.name)):
            found[other.name] = replace(same, links=same.links + links)
        elif links == other.links != () and not any(_overlap(other.name, name) for name in found):
            found[other.name] = other
    return tuple(found.values())


def _overlap(*names: str) -> bool:
    shorter, longer = sorted((name.partition("[")[0] for name in names), key=len)
    return f"{longer}.".startswith(f"{shorter}.")


def _twin(
    measured: Measurement, call: Site, static: list[Flow], locate: Locator, is_only: bool
) -> Flow | None:
    """The analysis's flow for this backward. Under a framework it lies at the `return`, so match by terms."""
    places = [place for part in measured.parts for step in part.steps for place in step.stack]
    spans = {site.span for site in map(locate, places) if site}

    def shared(flow: Flow) -> int:
        return sum(term.span in spans for term in flow.terms)

    callers = {None, *(site.span for site in map(locate, measured.stack) if site)}
    static = [flow for flow in static if flow.caller in callers]
    there = [flow for flow in static if flow.span == call.span and (is_only or shared(flow))]
    if not there and not is_backward(call.node):
        there = [flow for flow in static if shared(flow)]
    return max(there, key=shared, default=None)


def _loss(call: Site, measured: Measurement) -> str:
    given = None
    if is_backward(call.node):
        given = argument(call, 0, "tensors", "loss") if measured.is_argument else None
        given = given or receiver(call)
    return given.text if given else "the loss"


def _renamed(group: Group, all_: list[MeasuredGroup], static: Sequence[Group]) -> Group:
    """Give the group the analysis's name for the same module, since a module may have several names."""

    def is_same(other: Group) -> bool:
        return (other.span, other.tensors) == (group.span, group.tensors)

    same = [other for other in static if is_same(other)]
    if group.span is None or len(same) != 1 or sum(is_same(other) for other, _ in all_) != 1:
        return group
    is_taken = any(other.name == same[0].name for other, _ in all_)
    return group if is_taken else replace(group, name=same[0].name)


def _notes(flow: Flow, groups: list[MeasuredGroup], project: Project) -> list[str]:
    behind: dict[Cause, list[Group]] = {}
    for group, obstacles in groups:
        for obstacle in obstacles[:1]:
            behind.setdefault(obstacle, []).append(group)
    backward = line_name(project, flow.span.path, flow.span.start.line)
    return [
        f"For the backward at {backward}, the terms' own gradients in {_listed(listed)} are left out, "
        f"because of {what}{f' at {line_name(project, place.path, place.line)}' if place else ''}."
        for (what, place), listed in behind.items()
    ]


def _listed(groups: list[Group]) -> str:
    more = f" and {len(groups) - MAX_NAMED} more" if len(groups) > MAX_NAMED else ""
    return ", ".join(f"`{group.name}`" for group in groups[:MAX_NAMED]) + more
