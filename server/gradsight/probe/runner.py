"""Starting, following and ending a run."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gradsight.probe import supervisor
from gradsight.probe.report import Error, Json, Report
from gradsight.probe.request import Request

RUNTIME = Path(__file__).parent.parent / "probe_runtime" / "main.py"
STANDBY_SECONDS = 600.0
KEPT_OUTPUT = 20_000
_POLL_SECONDS = 0.01
_EXIT_SECONDS = 30.0
# Torch's socket for shared memory lies below the scratch folder. macOS allows such a path 103 bytes.
_ROOM_FOR_TEMPORARY = 103 - len("/gs-12345678/t/torch-shm-dir-123456/manager.sock")

Listener = Callable[[str], object]
Variables = dict[str, str | None]  # environment variables set, or removed, above `import torch`


def _make_scratch() -> str:
    parent = os.path.realpath(tempfile.gettempdir())
    if os.name != "nt" and len(os.fsencode(parent)) > _ROOM_FOR_TEMPORARY and os.access("/tmp", os.W_OK):
        parent = os.path.realpath("/tmp")
    return tempfile.mkdtemp(prefix="gs-", dir=parent)


class _Process:
    """An interpreter that loads torch, and then runs one request."""

    def __init__(self, request: Request, variables: Variables, is_standby: bool, may_restart: bool) -> None:
        python, folder = request.python, request.folder
        self.python, self.folder, self.environment = python, folder, dict(os.environ)
        self.on_output: Listener | None = None
        self.output = ""
        self.variables = variables  # those in force when it loads torch
        self.wanted_variables: Variables | None = None  # set if it ended to restart with other variables
        self.scratch = _make_scratch()
        Path(self.scratch, "variables").write_text(json.dumps([variables, may_restart]))
        self._events = open(os.path.join(self.scratch, "events"), "a+b")  # noqa: SIM115
        self._unread = b""
        self._closing = threading.Lock()
        program = [str(python), str(RUNTIME), self.scratch, *["--standby"] * is_standby]
        try:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", "-B", supervisor.__file__, self.scratch, *program],
                cwd=folder,
                env=_environment_of(request),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # A signal to gradsight's process group must not kill the supervisor, which cleans up.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError:
            self._events.close()
            supervisor.remove_scratch(self.scratch)
            raise
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    @property
    def is_alive(self) -> bool:
        return self._supervisor.poll() is None

    def fits(self, request: Request, variables: Variables) -> bool:
        wanted = request.python, request.folder, dict(os.environ), variables
        return self.is_alive and (self.python, self.folder, self.environment, self.variables) == wanted

    def send(self, request: Request) -> None:
        assert self._supervisor.stdin is not None
        with contextlib.suppress(OSError):  # if it has ended, its events say why
            self._supervisor.stdin.write(json.dumps(request.as_json()).encode() + b"\n")
            self._supervisor.stdin.flush()

    def new_events(self) -> Iterator[Json]:
        *lines, self._unread = (self._unread + self._events.read()).split(b"\n")
        for line in lines:
            try:
                event = json.loads(line)
            except ValueError:
                continue  # its writer was killed halfway
            if event.get("how") == "restart":
                self.wanted_variables = event["variables"]
            yield event

    def close(self) -> None:
        """Returns once every process of the run has ended."""
        assert self._supervisor.stdin is not None
        with self._closing:
            with contextlib.suppress(OSError):
                self._supervisor.stdin.close()
            try:
                self._supervisor.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                self._supervisor.kill()
            self._reader.join(1)
            self._events.close()
            supervisor.remove_scratch(self.scratch)

    def _read_output(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        assert isinstance(self._supervisor.stdout, io.BufferedReader)
        with self._supervisor.stdout as stream:
            while chunk := stream.read1():
                text = decoder.decode(chunk)
                self.output = (self.output + text)[-KEPT_OUTPUT:]
                if self.on_output is not None:
                    self.on_output(text)


def _environment_of(request: Request) -> dict[str, str]:
    """As if the interpreter's environment were active, for the programs that the script starts."""
    path = os.pathsep.join(filter(None, (str(request.python.parent), os.environ.get("PATH"))))
    fixed = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:replace"}
    if request.trial and not os.environ.get("PYTHONHASHSEED", "").isdecimal():
        fixed["PYTHONHASHSEED"] = "0"  # or the order of a set of strings would differ between runs
    return {**os.environ, **fixed, "PATH": path}


