"""Turn torch's own test samples (OpInfo) into calls as users write them."""

from __future__ import annotations

import inspect
import operator
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo

from operation_trials import Sample, map_tensors, tensors_in

F = "nn.functional."

SKIPPED_PREFIXES = ("_", "torch.", "sparse.", "masked.", "signal.", "jiterator", "native_")
SKIPPED = {"to_sparse", "resize_", "resize_as_", "max_pool2d_with_indices_backward", "hash_tensor"}
# OpInfo reorders these operations' arguments, or mostly samples their degenerate cases.
SAMPLED_APART = {
    *("where", "einsum", "polygamma", "special.polygamma", "to"),
    *(F + name for name in ("embedding", "embedding_bag", "alpha_dropout", "feature_alpha_dropout")),
    *(F + name for name in ("dropout", "dropout2d", "dropout3d")),
}
# Keywords that turn a call into a different operation, or change its results.
UNUSUAL_KEYWORDS = ("dtype", "rounding_mode", "inplace", "get_infos")

# Samples per OpInfo entry. Some entries have thousands that differ only in size.
SAMPLE_LIMIT = 48

# Functionals that torch also offers at its top level, with the same arguments.
ALSO_TOP_LEVEL = {
    *("relu", "selu", "celu", "rrelu", "prelu", "threshold", "hardshrink", "bilinear", "pdist"),
    *("cosine_similarity", "pairwise_distance", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *("max_pool1d", "max_pool2d", "max_pool3d", "avg_pool1d", "adaptive_avg_pool1d"),
}

# Where `dim` goes, for the reductions that can do without it.
DIM_POSITIONS = {
    **dict.fromkeys(("max", "min", "median", "nanmedian", "amax", "amin", "aminmax", "prod"), 1),
    **dict.fromkeys(("sum", "nansum", "mean", "nanmean", "std", "var", "std_mean", "var_mean"), 1),
    **dict.fromkeys(("norm", "linalg.norm", "linalg.vector_norm", "quantile", "nanquantile"), 2),
}

# Built-in functions have no signature to bind keyword tensors with.
BUILTIN_PARAMETERS = {
    F + "linear": ("input", "weight", "bias"),
    F + "prelu": ("input", "weight"),
    **{
        f"{prefix}conv{kind}{n}d": ("input", "weight", "bias")
        for prefix in ("", F)
        for kind in ("", "_transpose")
        for n in (1, 2, 3)
    },
    F + "scaled_dot_product_attention": ("query", "key", "value", "attn_mask"),
    "bincount": ("input", "weights"),
    "repeat_interleave": ("input", "repeats"),
}

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "remainder": operator.mod,
    "floor_divide": operator.floordiv,
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


def resolve(name: str) -> Callable[..., Any] | None:
    """The function, method or property that users mean by a name."""
    function: object = torch
    for part in name.split("."):
        function = getattr(function, part, None)
    if inspect.isroutine(function):
        return function
    member = getattr(Tensor, name, None)
    return member if member is None or callable(member) else operator.attrgetter(name)


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:
        return None


def _by_position(sample: Sample) -> Sample:
    """Move keyword tensors to their positions, where the signature allows it."""
    args, kwargs = list(sample.args), dict(sample.kwargs)
    if signature := _signature(sample.function):
        positional = [p for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        defaults = {p.name: p.default for p in positional}
    else:
        defaults = dict.fromkeys(BUILTIN_PARAMETERS.get(sample.name, ()))
    remaining = list(defaults)[len(args) :]
    while any(tensors_in(kwargs.get(name)) for name in remaining):
        name = remaining.pop(0)
        args.append(kwargs.pop(name, defaults[name]))
    return replace(sample, args=tuple(args), kwargs=kwargs)


def _argument(sample: Sample, position: int, keyword: str) -> Any:
    return sample.args[position] if position < len(sample.args) else sample.kwargs.get(keyword)


def form_of(sample: Sample) -> str:
    form = ",".join(sample.slots)
    if sample.name not in DIM_POSITIONS:
        return form
    dim = _argument(sample, DIM_POSITIONS[sample.name], "dim")
    return form + "+dim" if type(dim) in (int, list, tuple) else form


def _is_typical(sample: Sample) -> bool:
    """Whether a sample takes the path that the table describes, and not a shortcut or another operation."""
    tensors = tensors_in(sample.args)
    if not tensors or tensors_in(list(sample.kwargs.values())):
        return False
    if any(tensor.numel() == 0 or tensor.layout != torch.strided for tensor in tensors):
        return False
    if tensors[0].numel() == 1 or len({id(tensor) for tensor in tensors}) < len(tensors):
        return False
    if any(sample.kwargs.get(key) for key in UNUSUAL_KEYWORDS):
        return False
    return not _takes_rare_path(sample, tensors)


def _takes_rare_path(sample: Sample, tensors: list[Tensor]) -> bool:
    """Rare arguments that make a common operation work on a copy, which would hide its usual facts."""
    name = sample.name.removeprefix(F).removeprefix("linalg.")
    if name in ("conv1d", "conv2d", "conv3d"):
        return sample.kwargs.get("padding") == "same"
    if name == "matmul":
        left, right = tensors
        return right.ndim > 2 and left.shape[:-2] != right.shape[:-2]
    if name == "smooth_l1_loss":
        return sample.kwargs.get("beta") == 0
    if name in ("norm", "vector_norm", "matrix_norm"):
        order = _argument(sample, 1, "p" if sample.name == "norm" else "ord")
        of_vectors = sample.name in ("norm", "linalg.vector_norm") or type(_argument(sample, 2, "dim")) is int
        return order in (0, "nuc") or not (of_vectors or order in (None, "fro"))
    return False


def _with_scalars(name: str, function: Callable[..., Any], tensor: Tensor) -> Iterator[Sample]:
    # `2 / x` is implemented differently from `torch.div(2, x)`, and programs use the operator.
    function = OPERATORS.get(name, function)
    for scalar in (2, 3):
        yield Sample(name, function, (tensor, scalar))
        yield Sample(name, function, (scalar, tensor))


def _entry_samples(entry: Any, name: str, function: Callable[..., Any]) -> Iterator[Sample]:
    dtypes = [d for d in (torch.float32, torch.complex64, torch.int64) if entry.supports_dtype(d, "cpu")]
    if not dtypes:
        return
    torch.manual_seed(0)
    random.seed(0)
    samples = []
    for given in entry.sample_inputs("cpu", dtypes[0]):
        sample = _by_position(Sample(name, function, (given.input, *given.args), given.kwargs))
        if _is_typical(sample):
            args = map_tensors(sample.args, lambda tensor: tensor.detach().contiguous())
            samples.append(replace(sample, args=args))
    yield from random.Random(0).sample(samples, min(len(samples), SAMPLE_LIMIT))
    if samples and isinstance(entry, BinaryUfuncInfo):
        yield from _with_scalars(name, function, samples[0].args[0])


def opinfo_samples() -> Iterator[Sample]:
    for entry in op_db:
        if entry.name.startswith(SKIPPED_PREFIXES) or entry.name in SKIPPED | SAMPLED_APART:
            continue
        for name in (entry.name, *(alias.name.removeprefix("torch.") for alias in entry.aliases)):
            # Random fills such as `uniform` exist only in place.
            name = name if resolve(name) else name + "_"
            if function := resolve(name):
                yield from _entry_samples(entry, name, function)


def spellings(sample: Sample) -> Iterator[Sample]:
    """The sample itself, then the same arguments given to its in-place and top-level namesakes."""
    yield sample
    short = sample.name.removeprefix(F)
    if short != sample.name and short in ALSO_TOP_LEVEL:
        yield from spellings(replace(sample, name=short, function=getattr(torch, short)))
    if sample.in_place or "0" not in sample.slots:
        return
    signature = _signature(sample.function) if sample.name.startswith(F) else None
    if signature and "inplace" in signature.parameters:
        yield replace(sample, name=sample.name + "_", function=partial(sample.function, inplace=True))
    elif function := resolve(sample.name + "_"):
        yield replace(sample, name=sample.name + "_", function=function)
