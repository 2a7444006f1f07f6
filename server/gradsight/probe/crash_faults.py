"""Turns the torch errors that `probe_runtime/refusals/` reports into the rules' own faults.

A builder gives None where the rule's message would not be known to be true. The crash is then a plain one.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

from gradsight.diagnostics.empty_gradients import Reason
from gradsight.diagnostics.findings import Finding
from gradsight.diagnostics.mentions import names_in
from gradsight.diagnostics.rule import Fault, Rule
from gradsight.diagnostics.scaler_states import Breach
from gradsight.diagnostics.unoptimized import Cause
from gradsight.domain.mismatches import Given, LayerMisfit, TargetMisfit
from gradsight.domain.value_events import Refusal
from gradsight.probe import none_sources
from gradsight.probe.causes import has_stand_ins
from gradsight.probe.instructions import places_of
from gradsight.probe.located import LocatedFault, is_backward
from gradsight.probe.places import Wanted, calling, site_at
from gradsight.probe.report import Json, Report, ReportedFault
from gradsight.project.files import Project
from gradsight.rules import (
    backward_fails,
    grad_is_none,
    grad_scaler_misuse,
    ineffective_clipping,
    layer_input_mismatch,
    parameter_not_optimized,
    scheduler_misuse,
    wrong_loss_target,
)
from gradsight.syntax import variables
from gradsight.syntax.files import FunctionNode, Site, own_nodes
from gradsight.syntax.navigation import (
    argument,
    assigned,
    is_same_expression,
    receiver,
    siblings,
    statement_of,
)

_is_step = calling("step")
_is_scaler_call = calling("step", "unscale_", "update")
_is_clip = calling("clip_grad_norm_", "clip_grad_value_")


class _Kind(NamedTuple):
    rule: Rule[Any]
    fault: Callable[[LocatedFault], Fault | None]
    wanted: Wanted | None = None  # picks the fault's node among those on its line


def finding_of(report: Report, project: Project, reported: ReportedFault) -> Finding | None:
    kind = KINDS[reported.kind]
    site = next(filter(None, (site_at(project, place, kind.wanted) for place in reported.stack)), None)
    if site is None or _may_be_the_stand_ins(report, reported):
        return None
    fault = kind.fault(LocatedFault(project, reported, site))
    return None if fault is None else kind.rule.report(fault)


def _may_be_the_stand_ins(report: Report, reported: ReportedFault) -> bool:
    if "depends_on_data" not in reported.facts or not has_stand_ins(report):
        return False
    # A layer may have been built for a size that was made up.
    return bool(reported.facts["depends_on_data"] or report.stand_ins.attributes)


def _beside(site: Site, wanted: Wanted) -> list[Site]:
    """The expressions in the function of `site` that match `wanted`, in source order."""
    nodes = (node for node in own_nodes(site.scope) if isinstance(node, ast.expr) and wanted(node))
    return sorted(map(site.at, nodes), key=lambda each: each.span)


def _next(site: Site, wanted: Wanted) -> Site | None:
    """The first match after `site`, found by syntax because the crash kept it from running."""
    return next((each for each in _beside(site, wanted) if site.span < each.span), None)


def _seen_from(site: Site, stack: list[Site | None]) -> Site | None:
    """The frame of `stack` that lies in the same function as `site`."""
    return next((each for each in stack if each and each.scope is site.scope), None)


def _given(seen: LocatedFault, facts: Json, made_at: Site | None, position: int, name: str) -> Given:
    code = argument(seen.site, position, name) if seen.facts["is_direct"] else None
    return Given(tuple(facts["shape"]), facts["dtype"], code, made_at)


def _loss_target(seen: LocatedFault) -> Fault:
    facts = seen.facts
    scores, target = (
        _given(seen, facts[role], seen.link(role), position, role)
        for position, role in enumerate(("input", "target"))
    )
    error = seen.reported.error
    misfit = TargetMisfit(facts["problem"], facts["function"], scores, target, error, facts["label"])
    return wrong_loss_target.WrongTarget(seen.site, seen.verdict, misfit)


def _layer_input(seen: LocatedFault) -> Fault | None:
    facts, built_at = seen.facts, seen.link("built", calling(seen.facts["layer"]))
    if built_at is None:  # the layer was copied or unpickled
        return None
    misfit = LayerMisfit(
        facts["problem"],
        facts["layer"],
        built_at,
        _given(seen, facts["given"], seen.link("made"), 0, "input"),
        seen.reported.error,
        facts.get("wanted"),
        facts.get("arrives"),
        facts.get("weights", ""),
        seen.link("sized"),
    )
    return layer_input_mismatch.MismatchedInput(seen.site, seen.verdict, misfit)


def _is_gradient(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "grad"


def _none_gradient(seen: LocatedFault) -> Fault | None:
    def sites(places: list[Any], wanted: Wanted | None = None) -> list[Site | None]:
        return [site_at(seen.project, place, wanted) for place in places_of([*filter(None, places)])]

    for facts in seen.facts["reads"]:
        (read,), callers = sites(facts["stack"][:1], _is_gradient), sites(facts["stack"][:0:-1])
        if read is not None and isinstance(read.node, ast.AugAssign):
            read = read.at(read.node.target)
        if read is None or not isinstance(read.node, ast.Attribute):
            continue
        if not none_sources.is_source(read, tuple(filter(None, callers)), seen.site, seen.reported.error):
            continue
        reason, cause = Reason[facts["reason"]], next(iter(sites([facts["cause"]])), None)
        backward, reordered = _seen_from(read, sites(facts["backward"], is_backward)), None
        if reason is Reason.EARLY and (later := _next(read, is_backward)):
            reordered = read, later
        elif reason is Reason.CLEARED and cause and (call := _seen_from(cause, [read, *callers])):
            reordered = cause, call
        return grad_is_none.MissingGradient(
            read,
            seen.verdict,
            reason,
            read.at(read.node.value),
            cause,
            seen.reported.error,
            None if seen.site.statement is read.statement else seen.site,
            backward,
            is_input=facts["is_input"],
            reordered=reordered,
        )
    return None


def _unreached_input(seen: LocatedFault) -> Fault:
    site, facts = seen.site, seen.facts
    tensor = argument(site, 1, "inputs") if calling("grad")(site.node) else None
    items = getattr(tensor and tensor.node, "elts", ())
    if len(items) == facts["inputs"] and not any(isinstance(item, ast.Starred) for item in items):
        tensor = site.at(items[facts["index"]])
    elif facts["inputs"] > 1:
        tensor = None
    reason, error = Reason[facts["reason"]], seen.reported.error
    return grad_is_none.MissingGradient(
        site, seen.verdict, reason, tensor, seen.link("cause"), error, None, site, is_derivative=True
    )


def _refused_gradients(seen: LocatedFault) -> Fault:
    refusal = Refusal(**seen.facts["refusal"])
    refusal = refusal._replace(shape=tuple(refusal.shape), wanted=tuple(refusal.wanted))
    start, applied = seen.link("definition"), seen.link("applied", calling("apply"))
    around = (start.node, *start.file.ancestors(start.node)) if start else ()
    function = next((node for node in around if isinstance(node, FunctionNode)), None)
    returns = [node for node in own_nodes(function) if isinstance(node, ast.Return)] if function else []
    if len(returns) > 1 and refusal.problem == "count":
        returns = [node for node in returns if len(getattr(node.value, "elts", [0])) == refusal.gradients]
    if applied is None:
        return backward_fails.FailedBackward(seen.site, seen.verdict, None)
    site = start.at(returns[0]) if start and len(returns) == 1 else applied
    if site is applied:  # the run does not tell which `return` it was
        refusal = refusal._replace(lacks_only_nones=False)
    return backward_fails.WrongGradients(site, seen.verdict, seen.facts["name"], refusal, applied, seen.site)


def _non_leaf(seen: LocatedFault) -> Fault | None:
    made = seen.link("made")
    return made and parameter_not_optimized.NonLeaf(seen.site, seen.verdict, made, seen.facts["is_moved"])


def _no_parameters(seen: LocatedFault) -> Fault:
    def is_container(node: ast.AST) -> bool:
        is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        return is_stored and getattr(node, "attr", "") == seen.facts["attribute"]

    layer = seen.link("layer")
    for stored in _beside(layer, is_container) if layer else ():
        return parameter_not_optimized.StrayWeight(
            stored, seen.verdict, Cause.PLAIN_CONTAINER, seen.site, raises=seen.reported.error
        )
    return parameter_not_optimized.NoParameters(seen.site, seen.verdict, seen.facts["is_frozen"])


def _empty_clip(seen: LocatedFault) -> Fault:
    site, verdict, given = seen.site, seen.verdict, argument(seen.site, 0, "parameters")
    if not seen.facts["has_gradients"]:
        backwards, steps = _beside(site, is_backward), _beside(site, _is_step)
        step = next((each for each in steps if backwards and backwards[0].span < each.span), None)
        if step and not backwards[0].span < site.span < step.span:
            is_early = site.span < backwards[0].span
            return ineffective_clipping.MisplacedClip(
                site, verdict, is_early, backwards[0], step, site, step, raises=True
            )
    elif seen.facts["is_iterator"] and given and isinstance(given.node, ast.Name):
        accesses = variables.accesses(given)
        made = [given.file.parents[access.node] for access in accesses if not access.reads]
        first = given.at(next(access.node for access in accesses if access.reads))
        if len(made) == 1 and isinstance(made[0], ast.Assign) and (first != given or seen.facts["steps"]):
            user = first.file.parents[first.node]
            used_at = first.at(user) if isinstance(user, ast.Call) else first
            return ineffective_clipping.UsedUpParameters(
                site, verdict, given.at(made[0].value), used_at, True
            )
    return ineffective_clipping.NoGradients(site, verdict)


def _of_same_scaler(site: Site, method: str) -> Wanted:
    scaler = receiver(site)

    def is_wanted(node: ast.AST) -> bool:
        callee = node.func if isinstance(node, ast.Call) else None
        is_method = isinstance(callee, ast.Attribute) and callee.attr == method
        return (
            is_method and scaler is not None and is_same_expression(getattr(callee, "value", 0), scaler.node)
        )

    return is_wanted


def _skip(unscale: Site, step: Site) -> Site | None:
    """The `if` test after `unscale_` that skips the step, such as one on the gradient norm."""
    block, measured = siblings(statement_of(unscale)), set[str]()
    for node in block[block.index(unscale.statement) :]:
        if step.span < unscale.at(node).span:
            break
        measured |= names_in(assigned(node))
        if isinstance(node, ast.If):
            guards_step = node in step.file.ancestors(step.node) and measured & names_in([node.test])
            if guards_step or isinstance(node.body[-1], ast.Continue | ast.Return):
                return unscale.at(node.test)
    return None


def _scaler_order(seen: LocatedFault) -> Fault | None:
    site, breach, other = seen.site, Breach[seen.facts["breach"]], seen.link("earlier", _is_scaler_call)
    backward = seen.link("backward", is_backward) if seen.facts["has_gradients"] else None
    if breach is Breach.UNSCALED_BACKWARD and backward and not calling("update")(site.node):
        return grad_scaler_misuse.OutOfOrder(backward, seen.verdict, breach, site, seen.reported.error)
    if breach in (Breach.UNSCALED_BACKWARD, Breach.UNSCALED_TOO_EARLY):
        # Either `unscale_` raised before any backward, or `step` did after an `unscale_` found no gradients.
        if breach is Breach.UNSCALED_TOO_EARLY and other is not None:
            site, other = other, backward
        else:
            other = _next(site, is_backward)
        if other is None or not calling("unscale_")(site.node):
            return None
        breach = Breach.UNSCALED_TOO_EARLY
    steps, updates = (_beside(site, _of_same_scaler(site, name)) for name in ("step", "update"))
    step = next((each for each in steps if site.span < each.span), steps[0] if steps else None)
    clip = _next(site, _is_clip)
    return grad_scaler_misuse.OutOfOrder(
        site,
        seen.verdict,
        breach,
        other,
        seen.reported.error,
        step=step,
        clip=clip if clip and step and clip.span < step.span else None,
        skip=_skip(site, step) if step and breach is Breach.UNSCALED_TWICE else None,
        update=next(iter(updates), None),
    )


def _no_metric(seen: LocatedFault) -> Fault | None:
    made, backward = seen.link("made"), _seen_from(seen.site, seen.links("backward", is_backward))
    loss = (argument(backward, 0) or receiver(backward)) if backward and is_backward(backward.node) else None
    loss = loss if loss and isinstance(loss.node, ast.Name) else None
    return made and scheduler_misuse.MissingMetric(seen.site, seen.verdict, made, loss)


def _overrun(seen: LocatedFault) -> Fault:
    return scheduler_misuse.Overrun(seen.site, seen.verdict, seen.link("made"), seen.facts["length"])


KINDS = {
    "loss-target": _Kind(wrong_loss_target.RULE, _loss_target, lambda node: isinstance(node, ast.Call)),
    "layer-input": _Kind(layer_input_mismatch.RULE, _layer_input),
    "none-gradient": _Kind(grad_is_none.RULE, _none_gradient, lambda node: isinstance(node, ast.stmt)),
    "unreached-input": _Kind(grad_is_none.RULE, _unreached_input, calling("grad")),
    "refused-gradients": _Kind(backward_fails.RULE, _refused_gradients, is_backward),
    "non-leaf": _Kind(parameter_not_optimized.RULE, _non_leaf),
    "no-parameters": _Kind(parameter_not_optimized.RULE, _no_parameters),
    "empty-clip": _Kind(ineffective_clipping.RULE, _empty_clip, _is_clip),
    "scaler-order": _Kind(grad_scaler_misuse.RULE, _scaler_order, _is_scaler_call),
    "no-metric": _Kind(scheduler_misuse.RULE, _no_metric, _is_step),
    "overrun": _Kind(scheduler_misuse.RULE, _overrun, _is_step),
}
