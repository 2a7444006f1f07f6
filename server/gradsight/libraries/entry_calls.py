"""What the usual caller does with a function that nothing in sight calls."""

from __future__ import annotations

from gradsight.domain.events import Write
from gradsight.domain.guards import ASSUMED, FALSE, UNSURE, Guard
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Call, Class, Instance, Unknown, Value
from gradsight.interp.core import calls
from gradsight.interp.state import Interpreter
from gradsight.libraries import hf_trainer, lightning
from gradsight.libraries.escapes import Reachable
from gradsight.libraries.torch import backward, modules
from gradsight.libraries.torch.custom_functions import FUNCTION
from gradsight.libraries.torch.operands import as_tensor


def is_differentiated(cls: Class, method: str) -> bool:
    is_module = cls.derives_from(modules.MODULE) or (cls.opaque and not cls.derives_from(FUNCTION))
    if method == "__call__":  # in the place of `forward`
        return cls.derives_from(modules.MODULE) and cls.find("forward") is None
    if method == "compute_loss":
        return cls.derives_from(hf_trainer.HF_TRAINER)
    return (is_module and method == "forward") or method == "training_step"


def run_entry(run: Interpreter, function: Value, call: Call, owner: Instance | None, name: str) -> None:
    if owner is not None and name == "training_step" and owner.cls.derives_from(lightning.LIGHTNING_MODULE):
        lightning.fit(run, owner)
        return
    if owner is not None and name == "compute_loss" and owner.cls.derives_from(hf_trainer.HF_TRAINER):
        hf_trainer.training_step(run, owner, Call(call.args[:2]))
        return
    is_forward = is_differentiated(owner.cls, name) if owner else name == "forward" and _is_self(call.get(0))
    if is_forward:
        _as_in_training(run, call if owner else call.rest)
    result = calls.call_value(run, function, call)
    returned = Reachable().add(result).tensors if run.pc else []
    if run.audit is not None:
        kept = [
            tensor
            for value in (owner.attributes.values() if owner else ())
            for tensor in Reachable().add(value).tensors
        ]
        lent = (
            []
            if is_forward
            else [tensor for value in call.values for tensor in Reachable().add(value).tensors]
        )
        for _, tensor in returned + kept + lent:
            run.use(tensor)
    if run.entry.function is not None:
        run.here, run.context = run.entry.function, run.pc
    before = run.pc
    for guard, tensor in () if _only_post_processes(run, owner, returned) else returned:
        run.pc = before & guard
        if run.pc & tensor.grad and (is_forward or tensor.is_torch_loss):
            backward.differentiate(run, "implied", [(tensor, None)])
        elif tensor.loss is not None and any(term.loss for term in tensor.terms):
            tensor.is_differentiated = True
    run.pc = before


def _is_self(value: Value | None) -> bool:
    """Whether it is the `self` of a method that was pasted without its class."""
    return isinstance(value, Unknown) and value.symbol.name == "self"


def _only_post_processes(
    run: Interpreter, owner: Instance | None, returned: list[tuple[Guard, Tensor]]
) -> bool:
    """A module with no weights and no loss that fills in values, such as a threshold, is for inference."""
    if owner is None or any(tensor.loss for _, tensor in returned) or modules.contents(run, owner).parameters:
        return False
    return all(write.operation == "setitem" for write in run.entry.all(Write))


def _as_in_training(run: Interpreter, call: Call) -> None:
    """Assume that the input comes from an earlier layer, and that optional targets and masks are given."""
    for value in call.values:
        if isinstance(value, Unknown) and value.from_caller:
            value.symbol.tests["none"] = FALSE
    first = call.get(0)
    if isinstance(first, Unknown) and first.from_caller and (tensor := as_tensor(run, first, proves=False)):
        tensor.grad = ASSUMED | UNSURE
