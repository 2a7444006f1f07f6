"""Real Neovim, set up with the very lines of docs/editors.md."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from programs import BUGS, PATH_WITH_TORCH, write_files

HERE = Path(__file__).parent
DOCS = (HERE.parents[1] / "docs" / "editors.md").read_text(encoding="utf-8")
(CONFIG,) = re.findall(r"```lua\n(.*?)```", DOCS, re.S)


@pytest.fixture
def play(nvim, tmp_path):
    """Plays a scenario of neovim_session.lua on train.py, and returns what was seen."""

    def play(scenario, argument="", config=CONFIG):
        write_files(tmp_path, {"init.lua": config, "pyproject.toml": ""})
        state = tmp_path / ".xdg"
        env = {
            **os.environ,
            **{f"XDG_{kind}_HOME": str(state / kind) for kind in ("CONFIG", "DATA", "STATE", "CACHE")},
            "PATH": PATH_WITH_TORCH,
        }
        session = [HERE / "neovim_session.lua", "init.lua", "train.py", scenario, argument, "seen.json"]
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
