"""Which config file a program reads, also where only its command line would say."""

from __future__ import annotations

import ast
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from gradsight.domain.choices import options
from gradsight.domain.guards import TRUE, Origin
from gradsight.domain.trace import ConfigUse
from gradsight.domain.values import Unknown, Value
from gradsight.interp.state import Interpreter
from gradsight.libraries import paths
from gradsight.libraries.configs import files
from gradsight.project import configs
from gradsight.project.listings import modules_under
from gradsight.syntax.configs import FORMATS, ConfigFile, InvalidConfig, is_config
from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.text import UnreadableSource

MAX_SETUPS = 8
MAX_IMPORTS_READ = 20
MAX_NEIGHBOURS_READ = 20
LEAST_FIT = 0.5  # of a config's top-level keys, the part that the code must mention
USUAL_SHARE = 0.4
# `reduction: none` matters even if no code mentions "none". It counts only in configs that are known to be
# launched, since others may use it for evaluation.
UNREDUCED = frozenset({"none"})

T = TypeVar("T")


class _Choice(NamedTuple):
    """The config that an entry's command line is taken to name."""

    site: Site  # the call that reads it
    default: Path | None
    path: Path | None


def is_blind(run: Interpreter) -> bool:
    return run.trace.setup.rank is None


def pick(run: Interpreter, worthwhile: Sequence[T], every: Iterable[T], name: Callable[[T], str]) -> T | None:
    """The candidate that this set-up takes. `worthwhile` is ordered from the likeliest down."""
    trace, rank = run.trace, run.trace.setup.rank
    trace.setups = max(trace.setups, min(len(worthwhile), MAX_SETUPS))
    trace.candidate_configs = dict.fromkeys(map(name, every), False) | trace.candidate_configs
    if rank is None or rank >= len(worthwhile):
        return None
    trace.candidate_configs[name(worthwhile[rank])] = True
    return worthwhile[rank]


def distinct(candidates: Iterable[T], names: Callable[[T], frozenset[str]], first: int = 1) -> list[T]:
    """The first few candidates, then those that add the most new names. The rest would show nothing new."""
    left = {candidate: names(candidate) for candidate in candidates}
    chosen, seen = list[T](), set[str]()
    while left and len(chosen) < MAX_SETUPS:
        novel = [candidate for candidate, named in left.items() if not (chosen and named <= seen)]
        if not novel:
            break
        best = novel[0] if len(chosen) < first else max(novel, key=lambda each: len(left[each] - seen))
        chosen.append(best)
        seen |= left.pop(best)
    return chosen


def typical_first(candidates: Sequence[T], names: Callable[[T], frozenset[str]]) -> list[T]:
    """Sort first the candidates whose names many others share."""
    counts = Counter(name for candidate in candidates for name in names(candidate))
    return sorted(candidates, key=lambda each: -fmean([counts[name] for name in names(each)] or [0]))


def complete_first(candidates: Sequence[T], keys: Callable[[T], frozenset[str]]) -> list[T]:
    """Sort last the configs that lack common keys: they are likely for testing, and cannot train."""
    counts = Counter(key for candidate in candidates for key in keys(candidate))
    usual = {key for key, count in counts.items() if count >= USUAL_SHARE * len(candidates)}
    return sorted(candidates, key=lambda each: len(usual - keys(each)))


def name_of(run: Interpreter, path: Path) -> str:
    return f"`{Path(os.path.relpath(path, run.project.root)).as_posix()}`"


def note_use(run: Interpreter, name: str, site: Site, **marks: bool) -> None:
    runs = run.entry.guard if run.entry.function and not run.importing else TRUE
    if (use := ConfigUse(name, site, runs, **marks)) not in run.trace.configs:
        run.trace.configs.append(use)


def read(run: Interpreter, path: Path, form: str = "YAML") -> ConfigFile | None:
    """Parse a config, and report a failure. A JSON file that is too large is data, and is not reported."""
    try:
        return configs.config_file(run.project, path, form)
    except UnreadableSource as error:
        if form != "JSON" or isinstance(error, InvalidConfig):
            run.trace.refused_configs[f"the config {name_of(run, path)} was not read: {error}"] = own_site(
                run
            )
        return None


def own_site(run: Interpreter) -> Site:
    """The innermost place on the call stack that lies in the script."""
    way = (run.here, *reversed(run.frame.callers))
    return next((site for site in way if site.file is run.script), Site(run.script, run.script.tree.body[0]))


