"""What each tensor was computed from, with or without a gradient. It is kept only for hover and `flow`.

The tape has an edge only where gradient flows, so a frozen or cut-off layer looks unused on it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from gradsight.domain.guards import TRUE, Guard
from gradsight.domain.symbols import next_serial
from gradsight.syntax.files import Site

if TYPE_CHECKING:
    from gradsight.domain.tensors import Cut, Tensor
    from gradsight.domain.trace import LoopPass


class Source(NamedTuple):
    origin: Lineage | Tensor  # tracing stops at a parameter or a `.grad`, even if it was written to
    there: Guard
    grad: Guard  # the runs on which it required grad when it was used


@dataclass(eq=False, slots=True)
class Lineage:
    """One operation. It never changes once its result is in use, so a snapshot can hold it."""

    sources: tuple[Source, ...]
    flows: Guard = TRUE  # the runs on which it passes gradient back
    cut: Cut | None = None  # why it passes none on the other runs
    loop: LoopPass | None = None
    doubt: tuple[str, Site] | None = None  # why the tape may have more edges here than torch's graph
    order: int = field(default_factory=next_serial)


class Making(NamedTuple):
    """Which of torch's real parameters one abstract parameter stands for."""

    tensors: int | None = 1  # how many `nn.Parameter`s; None if they cannot be counted
    there: Guard = TRUE  # the runs on which it really exists; an optional bias is modelled on all
    loop: LoopPass | None = None
    is_renamed: bool = False  # torch gives it another name and position, as after `weight_norm`
    toggled_in: LoopPass | None = None  # the pass in which its `requires_grad` was last set
    opened_at: Site | None = None  # where the program may pick among those real parameters

    @property
    def is_plain(self) -> bool:
        return self.tensors == 1 and not self.is_renamed


@dataclass(eq=False)
class Waiting:
    """A test of a loop's counter, such as `epoch == 30`, that has gone the same way on every pass so far."""

    test: Site
    branch: list[Site]
    loop: LoopPass


@dataclass(eq=False)
class Sampling:
    """What the bounds on loops have left out."""

    passes: set[int] = field(default_factory=set)  # pass numbers, of loops that were not run in full
    skipping: set[Site] = field(default_factory=set)  # loops without a backward that skipped known items
    optional: set[Site] = field(default_factory=set)  # loops that ran here, but may really run zero times
    reads: dict[ast.AST, list[ast.expr]] = field(default_factory=dict)  # the variables behind each test
    sides: dict[ast.AST, set[ast.AST | None]] = field(default_factory=dict)  # branches skipped, by test
    waiting: dict[ast.AST, Waiting] = field(default_factory=dict)


def sources_of(tensor: Tensor, there: Guard = TRUE) -> list[Source]:
    if tensor.is_parameter or tensor.storage.gradient_of is not None:
        return [Source(tensor, there, tensor.grad)]
    return [] if tensor.lineage is None else [Source(tensor.lineage, there, tensor.grad)]


def merged(parts: Iterable[tuple[Guard, Tensor]]) -> Lineage | None:
    """The lineage of a tensor that is one of `parts`, depending on the run."""
    sources = tuple(source for there, part in parts if part.lineage for source in sources_of(part, there))
    return Lineage(sources) if sources else None
