"""Fixes for a variable that takes one step's graph into the next: a recurrent state, or a running total."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import NamedTuple

from gradsight.diagnostics.findings import Fix
from gradsight.domain.events import Backward
from gradsight.domain.tensors import Node
from gradsight.fixes import blocks, flows, origins
from gradsight.fixes.sharing import Sharing, built_on
from gradsight.syntax.files import Site, own_nodes, targets_of
from gradsight.syntax.navigation import (
    argument,
    assigned,
    assigned_value,
    callee_name,
    is_same_expression,
    siblings,
)

MAX_CHOICES = 4  # alternatives that are tried: of forms, and of objects that may hold a state
_DETACHED = {
    "tensor": "{}.detach()",
    "tuple": "tuple(part.detach() for part in {})",
    "list": "[part.detach() for part in {}]",
    "leaf": "{}.detach().requires_grad_()",
}


class Carried(NamedTuple):
    update: Site  # the statement that runs the backward, itself or through calls
    forms: Mapping[str, Sequence[str]]  # each state's possible keys of `_DETACHED`; the trial picks
    totals: tuple[tuple[Site, Site], ...] = ()  # running totals, each with its initial zero


def seen_to_carry(backward: Site, holders: Mapping[str, str]) -> tuple[Carried, ...]:
    """Like `carried`, for the probe. `holders` maps the variables with a graph to "tensor" or "tuple"."""
    update = backward.at(backward.statement)
    region = _region(update)
    names = {ast.unparse(each.node): each for each in _fed_back(region) if _outlives_step(each, region)}
    forms = {
        name: ["leaf" if flows.is_asked_for_gradient(each) else holders[name]]
        for name, each in names.items()
        if name in holders
    }
    return (Carried(update, forms),) if forms else ()


def carried(sharing: Sharing) -> tuple[Carried, ...]:
    """Alternative sets of variables to detach, from the function of the backward out to its callers."""
    nodes = built_on(sharing.nodes, sharing.later)
    makers, at = origins.Makers(nodes, flows.files_of(sharing.entry)), sharing.later.at
    found = []
    for call in reversed((*at.callers, at.site)):
        if not isinstance(call.node, ast.Call):
            continue
        update = call.at(call.statement)
        region = _region(update)
        kept = [
            each
            for each in _fed_back(region)
            if makers.run_in(each.at(each.statement)) and _is_carried(each, region)
        ]
        kept = [each for each in kept if not _is_cut_after(each, update)]
        totals = {each.text: (each, zero) for each in kept if (zero := _zero_of(each, region, sharing.later))}
        forms = {each.text: _forms(each) for each in kept if each.text not in totals}
        if kept:
            found.append(Carried(update, forms, tuple(totals.values())))
        else:
            held = islice(_held_by_objects(nodes, region), MAX_CHOICES)
            found += [Carried(update, each) for each in held]
    return tuple(found)


def _region(update: Site) -> Site:
    """What runs once for each step: the loop around it, or else its function."""
    around = (node for node in update.file.ancestors(update.node) if isinstance(node, ast.For | ast.While))
    loop = next(around, None)
    if loop is not None and update.at(loop).scope is update.scope:
        return update.at(loop)
    return update.at(update.scope) if isinstance(update.scope, ast.FunctionDef) else update


def _fed_back(region: Site) -> list[Site]:
    """The variables that are computed from their own old value, as in `h = cell(x, h)`."""
    found = []
    for node in own_nodes(region.node):
        if isinstance(node, ast.stmt) and (value := assigned_value(region.at(node))):
            reads = [read.node for read in origins.variables_in(value)]
            parts = (part for target in targets_of(node) for part in ast.walk(target))
            found += [
                region.at(part)
                for part in parts
                if isinstance(part, ast.Name | ast.Attribute) and isinstance(part.ctx, ast.Store)
                if isinstance(node, ast.AugAssign) or any(is_same_expression(part, read) for read in reads)
            ]
    return sorted(found, key=lambda target: target.span)


def _outlives_step(target: Site, region: Site) -> bool:
    return isinstance(target.node, ast.Attribute) or isinstance(region.node, ast.For | ast.While)


def _is_carried(target: Site, region: Site) -> bool:
    """Whether the variable's value survives into the next step, and is not reset at its start."""
    return _outlives_step(target, region) and not any(
        isinstance(node, ast.Name | ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and node.lineno < target.statement.lineno
        and is_same_expression(node, target.node)
        and not _is_conditional(target.at(node), region)
        for node in own_nodes(region.node)
    )


def _is_cut_after(target: Site, update: Site) -> bool:
    block = siblings(update)
    later = (update.at(node) for node in block[block.index(update.statement) + 1 :])
    return any(
        (value := assigned_value(each))
        and any(is_same_expression(other, target.node) for other in assigned(each.node))
        and (flows.has_no_history(value) or not any(origins.variables_in(value)))
        for each in later
    )


def _is_conditional(code: Site, region: Site) -> bool:
    around = list(code.file.ancestors(code.node))
    return any(isinstance(node, ast.If) for node in around[: around.index(region.node)])


def _forms(target: Site) -> list[str]:
    if flows.is_asked_for_gradient(target):
        return ["leaf"]
    statement = target.statement
    is_computed = isinstance(statement, ast.AugAssign) or isinstance(
        getattr(statement, "value", None), ast.BinOp
    )
    starts = (assigned_value(each) for each in origins.definitions(target))
    is_list = any(start and isinstance(start.node, ast.List | ast.ListComp) for start in starts)
    return ["list"] if is_list else ["tensor"] if is_computed else ["tensor", "tuple"]


def _zero_of(target: Site, region: Site, backward: Backward) -> Site | None:
    """The total's initial zero, if no gradient depends on its value, so that it can simply be reset."""
    statement = target.statement
    sums = [node for node in backward.reached if node.site.statement is statement and _adds_to(node, target)]
    if not sums or not all(map(_is_linear, built_on(sums, backward))):
        return None
    starts = [each for each in origins.definitions(target) if each.span < region.span]
    zero = assigned_value(starts[0]) if len(starts) == 1 else None
    if zero is None:
        return None
    number = argument(zero, 0) if callee_name(zero.node) == "tensor" else zero
    is_zero = number is not None and isinstance(number.node, ast.Constant) and number.node.value == 0
    return zero if is_zero or callee_name(zero.node) == "zeros" else None


def _adds_to(node: Node, target: Site) -> bool:
    code = node.site.node
    left = getattr(code, "left", None) or getattr(code, "target", None)
    return isinstance(getattr(code, "op", None), ast.Add | ast.Sub) and is_same_expression(left, target.node)


def _is_linear(node: Node) -> bool:
    code = node.site.node
    operator = getattr(code, "op", None)
    if isinstance(operator, ast.Mult | ast.Div):
        is_reciprocal = isinstance(operator, ast.Div) and isinstance(
            getattr(code, "left", None), ast.Constant
        )
        return len(node.edges) == 1 and not is_reciprocal
    return isinstance(operator, ast.Add | ast.Sub | ast.USub) or callee_name(code) in ("mean", "sum", "scale")


def _held_by_objects(nodes: set[Node], region: Site) -> Iterator[dict[str, list[str]]]:
    """States that a method keeps on `self`, as `model.hidden`, for each object that the step calls."""
    statements = {node.site.at(node.site.statement) for node in nodes}
    forms: dict[str, list[str]] = {}
    for method in {each.at(each.scope) for each in statements if isinstance(each.scope, ast.FunctionDef)}:
        for target in _fed_back(method):
            node = target.node
            if isinstance(node, ast.Attribute) and flows.is_receiver(target.at(node.value)):
                if target.at(target.statement) in statements and _is_carried(target, method):
                    forms[node.attr] = _forms(target)
    methods = {getattr(each.scope, "name", "") for each in statements}
    owners = []
    for call in own_nodes(region.node) if forms else ():
        if isinstance(call, ast.Call) and not flows.is_plain_call(region.at(call)):
            is_named = isinstance(call.func, ast.Attribute) and call.func.attr in methods
            owner = getattr(call.func, "value", call.func) if is_named else call.func
            if isinstance(owner, ast.Name | ast.Attribute) and (is_named or call.args or call.keywords):
                owners.append(region.at(owner))
    for code in dict.fromkeys(owner.text for owner in sorted(owners, key=lambda owner: owner.span)):
        yield {f"{code}.{name}": forms[name] for name in sorted(forms)}


def cut(state: Carried) -> Iterator[Fix]:
    update, forms, totals = state
    last = blocks.last_of_pass(update)
    zeros = [f"{total.text} = {zero.text}" for total, zero in totals]
    start = _start_of_pass(update, [total for total, _ in totals])
    for chosen in islice(product(*forms.values()), MAX_CHOICES):
        values = (_DETACHED[form].format(name) for name, form in zip(forms, chosen, strict=True))
        lines = [f"{', '.join(forms)} = {', '.join(values)}"] if forms else []
        lines += [] if start else zeros
        edits = blocks.added(last, lines, is_after=True)
        edits += blocks.added(start, zeros, is_after=False) if start else ()
        parts = [f"detach `{', '.join(forms)}` after each step"] if forms else []
        parts += [f"start {total.quoted(30)} from zero for each step" for total, _ in totals]
        title = ", and ".join(parts)
        yield Fix(title[0].upper() + title[1:], edits, group="detach", cuts_graph=True)


def _start_of_pass(update: Site, totals: Sequence[Site]) -> Site | None:
    """Where to reset the totals: before their first use in a pass, so that later code can still log them.

    None unless every pass has a backward.
    """
    block = siblings(update)
    if block is not getattr(_region(update).node, "body", None):
        return None
    before = block[: block.index(update.statement)]
    if any(isinstance(node, ast.Continue) for statement in before for node in ast.walk(statement)):
        return None
    return next((update.at(each) for each in before if blocks.mentions(each, totals)), None)
