"""The calls of modules in one entry: which of them train, and who set their modes."""

from __future__ import annotations

import ast
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise

from gradsight.diagnostics.imported import is_metric
from gradsight.diagnostics.mentions import names_in
from gradsight.domain.events import Backward, Clear, Escape, NotTaken, Step
from gradsight.domain.guards import TRUE, Guard
from gradsight.domain.mode_events import Forward, ModeSwitch, WeightsLoaded
from gradsight.domain.tape import reach
from gradsight.domain.tensors import Node
from gradsight.domain.trace import Entry, Event, LoopPass, Moment
from gradsight.domain.values import Instance
from gradsight.syntax.files import FunctionNode, Site
from gradsight.syntax.navigation import callee_name, operands, receiver
from gradsight.syntax.variables import stored_names

Way = tuple[Site, ...]
_CONVERSIONS = ("to", "cuda", "float", "view", "reshape", "unsqueeze", "clone")


def way_to(at: Moment) -> Way:
    return (*at.callers, at.site)


def switch_way(switch: ModeSwitch) -> Way:
    """The calls that lead to the switch, without those inside an override of `train()`."""
    way = way_to(switch.at)
    while len(way) > 1 and _is_override(way[-1]) and callee_name(way[-2].node) in ("train", "eval"):
        way = way[:-1]
    return way


def _is_override(call: Site) -> bool:
    owner = receiver(call)
    return owner is not None and callee_name(owner.node) == "super"


def call_way(forward: Forward, *anchors: Site | None) -> Way:
    """The calls that lead to the forward, without those inside a model's method such as `encode`.

    It never stops further out than a function that holds one of `anchors`.
    """
    way, scopes = way_to(forward.at), {anchor.scope for anchor in anchors if anchor is not None}
    for _ in range(forward.methods):
        if len(way) == 1 or way[-1].scope in scopes:
            break
        way = way[:-1]
    return way


