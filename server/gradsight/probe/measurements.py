"""One measured backward, as `probe_runtime/flows.py` sends it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from gradsight.probe.instructions import Place, places_of

Name = tuple[str, ...]  # "model", ".blocks", "[0]"
Cause = tuple[str, Place | None]


class Step(NamedTuple):
    """An operation on the way from the sum down to one part."""

    stack: list[Place]  # the innermost first
    weight: float  # the weight of its result in the loss
    is_whole: bool  # its result is a scalar, with no division by a count still to come


class Part(NamedTuple):
    """What one piece of code adds to the loss. Parts are known by their index."""

    steps: list[Step]  # the outermost first; none without a graph
    added: list[Place]  # the stack of the operation that adds it
    operand: int  # which operand of that operation it is
    around: list[Place]  # the operations that it shares with other parts
    weight: float | None  # None if it varies between the passes of a loop
    value: float
    reduction: str
    has_gradient: bool
    is_tensor: bool
    cut: Cause | None


class Outcome(NamedTuple):
    is_updated: bool
    moved: bool | None
    optimizer: int | None


@dataclass
class Leaf:
    name: Name
    is_parameter: bool
    parts: list[int]  # those that give it a gradient
    stops: dict[int, Cause | None]  # why a part gives it none; None if it is frozen
    left_out: dict[int, Cause]  # the parts whose own gradient is not known, and what was in the way
    square: float | None  # the squared norm of its gradient
    residual: float | None  # the squared norm of that gradient minus the sum of the parts' gradients
    products: dict[tuple[int, int], float]  # the dot product of each two parts' gradients
    outcome: Outcome | None = None


@dataclass
class Measurement:
    stack: list[Place]
    is_argument: bool  # a call with arguments is given the loss, as in `accelerator.backward(loss)`
    parts: list[Part]
    leaves: list[Leaf]
    eps: float  # of the coarsest dtype that a part's gradient passed
    modules: dict[Name, Place | None]  # each module, with where it was made
    unused: list[Name]  # their parameters that the loss does not use
    optimizers: dict[int, Cause]  # the name and place of each

    @classmethod
    def of(cls, event: dict[str, Any]) -> Measurement:
        obstacles = [_cause(*obstacle) for obstacle in event["obstacles"]]
        return cls(
            places_of(event["stack"]),
            event["is_argument"],
            [_part(row) for row in event["terms"]],
            [_leaf(row, obstacles) for row in event["leaves"]],
            event["eps"],
            {tuple(name): _place(place) for name, place in event["modules"]},
            [tuple(name) for name in event["unused"]],
            {key: _cause(name, place) for key, name, place in event["optimizers"]},
        )

    def update(self, event: dict[str, Any]) -> None:
        for number, *outcome in event["outcomes"]:
            self.leaves[number].outcome = Outcome(*outcome)


def _place(row: list[Any] | None) -> Place | None:
    return places_of([row])[0] if row else None


def _cause(what: str, place: list[Any] | None) -> Cause:
    return what, _place(place)


def _part(row: dict[str, Any]) -> Part:
    steps = [Step(places_of(stack), *facts) for stack, *facts in row["steps"]]
    added, operand = row["added"]
    facts = (row[key] for key in ("weight", "value", "reduction", "has_gradient", "is_tensor"))
    return Part._make(
        (
            steps,
            places_of(added),
            operand,
            places_of(row["around"]),
            *facts,
            row["cut"] and _cause(*row["cut"]),
        )
    )


def _leaf(row: dict[str, Any], obstacles: list[Cause]) -> Leaf:
    products = {
        (first, second): product
        for first, line in zip(row["measured"], row["products"], strict=True)
        for second, product in zip(row["measured"], line, strict=True)
    }
    return Leaf(
        tuple(row["name"]),
        row["is_parameter"],
        row["terms"],
        {part: cause and _cause(*cause) for part, cause in row["stops"]},
        {part: obstacles[number] for part, number in row["left_out"]},
        row["square"],
        row["residual"],
        products,
    )
