"""What a loss really is, and what its inputs' values give away."""

from __future__ import annotations

import sys
from typing import Any

import torch

from . import batches, channel, places
from .places import Place
from .tape import ByIdentity, Operation, has_values, operation_of, parents, walk

_UNSUFFIXED = {"cross_entropy", "kl_div", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
_ELEMENTWISE = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div"}
_ELEMENTWISE |= {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
_REARRANGEMENTS = tuple(
    "View UnsafeView Reshape Permute Transpose Squeeze Unsqueeze Clone ToCopy Slice Select Index".split()
)
_TOLERANCE = 0.03  # bfloat16 has three digits
DIVISIONS = {"div", "div_", "true_divide", "__truediv__", "__itruediv__", "__idiv__"}
MAX_TERMS = 200
MAX_CHECKS = 8  # of the values at one place


def is_loss(function: Any, name: str) -> bool:
    is_functional = getattr(function, "__module__", "") == "torch.nn.functional"
    return is_functional and (name in _UNSUFFIXED or name.endswith("_loss"))


def reduction_given(keywords: dict[str, Any]) -> str:
    if keywords.get("reduce") is False:
        return "none"
    if keywords.get("size_average") is not None or keywords.get("reduce") is not None:
        return "sum" if keywords.get("size_average") is False else "mean"
    return str(keywords.get("reduction", "mean"))


def _own_reduction(node: Any) -> str:
    operation = operation_of(node)
    if operation is not None and operation.reduction:
        return operation.reduction
    if operation is not None and operation.divisor and reduction_of(node.next_functions[0][0]) == "sum":
        return "masked mean" if operation.divisor == "count" else "unknown"
    return {"Mean": "mean", "SumB": "sum"}.get(node.name()[:4], "")


def _is_scalar_arithmetic(node: Any) -> bool:
    operation = operation_of(node)
    return not _own_reduction(node) and operation is not None and operation.value is not None


def _has_many_values(node: Any) -> bool:
    """Whether the node's result is not a scalar, such as a mean over one axis."""
    operation = operation_of(node)
    return operation is not None and operation.value is None and not operation.is_gather


def reduction_of(node: Any) -> str:
    """The reduction that all the terms of a scalar share, or "mixed" or "unknown"."""
    terms = walk([node], _is_scalar_arithmetic)[:MAX_TERMS]
    found = {_own_reduction(term) for term in terms if term is node or not _has_many_values(term)} - {""}
    return "mixed" if len(found - {"unknown"}) > 1 else found.pop() if len(found) == 1 else "unknown"


def origin(tensor: torch.Tensor, without_graph: Operation | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Where the many values of a tensor come from: links and facts."""
    made = operation_of(tensor.grad_fn) or without_graph
    nearby = filter(
        None, map(operation_of, walk([tensor.grad_fn], lambda node: not _own_reduction(node))[:40])
    )
    operations = [*filter(None, [made]), *nearby]
    gather = next((op for op in operations if op.is_gather and op.shape == tuple(tensor.shape)), None)
    loss = next((op for op in operations if op.reduction and (gather or op.reduction == "none")), None)
    reduction = gather.reduction if gather else loss.reduction if loss else "unknown"
    links = {"made": made and made.place, "gathered": gather and gather.place, "loss": loss and loss.place}
    return links, {"shape": list(tensor.shape), "gathered": gather is not None, "reduction": reduction}


def spare_axis(left: Any, right: Any) -> int | None:
    """For `(N, 1)` against `(N,)`, or `(N, 1, H, W)` against `(N, H, W)`: the axis too many, from the end."""
    longer, shorter = sorted((tuple(left), tuple(right)), key=len, reverse=True)
    if len(longer) != len(shorter) + 1 or not shorter or shorter[0] == 1:
        return None
    axes = (axis for axis in (1, len(longer) - 1) if longer[axis] == 1)
    return next((axis - len(longer) for axis in axes if longer[:axis] + longer[axis + 1 :] == shorter), None)


def mismatch(left: torch.Tensor, right: torch.Tensor) -> dict[str, Any]:
    try:
        result = list(torch.broadcast_shapes(left.shape, right.shape))
    except RuntimeError:
        result = []
    axis = spare_axis(left.shape, right.shape)
    return {"shape": list(left.shape), "other": list(right.shape), "result": result, "axis": axis}


class Losses:
    def __init__(self) -> None:
        self._sent: set[tuple[object, ...]] = set()
        self.grad_modes: set[bool] = set()  # under which torch's losses ran
        self._checks: dict[Place | None, int] = {}
        self._sums = ByIdentity()  # for a sum without a graph: whether it is a count, like `mask.sum()`

    def follow_sum(self, operation: Operation, inputs: list[torch.Tensor], output: torch.Tensor) -> None:
        """Track sums without a graph, since a masked mean may divide by one: `mask.sum().clamp(min=1)`."""
        if output.is_nested or output.numel() != 1:
            return
        for tensor in inputs:
            counts = self._sums.get(tensor)
            if counts is None and operation.name in ("sum", "count_nonzero") and has_values(tensor):
                is_whole = operation.name != "sum" or not tensor.is_floating_point()
                counts = is_whole or ((tensor == 0) | (tensor == 1)).all()
            if counts is not None:
                self._sums.set(output, counts)
                return

    def kind_of_sum(self, divisor: Any) -> str:
        counts = self._sums.get(divisor)
        return "" if counts is None else "count" if counts else "other"

    def is_new(self, *key: object) -> bool:
        is_new = key not in self._sent
        self._sent.add(key)
        return is_new

    def evidence(self, rule: str, *at: Place | None) -> None:
        if new := [place for place in at if place and self.is_new(rule, place)]:
            channel.send("evidence", rule=rule, places=new)

    def observe(
        self,
        place: Place | None,
        function: str,
        loss: Any,
        reduction: str,
        has_grad: bool,
        is_argument: bool = False,
    ) -> None:
        # A validation pass may come first, but it is training that counts.
        if place is None or ("loss", place, function, True) in self._sent or not has_values(loss):
            return
        if self.is_new("loss", place, function, has_grad):
            facts = {"shape": list(loss.shape), "value": loss.detach().float().mean().item()}
            facts.update(reduction=reduction, requires_grad=has_grad, is_argument=is_argument)
            channel.send("loss", place=place, function=function, **facts)

    def observe_root(
        self, root: torch.Tensor, backward: Place | None, without_graph: Operation | None, is_argument: bool
    ) -> None:
        """The loss that a backward starts from, and the scalars that it is made of."""
        node, has_grad = root.grad_fn, root.requires_grad
        if root.numel() == 1:
            reduction = reduction_of(node)
        else:
            reduction = origin(root, without_graph)[1]["reduction"].replace("unknown", "none")
        self.observe(backward, "backward", root, reduction, has_grad, is_argument)
        made = operation_of(node) or without_graph
        self.observe(made.place if made else None, "", root, reduction, has_grad)
        for term in walk([node], _is_scalar_arithmetic)[:MAX_TERMS]:
            operation = operation_of(term)
            if operation is None or operation.value is None:
                continue
            if ("loss", operation.place, "", True) not in self._sent:
                self.observe(operation.place, "", operation.value, reduction_of(term), True)
            if operation.name == "__getitem__":
                self.evidence("partial-backward", backward, operation.place)

    def check_softmax(self, operation: Operation, args: Any, keywords: Any, result: torch.Tensor) -> None:
        """Send evidence of a wrong axis, and never a fault: only the later use tells which is right."""
        axis = args[1] if len(args) > 1 else keywords.get("dim")
        if result.dim() and not result.is_nested and isinstance(axis, (int, type(None))):
            axis = int(result.dim() not in (1, 3)) if axis is None else axis % result.dim()
            if result.shape[axis] == 1 or axis != result.dim() - 1 or result.dim() > 2:
                self.evidence("wrong-softmax-dim", operation.place)

    def check_call(self, operation: Operation, args: Any, keywords: dict[str, Any], error: str = "") -> None:
        """Check a call of one of torch's losses, before it runs and again if it raises."""
        name, place = operation.name, operation.place
        self.grad_modes.add(torch.is_grad_enabled())
        self._checks[place] = self._checks.get(place, 0) + 1
        if (
            len(args) < 2
            or not all(map(has_values, args[:2]))
            or (self._checks[place] > MAX_CHECKS and not error)
        ):
            return
        given, target = args[:2]
        if name == "kl_div" and operation.reduction == "mean":
            self.evidence("kl-div-reduction", place)
        if name == "cross_entropy" and (given.dim() == 1 or given.shape[1:2] == (1,)):
            self.evidence("wrong-softmax-dim", place)
        if name in _ELEMENTWISE and given.shape != target.shape:
            self.evidence("loss-broadcast", place)
            facts = mismatch(given, target)
            is_outer = facts["axis"] is not None and facts["result"] and "binary" not in name
            if (facts["axis"] is not None and "size" in error) or (
                is_outer and self.is_new("broadcast", place)
            ):
                self._send("broadcast", error, {}, facts)
        elif given.numel() and target.numel() and given.is_floating_point():
            if _looks_wrong(name, given.detach().float(), target, keywords):
                self.evidence("wrong-loss-input", place)
            problem = _wrong_input(name, given.detach().float(), target.detach().float(), keywords)
            activation = _activation_of(given)
            if not error and (twice := _activated_twice(name, given, activation)):
                if self.is_new("input", place):
                    made = operation_of(activation)
                    self._send("loss-input", "", {"made": made and made.place}, {"function": name, **twice})
            # With a made-up batch, only a problem in the model's output says anything about the program.
            if batches.stood_in and problem and not (problem["role"] == "input" and given.requires_grad):
                return
            # On a GPU the range is asserted later, in some other call.
            is_due = name == "kl_div" or error or given.is_cuda
            if problem is not None and is_due and (error or self.is_new("input", place)):
                made = operation_of((given if problem["role"] == "input" else target).grad_fn)
                self._send("loss-input", error, {"made": made and made.place}, {"function": name, **problem})

    def _send(self, kind: str, error: str, links: dict[str, Any], facts: dict[str, Any]) -> None:
        between = []
        for frame in places.frames():
            if places.is_users(frame):
                break
            between.append(frame.f_code.co_name)
        is_direct = between.count("forward") < 2  # the user's arguments are the loss's own
        places.send_fault(kind, [*places.stack(sys._getframe())], error, links, is_direct=is_direct, **facts)


def _normalised_axes(values: torch.Tensor) -> list[tuple[int, ...]]:
    choices: list[tuple[int, ...]] = [(axis,) for axis in range(values.dim()) if values.shape[axis] > 1]
    choices += [tuple(range(first, values.dim())) for first in range(1, values.dim() - 1)]
    return [axes for axes in choices if ((values.sum(axes) - 1).abs() < _TOLERANCE).all()]


def _looks_wrong(name: str, given: torch.Tensor, target: torch.Tensor, keywords: dict[str, Any]) -> bool:
    """A weak test of the input's values: enough to confirm a static finding, but not to report one."""
    are_probabilities = bool(given.min() >= 0 and given.max() <= 1)
    if name == "cross_entropy":
        return are_probabilities and bool(_normalised_axes(given))
    if name in ("binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"):
        return are_probabilities
    if name == "kl_div":
        target = target.detach().float()
        return not (
            _normalised_axes(given.exp())
            and _normalised_axes(target.exp() if keywords.get("log_target") else target)
        )
    return name in ("nll_loss", "ctc_loss") and not _normalised_axes(given.exp())


def _activation_of(given: torch.Tensor) -> Any:
    """The node that computed its numbers."""
    node: Any = given.grad_fn
    while node is not None and node.name().startswith(_REARRANGEMENTS) and len(parents(node)) == 1:
        (node,) = parents(node)
    return node


def _activated_twice(name: str, given: torch.Tensor, node: Any) -> dict[str, Any] | None:
    """Detect probabilities that are given to a loss which expects logits."""
    if node is None or name not in ("cross_entropy", "binary_cross_entropy_with_logits"):
        return None
    values = given.detach().float()
    low, high = values.min().item(), values.max().item()
    if name != "cross_entropy":
        return {"role": "input", "numbers": "sigmoid"} if node.name().startswith("SigmoidBackward") else None
    axis = min(1, values.dim() - 1)
    if axis < 0 or values.shape[axis] < 2 or not low >= 0:
        return None
    error = (values.sum(axis) - 1).abs().max().item()
    # Without a softmax in the graph, only several rows of different numbers rule out chance.
    is_exact = error < 1e-5 and values.numel() >= 4 * values.shape[axis] and high - low > 1e-3
    if error < _TOLERANCE if node.name().startswith("SoftmaxBackward") else is_exact and not batches.stood_in:
        return {"role": "input", "numbers": "softmax"}
    return None


def _wrong_input(
    name: str, given: torch.Tensor, target: torch.Tensor, keywords: Any
) -> dict[str, Any] | None:
    """Values that are impossible even for a slice of a distribution, and what they seem to be instead."""

    def problem(role: str, values: torch.Tensor, kind: str) -> dict[str, Any]:
        return {"role": role, "numbers": kind, "low": values.min().item(), "high": values.max().item()}

    if name == "binary_cross_entropy" and (given.min() < 0 or given.max() > 1):
        return problem("input", given, "logits")
    if name != "kl_div":
        return None
    is_log = bool(keywords.get("log_target"))
    for role, values in [("input", given), *[("log target", target)] * is_log]:
        if values.max() > 1e-3:
            return problem(role, values, "softmax" if values.min() >= 0 and values.max() <= 1 else "logits")
    if is_log:
        target = target.exp()
    elif target.min() < -1e-3 or target.max() > 1 + _TOLERANCE:
        kind = "log_softmax" if target.max() <= 0 else "logits" if target.min() < 0 else "clamped"
        return problem("target", target, kind)
    sums = [target.sum(axes).max().item() for axes in _normalised_axes(given.exp())]
    if sums and min(sums) > 1 + _TOLERANCE:
        return {**problem("target", target, "clamped"), "total": min(sums)}
    return None
