"""`torch.utils.checkpoint`, which keeps a function's inputs and runs it again during backward."""

from __future__ import annotations

from functools import partial

from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import ASSUMED, FALSE, TRUE, UNSURE, Guard
from gradsight.domain.symbols import next_serial
from gradsight.domain.tape import any_of, save
from gradsight.domain.tensors import Cut, Node, Tensor
from gradsight.domain.values import YES, Call, Seq, Unknown, Value, integer, is_none
from gradsight.domain.weights import EmptyCheckpoint
from gradsight.interp.core import calls, iteration, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import function, native

_OWN = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


@function("torch.utils.checkpoint.checkpoint", arity=1, spreads=False)
def _checkpoint(run: Interpreter, call: Call) -> Value:
    kwargs = {name: value for name, value in call.kwargs.items() if name not in _OWN}
    inner = Call(call.args[1:], kwargs, call.more_args, call.more_kwargs)
    choice = call.get(None, "use_reentrant")
    reentrant = operators.truth(run, YES if choice is None or is_none(choice) else choice)
    is_cut = FALSE if call.more_args or call.more_kwargs else reentrant & ~_any_requires_grad(run, inner.args)
    modes, here, first = run.modes, run.here, next_serial()
    outside = modes.grad, modes.grad_switched_at, modes.hooked
    if is_cut := run.settle(is_cut & modes.grad):
        modes.grad, modes.grad_switched_at = modes.grad & ~is_cut, here
    modes.hooked |= ~reentrant  # the non-reentrant variant uses saved-tensor hooks
    if run.audit is not None:  # backward runs the function again, and needs the inputs unchanged
        run.audit.note_lent(tensor for value in inner.args for _, tensor in _tensors(run, value))
    facts, at = run.trace.weights, run.moment(is_cut)
    first_call = len(facts.calls)
    result = calls.call_value(run, call.args[0], inner)
    if at.guard:
        facts.checkpoints.append(EmptyCheckpoint(at, [inside.module for inside in facts.calls[first_call:]]))
    run.modes.grad, run.modes.grad_switched_at, run.modes.hooked = outside
    outputs = [tensor for _, tensor in _tensors(run, result)]
    nodes = [tensor.node for tensor in outputs if tensor.node is not None and tensor.node.order > first]
    _drop_intact_saves(nodes, first)
    # The non-reentrant variant needs its inputs only if the function saves something, as nearly all do.
    kept = run.saving & run.modes.grad & (reentrant | ASSUMED)
    for guard, tensor in (found for value in inner.args for found in _tensors(run, value, in_lists=False)):
        for node in nodes:
            save(node, tensor, guard & kept, "checkpoint")
    for tensor in outputs if is_cut else ():
        if tensor.cut == Cut("no_grad", here):
            tensor.cut = Cut("checkpoint", here)
    return result


def _any_requires_grad(run: Interpreter, arguments: list[Value]) -> Guard:
    """The runs on which some argument requires grad. An argument in doubt is taken to require it."""

    def of_option(value: Value) -> Guard:
        if (tensor := tensor_behind(value)) is None:
            may_be_tensor = isinstance(value, Unknown) and value.kind in ("", "tensor", "broken")
            return TRUE if may_be_tensor and not getattr(value, "is_data", False) else FALSE
        return TRUE if tensor.grad.ranks() & {ASSUMED.rank, UNSURE.rank} else tensor.grad

    return any_of(
        guard & of_option(option) for value in arguments for guard, option in options(value, run.pc)
    )


def _tensors(run: Interpreter, value: Value, in_lists: bool = True) -> list[tuple[Guard, Tensor]]:
    found = []
    for guard, option in options(value, run.pc):
        if isinstance(option, Seq) and in_lists:
            found += [
                (guard & g, tensor) for item in option.values for g, tensor in _tensors(run, item, False)
            ]
        elif tensor := tensor_behind(option):
            found.append((guard, tensor))
    return found


def _drop_intact_saves(outputs: list[Node], first: int) -> None:
    """Backward runs the function again, so keep only the saves that the function itself overwrote."""
    todo, seen = list(outputs), set(outputs)
    while todo:
        node = todo.pop()
        node.saved = [saved for saved in node.saved if len(saved.storage.writes) > saved.version]
        fresh = [parent for _, parent in node.edges if parent.order > first and parent not in seen]
        seen.update(fresh)
        todo += fresh


@function("torch.utils.checkpoint.checkpoint_sequential", arity=1, spreads=False)
def _checkpoint_sequential(run: Interpreter, call: Call) -> Value:
    """Each segment but the last is a checkpoint."""
    layers, segments = iteration.elements(run, call.args[0]), integer(call.get(1, "segments"))
    value = call.get(2, "input") or run.unknown()
    is_exact = layers.gap is None and all(guard is TRUE for guard, _ in layers.items)
    if not (is_exact and segments and 0 < segments <= len(layers.items)):
        return run.library.call_unknown(run, run.unknown_here(), Call([value]))
    size, choice = len(layers.items) // segments, {"use_reentrant": call.get(3, "use_reentrant") or YES}
    for start in range(0, size * (segments - 1), size):
        segment = native("segment", partial(_in_order, layers.values[start : start + size]), spreads=False)
        value = _checkpoint(run, Call([segment, value], choice))
    return _in_order(layers.values[size * (segments - 1) :], run, Call([value]))


def _in_order(layers: list[Value], run: Interpreter, call: Call) -> Value:
    value = call.args[0]
    for layer in layers:
        value = calls.call_value(run, layer, Call([value]))
    return value
