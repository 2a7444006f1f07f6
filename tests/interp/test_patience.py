"""Bounds on code that is costly and teaches little."""

import pytest

from gradsight.engine import entries
from gradsight.engine.analysis import Analysis
from gradsight.interp.state import MAX_OPTIONS
from gradsight.project.files import Project
from harness import IMPORTS, PRELUDE, run

TEDIOUS = "".join(f"    total = [part for part in (1, 2, 3) if part > {number}]\n" for number in range(60))
OPTIONS = "import argparse\nparser = argparse.ArgumentParser()\n" + "".join(
    f"parser.add_argument('--flag{number}', action='store_true')\n" for number in range(MAX_OPTIONS)
)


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
    opened = workspace.open(
        "import settings\nF.cross_entropy(model(x), y, reduction=settings.Setup().how).backward()"
    )
    assert opened.summary == []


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


def test_a_search_of_the_disk_is_cut_short_beside_a_model(workspace):
    workspace.write(
        "net.py",
        f"def latest():\n    os.listdir('.')\n{TEDIOUS * 20}"
        "def criterion():\n    return nn.CrossEntropyLoss(reduction='none')\n",
        IMPORTS + "import os\n",
    )
    opened = workspace.open(
        "import net\n" + "net.latest()\n" * 20 + "net.criterion()(model(x), y).backward()"
    )
    assert opened.summary == ["error non-scalar-backward"]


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
def test_steps_that_run_out_between_two_passes_make_no_finding(code, workspace, monkeypatch):
    run(PRELUDE + code)
    path, start = workspace.write("train.py", code, PRELUDE), entries._start

    for steps in range(20, 300, 5):

        def hurried(run, entry, share, action, steps=steps):
            def with_few_calls():
                run.allowance = run.steps + steps
                action()

            return start(run, entry, share, with_few_calls)

        monkeypatch.setattr(entries, "_start", hurried)
        assert Analysis(Project(workspace.root)).findings([path]) == [], steps
