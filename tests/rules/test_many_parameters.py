"""Parameters that each train under conditions of their own must not make a rule give up."""

import pytest

LAYERS = 22
# Every `a` is tested before any `b`, so a union of the pairs has 2 ** LAYERS nodes.
PROGRAM = "\n".join(
    [
        "import settings_elsewhere as flags",
        f"heads = nn.ModuleList([nn.Linear(4, 3) for _ in range({LAYERS})])",
        "optimizer = torch.optim.SGD([*heads.parameters(), *model.parameters()], lr=0.1)",
        *(f"if flags.a{i}: print()" for i in range(LAYERS)),
        *(f"if not (flags.a{i} and flags.b{i}): heads[{i}].requires_grad_(False)" for i in range(LAYERS)),
        "for _ in range(3):",
        "    out = model(x)",
        *(f"    out = out + heads[{i}](x)" for i in range(LAYERS)),
        "    out.sum().backward()\n",
    ]
)


@pytest.mark.parametrize(
    ("calls", "summary"),
    [
        (["step", "zero_grad"], []),
        (["step"], ["warning missing-zero-grad"]),
        (["zero_grad", "step"], ["warning step-order"]),
    ],
)
def test_the_rules_on_steps_still_judge(calls, summary, workspace):
    opened = workspace.open(PROGRAM + "".join(f"    optimizer.{call}()\n" for call in calls))
    assert not opened.analysis.outcome(opened.path).unjudged
    assert opened.summary == summary
