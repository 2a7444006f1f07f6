"""Real Neovim, set up with the very lines of docs/editors.md."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gradsight.rules.catalog import RULES
from programs import (
    BUGS,
    GAN,
    HIDDEN,
    HIDDEN_DATA,
    NEEDS_ARGUMENTS,
    PACKAGE,
    PASTED_ERRORS,
    PATH_WITH_TORCH,
    PER_SAMPLE,
    RESIDUAL,
    UNEXPLAINED,
    USES_PACKAGE,
    write_files,
)

HERE = Path(__file__).parent
DOCS = (HERE.parents[1] / "docs" / "editors.md").read_text(encoding="utf-8")
(CONFIG,) = re.findall(r"```lua\n(.*?)```", DOCS, re.S)


@pytest.fixture
def play(nvim, tmp_path):
    """Plays a scenario of neovim_session.lua on train.py, and returns what was seen."""

    def play(scenario, argument="", config=CONFIG, script="neovim_session.lua"):
        write_files(tmp_path, {"init.lua": config, "pyproject.toml": ""})
        state = tmp_path / ".xdg"
        env = {
            **os.environ,
            **{f"XDG_{kind}_HOME": str(state / kind) for kind in ("CONFIG", "DATA", "STATE", "CACHE")},
            "PATH": PATH_WITH_TORCH,
        }
        session = [HERE / script, "init.lua", "train.py", scenario, argument, "seen.json"]
        done = subprocess.run(
            [nvim, "--clean", "--headless", "-n", "-l", *session],
            cwd=tmp_path,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=400,
        )
        logs = b"".join(log.read_bytes() for log in state.rglob("lsp.log"))
        assert done.returncode == 0, (done.stderr + logs).decode(errors="replace")
        return json.loads((tmp_path / "seen.json").read_text(encoding="utf-8"))

    return play


@BUGS
def test_the_diagnostic_the_hover_and_a_fix_that_trains(play, tmp_path, bug):
    script = write_files(tmp_path, {"train.py": bug.program}) / "train.py"
    bug.assert_crashes(script)
    seen = play("fix", bug.hovered)
    assert seen["code"] == bug.rule
    assert seen["underlined"] == [bug.wrong]
    assert bug.said in seen["hover"]
    bug.assert_trains(script)


def test_the_lens_probes_and_the_command_passes_the_unsaved_fix(play, tmp_path):
    write_files(tmp_path, {"train.py": HIDDEN, "other.py": "import os\n", **HIDDEN_DATA})
    seen = play("probe")
    assert "the probe of train.py found a fault" in seen["from_lens"]
    assert seen["status"] == "probe failed (train.py)"
    assert (seen["button"], seen["line"].strip()) == ("Go to train.py:13", PER_SAMPLE.wrong)
    assert seen["code"] == PER_SAMPLE.rule
    assert "Observed" in seen["finding"]
    assert "Observed" in seen["hover"]
    assert "passed" in seen["from_command"]
    assert (tmp_path / "train.py").read_text() == HIDDEN


@pytest.mark.thorough
def test_an_action_tries_the_fixes(play, tmp_path):
    write_files(tmp_path, {"train.py": RESIDUAL.program})
    seen = play("try_fixes", "Try the fixes with PyTorch")
    assert "its gradients are those of the maths as written" in seen["message"]
    assert seen["first"].endswith("[PyTorch: runs, same gradients]")


def test_the_flow_is_a_tree_that_follows_edits_and_leads_to_the_line(play, tmp_path):
    write_files(tmp_path, {"train.py": GAN})
    seen = play("flow", "%s/fake.detach()/fake/")
    assert "cut by .detach()" in seen["from_lens"]
    assert "cut by" not in seen["edited"]
    assert seen["from_command"] == seen["edited"]
    assert "real_loss = " in seen["line"]


def test_the_command_probes_a_call(play, tmp_path):
    write_files(tmp_path, {"train.py": "import torch\n"})
    assert "passed" in play("call", "torch.nn.Linear(4, 3)(torch.randn(2, 4))")["message"]


def test_the_command_cancels_with_a_bang(play, tmp_path):
    write_files(tmp_path, {"train.py": "import time\ntime.sleep(600)\n" + PER_SAMPLE.program})
    assert play("cancel", "probe running (train.py)") == {"status": ""}


def test_a_probe_that_needs_a_setting_asks_for_its_value(play, tmp_path):
    write_files(tmp_path, {"train.py": NEEDS_ARGUMENTS})
    seen = play("settings", json.dumps([sys.executable, "--reduction mean"]))
    no_python, no_arguments, last = seen["messages"]
    assert "the setting gradsight.interpreter" in no_python
    assert "the setting gradsight.probe.args" in no_arguments
    assert "the probe of train.py passed" in last


def test_findings_follow_a_moved_package_and_hover_links_to_its_fault(play, tmp_path, tmp_path_factory):
    write_files(tmp_path, {"train.py": USES_PACKAGE})
    seen = play("package", str(write_files(tmp_path_factory.mktemp("nets"), PACKAGE)))
    assert f"The fault is in [model.py:10]({(tmp_path / 'nets/model.py').as_uri()}#L10)" in seen["hover"]
    assert "(model.py:9)" in seen["finding"]


def test_errors_lead_to_their_pages_and_rule_names_complete(play, tmp_path):
    write_files(tmp_path, {"train.py": PER_SAMPLE.program})
    seen = play("rules", json.dumps([*PASTED_ERRORS, UNEXPLAINED]))
    assert "no rule explains" in seen["pages"].pop(UNEXPLAINED)
    assert seen["pages"] == {error: f"# {rule}" for error, rule in PASTED_ERRORS.items()}
    assert seen["names"] == list(RULES)


def test_on_save_mode_follows_the_disk(play, tmp_path):
    write_files(tmp_path, {"train.py": PER_SAMPLE.program})
    seen = play("on_save", "%s/none/mean/", CONFIG.replace("onType", "onSave"))
    assert "reduction: `mean`" in seen["hover"]
    assert seen["before_saving"] == 1
    assert seen["reloaded"] == PER_SAMPLE.rule
