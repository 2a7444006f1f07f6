"""The project's config files: reading one, and a catalogue that tells which are worth reading."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from gradsight.project.config_setting import Configured, from_items
from gradsight.project.discovery import MAX_FOLDER_ENTRIES, MAX_PROJECT_ENTRIES, python_files
from gradsight.project.files import Project
from gradsight.project.observations import question
from gradsight.syntax.configs import FORMATS, MAX_CHARACTERS, ConfigFile, parse_data
from gradsight.syntax.text import UnreadableSource

MAX_LISTED = 2_000
MAX_COMMAND_FILES = 300
_COMMAND_SUFFIXES = (".sh", ".slurm", ".sbatch", ".bat", ".md")

_TOP_KEY = re.compile(r"""^["']?([\w-]+)["']?[ \t]*:""", re.MULTILINE)
_WORD = re.compile(r"""[:=][ \t]*["']?([A-Za-z_][\w.:]*)["']?[ \t]*(?:[,}#\r]|$)""", re.MULTILINE)
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_FILE = re.compile(r"(?<![\w./-])[\w./-]+\.(?:ya?ml|json|toml)\b")
_SCRIPT = re.compile(r"(?<![\w./-])([\w./-]+\.py)\b(.*)")
_NOT_NAMES = frozenset("True False None TRUE FALSE".split())


class Contents(NamedTuple):
    """What a quick look at a config shows. Parsing hundreds of them would take seconds."""

    keys: frozenset[str] = frozenset()  # at the top level
    words: frozenset[str] = frozenset()  # the values that are identifiers, dotted or not
    files: frozenset[str] = frozenset()  # the paths of other configs, as a rule its bases

    @property
    def names(self) -> frozenset[str]:
        return frozenset(filter(is_name, self.words))


class Command(NamedTuple):
    """A line of a shell script or a README that starts a Python script."""

    script: Path  # only its name, where the line does not tell which file it is
    arguments: tuple[str, ...]

    def starts(self, script: Path) -> bool:
        return self.script in (script, Path(script.name))


def is_name(text: str) -> bool:
    """Whether a string may name a class, or a function with its module."""
    parts = re.split("[.:]", text)
    is_dotted = len(parts) > 1 and f".{parts[-1]}" not in FORMATS
    return all(map(str.isidentifier, parts)) and (is_dotted or text[0].isupper()) and text not in _NOT_NAMES


def config_file(project: Project, path: Path, form: str) -> ConfigFile:
    """Raises UnreadableSource."""
    project.checkpoint()
    found = _parsed(path, project.text(path), form)
    if isinstance(found, ConfigFile):
        return found
    refusal, why = found
    raise refusal(why)


@lru_cache(maxsize=256)
def _parsed(path: Path, text: str, form: str) -> ConfigFile | tuple[type[UnreadableSource], str]:
    try:
        return ConfigFile(path, text, form)
    except UnreadableSource as error:
        return type(error), str(error)


@question
def exists(project: Project, path: Path) -> bool:
    return path.is_relative_to(project.root) and (path in project.unsaved or os.path.isfile(path))


@question
def yaml_names(project: Project, folder: Path) -> tuple[str, ...]:
    """The YAML files in a folder, without their suffix."""
    with suppress(OSError, ValueError), os.scandir(folder) as listing:
        names = (entry.name for entry in islice(listing, MAX_FOLDER_ENTRIES))
        return tuple(sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml")))
    return ()


def _listed(project: Project, suffixes: tuple[str, ...]) -> list[Path]:
    everything = (*FORMATS, *_COMMAND_SUFFIXES)
    if everything not in project.listings:
        found = python_files(project.root, most_entries=MAX_PROJECT_ENTRIES, suffixes=everything)
        project.listings[everything] = list(found)
    return [path for path in project.listings[everything] if path.suffix in suffixes]


def _stamp(path: Path) -> tuple[int, ...] | None:
    """None for a file that is gone or too large."""
    with suppress(OSError, ValueError):
        status = path.stat()
        if status.st_size <= MAX_CHARACTERS:
            return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
    return None


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("utf-8-sig", "replace")
    return ""


@question
def contents_of(project: Project, path: Path) -> Contents:
    if path in project.unsaved:
        return _contents(path, project.unsaved[path][:MAX_CHARACTERS])
    stamp = _stamp(path)
    return _saved_contents(path, stamp) if stamp else Contents()


@lru_cache(maxsize=2 * MAX_LISTED)
def _saved_contents(path: Path, stamp: tuple[int, ...]) -> Contents:
    return _contents(path, _read(path))


def _contents(path: Path, text: str) -> Contents:
    form, keys = FORMATS[path.suffix], list[str]()
    if form == "YAML":
        keys = _TOP_KEY.findall(text)
    else:
        with suppress(ValueError, RecursionError):
            keys = list(data) if isinstance(data := parse_data(text, form), dict) else []
    text = _COMMENT.sub("", text)
    return Contents(frozenset(keys), frozenset(_WORD.findall(text)), frozenset(_FILE.findall(text)))


@question
def catalogue(project: Project) -> dict[Path, Contents]:
    found = {}
    for path in _listed(project, tuple(FORMATS))[:MAX_LISTED]:
        project.checkpoint()
        if (contents := project.observe(contents_of, path)).keys:
            found[path] = contents
    return found


def _by_name(project: Project) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path, contents in project.observe(catalogue).items():
        for name in {re.split("[.:]", word)[-1] for word in contents.words}:
            found.setdefault(name, []).append(path)
    return found


@question
def naming(project: Project, name: str) -> tuple[Path, ...]:
    """The configs in which a value is `name`, or a dotted name that ends with it."""
    return tuple(project.observe(_by_name).get(name, ()))


@question
def commands(project: Project) -> tuple[Command, ...]:
    paths = _listed(project, _COMMAND_SUFFIXES)[:MAX_COMMAND_FILES]
    return tuple(
        Command(_script_of(project, path, script), arguments)
        for path in paths
        if (stamp := _stamp(path))
        for script, arguments in _commands(path, stamp)
    )


def _script_of(project: Project, mentioner: Path, script: Path) -> Path:
    """The file that a command's script is. The command runs from its own file's folder or one above."""
    places = (Path(os.path.normpath(folder / script)) for folder in mentioner.parents)
    return next((place for place in places if exists(project, place)), Path(script.name))


@lru_cache(maxsize=2 * MAX_COMMAND_FILES)
def _commands(path: Path, stamp: tuple[int, ...]) -> list[Command]:
    lines = [line for line in _read(path).replace("\\\n", " ").split("\n") if len(line) < 2_000]
    found = (match for line in lines if ".py" in line and (match := _SCRIPT.search(line)))
    words = ((match[1], [word.strip("`'\",") for word in match[2].split()]) for match in found)
    return [Command(Path(script), tuple(arguments)) for script, arguments in words if arguments]


def configured(project: Project, script: Path) -> Configured:
    return project.observe(_configured, script.parent)


@question
def _configured(project: Project, start: Path) -> Configured:
    """The `config` setting of the nearest pyproject.toml. Errors in it are reported with the settings."""
    for folder in (start, *start.parents):
        with suppress(OSError, ValueError, RecursionError, AttributeError, KeyError, TypeError):
            file = folder / "pyproject.toml"
            data: Any = parse_data(file.read_text("utf-8-sig"), "TOML") if os.path.isfile(file) else {}
            items = data["tool"]["gradsight"].get("config", [])
            is_valid = isinstance(items, list) and all(
                type(item) is str and "\0" not in item for item in items
            )
            return from_items(items, folder) if is_valid else Configured()
    return Configured()
