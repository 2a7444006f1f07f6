"""The budget: what it leaves out makes no finding, is told, and is only what cannot matter."""

from dataclasses import replace

import pytest

from case_programs import ALL, FIXTURES, lay_out
from gradsight.engine.outcomes import analyse_file
from gradsight.interp.budget import BUDGET
from gradsight.interp.state import MAX_OPTIONS
from gradsight.project.files import Project
from harness import IMPORTS, PRELUDE, run
from sampling import every

TEDIOUS = "".join(f"    total = [part for part in (1, 2, 3) if part > {number}]\n" for number in range(60))
OPTIONS = "import argparse\nparser = argparse.ArgumentParser()\n" + "".join(
    f"parser.add_argument('--flag{number}', action='store_true')\n" for number in range(MAX_OPTIONS)
)


def judged(root, path, **bounds):
    return analyse_file(Project(root), path, budget=replace(BUDGET, **bounds)).judged()


def test_a_loader_keeps_its_batch_size_past_a_costly_reader(workspace):
    workspace.write(
        "data.py",
        f"from torch.utils.data import DataLoader, TensorDataset\ndef scan():\n{TEDIOUS}"
        "def loader():\n    scan()\n    scan()\n"
        "    return DataLoader(TensorDataset(torch.randn(64, 4), torch.randint(3, (64,))), batch_size=16)\n",
        "import torch\n",
    )
    opened = workspace.open(
        """
        from data import loader
        for a, b in loader():
            loss = F.cross_entropy(model(a), b, reduction="none")
            loss.backward()
        """
    )
    assert "(16,)" in opened.hover("$loss.backward")
    assert opened.analysis.outcome(opened.path).trace.entries[0].finished


def test_what_a_registry_spends_on_building_is_free(workspace):
    workspace.write(
        "registry.py", "def build(maker):\n    return finish(maker())\ndef finish(a): return a\n", ""
    )
    opened = workspace.open(
        f"from registry import build\ndef make():\n{TEDIOUS}"
        "    return nn.CrossEntropyLoss(reduction='none')\nbuild(make)(model(x), y).backward()\n"
    )
    assert opened.summary == ["error non-scalar-backward"]


def test_a_constructor_that_is_cut_short_proves_nothing(workspace):
    body = "".join(f"    {line}\n" for line in (TEDIOUS * 2).splitlines())
    code = (
        f"class Setup:\n    def __init__(self):\n        self.how = 'none'\n{body}        self.how = 'mean'\n"
    )
    workspace.write("settings.py", code, "")
    code = "import settings\nF.cross_entropy(model(x), y, reduction=settings.Setup().how).backward()"
    path = workspace.write("train.py", code, PRELUDE)
    assert [judged(workspace.root, path, entry=steps).findings for steps in range(50, 3000, 100)] == [[]] * 30


def test_a_script_with_very_many_options_says_that_it_kept_their_defaults(workspace):
    opened = workspace.open(
        OPTIONS + "loss = F.cross_entropy(model(x), y, reduction='none')\n"
        "if parser.parse_args().flag3:\n    loss = loss.mean()\nloss.backward()\n"
    )
    assert opened.summary == ["warning non-scalar-backward"]
    assert "most options have their defaults" in opened.findings[0].message


def test_its_training_function_is_still_tried_with_any_arguments(workspace):
    train = "def train(args, net, x):\n    if args.flag3:\n        net(x).sum().item().backward()\n"
    opened = workspace.open(
        train + "train(parser.parse_args(), nn.Linear(4, 4), torch.ones(4))\n", IMPORTS + OPTIONS
    )
    assert opened.summary == ["error backward-on-non-tensor"]


def test_code_on_plain_values_gets_few_steps_and_is_not_missed(workspace):
    scans = "    scan()\n" * 200
    workspace.write("disk.py", f"def scan():\n{TEDIOUS}def latest():\n{scans}")
    opened = workspace.open("import disk\ndisk.latest()\nmodel(x).backward()")
    assert opened.summary == ["error non-scalar-backward"]
    assert opened.analysis.outcome(opened.path).coverage.steps < 3 * BUDGET.inert_call


CHUNKED = """
def layer(rows):
    return model(rows).relu()
def empty_like(tree):
    return tuple(map(empty_like, tree)) if isinstance(tree, tuple) else tree.new_zeros(8, 3)
out = None
for i in range(2):
    part = layer(x[4 * i : 4 * i + 4])
    out = empty_like(part) if out is None else out
    if isinstance(part, tuple):
        for whole, piece in zip(out, part):
            whole[4 * i : 4 * i + 4] = piece
    else:
        out[4 * i : 4 * i + 4] = part
out.sum().backward()
"""
SIDE_OUTPUT = """
class Net(nn.Linear):
    def forward(self, rows):
        self.penalty = self.weight.exp().sum()
        return super().forward(rows)
net = nn.Sequential(Net(4, 3))
for _ in range(3):
    (net(x).sum() + net[0].penalty).backward()
"""


@pytest.mark.parametrize("code", [CHUNKED, SIDE_OUTPUT], ids=["type", "attribute"])
def test_steps_that_run_out_between_two_passes_make_no_finding(code, workspace):
    run(PRELUDE + code)
    path = workspace.write("train.py", code, PRELUDE)
    for steps in range(20, 400, 5):
        assert judged(workspace.root, path, entry=steps).findings == [], steps


