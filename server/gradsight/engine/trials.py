"""A trial: the analysis of a script with some edits made, and what it shows to be different."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain.replacements import About, Replaced
from gradsight.engine import reuse
from gradsight.engine.analysis import Analysis
from gradsight.engine.behaviour import MAY_GROW, Aspect
from gradsight.engine.coverage import Cause, not_checked
from gradsight.engine.outcomes import Outcome, analyse_file
from gradsight.engine.setups import completed
from gradsight.project import records, tally
from gradsight.project.cache import digest
from gradsight.project.files import Project
from gradsight.project.tally import Work
from gradsight.syntax.line_maps import LineMap
from gradsight.syntax.text import Edit, Position, Span, UnreadableSource, apply_edits

Line = tuple[Path, int]  # of the text as it was before any edit
_UNREACHED = "what else has the tensor: the analysis does not get here"


class Change(NamedTuple):
    """All that a trial needs of a fix. Many findings may propose the same one."""

    edits: tuple[Edit, ...]
    replaced: frozenset[Replaced]

    @classmethod
    def of(cls, fix: Fix) -> Change:
        return cls(fix.edits, fix.replaced)


class Shift(Enum):
    CURED = auto()
    NEW_FINDING = auto()
    NEW_HINT = auto()
    NEW_SUSPECT = auto()  # a write that does harm on some runs
    LOST_WRITE = auto()
    TYPE_MIXUP = auto()
    TRAINED = auto()  # more or fewer of the places on a line make parameters that get a gradient
    # These three make a fix unsafe. Their `Difference.rule` holds the text of what to check.
    DOUBT = auto()
    DOUBT_OF_FINDER = auto()  # it counts only in the script that shows the finding
    DOUBT_OF_CURE = auto()
    UNJUDGED = auto()  # a rule hit its bound
    UNCHECKED = auto()  # the edits break the syntax, or the analysis gave up where it had not


_DOUBTS = {About.EFFECT: Shift.DOUBT, About.STAND_IN: Shift.DOUBT_OF_FINDER, About.CURE: Shift.DOUBT_OF_CURE}


class Difference(NamedTuple):
    shift: Shift
    rule: str = ""
    line: Line | None = None  # pools tell by it whose difference it is, where several are alike
    gain: int = 0  # of TRAINED

    @classmethod
    def cure_of(cls, finding: Finding) -> Difference:
        return cls(Shift.CURED, finding.rule, (finding.span.path, finding.span.start.line))


def joined_edits(changes: Iterable[Change]) -> list[Edit]:
    """An edit that several need, such as an import, is made once."""
    edits: list[Edit] = []
    seen: set[Edit] = set()
    for change in changes:
        edits += [edit for edit in change.edits if edit not in seen]
        seen.update(change.edits)
    return edits


def differences(analysis: Analysis, script: Path, changes: Sequence[Change]) -> set[Difference]:
    """One trial, of changes that edit different lines."""
    analysis.make_room()  # each trial leaves a tree and a trace behind
    edits = joined_edits(changes)
    lines = LineMap(edits)
    replaced = frozenset(write for change in changes for write in _moved(change, lines))
    return _compared(analysis.outcome(script), _tried(analysis.project, script, edits, replaced), lines)


def _moved(change: Change, joint: LineMap) -> Iterable[Replaced]:
    """Shift the change's `Replaced` places from the text with this change alone to the text with all."""
    alone = LineMap(change.edits)
    for write in change.replaced:
        origin = Position(alone.before(write.path, write.start.line), 1)
        line = write.start.line + joint.after(write.path, origin) - alone.after(write.path, origin)
        yield write._replace(start=Position(line, write.start.column))


