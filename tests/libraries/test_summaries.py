"""A module's summary against inlining: the same trace, and so the same findings."""

import random
from dataclasses import replace

import pytest

from gradsight.domain.events import Backward
from gradsight.engine.outcomes import analyse_file
from gradsight.interp.budget import BUDGET
from gradsight.libraries.torch import summaries
from gradsight.project.files import Project
from harness import IMPORTS, run

PROGRAM = """
SCALE = {{"by": 2}}
kept = []
class Block(nn.Module):
    shared = 1
    def __init__(self, last=False):
        super().__init__()
        self.a, self.b, self.act, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.ReLU(inplace=True), last
    def forward(self, x):
        h = self.b(torch.tanh(self.a(x * 1 + 0) * 1 + 0) * 1 + 0) * 1 + 0
        {body}
        return h
blocks = nn.ModuleList([Block(last=n == 5) for n in (0, 1, 2, 3, 4, 5)])
net = nn.Sequential(nn.Linear(4, 4), *blocks)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
{setup}
for epoch in (0, 1):
    for batch in (0, 1, 2):
        optimizer.zero_grad()
        out = net(torch.randn(8, 4))
        {after}
        out.sum().backward()
        optimizer.step()
    {between}
"""
BODIES = [
    "h = h + x",
    "h += x",
    "h = self.act(h)",
    "h = torch.sigmoid(h)",
    "h = h * SCALE['by'] * self.shared",
    "h = h @ self.a.weight.t()",
    "h = h.view(-1, 2, 2).transpose(1, 2).reshape(-1, 4)",
    "h = h - h.mean(-1, keepdim=True)",
    "h = h.chunk(1)[0]",
    "h[:, 0] = 0",
    "x.mul_(2)",
    "kept.append(h)",
    "self.seen = h",
    "h = h.sigmoid().add_(1) if self.last else h",
    "h = h.detach() if SCALE['by'] == 3 else h",
    "h = h.detach() if self.shared == 2 else h",
    "h = h if self.training else h.detach()",
]
SETUPS = ["pass", "blocks[4].requires_grad_(False)", "blocks[4].a = blocks[3].a", "blocks[4].eval()"]
AFTERS = ["pass", "pass", "out *= 2", "blocks[4].b.weight.data.mul_(2)", "optimizer.step()"]
BETWEENS = ["pass", "SCALE['by'] = 3", "Block.shared = 2", "net.eval()", "net.requires_grad_(False)"]


@pytest.fixture(autouse=True)
def small_blocks_count(monkeypatch):
    monkeypatch.setattr(summaries, "MIN_STEPS", 25)


def program(body="pass", setup="pass", after="pass", between="pass"):
    return PROGRAM.format(body=body, setup=setup, after=after, between=between)


def described(event):
    """All of an event that does not depend on which objects it holds."""
    facts = [type(event).__name__, event.at.site.span, len(event.at.callers), event.at.guard.paths]
    if isinstance(event, Backward):
        nodes = [
            (node.site.span, len(node.edges), len(node.saved), guard.paths)
            for node, guard in event.reached.items()
        ]
        clashes = [(clash.saved.site.span, clash.write.at.site.span) for clash in event.overwritten]
        facts += [sorted(nodes), len(event.leaves), sorted(clashes), len(event.refreed)]
        facts += [root.value.shape for root in event.roots]
    return facts


def compared(workspace, code):
    """The findings, which must be those of inlining, and how many calls were replayed."""
    path, results = workspace.write("train.py", code), []
    for uses_summaries in (False, True):
        budget = replace(BUDGET, uses_summaries=uses_summaries)
        outcome = analyse_file(Project(workspace.root), path, budget=budget)
        events = [described(event) for entry in outcome.trace.entries for event in entry.events]
        results.append((events, outcome.coverage.steps, list(map(vars, outcome.judged().findings))))
    assert results[0] == results[1], code
    return [finding.rule for finding in outcome.findings], outcome.coverage.summaries_used


def test_like_blocks_and_later_passes_are_replayed(workspace):
    code = program("h = self.act(h + x)")
    run(IMPORTS + code)
    rules, replayed = compared(workspace, code)
    assert rules == [] and replayed >= 5


@pytest.mark.parametrize(
    ("parts", "rule", "error"),
    [
        (
            {"body": "h = torch.sigmoid(h)", "after": "out *= 2 if epoch else 1"},
            "inplace-modifies-saved",
            "inplace",
        ),
        ({"body": "h = h.sigmoid().add_(1) if self.last else h"}, "inplace-modifies-saved", "inplace"),
        (
            {"after": "if epoch: blocks[4].b.weight.detach().mul_(2)"},
            "inplace-modifies-saved",
            "inplace",
        ),
        ({"body": BODIES[-3], "between": BETWEENS[1]}, "detached-loss", "does not require grad"),
        ({"body": BODIES[-2], "between": BETWEENS[2]}, "detached-loss", "does not require grad"),
    ],
    ids=["its result is written", "one block differs", "its weights change", "a global", "a class attribute"],
)
def test_a_fault_shows_through_a_summary(workspace, parts, rule, error):
    with pytest.raises(RuntimeError, match=error):
        run(IMPORTS + program(**parts))
    rules, replayed = compared(workspace, program(**parts))
    assert rule in rules and replayed


def test_generated_programs_have_the_trace_of_inlining(workspace):
    rng, with_summaries = random.Random(0), 0
    for _ in range(40):
        body = "; ".join(rng.sample(BODIES, 2))
        code = program(body, rng.choice(SETUPS), rng.choice(AFTERS), rng.choice(BETWEENS))
        with_summaries += compared(workspace, code)[1] > 0
    assert with_summaries >= 15


def test_a_replayed_result_keeps_its_formula(workspace):
    parts = {"body": "h = h.clamp(-1, 1)", "after": "out = out.acos() if epoch and batch == 2 else out"}
    rules, replayed = compared(workspace, program(**parts))
    assert rules == ["nan-gradient"] and replayed
