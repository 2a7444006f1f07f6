"""Why a run proved nothing, and what to try."""

from __future__ import annotations

import re
import signal

from gradsight.probe.places import line_name
from gradsight.probe.report import Error, Report
from gradsight.project.files import Project

_OTHER_PYTHON = "choose another interpreter with --python or the `interpreter` setting"
_ARGUMENTS = "Give the script its arguments after `--`, or as `args` in [tool.gradsight.probe]."
_SMALLER = "Pass a smaller batch size to the script, or free some memory."
_CALL = "probe one module with --call"
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED", re.I)
_REFUSED_WRITE = r"Permission denied|[Rr]ead-?only (file|database)"
_NEEDS_GPU = re.compile(r"\b(cuda|nvidia|nccl|gpus?)\b", re.I)
_LACKS_ON_MPS = re.compile(r"(?<!allocated on )\bMPS\b")  # "allocated on MPS" means a tensor left on the CPU
_NEEDS_LAUNCHER = re.compile(r"\b(LOCAL_RANK|RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT)\b")


def why_inconclusive(report: Report, project: Project) -> str:
    request = report.request
    if report.ending == "cancelled":
        return "The probe was cancelled."
    if report.ending == "timeout":
        stage = f"after {report.work}" if report.backwards else "before the first backward"
        return (
            f"Timed out after {request.timeout:g} s, {stage if report.device else 'while loading PyTorch'}. "
            f"Raise --timeout, pass arguments that load less data{_or_batch(report)}, or {_CALL}."
        )
    if report.ending == "died":
        return _death(report)
    if report.error is not None:
        if report.ending == "unprepared":
            return _unprepared(report, report.error)
        return _crash(report, report.error, project)
    if report.skipped_steps and not report.steps:
        return (
            "The gradient scaler skipped every step, since the gradients were not finite. "
            "Probe a longer run on real data, or lower its `init_scale`."
        )
    if report.steps:
        return "The optimizer stepped, but no backward ran before it. Check that the loop calls backward()."
    return (
        "The program ended without a backward, so there was nothing to check. "
        f"Probe the script that trains, pass the arguments that make it train, or {_CALL}."
    )


def _or_batch(report: Report) -> str:
    if report.request.batch:
        return ", make the batch smaller"
    return "" if report.backwards or not report.device else ", stand in for the data with --batch"


def what_ended(report: Report, project: Project) -> str:
    """What ended a run that did not go well, without advice. That may be an error that the program caught."""
    if report.ending == "timeout":
        return f"It timed out after {report.request.timeout:g} s."
    if report.error is not None and report.ending == "crashed":
        return _exception(report.error, project)
    if caught := next((fault for fault in report.faults if fault.error), None):
        return _exception(Error(["A caught error"], caught.error, caught.stack), project)
    return why_inconclusive(report, project)


def is_set_up_at_fault(report: Report) -> bool:
    """Whether it crashed for want of memory, data, a package, an argument or a device."""
    error = report.error
    return error is not None and ("SystemExit" in error.types or bool(_set_up_advice(report, error)))


def lacks_data(report: Report) -> bool:
    """Whether a stand-in batch would get it past what ended it."""
    return report.stand_ins.are_needed and not report.request.batch


def has_stand_ins(report: Report) -> bool:
    """Whether stand-in data may be to blame for an error. In a fix's trial, the fix is blamed instead."""
    return bool(report.stand_ins.is_used or report.stand_ins.datasets) and not report.request.trial


def _last_output(report: Report) -> str:
    lines = report.output.strip().splitlines()
    return f" Its last output: {_one_line(lines[-1])}" if lines else ""


def _one_line(text: str, limit: int = 400) -> str:
    line = " ".join(text.split())
    line = line if len(line) <= limit else line[: limit - 1] + "…"
    return line if line.endswith((".", "?", "!", "…")) else line + "."


def _death(report: Report) -> str:
    status = report.status
    if status is None or status >= 0:
        how = "ended abruptly" if status is None else f"exited abruptly with status {status}"
    else:
        how = f"was killed by a signal ({signal.strsignal(-status) or -status})"
    if status == -9:
        return f"The program {how}, most likely for running out of memory. {_SMALLER}"
    if not report.device:
        return (
            f"{report.request.python} {how} before it had loaded PyTorch.{_last_output(report)} "
            f"Check that it can `import torch`, or {_OTHER_PYTHON}."
        )
    return f"The program {how}.{_last_output(report)} Run it with `python -X faulthandler` to see where."


