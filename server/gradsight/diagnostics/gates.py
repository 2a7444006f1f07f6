"""The tests that can keep a step from following its backward, and what each means for the gradients.

Where a step waits for a count, the gradients must be kept. Where it is skipped, they must be dropped.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from gradsight.syntax import variables
from gradsight.syntax.files import FunctionNode, Site, SourceFile, own_nodes
from gradsight.syntax.navigation import (
    argument,
    assigned,
    assigned_value,
    callee_name,
    is_same_expression,
    siblings,
    statement_of,
)
from gradsight.syntax.outline import statements
from gradsight.syntax.per_file import nodes_in, once_per_file

_COUNTING = ("len", "min", "max", "int", "bool")
_Variable = ast.Name | ast.Attribute
_Display = ast.List | ast.Dict | ast.Set
_Loop = ast.For | ast.While


class Reason(IntEnum):
    SETTING = 0  # a value that is the same on every pass
    FLAG = 1  # a value of unknown origin; a gate that tests nothing else is `UNKNOWN`
    PHASE = 2  # a stretch of the training is left out, as in a warm-up
    COUNT = 3  # the step comes on every Nth pass
    DATA = 4  # the loss or the gradients are tested
    ERROR = 5  # an exception is caught
    UNKNOWN = 6


@dataclass(frozen=True)
class Gate:
    statement: Site
    reason: Reason
    is_exit: bool  # it comes before the step and may leave the block; otherwise the step is inside it


@dataclass(frozen=True)
class Facts:
    """What the trace shows about the code around the tests."""

    accumulation_flags: set[ast.AST]
    measures: set[ast.AST] = field(default_factory=set)  # the expressions that read a tensor's value
    losses: Sequence[ast.AST] = ()  # the variables that hold a loss
    calls: dict[ast.AST, list[Site]] = field(default_factory=dict)  # by function
    outer: set[ast.AST] = field(default_factory=set)  # the functions that no training loop calls
    is_steady: bool = False  # the step has the same condition on every pass


def is_in_loop(code: Site) -> bool:
    return any(isinstance(each.node, _Loop) for each in holders(code))


def holders(code: Site) -> list[Site]:
    """The statements of its function that hold `code`, innermost first."""
    found = []
    for node in (code.node, *code.file.ancestors(code.node)):
        if node is code.scope:
            break
        if isinstance(node, ast.stmt):
            found.append(code.at(node))
    return found


def side_by_side(one: Site, other: Site) -> tuple[Site, Site] | None:
    """The statements that hold the two, in the innermost block that holds both."""
    pairs = ((a, b) for a in holders(one) for b in holders(other) if siblings(a) is siblings(b))
    return next(pairs, None)


def gates(start: Site, way: Sequence[Site], facts: Facts) -> list[Gate]:
    """The gates from `start` to the last call of `way`, which begins beside it. Outermost first."""
    found, pair, tests = [], side_by_side(start, way[0]), _Tests(facts)
    for depth, call in enumerate(way):
        chain = holders(call)[::-1]
        first = None
        if depth == 0 and pair:
            first, chain = pair[0].node, chain[chain.index(pair[1]) :]
        for statement in chain:
            block = siblings(statement)
            for node in block[block.index(first) if first in block else 0 : block.index(statement.statement)]:
                found += [Gate(call.at(node), reason, True) for reason in tests.exits(call.at(node))]
            if statement != chain[-1] and (reason := tests.of(statement)) is not None:
                found.append(Gate(statement, reason, False))
    return found


class _Tests:
    """Tells the reason of a test from where its values come from."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._known: dict[ast.AST, Reason] = {}

    def of(self, statement: Site) -> Reason | None:
        node = statement.node
        if isinstance(node, ast.If | ast.Match):
            reason = self._reason(statement.at(node.test if isinstance(node, ast.If) else node.subject))
            return Reason.UNKNOWN if reason is Reason.FLAG else reason
        return Reason.ERROR if getattr(node, "handlers", None) else None

    def exits(self, statement: Site) -> Iterator[Reason]:
        """For each way in which the statement may leave its block, the reason."""
        for jump in _jumps(statement.node, in_loop=False):
            around = holders(statement.at(jump))
            tests = map(self.of, around[: around.index(statement) + 1])
            reason = _both(list(filter(None, tests)))
            # No accumulation goes on after a `break`.
            is_end = isinstance(jump, ast.Break) and reason <= Reason.COUNT
            yield Reason.PHASE if is_end else reason

    def _reason(self, test: Site) -> Reason:
        if test.node not in self._known:
            self._known[test.node] = Reason.SETTING  # a value that depends on itself adds nothing
            self._known[test.node] = self._of_expression(test)
        return self._known[test.node]

    def _of_expression(self, test: Site) -> Reason:
        node, facts = test.node, self._facts
        if isinstance(node, ast.UnaryOp):
            return Reason.DATA if node in facts.measures else self._reason(test.at(node.operand))
        if isinstance(node, ast.BoolOp):
            reasons = [self._reason(test.at(part)) for part in node.values]
            # In `is_due or is_last`, the flag only ends an accumulation early.
            is_due = isinstance(node.op, ast.Or) and Reason.COUNT in reasons and _is_for_step(test)
            return _both(reasons) if is_due else _each_of(reasons)
        nodes = list(ast.walk(node))
        is_measured = not facts.measures.isdisjoint(nodes)
        if _has_remainder(node):
            return Reason.UNKNOWN if is_measured else Reason.COUNT
        read = [each for each in nodes if isinstance(each, _Variable)]
        if is_measured or any(_is_among(each, facts.losses) for each in read):
            return Reason.DATA
        whole = (each for each in read if not isinstance(test.file.parents[each], ast.Attribute))
        reasons = [self._of_variable(test.at(each), test) for each in whole]
        if Reason.DATA not in reasons:
            called = (callee_name(each) for each in nodes if isinstance(each, ast.Call))
            reasons += [_of_function(test.file, name) for name in called if name not in _COUNTING]
        reason = _both(reasons)
        # A counter marks a phase only if it is compared with a bound, unlike in `i in due` and `good[i]`.
        is_looked_up = any(isinstance(each, ast.In | ast.NotIn | ast.FloorDiv) for each in nodes)
        is_looked_up |= not isinstance(node, ast.Compare | ast.BinOp | _Variable)
        return Reason.FLAG if reason is Reason.PHASE and is_looked_up else reason

    def _of_variable(self, variable: Site, test: Site) -> Reason:
        node, stores = variable.node, _stores(variable)
        if counters := [each for each in stores if _counts(each.statement, node)]:
            resets = [each for each in stores if each not in counters and not self._runs_once(each)]
            is_reset = any(
                each.scope is not counters[0].scope
                or each.node.lineno > counters[0].node.lineno
                or (isinstance(counters[0].statement, ast.AugAssign) and _is_conditional(each, counters[0]))
                for each in resets
            )
            is_count = is_reset or _tests_last_pass(test.node, counters[-1].statement)
            return Reason.COUNT if is_count else Reason.PHASE
        changes = [each for each in stores if not self._runs_once(each)]
        reasons = [self._of_store(each, variable) for each in changes]
        if isinstance(node, ast.Attribute):
            reasons += [] if changes else [self._of_field(variable, node, test, bool(stores))]
        else:
            reasons.append(self._of_parameter(variable))
        parent = variable.file.parents[node]
        if not isinstance(parent, ast.Attribute):
            values = (getattr(each.statement, "value", None) for each in stores)
            is_container = isinstance(parent, ast.Subscript) or any(isinstance(v, _Display) for v in values)
            if self._is_handled(variable) or (is_container and not self._facts.is_steady):
                reasons += [] if Reason.DATA in reasons else [Reason.FLAG]
        reason = _each_of(reasons)
        # As in `if done - last >= n: last = done`, and `if len(held) == n: held = []`.
        is_reset = isinstance(test.node, ast.Compare) and any(
            test.statement in each.file.ancestors(each.node) for each in changes
        )
        return Reason.COUNT if is_reset and reason is not Reason.DATA else reason

    def _runs_once(self, code: Site) -> bool:
        scope = code.scope
        is_outer = scope in self._facts.outer or getattr(scope, "name", "") == "__init__"
        return (is_outer or scope is code.file.tree) and not is_in_loop(code)

    def _of_store(self, store: Site, variable: Site) -> Reason:
        """Its value counts, and so do the tests that lead to it, as in `if loss > limit: ok = False`."""
        statement = statement_of(store)
        value = assigned_value(statement) if store.node in assigned(statement.node) else None
        if value is None:
            return Reason.FLAG
        shared = holders(variable)
        tests = [self.of(each) for each in holders(store) if each not in shared]
        reason = _each_of([self._reason(value), *filter(None, tests)])
        # Elsewhere, the tests that lead to the store may be in the callers.
        return Reason.FLAG if reason is Reason.SETTING and store.scope is not variable.scope else reason

    def _of_field(self, variable: Site, node: ast.Attribute, test: Site, is_set: bool) -> Reason:
        """An attribute that the training does not assign to in this file."""
        if node in self._facts.accumulation_flags:
            return Reason.COUNT
        if _definitions(variable.file).get(node.attr):  # a property
            return _of_function(variable.file, node.attr)
        owner = variable.at(node.value)
        if not isinstance(owner.node, _Variable):
            return Reason.FLAG
        if (reason := self._of_variable(owner, test)) is not Reason.SETTING or is_set:
            return reason
        return Reason.SETTING if self._facts.is_steady and not self._is_handled(owner) else Reason.FLAG

    def _is_handled(self, variable: Site) -> bool:
        """Whether the training sets an item of it or calls a method of it, which may change it."""
        file = variable.file
        items = (each.value for each in nodes_in(file, ast.Subscript) if isinstance(each.ctx, ast.Store))
        owners = (
            each.func.value for each in nodes_in(file, ast.Call) if isinstance(each.func, ast.Attribute)
        )
        uses = (each for each in (*items, *owners) if is_same_expression(each, variable.node))
        return not all(self._runs_once(variable.at(each)) for each in uses)

    def _of_parameter(self, variable: Site) -> Reason:
        scope, name = variable.scope, variables.variable_name(variable)
        if not isinstance(scope, FunctionNode) or scope in self._facts.outer:
            return Reason.SETTING
        placed = [each.arg for each in (*scope.args.posonlyargs, *scope.args.args)]
        is_decorated = bool(getattr(scope, "decorator_list", ()))
        if isinstance(variable.file.parents[scope], ast.ClassDef) and not _is_static(scope):
            placed = placed[1:]
        if name not in (*placed, *(each.arg for each in scope.args.kwonlyargs)):
            is_packed = name in (each.arg for each in (scope.args.vararg, scope.args.kwarg) if each)
            return Reason.FLAG if is_packed else Reason.SETTING
        calls = self._facts.calls.get(scope, [])
        if not calls or is_decorated or not all(_is_plain(each, scope) for each in calls):
            return Reason.FLAG
        given = [argument(call, placed.index(name) if name in placed else None, name) for call in calls]
        reason = _each_of([self._reason(each) for each in given if each])
        if reason is not Reason.SETTING or all(
            is_same_expression(each and each.node, given[0] and given[0].node) for each in given
        ):
            return reason
        # Calls in a row that differ in a literal are the parts of one accumulation.
        is_row = all(call.statement in siblings(statement_of(calls[0])) for call in calls)
        is_literal = all(each is None or isinstance(each.node, ast.Constant) for each in given)
        return Reason.COUNT if is_row and is_literal else Reason.FLAG


