"""What `make demo` shows, and that PyTorch agrees."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradsight.syntax.text import Edit, Position, Span, apply_edits

DEMO = Path(__file__).parents[2] / "fixtures" / "demo"


@pytest.fixture(scope="module")
def findings():
    command = [sys.executable, "-m", "gradsight", "check", "--output-format", "json", "."]
    done = subprocess.run(command, cwd=DEMO, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (1, "")
    found = json.loads(done.stdout)
    assert [item["path"] for item in found] == ["data_parallel.py", "depth_loss.py", "per_sample_loss.py"]
    return {item["path"]: item for item in found}


def line_of(place):
    return (DEMO / place["path"]).read_text().splitlines()[place["line"] - 1].strip()


def is_linked(finding, code):
    return any(code in line_of(related) for related in finding["related"])


def run_fixed(finding):
    path = DEMO / finding["path"]
    edits = [
        Edit(
            Span(path, Position(e["line"], e["column"]), Position(e["end_line"], e["end_column"])), e["text"]
        )
        for e in finding["fixes"][0]["edits"]
    ]
    names = {"__name__": "fixed"}
    exec(apply_edits(path.read_text(), edits), names)
    return names


def test_per_sample_loss(findings):
    found = findings["per_sample_loss.py"]
    assert (found["rule"], found["severity"]) == ("non-scalar-backward", "error")
    assert line_of(found) == "loss.backward()"
    assert is_linked(found, 'reduction="none"')
    with pytest.raises(RuntimeError, match="only for scalar outputs"):
        runpy.run_path(str(DEMO / "per_sample_loss.py"))
    assert run_fixed(found)["step"] == 19


def test_data_parallel(findings):
    found = findings["data_parallel.py"]
    assert (found["rule"], found["severity"]) == ("non-scalar-backward", "warning")
    assert line_of(found) == "loss.backward()"
    assert "two or more GPUs" in found["message"]
    assert is_linked(found, "nn.DataParallel")
    assert run_fixed(found)["step"] == 19


def test_depth_loss(findings):
    found = findings["depth_loss.py"]
    assert found["rule"] == "inplace-modifies-saved"
    assert line_of(found).startswith("depth[i, j] = ")
    assert is_linked(found, "self.normalise(predicted)")

    leaf, measured = (torch.rand(2, 1, 4, 4) * 12).requires_grad_(), torch.rand(2, 1, 4, 4)
    broken = runpy.run_path(str(DEMO / "depth_loss.py"))["DepthLoss"]()(leaf * 1, measured)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        broken.backward()

    near = leaf.clamp(0, 10) / 10
    meant = (leaf - measured).square().mean() + 0.1 * near.diff().abs().mean()
    fixed = run_fixed(found)["DepthLoss"]()(leaf * 1, measured)
    torch.testing.assert_close(fixed, broken)
    torch.testing.assert_close(torch.autograd.grad(fixed, leaf), torch.autograd.grad(meant, leaf))
