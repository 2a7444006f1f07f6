"""What a run told of itself, read from the lines of JSON that `probe_runtime/channel.py` writes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gradsight.probe.gradients import Moment
from gradsight.probe.instructions import Place, places_of
from gradsight.probe.measurements import Measurement
from gradsight.probe.request import Request
from gradsight.probe.stand_ins import StandIns

Json = dict[str, Any]
Ending = Literal["stopped", "finished", "crashed", "unprepared", "died", "timeout", "cancelled"]


class ReportedLoss(NamedTuple):
    place: Place
    shape: tuple[int, ...]
    value: float  # the mean, if there are many
    reduction: str
    requires_grad: bool
    function: str  # "mse_loss", "backward", or "" where the program computes it
    is_argument: bool  # a backward with arguments is given it, as in `accelerator.backward(loss)`


class ReportedFault(NamedTuple):
    kind: str
    stack: list[Place]  # the innermost first
    error: str  # what PyTorch raised, if it did
    links: dict[str, list[Place]]
    facts: Json


class ReportedBackward(NamedTuple):
    """Sent when a backward first runs from this stack, and again whenever `has_raised` changes."""

    stack: list[Place]  # the innermost first
    returns: list[Place]  # the `return` of each hook that gave a framework its loss
    inner: list[Place]  # nested backward calls, as in a custom Function
    has_raised: bool


class Error(NamedTuple):
    """The exception that ended the program, or what kept it from starting."""

    types: list[str]  # its class, then the bases
    message: str
    stack: list[Place] = []  # noqa: RUF012
    chain: str = ""  # the message, with those of its causes


@dataclass
class Report:
    request: Request
    ending: Ending | None = None
    error: Error | None = None
    status: int | None = None  # of a process that died
    script: Path | None = None
    device: str = ""
    torch: str = ""
    simulated_replicas: int = 0
    backwards: int = 0  # those that completed
    backward_calls: list[ReportedBackward] = field(default_factory=list)
    steps: int = 0
    skipped_steps: int = 0  # by a gradient scaler
    is_evaluation: bool = False  # it computed losses, and made no optimizer and no backward
    had_grad_mode: bool = False  # grad mode was on for one of those losses
    went_on: bool = False  # it ran beyond the first steps, as the analysis expects an error
    moments: list[Moment] = field(default_factory=list)  # only in the trial of a fix
    losses: dict[tuple[Place, str], ReportedLoss] = field(default_factory=dict)
    measurements: dict[str, Measurement] = field(default_factory=dict)  # by process and place
    faults: list[ReportedFault] = field(default_factory=list)
    evidence: set[tuple[str, Path, int]] = field(default_factory=set)  # (rule, file, line) of signs of a bug
    line_numbers: dict[Path, set[int]] = field(default_factory=dict)  # the lines that called torch
    notes: list[str] = field(default_factory=list)
    own_errors: list[str] = field(default_factory=list)  # tracebacks of the runtime's own faults
    output: str = ""  # the end of what the program printed
    seconds: float = 0.0
    stand_ins: StandIns = field(default_factory=StandIns)

    @property
    def is_complete(self) -> bool:
        return self.ending in ("stopped", "finished")

    @property
    def counted_faults(self) -> list[ReportedFault]:
        return [fault for fault in self.faults if self._counts(fault)]

    def _counts(self, fault: ReportedFault) -> bool:
        """An error may be caught on purpose. It counts if it ended the program, or kept it from training."""
        if not fault.error:
            # A NaN that the program tests for is no fault if the program then trains on.
            has_given_up = self.error is not None or not self.backwards
            return not fault.facts.get("is_read") or (
                has_given_up and fault.facts["backward"] > self.backwards
            )
        if self.error is not None and fault.error in self.error.chain:
            last = next(other for other in reversed(self.faults) if other.error == fault.error)
            return fault is last or fault.kind == "overwritten"  # one such error reports every write
        return not self.backwards and bool(fault.facts.get("in_backward")) and self.error is None

    @property
    def progress(self) -> str:
        if not self.device:
            return "loading PyTorch"
        done = f": {self.work}" if self.backwards else ""
        goal = f", up to the backward in {until.path.name}" if (until := self.request.until) else ""
        return f"running on {self.device}{goal}{done}"

    @property
    def work(self) -> str:
        parts = [(self.backwards, "backward call"), (self.steps, "optimizer step")]
        return " and ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in parts if count)

    def take(self, event: Json) -> None:
        match event["event"]:
            case "started":
                self.device, self.torch = event["device"], event["torch"]
            case "script":
                self.script = Path(event["path"])
            case "simulated":
                self.simulated_replicas = event["replicas"]
            case "progress":
                self.backwards = max(self.backwards, event["backwards"])
                self.steps = max(self.steps, event["steps"])
            case "backward":
                stack, returns, inner = (places_of(event[key]) for key in ("stack", "returns", "inner"))
                self.backward_calls.append(ReportedBackward(stack, returns, inner, event["has_raised"]))
            case "note" if event["text"] not in self.notes:
                self.notes.append(event["text"])
            case "went on" if not self.went_on:
                self.went_on = True
                self.notes.append(
                    "The analysis expects a fault, so the probe went on beyond the first steps."
                )
            case "skipped step":
                self.skipped_steps += 1
            case "gradients":
                self.moments.append(Moment.of(event))
            case "flow":
                self.measurements[event["flow"]] = Measurement.of(event)
            case "updates" if event["flow"] in self.measurements:
                self.measurements[event["flow"]].update(event)
            case "stand-in" | "unopened" | "made up" | "no data":
                self.stand_ins.take(event)
            case "evaluation":
                self.is_evaluation, self.had_grad_mode = True, event["had_grad_mode"]
            case "internal":
                self.own_errors.append(event["text"])
            case "loss":
                (place,) = places_of([event["place"]])
                facts = event["value"], event["reduction"], event["requires_grad"], event["function"]
                self.losses[place, event["function"]] = ReportedLoss(
                    place, tuple(event["shape"]), *facts, event["is_argument"]
                )
            case "fault":
                links = {role: places_of(places) for role, places in event["links"].items()}
                stack = places_of(event["stack"])
                self.faults.append(ReportedFault(event["kind"], stack, event["error"], links, event["facts"]))
            case "evidence":
                self.evidence.update((event["rule"], at.path, at.line) for at in places_of(event["places"]))
            case "lines":
                for place in places_of(event["places"]):
                    self.line_numbers.setdefault(place.path, set()).add(place.line)
            case "end" if self.ending is None:
                self.ending, self.status = event["how"], event.get("status")
                if error := event.get("error"):
                    stack = places_of(error.get("stack", []))
                    self.error = Error(error["types"], error["message"], stack, error.get("chain", ""))
