"""The programs of fixtures/cases: each bug is found, each fix runs, and correct code gets nothing."""

import re
import shutil
from pathlib import Path

import pytest

from gradsight.engine.analysis import Analysis
from gradsight.engine.verification import verified_fixes
from gradsight.project.discovery import python_files
from gradsight.project.files import Project
from gradsight.syntax.text import apply_edits
from real_run import run_folder

CASES = Path(__file__).parents[2] / "fixtures" / "cases"
BAD, OK = (sorted(CASES.glob(f"*/*_{kind}*")) for kind in ("bad", "ok"))


def name_of(case):
    return f"{case.parent.name}/{case.stem}"


def lay_out(case, folder):
    if case.is_dir():
        shutil.copytree(case, folder)
    else:
        folder.mkdir()
        shutil.copy(case, folder / "main.py")
    return dict(
        re.findall(r"^# (raises|silent|replicas|library): (.+)$", (folder / "main.py").read_text(), re.M)
    )


def analyse(folder, headers):
    """A library's main.py is hidden from the analysis."""
    hidden = {folder / "main.py": ""} if "library" in headers else {}
    analysis, files = Analysis(Project(folder, hidden)), list(python_files(folder))
    findings = analysis.findings(files)
    assert [analysis.outcome(path).problem for path in files] == [""] * len(files)
    return analysis, findings


def at_marked_lines(analysis, findings, rule):
    def is_marked(span):
        lines = analysis.project.file(span.path).lines[span.start.line - 1 : span.end.line]
        return any(line.endswith(f"# expect: {rule}") for line in lines)

    return [finding for finding in findings if finding.rule == rule and is_marked(finding.span)]


def first_edits(analysis, findings):
    offers = [verified_fixes(analysis, finding) for finding in findings]
    return list(dict.fromkeys(edit for fixes in offers if fixes for edit in fixes[0].edits))


@pytest.mark.parametrize("case", OK, ids=name_of)
def test_correct_program_gets_no_finding(case, tmp_path):
    folder = tmp_path / "program"
    _, findings = analyse(folder, lay_out(case, folder))
    assert [(finding.rule, finding.span.start.line) for finding in findings] == []


@pytest.mark.parametrize("case", BAD, ids=name_of)
def test_bug_is_found_and_its_fix_runs(case, tmp_path):
    folder = tmp_path / "program"
    headers = lay_out(case, folder)
    replicas = int(headers.get("replicas", 1))
    analysis, findings = analyse(folder, headers)
    hits = at_marked_lines(analysis, findings, case.parent.name)
    assert hits
    before = run_folder(folder, replicas)
    assert headers.get("raises", "") in before.error
    assert bool(before.error) == ("raises" in headers)
    assert before.error or all(finding.severity != "error" for finding in findings)

    edits = first_edits(analysis, hits)
    for path in {edit.span.path for edit in edits}:
        path.write_text(apply_edits(path.read_text(), [edit for edit in edits if edit.span.path == path]))
    if not edits:
        return
    after = run_folder(folder, replicas)
    assert after.error == ""
    if case.parent.name.startswith("inplace") and before.losses:
        lay_out(case.with_name(case.name.replace("_bad", "_ok")), tmp_path / "twin")
        wanted = run_folder(tmp_path / "twin", replicas)
        if before.losses[0] == pytest.approx(wanted.losses[0], rel=1e-4):
            assert after.losses[0] == pytest.approx(wanted.losses[0], rel=1e-4)
            assert after.gradient_norms[0] == pytest.approx(wanted.gradient_norms[0], rel=1e-4)


def test_four_in_five_bugs_have_a_fix(tmp_path):
    fixable = 0
    for number, case in enumerate(BAD):
        folder = tmp_path / str(number)
        analysis, findings = analyse(folder, lay_out(case, folder))
        fixable += bool(first_edits(analysis, at_marked_lines(analysis, findings, case.parent.name)))
    assert fixable >= 0.8 * len(BAD)
