"""`[tool.gradsight]`, and what flags or an editor put over it."""

from __future__ import annotations

import ast
import difflib
import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradsight.project.config_setting import Configured, from_items, is_override
from gradsight.project.discovery import Patterns
from gradsight.syntax.configs import is_config, parse_data

if TYPE_CHECKING:
    from gradsight.diagnostics.findings import Severity

ALL_RULES = "ALL"
SEVERITIES = ("error", "warning", "hint")
DEVICES = ("auto", "cuda", "mps", "cpu")


@dataclass(frozen=True)
class ProbeSettings:
    """None leaves the choice to the probe."""

    entry: Path | None = None  # the script to run
    args: tuple[str, ...] = ()
    device: str | None = None
    replicas: int | None = None
    timeout: float | None = None
    batch: str | None = None  # an expression, whose value stands in for every DataLoader's batches


@dataclass(frozen=True)
class HoverSettings:
    tensors: bool = True


@dataclass(frozen=True)
class Settings:
    select: frozenset[str] | None = None  # None for every rule
    ignore: frozenset[str] = frozenset()
    severity: Mapping[str, Severity] = field(default_factory=dict, hash=False)
    exclude: Patterns | None = None
    src: tuple[Path, ...] = ()
    config: Configured = field(default_factory=Configured)
    probe: ProbeSettings = ProbeSettings()
    run: str = "onType"
    interpreter: str | None = None
    inlay_hints: bool = True
    code_lens: bool = True
    hover: HoverSettings = HoverSettings()
    file: Path | None = None  # the pyproject.toml that they come from
    problems: tuple[str, ...] = ()  # one message for each invalid value, which was ignored

    def is_enabled(self, rule: str) -> bool:
        return (self.select is None or rule in self.select) and rule not in self.ignore

    def is_excluded(self, path: Path, is_folder: bool = False) -> bool:
        return bool(self.exclude and self.exclude.verdict(path, is_folder))

    def overridden(
        self, values: Mapping[str, Any], folder: Path, origin: str = "editor settings"
    ) -> Settings:
        """These settings with `values` over them. None means unset. Paths are relative to `folder`."""
        return _Reader(folder, origin, _EDITOR_KEYS).read(self, values)


def settings_for(path: Path) -> Settings:
    """The settings of the nearest pyproject.toml with a `[tool.gradsight]`, at or above `path`."""
    for folder in (path, *path.parents):
        file = folder / "pyproject.toml"
        try:
            content = file.read_bytes() if os.path.isfile(file) else b""
        except OSError as error:
            return Settings(file=file, problems=(f"{file}: it cannot be read: {error.strerror}",))
        # A file that is not about gradsight may be as broken as it likes.
        if b"gradsight" in content and (settings := _parsed(file, content)):
            return settings
    return Settings()


def unknown(kind: str, given: object, valid: Collection[str]) -> str:
    """Says that `given` is none of the `valid` names, and which is nearest."""
    by_form = {name.lower().replace("_", "-"): name for name in valid}
    typed = str(given).lower().replace("_", "-")
    holding = [form for form in by_form if len(typed) > 3 and typed in form]
    (nearest,) = difflib.get_close_matches(typed, holding or by_form, n=1, cutoff=0)
    choices = f" The choices are {', '.join(valid)}." if len(valid) <= 6 else ""
    return f'unknown {kind} "{given}"; did you mean "{by_form[nearest]}"?{choices}'


def why_no_expression(text: str) -> str:
    try:
        ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return f"expected a Python expression, not {text!r}: {getattr(error, 'msg', 'it cannot be parsed')}"
    return ""


def rule_names() -> list[str]:
    from gradsight.rules.catalog import RULES  # here, since it loads the whole analysis

    return list(RULES)


@lru_cache(maxsize=64)
def _parsed(file: Path, content: bytes) -> Settings | None:
    try:
        tools = parse_data(content.decode("utf-8-sig"), "TOML").get("tool")
    except (ValueError, RecursionError) as error:
        return Settings(file=file, problems=(f"{file}: it is not valid TOML: {error}",))
    if not isinstance(tools, dict) or "gradsight" not in tools:
        return None
    reader = _Reader(file.parent, str(file), _FILE_KEYS, "tool.gradsight")
    return reader.read(Settings(file=file), tools["gradsight"])


class _Invalid(Exception):
    """The message says what is wrong with a value."""


