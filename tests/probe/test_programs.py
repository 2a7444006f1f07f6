"""What is run: scripts, modules, calls, notebooks and unsaved texts, and what keeps them from running."""

import json

import pytest
from probing import STEP, Probed, probe

from gradsight.probe.entry import script_for
from gradsight.project.files import Project
from harness import IMPORTS, PRELUDE

BLOCK = """
    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.first, self.conv = nn.ReLU(inplace=True), nn.Conv2d(width, width, 3, padding=1)
        def forward(self, x, mask=None):
            out = self.conv(self.first(x)).relu()
            out += x
            return {"out": out}
    if __name__ == "__main__":
        raise SystemExit("not imported")
"""
CALL = "Block(4)(torch.randn(2, 4, 8, 8))"


def test_a_call_adds_the_backward(tmp_path):
    assert probe(tmp_path, BLOCK, IMPORTS, call=CALL).summary == [("inplace-modifies-saved", "out += x")]
    probe(tmp_path, BLOCK.replace("out += x", "out = out + x"), IMPORTS, call=CALL).assert_passes()


def test_a_fault_in_the_call_itself_is_not_blamed_on_the_file(tmp_path):
    code = BLOCK.replace("out += x", "return out")
    (seen,) = probe(tmp_path, code, IMPORTS, call=CALL + ".add_(1)").result.findings
    assert "in the probed call" in seen.finding.message and seen.fixes == []


def test_an_input_of_a_call_may_be_plain_data(tmp_path):
    code = BLOCK.replace("out += x", "mask.numpy()")
    probe(tmp_path, code, IMPORTS, call=CALL[:-1] + ", torch.ones(2))").assert_passes()


@pytest.mark.parametrize(
    ("call", "words"),
    [("Block(4)", "gives a Block"), ("Block(", "no Python expression"), ("Blok()", "NameError")],
)
def test_a_call_that_gives_no_output_is_inconclusive(call, words, tmp_path):
    probed = probe(tmp_path, BLOCK, IMPORTS, call=call)
    assert probed.verdict == "inconclusive" and words in probed.reason


def test_the_script_is_run_as_python_runs_it(tmp_path):
    code = """
        import pickle, sys
        class Options: pass
        assert sys.argv == [__file__, "--rate", "a b"] and __name__ == "__main__" and sys.stdin.read() == ""
        pickle.dumps([Options(), open])
        model(x).sum().backward()
        sys.exit(0)
    """
    probe(tmp_path, code, args=("--rate", "a b")).assert_passes()


def test_unsaved_texts_apply_to_imported_modules(workspace):
    library = workspace.write("pkg/loss.py", "def loss_of(out):\n    return out.sum( )\n")
    script = workspace.write(
        "pkg/train.py", "from .loss import loss_of\nloss_of(model(x)).backward()\n", PRELUDE
    )
    saved = library.read_text()
    Probed(script, root=workspace.root).assert_passes()
    probed = Probed(script, root=workspace.root, unsaved={library: saved.replace("( )", "(1)")})
    assert probed.summary == [("non-scalar-backward", "loss_of(model(x)).backward()")]
    assert library.read_text() == saved and probed.result.files == {library, script}


def test_a_text_that_was_never_saved_runs_with_its_coding(tmp_path):
    path, text = (
        tmp_path / "Untitled-1",
        "# coding: latin-1\n" + PRELUDE + "é = 'é'; eval('model(x)').backward()\n",
    )
    (finding,) = Probed(path, unsaved={path: text}).findings
    assert finding.span.start == (8, 10) and not path.exists()


def test_a_notebook_runs_without_its_magics(tmp_path):
    cells = [
        "%matplotlib inline\n" + PRELUDE,
        "import asyncio\nawait asyncio.sleep(0)\n!ls",
        "eval('model(x)').backward()",
    ]
    path = tmp_path / "train.ipynb"
    path.write_text(
        json.dumps({"nbformat": 4, "cells": [{"cell_type": "code", "source": cell} for cell in cells]})
    )
    probed = Probed(path)
    assert probed.summary == [("non-scalar-backward", cells[-1])]
    assert probed.reason == "non-scalar-backward at line 1 of cell 3 in train.ipynb."


