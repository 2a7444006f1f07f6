"""OmegaConf's `${...}`. A reference is followed; a resolver is never run, and gives an unknown value.

Each is resolved ahead of its use, and again after whatever may change what it refers to.
"""

from __future__ import annotations

import re
from copy import copy
from functools import partial

from gradsight.domain.values import Const, Seq, Value, constant
from gradsight.interp.builtins import container_methods, containers
from gradsight.interp.builtins.builtin_functions import LIST_NODE
from gradsight.interp.state import Interpreter
from gradsight.libraries.configs.nodes import (
    DICT_CONFIG,
    as_part_of,
    child,
    new_node,
    rebuilt,
    table_of,
    unread,
)
from gradsight.syntax.configs import MAX_DEPTH

MAX_REFERENCES = 5_000  # followed for one config
_INNERMOST = re.compile(r"(?<!\\)\$\{([^${}]*)\}")
_KEY = re.compile(r"[^.\[\]]+")

Chain = tuple[Value, ...]  # the containers from the root down


def resolve(run: Interpreter, root: Value) -> Value:
    """Give every interpolation under `root` its value, in place."""
    resolver = _Resolver(run)
    resolver.walk((root,))
    if resolver.words:
        run.memo.setdefault("interpolated", {})[root] = resolver.words
        run.memo["refresh interpolations"] = partial(refresh, run)
    return root


def refresh(run: Interpreter, *keys: Value) -> None:
    """Resolve again each config that refers to one of `keys`, whose values have changed."""
    for root, words in list(run.memo.get("interpolated", {}).items()):
        if any(constant(key) in words for key in keys):
            resolve(run, root)


def note_copy(run: Interpreter, old: Value, new: Value) -> None:
    """The copy of a config has interpolations of its own."""
    for name in ("interpolated", "templates"):
        if old in run.memo.get(name, ()):
            run.memo[name][new] = run.memo[name][old]
    if isinstance(new, Seq) and old in run.memo.get(LIST_NODE, ()):
        as_part_of(run, new, DICT_CONFIG)


def freeze(run: Interpreter, value: Value, depth: int = 0) -> Value:
    """Put its present value in the place of each interpolation."""
    if value in run.memo.get("templates", ()):
        value = rebuilt(run, _twin(run, value), DICT_CONFIG)
    if depth < MAX_DEPTH and isinstance(value, Seq):
        value.items = [(guard, freeze(run, item, depth + 1)) for guard, item in value.items]
    elif depth < MAX_DEPTH and (table := table_of(value)) is not None:
        run.spend(len(table.entries) // 8)
        for key, old in list(table.entries.items()):
            if (new := freeze(run, old, depth + 1)) is not old:
                run.store(table.entries, key, new, table.born)
    return value


def _twin(run: Interpreter, value: Value) -> Value:
    """A shallow copy with an identity of its own. A mapping still shares its table."""
    made = copy(value)
    if value in run.trace.settings:
        run.trace.settings[made] = run.trace.settings[value]
    if isinstance(made, Seq):
        as_part_of(run, made, DICT_CONFIG).items = list(made.items)
    return made


def unresolved(run: Interpreter, value: Value, depth: int = 0) -> Value:
    """A copy with the interpolations as they were written, for merging."""
    templates = run.memo.get("templates", {})
    if value in templates:
        return Const(templates[value])
    made = value
    if depth < MAX_DEPTH and isinstance(value, Seq):
        made = containers.copy_of(run, value, value.kind)
        made.items = [(guard, unresolved(run, item, depth + 1)) for guard, item in value.items]
    elif depth < MAX_DEPTH and (source := table_of(value)) is not None:
        run.spend(1 + len(source.entries) // 8)
        made, table = new_node(run, DICT_CONFIG, source.is_open)
        table.keys = dict(source.keys)
        table.entries = {key: unresolved(run, item, depth + 1) for key, item in source.entries.items()}
    return made


class _Resolver:
    def __init__(self, run: Interpreter) -> None:
        self.run = run
        self.templates: dict[Value, str] = run.memo.setdefault("templates", {})
        self.words: set[str] = set()  # the keys that references name
        self.followed = 0

    def walk(self, chain: Chain) -> None:
        node = chain[-1]
        if isinstance(node, Seq):
            node.items = [(guard, self.filled(item, chain)) for guard, item in node.items]
        elif (table := table_of(node)) is not None:
            for key, old in list(table.entries.items()):
                if (new := self.filled(old, chain)) is not old:
                    self.run.store(table.entries, key, new, table.born)

    def filled(self, value: Value, chain: Chain) -> Value:
        run = self.run
        if constant(value) == "???":
            run.memo.setdefault("missing", set()).add(unknown := run.unknown())
            return unknown
        if (template := self.template(value)) is None:
            if len(chain) < MAX_DEPTH and value not in chain:
                self.walk((*chain, value))
            return value
        found = self.evaluate(template, chain, 0)
        if isinstance(found, Const) and isinstance(value, Const) and value in self.templates:
            if (type(found.value), found.value) == (type(value.value), value.value):
                return value
        made = _twin(run, unread(found))
        self.templates[made] = template
        return made

    def template(self, value: Value) -> str | None:
        text = constant(value)
        return self.templates.get(value) or (text if isinstance(text, str) and "${" in text else None)

    def evaluate(self, template: str, chain: Chain, depth: int) -> Value:
        while (match := _INNERMOST.search(template)) is not None:
            found = self.follow(match[1].strip(), chain, depth)
            if match[0] == template:
                return found
            if not isinstance(found, Const) or len(template) > container_methods.MAX_TEXT:
                return self.run.unknown()
            template = f"{template[: match.start()]}{found.value}{template[match.end() :]}"
        return self.run.unknown() if "${" in template else Const(template)

    def follow(self, reference: str, chain: Chain, depth: int) -> Value:
        self.followed += 1
        dots = len(reference) - len(reference.lstrip("."))
        if ":" in reference or dots > len(chain) or depth > MAX_DEPTH or self.followed > MAX_REFERENCES:
            return self.run.unknown()
        start = chain
        chain = chain[: len(chain) - dots + 1] if dots else chain[:1]
        for key in _KEY.findall(reference):
            self.words.add(key)
            if (found := child(self.run, chain[-1], key)) is None or constant(found) == "???":
                return self.run.unknown()
            if (template := self.template(found)) is not None:
                found = self.evaluate(template, chain, depth + 1)
            chain = (*chain, found)
        if chain[-1] in start:  # a node that holds itself
            return self.run.unknown()
        if isinstance(chain[-1], Seq) and depth < MAX_DEPTH // 4:
            items = chain[-1].items
            made = containers.copy_of(self.run, chain[-1], chain[-1].kind)
            made.items = [(guard, self._item(item, chain, depth)) for guard, item in items]
            return made
        return chain[-1]

    def _item(self, item: Value, chain: Chain, depth: int) -> Value:
        template = self.template(item)
        return item if template is None else self.evaluate(template, chain, depth + 1)
