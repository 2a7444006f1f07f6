"""What the analysis leaves open, or only a subclass decides, makes no finding."""

import pytest
import torch

from gradsight.domain.choices import MAX_OPTIONS
from harness import IMPORTS, run

TRAINER = """
    from abc import abstractmethod
    class Base(nn.Module):
        {decorator}
        def loss_of(self, batch):
            {body}
        def fit(self, batches, optimizer):
            for batch in batches:
                optimizer.zero_grad()
                self.loss_of(batch).backward()
                optimizer.step()
"""


@pytest.mark.parametrize("decorator", ["@abstractmethod", ""])
@pytest.mark.parametrize("body", ["pass", "...", "'The loss.'", "return", "return None"])
def test_a_subclass_out_of_sight_may_fill_an_empty_method(workspace, decorator, body):
    assert workspace.open(TRAINER.format(decorator=decorator, body=body)).findings == []


def test_a_method_that_forgets_its_return_is_not_empty(workspace):
    opened = workspace.open(TRAINER.format(decorator="", body="model(batch).sum()"))
    assert "error backward-on-non-tensor" in opened.summary


def test_an_empty_method_of_an_object_in_sight_returns_none(workspace):
    code = TRAINER.format(decorator="", body="pass") + "    Base().fit([x], optimizer)\n"
    assert workspace.open(code).summary == ["error backward-on-non-tensor"]


def test_an_abstract_method_that_super_reaches_hides_nothing(workspace):
    code = """
        from abc import abstractmethod
        class Base:
            @abstractmethod
            def prepare(self):
                pass
        class Trainer(Base):
            def prepare(self):
                super().prepare()
        for _ in range(100):
            Trainer().prepare()
            model(x).sum().backward()
            optimizer.step()
    """
    assert workspace.open(code).summary == ["warning missing-zero-grad"]


@pytest.mark.parametrize("kind", ["Conv1d", "ConvTranspose1d"])
def test_a_kernel_with_too_many_axes_gives_no_shape_to_blame_a_later_layer_with(workspace, kind):
    assert getattr(torch.nn, kind)(4, 8, (1, 1)).weight.dim() == 4
    code = f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.last = nn.Conv2d(2, 4, 1), nn.Conv2d(8, 3, 1)
                self.middle = nn.{kind}(4, 8, (1, 1))
            def forward(self, batch):
                return self.last(self.middle(self.first(batch)))
    """
    assert workspace.open(code, IMPORTS).findings == []


BY_NAME = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--mode", default="mean")
    args = parser.parse_args()
    loss = model(x)
    if args.mode == "mean":
        loss = loss.mean()
    elif args.mode == "sum":
        loss = loss.sum()
    loss.backward()
"""


def test_an_option_cannot_both_leave_and_keep_its_default(workspace):
    assert workspace.open(BY_NAME).findings == []


def test_an_option_whose_default_no_branch_handles_is_reported(workspace):
    (finding,) = workspace.open(BY_NAME.replace('default="mean"', 'default="none"')).findings
    assert "`--mode` has its default" in finding.message


def test_a_total_that_keeps_a_graph_only_if_two_unknowns_disagree(workspace):
    code = """
        def fit(batches, teacher, task, distils=False):
            total = 0.0
            for batch in batches:
                extra = 0.0
                if {}:
                    extra = F.mse_loss(model(x), batch)
                optimizer.zero_grad()
                (model(x).sum() + extra).backward()
                optimizer.step()
                total += {}
    """
    guarded = code.format("teacher.is_ready()", "extra.item() if task.is_later() else extra")
    assert workspace.open(guarded).findings == []
    (finding,) = workspace.open(code.format("distils", "extra")).findings
    assert finding.rule == "graph-retained" and "when `distils` is true" in finding.message


@pytest.mark.parametrize(("packed", "key"), [("({0}, 1)", "0"), ("{{'image': {0}}}", "'image'")])
def test_the_output_of_one_of_many_generators_still_leads_to_them(workspace, packed, key):
    branches = "".join(
        f"    {'el' * bool(n)}if kind == {n}:\n        made = {packed.format('model(x) * ' + str(n + 1))}\n"
        for n in range(MAX_OPTIONS + 1)
    )
    code = (
        "import random\ncritic = nn.Linear(3, 1)\nother = torch.optim.SGD(critic.parameters(), lr=0.1)\n"
        f"kind = random.randrange({MAX_OPTIONS + 1})\nfor _ in range(20):\n{branches}"
        f"    optimizer.zero_grad()\n    critic(made[{key}]).sum().backward()\n    optimizer.step()\n"
        "    other.zero_grad()\n    critic(x[:, :3]).sum().backward()\n    other.step()\n"
    )
    opened = workspace.open(code)
    run(opened.text)
    assert opened.findings == []


MADE_ON_SOME_RUNS = """
    import argparse, zoo
    parser = argparse.ArgumentParser()
    parser.add_argument("--build", action="store_true")
    parser.add_argument("--wide", action="store_true")
    args = parser.parse_args()
    class Net(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.layer = nn.Linear(width, 3)
        def forward(self, batch):
            return self.layer(batch)
"""


@pytest.mark.parametrize(
    "code",
    [
        """
    if args.build:
        net = Net(4) if args.wide else zoo.make()
    F.cross_entropy(net(x), zoo.labels()).backward()
    """,
        """
    if not args.wide:
        net = Net(4)
    batch = torch.randn(8, 5) if args.wide else x
    F.cross_entropy(net(batch), y).backward()
    """,
    ],
)
def test_runs_that_never_make_the_model_have_raised_before_they_use_it(workspace, code):
    assert workspace.open(MADE_ON_SOME_RUNS + code).findings == []


@pytest.mark.parametrize("transform", ["T.ToTensor()", "T.Compose([T.Resize(8), T.ToTensor(), own])"])
def test_a_transform_neither_starts_nor_cuts_a_graph(workspace, transform):
    start = f"import torchvision.transforms as T\nfrom PIL import Image\nprepare = {transform}\n"
    assert workspace.open(start + "prepare(Image.open('a.png')).numpy()").findings == []
    assert workspace.open(start + "prepare(model(x).view(1, 8, 3)).sum().backward()").findings == []
