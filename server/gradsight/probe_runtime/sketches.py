"""Shrinks a tensor to a few numbers. The distance between two sketches estimates that between the tensors.

Each is a random projection, the same in every run, so a moved element or a flipped sign shows.
"""

from __future__ import annotations

import functools
import hashlib
from typing import Any

import torch

from .tape import has_values

PROJECTIONS = 16
_ROW = 4096
_ROWS_AT_ONCE = 256
_EXACT: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}  # whatever the program's defaults are


def sketch(tensor: Any) -> dict[str, Any] | None:
    """None for no gradient. One that cannot be read has no values."""
    if tensor is None:
        return None
    readable = _readable(tensor.detach())
    if readable is None:
        return {"shape": [], "values": [], "non_finite": "", "eps": 0}
    generator, values = _generator(1), torch.zeros(PROJECTIONS, **_EXACT)
    non_finite = []
    for number, piece in enumerate(readable.reshape(-1).split(_ROW * _ROWS_AT_ONCE)):
        part = piece.cpu().double()
        if not part.isfinite().all():
            kinds = part.isnan() + 2 * part.isposinf() + 3 * part.isneginf()
            non_finite.append((number, _projected(kinds.double(), _generator(2)).tolist()))
            part = part.nan_to_num(0, 0, 0)
        values += _projected(part, generator)
    return {
        "shape": list(tensor.shape),
        "values": values.tolist(),
        "non_finite": hashlib.sha256(repr(non_finite).encode()).hexdigest() if non_finite else "",
        "eps": torch.finfo(readable.dtype).eps,
    }


def _readable(tensor: Any) -> Any:
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor  # this process's shard
    if tensor.layout != torch.strided and not tensor.is_nested:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor if has_values(tensor) else None


def _projected(flat: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    width = max(min(len(flat), _ROW), 1)
    rows = torch.nn.functional.pad(flat, (0, -len(flat) % width)).view(-1, width)
    signs = torch.randint(2, (len(rows), PROJECTIONS), generator=generator, **_EXACT) * 2 - 1
    return (rows @ _directions()[:width] * signs).sum(0)


@functools.lru_cache(maxsize=None)
def _directions() -> torch.Tensor:
    return torch.randn(_ROW, PROJECTIONS, generator=_generator(0), **_EXACT)


def _generator(seed: int) -> torch.Generator:
    """A generator of its own, so that the program's random state stays as it is."""
    return torch.Generator("cpu").manual_seed(seed)
