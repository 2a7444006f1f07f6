"""Why a run proved nothing, and what to try."""

from __future__ import annotations

import re
import signal

from gradsight.probe.advice import Advice, wording
from gradsight.probe.places import line_name
from gradsight.probe.report import Error, Report
from gradsight.project.files import Project

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED", re.I)
_REFUSED_WRITE = r"Permission denied|[Rr]ead-?only (file|database)"
_NEEDS_GPU = re.compile(r"\b(cuda|nvidia|nccl|gpus?)\b", re.I)
_LACKS_ON_MPS = re.compile(r"(?<!allocated on )\bMPS\b")  # "allocated on MPS" means a tensor left on the CPU
_NEEDS_LAUNCHER = re.compile(r"\b(LOCAL_RANK|RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT)\b")


def why_inconclusive(report: Report, project: Project) -> Advice:
    request, words = report.request, wording(report.request)
    if report.ending == "cancelled":
        return Advice("The probe was cancelled.")
    if report.ending == "timeout":
        stage = f"after {report.work}" if report.backwards else "before the first backward"
        return Advice(
            f"Timed out after {request.timeout:g} s, {stage if report.device else 'while loading PyTorch'}. "
            f"Raise {words.timeout}, pass arguments that load less data{_or_batch(report)}, or {words.call}.",
            "probe.timeout",
        )
    if report.ending == "died":
        return _death(report)
    if report.error is not None:
        if report.ending == "unprepared":
            return _unprepared(report, report.error)
        return _crash(report, report.error, project)
    if report.skipped_steps and not report.steps:
        return Advice(
            "The gradient scaler skipped every step, since the gradients were not finite. "
            "Probe a longer run on real data, or lower its `init_scale`."
        )
    if report.steps:
        return Advice(
            "The optimizer stepped, but no backward ran before it. Check that the loop calls backward()."
        )
    return Advice(
        "The program ended without a backward, so there was nothing to check. "
        f"Probe the script that trains, pass the arguments that make it train{words.as_arguments}, "
        f"or {words.call}.",
        "probe.args",
    )


def why_not_reached(report: Report) -> Advice:
    """For a run that went well, but not as far as the backward that was asked for."""
    ended = f"the program ended after {report.work}" if report.work else "the program only evaluates"
    how = wording(report.request).as_arguments
    return Advice(f"{ended}. Pass the arguments that lead there{how}, or probe another script.", "probe.args")


def with_batch_setting(reason: str, batch: str | None) -> Advice:
    """For an editor's run that lacked its data. `batch` is the one that can be offered."""
    if batch is not None:
        return Advice(f"{reason} It can run without the data, on the batch {batch}.", "probe.batch")
    example = "(torch.rand(4, 3, 32, 32), torch.randint(10, (4,)))"
    how = f"put a batch like the loader's in the setting gradsight.probe.batch, as in {example}."
    return Advice(f"{reason} To probe without the data, {how}", "probe.batch")


def _or_other_python(report: Report, first: str) -> Advice:
    other = f"choose another interpreter with {wording(report.request).python}"
    return Advice(f"{first}, or {other}.", "interpreter")


def _give_arguments(report: Report) -> Advice:
    return Advice(f"Give the script its arguments {wording(report.request).give_arguments}.", "probe.args")


def _use_less_memory(report: Report) -> Advice:
    how = wording(report.request).as_arguments
    return Advice(f"Pass a smaller batch size to the script{how}, or free some memory.", "probe.args")


def _or_batch(report: Report) -> str:
    if report.request.batch:
        return ", make the batch smaller"
    if report.backwards or not report.device:
        return ""
    return f", stand in for the data with {wording(report.request).batch}"


def what_ended(report: Report, project: Project) -> str:
    """What ended a run that did not go well, without advice. That may be an error that the program caught."""
    if report.ending == "timeout":
        return f"It timed out after {report.request.timeout:g} s."
    if report.error is not None and report.ending == "crashed":
        return _exception(report.error, project)
    if caught := next((fault for fault in report.faults if fault.error), None):
        return _exception(Error(["A caught error"], caught.error, caught.stack), project)
    return why_inconclusive(report, project).text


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


def _death(report: Report) -> Advice:
    status = report.status
    if status is None or status >= 0:
        how = "ended abruptly" if status is None else f"exited abruptly with status {status}"
    else:
        how = f"was killed by a signal ({signal.strsignal(-status) or -status})"
    if status == -9:
        return _use_less_memory(report).after(f"The program {how}, most likely for running out of memory.")
    if not report.device:
        cause = f"{report.request.python} {how} before it had loaded PyTorch.{_last_output(report)}"
        return _or_other_python(report, f"{cause} Check that it can `import torch`")
    return Advice(
        f"The program {how}.{_last_output(report)} Run it with `python -X faulthandler` to see where."
    )


