"""`hydra.main` and `compose`: which configs a Hydra program may be started with."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from gradsight.domain.values import (
    NONE,
    Call,
    Const,
    Descriptor,
    Instance,
    Native,
    Value,
    constant,
    is_none,
)
from gradsight.interp.builtins import container_methods
from gradsight.interp.core import calls
from gradsight.interp.state import Interpreter
from gradsight.libraries.configs import choosing, files, interpolation, nodes, omega_conf
from gradsight.libraries.configs.composition import Composition, choices_in
from gradsight.libraries.registry import define_class, function, method, native
from gradsight.project import configs
from gradsight.syntax.configs import ConfigFile
from gradsight.syntax.text import UnreadableSource

MAX_PRIMARIES = 100
_OVERRIDE = re.compile(r"[+~]{0,2}[\w./@-]+=.*")
_PLACEHOLDER = re.compile(r"[$<{%]")

STORE = define_class("hydra.core.config_store.ConfigStore")
STORE.attributes["instance"] = Descriptor("staticmethod", native("instance", lambda run, _: Instance(STORE)))


class _Launch(NamedTuple):
    """A command line."""

    name: str
    overrides: tuple[str, ...] = ()


@method(STORE, "store")
def _store(run: Interpreter, store: Instance, call: Call) -> Value:
    if is_none(call.get(2, "group")):
        run.memo["stored config", constant(call.get(0, "name"))] = call.get(1, "node")
    if not is_none(package := call.get(3, "package")) and "_group_" not in str(constant(package)):
        path = f"{constant(call.get(2, 'group')) or ''}/{constant(call.get(0, 'name'))}".strip("/")
        run.memo.setdefault("stored packages", {})[path] = str(constant(package, "_global_"))
    return NONE


@function("hydra.main")
def _main(run: Interpreter, call: Call) -> Value:
    folder, name = _folder(run, call.get(0, "config_path")), call.get(1, "config_name")
    if folder is not None and folder.suffix == ".yaml":  # as before Hydra 1.0
        folder, name = folder.parent, Const(folder.stem)

    def decorate(run: Interpreter, decoration: Call) -> Value:
        task = decoration.get(0) or NONE

        def start(run: Interpreter, given: Call) -> Value:
            config = given.get(0, "cfg_passthrough")
            if config is None or getattr(config, "from_caller", False):
                config = _config(run, folder, name, ()) or config or nodes.unread(run.unknown_here())
            return calls.call_value(run, task, Call([config]))

        return Native("hydra.main", start, spreads=False)

    return Native("hydra.main", decorate, spreads=False)


def _folder(run: Interpreter, given: Value | None) -> Path | None:
    """`config_path` is relative to the file that gives it."""
    text = "" if given is None or is_none(given) else files.likely_text(run, given)
    return None if text is None else Path(os.path.normpath(run.here.file.path.parent / text))


@function("hydra.initialize", "hydra.initialize_config_dir", "hydra.experimental.initialize")
def _initialize(run: Interpreter, call: Call) -> Value:
    run.memo["hydra folder"] = _folder(run, call.get(0, "config_path", "config_dir"))
    return run.unknown_here("object")


@function("hydra.compose", "hydra.experimental.compose")
def _compose(run: Interpreter, call: Call) -> Value:
    given = call.get(1, "overrides")
    overrides = () if given is None or is_none(given) else container_methods.plain(given)
    if not isinstance(overrides, tuple) or "hydra folder" not in run.memo:
        return run.unknown_here()
    name = call.get(0, "config_name")
    return (
        _config(run, run.memo["hydra folder"], name, tuple(map(str, overrides)), is_fixed=True)
        or run.unknown_here()
    )


def composed(run: Interpreter, folder: Path, name: str, overrides: Sequence[str] = ()) -> Composition:
    def read(config: str) -> ConfigFile | None:
        path = Path(os.path.normpath(folder / f"{config}.yaml"))
        return choosing.read(run, path) if run.project.observe(configs.exists, path) else None

    stored = run.memo.get("stored packages")
    return Composition(read, lambda group: bool(_options(run, folder, group)), name, overrides, stored)


def as_value(run: Interpreter, composition: Composition) -> Value:
    config = nodes.from_tree(run, composition.tree, nodes.DICT_CONFIG, is_open=not composition.is_complete)
    return interpolation.resolve(run, config)


def _options(run: Interpreter, folder: Path, group: str) -> tuple[str, ...]:
    return run.project.observe(configs.yaml_names, folder / group)


def _config(
    run: Interpreter,
    folder: Path | None,
    given: Value | None,
    overrides: tuple[str, ...],
    is_fixed: bool = False,
) -> Value | None:
    if choosing.is_blind(run):
        return None
    name = ((given and files.likely_text(run, given)) or "").removesuffix(".yaml")
    folder = folder or _likely_folder(run, name)
    stored = run.memo.get(("stored config", name))
    if stored and not (folder and name in _options(run, folder, "")):
        return omega_conf.structured(run, stored)
    if folder is None or not folder.is_relative_to(run.project.root):
        return None
    launch = (
        _Launch(name, overrides)
        if is_fixed
        else choosing.pick(run, *_launches(run, folder, name), partial(_name_of, run, folder))
    )
    composition = launch and composed(run, folder, *launch)
    if not launch or not composition or not composition.files:
        return None
    primary = composition.files[0]
    chosen = [folder / f"{text.lstrip('+').replace('=', '/')}.yaml" for text in launch.overrides]
    telling = next((file for file in composition.files if file.path in chosen), primary)
    choosing.note_use(run, _name_of(run, folder, launch), telling.site_of())
    return as_value(run, composition)


def _name_of(run: Interpreter, folder: Path, launch: _Launch) -> str:
    changes = f" with `{' '.join(launch.overrides)}`" if launch.overrides else ""
    return choosing.name_of(run, folder / f"{launch.name}.yaml") + changes


def _likely_folder(run: Interpreter, name: str) -> Path | None:
    """Guess an unknown `config_path`: the folder of `name`.yaml, if the project has only one."""
    found = [path for path in run.project.observe(configs.catalogue) if path.name == f"{name}.yaml"]
    return found[0].parent if name and len(found) == 1 else None


def _launches(run: Interpreter, folder: Path, name: str) -> tuple[list[_Launch], list[_Launch]]:
    """The launches worth analysing, and all: the default, those in commands, and one per group option."""
    project = run.project
    chosen, given = configs.configured(project, run.script.path)
    own = [
        path.relative_to(folder).with_suffix("").as_posix() for path in chosen if path.is_relative_to(folder)
    ]
    if own or (given and name):
        told = [_as_launch(run, folder, name, path, given) for path in own] or [_Launch(name, given)]
        return told, told
    from_commands = [_from_command(run, folder, name, words) for words in choosing.commands(run)]
    primaries = [name] if name else _options(run, folder, "")[:MAX_PRIMARIES]
    groups = composed(run, folder, name).groups if name else {}
    required = {
        key: options[0]
        for key, group in groups.items()
        if group.is_required and (options := _options(run, folder, group.folder))
    }

    def completed(launch: _Launch) -> _Launch:
        keys = {override.lstrip("+").partition("=")[0] for override in launch.overrides}
        return _Launch(
            launch.name, (*launch.overrides, *(f"{k}={v}" for k, v in required.items() if k not in keys))
        )

    def names(launch: _Launch) -> frozenset[str]:
        pairs = [override.lstrip("+").partition("=") for override in launch.overrides]
        named = [launch.name, *(f"{key.partition('@')[0]}/{value}" for key, _, value in pairs)]
        if launch.name == name:
            named += (f"{group.folder}/{group.choice}" for group in groups.values())
        contents = [project.observe(configs.contents_of, folder / f"{path}.yaml") for path in named]
        found = frozenset(word for each in contents for word in _telling(run, each))
        if launch in from_commands:
            found = found.union(*(each.words & choosing.UNREDUCED for each in contents))
        return found

    # Do not try alone an option that a command or an experiment chooses: it may need their other choices.
    commanded = {override.lstrip("+") for launch in from_commands for override in launch.overrides}

    def swap(key: str, option: str) -> tuple[_Launch, _Launch]:
        alone = _Launch(name, (f"{key}={option}",))
        return _experiment_with(run, folder, name, groups[key].folder, option) or alone, alone

    swaps = [
        swap(key, option)
        for key, group in groups.items()
        if not key.startswith("hydra")
        for option in _options(run, folder, group.folder)[:MAX_PRIMARIES]
        if option != group.choice and f"{key}={option}" not in commanded
    ]
    # When ranking, an experiment also gets credit for the option that it was picked to cover.
    stands_for = {completed(launch): completed(alone) for launch, alone in swaps if launch != alone}
    defaults = choosing.typical_first([_Launch(primary, given) for primary in primaries], names)
    likely = [launch for launch in from_commands if launch.name]
    ordered = [*defaults, *likely] if name and not required else [*likely, *defaults]
    every = [completed(launch) for launch in (*ordered, *(launch for launch, _ in swaps))]
    first = 1 + min(len(likely), 2)
    return choosing.distinct(
        every, lambda each: names(each) | names(stands_for.get(each, each)), first
    ), every


def _experiment_with(run: Interpreter, folder: Path, name: str, group: str, option: str) -> _Launch | None:
    """The launch of another config whose defaults list chooses the option."""
    for path in run.project.observe(configs.naming, option):
        if path.suffix == ".yaml" and path.is_relative_to(folder) and path != folder / f"{name}.yaml":
            with suppress(UnreadableSource):
                if (group, option) in choices_in(configs.config_file(run.project, path, "YAML")):
                    return _as_launch(
                        run, folder, name, path.relative_to(folder).with_suffix("").as_posix(), ()
                    )
    return None


def _telling(run: Interpreter, contents: configs.Contents) -> Iterator[str]:
    """The values that may lead to other code of the project, or to another part of torch.

    A logger or a callback of some library changes nothing that the rules see.
    """
    for word in contents.words:
        package, dot, _ = word.partition(".")
        if (
            not dot
            or word.startswith("torch.nn.")
            or run.project.find_import(package, run.script.path, run.script.path)
        ):
            if dot or not any("." in other for other in contents.names):
                yield word


def _as_launch(run: Interpreter, folder: Path, name: str, path: str, overrides: tuple[str, ...]) -> _Launch:
    """A file of a group is an option of it, and any other is the primary config."""
    group, _, option = path.rpartition("/")
    if not (group and name):
        return _Launch(path, overrides)
    sign = "" if group in composed(run, folder, name).groups else "+"
    return _Launch(name, (f"{sign}{group}={option}", *overrides))


def _from_command(run: Interpreter, folder: Path, name: str, arguments: tuple[str, ...]) -> _Launch:
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("-") else [word])]
    for flag, value in pairwise(words):
        if flag in ("--config-name", "-cn"):
            name = value.removesuffix(".yaml")
        elif flag in ("--config-path", "-cp") and Path(value).name != folder.name:
            return _Launch("")
    overrides = [_settled(word) for word in words if _OVERRIDE.fullmatch(word)]
    pairs = [(word, *word.lstrip("+~").split("=", 1)) for word in overrides]
    # A README may name an option whose file does not exist. Such a command is dropped.
    is_real = all(value in options for _, key, value in pairs if (options := _options(run, folder, key)))
    exists = run.project.observe(configs.exists, folder / f"{name}.yaml")
    return _Launch(name if is_real and exists else "", tuple(overrides))


def _settled(override: str) -> str:
    """The override with a sweep cut to its first value, and a placeholder such as `$LR` made `???`."""
    key, _, value = override.partition("=")
    if _PLACEHOLDER.search(value) or value.count("[") != value.count("]") or "(" in value:
        return f"{key}=???"
    return override if value.startswith("[") else f"{key}={value.partition(',')[0]}"
