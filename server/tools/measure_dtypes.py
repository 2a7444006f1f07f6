"""Measure how torch treats dtypes, and write libraries/torch/dtypes.json.

It holds how dtypes promote, what each operation makes of its operands' dtypes, which operations autocast
leaves alone, and which pairs of dtypes each layer and loss refuses.
"""

from __future__ import annotations

import argparse
import json
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TABLE = Path(__file__).parents[1] / "gradsight" / "libraries" / "torch" / "dtypes.json"
FLOATS = ("float16", "bfloat16", "float32", "float64")
DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", *FLOATS)
_INDEX = torch.zeros(2, 2, dtype=torch.int64)
_MASK = _INDEX == 0

# The arguments after the first operand, which is a 2x2 matrix.
_UNARY: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys("flatten ravel squeeze t contiguous tril triu diag diagonal neg abs relu".split(), ()),
    **dict.fromkeys("sort amax amin sum prod bitwise_not exp log log2 log10 log1p sqrt rsqrt".split(), ()),
    **dict.fromkeys("sin cos tanh sigmoid max min".split(), ()),
    **dict.fromkeys("unsqueeze flip roll topk cumsum cumprod repeat_interleave tile".split(), (1,)),
    **dict.fromkeys("view reshape".split(), (4,)),
    **dict.fromkeys("transpose swapaxes swapdims movedim moveaxis select".split(), (0, 1)),
    **dict.fromkeys("expand broadcast_to repeat".split(), ((2, 2),)),
    **dict.fromkeys("view_as reshape_as expand_as".split(), (_INDEX,)),
    "permute": (1, 0),
    "unflatten": (0, (1, 2)),
    "gather": (0, _INDEX),
    "take_along_dim": (_INDEX, 0),
    "index_select": (0, _INDEX[0]),
    "masked_select": (_MASK,),
    "masked_fill": (_MASK, 0),
    "narrow": (0, 0, 1),
}
_BINARY = (
    "add sub mul div true_divide maximum minimum max min pow remainder floor_divide clamp clip "
    "bitwise_and bitwise_or bitwise_xor matmul mm"
).split()


def _method(name: str, rest: tuple[Any, ...], tensor: Tensor) -> Any:
    return getattr(tensor, name)(*rest)


def _joined(name: str, left: Tensor, right: Tensor) -> Any:
    return getattr(torch, name)([left, right])


def _convolved(name: str, axes: int, left: Tensor, right: Tensor) -> Any:
    shape = (2, 2, *[1] * axes)
    return getattr(F, name)(left.view(shape), right.view(shape))


