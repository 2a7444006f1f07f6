import traceback
import warnings

import pytest

from gradsight.ide.rule_pages import page
from gradsight.rules.catalog import RULES
from harness import PRELUDE, run

MESSAGE = "grad can be implicitly created only for scalar outputs"


def test_the_list_and_a_page(command):
    assert [line.split()[0] for line in command("explain")[1].splitlines()] == list(RULES)
    for name in ("step-order", "STEP_ORDER", "[step-order]"):
        assert command("explain", name) == (0, page("step-order"), "")


def test_a_page_that_calls_a_fix_unsafe_says_what_that_means(command):
    assert "A fix is `safe` if" in command("explain", "step-order")[1]
    assert "A fix is `safe` if" not in command("explain", "uncaught-error")[1]


@pytest.mark.parametrize(
    "words", [[MESSAGE], MESSAGE.split(), ["RuntimeError: grad can be implicitly"], [f"\x1b[31m{MESSAGE}"]]
)
def test_a_pasted_message(words, command):
    assert command("explain", *words) == (0, page("non-scalar-backward"), "")


@pytest.mark.parametrize(
    ("rule", "part"),
    [
        ("detached-loss", "element 1 of tensors does not require grad"),
        ("parameter-without-gradient", "Expected to have finished reduction"),
        ("invalid-scalar-read", "RuntimeError: a Tensor with 32 elements cannot be…"),
        ("invalid-scalar-read", "32 elements cannot be converted to Scalar"),
        ("inplace-modifies-saved", "modified by an inplace operation: [torch.FloatTensor [8, 3]], which is"),
        ("backward-twice", "line 9, in <module> RuntimeError: Trying to backward through the graph"),
    ],
)
def test_part_of_a_message_with_any_numbers(rule, part, command):
    assert command("explain", part) == (0, page(rule), "")


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        ("non-scalar-backward", "model(x).backward()"),
        ("gradient-shape-mismatch", "model(x).backward(x)"),
        ("backward-on-non-tensor", "model(x).sum().item().backward()"),
        ("invalid-scalar-read", "x.item()"),
        ("invalid-scalar-read", "float(x)"),
        ("invalid-scalar-read", "bool(x)"),
        ("invalid-scalar-read", "x.sum()[0]"),
        ("invalid-scalar-read", "model(x).numpy()"),
        ("inplace-modifies-saved", "model(x).exp().add_(1).sum().backward()"),
        ("inplace-on-leaf", "model.bias += 1"),
        ("inplace-on-leaf", "model.bias[:1] += 1"),
        ("inplace-on-leaf", "model(x).chunk(2)[0].add_(1)"),
        ("inplace-on-leaf", "out = model(x); a, b = out.chunk(2); out += 1; a * 2"),
        ("backward-twice", "loss = model(x).sum(); loss.backward(); loss.backward()"),
        ("detached-loss", "x.sum().backward()"),
        ("wrong-loss-input", "F.binary_cross_entropy(x, x.sigmoid())"),
        ("kl-div-reduction", "F.kl_div(x, x)"),
        ("loss-broadcast", "F.mse_loss(x[:, :1], x[:, 0])"),
        ("loss-broadcast", "F.binary_cross_entropy(x[:, :1], x[:, 0])"),
        ("loss-broadcast", "F.binary_cross_entropy_with_logits(x[:, :1], x[:, 0])"),
        ("deprecated-reduction", "nn.MSELoss(reduce=False)"),
        ("non-scalar-backward", "(model(x).sum() * 1j).backward()"),
        ("invalid-scalar-read", "f'{x:.3f}'"),
        ("invalid-scalar-read", "range(y)"),
        ("invalid-scalar-read", "len(x.sum())"),
        ("invalid-scalar-read", "list(x.sum())"),
        ("inplace-on-leaf", "model.bias = model.bias * 2"),
        ("detached-loss", "torch.autograd.backward([model(x).sum(), x.sum()])"),
        ("detached-loss", "model(x).argmax().requires_grad_()"),
        ("grad-is-none", "torch.autograd.grad(model(x).sum(), x)"),
        ("grad-is-none", "x.retain_grad()"),
        ("grad-is-none", "x.register_hook(print)"),
        ("grad-is-none", "x.grad[0]"),
        ("grad-is-none", "torch.sum(x.grad)"),
        ("grad-is-none", "torch.stack([x.grad])"),
        ("wrong-loss-target", "F.binary_cross_entropy(x.sigmoid(), x)"),
        ("wrong-loss-target", "F.cross_entropy(y, x)"),
        ("wrong-loss-target", "F.nll_loss(x.long(), y)"),
        ("wrong-loss-target", "F.cross_entropy(x[:, 0], y[:4])"),
        ("wrong-loss-target", "F.cross_entropy(x.view(2, 4, 2, 2), y.view(2, 4, 1))"),
        ("layer-input-mismatch", "nn.Linear(4, 3, bias=False)(x.double())"),
        ("layer-input-mismatch", "nn.Conv2d(3, 4, 3)(x)"),
        ("layer-input-mismatch", "nn.Conv1d(8, 4, 3, bias=False)(x.double())"),
        ("layer-input-mismatch", "nn.BatchNorm3d(4)(x)"),
        ("layer-input-mismatch", "nn.BatchNorm1d(4)(x[None, None])"),
        ("layer-input-mismatch", "nn.BatchNorm1d(3, track_running_stats=False)(x)"),
        ("layer-input-mismatch", "nn.LayerNorm(4)(x.double())"),
        ("layer-input-mismatch", "nn.GroupNorm(1, 3)(x)"),
        ("layer-input-mismatch", "nn.InstanceNorm1d(3, affine=True)(x[None])"),
        ("layer-input-mismatch", "nn.LSTM(4, 2)(x[None, None])"),
        ("layer-input-mismatch", "nn.GRUCell(3, 2)(x)"),
        ("parameter-not-optimized", "torch.optim.SGD(model.bias, lr=1)"),
        (
            "non-finite-value",
            "model.bias.grad = model.bias / 0; nn.utils.clip_grad_norm_(model.bias, 1, 2, True)",
        ),
        ("backward-fails", "(model(x) // 2).sum().backward()"),
    ],
)
def test_what_pytorch_really_says_leads_to_the_rule(rule, code, command):
    run(PRELUDE)  # whatever importing torch warns of is not meant
    with warnings.catch_warnings(), pytest.raises(Exception, match=r"\w") as raised:
        warnings.simplefilter("error")
        run(PRELUDE + code)
    pasted = "".join(traceback.format_exception(raised.value))
    assert command("explain", "-", stdin=pasted)[1] == command("explain", pasted)[1] == page(rule)


def test_what_no_rule_explains_is_wrong_use(command):
    assert command("explain", "step-ordr")[::2] == (
        2,
        'gradsight: unknown rule "step-ordr"; did you mean "step-order"?\n',
    )
    for text in (
        "KeyError: 'the loss'",
        "",
        "of the",
        "ValueError: the sizes should be the same",
        "IndexError: index 5 is out of bounds for dimension 0 with size 3",
        "RuntimeError: stack expects each tensor to be equal size",
    ):
        assert command("explain", text)[:2] == (2, "")
