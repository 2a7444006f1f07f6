"""For each weight of a trace: who holds it, who updates it, and whether a backward reaches it.

Each answer is over all runs and all entries, so what is absent here is absent under every option.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

from gradsight.diagnostics.certainty import Verdict, judge
from gradsight.diagnostics.completeness import leaves_lent
from gradsight.diagnostics.mentions import Code
from gradsight.domain.choices import options
from gradsight.domain.events import Backward, Escape, GradientAccess, Step
from gradsight.domain.guards import ASSUMED, FALSE, UNSURE, Guard
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Trace
from gradsight.domain.values import Dict, Instance, Seq, Value
from gradsight.domain.weights import ModuleCall
from gradsight.libraries.torch.modules import is_module, members
from gradsight.syntax.files import Site

MAX_NESTING = 3  # levels of plain lists and dicts that are searched


def alternatives(value: Value | None) -> list[Value]:
    return [] if value is None else [option for _, option in options(value)]


def is_weight(value: Value) -> bool:
    return isinstance(value, Tensor) and value.is_parameter


def children(module: Instance) -> list[Value]:
    """The direct submodules and parameters that the module has when the trace ends, on any run."""
    held = (option for _, _, member in members(module) for option in alternatives(member))
    return [value for value in held if is_module(value) or is_weight(value)]


def in_plain_container(value: Value, depth: int = 0) -> Iterator[Value]:
    """The modules and parameters in a list, tuple or dict."""
    if isinstance(value, Seq | Dict) and depth < MAX_NESTING:
        for item in value.values if isinstance(value, Seq) else value.entries.values():
            for option in alternatives(item):
                is_part = is_module(option) or is_weight(option)
                yield from [option] if is_part else in_plain_container(option, depth + 1)


class Weights:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.facts = trace, trace.weights
        self._inside: dict[Value, dict[Value, None]] = {}

    def parts_of(self, value: Value) -> dict[Value, None]:
        """The value itself, and all submodules and parameters that torch would register in it."""
        if value not in self._inside:
            found = self._inside[value] = {value: None}
            for child in children(value) if isinstance(value, Instance) and is_module(value) else ():
                found.update(self.parts_of(child))
        return self._inside[value]

    def tensors_of(self, *values: Value) -> list[Tensor]:
        parts = {part: None for value in values for part in self.parts_of(value)}
        return [part for part in parts if isinstance(part, Tensor) and part.is_parameter]

    @cached_property
    def code(self) -> Code:
        return Code(self.trace)

    @cached_property
    def backwards(self) -> list[Backward]:
        return [event for event in self.trace.all(Backward) if not event.is_implied]

    @cached_property
    def steps(self) -> list[Step]:
        return self.trace.all(Step)

    @cached_property
    def held(self) -> dict[Tensor, Guard]:
        """For each parameter, the runs on which some optimizer has it."""
        found: dict[Tensor, Guard] = {}
        for handover in self.facts.handovers:
            for there, seen in handover.given:
                found[seen.tensor] = found.get(seen.tensor, FALSE) | (there & handover.at.guard)
        for step in self.steps:
            for tensor, there in (step.parameters or {}).items():
                if tensor not in found:
                    found[tensor] = there & step.at.guard
        return found

    @cached_property
    def reached(self) -> dict[Tensor, list[Backward]]:
        """The backward calls that add to each leaf's `.grad`."""
        found: dict[Tensor, list[Backward]] = {}
        for event in self.backwards:
            for leaf in event.leaves:
                found.setdefault(leaf, []).append(event)
        return found

    @cached_property
    def differentiated(self) -> set[Tensor]:
        """The leaves that any backward reaches, even if `.grad` stays empty, as with `autograd.grad`."""
        return {node.leaf for event in self.backwards for node in event.reached if node.leaf}

    @cached_property
    def listed(self) -> set[Tensor]:
        return {tensor for listing in self.facts.listings for tensor in listing.tensors}

    @cached_property
    def lent(self) -> set[Tensor]:
        return {tensor for escape in self.trace.all(Escape) for tensor in leaves_lent(escape)}

    @cached_property
    def accessed(self) -> set[Tensor | None]:
        """The leaves whose `.grad` the program uses. None stands for unknown ones."""
        return {event.leaf for event in self.trace.all(GradientAccess)}

    @cached_property
    def calls(self) -> dict[Value, list[ModuleCall]]:
        found: dict[Value, list[ModuleCall]] = {}
        for call in self.facts.calls:
            found.setdefault(call.module, []).append(call)
        return found

    @cached_property
    def optimized_modules(self) -> dict[Instance, None]:
        """The modules that were handed to an optimizer whole, and their submodules."""
        found: dict[Instance, None] = {}
        for listing in self.facts.listings:
            if listing.module not in found and any(tensor in self.held for tensor in listing.tensors):
                if all(tensor in self.held or not self.is_trainable(tensor) for tensor in listing.tensors):
                    parts = self.parts_of(listing.module)
                    found.update((part, None) for part in parts if isinstance(part, Instance))
        return found

    @cached_property
    def has_unseen_optimizer(self) -> bool:
        """Whether an optimizer with unknown parameters steps, or a framework makes its own."""
        is_framework = not self.facts.handovers and any(not e.at.entry.complete for e in self.backwards)
        return is_framework or any(step.parameters is None for step in self.steps)

    def may_be_held(self, tensor: Tensor) -> Guard:
        return self.held.get(tensor, tensor.born if self.has_unseen_optimizer else FALSE)

    def is_trainable(self, tensor: Tensor) -> bool:
        """Whether it requires grad at the end of every run, assuming that no unseen code froze it."""
        return (tensor.born & ASSUMED).implies(tensor.grad)

    def is_only_evaluated(self, module: Value) -> bool:
        """Whether it only runs in eval mode, like a pretrained critic that gradients pass through."""
        calls = [call for call in self.calls.get(module, ()) if call.grad_mode & call.at.guard]
        return bool(calls) and all(call.is_evaluating for call in calls)

    def when_reached(self, tensors: Iterable[Tensor]) -> Verdict | None:
        """The runs on which one of them gets a gradient from code in sight."""
        arrivals = (event.leaves[leaf] for leaf in tensors for event in self.reached.get(leaf, ()))
        return next(filter(None, map(self.on_runs, arrivals)), None)

    def on_runs(self, runs: Guard) -> Verdict | None:
        """The verdict for a fault that raises nothing, and happens on all of `runs`."""
        verdict = judge(self.trace, runs, runs & ASSUMED & ~UNSURE)
        return verdict and verdict._replace(is_certain=False)

    def optimizer_of(self, tensors: Iterable[Tensor]) -> Site | None:
        """The place where one of `tensors` is first given to an optimizer."""
        wanted = set(tensors)
        takers = (h for h in self.facts.handovers if any(seen.tensor in wanted for _, seen in h.given))
        return next((handover.at.site for handover in takers), None)