def _unprepared(report: Report, error: Error) -> str:
    python, message = report.request.python, _one_line(error.message)
    match error.types[0]:
        case "NoInterpreter":
            return f"{python} cannot be started: {message} Repair it, or {_OTHER_PYTHON}."
        case "NoTorch":
            return f"{python} cannot import torch: {message} Install PyTorch there, or {_OTHER_PYTHON}."
        case "TooOld":
            return f"{message} Upgrade it, or {_OTHER_PYTHON}."
        case "Unusable":
            return message
    return f"The probe could not start: {message} Check the working directory and the temporary folder."


def _place(error: Error, project: Project) -> str:
    return f" at {line_name(project, error.stack[0].path, error.stack[0].line)}" if error.stack else ""


def _exception(error: Error, project: Project) -> str:
    name = error.types[0] + _place(error, project)
    return f"{name}: {_one_line(error.message)}" if error.message else f"{name}."


def _crash(report: Report, error: Error, project: Project) -> str:
    if "SystemExit" in error.types:
        place = _place(error, project)
        if error.message.isdigit():
            cause = f"The program exited with status {error.message}{place}.{_last_output(report)}"
        else:
            cause = f"The program exited{place}: {_one_line(error.message)}"
        if report.backwards:
            return f"{cause} That was its own choice, after {report.work}. See what makes it give up."
        # A launcher such as Hydra turns every error into an exit.
        return f"{cause} {_data_advice(report, error) or _ARGUMENTS}"
    return f"{_exception(error, project)} {_set_up_advice(report, error) or _advice(report, error)}"


def _set_up_advice(report: Report, error: Error) -> str:
    types, text = set(error.types), error.chain or error.message
    if types & {"MemoryError", "OutOfMemoryError"} or _OUT_OF_MEMORY.search(text):
        return f"It ran out of memory. {_SMALLER}"
    if "for the MPS device" in text or (report.device == "mps" and _LACKS_ON_MPS.search(text)):
        return "That is a limit of PyTorch on Apple's GPUs, and no fault of the program. Use --device cpu."
    if "ImportError" in types:
        if "relative import" in text:
            return "Run it as a module, with -m."
        return f"Install what is missing into {report.request.python}, or {_OTHER_PYTHON}."
    if lacks_data(report) and not re.search(_REFUSED_WRITE, text):
        return _data_advice(report, error)
    if "FileNotFoundError" in types or re.search(r"No such file|not found|does not exist", text):
        beyond = "--batch stands in only for datasets and loaders. " if report.request.batch else ""
        return (
            f"It ran in {report.request.folder}. {beyond}"
            f"Put the data in place, pass its path as an argument, or {_CALL}."
        )
    if "PermissionError" in types or re.search(_REFUSED_WRITE, text):
        return (
            "The probe refuses a write that it cannot redirect. "
            f"Pass an argument that turns it off, or {_CALL}."
        )
    if "EOFError" in types and "reading a line" in text:
        return f"The probe has no input to give. {_ARGUMENTS}"
    if "SyntaxError" in types:
        return ""
    if _NEEDS_LAUNCHER.search(text):
        return "It expects torchrun. Set RANK=0, LOCAL_RANK=0 and WORLD_SIZE=1 to run it as one process."
    if report.device != "cuda" and _NEEDS_GPU.search(text) and "device-side assert" not in text:
        return f"It needs more of a GPU than the probe can stand in for. Probe it on one, or {_CALL}."
    return _data_advice(report, error)


def _data_advice(report: Report, error: Error) -> str:
    if lacks_data(report):
        return f"The data could not be opened from {report.request.folder}."
    if has_stand_ins(report) and "NameError" not in error.types:
        return (
            "The stand-in batch may be the cause: "
            "check that it has the structure, shapes and dtypes of the loader's own."
        )
    return ""


def _advice(report: Report, error: Error) -> str:
    types, text = set(error.types), error.chain or error.message
    if "SyntaxError" in types:
        return f"Correct it, or if {report.request.python} is too old for it {_OTHER_PYTHON}."
    if "device-side assert" in text:
        return "A kernel refused a label or an index, on that line or before it. --device cpu says which."
    if "IndexError" in types and not report.request.args and "list index" in text and not report.backwards:
        return f"Mend it if it is the program's own error. It may also lack arguments. {_ARGUMENTS}"
    return "That is none of the faults that gradsight knows. Mend it or the set-up, and probe again."