UNARY: dict[str, Callable[[Tensor], Any]] = {
    **{name: partial(_method, name, rest) for name, rest in _UNARY.items()},
    "T": lambda x: x.T,
    "mT": lambda x: x.mT,
    "dropout": F.dropout,
}
BINARY: dict[str, Callable[[Tensor, Tensor], Any]] = {
    **{name: getattr(torch, name) for name in _BINARY},
    **{name: partial(_joined, name) for name in "cat concat concatenate stack hstack vstack".split()},
    **{
        f"{kind}{axes}d": partial(_convolved, f"{kind}{axes}d", axes)
        for kind, axes in product(("conv", "conv_transpose"), (1, 2, 3))
    },
    "where": partial(torch.where, _MASK),
    "linear": F.linear,
    "bmm": lambda a, b: a[None].bmm(b[None]),
    "mv": lambda a, b: a.mv(b[0]),
    "dot": lambda a, b: a[0].dot(b[0]),
    "addmm": lambda a, b: a.addmm(a, b),
    "baddbmm": lambda a, b: a[None].baddbmm(a[None], b[None]),
    "scaled_dot_product_attention": lambda a, b: F.scaled_dot_product_attention(a, b, b),
}
# A layer of width two, and the rank of its input.
LAYERS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "Linear": (partial(nn.Linear, 2, 2), 2),
    "LayerNorm": (partial(nn.LayerNorm, 2), 2),
    "GroupNorm": (partial(nn.GroupNorm, 1, 2), 3),
    "Embedding": (partial(nn.Embedding, 2, 2), 1),
    **{name: (partial(getattr(nn, name), 2, 2), 3) for name in ("RNN", "GRU", "LSTM")},
    **{f"{name}Cell": (partial(getattr(nn, f"{name}Cell"), 2, 2), 2) for name in ("RNN", "GRU", "LSTM")},
    **{f"BatchNorm{n}d": (partial(getattr(nn, f"BatchNorm{n}d"), 2), n + 2) for n in (1, 2, 3)},
    **{
        f"{kind}{n}d": (partial(getattr(nn, f"{kind}{n}d"), 2, 2, 1), n + 2)
        for kind, n in product(("Conv", "ConvTranspose"), (1, 2, 3))
    },
}
# A loss, and the ranks of its input and its target.
LOSSES: dict[str, tuple[str, int, int]] = {
    **{f"{name} of classes": (name, 2, 1) for name in ("cross_entropy", "nll_loss")},
    **{f"{name} of maps": (name, 4, 3) for name in ("cross_entropy", "nll_loss")},
    "cross_entropy of probabilities": ("cross_entropy", 2, 2),
    **{name: (name, 2, 2) for name in ("binary_cross_entropy", "binary_cross_entropy_with_logits")},
    **{name: (name, 2, 2) for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")},
}


def ones(dtype: str, rank: int = 2) -> Tensor:
    return torch.ones([2] * rank, dtype=getattr(torch, dtype))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def result_of(operation: Callable[..., Any], *dtypes: str) -> str:
    """The name of the result's dtype, or "" if torch raises."""
    try:
        result = operation(*map(ones, dtypes))
    except (RuntimeError, TypeError, NotImplementedError):
        return ""
    return name_of((result[0] if isinstance(result, tuple) else result).dtype)


def promoted(left: str, right: str) -> str:
    return name_of(torch.promote_types(getattr(torch, left), getattr(torch, right)))


def _kind(results: dict[tuple[str, ...], str]) -> str:
    """The name of the first dtype rule that explains every result."""
    common = {given: promoted(given[0], given[-1]) for given in results}
    if all(result == common[given] for given, result in results.items()):
        if all(len(given) == 1 for given in results):
            return "keeping"
        return "promoting" if any(len(set(given)) > 1 for given in results) else "uniform"
    for kind, of_integers in (("floating", "float32"), ("counting", "int64")):
        if all(results[given] == (d if d in FLOATS else of_integers) for given, d in common.items()):
            return kind
    return "other"


def _is_autocast(name: str, operation: Callable[..., Any], operands: int) -> bool:
    """Whether autocast affects it. Ask the dispatcher, which needs no GPU, then run it for composite ops."""
    if hasattr(torch.ops.aten, name):
        overloads = (f"aten::{name}.{form}" for form in getattr(torch.ops.aten, name).overloads())
        for overload in (each.removesuffix(".default") for each in overloads):
            if torch._C._dispatch_has_kernel(overload) and any(
                torch._C._dispatch_has_kernel_for_dispatch_key(overload, key)
                for key in ("AutocastCPU", "AutocastCUDA")
            ):
                return True
    cases = list(product(FLOATS, repeat=operands))
    plain = [result_of(operation, *given) for given in cases]
    with torch.autocast("cpu"):
        return plain != [result_of(operation, *given) for given in cases]


def measure_operations() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {"autocast": []}
    tables: list[dict[str, Any]] = [UNARY, BINARY]
    for operands, table in enumerate(tables, 1):
        for name, operation in table.items():
            results = {given: result_of(operation, *given) for given in product(DTYPES, repeat=operands)}
            found.setdefault(_kind({given: r for given, r in results.items() if r}), []).append(name)
            found["autocast"] += [name] if _is_autocast(name, operation, operands) else []
    return {kind: sorted(set(names)) for kind, names in sorted(found.items())}


def refusal(attempt: Callable[[], object]) -> str:
    """The error, if it fails both with and without autocast. A caller out of sight may turn autocast on."""
    errors = []
    for is_on in (False, True):
        try:
            # Whether oneDNN is used depends on the machine, and it has errors of its own.
            with torch.autocast("cpu", enabled=is_on), torch.backends.mkldnn.flags(enabled=False):
                attempt()
            return ""
        except (RuntimeError, ValueError, NotImplementedError) as error:
            errors.append(str(error).splitlines()[0].split(" (while")[0].rstrip(". "))
    return errors[0]


def _call_layer(name: str, weights: str, given: str) -> None:
    build, rank = LAYERS[name]
    build().to(getattr(torch, weights))(ones(given, rank))


def _train_with(name: str, prediction: str, target: str) -> None:
    function, input_rank, target_rank = LOSSES[name]
    scores = ones(prediction, input_rank).requires_grad_(prediction in FLOATS)
    loss = getattr(F, function)(scores, ones(target, target_rank))
    if loss.requires_grad:
        loss.backward()


def _refusals(attempt: Callable[[str, str], object], firsts: tuple[str, ...]) -> dict[str, dict[str, str]]:
    return {
        first: {second: error for second in DTYPES if (error := refusal(partial(attempt, first, second)))}
        for first in firsts
    }


def measure() -> dict[str, dict[str, Any]]:
    """Half precision differs between devices, so only single and double weights and scores are measured."""
    wide = ("float32", "float64")
    return {
        "promotion": {left: {right: promoted(left, right) for right in DTYPES} for left in DTYPES},
        "operations": measure_operations(),
        "layers": {name: _refusals(partial(_call_layer, name), wide) for name in LAYERS},
        "losses": {name: _refusals(partial(_train_with, name), wide) for name in LOSSES},
    }


def render(tables: dict[str, dict[str, Any]]) -> str:
    parts = [f'"torch": {json.dumps(torch.__version__.partition("+")[0])}']
    for title, table in tables.items():
        rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in table.items())
        parts.append(f'"{title}": {{\n{rows}\n}}')
    return "{" + ",\n".join(parts) + "}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how torch treats dtypes and write their table.")
    parser.add_argument("output", nargs="?", type=Path, default=TABLE)
    output = parser.parse_args().output
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    output.write_text(render(measure()), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
