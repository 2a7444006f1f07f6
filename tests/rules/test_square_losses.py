"""An `(N, N)` tensor in a loss is a slip only if a column was broadcast against a vector to make it."""

import pytest

from harness import IMPORTS, run

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")
START = IMPORTS + (
    "heads, value, x, y = nn.Linear(4, 3), nn.Linear(4, 1), torch.randn(3, 4), torch.arange(3)\n"
    "W, offsets = nn.Parameter(torch.randn(4, 3)), nn.Parameter(torch.randn(3))\n"
    "column, vector, z = torch.randn(3, 1), torch.randn(3), nn.Linear(4, 5)(x)\n"
)
AS_WIDE_AS_THE_BATCH = [
    "heads(x)",
    "heads(x).tanh() * 2",
    "x @ W",
    "x.mm(W) + offsets",
    "torch.addmm(offsets, x, W)",
    "torch.einsum('bi,ik->bk', x, W)",
    "nn.Linear(1, 3)(column)",
    "column @ W[:1]",
    "nn.Embedding(5, 3)(y)",
    "W[y]",
    "nn.Linear(4, 9)(x[0]).view(3, 3)",
    "torch.stack([value(x)[:, 0], vector, vector], 1)",
    "torch.cat([value(x), column, column], 1)",
    "value(x).expand(3, 3)",
    "value(x).repeat(1, 3)",
    "value(x) + x @ W",
    "value(x) + offsets",
    "value(x) * (2 * offsets.exp()).cumsum(0)",
    "(x @ W) * (column + vector)",
    "(column + vector) @ W[:3]",
    "value(x) - value(x).T",
    "value(x) - vector[None]",
    "(s := value(x)[:, 0])[:, None] - s",
]
SLIPS = [
    "value(x), column + vector",
    "value(x) + vector, column",
    "F.softplus(value(x) + vector).tanh() * 2, column",
    "value(x), (vector + 0.9 * value(x)).detach()",
    "value(x), (vector + 0.9 * column).to(x.device).double().type_as(x)",
    "value(x), vector.unsqueeze(1) + value(x).detach().max(1)[0]",
    "value(x), (column + vector) * (1 - column) + 0.1 * (column * vector)",
    "value(x), torch.where(vector > 0, column, 0.0)",
    "value(x), torch.add(column, other=vector)",
    "value(x), column + torch.rand(1, 3)",
    "value(x), column + vector * offsets[0]",
    "value(x) + (vector + offsets), column",
]
EACH = "each = F.cross_entropy(heads(x), y, reduction='none')\n"
RIGHT = {
    "contrastive logits": "s = z @ z.T / 0.07\nloss = F.cross_entropy(s, y) + F.cross_entropy(s.T, y)",
    "supervised contrastive": "s, same = z @ z.T, (y.view(-1, 1) == y).float()\n"
    "s = s - s.max(1, keepdim=True)[0].detach()\n"
    "log_prob = s - s.exp().sum(1, keepdim=True).log()\n"
    "loss = -((same * log_prob).sum(1) / same.sum(1)).mean()",
    "sigmoid pairs": "loss = F.binary_cross_entropy_with_logits(z @ z.T, (y[:, None] == y).float())",
    "hardest negatives": "s = z @ z.T\nloss = (0.2 + s - s.diag().view(-1, 1)).clamp(min=0).mean()",
    "attention": "a = (z @ z.T / 5**0.5).softmax(-1)\nloss = F.mse_loss(a @ value(x), column)",
    "additive attention": "a = (value(x) + heads(x)[:, 0]).softmax(1)\nloss = F.mse_loss(a @ column, column)",
    "Gram matrices": "loss = F.mse_loss(z @ z.T, x @ x.T) + (z @ z.T - torch.eye(3)).pow(2).sum()",
    "squared distances": "n = z.pow(2).sum(1, keepdim=True)\n"
    "loss = F.mse_loss(n + n.view(-1) - 2 * z @ z.T, torch.cdist(x, x))",
    "distances against a radius each": "n = z.pow(2).sum(1, keepdim=True)\n"
    "loss = F.l1_loss(n + n[:, 0] - 2 * z @ z.T, column)",
    "cosines": "n = z.norm(dim=1, keepdim=True)\nloss = F.mse_loss(z @ z.T / (n * n[:, 0]), torch.eye(3))",
    "ranking": "s = value(x)\nloss = F.softplus(-(s - s[:, 0]) * (column - column[:, 0]).sign()).mean()",
    "ranking against fixed scores": "s = value(x)\nloss = (s - s.detach().squeeze(1)).relu().mean()",
    "weighted pairs": "loss = ((z @ z.T - x @ x.T) ** 2 * vector[:, None] * vector).mean()",
    "weighted pairs, the weights first": "loss = (vector[:, None] * vector * (z @ z.T) ** 2).mean()",
    "products of losses": EACH + "loss = (each[:, None] * each).mean()",
    "quantiles": "e = column - x @ W\nt = torch.linspace(0.1, 0.9, 3)\n"
    "loss = torch.max(t * e, (t - 1) * e).mean()",
    "quantile regression": "q = heads(x)\ne = column.unsqueeze(1) - q.unsqueeze(2)\nloss = e.abs().mean()",
    "class weights": "loss = -(heads(x).log_softmax(1) * F.one_hot(y, 3) * vector).sum(1).mean()",
    "sample weights": "loss = (F.mse_loss(x @ W, torch.rand(3, 3), reduction='none') * column).mean()",
    "a mixture": "d = torch.distributions.Normal(x @ W, 1.0)\n"
    "loss = -(d.log_prob(column) + heads(x).log_softmax(1)).logsumexp(1).mean()",
    "soft bins": "bins = torch.linspace(-1, 1, 3)\n"
    "loss = F.cross_entropy(heads(x), (-(column - bins) ** 2).softmax(1))",
    "ordinal thresholds": "above = (column > vector).float()\n"
    "loss = F.binary_cross_entropy_with_logits(value(x) - offsets, above)",
    "a dueling head": "a = heads(x)\nq = value(x) + a - a.mean(1, keepdim=True)\n"
    "loss = F.mse_loss(q.gather(1, y[:, None]), column)",
}


@pytest.mark.parametrize("square", AS_WIDE_AS_THE_BATCH)
def test_a_square_that_no_slip_made_is_left_alone(square, workspace):
    opened = workspace.open(f"square = {square}\nF.smooth_l1_loss(square, column).backward()", START)
    assert run(opened.text)["square"].shape == (3, 3)
    assert opened.summary == []


@pytest.mark.parametrize("pair", SLIPS)
def test_a_column_broadcast_against_a_vector_is_found(pair, workspace):
    opened = workspace.open(f"a, b = {pair}\nF.smooth_l1_loss(a, b).backward()", START)
    made = run(opened.text)
    assert {made["a"].shape, made["b"].shape} == {(3, 3), (3, 1)}
    assert opened.summary == ["warning loss-broadcast"]


def test_a_slip_on_one_branch_names_the_option(workspace):
    code = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--shifted", action="store_true")
        square = value(x) + vector if parser.parse_args().shifted else x @ W
        F.smooth_l1_loss(square, column).backward()
    """
    (finding,) = workspace.open(code, START).findings
    assert finding.message.endswith("when `parser.parse_args().shifted` is true.")


@pytest.mark.parametrize("name", RIGHT)
def test_losses_over_square_tensors_are_left_alone(name, workspace):
    opened = workspace.open(RIGHT[name] + "\nloss.backward()", START)
    run(opened.text)
    assert opened.summary == []
