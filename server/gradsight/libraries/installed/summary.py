"""What a model or a criterion does, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

# A size is a number, None for an unknown one, one of the strings below, or "$name" for an argument of the
# constructor. "$a $b" is `a or b`.
Size = int | str | None
INPUT = "input"  # all axes of the first input; "input.2" is one of them
LEADING = "input.:-1"  # all but its last
BATCH = "input.0"
REST = "..."  # any number of unknown axes


@dataclass(frozen=True)
class Output:
    """A tensor, or a structure of them."""

    # "tensor", "tuple", "list", "dict", "named tuple", "record" (a ModelOutput), "object" or "unknown"
    kind: str = "tensor"
    shape: tuple[Size, ...] = (REST,)
    parts: dict[str, Output] = field(default_factory=dict)
    is_open: bool = False  # further parts may follow
    are_logits: bool = False
    reduction: str = ""  # of a loss
    needs: tuple[str, ...] = ()  # it is None unless one of these arguments is passed
    is_saved: bool = False  # the module's backward needs it unchanged
    is_method: bool = False  # the part is a method, and this output is what calling it gives


@dataclass(frozen=True)
class Link:
    """One stage of a forward: a child by its dotted name, `flatten(1)`, or other code with this output."""

    child: str = ""
    flattens: bool = False
    output: Output | None = None
    rank: int | None = None  # of the input for which that output holds; None for any


@dataclass(frozen=True)
class ModuleSummary:
    name: str  # of its class
    arguments: dict[str, Any] | None = None  # for a layer of torch.nn, which is built with these
    children: dict[str, ModuleSummary] = field(default_factory=dict)
    copies: int = 1  # in a Sequential or a ModuleList: this many like it follow each other
    parameters: tuple[str, ...] = ()  # its own parameters, not those of its children
    has_group: bool = False  # it has more parameters, for which one tensor stands
    inputs: tuple[str, ...] = ()  # the parameters of its forward
    rank: int | None = None  # of the input for which the shapes hold; None for any
    chain: tuple[Link, ...] = ()  # its forward, where that passes one tensor from child to child
    output: Output | None = None  # in training mode; None if it is not known
    evaluated: Output | None = None  # in evaluation mode, where that differs
    methods: dict[str, Output] = field(default_factory=dict)  # other methods, such as `encode`
    saves_input: bool = False
    complete: bool = True  # no child or output is left out, and backward reaches every parameter group


@dataclass(frozen=True)
class Variant:
    summary: ModuleSummary
    when: dict[str, Any] = field(default_factory=dict)  # the arguments that select it


@dataclass(frozen=True)
class Factory:
    """A class or function that makes a model. With an argument that is not listed, no summary applies."""

    variants: tuple[Variant, ...]
    positional: tuple[str, ...] = ()
    accepted: tuple[str, ...] = ()  # with any value: the summary refers to them, or they change no shape
    defaults: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CriterionSummary:
    is_class: bool
    inputs: tuple[str, ...]
    options: tuple[str, ...]  # of the constructor, or of the function after its inputs
    results: dict[str, Output]  # by the `str` of the switch's value
    switch: str = ""  # the option that picks the reduction
    default: str = ""
    voided_by: dict[str, bool] = field(default_factory=dict)  # flags, with the defaults that they must keep
    saves_input: bool = False
    has_parameters: bool = False
    is_metric: bool = False  # it is often computed only to be logged


@dataclass(frozen=True)
class Catalog:
    """The summaries of one package. The names leave out the package's own."""

    version: str
    neutral: tuple[str, ...] = ()  # arguments of its factories that change no shape; "*" is any
    factories: dict[str, Factory] = field(default_factory=dict)
    criteria: dict[str, CriterionSummary] = field(default_factory=dict)