def _is_static(function: FunctionNode) -> bool:
    return any(getattr(each, "id", "") == "staticmethod" for each in getattr(function, "decorator_list", ()))


def _is_plain(call: Site, function: FunctionNode) -> bool:
    """Whether the call names the function and spells out its arguments."""
    node = call.node
    return (
        isinstance(node, ast.Call)
        and callee_name(node) == getattr(function, "name", None)
        and all(keyword.arg for keyword in node.keywords)
        and not any(isinstance(each, ast.Starred) for each in node.args)
    )


def _is_for_step(test: Site) -> bool:
    """Whether it is the whole test of an `if` that has no other branch, and does not leave the pass."""
    parent = test.file.parents[test.node]
    return (
        isinstance(parent, ast.If)
        and not parent.orelse
        and not isinstance(parent.body[-1], ast.Continue | ast.Return)
    )


def _is_conditional(code: Site, other: Site) -> bool:
    return any(isinstance(each.node, ast.If) for each in set(holders(code)) - set(holders(other)))


def _jumps(node: ast.AST, in_loop: bool) -> Iterator[ast.stmt]:
    if isinstance(node, ast.Return) or (isinstance(node, ast.Continue | ast.Break) and not in_loop):
        yield node
    elif not isinstance(node, ast.expr | FunctionNode):
        for part in ast.iter_child_nodes(node):
            yield from _jumps(part, in_loop or isinstance(node, _Loop))


