"""What a rule finds follows from the values, however the code is spelled."""

import pytest

from harness import run

LOOP = """
def add(a, b):
    return a + b
total = torch.zeros(())
for _ in range(3):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    {}
"""


@pytest.mark.parametrize(
    "update",
    [
        "total += loss",
        "total.add_(loss)",
        "total: torch.Tensor = total + loss",
        "part = 0.9 * total\n    total = part + loss",
        "part = total + loss\n    total = 0.9 * part",
        "total = add(total, loss)",
    ],
)
def test_a_running_total_keeps_the_graph_in_any_form(update, workspace):
    opened = workspace.open(LOOP.format(update))
    assert opened.summary == ["warning graph-retained"] and "loss" in opened.line(opened.findings[0].span)
    assert not run(opened.fixed())["total"].requires_grad


@pytest.mark.parametrize("update", ["total = loss", "total = total.detach() + loss", "total = add(0, loss)"])
def test_the_latest_value_is_no_running_total(update, workspace):
    assert workspace.open(LOOP.format(update)).summary == []


def test_a_total_that_a_function_hands_back_is_reported_once(workspace):
    code = """
        def epoch(total, scale):
            for _ in range(4):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                total += scale * loss
            return total, scale
        def train(epochs, scale):
            total = 0
            for _ in range(epochs):
                total, scale = epoch(total, scale)
    """
    opened = workspace.open(code)
    assert [opened.line(finding.span) for finding in opened.findings] == ["total += scale * loss"]


def test_two_totals_through_one_helper_are_both_reported(workspace):
    code = "other = 0\n" + LOOP.format("total = add(total, loss)\n    other = add(other, 2 * loss)")
    assert workspace.open(code).summary == ["warning graph-retained"] * 2


@pytest.mark.parametrize("option", ["batch", "GPUs", "size"])
def test_the_name_of_a_size_does_not_make_it_a_batch(option, workspace):
    code = f"def main({option}=4):\n    print(model(torch.randn({option}, 4))[:, 0].item())\n"
    other = workspace.open(code.replace(option, "count"), name="other.py")
    assert workspace.open(code).summary == other.summary


def test_the_batch_of_a_loader_is_many(workspace):
    code = """
        data = torch.utils.data.TensorDataset(torch.randn(unknown(), 4))
        for (batch,) in torch.utils.data.DataLoader(data, batch_size=8):
            print(model(batch)[:, 0].item())
    """
    assert workspace.open(code).summary == ["warning invalid-scalar-read"]
