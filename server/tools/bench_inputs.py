"""What the benchmark runs on and against. Downloads are kept in build/bench."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from compare_repositories import export

STORE = Path(__file__).resolve().parents[2] / "build" / "bench"
SCRATCH = tempfile.TemporaryDirectory()  # outside this project, whose .gitignore would hide what is in it
TIMM_REPOSITORY = ("huggingface/pytorch-image-models", "aa4b5850c1543fa488abf260f18390eda46cf85d")

_PART = """
class Block{0}(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def forward(self, x):
        out = self.inner(torch.relu(x))
        out += x
        return out


def train{0}(loader):
    model = Block{0}()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets, reduction="{1}")
        loss.backward()
        optimizer.step()

"""


def installed(requirement: str, *options: str) -> Path:
    """Install each package apart: jedi-language-server needs an older pygls, and timm needs torchvision."""
    folder = STORE / requirement.replace("==", "-")
    if not folder.exists():
        partial = folder.with_name("partial")
        shutil.rmtree(partial, ignore_errors=True)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(partial), *options]
        subprocess.run([*command, requirement], check=True)
        partial.rename(folder)
    return folder


def pyrefly() -> str:
    return str(installed("pyrefly==1.5.3") / "bin" / "pyrefly")


def repository(clones: Path, name: str, commit: str) -> Path:
    """The code and configs of one commit."""
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name)).resolve() / name.partition("/")[2]
    export(clones / name.replace("/", "+"), commit, folder)
    return folder


def generated(folder: Path, files: int, parts: int, wrong: int) -> Path:
    """A project in which each file has `parts` training loops, of which `wrong` have a bug."""
    folder.mkdir()
    for index in range(files):
        header = "import torch\nfrom torch import nn\n"
        if index:
            header += f"from part{index - 1} import Block{(index - 1) * parts}\n"
        body = "".join(
            _PART.format(index * parts + part, "none" if part < wrong else "mean") for part in range(parts)
        )
        (folder / f"part{index}.py").write_text(header + body)
    return folder


def faulty(folder: Path, findings: int) -> Path:
    """A folder with one script, in which each of many lines has a finding with a fix."""
    head = "import torch\nmodel, x = torch.nn.Linear(4, 3), torch.randn(8, 4)\n"
    lines = (f"o{n} = torch.relu(model(x)); o{n} += 1; o{n}.sum().backward()\n" for n in range(findings))
    folder.mkdir()
    (folder / "train.py").write_text(head + "".join(lines))
    return folder
