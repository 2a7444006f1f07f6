"""Right programs that meet a rule's pattern by chance, and their wrong neighbours. Torch runs each."""

import json

import pytest

from harness import PRELUDE, Opened, run

START = PRELUDE + (
    "import numpy as np\n"
    "from torch.utils.data import DataLoader\n"
    "z, other, soft = model(x), model(torch.randn(8, 4)), torch.rand(8, 3)\n"
    "score, loaded = nn.Linear(4, 1), torch.tensor(np.random.rand(8, 5, 4).tolist())\n"
    "def apart(a, b): return (a[:, None] - b[None]).pow(2).sum(-1).sqrt().mean()\n"
    "def kl(t): return F.kl_div(z.log_softmax(1), t, reduction='batchmean')\n"
    "bce = F.binary_cross_entropy\n"
)
RIGHT = {
    "matching in both directions": "s = z @ other[:5].T\n"
    "loss = F.nll_loss((s / 2).log_softmax(1), y) + F.nll_loss((s / 2).log_softmax(0), y)",
    "sinkhorn": "loss = F.nll_loss(z.log_softmax(1).log_softmax(0), y)",
    "a position as the class": "loss = F.cross_entropy(score(loaded), y[:, None])",
    "a position, by nll": "loss = F.nll_loss(score(loaded).log_softmax(1), y[:, None])",
    "supervised attention": "loss = bce(score(loaded).softmax(1).squeeze(-1), torch.rand(8, 5))",
    "a growing memory": "keys = z.unsqueeze(1)\nfor _ in range(3):\n"
    "    keys = torch.cat([keys, (keys.softmax(1) * keys).sum(1, keepdim=True)], 1)\nloss = keys.sum()",
    "one key, scored": "loss = (score(x[:, None]).view(8, -1).softmax(-1) * z).sum()",
    "a normalised target, clamped": "loss = kl((soft / soft.sum(1, keepdim=True)).clamp(0, 1).detach())",
    "a two-hot target": "loss = kl((1 - (2 * soft[:, :1] - torch.arange(3)).abs()).clamp(min=0))",
    "cross-entropy in two terms": "loss = F.nll_loss(z, y) + z.logsumexp(1).mean()",
    "a fixed mixture": "w = nn.Parameter(torch.full((3, 3), 1 / 3), requires_grad=False)\n"
    "loss = bce(z.sigmoid() @ w, soft)",
    "rescaled by its extremes": "low, high = z.min().item(), z.max().item()\n"
    "loss = bce((z - low) / (high - low + 1e-3), soft)",
    "clamped behind autograd": "z.data.clamp_(0.1, 0.9)\nloss = bce(z, soft)",
    "reverse cross-entropy": "loss = F.cross_entropy(soft.log(), z.softmax(1))",
    "a divergence from a prior": "q = z.sigmoid()\nloss = bce(soft, q) - bce(q, q)",
    "two chunks": "loss = apart(*z.chunk(2))",
    "two draws": "law = torch.distributions.Normal(z, 1.0)\nloss = apart(law.rsample(), law.rsample())",
    "two relaxed samples": "loss = apart(F.gumbel_softmax(z), F.gumbel_softmax(z))",
    "a Bernoulli divergence": "a, t = z[:, 0], soft[:, 0]\n"
    "loss = F.kl_div(F.logsigmoid(a), t) + F.kl_div(F.logsigmoid(-a), 1 - t)",
    "a resized gradient": "z.backward(torch.ones(1).resize_as_(z).fill_(1))\nloss = other.sum()",
    "resized to one value": "t = torch.zeros(4)\nt.resize_(1)\nloss = z.sum() * t.item()",
    "resized by out=": "t = torch.zeros(0)\ntorch.sum(x, (0, 1), out=t)\nloss = z.sum() * t.item()",
    "a weight swapped in its table": "score._parameters['weight'] = nn.Parameter(torch.ones(1, 3))\n"
    "loss = score(z).sum()",
    "graphs joined into a batch": "for rows in DataLoader([x, x], 2, collate_fn=torch.cat):\n"
    "    model(rows.view(rows.size(0), 4)).backward(torch.ones(16, 3))\n"
    "    optimizer.step()\n    optimizer.zero_grad()\nloss = model(x).sum()",
    "a stable log-sum-exp": "top = z.max().detach()\nloss = (z - top).exp().sum().log() + top",
    "a teacher's entropy": "with torch.no_grad():\n    q = other.softmax(1)\n"
    "    entropy = (q * q.log()).sum(1).mean()\nloss = F.cross_entropy(z, q) + entropy",
    "the fixed side of an MMD": "r = other.detach()\n"
    "loss = (z @ z.T).mean() + (r @ r.T).mean() - 2 * (z @ r.T).mean()",
    "one value, another's gradient": "a = z.exp().mean()\nwith torch.no_grad():\n"
    "    gap = z.abs().mean() - a\nloss = a + gap",
    "a step from a detached point": "g, = torch.autograd.grad(z.pow(2).sum(), z, retain_graph=True)\n"
    "loss = F.mse_loss(z, z.detach() - g)",
    "drawn until it suits": "for _ in range(5):\n    loss = F.cross_entropy(z, y)\n"
    "    if np.random.rand() > 0.5: break",
    "one task of several": "for name in np.array(['a', 'b']).tolist():\n"
    "    if name == 'b': loss = F.cross_entropy(z, y)",
}
WRONG = [
    ("wrong-softmax-dim", "loss = F.nll_loss(z.log_softmax(0), y) + F.nll_loss(other.log_softmax(1), y)"),
    ("wrong-softmax-dim", "loss = bce(score(loaded[:, 0]).softmax(1).squeeze(-1), soft[:, 0]) + z.sum()"),
    ("wrong-loss-input", "loss = kl((soft * 9).clamp(0, 1))"),
    ("wrong-loss-input", "loss = F.nll_loss(z, y) + other.logsumexp(1).mean()"),
    ("wrong-loss-target", "loss = bce(soft, z.sigmoid()) + bce(other.sigmoid(), soft)"),
    ("nan-gradient", "loss = apart(F.normalize(z), F.normalize(z))"),
    ("detached-loss", "loss = F.cross_entropy(z, y) + z.max().detach()"),
    ("detached-loss", "h = x * score(x).detach()\nloss = F.cross_entropy(model(h), y) + h.pow(2).mean()"),
    ("unused-loss", "loss = 0\nfor t in loaded:\n    if t.sum() > 0: loss = F.mse_loss(model(t), soft[:5])"),
]


