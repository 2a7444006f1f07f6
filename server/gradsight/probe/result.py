"""What a run means: its verdict, its findings with their fixes, and what it observed."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from gradsight.diagnostics.findings import Finding, Fix, Severity, distinct
from gradsight.engine.analysis import Analysis
from gradsight.engine.settings import Settings
from gradsight.engine.suppressions import reported
from gradsight.engine.verification import verified_fixes
from gradsight.flow.model import Flow
from gradsight.probe import crash_faults
from gradsight.probe.advice import Advice
from gradsight.probe.batch_offer import offer_for, with_offer
from gradsight.probe.causes import lacks_data, why_inconclusive, why_not_reached, with_batch_setting
from gradsight.probe.coverage import Coverage, coverage_of, place_name
from gradsight.probe.crashes import uncaught_error
from gradsight.probe.faults import finding_of
from gradsight.probe.flows import flows_of_run
from gradsight.probe.instructions import Place
from gradsight.probe.places import calling, line_name, site_at
from gradsight.probe.report import Report, ReportedLoss
from gradsight.probe.scripts import is_script
from gradsight.probe.static import Status, all_lines, status_of, twin_of
from gradsight.project.files import Project
from gradsight.rules.catalog import RULES
from gradsight.syntax.faults import internal_error
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, receiver
from gradsight.syntax.text import Span

Verdict = Literal["passed", "failed", "inconclusive"]


class Observed(NamedTuple):
    finding: Finding
    severity: Severity  # as the settings have it
    fixes: list[Fix]
    static: Finding | None  # the analysis's finding that this one confirms


class Marked(NamedTuple):
    finding: Finding
    severity: Severity
    status: Status


class ObservedLoss(NamedTuple):
    span: Span  # the code that computes it, or the backward call
    name: str  # the variable, or else the code
    name_span: Span | None  # of the variable, where it is assigned or given to backward
    shape: tuple[int, ...]
    value: float  # on the first pass; the mean, if there are many
    reduction: str  # "mean", "sum", "batchmean", "none", "masked mean", "mixed" or "unknown"
    requires_grad: bool
    is_backward: bool

    @property
    def summary(self) -> str:
        value = f"{'mean' if self.shape else 'value'} {self.value:.4g}"
        grad = "requires grad" if self.requires_grad else "no grad"
        return f"shape {self.shape} · {value} · reduction: {self.reduction} · {grad}"


@dataclass
class Result:
    verdict: Verdict
    reason: str  # for an inconclusive run, the cause and what to try
    device: str = ""  # empty if the run never got that far
    simulated_replicas: int = 0
    findings: list[Observed] = field(default_factory=list)
    static: list[Marked] = field(default_factory=list)
    losses: list[ObservedLoss] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: frozenset[Path] = frozenset()  # an edit to one of these outdates the result
    flow: tuple[Flow, ...] = ()  # of the first backward at each place, with its numbers
    coverage: Coverage = field(default_factory=Coverage)
    suggested_batch: str | None = None  # for a run that lacked its data
    setting: str = ""  # the editor's setting that the reason is about


def result_of(
    report: Report, analysis: Analysis, settings_of: Callable[[Path], Settings] = lambda _: Settings()
) -> Result:
    """`analysis` must be of the texts that ran. Call this on the analysis's thread."""
    project = analysis.project
    script = report.script or report.request.script
    for text in report.own_errors:
        report.notes.append(f"Part of the run was not observed: {internal_error(RuntimeError(text))}")
    static = _static_findings(report, analysis, script)
    twins: dict[Finding, Finding | None] = {}
    for finding in _findings(report, project, script):
        twin = twin_of(finding, static)
        if twin is not None and twin.span != finding.span:
            finding = replace(finding, span=twin.span, message=twin.message, related=twin.related)
        twins[finding] = twin
    coverage = coverage_of(report, analysis, script, [finding for finding in twins if finding.raises])
    statuses: dict[Finding, Status] = {
        finding: "confirmed" if finding in twins.values() else status_of(finding, report, project, coverage)
        for finding in static
    }
    static = [f for f in static if statuses[f] == "confirmed" or _is_of_this_run(f, report, analysis, script)]
    twins |= {f: f for f, status in statuses.items() if status == "confirmed" and f not in twins.values()}
    observed = []
    for finding, severity in reported(_causes(distinct(twins)), project, settings_of):
        twin = twins[finding]
        fixes = verified_fixes(analysis, twin) if twin else verified_fixes(analysis, finding, script)
        observed.append(Observed(finding, severity, fixes, twin))
    flows, left_out = flows_of_run(report, analysis, script)
    has_crashed = any(finding.severity == "error" for finding in twins)
    verdict, reason = _verdict(report, project, observed, coverage, has_crashed)
    # Added after the verdict, so that it fails no run: an argument or the data may be to blame.
    if not _is_explained(report, twins) and (crash := uncaught_error(report, project)):
        observed += [Observed(*kept, [], None) for kept in reported([crash], project, settings_of)]
    batch = offer_for(report, analysis, script)
    if not report.request.is_from_editor:
        reason = Advice(with_offer(reason.text, report, batch))
    elif lacks_data(report):
        reason = with_batch_setting(reason.text, batch)
    return Result(
        verdict,
        reason.text,
        report.device,
        report.simulated_replicas,
        observed,
        [Marked(*kept, statuses[kept.finding]) for kept in reported(static, project, settings_of)],
        _losses(report, project),
        [*_notes(report), *report.stand_ins.notes(report.request.batch, report.backwards > 0), *left_out],
        frozenset([*report.line_numbers, *filter(None, [script])]),
        tuple(flows),
        coverage,
        suggested_batch=batch,
        setting=reason.setting,
    )


