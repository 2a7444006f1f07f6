"""Correct training code that looks like a mistake, each beside the nearest code that is one."""

import pytest
import torch

from harness import PRELUDE, run

START = (
    PRELUDE
    + """\
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
clip, batches = nn.utils.clip_grad_norm_, [(x, y)] * 6
def loss(x=x): return F.cross_entropy(model(x), y)
def loader(size=4): return DataLoader(TensorDataset(x, y), size)
def grads(): return [p.grad for p in model.parameters()]
def update(value): optimizer.zero_grad(); value.backward(); optimizer.step()
"""
)
SCALER = "scaler = torch.amp.GradScaler('cpu')\n"
DROPOUT = "net = nn.Sequential(nn.Dropout(), model)\nfor _ in range(3): update(F.cross_entropy(net(x), y))\n"
SCORE = (
    "def score(data):\n    with torch.no_grad(): return [(net(a).argmax(1) == b).sum() for a, b in data]\n"
)
HIDDEN = "model.heads = [nn.Linear(3, 3), nn.Linear(3, 3)]\n"
THROUGH_HEADS = "for _ in range(3):\n    update(model.heads[1](model.heads[0](model(x))).mean())\n"
PER_SAMPLE = "losses = F.cross_entropy(model(x), y, reduction='none')\n"

