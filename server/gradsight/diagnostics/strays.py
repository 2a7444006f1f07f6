"""Backward calls that reach an optimizer's parameters, but are made for something else.

That an input's gradient is read, or another optimizer steps, only raises the question: a joint loss looks the
same. It takes further evidence to answer it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from itertools import pairwise

from gradsight.diagnostics.forwards import way_to
from gradsight.diagnostics.frames import beside
from gradsight.diagnostics.passes import passes, shared_depth
from gradsight.diagnostics.timelines import until_next_backward
from gradsight.domain.events import Backward, GradientAccess, OptimizerMade, Step
from gradsight.domain.formulas import Alternative, Formula, Keyword
from gradsight.domain.tensors import Node, Tensor
from gradsight.domain.trace import Event, Moment
from gradsight.syntax.files import Located, Site, SourceFile, own_nodes
from gradsight.syntax.navigation import assigned, callee_name, is_same_expression
from gradsight.syntax.per_file import once_per_file


def feeding(step: Step, events: list[Event]) -> list[Backward]:
    backwards = [
        e for e in events if isinstance(e, Backward) and e.function not in ("implied", "autograd.grad")
    ]
    held = (step.parameters or {}).keys()
    return [event for event in backwards if not held.isdisjoint(event.leaves)] or backwards


def stray_backwards(step: Step, events: list[Event]) -> dict[Backward, bool | None]:
    """The backward calls among `events` that are made for an input's gradient, or for another optimizer.

    The value is None where that is only possible. The last backward is always meant for the step.
    """
    backwards, found = feeding(step, events), dict[Backward, bool | None]()
    if len({way_to(event.at) for event in backwards}) < 2:
        return found
    together = (e for e in until_next_backward(backwards[-1]) if isinstance(e, Step))
    trained = {leaf for each in (step, *together) for leaf in each.parameters or ()}
    places = {event: index for index, event in enumerate(events)}
    for index, (backward, following) in enumerate(pairwise(backwards)):
        if way_to(backward.at) == way_to(backwards[-1].at):
            continue
        later = backwards[index + 1 :]
        for event in events[places[backward] + 1 : places[following]]:
            if isinstance(event, Step) and event.at.guard & backward.at.guard:
                for each in backwards[: index + 1]:
                    if not found.get(each) and _may_serve(each, event):
                        found[each] = _is_only_for(each, event, step, later) or None
            elif isinstance(event, GradientAccess) and not found.get(backward) and not _goes_on(following):
                if (is_input := _is_of_input(event, trained)) is not False:
                    found[backward] = (is_input and _is_attack(backward, event, later)) or None
                elif _moves_weights(event):
                    found[backward] = None
    # A parameter that gets its gradient from no other backward suggests that this one trains too.
    unfed = (step.parameters or {}).keys() - {leaf for e in backwards if e not in found for leaf in e.leaves}
    return {event: is_sure if unfed.isdisjoint(event.leaves) else None for event, is_sure in found.items()}


def _may_serve(backward: Backward, other: Step) -> bool:
    held = other.parameters
    return not held or other.is_partial or not held.keys().isdisjoint(backward.leaves)


def _is_only_for(backward: Backward, other: Step, step: Step, later: Sequence[Backward]) -> bool:
    """Whether there is evidence that the backward is for the `other` step and not for this one."""
    if beside(step.at, backward.at).node.lineno < beside(backward.at, step.at).node.lineno:
        return True  # it comes behind this step in its pass, as a generator's or an actor's does
    made = (e for e in step.at.entry.all(OptimizerMade) if e.optimizer is other.optimizer)
    if any(0 < len(passes(step.at)) <= shared_depth(each.at, step.at) for each in made):
        return True  # an inner optimization, which starts anew for each step
    if step.parameters and other.parameters:
        return _is_critic(step, other, later)
    return _are_opposed(backward.at, later[-1].at)


def _is_critic(step: Step, other: Step, backwards: Sequence[Backward]) -> bool:
    """Whether one layer of the step runs both on a cut-off result and on data that no network made."""
    theirs = {leaf.formula for leaf in other.parameters or () if leaf.formula}
    uses: dict[Tensor, set[Node]] = {}
    for node in (node for event in backwards for node in event.reached):
        for _, parent in node.edges:
            if parent.leaf is not None and parent.leaf in (step.parameters or ()):
                uses.setdefault(parent.leaf, set()).add(node)
    if any(not event.leaves.keys().isdisjoint(other.parameters or ()) for event in backwards):
        return False
    for nodes in (nodes for nodes in uses.values() if len(nodes) > 1):
        origins = [list(_origins(node.formula)) for node in nodes if node.formula]
        if len({any(each.operation == "detach" or each in theirs for each in part) for part in origins}) > 1:
            return True
    return False


def _origins(formula: Formula) -> Iterator[Formula]:
    """The tensors without known inputs that a formula starts from."""
    todo, seen = list[object]([formula]), set[Formula]()
    while todo:
        part = todo.pop()
        if isinstance(part, Formula) and part not in seen:
            seen.add(part)
            todo += part.arguments
            if not part.arguments:
                yield part
        elif isinstance(part, Alternative | Keyword):
            todo.append(part[1])
        elif isinstance(part, tuple):
            todo += part


def _are_opposed(one: Moment, other: Moment) -> bool:
    """The same for unknown networks: one loss uses `f(a)`, and the other `f(a.detach())` or `f(b)`."""
    near, ends = beside(one, other), (beside(one, other).statement, beside(other, one).statement)
    calls = [node for node in own_nodes(near.scope) if isinstance(node, ast.Call) and node.args]
    for call in calls:
        cut = call.args[0]
        if isinstance(cut, ast.Call) and isinstance(cut.func, ast.Attribute) and cut.func.attr == "detach":
            runs = [each for each in calls if is_same_expression(each.func, call.func)]
            uncut = [each for each in runs if is_same_expression(each.args[0], cut.func.value)]
            sides = [{run in uncut for run in runs if end in _takers(near.at(run))} for end in ends]
            if len(runs) > len(uncut) + 1 and {True} in sides and {False} in sides:
                return True
    return False


def _is_attack(backward: Backward, access: GradientAccess, later: Sequence[Backward]) -> bool:
    """Whether a later loss is computed from the gradient. A loss that has a weight may train as well."""
    if any(root.scaling == "scaled" for root in backward.roots):
        return False
    ends = {way_to(each.at): each.at for each in later if way_to(each.at) != way_to(backward.at)}
    return any(_flows_into(access.at, end) for end in ends.values())


def _flows_into(source: Moment, end: Moment) -> bool:
    """Whether the value gets into the call that leads to `end`, through assignments and results."""
    way = way_to(source)
    shared, *inner = way[way.index(beside(source, end)) :]
    if not all(any(isinstance(each, ast.Return) for each in _takers(site)) for site in inner):
        return False
    return beside(end, source).statement in _takers(shared)


def _takers(value: Site) -> list[ast.stmt]:
    """The simple statements of its function, from its own on, that use the value or a result of it."""
    return _takers_of(value.file, value.node)


@once_per_file
def _takers_of(file: SourceFile, value: Located) -> list[ast.stmt]:
    site, simple = Site(file, value), (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)
    first = site.statement
    later = (n for n in own_nodes(site.scope) if isinstance(n, simple) and n.lineno >= first.lineno)
    found, holding = list[ast.stmt](), list[ast.AST]()
    for statement in sorted(later, key=lambda each: each.lineno):
        parts = list(ast.walk(statement.value)) if statement.value else []
        if statement is first or any(is_same_expression(a, b) for a in parts for b in holding):
            found.append(statement)
            holding += _written(statement)
        else:
            holding = [a for a in holding if not any(is_same_expression(a, b) for b in assigned(statement))]
    return found


def _written(statement: ast.stmt) -> Iterator[ast.AST]:
    """The variables that it assigns to or changes in place."""
    targets: list[ast.expr] = (
        [statement.target] if isinstance(statement, ast.AugAssign) else [*assigned(statement)]
    )
    if isinstance(statement, ast.Expr) and callee_name(statement.value).endswith("_"):
        targets.append(statement.value)
    return (_changed(part) for each in targets for part in getattr(each, "elts", [each]))


def _changed(target: ast.AST) -> ast.AST:
    """`x` of `x[i]`, `x.data` and `x.add_(y)`."""
    if isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute):
        return _changed(target.func.value)
    if isinstance(target, ast.Subscript) or (isinstance(target, ast.Attribute) and target.attr == "data"):
        return _changed(target.value)
    return target


def _moves_weights(access: GradientAccess) -> bool:
    """Whether the gradient is written into its own parameter, as SAM does to find where to measure next."""
    site = access.at.site
    owner = getattr(site.node, "value", None)
    return any(is_same_expression(each, owner) for taker in _takers(site) for each in _written(taker))


def _goes_on(backward: Backward) -> bool:
    """Whether it is given a gradient, and so may continue the backward before it, as in a pipeline."""
    return any(root.gradient is not None for root in backward.roots)


def _is_of_input(access: GradientAccess, trained: set[Tensor]) -> bool | None:
    """Whether the gradient is that of an input. None for an activation's, or an unknown tensor's."""
    if (leaf := access.leaf) is not None:
        return False if leaf.is_parameter or leaf in trained else leaf.is_leaf or None
    site = access.at.site
    owner = getattr(site.node, "value", None)
    return any(_asks_for_gradient(node, owner) for node in own_nodes(site.scope)) or None


def _asks_for_gradient(node: ast.AST, variable: ast.AST | None) -> bool:
    """Whether it is `variable.requires_grad`, or gives the variable a value that is made to require grad."""
    asks = ("requires_grad", "requires_grad_")
    if isinstance(node, ast.Attribute):
        is_set = node.attr == asks[1] or (node.attr == asks[0] and isinstance(node.ctx, ast.Store))
        return is_set and is_same_expression(node.value, variable)
    return any(is_same_expression(target, variable) for target in assigned(node)) and any(
        getattr(part, "attr", getattr(part, "arg", "")) in asks for part in ast.walk(node)
    )
