"""A verdict says what it covered, and --until makes it cover a backward."""

import json
from dataclasses import replace

import pytest
from probing import PYTHON, STEP, Probed, forked_run, probe

from gradsight.cli import probe as cli
from gradsight.cli.main import main
from gradsight.probe.entry import statement_at
from gradsight.project.files import Project
from harness import IMPORTS, PRELUDE

PHASES = """
    for step in range(20):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    head = nn.Linear(4, 3)
    tuner = torch.optim.SGD(head.parameters(), lr=0.1)
    for step in range(50):
        tuner.zero_grad()
        tuning = F.cross_entropy(head(x), y)
        tuning.backward(
        )
        tuner.step()
"""
# The part of Lightning that matters here: it scales what the hook returns, and runs the backward itself.
LIGHTNING = """
import torch
class LightningModule(torch.nn.Module):
    pass
class Trainer:
    def fit(self, module, batches):
        optimizer = module.configure_optimizers()
        for index, batch in enumerate(batches):
            optimizer.zero_grad()
            (module.training_step(batch, index) / 1).backward()
            optimizer.step()
"""
MODULE = """
    import sys
    sys.path.append("site-packages")
    import lightning
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
        def training_step(self, batch, index):
            with torch.enable_grad():
                loss = self.layer(batch).square().mean()
                if index < 5:
                    return loss
                return (loss)
    lightning.Trainer().fit(Model(), [torch.randn(8, 4) for _ in range(9)])
"""
ENGINE = """
    import torch
    def fit(model, criterion, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            loss = criterion(model(torch.ones(8, 4)), torch.ones(8, 3))
            loss.backward()
            optimizer.step()
    if __name__ == "__main__":
        net = torch.nn.Linear(4, 3)
        fit(net, torch.nn.MSELoss(reduction="none"), torch.optim.SGD(net.parameters(), lr=0.1))
"""


def line_of(path, code):
    return next(number for number, line in enumerate(path.read_text().split("\n"), 1) if code in line)


def until(folder, code):
    def run(request):
        path = folder / "train.py"
        return forked_run(replace(request, until=statement_at(Project(folder), path, line_of(path, code))))

    return run


def calls(probed):
    return [(probed.line(span), status) for span, status in probed.result.coverage.calls]


@pytest.fixture
def run_probe(workspace, monkeypatch, capsys):
    monkeypatch.chdir(workspace.root)
    monkeypatch.setattr(cli.Prober, "run", lambda _, request, **__: forked_run(request))

    def run(*arguments):
        try:
            status = main(["probe", "--python", str(PYTHON), "--device", "cpu", *arguments])
        except SystemExit as error:
            status = error.code
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if "json" in arguments else " ".join("".join(printed).split())

    return run


def test_a_verdict_names_what_ran_and_until_runs_on(workspace, run_probe):
    path = workspace.write("jobs/train.py", PHASES, PRELUDE)
    first, second = line_of(path, "y).backward"), line_of(path, "tuning.backward")
    status, text = run_probe("jobs/train.py")
    assert status == 0
    assert (
        f"Script: jobs/train.py. Backward calls that ran: jobs/train.py:{first}. "
        f"Backward calls that did not run: jobs/train.py:{second}."
    ) in text
    status, told = run_probe(
        "jobs/train.py", f"--until=jobs/train.py:{second + 1}", "--output-format", "json"
    )
    assert (status, told["script"], told["optimizer_steps"]) == (0, "jobs/train.py", 22)
    assert [(each["line"], each["status"]) for each in told["backwards"]] == [(first, "ran"), (second, "ran")]


def test_until_finds_a_fault_of_a_later_phase(tmp_path):
    code = PHASES.replace("F.cross_entropy(head(x), y)", "eval('head(x)')")
    probed = probe(tmp_path, code, run=until(tmp_path, "tuning.backward"))
    assert (probed.verdict, probed.summary) == ("failed", [("non-scalar-backward", "tuning.backward(")])
    assert [status for _, status in calls(probed)] == ["ran", "raised"]


def test_a_backward_that_raised_is_not_told_as_none_having_run(workspace, run_probe):
    workspace.write("train.py", "import torch\ntorch.ones(3, requires_grad=True).backward()\n", "")
    status, text = run_probe("train.py")
    assert status == 1 and "Script: train.py. Backward calls that raised: train.py:2." in text


def test_a_backward_that_is_not_reached_is_inconclusive(tmp_path):
    code = PHASES.replace("range(50)", "range(len(__name__) // 99)")
    probed = probe(tmp_path, code, run=until(tmp_path, "tuning.backward"))
    assert probed.verdict == "inconclusive" and "No backward ran at train.py:" in probed.reason


