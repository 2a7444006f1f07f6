"""Measure what each torch operation saves, aliases and frees, and write the table gradsight reads.

Usage: python server/tools/measure_operations.py [OUTPUT] [--device cuda]

The table maps an operation's name, then a form, to facts. A form lists the positional arguments that
are tensors ("0,2"; "0*" is a list of them), plus "+dim" where giving a dimension changes the facts.

grad        For each slot that gradient reaches, measured with only that slot requiring grad: the slots
            and results ("out0") that `must` (in every sample) or `may` (in some) stay unchanged, and
            whether a backward pass `frees` something that a second one needs.
outputs     Each result's kind: "float" (complex included), "int", "bool", or "like" the input.
many        The number of results varies, and "out0" stands for each of them.
view        Whether the first result shares slot 0's version counter.
broadcasts  The result's shape is the broadcast of the tensor arguments' shapes.

Empty lists, "never" and false are left out.
"""

from __future__ import annotations

import argparse
import json
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from operation_samples import form_of, opinfo_samples, spellings
from operation_samples_extra import extra_samples
from operation_trials import Needs, Observation, map_tensors, observe

TABLE = Path(__file__).resolve().parents[1] / "gradsight" / "libraries" / "torch" / "operations.json"

OperationFacts = dict[str, Any]


def certainty(answers: Iterable[bool]) -> str | None:
    seen = set(answers)
    return None if True not in seen else "may" if False in seen else "must"


def without_blanks(facts: OperationFacts) -> OperationFacts:
    return {key: value for key, value in facts.items() if value}


def merge_needs(needs: list[Needs]) -> OperationFacts:
    must = frozenset.intersection(*(need.unchanged for need in needs))
    may = frozenset.union(*(need.unchanged for need in needs)) - must
    frees = certainty(need.frees for need in needs)
    return without_blanks({"must": sorted(must), "may": sorted(may), "frees": frees})


def merge_kinds(kinds: Iterable[str]) -> str:
    seen = set(kinds)
    return seen.pop() if len(seen) == 1 else "like"


def merge(observations: list[Observation]) -> OperationFacts:
    # Flags such as return_indices turn one result into several. The table describes the default.
    observations = [seen for seen in observations if not seen.returns_sequence] or observations
    needs = {
        slot: [need for seen in observations for need in seen.needs[slot]] for slot in observations[0].needs
    }
    many = len({len(seen.kinds) for seen in observations}) > 1
    # With many results, zip stops at the shortest and only the first is kept.
    outputs = [merge_kinds(kinds) for kinds in zip(*(seen.kinds for seen in observations), strict=False)]
    return {
        "grad": {slot: merge_needs(found) for slot, found in needs.items() if found},
        "outputs": outputs[:1] if many else outputs,
    } | without_blanks(
        {
            "many": many,
            "view": certainty(seen.view for seen in observations),
            "broadcasts": all(seen.broadcasts for seen in observations),
        }
    )


def merge_forms(forms: dict[str, list[Observation]]) -> dict[str, OperationFacts]:
    merged: dict[str, OperationFacts] = {}
    for form in sorted(forms):
        facts = merge(forms[form])
        if merged.setdefault(form.removesuffix("+dim"), facts) != facts:
            merged[form] = facts
    return merged


def measure(device: str = "cpu") -> dict[str, dict[str, OperationFacts]]:
    found: dict[str, dict[str, list[Observation]]] = defaultdict(lambda: defaultdict(list))
    for original in chain(opinfo_samples(), extra_samples()):
        moved = replace(original, args=map_tensors(original.args, lambda tensor: tensor.to(device)))
        for sample in spellings(moved):
            if observation := observe(sample):
                found[sample.name][form_of(sample)].append(observation)
    return {name: merge_forms(found[name]) for name in sorted(found)}


def render(operations: dict[str, dict[str, OperationFacts]]) -> str:
    version = json.dumps(torch.__version__.partition("+")[0])
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(forms)}" for name, forms in operations.items())
    return f'{{"torch": {version}, "operations": {{\n{rows}\n}}}}\n'


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure torch's operations and write their table.")
    parser.add_argument("output", nargs="?", type=Path, default=TABLE)
    parser.add_argument("--device", default="cpu", help="to compare with the table, which is the CPU's")
    options = parser.parse_args()
    output = options.output
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # Deprecated operations are measured on purpose.
    operations = measure(options.device)
    output.write_text(render(operations), encoding="utf-8", newline="\n")
    print(f"Wrote {len(operations)} operations to {output}")


if __name__ == "__main__":
    main()
