"""Train a small classifier, with gradient accumulation."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    """
    Two layers, and a skip around the second.
    """

    def __init__(self, width: int = 16):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(8, width),
            nn.ReLU(),
        )
        self.mix = nn.Linear(width, width)
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        hidden = self.body(x)
        hidden = hidden + self.mix(hidden)
        return self.head(hidden)


@torch.no_grad()
def shrink(model, factor):
    for weight in model.parameters():
        weight *= factor


def train(model, batches, optimizer, every):
    """One epoch."""
    total = 0.0
    for index, (x, y) in enumerate(batches):
        loss = F.cross_entropy(model(x), y, reduction="none")
        loss = loss.mean() / every
        loss.backward()
        if (index + 1) % every == 0:
            optimizer.step()
            optimizer.zero_grad()
        total += loss.item()
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--every", type=int, default=2)
    args = parser.parse_args()
    net = Net()
    sgd = torch.optim.SGD(net.parameters(), lr=0.1)
    data = [(torch.randn(4, 8), torch.randint(3, (4,))) for _ in range(4)]
    try:
        print(f"loss {train(net, data, sgd, args.every):.3f}")
    except KeyboardInterrupt:
        print("stopped")
    else:
        shrink(net, 0.99)
