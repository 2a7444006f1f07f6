"""A backward as it is written: the call, and the code that gives it its loss and its gradient."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from gradsight.domain.events import Backward
from gradsight.domain.trace import Entry
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, receiver


@dataclass(frozen=True)
class BackwardSite:
    call: Site
    function: str  # the kind of call, as in `Backward.function`
    loss: Site | None = None  # the expression of the loss
    index: int = 0  # of that loss, where the call is given several
    roots: int = 1

    @classmethod
    def of(cls, event: Backward, index: int = 0) -> BackwardSite:
        return cls(event.at.site, event.function, loss_expression(event, index), index, len(event.roots))

    @property
    def gradient(self) -> Site | None:
        position = {"backward": 0, "autograd.grad": 2}.get(self.function, 1)
        given = argument(self.call, position, "gradient", "grad_tensors", "grad_outputs")
        return for_root(given, self.index, self.roots)


def for_root(given: Site | None, index: int, roots: int) -> Site | None:
    """The item of a list argument that goes with loss number `index`, if the list is written out."""
    if given is not None and isinstance(given.node, ast.List | ast.Tuple):
        return given.at(given.node.elts[index]) if index < len(given.node.elts) == roots else None
    return given if roots == 1 else None


def loss_expression(event: Backward, index: int = 0) -> Site | None:
    """The code that gives a backward its loss."""
    call = event.at.site
    if event.function == "backward":
        return receiver(call)
    if event.function == "lightning":
        return call if not isinstance(call.node, ast.Dict) else None
    return for_root(argument(call, 0, "tensors", "outputs", "loss"), index, len(event.roots))


def real_backwards(entry: Entry) -> list[Backward]:
    return [event for event in entry.all(Backward) if not event.is_implied]
