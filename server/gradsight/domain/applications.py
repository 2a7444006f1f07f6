"""The operations that ran, in a form that can be replayed on other shapes. Kept only in a watched run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from gradsight.domain.shapes import Dim, Shape
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Call, Value
from gradsight.syntax.files import Site

if TYPE_CHECKING:
    from gradsight.domain.choices import Options

MAX_APPLICATIONS = 5_000  # the first pass through a model is all that is read

ShapeRule = Callable[[list[Shape]], Shape]


class Application(NamedTuple):
    operation: str
    inputs: list[Tensor]
    result: Tensor
    call: Call | None = None  # set for an operation that `operations.json` lists
    rule: ShapeRule | None = None  # set for other operations. With neither, the shape is unchanged.


class Loaded(NamedTuple):
    """What a loop took from a loader, or from an unknown source that may be one."""

    value: Value
    size: Dim = None  # the loader's `batch_size`
    has_own_collation: bool = False


@dataclass(eq=False)
class Applications:
    in_order: list[Application] = field(default_factory=list)
    batches: dict[tuple[Site, tuple[Site, ...]], Loaded] = field(default_factory=dict)  # by place and callers

    def add(self, application: Application) -> None:
        if len(self.in_order) < MAX_APPLICATIONS:
            self.in_order.append(application)

    def note_fusion(self, parts: Options, fused: Options) -> None:
        """Several tensors were merged into one. Record each of them as an input of the merged one."""
        kept = {value: guard for guard, value in fused if isinstance(value, Tensor)}
        for guard, gone in parts:
            if isinstance(gone, Tensor) and gone not in kept:
                for value in (value for value, runs in kept.items() if guard & runs):
                    self.add(Application("fuse", [gone], value))
