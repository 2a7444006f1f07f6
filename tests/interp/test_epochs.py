"""A second epoch is left out only where it would show nothing new."""

import itertools

import pytest

from gradsight.domain.events import Backward
from gradsight.interp import epochs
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
BEFORE = ["total = 0", "total = 0; model.train()", "total = 0; optimizer.zero_grad()"]
INSIDE = ["total += loss.item()", "total += loss", "history.append(loss)"]
CRASHES = ["model.requires_grad_(False)", "torch.set_grad_enabled(False)", "extra = loss", "extra += loss"]
AFTER = ["print(epoch, total)", "history.append(total)", "mean = total / 8", "model.eval()", *CRASHES]


def program(before=BEFORE[0], inside=INSIDE[0], after=AFTER[0]):
    return PROGRAM.format(before=before, inside=inside, after=after)


def backward_calls(opened):
    return len(opened.analysis.trace(opened.path).all(Backward))


def test_an_epoch_that_only_counts_and_prints_runs_once(workspace):
    plain = backward_calls(workspace.open(program()))
    assert plain < backward_calls(workspace.open(program(after="model.eval()")))


@pytest.mark.parametrize("after", CRASHES)
def test_what_breaks_the_second_epoch_is_found(workspace, after):
    import torch

    with torch.enable_grad(), pytest.raises(RuntimeError, match=r"does not require grad|a second time"):
        run(PRELUDE + program(after=after))
    assert any(finding.severity == "error" for finding in workspace.open(program(after=after)).findings)


def test_later_code_sees_the_last_epoch(workspace):
    code = program() + "if epoch == 0:\n    loss.backward()\n"
    run(PRELUDE + code)
    assert workspace.open(code).summary == []


def test_the_findings_are_those_of_two_epochs(workspace, monkeypatch):
    def findings():
        programs = (program(*parts) for parts in itertools.product(BEFORE, INSIDE, AFTER))
        return [[(f.span, f.message) for f in workspace.open(code).findings] for code in programs]

    shortened = findings()
    monkeypatch.setattr(epochs, "only_continues", lambda *_: False)
    assert findings() == shortened and any(shortened)
