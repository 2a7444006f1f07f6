"""Guards: the sets of runs on which something happens, as reduced binary decision diagrams.

Equal sets are the same object, so `guard is TRUE` and `guard is FALSE` are exact, and a guard is
truthy when some run satisfies it.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

MAX_RESULTS = 70_000  # cached results for one operator
MAX_OVERFLOWS = 12  # times that a cache may fill up in one statement, node of a backward, or rule
MAX_NODES = 3_000_000  # made for one file; they take most of the memory
FEW_NODES = 60_000
ASSUMED_RANK, UNSURE_RANK, FIRST_OWN_RANK = range(3)

Results = dict[tuple["Guard", "Guard"], "Guard"]
Nodes = dict[tuple[int, "Guard", "Guard"], "Guard"]


class TooComplex(Exception):
    """A bound on the work was hit."""


class Origin(enum.Enum):
    """What kind of value a variable tests."""

    OPAQUE = enum.auto()  # data, or code out of sight
    OPTION = enum.auto()  # the user's to set: a command-line flag, a field of a config
    HARDWARE = enum.auto()  # the number of GPUs
    PERIODIC = enum.auto()  # the remainder of a loop counter


class Logic:
    """The variables and tables of one analysis, freed with it."""

    def __init__(self) -> None:
        self.next_rank = FIRST_OWN_RANK
        # Each node is in one of three tables. An entry is charged for all that it makes, even if an earlier
        # one made them too. So its budget does not depend on which of those have been freed.
        self.nodes: Nodes = {}  # made by the running entry
        self.older: Nodes = {}
        # Older ones by rank, in half the memory. Few variables are used again once their entry has ended.
        self.dormant: dict[int, list[Guard]] = {}
        self.room = MAX_NODES  # for `nodes`
        self.conjunctions: Results = {}
        self.disjunctions: Results = {}
        self.sizes: dict[Guard, int] = {}  # in nodes, once counted; negative if the count stopped early
        self.overflows = 0
        self.defaults: dict[int, bool] = {}  # by rank, for the variables that test an option
        self.origins: dict[int, Origin] = {}  # by rank
        self.names: dict[int, str] = {}  # by rank, of the options
        self.stuck: set[int] = set()  # the ranks of options that no command line moves from their defaults
        # Whether an option is held at its default.
        self.keeps_default: Callable[[str], bool] = lambda _: False

    def restart(self) -> None:
        self.conjunctions.clear()
        self.disjunctions.clear()
        self.sizes.clear()
        self.overflows = 0

    def start_entry(self) -> None:
        """Free the guards that the last entry made and nothing holds."""
        self.restart()
        is_after_script, self.room = self.room == MAX_NODES, self.room - len(self.nodes)
        if is_after_script:  # freeing its guards would only keep a hover waiting
            self.nodes.update(self.older)
            self.older, self.nodes = self.nodes, {}
        else:
            self._keep_held(_emptied(self.nodes))

    def dissolve(self) -> None:
        """Free the guards now, which spares the collector most of its work. None may be used afterwards."""
        self.restart()
        _part_from_negations(self._take_all())

    @property
    def size(self) -> int:
        return len(self.nodes) + len(self.older) + sum(map(len, self.dormant.values()))

    @property
    def is_large(self) -> bool:
        return self.size > FEW_NODES

    def prune(self) -> None:
        """Free the guards that nothing holds. Otherwise they wait for the collector, and slow it."""
        self.restart()
        self._keep_held(self._take_all())

    def _take_all(self) -> list[Guard]:
        dormant, self.dormant = self.dormant, {}
        return [*_emptied(self.nodes), *_emptied(self.older), *chain.from_iterable(dormant.values())]

    def _keep_held(self, guards: list[Guard]) -> None:
        """Empty the list, and keep the guards that survive that."""
        known = list(map(weakref.ref, guards))
        _part_from_negations(guards)
        guards.clear()
        for reference in known:
            if (guard := reference()) is not None:
                self.dormant.setdefault(guard.rank, []).append(guard)

    def variable(self, default: bool | None = None) -> Guard:
        rank = self.next_rank
        self.next_rank += 1
        if default is not None:
            self.defaults[rank] = default
        return self.node(rank, FALSE, TRUE)

    def literal(self, rank: int, holds: bool) -> Guard:
        return self.node(rank, FALSE, TRUE) if holds else self.node(rank, TRUE, FALSE)

    def origins_of(self, guard: Guard) -> set[Origin]:
        return {self.origins.get(rank, Origin.OPAQUE) for rank in guard.ranks()}

    def can_happen(self, runs: Guard) -> bool:
        """Whether some of `runs` leave the stuck options at their defaults."""
        return self._allows_defaults(runs, self.stuck)

    def happens_by_default(self, runs: Guard) -> bool:
        return self._allows_defaults(runs, runs.ranks() & self.defaults.keys())

    def _allows_defaults(self, runs: Guard, ranks: set[int]) -> bool:
        for rank in ranks:
            runs &= self.literal(rank, self.defaults[rank])
        return bool(runs)

    def options_changed_on(self, runs: Guard) -> Iterator[str]:
        """The options that must leave their defaults for any of `runs` to happen."""
        for rank in sorted(runs.ranks() & self.defaults.keys()):
            if narrowed := runs & self.literal(rank, self.defaults[rank]):
                runs = narrowed
            else:
                yield self.names[rank]

    def left_open(self, guard: Guard, first_rank: int) -> Guard:
        """The runs on which opaque variables from `first_rank` on can make `guard` go either way."""
        may_hold = may_fail = FALSE
        todo, seen = [guard], {guard}
        for part in todo:
            if part.rank < first_rank:
                may_hold, may_fail = may_hold | part, may_fail | ~part
            elif self.origins.get(part.rank) is not Origin.OPAQUE:
                return FALSE
            else:
                todo += (new := [side for side in (part.low, part.high) if side not in seen])
                seen.update(new)
        return may_hold & may_fail

    def node(self, rank: int, low: Guard, high: Guard) -> Guard:
        if low is high:
            return low
        found = self.nodes.get(key := (rank, low, high))
        if found is None:
            if rank in self.dormant:
                for old in self.dormant.pop(rank):
                    self.older[rank, old.low, old.high] = old
            found = self.older.pop(key, None) if self.older else None
            found = self.nodes[key] = Guard(self, rank, low, high) if found is None else found
        return found


def _emptied(nodes: Nodes) -> list[Guard]:
    guards = list(nodes.values())
    nodes.clear()
    return guards


def _part_from_negations(guards: list[Guard]) -> None:
    """A guard and its negation hold each other. Parted, they are freed as soon as nothing else holds them."""
    for guard in guards:
        if (negation := guard.negation) is not None:
            guard.negation = negation.negation = None


class Guard:
    __slots__ = ("__weakref__", "_has_sure_run", "high", "logic", "low", "negation", "paths", "rank")

    def __init__(self, logic: Logic, rank: int, low: Guard, high: Guard) -> None:
        self.logic = logic
        self.rank = rank  # the newest variable is at the top, so entering a branch adds one node
        self.low = low
        self.high = high
        self.negation: Guard | None = None
        self.paths: int = low.paths + high.paths  # paths to TRUE
        self._has_sure_run: bool = low._has_sure_run or (high._has_sure_run and rank != UNSURE_RANK)

    if TYPE_CHECKING:

        def __bool__(self) -> bool: ...

    def __invert__(self) -> Guard:
        negation = self.negation
        if negation is None:
            negation = self.negation = self.logic.node(self.rank, ~self.low, ~self.high)
            negation.negation = self
        return negation

    def __and__(self, other: Guard) -> Guard:
        if self is other or other is TRUE or self is FALSE:
            return self
        if self is TRUE or other is FALSE:
            return other
        if self.rank < other.rank:
            self, other = other, self
        known = self.logic.conjunctions
        found = known.get((self, other))
        return _combine(self, other, FALSE, TRUE, self.logic, known) if found is None else found

    def __or__(self, other: Guard) -> Guard:
        if self is other or other is FALSE or self is TRUE:
            return self
        if self is FALSE or other is TRUE:
            return other
        if self.rank < other.rank:
            self, other = other, self
        known = self.logic.disjunctions
        found = known.get((self, other))
        return _combine(self, other, TRUE, FALSE, self.logic, known) if found is None else found

    def implies(self, other: Guard) -> bool:
        return self & other is self

    def select(self, then: Guard, otherwise: Guard) -> Guard:
        return then if then is otherwise else (self & then) | (~self & otherwise)

    def is_larger_than(self, nodes: int) -> bool:
        if self.paths < nodes // 8:  # nearly all guards are small, and need no count
            return False
        sizes = self.logic.sizes
        if -nodes <= (size := sizes.get(self, 0)) <= 0:
            counted = len(self._nodes(nodes + 1))
            size = sizes[self] = -counted if counted > nodes else counted
        return abs(size) > nodes

    def ranks(self) -> set[int]:
        """The variables that this guard depends on."""
        return {node.rank for node in self._nodes()}

    def holds_beside_unsure(self) -> bool:
        """As `bool(self & ~UNSURE)`, but it builds no guard, so it cannot be too complex."""
        return self._has_sure_run

    def _nodes(self, limit: int = MAX_NODES) -> list[Guard]:
        """The nodes of the diagram, without TRUE and FALSE. The search may stop once it has `limit`."""
        seen, found = {TRUE, FALSE, self}, [self] if self.rank >= 0 else []
        for node in found:
            if len(found) >= limit:
                break
            for side in (node.low, node.high):
                if side not in seen:
                    seen.add(side)
                    found.append(side)
        return found


class _Never(Guard):
    """A class of its own, so that the truth of any other guard costs no call."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return False


