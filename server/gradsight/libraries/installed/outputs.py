"""The values that a summarised module returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from gradsight.domain import shapes
from gradsight.domain.blind_spots import BlindSpot, Obstacle
from gradsight.domain.guards import ASSUMED, FALSE, TRUE, UNSURE, Guard
from gradsight.domain.shapes import ANY, ANY_BATCH, Shape
from gradsight.domain.tensors import Domain, Loss, Tensor
from gradsight.domain.values import NONE, Call, Class, Instance, Native, Value, is_none
from gradsight.interp.builtins import containers
from gradsight.interp.core import calls
from gradsight.interp.state import Interpreter
from gradsight.libraries import hugging_face
from gradsight.libraries.installed.sizes import shape_of
from gradsight.libraries.installed.summary import BATCH, REST, Output
from gradsight.libraries.model_outputs import model_output
from gradsight.libraries.records import named_tuple_class
from gradsight.libraries.torch import backward
from gradsight.libraries.torch.operations import derived

UNKNOWN = Output("unknown")
_OBJECT = Class("summarised object", opaque=True)


def without_sizes(output: Output) -> Output:
    """What still holds after a setting has changed: the structure and the ranks."""
    shape = tuple(size if size in (BATCH, REST) else None for size in output.shape)
    return replace(output, shape=shape, parts={name: without_sizes(p) for name, p in output.parts.items()})


def without_ranks(output: Output) -> Output:
    """What still holds after a part was replaced: the structure, the batch, and that a loss is a scalar."""
    shape = output.shape and ((BATCH, REST) if output.shape[0] is not None else (REST,))
    parts = {name: without_ranks(part) for name, part in output.parts.items()}
    return replace(output, shape=shape, parts=parts, are_logits=False, is_saved=False)


def given_one_of(run: Interpreter, names: tuple[str, ...], call: Call) -> Guard:
    """The runs on which the model gets what it needs for its loss."""
    if any(not is_none(call.kwargs.get(name)) for name in names):
        return TRUE
    return hugging_face.has_labels(run, call)


@cache
def _named_tuple(names: tuple[str, ...]) -> Class:
    return named_tuple_class("Outputs", names)


@dataclass
class Results:
    """Makes the parts of one call's output, which all depend on `hidden`."""

    run: Interpreter
    name: str
    call: Call
    hidden: Tensor
    given: Shape
    arguments: Mapping[str, Value]

    def shape(self, output: Output) -> Shape:
        if output.shape == (BATCH, REST) and shapes.is_blank(self.given):
            return self.given  # nothing says that there is an axis at all
        return shape_of(output.shape, self.given, self.arguments)

    def label(self, tensor: Tensor, output: Output) -> Tensor:
        tensor.shape, tensor.device = self.shape(output), "model"
        if output.are_logits:
            tensor.domain = Domain("logits", self.run.here)
        if output.reduction:
            tensor.loss = Loss(output.reduction, self.run.here, self.name)
            # With `num_items_in_batch`, the loss is a sum divided by the items of all accumulated batches.
            is_scaled = not is_none(self.call.get(None, "num_items_in_batch"))
            tensor.scaling = "scaled" if is_scaled else "mean" if output.reduction == "mean" else ""
        return tensor

    def value(self, output: Output) -> Value:
        run = self.run
        if output.is_method:
            return Native(self.name, lambda *_: self.value(replace(output, is_method=False)))
        if output.kind == "tensor":
            holds = TRUE if output.reduction else FALSE
            return self.label(derived(run, ANY, [self.hidden], self.name, holds), output)
        if output.kind == "unknown":
            return self._unknown()
        if output.kind == "record":
            return self._record(output)
        parts = {name: self.value(part) for name, part in output.parts.items()}
        if output.kind == "object":
            return Instance(_OBJECT, run.pc, run.here, dict(parts.items()))
        if output.kind == "named tuple":
            return calls.instantiate(run, _named_tuple(tuple(parts)), Call(list(parts.values())))
        if output.kind == "dict":
            table = containers.new_dict(run, parts)
            table.is_open = output.is_open
            return table
        listed = containers.new_list(run, list(parts.values()), output.kind)
        if output.is_open:
            listed.open()
        return listed

    def _unknown(self) -> Value:
        """An unknown result that passes gradients back, like that of a module out of sight."""
        run = self.run
        result = run.unknown_here()
        is_batch = self.given == ANY_BATCH or (bool(self.given) and shapes.is_many(self.given[0]))
        result.made_at, result.shape = run.here, ANY_BATCH if is_batch else ANY
        result.blind_spot = BlindSpot(run.here, Obstacle.CALL)
        result.tensor = derived(run, result.shape, [self.hidden], self.name)
        result.tensor.grad &= ASSUMED | UNSURE
        return result

    def _record(self, output: Output) -> Value:
        run, fields, present = self.run, dict[str, Value](), dict[str, Guard]()
        for name, part in output.parts.items():
            there = present[name] = given_one_of(run, part.needs, self.call) if part.needs else TRUE
            value = fields[name] = self.value(part) if there else NONE
            if there is not TRUE and isinstance(value, Tensor):
                backward.presume_if_trained(run, value, there, "the model is given labels")
        return model_output(run, fields, is_open=output.is_open, present=present)
