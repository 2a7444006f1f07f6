"""A fix is offered only if analysing the edited text shows its finding gone, and no new one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from gradsight.diagnostics.findings import Finding, Fix
from gradsight.engine.analysis import Analysis
from gradsight.engine.pooling import Differences, Pool, differences_of_each
from gradsight.engine.trials import Change, Difference, Shift, differences

MAX_PROPOSALS = 16  # of one finding
MAX_OTHER_ROOTS = 16  # with more, no fix is shown to be safe
_HARMS = {Shift.NEW_FINDING, Shift.NEW_SUSPECT, Shift.LOST_WRITE, Shift.TYPE_MIXUP, Shift.UNCHECKED}

Proposal = tuple[Finding, Fix]


def verified_fixes(analysis: Analysis, finding: Finding, script: Path | None = None) -> list[Fix]:
    """The fixes that work, the preferred one first. `script` is for a finding that only the probe made."""
    return Verifier(analysis, script or analysis.script_of(finding)).fixes([finding])[finding]


class Verifier:
    """For the findings that one script shows."""

    def __init__(self, analysis: Analysis, script: Path) -> None:
        self._analysis, self._script = analysis, script
        self._shown = set(analysis.outcome(script).findings)
        self._known: dict[Path, Differences] = {}

    def fixes(self, findings: Iterable[Finding]) -> dict[Finding, list[Fix]]:
        offered: dict[Finding, list[Fix]] = {finding: [] for finding in findings}
        for rank in range(MAX_PROPOSALS):
            proposals = [
                (finding, fix)
                for finding, taken in offered.items()
                for fix in finding.proposals[rank : rank + 1]
                if not (fix.group and any(other.group == fix.group for other in taken))
                if not any(self._is_foreign(edit.span.path) for edit in fix.edits)
            ]
            found = self._differences(self._script, proposals)
            for finding, fix in proposals:
                if self._works(finding, fix, found[Change.of(fix)]):
                    offered[finding].append(fix)
        doubts = self._doubts([(f, fix) for f, fixes in offered.items() for fix in fixes if fix.safe])
        return {
            finding: [_doubted(fix, doubts[fix]) if fix in doubts else fix for fix in fixes]
            for finding, fixes in offered.items()
        }

    def apart(self, chosen: Mapping[Finding, Fix]) -> list[Proposal]:
        """Of verified fixes, the first and those that neither touch nor cure what an earlier one does."""
        pool, kept, cured = Pool(), [], set[Difference]()
        for finding, fix in chosen.items():
            change = Change.of(fix)
            cures = {each for each in self._known[self._script][change] if each.shift is Shift.CURED}
            if cured.isdisjoint(cures) and pool.add(change, [finding]):
                kept.append((finding, fix))
                cured |= cures
        return kept

    def work_together(self, proposals: list[Proposal]) -> bool:
        """Verifies fixes that are apart on the very text that they make."""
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
        return not any(
            each.shift in _HARMS
            # A hint of another rule that the fix brings to light is no reason to withhold it.
            or (each.shift in (Shift.NEW_HINT, Shift.UNJUDGED) and each.rule == finding.rule)
            or (each.shift is Shift.LESS_TRAINED and fix.cuts_graph)
            for each in found
        )

    def _doubts(self, proposals: list[Proposal]) -> dict[Fix, str]:
        """What to check of each safe fix that is not shown to be so for every script that runs its edits."""
        analysis, doubts = self._analysis, dict[Fix, str]()
        by_root: dict[Path, list[Proposal]] = {}
        for finding, fix in proposals:
            edited = dict.fromkeys(edit.span.path for edit in fix.edits)
            roots = dict.fromkeys(
                [self._script, *(root for path in edited for root in analysis.all_roots(path))]
            )
            if len(roots) - 1 > MAX_OTHER_ROOTS:
                doubts[fix] = f"check the {len(roots) - 1} other files that may run this code"
                continue
            for root in roots:
                by_root.setdefault(root, []).append((finding, fix))
        for root, sharing in by_root.items():
            name = Path(os.path.relpath(root, analysis.project.root)).as_posix()
            left = [(finding, fix) for finding, fix in sharing if fix not in doubts]
            if any(shortfall.leaves_code_unchecked for shortfall in analysis.outcome(root).shortfalls):
                doubts.update({fix: f"check `{name}`, which was not analysed in full" for _, fix in left})
                continue
            found = self._differences(root, left)
            for _, fix in left:
                shifts = {each.shift for each in found[Change.of(fix)]}
                if Shift.LOST_WRITE in shifts:
                    doubts[fix] = f"check `{name}`, which relies on the write"
                elif shifts & _HARMS:
                    doubts[fix] = f"check `{name}`, which also runs this code"
        return doubts


def _doubted(fix: Fix, doubt: str) -> Fix:
    return replace(fix, title=f"{fix.title} ({doubt})", safe=False)
