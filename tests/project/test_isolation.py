"""The server and `check` import no torch and run none of the user's code, even when jedi is at work."""

import json
import os
import subprocess
import sys

import pytest

from lsp_editor import ENGINE, MAIN, codes, editing

SITE = ".venv/lib/python3.11/site-packages"
PROJECT = {
    "engine.py": ENGINE,
    "main.py": MAIN,
    "criteria.py": """\
from torch import nn

class PerSample(nn.Module):
    def forward(self, scores, labels):
        return nn.functional.cross_entropy(scores, labels, reduction="none")
""",
    "annotated.py": """\
from criteria import PerSample

def step(model, criterion: PerSample, inputs, labels):
    loss = criterion(model(inputs), labels)
    loss.backward()
""",
    "uses_package.py": """\
import gi
import numpy
import torch
from focal import FocalLoss

loss = FocalLoss()(torch.nn.Linear(4, 3)(torch.randn(8, 4)), torch.randint(3, (8,)))
loss.backward()
gi.require_version("Gtk", "4.0")
""",
    f"{SITE}/focal/__init__.py": "from focal.modules import FocalLoss\n",
    f"{SITE}/focal/modules.py": """\
from torch import nn

class FocalLoss(nn.Module):
    def forward(self, scores, labels):
        return nn.functional.cross_entropy(scores, labels, reduction="none") * 0.25
""",
    # By default jedi imports gi for real, and looks into conftest.py and setup.py.
    f"{SITE}/gi/__init__.py": "",
    f"{SITE}/sitecustomize.py": "",
    f"{SITE}/hook.pth": "",
    "sitecustomize.py": "",
    "conftest.py": "",
    "setup.py": "",
}
BROKEN = ["annotated.py", "engine.py", "uses_package.py"]

# Runs the command and reports what it loaded. -I keeps the working folder off the path, as the script does.
WATCHED = """
import json, sys
started = []
events = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.fork")
sys.addaudithook(lambda event, arguments: event in events and started.append(repr(arguments)))
from gradsight.cli.main import main
status = main(sys.argv[2:])
modules = sorted({name.partition(".")[0] for name in sys.modules})
with open(sys.argv[1], "w") as report:
    json.dump({"modules": modules, "started": started}, report)
sys.exit(status)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    root, marker = tmp_path / "project", tmp_path / "ran"
    trap = f"import sys; open({str(marker)!r}, 'a').close()\n"
    for name, text in PROJECT.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(trap + text)
    (root / ".venv/pyvenv.cfg").write_text("version = 3.11.0\n")
    (root / ".venv/bin").mkdir()
    (root / ".venv/bin/activate").touch()
    (root / ".venv/bin/python").write_text(f"#!/bin/sh\ntouch '{marker}'\n")
    (root / ".venv/bin/python").chmod(0o755)
    monkeypatch.setenv("VIRTUAL_ENV", str(root / ".venv"))
    monkeypatch.chdir(root)
    return root


def watched(project, *arguments):
    return [sys.executable, "-I", "-c", WATCHED, str(project.parent / "report.json"), *arguments]


def assert_isolated(project):
    report = json.loads((project.parent / "report.json").read_text())
    assert "jedi" in report["modules"], "the project no longer makes jedi work"
    assert not {"torch", "numpy", "focal", "gi", "engine", "criteria"} & set(report["modules"])
    assert report["started"] == []
    assert not (project.parent / "ran").exists()


def test_running_a_file_of_the_project_would_be_noticed(project):
    subprocess.run([sys.executable, "setup.py"], check=True)
    assert (project.parent / "ran").exists()


def test_check(project):
    command = watched(project, "check", "--output-format", "json")
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    found = [(finding["path"], finding["rule"]) for finding in json.loads(done.stdout)]
    assert found == [(name, "non-scalar-backward") for name in BROKEN]
    assert_isolated(project)


async def test_server(project):
    async with editing(project, watched(project, "server"), env=dict(os.environ)) as editor:
        for name in BROKEN:
            editor.open(name)
            assert codes(await editor.diagnostics(name)) == ["non-scalar-backward"], name
            call = editor.at(name, "loss.backward")
            assert "not a scalar" in (await editor.hover(name, call)).contents.value
            assert await editor.actions(name, call)
            editor.save(name)
            editor.close(name)
        for name in ("setup.py", "conftest.py", "sitecustomize.py", f"{SITE}/focal/modules.py"):
            editor.open(name)
            assert await editor.diagnostics(name) == []
    assert_isolated(project)