@pytest.mark.parametrize("caller", ["main()\n", ""], ids=["called", "uncalled"])
def test_a_cutoff_before_a_backward_is_told_with_its_line_and_reason(workspace, caller):
    path = workspace.write("train.py", f"def main():\n{TEDIOUS}    model(x).backward()\n{caller}", PRELUDE)
    (shortfall,) = judged(workspace.root, path, entry=300).shortfalls
    assert 8 < shortfall.span.start.line < 68
    assert shortfall.message.startswith(f"not checked from line {shortfall.span.start.line} on: ")
    assert "too many analysis steps" in shortfall.message


def test_a_cutoff_in_another_file_is_told_at_the_call(workspace):
    workspace.write("engine.py", f"def fit(loss):\n{TEDIOUS}    loss.backward()\n")
    path = workspace.write("train.py", "import engine\nengine.fit(model(x))\n", PRELUDE)
    (shortfall,) = judged(workspace.root, path, entry=300).shortfalls
    assert (shortfall.span.path, shortfall.span.start.line) == (path, 8)
    assert "engine.py:" in shortfall.message


def test_calls_that_nest_too_deeply_are_told():
    path = FIXTURES / "faults" / "bounds" / "depth50.py"
    assert judged(path.parent, path).problem == "not checked in full at line 30: its calls nest too deeply"


def test_a_cutoff_that_no_backward_can_follow_is_only_counted(workspace):
    path = workspace.write("tool.py", f"def show():\n{TEDIOUS}    print(model(x).mean())\n", PRELUDE)
    outcome = judged(workspace.root, path, minor_entry=300)
    assert outcome.shortfalls == [] and outcome.coverage.stops


def test_a_function_gets_its_share_whatever_its_neighbours_spend(workspace):
    costly = "".join(f"def costly{n}(loss):\n{TEDIOUS}    loss.backward()\n" for n in range(20))
    path = workspace.write("train.py", costly + "def last():\n    model(x).backward()\n", PRELUDE)
    assert [f.rule for f in judged(workspace.root, path, entry=300).findings] == ["non-scalar-backward"]


def test_what_a_minor_entry_ran_out_in_is_run_again(workspace):
    show = f"def show():\n{TEDIOUS}    print(model(x).item())\n"
    path = workspace.write("tool.py", f"def main():\n    show()\n{show}", IMPORTS + PRELUDE)
    found = judged(workspace.root, path, delegating_entry=100).findings
    assert [finding.rule for finding in found] == ["invalid-scalar-read"]


PLAIN_HELPERS = """

def _parse(text):
    return [int(part) for part in text.split(",")]

class _Timer:
    def start(self):
        self.began = _parse("1,2")
"""


def test_the_findings_on_the_cases_are_the_same_without_skipping_and_summaries(tmp_path):
    skipped, cases = 0, every(6, ALL)
    for number, case in enumerate(cases):
        sources = {name: text + PLAIN_HELPERS for name, text in case.sources.items()}
        folder = lay_out(sources, tmp_path / str(number))
        for path in (folder / name for name in sources):
            saving = judged(folder, path)
            thorough = judged(folder, path, skips_inert_code=False, uses_summaries=False)
            assert list(map(vars, saving.findings)) == list(map(vars, thorough.findings)), case.name
            assert thorough.coverage.without_effects == 0
            skipped += saving.coverage.without_effects
    assert skipped >= len(cases)


def test_a_script_that_does_not_fit_is_tried_at_its_defaults(workspace):
    code = (
        "import argparse\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--slow', action='store_true')\n"
        f"if parser.parse_args().slow:\n{TEDIOUS}model(x).backward()\n"
    )
    outcome = judged(workspace.root, workspace.write("train.py", code, PRELUDE), entry=300)
    assert outcome.shortfalls == [] and "most options have their defaults" in outcome.findings[0].message


def test_one_of_many_costly_models_is_unknown_in_the_second_attempt(workspace):
    body = "".join(f"    {line}\n" for line in TEDIOUS.splitlines())
    code = "".join(
        f"class M{n}(nn.Linear):\n    def forward(s, a):\n{body}        return a\n" for n in range(4)
    )
    code += (
        "def train(a, b, c):\n    net = M0(1, 1) if a else M1(1, 1) if b else M2(1, 1) if c else M3(1, 1)\n"
    )
    code += "    net(x)\n    model(x).backward()\n"
    outcome = judged(workspace.root, workspace.write("train.py", code, PRELUDE), entry=2000)
    assert outcome.shortfalls == [] and [f.severity for f in outcome.findings] == ["error"]
    assert "analysed again" in outcome.coverage.stops[0].reason


def test_the_default_trainer_is_found_when_another_one_is_too_costly(workspace):
    costly = "".join(f"    {line}\n" for line in TEDIOUS.splitlines())
    code = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--task', default='0')\n"
    code += "task = parser.parse_args().task\n"
    for n, body in enumerate(["", "", "", costly]):
        code += f"class Task{n}:\n    def train(self, loss):\n{body}        loss.backward()\n"
    code += "kind = Task0 if task == '0' else Task1 if task == '1' else Task2 if task == '2' else Task3\n"
    code += "trainer = kind()\ntrainer.train(model(x))\n"
    outcome = judged(workspace.root, workspace.write("train.py", code, PRELUDE), entry=1000)
    assert "analysed again" in outcome.coverage.stops[0].reason
    assert [finding.rule for finding in outcome.findings] == ["non-scalar-backward"]