def located(run: Interpreter, text: str, within: str = "") -> Path | None:
    """A relative path starts from the working directory, which is the script's folder or one above it."""
    folders = [f / within for f in run.script.path.parents if f.is_relative_to(run.project.root)]
    candidates = dict.fromkeys(Path(os.path.normpath(folder / text)) for folder in folders)
    return next((path for path in candidates if run.project.observe(configs.exists, path)), None)


def file_for(run: Interpreter, path: Value, form: str) -> ConfigFile | None:
    """The config that a loader gets for `path`."""
    if is_blind(run):
        return None
    spellings = [
        spelling
        for _, part in options(path, run.pc)
        for _, spelling in options(paths.text_of(run, part), run.pc)
    ]
    found = _named(run, spellings, form)
    file = read(run, found, form) if found else None
    if file is None or not isinstance(file.root, dict):
        return None
    choice = choice_of(run)
    if choice is not None and choice.path == found:
        is_told = found == choice.default or found in configs.configured(run.project, run.script.path).files
        is_doubtful = not is_told and _is_doubtful(
            run, file.path, {files.likely_text(run, s) for s in spellings}
        )
        note_use(run, name_of(run, file.path), file.site_of(), is_guess=not is_told, is_doubtful=is_doubtful)
    else:
        is_first = not any(use.is_chosen and use.runs & run.pc for use in run.trace.configs)
        note_use(run, name_of(run, file.path), file.site_of(), is_chosen=is_first)
    return file


def _is_doubtful(run: Interpreter, path: Path, defaults: Set[str | None]) -> bool:
    """Whether a config that fits the script may still never be given to it."""
    if any(path in _configs_in(run, words) for words in commands(run)):
        return False
    # A function that nothing calls may be reached from any script.
    launches = () if run.entry.function else run.project.observe(configs.commands)
    if any(path in _configs_in(run, command.arguments) for command in launches):
        return True
    near = _words(_files_so_far(run))
    words, known = near | _words(_imported(run)), run.project.observe(configs.catalogue)
    # A config that the code or another config refers to is a base, and is not complete by itself.
    named = {text for contents in known.values() for text in contents.files}
    if any(other != path and _fits(contents.keys, words) for other, contents in known.items()):
        named |= words - defaults
    if any(Path(text).name == path.name and _may_lead_to(text, path) for text in named):
        return True
    keys = run.project.observe(configs.contents_of, path).keys
    if not (foreign := keys - words):
        return False
    folder = run.script.path.parent
    neighbours = [other for other in modules_under(run.project, folder) if other.parent == folder]
    for neighbour in neighbours[:MAX_NEIGHBOURS_READ]:
        with suppress(UnreadableSource):
            theirs = _words([run.project.file(neighbour)])
            if theirs & foreign and keys & near <= theirs:
                return True
    return False


def _may_lead_to(text: str, path: Path) -> bool:
    parts = tuple(part for part in Path(text).parts if part not in ("..", "/"))
    return path.parts[-len(parts) :] == parts


def overridden(run: Interpreter, path: Path) -> set[str]:
    """The dotted keys that may be set by every command that gives this config to the script."""
    choice = choice_of(run)
    if choice is None or choice.path != path:
        return set()
    launches = [words for words in commands(run) if path in _configs_in(run, words)]
    keys = [{word.partition("=")[0] for word in words} for words in launches]
    return set.intersection(*keys) if keys else set()


def was_read(run: Interpreter, path: Value) -> bool:
    return isinstance(path, Unknown) and ("config of", path.symbol) in run.memo


def _named(run: Interpreter, spellings: list[Value], form: str) -> Path | None:
    texts = list(filter(None, (files.likely_text(run, spelling) for spelling in spellings)))
    within = files.working_folder(run)
    if any(files.was_written(run, text) for text in texts):
        return None
    written = next(filter(None, (located(run, text, within) for text in texts)), None)
    unknowns = [value for value in spellings if isinstance(value, Unknown)]
    keys = [("config of", value.symbol) for value in unknowns]
    if known := next((run.memo[key] for key in keys if key in run.memo), None):
        return Path(known)
    has_flag = any(value.symbol.origin is Origin.OPTION for value in unknowns)
    # A JSON file is as often data, so it counts only if a flag names it. Nor is a file a config if it is read
    # after a module or dataset was built.
    is_open = has_flag or (form != "JSON" and bool(unknowns))
    if not is_open or (run.entry.function and not run.entry.may_differentiate) or _has_built(run):
        return written
    if (choice := choice_of(run)) is None:
        worthwhile, every = _candidates(run, written, form, {Path(text).name for text in texts})
        if not worthwhile:
            return None
        picked = pick(run, worthwhile, every, partial(name_of, run))
        choice = run.memo["chosen config", run.entry] = _Choice(run.here, written, picked)
    if choice.site != run.here or (written and written != choice.default):
        return written
    run.memo.update(dict.fromkeys(keys, choice.path))
    return choice.path


