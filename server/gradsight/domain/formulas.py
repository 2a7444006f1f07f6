"""How a tensor's numbers were computed: the operation, and the formulas of what it was given.

The tape says where gradient flows. A formula also holds masks, conditions and constants, so that a rule can
tell which values an operation meets. The interpreter only links formulas, and never looks into them, so a
summarised call stays exact.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from gradsight.domain.guards import Guard
from gradsight.domain.shapes import Shape
from gradsight.syntax.files import Site

EITHER = "either"  # the operation of a tensor that differs between runs. Each argument is an `Alternative`.


class Given(Enum):
    """An argument that is neither a tensor nor a constant."""

    UNKNOWN = auto()
    WHOLE_AXIS = auto()  # `:`
    OTHER_AXES = auto()  # `...`
    COUNTING = auto()  # `range(n)`


class Keyword(NamedTuple):
    name: str
    value: object


class Alternative(NamedTuple):
    runs: Guard
    formula: Formula


@dataclass(eq=False, repr=False, slots=True)
class Formula:
    """An argument is a formula, a constant, a `Given`, or a tuple of those. Keywords come last."""

    operation: str  # for a tensor with no known inputs: "parameter", "detach" or empty
    site: Site
    shape: Shape
    grad: Guard
    dtype: str
    arguments: tuple[object, ...] = ()
    layer: Site | None = None  # where the activation was built, if it is a module

    def get(self, position: int | None, *names: str) -> object:
        """The argument at `position` or under one of `names`. None if it is left out."""
        if position is not None and position < len(self.arguments):
            if not isinstance(argument := self.arguments[position], Keyword):
                return argument
        keywords = (given for given in self.arguments if isinstance(given, Keyword))
        return next((given.value for given in keywords if given.name in names), None)
