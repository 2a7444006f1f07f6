"""The weight of a term: its factors as the code has them, and their value."""

from __future__ import annotations

import ast
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from gradsight.domain.guards import TRUE
from gradsight.domain.recipes import Operand, Recipe, Recipes
from gradsight.domain.values import Const, Unknown, Value
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, callee_name, receiver

MAX_CODE = 40  # characters of one factor


class Factor(NamedTuple):
    text: str  # without its sign
    number: float | None
    is_literal: bool = False
    divides: bool = False
    value: Value | None = None
    makes: str = ""  # the kind of mean that results, if this divides a sum by its count
    is_negated: bool = False
    is_compound: bool = False  # it needs parentheses next to another factor


MINUS = Factor("1", -1, is_literal=True, is_negated=True)


def operand_code(recipe: Recipe, index: int) -> Site | None:
    """The code of an operand. None if the operation is not written out, as within `sum(...)`."""
    site, count = recipe.site, len(recipe.operands)
    match site.node:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            return site.at((left, right)[index]) if count == 2 else None
        case ast.UnaryOp(_, operand):
            return site.at(operand)
        case ast.Call(_, [ast.List(items) | ast.Tuple(items), *_]) if callee_name(site.node) != "sum":
            is_plain = len(items) == count and not any(isinstance(item, ast.Starred) for item in items)
            return site.at(items[index]) if is_plain and count > 1 else None
        case ast.Call(_, given) if _is_written_out(recipe):
            if len(given) == count:
                return argument(site, index)
            if len(given) == count - 1:
                return argument(site, index - 1) if index else receiver(site)
    return None


def _is_written_out(recipe: Recipe) -> bool:
    return callee_name(recipe.site.node).removeprefix("true_").startswith(recipe.operation)


def factor_of(recipes: Recipes, recipe: Recipe, index: int | None) -> Factor | None:
    """Operand `index` as a factor, or `alpha=` without an index. None if code and value are both unknown."""
    if index is None:
        code, value = argument(recipe.site, None, "alpha"), recipe.option
        number = _number(recipes, value)
    else:
        code, value = operand_code(recipe, index), recipe.operands[index].value
        # An annealed weight changes from pass to pass, and then has no single value to show.
        term = _maker(recipes, recipe.operands[1 - index])
        passes = (given for given in recipes.factors[recipe.site, recipe.callers] if len(given) == 2)
        numbers = {_number(recipes, p[index].value) for p in passes if _maker(recipes, p[1 - index]) == term}
        number = _number(recipes, value) if len(numbers) == 1 else None
    divides, makes = recipe.operation == "div", _mean_made(recipe)
    if code is None:
        return (
            None
            if number is None
            else Factor(f"{abs(number):g}", number, True, divides, value, makes, number < 0)
        )
    is_literal = not any(isinstance(node, ast.Name) for node in ast.walk(code.node))
    is_negated = False
    if isinstance(code.node, ast.UnaryOp) and isinstance(code.node.op, ast.USub):
        code, is_negated = code.at(code.node.operand), True
    is_compound = isinstance(code.node, ast.BinOp | ast.IfExp | ast.BoolOp | ast.Compare | ast.NamedExpr)
    text = code.quoted(MAX_CODE)[1:-1]
    return Factor(text, number, is_literal, divides, value, makes, is_negated, is_compound)


def _maker(recipes: Recipes, term: Operand) -> Hashable:
    """A key that tells apart the terms that one line weights, as in `weights[key] * losses[key]`."""
    recipe = recipes.made.get(term.state)
    key = next((name.word for name in recipes.names.get(term.state, ()) if name.is_key), None)
    return term.seen and term.seen.tensor.site, recipe and recipe.callers, key


def _number(recipes: Recipes, value: Value | None) -> float | None:
    number: object = None
    if isinstance(value, Const) and not value.varying and value not in recipes.counted:
        number = value.value
    elif isinstance(value, Unknown) and not value.varying and isinstance(value.symbol.default, int | float):
        number = value.symbol.default + value.offset
    return number if isinstance(number, int | float) and abs(number) < 1e300 else None


def _mean_made(recipe: Recipe) -> str:
    before, after = (part.seen and part.seen.loss for part in (recipe.operands[0], recipe.result))
    is_changed = recipe.operation == "div" and before and after and before.reduction != after.reduction
    return after.reduction if after and is_changed and "mean" in after.reduction else ""


def share_of(joined: Recipe) -> Factor:
    """What the mean of a stack divides each item by."""
    count = len(joined.operands)
    is_exact = joined.result.seen and joined.result.seen.shape[:1] == (count,)
    if is_exact and all(item.there is TRUE for item in joined.operands):
        return Factor(str(count), count, is_literal=True, divides=True)
    items = argument(joined.site, 0, "tensors")
    text = items.text if items and isinstance(items.node, ast.Name) else "…"
    return Factor(f"len({text})", None, divides=True)


def written(factors: Iterable[Factor]) -> str:
    given = list(factors)
    is_negative = sum(factor.is_negated for factor in given) % 2 == 1
    shown = [f for f in given if not (f.is_literal and f.number in (1, -1) and not f.is_compound)]
    if len(shown) == 1 and not shown[0].divides and not is_negative:
        return shown[0].text
    above, below = (
        [f"({f.text})" if f.is_compound else f.text for f in shown if f.divides is divides]
        for divides in (False, True)
    )
    return "-" * is_negative + " / ".join([" * ".join(above) or "1", *below])


def product(factors: Iterable[Factor]) -> float | None:
    numbers = []
    for factor in factors:
        if factor.number is None or (factor.divides and not factor.number):
            return None
        numbers.append(1 / factor.number if factor.divides else factor.number)
    return math.prod(numbers)
