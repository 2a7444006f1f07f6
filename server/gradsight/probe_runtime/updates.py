"""What becomes of the gradients of one backward: whether they are used, and whether the weights move."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Iterable

import torch

from . import channel
from .tape import has_values, is_nonzero

_AT_ONCE = 1 << 18
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(weight: Any) -> list[int] | None:
    """A hash of the weight's bits. A copy doubles the memory, and the version also counts a step of 0."""
    weight = weight.detach()
    weight = torch.view_as_real(weight) if weight.is_complex() else weight
    if not has_values(weight) or not weight.untyped_storage().size():
        return None
    bits, factors = weight.reshape(-1).view(_INTEGERS[weight.element_size()]), _factors(weight.device)
    if weight.element_size() == 8:  # hash in halves, or two flipped signs would cancel
        bits = bits.contiguous().view(torch.int32)
    return torch.stack([(part * factors[: len(part)]).sum() for part in bits.split(_AT_ONCE)]).tolist()


@functools.lru_cache(maxsize=None)
def _factors(device: torch.device) -> torch.Tensor:
    own = torch.Generator("cpu").manual_seed(0)
    return (torch.randint(1 << 61, (_AT_ONCE,), generator=own, device="cpu") * 2 + 1).to(device)


class _Open:
    def __init__(self, leaf: Any, is_zero: bool) -> None:
        self.leaf, self.before, self.is_zero = weakref.ref(leaf), fingerprint(leaf), is_zero
        self.was_read = False
        self.is_untouched = False  # the program has not read the gradient since it was seen to be there

    def moved(self) -> bool | None:
        leaf = self.leaf()
        now = None if leaf is None or self.before is None else fingerprint(leaf)
        return None if now is None else now != self.before

    def is_cleared(self) -> bool:
        leaf = self.leaf()
        if leaf is None or leaf.grad is None:
            return True
        return not self.is_zero and has_values(leaf.grad) and not is_nonzero(leaf.grad)

    def was_cleared_lately(self) -> bool:
        """Whether the gradient was cleared. Its values are checked again only after the program reads it."""
        if self.is_untouched:
            return getattr(self.leaf(), "grad", None) is None
        self.is_untouched = True
        return self.is_cleared()


class Updates:
    """Follows each leaf until an optimizer steps with its gradient, or that is cleared."""

    def __init__(self, flow: str) -> None:
        self._flow = flow
        self._open: dict[int, _Open] = {}  # by identity
        self._idle: dict[int, _Open] = {}  # leaves without a gradient, by number; any next step closes them
        self._numbers: dict[int, int] = {}  # each leaf's number in the flow
        self._outcomes: list[tuple[int, bool, bool | None, int | None]] = []
        self._has_seen_step = False

    def follow(self, leaf: Any, number: int, is_zero: bool) -> None:
        self._numbers[id(leaf)] = number
        if id(leaf) not in self._open:
            self._open[id(leaf)] = _Open(leaf, is_zero)

    def follow_idle(self, leaf: Any, number: int) -> None:
        self._idle[number] = _Open(leaf, is_zero=True)

    def note_read(self, leaf: Any) -> None:
        """The program reads its `.grad`. Moving without such a read, as an EMA does, is no update."""
        if id(leaf) in self._open:
            self._open[id(leaf)].was_read, self._open[id(leaf)].is_untouched = True, False

    def before_backward(self, held: set[int]) -> None:
        for key, entry in list(self._open.items()):
            if entry.was_cleared_lately() or (entry.was_read and key not in held and entry.moved()):
                self._close_without_step(key)

    def before_step(self, weights: Iterable[int]) -> None:
        for key in weights:
            if key in self._open and self._open[key].is_cleared():
                self._close_without_step(key)

    def after_step(self, weights: Iterable[int], optimizer: int) -> None:
        self._has_seen_step = True
        self._close_idle()
        for key in weights:
            if key in self._open:
                self._outcomes.append((self._numbers[key], True, self._open.pop(key).moved(), optimizer))

    def conclude(self, held: set[int], has_finished: bool) -> None:
        """Close the open leaves, except those that a run stopped by the probe might still have used."""
        self.before_backward(held)
        self._close_idle()
        for key in list(self._open):
            if has_finished or (self._has_seen_step and key not in held):
                self._close_without_step(key)

    def send(self) -> None:
        if self._outcomes:
            channel.send("updates", flow=self._flow, outcomes=self._outcomes)
            self._outcomes = []

    def _close_idle(self) -> None:
        self._outcomes += [(number, False, entry.moved(), None) for number, entry in self._idle.items()]
        self._idle = {}

    def _close_without_step(self, key: int) -> None:
        entry = self._open.pop(key)
        moved = entry.moved()
        self._outcomes.append((self._numbers[key], bool(moved) and entry.was_read, moved, None))
