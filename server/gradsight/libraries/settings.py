"""Unknown values that are plain numbers, judging by where they come from and by what they weight.

In `cfg.weight * F.mse_loss(...)` nothing shows what `cfg.weight` is. But it is no part of a batch, no
tensor went into it, and it scales a loss that is already reduced. So the product is taken to be a scalar.
"""

from __future__ import annotations

import ast

from gradsight.domain import shapes
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import UNSURE
from gradsight.domain.shapes import ANY, Shape
from gradsight.domain.values import (
    YES,
    Call,
    Const,
    External,
    Instance,
    Seq,
    Unknown,
    Value,
    constant,
    is_number,
)
from gradsight.syntax.files import Site

# Among the members of an unknown value, this key says that it was moved to a device or asked for its shape.
USED_AS_TENSOR = ("used as", "tensor")
# This key says that it is the item of a loop, and so may be a batch as well as a weight.
_LOOPED_OVER = ("used as", "element")


def pass_on(whole: Unknown, part: Unknown, read_at: Site) -> None:
    part.is_setting = _holds_settings(whole, read_at)
    if part.is_setting and part.symbol is whole.symbol.children.get("element"):
        part.members[_LOOPED_OVER] = YES


def _holds_settings(whole: Unknown, read_at: Site) -> bool:
    if _shows_tensor(whole) or _LOOPED_OVER in whole.members:
        return False
    if whole.is_setting or isinstance(whole.owner, Instance):
        return True
    match read_at.node:
        case ast.Attribute():
            # A function's argument may be a batch too, but a batch is more often read by key than by
            # attribute.
            return whole.shape == ANY or (whole.from_caller and whole.owner is None)
        case ast.Subscript(slice=ast.Constant(str())):
            return whole.shape == ANY
    return False


def _shows_tensor(value: Unknown) -> bool:
    tensor = value.tensor
    # Any unknown that meets a tensor gets a `.tensor`, just in case. Only one with a history is evidence.
    has_history = tensor is not None and (
        tensor.grad is not UNSURE or bool(tensor.node and tensor.node.edges)
    )
    return bool(value.kind or value.is_data or has_history) or USED_AS_TENSOR in value.members


def is_setting(value: Value) -> bool:
    if not isinstance(value, Unknown) or _shows_tensor(value):
        return False
    if type(value.symbol.default) is bool or isinstance(value.owner, Instance):
        return True
    siblings = value.owner.members.values() if isinstance(value.owner, Unknown) else ()
    return value.is_setting and not any(isinstance(part, Unknown) and _is_batch(part) for part in siblings)


def _is_batch(value: Unknown) -> bool:
    return value.kind == "tensor" or USED_AS_TENSOR in value.members


def are_plain(operands: list[Value]) -> bool:
    """Whether arithmetic on them involves no tensor."""
    return all(is_number(value) or is_setting(value) for value in operands)


def gives_setting(callee: Value, call: Call) -> bool:
    """Whether an unknown call looks a setting up, or computes one from others as a schedule does."""
    if isinstance(callee, Unknown) and (callee.owner or callee.from_caller or callee.made_at):
        return (callee.name == "get" and callee.is_setting) or _looks_up(callee.owner, call)
    given = [item for value in call.values for item in (value.values if isinstance(value, Seq) else [value])]
    found = [option for value in given for _, option in options(value)]
    if not found or call.more_args or call.more_kwargs or not are_plain(found):
        return False
    is_torch = isinstance(callee, External) and callee.dotted.startswith("torch")
    first = found[0]
    starts_plainly = is_number(first) or (
        isinstance(first, Unknown) and first.is_setting and _LOOPED_OVER not in first.members
    )
    # With constants alone it may build anything, as in `load_weights(10)`.
    return starts_plainly and not is_torch and any(isinstance(value, Unknown) for value in found)


def _looks_up(table: Value | None, call: Call) -> bool:
    """As in `conf.get_float("train.weight")`, where `conf` shows no sign of being a model or a batch."""
    if not isinstance(table, Unknown) or table.is_layer or table.weights or _LOOPED_OVER in table.members:
        return False
    has_key = isinstance(constant(call.get(0)), str) and all(
        isinstance(value, Const) for value in call.values
    )
    return has_key and not _shows_tensor(table) and (table.is_setting or table.shape == ANY)


def weighted_shape(operation: str, operands: list[Value]) -> Shape | None:
    """The shape of a reduced value that a setting scales or shifts. None for any other operation."""
    if len(operands) != 2 or operation not in ("mul", "div", "add", "sub", "pow"):
        return None
    for value, other in (operands, operands[::-1]):
        tensor = tensor_behind(value)
        if tensor is None or not shapes.is_single(tensor.shape) or not is_setting(other):
            continue
        is_total = len(tensor.terms) == 1 and not shapes.is_single(tensor.terms[0].shape)
        # An attribute or call result that is added to a loss may be another loss, such as `model.penalty`.
        is_term = (
            operation in ("add", "sub")
            and tensor.grad & ~UNSURE
            and isinstance(other, Unknown)
            and (other.owner or other.made_at)
        )
        if (tensor.loss or is_total) and not is_term:
            return tensor.shape
    return None
