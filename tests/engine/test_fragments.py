"""Code as people paste it: without imports, callers, or the model's definition."""

import pytest

LOOP = """
def train(model, loader, optimizer):
    for x, y in loader:
        {}
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
"""
KL = "F.kl_div(F.log_softmax(model(x), 1), {}, reduction='batchmean').backward()"
PARALLEL = "model = nn.DataParallel(model)\nout = model(x, y)\n"


@pytest.mark.parametrize(
    ("code", "rule"),
    [
        ("nn.MSELoss(reduction='none')(model(x), y).backward()", "non-scalar-backward"),
        ("((model(x) - y) ** 2).backward()", "non-scalar-backward"),
        (PARALLEL + "out.backward()", "non-scalar-backward"),
        (PARALLEL + "a, b = out\n(a + b).backward()", "non-scalar-backward"),
        (PARALLEL + "out[0].backward()", "partial-backward"),
        (
            "def forward(self, x):\n    h = F.relu(self.conv(x))\n    h += x\n    return h",
            "inplace-modifies-saved",
        ),
        (LOOP.format("pass"), "missing-zero-grad"),
        (KL.format("y.clamp(0, 1)"), "wrong-loss-input"),
        (KL.format("y.clamp(min=0) / 255"), "wrong-loss-input"),
        ("t = y.float().relu()\n" + KL.format("t / t.max()"), "wrong-loss-input"),
        ("F.kl_div(model(x).softmax(1)[:, 1:], y, reduction='batchmean')", "wrong-loss-input"),
    ],
)
def test_a_fragment_shows_its_bug(code, rule, workspace):
    assert workspace.open(code, "").summary == [f"warning {rule}"]


@pytest.mark.parametrize(
    "code",
    [
        PARALLEL + "out[0].mean().backward()",
        PARALLEL + "F.cross_entropy(out, y).backward()",
        PARALLEL + "criterion(out, y).backward()",
        LOOP.format("reset(model)"),
        LOOP.format("optimizer.clear_grad()"),
        KL.format("y.clamp(min=1e-8)"),
        "t = y.clamp(min=0)\n" + KL.format("t / t.sum(1, keepdim=True)"),
        "(F.cross_entropy(model(x), y, reduction='none') @ w).backward()",
        "for i in range(n):\n    F.cross_entropy(model(x[i:i+1]), y[i:i+1], reduction='none').backward()",
        "class Cut(nn.Module):\n  def forward(self, z):\n    s = z.exp()\n    s[s < 1] = 0\n    return s",
        "a, b = F.l1_loss(net(x), y), F.l1_loss(net(z), y)\na.backward()\nb.backward()\ntotal = a + b",
    ],
)
def test_a_fragment_that_may_be_right_gets_nothing(code, workspace):
    assert workspace.open(code, "").summary == []


def test_a_clear_on_every_micro_batch_shows_with_an_unknown_model(workspace):
    code = """
    def train(model, loader, optimizer, scaler, every):
        for epoch in range(9):
            for i, (x, y) in enumerate(loader):
                optimizer.zero_grad()
                scaler.scale(F.cross_entropy(model(x), y) / every).backward()
                scaler.unscale_(optimizer)
                log_weights(model)
                if (i + 1) % every == 0:
                    scaler.step(optimizer)
    """
    assert workspace.open(code, "").summary == ["warning step-order"]


def test_padding_a_batch_row_by_row_is_taken_for_data(workspace):
    code = """
    class Net(nn.Module):
        def forward(self, images):
            batch = torch.zeros(len(images), 3, 64, 64)
            for image, padded in zip(images, batch):
                padded[:, : image.shape[1]].copy_(image)
            return self.body(batch)
    """
    assert workspace.open(code, "").summary == []


def test_an_unused_loss_that_was_scaled_in_place_is_found(workspace):
    code = """
    first = F.mse_loss(net(x), y)
    second = F.l1_loss(net(x), y).mul_(2)
    first.backward()
    """
    assert workspace.open(code, "").summary == ["warning unused-loss"]


@pytest.mark.parametrize(
    ("setup", "found"),
    [
        ("self.opt.register_step_post_hook(lambda opt, *_: opt.zero_grad())", []),
        ("pass", ["warning missing-zero-grad"]),
    ],
)
def test_a_hook_from_the_constructor_may_clear_in_a_method_that_nothing_calls(setup, found, workspace):
    code = f"""
    class Fit:
        def __init__(self, net):
            self.net, self.opt = net, torch.optim.SGD(net.parameters(), 0.1)
            {setup}

        def epoch(self, batches):
            for x, y in batches:
                F.mse_loss(self.net(x), y).backward()
                self.opt.step()
    """
    assert workspace.open(code, "").summary == found


def test_either_of_two_losses_that_is_collected_keeps_its_graph(workspace):
    code = """
    history = []
    for _ in range(10):
        optimizer.zero_grad()
        loss = model(x).abs().mean() if x.sum() > 0 else model(x).square().mean()
        loss.backward()
        optimizer.step()
        history.append(loss)
    """
    assert workspace.open(code).summary == ["warning graph-retained"]


def test_no_pass_of_a_loop_belongs_to_the_longer_of_two_options_alone(workspace):
    code = """
    import lib
    out = model(x) if lib.is_single() else lib.buffers()
    for row in out:
        row[:2] = 0
    model(x).sum().backward()
    optimizer.step()
    """
    assert workspace.open(code).summary == []
