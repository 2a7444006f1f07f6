"""One process of a run, from the guard to the program's end."""

from __future__ import annotations

import importlib
import io
import json
import os
import sys
import tokenize
from typing import Any

from . import channel, landlock, places
from .environment import EarlyVariables
from .guard import FileGuard
from .overlay import Overlay, is_below, real
from .patching import when_imported, wrap

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
# For each variable that names a root, the folders in it that hold only downloads and compiled kernels.
_CACHES = {
    "XDG_CACHE_HOME": ("huggingface", "torch", "torch_extensions"),
    "HF_HOME": ("hub", "xet", "datasets", "modules"),
    "HF_HUB_CACHE": ("",),
    "HF_DATASETS_CACHE": ("",),
    "TORCH_HOME": ("hub",),
    "TORCH_EXTENSIONS_DIR": ("",),
    "TRITON_CACHE_DIR": ("",),
    "CUDA_CACHE_PATH": ("",),
}
_DEFAULT_ROOTS = {
    "XDG_CACHE_HOME": "~/.cache",
    "TRITON_CACHE_DIR": "~/.triton/cache",
    "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
    "TORCH_EXTENSIONS_DIR": {
        "darwin": "~/Library/Caches/torch_extensions",
        "win32": "~/AppData/Local/torch_extensions",
    }.get(sys.platform, ""),
}
_UNSAVED_TIME = 315_619_200  # a file time that no cached bytecode matches


def serve(scratch: str, is_standby: bool) -> None:
    """The first process: gets ready, then waits for its request."""
    channel.connect(scratch)
    temporary = os.path.join(scratch, "t")
    os.mkdir(temporary)
    os.environ.update(
        dict.fromkeys(("TMPDIR", "TEMP", "TMP"), temporary), MPLBACKEND="Agg", PYTHONBREAKPOINT="0"
    )
    caches = _caches()
    if not os.path.isdir(os.path.expanduser(_DEFAULT_ROOTS["TRITON_CACHE_DIR"])):
        os.environ.setdefault("TRITON_CACHE_DIR", temporary)  # native code loads what it writes there
    audits = not landlock.allow_writes_only_in([scratch, "/dev", "/proc", *caches])
    direct = [folder for folders in caches.values() for folder in folders]
    guard = _guard(scratch, direct, audits)
    variables = EarlyVariables(scratch)
    with variables.applied():
        _load_torch(is_standby)
    from . import devices, program

    line = sys.stdin.buffer.readline()
    if not line:
        return
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    request = json.loads(line)
    _lay_unsaved(guard, request.pop("unsaved"))
    request.update(device=devices.choose(request["device"]), direct=direct, audits=audits)
    with open(os.path.join(scratch, "request"), "w") as file:
        json.dump(request, file)
    channel.send("started", device=request["device"], torch=sys.modules["torch"].__version__)
    training = _trace(request)
    variables.watch()
    program.run(request, training)


def join(scratch: str) -> None:
    """A Python process that the program started. It may well be the one that trains."""
    channel.connect(scratch)
    try:
        with open(os.path.join(scratch, "request")) as file:
            request = json.load(file)
    except FileNotFoundError:  # torch started it while loading
        _guard(scratch, [], audits=True)
        return
    _guard(scratch, request["direct"], request["audits"])

    def trace(_: object) -> None:
        from . import program

        program.watch_child(_trace(request))

    when_imported("torch", trace)


def _caches() -> dict[str, list[str]]:
    """The download caches. Writes to them are real, or each probe would download the model again."""
    found = {}
    for variable, names in _CACHES.items():
        given = os.environ.get(variable) or _DEFAULT_ROOTS.get(variable)
        root = os.path.realpath(os.path.expanduser(given)) if given else ""
        if os.path.isdir(root) and not is_below(os.getcwd(), root):
            found[root] = [os.path.realpath(os.path.join(root, name)) for name in names]
            found.update({folder: [] for folder in found[root] if not is_below(folder, root)})
    return found


def _guard(scratch: str, direct: list[str], audits: bool) -> FileGuard:
    sys.dont_write_bytecode = True
    guard = FileGuard(Overlay(scratch, direct))
    guard.install(audits)
    # Only now, so that the modules which these import get the guard's functions.
    from . import commands, leftovers, native_files, shims, terminal, trackers

    inherited = {"GRADSIGHT_PROBE": scratch, "PYTHONPATH": _STARTUP, "PYTHONDONTWRITEBYTECODE": "1"}
    if not audits:  # without Landlock a shell script works on the real files throughout
        inherited["PATH"] = shims.make(scratch)
    os.environ.update(commands.with_inherited(os.environ, inherited))
    commands.install(guard, inherited)
    native_files.install(guard)
    leftovers.install(guard)
    trackers.install(scratch)
    terminal.install()
    when_imported("tempfile", lambda tempfile: setattr(tempfile, "tempdir", None))
    # DataLoader workers make sockets there, which cannot be in the overlay wherever the script sets TMPDIR.
    temporary = os.path.join(scratch, "t")
    when_imported("multiprocessing.util", lambda util: wrap(util, "get_temp_dir", lambda _: temporary))
    return guard


def _load_torch(is_standby: bool) -> None:
    try:
        import torch
    except Exception as error:
        channel.give_up("NoTorch", str(error))
    version = getattr(torch, "__version__", "0")
    if int(version.split(".")[0]) < 2:
        channel.give_up(
            "TooOld", f"{sys.executable} has PyTorch {version}, and the probe needs 2.0 or newer."
        )
    if is_standby:
        importlib.import_module("torch._dynamo")  # preload it, or the first optimizer would


def _lay_unsaved(guard: FileGuard, texts: dict[str, str]) -> None:
    """Put unsaved texts into the overlay, where imports, tracebacks and child processes all find them."""
    for path, text in texts.items():
        try:
            encoding, _ = tokenize.detect_encoding(io.BytesIO(text.encode(errors="replace")).readline)
        except SyntaxError:
            encoding = "utf-8"
        content = (text[1:] if text.startswith("\ufeff") else text).encode(encoding, "replace")
        entry = guard.find(path)
        if entry.lower is not None:
            with open(path, "rb") as saved:
                if saved.read() == content:
                    continue
        # Never through `open`, which would write for real if the file lay in a cache.
        upper = guard.overlay.make_room(entry.path)
        with real.FileIO(upper, "w") as file:
            file.write(content)
        real.utime(upper, (_UNSAVED_TIME, _UNSAVED_TIME))
    importlib.invalidate_caches()


def _trace(request: dict[str, Any]) -> Any:
    from . import as_written, batches, datasets, devices, recording, replicas, tracer

    places.count_as_users(request["script"], request["module"])
    stand_in = devices.install(request["device"], request["replicas"])
    recorder = recording.install() if request["trial"] else None
    if recorder is not None and request["trial"] == "as written":
        as_written.install(recorder.note_precision)
    run = tracer.install(stand_in, request["device"], request["extra_seconds"], request["measures"])
    run.stopping.until = request["until"]
    if recorder is not None:
        run.on_leaf, recorder.names = recorder.key, run.names
    replicas.install(run, request["device"], request["replicas"])
    if request["batch"]:
        batch = batches.Batch(request["batch"])
        batches.install(batch, lambda: run.backwards)
        datasets.install(batch)
    return run
