"""From a module that was interpreted, and the calls that were seen, to its summary."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from gradsight.domain import shapes
from gradsight.domain.choices import options
from gradsight.domain.guards import KNOWN, TRUE
from gradsight.domain.shapes import Dim, Rest
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Const, Dict, Instance, Seq, Unknown, Value, constant, is_none
from gradsight.interp.builtins import containers
from gradsight.interp.state import Interpreter
from gradsight.libraries.installed.summary import BATCH, INPUT, REST, Link, ModuleSummary, Output, Size
from gradsight.libraries.model_outputs import OUTPUT
from gradsight.libraries.torch import modules
from gradsight.libraries.torch.module_containers import MODULE_LIST, SEQUENTIAL

_UNKNOWN = Output("unknown")
# The arguments with which each of these layers is built again. Any other part is closed.
_LAYERS = {
    "Conv2d": "in_channels out_channels kernel_size stride padding dilation groups",
    "Linear": "in_features out_features",
    "BatchNorm2d": "num_features",
    "AdaptiveAvgPool2d": "output_size",
    "Flatten": "start_dim end_dim",
    "Dropout": "inplace",
    "ReLU": "inplace",
    "Identity": "",
}
MAX_OPENED_DEPTH = 2


@dataclass
class SeenCall:
    module: Instance
    given: Value | None  # its only argument
    result: Value | None = None
    saves_input: bool = False
    saves_result: bool = False
    inner: list[SeenCall] = field(default_factory=list)


def children_of(module: Instance) -> dict[str, Instance] | None:
    """None unless they are all in sight, and the same on all runs."""
    if isinstance(held := module.payload, Seq):
        names = {value: name for name, value in module.attributes.items() if isinstance(name, str)}
        if held.gap or any(guard is not TRUE for guard, _ in held.items):
            return None
        members = {names.get(value, str(index)): value for index, value in enumerate(held.values)}
    elif held is None and not module.cls.opaque:
        members = {name: value for name, value in module.attributes.items() if isinstance(name, str)}
    else:
        return None
    found = {}
    for name, value in members.items():
        if isinstance(value, Instance) and modules.is_module(value):
            found[name] = value
        elif module.payload or any(_may_be_layer(option) for _, option in options(value)):
            return None
    return found


def _may_be_layer(value: Value) -> bool:
    return modules.is_module(value) or (isinstance(value, Unknown) and value.is_layer)


class Describer:
    """`marks` maps each unknown constructor argument to its name in the summary, such as "$num_classes"."""

    def __init__(self, run: Interpreter, calls: dict[Instance, SeenCall], marks: dict[Symbol, str]) -> None:
        self.run, self.calls, self.marks = run, calls, marks

    def opened(self, module: Instance, depth: int = 0) -> ModuleSummary:
        """The summary with the module's children, if its forward only calls them one after another."""
        closed, children = self.closed(module), children_of(module)
        chain = self._chain(module, children) if children else ()
        own = [name for _, name, _ in modules.contents(self.run, module, recurse=False).parameters]
        if not children or not chain or None in own or (own and not any(link.output for link in chain)):
            return closed
        # Programs often replace the last layer, so describe the modules that lead to it in full.
        last = next(link.child for link in reversed(chain) if link.child)
        described = {name: self._child(part, depth + 1, name == last) for name, part in children.items()}
        parameters = tuple(filter(None, own))
        return ModuleSummary(closed.name, children=described, parameters=parameters, chain=chain)

    def closed(self, module: Instance) -> ModuleSummary:
        held = modules.contents(self.run, module)
        name = module.cls.name.rpartition(".")[2]
        # `build` takes these two names for containers with listed children, so rename a closed one.
        name = f"closed {name}" if name in ("Sequential", "ModuleList") else name
        summary = ModuleSummary(name, has_group=bool(held.parameters) or held.is_partial)
        call = self.calls.get(module)
        if call is None or not isinstance(call.given, Tensor) or not isinstance(call.result, Tensor):
            return summary
        output = self.output(call.result, call.given, module)
        return replace(
            summary,
            rank=None if output.shape == (INPUT,) else shapes.rank(call.given.shape),
            output=replace(output, is_saved=call.saves_result),
            saves_input=call.saves_input,
            complete=not held.is_partial,
        )

    def _child(self, module: Instance, depth: int, is_last: bool) -> ModuleSummary:
        name = module.cls.name.removeprefix("torch.nn.")
        if (
            module.cls.site is None
            and name in _LAYERS
            and (given := self._arguments(module, name)) is not None
        ):
            return ModuleSummary(name, given)
        is_plain = module.cls.find("forward") is SEQUENTIAL.find("forward") or module.cls is MODULE_LIST
        if is_plain and (members := children_of(module)) is not None:
            if module.cls is not MODULE_LIST or all(key.isdigit() for key in members):
                last = next(reversed(members), "")
                parts = {k: self._child(v, depth, is_last and k == last) for k, v in members.items()}
                return ModuleSummary(
                    "ModuleList" if module.cls is MODULE_LIST else "Sequential", children=parts
                )
        return self.opened(module, depth) if is_last and depth < MAX_OPENED_DEPTH else self.closed(module)

    def _arguments(self, layer: Instance, name: str) -> dict[str, Any] | None:
        found: dict[str, Any] = {"p": "$dropout"} if name == "Dropout" else {}
        for key in _LAYERS[name].split():
            value = layer.attributes.get(key)
            if isinstance(value, Seq) and all(type(constant(part)) is int for part in value.values):
                found[key] = [constant(part) for part in value.values]
            elif isinstance(value, Const) and isinstance(value.value, int):
                found[key] = value.value
            elif key.endswith(("channels", "features")):
                found[key] = self._size(
                    value.symbol if isinstance(value, Unknown) and not value.offset else None
                )
                found[key] = found[key] or "$unknown"
            else:
                return None
        if name in ("Conv2d", "Linear"):
            found["bias"] = not is_none(layer.attributes.get("bias"))
        return found

    def _size(self, dim: Dim) -> Size:
        return self.marks.get(dim) if isinstance(dim, Symbol) else dim if isinstance(dim, int) else None

    def _chain(self, module: Instance, children: dict[str, Instance]) -> tuple[Link, ...]:
        call = self.calls.get(module)
        if call is None or not isinstance(call.given, Tensor) or not isinstance(call.result, Tensor):
            return ()
        names = {child: name for name, child in children.items()}
        for name, child in children.items():
            members = children_of(child) if child.cls in (MODULE_LIST, SEQUENTIAL) else None
            names |= {part: f"{name}.{key}" for key, part in (members or {}).items() if key.isdigit()}
        links: list[Link] = []
        current = call.given
        for inner in call.inner:
            given, result = inner.given, inner.result
            if inner.module not in names or not isinstance(given, Tensor) or not isinstance(result, Tensor):
                return ()
            links += [self._between(current, given)] if given is not current else []
            links.append(Link(names[inner.module]))
            current = result
        links += [self._between(current, call.result)] if call.result is not current else []
        return tuple(links) if call.inner else ()

    def _between(self, before: Tensor, after: Tensor) -> Link:
        output = replace(self.output(after, before, None), are_logits=False)
        if output.shape == (BATCH, f"{INPUT}.1") and before.shape[2:] == (1, 1):
            output = Output(shape=(BATCH, None))  # it may flatten, and then depends on the other axes
        return Link(output=output, rank=None if output.shape == (INPUT,) else shapes.rank(before.shape))

    def output(self, value: Value, given: Tensor, owner: Instance | None) -> Output:
        def parts(pairs: Any) -> dict[str, Output]:
            return {str(key): self.output(part, given, owner) for key, part in pairs}

        if isinstance(value, Tensor):
            are_logits = value.domain is not None and value.domain.kind == "logits"
            reduction = value.loss.reduction if value.loss and value.is_torch_loss and not value.shape else ""
            return Output(shape=self._sizes(value, given, owner), are_logits=are_logits, reduction=reduction)
        if isinstance(value, Instance) and value.cls.derives_from(OUTPUT):
            return _UNKNOWN
        held = containers.payload(value)
        if isinstance(held, Seq) and not held.gap and all(guard is TRUE for guard, _ in held.items):
            if isinstance(value, Instance) and value.cls.fields:
                return Output("named tuple", parts=parts(zip(value.cls.fields, held.values, strict=False)))
            if value is held and held.kind != "set":
                return Output(held.kind, parts=parts(enumerate(held.values)))
        if isinstance(value, Dict) and all(isinstance(constant(key), str) for key in value.keys.values()):
            pairs = [(constant(value.keys[key]), part) for key, part in value.entries.items()]
            sure = [(name, part) for name, part in pairs if isinstance(part, Tensor)]
            return Output("dict", parts=parts(sure), is_open=value.is_open or len(sure) < len(pairs))
        return _UNKNOWN

    def _sizes(self, result: Tensor, given: Tensor, owner: Instance | None) -> tuple[Size, ...]:
        if result is given:
            return (INPUT,)
        if shapes.rank(given.shape) is None:  # what was learnt would not hold for every rank
            return (BATCH, REST) if _has_batch_of(result, given) else (REST,)
        held = modules.contents(self.run, owner) if owner else modules.Contents()
        weights = held.tensors()
        # Keep only sizes that are a weight's width. Others may depend on the default image size.
        widths = {tensor.shape[0] for tensor in weights if tensor.shape}
        if any(getattr(getattr(part, "payload", None), "gap", None) for _, _, part in held.modules):
            widths &= self.marks.keys()  # the layers that were skipped may have changed the width
        sizes: list[Size] = []
        for axis, dim in enumerate(result.shape):
            if isinstance(dim, Rest):
                sizes.append(REST)
            elif axis == 0 and _has_batch_of(result, given):
                sizes.append(BATCH)
            elif dim is not None and not weights and dim != 1 and given.shape.count(dim) == 1:
                # A module without weights can only have taken this size from its input.
                sizes.append(f"{INPUT}.{given.shape.index(dim)}" if isinstance(dim, int | Symbol) else None)
            else:
                sizes.append(self._size(dim) if dim in widths else None)
        return tuple(sizes)


def _has_batch_of(result: Tensor, given: Tensor) -> bool:
    return bool(result.shape) and isinstance(result.shape[0], Symbol) and result.shape[0] is given.shape[0]


def is_saved_since(tensor: Value | None, since: int) -> bool:
    saves = tensor.storage.saves if isinstance(tensor, Tensor) else []
    return any(saved.guard & KNOWN for saved in saves[since:])
