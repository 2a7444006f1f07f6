"""A backward or a step is missing only if no code that the analysed passes skipped may call it."""

import textwrap

import pytest
import torch

from harness import PRELUDE, run

LOOP = """\
def update():
    optimizer.step()
def differentiate(value):
    value.backward()
start = model.weight.detach().clone()
for count in range(60):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
{body}
"""
WAITING = [
    "if 40 < count < 50: CALL",
    "if not 40 < count < 50: pass\nelse: CALL",
    "for _ in [0]:\n    if not 40 < count < 50: continue\n    CALL",
    "40 < count < 50 and CALL",
    "if 40 < count < 50 and CALL: pass",
    "CALL if 40 < count < 50 else None",
    "match count // 10:\n    case 0 | 5: pass\n    case _: CALL",
    "try: [0][count]\nexcept IndexError: CALL",
    "for _ in [0] if 40 < count < 50 else []: CALL",
]
ABSENT = [
    "# CALL",
    "note = 'CALL'",
    "def unrelated(optimizer, loss, n):\n    if n > 0: CALL",
    "if count == 50: print(count)  # CALL",
]
CALLS = [
    ("loss.backward()\n{}", "optimizer.step()"),
    ("loss.backward()\n{}", "update()"),
    ("{}\noptimizer.step()", "loss.backward()"),
    ("{}\noptimizer.step()", "differentiate(loss)"),
]


def program(around, place, call):
    return LOOP.format(body=textwrap.indent(around.format(place.replace("CALL", call)), "    "))


def trains(code):
    seen = run(PRELUDE + code)
    return not torch.equal(seen["start"], seen["model"].weight)


@pytest.mark.parametrize(("around", "call"), CALLS)
@pytest.mark.parametrize("place", WAITING)
def test_a_call_that_waits_is_not_missing(around, place, call, workspace):
    code = program(around, place, call)
    assert workspace.open(code).summary == []
    assert trains(code)


@pytest.mark.parametrize(("around", "call"), CALLS)
@pytest.mark.parametrize("place", ABSENT)
def test_a_call_that_cannot_run_is_missing(around, place, call, workspace):
    code = program(around, place, call)
    assert workspace.open(code).summary == ["warning step-order"]
    assert not trains(code)


def test_a_step_of_another_optimizer_that_was_seen_excuses_nothing(workspace):
    other = "other = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1)\n"
    code = other + program("loss.backward()\n{}", "if count == 0: CALL", "other.step()")
    assert workspace.open(code).summary == ["warning step-order"]
    assert not trains(code)


@pytest.mark.parametrize(
    "test",
    ["schedule is None", "not schedule", "not isinstance(schedule, StepLR)", "not schedule or schedule is x"],
)
def test_a_step_that_the_set_up_rules_out_is_missing(test, workspace):
    setup = "from torch.optim.lr_scheduler import StepLR\nschedule = StepLR(optimizer, 9)\n"
    code = setup + program("loss.backward()\n{}", f"if {test}: CALL", "optimizer.step()")
    assert workspace.open(code).summary == ["warning step-order"]
    assert not trains(code)


def test_gradients_are_not_cleared_early_on_runs_without_a_step(workspace):
    code = """
    import os
    trains = os.path.exists("train")
    for _ in range(3):
        if not trains:
            F.cross_entropy(model(x), y).backward()
        optimizer.zero_grad()
        if trains:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    """
    assert workspace.open(code).summary == []