# For each rule: a program with a gap, what makes it right, and what makes it wrong.
IDIOMS = {
    "missing-zero-grad": [
        (
            "for _ in range(3):\n    loss().backward(); optimizer.step(); GAP",
            "torch._foreach_zero_(grads())",
            "torch._foreach_norm(grads())",
        ),
        (
            "flat = torch.zeros(3); w = nn.Parameter(torch.ones(3)); GAP; optimizer = SGD([w], 0.1)\n"
            "for _ in range(3):\n    flat.zero_(); (w * w).sum().backward(); optimizer.step()",
            "w.grad = flat",
            "pass",
        ),
        (
            "for i in range(10):\n    if i % 4 == 0: GAP\n    (loss() / 4).backward()\n"
            "    if (i + 1) % 4 == 0 or i == 9: optimizer.step()",
            "optimizer.zero_grad()",
            "pass",
        ),
        (
            "def train(is_mixed=False):\n    for i in range(10):\n        if i % 4 == 3: continue\n"
            "        if GAP: optimizer.zero_grad()\n        loss().backward(); optimizer.step()",
            "True",
            "is_mixed",
        ),
    ],
    "step-order": [
        (
            "for _ in range(3):\n    optimizer.zero_grad(); loss().backward()\nGAP",
            "for _ in range(3): update(loss())",
            "for each in [optimizer]: each.step()",
        ),
        (
            "for epoch in range(9):\n    for i, _ in enumerate(batches):\n"
            "        optimizer.zero_grad(); loss().backward()\n        if GAP: optimizer.step()",
            "epoch > 2",
            "i % 2",
        ),
        (
            "for _ in range(3):\n    h = model(x); h.retain_grad(); h.sum().backward(); GAP; update(loss())",
            "print(h.grad)",
            "pass",
        ),
        (
            "for _ in range(3):\n    model(x).sum().backward(); GAP; update(loss())",
            "print(clip(model.parameters(), 1.0))",
            "pass",
        ),
        (
            "GAP\nfor _ in range(3):\n    model(x).sum().backward(); update(loss())",
            "model.bias.register_post_accumulate_grad_hook(print)",
            "pass",
        ),
    ],
    "unscaled-accumulation": [
        (
            "for _ in range(4): loss().backward()\nGAP; optimizer.step()",
            "torch._foreach_div_(grads(), 4)",
            "pass",
        ),
        (
            "GAP\nfor _ in range(4): loss().backward()\noptimizer.step()",
            "for p in model.parameters(): p.register_hook(lambda g: g / 4)",
            "pass",
        ),
        (
            f"for _ in range(4):\n    {PER_SAMPLE}    (GAP).mean().backward()\noptimizer.step()",
            "losses / 4",
            "losses",
        ),
        (
            "for _ in range(4): loss().backward()\nmodel.bias.data -= GAP",
            "model.bias.grad / 4",
            "model.bias.grad",
        ),
    ],
    "grad-scaler-misuse": [
        (
            f"{SCALER}scaler.scale(loss()).backward(); GAP; model.bias.abs().sum().backward()\n"
            "scaler.step(optimizer); scaler.update()",
            "scaler.unscale_(optimizer)",
            "pass",
        ),
        (
            f"{SCALER}h = model(x); (g,) = torch.autograd.grad(GAP, h)\n"
            "(h * g).sum().backward(); scaler.step(optimizer); scaler.update()",
            "scaler.scale(h.pow(2).sum())",
            "h.pow(2).sum()",
        ),
        (
            f"{SCALER}(loss() * GAP).backward(); scaler.step(optimizer); scaler.update()",
            "scaler.scale(torch.ones(()))",
            "2",
        ),
        (
            f"{SCALER}d = torch.zeros(8, 4, requires_grad=True); scaler.scale(loss(x + d)).backward(); GAP",
            "d.data.add_(d.grad.sign())",
            "optimizer.step()",
        ),
    ],
    "scheduler-misuse": [
        (
            "schedule = lr_scheduler.StepLR(SGD(model.parameters(), 0.1), 1)\n"
            "for _ in range(3):\n    GAP; update(loss()); schedule.step()",
            "optimizer.param_groups[0]['lr'] = schedule.get_last_lr()[0]",
            "pass",
        ),
        ("lr_scheduler.LambdaLR(optimizer, lambda i: GAP)\nfor _ in range(3): update(loss())", "1", "0.9**i"),
        ("lr_scheduler.ConstantLR(optimizer, GAP)\nfor _ in range(3): update(loss())", "1.0", "0.5"),
        (
            "n = 3; schedule = lr_scheduler.CosineAnnealingLR(optimizer, n); GAP\n"
            "for _ in range(n):\n    for _ in batches: update(loss()); schedule.step()",
            "schedule.T_max = n * len(batches)",
            "pass",
        ),
    ],
    "parameter-not-optimized": [
        (
            "w = nn.Parameter(torch.ones(1))\nfor _ in range(3):\n"
            "    value = loss(x * w); update(value + GAP)",
            "torch.autograd.grad(value, w, create_graph=True)[0].pow(2).sum()",
            "torch.autograd.grad(value, model.bias, create_graph=True)[0].pow(2).sum()",
        ),
        (
            f"{HIDDEN}{THROUGH_HEADS}    for head in model.heads: GAP",
            "head.weight.data.lerp_(torch.eye(3), 0.1)",
            "pass",
        ),
        (
            f"{HIDDEN}for head in model.heads: GAP\n{THROUGH_HEADS}",
            "head.load_state_dict(head.state_dict())",
            "pass",
        ),
    ],
    "wrong-train-mode": [
        (f"{DROPOUT}{SCORE}for i in range(5): score(GAP)", "loader()", "loader(i + 2)"),
        (
            f"{DROPOUT}{SCORE}for _ in range(5): GAP; score(loader())",
            "pass",
            "model.load_state_dict(model.state_dict())",
        ),
        (
            f"{DROPOUT}with torch.no_grad(): p = net(x.repeat(5, 1)).view(5, 8, 3)\n"
            "print((p.mean(0).argmax(1) == y).sum(), GAP)",
            "torch.std(p, 0)",
            "p.std()",
        ),
        (
            "class Net(nn.Module):\n    def forward(self, x): return model(F.dropout(x))\n"
            "net = Net().eval()\nwith torch.no_grad(): GAP",
            "[net(x) for _ in range(9)]",
            "net(x)",
        ),
        (
            f"{DROPOUT}{SCORE}net.eval(); GAP\nfor _ in range(3):\n    score(batches); update(net(x).mean())",
            "pass",
            "score(batches)",
        ),
    ],
    "graph-retained": [
        (
            "last = []\nfor _ in range(9):\n    value = loss(); update(value); last.append(value)\n"
            "    if len(last) > 2: GAP",
            "last.pop(0)",
            "pass",
        ),
        (
            "update(loss()); tries = []\nfor i in range(3): tries.append(loss(x + i))\nGAP",
            "update(tries[int(torch.stack(tries).argmax())])",
            "print(tries)",
        ),
    ],
    "grad-is-none": [("GAP; model.bias.grad.add_(1)", "model.bias._grad = torch.zeros(3)", "pass")],
    "backward-twice": [
        (
            "cache = None\ndef drop(_):\n    global cache; cache = None\nGAP\nfor _ in range(3):\n"
            "    if cache is None: cache = model.bias.tanh()\n    update((model(x) + cache).sum())",
            "model.bias.register_hook(drop)",
            "pass",
        )
    ],
    "partial-backward": [
        (f"{PER_SAMPLE}losses[0].backward(); GAP", "print(model.bias.grad)", "optimizer.step()"),
        (
            f"{PER_SAMPLE}update(GAP[0])",
            "torch.stack([losses.mean(), losses.max()])",
            "losses",
        ),
        (
            "losses = F.cross_entropy(model(x[:2]), y[:2], reduction='none'); GAP; update(losses[0])",
            "torch.autograd.grad(losses[1], model.bias, retain_graph=True)",
            "pass",
        ),
    ],
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("rule", "code", "right", "wrong"),
    [pytest.param(rule, *case, id=f"{rule}-{i}") for rule in IDIOMS for i, case in enumerate(IDIOMS[rule])],
)
def test_only_the_mistake_is_reported(rule, code, right, wrong, workspace):
    assert workspace.open(code.replace("GAP", right), START).summary == []
    run(START + code.replace("GAP", right))
    assert rule in [finding.rule for finding in workspace.open(code.replace("GAP", wrong), START).findings]


GAN = """\
critic = nn.Linear(3, 1)
critic_optimizer = SGD(critic.parameters(), 0.1)
def criticise():
    critic(model(x).detach()).mean().backward()
for _ in range(3):
    {}
    critic_optimizer.step()
    update(-critic(model(x)).mean())
"""


@pytest.mark.parametrize("wrong", ["criticise()", "criticise()\n    critic_optimizer.zero_grad()"])
def test_the_fix_keeps_a_generators_gradients_out_of_its_critic(wrong, workspace):
    wanted = run(START + GAN.format("critic_optimizer.zero_grad(); criticise()"))
    fixed = run(workspace.open(GAN.format(wrong), START).fixed())
    assert torch.equal(fixed["critic"].weight, wanted["critic"].weight)


def test_no_fix_thaws_a_frozen_batch_norm(workspace):
    code = f"""\
net = nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Dropout(), model)
{SCORE}for _ in range(3):
    update(F.cross_entropy(net(x), y))
    score([(x + 1, y)])
"""
    opened = workspace.open(code, START)
    assert opened.summary == ["warning wrong-train-mode"]
    assert not opened.fixes()
