"""The trace: what happened during an analysis, in order. Rules and hover read nothing else."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from gradsight.domain.applications import Applications
from gradsight.domain.guards import FALSE, TRUE, Guard, Logic
from gradsight.domain.lineage import Sampling
from gradsight.domain.recipes import Recipes
from gradsight.domain.replacements import Doubt, Replaced
from gradsight.domain.sightings import Sightings
from gradsight.domain.tensors import Snapshot
from gradsight.domain.values import Value
from gradsight.domain.weights import WeightFacts
from gradsight.syntax.configs import Leaf
from gradsight.syntax.files import Site
from gradsight.syntax.text import Span


@dataclass(eq=False)
class Entry:
    """One start of the analysis: the module, or a function called with stand-in arguments."""

    function: Site | None = None
    top_name: str = ""  # of the function or class that it starts from
    guard: Guard = TRUE
    complete: bool = True  # no training code was skipped, so a missing event really did not happen
    finished: bool = True  # it did not run out of steps, so nothing follows its last event
    may_differentiate: bool = True  # false where the index shows that it reaches no backward
    infers: bool = False  # it puts a module in evaluation mode
    is_being_typed: bool = False  # it ran a statement that does not parse, and may yet use anything
    # The expressions at which a library said whether an accumulation is complete.
    accumulation_flags: set[ast.AST] = field(default_factory=set)
    events: list[Event] = field(default_factory=list)
    _by_kind: dict[type, list[Any]] = field(default_factory=dict, init=False, repr=False)

    @property
    def start(self) -> ast.AST | None:
        """The node that identifies this entry across attempts."""
        return self.function.node if self.function else None

    def all(self, kind: type[E]) -> list[E]:
        events, count = self.events, len(known := self._by_kind.get(Event, ()))
        if count > len(events) or (known and known[-1] is not events[count - 1]):
            self._by_kind, count = {}, 0  # some events were dropped, or one was inserted
        for event in events[count:]:
            for base in type(event).__mro__[:-1]:
                self._by_kind.setdefault(base, []).append(event)
        return [*self._by_kind.get(kind, ())]


class LoopPass(NamedTuple):
    loop: Site
    number: int  # unique in the analysis
    outer: LoopPass | None

    def lies_in(self, loop: Site) -> bool:
        """Whether it is a pass of that loop, or of one inside it."""
        around: LoopPass | None = self
        while around is not None and around.loop != loop:
            around = around.outer
        return around is not None


class Moment(NamedTuple):
    """Where and on which runs something happened."""

    site: Site
    guard: Guard
    context: Guard  # the runs that reach the site, whatever the values there
    callers: tuple[Site, ...]
    loop: LoopPass | None
    entry: Entry


@dataclass(eq=False)
class Event:
    at: Moment


E = TypeVar("E", bound=Event)


class Assumption(NamedTuple):
    """A condition that a warning can name."""

    guard: Guard
    site: Site
    holds: bool = True
    wording: str = ""  # used in the message if the code at `site` does not show the condition
    is_periodic: bool = False  # it tests a remainder, inside a loop


class Reason(Enum):
    """The bound that stopped the interpreter."""

    STEPS = "it needs too many analysis steps"
    DEPTH = "its calls nest too deeply"
    CONDITIONS = "it has too many combinations of branches to track"


class Cutoff(NamedTuple):
    """Code that a bound left out: one call, or all the rest of an entry."""

    site: Site
    reason: Reason
    callers: tuple[Site, ...]
    entry: Entry
    ends_entry: bool = False

    @property
    def is_told(self) -> bool:
        """Whether to report the cut-off. A module that ends early also loses its later functions."""
        return self.entry.may_differentiate or (self.ends_entry and self.entry.function is None)


class ObservedValue(NamedTuple):
    """A value that an expression had."""

    guard: Guard
    value: Value
    snapshot: Snapshot | None
    entry: Entry


class Setup(NamedTuple):
    """Which config an analysis takes, wherever the program could be given several."""

    rank: int | None = 0  # 0 is the likeliest. With None, no config is read.
    is_varied: bool = False  # the config's switches become options, so the branches that it turns off run too


LIKELIEST = Setup()


class ConfigUse(NamedTuple):
    """A config that some runs were given."""

    name: str  # for a message: "`configs/train.yaml` with `model=large`"
    site: Site  # where it differs from the other configs: a setting, or the top of the file
    runs: Guard
    is_chosen: bool = True  # false for a further file that the program reads whatever it is given
    is_guess: bool = False  # a flag could name it, and nothing says which other flags go with it
    is_doubtful: bool = False  # a guess that may be only a base for other configs, or for another script


@dataclass(eq=False, repr=False)  # printing the graph as a tree would never end
class Trace:
    logic: Logic
    setup: Setup = LIKELIEST
    setups: int = 0  # how many configs there are to analyse
    configs: list[ConfigUse] = field(default_factory=list)
    candidate_configs: dict[str, bool] = field(default_factory=dict)  # by name, and whether it was taken
    settings: dict[Value, Leaf] = field(default_factory=dict)  # the values that come from a config
    refused_configs: dict[str, Site] = field(default_factory=dict)  # the reason, and the call that reads it
    several_gpus: Guard = FALSE
    stand_in_runs: Guard = FALSE  # the runs on which something was called with stand-in arguments
    # Runs that use an object which only other runs make. Reading its variable has raised a NameError there.
    unbound_runs: set[Guard] = field(default_factory=set)
    entries: list[Entry] = field(default_factory=list)
    assumptions: dict[Guard, Assumption] = field(default_factory=dict)
    observed: dict[ast.AST, list[ObservedValue]] = field(default_factory=dict)
    recipes: Recipes = field(default_factory=Recipes)
    applications: Applications = field(default_factory=Applications)
    sightings: Sightings = field(default_factory=Sightings)
    # For each function that ran: the entries that called it, and whether grad mode was on.
    calls: dict[ast.AST, set[tuple[Entry, bool]]] = field(default_factory=dict)
    parallel_runs: set[Guard] = field(default_factory=set)  # runs on which a DataParallel splits a batch
    unjudged: set[str] = field(default_factory=set)  # the rules that hit a bound
    at_defaults: set[Entry] = field(default_factory=set)  # entries that kept most options at their defaults
    cutoffs: list[Cutoff] = field(default_factory=list)
    retried_from: list[Site] = field(default_factory=list)  # the cut-offs of a first attempt
    steps: int = 0
    inert: set[ast.AST] = field(default_factory=set)  # definitions that the index shows cannot matter
    summaries_used: int = 0
    sampling: Sampling = field(default_factory=Sampling)  # in a watched run
    graphed: set[Value] = field(default_factory=set)  # in a watched run: the parameters in any graph
    # How each number was computed.
    formulas: dict[Value, tuple[str, Value, Value]] = field(default_factory=dict)
    # The length of each training loop, by pass number. It has several if the iterable differs between runs.
    loop_lengths: dict[int, tuple[Value, ...]] = field(default_factory=dict)
    weights: WeightFacts = field(default_factory=WeightFacts)
    has_gradient_hooks: bool = False
    container_calls: set[Site] = field(default_factory=set)  # calls that run a whole Sequential
    # In a trial: the operations that replace a write whose effect later code relied on.
    lost_writes: set[Span] = field(default_factory=set)
    doubts: list[Doubt] = field(default_factory=list)
    unreached: set[Replaced] = field(default_factory=set)
    type_mixups: int = 0  # misuses such as `.clone()` on a number; a fix must not add any

    def dissolve(self) -> None:
        """Break the largest cycles, since the collector frees an object at seven times the cost.

        Nothing of the trace may be used afterwards.
        """
        self.logic.dissolve()
        for entry in self.entries:
            entry.events.clear()
            entry._by_kind.clear()
        vars(self).clear()

    def written_at(self, value: Value) -> Site | None:
        """Where a config gives this very value."""
        return self.settings[value].site if value in self.settings else None

    def all(self, kind: type[E]) -> list[E]:
        return [event for entry in self.entries for event in entry.all(kind)]
