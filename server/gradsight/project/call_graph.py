"""The effects of code and of all that it may call, from the index alone.

Names are followed through imports. A method call on an object of unknown type, such as `self.act(x)`, may go
to the method of that name in any class that the code refers to or that has instances already. This is rapid
type analysis: it finds too much rather than too little.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gradsight.index.effects import Effect, Vocabulary
from gradsight.index.facts import ANY_ATTRIBUTE, Facts, facts_of, free_names
from gradsight.project import indexes
from gradsight.project.resolver import Resolver, Target
from gradsight.syntax.files import FunctionNode, Site

Code = tuple[Path, Facts | ast.AST]  # a method is read only once the search gets to it

# Caches whose entries last as long as the syntax tree.
_FACTS: WeakKeyDictionary[ast.AST, Facts] = WeakKeyDictionary()
_FREE_NAMES: WeakKeyDictionary[ast.AST, list[list[str]]] = WeakKeyDictionary()


class _Links(NamedTuple):
    effect: Effect  # of the code itself
    targets: tuple[Target, ...]


class CallGraph:
    def __init__(self, resolver: Resolver, vocabulary: Vocabulary) -> None:
        self._project, self._resolver, self._vocabulary = resolver.project, resolver, vocabulary
        self._without: dict[Effect, _Search] = {}  # finished searches that found no such effect
        self._links: dict[Code, _Links] = {}

    def facts(self, node: ast.AST) -> Facts:
        if (facts := _FACTS.get(node)) is None:
            facts = _FACTS[node] = facts_of([node])
        return facts

    def free_names(self, function: FunctionNode) -> list[list[str]]:
        if (names := _FREE_NAMES.get(function)) is None:
            names = _FREE_NAMES[function] = [dotted.split(".") for dotted in sorted(free_names(function))]
        return names

    def may(self, wanted: Effect, code: Iterable[Site], live: Iterable[Site] = ()) -> bool:
        """Whether running `code` may have one of the effects. `live` are the classes that have instances."""
        code, live = list(code), list(live)
        # Functions share most of their callees, so extend an earlier search that found nothing. Only if that
        # now finds the effect must `code` be searched on its own.
        clean = self._without.pop(wanted, None)
        if clean is None or self._search(clean, code, live, wanted) & wanted:
            if self._search(clean := self._new_search(), code, live, wanted) & wanted:
                return True
        self._without[wanted] = clean
        return False

    def effects(self, code: Iterable[Site], live: Iterable[Site] = ()) -> Effect:
        return self._search(self._new_search(), code, live, Effect.NONE)

    def own_effects(self, code: Site) -> Effect:
        """The effects of `code` itself, without those of its callees."""
        return self._links_of(code.file.path, self.facts(code.node)).effect

    def effects_in_file(self, path: Path) -> Effect:
        """The effects of a file's own code, without those of what it calls."""
        found = Effect.NONE
        for facts in indexes.index_of(self._project, path).all_facts():
            found |= self._links_of(path, facts).effect
        return found

    def _new_search(self) -> _Search:
        return _Search(self._vocabulary.implicit_methods)

    def _search(self, search: _Search, sites: Iterable[Site], live: Iterable[Site], enough: Effect) -> Effect:
        """The effects that `sites` add to the search, up to the first of `enough`."""
        for cls in live:
            if cls in search.live:
                continue
            search.live.add(cls)
            for part in getattr(cls.node, "body", ()):
                if isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef):
                    search.offer(part.name, (cls.file.path, part), is_built_here=False)
        for site in sites:
            search.add((site.file.path, self.facts(site.node)))
        found = Effect.NONE
        while search.todo and not found & enough:
            path, code = search.todo.pop()
            facts = code if isinstance(code, Facts) else self.facts(code)
            links = self._links_of(path, facts)
            found |= links.effect
            search.call(facts.attributes)
            for target in links.targets:
                if target not in search.targets:
                    search.targets.add(target)
                    self._enter(search, target)
        return found

    def _enter(self, search: _Search, target: Target) -> None:
        assert target.path is not None
        if not target.name:  # the module is handed around, or searched by `getattr`
            defined, imports, _ = self._project.observe(indexes.bindings, target.path)
            search.add((target.path, Facts(tuple(sorted(defined.union(imports))))))
            return
        name = self._project.observe(indexes.definition, target.path, target.name)
        assert name is not None
        search.add((target.path, name.facts))
        for method, facts in name.methods.items():
            search.offer(method, (target.path, facts), is_built_here=True)

    def _links_of(self, path: Path, facts: Facts) -> _Links:
        if (links := self._links.get((path, facts))) is None:
            key = (self._resolver.start, type(self._vocabulary), path, facts)
            links = self._project.derived(key, partial(self._find_links, path, facts))
            self._links[path, facts] = links
        return links

    def _find_links(self, path: Path, facts: Facts) -> _Links:
        vocabulary, targets = self._vocabulary, dict[Target, None]()
        effects = {
            *map(vocabulary.effect_of_attribute, facts.attributes),
            *map(vocabulary.effect_of_method, facts.functions),
        }
        if facts.modules:
            effects.add(Effect.TENSORS)  # what is imported by a string may be anything
        if "eval" in facts.references or "globals" in facts.references:
            targets[Target(path)] = None
        for dotted in facts.references:
            key = (self._resolver.start, path, dotted)
            found = self._project.derived(key, partial(self._resolver.targets, path, dotted))
            if not found:
                effects.add(vocabulary.effect_of_undefined(dotted))
            for target in found:
                if target.path is None:
                    effects.add(vocabulary.effect_of_external(target.name))
                else:
                    targets[target] = None
        return _Links(reduce(or_, effects, Effect.NONE), tuple(targets))


class _Search:
    """The code that is found so far, and the methods that wait for their name to be used."""

    def __init__(self, implicit: frozenset[str]) -> None:
        self.todo: list[Code] = []
        self.targets: set[Target] = set()
        self.live: set[Site] = set()
        self._added: set[Code] = set()
        self._implicit = implicit
        self._used: set[str] = set()
        self._waiting: dict[str, list[Code]] = {}

    def add(self, code: Code) -> None:
        if code not in self._added:
            self._added.add(code)
            self.todo.append(code)

    def offer(self, name: str, code: Code, is_built_here: bool) -> None:
        is_special = name.startswith("__") and name.endswith("__") and (is_built_here or name != "__init__")
        if is_special or name in self._implicit or name in self._used or ANY_ATTRIBUTE in self._used:
            self.add(code)
        else:
            self._waiting.setdefault(name, []).append(code)

    def call(self, names: Iterable[str]) -> None:
        new = set(names) - self._used
        self._used |= new
        for name in sorted(self._waiting.keys() if ANY_ATTRIBUTE in new else self._waiting.keys() & new):
            for code in self._waiting.pop(name):
                self.add(code)
