"""The packaged extension in real VS Code."""

import json

import pytest
from playwright.sync_api import expect

from programs import BUGS, HIDDEN, HIDDEN_DATA, PER_SAMPLE, RESIDUAL, write_files
from vscode import wait_until

BLOCK = """\
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x):
        return torch.relu(self.layer(x))
"""
SET_UP, LOOP = PER_SAMPLE.program.split("history = []\n")


def notebook(*sources):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [{**cell, "source": source} for source in sources]
    metadata = {"language_info": {"name": "python"}}
    return json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4})


FILES = {
    f"{PER_SAMPLE.rule}.py": PER_SAMPLE.program,
    f"{RESIDUAL.rule}.py": RESIDUAL.program,
    "broken.py": PER_SAMPLE.program,
    "sound.py": PER_SAMPLE.mended,
    "hidden.py": HIDDEN,
    **HIDDEN_DATA,
    "block.py": BLOCK,
    "train.ipynb": notebook("%matplotlib inline\n" + SET_UP + "history = []", LOOP),
    ".vscode/settings.json": "{}",
}


@pytest.fixture(scope="class")
def shared_window(code_server, browser, tmp_path_factory):
    with code_server.window(browser, write_files(tmp_path_factory.mktemp("project"), FILES)) as window:
        yield window


@pytest.fixture
def window(shared_window):
    yield shared_window
    shared_window.describe()
    shared_window.configure({})
    shared_window.tidy()


class TestInATrustedFolder:
    @BUGS
    def test_the_squiggle_the_hover_and_a_fix_that_trains(self, window, bug):
        script = window.workspace / f"{bug.rule}.py"
        bug.assert_crashes(script)
        window.open(script.name)
        expect(window.squiggles).to_have_count(1)

        window.go_to(bug.program, bug.hovered)
        window.hover(bug.said)
        window.go_to(bug.program, bug.wrong)
        expect(window.hover(bug.error)).to_contain_text(f"gradsight({bug.rule})")

        window.apply_preferred_fix(bug.fix)
        expect(window.squiggles).to_have_count(0)
        window.save()
        bug.assert_trains(script)

    def test_a_restart_shows_each_finding_once(self, window):
        window.open("broken.py")
        expect(window.squiggles).to_have_count(1)
        starts = window.log().count("Starting the server")
        window.command("gradsight: Restart the Server")
        wait_until(lambda: window.log().count("Starting the server") > starts, "a new server")
        expect(window.status).to_have_text("gradsight")
        window.go_to(PER_SAMPLE.program, PER_SAMPLE.wrong)
        assert window.hover(PER_SAMPLE.error).inner_text().count(f"gradsight({PER_SAMPLE.rule})") == 1
