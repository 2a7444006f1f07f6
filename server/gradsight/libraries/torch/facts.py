"""The table of what each operation saves, aliases and frees, as measured on real torch."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple


class Flow(NamedTuple):
    """What backward needs when one argument requires grad."""

    slot: str
    needs: tuple[str, ...]  # slots, and results such as "out0", that must stay unchanged
    frees: bool
    may_need: tuple[str, ...]  # for some inputs only


class Slot(NamedTuple):
    """An argument that is a tensor, or a list of them."""

    name: str  # its position; "0*" is a list
    position: int
    is_list: bool


class Need(NamedTuple):
    """A slot or a result that backward reads if one of some slots requires grad."""

    name: str
    surely_for: tuple[str, ...]
    perhaps_for: tuple[str, ...]  # includes `surely_for`


@dataclass(frozen=True, slots=True)
class OperationFacts:
    slots: tuple[Slot, ...]
    with_dim: bool
    flows: tuple[Flow, ...]
    outputs: tuple[str, ...]  # "like", "float", "int" or "bool" for each result
    view: str  # "must", "may" or ""
    broadcasts: bool
    saved_inputs: tuple[Need, ...]  # `flows` regrouped by the slot that is needed
    saved_results: tuple[Need, ...]  # the same for each result; empty if none is needed

    def output(self, index: int) -> str:
        return self.outputs[index if index < len(self.outputs) else -1]


@cache
def _table() -> dict[str, Any]:
    operations: dict[str, Any] = json.loads(Path(__file__).with_name("operations.json").read_text())[
        "operations"
    ]
    return operations


def is_operation(name: str) -> bool:
    return name in _table()


@cache
def forms(name: str) -> tuple[OperationFacts, ...]:
    """The ways to call an operation, those with the most tensors first."""
    found = (_facts(form, row) for form, row in _table().get(name, {}).items())
    return tuple(sorted(found, key=lambda facts: (-len(facts.slots), not facts.with_dim)))


def _facts(form: str, row: dict[str, Any]) -> OperationFacts:
    positions, _, dim = form.partition("+")
    names = positions.split(",") if positions else []
    flows = tuple(
        Flow(slot, tuple(flow.get("must", ())), flow.get("frees") == "must", tuple(flow.get("may", ())))
        for slot, flow in row["grad"].items()
    )
    needed = dict.fromkeys(name for flow in flows for name in (*flow.needs, *flow.may_need))
    results = max((int(name.removeprefix("out")) + 1 for name in needed if name.startswith("out")), default=0)
    return OperationFacts(
        tuple(Slot(name, int(name.rstrip("*")), name.endswith("*")) for name in names),
        bool(dim),
        flows,
        tuple(row.get("outputs", ["like"])),
        row.get("view", ""),
        row.get("broadcasts", False),
        tuple(_need(name, flows) for name in needed if name in names),
        tuple(_need(f"out{index}", flows) for index in range(results)),
    )


def _need(name: str, flows: tuple[Flow, ...]) -> Need:
    surely = tuple(flow.slot for flow in flows if name in flow.needs)
    return Need(name, surely, tuple(flow.slot for flow in flows if name in flow.needs + flow.may_need))
