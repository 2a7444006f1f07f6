"""Which expressions a value flows into, and so where its graph would go if it had one.

The tape has no edge for a value that is cut off, and none in code that did not run. So this follows the
syntax tree, upwards along the calls that the trace shows. It errs towards too much.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

from gradsight.domain.trace import Entry
from gradsight.libraries.unknown_calls import LOGGING_METHODS, READ_ONLY_PACKAGES
from gradsight.syntax import variables
from gradsight.syntax.files import FunctionNode, Located, Site, SourceFile
from gradsight.syntax.navigation import (
    argument,
    assigned,
    assigned_value,
    callee_name,
    is_same_expression,
    shares_block,
    siblings,
    statement_of,
)
from gradsight.syntax.per_file import nodes_in, once_per_file

Stack = tuple[Site, ...]
# The results of these have no graph, or one whose gradient is zero.
_WITHOUT_HISTORY = frozenset(
    (
        "detach data item tolist numpy sign shape size numel dim ndim dtype device argmax argmin "
        "zeros_like ones_like rand_like randn_like empty_like full_like isnan isinf isfinite"
    ).split()
)
_READING_BUILTINS = frozenset("float int bool len print str repr format isinstance".split())
_PASSING_BUILTINS = frozenset("sum min max abs round list tuple dict zip enumerate sorted reversed".split())
_STANDARD_PACKAGES = frozenset({"math", "statistics", "collections"})
_ADDING_METHODS = frozenset("append appendleft extend insert".split())
_GRAPH_USES = frozenset("backward grad grad_fn requires_grad register_hook retain_grad is_leaf".split())
_FILES: WeakKeyDictionary[Entry, list[SourceFile]] = WeakKeyDictionary()


def files_of(entry: Entry) -> list[SourceFile]:
    if entry not in _FILES:
        sites = (site for event in entry.events for site in (*event.at.callers, event.at.site))
        _FILES[entry] = list(dict.fromkeys(site.file for site in sites))
    return _FILES[entry]


def has_no_history(code: Site) -> bool:
    """Whether this operation gives a constant, whatever its operands."""
    node = code.node
    if isinstance(node, ast.Call):
        names = _READING_BUILTINS if isinstance(node.func, ast.Name) else _WITHOUT_HISTORY
        return callee_name(node) in names
    if isinstance(node, ast.Attribute):
        return node.attr in _WITHOUT_HISTORY
    return isinstance(node, ast.Compare | ast.JoinedStr | ast.FormattedValue)


def is_without_grad(code: Site) -> bool:
    blocks = (node for node in code.file.ancestors(code.node) if isinstance(node, ast.With))
    switches = [callee_name(item.context_expr) for block in blocks for item in block.items]
    return "enable_grad" not in switches and not {"no_grad", "inference_mode"}.isdisjoint(switches)


def is_plain_call(call: Site) -> bool:
    """Whether the callee is a builtin or a library function that keeps no reference to its arguments."""
    callee: ast.AST = getattr(call.node, "func", call.node)
    if isinstance(callee, ast.Name) and callee.id in _PASSING_BUILTINS | _READING_BUILTINS:
        return True
    while isinstance(callee, ast.Attribute):
        callee = callee.value
    origins = call.file.outline.imports.get(getattr(callee, "id", ""), [])
    return bool(origins) and all(
        not origin.level and origin.module[0] in READ_ONLY_PACKAGES | _STANDARD_PACKAGES for origin in origins
    )


def find(kind: type[ast.Attribute | ast.Call | ast.If], name: str, files: Iterable[SourceFile]) -> list[Site]:
    """The nodes of this kind with this attribute or callee name."""
    return [Site(file, node) for file in files for node in _by_name(file, kind).get(name, ())]


@once_per_file
def _by_name(file: SourceFile, kind: type[Located]) -> dict[str, list[Located]]:
    found: dict[str, list[Located]] = {}
    for node in nodes_in(file, kind):
        found.setdefault(getattr(node, "attr", "") or callee_name(node), []).append(node)
    return found


def attributes_named(name: str, files: Iterable[SourceFile]) -> list[Site]:
    return find(ast.Attribute, name, files)


def is_asked_for_gradient(variable: Site) -> bool:
    """Whether its function asks for a gradient with respect to the variable, which `detach` would break."""
    files = [variable.file]
    reads = (use for name in ("grad", "retain_grad") for use in attributes_named(name, files))
    wanted = [use.at(use.node.value) for use in reads if isinstance(use.node, ast.Attribute)]
    wanted += filter(None, (argument(call, 1, "inputs") for call in find(ast.Call, "grad", files)))
    return any(
        is_same_expression(part, variable.node) and each.scope is variable.scope
        for each in wanted
        for part in getattr(each.node, "elts", [each.node])
    )


def is_read(code: Site) -> bool:
    return isinstance(getattr(code.node, "ctx", None), ast.Load)


class Flow:
    """All that `sources` flow into, under the call stack `callers`. Attributes are matched by name."""

    def __init__(self, sources: Iterable[Site], callers: Stack, files: Iterable[SourceFile]) -> None:
        self.reached: set[ast.AST] = set()  # the expressions that depend on the value
        self.is_lost = False  # it goes where it is not followed
        self.is_differentiated = False  # some code starts a backward from it, or asks about its graph
        self.attributes: set[str] = set()  # the attributes that it is stored in, where other code may read it
        self._files = list(files)
        self._todo = [(source, callers) for source in sources]
        while self._todo:
            code, stack = self._todo.pop()
            if code.node not in self.reached:
                self.reached.add(code.node)
                self._todo += self._users(code, stack)

    def _users(self, code: Site, stack: Stack) -> Iterator[tuple[Site, Stack]]:
        node, parents = code.node, code.file.parents
        parent = parents[node]
        if isinstance(parent, ast.keyword):
            parent = parents[parent]
        if isinstance(parent, ast.Return):
            yield from self._returned(code, stack)
        elif isinstance(parent, ast.For | ast.comprehension) and parent.iter is node:
            yield from self._bound(code.at(parent.target), stack)
        elif isinstance(parent, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = [parent.target] if isinstance(parent, ast.AugAssign) else assigned(parent)
            self.reached.add(parent)
            for target in () if isinstance(parent, ast.AugAssign) and is_without_grad(code) else targets:
                yield from self._bound(code.at(target), stack, isinstance(parent, ast.AugAssign))
        elif isinstance(parent, ast.NamedExpr):
            yield from self._bound(code.at(parent.target), stack)
            yield code.at(parent), stack
        elif isinstance(parent, ast.Lambda | ast.Yield | ast.YieldFrom | ast.arguments | ast.withitem):
            self.is_lost = True
        elif isinstance(parent, ast.expr) and not has_no_history(user := code.at(parent)):
            self.is_differentiated |= (callee_name(parent) or getattr(parent, "attr", "")) in _GRAPH_USES
            if isinstance(parent, ast.Call) and parent.func is not node:
                yield from self._passed(user, stack)
            elif not (isinstance(parent, ast.BinOp | ast.Call) and is_without_grad(user)):
                yield user, stack

    def _passed(self, call: Site, stack: Stack) -> Iterator[tuple[Site, Stack]]:
        name, owner = callee_name(call.node), getattr(getattr(call.node, "func", None), "value", None)
        if owner is not None and name in _ADDING_METHODS:
            yield from self._bound(call.at(owner), stack, in_place=True)
            return
        is_log = name in LOGGING_METHODS and owner is not None
        self.is_lost |= not (is_plain_call(call) or is_log)
        if not is_without_grad(call):
            yield call, stack

    def _returned(self, code: Site, stack: Stack) -> Iterator[tuple[Site, Stack]]:
        function = code.scope
        is_call = bool(stack) and isinstance(stack[-1].node, ast.Call)
        self.is_lost |= not is_call
        if is_call:
            yield stack[-1], stack[:-1]
        # It may also be called from code that did not run, or on another occasion.
        calls = find(ast.Call, function.name, self._files) if hasattr(function, "name") else []
        yield from ((call, ()) for call in calls if call not in stack[-1:])

    def _bound(self, target: Site, stack: Stack, in_place: bool = False) -> Iterator[tuple[Site, Stack]]:
        node = target.node
        if isinstance(node, ast.Tuple | ast.List):
            for part in node.elts:
                yield from self._bound(target.at(part), stack)
        elif isinstance(node, ast.Starred | ast.Subscript):
            yield from self._bound(target.at(node.value), stack, isinstance(node, ast.Subscript))
        elif isinstance(node, ast.Attribute) and node.attr not in ("grad", "data"):
            uses = attributes_named(node.attr, dict.fromkeys([target.file, *self._files]))
            self.attributes.add(node.attr)
            self.is_lost |= in_place and not _are_own(uses)
            yield from ((use, stack if use.scope is target.scope else ()) for use in uses if is_read(use))
        elif isinstance(node, ast.Name):
            found = variables.accesses(target)
            is_named = all(isinstance(use.node, ast.Name) for use in found)  # false if `locals()` may read it
            is_shared = in_place and (is_parameter(target) or not _are_own(target.at(a.node) for a in found))
            self.is_lost |= is_shared or not is_named or not variables.is_local(target)
            for access in found if in_place else _until_rebound(target.file, node):
                if access.reads:
                    yield target.at(access.node), () if access.is_deferred else stack
        elif not isinstance(node, ast.Attribute):
            self.is_lost = True


def is_parameter(variable: Site) -> bool:
    scope, name = variable.scope, getattr(variable.node, "id", "")
    return isinstance(scope, FunctionNode) and any(
        isinstance(node, ast.arg) and node.arg == name for node in ast.iter_child_nodes(scope.args)
    )


def is_receiver(variable: Site) -> bool:
    """Whether the variable is `self`, the first parameter of a method."""
    scope = variable.scope
    if not isinstance(scope, FunctionNode) or not isinstance(variable.file.parents[scope], ast.ClassDef):
        return False
    return [first.arg for first in scope.args.args[:1]] == [getattr(variable.node, "id", "")]


def _are_own(uses: Iterable[Site]) -> bool:
    """Whether the variable only ever gets new objects, so that a change to one shows under no other name."""
    stores = [use for use in uses if isinstance(getattr(use.node, "ctx", None), ast.Store)]
    values = [assigned_value(statement_of(use)) for use in stores if not _is_augmented(use)]
    return bool(values) and all(value is not None and _is_new(value) for value in values)


def _is_augmented(target: Site) -> bool:
    return isinstance(target.file.parents[target.node], ast.AugAssign)


def _is_new(value: Site) -> bool:
    node = value.node
    if isinstance(node, ast.Tuple | ast.List | ast.Dict):
        parts = node.values if isinstance(node, ast.Dict) else node.elts
        return all(_is_new(value.at(part)) for part in parts)
    if isinstance(node, ast.DictComp | ast.ListComp):
        return _is_new(value.at(node.value if isinstance(node, ast.DictComp) else node.elt))
    if isinstance(node, ast.Call):
        return is_plain_call(value)
    return isinstance(node, ast.Constant | ast.BinOp | ast.UnaryOp)


@once_per_file
def _until_rebound(file: SourceFile, store: ast.Name) -> list[variables.Access]:
    """The accesses that may see the value that `store` gets, on this pass of a loop or on the next."""
    target = Site(file, store)
    around = list(target.file.ancestors(target.node))
    if clause := next((node for node in around if isinstance(node, ast.comprehension)), None):
        name, whole = store.id, file.parents[clause]
        names = (node for node in ast.walk(whole) if isinstance(node, ast.Name) and node.id == name)
        return [variables.Access(node, isinstance(node.ctx, ast.Load), False) for node in names]
    accesses = variables.accesses(target)
    start = next((i for i, access in enumerate(accesses) if access.node is store), 0)
    found = [access for access in accesses if access.is_deferred]
    hidden: set[ast.AST] = set()  # statements in other blocks that come after a reassignment
    for access in accesses[start + 1 :]:
        if hidden and not hidden.isdisjoint(target.file.ancestors(access.node)):
            continue
        code = target.at(access.node)
        if not access.reads and code.node in assigned(code.statement):
            if _always_follows(code, target):
                return found
            if (block := siblings(statement_of(code))) and not shares_block(statement_of(code), around):
                hidden.update(block[block.index(code.statement) + 1 :])
        found.append(access)
    loops = {node for node in around if isinstance(node, ast.For | ast.While)}
    return found + [a for a in accesses[:start] if loops and not loops.isdisjoint(file.ancestors(a.node))]


def _always_follows(code: Site, earlier: Site) -> bool:
    """Whether `code` is in the same block as `earlier`, with no `break` or `continue` between them."""
    if (block := siblings(statement_of(earlier))) is not siblings(statement_of(code)):
        return False
    passed = block[block.index(earlier.statement) : block.index(code.statement)]
    return not any(isinstance(node, ast.Break | ast.Continue) for each in passed for node in ast.walk(each))
