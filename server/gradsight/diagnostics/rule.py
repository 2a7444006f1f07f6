"""A rule: how its faults are found, worded and fixed.

A fault is data. The analysis fills one in from its trace, and the probe from what a run reported.
Either way `Rule.report` makes the finding, so each message and each fix is written once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, NamedTuple, TypeVar

from gradsight.diagnostics.certainty import Verdict
from gradsight.diagnostics.config_uses import configs_of, may_mismatch
from gradsight.diagnostics.findings import Finding, Fix, Premise, Related, Role
from gradsight.domain.trace import ConfigUse, Trace
from gradsight.syntax.configs import is_config
from gradsight.syntax.files import DistantSite, Site


@dataclass(frozen=True)
class Fault:
    """Each rule adds its own facts: sites, shapes and names, and never an event or a tensor."""

    site: Site  # what is underlined
    verdict: Verdict


F = TypeVar("F", bound=Fault)


class Link(NamedTuple):
    """A related place. It is left out if it is unknown, or is the fault's own."""

    site: Site | None
    message: str
    role: Role = Role.CAUSE


class Wording(NamedTuple):
    problem: str  # the message, up to the sentence that quotes the error
    links: Sequence[Link] = ()
    raises: str = ""  # the error that is to be expected; empty for a silent fault
    raiser: str = "PyTorch"
    level: Literal["warning", "hint"] | None = None  # overrides the rule's level


def _no_fixes(_: Fault) -> Iterable[Fix]:
    return ()


@dataclass(frozen=True, kw_only=True)
class Rule(Generic[F]):
    name: str
    page: str  # Markdown: a summary, the cause, a wrong and a right example, the fixes
    detect: Callable[[Trace], Iterable[F]] | None  # None where only the probe can find the fault
    render: Callable[[F], Wording]
    fixes: Callable[[F], Iterable[Fix | None]] = _no_fixes  # the preferred one first
    level: Literal["warning", "hint"] = "warning"  # unless the fault is certain to raise
    explains: tuple[str, ...] = ()  # PyTorch's errors and warnings, with … for the parts that vary
    causes: tuple[str, ...] = ()  # rules whose findings are dropped if they blame the same line as this one
    fails_backward: bool = False  # the error of this rule is raised by a backward call

    # The rest is for comparing the probe's run with the analysis.
    follows_from: tuple[str, ...] = ()  # rules whose faults cause this one's; only the cause is then reported
    is_confirmed_by_running: bool = False  # a finding needs no more proof than that its line ran
    confirmed_anywhere_by: str = ""  # evidence that confirms a finding, wherever the run saw it
    shows_late: bool = False  # the fault shows only later, as in a validation, so the probe runs on
    shares_links: bool = False  # a shared related place does not mean that two faults are the same

    def check(self, trace: Trace, wants_fixes: bool = True) -> list[Finding]:
        faults = self.detect(trace) if self.detect else ()
        return [
            self.report(f, configs_of(trace, f.verdict), wants_fixes)
            for f in faults
            if not may_mismatch(trace, f.verdict)
        ]

    def report(self, fault: F, configs: Sequence[ConfigUse] = (), wants_fixes: bool = True) -> Finding:
        problem, links, expected, raiser, level = self.render(fault)
        verdict, span = fault.verdict, fault.site.span
        error = expected if verdict.observed_error is None else verdict.observed_error
        if configs:
            clause = f"the config is {' and '.join(use.name for use in configs)}"
            verdict = verdict.given(Premise.CONFIG, clause)
            problem += "" if error else f" This is so when {clause}."
            shown = {link.site.file.path for link in links if link.site}
            unlinked = (use.site for use in configs if use.site.file.path not in shown)
            links = [*links, *(Link(site, "this config is in use", Role.CONFIG) for site in unlinked)]
        related = (Related(site.span, message, role) for site, message, role in links if site is not None)
        fixes = [fix for fix in self.fixes(fault) if fix is not None and fix.edits] if wants_fixes else []
        # Where a config is the cause, an edit of the code would change the other configs' runs too.
        fixes.sort(key=lambda fix: not is_config(fix.edits[0].span.path))
        message, distant_message = sentence(problem), ""
        if error:
            raises = verdict.raises(error, raiser)
            distant = self.render(replace(fault, site=DistantSite(*fault.site))).problem
            message, distant_message = f"{message} {raises}", f"{sentence(distant)} {raises}"
        return Finding(
            self.name,
            "error" if error and verdict.is_certain else level or self.level,
            message,
            span,
            tuple(dict.fromkeys(place for place in related if place.span != span)),
            tuple(fixes),
            error,
            verdict.conditions,
            distant_message,
        )


def sentence(text: str) -> str:
    return text[0].upper() + text[1:]
