"""The one budget. Work is counted in steps, about one for each expression, and never by the clock."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """Each entry has a share of its own, so its findings do not depend on its neighbours."""

    entry: int = 1_000_000  # for an entry that may reach a backward or computes a loss, and an import
    minor_entry: int = 10_000  # for one that the index shows does neither
    delegating_entry: int = 1_000  # for a minor entry that uses tensors only in its callees
    inert_call: int = 2_000  # for a call that the index shows can reach no tensor, module or option
    file: int = 5_000_000  # all entries together; only a generated file gets this far
    side_work: int = 15_000  # for the calls from one place that neither train nor give back a graph
    depth: int = 40
    # A call may spend this part of what its caller has left, so one costly callee cannot starve the rest.
    callee_share: float = 0.95
    # Two ways to save work. Tests turn each off, and must get the same findings.
    skips_inert_code: bool = True
    uses_summaries: bool = True


BUDGET = Budget()
