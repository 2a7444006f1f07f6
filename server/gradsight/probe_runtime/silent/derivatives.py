"""A derivative that was taken without `create_graph=True`, and then goes into a loss.

Attacks, first-order meta-learning and adaptive weights use such derivatives on purpose. So one is followed
only through plain arithmetic, and only two uses count: as a term of the loss, and in a residual of its own
network.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import places
from ..places import Place
from ..tape import ByIdentity, Operation, tensors_in
from .check import Check, parameters_behind

if TYPE_CHECKING:
    from ..training import BackwardCall, Training

_SUMS = {"add", "add_", "sub", "sub_", "__add__", "__radd__", "__iadd__", "__sub__", "__rsub__"}
_DISTANCES = {"pow", "__pow__", "square", "abs", "__abs__", "norm", "linalg_norm", "linalg_vector_norm"}
_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
_REDUCTIONS = {"sum", "mean", "norm", "linalg_norm", "linalg_vector_norm", *_LOSSES}
_PLAIN = _SUMS | _DISTANCES | _LOSSES
_PLAIN |= set(
    "mul __mul__ __rmul__ div __truediv__ neg __neg__ sqrt sum mean view reshape flatten squeeze unsqueeze "
    "contiguous __getitem__ relu clamp".split()
)


class _Cut(NamedTuple):
    place: Place | None
    network: frozenset[int]  # the network's parameters, if the derivative is for an input
    is_reduced: bool = False  # a scalar by reduction, and not just a weight with one element
    is_squared: bool = False  # squared or `abs` was applied, inside a residual


class Derivatives(Check):
    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self.marked = ByIdentity()

    def note(self, call: BackwardCall, nodes: list[Any], derivatives: Any) -> None:
        leaves = (node.variable for node in nodes if hasattr(node, "variable"))
        weights = frozenset(id(leaf) for leaf in leaves if isinstance(leaf, torch.nn.Parameter))
        for given, derivative in zip(call.inputs, derivatives):
            if derivative is not None and weights and isinstance(given, torch.Tensor):
                is_input = given.is_leaf and not isinstance(given, torch.nn.Parameter)
                self.marked.set(derivative, _Cut(call.place, weights if is_input else frozenset()))

    def follow(self, operation: Operation, args: Any, result: torch.Tensor) -> None:
        cut = next(filter(None, map(self.marked.get, args[:2])), None)
        if cut is None or operation.name not in _PLAIN or not torch.is_grad_enabled():
            return
        name, tensors = operation.name, tensors_in(args[:2])
        if any(tensor.requires_grad and self.marked.get(tensor) for tensor in tensors):
            self._in_residual(cut, operation, result)
        elif not result.requires_grad:
            # What the program has itself detached shows that a constant is meant.
            others = (self.run.origins.get(tensor) for tensor in tensors if not self.marked.get(tensor))
            if not any(origin and origin.name in ("detach", "data") for origin in others):
                are_reduced = (each.is_reduced for each in filter(None, map(self.marked.get, tensors)))
                self.marked.set(result, cut._replace(is_reduced=name in _REDUCTIONS or all(are_reduced)))
        elif name in _SUMS and cut.is_reduced and not result.dim():
            self._report_when_trained(cut, operation, is_term=True)
        elif cut.network and (name in _SUMS or name in _LOSSES):
            if cut.network <= set(map(id, parameters_behind([result.grad_fn]))):
                self._in_residual(cut, operation, result)

    def _in_residual(self, cut: _Cut, operation: Operation, result: torch.Tensor) -> None:
        if operation.name in _DISTANCES or operation.name in _LOSSES:
            cut = cut._replace(is_squared=True)
        if result.numel() > 1:
            self.marked.set(result, cut)
        elif cut.is_squared:
            self._report_when_trained(cut, operation, is_term=False)

    def _report_when_trained(self, cut: _Cut, operation: Operation, is_term: bool) -> None:
        operation.when_trained += (functools.partial(self._report, cut.place, operation.place, is_term),)

    def _report(self, place: Place | None, used: Place | None, is_term: bool) -> None:
        if self.run.losses.is_new("cut", place):
            places.send_fault("cut", [place], "", {"used": used}, how="create_graph", is_term=is_term)
