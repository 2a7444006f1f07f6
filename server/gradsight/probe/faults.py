"""What a run reported, as the rules' own faults. The rules then word and fix them."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Generic

from gradsight.diagnostics.backwards import BackwardSite
from gradsight.diagnostics.findings import Finding, Related, Role
from gradsight.diagnostics.losses import ManyValues
from gradsight.diagnostics.rule import F, Rule
from gradsight.domain.tensors import Cut, Loss
from gradsight.probe import silent_faults, write_faults
from gradsight.probe.instructions import Place
from gradsight.probe.located import LocatedFault, function_name, is_backward
from gradsight.probe.places import Wanted, calling, is_write, site_at
from gradsight.probe.report import ReportedFault
from gradsight.project.files import Project
from gradsight.rules import (
    backward_fails,
    backward_on_non_tensor,
    backward_twice,
    detached_loss,
    gradient_shape_mismatch,
    inplace_modifies_saved,
    inplace_on_leaf,
    invalid_scalar_read,
    loss_broadcast,
    non_finite_value,
    non_scalar_backward,
    parameter_without_gradient,
    wrong_loss_input,
)
from gradsight.syntax.files import Site, own_nodes
from gradsight.syntax.navigation import (
    argument,
    assigned,
    assigned_value,
    callee_name,
    is_same_expression,
    receiver,
)


@dataclass(frozen=True)
class _Kind(Generic[F]):
    """One kind of fault that the runtime sends."""

    rule: Rule[F]
    fault: Callable[[LocatedFault], F]
    wanted: Wanted | None = None  # picks the fault's node on its line; by default, its operation's call

    def report(self, seen: LocatedFault) -> Finding:
        return self.rule.report(self.fault(seen))


def finding_of(project: Project, reported: ReportedFault, fallback: Place) -> Finding | None:
    """`fallback` stands for code that is in no file of the user's, such as the backward of `--call`."""
    kind = _KINDS[reported.kind]
    wanted = kind.wanted or calling(reported.facts.get("operation", ""))
    places = (*reported.stack, *reported.links.get("returned", ()))
    site = next(filter(None, (site_at(project, place, wanted) for place in places)), None)
    if site is None:
        return _in_no_file(project, reported, fallback)
    seen = LocatedFault(project, reported, site)
    if silent_faults.only_measures(seen):
        return None
    returned = None if is_backward(site.node) else seen.link("returned")
    if returned is None or not isinstance(returned.node, ast.expr):
        return kind.report(seen)
    # If a framework calls backward, underline the returned loss and not the `trainer.fit` line.
    finding = kind.report(replace(seen, site=returned, is_returned_loss=True))
    start = Related(site.span, "its backward runs from here", Role.CALLER)
    return finding if site.span == finding.span else replace(finding, related=(*finding.related, start))


def _in_no_file(project: Project, reported: ReportedFault, fallback: Place) -> Finding | None:
    """The finding for a fault outside the user's files, as in `--call`. It is shown at a related place."""
    places = (*chain(*reported.links.values()), fallback)
    site = next(filter(None, (site_at(project, place) for place in places)), None)
    if site is None:
        return None
    seen = LocatedFault(project, reported, site)
    finding = replace(_KINDS[reported.kind].report(seen), proposals=())
    if not finding.raises:
        return finding
    cause = "The fault is in the probed call or in a library, and not on this line."
    return replace(finding, message=f"{cause} {seen.verdict.raises(finding.raises)}")


def _many_values(seen: LocatedFault) -> ManyValues:
    gathered_at = seen.link("gathered")
    computed_at = seen.link("loss") or gathered_at
    loss = Loss(seen.facts["reduction"], computed_at, gathered_at=gathered_at) if computed_at else None
    return ManyValues(tuple(seen.facts["shape"]), seen.link("made"), loss, seen.facts["gathered"])


def _non_scalar(seen: LocatedFault) -> non_scalar_backward.NonScalarLoss:
    is_derivative = seen.facts["function"] == "grad" and seen.facts["reduction"] != "none"
    return non_scalar_backward.NonScalarLoss(
        seen.site, seen.verdict, seen.backward, _many_values(seen), is_derivative
    )


