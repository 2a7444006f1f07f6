import pytest

from gradsight.ide.lenses import backward_calls


@pytest.mark.parametrize(
    ("code", "lines"),
    [
        ("def go(loss):\n    (loss / 2).backward()\ngo(F.mse_loss(model(x), x))\n", [2, 3]),
        ("def go(v):\n    v.backward()\ndef f():\n    return model(x).sum()\nv = f()\ngo(v)\n", [2, 6]),
        ("def backward_pass():\n    model(x).sum().backward()\nbackward_pass()\n", [2]),
    ],
)
def test_a_call_gets_a_lens_if_it_hands_on_a_loss_whatever_its_name(code, lines, workspace):
    opened = workspace.open(code)
    found = [opened.line(span) for span in backward_calls(opened.analysis, opened.path)]
    assert found == [code.split("\n")[line - 1].strip() for line in lines]
