"""The operations that a fix wrote, and the doubts about them that its trial could not rule out."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Literal, NamedTuple

from gradsight.domain.values import Function, Scope, Value
from gradsight.syntax.files import Site
from gradsight.syntax.text import Position


class Replaced(NamedTuple):
    """An operation in the edited text that gives a new tensor where there was an old one.

    - "write": later code gets the new tensor, and the old one no longer sees the writes to it.
    - "switch": likewise, for each write that this call's `inplace=True` used to ask for.
    - "operand": one operation gets a copy, and all other code keeps the old tensor.
    """

    path: Path
    start: Position  # of a method's name, or else of the whole expression
    kind: Literal["write", "switch", "operand"] = "write"
    reached_by: str = ""  # a function or layer whose calls must all be checked, since they supply the operand


class Holder(NamedTuple):
    """A variable that was given a tensor."""

    variable: Site
    value: Value
    scope: Scope
    frame: object  # the call that assigned it
    function: Function | None  # the function of that call
    is_local: bool
    is_parameter: bool


@dataclass(eq=False)
class Allocation:
    """Memory that an operation in sight allocated, and the code that has held it since."""

    holders: list[Holder] = field(default_factory=list)
    returned_by: dict[Site, None] = field(default_factory=dict)  # `return` statements
    escaped_at: Site | None = None
    shared_in_loop: dict[Site, None] = field(default_factory=dict)  # the holders and escapes inside loops
    mode_switched_at: Site | None = None  # where grad mode had been switched when it was made


class About(Enum):
    EFFECT = "effect"  # the fix may change what the program computes
    STAND_IN = "stand-in"  # the same, but only for a stand-in caller
    CURE = "cure"  # the fix changes no result, but the program may still raise


class Doubt(NamedTuple):
    """Why a replacement is not shown to be safe."""

    replaced: Replaced
    check: str  # completes "check ..." in the fix's title
    about: About = About.EFFECT
