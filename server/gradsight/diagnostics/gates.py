"""The tests that can keep a step from following its backward, and what each means for the gradients.

Where a step waits for a count, the gradients must be kept. Where it is skipped, they must be dropped.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from gradsight.syntax.files import FunctionNode, Site, SourceFile, own_nodes
from gradsight.syntax.navigation import assigned, callee_name, is_same_expression, siblings
from gradsight.syntax.outline import statements

_COUNTING = ("len", "min", "max", "int", "bool")
_Variable = ast.Name | ast.Attribute


class Reason(IntEnum):
    FLAG = 0  # a plain value, such as an option or an argument
    PHASE = 1  # a stretch of the training is left out, as in a warm-up
    COUNT = 2  # the step comes on every Nth pass
    DATA = 3  # the loss or the gradients are tested
    ERROR = 4  # an exception is caught
    UNKNOWN = 5


@dataclass(frozen=True)
class Gate:
    statement: Site
    reason: Reason
    is_exit: bool  # it comes before the step and may leave the block; otherwise the step is inside it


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


def gates(start: Site, way: Sequence[Site], measures: set[ast.AST], losses: Sequence[ast.AST]) -> list[Gate]:
    """The gates from `start` to the last call of `way`, outermost first. `way` begins in the same function.

    `measures` are the expressions that read a tensor's value, and `losses` the variables that hold a loss.
    """
    found, pair = [], side_by_side(start, way[0])
    for depth, call in enumerate(way):
        tests, chain = _Tests(call.file, call.scope, measures, losses), holders(call)[::-1]
        first = None
        if depth == 0 and pair:
            first, chain = pair[0].node, chain[chain.index(pair[1]) :]
        for statement in chain:
            block = siblings(statement)
            for node in block[block.index(first) if first in block else 0 : block.index(statement.statement)]:
                found += [Gate(call.at(node), reason, True) for reason in tests.exits(node)]
            if statement != chain[-1] and (reason := tests.of(statement.node)) is not None:
                found.append(Gate(statement, reason, False))
    return found


class _Tests:
    """Tells the reasons of the tests in one function."""

    def __init__(
        self, file: SourceFile, scope: ast.AST, measures: set[ast.AST], losses: Sequence[ast.AST]
    ) -> None:
        self._file, self._measures, self._losses = file, measures, losses
        self._statements = [node for node in own_nodes(scope) if isinstance(node, ast.stmt)]

    def of(self, node: ast.AST) -> Reason | None:
        if isinstance(node, ast.If):
            return self._reason(node.test, frozenset())
        if isinstance(node, ast.Match):
            return self._reason(node.subject, frozenset())
        return Reason.ERROR if getattr(node, "handlers", None) else None

    def exits(self, node: ast.AST) -> Iterator[Reason]:
        """For each way in which the statement may leave its block, the reason."""
        for jump, reasons in self._jumps(node, in_loop=False):
            reason = _both(reasons)
            # No accumulation goes on after a `break`.
            is_end = isinstance(jump, ast.Break) and reason <= Reason.COUNT
            yield Reason.PHASE if is_end else reason

    def _jumps(self, node: ast.AST, in_loop: bool) -> Iterator[tuple[ast.AST, list[Reason]]]:
        if isinstance(node, ast.Return) or (isinstance(node, ast.Continue | ast.Break) and not in_loop):
            yield node, []
        elif not isinstance(node, ast.expr | FunctionNode):
            in_loop |= isinstance(node, ast.For | ast.While)
            for part in ast.iter_child_nodes(node):
                for jump, reasons in self._jumps(part, in_loop):
                    yield jump, [*reasons, self.of(node) or Reason.FLAG]

    def _reason(self, test: ast.expr, seen: frozenset[ast.AST]) -> Reason:
        if isinstance(test, ast.UnaryOp):
            return Reason.DATA if test in self._measures else self._reason(test.operand, seen)
        if isinstance(test, ast.BoolOp):
            return _both([self._reason(part, seen) for part in test.values])
        nodes = list(ast.walk(test))
        if _has_remainder(test):
            return Reason.COUNT
        variables = [node for node in nodes if isinstance(node, _Variable)]
        if not self._measures.isdisjoint(nodes) or any(_is_among(each, self._losses) for each in variables):
            return Reason.DATA
        reasons = [self._of_variable(each, test, seen) for each in variables]
        if Reason.DATA not in reasons:
            reasons += [self._of_call(node) for node in nodes if isinstance(node, ast.Call)]
        return _both(reasons)

    def _of_call(self, call: ast.Call) -> Reason:
        """A call hides the reason, unless it goes to a function of this file that returns a remainder."""
        if (name := callee_name(call)) in _COUNTING:
            return Reason.FLAG
        definitions = statements(self._file.tree, nested=True)
        ends = [
            each.body[-1] for each in definitions if isinstance(each, ast.FunctionDef) and each.name == name
        ]
        is_count = len(ends) == 1 and isinstance(ends[0], ast.Return) and _has_remainder(ends[0])
        return Reason.COUNT if is_count else Reason.UNKNOWN

    def _is_settled(self, variable: ast.AST, values: set[ast.expr]) -> bool:
        """Whether it holds settings: it is set outside the loop that tests it, or only a field is read."""

        def is_in_loop(node: ast.AST) -> bool:
            return any(isinstance(each, ast.For | ast.While) for each in self._file.ancestors(node))

        if any(map(is_in_loop, values)):
            return False
        return is_in_loop(variable) or isinstance(self._file.parents[variable], ast.Attribute)

    def _of_variable(self, variable: ast.AST, test: ast.expr, seen: frozenset[ast.AST]) -> Reason:
        stores = [node for node in self._statements if _is_among(variable, assigned(node))]
        if counters := [node for node in self._statements if _counts(node, variable)]:
            is_reset = any(node.lineno > counters[0].lineno for node in stores)
            return Reason.COUNT if is_reset or _tests_last_pass(test, counters[-1]) else Reason.PHASE
        values = {value for node in stores if (value := getattr(node, "value", None))} - seen
        reason = _both([self._reason(value, seen | values) for value in values])
        if reason is Reason.UNKNOWN and self._is_settled(variable, values):
            reason = Reason.FLAG
        # As in `if done - last >= n: last = done`, and `if len(held) == n: held = []`.
        is_reset = isinstance(test, ast.Compare) and any(node.lineno > test.lineno for node in stores)
        return Reason.COUNT if is_reset and reason < Reason.COUNT else reason


def _tests_last_pass(test: ast.expr, counter: ast.stmt) -> bool:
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
    is_mixed = Reason.COUNT in reasons and Reason.DATA in reasons
    return Reason.UNKNOWN if is_mixed else max(reasons, default=Reason.FLAG)
