"""Which parameters a value was computed from, and where its gradient stops on the way to each."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradsight.domain.guards import ASSUMED, FALSE, UNSURE, Guard
from gradsight.domain.lineage import Lineage
from gradsight.domain.tensors import Cut, Tensor
from gradsight.domain.trace import LoopPass
from gradsight.flow.defaults import Defaults


@dataclass
class Uses:
    # The parameters that required grad at some use, each with the cut nearest to the value, if any.
    trainable: dict[Tensor, Cut | None] = field(default_factory=dict)
    frozen: dict[Tensor, None] = field(default_factory=dict)  # those that were frozen at some use
    gradients_of: set[Tensor] = field(default_factory=set)  # the leaves whose `.grad` went into it
    doubts: dict[str, None] = field(default_factory=dict)  # about the operations that the gradient reaches
    loops: set[LoopPass] = field(default_factory=set)  # in which parameters were used


def uses_of(starts: Iterable[Lineage | None], defaults: Defaults, runs: Guard) -> Uses:
    found = Uses()
    cuts: dict[Lineage, Cut | None] = dict.fromkeys(filter(None, starts))
    queue = sorted((-start.order, id(start), start) for start in cuts)
    while queue:
        lineage = heapq.heappop(queue)[2]
        if lineage.doubt and not cuts[lineage]:
            why, site = lineage.doubt
            found.doubts[f"{why}, at {site.place()}."] = None
        stopped = runs & ASSUMED & UNSURE & ~defaults.of(lineage.flows) if lineage.cut else FALSE
        for origin, there, grad in lineage.sources:
            if not (present := runs & defaults.of(there)):
                continue
            trainable = present & defaults.of(grad)
            cut = cuts[lineage] or (lineage.cut if trainable & stopped else None)
            if isinstance(origin, Lineage):
                if origin not in cuts:
                    heapq.heappush(queue, (-origin.order, id(origin), origin))
                cuts[origin] = cuts.get(origin) or cut
            elif (leaf := origin.storage.gradient_of) is not None:
                found.gradients_of.add(leaf)
            else:
                found.loops.update(filter(None, [lineage.loop]))
                if trainable:
                    found.trainable[origin] = found.trainable.get(origin) or cut
                else:
                    found.frozen[origin] = None
    return found
