"""Turning a fixed text back into its file, with nothing else changed."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from gradsight.project.files import read_bytes, text_of
from gradsight.syntax.notebook_files import write_notebook
from gradsight.syntax.notebooks import Notebook, is_notebook
from gradsight.syntax.text import UnreadableSource, encoding_of


class Unwritable(Exception):
    """The file is left as it is. The message gives the cause."""


def encoded_like(path: Path, content: bytes, text: str) -> bytes:
    """`text` as the new content of a file that held `content`."""
    try:
        if is_notebook(path):
            new = write_notebook(content, text)
            is_faithful = _cells(text_of(path, new)) == _cells(text)
        else:
            encoding = encoding_of(content)
            new = text.encode(encoding)
            # Check the round trip: some encodings spell a character in two ways, and a fix may displace the
            # coding line.
            is_faithful = text_of(path, content).encode(encoding) == content and text_of(path, new) == text
    except UnreadableSource as error:
        raise Unwritable(str(error)) from error
    except UnicodeError as error:
        raise Unwritable("its encoding cannot hold the fix") from error
    if not is_faithful:
        raise Unwritable("saving it would change more than the fix")
    return new


def _cells(text: str) -> list[tuple[int, str]]:
    return [(cell.number, cell.text) for cell in Notebook(text).cells]


def require_unchanged(path: Path, content: bytes) -> None:
    with suppress(UnreadableSource):
        if read_bytes(path) == content:
            return
    raise Unwritable("it changed while it was being checked")


def replace_file(path: Path, old: bytes, new: bytes) -> None:
    """Whatever interrupts this, the file holds all of `old` or all of `new`."""
    target = Path(os.path.realpath(path))  # a link stays a link
    try:
        handle, name = tempfile.mkstemp(prefix=".gradsight-", dir=target.parent)
        try:
            with open(handle, "wb") as draft:
                _copy_permissions(target, name)
                draft.write(new)
                draft.flush()
                os.fsync(handle)
            require_unchanged(target, old)
            os.replace(name, target)
        except BaseException:
            with suppress(OSError):
                os.unlink(name)
            raise
    except OSError as error:
        raise Unwritable(f"it cannot be written: {error.strerror}") from error


def _copy_permissions(source: Path, target: str) -> None:
    if hasattr(os, "chown"):
        status = source.stat()
        for owner in (-1, status.st_uid):  # set the group first, as only root may change the owner
            with suppress(OSError):
                os.chown(target, owner, status.st_gid)
    shutil.copystat(source, target)  # also copies ACLs; the later write updates the time
