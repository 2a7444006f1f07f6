"""Why a tensor surely has no gradient at some moment. That no backward was seen to reach it is not enough."""

from __future__ import annotations

import ast
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from gradsight.diagnostics.backwards import for_root
from gradsight.domain.events import Backward, Clear, Escape, GradientAccess, NotTaken
from gradsight.domain.gradient_events import EmptyGradientRead, GradientAsked, GradientKept, UnreachedInput
from gradsight.domain.guards import ASSUMED, KNOWN, TRUE, UNSURE, Guard
from gradsight.domain.tape import any_of, reach
from gradsight.domain.tensors import Node, Snapshot, Tensor
from gradsight.domain.trace import Entry, Event, LoopPass, Trace
from gradsight.index.effects import Effect
from gradsight.syntax.files import FunctionNode, Site
from gradsight.syntax.navigation import argument, callee_name

MAX_COPIES = 4  # slices or copies that are followed back to the original tensor


class Reason(Enum):
    NON_LEAF = auto()
    NOT_REQUIRED = auto()  # it does not require grad
    LATE = auto()  # it was made to require grad only after the forward
    EARLY = auto()  # no backward has run yet
    CLEARED = auto()
    COPY = auto()  # it is a copy or a slice, and the forward used the original
    UNUSED = auto()  # the outputs of `autograd.grad` do not depend on it


class Absence(NamedTuple):
    reason: Reason
    runs: Guard
    cause: Site | None
    backward: Backward | None = None  # the backward that was meant to fill `.grad`
    clear: Clear | None = None
    is_input: bool = False  # it is an input of the model, not an activation
    needs_device: bool = False  # it is a non-leaf only off the CPU, where `.to(device)` copies