def program(code):
    return f"{code}\nloss.backward()\noptimizer.step()\n"


def rules(opened):
    return [finding.rule for finding in opened.findings if finding.rule != "parameter-not-optimized"]


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_program_is_left_alone(name, workspace):
    opened = workspace.open(program(RIGHT[name]), START)
    assert rules(opened) == []
    variables = run(opened.text)
    gradients = [found for layer in ("model", "score") if (found := variables[layer].weight.grad) is not None]
    assert gradients and all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(("rule", "code"), WRONG)
def test_its_wrong_neighbour_is_found(rule, code, workspace):
    assert rules(workspace.open(program(code), START)) == [rule]


PICKED = """
def forward(layers, x):
    for i, layer in enumerate(layers):
        x = layer(x)
        if i == 20: early = x
        elif i == 23: late = x
    return nn.Linear(8, 1)(late).mean() + nn.Linear(4, 1)(GAP).mean()
"""
SPLIT = """
def check(net, split, data):
    parts = split(data)
    for part in parts: GAP
    net(parts).sum().backward()
    return [part.grad[0] for part in parts]
"""
RESUMED = """
def train(resumes=GAP):
    net = torch.load("net.pt") if resumes else lambda x, *state: (model(x).mean(), x)
    optimizer, state = torch.optim.SGD(net.parameters() if resumes else model.parameters(), 0.1), ()
    for _ in range(3):
        optimizer.zero_grad()
        result = net(x, *state)
        state = result[1:]
        result[0].backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("code", "right", "wrong", "rule"),
    [
        (PICKED, "early", "torch.ones(2, 8)", "layer-input-mismatch"),
        (SPLIT, "part.requires_grad = True", "print(part)", "grad-is-none"),
        (RESUMED, "False", "True", "backward-twice"),
    ],
    ids=["features picked from two passes", "inputs from an unknown splitter", "a model that may be loaded"],
)
def test_a_guess_about_unknown_code_is_not_pressed_too_far(code, right, wrong, rule, workspace):
    assert rules(workspace.open(code.replace("GAP", right), PRELUDE)) == []
    assert rules(workspace.open(code.replace("GAP", wrong), PRELUDE)) == [rule]


def test_two_backward_calls_through_an_unknown_model_clash_behind_an_option_too(workspace):
    code = (
        "def train(net, penalises=False):\n    optimizer = torch.optim.SGD(net.parameters(), 0.1)\n"
        "    optimizer.zero_grad()\n    out = net(x)\n    out.mean().backward()\n"
        "    if penalises: out.sum().backward()\n    optimizer.step()"
    )
    assert rules(workspace.open(code, PRELUDE)) == ["backward-twice"]


def test_the_divergence_of_one_distribution_is_a_sum(workspace):
    code = "p, q = z[0].log_softmax(0), soft[0].softmax(0)\nloss = F.kl_div(p, q)"
    opened = workspace.open(program(code), START)
    assert opened.summary == ["hint kl-div-reduction"]
    p, q, loss = map(run(opened.fixed()).get, ("p", "q", "loss"))
    assert loss.item() == pytest.approx((q * (q.log() - p)).sum().item(), abs=1e-6)


@pytest.mark.parametrize(
    ("cells", "found"),
    [
        (["each.mean()", "each * 2", "each.sum().backward()"], []),
        (["each.mean()", "each.backward()"], ["non-scalar-backward"]),
        (["each.mean()\neach.backward()"], ["unused-loss"]),
    ],
)
def test_the_last_expression_of_a_cell_is_shown(cells, found, tmp_path):
    sources = [PRELUDE + "each = F.cross_entropy(model(x), y, reduction='none')", *cells, "optimizer.step()"]
    path = tmp_path / "train.ipynb"
    notebook = {"cells": [{"cell_type": "code", "source": source} for source in sources], "nbformat": 4}
    path.write_text(json.dumps(notebook))
    assert rules(Opened(tmp_path, path)) == found
