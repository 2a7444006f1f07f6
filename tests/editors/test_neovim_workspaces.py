"""Real Neovim with several projects, a buffer without a name, and a server that dies."""

from functools import partial

import pytest

import test_neovim
from programs import write_files
from split_program import REDUCED, SCRIPT, UNREDUCED

pytestmark = pytest.mark.thorough
play = test_neovim.play

FILES = {
    "train.py": SCRIPT,
    "losses.py": UNREDUCED,
    "other/pyproject.toml": "",
    "other/train.py": SCRIPT,
    "other/src/losses.py": REDUCED,
}


@pytest.fixture
def play_in_projects(play, tmp_path):
    write_files(tmp_path, FILES)
    return partial(play, script="neovim_workspaces.lua")


def test_each_project_has_its_own_modules(play_in_projects):
    seen = play_in_projects("projects", "other/train.py")
    assert seen == {"train.py": "(8,) · none", "other/train.py": "scalar · mean", "findings": 1}


def test_a_folder_that_is_added_to_a_server_is_a_project_of_its_own(play_in_projects):
    seen = play_in_projects("added_folder", "other/train.py")
    assert seen == {"hint": "scalar · mean", "is_same_server": True}


def test_a_buffer_without_a_name_gets_advice_that_brings_its_findings(play_in_projects):
    seen = play_in_projects("unnamed", "named.py")
    assert ":write NAME.py, then :edit" in seen["advice"]
    assert seen["findings"] == 1


def test_a_crash_is_told_and_a_new_server_gets_the_unsaved_text(play_in_projects):
    seen = play_in_projects("crash", "normal! ggO")
    assert "quit" in seen["told"]
    assert seen["line"] == SCRIPT.count("\n") + 1
