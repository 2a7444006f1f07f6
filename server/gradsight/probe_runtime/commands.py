"""Other programs that the script starts. They cannot see the overlay, so those that write do not run."""

from __future__ import annotations

import functools
import glob
import ntpath
import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import channel
from .guard import FileGuard
from .patching import Function, wrap

_CHANGE_FILES = set(
    "rm rmdir mv cp ln mkdir touch tee dd truncate shred unlink install rsync scp chmod chown tar zip unzip "
    "gzip gunzip bzip2 xz 7z wget gdown del erase rd md move copy xcopy robocopy ren rename mklink "
    "remove-item move-item copy-item rename-item new-item set-content add-content out-file".split()
)
_CHANGE_WITH = {
    "sed": r"-i|--in-place",
    "find": r"-delete$",
    "curl": r"-[a-zA-Z]*[oO]$|--output",
    "git": r"(add|apply|checkout|clean|clone|commit|merge|mv|pull|push|rebase|reset|restore|rm|stash"
    r"|switch)$",
    "pip": r"(un)?install$",
}
_LAUNCHERS = {"sudo", "env", "nohup", "nice", "time", "xargs", "-exec", "then", "do", "else", "-m"}
# For each shell, the option that its command follows.
_SHELLS = {
    **dict.fromkeys(("sh", "bash", "zsh", "dash"), r"-\w*c$"),
    **dict.fromkeys(("powershell", "pwsh"), r"(?i)-c(ommand)?$"),
    "cmd": r"(?i)(/\w)*/[ck]$",
}
_SEPARATORS = {";", "&&", "\n"}
_NOTHING = ["cmd", "/c", "rem"] if os.name == "nt" else ["/bin/sh", "-c", ":"]
_POSITIONAL = "bufsize executable stdin stdout stderr preexec_fn close_fds shell cwd env".split()


def install(guard: FileGuard, inherited: dict[str, str]) -> None:
    """`inherited` is what a Python child needs in its environment to be guarded too."""

    def system(original: Function, command: Any) -> Any:
        return 0 if _is_withheld(os.fsdecode(command), "") else original(command)

    def start(original: Function, process: Any, args: Any, *more: Any, **options: Any) -> None:
        options.update(zip(_POSITIONAL, more))
        is_one = isinstance(args, (str, bytes, os.PathLike))
        args = args if is_one else list(args)
        words = [os.fsdecode(word) for word in ([args] if is_one else args)]
        is_line = words and (options.get("shell") or (is_one and os.name == "nt"))
        if _is_withheld(words[0] if is_line else words, os.fsdecode(options.get("cwd") or "")):
            args, options["shell"], options["executable"] = _NOTHING, False, None
        options["cwd"] = guard.for_reading(options.get("cwd"))
        if options.get("env") is not None:
            options["env"] = with_inherited(options["env"], inherited)
        original(process, args, **options)

    wrap(os, "system", system)
    wrap(subprocess.Popen, "__init__", start)


def with_inherited(environment: Any, inherited: dict[str, str]) -> dict[str, str]:
    own = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    merged = {**own, **inherited}
    for name, default in (("PYTHONPATH", ""), ("PATH", os.defpath)):
        if name in inherited:
            folders = [inherited[name], *own.get(name, default).split(os.pathsep)]
            merged[name] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    return merged


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=os.name != "nt", punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split = " \t\r", True
    try:
        return list(lexer) if os.name != "nt" else [re.sub(r'^"(.*)"$', r"\1", word) for word in lexer]
    except ValueError:
        return line.split()


def _program(word: str) -> str:
    return re.sub(r"\.exe$", "", ntpath.basename(word).lower())


def _inner_command(words: list[str]) -> str | None:
    """The command in `sh -c ...` and the like. A Windows shell takes all the remaining words as it."""
    shell = _program(words[0]) if words else ""
    is_posix = shell not in ("cmd", "powershell", "pwsh")
    for index in range(1, len(words) - 1) if shell in _SHELLS else ():
        rest = words[index + 1 :]
        if re.match(_SHELLS[shell], words[index]):
            return rest[0] if is_posix or len(rest) == 1 else subprocess.list2cmdline(rest)
        if is_posix and not words[index].startswith("-") and not re.match(r"-\w*o$", words[index - 1]):
            break  # a script, and the options that follow are its own
    return None


def _is_withheld(command: str | list[str], folder: str) -> bool:
    is_line = isinstance(command, str)
    words = _words(command) if isinstance(command, str) else command
    inner = _inner_command(words)
    if inner is not None and _is_withheld(inner, folder):
        return True
    if not _changes_files(words, is_line):
        return False
    if not _imitate(words, folder, is_line):
        shown = command if isinstance(command, str) else " ".join(command)
        channel.note(f"`{shown[:100]}` was not run, since it would change files.")
    return True


def _changes_files(words: list[str], is_line: bool) -> bool:
    starts_command = True
    for index, word in enumerate(words):
        following = words[index + 1 :]
        is_operator = is_line and bool(word) and not word.strip("();<>|&\n")
        if is_operator and ">" in word and following and following[0] not in (os.devnull, "1", "2", "-"):
            return True
        if starts_command and _program(word) in _CHANGE_FILES:
            return True
        pattern = _CHANGE_WITH.get(_program(word)) if starts_command else None
        if pattern and any(re.match(pattern, later) for later in following):
            return True
        is_prefix = starts_command and ("=" in word or word.startswith("-"))
        starts_command = is_operator or is_prefix or _program(word) in _LAUNCHERS
    return False


def _imitate(words: list[str], folder: str, is_line: bool) -> bool:
    """Carry out a sequence of plain mkdir, touch, rm, cp and mv in the overlay. False for anything else."""
    steps: list[list[str]] = [[]]
    for word in words:
        if is_line and word in _SEPARATORS:
            steps.append([])
        elif is_line and re.search(r"[();<>|&`$]", word):
            return False
        else:
            steps[-1].append(word)
    if not all(_program(step[0]) in _IMITATIONS for step in steps if step):
        return False
    for program, *rest in filter(None, steps):
        paths = [os.path.join(folder, os.path.expanduser(word)) for word in rest if not word.startswith("-")]
        paths = [found for path in paths for found in (is_line and sorted(glob.glob(path))) or [path]]
        for path in paths[: -1 if _program(program) in ("cp", "mv") else None]:
            with suppress(OSError):
                _IMITATIONS[_program(program)](path, paths[-1])
    return True


def _remove(path: str, _: str) -> None:
    (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)


def _copy(source: str, target: str) -> None:
    target = os.path.join(target, os.path.basename(source.rstrip("/"))) if os.path.isdir(target) else target
    copy = functools.partial(shutil.copytree, dirs_exist_ok=True) if os.path.isdir(source) else shutil.copy
    copy(source, target)


_IMITATIONS: dict[str, Function] = {
    "mkdir": lambda path, _: os.makedirs(path, exist_ok=True),
    "touch": lambda path, _: Path(path).touch(),
    "rm": _remove,
    "cp": _copy,
    "mv": shutil.move,
}
