"""What `--batch` stood in for in a run, or would have."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

MAX_NAMED = 4


@dataclass
class StandIns:
    are_needed: bool = False  # the run ended since a dataset could not be opened
    is_used: bool = False  # the program was given the batch, or something that follows from it
    datasets: dict[str, None] = field(default_factory=dict)  # the classes whose constructors did not run
    attributes: dict[str, None] = field(default_factory=dict)  # their attributes that were made up

    def take(self, event: dict[str, Any]) -> None:
        self.are_needed |= event["event"] == "no data"
        self.is_used |= event["event"] == "stand-in"
        if "dataset" in event:
            self.datasets[event["dataset"]] = None
        if "attribute" in event:
            self.attributes[event["attribute"]] = None

    def notes(self, batch: str | None, has_trained: bool) -> list[str]:
        notes = []
        if self.is_used:
            notes.append(
                "A stand-in batch took the place of the data, so the checks that need real values were off."
            )
        elif batch and has_trained:
            notes.append("The program read from no DataLoader, so the stand-in batch was not used.")
        if self.datasets:
            notes.append(f"Not opened: {_listed(self.datasets)}.")
        if self.attributes:
            notes.append(f"Made up, since only the data could give it: {_listed(self.attributes)}.")
        return notes


def _listed(names: dict[str, None]) -> str:
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(f"`{name}`" for name in list(names)[:MAX_NAMED]) + more