class _Reader:
    """Takes the valid values of one source, and notes what is wrong with the others."""

    def __init__(self, folder: Path, origin: str, keys: _Keys, table: str = "") -> None:
        self.folder, self.origin, self.keys, self.key = folder, origin, keys, table
        self.problems: list[str] = []

    def read(self, base: Settings, values: object) -> Settings:
        changes = self.table(values, self.keys)
        for name in ("select", "ignore"):
            if changes.get(name) is None:
                changes.pop(name, None)
        for name in changes.keys() & {"probe", "hover"}:
            changes[name] = replace(getattr(base, name), **changes[name])
        if "severity" in changes:
            changes["severity"] = {**base.severity, **changes["severity"]}
        if "select" in changes:  # choosing a rule wins over an `ignore` from further away
            changes.setdefault("ignore", base.ignore - changes["select"])
        return replace(base, **changes, problems=(*base.problems, *self.problems))

    def note(self, problem: str) -> None:
        self.problems.append(": ".join(filter(None, (self.origin, self.key, problem))))

    def table(self, values: object, keys: _Keys, kind: str = "key") -> dict[str, Any]:
        if not isinstance(values, Mapping):
            self.note(f"expected a table, not {values!r}")
            return {}
        found: dict[str, Any] = {}
        outer = self.key
        for key, value in values.items():
            if key not in keys:
                is_misplaced = key in _EDITOR_KEYS and keys is _FILE_KEYS
                self.note(f'"{key}" is set in the editor only' if is_misplaced else unknown(kind, key, keys))
            elif value is not None:
                self.key = f"{outer}.{key}" if outer else key
                try:
                    found[_FIELDS.get(key) or key] = keys[key](self, value)
                except _Invalid as error:
                    self.note(str(error))
                self.key = outer
        return found

    def text(self, value: object) -> str | None:
        if not isinstance(value, str) or "\0" in value:
            raise _Invalid(f"expected a string, not {value!r}")
        return value or None

    def expression(self, value: object) -> str | None:
        text = self.text(value)
        if text and (problem := why_no_expression(text)):
            raise _Invalid(problem)
        return text

    def texts(self, value: object) -> tuple[str, ...]:
        if isinstance(value, str):
            raise _Invalid(f'expected a list of strings; did you mean ["{value}"]?')
        if not isinstance(value, list | tuple) or not all(
            isinstance(v, str) and "\0" not in v for v in value
        ):
            raise _Invalid(f"expected a list of strings, not {value!r}")
        return tuple(value)

    def path(self, value: object) -> Path | None:
        name = self.text(value)
        return Path(os.path.normpath(self.folder / os.path.expanduser(name))) if name else None

    def folders(self, value: object) -> tuple[Path, ...]:
        return tuple(self.path(name) or self.folder for name in self.texts(value))

    def configs(self, value: object) -> Configured:
        for item in filterfalse(is_override, self.texts(value)):
            if not is_config(Path(item)):
                self.note(f'"{item}" is no YAML, JSON or TOML file, and no override such as "model=large"')
            elif not os.path.isfile(self.folder / item):
                self.note(f'there is no file "{item}"')
        return from_items(self.texts(value), self.folder)

    def patterns(self, value: object) -> Patterns | None:
        # People write "./build", which .gitignore spells "/build".
        lines = [line[1:] if line.startswith("./") else line for line in self.texts(value)]
        patterns = Patterns(self.folder, lines) if lines else None
        for line in patterns.invalid if patterns else ():
            self.note(f'"{line}" is no valid pattern; the syntax is that of .gitignore')
        return patterns

    def rules(self, value: object) -> frozenset[str] | None:
        names, valid = self.texts(value), rule_names()
        wrong = [name for name in names if name not in (*valid, ALL_RULES)]
        for name in wrong:
            self.note(unknown("rule", name, valid))
        if wrong and len(wrong) == len(names):
            return None  # a typo must not turn every rule off
        return frozenset(name for name in valid if name in names or ALL_RULES in names)

    def severities(self, value: object) -> dict[str, Any]:
        return self.table(value, dict.fromkeys(rule_names(), _one_of(*SEVERITIES)), "rule")

    def switch(self, value: object) -> bool:
        if not isinstance(value, bool):
            raise _Invalid(f"expected true or false, not {value!r}")
        return value

    def count(self, value: object) -> int:
        if type(value) is not int or value < 1:
            raise _Invalid(f"expected a whole number from 1, not {value!r}")
        return value

    def seconds(self, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise _Invalid(f"expected a number of seconds above 0, not {value!r}")
        return value


_Keys = Mapping[str, Callable[[_Reader, object], object]]


def _one_of(*choices: str) -> Callable[[_Reader, object], object]:
    def read(reader: _Reader, value: object) -> object:
        if value not in choices:
            raise _Invalid(unknown("value", value, choices))
        return value

    return read


_PROBE_KEYS: _Keys = {
    "entry": _Reader.path,
    "args": _Reader.texts,
    "device": _one_of(*DEVICES),
    "replicas": _Reader.count,
    "timeout": _Reader.seconds,
    "batch": _Reader.expression,
}
_SHARED_KEYS: _Keys = {
    "select": _Reader.rules,
    "ignore": _Reader.rules,
    "severity": _Reader.severities,
    "exclude": _Reader.patterns,
    "src": _Reader.folders,
    "probe": lambda reader, value: reader.table(value, _PROBE_KEYS),
}
_FILE_KEYS: _Keys = {**_SHARED_KEYS, "config": _Reader.configs}
_EDITOR_KEYS: _Keys = {
    **_SHARED_KEYS,
    "run": _one_of("onType", "onSave"),
    "interpreter": _Reader.text,
    "inlayHints": _Reader.switch,
    "codeLens": _Reader.switch,
    "hover": lambda reader, value: reader.table(value, {"tensors": _Reader.switch}),
}
_FIELDS = {"inlayHints": "inlay_hints", "codeLens": "code_lens"}
