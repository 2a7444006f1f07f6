"""Runs a command, and leaves none of its processes or files behind: `supervisor.py SCRATCH COMMAND...`.

Standard input is passed on, and is the lifeline: it closes when gradsight cancels, exits or is killed.
This is a process of its own since a program that hangs in native code could not notice that itself.
It is run by path, and imports only the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# For each kind that `probe_runtime/leftovers.py` lists, the module and the function that remove one.
_REMOVERS = {
    "file": ("os", "unlink"),
    "semaphore": ("_multiprocessing", "sem_unlink"),
    "memory": ("_posixshmem", "shm_unlink"),
}


def remove_leftovers(scratch: str) -> None:
    """The locks, semaphores and shared memory that the run's processes held when they were killed."""
    held = {}
    with contextlib.suppress(OSError), open(os.path.join(scratch, "leftovers")) as ledger:
        for line in ledger:
            with contextlib.suppress(ValueError):  # its writer was killed halfway
                kind, name, is_held = json.loads(line)
                held[kind, name] = is_held
    for kind, name in filter(held.get, held):
        module, function = _REMOVERS[kind]
        with contextlib.suppress(OSError, ImportError):
            getattr(importlib.import_module(module), function)(name)


def remove_scratch(scratch: str) -> None:
    remove_leftovers(scratch)
    shutil.rmtree(scratch, ignore_errors=True)
    # The program may have made folders of its own read-only.
    for parent, folders, names in os.walk(scratch):
        for path in (os.path.join(parent, name) for name in (*folders, *(names if os.name == "nt" else ()))):
            with contextlib.suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(scratch, ignore_errors=True)


if sys.platform == "win32":

    def _start(command: list[str]) -> subprocess.Popen[bytes]:
        """Children join this process's job, which Windows ends with it."""
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = 0x2000  # JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1))
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=1, stderr=2, bufsize=0)

    def _end_tree(program: subprocess.Popen[bytes]) -> None:
        if program.poll() is None:
            subprocess.run(["taskkill", "/T", "/F", "/PID", str(program.pid)], capture_output=True)
            with contextlib.suppress(subprocess.TimeoutExpired):
                program.wait(5)  # until then its files cannot be removed

else:

    def _start(command: list[str]) -> subprocess.Popen[bytes]:
        prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay in this tree
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0),
        )

    def _parents() -> dict[int, int]:
        if not os.path.exists("/proc/self/stat"):
            listing = subprocess.run(["/bin/ps", "-Ao", "pid=,ppid="], capture_output=True, text=True).stdout
            return {int(line.split()[0]): int(line.split()[1]) for line in listing.splitlines()}
        parents = {}
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
                parents[int(name)] = int(file.read().rpartition(b")")[2].split()[1])
        return parents

    def _descendants() -> list[int]:
        parents, found = _parents(), [os.getpid()]
        for ancestor in found:
            found += [pid for pid, parent in parents.items() if parent == ancestor]
        return found[1:]

    def _end_tree(program: subprocess.Popen[bytes]) -> None:
        victims = [-program.pid, *_descendants()]
        while True:
            for pid in victims:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            try:
                os.wait()
            except ChildProcessError:
                return
            victims = _descendants()


def main(scratch: str, command: list[str]) -> None:
    def report(**event: object) -> None:
        with contextlib.suppress(OSError), open(os.path.join(scratch, "events"), "a") as events:
            events.write("\n" + json.dumps({"event": "end", **event}) + "\n")

    def pass_input_on() -> None:
        while chunk := os.read(0, 1 << 16):
            # Only queue it, so that a program that never reads cannot hide that stdin has closed.
            pending.append(chunk)
            has_input.release()
        over.set()

    def feed() -> None:
        with contextlib.suppress(OSError):
            while has_input.acquire() and program.stdin:
                chunk = pending.pop(0)
                while chunk:
                    chunk = chunk[program.stdin.write(chunk) :]

    def await_program() -> None:
        status = program.wait()
        if not over.is_set():
            report(how="died", status=status)
        over.set()

    over, has_input = threading.Event(), threading.Semaphore(0)
    pending: list[bytes] = []
    try:
        program = _start(command)
    except OSError as error:
        report(how="unprepared", error={"types": ["NoInterpreter"], "message": error.strerror})
    else:
        for name in ("SIGTERM", "SIGHUP", "SIGINT"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: over.set())
        for job in (pass_input_on, feed, await_program):
            threading.Thread(target=job, daemon=True).start()
        over.wait()
        _end_tree(program)
    remove_scratch(scratch)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
    os._exit(0)
