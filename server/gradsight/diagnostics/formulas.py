"""Reading formulas: the steps that leave numbers as they are, and the runs on which a pattern holds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from gradsight.domain.events import Backward
from gradsight.domain.formulas import EITHER, Alternative, Formula, Given, Keyword
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.tensors import Node
from gradsight.domain.trace import Entry
from gradsight.syntax.navigation import callee_name

MAX_READINGS = 6  # alternatives of one formula that are tried, each for different runs
MAX_STEPS = 24  # operations that are followed back

COPIES = frozenset("to clone contiguous float double half bfloat16 type_as".split())
RESHAPES = frozenset("view reshape flatten view_as reshape_as".split())
REPEATS = frozenset("expand expand_as repeat broadcast_to".split())
SWAPS = frozenset("transpose swapaxes swapdims t T mT".split())
PRODUCTS = frozenset({"mul", "multiply"})
QUOTIENTS = frozenset({"div", "divide", "true_divide"})
MATRIX_PRODUCTS = frozenset({"matmul", "mm", "bmm"})
CLAMPS = frozenset({"clamp", "clip", "clamp_min", "clamp_max"})
LOGARITHMS = frozenset({"log", "log2", "log10"})
_FILLINGS = {"zeros": 0, "ones": 1}
_KEEP_ALL = COPIES | RESHAPES | REPEATS | SWAPS | {"permute", "squeeze", "unsqueeze"}
# These give the same numbers each time. A random draw does not, nor do two pieces of one `chunk`.
_REPEATABLE = _KEEP_ALL | PRODUCTS | QUOTIENTS | MATRIX_PRODUCTS | CLAMPS | LOGARITHMS
_REPEATABLE |= set("index add sub neg abs pow square sqrt exp sum mean norm vector_norm normalize".split())
_REPEATABLE |= set("linear relu tanh sigmoid softmax cat stack".split())

T = TypeVar("T")


def number(argument: object) -> float | None:
    return argument if isinstance(argument, int | float) else None


def whole_number(argument: object) -> int | None:
    return argument if type(argument) is int else None


def exponent(formula: Formula) -> float | None:
    return number(formula.get(1, "exponent")) if formula.operation == "pow" else None


def keeps_all(formula: Formula) -> bool:
    """Whether the result has exactly the numbers of the first argument, as after a reshape or a copy."""
    if formula.operation == "index":
        return all(part in (None, Given.WHOLE_AXIS, Given.OTHER_AXES) for part in formula.arguments[1:])
    return formula.operation in _KEEP_ALL


def bounds(clamp: Formula) -> tuple[object, object]:
    if clamp.operation == "clamp_max":
        return None, clamp.get(1, "max")
    return clamp.get(1, "min"), clamp.get(2, "max")


class Reader:
    """Reads formulas. Where a tensor differs between runs, it picks one case and narrows `runs` to it."""

    def __init__(self, runs: Guard) -> None:
        self.runs = runs

    def tensor(self, argument: object) -> Formula | None:
        while isinstance(argument, Formula) and argument.operation == EITHER:
            parts = (part for part in argument.arguments if isinstance(part, Alternative))
            if (chosen := next((part for part in parts if part.runs & self.runs), None)) is None:
                return None
            self.runs &= chosen.runs
            argument = chosen.formula
        return argument if isinstance(argument, Formula) else None

    def first(self, formula: Formula) -> Formula | None:
        return self.tensor(formula.get(0, "input"))

    def second(self, formula: Formula) -> Formula | None:
        return self.tensor(formula.get(1, "other", "mat2"))

    def operands(self, formula: Formula) -> list[Formula]:
        given = (part.value if isinstance(part, Keyword) else part for part in formula.arguments)
        items = (item for part in given for item in (part if isinstance(part, tuple) else (part,)))
        return [found for item in items if (found := self.tensor(item))]

    def behind(self, argument: object, step: Callable[[Formula], Formula | None]) -> Formula | None:
        """Apply `step` repeatedly to walk back through the formula, and return where it stops."""
        formula = self.tensor(argument)
        for _ in range(MAX_STEPS):
            if formula is None or (source := step(formula)) is None:
                break
            formula = source
        return formula

    def origin(self, argument: object, also: Collection[str] = ()) -> Formula | None:
        """The formula before any reshapes, copies and operations named in `also`."""
        return self.behind(
            argument, lambda each: self.first(each) if keeps_all(each) or each.operation in also else None
        )

    def filling(self, argument: object) -> float | None:
        """The value of a constant, or of a tensor filled with one, as by `zeros` or `full`."""
        formula = self.origin(argument)
        if formula is None:
            return number(argument)
        if formula.operation:
            return number(formula.get(0)) if formula.operation == "full" else None
        return _FILLINGS.get(callee_name(formula.site.node).removeprefix("new_").removesuffix("_like"))

    def scaled(self, formula: Formula) -> Formula | None:
        """`x`, if the formula is `x * c`, `c * x` or `x / c` for a number or a scalar `c`."""
        if formula.operation not in PRODUCTS | QUOTIENTS:
            return None
        left, right = self.first(formula), self.second(formula)
        if left is not None and (right is None or not right.shape):
            return left
        return right if formula.operation in PRODUCTS and (left is None or not left.shape) else None

    def squared(self, formula: Formula) -> Formula | None:
        """`x`, if the formula is `x**2`, `x * x` or `x.square()`."""
        name = formula.operation
        is_square = name == "square" or (name == "pow" and formula.get(1, "exponent") == 2)
        if is_square or (name in PRODUCTS and self.are_same(self.first(formula), self.second(formula))):
            return self.first(formula)
        return None

    def are_same(self, one: object, other: object, depth: int = 4) -> bool:
        """Whether both are the same value, or are computed in the same way from the same values."""
        if one is Given.UNKNOWN or not (isinstance(one, Formula) and isinstance(other, Formula)):
            if isinstance(one, tuple) and isinstance(other, tuple) and len(one) == len(other):
                return all(self.are_same(a, b, depth) for a, b in zip(one, other, strict=True))
            return one is not Given.UNKNOWN and one == other
        left, right = self.tensor(one), self.tensor(other)
        if left is None or right is None or left is right:
            return left is not None and left is right
        is_alike = left.operation == right.operation in _REPEATABLE and bool(self.operands(left))
        return is_alike and depth > 0 and self.are_same(left.arguments, right.arguments, depth - 1)


def readings(runs: Guard, match: Callable[[Reader], T | None]) -> Iterator[tuple[Guard, T]]:
    """What `match` finds in each alternative of a formula, with the runs of that alternative."""
    for _ in range(MAX_READINGS):
        if not runs:
            return
        reader = Reader(runs)
        if (found := match(reader)) is not None:
            yield reader.runs, found
        runs &= ~reader.runs


def differentiated(
    entry: Entry, operations: Collection[str]
) -> Iterator[tuple[Backward, Node, Formula, Guard]]:
    """Each use of `operations` that a backward goes through, with the runs on which it does."""
    seen: dict[Node, Guard] = {}
    for backward in entry.all(Backward):
        for node, runs in backward.reached.items():
            formula = node.formula
            if formula is not None and formula.operation in operations and runs & ~seen.get(node, FALSE):
                seen[node] = runs | seen.get(node, FALSE)
                yield backward, node, formula, runs


def users(backward: Backward) -> dict[Node, list[Node]]:
    """For each node that the backward reaches, the nodes that use its result."""
    found: dict[Node, list[Node]] = {}
    for node in backward.reached:
        for _, parent in node.edges:
            found.setdefault(parent, []).append(node)
    return found