SET_UP = {
    "open('data/train.csv')": ("FileNotFoundError at train.py:7", "Put the data in place"),
    "import absent_package": ("No module named 'absent_package'", "Install what is missing"),
    "import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\np.parse_args()": (
        "required: data",
        "after `--`",
    ),
    "torch.empty(2**60, dtype=torch.uint8)": ("out of memory", "smaller batch"),
    "import os\nos.environ['LOCAL_RANK']": ("KeyError", "torchrun"),
    "assert torch.cuda.device_count() > 99": ("assert torch.cuda", "more of a GPU"),
    "input()": ("EOFError", "no input"),
    "def broken(:": ("SyntaxError at train.py:7", "Correct it"),
    "x @ x": ("RuntimeError at train.py:7: mat1 and mat2", "probe again"),
    "model(x)": ("without a backward", "--call"),
    "F.cross_entropy(model(x).detach(), y)": ("without a backward", "--call"),
    STEP + "raise ValueError('late')": ("ValueError at train.py:9: late", "probe again"),
}


@pytest.mark.parametrize("code", SET_UP)
def test_a_failed_set_up_gives_its_cause_and_what_to_try(code, tmp_path):
    probed = probe(tmp_path, code)
    assert probed.verdict == "inconclusive" and all(words in probed.reason for words in SET_UP[code]), (
        probed.reason
    )


def test_a_pure_evaluation_passes_and_says_so(tmp_path):
    code = "with torch.no_grad():\n    F.mse_loss(nn.Linear(1, 1)(torch.ones(1)), torch.ones(1))\n"
    probed = probe(tmp_path, code, IMPORTS)
    assert probed.verdict == "passed" and "no backward" in probed.reason
    assert probe(tmp_path, code).verdict == "inconclusive"  # it has an optimizer, so it was meant to train


def test_an_evaluation_in_grad_mode_passes_only_if_it_has_no_backward_to_miss(tmp_path):
    code = "loss = F.mse_loss(nn.Linear(1, 1)(torch.ones(1)), torch.ones(1))\n"
    probed = probe(tmp_path, code, IMPORTS)
    assert probed.verdict == "passed" and "no backward" in probed.reason
    assert probe(tmp_path, code + "if loss < 0:\n    loss.backward()\n", IMPORTS).verdict == "inconclusive"


def test_which_script_runs_for_a_library(workspace):
    losses = workspace.write("pkg/losses.py", "def loss(out):\n    return out\n")
    workspace.write("pkg/__init__.py", "")
    engine = workspace.write(
        "pkg/engine.py", "from . import losses\ndef fit(m):\n    losses.loss(m).backward()\n"
    )
    workspace.write("export.py", "import pkg.losses\nif __name__ == '__main__':\n    print(1)\n")
    workspace.write("tests/test_fit.py", "from pkg.engine import fit\nfit(1)\n")
    train = workspace.write("scripts/train.py", "from pkg.engine import fit\nfit(1)\n")
    lone = workspace.write("lone.py", "def unused():\n    pass\n")
    project, entry = Project(workspace.root), workspace.root / "entry.py"
    assert [script_for(project, path) for path in (losses, engine, train, lone)] == [
        train,
        train,
        train,
        None,
    ]
    assert [script_for(project, path, entry) for path in (losses, train)] == [entry, train]


def test_a_script_is_chosen_for_what_it_calls_and_not_for_their_names(workspace):
    losses = workspace.write("losses.py", "def loss(out):\n    return out\n")
    workspace.write("loop.py", "import losses\ndef go(m):\n    losses.loss(m).backward()\n")
    workspace.write(
        "a.py",
        "import losses\ndef train_split():\n    return 1\nif __name__ == '__main__':\n    train_split()\n",
    )
    workspace.write("b.py", "import losses\nfrom os import times as run_training\nstart = run_training()\n")
    script = workspace.write("c.py", "from loop import go as start\nresult = start(1)\n")
    assert script_for(Project(workspace.root), losses) == script
