"""Under which configs a fault happens."""

from __future__ import annotations

from gradsight.diagnostics.certainty import Verdict
from gradsight.domain.events import Backward
from gradsight.domain.trace import ConfigUse, Trace

MAX_NAMED = 3


def configs_of(trace: Trace, verdict: Verdict) -> list[ConfigUse]:
    runs = verdict.runs
    found = {use.name: use for use in trace.configs if use.is_chosen and (not runs or runs & use.runs)}
    return list(found.values())[:MAX_NAMED]


def may_mismatch(trace: Trace, verdict: Verdict) -> bool:
    """Whether a guessed config may not be meant for this script, or for this training loop of it.

    For example, a flag chooses between pretraining and fine-tuning, and each loop needs its own config.
    """
    if any(use.is_doubtful and (not verdict.runs or verdict.runs & use.runs) for use in trace.configs):
        return True
    if trace.setups < 2 or not any(use.is_guess for use in trace.configs):
        return False
    if not verdict.runs or verdict.runs.implies(trace.stand_in_runs):
        return False
    backwards = [event.at for event in trace.entries[0].all(Backward)]
    own = {at.site.scope for at in backwards if at.guard & verdict.runs}
    return bool(own) and any(at.site.scope not in own for at in backwards)
