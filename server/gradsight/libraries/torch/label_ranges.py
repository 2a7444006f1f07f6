"""The least and the greatest number in a tensor of class indices, where the code shows them."""

from __future__ import annotations

from gradsight.domain import shapes
from gradsight.domain.guards import TRUE
from gradsight.domain.tensors import Extremes, Tensor
from gradsight.domain.values import Call, Seq, Slice, Unknown, Value, integer
from gradsight.libraries.torch.dtype_sources import MAX_ITEMS

_KEEPING = frozenset(
    "view reshape flatten squeeze unsqueeze permute transpose contiguous expand repeat "
    "detach clone cpu cuda to long int Variable".split()
)
_EXACT = ("int64", "int32")  # a narrower dtype wraps round


def of(tensor: Tensor) -> Extremes | None:
    return None if tensor.storage.writes or tensor.exact_dtype not in _EXACT else tensor.extremes


def _listed(data: Value | None, depth: int = 0) -> list[int | None]:
    if not isinstance(data, Seq) or data.gap or depth > 1 or len(data.items) > MAX_ITEMS:
        return [integer(data)]
    return [n if guard is TRUE else None for guard, item in data.items for n in _listed(item, depth + 1)]


def made_by(name: str, call: Call) -> Extremes | None:
    """The range of the labels that a factory such as `torch.randint` returns."""
    if name == "torch.randint":
        given = call.args if "size" in call.kwargs else call.args[:-1]
        named = [call.kwargs[key] for key in ("low", "high") if key in call.kwargs]
        low, high = [None, 0, *map(integer, (*given, *named))][-2:]
        return None if low is None or high is None else Extremes(low, high - 1, is_drawn=True)
    if name == "torch.arange" and len(call.args) in (1, 2) and not {"end", "step"} & call.kwargs.keys():
        start, stop = [0, *map(integer, call.args)][-2:]
        return None if start is None or stop is None or stop <= start else Extremes(start, stop - 1)
    if name in ("torch.full", "torch.tensor") or (
        name == "torch.LongTensor" and isinstance(call.get(0), Seq)
    ):
        listed = _listed(call.get(1, "fill_value") if name == "torch.full" else call.get(0, "data"))
        numbers = [number for number in listed if number is not None]
        return Extremes(min(numbers), max(numbers)) if numbers and len(numbers) == len(listed) else None
    return None


def after(name: str, source: Tensor, call: Call) -> Extremes | None:
    """The range of the labels after the operation `name` on `source`."""
    if (known := of(source)) is None or name in _KEEPING:
        return known
    shift = integer(call.get(1)) if name in ("add", "sub") and len(call.values) == 2 else None
    if shift is None:
        return None
    shift = shift if name == "add" else -shift
    return known._replace(least=known.least + shift, greatest=known.greatest + shift)


def of_part(source: Tensor, parts: list[Value]) -> Extremes | None:
    """Any part of a random draw may hold its extremes, unless a mask or a list of indices chose it."""
    known = of(source)
    is_blind = all(
        isinstance(part, Slice) or integer(part) is not None or (isinstance(part, Unknown) and part.is_number)
        for part in parts
    )
    return known if known and known.is_drawn and is_blind and shapes.rank(source.shape) else None