def _stores(variable: Site) -> list[Site]:
    """Where the file assigns to the variable, or to any attribute of that name."""
    node = variable.node
    if isinstance(node, ast.Attribute):
        return _targets(variable.file).get((ast.Attribute, node.attr), [])
    name = variables.variable_name(variable)
    found = _targets(variable.file).get((ast.Name, name), [])
    around = [each for each in variable.file.ancestors(node) if isinstance(each, FunctionNode | ast.Module)]
    for scope in around:
        own = [each for each in found if each.scope is scope and variables.is_local(each)]
        if own or any(isinstance(each, ast.arg) and each.arg == name for each in own_nodes(scope)):
            break
    return [each for each in found if each.scope is scope or not variables.is_local(each)]


@once_per_file
def _targets(file: SourceFile) -> dict[tuple[type, str], list[Site]]:
    found: dict[tuple[type, str], list[Site]] = {}
    for node in ast.walk(file.tree):
        if isinstance(node, _Variable) and isinstance(node.ctx, ast.Store):
            name = node.id if isinstance(node, ast.Name) else node.attr
            found.setdefault((type(node), name), []).append(Site(file, node))
    return {key: sorted(sites, key=lambda site: site.node.lineno) for key, sites in found.items()}


@once_per_file
def _definitions(file: SourceFile) -> dict[str, list[ast.FunctionDef]]:
    found: dict[str, list[ast.FunctionDef]] = {}
    for node in statements(file.tree, nested=True):
        if isinstance(node, ast.FunctionDef):
            found.setdefault(node.name, []).append(node)
    return found


