"""Half-typed code costs its own line."""

import pytest

BUG = 'F.cross_entropy(model(x), y, reduction="none").backward()\n'


@pytest.mark.parametrize(
    "broken",
    [
        "z = model(\n",
        "z = 'open\n",
        "z = x.\n",
        "for i in\n    print(i)\n",
        "if x\n    z = 1\nelse:\n    z = 2\n",
        "def f(a, \n    return a\n",
        "def f():\n",
        "z = foo(1,\n    2 3,\n    4)\n",
        "    z = 1\n",
        "print 'old'\n",
        "try:\n    z = 1\n",
        "else:\n    z = 1\n",
        "@decorator\n",
        '"""Open\n',
        '"""Open\ndef f():\n    """\n    Closed.\n    """\n',
        'def f(a, b=(\n    """Args:\n    a: it\'s a number\n    """\n',
        "if x is None:\n\tz = 1\n        z = 2\n",
        "match z:\n    case 1\n        pass\n",
        "z = = 1\n" * 100,
    ],
    ids=lambda code: code[:24],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_findings_elsewhere_stay(broken, is_first, workspace):
    opened = workspace.open(broken + BUG if is_first else BUG + broken)
    assert opened.summary == ["error non-scalar-backward"]
    assert opened.problem.startswith("syntax error at line")


@pytest.mark.parametrize(
    "code",
    [
        'loss = F.cross_entropy(model(x), y, reduction="none")\nloss = loss.mean(\nloss.backward()\n',
        "for _ in range(9):\n    optimizer.zero_grad(\n    model(x).sum().backward()\n    optimizer.step()\n",
        "with torch.no_grad(\n    model.weight += 1\n",
        "def get():\n    return model(x).sum(\nget().backward()\n",
    ],
)
def test_a_broken_line_brings_no_finding(code, workspace):
    opened = workspace.open(code)
    assert opened.problem.startswith("syntax error")
    assert opened.summary == []


@pytest.mark.parametrize(
    "code",
    [
        "for i in range(3\n    {}",
        "if max(1,\n       2\n    {}",
        "try:\n    {}",
        "def f():\n    z = 1\nz = (\n    w = 2\n    {}f()\n",
        "def f():\n        z = 1\n    w = 2\n    {}f()\n",
        "match 1:\n    case [\n        {}",
    ],
)
def test_the_block_around_a_broken_line_is_still_checked(code, workspace):
    assert "error non-scalar-backward" in workspace.open(code.format(BUG)).summary
