"""An `(N, N)` tensor against a column is a slip only if a broadcast made it square."""

import pytest

from harness import IMPORTS

SQUARE = """
heads, x = nn.Linear(4, 3), torch.randn(3, 4)
column, vector = torch.randn(3, 1), torch.randn(3)
F.smooth_l1_loss({}).backward()
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("heads(x), column", []),
        ("heads(x).tanh() * 2, column", []),
        ("heads(x)[:, :1], column + vector", ["warning loss-broadcast"]),
        ("heads(x)[:, :1] + vector, column", ["warning loss-broadcast"]),
    ],
)
def test_a_batch_as_large_as_a_layer_is_wide_is_no_slip(workspace, arguments, expected):
    assert workspace.open(SQUARE.format(arguments), IMPORTS).summary == expected
