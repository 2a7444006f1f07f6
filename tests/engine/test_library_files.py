"""Files that nothing in sight runs, and modules that are only imported."""

import textwrap

import pytest

from gradsight.engine.analysis import Analysis
from gradsight.project.files import Project
from harness import IMPORTS, PRELUDE, run

ELSEWHERE = """
class Shift(nn.Module):
    def forward(self, x):
        x += 1
        return x

class PreActivation(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4))

    def forward(self, x):
        return self.body(x)

class Squash(nn.Module):
    def forward(self, x):
        return torch.tanh(x)

def halve(tensor):
    tensor.mul_(0.5)
"""
TRAINER = """
class Base:
    def fit(self):
        for _ in range(3):
            self.net(torch.randn(8, 4)).backward()

def fit(net):
    net(torch.randn(8, 4)).backward()
"""
DEEP = "nn.Sequential(*[nn.Sequential(Squash(), nn.Linear(4, 4), Squash()) for _ in (1, 2, 3, 4, 5, 6)] * 4)"


def layer(forward, built="pass", more=""):
    return (
        "class Net(nn.Module):\n    def __init__(self, width=4):\n        super().__init__()\n"
        "        self.fc = nn.Linear(width, 4)\n"
        f"{textwrap.indent(built, ' ' * 8)}\n    def forward(self, x):\n"
        "        x = torch.sigmoid(self.fc(x))\n"
        f"{textwrap.indent(forward, ' ' * 8)}\n        return x\n{textwrap.indent(more, ' ' * 4)}\n"
    )


OWN_SHIFT = "class Own(nn.Module):\n    def forward(self, x):\n        x *= 2\n        return x\n"
FAULTS = {
    "augmented": layer("x += 1"),
    "item store": layer("x[:, 0] = 0"),
    "method": layer("x.clamp_(0.1)"),
    "keyword switch": layer("x = F.relu(x, inplace=True)"),
    "positional switch": layer("x = self.act(x)", "self.act = nn.LeakyReLU(0.2, True)"),
    "switch in a dict": layer("x = self.act(x)", "self.act = nn.ReLU(**{'inplace': True})"),
    "switch in a table": "ACT = {'relu': nn.ReLU(inplace=True)}\n" + layer("x = ACT['relu'](x)"),
    "own helper": layer("x = self.shift(x)", more="def shift(self, x):\n    x += 1\n    return x"),
    "own function": "def shift(x):\n    return x.add_(1)\n" + layer("x = shift(x)"),
    "own layer": OWN_SHIFT + layer("x = self.own(x)", "self.own = Own()"),
    "imported layer": layer("x = self.shift(x)", "self.shift = Shift()"),
    "imported switch": layer("x = self.pre(x)", "self.pre = PreActivation()"),
    "through its module": layer("x = self.shift(x)", "self.shift = elsewhere.Shift()"),
    "imported function": layer("halve(x)"),
    "after a deep body": layer("x = self.body(x)\nx += 1", f"self.body = {DEEP}"),
    "before a deep body": layer("x = self.body(F.relu(x, True))", f"self.body = {DEEP}"),
    "weight": layer("pass", "self.fc.weight.zero_()"),
    "weight by an alias": layer("pass", "w = self.fc.weight\nw *= 2"),
    "weight by a helper": layer("pass", "halve(self.fc.weight)"),
    "weights in a loop": layer("pass", "for p in self.parameters():\n    p.zero_()"),
    "own parameter": layer("pass", "self.gain = nn.Parameter(torch.ones(4))\nself.gain[0] = 2"),
    "weight under a flag": layer("pass", "if width > 2:\n    self.fc.bias.zero_()"),
    "item": layer("print(x.item())"),
    "truth": layer("if x > 0:\n    pass"),
    "float": layer("print(float(x))"),
    "loss": "def score(x, y):\n    return F.cross_entropy(F.softmax(x, 1), y)\n",
    "imported trainer": "def main():\n    trainer.fit(nn.Linear(4, 4))\n",
    "inherited trainer": "class Mine(trainer.Base):\n    net = nn.Linear(4, 4)\n",
}
HEADER = IMPORTS + "import elsewhere, trainer\nfrom elsewhere import Shift, PreActivation, Squash, halve\n"


