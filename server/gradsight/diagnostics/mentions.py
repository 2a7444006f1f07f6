"""Where the code names an attribute. Unlike the trace, this also shows code that did not run."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from functools import cached_property

from gradsight.domain.events import NotTaken
from gradsight.domain.trace import Trace
from gradsight.domain.values import Class
from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.navigation import callee_name
from gradsight.syntax.per_file import nodes_named, once_per_file

# Reading these attributes of a layer does not make it take part in a loss.
_UPKEEP = frozenset(
    (
        "parameters named_parameters state_dict load_state_dict reset_parameters flatten_parameters "
        "zero_grad in_features out_features in_channels out_channels embedding_dim num_features"
    ).split()
)
_RETURN_THE_LAYER = frozenset("to cuda cpu float half double train eval apply".split())
_COPIERS = frozenset({"TransformerEncoder", "TransformerDecoder", "deepcopy"})
_BY_NAME = frozenset({"_modules", "_parameters", "__dict__", "children", "named_children", "get_submodule"})
_LOOK_UPS = ("getattr", "hasattr", "get_submodule", "attrgetter")


def _reads(file: SourceFile, name: str) -> list[ast.Attribute]:
    return [node for node in nodes_named(file, ast.Attribute, name) if isinstance(node.ctx, ast.Load)]


@once_per_file
def _spelled(file: SourceFile) -> set[object]:
    """The constants that are given to `getattr` and the like."""
    callees = (node for name in _LOOK_UPS for node in nodes_named(file, ast.expr, name))
    calls = (
        call for node in callees if isinstance(call := file.parents[node], ast.Call) and call.func is node
    )
    return {part.value for call in calls for part in call.args if isinstance(part, ast.Constant)}


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    """All attribute and variable names in `nodes`."""
    parts = (part for node in nodes for part in ast.walk(node))
    return {name for part in parts if (name := getattr(part, "attr", "") or getattr(part, "id", ""))}


def is_upkeep(mention: Site) -> bool:
    """Whether it only initialises, moves, saves, copies or tests the layer that it names."""
    parents, node = mention.file.parents, mention.node
    parent = parents[node]
    if isinstance(parent, ast.Attribute) and parent.attr in _RETURN_THE_LAYER:
        call = parents[parent]
        return isinstance(call, ast.Call) and _is_kept_in_place(mention.at(call), node)
    if getattr(parent, "attr", "") in _UPKEEP or callee_name(parent) in ("print", *_COPIERS):
        return True
    if isinstance(parent, ast.Compare) or getattr(parent, "test", None) is node:
        return True
    if isinstance(parent, ast.For) and isinstance(member := parent.target, ast.Name):
        uses = (part for part in ast.walk(parent) if isinstance(part, ast.Name) and part.id == member.id)
        return all(use is member or is_upkeep(mention.at(use)) for use in uses)
    while isinstance(parent, ast.Attribute | ast.Subscript) and parent.value is node:
        node, parent = parent, parents[parent]
    if isinstance(node, ast.Attribute) and node.attr == "data" and isinstance(node.ctx, ast.Store):
        return True
    if not isinstance(parent, ast.Call) or not isinstance(parents[parent], ast.Expr):
        return False
    if node is parent.func:
        return node is not mention.node and callee_name(parent).endswith("_")
    # A statement like `init_weights(layer)` gets no data and drops its result, so it computes no loss.
    is_alone = all(isinstance(other, ast.Constant) for other in parent.args[1:])
    is_plain = isinstance(parent.func, ast.Name) and is_alone
    return node in parent.args[:1] and (is_plain or "init" in names_in([parent.func]))


def _is_kept_in_place(call: Site, layer: ast.AST) -> bool:
    """As in `layer.to(device)` or `layer = layer.to(device)`, which make no alias."""
    parent = call.file.parents[call.node]
    if isinstance(parent, ast.Assign):
        return names_in(parent.targets) == names_in([layer])
    return isinstance(parent, ast.Expr)


def takes_parts_by_name(cls: Class) -> bool:
    """Whether the class may reach a layer without naming it, as through `children()` or `getattr`."""
    for node in (node for site in cls.sites for node in ast.walk(site.node)):
        if getattr(node, "attr", "") in _BY_NAME:
            return True
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            is_computed = len(node.args) > 1 and not isinstance(node.args[1], ast.Constant)
            if node.func.id in ("eval", "vars") or (node.func.id == "getattr" and is_computed):
                return True
        elif callee_name(node) == "__getattr__":
            return True
    return False


class Code:
    """Searches the syntax of all files that a trace ran code in."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    @cached_property
    def files(self) -> list[SourceFile]:
        facts = self.trace.weights
        moments = [event.at for entry in self.trace.entries for event in entry.events]
        moments += (record.at for records in (facts.stores, facts.calls) for record in records)
        sites = {at.site for at in moments}.union(*{at.callers for at in moments})
        return sorted({site.file for site in sites}, key=lambda file: file.path)

    def reads(self, *names: str) -> Iterator[Site]:
        for file in self.files:
            yield from (Site(file, node) for name in names for node in _reads(file, name))

    def mentions(self, cls: Class, name: str) -> Iterator[Site]:
        """The reads of `.name` whose receiver may be an instance of `cls`."""
        for file in dict.fromkeys([*(site.file for site in cls.sites), *self.files]):
            yield from (
                Site(file, node) for node in _reads(file, name) if _may_be_of(Site(file, node.value), cls)
            )

    def is_spelled(self, cls: Class, name: str) -> bool:
        """Whether `name` appears as a string in a call of `getattr`, `hasattr` or the like."""
        return any(name in _spelled(file) for file in {*self.files, *(site.file for site in cls.sites)})

    @cached_property
    def untaken(self) -> list[NotTaken]:
        """The branches that no pass has entered."""
        entered = {
            node
            for site in {site for at in self._places for site in at}
            for node in (site.node, *site.file.ancestors(site.node))
        }
        events = self.trace.all(NotTaken)
        return [event for event in events if entered.isdisjoint(site.node for site in event.branch)]

    @property
    def _places(self) -> set[tuple[Site, ...]]:
        facts = self.trace.weights
        records = (facts.calls, facts.listings, facts.handovers)
        return {(record.at.site, *record.at.callers) for some in records for record in some}

    def names_behind(self, event: NotTaken) -> Iterator[set[str]]:
        """The names used in a skipped branch, then those in each function that it may call."""
        yield names_in(site.node for site in event.branch)
        called = {callee_name(node) for site in event.branch for node in ast.walk(site.node)}
        for file in self.files:
            defined = (node for node in file.outline.parents if isinstance(node, ast.FunctionDef))
            yield from (names_in([node]) for node in defined if node.name in called)


def _may_be_of(receiver: Site, cls: Class) -> bool:
    """Whether `receiver` may be a `cls`. An imported name, or the `self` of an unrelated class, is not."""
    if not isinstance(receiver.node, ast.Name):
        return True
    inner = None
    for node in receiver.file.ancestors(receiver.node):
        if isinstance(node, ast.ClassDef) and isinstance(inner, ast.FunctionDef):
            if [arg.arg for arg in inner.args.args[:1]] == [receiver.node.id] and not inner.decorator_list:
                is_heir = any(base.name in names_in(node.bases) for base in cls.order if base.site)
                return is_heir or any(site.node is node for site in cls.sites)
        inner = node
    return receiver.node.id not in receiver.file.outline.imports
