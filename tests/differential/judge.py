"""Real torch judges what gradsight says about a program.

python tests/differential/judge.py --programs 20000 [--seed N]
"""

from __future__ import annotations

import argparse
import ast
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import hypothesis
import torch

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))

from differential.crashes import KINDS, kind_of
from differential.programs import HEADER, programs
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.engine.analysis import Analysis
from gradsight.engine.verification import verified_fixes
from gradsight.ide.hover import hover
from gradsight.project.files import Project
from gradsight.syntax.line_maps import LineMap
from gradsight.syntax.text import Position, apply_edits

FILENAME = "<program>"
MIN_RECALL = 0.95
MAX_FAULTS = 6

Shape = tuple[int, ...]


class Crash(NamedTuple):
    kind: str | None  # None if it is no autograd error
    line: int
    message: str
    origin: int | None  # the line that built the graph node which failed, if that was asked for


@dataclass
class Run:
    crash: Crash | None = None
    reached: set[int] = field(default_factory=set)
    shapes: dict[Position, set[Shape]] = field(default_factory=lambda: defaultdict(set))
    losses: dict[str, list[torch.Tensor]] = field(default_factory=lambda: defaultdict(list))

    def assigned(self, line: int, column: int, value: object) -> None:
        if isinstance(value, torch.Tensor):
            self.shapes[Position(line, column)].add(tuple(value.shape))

    def differentiated(self, name: str, value: object) -> None:
        if isinstance(value, torch.Tensor):
            self.losses[name].append(value.detach().clone())


class _Watch(ast.NodeTransformer):
    """Reports each statement that is reached and each name that is assigned, keeping the line numbers."""

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        self.generic_visit(node)
        if not isinstance(node, ast.stmt):
            return node
        assigned = [
            f"_run.assigned({name.lineno}, {name.col_offset + 1}, {name.id})"
            for name in (ast.walk(node) if isinstance(node, ast.Assign | ast.AugAssign) else ())
            if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)
        ]
        # A loss is read at its backward pass, since a fix may turn a write to it into one more assignment.
        source = ast.unparse(node) if isinstance(node, ast.Assign | ast.Expr) else ""
        losses = re.findall(r"\bloss\d+", source)[:1] if re.search(r"backward|autograd", source) else []
        before = [f"_run.reached.add({node.lineno})", *(f"_run.differentiated({n!r}, {n})" for n in losses)]
        return [*ast.parse("; ".join(before)).body, node, *ast.parse("; ".join(assigned)).body]


def run(text: str, trace_origin: bool = False) -> Run:
    outcome = Run()
    torch.manual_seed(0)
    with (
        warnings.catch_warnings(record=True) as caught,
        torch.autograd.set_detect_anomaly(trace_origin, check_nan=False),
    ):
        warnings.simplefilter("always")
        try:
            exec(compile(_Watch().visit(ast.parse(text)), FILENAME, "exec"), {"_run": outcome})
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            lines = [line for frame, line in frames if frame.f_code.co_filename == FILENAME]
            origins = re.findall(rf'"{FILENAME}", line (\d+)', "".join(str(w.message) for w in caught))
            message = f"{type(error).__name__}: {error}"[:160]
            origin = int(origins[-1]) if origins else None
            outcome.crash = Crash(kind_of(error), lines[-1] if lines else 0, message, origin)
    return outcome


@dataclass
class Verdict:
    crash: Crash | None
    failures: dict[str, str] = field(default_factory=dict)  # the details, by kind of failure
    misses: dict[str, str] = field(default_factory=dict)
    checked: Counter[str] = field(default_factory=Counter)


class Checked:
    """What gradsight says about one text."""

    def __init__(self, root: Path, text: str) -> None:
        self.root, self.text, self.path = root, text, root / "program.py"
        self.analysis = Analysis(Project(root, unsaved={self.path: text}), watched=[self.path])
        self.findings = self.analysis.findings([self.path])

    def predicting(self, crash: Crash) -> list[Finding]:
        kind = KINDS[crash.kind]
        return [
            finding
            for finding in self.findings
            if finding.rule == kind.rule
            and finding.severity != "hint"
            and any(
                span.start.line <= crash.line <= span.end.line
                for span in [finding.span, *(link.span for link in finding.related if kind.by_link)]
            )
        ]

    def moved(self, line: int | None, fix: Fix) -> int | None:
        if line is None:
            return None
        source = self.text.splitlines()[line - 1]
        return LineMap(fix.edits).after(self.path, Position(line, len(source) - len(source.lstrip()) + 1))


