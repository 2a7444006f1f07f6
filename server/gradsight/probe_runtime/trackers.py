"""Keeps experiment trackers from recording the run, also where the script asks for them outright."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from .patching import Function, when_imported, wrap

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
# A module, what is called in it, and the keywords that it gets.
_FORCED = [
    ("wandb", "init", {"mode": "disabled"}),
    ("swanlab", "init", {"mode": "disabled"}),
    ("neptune", "init_run", {"mode": "debug"}),
    ("comet_ml", "Experiment.__init__", {"disabled": True}),
    ("comet_ml", "start", {"online": False}),
]


def install(scratch: str) -> None:
    store = Path(scratch, "mlruns").as_uri()
    os.environ.update(_SWITCHES, MLFLOW_TRACKING_URI=store)
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # they would not be found in that store
        os.environ.pop(name, None)
    for module, name, keywords in _FORCED:
        when_imported(module, _forcing(name, keywords))
    when_imported("wandb", lambda wandb: wrap(wandb, "login", lambda *_, **__: True))

    def use_own_store(mlflow: Any) -> None:
        wrap(mlflow, "set_tracking_uri", lambda original, *_, **__: original(store))
        client = getattr(mlflow, "MlflowClient", None)
        if client is not None:
            wrap(client, "__init__", lambda original, self, *_, **__: original(self, store, store))

    when_imported("mlflow", use_own_store)


def _forcing(name: str, keywords: Any) -> Function:
    def patch(module: Any) -> None:
        owner, _, function = name.rpartition(".")
        holder = getattr(module, owner, None) if owner else module
        if holder is not None:
            wrap(
                holder,
                function,
                lambda original, /, *args, **kwargs: original(*args, **{**kwargs, **keywords}),
            )

    return patch
