"""The target of one of torch's losses does not fit its input."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from .. import places
from ..losses import MAX_CHECKS
from ..places import Place
from ..tape import Operation, has_values
from ..unseen import unseen
from .calls import Failure, described, made_at, refuses_dtype

_OF_CLASSES = ("cross_entropy", "nll_loss")
_BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
_BROADCASTING = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_checks: Counter[Place | None] = Counter()
_doomed: list[tuple[list[Place], dict[str, Any]]] = []  # the first call with a label that has no class


def before_loss(operation: Operation, args: Any, keywords: Any) -> None:
    """Check the labels now. A GPU reports a bad one only later, when no tensor can be read any more."""
    if operation.name in _OF_CLASSES and _checks[operation.place] < MAX_CHECKS and not _doomed:
        _checks[operation.place] += 1
        with unseen():
            scores, target = args[:2]
            if _holds_indices(scores, target) and (label := _outside(scores, target, keywords)) is not None:
                failure = Failure.here("")
                _doomed.append((failure.stack, _fault(failure, operation, args, "range", label)))


def explain_assert(error: str) -> None:
    for stack, fault in _doomed:
        places.send_fault("loss-target", [*stack], error, **fault)


def explain(failure: Failure, operation: Operation, args: Any, keywords: Any) -> None:
    if len(args) < 2 or not all(isinstance(each, torch.Tensor) and not each.is_nested for each in args[:2]):
        return
    name, (scores, target), label = operation.name, args[:2], None
    if name in _BROADCASTING:
        pairs = zip(reversed(scores.shape), reversed(target.shape))
        problem = "shape" if any(len({1, *pair}) > 2 for pair in pairs) else ""
    elif name not in _OF_CLASSES + _BINARY:
        return
    else:
        given = scores, target, failure.error
        problem = _of_classes(name, *given) if name in _OF_CLASSES else _of_elements(*given)
        if _are_swapped(scores, target) and (problem or not scores.is_floating_point()):
            problem = "swapped"
        elif not problem and name in _OF_CLASSES and "out of bounds" in failure.error:
            label = _outside(scores, target, keywords)
            problem = "" if label is None else "range"
    if problem:
        failure.send("loss-target", **_fault(failure, operation, args, problem, label or 0))


def _fault(failure: Failure, operation: Operation, args: Any, problem: str, label: int) -> dict[str, Any]:
    scores, target = args[:2]
    return {
        "links": {"input": made_at(scores), "target": made_at(target)},
        "problem": problem,
        "function": operation.name,
        "input": described(scores),
        "target": described(target),
        "label": label,
        "is_direct": failure.is_direct,
        "depends_on_data": not (problem == "swapped" and target.requires_grad),
    }


def _are_swapped(scores: torch.Tensor, target: torch.Tensor) -> bool:
    if scores.is_floating_point():
        return target.grad_fn is not None and not scores.requires_grad
    return target.is_floating_point()


def _holds_indices(scores: torch.Tensor, target: torch.Tensor) -> bool:
    if scores.dim() < 2:
        return scores.dim() == 1 and target.shape in ((), (1,))
    return target.shape == scores.shape[:1] + scores.shape[2:]


def _of_elements(scores: torch.Tensor, target: torch.Tensor, error: str) -> str:
    if scores.shape != target.shape:
        return "shape"
    return "dtype" if scores.dtype != target.dtype and refuses_dtype(error, target) else ""


def _of_classes(name: str, scores: torch.Tensor, target: torch.Tensor, error: str) -> str:
    left, right = scores.shape, target.shape
    if _holds_indices(scores, target):
        return "dtype" if target.dtype != torch.int64 and refuses_dtype(error, target) else ""
    if name == "cross_entropy" and left == right:
        if target.is_floating_point():
            return ""
        if right[1:2] != (1,):
            return "one-hot"
    if len(left) < 2:
        return "shape"
    if left[:1] != right[:1]:
        return "batch"
    if right == (left[0], 1, *left[2:]):
        return "spare axis"
    return "class axis" if len(left) > 2 and left[:-1] == right else "shape"


def _outside(scores: torch.Tensor, target: torch.Tensor, keywords: Any) -> int | None:
    """A label for which there is no class."""
    if target.dtype not in (torch.int64, torch.uint8) or not has_values(target) or not target.numel():
        return None
    classes, labels = scores.shape[min(1, scores.dim() - 1)], target.long()
    bad = labels[((labels < 0) | (labels >= classes)) & (labels != keywords.get("ignore_index", -100))]
    return int(bad[0]) if bad.numel() else None
