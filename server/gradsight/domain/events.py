"""The kinds of event that a trace holds."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsight.domain.guards import Guard
from gradsight.domain.lineage import Lineage
from gradsight.domain.shapes import Shape
from gradsight.domain.symbols import next_serial
from gradsight.domain.tensors import Cut, Domain, Node, Saved, Snapshot, Tensor
from gradsight.domain.trace import Event
from gradsight.domain.values import Scope, Value
from gradsight.index.effects import Effect
from gradsight.syntax.files import Site


@dataclass(eq=False)
class Write(Event):
    """Memory is changed in place."""

    operation: str
    switch: Site | None = None  # the call whose `inplace=True` or `max_norm` asked for it
    changes_type: bool = False  # the out-of-place form would promote to an operand's dtype
    order: int = field(default_factory=next_serial)


@dataclass(eq=False)
class ForbiddenWrite(Event):
    """A write to a leaf that requires grad, to a view of one, or to a result of `chunk` or the like."""

    fault: Guard
    write: Write
    target: Tensor
    leaf: Tensor | None
    used_at: Site | None = None  # where the view is used, if the write went to its base


class Root(NamedTuple):
    """One tensor that a backward starts from."""

    value: Snapshot
    gradient: Value | None
    gradient_shape: Shape | None
    cut: Cut | None
    scaling: str


class Overwritten(NamedTuple):
    guard: Guard
    node: Node
    saved: Saved
    write: Write


class Refreed(NamedTuple):
    guard: Guard
    node: Node
    earlier: Backward


class Held(NamedTuple):
    """What one object, list or dict held."""

    attributes: dict[Hashable, Value]
    entries: dict[Hashable, Value]
    items: list[tuple[Guard, Value]]
    gap: tuple[int, int] | None


@dataclass(eq=False)
class Holdings:
    """The variables on the stack at one moment, outermost first, and all that they lead to."""

    variables: list[tuple[Scope | None, dict[Hashable, Value]]]
    objects: dict[Value, Held] = field(default_factory=dict)


@dataclass(eq=False)
class Backward(Event):
    function: str  # "backward", "autograd.backward", "autograd.grad", "wrapper", "lightning" or "implied"
    roots: list[Root]
    reached: dict[Node, Guard] = field(default_factory=dict)
    leaves: dict[Tensor, Guard] = field(default_factory=dict)  # the leaves whose .grad it adds to
    overwritten: list[Overwritten] = field(default_factory=list)
    refreed: list[Refreed] = field(default_factory=list)
    is_linear: bool = False  # the gradient is a constant: it depends on no tensor
    is_curved: bool = False  # the gradient surely depends on a tensor that requires grad
    first_node: int = 0  # graph nodes with a lower order were made before it
    # These are kept only in a watched run.
    holdings: Holdings | None = None
    since_frozen: dict[Tensor, Guard] = field(default_factory=dict)  # leaves that no longer require grad
    framework_steps: list[Step] = field(default_factory=list)  # steps that a framework takes next

    @property
    def is_implied(self) -> bool:
        return self.function == "implied"


@dataclass(eq=False)
class NonTensorBackward(Event):
    receiver: Value
    type_name: str
    is_returned: bool = False  # the site is what `training_step` returns, and no call of backward


@dataclass(eq=False)
class Step(Event):
    optimizer: Value
    parameters: dict[Tensor, Guard] | None  # None where the optimizer is unknown
    has_closure: bool = False
    is_partial: bool = False  # the optimizer may hold parameters that are out of sight


@dataclass(eq=False)
class Update(Event):
    """In a watched run: a leaf that has a gradient is written to by hand."""

    leaf: Tensor
    written: Lineage | None
    receivers: list[Value]  # the `self` of each running method, innermost first


@dataclass(eq=False)
class Clear(Event):
    owner: Value
    parameters: dict[Tensor, Guard] | None


@dataclass(eq=False)
class OptimizerMade(Event):
    optimizer: Value
    parameters: dict[Tensor, Guard]
    # These are known only in a watched run.
    is_partial: bool = False
    holdings: Holdings | None = None


@dataclass(eq=False)
class GradientAccess(Event):
    """A `.grad` is read, or changed by hand."""

    leaf: Tensor | None
    changes: bool


@dataclass(eq=False)
class Escape(Event):
    """Code out of sight is given these objects, and may call backward, step or zero_grad on them."""

    nodes: list[Node]
    parameters: list[Tensor]
    objects: list[Value]


@dataclass(eq=False)
class LossCall(Event):
    function: str
    reduction: str
    chosen_at: Site
    inputs: list[Snapshot]
    domains: list[Domain | None]
    log_target: bool | None
    setting: Site | None = None  # where a config gives the reduction


@dataclass(eq=False)
class LegacyReduction(Event):
    reduction: str  # what the old arguments amount to
    positions: list[int]  # the positions of the reduction arguments that have no keyword


@dataclass(eq=False)
class Reduction(Event):
    """`.mean()` or `.sum()`."""

    operation: str
    before: Snapshot
    after: Snapshot


@dataclass(eq=False)
class Read(Event):
    """A tensor is turned into a Python or numpy value."""

    how: str  # "item", "float", "int", "bool", "format", "percent", "closure", "index" or "numpy"
    value: Snapshot
    in_try: bool
    by_numpy: bool = False  # a numpy function did the reading, as in `np.mean(losses)`


@dataclass(eq=False)
class Pick(Event):
    """One fixed element is taken out of a per-sample or per-GPU loss."""

    source: Snapshot
    node: Node
    result: Tensor
    is_guess: bool = False  # the source may be a tuple of outputs, and not a tensor


@dataclass(eq=False)
class OuterDifference(Event):
    """A column is subtracted from a vector of the same length, or the reverse."""

    left: Snapshot
    right: Snapshot
    node: Node


@dataclass(eq=False)
class DeadTerm(Event):
    """A term that was cut off from the graph is added to a loss."""

    cut: Cut
    total: Tensor
    in_difference: bool  # `total` is a difference, with the term on either side


@dataclass(eq=False)
class Bind(Event):
    """A tensor or the result of an unknown call is assigned, or thrown away by an expression statement."""

    value: Snapshot
    old: list[tuple[Guard, Snapshot]]
    holder: object  # the scope, instance or dict entry; None where the value is thrown away


@dataclass(eq=False)
class Use(Event):
    """A variable is read, in any function, for the first time since `bind` gave it its value."""

    bind: Bind


@dataclass(eq=False)
class NotTaken(Event):
    """Code that no run enters from here, though it might run in a longer loop or after an exception."""

    branch: list[Site]
    is_ruled_out: bool  # a test of objects skips it, as in `if scheduler is None`, and no counter
    effects: Effect = Effect.NONE  # from the index


@dataclass(eq=False)
class Append(Event):
    value: Snapshot
    container: Value
    beside: list[Tensor]  # the tensors in the container's last two items
