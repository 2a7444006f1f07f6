"""Code for another release of Python gets a message that names the cause, and the rest is analysed."""

import json
import subprocess

import pytest
from pythons import environment, python

from harness import PRELUDE

BUG = "model(x).backward()\n"
NEWER = {
    "except_star": ("try:\n    pass\nexcept* OSError:\n    pass\n", "`except*` needs Python 3.11"),
    "star_index": ("z = x[*shape]\n", "`*` in a subscript or an annotation needs Python 3.11"),
    "alias": ("type Batch = tuple[int, int]\n", "the `type` statement needs Python 3.12"),
    "generic": ("class Box[T]:\n    pass\n", "a list of type parameters needs Python 3.12"),
    "quotes": ('print(f"{config["lr"]:.3f}")\n', "its own quotes in a field needs Python 3.12"),
    "backslash": (
        "print(f\"{'\\n'.join(names)}\")\n",
        "a backslash in an f-string's field needs Python 3.12",
    ),
    "line_break": ('print(f"{\n    x\n}")\n', "a line break in an f-string's field needs Python 3.12"),
    "default": ("def f[T = int](a: T): ...\n", "a default for a type parameter needs Python 3.13"),
    "template": ('z = t"{x}"\n', "a t-string needs Python 3.14"),
    "exceptions": ("try:\n    pass\nexcept KeyError, OSError:\n    pass\n", "needs Python 2 or Python 3.14"),
    "lazy": ("lazy import json\n", "a lazy import needs Python 3.15"),
    "unpacking": ("z = [*row for row in rows]\n", "unpacking in a comprehension needs Python 3.15"),
    "many": ("type Batch = int\n" * 100, "the `type` statement needs Python 3.12"),
}
INSIDE_GENERICS = """\
class Trainer[
    Modèle: nn.Module,
]:
    def step[T](self, batch: T): model(batch).backward()
Trainer().step(x)
"""


@pytest.fixture(scope="module")
def checked_on_3_10(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newer")
    for name, (code, _) in NEWER.items():
        (folder / f"{name}.py").write_text(PRELUDE + code + BUG)
    (folder / "inside.py").write_text(PRELUDE + INSIDE_GENERICS, encoding="utf-8")
    command = [python("oldest"), "-m", "gradsight", "check", "--output-format", "json"]
    done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 1, done.stderr
    return json.loads(done.stdout), done.stderr.splitlines()


@pytest.mark.parametrize("name", NEWER)
def test_newer_syntax_is_named_and_the_rest_is_analysed(name, checked_on_3_10):
    findings, messages = checked_on_3_10
    (message,) = (line for line in messages if f" {name}.py" in line)
    assert f"{NEWER[name][1]}, and gradsight runs on Python 3.10" in message
    assert [found["rule"] for found in findings if found["path"] == f"{name}.py"] == ["non-scalar-backward"]


def test_code_under_type_parameters_is_analysed_and_fixed_at_the_right_column(checked_on_3_10):
    (found,) = (found for found in checked_on_3_10[0] if found["path"] == "inside.py")
    line = (PRELUDE + INSIDE_GENERICS).splitlines()[found["line"] - 1]
    assert line[found["column"] - 1 : found["end_column"] - 1] == "model(batch).backward()"
    assert found["fixes"]


@pytest.mark.parametrize(
    "code",
    [
        "print 'epoch', 1\n" * 50,
        "if x is None: print x\n",
        "exec 'z = 1'\n",
        "if x is None:\n    raise ValueError, 'no data'\n",
        "z = 1 <> 2\n",
        "z = `x`\n",
        "z = 0777\n",
        "z = 10L\n",
        "z = ur'a'\n",
        "def f((a, b)):\n    pass\n",
    ],
    ids=lambda code: code[:20],
)
def test_python_2_is_named(code, workspace):
    opened = workspace.open(code + BUG)
    assert "is Python 2" in opened.problem
    assert opened.summary == ["error non-scalar-backward"]


def test_the_old_async_argument_is_named(workspace):
    assert "non_blocking" in workspace.open("y = y.cuda(async=True)\n").problem


@pytest.mark.parametrize("code", ['print(f"{x")\n', "print(x\n", "z = x[*\n", "type(x\n", "z = t'\n"])
def test_a_slip_is_not_blamed_on_the_release(code, workspace):
    assert "Python" not in workspace.open(code).problem
