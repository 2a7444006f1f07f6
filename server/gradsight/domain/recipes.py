"""How values were computed and what they were called, so that a loss can be taken apart again.

Only an analysis that hover or the flow may ask about keeps these.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradsight.domain.guards import TRUE, Guard
from gradsight.domain.shapes import Dim
from gradsight.domain.tensors import Snapshot
from gradsight.domain.values import Value
from gradsight.syntax.files import Site

State = tuple[Value, int]  # a tensor and its version, or a number and 0


class Operand(NamedTuple):
    value: Value
    seen: Snapshot | None = None  # None if the value is not a tensor
    there: Guard = TRUE  # an item of a list may be there on some runs only

    @property
    def state(self) -> State:
        return (self.seen.tensor, self.seen.version) if self.seen else (self.value, 0)


class Recipe(NamedTuple):
    operation: str
    site: Site
    callers: tuple[Site, ...]
    guard: Guard
    operands: tuple[Operand, ...]
    result: Operand
    option: Value | None = None  # the axes of a reduction, the `alpha` of a sum, the mode of a division
    is_loss: bool = False  # the operation is one of torch's losses
    in_place: bool = False


class Name(NamedTuple):
    word: str  # a variable, an attribute or a key
    target: Site
    is_key: bool = False


@dataclass(eq=False)
class Recipes:
    made: dict[State, Recipe] = field(default_factory=dict)
    names: dict[State, list[Name]] = field(default_factory=dict)
    overwritten: dict[State, Snapshot] = field(default_factory=dict)  # as it was before a `+=`
    # The operands that each multiplication and division had, by its place and callers.
    factors: dict[tuple[Site, tuple[Site, ...]], list[tuple[Operand, ...]]] = field(default_factory=dict)
    counted: set[Value] = field(default_factory=set)  # constants that follow from a loop's counter
    batch_sizes: set[Dim] = field(default_factory=set)  # the first axes of what layers were given
