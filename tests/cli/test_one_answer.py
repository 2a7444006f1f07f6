"""Findings do not depend on what else is named, and no cut-off or crash elsewhere reads as clean."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from command_samples import write

from gradsight.engine import batch
from gradsight.engine.coverage import Cause, Coverage, Shortfall, Stop
from gradsight.syntax.text import Position, Span
from harness import PRELUDE
from shared_code import FILES


def test_each_file_alone_has_the_findings_that_it_has_in_the_project(findings):
    together = findings(FILES, "--no-cache")
    assert [found["path"] for found in together] == ["lib/engine.py", "lib/util.py"]
    for name in (name for name in FILES if name.endswith(".py")):
        assert findings({}, name, "--no-cache") == [found for found in together if found["path"] == name]


def test_a_script_is_told_of_its_crash_in_an_imported_file(check):
    status, out, err = check(FILES, "scripts/use.py")
    assert (status, out) == (1, "1 file, 1 failing in imported code.\n")
    assert err.startswith(
        "gradsight: scripts/use.py:4:1: this will fail because of lib/util.py:2:5 [inplace-"
    )
    assert "file=scripts/use.py,line=4::" in check({}, "scripts/use.py", "--output-format", "github")[1]
    assert check({}, "scripts/use.py", "lib/util.py")[2] == ""  # the finding itself is printed
    assert check({}, "scripts/prepare.py") == (0, "No findings in 1 file.\n", "")


def test_without_a_backward_of_its_own_it_is_told_at_its_call(check):
    files = {
        "losses.py": PRELUDE + "def fit():\n    model(x).backward()\n",
        "main.py": "import losses\n\ndef main():\n    losses.fit()\n\nmain()\n",
    }
    cold, warm = check(files, "main.py"), check({}, "main.py")
    assert cold == warm and cold[2].startswith(
        "gradsight: main.py:4:5: this will fail because of losses.py:8:5"
    )


@pytest.mark.parametrize(
    "change",
    [
        {"lib/util.py": FILES["lib/util.py"].replace("*= 2", "*= 2  # gradsight: ignore")},
        {"pyproject.toml": "[tool.gradsight]\nexclude = ['lib']\n"},
        {"pyproject.toml": "[tool.gradsight.severity]\ninplace-modifies-saved = 'hint'\n"},
    ],
)
def test_that_line_goes_with_its_finding(check, change):
    assert check({**FILES, **change}, "scripts/use.py") == (0, "No findings in 1 file.\n", "")


def test_a_write_that_another_script_relies_on_stays(check, findings, tmp_path):
    (found,) = findings(FILES, "lib/util.py")
    assert {edit["path"] for fix in found["fixes"] for edit in fix["edits"]} == {"scripts/use.py"}
    check({}, "--fix")
    printed = subprocess.check_output([sys.executable, "-m", "scripts.prepare"], cwd=tmp_path, text=True)
    assert printed == "tensor([2., 2., 2.])\n"
    assert findings({}, "lib/util.py") == []
    (tmp_path / "scripts/prepare.py").unlink()
    (fix,) = findings({"scripts/use.py": FILES["scripts/use.py"]}, "lib/util.py")[0]["fixes"]
    assert (fix["applicability"], fix["edits"][0]["path"]) == ("safe", "lib/util.py")


@pytest.fixture
def cut_off(monkeypatch):
    """The analysis of cut.py gives up at its lines 2 and 3."""

    def analyse(analysis, path, analyse=batch._analyse):
        if path.name != "cut.py":
            return analyse(analysis, path)
        spans = [Span(path, Position(line, 1), Position(line, 2)) for line in (2, 3)]
        shortfalls = [Shortfall(Cause.CUTOFF, f"not checked at line {s.start.line}: deep", s) for s in spans]
        return batch.FileResult([], shortfalls, Coverage(stops=tuple(Stop(span, "deep") for span in spans)))

    monkeypatch.setattr(batch, "_analyse", analyse)
    return {
        "cut.py": "import torch\nfrom lib import scale\nscale(torch.ones(1))\n",
        "lib.py": FILES["lib/util.py"],
    }


@pytest.mark.parametrize("form", ["full", "concise", "json", "github", "sarif"])
def test_each_cut_off_is_told_in_every_format(check, cut_off, form):
    status, out, err = check(cut_off, "cut.py", "--output-format", form)
    assert status == 1 and "No findings" not in out
    assert err.splitlines() == [f"gradsight: cut.py: not checked at line {line}: deep" for line in (2, 3)]
    if form == "github":
        assert [line.split("::")[1][-6:] for line in out.splitlines()] == ["line=2", "line=3"]
    elif form == "sarif":
        told = json.loads(out)["runs"][0]["invocations"][0]["toolExecutionNotifications"]
        assert [each["locations"][0]["physicalLocation"]["region"]["startLine"] for each in told] == [2, 3]
        assert {each["level"] for each in told} == {"warning"}
    elif form != "json":
        assert out == "1 file, 1 not checked in full.\n"


def test_a_cut_off_in_a_caller_is_mentioned(check, cut_off):
    status, out, err = check(cut_off, "lib.py")
    assert (status, out) == (0, "1 file, 1 calling file not checked in full.\n")
    assert err.startswith("gradsight: cut.py, which can run the checked code: not checked at line 2")


def test_statistics_list_the_cut_offs(check, cut_off):
    err = check(cut_off, "--statistics", "--no-cache")[2]
    assert "Cut off: 2 places\n  cut.py:2:1: deep\n  cut.py:3:1: deep\nCache: not used\n" in err


@pytest.mark.parametrize("padding", [0, 16])
def test_statistics_tell_what_the_cache_saved_and_what_jedi_answered(check, tmp_path, padding, monkeypatch):
    monkeypatch.setattr(batch, "cores", lambda: 2)
    site = Path(".venv/lib/python3.11/site-packages")
    files = {
        "train.py": PRELUDE + "from extras import score\nscore(model(x), y).backward()\n",
        f"{site}/extras.py": PRELUDE + "def score(a, b): return F.cross_entropy(a, b, reduction='none')\n",
    }
    write(tmp_path, {f"pad{number}.py": "" for number in range(padding)})
    status, out, cold = check(files, "--statistics")
    count = 1 + padding
    assert cold.startswith(f"Analysed: {count} file") and f"saved 0 of {count} analys" in cold
    assert f"jedi: answered 1 of 1 question\n  extras.score: score in {site}/extras.py\n" in cold
    *same, warm = check({}, "--statistics")
    assert same == [status, out] == list(check({})[:2])
    assert f"saved {count} of {count} analys" in warm and "), 0 of" not in warm
    assert [line for line in warm.splitlines() if not line.startswith("Cache")] == [
        line for line in cold.splitlines() if not line.startswith("Cache")
    ]


def test_a_fault_in_the_search_for_roots_leaves_a_file_its_own_findings(check, monkeypatch, swallowed_faults):
    monkeypatch.setattr("gradsight.engine.batch.roots_of_each", lambda project, paths: 1 / 0)
    files = {"a.py": PRELUDE + "model(x).tolist().backward()\n", "b.py": "import a\n"}
    status, out, err = check(files, "a.py", "--output-format", "concise")
    assert status == 1 and out.endswith("1 error in 1 file, 1 not checked in full.\n")
    assert "internal error in gradsight (ZeroDivisionError" in err


def test_a_caller_that_trains_a_layer_safely_refutes_its_presumed_fault(findings):
    layer = "class Layer(nn.Linear):\n    def forward(self, x):\n        h = super().forward(x).sigmoid()\n"
    files = {"layer.py": PRELUDE + layer + "        h += 1\n        return h\n"}
    assert [found["rule"] for found in findings(files, "layer.py")] == ["inplace-modifies-saved"]
    main = "from layer import *\nwith torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):\n"
    files = {"main.py": main + "    Layer(4, 4)(x).sum().backward()\n"}
    assert findings(files, "layer.py") == findings({}) == []
