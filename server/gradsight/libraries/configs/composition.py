"""How Hydra makes one config of many files: defaults lists, packages and overrides."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import NamedTuple

from gradsight.syntax.configs import MAX_DEPTH, OPAQUE, ConfigFile, Leaf, Tree, leaf_value, with_leaves
from gradsight.syntax.text import UnreadableSource

MAX_FILES = 200
_CHOICE = re.compile(r"\$\{([^{}]+)\}")
_SELF = "_self_"

Mapping = dict[Hashable, Tree]


class _Default(NamedTuple):
    """One item of a defaults list."""

    group: str  # as it is written, so relative unless it starts with a slash
    names: tuple[str, ...]
    package: str | None = None
    is_choice: bool = False  # `group: name`, which can be overridden
    is_optional: bool = False
    is_override: bool = False


_Part = tuple[str, Mapping | None]  # a package and its content, or None where that is out of sight


class Group(NamedTuple):
    folder: str  # under the config directory
    choice: str | None
    is_required: bool = False  # `???`


class Composition:
    """`read` gives the file of a config path such as `model/large`, or None.

    `stored` gives the package of each config path that code registers with one.
    """

    def __init__(
        self,
        read: Callable[[str], ConfigFile | None],
        is_group: Callable[[str], bool],
        name: str,
        overrides: Iterable[str] = (),
        stored: dict[str, str] | None = None,
    ) -> None:
        self._read, self._stored = read, stored or {}
        self.groups: dict[str, Group] = {}  # by the key that overrides each
        self.files: list[ConfigFile] = []
        self.is_complete = True  # false where a file was not found, such as a schema that code registers
        self._choices: dict[str, tuple[str, ...]] = {}
        appended, values = list[_Default](), list[tuple[str, str | None]]()
        for override in overrides:
            key, _, text = override.lstrip("+~").partition("=")
            group, has_package, package = key.partition("@")
            names = () if override.startswith("~") or text == "null" else tuple(text.strip("[]").split(","))
            if not is_group(group):
                values.append((key, None if override.startswith("~") else text))
            elif override.startswith("+"):
                appended.append(_Default(group, names, package if has_package else None, is_choice=True))
            else:
                self._choices[key] = names
        self.tree: Mapping = {}
        for package, content in self._expand(name, "", "", appended):
            self.tree = merged(
                self.tree, _nested(package, self._forgotten(package) if content is None else content)
            )
        for key, value in values:
            self._override(key.split("."), value)
        self.tree.pop("hydra", None)

    def _forgotten(self, package: str) -> Mapping:
        """The tree under `package` with unknown values, since a config out of sight may have replaced any."""
        node: Tree | None = self.tree
        for key in filter(None, package.split(".")):
            node = node.get(key) if isinstance(node, dict) else None
        unknown = node and with_leaves(node, lambda _: Leaf(OPAQUE))
        return unknown if isinstance(unknown, dict) else {}

    def _expand(
        self, path: str, package: str, given: str | None, appended: Iterable[_Default] = ()
    ) -> list[_Part]:
        """The contents of a file and of its defaults, each with its package, in the order of merging."""
        file = self._read(path.removesuffix(".yaml")) if len(self.files) < MAX_FILES else None
        if file is None or not isinstance(file.root, dict):
            if path.startswith("hydra/"):
                return []
            self.is_complete = False
            is_placed = given is None and path in self._stored
            return [(_joined("", self._stored[path]) if is_placed else package, None)]
        is_primary = not self.files
        self.files.append(file)
        if file.package and (given is None or is_primary) and "_group_" not in file.package:
            package = _joined("", file.package)
        content = dict(file.root)
        listed = content.pop("defaults", None)
        defaults = [_default(item) for item in listed] if isinstance(listed, list) else []
        if None not in defaults:
            defaults.append(None)
        defaults += appended
        folder = posixpath.dirname(path)
        for default in defaults:
            if default and default.is_override:
                self._choices.setdefault(self._key(default, folder, package), default.names)
        # Expand the last item first, since it may override the choices of those before it.
        parts: dict[int, list[_Part]] = {}
        order = sorted(enumerate(defaults), key=lambda pair: ("${" in str(pair[1]), -pair[0]))
        for index, default in order:
            if default is None:
                parts[index] = [(package, content)]
            elif not default.is_override:
                parts[index] = self._included(default, folder, package)
        return [part for index in sorted(parts) for part in parts[index]]

    def _key(self, default: _Default, folder: str, package: str) -> str:
        group, placed = _group_of(default, folder), _package_of(default, package)
        return group if placed == group.replace("/", ".") else f"{group}@{placed or '_global_'}"

    def _included(self, default: _Default, folder: str, package: str) -> list[_Part]:
        group, names = _group_of(default, folder), default.names
        key = self._key(default, folder, package)
        if default.is_choice:
            names = self._choices.get(key, names)
        names = tuple(_CHOICE.sub(self._chosen, name) for name in names)
        if default.is_choice:
            self.groups[key] = Group(group, names[0] if names else None, names == ("???",))
        found = []
        for name in reversed(names):
            path = posixpath.normpath(posixpath.join(group, name))
            if not default.is_optional or self._read(path.removesuffix(".yaml")):
                found.append(self._expand(path, _package_of(default, package), default.package))
        return [part for parts in reversed(found) for part in parts]

    def _chosen(self, reference: re.Match[str]) -> str:
        group = self.groups.get(reference[1])
        return (group and group.choice) or reference[0]

    def _override(self, keys: list[str], text: str | None) -> None:
        if text is not None:
            value = Leaf(OPAQUE) if text == "???" else parsed_value(text)
            self.tree = merged(self.tree, _nested(".".join(keys[:-1]), {keys[-1]: value}))
            return
        node = self.tree
        for key in keys[:-1]:
            copied = dict(inner) if isinstance(inner := node.get(key), dict) else {}
            node[key], node = copied, copied
        node.pop(keys[-1], None)


def parsed_value(text: str) -> Tree:
    try:
        return with_leaves(ConfigFile(Path(), text or "''", "YAML").root, lambda leaf: Leaf(leaf.value))
    except UnreadableSource:
        return Leaf(OPAQUE)


def choices_in(file: ConfigFile) -> set[tuple[str, str]]:
    """Each group, as it is written, with the option that the file's defaults list chooses for it."""
    listed = file.root.get("defaults") if isinstance(file.root, dict) else None
    defaults = filter(None, map(_default, listed if isinstance(listed, list) else ()))
    return {
        (default.group.strip("/"), name)
        for default in defaults
        if default.is_choice
        for name in default.names
    }


