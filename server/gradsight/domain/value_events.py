"""Events about what the numbers in a tensor are, where the tape alone would not show it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradsight.domain.formulas import Formula
from gradsight.domain.shapes import Shape
from gradsight.domain.tensors import Edge, Node
from gradsight.domain.trace import Event
from gradsight.syntax.files import Site


@dataclass(eq=False)
class SoftmaxOfOne(Event):
    """A softmax runs over an axis of size one."""

    result: Formula
    axis: int
    node: Node | None


@dataclass(eq=False)
class ClassesChosen(Event):
    """A class is drawn along the last axis of what a softmax gave."""

    weights: Formula


@dataclass(eq=False)
class Sampled(Event):
    """`sample()` cuts the graph of a distribution that also has `rsample()`."""

    result: Formula
    sources: list[Edge]  # into the distribution's parameters


class Refusal(NamedTuple):
    """What is wrong with the gradients that a custom `Function` returns."""

    problem: Literal["count", "shape", "no tensor"]
    arguments: int  # of `apply`
    gradients: int
    position: int = 0  # of the gradient in question
    shape: Shape = ()  # the shape of that gradient
    wanted: Shape = ()  # the shape of its input
    lacks_only_nones: bool = False  # the missing gradients are all for arguments that need none


@dataclass(eq=False)
class RefusedGradients(Event):
    """A custom `Function` is applied, and torch will refuse what its `backward` returns."""

    node: Node
    function: str  # the name of the class
    returned_at: Site
    refusal: Refusal
