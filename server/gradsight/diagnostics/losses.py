"""A tensor that holds many values where one is wanted: what they are, and where they come from."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass

from gradsight.diagnostics.certainty import Verdict
from gradsight.diagnostics.findings import Premise
from gradsight.diagnostics.rule import Link
from gradsight.domain import shapes
from gradsight.domain.guards import FALSE, Guard, Origin
from gradsight.domain.shapes import Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Derivation, Loss, Snapshot, Tensor
from gradsight.syntax.files import Site

MAX_SOURCES = 64
_COMPARISONS = frozenset("lt le gt ge eq ne isnan isinf isfinite".split())


@dataclass(frozen=True)
class ManyValues:
    shape: Shape
    made_at: Site | None
    loss: Loss | None  # its reduction, if it is a loss
    is_gathered: bool  # DataParallel gathered it, so there is one value per GPU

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


def is_fresh(tensor: Tensor) -> bool:
    """Whether the tensor is the direct result of a torch loss function."""
    made = tensor.derivation
    return made is not None and tensor.loss is not None and made.operation == tensor.loss.function


def updates(tensor: Tensor) -> list[Derivation]:
    """The operations that have changed the tensor in place."""
    return [made for term in tensor.terms if (made := term.derivation) and made.arguments[0] is tensor]


def parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that it was directly computed from, ignoring in-place updates. A torch loss has none."""
    if tensor.detached_from is not None:
        return [tensor.detached_from]
    if (made := tensor.derivation) is not None:
        return [] if is_fresh(tensor) else [part for part in made.arguments if isinstance(part, Tensor)]
    return [term for term in tensor.terms if tensor not in term.terms]


def sources(tensor: Tensor) -> set[Tensor]:
    """The tensor and all non-scalar tensors behind it, stopping at scalars."""
    found = [tensor]
    for each in found:
        added = (part for update in updates(each) for part in update.arguments if isinstance(part, Tensor))
        for part in (*parts(each), *added) if len(found) < MAX_SOURCES else ():
            if part not in found and not shapes.is_single(part.shape):
                found.append(part)
    return set(found)


def _passes_mean(made: Derivation) -> bool:
    many = [part for part in made.arguments if isinstance(part, Tensor) and not shapes.is_single(part.shape)]
    if made.operation in ("add", "sub", "neg", *_COMPARISONS):
        return True
    if made.operation == "div":
        return many == [made.arguments[0]]
    return len(many) == 1 and made.operation == "mul"


def linear_parts(tensor: Tensor) -> list[Tensor]:
    """The tensor's non-scalar operands, if its mean follows from their means, as for `a + 2 * b`.

    A comparison counts too: `if loss > 1` is meant to test the mean.
    """
    steps = [*filter(None, [tensor.derivation]), *updates(tensor)]
    added = [part for update in updates(tensor) for part in update.arguments[1:] if isinstance(part, Tensor)]
    many = [part for part in (*parts(tensor), *added) if not shapes.is_single(part.shape)]
    is_linear = not tensor.reduced_by and all(map(_passes_mean, steps))
    return many if is_linear and all(part.shape == tensor.shape for part in many) else []


def keeps_mean(tensor: Tensor, family: Collection[Tensor]) -> bool:
    """Whether averaging each tensor of `family` would turn this tensor into its own mean."""
    found = [tensor]
    for each in found:
        if each in family:
            writes = each.storage.writes
            if len(writes) > len(updates(each)) or not all(map(_passes_mean, updates(each))):
                return False
        elif len(found) < MAX_SOURCES and (more := linear_parts(each)):
            found += [part for part in more if part not in found]
        else:
            return False
    return True


def causes(tensor: Tensor) -> set[Site]:
    """What gave it many values: the place that makes it, and each `reduction="none"` behind it."""
    found = {
        source.loss.chosen_at
        for source in sources(tensor)
        if source.loss and (source.loss.reduction == "none" or source.loss.gathered_at)
    }
    origin = tensor
    for _ in range(MAX_SOURCES):
        if len(more := linear_parts(origin)) != 1:
            break
        origin = more[0]
    return found | {origin.site}


def with_batch(verdict: Verdict, value: Snapshot) -> Verdict:
    """The verdict, plus the condition for the shape to have many elements, such as a batch above one."""
    shape = value.shape
    if is_gathered(value) or any(map(shapes.is_surely_many, shape)):
        return verdict
    option = next(
        (dim for dim in shape if isinstance(dim, Symbol) and dim.has_default and shapes.is_many(dim)), None
    )
    clause = f"`{option.name}` is above one" if option else "the batch has more than one sample"
    return verdict.given(Premise.DATA, clause)