def _unprepared(report: Report, error: Error) -> Advice:
    python, message, words = report.request.python, _one_line(error.message), wording(report.request)
    match error.types[0]:
        case "NoInterpreter":
            return _or_other_python(report, f"{python} cannot be started: {message} Repair it")
        case "NoTorch":
            return _or_other_python(report, f"{python} cannot import torch: {message} Install PyTorch there")
        case "TooOld":
            return _or_other_python(report, f"{message} Upgrade it")
        case "NoDevice":
            return Advice(
                f"{message} {words.any_device}, or probe on a machine that has one.", "probe.device"
            )
        case "TrainsOnImport":
            return Advice(f'{message} Put that code under `if __name__ == "__main__":`, or {words.no_call}.')
        case "Unusable":
            return Advice(message)
    return Advice(
        f"The probe could not start: {message} Check the working directory and the temporary folder."
    )


def _place(error: Error, project: Project) -> str:
    return f" at {line_name(project, error.stack[0].path, error.stack[0].line)}" if error.stack else ""


def _exception(error: Error, project: Project) -> str:
    name = error.types[0] + _place(error, project)
    return f"{name}: {_one_line(error.message)}" if error.message else f"{name}."


def _crash(report: Report, error: Error, project: Project) -> Advice:
    if "SystemExit" in error.types:
        place = _place(error, project)
        if error.message.isdigit():
            cause = f"The program exited with status {error.message}{place}.{_last_output(report)}"
        else:
            cause = f"The program exited{place}: {_one_line(error.message)}"
        if report.backwards:
            return Advice(f"{cause} That was its own choice, after {report.work}. See what makes it give up.")
        # A launcher such as Hydra turns every error into an exit.
        return (_data_advice(report, error) or _give_arguments(report)).after(cause)
    return (_set_up_advice(report, error) or _advice(report, error)).after(_exception(error, project))


def _set_up_advice(report: Report, error: Error) -> Advice | None:
    types, text, words = set(error.types), error.chain or error.message, wording(report.request)
    if types & {"MemoryError", "OutOfMemoryError"} or _OUT_OF_MEMORY.search(text):
        return _use_less_memory(report).after("It ran out of memory.")
    if "for the MPS device" in text or (report.device == "mps" and _LACKS_ON_MPS.search(text)):
        cause = "That is a limit of PyTorch on Apple's GPUs, and no fault of the program."
        return Advice(f"{cause} Use {words.cpu}.", "probe.device")
    if "ImportError" in types:
        if "relative import" in text:
            return Advice(words.as_module)
        return _or_other_python(report, f"Install what is missing into {report.request.python}")
    if lacks_data(report) and not re.search(_REFUSED_WRITE, text):
        return _data_advice(report, error)
    if "FileNotFoundError" in types or re.search(r"No such file|not found|does not exist", text):
        beyond = "The batch stands in only for datasets and loaders. " if report.request.batch else ""
        return Advice(
            f"It ran in {report.request.folder}. {beyond}"
            f"Put the data in place, pass its path as an argument{words.as_arguments}, or {words.call}.",
            "probe.args",
        )
    if "PermissionError" in types or re.search(_REFUSED_WRITE, text):
        return Advice(
            "The probe refuses a write that it cannot redirect. "
            f"Pass an argument that turns it off{words.as_arguments}, or {words.call}.",
            "probe.args",
        )
    if "EOFError" in types and "reading a line" in text:
        return _give_arguments(report).after("The probe has no input to give.")
    if "SyntaxError" in types:
        return None
    if _NEEDS_LAUNCHER.search(text):
        return Advice(
            "It expects torchrun. Set RANK=0, LOCAL_RANK=0 and WORLD_SIZE=1 to run it as one process."
        )
    if report.device != "cuda" and _NEEDS_GPU.search(text) and "device-side assert" not in text:
        return Advice(
            f"It needs more of a GPU than the probe can stand in for. Probe it on one, or {words.call}."
        )
    return _data_advice(report, error)


def _data_advice(report: Report, error: Error) -> Advice | None:
    if lacks_data(report):
        return Advice(f"The data could not be opened from {report.request.folder}.")
    if has_stand_ins(report) and "NameError" not in error.types:
        return Advice(
            "The stand-in batch may be the cause: "
            "check that it has the structure, shapes and dtypes of the loader's own.",
            "probe.batch",
        )
    return None


def _advice(report: Report, error: Error) -> Advice:
    types, text = set(error.types), error.chain or error.message
    if "SyntaxError" in types:
        other = f"choose another interpreter with {wording(report.request).python}"
        return Advice(f"Correct it, or if {report.request.python} is too old for it {other}.", "interpreter")
    if "device-side assert" in text:
        cause = "A kernel refused a label or an index, on that line or before it."
        return Advice(f"{cause} {wording(report.request).cpu} says which.", "probe.device")
    if "IndexError" in types and not report.request.args and "list index" in text and not report.backwards:
        return _give_arguments(report).after(
            "Mend it if it is the program's own error. It may also lack arguments."
        )
    return Advice("That is none of the faults that gradsight knows. Mend it or the set-up, and probe again.")
