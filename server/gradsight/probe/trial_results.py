"""What the runs say of each fix."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gradsight.diagnostics.findings import Finding
from gradsight.probe.causes import is_set_up_at_fault, what_ended, why_inconclusive
from gradsight.probe.comparison import Comparison, Gradients, compare
from gradsight.probe.instructions import Place
from gradsight.probe.places import line_name
from gradsight.probe.report import Report
from gradsight.probe.static import has_run, lines_of
from gradsight.probe.trial_runs import MAX_TRIALS, Edits, Subject, TrialPlan, TrialRuns
from gradsight.project.files import Project
from gradsight.syntax.line_maps import LineMap

_BRIEFLY = {"same": "same gradients", "differ": "other gradients", "unknown": "gradients unknown"}


class Trial(NamedTuple):
    runs: bool | None  # None if that was not found out
    gradients: Gradients
    reason: str  # whole sentences, which also state `runs` and `gradients`
    caveat: str = ""  # what a summary must not leave out

    def as_json(self) -> dict[str, object]:
        return {"runs": self.runs, "gradients": self.gradients, "reason": self.reason}

    @property
    def summary(self) -> str:
        if self.runs is None:
            return "inconclusive"
        outcome = f"runs, {_BRIEFLY[self.gradients]}" if self.runs else "does not run"
        return f"{outcome}; {self.caveat}" if self.caveat else outcome


def trials_of(plan: TrialPlan, runs: TrialRuns, project: Project) -> dict[Edits, Trial]:
    """The trial of every fix in the plan. Call this on the analysis's thread."""
    owners: dict[Edits, list[Subject]] = {}
    for subject in plan.subjects:
        for fix in subject.fixes:
            owners.setdefault(fix.edits, []).append(subject)
    return {edits: _trial(edits, own, plan, runs, project) for edits, own in owners.items()}


def limit_note(plan: TrialPlan) -> list[str]:
    total = len(plan.trials) + len(plan.left_out)
    said = f"Only {MAX_TRIALS} of {total} fixes were tried, which is the limit. Apply some, and try again."
    return [said] if plan.left_out else []


def _open(reason: str) -> Trial:
    return Trial(None, "unknown", reason)


def _trial(edits: Edits, owners: list[Subject], plan: TrialPlan, runs: TrialRuns, project: Project) -> Trial:
    probe, reference = plan.probe, runs.reference
    if edits in plan.left_out:
        return _open(f"Not tried: the limit is {MAX_TRIALS} trials.")
    if all(subject.status == "not reached" for subject in owners):
        return _open("Not tried: the probe did not reach this finding.")
    if reference is None or edits not in runs.trials:
        return _open("Not tried: the probe itself was cut short.")
    run = _in_the_users_lines(runs.trials[edits], LineMap(edits))
    if any(fault.error for fault in run.counted_faults) or _crashes_anew(run, reference):
        others = [s.finding for s in plan.subjects if s not in owners]
        return _failure(run, [each.finding for each in owners], others, project)
    # Getting past the probe's error counts as running, even in a program that has no backward.
    if not run.is_complete or not (run.backwards or run.is_evaluation or probe.ending == "crashed"):
        return _open(f"Inconclusive: {why_inconclusive(run, project).text}")
    if _stopped_early(run, probe):
        return _open("Inconclusive: the trial stopped before the step at which the program had failed.")
    reached = [each.finding for each in owners if has_run(each.finding, probe, project)]
    if _stopped_early(reference, probe):
        gradients, why = Comparison(
            "unknown", "that run stopped before the step at which the program had failed"
        )
    elif reference.is_complete and reached and not any(has_run(each, reference, project) for each in reached):
        return _open("Inconclusive: with the trial's seed, the program does not reach this finding.")
    else:
        gradients, why = _compared(run, reference, runs.repeat, project)
    reason = {
        "same": "It runs, and its gradients are those of the maths as written.",
        "differ": f"It runs, and its gradients differ from those of the maths as written: {why}.",
        "unknown": f"It runs. Whether its gradients are those of the maths as written is unknown: {why}.",
    }[gradients]
    if all(subject.status != "confirmed" for subject in owners):
        reason += " The probe did not show the fault, so this does not show a cure."
        return Trial(True, gradients, reason, "fault not reproduced")
    return Trial(True, gradients, reason)


def _stopped_early(run: Report, probe: Report) -> bool:
    """Whether the time limit for extra steps stopped `run` before the step at which the probe failed."""
    is_late = probe.went_on and not probe.is_complete
    return is_late and run.ending == "stopped" and run.backwards <= probe.backwards


def _in_the_users_lines(run: Report, lines: LineMap) -> Report:
    """Map the run's line numbers back to the text without the fix, which is what the user sees."""

    def moved(stack: list[Place]) -> list[Place]:
        return [place._replace(line=lines.before(place.path, place.line)) for place in stack]

    error = run.error and run.error._replace(stack=moved(run.error.stack))
    return replace(
        run, error=error, faults=[fault._replace(stack=moved(fault.stack)) for fault in run.faults]
    )


def _crashes_anew(run: Report, reference: Report) -> bool:
    """Whether the fix causes a crash. Missing data, or an error that the reference has too, is no sign."""
    if run.ending != "crashed" or run.error is None or is_set_up_at_fault(run):
        return False
    before = reference.error
    return before is None or (before.types, _line(before.stack)) != (run.error.types, _line(run.error.stack))


def _line(stack: list[Place]) -> list[object]:
    return [(place.path, place.line) for place in stack[:1]]


def _failure(run: Report, own: list[Finding], others: list[Finding], project: Project) -> Trial:
    faults = [fault for fault in run.counted_faults if fault.error]
    lines = {line for fault in faults for line in _line(fault.stack)}
    other = next((finding for finding in others if finding.raises and lines & lines_of(finding.span)), None)
    if other is not None and not any(lines & lines_of(finding.span) for finding in own):
        place = line_name(project, other.span.path, other.span.start.line)
        reason = f"It does not run, since another finding is left: {other.rule} at {place}. Mend that first."
        return Trial(False, "unknown", reason, "another finding is left")
    return Trial(False, "unknown", f"It does not run: {what_ended(run, project)}")


def _compared(run: Report, reference: Report, repeat: Report | None, project: Project) -> Comparison:
    # If the reference caught an error, it skipped part of the computation and cannot be compared.
    caught = {fault.kind for fault in reference.faults if fault.error} - {fault.kind for fault in run.faults}
    if caught or not reference.is_complete:
        how = what_ended(reference, project).removesuffix(".")
        return Comparison("unknown", f"the program does not run that way. {how}")
    found = compare(reference, run)
    if found.gradients != "differ":
        return found
    if repeat is None or not repeat.is_complete:
        return Comparison("unknown", "they differed, but a second run to rule out chance was cut short")
    if not _are_alike(reference, repeat) or compare(repeat, run).gradients != "differ":
        return Comparison("unknown", "the program is not repeatable, even with a fixed seed")
    return found


def _are_alike(reference: Report, repeat: Report) -> bool:
    seeds = [{moment.seed for moment in run.moments} for run in (reference, repeat)]
    is_seeded_alike = seeds[0] <= seeds[1] or seeds[1] <= seeds[0]
    return is_seeded_alike and compare(reference, repeat).gradients != "differ"
