"""What a trace shows a program to do, as plain data. A safe fix must leave all of it as it is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from gradsight.domain.events import Backward, Bind, Clear, Escape, LossCall, Read, Step
from gradsight.domain.tensors import Snapshot
from gradsight.domain.trace import Trace
from gradsight.syntax.files import Site


class Aspect(Enum):
    """A kind of behaviour. Its value completes "check ..." in the title of a fix that changes it."""

    FLOW = "the gradients: less of the graph gets one"
    HANDED_GRAPH = "the code that is handed a graph, and no longer would be"
    LEAF = "the gradients: other tensors get one"
    UPDATE = "the steps and the clearing of gradients, which change"
    VALUE = "the losses and what is read from tensors, which change"


# A fix may add an operation to the graph, so these aspects may gain lines, though not lose any.
MAY_GROW = (Aspect.FLOW, Aspect.HANDED_GRAPH)


@dataclass
class Fact:
    """Something that holds on some lines of one file."""

    aspect: Aspect
    path: Path
    detail: str = ""
    lines: list[int] = field(default_factory=list)


def behaviour_of(trace: Trace) -> list[Fact]:
    lines: dict[tuple[Aspect, Path, str], set[int]] = defaultdict(set)
    for aspect, sites, detail in _happenings(trace):
        for site in set(sites):
            lines[aspect, site.file.path, detail].add(site.node.lineno)
    return [Fact(*key, sorted(found)) for key, found in lines.items()]


def _happenings(trace: Trace) -> Iterator[tuple[Aspect, Iterable[Site], str]]:
    for entry in trace.entries:
        for event in entry.events:
            here = [event.at.site]
            if isinstance(event, Backward):
                # Ignore nodes reached only on UNSURE runs: there a write also leads to the history that it
                # overwrote.
                sure = (node for node, guard in event.reached.items() if guard.holds_beside_unsure())
                yield Aspect.FLOW, (node.site for node in sure), ""
                yield Aspect.LEAF, (leaf.site for leaf in event.leaves), ""
            elif isinstance(event, Escape) and event.nodes:
                yield Aspect.HANDED_GRAPH, here, ""
            elif isinstance(event, Step | Clear):
                yield Aspect.UPDATE, here, type(event).__name__
            elif isinstance(event, LossCall):
                yield Aspect.VALUE, here, event.reduction
            elif isinstance(event, Bind | Read) and (detail := _exactly(event.value)):
                yield Aspect.VALUE, here, detail


def _exactly(value: Snapshot) -> str:
    """The value's shape as text, or "" unless every size is known."""
    return str(value.shape) if all(type(size) is int for size in value.shape) else ""
