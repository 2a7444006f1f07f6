"""Sends Python's file operations through the overlay, and refuses those that get past it."""

from __future__ import annotations

import builtins
import errno
import functools
import genericpath
import importlib.machinery
import io
import os
import stat
import sys
import threading
from contextlib import suppress
from typing import Any, Iterator

from .overlay import Overlay, OverlayEntry, failure, real
from .patching import Function

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_READERS = ("stat", "access", "statvfs", "getxattr", "listxattr")
_CHANGERS = ("chmod", "chown", "utime", "truncate", "chflags", "setxattr", "removexattr")
_LINK_CHANGERS = ("lchmod", "lchown", "lchflags")
_DESCRIPTOR_CHANGERS = ("fchmod", "fchown")
_MAKERS = ("mkdir", "mkfifo", "mknod")
# For each audit event, which of its arguments are paths that it changes.
_AUDITED: dict[str, tuple[int, ...]] = {
    f"os.{name}": (0,) for name in (*_CHANGERS, "remove", "rmdir", "mkdir")
}
_AUDITED.update({"open": (0,), "os.rename": (0, 1), "os.link": (0, 1), "os.symlink": (1,)})
_UNPATCHED = ("posix", "nt", "importlib._bootstrap", "_frozen_importlib", __package__ or __name__)
_open = io.open


class _StandIn:
    """Like a built-in function, and unlike a Python one, it does not become a method inside a class."""

    def __init__(self, original: Function, function: Function) -> None:
        functools.update_wrapper(self, original)
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> Any:
        name = self.__dict__["__name__"]
        return eval, (f"__import__({'io' if self.__module__ in ('io', '_io') else 'os'!r}).{name}",)


class _Listed:
    """An `os.DirEntry`."""

    def __init__(self, name: Any, path: Any, full: str) -> None:
        self.name, self.path, self._full = name, path, full

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._full, follow_symlinks=follow_symlinks)

    def _is(self, kind: Function, follow: bool) -> bool:
        try:
            return bool(kind(self.stat(follow_symlinks=follow).st_mode))
        except OSError:
            return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Listing:
    def __init__(self, entries: list[_Listed]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Listed]:
        return self

    def __next__(self) -> _Listed:
        return next(self._entries)

    def __enter__(self) -> _Listing:
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike)) and bool(os.fspath(value))


