"""Where a program keeps its weights, and what it does with the modules that hold them.

These are not events, so they do not keep a module call from being summarised. A replayed call records none,
but the same lines have already run for another module of its class.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from gradsight.domain.guards import Guard
from gradsight.domain.tensors import Snapshot, Tensor
from gradsight.domain.values import Instance, Value

if TYPE_CHECKING:
    from gradsight.domain.trace import Moment


class Store(NamedTuple):
    """A layer, a weight, or a list or dict that may hold some, becomes an attribute."""

    at: Moment
    owner: Instance
    name: str
    value: Value
    old: Value | None
    serial: int


class Listing(NamedTuple):
    """A call of `parameters()`."""

    at: Moment
    module: Instance
    tensors: list[Tensor]
    is_partial: bool


class ModuleCall(NamedTuple):
    at: Moment
    module: Instance
    grad_mode: Guard
    is_evaluating: bool
    arguments: int


class Handover(NamedTuple):
    """An optimizer is made, or is given a further group."""

    at: Moment
    optimizer: Instance
    given: list[tuple[Guard, Snapshot]]
    is_partial: bool
    is_empty: bool
    listings: list[Listing]  # the `parameters()` calls of the latest statement that made any
    in_try: bool
    serial: int  # tensors with a higher serial were made later

    @property
    def is_as_listed(self) -> bool:
        """Whether it holds exactly what `listings` gave, so any unseen parameter is in those modules."""
        listed = {tensor for listing in self.listings for tensor in listing.tensors}
        return bool(listed) and listed == {seen.tensor for _, seen in self.given}


class Replication(NamedTuple):
    """A forward pass through `DistributedDataParallel`."""

    at: Moment
    wrapper: Instance
    tolerates_unused: Guard


class EmptyCheckpoint(NamedTuple):
    """A reentrant checkpoint none of whose inputs requires grad, on the runs of `at`."""

    at: Moment
    modules: list[Instance]  # the modules that run inside it


class IdleFreeze(NamedTuple):
    """An assignment that freezes nothing: `p.require_grad = False`, or `module.requires_grad = False`."""

    at: Moment
    target: Value
    name: str
    serial: int


@dataclass
class WeightFacts:
    stores: list[Store] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)
    replications: list[Replication] = field(default_factory=list)
    checkpoints: list[EmptyCheckpoint] = field(default_factory=list)
    freezes: list[IdleFreeze] = field(default_factory=list)
    loaded: set[Instance] = field(default_factory=set)  # by `load_state_dict`
    updated: set[Tensor] = field(default_factory=set)  # written to by hand while they had a gradient
    derived_by: set[Tensor] = field(default_factory=set)  # inputs of `autograd.grad`, such as IRM's dummy
    wrapped: dict[Tensor, Tensor] = field(default_factory=dict)  # the data of each `nn.Parameter(...)`
