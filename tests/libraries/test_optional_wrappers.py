"""A module that only some runs wrap is interpreted once, with the findings of a call for each."""

import pytest

from gradsight.libraries.library import Libraries

PROGRAM = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.drop, self.head = nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 3)
        {init}
    def forward(self, x, y):
        h = self.drop(torch.sigmoid(self.body(x)))
        {forward}
        return F.cross_entropy(self.head(h), y)
net = Net()
if torch.cuda.device_count() > 1:
    net = {wrapper}(net)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
{setup}
for epoch in range(2):
    optimizer.zero_grad()
    loss = net(x, y)
    {backward}
    optimizer.step()
    {after}
"""
PLAIN = {"init": "", "forward": "", "setup": "", "backward": "loss.mean().backward()", "after": ""}
DATA_PARALLEL, DISTRIBUTED = "nn.DataParallel", "nn.parallel.DistributedDataParallel"
WRAPPERS = [DATA_PARALLEL, DISTRIBUTED, "torch.distributed.fsdp.FullyShardedDataParallel"]
CHANGES = {
    "none": {},
    "no mean": {"backward": "loss.backward()"},
    "write in the forward": {"forward": "h = h.exp().add_(1)"},
    "spare layer": {"init": "self.spare = nn.Linear(4, 4)"},
    "left in eval": {"after": "net.eval()"},
    "second backward": {"after": "loss.mean().backward()"},
    "forward for validation": {"after": "with torch.no_grad(): print(net(x, y))"},
    "hook": {"setup": "net.register_forward_hook(lambda module, args, output: output.detach())"},
    "replaced forward": {"setup": "net.forward = lambda x, y: x.sum()"},
}


def program(wrapper, **changes):
    return PROGRAM.format(wrapper=wrapper, **PLAIN | changes)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("change", CHANGES)
def test_sharing_the_call_changes_no_answer(wrapper, change, workspace, monkeypatch):
    def answers():
        opened = workspace.open(program(wrapper, **CHANGES[change]))
        fixes = [fix.title for fix in opened.fixes()] if opened.findings else []
        return [(f.severity, f.span, f.message) for f in opened.findings], fixes, opened.hover("$loss = net")

    shared = answers()
    monkeypatch.setattr(Libraries, "call_choice", lambda *_: None)
    assert shared == answers()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_layers_run_once_on_each_pass(wrapper, workspace):
    opened = workspace.open(program(wrapper))
    calls = opened.analysis.trace(opened.path).weights.calls
    assert [call.module.cls.name for call in calls].count("torch.nn.Dropout") == 2


def test_only_the_wrapped_runs_gather_the_loss(workspace):
    assert workspace.open(program(DATA_PARALLEL, **CHANGES["no mean"])).summary == [
        "warning non-scalar-backward"
    ]
    assert workspace.open(program(DISTRIBUTED, **CHANGES["no mean"])).summary == []
