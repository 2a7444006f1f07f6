"""What is remembered of each operation, and reading it back from autograd's graph."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from .places import Place

KEY = "gradsight"
CHANGED = "gradsight hook"  # in the metadata of a node whose gradient a hook has changed: its place
HOOKED = "gradsight hooked"  # in the metadata of a node that has a hook at all
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}
_SEQUENCES = {list, tuple}
_CONSTANTS = {bool, int, float, str, type(None)}
_numbers = itertools.count()


class Operation:
    """One call into torch. A node's metadata holds it, so it holds no tensor with a graph."""

    shape: tuple[int, ...] | None = None  # of a loss, or of what DataParallel gathered
    value: Any = None  # a copy of a scalar result
    total: Any = None  # the sum of a result that may be NaN
    reduction = ""  # of one of torch's losses
    when_trained: tuple[Callable[[], None], ...] = ()  # called once a backward has passed it
    freed_by: tuple[Place | None, int, str] | None = None  # a backward, and the steps before it
    stack: tuple[Place, ...] = ()  # kept for a result that may be a term of a loss
    operands: list[Any] | None = None  # kept for a sum, product or mean of such terms
    behind: Any = None  # the parameters behind its inputs that have no graph
    divisor = ""  # "count" or "other", for a scalar that was divided by a sum of data
    results: tuple[int, ...] = ()  # the storages of its results, if it saved anything for backward
    is_traced = True
    is_gather = is_write = has_saved = has_one_result = is_scaling = is_reached = False

    def __init__(self, name: str, place: Place | None) -> None:
        self.name, self.place, self.number = name, place, next(_numbers)


def operation_of(node: Any) -> Operation | None:
    return None if node is None else node.metadata.get(KEY)


def parents(node: Any) -> list[Any]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def walk(roots: Iterable[Any], goes_past: Any = None) -> list[Any]:
    """The nodes behind `roots`, the nearest first."""
    nodes = [root for root in roots if root is not None]
    known = set(nodes)
    for node in nodes:
        if goes_past is None or goes_past(node):
            for parent, _ in node.next_functions:
                if parent is not None and parent not in known:
                    known.add(parent)
                    nodes.append(parent)
    return nodes


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values`. It tests `type` first, since `isinstance` is slow for `Tensor`."""
    found = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN_TYPES:
            found.append(value)
        elif kind in _SEQUENCES:
            if value and type(value[0]) not in _CONSTANTS and isinstance(value[0], Tensor):
                found += tensors_in(value)
        elif kind not in _CONSTANTS and isinstance(value, Tensor):
            found.append(value)
    return found


def is_parameter(tensor: Any) -> bool:
    """`isinstance` is slow for `Parameter`, so plain tensors are ruled out first."""
    return type(tensor) is not Tensor and isinstance(tensor, torch.nn.Parameter)


def is_nonzero(tensor: Tensor) -> bool:
    """Whether any element is non-zero. The tensor must have values. Its first nearly always settles it."""
    return tensor.numel() > 0 and bool(tensor.as_strided((), ()).item() or tensor.any())


def storage_key(tensor: Tensor) -> int:
    """The same for all views of a tensor. 0 for one without a storage, such as a sparse one."""
    try:
        return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]
    except (RuntimeError, NotImplementedError):
        return 0


def has_values(tensor: Any) -> bool:
    """Whether reading it is possible, and leaves the program alone."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_complex())
        and torch._C._functorch.peek_interpreter_stack() is None
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


class ByIdentity:
    """A weak dictionary keyed by identity, since `==` on tensors compares elements."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[Any, Any]] = {}

    def set(self, key: Any, value: Any) -> None:
        identity, entries = id(key), self.entries
        entries[identity] = weakref.ref(key, lambda _: entries.pop(identity, None)), value

    def get(self, key: Any) -> Any:
        entry = self.entries.get(id(key))
        return entry and entry[1]

    def items(self) -> list[tuple[Any, Any]]:
        pairs = ((reference(), value) for reference, value in list(self.entries.values()))
        return [(key, value) for key, value in pairs if key is not None]
