"""Measuring the loss functions and loss modules of other packages."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsight.libraries.installed.summary import BATCH, INPUT, LEADING, REST, CriterionSummary, Output, Size
from real_packages import resolve

Inputs = Callable[[], tuple[torch.Tensor, ...]]
_SWITCHES = {"reduction": ("none", "mean", "sum"), "size_average": (True, False)}


def _classes() -> tuple[torch.Tensor, ...]:
    return torch.randn(3, 5), torch.randint(5, (3,))


def _dense() -> tuple[torch.Tensor, ...]:
    return torch.randn(3, 5), torch.eye(5)[:3]


def _boxes() -> tuple[torch.Tensor, ...]:
    return torch.rand(3, 4).cumsum(1), torch.rand(3, 4).cumsum(1)


def _images(side: int = 40) -> tuple[torch.Tensor, ...]:
    return torch.rand(2, 3, side, side + 2), torch.rand(2, 3, side, side + 2)


def _masks() -> tuple[torch.Tensor, ...]:
    return torch.randn(2, 3, 9, 11), torch.randint(2, (2, 3, 9, 11)).float()


def _pixels() -> tuple[torch.Tensor, ...]:
    return torch.randn(2, 3, 9, 11), torch.randint(3, (2, 9, 11))


@dataclass(frozen=True)
class Sample:
    names: str  # separated by spaces
    inputs: Inputs
    arguments: dict[str, Any] = field(default_factory=dict)
    is_metric: bool = False


# By the module that exports them. A criterion whose default reduction differs between versions is left out.
SAMPLES = {
    "timm.loss": [
        Sample("LabelSmoothingCrossEntropy", _classes),
        Sample("SoftTargetCrossEntropy BinaryCrossEntropy", _dense),
    ],
    "torchvision.ops": [
        Sample("sigmoid_focal_loss", _dense),
        Sample("generalized_box_iou_loss complete_box_iou_loss distance_box_iou_loss", _boxes),
    ],
    "lpips": [Sample("LPIPS", _images, {"pretrained": False, "pnet_rand": True, "verbose": False}, True)],
    "pytorch_msssim": [
        Sample("ssim SSIM", _images, is_metric=True),
        Sample("ms_ssim MS_SSIM", lambda: _images(168), is_metric=True),
    ],
    "segmentation_models_pytorch.losses": [
        Sample("DiceLoss JaccardLoss TverskyLoss FocalLoss LovaszLoss", _masks, {"mode": "multilabel"}),
        Sample("SoftBCEWithLogitsLoss", _masks),
        Sample("SoftCrossEntropyLoss", _pixels, {"smooth_factor": 0.1}),
    ],
    "monai.losses": [
        Sample("DiceLoss GeneralizedDiceLoss TverskyLoss FocalLoss DiceCELoss DiceFocalLoss", _masks),
    ],
    "kornia.losses": [
        Sample("ssim_loss SSIMLoss", _images, {"window_size": 5}),
        Sample("dice_loss DiceLoss", _pixels),
    ],
}


def _parameters(function: Any) -> dict[str, Any]:
    """The function's parameters, with their defaults."""
    listed = inspect.signature(function).parameters.values()
    named = [one for one in listed if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return {one.name: one.default for one in named if one.name != "self"}


def _sizes(result: torch.Tensor, given: torch.Tensor) -> tuple[Size, ...]:
    if result.dim() == 0:
        return ()
    if result.shape in (given.shape, given.shape[:-1]):
        return (INPUT,) if result.dim() == given.dim() else (LEADING,)
    if len(result) != len(given):
        return (REST,)
    return (BATCH, *result.shape[1:]) if result[0].numel() == 1 else (BATCH, REST)


def _result(call: Callable[..., torch.Tensor], inputs: tuple[torch.Tensor, ...]) -> Output:
    """Measure shape and reduction. Repeating each sample leaves a mean as it is, and doubles a sum."""
    once = call(*inputs)
    if once.dim():
        return Output(shape=_sizes(once, inputs[0]), reduction="none")
    twice = call(*(torch.cat([tensor, tensor]) for tensor in inputs))
    fits = (name for name, factor in (("mean", 1), ("sum", 2)) if twice.isclose(once * factor, rtol=1e-3))
    return Output(shape=(), reduction=next(fits, "unknown"))


def _saves_input(call: Callable[..., torch.Tensor], inputs: tuple[torch.Tensor, ...]) -> bool:
    prediction = inputs[0].clone().requires_grad_().clone()
    loss = call(prediction, *inputs[1:]).sum()
    torch.autograd.graph.increment_version(prediction)
    try:
        torch.autograd.backward(loss)
    except RuntimeError:
        return True
    return False


def measure(dotted: str, sample: Sample) -> CriterionSummary:
    torch.manual_seed(0)
    target, inputs = resolve(dotted), sample.inputs()
    is_class = isinstance(target, type)
    signature = _parameters(target.forward if is_class else target)
    options = _parameters(target) if is_class else dict(list(signature.items())[2:])

    def criterion(**chosen: Any) -> Callable[..., torch.Tensor]:
        given = {**sample.arguments, **chosen}
        if not is_class:
            return lambda *tensors: target(*tensors, **given)
        module = target(**{name: value for name, value in given.items() if name in options})
        late = {name: value for name, value in given.items() if name not in options}
        return lambda *tensors: module(*tensors, **late)

    switch = next((name for name in _SWITCHES if name in options), "")
    settings = [{switch: value} for value in _SWITCHES[switch]] if switch else [{}]
    results, working = {}, []
    for setting in settings:
        with suppress(ValueError, RuntimeError):  # not every criterion takes every reduction
            key, measured = str(setting.get(switch, "")), _result(criterion(**setting), inputs)
            # Skip a "none" that gave a scalar: with other arguments or versions it may give a full tensor.
            if key != "none" or measured.shape:
                results[key] = measured
                working.append(setting)
    voided_by = {}
    flags = {name: default for name, default in {**signature, **options}.items() if type(default) is bool}
    for flag in sorted(flags.keys() - {switch, *sample.arguments}):
        for setting in working:
            key = str(setting.get(switch, ""))
            with suppress(ValueError, RuntimeError, AssertionError):
                result = criterion(**setting, **{flag: not flags[flag]})(*inputs)
                sizes = _sizes(result, inputs[0]) if isinstance(result, torch.Tensor) else None
                if switch and sizes and results[key].shape and sizes != results[key].shape:
                    # The flag changes the unreduced shape. Forget that shape, and keep the other results.
                    results[key] = Output(reduction="none")
                elif sizes != results[key].shape:
                    voided_by[flag] = flags[flag]
    default = options.get(switch, "")
    return CriterionSummary(
        is_class,
        tuple(signature if is_class else list(signature)[:2]),
        tuple(options),
        results,
        switch,
        str(getattr(default, "value", default)),
        voided_by,
        all(_saves_input(criterion(**setting), inputs) for setting in working),
        is_class and any(True for _ in target(**sample.arguments).parameters()),
        sample.is_metric,
    )


def criteria_of(package: str) -> dict[str, CriterionSummary]:
    return {
        f"{module}.{name}".partition(".")[2]: measure(f"{module}.{name}", sample)
        for module, samples in SAMPLES.items()
        if module.partition(".")[0] == package
        for sample in samples
        for name in sample.names.split()
    }