class Forwards:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.all = entry.all(Forward)

    @cached_property
    def position(self) -> dict[Event, int]:
        return {event: index for index, event in enumerate(self.entry.events)}

    @cached_property
    def backwards(self) -> dict[Forward, list[Backward]]:
        """For each module call, the backward calls that go through its graph."""
        events = self.entry.all(Backward)
        reached = sorted((order, n) for n, event in enumerate(events) for order in _orders(event.reached))

        def through(made: range) -> list[Backward]:
            met = reached[bisect_left(reached, (made.start,)) : bisect_left(reached, (made.stop,))]
            return [events[n] for n in sorted({n for _, n in met})]

        return {forward: through(forward.made) for forward in self.all}

    @cached_property
    def training_sites(self) -> dict[Site, None]:
        """The backward calls, the module calls that they go through, and the calls that lead to either."""
        events = (*self.entry.all(Backward), *filter(self.backwards.get, self.all))
        return dict.fromkeys(site for event in events for site in way_to(event.at))

    @cached_property
    def _has_learned(self) -> bool:
        return any(
            isinstance(event, WeightsLoaded) or (isinstance(event, Backward) and not event.is_implied)
            for event in self.entry.events
        )

    def knows_weights(self, forward: Forward) -> bool:
        """Whether the weights are trained, loaded or pretrained. If not, the model is only tried out."""
        is_installed = forward.module.cls.opaque and forward.module.cls.site is None
        return self._has_learned or (is_installed and self.entry.function is None)

    @cached_property
    def _switches(self) -> list[ModeSwitch | Escape]:
        return sorted([*self.entry.all(ModeSwitch), *self._escapes], key=self.position.__getitem__)

    @cached_property
    def _escapes(self) -> list[Escape]:
        """The calls out of sight that may switch modes or differentiate. Layers and metrics do not."""
        starts = ((self.position[forward] + 1, forward.length) for forward in self.all)
        inside = {event for start, length in starts for event in self.entry.events[start : start + length]}
        return [e for e in self.entry.all(Escape) if e not in inside and not is_metric(e.at.site)]

    def switches(self, layer: Instance, start: int, end: int) -> Iterator[ModeSwitch | Escape]:
        """What may have set the mode of `layer` between two positions, the latest first."""
        for event in reversed(self._switches):
            if start <= self.position[event] < end and self._may_switch(event, layer):
                yield event

    def _may_switch(self, event: ModeSwitch | Escape, layer: Instance) -> bool:
        if isinstance(event, ModeSwitch):
            return event.parts is None or layer in event.parts
        return any(isinstance(held, Instance) and held.cls.find("forward") for held in event.objects)

    def last_switch(self, layer: Instance, end: int, runs: Guard) -> ModeSwitch | None:
        """The last switch of `layer` before `end`. None if code out of sight may have set the mode since."""
        last = next((event for event in self.switches(layer, 0, end) if event.at.guard & runs), None)
        is_sure = isinstance(last, ModeSwitch) and last.parts is not None and layer not in last.unsure
        return last if is_sure and isinstance(last, ModeSwitch) else None

    @cached_property
    def waiting(self) -> list[NotTaken]:
        """The branches in loops that no analysed pass entered, though a skipped pass might."""
        ran = {site.node for event in self.entry.all(ModeSwitch) for site in way_to(event.at)}
        return [
            event
            for event in self.entry.all(NotTaken)
            if event.at.loop and not event.is_ruled_out
            if ran.isdisjoint(node for site in event.branch for node in ast.walk(site.node))
        ]

    def waits_to_call(self, name: str) -> bool:
        code = (node for event in self.waiting for site in event.branch for node in ast.walk(site.node))
        return any(callee_name(node) == name for node in code)

    def _trains_in(self, loop: LoopPass | None) -> bool:
        passes = (event.at.loop for event in self.entry.all(Backward))
        return loop is not None and any(each is not None and each.lies_in(loop.loop) for each in passes)

    def prepares_a_step(self, forward: Forward) -> bool:
        """Whether it lies between a clear and a backward of its loop pass, as the losses of a step do."""
        loop, here = forward.at.loop, self.position[forward]
        parts = (e for e in self.entry.events if isinstance(e, Clear | Backward | Step))
        own = [event for event in parts if event.at.loop is loop and event.at.guard & forward.at.guard]
        return loop is not None and any(
            type(first) is Clear
            and type(then) is Backward
            and self.position[first] < here < self.position[then]
            for first, then in pairwise(own)
        )

    def is_repeated(self, forward: Forward) -> bool:
        """Whether a loop reruns the module on the same input, as Monte Carlo dropout does on purpose."""
        loop, way = forward.at.loop, way_to(forward.at)
        here = self.position[forward]
        if (_has_fixed_input(forward.at.site) and not self._trains_in(loop)) or self._rereads_data(forward):
            return True
        for other in self.all if loop and forward.inputs else ():
            if other.at.loop is not loop and way_to(other.at) == way and other.inputs == forward.inputs:
                start, end = sorted((here, self.position[other]))
                if not any(isinstance(event, Backward) for event in self.entry.events[start:end]):
                    return True
        return False

    def _rereads_data(self, forward: Forward) -> bool:
        """Whether a loop that only counts goes over the same batches again, with the same weights."""
        batches: Site | None = None  # the code that gives the batches, or the call that leads to it
        for site in reversed(way_to(forward.at)):
            batches = batches and site
            for loop, source in _loops_around(site):
                if batches is None and callee_name(source) != "range":
                    batches = site.at(source)
                elif batches is not None:
                    given = names_in([batches.node, getattr(site.node, "func", site.node)])
                    if callee_name(source) != "range" or not given.isdisjoint(stored_names(ast.walk(loop))):
                        return False
                    changes = (e for e in self.entry.events if isinstance(e, Backward | WeightsLoaded))
                    ways = (each for event in changes for each in way_to(event.at))
                    return not any(loop in each.file.ancestors(each.node) for each in ways)
        return False

    @cached_property
    def _escaped(self) -> list[int]:
        handed = reach((TRUE, node) for event in self._escapes for node in event.nodes)
        return _orders(handed)

    def escapes(self, forward: Forward) -> bool:
        """Whether code out of sight is given the graph of this call."""
        return _meets(self._escaped, forward.made)


def _has_fixed_input(call: Site) -> bool:
    """Whether the innermost loop around `call` only counts, and changes nothing that the call is given."""
    kinds = ast.For | ast.While | ast.ListComp | ast.GeneratorExp | FunctionNode
    loop = next((node for node in call.file.ancestors(call.node) if isinstance(node, kinds)), None)
    head = loop.generators[-1] if isinstance(loop, ast.ListComp | ast.GeneratorExp) else loop
    if loop is None or not isinstance(head, ast.For | ast.comprehension) or callee_name(head.iter) != "range":
        return False
    changed = stored_names(ast.walk(loop))
    given = [node for part in operands(call) for node in ast.walk(part.node)]
    is_fetched = any(isinstance(n, ast.Call) and callee_name(n) not in _CONVERSIONS for n in given)
    return bool(given) and not is_fetched and changed.isdisjoint(getattr(node, "id", "") for node in given)


def _loops_around(site: Site) -> Iterator[tuple[ast.AST, ast.expr]]:
    """The loops of its function around `site`, innermost first, each with what it goes over."""
    for node in site.file.ancestors(site.node):
        if isinstance(node, FunctionNode):
            return
        for head in reversed(getattr(node, "generators", [node])):
            if isinstance(head, ast.For | ast.comprehension):
                yield node, head.iter


def _orders(nodes: Iterable[Node]) -> list[int]:
    """The nodes' creation order. Leaves are left out, because later graphs reuse a leaf's node."""
    return sorted(node.order for node in nodes if node.edges)


def _meets(orders: list[int], made: range) -> bool:
    index = bisect_left(orders, made.start)
    return index < len(orders) and orders[index] in made
