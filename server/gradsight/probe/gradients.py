"""The gradients that a run recorded, as `probe_runtime/recording.py` sends them."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple


class Sketch(NamedTuple):
    """Random projections of a gradient, which roughly preserve the distances between gradients."""

    shape: list[int]
    values: list[float]  # empty if it could not be read
    non_finite: str  # a digest of where it is NaN or infinite; those elements count as 0 in `values`
    eps: float  # of its dtype


class Moment(NamedTuple):
    """The gradients after a backward or an `autograd.grad`, or at an optimizer's step."""

    kind: Literal["backward", "grad", "step"]
    process: str
    place: str
    seed: int  # torch's random seed
    eps: float  # of the coarsest dtype that was saved so far
    gradients: dict[str, Sketch | None]  # by a key that is the same in every run
    names: dict[str, str]  # the parameter's name for each key, if it has one

    @classmethod
    def of(cls, event: dict[str, Any]) -> Moment:
        sent = event["gradients"]
        return cls(
            event["kind"],
            event["process"],
            event["place"],
            event["seed"],
            event["eps"],
            {key: sketch and Sketch(**sketch) for key, (_, sketch) in sent.items()},
            {key: name for key, (name, _) in sent.items() if name},
        )
