"""A custom `Function` whose backward returns gradients that torch refuses."""

from __future__ import annotations

import inspect
import re
import sys
from typing import TYPE_CHECKING, Any

import torch

from .. import channel, places
from ..tape import tensors_in, walk

if TYPE_CHECKING:
    from ..training import BackwardCall

_APPLIED = "gradsight applied"  # in a node's metadata: the place, and which arguments are tensors
_COUNT = re.compile(r"unction (\w+) returned an incorrect number of gradients \(expected (\d+), got (\d+)\)")
_NO_TENSOR = re.compile(r"unction (\w+) returned a gradient different than None at position (\d+)")
_SHAPE = re.compile(r"unction (\w+) returned an invalid gradient at index (\d+) - got \[(.*?)\].* \[(.*?)\]")


def install() -> None:
    """Wrap `Function.apply` to note its line on the node, since the tracer does not see that call."""
    original = vars(torch.autograd.Function)["apply"].__func__

    def apply(kind: Any, /, *args: Any, **keywords: Any) -> Any:
        result = original(kind, *args, **keywords)
        try:
            with torch._C.DisableTorchFunction():
                node: Any = next(filter(None, (output.grad_fn for output in tensors_in([result]))), None)
            if getattr(node, "_forward_cls", None) is kind:
                tensors = [index for index, each in enumerate(args) if isinstance(each, torch.Tensor)]
                node.metadata[_APPLIED] = places.here(sys._getframe()), tensors
        except Exception:
            channel.own_error()
        return result

    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment,method-assign]


def explain(call: BackwardCall, error: str) -> bool:
    match = _COUNT.search(error) or _NO_TENSOR.search(error) or _SHAPE.search(error)
    for node in walk(root.grad_fn for root in call.roots) if match else ():
        if match is None or node.name() != match[1] or _APPLIED not in node.metadata:
            continue
        applied_at, tensors = node.metadata[_APPLIED]
        code = getattr(inspect.unwrap(node._forward_cls.backward), "__code__", None)
        path = code and places.path_of(code.co_filename)
        if code and path and (refusal := _refusal(match, node.needs_input_grad, tensors)):
            definition = path, code.co_firstlineno, code.co_firstlineno, None, None
            links = {"applied": applied_at, "definition": definition}
            facts = {"name": node._forward_cls.__name__, "refusal": refusal, "in_backward": True}
            places.send_fault("refused-gradients", [*call.stack], error, links, **facts)
            return True
    return False


def _refusal(match: re.Match[str], needs: tuple[bool, ...], tensors: list[int]) -> dict[str, Any] | None:
    """None if the error cannot be this node's. A function may be applied in several ways."""
    number, counts = int(match[2]), {"arguments": len(needs), "gradients": len(needs)}
    if match.re is _COUNT:
        got = int(match[3])
        facts = {"gradients": got, "lacks_only_nones": got < number and not any(needs[got:])}
        return {"problem": "count", **counts, **facts} if number == len(needs) else None
    if match.re is _NO_TENSOR:
        return None if number - 1 in tensors else {"problem": "no tensor", **counts, "position": number - 1}
    if number >= len(tensors):  # the engine counts only tensors
        return None
    shape, wanted = ([int(size) for size in re.findall(r"\d+", text)] for text in match.groups()[2:])
    return {"problem": "shape", **counts, "position": tensors[number], "shape": shape, "wanted": wanted}
