"""A fix is offered only if analysing the edited text shows its finding gone, and no new one.

It stays safe only if, for every script that may run the edits, the traces agree and the audit has no doubt.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gradsight.diagnostics.findings import Finding, Fix
from gradsight.engine.analysis import Analysis
from gradsight.engine.pooling import Differences, Pool, differences_of_each
from gradsight.engine.trials import Change, Difference, Shift, differences

MAX_PROPOSALS = 16  # of one finding
MAX_OTHER_ROOTS = 16  # with more, no fix is shown to be safe
_HARMS = {Shift.NEW_FINDING, Shift.NEW_SUSPECT, Shift.LOST_WRITE, Shift.TYPE_MIXUP, Shift.UNCHECKED}

Proposal = tuple[Finding, Fix]


class _Risk(IntEnum):
    NONE = 0
    UNSEEN = 1  # no problem was seen, but some code was not analysed
    NO_CURE = 2
    CHANGE = 3  # the fix may change what the program computes
    HARM = 4  # some script relies on the write, so the fix is not offered


class _Offer(NamedTuple):
    fix: Fix
    risk: _Risk


def verified_fixes(analysis: Analysis, finding: Finding, script: Path | None = None) -> list[Fix]:
    """The fixes that work, the preferred one first. `script` is for a finding that only the probe made."""
    return Verifier(analysis, script or analysis.script_of(finding)).fixes([finding])[finding]


class Verifier:
    """Verifies the fixes for the findings that one script shows."""

    def __init__(self, analysis: Analysis, script: Path) -> None:
        self._analysis, self._script = analysis, script
        self._shown = set(analysis.outcome(script).findings)
        self._known: dict[Path, Differences] = {}

    def fixes(self, findings: Iterable[Finding]) -> dict[Finding, list[Fix]]:
        offered: dict[Finding, list[_Offer]] = {finding: [] for finding in findings}
        for rank in range(MAX_PROPOSALS):
            proposals = [
                (finding, fix)
                for finding, taken in offered.items()
                for fix in finding.proposals[rank : rank + 1]
                if not (rival := _of_group(taken, fix)) or (fix.safe and rival.risk > _Risk.NONE)
                if not any(self._is_foreign(edit.span.path) for edit in fix.edits)
            ]
            found = self._differences(self._script, proposals)
            working = [(f, fix) for f, fix in proposals if self._works(f, fix, found[Change.of(fix)])]
            assessed = self._assessed([(finding, fix) for finding, fix in working if fix.safe])
            for finding, fix in working:
                if (offer := assessed.get(fix, _Offer(fix, _Risk.CHANGE))).risk < _Risk.HARM:
                    _add(offered[finding], offer)
        return {finding: [offer.fix for offer in offers] for finding, offers in offered.items()}

    def apart(self, chosen: Mapping[Finding, Fix]) -> list[Proposal]:
        """Pick fixes that can be applied together: none touches or cures what an earlier one does."""
        pool, kept, cured = Pool(), [], set[Difference]()
        for finding, fix in chosen.items():
            change = Change.of(fix)
            cures = {each for each in self._known[self._script][change] if each.shift is Shift.CURED}
            if cured.isdisjoint(cures) and pool.add(change, [finding]):
                kept.append((finding, fix))
                cured |= cures
        return kept

    def work_together(self, proposals: list[Proposal]) -> bool:
        """Verify the fixes that `apart` picked, with all of them applied at once."""
        found = differences(self._analysis, self._script, [Change.of(fix) for _, fix in proposals])
        return all(self._works(finding, fix, found) for finding, fix in proposals)

    def _is_foreign(self, path: Path) -> bool:
        return path != self._script and self._analysis.project.is_installed(path)

    def _differences(self, root: Path, proposals: list[Proposal]) -> Differences:
        known = self._known.setdefault(root, {})
        proposers: dict[Change, list[Finding]] = {}
        for finding, fix in proposals:
            if (change := Change.of(fix)) not in known:
                proposers.setdefault(change, []).append(finding)
        known.update(differences_of_each(proposers, partial(differences, self._analysis, root)))
        return known

    def _works(self, finding: Finding, fix: Fix, found: set[Difference]) -> bool:
        if finding in self._shown and Difference.cure_of(finding) not in found:
            return False
        if fix.cuts_graph and sum(each.gain for each in found) < 0:
            return False
        return not any(
            each.shift in _HARMS
            # A hint of another rule that the fix brings to light is no reason to withhold it.
            or (each.shift in (Shift.NEW_HINT, Shift.UNJUDGED) and each.rule == finding.rule)
            for each in found
        )

    def _assessed(self, proposals: list[Proposal]) -> dict[Fix, _Offer]:
        """Rate each fix that claims to be safe by the worst risk in any script that may run its edits."""
        analysis = self._analysis
        offers = {fix: _Offer(fix, _Risk.NONE) for _, fix in proposals}

        def note(fix: Fix, risk: _Risk, check: str = "") -> None:
            if risk > offers[fix].risk:
                offers[fix] = _Offer(replace(fix, title=f"{fix.title} (check {check})", safe=False), risk)

        by_root: dict[Path, list[Proposal]] = {self._script: list(proposals)}
        for finding, fix in proposals:
            edited = dict.fromkeys(edit.span.path for edit in fix.edits)
            others = dict.fromkeys(root for path in edited for root in analysis.all_roots(path))
            others.pop(self._script, None)
            if len(others) > MAX_OTHER_ROOTS:
                note(fix, _Risk.UNSEEN, f"the {len(others)} other files that may run this code")
                continue
            for root in others:
                by_root.setdefault(root, []).append((finding, fix))
        for root, sharing in by_root.items():
            name = Path(os.path.relpath(root, analysis.project.root)).as_posix()
            left = [(finding, fix) for finding, fix in sharing if offers[fix].risk < _Risk.HARM]
            is_partial = any(each.leaves_code_unchecked for each in analysis.outcome(root).shortfalls)
            for _, fix in left if is_partial else ():
                note(fix, _Risk.UNSEEN, f"`{name}`, which was not analysed in full")
            if root == self._script or not is_partial:
                found = self._differences(root, left)
                for _, fix in left:
                    note(fix, *_risk(found[Change.of(fix)], None if root == self._script else name))
        return offers


def _risk(found: set[Difference], other_script: str | None) -> tuple[_Risk, str]:
    """The risk that a trial's differences show, and the text of what the user should check."""

    def check(*shifts: Shift) -> str:
        first = min((each.rule for each in found if each.shift in shifts), default="")
        return f"{first}, when `{other_script}` runs" if first and other_script else first

    if any(each.shift is Shift.LOST_WRITE for each in found):
        return _Risk.HARM, ""
    if doubt := check(Shift.DOUBT) if other_script else check(Shift.DOUBT, Shift.DOUBT_OF_FINDER):
        return _Risk.CHANGE, doubt
    if any(each.shift in _HARMS for each in found):
        return _Risk.CHANGE, f"`{other_script}`, which also runs this code"
    return (_Risk.NO_CURE, doubt) if (doubt := check(Shift.DOUBT_OF_CURE)) else (_Risk.NONE, "")


def _add(offers: list[_Offer], new: _Offer) -> None:
    """Add an offer. Within a group of alternative fixes, keep only the first with the least risk."""
    if (rival := _of_group(offers, new.fix)) is None:
        offers.append(new)
    elif new.risk < rival.risk:
        offers[offers.index(rival)] = new


def _of_group(offers: list[_Offer], fix: Fix) -> _Offer | None:
    return next((other for other in offers if fix.group and other.fix.group == fix.group), None)
