"""Real interpreters and process trees: finding, standing by, and ending."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import venv

import pytest
from probing import PYTHON

from gradsight.cli.main import main
from gradsight.engine.analysis import Analysis
from gradsight.probe.interpreter import NoInterpreter, find_interpreter
from gradsight.probe.request import Request
from gradsight.probe.result import result_of
from gradsight.probe.runner import Prober
from gradsight.project.files import Project

pytestmark = pytest.mark.skipif(os.name == "nt", reason="uses POSIX signals and shell scripts")
GRADSIGHT = [sys.executable, "-m", "gradsight", "probe", "--python", sys.executable]
# Without torch, which takes seconds to load: a tree whose members resist in the usual ways.
TREE = """\
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"])
apart = subprocess.Popen(["sleep", "600"], start_new_session=True)
print("tree", os.getpid(), child.pid, apart.pid, sys.argv[-1], flush=True)
sum(range(10**14))  # which never lets another thread run
"""


def program(folder, text):
    path = folder / "python"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree.py").write_text(TREE)
    (tmp_path / "train.py").write_text("")
    return program(tmp_path, f'#!/bin/sh\nexec "{sys.executable}" "{tmp_path / "tree.py"}" "$@"\n')


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(line):
    _, *pids, scratch = line.split()
    return not any(map(is_running, pids)) and not os.path.exists(scratch)


def reason(report):
    result = result_of(report, Analysis(Project(report.request.folder)))
    assert result.verdict == "inconclusive"
    return result.reason


def test_a_cancel_ends_the_tree(tree):
    cancel = threading.Event()
    request = Request(tree, tree.parent, tree.parent / "train.py")
    report = Prober().run(request, cancel, on_output=lambda text: text.endswith("\n") and cancel.set())
    assert is_gone(report.output) and "cancelled" in reason(report)


def test_a_timeout_ends_the_tree(tree):
    for timeout in (1, 20):
        report = Prober().run(Request(tree, tree.parent, tree.parent / "train.py", timeout=timeout))
        if report.output:
            break
    assert is_gone(report.output) and "--timeout" in reason(report)


@pytest.mark.parametrize("sent", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_the_tree_ends_with_gradsight(sent, tree):
    command = [*GRADSIGHT, "--python", tree, "train.py"]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    # A job in the background starts with SIGINT ignored.
    with subprocess.Popen(
        command, cwd=tree.parent, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL), **options
    ) as process:
        line = process.stderr.readline()
        os.killpg(process.pid, getattr(signal, sent))
        assert "Traceback" not in process.stderr.read()
    eventually(lambda: is_gone(line))


def test_an_interpreter_that_cannot_run_it_is_inconclusive(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    interpreters = {
        tmp_path / "bare/bin/python": "cannot import torch",
        program(tmp_path / "a", "no program"): "cannot be started",
        program(tmp_path / "b", "#!/bin/sh\necho 'pyenv: no such version'; exit 1"): "pyenv: no such version",
        program(tmp_path / "c", "#!/bin/sh\nkill -9 $$"): "out of memory",
    }
    for python, words in interpreters.items():
        assert words in reason(Prober().run(Request(python, tmp_path, tmp_path / "train.py")))


def test_the_standby_runs_once_on_fresh_files_and_leaves_when_idle(workspace):
    code = "import helper, os, sys\nprint(helper.N, 'torch._dynamo' in sys.modules, os.getppid())\n"
    script = workspace.write("train.py", code + "torch.ones(1, requires_grad=True).backward()\n")
    prober, outputs, progress = Prober(standby=True), [], []
    try:
        for number in range(2):
            workspace.write("helper.py", f"N = {number}")
            report = prober.run(Request(PYTHON, workspace.root, script), on_progress=progress.append)
            outputs.append(report.output.split())
            assert report.backwards == 1 and not is_running(outputs[-1][2])
        standby = prober._standby[0]
        prober._standby[1].function()  # the idle timer
        assert not standby.is_alive and not os.path.exists(standby.scratch)
    finally:
        prober.close()
    assert [output[:2] for output in outputs] == [["0", "False"], ["1", "True"]]
    assert progress[0] == "loading PyTorch"


def test_the_command_with_spawned_workers(workspace):
    workspace.write("pyproject.toml", "[tool.gradsight.probe]\nargs = ['unused']\nreplicas = 1\n", prelude="")
    workspace.write("log.txt", "old", prelude="")
    code = """
        import numpy, os, sys
        def collate(rows):
            numpy.savetxt("rows.txt", rows), numpy.loadtxt("rows.txt")
            open("log.txt", "a").write(f" {os.getpid()}")
            return torch.stack(rows)
        if __name__ == "__main__":
            options = dict(num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
            loader = torch.utils.data.DataLoader(torch.ones(8, 4), 4, collate_fn=collate, **options)
            for batch in loader:
                print("worker", open("log.txt").read(), sys.argv[1:], flush=True), os.write(1, b"native")
                nn.Linear(4, 1)(batch).backward()
    """
    workspace.write("pkg/train.py", code)
    command = [
        *GRADSIGHT,
        "--output-format",
        "json",
        "--device",
        "cpu",
        "-m",
        "pkg.train",
        "--",
        "--timeout",
        "--",
    ]
    done = subprocess.run(command, cwd=workspace.root, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["device"]) == (1, "failed", "cpu"), done.stderr
    assert [(f["rule"], f["path"], f["line"]) for f in report["findings"]] == [
        ("non-scalar-backward", "pkg/train.py", 14)
    ]
    assert [f["status"] for f in report["static_findings"]] == ["confirmed"] and report["losses"][0][
        "shape"
    ] == [4, 1]
    assert "['--timeout', '--']" in done.stderr and "native" in done.stderr
    assert "The program failed" in done.stderr and "Traceback" not in done.stderr
    assert not is_running(done.stderr.partition("worker old ")[2].split()[0])
    assert (workspace.root / "log.txt").read_text() == "old" and not list(workspace.root.rglob("__pycache__"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "no such file"),
        (["."], "is a folder"),
        ([], "name a file"),
        (["train.py", "-m", "train"], "not both"),
        (["train.py", "--replicas", "0"], "whole number"),
        (["train.py", "--timeout", "nan"], "number of seconds"),
        (["train.py", "--python", "absent/python"], "no Python interpreter"),
    ],
)
def test_wrong_use(words, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    try:
        status = main(["probe", *words])
    except SystemExit as exit:
        status = exit.code
    assert status == 2 and message in capsys.readouterr().err


def test_the_order_in_which_an_interpreter_is_found(tmp_path, monkeypatch):
    names = ("chosen", "active", "conda", "project/.venv", "path")
    chosen, active, conda, own, on_path = (program(tmp_path / name / "bin", "") for name in names)
    folder = tmp_path / "project"
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "active"))
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "conda"))
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "work")
    monkeypatch.setenv("PATH", str(on_path.parent))
    (tmp_path / ".git").mkdir()
    assert [find_interpreter(name, folder) for name in (str(chosen), str(chosen.parents[1]), "python")] == [
        chosen,
        chosen,
        on_path,
    ]
    for expected in (active, conda, own, on_path):
        assert find_interpreter(None, folder, folder / "scripts") == expected
        expected.unlink()
    with pytest.raises(NoInterpreter):
        find_interpreter(None, folder)
