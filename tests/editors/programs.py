"""The broken programs that every editor is tried on."""

import os
import runpy
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pytest

PATH_WITH_TORCH = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]


@dataclass(frozen=True)
class Bug:
    program: str
    rule: str
    error: str
    wrong: str
    right: str
    fix: str
    hovered: str
    said: str

    @property
    def mended(self):
        return self.program.replace(self.wrong, self.right)

    def assert_crashes(self, script):
        with pytest.raises(RuntimeError, match=self.error):
            runpy.run_path(str(script))

    def assert_trains(self, script):
        assert script.read_text(encoding="utf-8") == self.mended
        history = runpy.run_path(str(script))["history"]
        assert history[-1] < history[0]


PER_SAMPLE = Bug(
    """\
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
criterion = nn.CrossEntropyLoss(reduction="none")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
inputs, labels = torch.randn(8, 4), torch.randint(3, (8,))
history = []
for step in range(20):
    optimizer.zero_grad()
    loss = criterion(model(inputs), labels)
    loss.backward()
    optimizer.step()
    history.append(loss.mean().item())
""",
    rule="non-scalar-backward",
    error="grad can be implicitly created only for scalar outputs",
    wrong="loss.backward()",
    right="loss.mean().backward()",
    fix=".mean()",
    hovered="loss = ",
    said="not a scalar",
)

# The text before the write is of another length in each position encoding.
RESIDUAL = Bug(
    """\
import torch
from torch import nn

torch.manual_seed(0)
layer = nn.Linear(4, 4)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
inputs, targets = torch.randn(8, 4), torch.randn(8, 4)
history = []
for step in range(20):
    optimizer.zero_grad()
    out = torch.relu(layer(inputs))
    stage = "résidu 残差 😀"; out += inputs
    loss = nn.functional.mse_loss(out, targets)
    loss.backward()
    optimizer.step()
    history.append(loss.item())
""",
    rule="inplace-modifies-saved",
    error="modified by an inplace operation",
    wrong="out += inputs",
    right="out = out + inputs",
    fix="out of place",
    hovered="out +=",
    said="saves it for backward",
)

BUGS = pytest.mark.parametrize("bug", [PER_SAMPLE, RESIDUAL], ids=lambda bug: bug.rule)

# The reduction comes from a file, so only running the program shows the bug.
HIDDEN = PER_SAMPLE.program.replace('"none"', 'open("reduction.txt").read()')
HIDDEN_DATA = {"reduction.txt": "none"}

# The backward is in the script, and its fault is in a package that a test moves into place.
USES_PACKAGE = """\
import torch
from nets.model import Net

loss = Net()(torch.randn(8, 4)).mean()
loss.backward()
"""
PACKAGE = {
    "__init__.py": "",
    "model.py": """\
import torch


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        out = torch.relu(super().forward(x))
        out += x
        return out
""",
}

NEEDS_ARGUMENTS = """\
import argparse

parser = argparse.ArgumentParser()
parser.add_argument("--reduction", required=True)
""" + PER_SAMPLE.program.replace('"none"', "parser.parse_args().reduction")

PASTED_ERRORS = {
    "unsupported format string passed to Tensor.__format__": "invalid-scalar-read",
    "element 1 of tensors does not require grad": "detached-loss",
    "One of the differentiated Tensors does not require grad": "grad-is-none",
    "Expected to have finished reduction": "parameter-without-gradient",
}
UNEXPLAINED = "RuntimeError: stack expects each tensor to be equal size"

GAN = (Path(__file__).parents[2] / "fixtures/flow/gan.py").read_text(encoding="utf-8")


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder
