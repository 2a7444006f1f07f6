"""Which detached terms are meant, whatever their spelling. PyTorch says what each sum trains."""

import pytest
import torch

from harness import PRELUDE, run

TERMS = """\
soft = F.cross_entropy(model(x), y)
hard = F.mse_loss(model(x), torch.zeros(8, 3))
"""
STRAIGHT_THROUGH = [
    "loss = hard.detach() + soft - soft.detach()",
    "loss = soft + (hard - soft).detach()",
    "loss = hard.data - soft.data + soft",
    "zero = soft - soft.detach()\nloss = hard.detach() + zero",
    "value = hard.detach() + soft\nloss = value - soft.detach()",
    "loss = hard.detach() + soft + -soft.detach()",
    "loss = hard.detach() + soft + soft.detach() * -1.0",
    "loss = torch.add(hard.detach() + soft, soft.detach(), alpha=-1)",
    "loss = hard.detach().add(torch.sub(soft, torch.detach(soft)))",
    "loss = sum([hard.detach(), soft, soft.detach().neg()])",
    "loss = hard.detach() + soft\nloss -= soft.detach()",
    "loss = hard.item() + soft - soft.detach()",
    "def gradient_of(t): return t - t.detach()\nloss = hard.detach() + gradient_of(soft)",
    "with torch.no_grad(): value = hard * 1\nloss = value + soft - soft.detach()",
    "out = model(x)\nloss = hard.detach() + F.cross_entropy(out, y) - F.cross_entropy(out, y).detach()",
]


def gradient(code):
    return run(PRELUDE + code)["model"].weight.grad


@pytest.mark.parametrize("total", STRAIGHT_THROUGH)
def test_a_straight_through_estimate_is_meant(total, workspace):
    code = f"{TERMS}{total}\nloss.backward()\n"
    assert "warning detached-loss" not in workspace.open(code).summary
    seen = run(PRELUDE + code)
    assert seen["loss"].item() == pytest.approx(seen["hard"].item(), abs=1e-5)
    assert torch.allclose(seen["model"].weight.grad, gradient(f"{TERMS}soft.backward()"))


@pytest.mark.parametrize("total", ["soft - hard.detach()", "soft.sub(hard.data)", "-hard.detach() + soft"])
def test_a_baseline_is_meant(total, workspace):
    assert workspace.open(f"{TERMS}({total}).backward()").summary == []


@pytest.mark.parametrize(
    "total",
    [
        "(2 - 1) * soft + 0.3 * hard.detach()",
        "soft + hard.detach() - 1",
        "soft + hard.detach()  # - soft.detach()",
        "soft + (model(x) - 1).pow(2).mean().detach()",
        "soft + soft.detach()",
        "soft - (-soft.detach()) + hard.detach()",
    ],
)
def test_another_minus_sign_excuses_nothing(total, workspace):
    code = f"{TERMS}loss = {total}\nloss.backward()\n"
    assert "warning detached-loss" in workspace.open(code).summary
    assert torch.allclose(gradient(code), gradient(f"{TERMS}soft.backward()"))