def _default(item: Tree) -> _Default | None:
    """Parse one item of a defaults list. None for `_self_`."""
    if isinstance(item, dict) and item:
        key, value = next(iter(item.items()))
        *keywords, spelled = str(key).split() or [""]
        group, has_package, package = spelled.partition("@")
        chosen = [leaf_value(part) for part in (value if isinstance(value, list) else [value])]
        names = tuple(str(name) for name in chosen if name is not None)
        given = package if has_package else None
        return _Default(group, names, given, True, "optional" in keywords, "override" in keywords)
    path, has_package, package = str(leaf_value(item)).partition("@")
    group, name = posixpath.split(path)
    return None if path == _SELF else _Default(group, (name,), package if has_package else None)


def _group_of(default: _Default, folder: str) -> str:
    return posixpath.join(folder, default.group).strip("/")


def _package_of(default: _Default, parent: str) -> str:
    own = default.group.strip("/").replace("/", ".") if default.package is None else default.package
    return _joined(parent, own.replace("_here_", ""))


def _joined(parent: str, own: str) -> str:
    return ".".join(filter(None, f"{parent}.{own}".rpartition("_global_")[2].split(".")))


def _nested(package: str, content: Mapping) -> Mapping:
    for key in reversed(package.split(".")[:MAX_DEPTH]) if package else ():
        content = {key: content}
    return content


def merged(old: Mapping, new: Mapping) -> Mapping:
    found = dict(old)
    for key, value in new.items():
        if isinstance(inner := found.get(key), dict) and isinstance(value, dict):
            found[key] = merged(inner, value)
        elif key not in found or leaf_value(value) != "???":
            found[key] = value
    return found