def _of_function(file: SourceFile, name: str) -> Reason:
    """A call hides the reason, unless it goes to a function of this file whose one result is a remainder."""
    nodes = (node for each in _definitions(file).get(name, ()) for node in own_nodes(each))
    results = [node.value for node in nodes if isinstance(node, ast.Return)]
    result = results[0] if len(results) == 1 else None
    is_mixed = isinstance(result, ast.BoolOp) and isinstance(result.op, ast.And)
    return Reason.COUNT if result and _has_remainder(result) and not is_mixed else Reason.UNKNOWN


def _tests_last_pass(test: ast.AST, counter: ast.stmt) -> bool:
    """Whether the test compares the counter with the bound of its loop, or waits for one value above 0."""
    if not isinstance(test, ast.Compare):
        return False
    if isinstance(test.ops[0], ast.Eq | ast.NotEq):
        return getattr(test.comparators[0], "value", None) != 0
    calls = (node for node in ast.walk(getattr(counter, "iter", counter)) if isinstance(node, ast.Call))
    bounds = [part for call in calls for part in call.args if isinstance(part, _Variable)]
    return any(_is_among(node, bounds) for node in ast.walk(test))


def _has_remainder(code: ast.AST) -> bool:
    return any(isinstance(node, ast.Mod) for node in ast.walk(code))


def _is_among(variable: ast.AST, others: Sequence[ast.AST]) -> bool:
    return any(is_same_expression(variable, other) for other in others)


def _counts(statement: ast.stmt, variable: ast.AST) -> bool:
    """Whether the statement adds to the variable, or is a loop that numbers its passes with it."""
    if isinstance(statement, ast.AugAssign):
        return is_same_expression(statement.target, variable)
    if not isinstance(statement, ast.For):
        return False
    makers, target = set(map(callee_name, ast.walk(statement.iter))), statement.target
    if isinstance(target, ast.Tuple):
        return "enumerate" in makers and _is_among(variable, target.elts[:1])
    return "range" in makers and is_same_expression(target, variable)


def _both(reasons: Sequence[Reason]) -> Reason:
    """One test that both counts and skips leaves no place for a clear."""
    is_mixed = Reason.COUNT in reasons and (Reason.DATA in reasons or Reason.ERROR in reasons)
    return Reason.UNKNOWN if is_mixed else max(reasons, default=Reason.SETTING)


def _each_of(reasons: Sequence[Reason]) -> Reason:
    """The same for conditions that each decide alone, so that a flag among them may be of either kind."""
    return Reason.FLAG if Reason.FLAG in reasons else _both(reasons)
