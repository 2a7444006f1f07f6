"""Recording what a result was computed from, and what is written to a parameter. Only for watched runs."""

from __future__ import annotations

from collections.abc import Iterable

from gradsight.domain.events import Update
from gradsight.domain.guards import FALSE, TRUE, Guard
from gradsight.domain.lineage import Lineage, Source, sources_of
from gradsight.domain.tensors import Cut, Tensor
from gradsight.domain.values import Unknown, Value
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch.holdings import frames


def of_operation(
    run: Interpreter,
    name: str,
    inputs: Iterable[tuple[Guard, Tensor]],
    flows: Guard,
    numbers: Iterable[Value] = (),
) -> Lineage | None:
    """`numbers` are further arguments, which may have been read out of tensors."""
    sources: list[Source] = []
    for there, tensor in inputs:
        sources += sources_of(tensor, there)
    for value in numbers:
        if type(value) is Unknown and value.cut and (read := of_cut(run, value.cut)):
            sources.append(Source(read, TRUE, FALSE))
    if not sources:
        return None
    for origin, _, grad in sources if flows is not FALSE else ():
        if type(origin) is Tensor and grad is not FALSE:
            run.trace.graphed.add(origin)
    cut = None
    if flows is not TRUE:
        is_off = run.settle(run.modes.grad) is not TRUE and not run.modes.grad & run.pc & ~flows
        cut = Cut("no_grad", run.modes.grad_switched_at or run.here) if is_off else Cut(name, run.here)
    return Lineage(tuple(sources), flows, cut, run.loop)


def note(run: Interpreter, result: Tensor, name: str, *inputs: Tensor) -> Tensor:
    if run.watched:
        result.lineage = of_operation(run, name, [(TRUE, tensor) for tensor in inputs], result.grad)
    return result


def note_doubt(result: Tensor, why: str) -> None:
    if result.lineage is not None and result.grad:
        result.lineage.doubt = why, result.site


def note_read(run: Interpreter, number: Unknown, how: str, tensor: Tensor) -> None:
    """Store a number's lineage under its `Cut`, the only thing that arithmetic on it passes on."""
    if run.watched and number.cut is not None:
        read = of_operation(run, how, [(TRUE, tensor)], FALSE)
        run.memo["read", id(number.cut)] = number.cut, read


def of_number(run: Interpreter, value: Value) -> Lineage | None:
    return of_cut(run, value.cut) if isinstance(value, Unknown) else None


def of_cut(run: Interpreter, cut: Cut | None) -> Lineage | None:
    found: Lineage | None = run.memo.get(("read", id(cut)), (None, None))[1]
    return found


def note_write(run: Interpreter, target: Tensor, written: Lineage | None) -> None:
    """Record a write to `target`. `written` is the lineage of the new values."""
    base = target.base or target
    if written is not None and not base.is_parameter:
        base.lineage = Lineage((Source(written, run.pc, TRUE), *sources_of(base)))
    note_update(run, target, written)


def note_update(run: Interpreter, target: Tensor, written: Lineage | None) -> None:
    owner = target.storage.data_of or target.base or target
    while owner.detached_from is not None and not owner.has_gradient:
        owner = owner.detached_from
    if owner.has_gradient:
        run.emit(Update(run.moment(), owner, written, [f.receiver for f in frames(run) if f.receiver]))