def _blamed_on(function: Function) -> Function:
    """An error names the path that the program gave."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not args and ("path" in kwargs or "src" in kwargs):
            args = tuple(kwargs.pop(name) for name in ("path", "src", "dst") if name in kwargs)
        try:
            return function(*args, **kwargs)
        except OSError as error:
            if error.filename is not None and args and is_path(args[0]):
                error.filename = os.fspath(args[0])
            raise

    return call


class FileGuard:
    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay
        self._opened: dict[int, str] = {}  # where each descriptor leads, if there is no /proc to say so
        self._thread = threading.local()

    def find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> OverlayEntry:
        name = os.fsdecode(path)
        if not name:
            raise failure(errno.ENOENT, name)
        if dir_fd is not None and not os.path.isabs(name):
            name = os.path.join(self._folder_of(dir_fd), name)
        return self.overlay.find(name, follow)

    def _location_of(self, descriptor: int) -> str:
        with suppress(OSError):
            return str(real.readlink(f"/proc/self/fd/{descriptor}"))
        if descriptor not in self._opened:
            raise failure(errno.EACCES, descriptor)
        return self._opened[descriptor]

    def _folder_of(self, descriptor: int) -> str:
        return self.overlay.known_as(self._location_of(descriptor))

    def _real_file(self, descriptor: int) -> OverlayEntry | None:
        """The user's real file behind a descriptor, which can change its mode even if read-only."""
        with suppress(OSError):
            location = self._location_of(descriptor)
            is_same = os.path.samestat(real.stat(location), os.fstat(descriptor))
            if is_same and not self.overlay.is_direct(location):
                return self.find(location)
        return None

    def for_reading(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        """What to give the operating system for a path, along with the same `dir_fd`."""
        if not is_path(path) or not self.overlay.is_used:
            return path
        entry = self.find(path, dir_fd, follow)
        location = self.overlay.location(entry)
        return path if entry.is_plain and location == entry.path else location

    def for_writing(
        self, path: Any, keep: bool = True, dir_fd: int | None = None, follow: bool = True
    ) -> Any:
        if not is_path(path) or os.fsdecode(path) == os.devnull:
            return path
        entry = self.find(path, dir_fd, follow)
        mode = entry.status.st_mode if entry.status else 0
        if stat.S_ISFIFO(mode) or stat.S_ISCHR(mode):
            return self.overlay.location(entry)  # it holds nothing that could be lost
        return self.overlay.writable(entry, keep)

    def install(self, audits: bool) -> None:
        """An audit hook slows every traced operation, so it is for where the kernel does not refuse."""
        ours: dict[str, Function] = {name: functools.partial(self._read, name) for name in _READERS}
        ours.update({name: functools.partial(self._change, name) for name in _CHANGERS + _LINK_CHANGERS})
        ours.update({name: functools.partial(self._change_open, name) for name in _DESCRIPTOR_CHANGERS})
        ours.update({name: functools.partial(self._make, name) for name in _MAKERS})
        for (
            name
        ) in "open lstat readlink listdir scandir chdir getcwd rename rmdir unlink symlink link".split():
            ours[name] = getattr(self, f"_{name}")
        ours.update(replace=self._rename, remove=self._unlink, getcwdb=lambda: os.fsencode(self._getcwd()))
        stand_ins: dict[Any, Any] = {
            getattr(real, name): _StandIn(getattr(real, name), _blamed_on(function))
            for name, function in ours.items()
            if hasattr(real, name)
        }
        stand_ins[_open] = _StandIn(_open, self._open_file)
        stand_ins[io.open_code] = _StandIn(io.open_code, lambda path: self._open_file(path, "rb"))
        for name in ("exists", "lexists", "isdir", "isfile", "islink"):  # native on Windows
            setattr(os.path, name, getattr(genericpath, name, getattr(os.path, name)))
        for group in (
            os.supports_dir_fd,
            os.supports_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        ):
            group.update([stand_ins[function] for function in group if function in stand_ins])
        _replace_everywhere(stand_ins)
        io.FileIO = self._file_class()  # type: ignore[assignment,misc]
        self._show_to_imports()
        if audits:
            sys.addaudithook(self._audit)

    def _show_to_imports(self) -> None:
        def path_stat(path: str) -> Any:
            # The time of a folder's upper copy tells the import system when to list it again.
            entry = self.find(path) if path and self.overlay.is_used else None
            return real.stat(
                self.overlay.upper(entry.path) if entry and entry.upper else self.for_reading(path)
            )

        def get_data(_: object, path: str) -> Any:
            with self._open_file(path, "rb") as file:
                return file.read()

        machinery: Any = sys.modules[importlib.machinery.FileFinder.__module__]
        system = type(sys)("os")
        vars(system).update(vars(machinery._os), listdir=os.listdir, scandir=os.scandir, getcwd=os.getcwd)
        machinery._os, machinery._path_stat, machinery.FileLoader.get_data = system, path_stat, get_data

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _AUDITED:
            return
        if event == "open" and (not args[2] & _WRITES or getattr(self._thread, "is_opening", False)):
            return
        for path in (args[index] for index in _AUDITED[event] if is_path(args[index])):
            name = os.path.abspath(os.fsdecode(path))
            if not self.overlay.is_direct(name) and os.fsdecode(path) != os.devnull:
                raise PermissionError(errno.EACCES, "Permission denied by gradsight's probe", name)

    def _unaudited(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        self._thread.is_opening = True
        try:
            return function(*args, **kwargs)
        finally:
            self._thread.is_opening = False

    def _open_file(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = _opener
        return self._unaudited(_open, file, *args, **kwargs)

    def _file_class(self) -> type:
        unaudited = self._unaudited

        class StandsIn(type):
            def __instancecheck__(cls, instance: object) -> bool:
                return issubclass(type(instance), real.FileIO if cls is FileIO else cls)

        class FileIO(real.FileIO, metaclass=StandsIn):  # type: ignore[misc]
            def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
                unaudited(super().__init__, file, mode, closefd, opener or _opener)

        return FileIO

    def _open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        follow = not flags & getattr(os, "O_NOFOLLOW", 0)
        if flags & os.O_EXCL and flags & os.O_CREAT:
            target = self._new(path, dir_fd)
        elif flags & _WRITES:
            target = self.for_writing(path, not flags & os.O_TRUNC, dir_fd, follow)
        else:
            target = self.for_reading(path, dir_fd, follow)
        descriptor = self._unaudited(real.open, target, flags, mode, dir_fd=dir_fd)
        if sys.platform != "linux":
            with suppress(OSError):
                folder = real.getcwd() if dir_fd is None else self._location_of(dir_fd)
                self._opened[descriptor] = os.path.join(folder, os.fsdecode(target))
        return descriptor

    def _read(self, name: str, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            target = self.for_reading(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True))
        except OSError:
            if name == "access":
                return False
            raise
        return getattr(real, name)(target, *args, **kwargs)

    def _lstat(self, path: Any, *, dir_fd: int | None = None) -> Any:
        return real.lstat(self.for_reading(path, dir_fd, follow=False), dir_fd=dir_fd)

    def _readlink(self, path: Any, *, dir_fd: int | None = None) -> Any:
        target = real.readlink(self.for_reading(path, dir_fd, follow=False), dir_fd=dir_fd)
        return os.fsencode(target) if isinstance(os.fspath(path), bytes) else target

    def _changed_folder(self, path: Any) -> OverlayEntry | None:
        if not self.overlay.is_used or path in ("", b""):
            return None
        entry = self.find(self._folder_of(path) if isinstance(path, int) else path or ".")
        return None if entry.is_plain and entry.upper is None and entry.lower is not None else entry

    def _listdir(self, path: Any = None) -> Any:
        entry = self._changed_folder(path)
        if entry is None:
            return real.listdir(path)
        is_bytes = is_path(path) and isinstance(os.fspath(path), bytes)
        return [os.fsencode(name) if is_bytes else name for name in self.overlay.listing(entry)]

    def _scandir(self, path: Any = None) -> Any:
        entry = self._changed_folder(path)
        if entry is None:
            return real.scandir(path)
        shown = "" if isinstance(path, int) else path or "."
        return _Listing(
            [
                _Listed(name, os.path.join(shown, name), os.path.join(entry.path, os.fsdecode(name)))
                for name in self._listdir(path)
            ]
        )

    def _chdir(self, path: Any) -> None:
        real.chdir(self.for_reading(path))

    def _getcwd(self) -> str:
        return self.overlay.known_as(real.getcwd())

    def _change(self, name: str, path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, int) and name != "truncate":  # truncate needs a writable descriptor, so is safe
            return self._change_open(name, path, *args, **kwargs)
        if is_path(path):
            follow = name not in _LINK_CHANGERS and kwargs.get("follow_symlinks", True)
            entry = self.find(path, kwargs.pop("dir_fd", None), follow)
            if entry.status is None:
                raise failure(errno.ENOENT, path)
            path = self.overlay.writable(entry)
        return getattr(real, name)(path, *args, **kwargs)

    def _change_open(self, name: str, fd: int, *args: Any, **kwargs: Any) -> Any:
        entry = self._real_file(fd)
        if entry is None:
            return getattr(real, name)(fd, *args, **kwargs)
        if entry.lower is None:  # the program has removed or replaced it since
            return None
        by_path = getattr(real, name[1:] if name in _DESCRIPTOR_CHANGERS else name)
        return by_path(self.overlay.writable(entry), *args, **kwargs)

    def _new(self, path: Any, dir_fd: int | None) -> str:
        entry = self.find(os.fsdecode(path).rstrip(os.sep) or path, dir_fd, follow=False)
        if entry.status is not None:
            raise failure(errno.EEXIST, path)
        return self.overlay.writable(entry)

    def _make(self, name: str, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        getattr(real, name)(self._new(path, dir_fd), *args, **kwargs)

    def _symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None) -> None:
        real.symlink(src, self._new(dst, dir_fd), target_is_directory)

    def _link(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **_: Any) -> None:
        # Link to the overlay's copy, since a write through a link to the real file would change it.
        real.link(self.for_writing(src, dir_fd=src_dir_fd), self._new(dst, dst_dir_fd))

    def _unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        self.overlay.remove(self.find(path, dir_fd, follow=False), is_folder=False)

    def _rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self.overlay.remove(self.find(path, dir_fd, follow=False), is_folder=True)

    def _rename(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        self.overlay.rename(
            self.find(src, src_dir_fd, follow=False), self.find(dst, dst_dir_fd, follow=False)
        )


def _opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


def _replace_everywhere(stand_ins: dict[Any, Any]) -> None:
    """Replace the functions in every loaded module too, as after `from os import stat`."""
    by_identity = {id(original): stand_in for original, stand_in in stand_ins.items()}
    owners: list[Any] = [builtins]
    for name, module in list(sys.modules.items()):
        if not name.startswith(_UNPATCHED) or name in ("posixpath", "ntpath"):
            owners.append(module)
        if name.startswith(("pathlib", "glob")):
            owners += [value for value in vars(module).values() if isinstance(value, type)]
    for owner in owners:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            original = value.__func__ if type(value) is staticmethod else value
            if id(original) in by_identity:
                setattr(owner, name, by_identity[id(original)])
