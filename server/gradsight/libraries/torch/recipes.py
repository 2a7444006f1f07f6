"""Writing down what each operation was given, for an analysis that hover or the flow may ask about."""

from __future__ import annotations

from gradsight.domain import shapes
from gradsight.domain.applications import Application
from gradsight.domain.recipes import Operand
from gradsight.domain.tensors import Snapshot, Tensor
from gradsight.domain.values import Call, Value
from gradsight.interp import recording
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch.operands import Match
from gradsight.libraries.torch.shape_rules import REDUCTIONS, reduction_dim

LAYERS = frozenset("linear embedding conv1d conv2d conv3d conv_transpose1d conv_transpose2d".split())
_BINARY = frozenset({"add", "sub", *recording.SCALING})


def note(run: Interpreter, name: str, found: Match, call: Call, result: Tensor) -> None:
    recording.note_recipe(run, name, _operands(name, found, call), result, _option(name, call))
    run.trace.applications.add(Application(name, found.tensors, result, call))
    first = found.tensors[0]
    if name in LAYERS and not first.is_parameter and shapes.least_rank(first.shape) > (name == "linear"):
        run.trace.recipes.batch_sizes.add(first.shape[0])
    _keep_from_summaries(run, result)


def note_in_place(run: Interpreter, name: str, found: Match, call: Call) -> None:
    """Record an in-place operation. It has already run, so the first operand comes from an earlier record."""
    recipes, target = run.trace.recipes, found.tensors[0]
    earlier = target, len(target.storage.writes) - 1
    made = recipes.made.get(earlier)
    before = recipes.overwritten.get(earlier) or (made.result.seen if made else None)
    # After a write under no_grad, the target keeps its old graph, which no recipe can express.
    if before is not None and not before.grad & run.pc & ~run.modes.grad:
        operands = [
            Operand(target, before) if index == 0 or given.value is target else given
            for index, given in enumerate(_operands(name, found, call))
        ]
        recording.note_recipe(run, name, operands, target, _option(name, call), in_place=True)
        _keep_from_summaries(run, target)


def _operands(name: str, found: Match, call: Call) -> list[Operand]:
    if name in _BINARY and (first := call.get(0, "input")) and (second := call.get(1, "other")):
        return [recording.operand(first), recording.operand(second)]
    return [Operand(tensor, Snapshot.of(tensor), there) for there, tensor in found.operands]


def _option(name: str, call: Call) -> Value | None:
    if name in REDUCTIONS:
        return reduction_dim(name, call)
    return call.get(None, "alpha", "rounding_mode") if call.kwargs else None


def _keep_from_summaries(run: Interpreter, result: Tensor) -> None:
    """Stop a call that computes a loss from being replayed, which would lose its recipes.

    A call that adds to `run.memo` is never replayed.
    """
    if result.loss and shapes.rank(result.shape) in (0, 1):
        run.memo["part of a loss", result] = True
