"""What the tracer has to do for each of torch's functions. It is worked out once, and not at each call."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch

from . import devices, losses, terms
from .tape import tensors_in

QUIET, PLAIN, WRITES, MAY_WRITE, LOSS, BACKWARD = range(6)
_ASKS_ONLY = set(
    "size dim ndimension numel nelement stride is_contiguous is_floating_point is_complex element_size "
    "data_ptr untyped_storage storage_offset get_device __len__ __hash__ __set__ __repr__ _set_grad_enabled "
    "device _parse_to _has_compatible_shallow_copy_type register_hook retain_grad".split()
)
_NOTED = {"grad", "__set__", "_set_grad_enabled", "register_hook"}
_TESTS = {"item", "__float__", "isnan", "isinf", "isfinite"}
_OPERATORS = "add sub mul div truediv floordiv pow mod and or xor lshift rshift matmul".split()
_WRITERS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
# Operations that can turn finite inputs into NaN or infinity, in the result or in the gradient.
_SINGULAR = set(
    "log log2 log10 log1p sqrt rsqrt pow div true_divide truediv rdiv rtruediv rpow ipow idiv itruediv "
    "reciprocal exp expm1 acos asin arccos arcsin acosh atanh atan2 logit norm std var logsumexp softmax "
    "log_softmax cdist lgamma digamma logdet xlogy linalg_norm "
    "linalg_vector_norm linalg_eigh linalg_svd".split()
)


class Plan:
    def __init__(self, function: Any) -> None:
        self.kind, self.name = _classify(function)
        name = self.name
        self.is_noted = name in _NOTED  # it computes nothing, but matters for gradients
        self.is_rewritten = name in devices.REWRITTEN
        self.is_singular = name.strip("_") in _SINGULAR
        self.is_linear = name in terms.LINEAR_NAMES
        self.is_test = name in _TESTS
        self._uses_no_values = name.startswith("new_") or name.endswith("_like")
        self._uses_only_first = name == "to" or name.endswith("_as")

    def inputs(self, args: Any, keywords: Any) -> list[torch.Tensor]:
        """The tensor arguments whose values are used, and not just their shape, dtype or device."""
        if self._uses_no_values:
            return []
        if self._uses_only_first:
            return tensors_in(args[:1])
        return tensors_in((*args, *keywords.values()) if keywords else args)


def _classify(function: Any) -> tuple[int, str]:
    name = getattr(function, "__name__", "")
    backwards = {torch.Tensor.backward: "backward", torch.autograd.backward: "autograd.backward"}
    if function in backwards or function is torch.autograd.grad:
        return BACKWARD, backwards.get(function, "grad")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
        return PLAIN if name == "data" else QUIET, name
    if name in _ASKS_ONLY:
        return QUIET, name
    if losses.is_loss(function, name):
        return LOSS, name
    if name in _WRITERS or (name.endswith("_") and not name.endswith("__")):
        return WRITES, name
    return MAY_WRITE if isinstance(function, FunctionType) else PLAIN, name
