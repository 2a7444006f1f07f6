"""`open` and `os.chdir`, as far as they tell a loader which file it reads."""

from __future__ import annotations

import os

from gradsight.domain.guards import TRUE
from gradsight.domain.values import NONE, Call, Native, Unknown, Value, constant
from gradsight.interp.builtins.builtin_functions import BUILTINS
from gradsight.interp.state import Interpreter
from gradsight.libraries import paths
from gradsight.libraries.registry import NAMES, function, method


def likely_text(run: Interpreter, value: Value) -> str | None:
    """The text of a string or a path. For an option, that of its default."""
    value = paths.text_of(run, value)
    text = value.symbol.default if isinstance(value, Unknown) else constant(value)
    return text if isinstance(text, str) and "\0" not in text else None


def opened(run: Interpreter, value: Value) -> Value | None:
    """The path of an open file, or of the file whose content a text is."""
    found: Value | None = run.memo.get(("opened", value))
    return found


def note_opened(run: Interpreter, value: Value, path: Value) -> None:
    run.memo["opened", value] = path


def was_written(run: Interpreter, text: str) -> bool:
    """Whether the program has replaced the file, so that what it holds now is not what it will read."""
    return ("written", os.path.normpath(text)) in run.memo


def working_folder(run: Interpreter) -> str:
    """The working folder, relative to the one in which the program started."""
    folder: str = run.memo.get("working folder", "")
    return folder


@function("os.chdir", arity=1, spreads=False)
def _change_folder(run: Interpreter, call: Call) -> Value:
    run.memo["working folder"] = os.path.join(working_folder(run), likely_text(run, call.args[0]) or "")
    return NONE


def _content(run: Interpreter, path: Value) -> Value:
    text = run.unknown_here(key="content")
    note_opened(run, text, path)
    return text


def _open(run: Interpreter, call: Call) -> Value:
    file, path = run.unknown_here("object"), call.get(0, "file", "filename") or NONE
    note_opened(run, file, path)
    mode = constant(call.get(1, "mode"))
    if isinstance(mode, str) and "w" in mode and run.pc is TRUE and (text := likely_text(run, path)):
        run.memo["written", os.path.normpath(text)] = True
    file.members["read"] = Native("read", lambda run, call: _content(run, path), spreads=False)
    return file


BUILTINS["open"] = NAMES["io.open"] = NAMES["codecs.open"] = Native("open", _open, spreads=False)
method(paths.PATH, "open")(lambda run, path, call: _open(run, call.with_args(path, *call.args)))
method(paths.PATH, "read_text", "read_bytes")(lambda run, path, call: _content(run, path))
function("hydra.utils.to_absolute_path", arity=1)(lambda run, call: call.args[0])
