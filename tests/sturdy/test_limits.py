"""Past a limit comes a quick refusal of that file, and within them an answer, all in 2 GB of memory."""

import json
import re
import subprocess
import sys
from pathlib import Path

import monsters
import pytest
from pythons import environment, python

from gradsight.engine.analysis import Analysis
from gradsight.interp.budget import BUDGET
from gradsight.project.files import MAX_NOTEBOOK_BYTES, Project
from gradsight.syntax import limits
from harness import PRELUDE
from sampling import IS_THOROUGH, every

HEAD = "import copy, functools, itertools, math\nimport numpy as np\n" + PRELUDE
BUG = "\nif torch.ones(4): pass\n"
PROGRAMS = {
    name: code
    for name, code in (
        *((name, code) for name, (code, _) in monsters.REFUSED.items()),
        *every(4, monsters.SURVIVED.items()),
        *every(4, monsters.LAYERS.items()),
    )
    if IS_THOROUGH or name not in monsters.COSTLY
}
# The limit on CPU time only ends a runaway: each of these would take hours.
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (600, 600))
from gradsight.cli.main import main
from gradsight.engine import verification
from gradsight.interp.budget import BUDGET
if not {thorough}:
    verification.MAX_PROPOSALS = 0  # each trial of a fix would analyse the monster again
    object.__setattr__(BUDGET, "entry", 100_000)
sys.exit(main(["check", "--output-format", "json"]))
"""


def file_of(name):
    return re.sub(r"\W", "_", name) + ".py"


@pytest.fixture(scope="module", params=["oldest", pytest.param("newest", marks=pytest.mark.thorough)])
def checked(request, tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on memory")
    folder = tmp_path_factory.mktemp("monsters")
    for name, code in PROGRAMS.items():
        (folder / file_of(name)).write_text(HEAD + code + BUG)
    for number in range(100):
        imports = (
            f"from ring_{(number + step) % 100} import {what}\n" for step in (1, 2) for what in ("*", "name")
        )
        (folder / f"ring_{number}.py").write_text("".join(imports))
    (folder / "ordinary.py").write_text(HEAD + BUG)
    command = [python(request.param), "-c", CAPPED.format(thorough=IS_THOROUGH)]
    done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    found = {
        finding["path"] for finding in json.loads(done.stdout) if finding["rule"] == "invalid-scalar-read"
    }
    return found, dict(re.findall(r"^gradsight: (\S+): (.*)$", done.stderr, re.M))


def test_each_file_is_refused_or_checked_and_none_harms_another(checked):
    found, messages = checked
    assert "ordinary.py" in found
    for name in PROGRAMS:
        said = messages.get(file_of(name), "")
        if name in monsters.REFUSED:
            assert said.startswith("not checked: ") and monsters.REFUSED[name][1] in said, name
        elif name in monsters.CUT_SHORT:
            assert re.match(r"not checked (from line \d+ on|in full at line \d+): it.* too ", said), name
        else:
            assert file_of(name) in found and "not checked" not in said, (name, said)


def test_findings_before_the_steps_run_out_are_kept(workspace):
    path = workspace.write("train.py", BUG + "class A: pass\nA.__call__ = A()\nA()()\n")
    outcome = Analysis(Project(workspace.root)).outcome(path)
    assert [finding.rule for finding in outcome.findings] == ["invalid-scalar-read"]
    assert outcome.problem.startswith("not checked from line 7 on")


def test_a_script_without_tensors_runs_out_in_silence(workspace):
    path = workspace.write("tool.py", "class A: pass\nA.__call__ = A()\nA()()\n", prelude="")
    assert Analysis(Project(workspace.root)).outcome(path).problem == ""


def test_the_manual_states_the_limits():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    rows = dict(re.findall(r"^\| (.+?) \| (.+?) \|", page, re.M))
    for row, value in {
        "Code in one file": f"{limits.MAX_CODE_BYTES // 10**6} MB",
        "Tokens in one file": f"{limits.MAX_TOKENS:,}",
        "A notebook with its outputs": f"{MAX_NOTEBOOK_BYTES // 10**6} MB",
        "Nested brackets": f"{limits.MAX_BRACKETS}",
        "Nested blocks": f"{limits.MAX_INDENTS}",
        "Length of a chain, such as `a + b + …`, `x.f().g()…` or `elif`s": f"{limits.MAX_TREE_DEPTH:,}",
        "Statements with syntax errors in one file": f"{limits.MAX_BROKEN_STATEMENTS}",
        "Analysis steps for a script": f"{BUDGET.entry:,}",
        "Analysis steps for any other uncalled function": f"{BUDGET.minor_entry:,}",
        "Analysis steps for a call that gets only numbers or strings": f"{BUDGET.inert_call:,}",
        "Analysis steps for one file": f"{BUDGET.file:,}",
        "Depth of nested calls": f"{BUDGET.depth}",
    }.items():
        (stated,) = (text for name, text in rows.items() if name.startswith(row))
        assert stated.startswith(value), row
