"""Grouping parameters into the largest modules whose parameters all fare alike."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from gradsight.domain.guards import Guard
from gradsight.domain.lineage import Sampling
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import LoopPass
from gradsight.domain.values import Instance, Unknown, Value
from gradsight.flow.defaults import Defaults
from gradsight.flow.names import Names
from gradsight.libraries.installed.building import SUMMARISED
from gradsight.libraries.torch.modules import is_module
from gradsight.syntax.files import Site


class Part(NamedTuple):
    """A module or one parameter."""

    name: str
    site: Site | None
    leaves: list[Tensor]


class Counter(NamedTuple):
    """Counts torch's parameters, as they are at one backward."""

    sampling: Sampling
    defaults: Defaults
    runs: Guard
    loop: LoopPass | None

    def of(self, leaf: Tensor) -> int | None:
        if (making := leaf.making) is None:
            return 0
        there = self.runs & self.defaults.of(making.there)
        if not there:
            return 0
        return making.tensors if there is self.runs and self.sampled_loop(leaf) is None else None

    def total(self, leaves: list[Tensor]) -> int | None:
        counts = list(map(self.of, leaves))
        return None if None in counts else sum(filter(None, counts))

    def is_absent(self, leaf: Tensor) -> bool:
        return leaf.is_parameter and self.of(leaf) == 0

    def sampled_loop(self, leaf: Tensor) -> Site | None:
        """The loop that made the leaf, if its skipped passes would make more parameters."""
        made = leaf.making and leaf.making.loop
        while made is not None:
            if made.number in self.sampling.passes and not (self.loop and self.loop.lies_in(made.loop)):
                return made.loop
            made = made.outer
        return None


def parts_of(
    answers: Mapping[Tensor, Hashable], names: Names, counter: Counter, is_exact: bool
) -> list[Part]:
    """The groups, in the order of `answers`. `is_exact` splits modules that may hold unknown layers."""
    held = {
        module: [leaf for leaf in names.parameters_in(module) if _counts(leaf, answers, counter, is_exact)]
        for module in names.modules
    }
    left, parts = dict(answers), []
    for module in sorted(held, key=lambda m: (-len(held[m]), names.depths[m], -_size(names, m, set()))):
        leaves = held[module]
        if not leaves or not all(leaf in left and left[leaf] == left[leaves[0]] for leaf in leaves):
            continue
        if not (is_exact and _may_hide_layers(names, module, set())):
            parts.append(Part(names.found[module], module.site, leaves))
            for leaf in leaves:
                del left[leaf]
    alone: dict[tuple[str, Hashable], Part] = {}
    for leaf, answer in left.items():
        owners = [module for module, leaves in held.items() if leaf in names.parameters_in(module)]
        owner = min(owners, key=lambda module: len(names.parameters_in(module)[leaf]), default=None)
        name = names.found[owner] + names.parameters_in(owner)[leaf] if owner else names.of(leaf, leaf.site)
        alone.setdefault((name, answer), Part(name, leaf.site, [])).leaves.append(leaf)
    place = {leaf: index for index, leaf in enumerate(answers)}
    return sorted((*parts, *alone.values()), key=lambda part: min(map(place.__getitem__, part.leaves)))


def _counts(leaf: Tensor, answers: Mapping[Tensor, Hashable], counter: Counter, is_exact: bool) -> bool:
    """Whether the leaf counts for its module. An unknown attribute that is never called is seldom a layer."""
    if leaf in answers:
        return True
    return not counter.is_absent(leaf) and (
        is_exact or leaf.making is None or leaf.making.tensors is not None
    )


def _size(names: Names, module: Value, seen: set[Value]) -> int:
    """The number of modules in it, so that a wrapper is preferred to the module that it wraps."""
    seen.add(module)
    inner = (part for _, part in names.members(module) if is_module(part) and part not in seen)
    return 1 + sum(_size(names, part, seen) for part in inner)


def _may_hide_layers(names: Names, module: Instance, seen: set[Value]) -> bool:
    seen.add(module)
    if module.cls.opaque and not module.cls.derives_from(SUMMARISED):
        return True
    for _, part in names.members(module):
        if isinstance(part, Instance) and is_module(part) and part not in seen:
            if _may_hide_layers(names, part, seen):
                return True
        elif isinstance(part, Unknown) and (module.cls.site is not None or module.state is None):
            if not part.kind and not part.symbol.has_default:
                return True
    return False
