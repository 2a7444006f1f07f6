"""Every torch loss, in every spelling, against what real torch returns."""

import inspect
import re
import warnings

import pytest
import torch

from gradsight.libraries.torch.losses import SPECS
from harness import IMPORTS, run

DATA = IMPORTS + (
    "p = torch.randn(8, 3, requires_grad=True)\n"
    "t, labels, signs = torch.rand(8, 3), torch.randint(3, (8,)), torch.ones(8)\n"
)
INPUTS = {
    "binary_cross_entropy": "p.sigmoid(), t",
    "kl_div": "p.log_softmax(1), t.softmax(1)",
    "gaussian_nll_loss": "p, t, t",
    "margin_ranking_loss": "p, t, torch.ones(8, 3)",
    "cross_entropy": "p, labels",
    "nll_loss": "p.log_softmax(1), labels",
    "multi_margin_loss": "p, labels",
    "multilabel_margin_loss": "p, torch.zeros(8, 3, dtype=torch.long)",
    "cosine_embedding_loss": "p, t, signs",
    "triplet_margin_loss": "p, t, -t",
    "triplet_margin_with_distance_loss": "p, t, -t",
    "ctc_loss": "p.expand(5, 8, 3).log_softmax(2), torch.ones(8, 1).long(), [5] * 8, [1] * 8",
    "linear_cross_entropy": "p, torch.randn(3, 3), labels",
}


def by_position(target, skip, **settings):
    """The arguments of `target` after the first `skip`, as far as needed to reach `settings`."""
    parameters = list(inspect.signature(target).parameters.values())[skip:]
    if not settings.keys() <= {p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}:
        return None
    last = max(index for index, p in enumerate(parameters) if p.name in settings)
    return ", ".join(repr(settings.get(p.name, p.default)) for p in parameters[: last + 1])


def spellings(spec):
    inputs = INPUTS.get(spec.function, "p, t")
    module, function = getattr(torch.nn, spec.module), getattr(torch.nn.functional, spec.function)
    is_linear = spec.function == "linear_cross_entropy"
    sizes, module_inputs = ("3, 3, ", "p, labels") if is_linear else ("", inputs)
    for settings in (
        {},
        {"reduction": "none"},
        {"reduction": "sum"},
        {"reduce": False},
        {"size_average": False},
    ):
        if not settings.keys() <= inspect.signature(module).parameters.keys():
            continue
        named = ", ".join(f"{key}={value!r}" for key, value in settings.items())
        yield f"loss = nn.{spec.module}({sizes}{named})({module_inputs})"
        yield f"loss = nn.{spec.module}({sizes}{named}).forward({module_inputs})"
        yield f"loss = F.{spec.function}({inputs}, {named})"
        yield (
            f"class Own(nn.{spec.module}):\n"
            "    def forward(self, *args):\n"
            "        return 2 * super().forward(*args)\n"
            f"loss = Own({sizes}{named})({module_inputs})"
        )
        if settings and (placed := by_position(module, 0, **settings)):
            yield f"loss = nn.{spec.module}({placed})({module_inputs})"
        if settings and (placed := by_position(function, len(spec.inputs.split()), **settings)):
            yield f"loss = F.{spec.function}({inputs}, {placed})"


def test_every_loss_of_torch_is_known():
    modules = {name for name in dir(torch.nn) if name.endswith("Loss")} - {"AdaptiveLogSoftmaxWithLoss"}
    functions = {
        name
        for name, value in vars(torch.nn.functional).items()
        if inspect.isfunction(value) and "reduction" in inspect.signature(value).parameters
    }
    assert {spec.module for spec in SPECS} == modules
    assert {spec.function for spec in SPECS} == functions


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.module)
def test_shape_and_finding_agree_with_torch(spec, workspace):
    for code in spellings(spec):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            real = tuple(run(DATA + code)["loss"].shape)
        opened = workspace.open(f"{code}\nloss.backward()\n", DATA)
        assert re.search(r"shape `(.*?)`", opened.hover("$loss.backward"))[1] == str(real), code
        serious = [line for line in opened.summary if not line.startswith("hint")]
        assert serious == (["error non-scalar-backward"] if real else []), code


def test_adaptive_softmax_gives_a_scalar_loss_and_per_sample_outputs(workspace):
    code = "result = nn.AdaptiveLogSoftmaxWithLoss(4, 3, [1], div_value=1)(x, y)\n"
    assert workspace.open(code + "result.loss.backward()").summary == []
    assert workspace.open(code + "result.output.backward()").summary == ["error non-scalar-backward"]
