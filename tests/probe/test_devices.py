"""Scripts for a GPU, or for several, on one CPU."""

import pytest
import torch
from probing import STEP, probe

IDIOMS = """
    device = torch.device("cuda:0")
    torch.cuda.set_device(0), torch.cuda.manual_seed_all(0), torch.backends.cudnn.benchmark
    model.cuda().to(device).to("cuda", torch.float32).to(0)
    x, y = x.pin_memory().cuda(non_blocking=True), y.to(device=device)
    noise = torch.cuda.FloatTensor(8, 4).normal_()
    noise += torch.randn(4, device=0, generator=torch.Generator(device="cuda"))
    x = x + noise.type(torch.cuda.FloatTensor).type("torch.cuda.FloatTensor")
    x = x + torch.zeros_like(x, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
        start.record(), end.record(), torch.cuda.synchronize(), torch.cuda.empty_cache()
    print(start.elapsed_time(end), torch.cuda.get_device_name(0), torch.cuda.max_memory_allocated())
    torch.save(model.state_dict(), "model.pt")
    model.load_state_dict(torch.load("model.pt", map_location="cuda:0"))
    next(iter(torch.utils.data.DataLoader(x, pin_memory=True, shuffle=True, generator=torch.Generator())))
    torch.set_default_tensor_type("torch.cuda.FloatTensor"), torch.set_default_device("cuda")
    with torch.device("cuda"):
        assert torch.ones(1).cpu().numpy() == 1
    assert x.is_cuda
    torch.cuda.amp.GradScaler().scale(F.cross_entropy(model(x), y)).backward()
"""
GATHERED = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.utils.spectral_norm(model)
        def forward(self, x, y):
            return {"loss": F.cross_entropy(self.layer(x), y, reduction="sum")}
    net = Net()
    if torch.cuda.is_available() and torch.cuda.device_count() > 1:
        net = nn.DataParallel(net, IDS).cuda()
    loss = eval("net")(x, y=y)["loss"]
    loss.backward()
"""


def test_hard_coded_cuda_runs_on_the_cpu(tmp_path):
    probed = probe(tmp_path, IDIOMS)
    probed.assert_passes()
    assert probed.result.device == "cpu" and "stood in" in probed.result.notes[0]


def test_a_move_copies_once(tmp_path):
    code = """
        there = x.cuda()
        out = model.cuda()(there)
        x.zero_()
        assert there.any() and there.cuda() is there
        leaf = (there * 2).requires_grad_()
        assert leaf.to("cuda") is leaf and not torch.ones(1, requires_grad=True).cuda().is_leaf
        out.cpu().detach().zero_()
        eval("out").sum().backward()
    """
    probed = probe(tmp_path, code)
    assert probed.report.backwards == 1 and probed.report.error is None, probed.output


def test_replicas_show_the_gather(tmp_path):
    code = GATHERED.replace("IDS", "None")
    probe(tmp_path, code).assert_passes()
    probed = probe(tmp_path, code, replicas=4)
    (seen,) = probed.result.findings
    assert "one value per GPU, shape (4,)" in seen.finding.message and "`.sum()`" in seen.fixes[0].title
    assert probed.result.simulated_replicas == 4 and "simulated" in probed.result.notes[0]
    probe(tmp_path, code.replace("loss.backward", "loss.sum().backward"), replicas=4).assert_passes()


def test_one_device_id_is_one_replica(tmp_path):
    probed = probe(tmp_path, GATHERED.replace("IDS", "[0]"), replicas=4)
    probed.assert_passes()
    assert probed.result.simulated_replicas == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_missing_device_is_inconclusive(tmp_path):
    probed = probe(tmp_path, STEP, device="cuda")
    assert probed.verdict == "inconclusive" and "finds no cuda device" in probed.reason
