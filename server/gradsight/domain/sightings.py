"""What hover can say of the tensors that each expression gave. Only a watched analysis records it.

The facts that decide dtypes are also kept here, and every analysis records those.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from gradsight.domain import caveats, shapes
from gradsight.domain.guards import TRUE, Guard
from gradsight.domain.shapes import Shape
from gradsight.domain.symbols import Symbol, next_serial
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Scope, Unknown, Value
from gradsight.syntax.files import Site

if TYPE_CHECKING:
    from gradsight.domain.choices import Options
    from gradsight.domain.trace import Entry


class AxisName(NamedTuple):
    """What the code of one scope calls the size of an axis."""

    text: str
    scope: Scope
    binding: int | None  # how often the variable had been assigned; None for a name in a pattern
    runs: Guard = TRUE


AxisNames = dict[int, AxisName]  # by axis; an axis after a `Rest` has a negative number


@dataclass(eq=False, slots=True)
class Sighting:
    """A tensor at the moment at which an expression gave it."""

    entry: Entry
    guard: Guard
    shape: Shape
    names: dict[int, str]
    dtype: str
    grad: Guard
    caveats: int
    unproven: Unknown | None  # set if the value is not yet known to be a tensor
    serial: int = field(default_factory=next_serial)


class StaleFacts(NamedTuple):
    """Facts that hover must qualify from `since` on, because skipped loop passes would have changed them."""

    entry: Entry
    since: int
    caveats: int


@dataclass
class Sightings:
    by_node: dict[ast.AST, list[Sighting]] = field(default_factory=dict)
    not_tensors: set[ast.AST] = field(default_factory=set)  # expressions that gave a non-tensor on some run
    stale: list[StaleFacts] = field(default_factory=list)
    unfollowed: set[ast.AST] = field(default_factory=set)  # functions with calls that did not run
    asked_about: set[Unknown] = field(default_factory=set)  # the program tests their type
    guessed_sizes: set[Symbol] = field(default_factory=set)
    options: set[Symbol] = field(default_factory=set)  # real options; symbols derived from one share its name

    numbered_items: set[Value] = field(default_factory=set)  # `batch[0]`: a field, or one sample
    latest: dict[ast.AST, Value] = field(default_factory=dict)
    by_value: dict[tuple[Scope, Value], list[Sighting]] = field(default_factory=dict)
    bindings: dict[tuple[Scope, str], int] = field(default_factory=partial(defaultdict, int))
    axis_names: dict[Value, AxisNames] = field(default_factory=dict)
    caveats: int = 0  # added to every sighting that is recorded now

    dtype_values: dict[Value, str] = field(default_factory=dict)  # the dtype behind each `x.dtype`
    devices: set[Symbol] = field(default_factory=set)  # unknowns that are devices, and so not dtypes
    transforms: set[Symbol] = field(default_factory=set)  # torchvision's, which have no weights
    vision: dict[Symbol, object] = field(default_factory=dict)  # see `libraries/vision_data.py`
    first_layers: dict[Tensor, Site] = field(default_factory=dict)  # the layer that proved a tensor's width
    buffers: set[Value] = field(default_factory=set)
    default_dtype: str = "float32"  # empty once the program may have changed it
    has_framework: bool = False  # a framework may cast the model and its inputs, or turn on autocast

    def note_use_as_tensor(self, value: Unknown, tensor: Tensor) -> None:
        """From here on, operations see `tensor` in the place of `value`."""
        if value in self.axis_names:
            self.axis_names.setdefault(tensor, self.axis_names[value])
        tensor.caveats |= self.caveats_on(value)

    def note_fusion(self, parts: Options, fused: Options) -> None:
        """A tensor that was merged from several keeps only the axis names that they all had."""
        kept = {value: guard for guard, value in fused}
        for guard, gone in parts:
            for value, runs in kept.items() if gone not in kept else ():
                if value in self.axis_names and guard & runs:
                    shared = self.axis_names[value].items() & self.axis_names.get(gone, {}).items()
                    self.axis_names[value] = dict(shared)

    def caveats_on(self, value: Unknown) -> int:
        """The caveats on an unknown's shape. Its batch size is a guess, unless a loader stacked it."""
        if shapes.rank(value.shape) is not None or (value.is_data and value not in self.numbered_items):
            return 0
        if isinstance(first := value.shape[0], Symbol) and first.is_batch_size:
            self.guessed_sizes.add(first)
        return caveats.SIZES if isinstance(first, int) else 0