def judge(root: Path, text: str) -> Verdict:
    real = run(text)
    verdict = Verdict(real.crash)
    if real.crash and real.crash.kind is None:
        return verdict
    checked = Checked(root, text)
    if problem := checked.analysis.outcome(checked.path).problem:
        verdict.failures["problem: " + problem[:90]] = problem
    _judge_hovers(checked, real, verdict)
    _judge_safe_fixes(checked, real, verdict)
    if real.crash is None:
        for finding in checked.findings:
            if finding.severity == "error" and finding.span.start.line in real.reached:
                verdict.failures[f"false error: {finding.rule}"] = _quoted(finding)
    elif checked.predicting(real.crash):
        _judge_repair(checked, real.crash, verdict)
    else:
        said = [_quoted(finding) for finding in checked.findings if finding.severity != "hint"]
        details = [f"line {real.crash.line}: {real.crash.message}", *said]
        verdict.misses[f"miss: {real.crash.kind}"] = "\n".join(details)
    return verdict


def _quoted(finding: Finding) -> str:
    return f"line {finding.span.start.line}: {finding.severity} {finding.rule}: {finding.message[:160]}"


def shape_fits(stated: str, shape: Shape) -> bool:
    sizes = [size.strip() for size in stated.split(",") if size.strip()]
    pattern = "".join(
        r"(\d+,)*" if size == "…" else f"{size}," if size.isdigit() else r"\d+," for size in sizes
    )
    return re.fullmatch(pattern, "".join(f"{size}," for size in shape)) is not None


def hover_fault(markdown: str, shapes: set[Shape]) -> str | None:
    if stated := re.search(r"shape (`\([^`]*\)`(?: or `\([^`]*\)`)*)", markdown):
        options = re.findall(r"`\(([^`]*)\)`", stated[1])
        if not all(any(shape_fits(option, shape) for option in options) for shape in shapes):
            return "shape"
    # "scalar on one GPU" is no claim about this run.
    claim = re.match(r"\*\*.+?\*\*: (not a scalar|scalar)(?! on )", markdown)
    if claim and any((torch.Size(shape).numel() == 1) != (claim[1] == "scalar") for shape in shapes):
        return claim[1]
    return None


def _judge_hovers(checked: Checked, real: Run, verdict: Verdict) -> None:
    for position, shapes in real.shapes.items():
        if answer := hover(checked.analysis, checked.path, position):
            verdict.checked["hovers"] += 1
            if fault := hover_fault(answer.markdown, shapes):
                said = " / ".join(answer.markdown.split("  \n")[:2])
                verdict.failures[f"wrong hover: {fault}"] = (
                    f"line {position.line}: {sorted(shapes)}, not {said}"
                )


def _judge_safe_fixes(checked: Checked, real: Run, verdict: Verdict) -> None:
    for finding in checked.findings:
        if not any(fix.safe for fix in finding.proposals):
            continue
        for fix in (fix for fix in verified_fixes(checked.analysis, finding) if fix.safe):
            verdict.checked["safe fixes"] += 1
            fixed = apply_edits(checked.text, fix.edits)
            after = run(fixed).losses
            # Either run may stop early, so only the values that both computed are compared.
            for name, values in real.losses.items():
                if not all(_same(old, new) for old, new in zip(values, after[name], strict=False)):
                    details = f"{name} changes after {_edited(checked.text, fixed, fix)}"
                    verdict.failures[f"safe fix changes a loss: {finding.rule}"] = details


