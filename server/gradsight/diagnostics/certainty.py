"""Whether a fault is certain, happens under a condition that can be named, or is too doubtful to report."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from gradsight.diagnostics.findings import Condition, Premise
from gradsight.domain.guards import ASSUMED, FALSE, KNOWN, UNSURE, Guard, Origin
from gradsight.domain.tape import any_of
from gradsight.domain.trace import Assumption, Entry, Moment, Trace
from gradsight.syntax.files import Site

MAX_TRIED = 200
MAX_WEIGHED = 24  # options that are tested one by one, to leave the needless ones out of a message
_NAMEABLE = {Origin.OPTION, Origin.HARDWARE, Origin.PERIODIC}

T = TypeVar("T")


class Verdict(NamedTuple):
    is_certain: bool
    conditions: tuple[Condition, ...] = ()
    runs: Guard = FALSE  # the runs on which the fault surely happens
    observed_error: str | None = None  # the error that the probe saw; "" if nothing was raised

    @property
    def when(self) -> str:
        """The conditions as a clause with a leading space, or nothing."""
        clauses = [condition.clause for condition in self.conditions]
        return f" when {' and '.join(clauses)}" if clauses else ""

    def given(self, premise: Premise, clause: str) -> Verdict:
        return self._replace(is_certain=False, conditions=(*self.conditions, Condition(premise, clause)))

    def raises(self, error: str, raiser: str = "PyTorch") -> str:
        return f'{raiser} {"raises" if self.observed_error is None else "raised"} "{error}"{self.when}.'


CERTAIN = Verdict(True)


def judge(trace: Trace, fault: Guard, context: Guard) -> Verdict | None:
    """The verdict on a fault that happens on some of the runs of `context`. None if it is too doubtful.

    It is reported if it follows from several GPUs, from one branch that an option or a loop counter
    takes, from the options' defaults, or from one such branch and the other options' defaults.
    Conditions on unknown values may be tied to each other in ways that are out of sight, so they
    prove nothing, except for putting a model on several GPUs.
    """
    verdict = _judge(trace, fault, context)
    if verdict is None or not trace.logic.can_happen(verdict.runs):
        return None
    if any(map(verdict.runs.implies, trace.unbound_runs)):
        return None
    if any(_lies_in(trace, context, entry) for entry in trace.at_defaults):
        return verdict.given(Premise.DEFAULTS, "most options have their defaults")
    return verdict


def _lies_in(trace: Trace, runs: Guard, entry: Entry) -> bool:
    return runs.implies(entry.guard) if entry.function else not runs.implies(trace.stand_in_runs)


def _judge(trace: Trace, fault: Guard, context: Guard) -> Verdict | None:
    if not fault & context & ASSUMED & ~UNSURE:
        return None
    if context.implies(fault):
        return Verdict(context & KNOWN is not FALSE, (), context)
    context &= ASSUMED
    if context.implies(fault):
        return Verdict(False, (), context)
    in_doubt = (context & ~fault).ranks() & fault.ranks()
    for runs, conditions in _settings(trace, context):
        if runs.implies(fault):
            return Verdict(False, conditions, runs)
        needs_gpus = bool(conditions) and fault.implies(trace.several_gpus)
        for assumption in _assumptions(trace, in_doubt, needs_gpus):
            if (narrowed := runs & assumption.guard) & ~UNSURE and narrowed.implies(fault):
                return Verdict(False, (*conditions, _branch_taken(trace, assumption)), narrowed)
        if verdict := _by_defaults(trace, fault, runs, in_doubt, conditions):
            return verdict
    # Try each single branch, with all other options at their defaults.
    if in_doubt & trace.logic.defaults.keys():
        for assumption in islice(_assumptions(trace, in_doubt, needs_gpus=False), MAX_WEIGHED):
            runs, taken = context & assumption.guard, (_branch_taken(trace, assumption),)
            if runs & fault & ~UNSURE and (verdict := _by_defaults(trace, fault, runs, in_doubt, taken)):
                return verdict
    return None


def _by_defaults(
    trace: Trace, fault: Guard, runs: Guard, ranks: set[int], conditions: tuple[Condition, ...]
) -> Verdict | None:
    narrowed, names = at_defaults(trace, runs, ranks)
    if not names or not narrowed.implies(fault):
        return None
    # An option that one test has moved from its default does not have it in the other tests either.
    moved = set(trace.logic.options_changed_on(runs))
    if not moved.isdisjoint(names):
        others = {rank for rank in ranks if trace.logic.names.get(rank) not in moved}
        return _by_defaults(trace, fault, runs, others, conditions)
    names = at_defaults(trace, runs, _needed(trace, runs, ranks, fault))[1]
    return Verdict(False, (*conditions, _defaults_kept(names)), narrowed)


def _settings(trace: Trace, context: Guard) -> Iterator[tuple[Guard, tuple[Condition, ...]]]:
    yield context, ()
    if (several := context & trace.several_gpus) and several is not context:
        yield several, (Condition(Premise.SEVERAL_GPUS, "there are two or more GPUs"),)


def _assumptions(trace: Trace, in_doubt: set[int], needs_gpus: bool) -> Iterator[Assumption]:
    relevant = (assumption for guard, assumption in trace.assumptions.items() if guard.rank in in_doubt)
    for assumption in islice(relevant, MAX_TRIED):
        wraps = needs_gpus and any(runs.implies(assumption.guard) for runs in trace.parallel_runs)
        if wraps or assumption.is_periodic or trace.logic.origins_of(assumption.guard) <= _NAMEABLE:
            yield assumption


def _branch_taken(trace: Trace, assumption: Assumption) -> Condition:
    if assumption.wording:
        return Condition(Premise.BRANCH, assumption.wording)
    clause = f"{assumption.site.quoted()} is {'true' if assumption.holds else 'false'}"
    # A helper function may test many options on one line, so the message must name the option.
    names = _names(trace, assumption.guard)
    twins = (other.guard for other in trace.assumptions.values() if other.site == assumption.site)
    if names and any(_names(trace, guard) not in ([], names) for guard in twins):
        clause += f" for {', '.join(f'`{name}`' for name in names[:3])}"
    return Condition(Premise.BRANCH, clause)


def _names(trace: Trace, guard: Guard) -> list[str]:
    return sorted({name for rank in guard.ranks() if (name := trace.logic.names.get(rank))})


def at_defaults(trace: Trace, runs: Guard, ranks: set[int]) -> tuple[Guard, list[str]]:
    """`runs` with the options among `ranks` at their defaults where they can be, and their names."""
    names = []
    for rank in sorted(ranks & trace.logic.defaults.keys()):
        if (
            narrowed := runs & trace.logic.literal(rank, trace.logic.defaults[rank])
        ) and narrowed is not runs:
            runs = narrowed
            names.append(trace.logic.names[rank])
    return runs, list(dict.fromkeys(names))


def _needed(trace: Trace, runs: Guard, ranks: set[int], fault: Guard) -> set[int]:
    """The options among `ranks` that must be at their defaults for the fault to happen."""
    needed = ranks & trace.logic.defaults.keys()
    for rank in sorted(needed)[:MAX_WEIGHED]:
        if at_defaults(trace, runs, needed - {rank})[0].implies(fault):
            needed.remove(rank)
    return needed


def _defaults_kept(names: list[str]) -> Condition:
    listed = ", ".join(f"`{name}`" for name in names[:3])
    if len(names) > 3:
        listed += f" and {len(names) - 3} more"
    clause = f"{listed} has its default" if len(names) == 1 else f"{listed} have their defaults"
    return Condition(Premise.DEFAULTS, clause)


@dataclass
class _Passes(Generic[T]):
    contexts: dict[Guard, None] = field(default_factory=dict)
    faults: list[tuple[Guard, T]] = field(default_factory=list)


class Tally(Generic[T]):
    """Collects every pass through each site, since an error must hold for all of them."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.sites: dict[tuple[Site, Entry], _Passes[T]] = {}

    def add(self, at: Moment, fault: Guard, detail: T, context: Guard | None = None) -> None:
        passes = self.sites.setdefault((at.site, at.entry), _Passes())
        passes.contexts[at.context if context is None else context] = None
        if fault:
            passes.faults.append((fault, detail))

    def verdicts(self) -> Iterator[tuple[T, Verdict]]:
        for passes in self.sites.values():
            if not (fault := any_of(guard for guard, _ in passes.faults)):
                continue
            reached = any_of(passes.contexts)
            for context in dict.fromkeys([reached, *passes.contexts]):
                if (verdict := judge(self.trace, fault, context)) is not None:
                    detail = next(detail for guard, detail in passes.faults if guard & verdict.runs)
                    yield detail, verdict if context is reached else verdict._replace(is_certain=False)
                    break
