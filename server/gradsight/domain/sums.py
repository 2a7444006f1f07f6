"""A loss as a sum of signed terms."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from gradsight.domain.tensors import Tensor


class Term(NamedTuple):
    tensor: Tensor
    is_negative: bool
    is_detached: bool  # only its value enters the sum


def signed_terms(total: Tensor) -> set[Term]:
    """What `total` was added up, scaled or reduced from, at every depth. A weight counts as positive.

    For `a + (b - c).detach()` these include `a`, the detached `b`, and the negative and detached `c`.
    """
    todo = [Term(total, False, False)]
    found = set(todo)
    while todo:
        tensor, is_negative, is_detached = todo.pop()
        parts = {Term(part, is_negative != (part in tensor.negated), is_detached) for part in tensor.terms}
        if tensor.detached_from is not None:
            parts.add(Term(tensor.detached_from, is_negative, True))
        todo += parts - found
        found |= parts
    return found


def has_twins(terms: set[Term]) -> bool:
    """Whether the sum holds both `t` and `-t.detach()`, a pair that adds a gradient but no value."""
    live = {(_origin(term.tensor), term.is_negative) for term in terms if not term.is_detached}
    return any(
        term.is_detached and term.tensor.grad and (_origin(term.tensor), not term.is_negative) in live
        for term in terms
    )


def _origin(tensor: Tensor) -> Hashable:
    """A key that is equal for a torch loss that is computed twice from the same inputs."""
    if tensor.loss and tensor.loss.function and not tensor.terms and tensor.node and tensor.node.edges:
        return tensor.loss.function, frozenset(parent for _, parent in tensor.node.edges)
    return tensor