@pytest.mark.thorough
def test_until_waits_for_the_step_of_a_long_accumulation(tmp_path):
    code = """
        for step in range(1, 1000):
            (F.cross_entropy(model(x), y) / 100).backward()
            if step % 100 == 0:
                optimizer.step()
                optimizer.zero_grad()
    """
    probed = probe(tmp_path, code, run=until(tmp_path, "backward"))
    probed.assert_passes()
    assert (probed.report.steps, probed.result.notes) == (2, [])


@pytest.mark.thorough
def test_until_tells_the_callers_of_one_helper_apart(tmp_path):
    code = """
        def update(loss):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        for step in range(99):
            update(model(x).square().mean())
            if step == 30:
                update(model(x).abs().mean())
    """
    assert [status for _, status in calls(probe(tmp_path, code))] == ["ran", "ran", "not run"]
    probed = probe(tmp_path, code, run=until(tmp_path, "abs()"))
    assert (probed.verdict, probed.report.steps) == ("passed", 32)


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("train.py", "FILE:LINE"),
        ("train.py:0", "FILE:LINE"),
        ("gone.py:1", "no such"),
    ],
)
def test_a_wrong_place_is_refused(place, words, workspace, run_probe):
    workspace.write("train.py", STEP, PRELUDE)
    status, text = run_probe("train.py", "--until", place)
    assert status == 2 and words in text


@pytest.mark.thorough
def test_until_takes_a_cell_and_a_line(workspace, run_probe):
    loop = "for _ in range(5):\n  optimizer.zero_grad()\n  model(x).mean().backward()\n  optimizer.step()"
    cells = [{"cell_type": "code", "source": source} for source in (PRELUDE, loop, loop)]
    (workspace.root / "a.ipynb").write_text(json.dumps({"nbformat": 4, "cells": cells}))
    status, told = run_probe("a.ipynb", "--until", "a.ipynb:cell 3:3", "--output-format", "json")
    assert (status, told["optimizer_steps"]) == (0, 6)
    assert [(each["cell"], each["line"], each["status"]) for each in told["backwards"]][1] == (3, 3, "ran")
    assert [run_probe("a.ipynb", "--until", place)[0] for place in ("a.ipynb:3", "a.ipynb:2:7")] == [2, 2]


@pytest.mark.thorough
def test_a_trial_runs_to_the_line_that_its_fix_has_moved(workspace, run_probe):
    code = PHASES.replace("tuner.zero_grad()", "pass").replace("(\n        )", "()")
    path = workspace.write("train.py", code, PRELUDE)
    place = f"train.py:{line_of(path, 'tuning.backward')}"
    _, told = run_probe("train.py", "--until", place, "--try-fixes", "--output-format", "json")
    (finding,) = told["findings"]
    assert finding["fixes"][0]["trial"]["gradients"] == "differ"


def test_a_frameworks_backward_belongs_to_the_return_that_gave_the_loss(workspace):
    workspace.write("site-packages/lightning.py", LIGHTNING)
    path = workspace.write("train.py", MODULE, IMPORTS)
    assert calls(Probed(path)) == [("return loss", "ran"), ("return (loss)", "not run")]
    probed = Probed(path, until(workspace.root, "return (loss)"))
    assert (probed.verdict, probed.report.steps) == ("passed", 6)


@pytest.mark.parametrize("function", ["square", "__getattribute__('squarE'.lower())"])
def test_a_shape_does_not_come_from_the_call_that_starts_the_training(function, workspace):
    workspace.write("site-packages/lightning.py", LIGHTNING)
    path = workspace.write("train.py", MODULE.replace("square().mean()", f"{function}()"), IMPORTS)
    probed = Probed(path)
    (finding,) = probed.findings
    causes = [finding.span, *(place.span for place in finding.related if place.role.name == "CAUSE")]
    lines = {probed.line(span) for span in causes}
    assert f"loss = self.layer(batch).{function}()" in lines and not any(".fit(" in line for line in lines)


def test_a_finding_of_another_script_is_not_called_not_reproduced(workspace):
    workspace.write("engine.py", ENGINE)
    path = workspace.write(
        "train.py", "from engine import fit\nfit(model, nn.MSELoss(), optimizer)\n", PRELUDE
    )
    probed = Probed(path)
    probed.assert_passes()
    assert probed.result.static == [] and calls(probed) == [("loss.backward()", "ran")]


def test_any_other_crash_is_marked_at_the_users_last_line(tmp_path):
    code = "import json\ndef options():\n    return json.loads('{')\noptions()\n" + STEP
    probed = probe(tmp_path, code)
    assert (probed.verdict, probed.summary) == (
        "inconclusive",
        [("uncaught-error", "return json.loads('{')")],
    )
    (finding,) = probed.findings
    assert "JSONDecodeError" in finding.message and "Expecting property name" in finding.message
    assert [probed.line(place.span) for place in finding.related] == ["options()"]
    assert probe(tmp_path, "open('data/train.csv')").summary == []
