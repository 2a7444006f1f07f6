"""A copy-on-write view of the file system, kept on disk so that all processes of the run share it.

What the program writes goes to the same path below `upper`. What it removes gets a mark in `hidden`,
which hides the real file or folder. No method changes a real file outside the `direct` folders.
"""

from __future__ import annotations

import errno
import hashlib
import io
import os
import stat
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

real: Any = SimpleNamespace(**vars(os), FileIO=io.FileIO)  # `os` before the guard patches it
_MAX_LINKS = 40


class OverlayEntry(NamedTuple):
    path: str  # as the program knows it, absolute and without links
    upper: os.stat_result | None
    lower: os.stat_result | None  # None also if it is hidden
    is_direct: bool
    has_parent: bool = True
    is_plain: bool = False  # the operating system would resolve the given name to the same place

    @property
    def status(self) -> os.stat_result | None:
        return self.upper or self.lower

    @property
    def is_folder(self) -> bool:
        return self.status is not None and stat.S_ISDIR(self.status.st_mode)


def failure(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), path)


def is_below(path: str, folder: str) -> bool:
    path, folder = os.path.normcase(path), os.path.normcase(folder)
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def _status(path: str) -> os.stat_result | None:
    try:
        return real.lstat(path)  # type: ignore[no-any-return]
    except (FileNotFoundError, NotADirectoryError):
        return None


def _move_unless_taken(source: str, target: str) -> None:
    """The first copy stays, since the process that made it may have written to it already."""
    try:
        real.link(source, target)  # unlike a rename, it fails if the name is taken
    except OSError:
        if _status(target) is None:  # a file system without hard links
            real.replace(source, target)
            return
    with suppress(PermissionError):  # Windows keeps a file that is read-only or open
        real.unlink(source)


def _names(path: str) -> list[str]:
    """The parts of a path, last first."""
    tail = os.path.splitdrive(path)[1].replace(os.altsep or os.sep, os.sep)
    return [name for name in reversed(tail.split(os.sep)) if name not in ("", ".")]


