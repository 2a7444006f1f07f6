"""A script whose finding depends on which module `losses` it gets."""

SCRIPT = """\
import torch
from losses import criterion
loss = criterion(torch.nn.Linear(4, 3)(torch.randn(8, 4)), torch.randint(3, (8,)))
loss.backward()
"""
UNREDUCED = """\
from torch.nn.functional import cross_entropy

def criterion(scores, labels):
    return cross_entropy(scores, labels, reduction="none")
"""
REDUCED = UNREDUCED.replace("none", "mean")
