"""The numbers of one backward."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from .rehearsal import may_run_backward
from .sources import FROZEN, Cause, Sources, merged
from .tape import CHANGED, ByIdentity, operation_of, parents, walk
from .term_gradients import TermGradients, dense, in_order, products, reach_of
from .terms import split
from .unseen import unseen
from .updates import Updates

_CHANGING_HOOK = "a hook that changes the gradient"


class _Leaf:
    def __init__(self, tensor: Any, number: int) -> None:
        self.tensor, self.number = tensor, number
        self.nodes: list[Any] = []  # through which terms reach it: its own, or a checkpoint's
        self.square: float | None = None  # the squared norm of the real gradient
        self.residual: float | None = None  # the squared norm of that minus the terms' gradients
        self.so_far: Any = None
        self.has_gradient = False
        self.stops: dict[int, Any] = {}  # by term


class Measurement:
    """Measures one backward. It holds the graph, so it must not outlive that call."""

    def __init__(self, roots: list[Any], gradients: list[Any], updates: Updates, deadline: float) -> None:
        self.terms, self._updates = split(roots, gradients), updates
        self._order = list(in_order(walk({node: 0 for term in self.terms for (node, _), _ in term.seeds})))
        self._reach = reach_of(self.terms, self._order)
        self._passes = TermGradients(self.terms, self._order, self._reach, deadline)
        scales = {term.scale for term in self.terms if term.seeds}
        self.scale = scales.pop() if len(scales) == 1 else 1.0
        self.leaves: dict[int, _Leaf] = {}
        self._handles: dict[Any, Any] = {}
        self._outer: Any = None
        # A backward inside the backward may give a leaf its gradient in several parts.
        self._may_nest = any(map(may_run_backward, self._order))

    def listen(self) -> None:
        for node in self._order:
            if hasattr(node, "variable"):
                self._listen(node, node)

    def listen_inside(self, roots: list[Any]) -> None:
        """Also listen to a reentrant checkpoint's inner backward, whose leaves the outer graph lacks."""
        running = getattr(torch._C, "_current_autograd_node", lambda: None)()
        self._outer = running if running in self._reach else self._outer
        for node in walk(root.grad_fn for root in roots):
            if hasattr(node, "variable") and isinstance(node.variable, torch.nn.Parameter):
                self._listen(node, self._outer)

    def close(self) -> None:
        for handle in self._handles.values():
            handle.remove()

    def _leaf(self, tensor: Any) -> _Leaf:
        return self.leaves.setdefault(id(tensor), _Leaf(tensor, len(self.leaves)))

    def _listen(self, node: Any, through: Any) -> None:
        leaf = self._leaf(node.variable)
        leaf.nodes.append(through)
        if node not in self._handles:
            shared = self._passes.shared.get(node)
            self._handles[node] = node.register_prehook(functools.partial(self._arrived, leaf, shared))

    def _arrived(self, leaf: _Leaf, shared: Any, gradients: Any) -> None:
        """A gradient reaches a leaf: after the program's hooks, and before it is accumulated or reduced."""
        if gradients[0] is None:
            return
        with unseen():
            leaf.has_gradient, leaf.square, gradient = True, None, dense(gradients[0])
            if gradient is not None:
                if self._may_nest:
                    gradient = leaf.so_far = gradient + (0 if leaf.so_far is None else leaf.so_far)
                leaf.square = products([gradient])[0][0]
                if shared is not None and shared.sum is not None:
                    leaf.residual, shared.sum = products([gradient - shared.sum])[0][0], None
            self._updates.follow(leaf.tensor, leaf.number, not leaf.square)

    @property
    def has_overflowed(self) -> bool:
        """Whether scaled gradients overflowed, as they often do in a GradScaler's first steps."""
        squares = (leaf.square or 0 for leaf in self.leaves.values())
        return self.scale != 1 and not all(map(math.isfinite, squares))

    def add_stopped(self, sources: Sources, passed_over: Cause | None) -> None:
        """The parameters that a term uses, but gives no gradient."""
        on_the_way: dict[int, list[Any]] = {}
        for node, terms in self._reach.items():
            operation = operation_of(node)
            if operation is not None and operation.behind:
                on_the_way.setdefault(terms, []).append(operation.behind)
        for index, term in enumerate(self.terms):
            parts = [part for terms, found in on_the_way.items() if terms >> index & 1 for part in found]
            for cause, bits in merged([term.behind, *parts]).items():
                for parameter in sources.parameters(bits):
                    self._leaf(parameter).stops.setdefault(index, None if cause is FROZEN else cause)
        for leaf in self.leaves.values():
            if passed_over and not leaf.has_gradient:
                leaf.stops.update(
                    (i, passed_over) for n in leaf.nodes for i in _indices(self._reach.get(n, 0))
                )
            if leaf.stops and not leaf.has_gradient:
                self._updates.follow_idle(leaf.tensor, leaf.number)

    def as_json(self, changed_leaves: ByIdentity) -> dict[str, Any]:
        obstacles: dict[Any, int] = {}
        blocked = self._blocked(obstacles)
        rows = []
        for leaf in self.leaves.values():
            terms, left_out = 0, {}
            for node in leaf.nodes if leaf.has_gradient else ():
                terms |= self._reach.get(node, (1 << len(self.terms)) - 1)
                if not hasattr(node, "variable"):
                    left_out.update(self._all(node, obstacles, "a checkpoint", None))
                elif CHANGED in (marks := changed_leaves.get(leaf.tensor) or {}):
                    left_out.update(self._all(node, obstacles, _CHANGING_HOOK, marks[CHANGED]))
                left_out.update(blocked.get(node, {}))
            rows.append(self._row(leaf, terms, left_out))
        terms_as_json = [term.as_json() for term in self.terms]
        return {"terms": terms_as_json, "leaves": rows, "obstacles": list(obstacles), "eps": self._passes.eps}

    def _row(self, leaf: _Leaf, terms: int, left_out: dict[int, int]) -> dict[str, Any]:
        shared = next(filter(None, map(self._passes.shared.get, leaf.nodes)), None)
        unscaled = 1 / self.scale**2
        return {
            "terms": _indices(terms),
            "left_out": list(left_out.items()),
            "stops": list(leaf.stops.items()),
            "square": leaf.square and leaf.square * unscaled,
            "residual": None if left_out else leaf.residual and leaf.residual * unscaled,
            "measured": shared.terms if shared else [],
            "products": [[each * unscaled for each in row] for row in shared.products] if shared else [],
            "is_parameter": isinstance(leaf.tensor, torch.nn.Parameter),
        }

    def _all(self, node: Any, obstacles: dict[Any, int], why: str, where: Any) -> dict[int, int]:
        terms = self._reach.get(node, (1 << len(self.terms)) - 1)
        return dict.fromkeys(_indices(terms), obstacles.setdefault((why, where), len(obstacles)))

    def _blocked(self, obstacles: dict[Any, int]) -> dict[Any, dict[int, int]]:
        """For each node the terms whose gradient there is not known, each with its obstacle."""
        blocked: dict[Any, dict[int, int]] = {}
        for index, term in enumerate(self.terms):
            for marks in (marks for marks in term.hooked if CHANGED in marks):
                number = obstacles.setdefault((_CHANGING_HOOK, marks[CHANGED]), len(obstacles))
                for (node, _), _ in term.seeds:
                    blocked.setdefault(node, {})[index] = number
        for node in self._order:
            found = blocked.get(node, {})
            if node in self._passes.refusals:
                terms, *obstacle = self._passes.refusals[node]
                number = obstacles.setdefault(tuple(obstacle), len(obstacles))
                found = {**dict.fromkeys(_indices(terms), number), **found}
            if CHANGED in node.metadata:
                found = {**self._all(node, obstacles, _CHANGING_HOOK, node.metadata[CHANGED]), **found}
            if found:
                blocked[node] = found
                for parent in parents(node):
                    blocked[parent] = {**found, **blocked.get(parent, {})}
        return blocked


def _indices(bits: int) -> list[int]:
    return [index for index in range(bits.bit_length()) if bits >> index & 1]
