"""Advice on how to change a run. It names flags in a terminal, and settings in an editor."""

from __future__ import annotations

from typing import NamedTuple

from gradsight.probe.request import Request


class Advice(NamedTuple):
    text: str
    setting: str = ""  # the editor's setting that it is about, without "gradsight."

    def after(self, cause: str) -> Advice:
        return self._replace(text=f"{cause} {self.text}")


class Wording(NamedTuple):
    """The phrases of advice that differ between a terminal and an editor."""

    python: str
    give_arguments: str
    as_arguments: str  # follows "pass an argument"
    timeout: str
    batch: str
    cpu: str
    any_device: str
    call: str
    no_call: str
    as_module: str


_TERMINAL = Wording(
    python="--python",
    give_arguments="after `--`, or as `args` in [tool.gradsight.probe]",
    as_arguments="",
    timeout="--timeout",
    batch="--batch",
    cpu="--device cpu",
    any_device="Leave out --device",
    call="probe one module with --call",
    no_call="probe the file without --call",
    as_module="Run it as a module, with -m.",
)
_EDITOR = Wording(
    python="the setting gradsight.interpreter",
    give_arguments="in the setting gradsight.probe.args",
    as_arguments=" (the setting gradsight.probe.args)",
    timeout="the setting gradsight.probe.timeout",
    batch="the setting gradsight.probe.batch",
    cpu='"cpu" in the setting gradsight.probe.device',
    any_device='Choose "auto" in the setting gradsight.probe.device',
    call="probe a call of one module",
    no_call="probe the whole file",
    as_module="Probe a script outside the package that imports it.",
)


def wording(request: Request) -> Wording:
    return _EDITOR if request.is_from_editor else _TERMINAL
