"""What each of many changes does to a script, from far fewer trials than there are changes.

This is group testing. Each change takes part in its own half of a few trials: 8 trials tell 70 changes apart,
and 11 tell 462. For any two changes, some trial has the first without the second, so neither can hide what
the other does. A difference that shows in exactly the trials of one change is that change's. If any
difference is left unexplained, nothing is concluded, and the changes are tried again in smaller pools.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations, count
from math import comb

from gradsight.diagnostics.findings import Finding
from gradsight.engine.trials import Change, Difference, Line, Shift
from gradsight.syntax.line_maps import LineMap
from gradsight.syntax.text import Edit

MAX_ALONE = 12  # up to this many changes are tried one by one

Trial = Callable[[Sequence[Change]], set[Difference]]
Differences = dict[Change, set[Difference]]


class Pool:
    """Changes that can share a trial: none edits a line that another edits or has a finding on."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self._edits: set[Edit] = set()
        self._edited: set[Line] = set()
        self._involved: set[Line] = set()

    def add(self, change: Change, findings: Iterable[Finding]) -> bool:
        """False if it does not fit."""
        spans = [edit.span for edit in change.edits if edit not in self._edits]
        edited = {(path, line) for path, start, end in spans for line in range(start.line, end.line + 1)}
        places = (span for f in findings for span in (f.span, *(related.span for related in f.related)))
        involved = {(span.path, span.start.line) for span in places}
        alone = LineMap(change.edits)
        involved.update((write.path, alone.before(write.path, write.start.line)) for write in change.replaced)
        if edited & self._edited or edited & self._involved or involved & self._edited:
            return False
        self.changes.append(change)
        self._edits.update(change.edits)
        self._edited |= edited
        self._involved |= involved
        return True


def differences_of_each(proposers: Mapping[Change, list[Finding]], trial: Trial) -> Differences:
    pools: list[Pool] = []
    for change, findings in proposers.items():
        if not any(pool.add(change, findings) for pool in pools):
            pools.append(Pool())
            pools[-1].add(change, findings)
    return {change: found for pool in pools for change, found in _pooled(pool.changes, trial).items()}


def _pooled(changes: list[Change], trial: Trial) -> Differences:
    if len(changes) <= MAX_ALONE:
        return {change: trial([change]) for change in changes}
    size = next(size for size in count(2) if comb(size, size // 2) >= len(changes))
    owners = dict(zip(map(frozenset, combinations(range(size), size // 2)), changes, strict=False))
    shown_in: dict[Difference, frozenset[int]] = {}
    for number in range(size):
        for difference in trial([change for trials, change in owners.items() if number in trials]):
            shown_in[difference] = shown_in.get(difference, frozenset()) | {number}
    found: Differences = {change: set() for change in changes}
    unexplained = set()
    for difference, trials in shown_in.items():
        if difference.shift is Shift.UNJUDGED and len(trials) == size:
            for each in found.values():
                each.add(difference)
        elif trials in owners and difference.shift is not Shift.UNCHECKED:  # UNCHECKED hides the rest
            found[owners[trials]].add(difference)
        else:
            unexplained.add(trials)
    if not unexplained:
        return found
    suspects = {change for own, change in owners.items() if any(own <= trials for trials in unexplained)}
    if not 0 < len(suspects) <= len(changes) // 2:
        suspects = set(changes[: len(changes) // 2])
    parts = ([change for change in changes if (change in suspects) is side] for side in (True, False))
    return {change: each for part in parts for change, each in _pooled(part, trial).items()}
