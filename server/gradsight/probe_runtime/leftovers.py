"""Lists what the program holds outside the overlay, since a process that is killed cannot give it back.

`probe/supervisor.py` reads the list once the run's processes have ended, and removes what is still held.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

from . import channel
from .guard import FileGuard
from .overlay import real
from .patching import Function, when_imported, wrap


class _Ledger:
    def __init__(self, guard: FileGuard) -> None:
        self._guard, self._path = guard, os.path.join(guard.overlay.scratch, "leftovers")

    def _enter(self, kind: str, name: Any, is_held: bool = True) -> None:
        with suppress(FileNotFoundError), real.FileIO(self._path, "a") as file:  # gone once the run ends
            file.write(("\n" + json.dumps([kind, os.fsdecode(name), is_held]) + "\n").encode())

    def watch_build_locks(self, module: Any) -> None:
        """Track torch's build locks. One that is left behind blocks every later build of its extension."""

        def enter(baton: Any, is_held: bool) -> None:
            entry = self._guard.find(baton.lock_file_path)
            if entry.is_direct:  # otherwise it is in the overlay, and a real one is somebody else's
                self._enter("file", entry.path, is_held)

        def acquire(original: Function, baton: Any) -> Any:
            if is_acquired := original(baton):
                enter(baton, True)
            return is_acquired

        def release(original: Function, baton: Any) -> None:
            enter(baton, False)  # before releasing, since the next holder's lock has the same name
            original(baton)

        def wait(original: Function, baton: Any) -> None:
            channel.note(f"The program waited for {baton.lock_file_path}. If no build is running, delete it.")
            original(baton)

        for name, wrapper in (("try_acquire", acquire), ("release", release), ("wait", wait)):
            wrap(module.FileBaton, name, wrapper)

    def watch_semaphores(self, module: Any) -> None:
        def make(original: Function, *args: Any, **keywords: Any) -> Any:
            semaphore = original(*args, **keywords)
            if semaphore.name is not None:  # under fork the name is given up at once
                self._enter("semaphore", semaphore.name)
            return semaphore

        wrap(module, "SemLock", make)

    def watch_shared_memory(self, module: Any) -> None:
        def open_memory(original: Function, path: str, flags: int, *args: Any, **keywords: Any) -> Any:
            descriptor = original(path, flags, *args, **keywords)
            if flags & os.O_EXCL:  # only memory that this program created
                self._enter("memory", path)
            return descriptor

        def unlink(original: Function, path: str) -> None:
            self._enter("memory", path, False)
            original(path)

        wrap(module, "shm_open", open_memory)
        wrap(module, "shm_unlink", unlink)

    def watch_shared_tensors(self, torch: Any) -> None:
        """Track shared tensors under the `file_system` strategy, which is the only one on macOS."""
        storages: Any = getattr(torch, "UntypedStorage", None)
        if not hasattr(storages, "_new_using_filename_cpu"):
            return
        allocate = storages._new_using_filename_cpu

        def share(original: Function, storage: Any, *args: Any, **keywords: Any) -> Any:
            was_shared = storage.is_shared()
            shared = original(storage, *args, **keywords)
            if not was_shared:
                self._enter("memory", shared[1])
            return shared

        def allocate_shared(size: int) -> Any:
            storage = allocate(size)
            # This call only returns the name of the memory, which is already shared.
            self._enter("memory", storage._share_filename_cpu_()[1])
            return storage

        wrap(storages, "_share_filename_cpu_", share)
        storages._new_using_filename_cpu = staticmethod(allocate_shared)


def install(guard: FileGuard) -> None:
    ledger = _Ledger(guard)
    when_imported("torch.utils.file_baton", ledger.watch_build_locks)
    if os.name != "nt":  # Windows frees these with their last handle
        when_imported("_multiprocessing", ledger.watch_semaphores)
        when_imported("_posixshmem", ledger.watch_shared_memory)
        when_imported("torch", ledger.watch_shared_tensors)
