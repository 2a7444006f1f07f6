"""A tensor that holds many values where one is wanted: what they are, and where they come from."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from gradsight.diagnostics.certainty import Verdict
from gradsight.diagnostics.findings import Premise
from gradsight.diagnostics.rule import Link
from gradsight.domain import shapes
from gradsight.domain.guards import FALSE, Guard, Origin
from gradsight.domain.shapes import Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Loss, Snapshot
from gradsight.syntax.files import Site


@dataclass(frozen=True)
class ManyValues:
    shape: Shape
    made_at: Site | None
    loss: Loss | None  # how it was reduced, if it is a loss
    is_gathered: bool  # by DataParallel, so there is one value per GPU

    @classmethod
    def of(cls, value: Snapshot) -> ManyValues:
        return cls(value.shape, value.tensor.site, value.loss, is_gathered(value))

    @property
    def reduction(self) -> str:
        return self.loss.reduction if self.loss else "unknown"

    @property
    def description(self) -> str:
        if self.is_gathered:
            return "one value per GPU"
        is_per_sample = self.reduction == "none" and shapes.rank(self.shape) in (1, None)
        return "one value per sample" if is_per_sample else "many values"

    @property
    def origin(self) -> list[Link]:
        loss = self.loss
        if loss is None:
            return [Link(self.made_at, f"the shape {shapes.render(self.shape)} comes from here")]
        if loss.gathered_at is not None:
            is_known = loss.reduction != "unknown" and loss.chosen_at != loss.gathered_at
            return [
                Link(loss.gathered_at, "DataParallel gathers one value from each GPU"),
                Link(loss.chosen_at if is_known else None, f"each GPU takes the {loss.reduction} here"),
            ]
        is_chosen = loss.function and isinstance(loss.chosen_at.node, ast.Call)
        return [
            Link(loss.chosen_at, "the reduction is chosen here" if is_chosen else "this keeps several values")
        ]


def is_per_gpu(shape: Shape) -> bool:
    return any(isinstance(dim, Symbol) and dim.origin is Origin.HARDWARE for dim in shape)


def is_gathered(value: Snapshot) -> bool:
    return is_per_gpu(value.shape) or bool(
        value.loss and value.loss.gathered_at and shapes.has_many(value.shape)
    )


def what_it_holds(value: Snapshot) -> str:
    return ManyValues.of(value).description


def many_elements(shape: Shape, guard: Guard) -> Guard:
    """The runs of `guard` on which there is more than one element, unless the code has ruled that out."""
    for dim in shape:
        if shapes.is_many(dim) and (not isinstance(dim, Symbol) or guard & dim.exceeds(1)):
            return guard
    return FALSE


def with_batch(verdict: Verdict, value: Snapshot) -> Verdict:
    """The verdict, with the condition that the shape adds."""
    shape = value.shape
    if is_gathered(value) or any(map(shapes.is_surely_many, shape)):
        return verdict
    option = next(
        (dim for dim in shape if isinstance(dim, Symbol) and dim.has_default and shapes.is_many(dim)), None
    )
    clause = f"`{option.name}` is above one" if option else "the batch has more than one sample"
    return verdict.given(Premise.DATA, clause)
