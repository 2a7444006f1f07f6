"""A column that is broadcast against a row, which pairs each element of one with each of the other."""

from __future__ import annotations

from gradsight.diagnostics.formulas import MAX_STEPS, Reader, keeps_all
from gradsight.domain.formulas import Formula
from gradsight.domain.shapes import Dim
from gradsight.libraries.torch.facts import forms


def is_square_by_slip(reader: Reader, argument: Formula) -> bool:
    """Whether an `(N, N)` tensor has that shape only through broadcasts that were not meant.

    One that any other operation made, such as a layer with N outputs, may be square by coincidence.
    """
    if (square := reader.tensor(argument)) is None:
        return False
    made = [square]
    for formula in made:
        operands = reader.operands(formula)
        broadcasts = any(form.broadcasts for form in forms(formula.operation))
        if (len(operands) > 1 and not broadcasts) or len(made) > MAX_STEPS:
            return False
        squares = dict.fromkeys(operand for operand in operands if operand.shape == square.shape)
        if not squares and not _has_slip(reader, operands, square.shape[0]):
            return False
        made += (operand for operand in squares if operand not in made)
    return True


def pairs_with_itself(reader: Reader, left: Formula, right: Formula) -> bool:
    """Whether both hold the same numbers, as in `a[:, None] - a`. That is written to get all pairs."""
    return reader.are_same(_before_reshapes(reader, left), _before_reshapes(reader, right))


def _has_slip(reader: Reader, operands: list[Formula], length: Dim) -> bool:
    """Whether a column meets a row, and both may have a value for each sample."""
    of_samples = [operand for operand in operands if not _is_of_parameters(reader, operand)]
    columns = [operand for operand in of_samples if operand.shape == (length, 1)]
    rows = [operand for operand in of_samples if _is_plain_row(reader, operand, length)]
    return any(not pairs_with_itself(reader, column, row) for column in columns for row in rows)


def _is_plain_row(reader: Reader, formula: Formula, length: Dim) -> bool:
    """`(N,)`, or a `(1, N)` that was not given that shape on purpose, as by `[None]` or `.T`."""
    source = _before_reshapes(reader, formula)
    return formula.shape == (length,) or (source is not None and formula.shape == source.shape == (1, length))


def _is_of_parameters(reader: Reader, formula: Formula) -> bool:
    """Whether only parameters give it its size. Then it has a value for each output, not each sample."""
    made = [formula]
    for each in made:
        operands = dict.fromkeys(operand for operand in reader.operands(each) if _axes(operand))
        if not (operands or each.operation == "parameter") or len(made) > MAX_STEPS:
            return False
        made += (operand for operand in operands if operand not in made)
    return True


def _before_reshapes(reader: Reader, formula: Formula) -> Formula | None:
    """As `Reader.origin`, and also before a `[:, 0]` that only takes away an axis of size one."""

    def step(each: Formula) -> Formula | None:
        source = reader.first(each) if keeps_all(each) or each.operation == "index" else None
        return source if source is not None and _axes(source) == _axes(each) else None

    return reader.behind(formula, step)


def _axes(formula: Formula) -> list[Dim]:
    return [size for size in formula.shape if size != 1]