def _tried(project: Project, script: Path, edits: list[Edit], replaced: frozenset[Replaced]) -> Outcome:
    by_path: dict[Path, list[Edit]] = {}
    for edit in edits:
        by_path.setdefault(edit.span.path, []).append(edit)
    texts = {path: apply_edits(project.text(path), own) for path, own in by_path.items()}
    trial = project.with_texts(texts)
    trial.wants_fixes = False
    key = repr((script, edits, sorted(replaced), [digest(project.text(path)) for path in texts]))
    if known := reuse.recalled_by_key(trial, key):
        tally.current().saved[Work.TRIAL] += 1
        return known.value

    def analyse() -> Outcome:
        try:
            # A broken line may hide what the fix would break, and must not be one that it edits.
            for path, own in by_path.items():
                broken = project.file(path).broken_lines
                edits_broken = any(edit.span.start.line in broken for edit in own)
                if edits_broken or len(trial.file(path).broken_lines) != len(broken):
                    raise UnreadableSource("the edited text has a syntax error")
        except UnreadableSource as error:
            return Outcome(shortfalls=[not_checked(Cause.REFUSED, error)])
        return completed(trial, analyse_file(trial, script, replaced=replaced), replaced)

    known = trial.record(analyse)
    tally.current().done[Work.TRIAL] += 1
    if records.is_saved(project, known.observations):
        reuse.keep_by_key(trial, key, known)
    return known.value


def _compared(before: Outcome, after: Outcome, lines: LineMap) -> set[Difference]:
    def moved(span: Span) -> Line:
        return span.path, lines.after(span.path, span.start)

    def back(path: Path, line: int) -> Line:
        return path, lines.before(path, line)

    cutoffs = {moved(each.span) for each in before.shortfalls if each.cause is Cause.CUTOFF and each.span}
    for each in after.shortfalls:
        if each.leaves_code_unchecked and not (each.span and _line(each.span) in cutoffs):
            return {Difference(Shift.UNCHECKED)}
    was = Counter((finding.rule, moved(finding.span)) for finding in before.findings)
    now = Counter((finding.rule, _line(finding.span)) for finding in after.findings)
    grave = Counter((f.rule, _line(f.span)) for f in after.findings if f.severity != "hint") - was
    gone = was - now
    found = {Difference.cure_of(f) for f in before.findings if (f.rule, moved(f.span)) in gone}
    for rule, line in now - was:
        found.add(
            Difference(Shift.NEW_FINDING if (rule, line) in grave else Shift.NEW_HINT, rule, back(*line))
        )
    suspects = set(map(_line, after.suspects)) - set(map(moved, before.suspects))
    found.update(Difference(Shift.NEW_SUSPECT, line=back(*line)) for line in suspects)
    found.update(Difference(Shift.LOST_WRITE, line=back(*_line(span))) for span in after.lost_writes)
    for replaced, check, about in after.doubts:
        found.add(Difference(_DOUBTS[about], check, back(replaced.path, replaced.start.line)))
    for path, start, *_ in after.unreached:
        found.add(Difference(Shift.DOUBT_OF_FINDER, _UNREACHED, back(path, start.line)))
    found.update(_changed_behaviour(before, after, lines))
    found.update(Difference(Shift.UNJUDGED, rule) for rule in after.unjudged)
    gains = Counter(back(*_line(span)) for span in after.trained)
    gains.subtract(map(_line, before.trained))
    found.update(Difference(Shift.TRAINED, line=line, gain=gain) for line, gain in gains.items() if gain)
    if after.type_mixups > before.type_mixups:
        found.add(Difference(Shift.TYPE_MIXUP))
    return found


def _changed_behaviour(before: Outcome, after: Outcome, lines: LineMap) -> Iterator[Difference]:
    was = {(f.aspect, f.path, line, f.detail) for f in before.behaviour for line in f.lines}
    now = {
        (f.aspect, f.path, lines.before(f.path, line), f.detail) for f in after.behaviour for line in f.lines
    }
    # A shape that only one of the traces knows is no difference.
    told = {fact[:3] for fact in was} & {fact[:3] for fact in now}
    for fact in was ^ now:
        aspect, path, line, _ = fact
        if (fact in was or aspect not in MAY_GROW) and (aspect is not Aspect.VALUE or fact[:3] in told):
            yield Difference(Shift.DOUBT, aspect.value, (path, line))


def _line(span: Span) -> Line:
    return span.path, span.start.line
