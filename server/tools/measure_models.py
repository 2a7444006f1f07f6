"""Writes the shipped summaries of other packages' models and criteria, by running the real ones.

    python server/tools/measure_models.py [PACKAGE ...]

The packages must be installed. Nothing is downloaded: models are built on the meta device, or very small.
"""

from __future__ import annotations

import json
import sys
import warnings
from importlib.metadata import version

import criterion_trials
import model_samples
import model_trials
from gradsight.libraries.installed import shipped
from gradsight.libraries.installed.summary import Catalog
from gradsight.project.cache import converter

PACKAGES = sorted(
    {module.partition(".")[0] for module in criterion_trials.SAMPLES} | set(model_samples.SAMPLES)
)


def measure(package: str) -> Catalog:
    samples = model_samples.SAMPLES.get(package, dict)()
    return Catalog(
        version(package),
        tuple(model_samples.NEUTRAL.get(package, "").split()),
        {name: model_trials.measure(sample) for name, sample in samples.items()},
        criterion_trials.criteria_of(package),
    )


def as_text(catalog: Catalog) -> str:
    """One line for each entry, so that a diff shows which have changed."""
    compact = json.JSONEncoder(separators=(",", ":")).encode
    tables = []
    for key, value in converter().unstructure(catalog).items():
        if isinstance(value, dict):
            rows = ",\n".join(f"{compact(name)}:{compact(entry)}" for name, entry in value.items())
            tables.append(f'"{key}":{{\n{rows}\n}}')
        else:
            tables.append(f'"{key}":{compact(value)}')
    return "{\n" + ",\n".join(tables) + "\n}\n"


def main() -> None:
    warnings.simplefilter("ignore")
    for package in sys.argv[1:] or PACKAGES:
        (shipped.FOLDER / f"{package}.json").write_text(as_text(measure(package)))
        print(package, flush=True)


if __name__ == "__main__":
    main()
