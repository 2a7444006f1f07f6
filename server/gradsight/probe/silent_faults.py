"""Turns the silent faults that `probe_runtime/silent/` reports into the rules' own faults."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from gradsight.diagnostics.backwards import BackwardSite
from gradsight.diagnostics.clip_effects import UNLIKELY_LIMIT
from gradsight.diagnostics.rule import Fault, Rule
from gradsight.diagnostics.scaler_states import Breach
from gradsight.diagnostics.unoptimized import Cause
from gradsight.domain.tensors import Cut
from gradsight.fixes import modes
from gradsight.probe.located import LocatedFault, is_backward
from gradsight.probe.places import Wanted, calling, site_at
from gradsight.rules import (
    backward_fails,
    detached_loss,
    grad_scaler_misuse,
    ineffective_clipping,
    parameter_not_optimized,
    parameter_without_gradient,
    scheduler_misuse,
    step_order,
    unscaled_accumulation,
    wrong_train_mode,
)
from gradsight.syntax.files import FunctionNode, Site, own_nodes
from gradsight.syntax.navigation import (
    argument,
    assigned,
    callee_name,
    is_same_expression,
    receiver,
    siblings,
    statement_of,
)

_is_step = calling("step")
_is_clip = calling("clip_grad_norm_", "clip_grad_value_", "clip_grad_norm")
_CAUSES = {"container": Cause.PLAIN_CONTAINER, "computed": Cause.COMPUTED, "late": Cause.MADE_LATE}


def _step(seen: LocatedFault) -> Site:
    return seen.link("step", _is_step) or seen.site


def _backward(seen: LocatedFault) -> Site:
    return seen.link("backward", is_backward) or seen.site


def _definition(site: Site) -> Site | None:
    """The function definition at or around `site`, which may be on a decorator's line."""
    around = (site.node, *site.file.ancestors(site.node))
    return next((site.at(node) for node in around if isinstance(node, FunctionNode)), None)


def _stored(seen: LocatedFault) -> Site:
    """Where the fault's attribute is assigned: at the fault, or else in a function on its stack."""
    sites = filter(None, (site_at(seen.project, place) for place in seen.reported.stack))
    for site in (seen.site.at(seen.site.statement), *filter(None, map(_definition, sites))):
        for node in ast.walk(site.node):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                if node.attr == seen.facts["attribute"]:
                    return site.at(node)
    return seen.site


def _stray_weight(seen: LocatedFault) -> Fault:
    site, cause = _stored(seen), _CAUSES[seen.facts["cause"]]
    made: tuple[Site, ...] = (seen.site,)
    if cause is Cause.COMPUTED:
        calls = (node for node in ast.walk(site.statement) if callee_name(node) == "Parameter")
        made = (*(site.at(node) for node in calls if isinstance(node, ast.Call)), seen.site)
    optimizer, has_modules = seen.link("optimizer"), seen.facts["has_modules"]
    return parameter_not_optimized.StrayWeight(site, seen.verdict, cause, optimizer, made, has_modules)


def _wrong_network(seen: LocatedFault) -> Fault:
    stores = [
        seen.site.at(node)
        for node in own_nodes(seen.site.scope)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == seen.facts["name"]
    ]
    network = max(stores, key=lambda site: site.span, default=None) or seen.link("network")
    return parameter_not_optimized.WrongNetwork(
        seen.site, seen.verdict, _backward(seen), network, seen.link("twin")
    )


def _cleared(seen: LocatedFault) -> Fault:
    return step_order.EmptyStep(seen.site, seen.verdict, _backward(seen))


def _never_stepped(seen: LocatedFault) -> Fault:
    for node in own_nodes(seen.site.scope):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Attribute) and node.value.attr == "step":
            return step_order.MissingBrackets(seen.site.at(node.value), seen.verdict, is_step=True)
    return step_order.MissingStep(seen.site, seen.verdict, seen.link("optimizer") or seen.site, None)


def _checkpoint(seen: LocatedFault) -> Fault:
    return parameter_without_gradient.CutByCheckpoint(seen.site, seen.verdict, seen.link("optimizer"))


def _idle_optimizer(seen: LocatedFault) -> Fault:
    return parameter_without_gradient.IdleOptimizer(seen.site, seen.verdict, _backward(seen), _step(seen))


def _awaited_layer(seen: LocatedFault) -> Fault:
    wrapper = seen.link("wrapper") or seen.site
    return parameter_without_gradient.UnusedLayer(_stored(seen), seen.verdict, None, None, wrapper, True)


def _scaler(seen: LocatedFault) -> Fault:
    site, step = seen.site, seen.link("step", calling("step", "unscale_"))
    breach = Breach[seen.facts["breach"]]
    other = step if breach is Breach.UNSCALED_BACKWARD else seen.link("other", is_backward)
    call = site if step is not None and step.scope is site.scope else None
    scaling = seen.link("scaling", calling("scale"))
    update = scaling and _update_beside(site, scaling)
    return grad_scaler_misuse.OutOfOrder(
        site, seen.verdict, breach, other, call=call, step=step, scaling=scaling, update=update
    )


def _update_beside(site: Site, scaling: Site) -> Site | None:
    """The scaler's `update()` in the same function, so that a fix does not add a second one."""
    scaler = receiver(scaling)
    for node in own_nodes(site.scope):
        if isinstance(node, ast.Call) and callee_name(node) == "update":
            owner = receiver(site.at(node))
            if owner and scaler and is_same_expression(owner.node, scaler.node):
                return site.at(node)
    return None