def _static_findings(report: Report, analysis: Analysis, script: Path | None) -> list[Finding]:
    if script is None or not report.device:
        return []
    # Other scripts that could run these files have no bearing on this run.
    ran = [path for path in sorted(report.line_numbers) if path.suffix == ".py"]
    own = (
        finding for path in ran for finding in analysis.outcome(path).findings if finding.span.path == path
    )
    return distinct([*analysis.outcome(script).findings, *own])


def _is_of_this_run(finding: Finding, report: Report, analysis: Analysis, script: Path | None) -> bool:
    """False for a finding that comes from the `__main__` block of a file that this run only imported."""
    own = analysis.outcome(script).findings if script and not report.request.call else []
    is_own = any((other.span, other.rule) == (finding.span, finding.rule) for other in own)
    return is_own or not is_script(analysis.project, analysis.script_of(finding))


def _is_explained(report: Report, findings: Iterable[Finding]) -> bool:
    """Whether one of them is about the error that ended the run, or the NaN at which the program gave up."""
    stack = report.error.stack if report.error else []
    lines = {(place.path, place.line) for place in stack[:1]}
    chain = report.error.chain if report.error else ""
    faults = (fault for fault in report.counted_faults if fault.kind not in crash_faults.KINDS)
    return any(fault.error or fault.facts.get("is_read") for fault in faults) or any(
        finding.raises and (finding.raises in chain or lines & all_lines(finding)) for finding in findings
    )


def _findings(report: Report, project: Project, script: Path | None) -> list[Finding]:
    fallback = Place(script or report.request.folder, 1, 1)
    found = (
        crash_faults.finding_of(report, project, fault)
        if fault.kind in crash_faults.KINDS
        else finding_of(project, fault, fallback)
        for fault in report.counted_faults
    )
    return distinct(finding for finding in found if finding is not None)


def _causes(findings: list[Finding]) -> list[Finding]:
    """Drop the findings that only follow from another, so that one cause gives one finding."""
    rules = {finding.rule for finding in findings}
    return [finding for finding in findings if rules.isdisjoint(RULES[finding.rule].follows_from)]