def _same(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.shape == new.shape and torch.allclose(old.double(), new.double(), 1e-4, 1e-5, equal_nan=True)


def _edited(text: str, fixed: str, fix: Fix) -> str:
    return f"{fix.title!r}: {[line for line in fixed.splitlines() if line not in text.splitlines()]}"


def _judge_repair(checked: Checked, crash: Crash, verdict: Verdict) -> None:
    """Several findings at one backward are several faults, so each gets its fix before the crash must go."""
    for _ in range(MAX_FAULTS):
        findings = checked.predicting(crash)
        offers = (verified_fixes(checked.analysis, finding) for finding in findings)
        fix = next((fixes[0] for fixes in offers if fixes), None)
        if fix is None:
            verdict.checked["predicted crashes with no fix"] += 1
            return
        verdict.checked["fixes of crashes"] += 1
        fixed = apply_edits(checked.text, fix.edits)
        after, line = run(fixed).crash, checked.moved(crash.line, fix)
        if after is None:
            return
        details = f"{_edited(checked.text, fixed, fix)}\nline {after.line}: {after.message}"
        # What lay beyond the first crash never ran: later lines, later rounds of a loop, and the check
        # that the inputs of `autograd.grad` are in the graph. The fix answers only for what it wrote.
        is_edited = fixed.splitlines()[after.line - 1] not in checked.text.splitlines()
        if after.kind is None and is_edited and "differentiated Tensor" not in after.message:
            verdict.failures[f"fix breaks the program: {findings[0].rule}"] = details
        if (after.kind, after.line) != (crash.kind, line):
            return
        if len(findings) == 1:
            old, new = (run(text, trace_origin=True).crash.origin for text in (checked.text, fixed))
            if checked.moved(old, fix) == new:
                verdict.failures[f"crash remains: {crash.kind}"] = details
            else:
                verdict.checked["fixes that uncover another fault"] += 1
            return
        checked, crash = Checked(checked.root, fixed), after


def _smaller(text: str) -> Iterator[str]:
    """The text less one statement, or with a block in place of the statement that holds it."""
    lines = text.splitlines(keepends=True)
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.stmt)]
    for node in sorted(nodes, key=lambda node: -node.lineno):
        if not isinstance(node, ast.Import):
            head, tail = lines[: node.lineno - 1], lines[node.end_lineno :]
            yield "".join(head + tail)
            if isinstance(node, ast.If | ast.For | ast.With):
                yield "".join(
                    head + [line[4:] for line in lines[node.lineno : node.body[-1].end_lineno]] + tail
                )


def shrink(root: Path, text: str, label: str) -> tuple[str, str]:
    """A shorter program that goes wrong in the same way, and the details of how."""

    def details(candidate: str) -> str | None:
        verdict = judge(root, candidate)
        return (verdict.failures | verdict.misses).get(label)

    while smaller := next(filter(details, _smaller(text)), None):
        text = smaller
    return text, details(text) or "it did not happen again"


@dataclass
class Tally:
    root: Path
    outcomes: Counter[str] = field(default_factory=Counter)
    crashes: Counter[str] = field(default_factory=Counter)
    checked: Counter[str] = field(default_factory=Counter)
    failures: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # programs, by kind
    misses: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, text: str) -> None:
        verdict = judge(self.root, text)
        crash = verdict.crash
        self.outcomes["ran" if crash is None else "raised" if crash.kind else "discarded"] += 1
        if crash and crash.kind:
            self.crashes[crash.kind] += 1
        self.checked += verdict.checked
        for label in verdict.failures:
            self.failures[label].append(text)
        for label in verdict.misses:
            self.misses[label].append(text)

    @property
    def recall(self) -> float:
        return 1 - sum(map(len, self.misses.values())) / max(self.crashes.total(), 1)

    def summary(self) -> str:
        outcomes = ", ".join(f"{self.outcomes[name]} {name}" for name in ("ran", "raised", "discarded"))
        lines = [f"{self.outcomes.total()} programs: {outcomes}", f"recall: {self.recall:.1%}"]
        for kind, count in self.crashes.most_common():
            lines.append(f"  {kind}: {count - len(self.misses.get(f'miss: {kind}', []))} of {count}")
        lines.append(
            "checked: " + ", ".join(f"{count} {name}" for name, count in sorted(self.checked.items()))
        )
        lines.append(f"failures: {sum(map(len, self.failures.values()))}")
        lines += [f"  {label}: {len(texts)}" for label, texts in sorted(self.failures.items())]
        return "\n".join(lines)

    def examples(self, groups: dict[str, list[str]], most: int = 1) -> str:
        parts = []
        skipped = HEADER.count("\n")
        for label, texts in sorted(groups.items()):
            for original in sorted(texts, key=len)[:most]:
                text, details = shrink(self.root, original, label)
                numbered = [f"{number:3} {line}" for number, line in enumerate(text.splitlines(), 1)]
                parts.append("\n".join([f"--- {label}", *numbered[skipped:], details]))
        return "\n".join(parts)


def survey(root: Path, count: int, seed: int = 0) -> Tally:
    torch.set_num_threads(1)
    texts: list[str] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs())
    def collect(text: str) -> None:
        texts.append(text)

    # Judged outside Hypothesis, which objects when the analyser raises the recursion limit.
    collect()
    tally = Tally(root)
    for text in texts:
        tally.add(text)
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare gradsight with torch on random programs.")
    parser.add_argument("--programs", type=int, default=2_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--examples", type=int, default=1, help="how many to show of each failure and miss")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tally = survey(Path(folder).resolve(), options.programs, options.seed)
        print(tally.summary(), flush=True)
        print(tally.examples(tally.failures | tally.misses, options.examples))
    return int(bool(tally.failures) or tally.recall < MIN_RECALL)


if __name__ == "__main__":
    sys.exit(main())