class Prober:
    """Runs requests, from any thread. With `standby`, each run leaves a process ready for the next."""

    def __init__(self, standby: bool = False, standby_seconds: float = STANDBY_SECONDS) -> None:
        self._wants_standby, self._standby_seconds = standby, standby_seconds
        self._standby: tuple[_Process, threading.Timer] | None = None
        self._variables: dict[Path | str | None, Variables] = {}  # the latest, by script or module
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def run(
        self,
        request: Request,
        cancel: threading.Event | None = None,
        on_progress: Listener | None = None,
        on_output: Listener | None = None,
    ) -> Report:
        """Blocks until the run and all its processes have ended. `on_output` is called on another thread."""
        report, start = Report(request), time.monotonic()
        for may_restart in (True, False):
            try:
                process = self._process_for(request, may_restart)
            except OSError as error:
                report.ending, report.error = "unprepared", Error([type(error).__name__], str(error))
                return report
            try:
                process.on_output = on_output
                process.send(request)
                self._follow(process, report, start + request.timeout, cancel or self._closed, on_progress)
            finally:
                process.close()
            if process.wanted_variables is None:
                break
            self._variables[request.script or request.module] = process.wanted_variables
            names = ", ".join(sorted({*process.variables, *process.wanted_variables}))
            note = f"The lines above `import torch` ran twice, so that PyTorch loaded with their {names}."
            report = Report(request, notes=[note])
        report.output, report.seconds = process.output, time.monotonic() - start
        if self._wants_standby and report.device and not request.trial:
            self._stand_by(request)
        return report

    def close(self) -> None:
        """Cancels the runs, and ends the standby. Should gradsight die first, they end by themselves."""
        self._closed.set()
        self._dismiss()

    def _follow(
        self,
        process: _Process,
        report: Report,
        deadline: float,
        cancel: threading.Event,
        on_progress: Listener | None,
    ) -> None:
        shown = ""
        while report.ending is None:
            was_alive = process.is_alive
            for event in process.new_events():
                report.take(event)
            if report.ending is not None:
                break
            if on_progress is not None and report.progress != shown:
                on_progress(shown := report.progress)
            if not was_alive:
                report.ending = "died"
            elif time.monotonic() > deadline:
                report.ending = "timeout"
            elif cancel.wait(_POLL_SECONDS) or self._closed.is_set():
                report.ending = "cancelled"

    def _variables_of(self, request: Request) -> Variables:
        return self._variables.get(request.script or request.module, {})

    def _process_for(self, request: Request, may_restart: bool) -> _Process:
        variables = self._variables_of(request)
        # A trial cannot use the standby, since PYTHONHASHSEED must be set before Python starts.
        if may_restart and not request.trial and (ready := self._take_standby()) is not None:
            if ready.fits(request, variables):
                return ready
            ready.close()
        return _Process(request, variables, is_standby=False, may_restart=may_restart)

    def _stand_by(self, request: Request) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._standby is None and not self._closed.is_set():
                timer = threading.Timer(self._standby_seconds, self._dismiss)
                timer.daemon = True
                process = _Process(request, self._variables_of(request), is_standby=True, may_restart=True)
                self._standby = process, timer
                timer.start()

    def _take_standby(self) -> _Process | None:
        with self._lock:
            standby, self._standby = self._standby, None
        if standby is None:
            return None
        standby[1].cancel()
        return standby[0]

    def _dismiss(self) -> None:
        if (process := self._take_standby()) is not None:
            process.close()
