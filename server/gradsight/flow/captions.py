"""The words on each part of a flow, which the tree and the pictures share."""

from __future__ import annotations

import math
from typing import NamedTuple

from gradsight.flow.locations import Locate
from gradsight.flow.model import Flow, Group, Link, Status, Stop, Term

FAINT_SHARE = 1e-3  # a term with less of a group's gradient is pointed out
_STYLES = {
    Status.TRAINED: "good",
    Status.NOT_OPTIMIZED: "warning",
    Status.FROZEN: "dim",
    Status.CUT: "bad",
    Status.UNKNOWN: "warning",
}
_STATUSES = {
    Status.TRAINED: "trained",
    Status.NOT_OPTIMIZED: "gets a gradient, but is not updated",
    Status.FROZEN: "frozen",
    Status.CUT: "cut",
    Status.UNKNOWN: "unknown",
}


class Caption(NamedTuple):
    text: str  # it may hold anything: each format escapes it
    style: str = ""  # "good", "bad", "warning", "bold", "dim", or "margin" for a place


def title(flow: Flow, locate: Locate) -> list[Caption]:
    return [Caption(f"{locate(flow.span)}:", "margin"), Caption(" backward of "), Caption(flow.loss, "bold")]


def of_term(term: Term, locate: Locate) -> list[Caption]:
    weight = f"{term.weight} = {term.weight_value}" if term.weight_value else term.weight
    reduction = {"unknown": "unknown reduction", "none": "not reduced"}.get(term.reduction, term.reduction)
    over = f"{',' if term.reduction == 'none' else ' over'} {term.over}" if term.over else ""
    captions = [Caption(f"weight {weight}"), Caption(reduction + over)]
    if term.grows_with_batch:
        captions.append(Caption("grows with the batch", "warning"))
    if term.cut:
        captions.append(of_stop(term.cut, locate))
    elif term.has_gradient is False:
        captions.append(Caption("no gradient", "dim"))
    if term.value is not None:
        captions.append(_measured("value", term.value))
    return captions


def of_group(group: Group, locate: Locate) -> list[Caption]:
    """The captions of a group, starting with its status."""
    is_cut = group.status is Status.CUT
    captions = [of_stop(group.cut, locate) if is_cut and group.cut else of_status(group.status)]
    if group.tensors is not None:
        captions.append(Caption(f"{group.tensors} tensor{'s' * (group.tensors != 1)}", "dim"))
    if (norm := norm_of(group)) is not None:
        captions.append(_measured("gradient norm", norm))
    if group.moved is not None:
        is_odd = not group.moved and group.status is Status.TRAINED
        captions.append(Caption(f"weights {'moved' if group.moved else 'did not move'}", "warning" * is_odd))
    return captions


def of_link(link: Link, group: Group, locate: Locate) -> list[Caption]:
    """Nothing for a term that simply gives the group a gradient, until the probe has measured it."""
    captions = []
    if link.status is Status.CUT and (stop := stop_of(link, group)):
        captions.append(of_stop(stop, locate))
    elif link.term not in group.terms:
        captions.append(of_status(link.status))
    if link.gradient_norm is not None and (link.gradient_norm or not captions):
        captions.append(_measured("norm", link.gradient_norm))
        if (share := share_of(link, group)) is not None:
            captions.append(Caption(_share(share), "warning" * is_faint(link, group)))
    return captions


def of_status(status: Status) -> Caption:
    return Caption(_STATUSES[status], _STYLES[status])


def of_stop(stop: Stop, locate: Locate) -> Caption:
    return Caption(f"cut by {stop.how} at {locate(stop.span)}", "bad")


def remarks(flow: Flow) -> list[Caption]:
    """What a reader must know before trusting the picture."""
    found = [Caption(f"Not complete: {gap}", "warning") for gap in flow.gaps]
    if flow.is_complete and not flow.groups:
        found.append(Caption("It reaches no parameters.", "warning"))
    if flow.conditions:
        found.append(Caption(f"This holds if {'; '.join(flow.conditions)}.", "dim"))
    return found


def stop_of(link: Link, group: Group) -> Stop | None:
    return link.cut or group.cut


def norm_of(group: Group) -> float | None:
    """The gradient norm to show. A zero is left out for a cut or frozen group, where it is obvious."""
    return group.gradient_norm or None if group.status in (Status.CUT, Status.FROZEN) else group.gradient_norm


def share_of(link: Link, group: Group) -> float | None:
    """The link's share of the sum of all terms' norms. The group's own norm is smaller where terms cancel."""
    total = sum(each.gradient_norm or 0.0 for each in group.links)
    return link.gradient_norm / total if link.gradient_norm is not None and 0 < total < math.inf else None


def is_faint(link: Link, group: Group) -> bool:
    share = share_of(link, group)
    return link.term in group.terms and share is not None and share < FAINT_SHARE


def _share(share: float) -> str:
    """The share as text, never rounded to 0% or 100%."""
    if 0 < share < FAINT_SHARE:
        return f"1 part in {float(f'{1 / share:.2g}'):{',.0f' if share > 1e-12 else '.2g'}}"
    if 0.99 < share < 1:
        return ">99%"
    return "100%" if share == 1 else f"{100 * share:.2g}%"


def _measured(label: str, number: float) -> Caption:
    return Caption(f"{label} {number:.4g}", "bold" if math.isfinite(number) else "bad")
