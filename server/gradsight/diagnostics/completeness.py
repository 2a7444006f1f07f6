"""Whether an entry's trace is complete, so that a missing step or backward really did not happen."""

from __future__ import annotations

from gradsight.diagnostics.pending_calls import may_yet_call_backward, may_yet_step
from gradsight.domain.events import Escape
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Entry


def why_a_step_may_be_unseen(entry: Entry) -> str:
    """Empty if every step that follows a backward of the entry is in the trace."""
    if not entry.complete or not entry.finished:
        return "Code that was not followed may take a step."
    if may_yet_step(entry):
        return "A branch that no analysed pass takes may take a step."
    if entry.function is not None:
        return f"No caller of the code at {entry.function.place()} is in sight, and one may take a step."
    return ""


def shows_every_backward(entry: Entry) -> bool:
    return entry.complete and entry.finished and not may_yet_call_backward(entry)


def leaves_lent(escape: Escape) -> list[Tensor]:
    """The tensors that were handed to code out of sight, which may update them."""
    given = (*escape.parameters, *(value for value in escape.objects if isinstance(value, Tensor)))
    return [tensor.storage.data_of or tensor for tensor in given]
