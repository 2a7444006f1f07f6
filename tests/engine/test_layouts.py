"""An edit to comments or formatting keeps the traces, and all that is said follows the new text."""

import ast

import pytest

from gradsight.engine.analysis import Analysis
from gradsight.engine.suppressions import comment_problems
from gradsight.flow.backwards import flows_of
from gradsight.ide.hints import hints
from gradsight.ide.hover import hover
from gradsight.project import parsed
from gradsight.project.files import Project
from gradsight.project.indexes import index_of
from gradsight.syntax.text import Position
from harness import IMPORTS, PRELUDE

LOSSES = IMPORTS + (
    "def score(a, b):\n"
    '    """One for each sample."""\n'
    "    return F.cross_entropy(a, b, reduction='none') + 0.5 * a.sum(1)\n"
)
TRAIN = (
    PRELUDE + "from losses import score\nloss = score(model(x), y)  # gradsight: nonsense\nloss.backward()\n"
)
INFERRED = IMPORTS + (
    "class Net(nn.Module):\n"
    "    def forward(self, x):\n"
    "        return x.mean()\n"
    "class Trainer:\n"
    "    def __init__(self):\n"
    "        self.net = None\n"
    "    def set_up(self):\n"
    "        self.net = Net()\n"
    "    def step(self, x):\n"
    "        loss = self.net(x)\n"
    "        loss.backward()\n"
)


def said(analysis, path):
    names = (node for node in ast.walk(ast.parse(analysis.project.text(path))) if isinstance(node, ast.Name))
    places = [Position(node.lineno, node.col_offset + 1) for node in names]
    return (
        [hover(analysis, path, place) for place in places],
        hints(analysis, path),
        flows_of(analysis, path),
        [vars(finding) for finding in analysis.findings([path])],
        comment_problems(analysis.project, path),
    )


class Editing:
    """One open file, and others on disk."""

    def __init__(self, workspace, text):
        self.path, self.text, self.analysis = workspace.write("train.py", text, ""), text, None

    def state(self, earlier=None, supersedes=True):
        project = Project(self.path.parent, {self.path: self.text}, earlier and earlier.project)
        return Analysis(project, [self.path], earlier, supersedes)

    def trace(self, supersedes=True):
        self.analysis = self.state(self.analysis, supersedes)
        assert said(self.analysis, self.path) == said(self.state(), self.path)
        return self.analysis.trace(self.path)


@pytest.mark.parametrize(
    "cached_characters", [0, pytest.param(parsed.MAX_CHARACTERS, marks=pytest.mark.thorough)]
)
def test_the_trace_outlives_new_layouts_of_either_file(cached_characters, workspace, monkeypatch):
    monkeypatch.setattr(parsed, "MAX_CHARACTERS", cached_characters)
    workspace.write("losses.py", LOSSES, "")
    editing = Editing(workspace, TRAIN)
    trace = editing.trace()
    for train, losses in [
        ("# é\n\n" + TRAIN, LOSSES),
        (TRAIN.replace("score(model(x), y)", "score(\n    model( x ),\n    (y),\n)"), LOSSES),
        (TRAIN, "\n" + LOSSES.replace("each sample", "each\n    image").replace("0.5 * ", ".50*")),
        (TRAIN, LOSSES.replace("One for each sample.", "key")),
        (TRAIN, LOSSES),
    ]:
        editing.text = train
        workspace.write("losses.py", losses, "")
        assert editing.trace() is trace
    assert editing.analysis.findings([editing.path])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("sum(1)", "sum(True)"),
        ("'none'", "'sum'"),
        ('"""One for each sample."""', "b'key'"),
        ("0.5 *", "0.5 /"),
        ("\n    return", "\n    ...\n    return"),
    ],
)
def test_any_other_edit_is_analysed(old, new, workspace):
    workspace.write("losses.py", LOSSES, "")
    editing = Editing(workspace, TRAIN)
    trace = editing.trace()
    workspace.write("losses.py", LOSSES.replace(old, new), "")
    assert editing.trace() is not trace


@pytest.mark.parametrize("place", ['"{}"', 'def main():\n    "{}"', 'class Run:\n    pass\n    "{}"'])
def test_a_string_that_stands_alone_is_no_key(place, workspace):
    workspace.write("run.yaml", "reduction: none\nepochs: 3\n", "")
    code = (
        "import argparse, yaml\nparser = argparse.ArgumentParser()\nparser.add_argument('--config')\n"
        "settings = yaml.safe_load(open(parser.parse_args().config))\n"
        "F.cross_entropy(x, y, reduction=settings['reduction']).backward()\n"
    )
    start = IMPORTS + "x, y = torch.randn(8, 3, requires_grad=True), torch.randint(3, (8,))\n"
    plain, worded = (workspace.open(code + place.format(word), start) for word in ("a b", "epochs"))
    assert worded.summary == plain.summary == []
    assert index_of(worded.analysis.project, worded.path) == index_of(plain.analysis.project, plain.path)
    assert workspace.open(code + "settings['epochs']", start).summary == ["warning non-scalar-backward"]


def test_a_state_that_is_still_in_use_keeps_its_text(workspace):
    workspace.write("losses.py", LOSSES, "")
    editing = Editing(workspace, TRAIN)
    trace, old = editing.trace(), editing.analysis
    before = said(old, editing.path)
    editing.text = "\n" + TRAIN
    assert editing.trace(supersedes=False) is not trace
    assert said(old, editing.path) == before


def test_what_jedi_was_asked_moves_too(workspace):
    editing = Editing(workspace, INFERRED)
    trace = editing.trace()
    assert any("type inference" in found.plain for found in said(editing.analysis, editing.path)[0] if found)
    editing.text = "\n\n" + INFERRED
    assert editing.trace() is trace
