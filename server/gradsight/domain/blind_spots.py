"""Where the analysis lost sight of a value. Hover names that place, and no finding rests on it."""

from __future__ import annotations

import enum
from typing import NamedTuple

from gradsight.syntax.files import Site


class Obstacle(enum.Enum):
    VALUE = enum.auto()  # nothing tells what the expression holds
    CALL = enum.auto()  # the code that is called is out of sight
    UNFOLLOWED = enum.auto()  # the called code is in sight, but the analysis did not run it
    WIDENING = enum.auto()  # there were too many alternatives to keep apart


class BlindSpot(NamedTuple):
    """With `net = build()` and `out = net(x)`, the blind spot of `2 * out.loss` has the site `net(x)`,
    the callee `build()`, and the part `out.loss`."""

    site: Site
    obstacle: Obstacle = Obstacle.VALUE
    callee: BlindSpot | None = None  # where the called object came from
    part: Site | None = None  # the attribute or item of the result that was read
