"""The state of an analysis.

Both sides of a branch run, one after the other, each with `pc` narrowed to its runs. Nothing is
copied: a store under a narrowed `pc` leaves a Choice of the new and the old value.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gradsight.domain.choices import Options, fuse, join, options, tensor_behind, widen
from gradsight.domain.guards import FALSE, TRUE, Guard, Logic, Origin, TooComplex
from gradsight.domain.symbols import Symbol, next_serial
from gradsight.domain.tape import Modes, refresh
from gradsight.domain.tensors import Snapshot, Tensor
from gradsight.domain.trace import (
    Assumption,
    Cutoff,
    E,
    Entry,
    LoopPass,
    Moment,
    ObservedValue,
    Reason,
    Trace,
)
from gradsight.domain.values import (
    MISSING,
    NONE,
    Bound,
    Choice,
    Class,
    Const,
    Dict,
    Function,
    Instance,
    Scope,
    Seq,
    Unknown,
    Value,
)
from gradsight.index.effects import Effect
from gradsight.interp.budget import Budget
from gradsight.interp.library import Library
from gradsight.project.call_graph import CallGraph
from gradsight.project.files import Project
from gradsight.project.resolver import Resolver
from gradsight.syntax.files import Located, Site, SourceFile

if TYPE_CHECKING:
    from gradsight.interp.audit import Audit
    from gradsight.interp.core.imports import Module
    from gradsight.interp.core.postponed import Postponed
    from gradsight.interp.one_shots import OneShot

MAX_COMBINATIONS = 24
MAX_CHOICE_NODES = 200
MAX_COARSE_OBJECTS = 2  # that one variable can hold
MAX_PATHS = 16
MAX_CHECKED_PATHS = 4
MAX_CAUGHT_PATHS = 32  # the limit inside a `try`, where runs that raise continue in a handler
NODES_PER_STEP = 4
MAX_OBSERVED = 24
MAX_OPTIONS = 120  # beyond this many, there are too many combinations to try
STATEMENTS_PER_CHECKPOINT = 16

_OBSERVED = frozenset({Tensor, Unknown, Instance})
_new_tuple = tuple.__new__  # faster than calling a named tuple's class

Table = dict[Hashable, Value]
Change = tuple[Table, Hashable, Value | None] | Seq | Dict


class TryAgain(Exception):
    """The entry has met a cut-off, and a coarser attempt will take this one's place."""


class DefinedValue(NamedTuple):
    raw: Value
    decorated: Value
    guard: Guard


@dataclass(eq=False, slots=True)
class Frame:
    scope: Scope
    trail: Symbol  # the same whenever the same chain of calls leads here
    function: Function | None = None
    caller: Frame | None = None
    callers: tuple[Site, ...] = ()
    receiver: Value | None = None
    arguments: tuple[Value, ...] = ()
    returns: Options = field(default_factory=list)
    broke: Guard = FALSE
    continued: Guard = FALSE
    on_yield: Callable[[Value], None] | None = None
    methods: list[Function] | None = None  # in a class body: the functions defined so far
    has_guessed_sizes: bool = False  # it has read the sizes of a tensor whose shape is not proven


class ControlState(NamedTuple):
    """Where an analysis stands. Each field is the attribute of the same name."""

    frame: Frame
    pc: Guard
    alive: Guard
    raised: Guard
    try_depth: int
    here: Site
    context: Guard
    loop: LoopPass | None
    modes: Modes


