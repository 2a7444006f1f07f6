"""Measuring a model of another package: it is built and run, and what several builds agree on is kept."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any
from unittest import mock

import torch
from torch import nn

from gradsight.libraries.installed.summary import BATCH, REST, Factory, ModuleSummary, Output, Variant
from module_calls import record
from module_structure import Describer

_UNKNOWN = Output("unknown")
_INITIALIZERS = "kaiming_uniform_ kaiming_normal_ trunc_normal_ normal_ uniform_ xavier_uniform_".split()
# Unusual sizes, so that each can be recognised in an output's shape.
MARKS = {"num_classes": 1013, "in_chans": 11, "num_labels": 13, "vocab_size": 101, "embed_dim": 52}


@dataclass(frozen=True)
class Build:
    make: Callable[..., nn.Module]  # it gets the arguments of a variant
    inputs: Callable[[Any, int], dict[str, Any]]  # the inputs, given the model and the copies of each sample
    targets: Callable[[int], dict[str, Any]] | None = None  # arguments that make the model compute its loss


@dataclass(frozen=True)
class Sample:
    builds: tuple[Build, ...]
    variants: tuple[dict[str, Any], ...] = ({},)
    positional: str = ""
    accepted: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)
    marks: dict[int, str] = field(default_factory=lambda: {size: f"${name}" for name, size in MARKS.items()})
    device: str = "meta"  # "cpu" for a model that reads its tensors' values
    is_opened: bool = True  # whether the summary lists its children
    has_constants: bool = True
    complete: bool = True
    name: str = ""
    methods: dict[str, Callable[[], torch.Tensor]] = field(default_factory=dict)  # with an input for each


def _output(describer: Describer, value: Any, given: torch.Tensor, model: nn.Module) -> Output:
    def parts(items: Any) -> dict[str, Output]:
        return {str(key): _output(describer, part, given, model) for key, part in items}

    if isinstance(value, torch.Tensor):
        return describer.tensor(value, given, model) if value.requires_grad else _UNKNOWN
    if isinstance(value, Mapping) and hasattr(value, "to_tuple"):
        # The tensors come first. What follows them depends on the config, such as a cache.
        fields = parts(value.items())
        count = next((index for index, part in enumerate(fields.values()) if part == _UNKNOWN), len(fields))
        return Output("record", parts=dict(list(fields.items())[:count]), is_open=True)
    if isinstance(value, Mapping):
        return Output("dict", parts=parts(value.items()))
    if hasattr(value, "_fields"):
        return Output("named tuple", parts=parts(value._asdict().items()))
    if isinstance(value, list | tuple) and all(isinstance(part, torch.Tensor) for part in value):
        return Output(type(value).__name__, parts=parts(enumerate(value)))
    if hasattr(value, "kl"):  # a VAE's posterior
        called = parts((name, getattr(value, name)()) for name in ("sample", "mode", "kl"))
        held = parts((name, getattr(value, name)) for name in ("mean", "logvar", "std"))
        return Output("object", parts={**{k: replace(v, is_method=True) for k, v in called.items()}, **held})
    return _UNKNOWN


def _with_losses(output: Output, once: Any, twice: Any, needs: tuple[str, ...]) -> Output:
    """With each sample twice in the batch, a mean stays about the same and a sum doubles."""
    parts = dict(output.parts)
    for name, part in parts.items():
        if part.kind == "tensor" and not part.shape:
            ratio = float(twice[name] / once[name]) if once[name] else 0
            reduction = "mean" if 0.6 < ratio < 1.4 else "sum" if 1.9 < ratio < 2.1 else "unknown"
            parts[name] = replace(part, reduction=reduction, needs=needs)
    return replace(output, parts=parts)


def agreed(left: Output, right: Output) -> Output:
    if left.kind != right.kind:
        return _UNKNOWN
    parts = {}
    for (name, part), (other_name, other) in zip(left.parts.items(), right.parts.items(), strict=False):
        if name != other_name:
            break
        parts[name] = agreed(part, other)
    if len(left.shape) == len(right.shape):
        shape = tuple(a if a == b else None for a, b in zip(left.shape, right.shape, strict=True))
    else:
        shape = (BATCH, REST) if left.shape[:1] == right.shape[:1] == (BATCH,) else (REST,)
    return replace(
        left,
        shape=shape,
        parts=parts,
        is_open=left.is_open or right.is_open or not len(parts) == len(left.parts) == len(right.parts),
        are_logits=left.are_logits and right.are_logits,
        reduction=left.reduction if left.reduction == right.reduction else "unknown",
    )


def _first_tensor(inputs: dict[str, Any]) -> torch.Tensor:
    first = next(iter(inputs.values()))
    return first if isinstance(first, torch.Tensor) else torch.stack(first)


def _in_mode(sample: Sample, build: Build, model: nn.Module, is_training: bool) -> ModuleSummary:
    model.train(is_training)

    def forward(copies: int) -> Any:
        torch.manual_seed(0)
        return model(**build.inputs(model, copies), **(build.targets(copies) if build.targets else {}))

    calls = record(model, lambda: forward(1))
    describer, result = Describer(calls, sample.marks, sample.has_constants), calls[model].result
    summary = describer.opened(model) if sample.is_opened else describer.closed(model)
    given = _first_tensor(build.inputs(model, 1))
    if not isinstance(result, torch.Tensor):
        output = _output(describer, result, given, model)
        if build.targets and output.parts:
            output = _with_losses(output, result, forward(2), tuple(build.targets(1)))
        summary = replace(summary, output=output)
    methods = {}
    for name, make in sample.methods.items():
        methods[name] = _output(describer, getattr(model, name)(given := make()), given, model)
    inputs = tuple(inspect.signature(model.forward).parameters)[: 2 if sample.has_constants else 1]
    return replace(summary, name=sample.name or summary.name, inputs=inputs, methods=methods)


def _summary(sample: Sample, build: Build, arguments: dict[str, Any]) -> ModuleSummary:
    torch.manual_seed(0)
    with torch.device(sample.device):
        # Skip initialisation on the meta device, where it is slow and has no effect.
        skipped = _INITIALIZERS if sample.device == "meta" else ()
        with mock.patch.dict(vars(nn.init), dict.fromkeys(skipped, lambda tensor, *_, **__: tensor)):
            model = build.make(**arguments)
        trained, evaluated = (_in_mode(sample, build, model, mode) for mode in (True, False))
    if trained.chain and trained.chain == evaluated.chain:
        return trained
    if trained.chain or evaluated.chain:
        # A summary that is a chain of layers records no output, so measure both modes again as one module.
        whole = replace(sample, is_opened=False)
        with torch.device(sample.device):
            outputs = [_in_mode(whole, build, model, mode).output for mode in (True, False)]
        return replace(trained, chain=(), output=outputs[0], evaluated=outputs[1])
    return replace(trained, evaluated=None if evaluated.output == trained.output else evaluated.output)


def _merged(left: ModuleSummary, right: ModuleSummary) -> ModuleSummary:
    assert left.output and right.output
    evaluated = agreed(left.evaluated or left.output, right.evaluated or right.output)
    output = agreed(left.output, right.output)
    return replace(left, output=output, evaluated=None if evaluated == output else evaluated)


def measure(sample: Sample) -> Factory:
    variants = []
    for arguments in sample.variants:
        summary = reduce(_merged, (_summary(sample, build, arguments) for build in sample.builds))
        is_complete = sample.complete and len(sample.builds) == 1
        variants.append(Variant(replace(summary, complete=is_complete), arguments))
    return Factory(
        tuple(variants), tuple(sample.positional.split()), tuple(sample.accepted.split()), sample.defaults
    )
