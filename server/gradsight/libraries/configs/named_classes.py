"""A class that nothing in sight builds is built from a config that names it, with the real arguments."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from gradsight.domain.values import Call, Class, Dict, Function, Value, constant
from gradsight.interp.builtins import containers
from gradsight.interp.core import by_name, calls
from gradsight.interp.state import Interpreter
from gradsight.libraries.configs import choosing, hydra_main, instantiation, interpolation, nodes
from gradsight.libraries.configs.attribute_dicts import EASY_DICT
from gradsight.project import configs
from gradsight.syntax.configs import FORMATS, ConfigFile, Keys, Leaf, Tree
from gradsight.syntax.text import UnreadableSource

MAX_FILES_READ = 12
MAX_NESTING = 2  # a class named deeper in a config is a part of another, which may not train it


class _Mention(NamedTuple):
    """A mapping in a config, with the setting in it that names the class."""

    file: ConfigFile
    keys: Keys
    key: object
    names: frozenset[str]  # the other class names in the mapping, at any depth
    holder: object = None  # the key of the arguments, where they are not beside the name
    is_whole: bool = False  # the constructor takes the mapping as one argument


def constructor_call(run: Interpreter, cls: Class) -> Call | None:
    """None unless a config says what the class is built from: its model, say, or its loss."""
    initializer = cls.find("__init__")
    if choosing.is_blind(run) or not isinstance(initializer, Function):
        return None
    every = _candidates(run, cls, initializer)
    worthwhile = choosing.distinct(every, lambda each: each.names)
    mention = choosing.pick(run, worthwhile, every, lambda each: choosing.name_of(run, each.file.path))
    if mention is None:
        return None
    node = _root(run, mention)
    for key in mention.keys:
        node = nodes.child(run, node, key) or Dict()
    file, table = mention.file, nodes.table_of(node) or Dict()
    choosing.note_use(run, choosing.name_of(run, file.path), file.site_of((*mention.keys, mention.key)))
    if mention.is_whole:
        table.is_open = True  # the script that reads it may add to it
        return Call([node])
    if mention.key == "_target_":
        return instantiation.arguments(run, node, Call([]))[1]
    if mention.holder is not None:
        table = nodes.table_of(nodes.child(run, node, mention.holder)) or Dict()
    given = {str(constant(key)): value for _, key, value in containers.entries(run, table)}
    if mention.key == "class_path":
        given = {name: _from_class_path(run, value) for name, value in given.items()}
    return Call([], {name: value for name, value in given.items() if mention.holder or name != mention.key})


def _from_class_path(run: Interpreter, node: Value, depth: int = 0) -> Value:
    """LightningCLI builds the arguments first. It may pass an optimizer's class unbuilt, as a callable."""
    if not isinstance(name := constant(nodes.child(run, node, "class_path")), str):
        return node
    if name.startswith("torch.optim.") or depth > MAX_NESTING:
        return run.unknown()
    given = containers.entries(run, nodes.table_of(nodes.child(run, node, "init_args")) or Dict())
    kwargs = {str(constant(key)): _from_class_path(run, value, depth + 1) for _, key, value in given}
    return calls.call_value(run, by_name.resolve(run, name), Call([], kwargs))


def _root(run: Interpreter, mention: _Mention) -> Value:
    file = mention.file
    if mention.key == "_target_" and isinstance(file.root, dict) and "defaults" in file.root:
        return hydra_main.as_value(run, hydra_main.composed(run, file.path.parent, file.path.stem))
    if mention.key in ("_target_", "target"):
        return interpolation.resolve(run, nodes.from_tree(run, file.root, nodes.DICT_CONFIG))
    return interpolation.resolve(run, nodes.from_tree(run, file.root, EASY_DICT))


def _candidates(run: Interpreter, cls: Class, initializer: Function) -> list[_Mention]:
    project = run.project
    if not (paths := project.observe(configs.naming, cls.name)):
        return []
    given = configs.configured(project, run.script.path).files
    paths = tuple(path for path in paths if path in given) or paths
    contents = {path: project.observe(configs.contents_of, path) for path in paths}
    typical = choosing.typical_first(paths, lambda path: contents[path].names)
    ordered = choosing.complete_first(typical, lambda path: contents[path].keys)
    worth = choosing.distinct(ordered, lambda path: contents[path].names)
    # Also read the least typical configs: they may be the only ones that name the class near the top.
    found: list[_Mention] = []
    for path in list(dict.fromkeys([*worth, *reversed(ordered)]))[:MAX_FILES_READ]:
        try:
            file = configs.config_file(project, path, FORMATS[path.suffix])
        except UnreadableSource:
            continue
        found += _mentions(file, file.root, (), cls, initializer)
    depth = min((len(mention.keys) for mention in found), default=0)
    return [mention for mention in found if len(mention.keys) == depth]


def _mentions(
    file: ConfigFile, tree: Tree, keys: Keys, cls: Class, initializer: Function
) -> Iterator[_Mention]:
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    for key, part in parts:
        if not isinstance(part, Leaf):
            if len(keys) < MAX_NESTING:
                yield from _mentions(file, part, (*keys, key), cls, initializer)
        elif isinstance(tree, dict) and _names(part.value, cls):
            if names := frozenset(_names_in(tree)) - {str(part.value)}:
                yield from _fitted(_Mention(file, keys, key, names), tree, initializer)


def _names(text: object, cls: Class) -> bool:
    if not isinstance(text, str) or cls.site is None:
        return False
    *modules, name = re.split("[.:]", text)
    path = cls.site.file.path
    return name == cls.name and (not modules or modules[-1] in (path.stem, *path.parts[-4:-1]))


def _names_in(tree: Tree) -> Iterator[str]:
    if isinstance(tree, Leaf):
        if isinstance(tree.value, str) and tree.value and configs.is_name(tree.value):
            yield tree.value
    else:
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from _names_in(part)


def _fitted(mention: _Mention, tree: dict[Hashable, Tree], initializer: Function) -> Iterator[_Mention]:
    """The way to pass the mapping that fits the constructor's parameters, if there is one."""
    spec = initializer.node.args
    accepted = {parameter.arg for parameter in (*spec.args[1:], *spec.kwonlyargs)}
    required = accepted - initializer.defaults.keys()

    def fits(given: set[Hashable]) -> bool:
        return bool(given & accepted or not accepted) and (given <= accepted or spec.kwarg is not None)

    beside = set(tree) - {mention.key, "defaults", *instantiation.SPECIAL_KEYS}
    holders = [key for key, part in tree.items() if isinstance(part, dict) and key not in accepted]
    if len(holders) == 1 and isinstance(held := tree[holders[0]], dict) and held and fits(set(held)):
        yield mention._replace(holder=holders[0])
    elif fits(beside) and (accepted or spec.kwarg):
        yield mention
    elif len(required) == 1 and spec.args[1:] and spec.args[1].arg in required - beside:
        yield mention._replace(is_whole=True)
