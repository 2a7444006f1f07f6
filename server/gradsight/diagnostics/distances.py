"""Recognising the squared distances between all pairs of one set, whose diagonal is zero."""

from __future__ import annotations

from collections.abc import Iterator

from gradsight.diagnostics.formulas import (
    CLAMPS,
    COPIES,
    MATRIX_PRODUCTS,
    MAX_STEPS,
    PRODUCTS,
    REPEATS,
    SWAPS,
    Reader,
    bounds,
    keeps_all,
    number,
    whole_number,
)
from gradsight.domain import shapes
from gradsight.domain.formulas import Formula, Given
from gradsight.domain.shapes import Shape

MAX_DEPTH = 4  # levels of nested sums that are taken apart
_SIGNLESS = COPIES | {"abs"}


def within_one_set(reader: Reader, argument: object) -> Formula | None:
    """The operation that compares each point with itself, if its zeros reach `argument` unchanged."""

    def keeps_zero(formula: Formula) -> Formula | None:
        is_floor = formula.operation in CLAMPS and bounds(formula)[0] in (None, 0)
        if is_floor or formula.operation == "abs" or keeps_all(formula):
            return reader.first(formula)
        if formula.operation in ("max", "maximum") and len(sides := reader.operands(formula)) == 2:
            others = [side for side in sides if reader.filling(side) != 0]
            return others[0] if len(others) == 1 else None
        return reader.scaled(formula)

    formula = reader.behind(argument, keeps_zero)
    if formula is None:
        return None
    return _by_differences(reader, formula) or (formula if _by_products(reader, formula) else None)


def _by_differences(reader: Reader, formula: Formula) -> Formula | None:
    """`((x[:, None] - x[None]) ** 2).sum(-1)`, or `dx**2 + dy**2`."""
    if formula.operation == "add":
        parts = [reader.tensor(term) for term in formula.arguments[:2]]
        found = [part and _by_differences(reader, part) for part in parts]
        return found[0] if len(found) == 2 and all(found) else None
    summed: int | None = None
    square: Formula | None = formula
    if formula.operation in ("sum", "mean"):
        summed, square = whole_number(formula.get(1, "dim", "axis")), reader.first(formula)
        if summed is None:
            return None
    base = square and reader.squared(square)
    if formula.operation == "einsum" and _sums_last_axis(formula.get(0)):
        summed, base = (
            -1,
            reader.tensor(formula.get(1)) if reader.are_same(formula.get(1), formula.get(2)) else None,
        )
    elif base and base.operation == "index" and summed is None and _picks_coordinate(base):
        summed, base = -1, reader.first(base)
    difference = reader.behind(base, lambda each: reader.first(each) if each.operation in _SIGNLESS else None)
    if difference is None or difference.operation != "sub" or len(difference.arguments) != 2:
        return None
    (left, first), (right, second) = (
        _spread(reader, side, difference.shape) for side in difference.arguments
    )
    if not reader.are_same(left, right) or (first is None and second is None):
        return None
    low, high = sorted((first or 0, second or 0))  # broadcasting puts a missing axis first
    if low == high or low < 0 <= high:
        return None
    return None if summed is not None and low <= _placed(summed, difference.shape) <= high else difference


def _sums_last_axis(equation: object) -> bool:
    """Whether an einsum equation has the form `ijk,ijk->ij`."""
    factors, _, result = (equation if isinstance(equation, str) else "").replace(" ", "").partition("->")
    left, _, right = factors.partition(",")
    return bool(result) and left == right and left[:-1] == result


def _picks_coordinate(index: Formula) -> bool:
    front, last = list(index.arguments[1:-1]), index.arguments[-1]
    is_last = front == [Given.OTHER_AXES] or (
        set(front) == {Given.WHOLE_AXIS} and len(front) == shapes.rank(index.shape)
    )
    return is_last and whole_number(last) is not None


def _placed(axis: int, shape: Shape) -> int:
    """The axis counted from the front, if the rank is known."""
    rank = shapes.rank(shape)
    return axis % rank if rank else axis