class Gradients:
    def __init__(self, trace: Trace, entry: Entry) -> None:
        self.trace, self.entry = trace, entry

    @cached_property
    def _position(self) -> dict[Event, int]:
        return {event: index for index, event in enumerate(self.entry.events)}

    @cached_property
    def _events(self) -> list[Event]:
        kinds = (Backward, Clear, Escape, NotTaken, GradientKept, GradientAsked)
        return [event for event in self.entry.events if isinstance(event, kinds)]

    def _before(self, event: Event) -> list[Event]:
        return [other for other in self._events if self._position[other] < self._position[event]]

    def is_shown_later(self, read: EmptyGradientRead) -> bool:
        """Whether the program reads the same gradient elsewhere."""
        reads = (e for e in self.entry.all(GradientAccess) if e.leaf is read.value.tensor)
        return any(other.at.site != read.at.site for other in reads)

    def of_read(self, read: EmptyGradientRead) -> Absence | None:
        value, past = read.value, self._before(read)
        tensor, runs = value.tensor, read.at.guard & read.empty
        filling = [e for e in past if isinstance(e, Backward) and e.function != "autograd.grad"]
        if any(map(_fails, filling)) or _is_kept(tensor, past):
            return None
        is_computed = value.node is not None and value.node.leaf is not tensor and bool(value.grad)
        # Unknown code that a backward went through is a layer, and layers do not call `retain_grad()`.
        layers = {node.site for event in filling for node in event.reached} if is_computed else set()
        if _is_handed_on(value, [event for event in past if event.at.site not in layers]):
            return None
        last = next((event for event in reversed(filling) if event.at.guard & runs), None)
        if is_computed:
            # A backward with `inputs=` fills the `.grad` of non-leaves too.
            limited = {event.at.site for event in past if isinstance(event, GradientKept)}
            passing = [
                event for event in filling if value.node in event.reached and event.at.site not in limited
            ]
            return self._non_leaf(value, runs, passing[-1] if passing else None)
        if not self._is_made_in_sight(tensor) and not any(_clears(event, tensor) for event in past):
            return None
        if not value.grad & runs:
            if value.node is None and (last is not None or self.entry.complete):
                cause = tensor.cut.site if tensor.cut else tensor.site
                return Absence(Reason.NOT_REQUIRED, runs, cause, last)
            return None
        if (
            last is not None
            and (asked := _asked_after(tensor, last, past))
            and value.node not in last.reached
        ):
            if not any(tensor in event.leaves for event in filling):
                return Absence(Reason.LATE, runs, asked.at.site, last)
        return self._unfilled(read, past, filling) if self._sees_all_backwards(past) else None

    def _is_made_in_sight(self, tensor: Tensor) -> bool:
        """Whether the tensor is new. An uncalled function may get tensors that have gradients already."""
        return self.entry.function is None or (
            tensor.born is not TRUE and tensor.born.implies(self.entry.guard)
        )

    def _sees_all_backwards(self, past: list[Event]) -> bool:
        waits = any(isinstance(event, NotTaken) and Effect.BACKWARD in event.effects for event in past)
        return self.entry.complete and not waits

    def _non_leaf(self, value: Snapshot, runs: Guard, last: Backward | None) -> Absence | None:
        tensor, node = value.tensor, value.node
        if node is None or not node.edges or self.trace.has_gradient_hooks:
            return None
        asked = (event.tensor.site for event in self.entry.all(GradientAsked))
        if not value.grad & KNOWN and tensor.site in asked:
            return None  # an unknown call's results are treated as leaves, so it is no layer
        sameness = _sameness(tensor)
        if sameness is _Sameness.PERHAPS:
            return None
        leaves = (each.leaf for each in reach([(TRUE, node)]) if each.leaf is not None)
        is_input = _is_update(node.site) or not any(leaf.is_parameter for leaf in leaves)
        is_input |= tensor.storage.origin is not tensor.storage and len(node.edges) == 1
        runs &= value.grad & any_of(guard for guard, _ in node.edges)
        needs_device = sameness is _Sameness.ON_CPU
        return Absence(Reason.NON_LEAF, runs, node.site, last, None, is_input, needs_device)

    def _unfilled(
        self, read: EmptyGradientRead, past: list[Event], filling: list[Backward]
    ) -> Absence | None:
        tensor, runs = read.value.tensor, read.at.guard & read.empty & read.value.grad
        clears = [event for event in past if isinstance(event, Clear) and _clears(event, tensor)]
        if not all(map(_sets_to_none, clears)):
            return None
        # Code out of sight may run a backward on any graph that it is given, or on a model that it has kept.
        escapes = [event for event in past if isinstance(event, Escape)]
        is_lent = any(tensor in event.parameters for event in escapes)
        handed = [event for event in escapes if event.nodes or is_lent]
        if not filling and not handed and self._is_made_in_sight(tensor):
            later = self.entry.events[self._position[read] :]
            backward = next((e for e in later if isinstance(e, Backward) and tensor in e.leaves), None)
            return Absence(Reason.EARLY, runs, None, backward)
        filled = [event for event in filling if tensor in event.leaves]
        since = [
            c
            for c in clears
            if filled and self._position[c] > self._position[filled[-1]] and c.at.guard & runs
        ]
        if not since or not _always_precedes(since[-1], read):
            return None
        start = self._position[since[-1]]
        runs &= ~any_of(event.at.guard for event in (*filling, *handed) if self._position[event] > start)
        return Absence(Reason.CLEARED, runs, since[-1].at.site, clear=since[-1])

    def of_input(self, event: UnreachedInput) -> Absence | None:
        value, backward, past = event.value, event.backward, self._before(event)
        tensor = value.tensor
        runs = event.at.guard & any_of(root.value.grad for root in backward.roots)
        if _fails(backward) or _is_handed_on(value, past):
            return None
        if not value.grad & runs:
            if value.node is not None or not self._is_made_in_sight(tensor):
                return None
            return Absence(Reason.NOT_REQUIRED, runs, tensor.cut.site if tensor.cut else tensor.site)
        if asked := _asked_after(tensor, backward, past):
            return Absence(Reason.LATE, runs, asked.at.site)
        given = input_of(event)
        if value.node is None or _sameness(tensor) is not _Sameness.NEVER:
            return None
        if value.node.site == given or _is_later_copy(value.node, backward):
            return Absence(Reason.COPY, runs, value.node.site)
        return Absence(Reason.UNUSED, runs, tensor.site) if self._is_whole(event, past) else None

    def _is_whole(self, event: UnreachedInput, past: list[Event]) -> bool:
        """Whether the tape surely has every path to the input. A sampled loop leaves out items of a list."""
        given = input_of(event)
        if given is None or not isinstance(given.node, ast.Name) or event.value.tensor.is_parameter:
            return False
        has_gaps = any(not node.edges and node.leaf is None for node in event.backward.reached)
        is_handed_on = any(isinstance(other, Escape) and other.nodes for other in past)
        is_in_sight = self.entry.complete and self._is_made_in_sight(event.value.tensor)
        return is_in_sight and not (has_gaps or is_handed_on or event.at.loop)


def input_of(event: UnreachedInput) -> Site | None:
    """The expression for the unreached input, if the call's `inputs` are written out."""
    given = argument(event.at.site, 1, "inputs")
    count = len(getattr(given.node, "elts", [given])) if given else 0
    return for_root(given, event.index, count)


