"""Which of the user's lines each backward belongs to."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import sys
from types import CodeType, FrameType

from . import channel, places
from .places import Place

# Lightning and transformers run the backward of what these return, so there it belongs to the `return`.
_HOOKS = ("training_step", "compute_loss")


class Coverage:
    def __init__(self) -> None:
        self._hooks: dict[CodeType, FrameType] = {}  # hooks that computed a loss since the last backward
        self._returns: list[Place] = []
        self._inner: dict[Place, None] = {}  # backward calls nested in the running one
        self._sent: dict[tuple[Place, ...], bool] = {}

    def note_scalar(self, frame: FrameType | None) -> None:
        """Keep the frame of each running hook, to learn later which `return` it took."""
        while frame is not None:
            if frame.f_code.co_name in _HOOKS and places.is_users(frame):
                self._hooks[frame.f_code] = frame
            frame = frame.f_back

    def note_inner_backward(self) -> None:
        if place := places.here(sys._getframe()):
            self._inner[place] = None

    def before_backward(self) -> None:
        hooks, self._hooks = self._hooks, {}
        running = set(places.frames()) if hooks else ()
        ended = (frame for frame in hooks.values() if frame not in running)
        self._returns = list(filter(None, map(_return_of, ended)))

    def after_backward(self, stack: list[Place], has_raised: bool = False) -> list[Place]:
        """Report the backward, and return all the places that it belongs to."""
        returns, inner, self._returns, self._inner = self._returns, list(self._inner), [], {}
        every = (*stack, *returns, *inner)
        if self._sent.get(every) != has_raised:
            self._sent[every] = has_raised
            channel.send("backward", stack=stack, returns=returns, inner=inner, has_raised=has_raised)
        return list(every)


def _return_of(frame: FrameType) -> Place | None:
    return _return_before(frame.f_code, places.path_of(frame.f_code.co_filename), frame.f_lasti)


@functools.lru_cache(maxsize=None)
def _return_before(code: CodeType, path: str, instruction: int) -> Place | None:
    """The `return` that a frame took. Its last line may be that of a `with` or `finally` around it."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
    except (SyntaxError, ValueError):
        return None
    returns = [
        (node.lineno, node.end_lineno or node.lineno) for node in nodes if isinstance(node, ast.Return)
    ]
    lines = [line for start, line in dis.findlinestarts(code) if line and start <= instruction]
    found = ((first, last) for line in reversed(lines) for first, last in returns if first <= line <= last)
    return next(((path, first, last, None, None) for first, last in found), None)
