"""The first fix for a reduction or an activation trains what the right program trains."""

import re
import textwrap
from pathlib import Path

import pytest
import torch

from gradsight.syntax.text import apply_edits
from harness import PRELUDE, run

CURES = Path(__file__).parents[2] / "fixtures" / "faults" / "cures"
EACH = 'F.cross_entropy(model(x), y, reduction="none")'
SETTING = PRELUDE + (
    "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)\n"
    "mask = torch.arange(8) < 5\n"
    "tokens, teacher = torch.randn(2, 5, 4), torch.rand(2, 5, 3).softmax(-1)\n"
)
_CHANGE = re.compile(r"«(.*?)→(.*?)»", re.DOTALL)


def versions(marked):
    """`«wrong→right»` marks where the two programs differ. EACH is a loss for each sample."""
    marked = textwrap.dedent(marked).lstrip("\n").replace("EACH", EACH)
    return _CHANGE.sub(r"\1", marked), _CHANGE.sub(r"\2", marked)


def gradients(code):
    return [parameter.grad for parameter in run(code)["model"].parameters()]


PLACES = {
    "percent": "loss = EACH«→.mean()»\nloss.backward()\nprint('%d %.4f' % (1, loss))",
    "compared": "loss = EACH«→.mean()»\nloss.backward()\nif loss < 0.1:\n    print(loss)",
    "scheduled": "loss = EACH«→.mean()»\nloss.backward()\nplateau.step(loss.detach())",
    "only_printed": "loss = EACH\nloss«→.mean()».backward()\nprint(loss)",
    "by_hand": "loss = «→(»(model(x) - 1) ** 2«→).mean()»\nloss.backward()\nprint(format(loss, '.2f'))",
    "no_loss_function": "loss = «→(»-model(x)[:, 0] * y«→).mean()»\nloss.backward()\nprint(f'{loss:.2f}')",
    "scaled": """
        loss = EACH«→.mean()»
        scaled = loss / 4
        torch.amp.GradScaler("cpu", enabled=False).scale(scaled).backward()
        print("{:.3f} {:.3f}".format(loss, scaled))
    """,
    "total": """
        for epoch in range(2):
            total = 0
            for _ in range(2):
                loss = EACH«→.mean()»
                loss.backward()
                optimizer.step()
                model.zero_grad(set_to_none=False)
                total += loss.detach()
            plateau.step(total / 2)
    """,
    "trainer": """
        class Trainer:
            def compute(self):
                return EACH

            def report(self, value):
                print(f"{value:.3f}")

            def step(self):
                self.loss = self.compute()«→.mean()»
                self.loss.backward()
                self.report(self.loss)

        Trainer().step()
    """,
    "printed_by_the_helper": """
        def compute():
            cost = EACH«→.mean()»
            print(f"{cost:.3f}")
            return cost

        loss = compute()
        loss.backward()
    """,
    "unpacked": """
        def compute():
            return EACH, 1

        loss, count = compute()«→
        loss = loss.mean()»
        loss.backward()
        print(loss.item())
    """,
    "priorities": """
        priorities = torch.zeros(8)
        loss = EACH
        priorities[y] = loss.detach() + 1e-5
        loss«→.mean()».backward()
        print(f"{loss«→.mean()»:.3f}")
    """,
    "priorities_in_a_helper": """
        def remember(errors):
            return errors.detach().tolist()

        loss = EACH
        remember(loss)
        loss«→.mean()».backward()
        if loss«→.mean()» < 1:
            plateau.step(loss«→.mean()»)
    """,
    "priorities_before_the_return": """
        def compute(priorities):
            errors = EACH
            priorities[:] = errors.detach()
            return errors

        loss = compute(torch.zeros(8))«→.mean()»
        loss.backward()
        print(loss.item())
    """,
    "summed_too": "loss = EACH\nloss«→.mean()».backward()\nprint(loss«→.mean()».item(), loss.sum().item())",
    "weighted": """
        each = EACH
        loss = «→(»each * torch.rand(8)«→).mean()»
        loss.backward()
        print(f"{loss:.3f} {each«→.mean()»:.3f}")
    """,
    "meter": """
        class Meter:
            total = 0

            def update(self, value):
                self.total += value * 8
                self.average = self.total / 8

        meter = Meter()
        loss = EACH«→.mean()»
        loss.backward()
        meter.update(loss.detach())
        print("{m.average:.3f}".format(m=meter))
    """,
    "closure": """
        search = torch.optim.LBFGS(model.parameters(), max_iter=2)

        def closure():
            search.zero_grad()
            loss = EACH«→.mean()»
            loss.backward()
            return loss

        search.step(closure)
    """,
    "logged": "import logging\nloss = EACH«→.mean()»\nloss.backward()\nlogging.debug('%.4f', loss)",
    "plotted": """
        from unittest.mock import Mock

        loss = EACH«→.mean()»
        loss.backward()
        Mock().add_scalar("loss", loss, 0)
    """,
    "validation": """
        criterion = nn.CrossEntropyLoss(reduction="none")
        loss = criterion(model(x), y)
        loss«→.mean()».backward()
        with torch.no_grad():
            plateau.step(criterion(model(x), y)«→.mean()»)
    """,
}
COUNTS = {
    "ignored": """
        loss = F.cross_entropy(model(x), y, ignore_index=0, reduction="«none→mean»")
        loss.backward()
        print(f"{loss:.3f}")
    """,
    "default_index": """
        PAD = -100
        labels = y.masked_fill(~mask, PAD)
        criterion = nn.CrossEntropyLoss(reduction="«none→mean»")
        (criterion(model(x), labels) / 2).backward()
    """,
    "ignored_and_kept": """
        criterion = nn.CrossEntropyLoss(ignore_index=0, reduction="none")
        loss = criterion(model(x), y)
        hardest = loss.argmax()
        «loss→(loss.sum() / (y != criterion.ignore_index).sum())».backward()
    """,
    "ignored_and_reshaped": """
        each = F.cross_entropy(model(x), y, ignore_index=0, reduction="none")
        loss = each.view(2, 4)«→.sum() / (y != 0).sum()»
        loss.backward()
    """,
    "ignored_out_of_scope": """
        def compute(labels):
            return F.cross_entropy(model(x), labels, ignore_index=0, reduction="none")

        loss = compute(y)
        worst = loss.max()
        «loss→(loss.sum() / loss.count_nonzero())».backward()
    """,
    "criterion_shared_with_mining": """
        criterion = nn.CrossEntropyLoss(reduction="none", ignore_index=0)

        def scores():
            return criterion(model(-x), y)

        loss = criterion(model(x), y)«→.sum() / (y != criterion.ignore_index).sum()»
        loss.backward()
        scores().topk(2)
    """,
    "beside_another_term": """
        each = F.cross_entropy(model(x), y, reduction="none", ignore_index=0)
        spread = model(x).logsumexp(1) ** 2
        loss = each«→.sum() / (y != 0).sum()» + spread«→.mean()»
        loss.backward()
    """,
    "mask_from_the_data": """
        data = torch.utils.data.TensorDataset(tokens, torch.randint(3, (2, 5)), torch.randint(2, (2, 5)))
        inputs, labels, keep = next(iter(torch.utils.data.DataLoader(data, batch_size=2)))
        each = F.cross_entropy(model(inputs).transpose(1, 2), labels, reduction="none")
        loss = «→(»each * keep«→).sum() / keep.sum()»
        loss.backward()
    """,
    "class_weights": """
        F.cross_entropy(model(x), y, torch.tensor([1.0, 2.0, 7.0]), reduction="«none→mean»").backward()
    """,
    "class_weights_and_kept": """
        w = torch.tensor([1.0, 2.0, 7.0])
        loss = F.cross_entropy(model(x), y, weight=w, ignore_index=1, reduction="none")
        kept = loss.tolist()
        «loss→(loss.sum() / w[y[y != 1]].sum())».backward()
    """,
    "focal": """
        each = F.cross_entropy(model(x), y, ignore_index=0, reduction="none")
        loss = «→(»(1 - torch.exp(-each)) ** 2 * each«→).sum() / (y != 0).sum()»
        loss.backward()
    """,
    "product": "loss = «→(»EACH * mask.float()«→).sum() / mask.float().sum()»\nloss.backward()\nloss.item()",
    "inline": "(«→(»mask * EACH«→).sum() / mask.sum()»).backward()",
    "filled": "loss = EACH.masked_fill(~mask, 0.0)«→.sum() / mask.sum()»\nloss.backward()",
    "where": "loss = torch.where(y == 0, 0.0, EACH)«→.sum() / (~(y == 0)).sum()»\nloss.backward()",
    "in_place": "loss = EACH\nloss *= mask\n«loss→(loss.sum() / mask.sum())».backward()",
    "zeroed": "loss = EACH\nloss[~mask] = 0\n«loss→(loss.sum() / mask.sum())».backward()",
    "made_of_ones": """
        keep = torch.ones(8)
        keep[5:] = 0
        loss = «→(»EACH * keep«→).sum() / keep.sum()»
        loss.backward()
    """,
    "broadcast": """
        errors = (model(x) - 1) ** 2
        loss = «→(»errors * mask[:, None]«→).sum() / mask[:, None].expand_as(errors).sum()»
        loss.backward()
    """,
    "beside_a_penalty": """
        masked = «→(»EACH * mask«→).sum() / mask.sum()»
        loss = masked + 0.1 * model.weight.square().sum()
        loss.backward()
    """,
    "in_a_module": """
        class Masked(nn.Module):
            def forward(self, scores, labels, keep):
                each = F.cross_entropy(scores, labels, reduction="none")
                return «→(»each * keep«→).sum() / keep.sum()»

        Masked()(model(x), y, mask).backward()
    """,
    "mask_rebound": """
        loss = EACH * mask
        mask, kept = ~mask, loss.tolist()
        «loss→(loss.sum() / loss.count_nonzero())».backward()
    """,
    "advantages": "loss = EACH * torch.randn(8)\nloss«→.mean()».backward()",
}
DIVERGENCES = {
    "rows": 'F.kl_div(model(x).log_softmax(1), teacher[0, :1]«→, reduction="batchmean"»).backward()',
    "module": """
        kl = nn.KLDivLoss(«→reduction="none"»)
        loss = 4 * kl(nn.LogSoftmax(dim=2)(model(tokens)), teacher)«→.sum(-1).mean()»
        loss.backward()
        print(kl(model(x).log_softmax(1), teacher[0, :1])«→.sum(-1).mean()»)
    """,
    "channels": """
        scores = F.log_softmax(model(tokens) / 2, dim=1)
        F.kl_div(scores, teacher.softmax(1), reduction="«mean→none»")«→.sum(1).mean()».backward()
    """,
    "transposed": """
        scores = model(tokens).log_softmax(-1).transpose(1, 2)
        F.kl_div(scores, teacher.permute(0, 2, 1)«→, reduction="none"»)«→.sum(1).mean()».backward()
    """,
    "unreduced": """
        loss = F.kl_div(model(tokens).log_softmax(-1), teacher, reduction="none")
        loss«→.sum(-1).mean()».backward()
    """,
}
LAYERS = {
    "sequential": """
        net = nn.Sequential(model«, nn.Softmax(dim=1)→»)
        loss = F.cross_entropy(net(x), y) + F.cross_entropy(net(-x), y)
        loss.backward()
        with torch.no_grad():
            print(F.cross_entropy(net(2 * x), y))
    """,
    "own_line": """
        net = nn.Sequential(
            model,«
            nn.Sigmoid(),→»
        )
        nn.BCEWithLogitsLoss()(net(x).view(-1), torch.rand(24)).backward()
    """,
    "counted_from_the_end": """
        net = nn.Sequential(model, nn.«Softmax(dim=1)→Identity()»)
        nn.init.ones_(net[-2].bias)
        F.cross_entropy(net(x), y).backward()
    """,
    "appended": """
        layers = [model]
        layers.append(nn.«Softmax(1)→Identity()»)
        out = x
        for layer in nn.ModuleList(layers):
            out = layer(out)
        F.cross_entropy(out, y).backward()
    """,
    "attribute": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.softmax = nn.Softmax(dim=1)

            def forward(self, h):
                h = model(h * self.softmax(h))«
                h = self.softmax(h)→»
                return h

        net = Net()
        (F.cross_entropy(net(x), y) + F.cross_entropy(net(-x), y)).backward()
    """,
    "function": """
        def net(h, axis=1):
            return model(h)«.softmax(axis)→»

        F.cross_entropy(net(x), y).backward()
    """,
    "negative_log_likelihood": """
        net = nn.Sequential(model, nn.«→Log»Softmax(dim=1))
        F.nll_loss(net(x), y).backward()
    """,
    "also_in_a_dice_loss": """
        out = nn.Sequential(model, nn.Softmax(dim=1))(x)
        dice = 1 - (out * F.one_hot(y, 3)).mean()
        (F.cross_entropy(out«→.clamp_min(1e-12).log()», y) + dice).backward()
    """,
    "also_hidden": """
        layers = []
        for part in (model, nn.Linear(3, 3)):
            layers += [part, nn.Sigmoid()]
        out = nn.Sequential(*layers)(x)
        F.binary_cross_entropy_with_logits(out«→.logit(1e-7)», torch.rand(8, 3)).backward()
    """,
    "also_sampled_from": """
        out = nn.Sequential(model, nn.Softmax(dim=1))(x)
        drawn = torch.multinomial(out.detach(), 1).squeeze(1)
        F.cross_entropy(out«→.clamp_min(1e-12).log()», drawn).backward()
    """,
    "also_thresholded": """
        out = nn.Sequential(model, nn.Sigmoid())(x)
        F.binary_cross_entropy_with_logits(out«→.logit(1e-7)», torch.rand(8, 3)).backward()
        print(out > 0.5)
    """,
    "mixed": """
        net = nn.Sequential(model, nn.Softmax(dim=1))
        both = (net(x) + net(-x)) / 2
        F.cross_entropy(both«→.clamp_min(1e-12).log()», y).backward()
    """,
}
PROGRAMS = {**PLACES, **COUNTS, **DIVERGENCES, **LAYERS}

QUICK = set(
    (
        "percent compared scheduled trainer priorities validation ignored default_index ignored_and_kept "
        "product filled advantages module channels sequential attribute also_in_a_dice_loss also_hidden"
    ).split()
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.thorough) for name in PROGRAMS]
)
def test_one_finding_whose_first_fix_gives_the_right_program(name, workspace):
    wrong, right = versions(PROGRAMS[name])
    opened = workspace.open(wrong, SETTING)
    assert len(opened.findings) == 1, [finding.message for finding in opened.findings]
    fixes = opened.fixes()
    assert apply_edits(opened.text, fixes[0].edits).removeprefix(SETTING).strip() == right.strip()
    assert not any(fix.safe for fix in fixes)
    for fix in fixes:
        assert all(each is not None for each in gradients(apply_edits(opened.text, fix.edits)))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("ignored_and_kept", "F.cross_entropy(model(x), y, ignore_index=0)"),
        ("ignored_out_of_scope", "F.cross_entropy(model(x), y, ignore_index=0)"),
        ("class_weights_and_kept", "F.cross_entropy(model(x), y, torch.tensor([1.0, 2, 7]), ignore_index=1)"),
        ("product", "F.cross_entropy(model(x)[mask], y[mask])"),
        ("broadcast", "((model(x)[mask] - 1) ** 2).mean()"),
    ],
)
def test_a_mean_that_is_written_out_equals_torchs_own(name, reference):
    written = gradients(SETTING + versions(COUNTS[name])[1])
    torch.testing.assert_close(written, gradients(f"{SETTING}{reference}.backward()"))


@pytest.mark.parametrize(
    ("name", "wrong", "right"),
    [
        ("loss_also_formatted", 'reduction="none"', ""),
        ("mean_over_padding", ', reduction="none"', ""),
        ("batchmean_on_tokens", "(-1), q)", '(-1).view(-1, 5), q.view(-1, 5), reduction="batchmean")'),
    ],
)
def test_the_fixtures_get_their_cures(name, wrong, right, workspace):
    opened = workspace.open("", (CURES / f"{name}.py").read_text())
    assert len(opened.findings) == 1
    found, wanted = run(opened.fixed()), run(opened.text.replace(wrong, right))
    model = next(key for key in ("model", "m", "s") if key in found)
    torch.testing.assert_close(found["loss"], wanted["loss"])
    torch.testing.assert_close(found[model].weight.grad, wanted[model].weight.grad)


def test_a_plain_mean_says_that_it_counts_the_padding(workspace):
    opened = workspace.open(versions(COUNTS["product"])[0], SETTING)
    assert "counts the padding" in opened.fixes()[1].title


def test_the_hint_says_what_batchmean_does_to_tokens(workspace):
    opened = workspace.open("F.kl_div(model(tokens).log_softmax(-1), teacher).backward()", SETTING)
    assert "5 times the mean per token" in opened.findings[0].message
    per_token, per_sample = (gradients(opened.fixed(index))[0] for index in range(2))
    torch.testing.assert_close(5 * per_token, per_sample)


def test_a_layer_in_another_file_goes_and_the_keys_stay(workspace):
    code = """
    def build():
        return nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=1))
    """
    path = workspace.write("nets.py", code)
    opened = workspace.open("import nets\nF.cross_entropy(nets.build()(x), y).backward()\n")
    fix = opened.fixes()[0]
    assert "check what else reads the probabilities" in fix.title
    before, after = (
        run(text)["build"]() for text in (path.read_text(), apply_edits(path.read_text(), fix.edits))
    )
    assert len(after) == 1
    assert after.state_dict().keys() == before.state_dict().keys()


LOSS = "loss = F.cross_entropy(model(x), y)\n"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("code", "is_safe"),
    [
        ("nn.CrossEntropyLoss(size_average=False)(model(x), y).backward()", True),
        ("F.cross_entropy(model(x), y, reduce=True, reduction='sum').backward()", False),
        ("F.cross_entropy(model(x), y, size_average=False, **{'weight': None}).backward()", False),
        ("make = nn.CrossEntropyLoss\nmake(size_average=False)(model(x), y).backward()", False),
        (LOSS + "loss.backward(torch.tensor([-1.0]))", True),
        ("model(x).backward(torch.rand(3, 8))", False),
        (
            "def push(t):\n    t.backward(torch.ones(1))\npush(model(x).sum())\npush(model(x).sum()[None])",
            False,
        ),
        (LOSS + "print(loss.numpy())\nloss.backward()", True),
        (LOSS + "loss.backward()\nhistory = [loss.numpy()]\nmodel(x).sum().backward()", True),
        (LOSS + "loss.backward()\nscores = model(x).numpy()", True),
        (LOSS + "(loss + sum(model(x).numpy().ravel().tolist())).backward()", False),
        ("out = model(x).tanh()\nout.numpy()[0] = 0\nout.sum().backward()", False),
        ("out = model(x).tanh()\nseen = out.numpy()\nseen *= 2\nout.sum().backward()\nprint(seen)", False),
        ("out = model(x).tanh()\nseen = out.numpy()\nseen[0] = 0\nout.sum().backward()\nprint(seen)", False),
    ],
)
def test_a_fix_is_safe_only_where_that_is_shown(code, is_safe, workspace):
    opened = workspace.open(code)
    fix = opened.fixes()[0]
    assert fix.safe == is_safe
    assert is_safe or "check" in fix.title
    assert gradients(opened.fixed())[0] is not None