def gravest_first(observed: list[Observed]) -> list[Observed]:
    """The errors, then the warnings. Hints are left out."""
    return sorted((o for o in observed if o.severity != "hint"), key=lambda o: o.severity != "error")


def _verdict(
    report: Report, project: Project, observed: list[Observed], coverage: Coverage, has_crashed: bool
) -> tuple[Verdict, Advice]:
    verdict, reason = _verdict_so_far(report, project, observed, coverage, has_crashed)
    until = report.request.until
    if until is None or coverage.status_at(until) != "not run" or not report.device:
        return verdict, reason
    missed = f"No backward ran at {place_name(project, until.path, until.first, report.request.folder)}"
    if verdict != "passed":
        return verdict, reason._replace(text=f"{reason.text} {missed}.")
    return "inconclusive", why_not_reached(report).after(f"{missed}:")


def _verdict_so_far(
    report: Report, project: Project, observed: list[Observed], coverage: Coverage, has_crashed: bool
) -> tuple[Verdict, Advice]:
    if grave := gravest_first(observed):
        first = grave[0].finding
        more = f", and {len(grave) - 1} more" if len(grave) > 1 else ""
        reason = f"{first.rule} at {line_name(project, first.span.path, first.span.start.line)}{more}."
        is_cut_short = not report.is_complete and not has_crashed
        return "failed", why_inconclusive(report, project).after(reason) if is_cut_short else Advice(reason)
    if has_crashed:
        return "failed", Advice("PyTorch raised an error, under a rule that is silenced or set to be a hint.")
    if report.is_complete and report.backwards and (report.steps or not report.skipped_steps):
        return "passed", Advice(f"{report.work} ran without a fault.")
    # If grad mode was on and the code has a backward, the run may have missed it, so that is no pass.
    if report.ending == "finished" and report.is_evaluation and not (report.had_grad_mode and coverage.calls):
        return "passed", Advice(
            "It only evaluates: its losses ran without a fault, and it has no backward to check."
        )
    return "inconclusive", why_inconclusive(report, project)


def _notes(report: Report) -> list[str]:
    wanted, simulated = report.request.replicas, report.simulated_replicas
    if simulated:
        return [f"DataParallel was simulated: {simulated} replicas ran in turn on one device.", *report.notes]
    is_unused = wanted > 1 and report.device not in ("", "cuda") and report.backwards
    unused = ["No DataParallel over several devices ran, so there were no replicas."] if is_unused else []
    return [*unused, *report.notes]


def _losses(report: Report, project: Project) -> list[ObservedLoss]:
    found: dict[Span, ObservedLoss] = {}
    # Sort torch's own loss functions last, so that they replace other reports at the same place.
    for loss in sorted(report.losses.values(), key=lambda loss: bool(loss.function)):
        site = site_at(project, loss.place, calling(loss.function))
        observed = site and _observed_loss(site, loss)
        if observed is not None and (loss.function or observed.name_span):  # skip unnamed partial results
            found[observed.span] = observed
    return [found[span] for span in sorted(found)]


def _observed_loss(site: Site, loss: ReportedLoss) -> ObservedLoss:
    is_backward, statement = loss.function == "backward", site.statement
    named: Site | None = None
    if is_backward:
        if calling("backward", "manual_backward", "grad")(site.node):
            named = argument(site, 0, "loss", "tensors", "outputs") if loss.is_argument else None
            named = named or receiver(site)
    elif isinstance(statement, ast.Assign) and statement.value is site.node:
        named = site.at(statement.targets[0])
    elif (isinstance(statement, ast.AugAssign) and statement is site.node) or (
        isinstance(statement, ast.AnnAssign) and statement.value is site.node
    ):
        named = site.at(statement.target)
    if named is not None and isinstance(named.node, ast.Tuple | ast.List):
        named = None
    facts = loss.shape, loss.value, loss.reduction, loss.requires_grad, is_backward
    name = "the loss" if is_backward and named is None else (named or site).quoted(40)[1:-1]
    return ObservedLoss(site.span, name, named and named.span, *facts)
