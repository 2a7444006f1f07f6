"""The disk cache: plain data by key, as JSON. Whatever is wrong with an entry makes it a miss."""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeVar, get_type_hints

import gradsight

if TYPE_CHECKING:
    from cattrs import Converter

FOLDER_VARIABLE = "GRADSIGHT_CACHE_DIR"
MAX_BYTES = 256_000_000
# Each shard has an equal share of the size, so making room never means listing the whole cache.
SHARDS = 32
BLOCK_BYTES = 4096  # the least that a file takes
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.")
_OF_STRINGS = (tuple[str, ...], frozenset[str], dict[str, str])

T = TypeVar("T")


def cache_folder() -> Path:
    from platformdirs import user_cache_dir

    chosen = os.environ.get(FOLDER_VARIABLE) or user_cache_dir("gradsight", appauthor=False)
    return Path(os.path.abspath(os.path.expanduser(chosen)))


def digest(text: str) -> str:
    """A content hash, for keys."""
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


class Cache:
    """Without a folder it neither reads nor writes. Any number of processes may share one."""

    def __init__(self, folder: Path | None = None, max_bytes: int = MAX_BYTES) -> None:
        self.folder = folder
        # Hash the code now, since its files may be upgraded while a server is running.
        self._build = _build() if folder else ""
        self._share = max_bytes // SHARDS
        self._room: dict[Path, int] = {}  # what may be written to a shard before it is measured again

    def get(self, kind: type[T], key: str) -> T | None:
        """What `put` stored with this type and key, by this very gradsight on this very Python."""
        if (file := self._file(kind, key)) is None:
            return None
        try:
            content = file.read_bytes()
        except OSError:
            return None
        value = content[_VALUE_START:-1]
        if content != _sealed(file, value):
            return None
        with suppress(OSError):
            os.utime(file)  # mark it as used, since the oldest entries are evicted first
        return converter().structure(json.loads(value), kind)

    def put(self, key: str, value: object) -> None:
        """`value` is a dataclass or named tuple of strings, numbers, paths, enums, collections and such."""
        if (file := self._file(type(value), key)) is None:
            return
        content = _sealed(file, json.dumps(converter().unstructure(value), separators=(",", ":")).encode())
        if len(content) > self._share // 2:
            return
        draft = file.with_suffix(f".{os.getpid()}")
        try:
            file.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # entries quote the user's code
            file.parent.mkdir(exist_ok=True)
            self._make_room(file.parent, max(len(content), BLOCK_BYTES))
            draft.write_bytes(content)
            draft.replace(file)
        except OSError:
            with suppress(OSError):
                draft.unlink()

    def _file(self, kind: type, key: str) -> Path | None:
        if self.folder is None:
            return None
        name = digest(f"{self._build} {kind.__module__}.{kind.__qualname__} {key}")
        return self.folder.joinpath("entries", f"{int(name[:2], 16) % SHARDS:02}", f"{name}.json")

    def _make_room(self, shard: Path, size: int) -> None:
        if self._room.get(shard, 0) < size:
            # Other processes write too, so each takes only a little before it measures again.
            self._room[shard] = max(self._share // 16, size)
            _trim(shard, self._share - self._room[shard])
        self._room[shard] -= size


def _trim(shard: Path, most: int) -> None:
    files = []
    with os.scandir(shard) as listing:
        for entry in listing:
            with suppress(OSError):  # another process has removed it
                if _OWN_NAME.match(entry.name):
                    status = entry.stat()
                    files.append((status.st_mtime_ns, max(status.st_size, BLOCK_BYTES), entry.path))
    for _, size, path in sorted(files, reverse=True):
        most -= size
        if most < 0:
            with suppress(OSError):
                os.unlink(path)


def _sealed(file: Path, value: bytes) -> bytes:
    """The entry with its checksum. That covers the file name too, so an entry fits only its own key."""
    checksum = hashlib.sha256(file.name.encode() + value).hexdigest()
    return b'{"sha256":"%s","value":%s}' % (checksum.encode(), value)


_VALUE_START = len(_sealed(Path(), b"")) - 1


@cache
def converter() -> Converter:
    """The JSON converter. It is loaded on first use, since that takes longer than many checks do."""
    from cattrs.cols import is_namedtuple
    from cattrs.preconf.json import make_converter

    made = make_converter(detailed_validation=False, omit_if_default=True)
    to_path = lru_cache(maxsize=4096)(Path)
    made.register_structure_hook(Path, lambda name, _: to_path(name))
    # Most of an entry is strings, and cattrs would convert them one by one.
    made.register_structure_hook_func(_OF_STRINGS.__contains__, lambda items, kind: kind.__origin__(items))

    # cattrs's own hooks for named tuples do not resolve postponed annotations.
    def fields(kind: Any) -> Any:
        return GenericAlias(tuple, tuple(get_type_hints(kind).values()))

    def reader(kind: Any) -> Callable[[Any, Any], Any]:
        as_tuple = fields(kind)
        read = made.get_structure_hook(as_tuple)
        return lambda values, _: kind(*read(values, as_tuple))

    made.register_structure_hook_factory(is_namedtuple, reader)
    made.register_unstructure_hook_factory(
        is_namedtuple, lambda kind: made.get_unstructure_hook(fields(kind))
    )
    return made


@cache
def _build() -> str:
    """Stands for all the code that a result depends on: Python, gradsight's source, and its parsers."""
    package = Path(gradsight.__file__).parent
    files = []
    for folder, inner, names in os.walk(package):
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        files += [os.path.join(folder, name) for name in sorted(names) if name.endswith((".py", ".json"))]
    # These files hold the version numbers, and reading them is much quicker than importing them.
    files += [spec.origin for name in ("jedi", "parso") if (spec := find_spec(name)) and spec.origin]
    found = hashlib.sha256(f"{sys.version} {sys.platform}".encode())
    for file in files:
        with open(file, "rb") as stream:
            found.update(hashlib.sha256(stream.read()).digest())
    return found.hexdigest()