def _gradient_shape(seen: LocatedFault) -> gradient_shape_mismatch.MismatchedGradient:
    shape, gradient = tuple(seen.facts["shape"]), tuple(seen.facts["gradient"])
    return gradient_shape_mismatch.MismatchedGradient(seen.site, seen.verdict, seen.backward, shape, gradient)


def _non_tensor(seen: LocatedFault) -> backward_on_non_tensor.NonTensorLoss:
    site, facts, parent = seen.site, seen.facts, seen.site.file.parents.get(seen.site.node)
    if isinstance(site.node, ast.Attribute) and isinstance(parent, ast.Call):
        site = site.at(parent)
    value = receiver(site) if callee_name(site.node) == "backward" else None
    return backward_on_non_tensor.NonTensorLoss(
        site,
        seen.verdict,
        value,
        facts["type"],
        item_calls=_item_calls(value) if value and facts["type"] == "float" else (),
        loss_keys=tuple(facts["keys"]),
        holds_only_losses=facts["holds_only_losses"],
        is_dict=facts["is_dict"],
    )


def _item_calls(number: Site) -> tuple[Site, ...]:
    """The `.item()` calls that feed `number`, found by syntax because a run cannot trace a float."""
    sources = [number]
    for node in own_nodes(number.scope):
        if isinstance(node, ast.stmt) and number.at(node).span < number.span:
            targets = [node.target] if isinstance(node, ast.AugAssign) else assigned(node)
            if is_same_expression(targets[:1], [number.node]) and (value := assigned_value(number.at(node))):
                sources.append(value)
    calls = (node for source in sources for node in ast.walk(source.node) if isinstance(node, ast.Call))
    return tuple(dict.fromkeys(number.at(call) for call in calls if callee_name(call) == "item"))


def _read(seen: LocatedFault) -> invalid_scalar_read.InvalidRead:
    how = seen.facts["how"]
    values = None if how in ("index", "numpy") else _many_values(seen)
    subject, is_float = _what_is_read(seen.site, how), seen.facts.get("is_float")
    return invalid_scalar_read.InvalidRead(seen.site, seen.verdict, how, subject, values, is_float)


def _what_is_read(site: Site, how: str) -> Site | None:
    """The code for the tensor that is read. None if the read happens inside a call, as in `max(a, b)`."""
    if how == "bool":
        return site if _is_tested_itself(site.node) else None
    if how == "format" and isinstance(site.node, ast.FormattedValue | ast.JoinedStr):
        fields = [node.value for node in ast.walk(site.node) if isinstance(node, ast.FormattedValue)]
        return site.at(fields[0]) if len(fields) == 1 else None
    if how == "index" and isinstance(site.node, ast.Subscript):
        return site.at(site.node.value)
    if callee_name(site.node) in ("item", "numpy"):
        return receiver(site)
    return (
        argument(site, 0)
        if callee_name(site.node) in ("float", "int", "isnan", "isinf", "isfinite")
        else None
    )


def _is_tested_itself(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare):
        return len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn)
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute) and node.func.attr in ("isnan", "isinf", "isfinite")
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)


def _twice(seen: LocatedFault) -> backward_twice.SecondBackward:
    freed_at = seen.link("freed", is_backward)
    earlier = BackwardSite(freed_at, function_name(seen.facts["freed_by"])) if freed_at else None
    is_same_step = freed_at not in (None, seen.site) and not seen.facts["stepped_since"]
    return backward_twice.SecondBackward(
        seen.site,
        seen.verdict,
        seen.backward.loss,
        seen.link("shared"),
        earlier,
        is_same_step,
        may_retain=is_same_step
        and freed_at is not None
        and callee_name(freed_at.node) in ("backward", "grad"),
        holders=dict(seen.facts["carried"]),
    )


