"""The batch that the analysis offers. Real PyTorch judges whether the model and the loss take it."""

import textwrap

import pytest
import torch

from gradsight.engine.analysis import Analysis
from gradsight.probe.batch_offer import as_flag, batch_for
from gradsight.project.files import Project
from harness import IMPORTS, Workspace

LABELS = "torch.randint(10, (4,))"
# The model, the loop's target, the loss, and the offer.
CASES = {
    "the size of an image follows from a later layer": (
        "nn.Sequential(nn.Conv2d(1, 8, 5), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 12 * 12, 10))",
        "x, y",
        "F.cross_entropy(model(x.float()), y.long())",
        f"[torch.rand(4, 1, 28, 28), {LABELS}]",
    ),
    "a view must keep the samples apart": (
        "nn.ModuleList([nn.Conv2d(3, 1, 4, stride=4), nn.Linear(256, 10)])",
        "x, y",
        "F.cross_entropy(model[1](model[0](x).view(-1, 256)), y)",
        f"[torch.rand(4, 3, 64, 64), {LABELS}]",
    ),
    "a flattened image": (
        "nn.Linear(784, 10)",
        "x, y",
        "F.nll_loss(model(x.view(x.size(0), -1)).log_softmax(1), y)",
        f"[torch.rand(4, 1, 28, 28), {LABELS}]",
    ),
    "channels last": (
        "nn.Conv1d(6, 2, 1)",
        "x, y",
        "F.mse_loss(model(x.transpose(1, 2)).mean(2), y)",
        "[torch.rand(4, 32, 6), torch.rand(4, 2)]",
    ),
    "a label for each pixel": (
        "nn.Conv2d(3, 5, 3, padding=1)",
        "x, y",
        "F.cross_entropy(model(x), y)",
        "[torch.rand(4, 3, 32, 32), torch.randint(5, (4, 32, 32))]",
    ),
    "tokens in a dict": (
        "nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))",
        "batch",
        'F.cross_entropy(model(batch["ids"]).view(-1, 50), batch["next"].view(-1))',
        "{'ids': torch.randint(50, (4, 16)), 'next': torch.randint(50, (4, 16))}",
    ),
    "a sequence": (
        "nn.ModuleList([nn.LSTM(7, 8, batch_first=True), nn.Linear(8, 10)])",
        "x, y",
        "F.cross_entropy(model[1](model[0](x)[0][:, -1]), y)",
        f"[torch.rand(4, 16, 7), {LABELS}]",
    ),
    "a binary target that gets its axis later": (
        "nn.Linear(5, 1)",
        "x, y",
        "F.binary_cross_entropy_with_logits(model(x), y.unsqueeze(1))",
        "[torch.rand(4, 5), torch.rand(4).round()]",
    ),
    "a hand-written loss, and a part that is not used": (
        "nn.Linear(5, 2)",
        "x, y, _",
        "((model(x) - y) ** 2).mean()",
        "[torch.rand(4, 5), torch.rand(4, 2), torch.randint(2, (4,))]",
    ),
    "the target comes first": (
        "nn.Linear(5, 2)",
        "x, y",
        "F.l1_loss(y, model(x))",
        "[torch.rand(4, 5), torch.rand(4, 2)]",
    ),
    "a later convolution in groups": (
        "nn.Conv2d(3, 8, 1)",
        "x",
        "F.conv2d(model(x), torch.ones(8, 1, 3, 3), groups=8).mean()",
        "torch.rand(4, 3, 32, 32)",
    ),
    "a sum of losses on different shapes": (
        "nn.Linear(5, 2)",
        "x, y",
        "(F.mse_loss(model(x), y) + F.mse_loss(x, x * 2))",
        "[torch.rand(4, 5), torch.rand(4, 2)]",
    ),
    "no target": ("nn.Linear(5, 5)", "x", "F.mse_loss(model(x), x)", "torch.rand(4, 5)"),
    "a tensor of the loader's batch size": (
        "nn.Linear(5, 1)",
        "x",
        "F.mse_loss(model(x), torch.ones(12, 1))",
        "torch.rand(12, 5)",
    ),
}
LOADER = "loader = torch.utils.data.DataLoader(open_data(), batch_size=12)\n"


def offer(folder, code):
    path = Workspace(folder).write("train.py", "from absent import open_data, make_model\n" + code)
    return batch_for(Analysis(Project(folder), [path]), path)


@pytest.mark.parametrize("name", CASES)
def test_the_model_and_the_loss_take_the_offer(tmp_path, name):
    model, target, loss, expected = CASES[name]
    code = f"model = {model}\nfor {target} in loader:\n    {loss}.backward()\n"
    assert offer(tmp_path, LOADER + code) == expected
    exec(IMPORTS + code, {"loader": [eval(expected, {"torch": torch})]})


def test_what_the_dataset_shows_goes_before_a_guess(tmp_path):
    """A target of the prediction's shape would hide that these two broadcast."""
    code = """
        class Rows(torch.utils.data.Dataset):
            def __getitem__(self, index):
                return open_data(index), torch.zeros(())
        model = nn.Linear(5, 1)
        for x, y in torch.utils.data.DataLoader(Rows(), batch_size=12):
            F.mse_loss(model(x), y).backward()
    """
    assert offer(tmp_path, textwrap.dedent(code)) == "[torch.rand(4, 5), torch.rand(4)]"


def test_a_model_out_of_sight_gets_images_or_no_offer(tmp_path):
    code = LOADER + "model = make_model()\nfor x, y in loader:\n    F.cross_entropy(model(x), y).backward()\n"
    assert offer(tmp_path, code) is None
    with_images = offer(tmp_path, "import torchvision\n" + code)
    assert with_images == "[torch.rand(4, 3, 224, 224), torch.randint(2, (4,))]"


def test_no_image_is_guessed_for_a_collation_of_the_programs_own(tmp_path):
    code = (
        "import torchvision\n" + LOADER.replace("=12", "=12, collate_fn=open_data") + "model = make_model()\n"
    )
    assert offer(tmp_path, code + "for x, y in loader:\n    model(x, y).backward()\n") is None
    in_sight = "for x, y in loader:\n    F.mse_loss(nn.Linear(5, 2)(x), y).backward()\n"
    assert offer(tmp_path, code + in_sight) == "[torch.rand(4, 5), torch.rand(4, 2)]"


WITHHELD = {
    "no candidate fits a later layer": """
        model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Flatten(), nn.Linear(37 * 41, 1))
        for x, y in loader:
            F.mse_loss(model(x), y).backward()
    """,
    "nothing tells the channels of a part": """
        model = nn.Conv2d(3, 2, 1)
        for x, flow in loader:
            count, channels, height, width = flow.shape
            (model(x) * flow.abs()).mean().backward()
    """,
}


@pytest.mark.parametrize("name", WITHHELD)
def test_an_offer_that_would_crash_is_withheld(tmp_path, name):
    assert offer(tmp_path, LOADER + textwrap.dedent(WITHHELD[name])) is None


def test_an_empty_slice_does_not_withhold_the_offer(tmp_path):
    code = "model = nn.Linear(5, 2)\nfor x in loader:\n    (model(x).sum() + x[:, 5:].sum()).backward()\n"
    assert offer(tmp_path, LOADER + code) is not None


def test_the_flag_is_quoted_for_a_shell():
    assert as_flag("{'a': 1}") == "--batch \"{'a': 1}\""
    assert as_flag("{'$(a)': 1}").startswith("--batch '")
