"""Real Neovim, set up with the very lines of docs/editors.md."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from programs import BUGS, GAN, HIDDEN, HIDDEN_DATA, PATH_WITH_TORCH, PER_SAMPLE, RESIDUAL, write_files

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
    write_files(tmp_path, {"train.py": HIDDEN, **HIDDEN_DATA})
    seen = play("probe")
    assert "failed" in seen["from_lens"]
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
    assert play("cancel", "running") == {"state": "idle"}


def test_on_save_mode(play, tmp_path):
    write_files(tmp_path, {"train.py": PER_SAMPLE.program})
    seen = play("on_save", "%s/none/mean/", CONFIG.replace("onType", "onSave"))
    assert "reduction: `mean`" in seen["hover"]
    assert seen["before_saving"] == 1
