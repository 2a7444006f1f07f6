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
    origin: Lineage | Tensor  # a parameter or a `.grad` ends the line, whatever was written to it
    there: Guard
    grad: Guard  # the runs on which it required grad when it was used


@dataclass(eq=False, slots=True)
class Lineage:
    """One operation. It never changes once its result is in use, so a snapshot can hold it."""

    sources: tuple[Source, ...]
    flows: Guard = TRUE  # the runs on which it passes gradient back
    cut: Cut | None = None  # why it does not on the others
    loop: LoopPass | None = None
    doubt: tuple[str, Site] | None = None  # why the tape may have more edges here than torch's graph
    order: int = field(default_factory=next_serial)


class Making(NamedTuple):
    """What one abstract parameter stands for."""

    tensors: int | None = 1  # of torch's `nn.Parameter`s; None if they cannot be counted
    there: Guard = TRUE  # a bias that is in doubt is modelled as present on all runs
    loop: LoopPass | None = None
    is_renamed: bool = False  # torch has it under another name, and in another place of the list
    toggled_in: LoopPass | None = None  # where it was last frozen or thawed
    opened_at: Site | None = None  # where the program may tell apart the several that it stands for

    @property
    def is_plain(self) -> bool:
        return self.tensors == 1 and not self.is_renamed


@dataclass(eq=False)
class Waiting:
    """A test of a loop's counter that has gone only one way."""

    test: Site
    branch: list[Site]
    loop: LoopPass


@dataclass(eq=False)
class Sampling:
    """What the bounds on loops have left out."""

    passes: set[int] = field(default_factory=set)  # of the loops that may have had more
    skipping: set[Site] = field(default_factory=set)  # loops without a backward that left out items in sight
    optional: set[Site] = field(default_factory=set)  # loops that ran here, and may well have no pass
    reads: dict[ast.AST, list[ast.expr]] = field(default_factory=dict)  # the variables behind each test
    sides: dict[ast.AST, set[ast.AST | None]] = field(default_factory=dict)  # that some pass skipped, by test
    waiting: dict[ast.AST, Waiting] = field(default_factory=dict)


def sources_of(tensor: Tensor, there: Guard = TRUE) -> list[Source]:
    if tensor.is_parameter or tensor.storage.gradient_of is not None:
        return [Source(tensor, there, tensor.grad)]
    return [] if tensor.lineage is None else [Source(tensor.lineage, there, tensor.grad)]


def merged(parts: Iterable[tuple[Guard, Tensor]]) -> Lineage | None:
    """Of a tensor that is each of these on some runs."""
    sources = tuple(source for there, part in parts if part.lineage for source in sources_of(part, there))
    return Lineage(sources) if sources else None