class _Sameness(Enum):
    """Whether a conversion such as `.to()` returns the same tensor rather than a copy."""

    NEVER = auto()
    ON_CPU = auto()
    PERHAPS = auto()


def _sameness(tensor: Tensor) -> _Sameness:
    name = callee_name(tensor.site.node)
    if tensor.storage.perhaps_same_as is None or tensor.base is not None or name in ("reshape", "flatten"):
        return _Sameness.PERHAPS if name in ("contiguous", "flatten") else _Sameness.NEVER
    source = tensor.terms[0] if len(tensor.terms) == 1 else None
    if source is None:
        return _Sameness.PERHAPS
    if not source.is_leaf and _sameness(source) is _Sameness.NEVER:
        return _Sameness.NEVER if source.grad & ~UNSURE else _Sameness.PERHAPS
    if {source.dtype, tensor.dtype} == {"float", "other float"} and not source.is_parameter:
        return _Sameness.NEVER
    if (source.device, tensor.device) == ("cpu", "model"):
        return _Sameness.NEVER if name == "cuda" else _Sameness.ON_CPU
    return _Sameness.PERHAPS


def _fails(backward: Backward) -> bool:
    """Whether the backward itself raises. Then that is the finding, and the read is never reached."""
    has_graph = any(root.value.grad & ASSUMED for root in backward.roots)
    return bool(backward.overwritten or backward.refreed) or not has_graph


def _is_kept(tensor: Tensor, past: list[Event]) -> bool:
    kept = (event.tensor for event in past if isinstance(event, GradientKept))
    return any(other.storage.origin is tensor.storage.origin and not other.is_leaf for other in kept)


def _is_handed_on(value: Snapshot, past: list[Event]) -> bool:
    """Whether code out of sight got the tensor, and so may have retained, filled or enabled its gradient."""
    for event in past:
        if isinstance(event, Escape) and not value.tensor.is_parameter:
            if any(value.tensor in (held, getattr(held, "tensor", None)) for held in event.objects):
                return True
    return False


def _is_update(site: Site) -> bool:
    """Whether the statement reads a `.grad`, as the hand-written update `w = w - lr * w.grad` does."""
    return any(isinstance(node, ast.Attribute) and node.attr == "grad" for node in ast.walk(site.statement))


def _asked_after(tensor: Tensor, backward: Backward, past: list[Event]) -> GradientAsked | None:
    """The call of `requires_grad_()` on the tensor, if it came only after the forward pass."""
    asked = next((e for e in reversed(past) if isinstance(e, GradientAsked) and e.tensor is tensor), None)
    if asked is None or not backward.reached:
        return None
    first_uses = (node for node in backward.reached if any(parent.leaf for _, parent in node.edges))
    return asked if max((node.order for node in first_uses), default=asked.order) < asked.order else None


def _is_later_copy(node: Node, backward: Backward) -> bool:
    """Whether `node` copies or slices a tensor that the graph had already used."""
    source = node
    for _ in range(MAX_COPIES):
        if len(source.edges) != 1:
            return False
        source = source.edges[0][1]
        if source in backward.reached:
            users = [user for user in backward.reached if any(to is source for _, to in user.edges)]
            # In a loop, other passes may make the same copy, and the analysis may have seen only those.
            return any(user.order < node.order for user in users) and all(u.site != node.site for u in users)
    return False


def _clears(event: Event, tensor: Tensor) -> bool:
    return isinstance(event, Clear) and tensor in (event.parameters or ())


def _sets_to_none(clear: Clear) -> bool:
    site = clear.at.site
    if not isinstance(site.node, ast.Call):
        return isinstance(site.node, ast.Attribute) and site.node.attr == "grad"
    flag = argument(site, 0, "set_to_none")
    is_default = not site.node.args and not site.node.keywords
    is_true = flag is not None and isinstance(flag.node, ast.Constant) and flag.node.value is True
    return callee_name(site.node) == "zero_grad" and (is_default or is_true)


def _always_precedes(clear: Clear, read: EmptyGradientRead) -> bool:
    """Whether the clear surely comes before the read, even on loop passes that the analysis skipped."""
    loop: LoopPass | None = read.at.loop
    while loop is not None and loop is not clear.at.loop:
        loop = loop.outer
    if loop is clear.at.loop:
        return True
    for site in (*clear.at.callers, clear.at.site):
        for node in site.file.ancestors(site.node):
            if isinstance(node, FunctionNode):
                break
            if isinstance(node, ast.If) and any(
                isinstance(n, ast.For | ast.While) for n in site.file.ancestors(node)
            ):
                return False
    return True
