"""With one file open, jedi finds what the analysis starts without."""

import pytest

ENGINE = """
def train(model, criterion{}, batches):
    for x, y in batches:
        loss = criterion(model(x), y)
        loss.backward()
"""
FOCAL = """
class Focal(nn.Module):
    def __init__(self, gamma=2):
        super().__init__()
        self.gamma = gamma

    def forward(self, logits, target):
        return F.cross_entropy(logits, target, reduction="none") * 2
"""
CALL = "train(nn.Linear(4, 3), nn.CrossEntropyLoss({}), [(torch.randn(8, 4), torch.randint(3, (8,)))])"


@pytest.mark.parametrize(
    "call",
    ["from engine import train\n", "import engine\nengine.", "from engine import train as fit_train\nfit_"],
)
def test_the_criterion_comes_from_the_caller(call, workspace):
    workspace.write("main.py", call + CALL.format('reduction="none"'))
    opened = workspace.open(ENGINE.format(""), "", "engine.py")
    assert opened.summary == ["error non-scalar-backward"]
    assert "main.py" in opened.hover("$loss.backward")
    assert "reduction: `none`" in opened.hover("$criterion, batches")
    assert "loss.mean().backward()" in opened.fixed()


def test_a_caller_with_a_mean_makes_the_loss_a_scalar(workspace):
    workspace.write("main.py", "from engine import train\n" + CALL.format(""))
    opened = workspace.open(ENGINE.format(""), "", "engine.py")
    assert opened.summary == []
    assert opened.hover("$loss.backward").startswith("**loss**: scalar")


def test_the_caller_of_the_caller_is_found(workspace):
    workspace.write("middle.py", "import engine\ndef train(a, b, c):\n    engine.train(a, b, c)\n")
    workspace.write("main.py", "from middle import train\n" + CALL.format('reduction="none"'))
    assert workspace.open(ENGINE.format(""), "", "engine.py").summary == ["error non-scalar-backward"]


def test_another_function_of_the_same_name_is_no_caller(workspace):
    workspace.write("other.py", "def train(*args): pass\n")
    workspace.write("main.py", "import engine\nfrom other import train\n" + CALL.format('reduction="none"'))
    opened = workspace.open(ENGINE.format(""), "", "engine.py")
    assert opened.analysis.roots(opened.path) == [opened.path]
    assert opened.hover("$loss.backward").startswith("**loss**: unknown")


@pytest.mark.parametrize(
    ("imports", "annotation"),
    [
        ("from losses import Focal", "Focal"),
        ("import losses\nfrom typing import Optional", "Optional[losses.Focal]"),
        ("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from losses import Focal", '"Focal"'),
    ],
)
def test_an_annotation_names_the_criterion(imports, annotation, workspace):
    workspace.write("losses.py", FOCAL)
    opened = workspace.open(ENGINE.format(f": {annotation}"), imports + "\n", "engine.py")
    assert opened.summary == ["warning non-scalar-backward"]
    assert "losses.py" in opened.hover("$loss.backward")


def test_an_annotation_says_nothing_about_the_reduction(workspace):
    opened = workspace.open(ENGINE.format(": nn.CrossEntropyLoss"), "from torch import nn\n", "engine.py")
    assert opened.summary == []
    assert "must be logits" in opened.hover("$criterion(model")
    assert opened.hover("$loss.backward").startswith("**loss**: unknown")


@pytest.mark.parametrize(
    "code",
    [
        "from extras import Focal\nFocal()(model(x), y).backward()",
        "import extras\nclass Own(extras.Focal): pass\nOwn()(model(x), y).backward()",
        "import extras\nextras.focal(model(x), y).backward()",
    ],
)
def test_a_loss_of_an_installed_package_is_read(code, workspace):
    package = ".venv/lib/python3.11/site-packages/extras"
    workspace.write(f"{package}/__init__.py", "from .losses.focal import Focal, focal\n", "")
    workspace.write(f"{package}/losses/__init__.py", "", "")
    workspace.write(f"{package}/losses/focal.py", FOCAL + "def focal(a, b): return Focal()(a, b)\n")
    opened = workspace.open(code)
    assert opened.summary == ["error non-scalar-backward"]
    assert not any(".venv" in str(edit.span.path) for fix in opened.fixes() for edit in fix.edits)
