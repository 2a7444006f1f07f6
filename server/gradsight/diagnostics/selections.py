"""Results that are masked out where an operation is singular, as in `where(x > 0, x.sqrt(), 0)`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gradsight.diagnostics.formulas import (
    CLAMPS,
    COPIES,
    LOGARITHMS,
    PRODUCTS,
    QUOTIENTS,
    Reader,
    bounds,
    exponent,
    keeps_all,
    number,
)
from gradsight.domain import shapes
from gradsight.domain.formulas import Formula
from gradsight.domain.guards import FALSE, Guard

MAX_DEPTH = 8  # levels of arithmetic that are searched
NEAR_ZERO = 0.05  # a higher threshold defines a piecewise function, and is no guard against zero

SELECTIONS = frozenset({"where", "masked_fill", "setitem"})
_ARITHMETIC = PRODUCTS | QUOTIENTS | COPIES | set("add sub neg pow square exp sin cos tanh".split())
_COMPARISONS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_NEGATED = {">": "<=", ">=": "<", "<": ">=", "<=": ">", "==": "!=", "!=": "=="}
_MIRRORED = {"<": ">", "<=": ">="}
_POSITIVE = frozenset({"exp", "softplus", "sigmoid", "softmax"})
# At the elements that these mask or zero, their backward drops the incoming gradient, even a NaN.
_ABSORBING = SELECTIONS | CLAMPS | set("relu relu6 threshold cdist std triu tril masked_select".split())
_ABSORBING |= {"scatter", "scatter_add", "scatter_reduce", "index_add"}


class Guarded(NamedTuple):
    operation: Formula
    position: int  # of the argument that is tested
    flows: Guard  # the runs on which NaN gets to something that requires grad


class _Test(NamedTuple):
    """What holds of a tensor wherever a branch is kept."""

    subject: Formula
    relation: str  # a value of `_COMPARISONS`, or "finite"
    threshold: object = 0


def guarded(reader: Reader, selection: Formula) -> list[Guarded]:
    found = list(_guarded(reader, selection))
    # In `sin(root) / root`, clamping the root's argument fixes the division too, so report only the root.
    roots = [each.operation for each in found]
    return [each for each in found if reader.origin(each.operation.get(each.position)) not in roots]


def _guarded(reader: Reader, selection: Formula) -> Iterator[Guarded]:
    if selection.operation == "where":
        condition = selection.get(0, "condition")
        branches = [(selection.get(1, "input"), True), (selection.get(2, "other"), False)]
    else:
        condition, branches = selection.get(1, "mask"), [(selection.get(0, "input"), False)]
    for branch, holds in branches:
        tests = list(_tests(reader, condition, holds, MAX_DEPTH))
        for formula, weighted in _parts(reader, branch, FALSE, MAX_DEPTH) if tests else ():
            position = 1 if formula.operation in QUOTIENTS else 0
            operand = reader.tensor(formula.get(position, "other" if position else "input"))
            if operand is not None and any(_guards(reader, test, formula, operand) for test in tests):
                if flows := _flows(reader, formula, operand, weighted):
                    yield Guarded(formula, position, flows)


def _tests(reader: Reader, condition: object, holds: bool, depth: int) -> Iterator[_Test]:
    formula = reader.origin(condition)
    if formula is None or not depth:
        return
    name = formula.operation.removeprefix("bitwise_").removeprefix("logical_")
    if name == "not":
        yield from _tests(reader, formula.get(0), not holds, depth - 1)
    elif name == ("and" if holds else "or"):
        for part in formula.arguments[:2]:
            yield from _tests(reader, part, holds, depth - 1)
    elif (subject := reader.first(formula)) is None:
        return
    elif name in (("isfinite",) if holds else ("isnan", "isinf")):
        yield _Test(subject, "finite")
    elif name in _COMPARISONS:
        relation = _COMPARISONS[name]
        yield _Test(subject, relation if holds else _NEGATED[relation], formula.get(1, "other"))


def _is_root(formula: Formula) -> bool:
    return formula.operation in ("sqrt", "rsqrt") or (exponent(formula) or 0) % 1 > 0


def _is_singular(formula: Formula) -> bool:
    is_reciprocal = formula.operation == "reciprocal" or (exponent(formula) or 0) < 0
    return is_reciprocal or _is_root(formula) or formula.operation in LOGARITHMS | QUOTIENTS


def _parts(reader: Reader, argument: object, weighted: Guard, depth: int) -> Iterator[tuple[Formula, Guard]]:
    """The singular operations in a branch, each with the runs on which a factor of it requires grad."""
    formula = reader.origin(argument)
    if formula is None or not depth:
        return
    if _is_singular(formula):
        yield formula, weighted
    if formula.operation in _ARITHMETIC or _is_singular(formula):
        operands = reader.operands(formula)
        for operand in operands:
            others = [each for each in operands if each is not operand and formula.operation in PRODUCTS]
            factor = _open_runs(reader, others[0]) if others else FALSE
            yield from _parts(reader, operand, weighted | factor, depth - 1)


def _zero_source(reader: Reader, argument: object) -> tuple[Formula | None, int]:
    """The tensor that is zero wherever this one is, and the ratio of their signs, or 0 if it varies."""
    sign = 1

    def step(formula: Formula) -> Formula | None:
        nonlocal sign
        name, factors = formula.operation, [number(part) for part in formula.arguments[:2]]
        if name in ("abs", "sqrt", "neg"):
            sign *= -1 if name == "neg" else 0
        elif (source := reader.squared(formula)) is not None:
            sign = 0
            return source
        elif name in PRODUCTS | QUOTIENTS and (factor := next(filter(None, factors), 0)):
            sign *= 1 if factor > 0 else -1
            return reader.scaled(formula)
        elif not keeps_all(formula):
            return None
        return reader.first(formula)

    return reader.behind(argument, step), sign


def _guards(reader: Reader, test: _Test, formula: Formula, operand: Formula) -> bool:
    """Whether the test is there to keep `operand` from the singular point of `formula`."""
    if test.relation == "finite":
        is_constant = not operand.operation and not shapes.least_rank(operand.shape)
        return (
            reader.origin(test.subject) is formula
            and not is_constant
            and not _is_kept_from_zero(reader, operand)
        )
    if _is_root(formula) and _is_margin(reader, test, operand):
        return True
    tested, tested_sign = _zero_source(reader, test.subject)
    used, used_sign = _zero_source(reader, operand)
    relation, threshold = test.relation, reader.filling(test.threshold)
    if (
        threshold is None
        or used is None
        or not reader.are_same(tested, used)
        or _is_kept_from_zero(reader, used)
    ):
        return False
    if relation in _MIRRORED and tested_sign:  # the negative side is kept
        relation, threshold, tested_sign = _MIRRORED[relation], -threshold, -tested_sign
    if relation not in (">", ">=", "!=") or not 0 <= threshold <= (NEAR_ZERO if relation != "!=" else 0):
        return False
    drops_negatives = relation != "!=" and tested_sign * used_sign > 0 and not threshold
    if _is_root(formula) and drops_negatives and not _is_never_negative(used):
        return True
    return (exponent(formula) or 0) <= 1 and (relation != ">=" or threshold > 0)


def _is_margin(reader: Reader, test: _Test, operand: Formula) -> bool:
    """Whether `operand` is negative just where the test fails, as `a - b` is for the test `a > b`."""
    if operand.operation != "sub" or len(operand.arguments) != 2 or test.relation in ("==", "!="):
        return False
    sides = (test.subject, test.threshold)
    larger, smaller = sides[::-1] if test.relation in _MIRRORED else sides
    left, right = operand.arguments
    if not reader.are_same(larger, left):
        return False
    square = reader.tensor(right)
    is_unit = left == 1 and test.subject.operation == "abs" and square is not None
    base = reader.squared(square) if square and is_unit else None
    return reader.are_same(smaller, right) or (
        base is not None and reader.are_same(base, test.subject.get(0))
    )


def _is_kept_from_zero(
    reader: Reader, formula: Formula, is_summed: bool = False, depth: int = MAX_DEPTH
) -> bool:
    """Whether a clamp, an epsilon, a `where` or a sum of positive numbers keeps the value from zero."""
    name = formula.operation
    if name in CLAMPS:
        return bounds(formula)[0] not in (None, 0)
    terms = [reader.origin(term) for term in formula.arguments[: 2 if name == "add" else 1]]
    if name == "add" and any(term is None or not term.shape or _may_be_number(term) for term in terms):
        return True
    if name in ("add", "sum", "mean", "sqrt", "pow") and depth:
        is_summed = is_summed or name in ("add", "sum", "mean")
        return any(term and _is_kept_from_zero(reader, term, is_summed, depth - 1) for term in terms)
    return name in _POSITIVE if is_summed else name in SELECTIONS | {"maximum", "max", "exp", "softplus"}


def _may_be_number(formula: Formula) -> bool:
    return not formula.operation and shapes.is_blank(formula.shape)


def _is_never_negative(formula: Formula) -> bool:
    is_floored = formula.operation in CLAMPS and bounds(formula)[0] == 0
    return is_floored or formula.operation in _POSITIVE | {"relu", "norm", "vector_norm"}


def _open_runs(reader: Reader, formula: Formula) -> Guard:
    """The runs on which a NaN gradient flows on from this tensor. An earlier mask or `relu` stops it."""

    def step(each: Formula) -> Formula | None:
        if each.operation in PRODUCTS:
            live = [factor for factor in reader.operands(each) if factor.grad]
            return live[0] if len(set(live)) == 1 else None
        passes = each.operation in ("sum", "mean", "abs", "neg", "pow", "square", "sqrt") or keeps_all(each)
        return reader.first(each) if passes else reader.scaled(each)

    source = reader.behind(formula, step) or formula
    is_masked = source.operation == "index" and any(
        isinstance(part, Formula) for part in source.arguments[1:]
    )
    return FALSE if is_masked or source.operation in _ABSORBING else formula.grad


def _flows(reader: Reader, formula: Formula, operand: Formula, weighted: Guard) -> Guard:
    """The runs on which a NaN flows back: a masked element's gradient is 0, and 0 times infinity is NaN."""
    flows = _open_runs(reader, operand)
    if formula.operation in QUOTIENTS and (top := reader.first(formula)) is not None:
        flows |= _open_runs(reader, top)
    is_finite = formula.operation == "sqrt" or (exponent(formula) or 0) > 0
    return flows if is_finite else flows | weighted
