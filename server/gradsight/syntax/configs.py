"""YAML, JSON and TOML files as plain trees that know where each value is written. No tag is ever run."""

from __future__ import annotations

import ast
import json
import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.parsing import Parsed
from gradsight.syntax.text import Position, UnreadableSource

if TYPE_CHECKING:
    import yaml

FORMATS = {".yaml": "YAML", ".yml": "YAML", ".json": "JSON", ".toml": "TOML"}
MAX_CHARACTERS = 200_000
MAX_VALUES = 20_000  # with every alias written out
MAX_DEPTH = 40
OPAQUE = object()  # a value that only a tag's code could give, or a date

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("null", "bool", "int", "float", "str")}
_CONTAINER_TAGS = {_TAG + name for name in ("map", "seq", "python/tuple")}
_HEADER = re.compile(r"\s*#[ \t]*@package[ \t]+(\S+)")
_TOML_TABLE = re.compile(r"\s*\[+([^\[\]=]+)\]+\s*(#.*)?$")
_TOML_PAIR = re.compile(r"""\s*([\w."' -]+?)\s*=\s*("[^"]*"|'[^']*'|[^\s#]+)""")

Keys = tuple[Hashable, ...]


class Leaf(NamedTuple):
    value: object
    file: ConfigFile | None = None  # None for an override
    keys: Keys = ()
    spelling: str | None = None  # in YAML, whose readers differ on what `no` or `1e-3` is

    @property
    def site(self) -> Site | None:
        return self.file.site_of(self.keys) if self.file else None


Tree: TypeAlias = "dict[Hashable, Tree] | list[Tree] | Leaf"


class _Place(NamedTuple):
    key: Position
    start: Position  # of the value
    end: Position


def is_config(path: Path) -> bool:
    return path.suffix in FORMATS


def source_file(path: Path, text: str) -> SourceFile:
    """Python, or a config, as the suffix says. Raises UnreadableSource."""
    return ConfigFile(path, text, FORMATS[path.suffix]) if is_config(path) else SourceFile(path, text)


def leaf_value(tree: Tree | None) -> object:
    return tree.value if isinstance(tree, Leaf) else OPAQUE


def with_leaves(root: Tree, change: Callable[[Leaf], Leaf]) -> Tree:
    """A copy. The parts that aliases share stay shared."""
    copies: dict[int, Tree] = {}

    def copied(tree: Tree) -> Tree:
        if isinstance(tree, Leaf):
            return change(tree)
        if id(tree) not in copies:
            copies[id(tree)] = (
                {key: copied(part) for key, part in tree.items()}
                if isinstance(tree, dict)
                else [copied(part) for part in tree]
            )
        return copies[id(tree)]

    return copied(root)


class InvalidConfig(UnreadableSource):
    """The config's syntax is wrong. One that is too large raises the base class instead."""


