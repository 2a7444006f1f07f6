"""The one setting of the options under which a picture is drawn."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from copy import copy

from gradsight.diagnostics.phrases import listed
from gradsight.domain.guards import ASSUMED, FALSE, TRUE, UNSURE, Guard, Logic

MAX_WEIGHED = 40  # options that are tested one by one, to leave the needless ones out of the conditions
LIKELY = ASSUMED & ~UNSURE  # the runs on which code that is out of sight does only what it usually does


class Defaults:
    """Sets each option to its default, except where none of the runs in `wanted` would then happen."""

    def __init__(self, logic: Logic, wanted: Sequence[Guard]) -> None:
        self._logic = logic
        self._values = dict(logic.defaults)
        self._known = _constants()
        if not any(map(self.of, wanted)):
            self._admit(wanted[0])

    def _admit(self, runs: Guard) -> None:
        for rank in sorted(runs.ranks() & self._values.keys()):
            if not runs & self._logic.literal(rank, self._values[rank]):
                self._values[rank] = not self._values[rank]
            runs &= self._logic.literal(rank, self._values[rank])
        self._known = _constants()

    def of(self, guard: Guard) -> Guard:
        """What is left of a guard once the options are set."""
        found = self._known.get(guard)
        if found is None:
            if guard.rank in self._values:
                found = self.of(guard.high if self._values[guard.rank] else guard.low)
            else:
                low, high = self.of(guard.low), self.of(guard.high)
                is_same = low is guard.low and high is guard.high
                found = guard if is_same else guard.logic.node(guard.rank, low, high)
            self._known[guard] = found
        return found

    def narrowed(self, runs: Guard) -> Guard:
        """Those of `runs` on which the options have these values."""
        setting = TRUE
        for rank in sorted(self._values):
            setting &= self._logic.literal(rank, self._values[rank])
        return runs & setting

    def conditions(self, happens: Guard, facts: Mapping[Guard, set[Hashable]]) -> list[str]:
        """Conditions on the options that, if flipped, would change `facts` but still allow `happens`."""
        logic = self._logic
        changed = {logic.names[rank] for rank, value in self._values.items() if value != logic.defaults[rank]}
        tested = {rank for guard in facts for rank in guard.ranks()} & self._values.keys()
        kept, now = set(), self._holding(facts)
        for rank in sorted(tested)[:MAX_WEIGHED]:
            other = copy(self)
            other._values, other._known = self._values | {rank: not self._values[rank]}, _constants()
            if other.of(happens) and other._holding(facts) != now:
                kept.add(logic.names[rank])
        kept |= {logic.names[rank] for rank in sorted(tested)[MAX_WEIGHED:]}
        return [
            f"{listed(sorted(names))} {one if len(names) == 1 else many}"
            for names, one, many in (
                (changed - {""}, "is not at its default", "are not at their defaults"),
                (kept - changed - {""}, "has its default", "have their defaults"),
            )
            if names
        ]

    def _holding(self, facts: Mapping[Guard, set[Hashable]]) -> set[Hashable]:
        return {fact for guard, some in facts.items() if self.of(guard) for fact in some}


def _constants() -> dict[Guard, Guard]:
    return {TRUE: TRUE, FALSE: FALSE}


def is_in_doubt(guard: Guard) -> bool:
    """Whether it rests on code that is out of sight."""
    return guard.rank >= 0 and not guard.ranks().isdisjoint((ASSUMED.rank, UNSURE.rank))
