"""From a real module and one of its calls to its summary."""

from __future__ import annotations

import inspect
import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gradsight.libraries.installed.summary import BATCH, INPUT, LEADING, Link, ModuleSummary, Output, Size
from module_calls import ModuleCall, memory_of

# The layers that gradsight models, which a summary names with their arguments.
_LAYERS = frozenset(
    (
        "Conv2d Linear BatchNorm2d LayerNorm GroupNorm ReLU ReLU6 SiLU GELU Hardswish Dropout Identity "
        "Flatten MaxPool2d AvgPool2d AdaptiveAvgPool2d"
    ).split()
)
_LEFT_OUT = frozenset("eps momentum device dtype approximate padding_mode count_include_pad".split())
_SQUASHING = ("Softmax", "Sigmoid", "Relu")


class Describer:
    """`marks` maps each unusual size that was passed to the constructor to its name, like "$num_classes"."""

    def __init__(
        self, calls: dict[nn.Module, ModuleCall], marks: dict[int, str], has_constants: bool
    ) -> None:
        self.calls, self.marks = calls, marks
        self.has_constants = has_constants  # False if a config sets the widths, and not the model's name

    def opened(self, module: nn.Module) -> ModuleSummary:
        """A summary that lists the module's children."""
        children = {name: self._child(child) for name, child in module.named_children()}
        own = tuple(name for name, _ in module.named_parameters(recurse=False))
        chain = self._chain(module)
        whole = replace(self.closed(module), children=children, parameters=own, has_group=False)
        if chain and (not own or any(link.output for link in chain)):
            return replace(whole, chain=chain, output=None, saves_input=False)
        return whole

    def closed(self, module: nn.Module) -> ModuleSummary:
        """A summary without children, in which one tensor stands for all the parameters."""
        summary = ModuleSummary(type(module).__name__, has_group=any(True for _ in module.parameters()))
        call = self.calls.get(module)
        if call is None or call.given is None or not isinstance(call.result, torch.Tensor):
            return summary
        output = self.tensor(call.result, call.given, module)
        is_new = memory_of(call.result) != memory_of(call.given)
        return replace(
            summary,
            rank=None if output.shape[0] in (INPUT, LEADING) else call.given.dim(),
            output=replace(output, is_saved=is_new and memory_of(call.result) in call.saved),
            saves_input=memory_of(call.given) in call.saved,
        )

    def _child(self, module: nn.Module) -> ModuleSummary:
        kind = type(module)
        if kind.__name__ in _LAYERS and kind is getattr(nn, kind.__name__):
            return ModuleSummary(kind.__name__, self._arguments(module))
        if kind is nn.ModuleList or kind.forward is nn.Sequential.forward:
            name = "ModuleList" if kind is nn.ModuleList else "Sequential"
            return ModuleSummary(name, children=self._members(module))
        # Users often replace the classifier head, so list the children of each module that contains it.
        is_head = any(self.marks.get(len(p)) == "$num_classes" for p in module.parameters() if p.dim())
        return self.opened(module) if is_head else self.closed(module)

    def _members(self, container: nn.Module) -> dict[str, ModuleSummary]:
        members: dict[str, ModuleSummary] = {}
        for name, module in container._modules.items():
            assert module is not None
            member, last = self._child(module), next(reversed(members), "")
            if name.isdigit() and last.isdigit() and replace(members[last], copies=1) == member:
                members[last] = replace(member, copies=members[last].copies + 1)
            else:
                members[name] = member
        return members

    def _arguments(self, layer: nn.Module) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, parameter in inspect.signature(type(layer)).parameters.items():
            if name in _LEFT_OUT or not hasattr(layer, name):
                continue
            value = getattr(layer, name)
            if name == "bias":
                value = value is not None
            elif name == "p":
                value = "$dropout"  # a placeholder, since many constructor arguments can set it
            elif isinstance(value, tuple | list):
                value = value[0] if len(set(value)) == 1 else list(value)
            if name.endswith(("features", "channels")):
                value = self.marks.get(value, value)
            if value != parameter.default:
                found[name] = value
        return found

    def _chain(self, module: nn.Module) -> tuple[Link, ...]:
        call = self.calls.get(module)
        if call is None or call.given is None or not isinstance(call.result, torch.Tensor):
            return ()
        names = {part: name for name, part in module.named_modules()}
        links: list[Link] = []
        current, version = call.given, call.version_before
        for inner in call.inner:
            name = names.get(inner.module, "")
            is_listed = all(part.isdigit() for part in name.split(".")[1:])
            if not name or not is_listed or inner.given is None or not isinstance(inner.result, torch.Tensor):
                return ()
            if inner.given is not current or inner.version_before != version:
                links.append(self._between(current, inner.given))
            links.append(Link(name))
            current, version = inner.result, inner.version_after
        if call.result is not current or call.version_after != version:
            links.append(self._between(current, call.result))
        return tuple(links)

    def _between(self, before: torch.Tensor, after: torch.Tensor) -> Link:
        is_flat = after.shape == (len(before), math.prod(before.shape[1:])) and before.dim() > 2
        if is_flat and memory_of(before) == memory_of(after):
            return Link(flattens=True)
        output = Output(shape=(BATCH, None)) if is_flat else self.tensor(after, before, None)
        return Link(output=output, rank=None if output.shape == (INPUT,) else before.dim())

    def tensor(self, result: torch.Tensor, given: torch.Tensor, owner: nn.Module | None) -> Output:
        shape = self._sizes(result, given, owner)
        is_scores = any(size in ("$num_classes", "$num_labels", "$vocab_size") for size in shape)
        return Output(shape=shape, are_logits=is_scores and owner is not None and not _is_squashed(result))

    def _sizes(self, result: torch.Tensor, given: torch.Tensor, owner: nn.Module | None) -> tuple[Size, ...]:
        if result.dim() == 0:
            return ()
        if self.has_constants and result.shape == given.shape:
            return (INPUT,)
        widths = {len(p) for p in owner.parameters() if p.dim()} if owner is not None else set()
        if self.has_constants and result.shape[:-1] == given.shape[:-1] and result.shape[-1] in self.marks:
            if widths and result.dim() == 3:  # it acts on the last axis, however many come before
                return (LEADING, self.marks[result.shape[-1]])
        sizes: list[Size] = [BATCH if len(result) == len(given) else None]
        ends = (1, result.dim() - 1) if result.dim() > 1 else ()
        channels = next((axis for axis in ends if result.shape[axis] in widths), None)
        for axis, size in list(enumerate(result.shape))[1:]:
            is_side = result.dim() == given.dim() == 4 and axis > 1 and result.shape[2:] == given.shape[2:]
            if size in self.marks and widths:
                sizes.append(self.marks[size])
            elif is_side:
                sizes.append(f"{INPUT}.{axis}")
            elif not self.has_constants:
                sizes.append(None)
            elif not widths and given.shape[1:].count(size) == 1:
                # A module without weights takes this size from its input.
                sizes.append(f"{INPUT}.{given.shape.index(size, 1)}")
            else:
                sizes.append(size if axis == channels else None)
        return tuple(sizes)


def _is_squashed(tensor: torch.Tensor) -> bool:
    """Whether an activation may lie between the last matmul or convolution and `tensor`."""
    node: Any = tensor.grad_fn
    while node is not None and not node.name().startswith(("Addmm", "Mm", "Convolution")):
        if any(name in node.name() for name in _SQUASHING):
            return True
        node = node.next_functions[0][0] if node.next_functions else None
    return node is None