class ConfigFile(SourceFile):
    """A config as a source file. Its made-up syntax tree has one call for each setting that is looked up.

    So code that points at `reduction="none"` in a call also works for `reduction: none` in YAML.
    """

    def __init__(self, path: Path, text: str, form: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise UnreadableSource(f"it is larger than {MAX_CHARACTERS // 1000} kB")
        super().__init__(path, text, Parsed(ast.Module([], [])))
        self.form = form
        self._values = 0
        self._sites: dict[Keys, Site] = {}
        self._marks: dict[Keys, _Place] = {}
        self._mappings: dict[yaml.Node, Tree] = {}  # an alias is the same object as its anchor
        try:
            self.root = self._from_yaml(text) if form == "YAML" else self._from_data(parse_data(text, form))
        except ValueError as error:
            raise InvalidConfig(f"it is not valid {form}: {error}") from error
        except RecursionError as error:
            raise UnreadableSource(f"it nests deeper than {MAX_DEPTH} levels") from error
        self._mappings.clear()

    @cached_property
    def package(self) -> str:
        """What Hydra's `# @package` line at the top says."""
        header = _HEADER.match(self.text[:2_000])
        return header[1] if header else ""

    def _count(self, keys: Keys) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise UnreadableSource(f"it expands to more than {MAX_VALUES:,} values")
        if len(keys) > MAX_DEPTH:
            raise RecursionError

    def _from_data(self, data: object, keys: Keys = ()) -> Tree:
        self._count(keys)
        if isinstance(data, dict):
            return {key: self._from_data(value, (*keys, key)) for key, value in data.items()}
        if isinstance(data, list):
            return [self._from_data(item, (*keys, index)) for index, item in enumerate(data)]
        return Leaf(data if data is None or isinstance(data, str | int | float) else OPAQUE, self, keys)

    def _from_yaml(self, text: str) -> Tree:
        import yaml

        # The C loader is faster, but deep nesting overflows its stack.
        class ShallowLoader(yaml.SafeLoader):
            def fetch_more_tokens(self) -> None:
                if self.flow_level + len(self.indents) > MAX_DEPTH:
                    raise RecursionError
                super().fetch_more_tokens()

        try:
            loader = ShallowLoader(text)
            node = loader.get_single_node()
            return {} if node is None else self._from_node(loader, node, (), 0)
        except yaml.MarkedYAMLError as error:
            line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
            cause = ", ".join(filter(None, (error.context, error.problem)))
            raise ValueError(f"{cause}{line}") from error
        except yaml.YAMLError as error:
            raise ValueError(str(error).partition("\n")[0]) from error

    def _from_node(self, loader: Any, node: yaml.Node, keys: Keys, merges: int) -> Tree:
        self._count(keys)
        if merges > MAX_DEPTH:
            raise RecursionError
        if node.tag not in _CONTAINER_TAGS or isinstance(node.value, str):
            return Leaf(_scalar(loader, node), self, keys, node.value if node.tag in _PLAIN_TAGS else None)
        if not any(isinstance(part, tuple) for part in node.value) and node.tag != _TAG + "map":
            return [self._from_node(loader, part, (*keys, at), 0) for at, part in enumerate(node.value)]
        found: dict[Hashable, Tree] = {}
        pairs = [pair for pair in node.value if isinstance(pair, tuple)]
        for merged in (value for key, value in pairs if key.tag == _TAG + "merge"):
            for source in reversed(merged.value) if merged.tag == _TAG + "seq" else [merged]:
                if isinstance(inherited := self._from_node(loader, source, keys, merges + 1), dict):
                    found.update(inherited)
        for key, value in pairs:
            if (name := _scalar(loader, key)) is not OPAQUE:
                found[name] = self._from_node(loader, value, (*keys, name), 0)
                marks = (key.start_mark, value.start_mark, value.end_mark)
                self._marks[(*keys, name)] = _Place(*(self._at(mark.index) for mark in marks))
        return found if merges else self._mappings.setdefault(node, found)

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(end.end() for end in re.finditer(r"\r\n|\r|\n", self.text))]

    def _at(self, offset: int) -> Position:
        """The position of a character offset. PyYAML's line numbers differ: it also breaks at U+2028."""
        line = bisect_right(self._line_starts, offset)
        return Position(line, offset - self._line_starts[line - 1] + 1)

    @cached_property
    def _places(self) -> dict[Keys, _Place]:
        """Where each setting is written. The JSON and TOML parsers do not say, so the text is read again."""
        if self.form == "JSON":
            self._values = 0
            with suppress(ValueError, UnreadableSource):
                self._from_yaml(self.text.replace("\t", " "))
        table: Keys = ()
        for number, line in enumerate(self.lines if self.form == "TOML" else (), 1):
            if header := _TOML_TABLE.match(line):
                table = _toml_keys(header[1])
            elif pair := _TOML_PAIR.match(line):
                columns = (pair.start(1), pair.start(2), pair.end(2))
                place = _Place(*(Position(number, column + 1) for column in columns))
                self._marks.setdefault((*table, *_toml_keys(pair[1])), place)
        return self._marks

    def site_of(self, keys: Keys = ()) -> Site:
        """The site of a setting, or else of the nearest setting around it, or else of the first line."""
        while keys and keys not in self._places:
            keys = keys[:-1]
        if keys not in self._sites:
            top = _Place(Position(1, 1), Position(1, 1), Position(1, len(self.lines[0]) + 1))
            key, start, end = self._places.get(keys, top)
            whole = self._extent(min(key, start), end)  # an alias's value is written before its key
            value = ast.Constant(None, **self._extent(start, end))
            setting = ast.keyword(str(keys[-1]) if keys else "", value, **whole)
            call = ast.Call(ast.Name("", ast.Load(), **whole), [], [setting], **whole)
            self.tree.body.append(ast.Expr(call, **whole))
            vars(self).pop("parents", None)
            self._sites[keys] = Site(self, call)
        return self._sites[keys]

    def _extent(self, start: Position, end: Position) -> dict[str, Any]:
        def offset(at: Position) -> int:
            return len("".join(self.lines[at.line - 1 : at.line])[: at.column - 1].encode(errors="replace"))

        return {
            "lineno": start.line,
            "col_offset": offset(start),
            "end_lineno": end.line,
            "end_col_offset": offset(end),
        }


def parse_data(text: str, form: str) -> Any:
    """JSON or TOML. Raises ValueError."""
    if form == "JSON":
        return json.loads(text)
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)


def _scalar(loader: Any, node: yaml.Node) -> Any:
    # Refuse long numbers: YAML's base 60, as in `1:30`, can make a huge one from a short text.
    if node.tag in _PLAIN_TAGS and isinstance(node.value, str):
        with suppress(ValueError, LookupError, OverflowError):
            if node.tag == _TAG + "str" or len(node.value) < 100:
                return loader.yaml_constructors[node.tag](loader, node)
    return OPAQUE


def _toml_keys(dotted: str) -> Keys:
    return tuple(part.strip(" \"'") for part in dotted.split("."))
