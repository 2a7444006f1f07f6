"""Patterns which show that an operation reaches a point where its derivative is not finite."""

from __future__ import annotations

from typing import Literal, NamedTuple

from gradsight.diagnostics import distances, selections
from gradsight.diagnostics.formulas import (
    CLAMPS,
    LOGARITHMS,
    PRODUCTS,
    QUOTIENTS,
    Reader,
    bounds,
    exponent,
    number,
)
from gradsight.domain.formulas import Formula
from gradsight.domain.guards import TRUE, Guard

Cause = Literal["self-distance", "selection", "clamp", "mask"]

MAX_DEPTH = 8  # levels of arithmetic that are searched
MASKING = -1e3  # a score this low has a softmax probability of exactly 0
ROUNDS_TO_ONE = 1 - 2**-25  # in float32

_ARCS = frozenset("acos arccos asin arcsin acosh arccosh".split())
OPERATIONS = LOGARITHMS | _ARCS | selections.SELECTIONS | {"sqrt", "pow"}


class Singularity(NamedTuple):
    cause: Cause
    operation: Formula
    position: int  # of the argument that reaches the singular point
    evidence: Formula  # the subtraction, selection, clamp or mask that shows it
    flows: Guard = TRUE  # the runs on which gradient passes it, if that is not plain from the tape


def find(reader: Reader, formula: Formula) -> list[Singularity] | None:
    name = formula.operation
    if name in selections.SELECTIONS:
        found = selections.guarded(reader, formula)
        return [Singularity("selection", *each[:2], formula, each.flows) for each in found] or None
    cause: Cause
    if name in _ARCS:
        cause, evidence = "clamp", _clamp_to_one(reader, formula)
    elif name in LOGARITHMS:
        cause, evidence = "mask", _mask_of_softmax(reader, formula.get(0, "input"))
    elif name == "sqrt" or 0 < (exponent(formula) or 0) < 1:
        cause, evidence = "self-distance", distances.within_one_set(reader, formula.get(0, "input"))
    else:
        return None
    return [Singularity(cause, formula, 0, evidence)] if evidence else None


def _clamp_to_one(reader: Reader, arc: Formula) -> Formula | None:
    clamp = reader.origin(arc.get(0, "input"), also=("abs", "neg"))
    if clamp is None:
        return None
    if clamp.operation in ("min", "minimum", "max", "maximum"):
        limits = [reader.filling(reader.origin(side, also=("neg",))) for side in reader.operands(clamp)]
        return clamp if len(limits) == 2 and 1 in limits else None
    if clamp.operation not in CLAMPS:
        return None
    low, high = map(number, bounds(clamp))
    if arc.operation.endswith("h"):
        return clamp if low == 1 else None
    least = ROUNDS_TO_ONE if clamp.dtype == "float" else 1
    return clamp if least <= -(low or 0) <= 1 or least <= (high or 0) <= 1 else None


def _mask_of_softmax(reader: Reader, argument: object) -> Formula | None:
    """The mask that makes some of these softmax probabilities exactly 0."""
    formula = reader.origin(argument, also=("dropout",))
    if formula is not None and formula.operation in QUOTIENTS:  # renormalised, as in `p / p.sum()`
        total = reader.second(formula)
        if total is not None and total.operation == "sum":
            formula = reader.origin(formula.get(0))
    if formula is None:
        return None
    if formula.operation == "softmax":
        return _mask_of_scores(reader, formula.get(0, "input"), MAX_DEPTH)
    if formula.operation not in PRODUCTS:
        return None
    factors = filter(None, map(reader.origin, reader.operands(formula)))
    kinds = {part.dtype if part.dtype == "bool" else part.operation for part in factors}
    return formula if kinds == {"softmax", "bool"} else None


def _mask_of_scores(reader: Reader, argument: object, depth: int) -> Formula | None:
    formula = reader.origin(argument)
    if formula is None or not depth:
        return None
    name = formula.operation
    if name in selections.SELECTIONS:
        fillings = [formula.get(2, "value", "other"), formula.get(1 if name == "where" else None)]
        return formula if any(_is_masking(reader, filling) for filling in fillings) else None
    if name in ("triu", "tril") and _is_masking(reader, formula.get(0)):
        return formula
    if name == "log" and (mask := reader.origin(formula.get(0))) and mask.dtype == "bool":
        return formula
    if _weighs_mask(reader, formula, 1):
        return formula
    if name == "sub" and (second := reader.origin(formula.get(1))) and _weighs_mask(reader, second, -1):
        return second
    sources: list[object] = [*formula.arguments[:2]] if name == "add" else []
    if name == "sub" or name in QUOTIENTS:
        # Subtracting or dividing, as in `scores - scores.max()`, keeps the masked scores very low.
        sources = [formula.get(0)]
    return next(filter(None, (_mask_of_scores(reader, source, depth - 1) for source in sources)), None)


def _weighs_mask(reader: Reader, product: Formula, sign: int) -> bool:
    """Whether the product is an additive mask, such as `(1 - mask) * -1e9`."""
    factors = [number(factor) or 0 for factor in product.arguments[:2]]
    if product.operation not in PRODUCTS or not any(sign * factor <= MASKING for factor in factors):
        return False
    mask = reader.origin(reader.scaled(product), also=("triu", "tril"))
    if mask is None or mask.grad is TRUE:
        return False
    is_complement = mask.operation == "sub" and mask.get(0) == 1
    is_loaded = not mask.operation and not mask.dtype
    return mask.dtype == "bool" or is_complement or is_loaded or reader.filling(mask) == 1


def _is_masking(reader: Reader, argument: object) -> bool:
    filled = reader.origin(argument)
    return (reader.filling(argument) or 0) <= MASKING or (
        filled is not None and _weighs_mask(reader, filled, 1)
    )