def _detached(seen: LocatedFault) -> detached_loss.DetachedLoss:
    site, how = seen.link("cut", calling("detach", "tensor", "argmax")), seen.facts["cut"]
    fault = detached_loss.DetachedLoss(seen.site, seen.verdict, seen.backward.loss, None)
    if site is None:
        return fault
    return (
        replace(fault, ran_without_grad_at=site) if how == "no_grad" else replace(fault, cut=Cut(how, site))
    )


def _loss_input(seen: LocatedFault) -> wrong_loss_input.WrongLossInput:
    site, facts = seen.site, seen.facts
    code = wrong_loss_input.operand_of(site, facts["role"]) if facts["is_direct"] else None
    operand = wrong_loss_input.WrongOperand(
        facts["role"],
        facts["numbers"],
        code,
        seen.link("made"),
        (facts["low"], facts["high"]) if "low" in facts else None,
        facts.get("total"),
    )
    return wrong_loss_input.WrongLossInput(site, seen.verdict, facts["function"], (operand,), site)


def _is_comparison(node: ast.AST) -> bool:
    is_loss = callee_name(node).endswith(("_loss", "_entropy", "_logits"))  # as torch names its own
    return is_loss or isinstance(getattr(node, "op", None), ast.Sub | ast.Add | ast.Mult | ast.Div)


def _broadcast(seen: LocatedFault) -> loss_broadcast.BroadcastLoss:
    facts, codes = seen.facts, loss_broadcast.compared(seen.site)
    left, right = codes if facts["is_direct"] and all(codes) else (None, None)
    return loss_broadcast.BroadcastLoss(
        seen.site,
        seen.verdict,
        loss_broadcast.Side(tuple(facts["shape"]), left),
        loss_broadcast.Side(tuple(facts["other"]), right),
        result=tuple(facts["result"]),
        is_product=facts.get("is_product", False),
    )


def _non_finite(seen: LocatedFault) -> non_finite_value.NonFiniteValue:
    facts = seen.facts
    return non_finite_value.NonFiniteValue(
        seen.site,
        seen.verdict,
        facts["value"],
        facts["is_gradient"],
        tuple(facts["names"]),
        facts["origin"],
        seen.link("backward", is_backward),
        facts["is_read"],
        facts["backward"],
    )


def _no_gradient(seen: LocatedFault) -> parameter_without_gradient.IdleParameters:
    names, step = tuple(seen.facts["names"]), seen.link("step", calling("step"))
    return parameter_without_gradient.IdleParameters(seen.site, seen.verdict, names, step)


def _backward_fails(seen: LocatedFault) -> backward_fails.FailedBackward:
    return backward_fails.FailedBackward(seen.site, seen.verdict, seen.backward.loss)


_KINDS: dict[str, _Kind[Any]] = {
    **{name: _Kind(*parts) for name, parts in silent_faults.KINDS.items()},
    "non-scalar": _Kind(non_scalar_backward.RULE, _non_scalar, is_backward),
    "gradient-shape": _Kind(gradient_shape_mismatch.RULE, _gradient_shape, is_backward),
    "non-tensor": _Kind(backward_on_non_tensor.RULE, _non_tensor, is_backward),
    "read": _Kind(invalid_scalar_read.RULE, _read, calling("item", "numpy", "float", "int")),
    "overwritten": _Kind(inplace_modifies_saved.RULE, write_faults.overwritten, is_write),
    "leaf-write": _Kind(inplace_on_leaf.RULE, write_faults.leaf_write, is_write),
    "twice": _Kind(backward_twice.RULE, _twice, is_backward),
    "detached": _Kind(detached_loss.RULE, _detached, is_backward),
    "loss-input": _Kind(
        wrong_loss_input.RULE,
        _loss_input,
        calling("kl_div", "binary_cross_entropy", "cross_entropy", "binary_cross_entropy_with_logits"),
    ),
    "broadcast": _Kind(loss_broadcast.RULE, _broadcast, _is_comparison),
    "non-finite": _Kind(non_finite_value.RULE, _non_finite),
    "no-gradient": _Kind(parameter_without_gradient.RULE, _no_gradient),
    "backward-fails": _Kind(backward_fails.RULE, _backward_fails, is_backward),
}