@pytest.fixture
def library(workspace):
    workspace.write("elsewhere.py", ELSEWHERE)
    workspace.write("trainer.py", TRAINER)
    return workspace


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_however_it_is_spelt(name, library):
    path = library.write("net.py", FAULTS[name], HEADER)
    assert Analysis(Project(library.root)).outcome(path).findings != []


def test_every_forward_is_entered(library):
    opened = library.open(layer("x = x + 1", "nn.init.zeros_(self.fc.bias)"), HEADER, "net.py")
    coverage = opened.analysis.outcome(opened.path).coverage
    assert coverage.entered == coverage.functions == 2
    assert "sigmoid" in opened.hover("x = $x + 1")


@pytest.mark.parametrize("fillers", [0, 20])
def test_a_registry_is_filled_by_functions_that_wait(fillers, workspace):
    entry = "@register\ndef {}():\n    return nn.CrossEntropyLoss(reduction={!r})\n"
    registry = "TABLE = {}\ndef register(f):\n    TABLE[f.__name__] = f\n    return f\n"
    others = "".join(entry.format(f"other{number}", "mean") for number in range(fillers))
    workspace.write("catalogue.py", registry + others + entry.format("each", "none"))
    opened = workspace.open("from catalogue import TABLE\nTABLE['each']()(model(x), y).backward()")
    assert opened.summary == ["error non-scalar-backward"]


def test_a_name_that_is_bound_twice_has_its_last_value(workspace):
    make = "def make():\n    return nn.CrossEntropyLoss(reduction={!r})\n"
    workspace.write("catalogue.py", make.format("none") + "first = make\n" + make.format("mean"))
    path = workspace.write("use.py", "")
    for name, count in (("first", 1), ("make", 0)):
        text = f"{PRELUDE}import catalogue\ncatalogue.{name}()(model(x), y).backward()\n"
        assert len(Analysis(Project(workspace.root, {path: text})).findings([path])) == count


def test_a_registry_is_filled_by_a_module_that_is_only_imported(workspace):
    registry = "TABLE = {}\ndef register(key):\n    return lambda cls: TABLE.setdefault(key, cls)\n"
    workspace.write("registry.py", registry)
    each = "class Each(nn.CrossEntropyLoss):\n    def __init__(s): super().__init__(reduction='none')\n"
    workspace.write("plugin.py", f"from registry import register\n@register ( 'each' )\n{each}")
    opened = workspace.open("import plugin, registry\nregistry.TABLE['each']()(model(x), y).backward()")
    assert opened.summary == ["error non-scalar-backward"]


def test_an_unknown_key_may_be_in_a_registry_that_looks_empty(workspace):
    get = "def get(key):\n    if TABLE.get(key) is None:\n        raise KeyError\n"
    workspace.write("registry.py", "TABLE = {}\n" + get)
    code = "import registry\ndef train(name):\n    registry.get(name)\n    model(x).backward()\n"
    assert workspace.open(code).summary == ["error non-scalar-backward"]


def test_a_script_is_passed_over_only_if_no_import_leads_to_tensors(workspace):
    workspace.write("pack/__init__.py", "", "")
    workspace.write("pack/middle.py", "from . import last\ndef go():\n    last.go(8)\n", "")
    path = workspace.write("main.py", "import pack.middle\npack.middle.go()\n", "")
    workspace.write("pack/last.py", "def go(size):\n    print(size)  # not torch\n", "")
    assert not Analysis(Project(workspace.root), [path]).outcome(path).trace.calls
    workspace.write("pack/last.py", "def go(size):\n    nn.Linear(4, 1)(torch.ones(size, 4)).backward()\n")
    assert [f.rule for f in Analysis(Project(workspace.root)).outcome(path).findings] == [
        "non-scalar-backward"
    ]


@pytest.mark.parametrize(("first", "needs_input"), [("torch.neg(x)", True), ("self.fc(x)", False)])
def test_a_fault_before_any_weight_says_that_it_needs_a_gradient_for_the_input(first, needs_input, workspace):
    code = f"""
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)
        def forward(self, x):
            x = {first}
            x /= x.var(1, keepdim=True)
            return self.fc(x)
    """
    (finding,) = workspace.open(code, IMPORTS).findings
    assert ("the input requires grad" in finding.message) == needs_input
    train = IMPORTS + textwrap.dedent(code) + "Net()(torch.randn(8, 4, requires_grad={})).sum().backward()"
    with pytest.raises(RuntimeError, match="inplace"):
        run(train.format(needs_input))
    if needs_input:
        run(train.format(False))
