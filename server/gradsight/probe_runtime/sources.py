"""The parameters behind a tensor that its graph does not show: frozen ones, and those cut off."""

from __future__ import annotations

import weakref
from typing import Any, Dict, Iterable, Optional, Tuple

import torch

from .places import Place
from .tape import ByIdentity, Operation, is_parameter, operation_of, parents

Cause = Tuple[str, Optional[Place]]  # the operation that cuts, or FROZEN or _REACHED
Behind = Dict[Cause, int]  # sets of parameters, as bits. Shared, so never changed
FROZEN: Cause = ("frozen", None)
_REACHED: Cause = ("", None)
_KEY = "gradsight behind"


def merged(parts: Iterable[Behind | None]) -> Behind:
    found: Behind = {}
    for part in parts:
        if part and not found:
            found = part
        elif part and part is not found:
            found = {**found, **{cause: bits | found.get(cause, 0) for cause, bits in part.items()}}
    return found


class Sources:
    def __init__(self) -> None:
        self._parameters: list[Any] = []  # weakly, by bit
        self._bits, self._behind = ByIdentity(), ByIdentity()
        self.switched_off: Place | None = None  # where grad mode was last switched off

    def of(self, tensor: torch.Tensor) -> Behind | None:
        """The parameters behind a tensor that has no graph."""
        if is_parameter(tensor):
            return {FROZEN: self._bit(tensor)}
        return self._behind.get(tensor)  # type: ignore[no-any-return]

    def parameters(self, bits: int) -> list[Any]:
        found = (self._parameters[at]() for at, bit in enumerate(reversed(bin(bits))) if bit == "1")
        return [parameter for parameter in found if parameter is not None]

    def note_inputs(self, operation: Operation, inputs: list[torch.Tensor]) -> None:
        """For an operation in the graph, note the parameters behind its inputs that have no graph."""
        for tensor in inputs:
            if not tensor.requires_grad and (behind := self.of(tensor)):
                operation.behind = merged((operation.behind, behind))

    def pass_on(self, operation: Operation, inputs: list[torch.Tensor], output: torch.Tensor) -> None:
        """Pass the parameters behind the inputs on to a result that has no graph."""
        found = None
        for tensor in inputs:
            if behind := self._cut_off(tensor, operation) if tensor.requires_grad else self.of(tensor):
                found = merged((found, behind))
        if found and not is_parameter(output):
            self._behind.set(output, found)

    def _cut_off(self, tensor: torch.Tensor, operation: Operation) -> Behind:
        cause: Cause = operation.name, operation.place
        if not torch.is_grad_enabled() and operation.name not in ("detach", "data"):
            is_inference = torch.is_inference_mode_enabled()
            cause = ("inference_mode", operation.place) if is_inference else ("no_grad", self.switched_off)
        before = self._of_graph(tensor.grad_fn) if tensor.grad_fn else self._of_leaf(tensor)
        reached = before.get(_REACHED, 0)  # parameters that no earlier cut had separated
        found = {earlier: bits & ~reached for earlier, bits in before.items() if bits & ~reached}
        return merged((found, {cause: reached} if reached else None))

    def _of_leaf(self, leaf: torch.Tensor) -> Behind:
        return {_REACHED: self._bit(leaf)} if is_parameter(leaf) else {}

    def _of_graph(self, root: Any) -> Behind:
        """Each node remembers its answer, so a graph is walked once however often it is cut."""
        waiting = [root]
        while waiting:
            node = waiting.pop()
            if _KEY in node.metadata:
                continue
            before = parents(node)
            if unknown := [parent for parent in before if _KEY not in parent.metadata]:
                waiting += [node, *unknown]
                continue
            operation = operation_of(node)
            own = (
                self._of_leaf(node.variable)
                if hasattr(node, "variable")
                else operation.behind
                if operation
                else None
            )
            node.metadata[_KEY] = merged([own, *(parent.metadata[_KEY] for parent in before)])
        return root.metadata[_KEY]  # type: ignore[no-any-return]

    def _bit(self, parameter: torch.Tensor) -> int:
        if self._bits.get(parameter) is None:
            self._bits.set(parameter, len(self._parameters))
            self._parameters.append(weakref.ref(parameter))
        return 1 << int(self._bits.get(parameter))
