"""Advice names flags in a terminal, and in an editor the settings that it has."""

import json
from pathlib import Path

import pytest

from gradsight.probe.causes import why_inconclusive
from gradsight.probe.report import Error, Report
from gradsight.probe.request import Request
from gradsight.project.files import Project

MANIFEST = json.loads((Path(__file__).parents[2] / "vscode-client" / "package.json").read_text("utf-8"))


@pytest.mark.parametrize(
    ("ending", "error", "flag", "setting"),
    [
        ("timeout", None, "--timeout", "probe.timeout"),
        ("finished", None, "--call", "probe.args"),
        ("unprepared", Error(["NoTorch"], "No module named 'torch'"), "--python", "interpreter"),
        ("unprepared", Error(["NoDevice"], "There is no cuda device."), "--device", "probe.device"),
        ("crashed", Error(["SystemExit"], "2"), "`--`", "probe.args"),
        ("crashed", Error(["ImportError"], "No module named 'timm'"), "--python", "interpreter"),
        ("crashed", Error(["SyntaxError"], "invalid syntax"), "--python", "interpreter"),
        ("crashed", Error(["FileNotFoundError"], "a.pt"), "--call", "probe.args"),
        ("crashed", Error(["RuntimeError"], "device-side assert"), "--device cpu", "probe.device"),
    ],
)
def test_each_front_end_has_its_own_words(tmp_path, ending, error, flag, setting):
    def advice(is_from_editor):
        report = Report(Request(Path("python"), tmp_path, is_from_editor=is_from_editor))
        report.ending, report.error, report.device = ending, error, "cpu"
        return why_inconclusive(report, Project(tmp_path))

    assert flag in advice(False).text and "gradsight." + setting not in advice(False).text
    text, named = advice(True)
    assert named == setting and f"gradsight.{setting}" in text and "--" not in text
    assert f"gradsight.{setting}" in MANIFEST["contributes"]["configuration"]["properties"]
