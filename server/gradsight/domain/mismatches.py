"""The events of a layer or a loss that is given a tensor which does not fit it.

A call that fits emits none of these, so that it can still be summarised.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradsight.domain.guards import Guard
from gradsight.domain.shapes import Dim, Shape
from gradsight.domain.trace import Event
from gradsight.syntax.files import Site


class Given(NamedTuple):
    """What is proven of an argument."""

    shape: Shape
    dtype: str = ""
    code: Site | None = None  # None inside a Sequential, where no code names it
    made_at: Site | None = None


class LayerMisfit(NamedTuple):
    problem: Literal["size", "rank", "dtype"]
    layer: str  # the name of its class in torch.nn
    built_at: Site
    given: Given
    error: str
    wanted: Dim = None
    arrives: Dim = None
    weights: str = ""  # the dtype of the layer's weights
    sized_at: Site | None = None  # where the layer was built whose output has the size `arrives`
    shared_with: Site | None = None  # or where an earlier layer was built that took the same input


TargetProblem = Literal["dtype", "one-hot", "spare axis", "class axis", "batch", "shape", "range", "swapped"]


class TargetMisfit(NamedTuple):
    problem: TargetProblem
    function: str
    input: Given
    target: Given
    error: str  # torch's message; empty if torch raises none
    label: int = 0  # the index that lies outside the classes


@dataclass(eq=False)
class Mismatch(Event):
    alive: Guard  # the runs that have not raised so far
    built: Guard  # the runs on which the layer exists
    defaults: tuple[str, ...]  # the options whose defaults give the sizes
    is_drawn: bool  # the labels are random, so the bad one may not occur


@dataclass(eq=False)
class LayerMismatch(Mismatch):
    misfit: LayerMisfit


@dataclass(eq=False)
class TargetMismatch(Mismatch):
    misfit: TargetMisfit