class Overlay:
    def __init__(self, scratch: str, direct: list[str]) -> None:
        self.scratch, self.direct = scratch, [scratch, *direct]
        self.upper_root, self.hidden = os.path.join(scratch, "upper"), os.path.join(scratch, "hidden")
        self._is_used = False

    @property
    def is_used(self) -> bool:
        self._is_used = self._is_used or real.access(self.hidden, os.F_OK)
        return self._is_used

    def is_direct(self, path: str) -> bool:
        if is_below(path, "/dev"):
            return not is_below(path, "/dev/shm")
        return is_below(path, "/proc") or any(is_below(path, folder) for folder in self.direct)

    def upper(self, path: str) -> str:
        drive, tail = os.path.splitdrive(path)
        if not drive:
            return self.upper_root + tail
        # Editors say `c:`, `realpath` says `C:`, and a long path starts with `\\?\C:`.
        drive = drive[-2:] if drive.endswith(":") else drive
        return self.upper_root + os.sep + drive.upper().encode().hex() + tail

    def known_as(self, path: str) -> str:
        """The program's name for a path that may be below `upper`."""
        if not is_below(path, self.upper_root):
            return path
        tail = path[len(self.upper_root) :]
        if os.name == "nt":
            drive, _, tail = tail[1:].partition(os.sep)
            return bytes.fromhex(drive).decode() + os.sep + tail
        return tail or os.sep

    def find(self, name: str, follow: bool = True) -> OverlayEntry:
        given = name if os.path.isabs(name) else os.path.join(real.getcwd(), name)
        given = os.path.abspath(name) if os.name == "nt" else given
        absolute = self.known_as(given)
        follow, is_plain = follow or name.endswith(os.sep), absolute == given
        trail, todo, links = [self._top(absolute)], _names(absolute), 0
        while todo:
            part, parent = todo.pop(), trail[-1]
            if not parent.is_folder:
                if parent.status is not None:
                    raise failure(errno.ENOTDIR, name)
                if ".." in (part, *todo):
                    raise failure(errno.ENOENT, name)
                path = os.path.join(parent.path, part, *reversed(todo))
                return OverlayEntry(path, None, None, self.is_direct(path), has_parent=False)
            if part == "..":
                is_plain = is_plain and parent.lower is not None
                trail[1:] = trail[1:-1]
                continue
            entry = self.child(parent, part)
            if entry.status and stat.S_ISLNK(entry.status.st_mode) and (todo or follow):
                links += 1
                if links > _MAX_LINKS:
                    raise failure(errno.ELOOP, name)
                target = real.readlink(self.location(entry))
                # In /proc, a link to a pipe or to a deleted file names nothing.
                if not is_below(entry.path, "/proc") or _status(os.path.join(parent.path, target)):
                    target, is_plain = self.known_as(target), is_plain and entry.upper is None
                    trail = [self._top(target)] if os.path.isabs(target) else trail
                    todo += _names(target)
                    continue
            trail.append(entry)
        return trail[-1]._replace(is_plain=is_plain)

    def _top(self, path: str) -> OverlayEntry:
        top = os.path.splitdrive(path)[0] + os.sep
        return OverlayEntry(top, _status(self.upper(top)), _status(top), is_direct=False)

    def child(self, parent: OverlayEntry, name: str) -> OverlayEntry:
        path = os.path.join(parent.path, name)
        if self.is_direct(path):
            return OverlayEntry(path, None, _status(path), is_direct=True)
        is_changed = parent.upper is not None or parent.is_direct
        is_visible = parent.lower is not None and not (is_changed and _status(self._mark(path)))
        upper = _status(self.upper(path)) if is_changed else None
        return OverlayEntry(path, upper, _status(path) if is_visible else None, is_direct=False)

    def _mark(self, path: str) -> str:
        return os.path.join(self.hidden, hashlib.sha256(os.fsencode(os.path.normcase(path))).hexdigest())

    def location(self, entry: OverlayEntry) -> str:
        """Where to read it."""
        is_real = entry.lower is not None and (entry.upper is None or entry.is_folder)
        return entry.path if entry.is_direct or is_real else self.upper(entry.path)

    def listing(self, entry: OverlayEntry) -> list[str]:
        if not entry.is_folder or entry.upper is None:
            return real.listdir(self.location(entry))  # type: ignore[no-any-return]
        names = real.listdir(entry.path) if entry.lower is not None else []
        if marks := set(real.listdir(self.hidden)):
            paths = {name: self._mark(os.path.join(entry.path, name)) for name in names}
            names = [name for name in names if os.path.basename(paths[name]) not in marks]
        names += real.listdir(self.upper(entry.path))
        return list({os.path.normcase(name): name for name in names}.values())

    def _make_folders(self, folder: str) -> None:
        if _status(folder) is None:
            self._make_folders(os.path.dirname(folder))
            with suppress(FileExistsError):
                real.mkdir(folder)

    def make_room(self, path: str) -> str:
        """Makes the folders above the upper copy of a path."""
        self._make_folders(self.hidden)
        self._make_folders(os.path.dirname(self.upper(path)))
        return self.upper(path)

    def writable(self, entry: OverlayEntry, keep: bool = True) -> str:
        """Where to write it. A real file is copied there first, with its content if `keep`."""
        if entry.is_direct:
            return entry.path
        if not entry.has_parent:
            raise failure(errno.ENOENT, entry.path)
        upper = self.make_room(entry.path)
        if entry.upper is None and entry.lower is not None:
            if entry.is_folder:
                self._make_folders(upper)
            else:
                self._copy_file(entry, upper, keep)
        return upper

    def _copy_file(self, entry: OverlayEntry, target: str, keep: bool = True) -> None:
        status, source = entry.status, self.location(entry)
        assert status is not None
        if stat.S_ISLNK(status.st_mode):
            with suppress(FileExistsError):
                real.symlink(real.readlink(source), target)
            return
        # Under another name at first, so that no other process sees half of it.
        partial = os.path.join(self.scratch, f"copy-{os.urandom(8).hex()}")
        with io.BufferedWriter(real.FileIO(partial, "w")) as copy:
            if keep and stat.S_ISREG(status.st_mode):
                with real.FileIO(source) as original:
                    for chunk in iter(lambda: original.read(1 << 20), b""):
                        copy.write(chunk)
        real.chmod(partial, stat.S_IMODE(status.st_mode))
        real.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
        _move_unless_taken(partial, target)

    def _copy_tree(self, entry: OverlayEntry, target: str) -> None:
        if not entry.is_folder:
            self._copy_file(entry, target)
            return
        self._make_folders(target)
        for name in self.listing(entry):
            self._copy_tree(self.child(entry, name), os.path.join(target, name))

    def _hide(self, entry: OverlayEntry) -> None:
        if entry.lower is not None and not entry.is_direct:
            self.make_room(entry.path)
            real.FileIO(self._mark(entry.path), "w").close()

    def remove(self, entry: OverlayEntry, is_folder: bool) -> None:
        if entry.status is None:
            raise failure(errno.ENOENT, entry.path)
        if entry.is_folder != is_folder:
            raise failure(errno.EISDIR if entry.is_folder else errno.ENOTDIR, entry.path)
        if is_folder and self.listing(entry):
            raise failure(errno.ENOTEMPTY, entry.path)
        self._hide(entry)
        if entry.is_direct or entry.upper is not None:
            (real.rmdir if is_folder else real.unlink)(
                entry.path if entry.is_direct else self.upper(entry.path)
            )

    def rename(self, source: OverlayEntry, target: OverlayEntry) -> None:
        if source.status is None or not target.has_parent:
            raise failure(errno.ENOENT, source.path)
        if os.path.normcase(source.path) == os.path.normcase(target.path):
            return
        if is_below(target.path, source.path):
            raise failure(errno.EINVAL, source.path)
        if target.status is not None and (source.is_folder or target.is_folder):
            self.remove(target, source.is_folder)
        destination = target.path if target.is_direct else self.make_room(target.path)
        if source.is_direct:
            real.replace(source.path, destination)
        else:
            if source.lower is not None:
                self._gather(source)
            real.replace(self.upper(source.path), destination)
            self._hide(source)
        self._hide(target)

    def _gather(self, entry: OverlayEntry) -> None:
        """Copy the rest of a real tree into `upper`. Files already there may be open, so they stay."""
        if entry.upper is None:
            self._copy_tree(entry, self.make_room(entry.path))
        elif entry.is_folder:
            for name in self.listing(entry):
                self._gather(self.child(entry, name))
