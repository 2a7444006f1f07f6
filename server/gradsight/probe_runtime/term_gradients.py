"""Each term's own gradient in the parameters that it shares with other terms."""

from __future__ import annotations

import heapq
import itertools
import time
from collections import Counter
from typing import Any, Iterator

import torch

from .rehearsal import Refused, rehearse
from .tape import has_values, operation_of, parents
from .terms import Term

MAX_TERMS = 16
_AT_ONCE = 1 << 20


def in_order(nodes: list[Any]) -> Iterator[Any]:
    """The nodes in backward order, each after all that feed it. Ties go as in autograd, to save memory."""
    senders = Counter(parent for node in nodes for parent in parents(node))
    ready: list[tuple[int, int, Any]] = []
    numbers = itertools.count()

    def offer(node: Any) -> None:
        made = node._sequence_nr() if hasattr(node, "_sequence_nr") else 0
        heapq.heappush(ready, (-made, next(numbers), node))

    for node in nodes:
        if not senders[node]:
            offer(node)
    while ready:
        node = heapq.heappop(ready)[2]
        yield node
        for parent in parents(node):
            senders[parent] -= 1
            if not senders[parent]:
                offer(parent)


def reach_of(terms: list[Term], order: list[Any]) -> dict[Any, int]:
    """For each node, the terms whose gradient passes it, as bits."""
    reach = dict.fromkeys(order, 0)
    for index, term in enumerate(terms):
        for (node, _), _ in term.seeds:
            reach[node] |= 1 << index
    for node in order:
        for parent in parents(node):
            reach[parent] |= reach[node]
    return reach


def dense(gradient: Any) -> Any:
    """Real and strided. None for one that cannot be read."""
    if type(gradient) is not torch.Tensor or gradient.is_nested:
        return None
    gradient = gradient.detach() if gradient.layout == torch.strided else gradient.detach().to_dense()
    gradient = torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient
    return gradient if has_values(gradient) else None


def products(gradients: list[Any]) -> list[list[float]]:
    """All pairwise dot products, which give the norm of any sum. In float64, as small ones underflow."""
    flat = [gradient.reshape(-1) for gradient in gradients]
    device = "cpu" if flat[0].device.type == "mps" else flat[0].device
    total = torch.zeros(len(flat), len(flat), dtype=torch.float64, device=device)
    for start in range(0, len(flat[0]), _AT_ONCE):
        rows = torch.stack([each[start : start + _AT_ONCE].to(device).double() for each in flat])
        total += rows @ rows.T
    return total.tolist()


class Shared:
    """What the terms give one leaf."""

    def __init__(self, gradients: dict[int, Any]) -> None:
        self.terms = list(gradients)
        self.products = products(list(gradients.values()))
        self.sum: Any = sum(gradients.values())  # until the real gradient has been compared with it


class TermGradients:
    """One pass over the graph, with a gradient for each term side by side."""

    def __init__(self, terms: list[Term], order: list[Any], reach: dict[Any, int], deadline: float) -> None:
        self.shared: dict[Any, Shared] = {}  # by the leaf's node
        self.refusals: dict[Any, tuple[int, str, Any]] = {}  # by node: the terms, why, and where
        self.eps = 0.0  # of the coarsest dtype on the way
        self._deadline = deadline
        self._waiting: dict[Any, dict[int, dict[int, Any]]] = {}  # by node, term and input
        self._needed = _needed(order, reach)
        with_gradient = [(index, term) for index, term in enumerate(terms) if term.seeds]
        for count, (index, term) in enumerate(with_gradient):
            for (node, slot), seed in term.seeds:
                if count >= MAX_TERMS:
                    self._refuse(node, index, f"the limit of {MAX_TERMS} terms", False)
                elif not hasattr(node, "_input_metadata"):
                    self._refuse(node, index, "the age of this PyTorch", False)
                else:
                    self._send(index, node, slot, _seed(seed, node._input_metadata[slot]))
        for node in order:
            if arrived := self._waiting.pop(node, None):
                self._run(node, arrived)

    def _send(self, term: int, node: Any, slot: int, gradient: Any) -> None:
        if gradient is not None and self._needed[node] >> term & 1:
            slots = self._waiting.setdefault(node, {}).setdefault(term, {})
            slots[slot] = slots[slot] + gradient if slot in slots else gradient
            self.eps = max(self.eps, torch.finfo(gradient.dtype).eps)

    def _run(self, node: Any, arrived: dict[int, dict[int, Any]]) -> None:
        if hasattr(node, "variable"):
            self.shared[node] = Shared({term: dense(slots[0]) for term, slots in arrived.items()})
            return
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        for term, slots in arrived.items():
            if time.monotonic() > self._deadline:
                self._refuse(node, term, "the limit on time", False)
                continue
            try:
                results = rehearse(node, [slots.get(slot) for slot in range(len(node._input_metadata))])
                for (parent, slot), result in zip(edges, results):
                    self._send(term, parent, slot, result)
            except Refused as refusal:
                self._refuse(node, term, str(refusal))
            except Exception:  # the real backward will raise it too, unless memory ran out
                self._refuse(node, term, f"an error in {node.name()}")

    def _refuse(self, node: Any, term: int, why: str, is_local: bool = True) -> None:
        operation = operation_of(node) if is_local else None
        terms = self.refusals.get(node, (0,))[0] | 1 << term
        self.refusals[node] = terms, why, operation and operation.place


def _needed(order: list[Any], reach: dict[Any, int]) -> dict[Any, int]:
    """For each node, the terms to compute. A leaf that only one term reaches has the real gradient."""
    needed: dict[Any, int] = {}
    for node in reversed(order):
        terms = reach[node]
        needed[node] = terms if hasattr(node, "variable") and terms & (terms - 1) else 0
        for parent in parents(node):
            needed[node] |= needed[parent] & terms
    return needed


def _seed(seed: Any, wanted: Any) -> Any:
    if isinstance(seed, torch.Tensor):
        return seed.to(wanted.dtype).clone()
    exact = torch.full(wanted.shape, seed, dtype=torch.float64, device="cpu")  # a half may overflow
    return exact.to(wanted.dtype).to(getattr(wanted, "device", "cpu"))
