"""The abstract tensor, and the source line behind each thing known about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from gradsight.domain.blind_spots import BlindSpot
from gradsight.domain.formulas import Formula
from gradsight.domain.guards import FALSE, TRUE, Guard
from gradsight.domain.lineage import Lineage, Making
from gradsight.domain.replacements import Allocation
from gradsight.domain.shapes import Shape
from gradsight.domain.symbols import Symbol, next_serial
from gradsight.domain.values import Value
from gradsight.syntax.files import Site
from gradsight.syntax.text import Span

if TYPE_CHECKING:
    from gradsight.domain.events import Backward, Write

Edge = tuple[Guard, "Node"]
MAX_MENTIONS = 64  # of one storage


class Loss(NamedTuple):
    """How a loss was reduced."""

    reduction: str  # "none", "mean", "sum", "batchmean", "masked mean", an operation's name, or "unknown"
    chosen_at: Site
    function: str = ""  # the torch loss that it comes from; empty if it is hand-written
    gathered_at: Site | None = None  # the DataParallel that made it one value per GPU


class Domain(NamedTuple):
    """What the numbers in a tensor mean."""

    kind: str  # "logits", "softmax", "log_softmax", "sigmoid", "log_sigmoid", "clamped" or "one_hot"
    site: Site
    axis: int | None = None  # of a softmax, where that is known
    layer: Site | None = None  # where the activation was built, if it is a module
    is_processed: bool = False  # more than a reshape or a join was applied after the activation


class Cut(NamedTuple):
    """Where a value lost its connection to the parameters."""

    how: str  # an operation's name, "no_grad" or "frozen"
    site: Site
    of_scalar: bool = False


class Derivation(NamedTuple):
    """The operation that computed some numbers. It is kept only where a fix may need it."""

    operation: str
    site: Site
    arguments: tuple[Tensor | float | None, ...] = ()  # None for what is neither a tensor nor a known number
    options: tuple[str, ...] = ()  # of a loss: "ignore_index" and "weight" where given, and "module"
    layer: Site | None = None  # as in `Domain`


class Extremes(NamedTuple):
    """The least and the greatest of some integers."""

    least: int
    greatest: int
    is_drawn: bool = False  # they bound a random draw, so they need not occur


class Mention(NamedTuple):
    """A place where code reads an unreduced loss or probabilities from a variable, attribute or item."""

    tensor: Tensor
    site: Site
    callers: tuple[Site, ...]


@dataclass(eq=False, slots=True)
class Storage:
    """Memory that tensors share. Its version is the number of writes so far."""

    writes: list[Write] = field(default_factory=list)
    saves: list[Saved] = field(default_factory=list)
    perhaps_same_as: Storage | None = None  # `.to()` and `reshape` copy only if they must
    allocations: tuple[Allocation, ...] = ()  # in a trial: the allocations that it may be; empty if unknown
    superseded: Guard = FALSE  # in a trial: the runs on which the fix removed a write to it
    superseded_at: tuple[Span, ...] = ()  # the operations that replace those writes
    superseded_piece: object = None  # the `Tensor.piece` that the removed write went to, if any
    gradient_of: Tensor | None = None  # the leaf whose .grad this is
    data_of: Tensor | None = None  # the tensor whose .data this is
    made_by: Derivation | None = None
    mentions: tuple[Mention, ...] = ()
    serial: int = field(default_factory=next_serial)

    @property
    def origin(self) -> Storage:
        """The first storage along `perhaps_same_as`. Storages that may be the same memory share it."""
        storage = self
        while storage.perhaps_same_as is not None:
            storage = storage.perhaps_same_as
        return storage


@dataclass(eq=False, slots=True)
class Saved:
    guard: Guard
    storage: Storage
    version: int
    operation: str
    is_result: bool
    site: Site
    positions: tuple[int, ...] = ()  # among the inputs of the code at `site`, where that is known
    is_sure: bool = True
    order: int = field(default_factory=next_serial)


@dataclass(eq=False, slots=True)
class Node:
    """One operation in the autograd graph."""

    site: Site
    edges: list[Edge]
    saved: list[Saved] = field(default_factory=list)
    perhaps_saved: tuple[Saved, ...] = ()  # saved only for some layouts or devices; only fixes read it
    holds: Guard = FALSE  # runs on which it has buffers that a backward frees
    freed_by: list[tuple[Guard, Backward]] = field(default_factory=list)
    leaf: Tensor | None = None
    formula: Formula | None = None  # of its result
    order: int = field(default_factory=next_serial)


@dataclass(eq=False, slots=True)
class Tensor(Value):
    shape: Shape
    site: Site
    grad: Guard = FALSE  # runs on which it requires grad
    node: Node | None = None
    storage: Storage = field(default_factory=Storage)
    dtype: str = ""  # "float" (32 bits), "other float", "int", "bool", or unknown
    exact_dtype: str = field(default="", kw_only=True)  # torch's name for it
    caveats: int = field(default=0, kw_only=True)  # the bits of `caveats.py`
    proven_shape: Shape | None = field(default=None, kw_only=True)  # set where less than `shape` is proven
    extremes: Extremes | None = field(default=None, kw_only=True)
    device: str = ""  # "cpu", "model" (wherever the parameters are), or unknown
    contiguous: bool = True  # False also where that is unknown

    base: Tensor | None = None  # for a view, whose history follows its base's
    seen_version: int = 0
    split_by: str = ""  # what made a view that autograd forbids writing to: "chunk", "unbind", "no_grad"...

    piece: object = None  # identifies one result of such a split, and is shared by the views of that result

    is_parameter: bool = False
    making: Making | None = None  # of a parameter, in a watched run
    lineage: Lineage | None = None  # in a watched run, if it depends on a parameter
    has_gradient: Guard = FALSE
    gradient: Tensor | None = None

    formula: Formula | None = None  # read it with `tape.formula_of`
    loss: Loss | None = None
    domain: Domain | None = None
    cut: Cut | None = None
    scaling: str = ""  # "mean" once averaged, "scaled" once multiplied or divided after that
    is_difference: bool = False  # of a prediction and something else
    reduced_by: str = ""  # the reduction that made it from `terms[0]`, such as "sum"
    is_answer: bool = False  # an unknown model's output for a batch: a loss, or one row per sample
    axis_added: str = ""  # how an axis of size one was put there on purpose: "reshape" or "unsqueeze"
    terms: tuple[Tensor, ...] = ()  # what it was added up, scaled or reduced from
    negated: tuple[Tensor, ...] = ()  # those of the terms that enter with a minus sign
    detached_from: Tensor | None = None
    is_differentiated: bool = False  # it is the loss of a backward, or a term of one
    symbol: Symbol | None = None  # stands for its value in conditions
    blind_spot: BlindSpot | None = None  # why its shape is not fully known
    born: Guard = TRUE  # the runs on which it exists; it may include more
    serial: int = field(default_factory=next_serial)

    @property
    def proven(self) -> Shape:
        """What is known of its shape without any guess."""
        return self.shape if self.proven_shape is None else self.proven_shape

    @property
    def has_guessed_sizes(self) -> bool:
        proven = self.proven_shape
        return proven is not None and any(type(d) in (int, Symbol) and d not in proven for d in self.shape)

    @property
    def is_leaf(self) -> bool:
        return self.node is None or self.node.leaf is self

    @property
    def derivation(self) -> Derivation | None:
        """The operation that computed it. None for a view, which only shares its base's storage."""
        made = self.storage.made_by
        return made if made and made.site == self.site else None

    @property
    def holds_probabilities(self) -> bool:
        return self.domain is not None and self.domain.kind in ("softmax", "sigmoid")

    @property
    def is_torch_loss(self) -> bool:
        return self.loss is not None and bool(self.loss.function)


class Snapshot(NamedTuple):
    """A tensor as it was at one moment, since in-place operations change it."""

    tensor: Tensor
    shape: Shape
    grad: Guard
    node: Node | None
    loss: Loss | None
    version: int
    lineage: Lineage | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> Snapshot:
        version = len(tensor.storage.writes)
        parts = tensor, tensor.shape, tensor.grad, tensor.node, tensor.loss, version, tensor.lineage
        return tuple.__new__(cls, parts)  # twice as fast as cls(...), and each operation takes several
