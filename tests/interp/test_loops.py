"""Loops are sampled, and the samples show what goes wrong from one pass to the next."""

import pytest

from gradsight.interp.core import loops
from harness import PRELUDE, run

PROGRAM = """
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=1)
history, extra = [], 0
for epoch in range(5):
    {before}
    for a, b in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(a), b) + extra
        loss.backward()
        optimizer.step()
        {inside}
    {after}
"""
CRASHES = ["model.requires_grad_(False)", "torch.set_grad_enabled(False)", "extra = loss", "extra += loss"]


def program(before="total = 0", inside="total += loss.item()", after="print(epoch, total)"):
    return PROGRAM.format(before=before, inside=inside, after=after)


@pytest.mark.parametrize("after", CRASHES)
def test_what_breaks_the_second_epoch_is_found(workspace, after):
    import torch

    with torch.enable_grad(), pytest.raises(RuntimeError, match=r"does not require grad|a second time"):
        run(PRELUDE + program(after=after))
    assert any(finding.severity == "error" for finding in workspace.open(program(after=after)).findings)


@pytest.mark.parametrize("costly", [0, loops.COSTLY_EPOCH_STEPS])
def test_later_code_does_not_see_the_first_epoch(workspace, monkeypatch, costly):
    monkeypatch.setattr(loops, "COSTLY_EPOCH_STEPS", costly)
    code = program() + "(model(x) if epoch == 0 else model(x).sum()).backward()\n"
    run(PRELUDE + code)
    assert workspace.open(code).summary == []


def test_the_work_on_nested_loops_does_not_double_with_each(workspace):
    nest = "".join(f"{' ' * level}for a{level} in os.listdir():\n" for level in range(24))
    opened = workspace.open(f"import os\n{nest}{' ' * 24}x = x * 2\nmodel(x).backward()")
    assert opened.summary == ["error non-scalar-backward"]
    assert opened.analysis.outcome(opened.path).coverage.steps < 3 * loops.COSTLY_PASS_STEPS


def test_a_costly_loop_around_an_accumulating_one_still_repeats(workspace, monkeypatch):
    monkeypatch.setattr(loops, "COSTLY_EPOCH_STEPS", 0)
    code = """
    for step in range(100):
        for part in range(2):
            (F.cross_entropy(model(x), y) / 2).backward()
        optimizer.step()
    """
    assert workspace.open(code).summary == ["warning missing-zero-grad"]
