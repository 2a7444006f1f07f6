"""A project in which many scripts share two helpers, and one script in each case shows a fault there."""

_TRAIN = """\
import torch
from lib.engine import step
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
step(model, torch.nn.CrossEntropyLoss(reduction={!r}), optimizer, torch.randn(8, 4), torch.randint(3, (8,)))
"""
FILES = {
    "pyproject.toml": "",
    "lib/util.py": "def scale(t):\n    t *= 2\n    return t\n",
    "lib/engine.py": """\
def step(model, criterion, optimizer, x, y):
    optimizer.zero_grad()
    loss = criterion(model(x), y)
    loss.backward()
    optimizer.step()
""",
    "scripts/use.py": """\
import torch
from lib.util import scale
model = torch.nn.Linear(4, 3)
scale(torch.sigmoid(model(torch.randn(2, 4)))).sum().backward()
""",
    "scripts/prepare.py": """\
import torch
from lib.util import scale
data = torch.ones(3)
scale(data)
print(data)
""",
    **{f"scripts/train{number:02}.py": _TRAIN.format("mean") for number in range(11)},
    "scripts/train11.py": _TRAIN.format("none"),
}
