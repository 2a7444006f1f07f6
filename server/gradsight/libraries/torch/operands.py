"""Which arguments of a call are tensors, and which row of `operations.json` that selects."""

from __future__ import annotations

from dataclasses import dataclass

from gradsight.domain.choices import options
from gradsight.domain.guards import ASSUMED, FALSE, TRUE, UNSURE, Guard
from gradsight.domain.shapes import ANY, common
from gradsight.domain.tape import edges_to, refresh, runs_along
from gradsight.domain.tensors import Node, Tensor
from gradsight.domain.values import Call, Choice, Seq, Unknown, Value
from gradsight.interp.builtins import containers
from gradsight.interp.core import iteration
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch import lineages
from gradsight.libraries.torch.facts import OperationFacts, forms
from gradsight.libraries.torch.shape_rules import reduction_dim

# In these an unknown second argument is as likely a dimension or a number as a tensor.
_AMBIGUOUS = {"max", "min"}
_NOT_OPERANDS = {"dim", "axis", "keepdim", "dtype", "device", "alpha", "p", "eps", "training", "out"}
_OPERANDS = {"input", "tensors", "other", "index", "mask", "target"}
_LISTS = (Seq, Unknown, iteration.Generator)

# A tensor and the runs on which it is passed. An item of a list may be there on some runs only.
Operand = tuple[Guard, Tensor]


@dataclass(slots=True)
class Match:
    facts: OperationFacts
    slots: dict[str, list[Operand]]
    operands: list[Operand]  # of all the slots
    tensors: list[Tensor]  # the operands without their guards
    strays: list[Tensor]  # tensors that the row does not cover


def is_tensor(value: Value | None) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, Unknown) and value.kind == "tensor")


def may_be_tensor(value: Value | None) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, Unknown) and value.kind in ("", "tensor", "broken")
    )


def as_tensor(run: Interpreter, value: Value | None, proves: bool = True) -> Tensor | None:
    """The tensor that `value` is or may be. With `proves`, this use shows that it is one."""
    if isinstance(value, Unknown):
        if value.kind == "array":
            lineage, dtype = lineages.of_number(run, value), value.exact_dtype
            return Tensor(value.shape, run.here, cut=value.cut, lineage=lineage, exact_dtype=dtype)
        if not may_be_tensor(value):
            return None
        if value.tensor is None and value.is_data:
            value.tensor = Tensor(value.shape, run.here, device="cpu")
        elif value.tensor is None:
            value.tensor = Tensor(value.shape, value.made_at or run.here, UNSURE, contiguous=False)
            value.tensor.node = Node(value.tensor.site, [])
        if value.tensor.shape is value.shape and value.shape and type(value.shape[0]) is int:
            value.tensor.proven_shape = ANY  # that it starts with the batch is a guess
        if proves:
            value.kind = "tensor"
        if run.watched:
            run.trace.sightings.note_use_as_tensor(value, value.tensor)
        value = value.tensor
    if not isinstance(value, Tensor):
        return None
    if value.base is not None:
        refresh(value)
    if run.audit is not None:
        run.use(value)
    return value


def tensor_or_any(run: Interpreter, value: Value | None) -> Tensor:
    """One tensor for any value. The options of a Choice are merged, which forgets their aliases."""
    if isinstance(value, Choice):
        parts = [(guard, tensor_or_any(run, option)) for guard, option in options(value, run.pc)]
        edges = [edge for guard, tensor in parts for edge in edges_to(tensor, guard)]
        merged = Tensor(parts[0][1].shape if parts else ANY, run.here, run.settle(runs_along(edges)))
        merged.node = Node(run.here, edges) if edges else None
        merged.lineage = lineages.of_operation(run, "", parts, TRUE) if run.watched else None
        if any(tensor.proven_shape is not None for _, tensor in parts):
            merged.proven_shape = ANY
        for _, tensor in parts:
            merged.shape = common(merged.shape, tensor.shape)
            merged.loss, merged.cut = merged.loss or tensor.loss, merged.cut or tensor.cut
        return merged
    return as_tensor(run, value) or Tensor(ANY, run.here, UNSURE, Node(run.here, []))


def assume_prediction(tensor: Tensor) -> None:
    """Assume that a loss's input requires grad, as a model's output does, if nothing is known about it."""
    if tensor.grad is UNSURE:
        tensor.grad = UNSURE | ASSUMED


def tensor_list(run: Interpreter, value: Value) -> list[Operand]:
    seq = iteration.elements(run, value)
    return [(guard, tensor_or_any(run, item)) for guard, item in seq.items]


def match(run: Interpreter, name: str, call: Call) -> Match | None:
    short = name.rpartition(".")[2]
    if short in _AMBIGUOUS and may_be_tensor(second := call.get(1, "other")):
        if not (is_tensor(second) or getattr(second, "tensor", None)):
            return None
    # Keyword tensors are nearly always passed in the order of their positions.
    keywords = []
    for key, value in call.kwargs.items():
        if key in _OPERANDS or (key not in _NOT_OPERANDS and is_tensor(value)):
            keywords.append(value)
    for facts in forms(name):
        if facts.with_dim and (reduction_dim(short, call) is None or may_be_tensor(call.get(1, "other"))):
            continue
        if (chosen := _chosen(facts, call.args, keywords)) is not None:
            return _matched(run, facts, chosen, call.args + keywords)
    return None


def _chosen(facts: OperationFacts, args: list[Value], keywords: list[Value]) -> list[Value] | None:
    """The argument for each slot, if all fit."""
    chosen, spare = [], iter(keywords)
    for _, position, is_list in facts.slots:
        value = args[position] if position < len(args) else next(spare, None)
        if value is None:
            return None
        if is_list:
            if not isinstance(containers.payload(value), _LISTS):
                return None
        elif type(value) is not Tensor:
            if not (may_be_tensor(value) or (isinstance(value, Unknown) and value.kind == "array")):
                return None
        chosen.append(value)
    return chosen


def _matched(run: Interpreter, facts: OperationFacts, chosen: list[Value], given: list[Value]) -> Match:
    found = Match(facts, {}, [], [], [])
    for index, (slot, _, is_list) in enumerate(facts.slots):
        if is_list:
            held = tensor_list(run, chosen[index]) or [(TRUE, tensor_or_any(run, None))]
            found.tensors += [tensor for _, tensor in held]
        elif tensor := as_tensor(run, chosen[index], proves=False):
            held = [(TRUE, tensor)]
            found.tensors.append(tensor)
        else:
            continue
        found.slots[slot] = held
        found.operands += held
    for value in given:
        if type(value) is Tensor and value not in chosen and value.grad is not FALSE:
            found.strays.append(value)
    return found