def _combine(top: Guard, rest: Guard, wins: Guard, yields: Guard, logic: Logic, known: Results) -> Guard:
    """`and` or `or` of two different, non-constant guards. Written out in full because it is hot."""
    if top.rank < rest.rank:
        top, rest = rest, top
    rank = top.rank
    if rank < FIRST_OWN_RANK:
        logic, known = _SHARED, _SHARED.conjunctions if wins is FALSE else _SHARED.disjunctions
    found = known.get(key := (top, rest))
    if found is not None:
        return found
    if top.negation is rest:
        return wins
    if len(known) > MAX_RESULTS:
        known.clear()
        logic.overflows += 1
        if logic.overflows > MAX_OVERFLOWS or len(logic.nodes) > logic.room:
            logic.restart()
            raise TooComplex
    low, high = top.low, top.high
    other_low = other_high = rest
    if rest.rank == rank:
        other_low, other_high = rest.low, rest.high
    if low is yields or other_low is wins:
        low = other_low
    elif low is not wins and other_low is not yields and low is not other_low:
        low = _combine(low, other_low, wins, yields, logic, known)
    if high is yields or other_high is wins:
        high = other_high
    elif high is not wins and other_high is not yields and high is not other_high:
        high = _combine(high, other_high, wins, yields, logic, known)
    found = known[key] = top if low is top.low and high is top.high else logic.node(rank, low, high)
    return found


class _SharedLogic(Logic):
    """Holds ASSUMED and UNSURE, which all analyses share. A third variable would clash with their own."""

    def variable(self, default: bool | None = None) -> Guard:
        return UNSURE


def _constant(kind: type[Guard]) -> Guard:
    """TRUE or FALSE, which is its own low and high side."""
    guard = object.__new__(kind)
    guard.logic, guard.rank, guard.low, guard.high = _SHARED, -1, guard, guard
    guard.paths, guard._has_sure_run = int(bool(guard)), bool(guard)
    return guard


_SHARED = _SharedLogic()
TRUE, FALSE = _constant(Guard), _constant(_Never)
TRUE.negation, FALSE.negation = FALSE, TRUE

# Holds if code that is out of sight behaves as it nearly always does: a model's output requires
# grad, a layer passes gradients back. What rests on it is a warning at most.
ASSUMED = _SHARED.literal(ASSUMED_RANK, True)
# May or may not hold. No finding rests on it.
UNSURE: Guard = _SHARED.literal(UNSURE_RANK, True)
# The runs on which neither helps: what holds on one of them follows from code in sight.
KNOWN = ~ASSUMED & ~UNSURE
