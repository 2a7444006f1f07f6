"""The flow of one backward as plain data. The analysis and the probe fill it in, and every view reads it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from gradsight.syntax.text import Span


class Status(Enum):
    TRAINED = "trained"  # it gets a gradient, and something updates it
    NOT_OPTIMIZED = "not-optimized"  # it gets a gradient, and nothing that follows updates it
    FROZEN = "frozen"  # it was used, and does not require grad
    CUT = "cut"  # it was used, and the gradient stops on the way to it
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Stop:
    """Where a gradient stops."""

    span: Span
    how: str  # as the user would name it: ".detach()", "no_grad", ".item()"


@dataclass(frozen=True)
class Term:
    """One part of a loss. Names are unique within a loss."""

    name: str
    span: Span
    weight: str = "1"  # as the code has it: "1", "-1", "0.5", "beta"
    weight_value: str = ""  # the weight's value, if it is a variable whose value is known
    reduction: str = "unknown"  # "mean", "sum", "batchmean", "none", "masked mean" or "mixed"
    over: str = ""  # the shape or the axes that were reduced, such as "(B, 784)"
    grows_with_batch: bool | None = None
    has_gradient: bool | None = None
    cut: Stop | None = None
    value: float | None = None  # from the probe, including the weight


@dataclass(frozen=True)
class Link:
    """What one term does to one group of parameters. There is none where the term does not use them."""

    term: str
    status: Status
    cut: Stop | None = None
    gradient_norm: float | None = None  # from the probe: of this term alone


@dataclass(frozen=True)
class Group:
    """A module or one parameter, in the user's own names. The groups of a backward do not overlap."""

    name: str
    span: Span | None  # where it is made
    tensors: int | None  # the `nn.Parameter`s in it; None if they cannot be counted
    status: Status
    links: tuple[Link, ...] = ()
    cut: Stop | None = None
    optimizers: tuple[str, ...] = ()  # the optimizers that update it after this backward
    gradient_norm: float | None = None  # from the probe
    moved: bool | None = None  # from the probe: whether its weights changed

    @property
    def terms(self) -> list[str]:
        """The terms that give this group a gradient."""
        return [link.term for link in self.links if link.status in (Status.TRAINED, Status.NOT_OPTIMIZED)]


@dataclass(frozen=True)
class Optimizer:
    name: str
    span: Span | None


@dataclass(frozen=True)
class Flow:
    span: Span  # of the backward call
    script: Path  # the script whose run this is
    loss: str  # the code that is differentiated
    terms: tuple[Term, ...]
    groups: tuple[Group, ...]
    optimizers: tuple[Optimizer, ...] = ()
    gaps: tuple[str, ...] = ()  # why the picture is not complete, each as a sentence with its place
    conditions: tuple[str, ...] = ()  # the config and the options' defaults under which it holds
    caller: Span | None = None  # set if a helper's backward has a separate flow for each caller

    @property
    def is_complete(self) -> bool:
        return not self.gaps
