"""A per-sample loss times a column of as many weights, which pairs every sample with every other."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from gradsight.diagnostics.crossings import pairs_with_itself
from gradsight.diagnostics.formulas import (
    CLAMPS,
    COPIES,
    PRODUCTS,
    QUOTIENTS,
    Reader,
    differentiated,
    readings,
    users,
)
from gradsight.domain import shapes
from gradsight.domain.events import Backward
from gradsight.domain.formulas import Formula
from gradsight.domain.guards import Guard
from gradsight.domain.shapes import Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Node
from gradsight.domain.trace import Entry
from gradsight.libraries.torch.losses import SPECS

MAX_DEPTH = 8
_LOSSES = frozenset(spec.function for spec in SPECS) | {"log_prob", "log", "logsigmoid", "log_softmax", "kl"}
_PASSING = COPIES | CLAMPS | PRODUCTS | QUOTIENTS | {"neg", "add", "sub", "min", "minimum", "max", "maximum"}
_WITHIN_A_LOSS = _PASSING | set(
    "sum mean exp gather index view reshape squeeze unsqueeze flatten where".split()
)


class OuterProduct(NamedTuple):
    backward: Backward
    runs: Guard
    product: Formula
    sides: tuple[Formula, Formula]
    total: Node  # the mean or sum over the whole product


def outer_products(entry: Entry) -> Iterator[OuterProduct]:
    """Losses of shape `(N,)` times weights of shape `(N, 1)`. Averaged, no sample gets its own weight."""
    for backward, node, formula, runs in differentiated(entry, PRODUCTS | QUOTIENTS):
        left, right = formula.get(0, "input"), formula.get(1, "other")
        if isinstance(left, Formula) and isinstance(right, Formula) and _are_crossed(left.shape, right.shape):
            for found, _ in readings(runs, partial(_loss_among, sides=(left, right))):
                if (total := _total(backward, node)) is not None:
                    yield OuterProduct(backward, found, formula, (left, right), total)


def _loss_among(reader: Reader, sides: tuple[Formula, Formula]) -> Formula | None:
    if pairs_with_itself(reader, *sides):
        return None
    return next((side for side in sides if _is_loss(reader, side, MAX_DEPTH)), None)


def _are_crossed(left: Shape, right: Shape) -> bool:
    """Whether one shape is `(N,)`, and the other `(N, 1)`, `(N, 1, 1, 1)` or the like."""
    vector, column = sorted((left, right), key=len)
    if shapes.rank(vector) != 1 or len(column) < 2 or not shapes.is_single(column[1:]):
        return False
    lengths = vector[0], column[0]
    if all(isinstance(length, int | Symbol) for length in lengths):
        return lengths[0] == lengths[1] and shapes.is_many(lengths[0])
    return all(map(shapes.is_many, lengths)) and not any(isinstance(length, int) for length in lengths)


def _is_loss(reader: Reader, argument: object, depth: int) -> bool:
    """Whether it comes from a torch loss, a log-likelihood or the size of a difference."""
    formula = reader.tensor(argument)
    if formula is None or not depth or not formula.grad:
        return False
    if formula.operation in _LOSSES:
        return True
    inner = reader.first(formula) if formula.operation == "abs" else reader.squared(formula)
    if inner is not None:
        return inner.operation == "sub"
    operands = reader.operands(formula) if formula.operation in _WITHIN_A_LOSS else []
    return any(_is_loss(reader, operand, depth - 1) for operand in operands)


def _total(backward: Backward, product: Node) -> Node | None:
    """The mean or sum of the whole product. None if a mask or a sum along one axis comes first."""
    following, todo, totals = users(backward), [product], []
    for node in todo:
        for user in following.get(node, ()):
            formula = user.formula
            if formula is None or user.site == node.site:
                todo.append(user)  # not an operation: it only merges the values of different runs
            elif formula.operation in ("mean", "sum") and formula.get(1, "dim", "axis") is None:
                totals.append(user)
            elif formula.operation in _PASSING and not _is_masked(formula):
                todo.append(user)
            else:
                return None
    return totals[0] if totals else None


def _is_masked(formula: Formula) -> bool:
    pairs = [
        part
        for part in formula.arguments
        if isinstance(part, Formula) and sum(size != 1 for size in part.shape) > 1
    ]
    return formula.operation in PRODUCTS | QUOTIENTS and len(pairs) > 1
