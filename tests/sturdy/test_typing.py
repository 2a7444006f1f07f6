"""Training scripts, typed one character at a time."""

import ast
import json
from functools import cache
from pathlib import Path

import pytest

from gradsight.cli.main import main
from gradsight.engine.analysis import Analysis
from gradsight.project.files import Project
from gradsight.syntax.parsing import parse
from sampling import IS_THOROUGH

SCRIPTS = sorted((Path(__file__).parent / "scripts").glob("*.py"))
# It shares nothing with the script that is typed above or below it.
BUG = """\
def elsewhere():
    import torch
    torch.nn.Linear(4, 3)(torch.randn(8, 4)).backward()
"""


@pytest.fixture
def rules_in(tmp_path):
    path = tmp_path / "train.py"

    @cache
    def rules(text):
        outcome = Analysis(Project(tmp_path, {path: text})).outcome(path)
        assert "not checked" not in outcome.problem, text
        return {finding.rule for finding in outcome.findings}

    return rules


def adds_little(typed):
    """A further letter of a word, of which only the thorough run tries every one."""
    return not IS_THOROUGH and len(typed) > 1 and (typed[-2:].isalpha() or typed[-2:].isspace())


def is_broken(text):
    try:
        ast.parse(text)
    except SyntaxError:
        return True
    return False


@pytest.mark.parametrize("script", SCRIPTS if IS_THOROUGH else SCRIPTS[-1:], ids=lambda path: path.stem)
def test_typing_at_the_end(script, rules_in):
    text, whole_lines = BUG + script.read_text(), set()
    assert rules_in(text) == {"non-scalar-backward"}
    for end in range(len(BUG), len(text)):
        if adds_little(typed := text[:end]) and text[end].isalpha():
            continue
        found = rules_in(typed)
        assert "non-scalar-backward" in found, typed
        # Code that parses is judged as it stands: a loop may well lack its `zero_grad()` so far.
        if not is_broken(typed):
            whole_lines = found
        assert found <= whole_lines, typed


@pytest.mark.thorough
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_typing_each_line_in_the_middle(script, rules_in):
    lines = script.read_text().splitlines(keepends=True)
    for number, line in enumerate(lines):
        above, below = "".join(lines[:number]), "\n" + "".join(lines[number + 1 :]) + BUG
        for end in range(len(line) - len(line.lstrip()), len(line)):
            typed = above + line[:end] + below
            if not adds_little(line[:end]) and is_broken(typed):
                assert rules_in(typed) == {"non-scalar-backward"}, f"line {number + 1}: {line[:end]!r}"


LOOP = "for _ in range(9):\n    {}\n    model(x).sum().backward()\n    optimizer.step()\n"
CARRIED = """\
h = torch.ones(3)
for _ in range(9):
    optimizer.zero_grad()
    h = (model(x) * cut(h)).tanh()
    h.sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "code",
    [
        LOOP.format("print('so far'") + "done = [1, 2\n",
        "rate = (0.1 *\n" + LOOP.format("pass"),
        LOOP.format("pass") + "def later(a,\n",
        LOOP.format("pass") + '"""Notes that are not\nfinished yet\n',
    ],
)
def test_a_broken_line_that_cannot_be_the_missing_call_leaves_the_finding(code, workspace):
    assert workspace.open(code).summary == ["warning missing-zero-grad"]


@pytest.mark.parametrize(
    "code",
    [
        LOOP.format("optimizer."),
        "def clear():\n    optimizer.zero_grad()\n" + LOOP.format("clear("),
        "def clear(:\n    optimizer.zero_grad()\n" + LOOP.format("clear()"),
        "@torch.no_grad(\ndef halve():\n    model.weight *= 0.5\nhalve()\n",
        "wi\n    model.weight *= 0.5\n",
        "x.requires_grad_(\nx.sum().backward()\n",
        "extra = model(x).abs().mean()\nloss = model(x).sum()\nloss = loss +\nloss.backward()\n",
        "def cut(h\n    return h.detach()\n" + CARRIED,
        "def cu\n    return h.detach()\n" + CARRIED,
        "def\n    return torch.enable_grad()\nwith saving():\n    model(x).exp().add_(1).sum().backward()\n",
        "w = torch.zeros(4, requires_grad=\nfor _ in range(9):\n    (x @ w).sum().backward()\n"
        "    with torch.no_grad():\n        w -= w.grad\n    w.grad.zero_()\n",
    ],
)
def test_a_broken_line_that_may_be_the_cure_brings_no_finding(code, workspace):
    opened = workspace.open(code)
    assert (opened.summary, opened.problem[:12]) == ([], "syntax error")


SPARE_LAYER = """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 3)
        self.spare = nn.Linear(3, 3)
    def forward(self, x):
        out = self.body(x)
        {}
        return out + self.body(x)
net = Net()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
net(x).sum().backward()
optimizer.step()
"""


@pytest.mark.parametrize(("line", "is_found"), [("pass", True), ("print 'out'", True), ("out =", False)])
def test_a_broken_line_may_yet_use_a_layer(line, is_found, workspace):
    found = workspace.open(SPARE_LAYER.format(line)).summary
    assert found == ["hint parameter-without-gradient"] * is_found


def test_nothing_is_assumed_of_what_a_broken_constructor_sets(rules_in):
    cases = Path(__file__).parents[2] / "fixtures" / "cases"
    text = (cases / "inplace-modifies-saved" / "mean_teacher_between_forward_and_backward_ok.py").read_text()
    assert is_broken(typed := text.replace("decay=0.95):", "decay"))
    assert rules_in(typed) == set()


def test_check_reports_both_the_broken_line_and_the_findings(tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").write_text("rate = max(0.1,\n" + BUG)
    monkeypatch.chdir(tmp_path)
    assert main(["check", "--output-format", "json"]) == 1
    said = capsys.readouterr()
    assert [(found["rule"], found["line"]) for found in json.loads(said.out)] == [("non-scalar-backward", 4)]
    assert "train.py: syntax error at line 1: '(' was never closed" in said.err


@pytest.mark.parametrize("broken", ["z = f(a,", "z = 'open", '"""open', "if z", "  z"])
@pytest.mark.parametrize("copies", [1, 50])
def test_repair_of_a_long_file_costs_a_few_parses(broken, copies, monkeypatch):
    part, parsed_sizes, real = SCRIPTS[0].read_text().splitlines(), [], ast.parse
    lines = part * (50 - copies) + [*part, broken] * copies
    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", lambda text: parsed_sizes.append(len(text)) or real(text))
        assert parse(lines).broken_lines
    assert sum(parsed_sizes) < 10 * len("\n".join(lines))  # a parse for each broken line would take fifty