def choice_of(run: Interpreter) -> _Choice | None:
    found: _Choice | None = run.memo.get(("chosen config", run.entry))
    return found


def _has_built(run: Interpreter) -> bool:
    """Whether a module or a data set has been made, or is being made."""
    return any(
        base.site is None and base.name.startswith("torch") for c in run.live_classes for base in c.order
    )


def _candidates(
    run: Interpreter, default: Path | None, form: str, file_names: set[str]
) -> tuple[list[Path], list[Path]]:
    """The configs worth analysing, and all candidates. `file_names` come from the flag's default."""
    project = run.project
    if given := [
        path for path in configs.configured(project, run.script.path).files if FORMATS[path.suffix] == form
    ]:
        return given, given
    known = {
        path: c for path, c in project.observe(configs.catalogue).items() if FORMATS[path.suffix] == form
    }
    if not known:
        return [default] if default else [], []
    own, others = _in_commands(run)
    near = _words(_files_so_far(run))
    words = near | _words(_imported(run))

    def fitting(keys: Set[str]) -> list[Path]:
        return [path for path, contents in known.items() if path not in others and _fits(contents.keys, keys)]

    fits = fitting(known[default].keys) if default in known else fitting(near) or fitting(words)
    if not default and (namesakes := [path for path in fits if path.name in file_names]):
        fits = namesakes
    elif not default and file_names and form == "JSON":
        fits = []  # data that is not in the repository
    # A small file of results may fit by chance, so drop those that share no key with the best fit.
    best = max((known[path].keys & words for path in fits), key=len, default=frozenset[str]())
    fits = [path for path in fits if known[path].keys & best]
    # A project may hold several programs, each with its configs beside it.
    fits = [path for path in fits if path.is_relative_to(run.script.path.parent)] or fits
    certain = [*([default] if default else []), *(path for path in own if path in known)]

    def names(path: Path) -> frozenset[str]:
        telling = words | UNREDUCED if path in certain else words
        return known[path].names | (known[path].words & telling) if path in known else frozenset()

    fits = complete_first(typical_first(fits, names), lambda path: known[path].keys & words)
    every = [*certain, *fits]
    return distinct(every, names, first=max(1, min(len(certain), MAX_SETUPS // 2))), every


def _fits(keys: frozenset[str], words: Set[str]) -> bool:
    shared = len(keys & words)
    return shared >= LEAST_FIT * len(keys) and shared >= min(2, len(keys))


def commands(run: Interpreter) -> list[tuple[str, ...]]:
    """The arguments with which the project's shell scripts and READMEs start this script."""
    everything = run.project.observe(configs.commands)
    return [command.arguments for command in everything if command.starts(run.script.path)]


def _in_commands(run: Interpreter) -> tuple[list[Path], set[Path]]:
    """The configs that commands give this script, and those that they give only to other scripts."""
    own, others = dict[Path, None](), set[Path]()
    for command in run.project.observe(configs.commands):
        for path in _configs_in(run, command.arguments):
            own.setdefault(path) if command.starts(run.script.path) else others.add(path)
    return list(own), (others - own.keys() if own else set())


def _configs_in(run: Interpreter, arguments: Iterable[str]) -> list[Path]:
    texts = (word.rpartition("=")[2] for word in arguments if "\0" not in word)
    return [path for text in texts if is_config(Path(text)) and (path := located(run, text))]


def _files_so_far(run: Interpreter) -> list[SourceFile]:
    return [run.script, run.here.file, *(site.file for site in run.frame.callers)]


def _imported(run: Interpreter) -> list[SourceFile]:
    found, todo = list[SourceFile](), run.resolver.imported_files(run.script.path)
    for path in todo:
        if len(found) < MAX_IMPORTS_READ:
            todo += (more for more in run.resolver.imported_files(path) if more not in todo)
            with suppress(UnreadableSource):
                found.append(run.project.file(path))
    return found


def _words(files: Iterable[SourceFile]) -> set[str]:
    """All that the code may use as a key: attributes, parameters and strings."""
    return set().union(*map(_words_in, files))


_WORDS: WeakKeyDictionary[SourceFile, set[str]] = WeakKeyDictionary()


def _words_in(file: SourceFile) -> set[str]:
    if file not in _WORDS:
        found = set()
        for node in file.nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                found.add(node.value.lstrip("-"))
            elif isinstance(node, ast.Attribute | ast.arg | ast.keyword):
                found.add(node.attr if isinstance(node, ast.Attribute) else node.arg or "")
        _WORDS[file] = found
    return _WORDS[file]