def only_measures(seen: LocatedFault) -> bool:
    """Whether the clip only measures the norm: its limit is high, and the code uses its result."""
    is_kept = not isinstance(seen.site.file.parents.get(seen.site.node), ast.Expr)
    return is_kept and bool(seen.facts.get("clip_limit", 0) >= UNLIKELY_LIMIT)


def _spent_clip(seen: LocatedFault) -> Fault:
    given = argument(seen.site, 0, "parameters") or seen.site
    statements = (node for node in own_nodes(given.scope) if isinstance(node, ast.Assign))
    values = [each.value for each in statements if is_same_expression(assigned(each), [given.node])]
    iterator = given.at(values[0]) if len(values) == 1 else given
    return ineffective_clipping.UsedUpParameters(seen.site, seen.verdict, iterator, seen.link("read"))


def _other_clip(seen: LocatedFault) -> Fault:
    return ineffective_clipping.OtherParameters(seen.site, seen.verdict, _step(seen), seen.link("optimizer"))


def _misplaced_clip(seen: LocatedFault) -> Fault:
    site, step = seen.site, _step(seen)
    return ineffective_clipping.MisplacedClip(
        site, seen.verdict, seen.facts["is_early"], _backward(seen), step, site, step
    )


def _early_schedule(seen: LocatedFault) -> Fault:
    site, step = seen.site, _step(seen)
    # The statement of the scheduler's own block that holds the training.
    around = (
        node for node in (step.node, *step.file.ancestors(step.node)) if node in siblings(statement_of(site))
    )
    return scheduler_misuse.EarlyStep(site, seen.verdict, step, site, step.at(next(around, step.node)))


def _replaced_optimizer(seen: LocatedFault) -> Fault:
    made, new = seen.link("made") or seen.site, seen.link("new") or seen.site
    return scheduler_misuse.ReplacedOptimizer(seen.site, seen.verdict, made, new, _step(seen), (made, new))


def _left_in_eval(seen: LocatedFault) -> Fault:
    call = seen.link("use")
    module = call and modes.module_in(call, is_method=False)
    return wrong_train_mode.WrongMode(
        seen.site,
        seen.verdict,
        "left in eval",
        tuple(seen.facts["layers"]),
        seen.link("layer"),
        use=call,
        module=module,
        stretch=call and statement_of(call),
    )


def _cut(seen: LocatedFault) -> Fault:
    site, how, used = seen.site, seen.facts["how"], seen.link("used") or seen.site
    kind = detached_loss.DetachedTerm if seen.facts["is_term"] else detached_loss.DetachedPath
    is_derivative = how == "create_graph" and callee_name(site.node) == "grad"
    return kind(site, seen.verdict, Cut(how, site), used, (site,) if is_derivative else ())


def _accumulation(seen: LocatedFault) -> Fault:
    site = seen.site
    loss = site if seen.is_returned_loss else argument(site, 0, "loss", "tensors") or receiver(site)
    backward = BackwardSite(site, "wrapper" if seen.is_returned_loss else "backward", loss)
    return unscaled_accumulation.UndividedLoss(site, seen.verdict, backward, False, _step(seen))


def _wrong_derivative(seen: LocatedFault) -> Fault:
    function = _definition(seen.site) or seen.site
    returns = [function.at(node) for node in own_nodes(function.node) if isinstance(node, ast.Return)]
    site, facts = returns[0] if len(returns) == 1 else seen.site, seen.facts
    applied = seen.link("applied", calling("apply"))
    return backward_fails.WrongDerivative(
        site, seen.verdict, facts["name"], facts["position"], facts["share"], applied
    )


# For each kind: its rule, the function that builds its fault, and the test that picks its node on the line.
KINDS: dict[str, tuple[Rule[Any], Callable[[LocatedFault], Any], Wanted | None]] = {
    "stray-weight": (parameter_not_optimized.RULE, _stray_weight, None),
    "wrong-network": (parameter_not_optimized.RULE, _wrong_network, None),
    "cleared": (step_order.RULE, _cleared, _is_step),
    "never-stepped": (step_order.RULE, _never_stepped, is_backward),
    "cut-by-checkpoint": (parameter_without_gradient.RULE, _checkpoint, calling("checkpoint")),
    "idle-optimizer": (parameter_without_gradient.RULE, _idle_optimizer, None),
    "awaited-layer": (parameter_without_gradient.RULE, _awaited_layer, None),
    "scaler": (grad_scaler_misuse.RULE, _scaler, None),
    "spent-clip": (ineffective_clipping.RULE, _spent_clip, _is_clip),
    "other-clip": (ineffective_clipping.RULE, _other_clip, _is_clip),
    "misplaced-clip": (ineffective_clipping.RULE, _misplaced_clip, _is_clip),
    "early-schedule": (scheduler_misuse.RULE, _early_schedule, _is_step),
    "replaced-optimizer": (scheduler_misuse.RULE, _replaced_optimizer, _is_step),
    "left-in-eval": (wrong_train_mode.RULE, _left_in_eval, calling("eval", "train")),
    "cut": (detached_loss.RULE, _cut, calling("grad", "sample")),
    "accumulation": (unscaled_accumulation.RULE, _accumulation, is_backward),
    "wrong-derivative": (backward_fails.RULE, _wrong_derivative, None),
}
