"""All the rules, by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradsight.diagnostics.findings import Finding, Role, distinct
from gradsight.diagnostics.rule import Rule
from gradsight.domain.guards import TooComplex
from gradsight.domain.trace import Trace
from gradsight.rules import (
    backward_fails,
    backward_on_non_tensor,
    backward_twice,
    deprecated_reduction,
    detached_loss,
    grad_is_none,
    grad_scaler_misuse,
    gradient_shape_mismatch,
    graph_retained,
    ineffective_clipping,
    inplace_modifies_saved,
    inplace_on_leaf,
    invalid_scalar_read,
    kl_div_reduction,
    layer_input_mismatch,
    loss_broadcast,
    missing_no_grad,
    missing_zero_grad,
    nan_gradient,
    non_finite_value,
    non_scalar_backward,
    parameter_not_optimized,
    parameter_without_gradient,
    partial_backward,
    scheduler_misuse,
    step_order,
    uncaught_error,
    unscaled_accumulation,
    unused_loss,
    wrong_loss_input,
    wrong_loss_target,
    wrong_softmax_dim,
    wrong_train_mode,
)

RULES: dict[str, Rule[Any]] = {
    module.RULE.name: module.RULE
    for module in (
        non_scalar_backward,
        gradient_shape_mismatch,
        backward_on_non_tensor,
        invalid_scalar_read,
        partial_backward,
        inplace_modifies_saved,
        inplace_on_leaf,
        backward_twice,
        detached_loss,
        grad_is_none,
        wrong_loss_input,
        wrong_softmax_dim,
        nan_gradient,
        kl_div_reduction,
        loss_broadcast,
        wrong_loss_target,
        layer_input_mismatch,
        missing_zero_grad,
        step_order,
        unscaled_accumulation,
        ineffective_clipping,
        grad_scaler_misuse,
        scheduler_misuse,
        unused_loss,
        wrong_train_mode,
        graph_retained,
        missing_no_grad,
        deprecated_reduction,
        parameter_not_optimized,
        parameter_without_gradient,
        non_finite_value,
        backward_fails,
        uncaught_error,
    )
}


def check_all(trace: Trace, checkpoint: Callable[[], None], wants_fixes: bool = True) -> list[Finding]:
    """Run every rule. One whose guards grow too large is noted in `trace.unjudged`, and skipped."""
    findings: list[Finding] = []
    for rule in RULES.values():
        checkpoint()
        trace.logic.restart()  # other work must not count against this rule's bound
        try:
            findings += rule.check(trace, wants_fixes)
        except TooComplex:
            trace.unjudged.add(rule.name)
    trace.logic.restart()
    caused = {(rule, line) for f in findings for rule in RULES[f.rule].causes for line in _blamed(f)}
    return distinct(f for f in findings if caused.isdisjoint((f.rule, line) for line in _blamed(f)))


def _blamed(finding: Finding) -> set[object]:
    return {(link.span.path, link.span.start.line) for link in finding.related if link.role is Role.CAUSE}
