"""What a rule reports. It is plain data, which can be stored and sent to another process."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

from gradsight.domain.replacements import Replaced
from gradsight.syntax.text import Edit, Span

Severity = Literal["error", "warning", "hint"]
_GRAVITY = ("hint", "warning", "error")


class Role(Enum):
    """What a related place has to do with the fault."""

    CAUSE = "cause"  # it makes the value, the saved tensor or the cut that the fault is about
    USE = "use"  # it uses the damaged value, or should have used the right one
    CALLER = "caller"  # the faulty code runs from here
    CONFIG = "config"  # the fault happens with this config
    FAILING_BACKWARD = "failing backward"  # the error is raised here


class Related(NamedTuple):
    span: Span
    message: str
    role: Role = Role.CAUSE


class Premise(Enum):
    """What a condition is about."""

    SEVERAL_GPUS = "several GPUs"
    BRANCH = "branch"
    DEFAULTS = "defaults"  # the script's options keep their defaults
    CONFIG = "config"
    DATA = "data"  # the size of a batch, or the values in it
    DIFFERENTIATED = "differentiated"  # code out of sight calls backward on the result


class Condition(NamedTuple):
    """Something that must hold for the fault to happen."""

    premise: Premise
    clause: str  # it follows "when" in a message


@dataclass(frozen=True)
class Fix:
    """A rule proposes it, and it is offered only once the edited text has been analysed."""

    title: str
    edits: tuple[Edit, ...]
    safe: bool = False
    replaced: frozenset[Replaced] = frozenset()  # where a new tensor replaces an in-place write
    group: str = ""  # of the fixes in one group, only the first with the least risk is offered
    cuts_graph: bool = False  # such a fix is accepted only if every parameter still gets a gradient


@dataclass(frozen=True, eq=False)
class Finding:
    """A fault, worded. It compares by identity, because two scripts can each show the same one."""

    rule: str
    severity: Severity
    message: str
    span: Span
    related: tuple[Related, ...] = ()
    proposals: tuple[Fix, ...] = ()
    raises: str = ""  # the error that the program ends with; empty for a silent fault
    conditions: tuple[Condition, ...] = ()
    distant_message: str = ""  # of one that raises, for showing in another file: "net.py:12" for "line 12"


def _weight(finding: Finding) -> tuple[int, int]:
    return _GRAVITY.index(finding.severity), len(finding.related)


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each rule and place, the gravest and best explained, in the order of the text."""
    best: dict[tuple[Span, str], Finding] = {}
    for finding in findings:
        known = best.setdefault((finding.span, finding.rule), finding)
        if _weight(finding) > _weight(known):
            best[finding.span, finding.rule] = finding
    return [best[key] for key in sorted(best)]
