"""The events that show in which mode a module ran, and what became of its result."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.tensors import Node, Tensor
from gradsight.domain.trace import Event
from gradsight.domain.values import Instance, Value
from gradsight.syntax.files import Site


class LayerUse(NamedTuple):
    """A dropout or batch norm ran."""

    layer: Instance  # the module whose `training` flag applies
    site: Site  # where it is built, or else called
    kind: str  # "dropout" or "batch norm"
    runs: Guard
    training: Guard


@dataclass(eq=False)
class Forward(Event):
    """A module is called from outside any module's call. The events of the call itself follow this one."""

    module: Instance
    training: Guard
    grad: Guard
    grad_switched_at: Site | None
    inputs: tuple[Value, ...]
    methods: int  # how many of the innermost running functions are methods of a module
    is_managed: bool  # a framework such as Lightning calls `train()` and `eval()` on it
    layers: list[LayerUse] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    made: range = range(0)  # the orders of the graph nodes that it made
    length: int = 0  # how many events it emitted


@dataclass(eq=False)
class ModeSwitch(Event):
    """`train()` or `eval()`. Without `parts`, code out of sight may have switched any module."""

    module: Instance | None = None
    parts: frozenset[Value] | None = None
    training: Guard = FALSE
    unsure: frozenset[Value] = frozenset()  # the parts that may have been left in either mode
    parameters: tuple[Tensor, ...] = ()


@dataclass(eq=False)
class ForcedDropout(Event):
    """A dropout that ignores `eval()` runs inside a module that is in evaluation mode."""

    module: Instance
    is_functional: bool  # `F.dropout(x)`; false for `nn.Dropout()(x)` inside `forward`


@dataclass(eq=False)
class Comparison(Event):
    """Two tensors are compared or subtracted, or a criterion reduces them to one number."""

    is_difference: bool = False


@dataclass(eq=False)
class WeightsLoaded(Event):
    """`load_state_dict`."""


@dataclass(eq=False)
class IdleSwitch(Event):
    """Code that is meant to turn grad mode off, and does not."""

    how: str  # "statement", "and" or "volatile"


@dataclass(eq=False)
class PassesLeftOut(Event):
    """A training loop has ended, and has more passes than were run. The site is the loop."""

    last: int  # the number of the last pass that ran
    passes: int  # how many ran
