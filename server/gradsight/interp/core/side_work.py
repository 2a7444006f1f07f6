"""Costly calls that do not train, such as validation, are sampled like a loop. That is no cut-off."""

from __future__ import annotations

from dataclasses import dataclass

from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.events import Backward, Clear, GradientAccess, NotTaken, Step
from gradsight.domain.guards import ASSUMED, UNSURE
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Event
from gradsight.domain.values import Dict, Function, Instance, Seq, Value
from gradsight.index.effects import Effect
from gradsight.interp.state import Interpreter

_TRAINING = (Backward, Step, Clear, GradientAccess)
_COSTLY = 1_000  # steps; cheaper calls are not tracked
MAX_DEPTH = 3
# How often a costly function is followed from one place, and the part of an entry's steps that it may take.
IN_TRAINING = (4, 0.15)
IN_INFERENCE = (2, 0.03)


@dataclass
class Account:
    """The costly calls of one function from one place."""

    calls: int = 0
    steps: int = 0
    trains: bool = False  # one of them did
    matters: bool = False  # one of them trained, or gave back an object, a batch or a graph


def note(run: Interpreter, function: Function, steps: int, first_event: int, result: Value) -> None:
    if steps >= _COSTLY:
        account = run.memo.setdefault(_key(run, function), Account())
        account.calls, account.steps = account.calls + 1, account.steps + steps
        account.trains = account.trains or _trains(run, run.entry.events[first_event:])
        account.matters = (
            account.matters
            or account.trains
            or bool(run.call_graph.facts(function.node).stores and function.owner)
            or _may_train(result)
        )


def _trains(run: Interpreter, events: list[Event]) -> bool:
    """Whether the events train, counting skipped branches that a later epoch may take."""
    waiting = [site for event in events if isinstance(event, NotTaken) for site in event.branch]
    return any(isinstance(event, _TRAINING) for event in events) or run.call_graph.may(
        Effect.BACKWARD, waiting
    )


def account_of(run: Interpreter, function: Function) -> Account | None:
    found: Account | None = run.memo.get(_key(run, function))
    return found


def is_seen_enough(run: Interpreter, account: Account) -> bool:
    return not account.matters and account.calls > 1 and account.steps > run.budget.side_work


def is_too_costly(run: Interpreter, account: Account) -> bool:
    """Whether further calls would use up the entry's steps, as those of a large network may."""
    calls, share = IN_TRAINING if run.entry.may_differentiate else IN_INFERENCE
    if account.trains or account.calls < calls:
        return False
    return bool(account.steps > max(run.budget.entry * share, account.calls * run.budget.side_work))


def _key(run: Interpreter, function: Function) -> tuple[object, ...]:
    return "side work", run.here.node, function.node, run.entry, bool(run.modes.grad & run.pc)


def _may_train(value: Value, depth: int = 0) -> bool:
    for _, option in options(value):
        if isinstance(option, (Seq, Dict)):
            parts = option.values if isinstance(option, Seq) else option.entries.values()
            if depth >= MAX_DEPTH or any(_may_train(part, depth + 1) for part in parts):
                return True
        elif isinstance(option, (Instance, Function)) or _is_batch_or_graph(option):
            return True
    return False


def _is_batch_or_graph(value: Value) -> bool:
    tensor = tensor_behind(value)
    return bool((isinstance(value, Tensor) and value.shape) or (tensor and tensor.grad & ASSUMED & ~UNSURE))