def _spread(reader: Reader, argument: object, pairs: Shape) -> tuple[Formula | None, int | None]:
    """For `x[:, None]` and the like: the points `x`, and the new axis along which they are repeated."""
    formula, swaps = reader.tensor(argument), list[tuple[int, int]]()
    for _ in range(MAX_STEPS):
        if formula is None:
            break
        name, source = formula.operation, reader.first(formula)
        if name in SWAPS:
            axes = (0, 1) if name in ("t", "T") else (formula.get(1, "dim0"), formula.get(2, "dim1"))
            if not isinstance(axes[0], int) or not isinstance(axes[1], int):
                return None, None
            swaps.append((_placed(axes[0], pairs), _placed(axes[1], pairs)))
        elif name not in COPIES | REPEATS:
            if source is None or (new := _new_axis(formula, source)) is None:
                break
            axis = _placed(new, formula.shape)
            for one, other in reversed(swaps):
                axis = other if axis == one else one if axis == other else axis
            points, again = _spread(reader, source, pairs)
            if again is not None:
                return None, None
            return points, axis
        formula = source
    return (None if swaps else formula), None


def _new_axis(formula: Formula, source: Formula) -> int | None:
    if formula.operation == "unsqueeze":
        return whole_number(formula.get(1, "dim"))
    if formula.operation == "index" and keeps_all(formula) and formula.arguments.count(None) == 1:
        parts = formula.arguments[1:]
        place = parts.index(None)
        return place - len(parts) if Given.OTHER_AXES in parts[:place] else place
    if formula.operation in ("view", "reshape") and formula.shape.count(1) == 1 and 1 not in source.shape:
        return formula.shape.index(1) if shapes.rank(formula.shape) else None
    return None


def _terms(
    reader: Reader, argument: object, weight: float, depth: int
) -> Iterator[tuple[float, Formula | None]]:
    """The terms of a sum with their weights. A constant has no formula."""
    formula = reader.tensor(argument)
    if formula is None:
        yield weight * (number(argument) or 0.5), None
        return
    name, given = formula.operation, formula.arguments
    numbers = [found for part in given if (found := number(part)) is not None]
    if depth and name in ("add", "sub") and len(given) == 2:
        yield from _terms(reader, given[0], weight, depth - 1)
        yield from _terms(reader, given[1], -weight if name == "sub" else weight, depth - 1)
    elif depth and name in PRODUCTS and numbers:
        yield from _terms(reader, reader.scaled(formula), weight * numbers[0], depth - 1)
    elif depth and name in ("addmm", "baddbmm"):
        # The old signature, `addmm(beta, input, alpha, a, b)`, takes the two numbers by position.
        beta, alpha = numbers if len(numbers) == 2 else (formula.get(None, key) for key in ("beta", "alpha"))
        start, *matrices = reader.operands(formula)
        yield from _terms(reader, start, weight * (1 if beta is None else number(beta) or 0), depth - 1)
        product = Formula("mm", formula.site, formula.shape, formula.grad, formula.dtype, tuple(matrices))
        yield weight * (number(alpha) or 1), product
    else:
        yield weight, formula


def _by_products(reader: Reader, formula: Formula) -> bool:
    """`|x|² + |x|².T - 2 x xᵀ`, or `2 - 2 x xᵀ` for unit vectors."""
    terms = list(_terms(reader, formula, 1, MAX_DEPTH))
    for index, (weight, term) in enumerate(terms):
        factor, points = _gram(reader, term)
        if points is None or weight * factor >= 0:
            continue
        total, others = -weight * factor, terms[:index] + terms[index + 1 :]
        if others == [(total, None)]:
            return points.operation == "normalize"
        return len(others) == 2 and all(
            2 * each == total and _is_squared_norm(reader, part, points) for each, part in others
        )
    return False


def _gram(reader: Reader, formula: Formula | None) -> tuple[float, Formula | None]:
    """For `c * x @ x.T`, which Python reads as `(c * x) @ x.T`: the factor `c` and the points `x`."""
    if formula is None or formula.operation not in MATRIX_PRODUCTS:
        return 0, None
    (factor, left), *more = _terms(reader, formula.get(0, "input"), 1, 1)
    points = reader.origin(left)
    return factor, points if not more and reader.are_same(
        points, reader.origin(reader.second(formula))
    ) else None


def _is_squared_norm(reader: Reader, term: Formula | None, points: Formula) -> bool:
    formula = reader.origin(term)
    source = formula and reader.origin(formula.get(0, "input"))
    if formula is None or source is None:
        return False
    if formula.operation in ("diag", "diagonal"):
        return reader.are_same(_gram(reader, source)[1], points)
    if formula.operation == "sum":
        return reader.are_same(reader.origin(reader.squared(source)), points)
    is_norm = reader.squared(formula) is not None and source.operation in ("norm", "vector_norm")
    return (
        is_norm
        and source.get(1, "p", "ord") in (None, 2)
        and reader.are_same(reader.origin(source.get(0)), points)
    )
