"""What the last probe saw, laid over what the analysis says, and what trials of fixes showed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gradsight.diagnostics.findings import Finding
from gradsight.flow.model import Flow
from gradsight.ide.hover_text import Hint, Hover
from gradsight.lsp.documents import Document
from gradsight.probe.request import Lines
from gradsight.probe.result import ObservedLoss, Result
from gradsight.probe.trial_results import Trial
from gradsight.probe.trial_runs import Edits
from gradsight.project.files import read_bytes, text_of
from gradsight.syntax.printing import relative
from gradsight.syntax.text import Position, Span, UnreadableSource


@dataclass(frozen=True, eq=False)
class _OfTexts:
    texts: Mapping[Path, str]  # of the files that ran

    def is_outdated(self, changed: Iterable[Path], documents: Mapping[Path, Document]) -> bool:
        for path in self.texts.keys() & changed:
            try:
                text = documents[path].text if path in documents else text_of(path, read_bytes(path))
            except UnreadableSource:
                return True
            if text != self.texts[path]:
                return True
        return False


@dataclass(frozen=True, eq=False)
class Tried(_OfTexts):
    trials: Mapping[Edits, Trial]


@dataclass(frozen=True, eq=False)
class Probed(_OfTexts):
    result: Result
    document: Document  # from which it was started
    script: Path
    folder: Path  # in which it ran
    call: str
    until: Lines | None

    @property
    def observed_remark(self) -> str:
        return f"Observed by the probe on {self._device}."

    def remark_on(self, finding: Finding, script: Path) -> str:
        """What the probe says of a static finding of `script`. Another script's run can only confirm it."""
        is_tested = script in (self.script, finding.span.path)
        for marked in self.result.static:
            if (marked.finding.span, marked.finding.rule) == (finding.span, finding.rule):
                if not (is_tested or marked.status == "confirmed"):
                    return ""
                return {
                    "confirmed": self.observed_remark,
                    "not reproduced": f"Not reproduced by the probe on {self._device}.",
                    "not reached": "Not reached by the probe.",
                }[marked.status]
        return ""

    def lens_title(self, backward: Span) -> str:
        """The title of a backward's lens. It shows the verdict only if the probe reached that backward."""
        status, verdict = self.result.coverage.status_at(Lines.of(backward)), self.result.verdict
        script = relative(self.script, self.folder)
        ran = f"a call in {script}" if self.call else script
        if status == "not run":
            return f"Probe: run up to here (not reached with {ran})"
        return f"Probe again ({verdict} with {ran})"

    def hover(self, static: Hover | None, path: Path, position: Position) -> Hover | None:
        for loss in self._losses(path):
            facts = f"Observed on {self._device}: {_facts(loss)}"
            if loss.name_span and loss.name_span.start <= position < loss.name_span.end:
                if static and static.span.end != loss.name_span.end:
                    continue  # the `self` of `self.loss`
                if static and not (static.is_unknown or static.is_plain_tensor):
                    return replace(static, lines=(*static.lines, facts))
                verdict = "scalar" if _is_scalar(loss) else "not a scalar"
                return Hover(loss.name_span, (f"{loss.name}: {verdict}", facts))
        for loss in self._losses(path):
            is_inside = static and loss.span.start <= static.span.start and static.span.end <= loss.span.end
            if static and is_inside and loss.is_backward and static.is_backward:
                facts = f"Observed on {self._device}, its loss: {_facts(loss)}"
                return replace(static, lines=(*static.lines, facts))
        return static

    def hints(self, static: list[Hint], path: Path) -> list[Hint]:
        labels = dict(static)
        assigned = [loss for loss in self._losses(path) if loss.name_span and not loss.is_backward]
        labels.update((loss.name_span, _label(loss)) for loss in assigned if loss.name_span)
        # A loss that no function of torch's made is seen only at its backward.
        names = {loss.name for loss in assigned}
        others = (loss for loss in self._losses(path) if loss.is_backward and loss.name not in names)
        labels.update((loss.span, _label(loss)) for loss in others)
        return sorted(Hint(span, label) for span, label in labels.items())

    def flows(self, static: list[Flow], path: Path) -> list[Flow]:
        """Replace static flows with measured ones. A run of `path` also adds those that only it saw."""
        is_own, flows = path in (self.script, self.document.path), list(static)
        # Another script may hand the same backward other losses and other modules.
        free = {index: flow for index, flow in enumerate(static) if is_own or flow.script == self.script}
        for measured in self.result.flow:
            there = {i: _likeness(flow, measured) for i, flow in free.items() if flow.span == measured.span}
            if there:
                del free[index := max(there, key=there.__getitem__)]
                flows[index] = measured
            elif is_own:
                flows.append(measured)
        return flows

    @property
    def _device(self) -> str:
        replicas = self.result.simulated_replicas
        return self.result.device + (f", with {replicas} simulated replicas" if replicas else "")

    def _losses(self, path: Path) -> list[ObservedLoss]:
        return [loss for loss in self.result.losses if loss.span.path == path]


def _likeness(static: Flow, measured: Flow) -> tuple[bool, int]:
    """How well two flows match. A backward in a helper has one flow for each caller."""
    shared = {term.span for term in static.terms} & {term.span for term in measured.terms}
    return static.caller == measured.caller, len(shared)


def _is_scalar(loss: ObservedLoss) -> bool:
    return all(size == 1 for size in loss.shape)


def _facts(loss: ObservedLoss) -> str:
    parts = [f"shape `{loss.shape}`", f"{'value' if _is_scalar(loss) else 'mean'} `{loss.value:.4g}`"]
    parts += [] if loss.reduction == "unknown" else [f"reduction: `{loss.reduction}`"]
    return " · ".join([*parts, "requires grad" if loss.requires_grad else "does not require grad"])


def _label(loss: ObservedLoss) -> str:
    reduction = [] if loss.reduction == "unknown" else [loss.reduction]
    return " · ".join(["scalar" if _is_scalar(loss) else str(loss.shape), *reduction, "observed"])