class Interpreter:
    def __init__(
        self,
        project: Project,
        library: Library,
        script: SourceFile,
        budget: Budget,
        coarse_entries: frozenset[ast.AST | None] = frozenset(),
        varied: frozenset[str] = frozenset(),
    ) -> None:
        self.project = project
        self.library = library
        self.script = script
        self.budget = budget
        self.resolver = Resolver(project, script.path, library.packages)
        self.call_graph = CallGraph(self.resolver, library)
        self.live_classes: dict[Class, None] = {}  # the user's classes that have instances
        self.logic = Logic()
        self.logic.keeps_default = self._keeps_default
        self.trace = Trace(self.logic)
        self.symbols = Symbol(self.logic)  # the root of all symbols that are looked up by key
        self.modes = Modes()
        self.entry = Entry()

        self.frame = Frame(Scope(script), self.symbols.child("script"))
        self.pc = TRUE  # the runs that are at this point
        self.alive = TRUE  # the runs that have not raised
        self.raised = FALSE
        self.try_depth = 0
        self.here = Site(script, ast.Pass(lineno=1, col_offset=0, end_lineno=1, end_col_offset=0))
        self.context = TRUE
        self.loop: LoopPass | None = None
        self.changes: list[Change] = []  # made inside the loops that are running
        self.lone_pass: tuple[int, int] | None = None  # first step and change of a loop that runs only once
        self.backward_calls = 0
        self.one_shots: dict[Value, OneShot] = {}  # the iterators among the values
        self.returned: dict[ast.Return, Guard] = {}  # the runs that last took each return statement

        self.steps = 0
        self.statements = 0
        self.options = 0
        self.allowance = 0  # past this step, further calls are not followed
        self.last_step = 0
        self.is_inert = False  # inside a call that can only compute plain values, where no cut-off matters
        self.coarse_entries = coarse_entries  # entries that met a cut-off in the first attempt
        self.varied = varied  # options that even a coarse attempt does not keep at their defaults
        self.needed_options: set[str] = set()  # options that must leave their defaults to reach a cut-off
        self.is_coarse = False  # it keeps options at their defaults, and tells few objects apart
        self.has_second_attempt = False
        self.guard_nodes = 0
        self.abandoned_calls = 0

        self.modules: dict[Path, Module] = {}
        self.importing = 0
        self.entered: dict[Function, None] | None = None  # functions entered by a call being summarised
        self.tests = 0  # conditions evaluated
        self.postponed: list[Postponed] = []
        self.registrations = 0  # modules that were run for what they register
        self.definitions: dict[ast.AST, DefinedValue] = {}  # of the script
        self.watched: frozenset[Path] = frozenset()  # files whose values hover may ask for
        self._is_watched: dict[SourceFile, bool] = {}  # hashing a path runs Python code
        self._has_remainder: dict[ast.AST, bool] = {}  # for each test, whether it uses `%`
        self.audit: Audit | None = None  # in the trial of a fix that makes new tensors
        self.operands: tuple[ast.AST | None, tuple[Value, ...]] = (None, ())  # of the latest operation
        self.memo: dict[Hashable, Any] = {}  # scratch space for caches and for the library models

    @property
    def saving(self) -> Guard:
        """The runs on which what an operation saves now must stay unchanged."""
        return self.pc & ~self.modes.hooked

    def flow(self) -> ControlState:
        modes = Modes(*vars(self.modes).values())
        return ControlState(
            self.frame,
            self.pc,
            self.alive,
            self.raised,
            self.try_depth,
            self.here,
            self.context,
            self.loop,
            modes,
        )

    def resume(self, flow: ControlState) -> None:
        vars(self).update(flow._asdict())

    def charge(self) -> None:
        """Count a statement, and the work on guards since the last one."""
        nodes = len(self.logic.nodes)
        self.steps += 1 + (nodes - self.guard_nodes) // NODES_PER_STEP
        self.guard_nodes = nodes
        self.statements += 1
        if nodes > self.logic.room:
            raise TooComplex
        self.logic.overflows = 0
        if not self.statements % STATEMENTS_PER_CHECKPOINT:
            self.project.checkpoint()

    def spend(self, steps: int) -> None:
        """Count work that evaluates no expression, and so would otherwise have no bound."""
        self.steps += steps
        if self.steps > self.last_step:
            raise TooComplex

    def share(self, steps: int) -> None:
        """What runs next gets these steps for calls, and half as many again for its own statements."""
        self.allowance = self.steps + steps
        self.last_step = self.allowance + steps // 2

    def cut_off(self, reason: Reason, ends_entry: bool = False) -> None:
        """Record a cut-off, once per entry and reason: an entry that is out of steps skips many calls."""
        if ends_entry or not (self.is_inert or ("cut off", self.entry, reason) in self.memo):
            self.memo["cut off", self.entry, reason] = True
            self.trace.cutoffs.append(Cutoff(self.here, reason, self.frame.callers, self.entry, ends_entry))
            # Keep varying the options that led here, or a coarse attempt at their defaults may not get this
            # far.
            self.needed_options.update(self.logic.options_changed_on(self.pc))
            if self.has_second_attempt and self.entry.may_differentiate and not ends_entry:
                raise TryAgain

    def effects(self, *code: Site) -> Effect:
        """All that the index shows that running some code now may do."""
        return self.call_graph.effects(code, self._live_sites())

    def may(self, wanted: Effect, *code: Site) -> bool:
        return self.call_graph.may(wanted, code, self._live_sites())

    def _live_sites(self) -> dict[Site, None]:
        return {site: None for cls in self.live_classes for site in cls.sites}

    def skip(self, function: Function) -> None:
        """Note a call that is not followed. If the function may train, the entry is no longer complete."""
        if self.watched:
            self.trace.sightings.unfollowed.add(function.node)
        key = ("trains", function.node, len(self.live_classes))
        if self.entry.complete and key not in self.memo:
            self.memo[key] = self.may(Effect.GRADIENTS, function.definition)
        self.entry.complete = self.entry.complete and not self.memo[key]

    def site(self, node: Located) -> Site:
        return _new_tuple(Site, (self.frame.scope.file, node))

    def at(self, node: Located) -> None:
        """The next operation belongs to `node`."""
        self.here, self.context = _new_tuple(Site, (self.frame.scope.file, node)), self.pc

    def moment(self, guard: Guard = TRUE) -> Moment:
        runs = self.pc & guard
        return _new_tuple(Moment, (self.here, runs, self.context, self.frame.callers, self.loop, self.entry))

    def emit(self, event: E) -> E:
        self.entry.events.append(event)
        return event

    def unknown(self, kind: str = "") -> Unknown:
        return Unknown(Symbol(self.logic, whole=kind == "int"), kind)

    def unknown_here(self, kind: str = "", key: Hashable = None) -> Unknown:
        """An unknown that is the same symbol on each pass of a loop, which keeps guards small."""
        return Unknown(self.frame.trail.child((self.here.node, key)), kind)

    def option(self, name: str, default: object) -> Unknown:
        """A setting whose default is the likely value, not the only one."""
        self.options += self.entry.function is None
        kind = type(default).__name__ if type(default) in (int, float, str) else ""
        symbol = Symbol(self.logic, name, Origin.OPTION, default)
        if self.watched:
            self.trace.sightings.options.add(symbol)
        return Unknown(symbol, kind)

    def _keeps_default(self, name: str) -> bool:
        """Whether to hold an option at its default. Never one first tested in a loop of the script."""
        if name in self.varied:
            return False
        has_many = self.entry.function is None and self.options >= MAX_OPTIONS
        if not (self.is_coarse or has_many) or (
            self.loop is not None and self.frame.scope.file is self.script
        ):
            return False
        self.trace.at_defaults.add(self.entry)
        return True

    def settle(self, guard: Guard) -> Guard:
        """TRUE or FALSE where the runs at this point agree on `guard`."""
        if guard is TRUE or guard is FALSE:
            return guard
        both = self.pc & guard
        return TRUE if both is self.pc else FALSE if both is FALSE else guard

    def manageable(self, guard: Guard) -> Guard:
        """Replace a very large condition with a new unknown one, so that guards stay small."""
        if guard.paths <= MAX_PATHS * self.pc.paths or (guard := self.settle(guard)).rank < 0:
            return guard
        return self.symbols.child(guard).is_truthy()

    def as_one_variable(self, guard: Guard, first_new_rank: int) -> Guard:
        """Merge the variables that one test made for the options of a Choice into a single variable."""
        key = ("one variable", guard)
        if guard.paths > 1 and guard.rank > first_new_rank and key not in self.memo:
            if self.pc.implies(self.logic.left_open(guard, first_new_rank)):
                self.memo[key] = self.symbols.child(guard).exceeds(0)
        simpler: Guard = self.memo.get(key, guard)
        return simpler

    def may_assume(self, guard: Guard, site: Site, holds: bool = True, wording: str = "") -> None:
        if guard.rank >= 0 and guard not in self.trace.assumptions:
            self.trace.assumptions[guard] = Assumption(guard, site, holds, wording, self.is_periodic(site))

    def is_periodic(self, test: Site) -> bool:
        if self.loop is not None and test.node not in self._has_remainder:
            self._has_remainder[test.node] = any(type(node) is ast.Mod for node in ast.walk(test.node))
        return self.loop is not None and self._has_remainder[test.node]

    def covers(self, born: Guard) -> bool:
        """Whether every run that can see an object made on the runs of `born` is at this point."""
        return born is self.pc or self.pc is TRUE or (born & self.alive).implies(self.pc)

    def store(
        self, table: Table, key: Hashable, new: Value, born: Guard, unbound: Value | None = MISSING
    ) -> None:
        old = table.get(key)
        if self.loop is not None:
            self.changes.append((table, key, old))
        if old is None:
            old = unbound
        if old is None or old is new or born is self.pc or self.covers(born):
            table[key] = new
        else:
            table[key] = join([(self.pc, new), (~self.pc & born & self.alive, self._untangled(old))])

    def _untangled(self, value: Value) -> Value:
        """Widen a Choice whose guards are too large, or that holds too many objects in a coarse attempt."""
        if type(value) is not Choice:
            return value
        objects = sum(type(option) is Instance for _, option in value.options) if self.is_coarse else 0
        if objects > MAX_COARSE_OBJECTS:
            return widen(value.options)
        for guard, _ in value.options:
            if guard.is_larger_than(MAX_CHOICE_NODES):
                return widen(value.options)
        return value

    def fail(self) -> None:
        """The runs at this point raise."""
        if self.try_depth:
            self.raised |= self.pc
        self.alive &= ~self.pc
        self.pc = FALSE

    def forget_checks(self, before: Guard, alive: Guard) -> None:
        """Bring back the runs that a check made raise, if leaving them out makes the guards too large."""
        most = MAX_CAUGHT_PATHS if self.try_depth else MAX_CHECKED_PATHS
        if self.pc.paths > max(most, before.paths) and self.pc is before & self.alive:
            self.pc, self.alive, self.raised = before, alive, self.raised & ~before

    def each(self, value: Value, action: Callable[[Value], Value]) -> Value:
        """Apply `action` to each option of `value` on that option's runs."""
        if type(value) is not Choice:
            return action(value)
        after, here, context, first_new = self.pc, self.here, self.context, next_serial()
        parts: Options = []
        present: Options = []
        covered = FALSE
        for guard, option in value.options:
            if option is not MISSING and (guard := guard & after) is not FALSE:
                present.append((guard, option))
                if (covered := covered | guard) is after:
                    break
        if covered is not after:
            context &= (bound := covered | ~after)  # the runs on which it has no value have raised earlier
            if any(type(option) is Instance for _, option in present):
                self.trace.unbound_runs.add(~bound)
        for guard, option in present:
            self.pc, self.here, self.context = guard, here, context
            self.steps += 1
            result = action(option)
            parts.append((self.pc, result))
            if self.pc is not guard:
                after &= ~guard | self.pc
        self.pc = after
        if len(parts) == 1 and parts[0][0] is not FALSE and type(only := parts[0][1]) is not Choice:
            return self.unknown() if only is MISSING else only
        fused = fuse(parts, first_new)
        if self.watched and len(fused) < len(parts):
            self.trace.applications.note_fusion(parts, fused)
            self.trace.sightings.note_fusion(parts, fused)
        joined = self._untangled(join(fused))
        return self.unknown() if joined is MISSING else joined

    def spread(self, values: list[Value], action: Callable[[list[Value]], Value]) -> Value:
        """Apply `action` to each combination of options that can occur."""
        choices = [index for index, value in enumerate(values) if type(value) is Choice]
        if len(choices) > 1 and math.prod(len(options(values[i])) for i in choices) > MAX_COMBINATIONS:
            values = self._with_few_combinations(values)
            choices = [index for index in choices if type(values[index]) is Choice]
        if not choices:
            return action(values)
        before, after = values[: choices[0]], values[choices[0] + 1 :]
        if len(choices) == 1:
            return self.each(values[choices[0]], lambda option: action([*before, option, *after]))
        return self.each(values[choices[0]], lambda option: self.spread([*before, option, *after], action))

    def _with_few_combinations(self, values: list[Value]) -> list[Value]:
        combinations, few = 1, list(values)
        for index, value in enumerate(values):
            if type(value) is Choice:
                count = len(options(value, self.pc))
                if combinations * count > MAX_COMBINATIONS:
                    few[index] = widen(value.options)
                else:
                    combinations *= max(count, 1)
        return few

    def branch(self, condition: Guard, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        if (settled := self.settle(condition)).rank < 0:
            return then() if settled else otherwise()
        sides = Choice([(condition, Const(then)), (~condition, Const(otherwise))])
        return self.each(sides, lambda side: side.value())  # type: ignore[attr-defined]

    def use(self, tensor: Tensor) -> None:
        """Something depends on the numbers in `tensor`."""
        storage = (tensor.storage.data_of or tensor).storage
        is_apart = tensor.piece and storage.superseded_piece and tensor.piece is not storage.superseded_piece
        if storage.superseded & self.pc and not is_apart:
            self.trace.lost_writes.update(storage.superseded_at)

    def positions_of(self, tensor: Tensor) -> tuple[int, ...]:
        """Which of the running operation's inputs, as `navigation.inputs` lists them, are this tensor."""
        node, values = self.operands
        found = []
        for position, value in enumerate(values if node is self.here.node else ()):
            for _, option in options(value):
                if not position and type(option) is Bound and option.args:
                    option = option.args[0]
                elif not position and type(option) is Unknown and isinstance(node, ast.Call):
                    option = option.owner or NONE
                if tensor_behind(option) is tensor:
                    found.append(position)
        return tuple(found)

    def observe(self, node: ast.AST, value: Value) -> None:
        file = self.frame.scope.file
        if (is_watched := self._is_watched.get(file)) is None:
            is_watched = self._is_watched[file] = file.path in self.watched
        if not is_watched:
            return
        self.library.note_value(self, node, value)
        if (seen := self.trace.observed.get(node)) is None:
            seen = self.trace.observed[node] = []  # even an empty list shows that a run got here
        if len(seen) >= MAX_OBSERVED:
            return
        if type(value) in _OBSERVED:
            seen.append(_new_tuple(ObservedValue, (self.pc, value, snapshot(value), self.entry)))
        elif type(value) is Choice:
            parts = options(value, self.pc)
            if not _OBSERVED.isdisjoint([type(option) for _, option in parts]):
                seen += [ObservedValue(guard, part, snapshot(part), self.entry) for guard, part in parts]


def snapshot(value: Value | None) -> Snapshot | None:
    tensor = value if type(value) is Tensor else tensor_behind(value)
    if tensor is None:
        return None
    if tensor.base is not None:
        refresh(tensor)
    return Snapshot.of(tensor)
