"""What else a program does with a loss of many values, which decides where it may be reduced."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Set
from functools import cached_property
from typing import NamedTuple

from gradsight.diagnostics import losses
from gradsight.domain import shapes
from gradsight.domain.events import Backward, Bind, LossCall, Read
from gradsight.domain.tensors import MAX_MENTIONS, Mention, Tensor
from gradsight.domain.trace import Trace
from gradsight.fixes import outputs
from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import assigned, callee_name

_COPIES = frozenset("detach data clone cpu cuda to float double half contiguous".split())
# These give the same answer for the mean as for the elements.
_INDIFFERENT = frozenset("requires_grad grad_fn device dtype isnan isinf isfinite".split())
_LINEAR = (ast.Add, ast.Sub, ast.Mult, ast.Div)
_CARRIERS = (ast.UnaryOp, ast.IfExp, ast.NamedExpr, ast.Tuple, ast.List, ast.Dict, ast.keyword)


class _Use(NamedTuple):
    code: Site  # an expression whose value is the tensor
    callers: tuple[Site, ...]


class _Known(NamedTuple):
    """What the trace shows about the code that a tensor may pass."""

    ends: Set[ast.AST]  # reads and backward calls that need a single number
    followed: Set[ast.AST]  # calls that the trace went into, so the uses inside are known
    copies: Set[ast.AST]  # calls that return the tensor or a copy of it
    fields: set[str]  # attributes from which it is read again


class Uses:
    """The uses of unreduced losses in one trace. All entries count, since they share the edited code."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    @cached_property
    def binds(self) -> list[Bind]:
        """The assignments of tensors that may have more than one element."""
        return [
            bind
            for bind in self._trace.all(Bind)
            if bind.holder is not None and not shapes.is_single(bind.value.shape)
        ]

    @cached_property
    def reads(self) -> list[Read]:
        """The reads that need one number and get many."""
        return [
            read
            for read in self._trace.all(Read)
            if read.how not in ("index", "numpy") and shapes.has_many(read.value.shape)
        ]

    def reads_like(self, tensor: Tensor) -> list[Read]:
        """The `reads` that get many values for the same cause as `tensor`, such as one `reduction="none"`."""
        numbers = {n for cause in losses.causes(tensor) for n in self._reads_by_cause.get(cause, ())}
        return [self.reads[n] for n in sorted(numbers)]

    @cached_property
    def _reads_by_cause(self) -> dict[Site, list[int]]:
        found: dict[Site, list[int]] = {}
        for number, read in enumerate(self.reads):
            for cause in losses.causes(read.value.tensor):
                found.setdefault(cause, []).append(number)
        return found

    @cached_property
    def _wanted_as_one(self) -> dict[Tensor, list[Site]]:
        found: dict[Tensor, list[Site]] = {}
        for read in self.reads:
            found.setdefault(read.value.tensor, []).append(read.at.site)
        for event in self._trace.all(Backward):
            for root in () if event.is_implied else event.roots:
                if root.gradient is None and not shapes.is_single(root.value.shape):
                    found.setdefault(root.value.tensor, []).append(event.at.site)
        return found

    @cached_property
    def _fields_wanted_as_one(self) -> set[str]:
        holders = (bind.at.site.node for bind in self.binds if bind.value.tensor in self._wanted_as_one)
        return {target.attr for target in holders if isinstance(target, ast.Attribute)}

    @cached_property
    def _products(self) -> dict[Tensor, list[Tensor]]:
        """For each tensor, the tensors computed from it that are assigned, read or differentiated."""
        found: dict[Tensor, list[Tensor]] = {}
        for tensor in dict.fromkeys([*(bind.value.tensor for bind in self.binds), *self._wanted_as_one]):
            for source in losses.sources(tensor):
                found.setdefault(source, []).append(tensor)
        return found

    def may_reduce(self, site: Site) -> set[Tensor]:
        """The tensors made at `site`, if no code needs their elements. Otherwise an empty set."""
        family = {tensor for tensor in self._products if tensor.site == site}
        return set() if self.need_elements(family, self._in_each_call(site)) else family

    @cached_property
    def _callers(self) -> dict[ast.AST, set[tuple[Site, ...]]]:
        """The call stacks under which each function ran, as far as its events show them."""
        found: dict[ast.AST, set[tuple[Site, ...]]] = {}
        for event in (*self._trace.all(LossCall), *self._trace.all(Backward), *self.binds):
            found.setdefault(event.at.site.scope, set()).add(event.at.callers)
        return found

    def _in_each_call(self, code: Site) -> list[_Use]:
        return [_Use(code, callers) for callers in self._callers.get(code.scope, [()])]

    def may_change(self, chosen_at: Site) -> bool:
        """Whether the torch losses whose reduction is chosen there may all return their mean."""
        return not self.need_elements(self._losses.get(chosen_at, set()), self._calls.get(chosen_at, []))

    @cached_property
    def _losses(self) -> dict[Site | None, set[Tensor]]:
        """The loss tensors, grouped by the place that chooses their reduction."""
        found: dict[Site | None, set[Tensor]] = {}
        for tensor in self._products:
            if losses.is_fresh(tensor) and tensor.loss:
                found.setdefault(tensor.loss.chosen_at, set()).add(tensor)
        return found

    @cached_property
    def _calls(self) -> dict[Site | None, list[_Use]]:
        found: dict[Site | None, list[_Use]] = {}
        for event in self._trace.all(LossCall):
            found.setdefault(event.setting or event.chosen_at, []).append(
                _Use(event.at.site, event.at.callers)
            )
        return found

    def is_logged(self, family: Collection[Tensor]) -> bool:
        """Whether the code reads these tensors as one number, even in places that the trace did not reach."""
        return any(
            outputs.wants_number(node)
            for tensor in self._between(family)
            for mention in mentions_of(tensor)
            for node in mention.site.file.ancestors(mention.site.node)
            if not _is_reduced(mention.site)
        )

    def _derived(self, family: Collection[Tensor]) -> set[Tensor]:
        return {product for tensor in family for product in self._products.get(tensor, ())}

    def _between(self, family: Collection[Tensor]) -> set[Tensor]:
        steps = {source for tensor in self._derived(family) for source in losses.sources(tensor)}
        return {step for step in steps if not losses.sources(step).isdisjoint(family)}

    def need_elements(
        self, family: Collection[Tensor], unnamed: Iterable[_Use] = (), after: Site | None = None
    ) -> bool:
        """Whether any code would behave differently if it got the mean of these tensors instead.

        What happens inside the calls of the statement `after` does not count.
        """
        derived, between = self._derived(family), self._between(family)
        if not all(losses.keeps_mean(tensor, family) for tensor in derived):
            return True
        if any(len(tensor.storage.mentions) >= MAX_MENTIONS for tensor in between):
            return True
        named = {
            use
            for tensor in between
            for each in mentions_of(tensor)
            for use in ([_Use(each.site, each.callers)] if each.callers else self._in_each_call(each.site))
        }
        ends = {site.node for tensor in derived for site in self._wanted_as_one.get(tensor, ())}
        followed = {caller.node for use in named for caller in use.callers}
        copies = {tensor.site.node for tensor in between if tensor.terms and not tensor.derivation}
        fields = {use.code.node.attr for use in named if isinstance(use.code.node, ast.Attribute)}
        fields |= self._fields_wanted_as_one
        return any(
            _needs_elements(use, _Known(ends, followed, copies, fields))
            for use in (*named, *unnamed)
            if not (after and any(caller.statement is after.node for caller in use.callers))
        )


def _is_reduced(mention: Site) -> bool:
    parent = mention.file.parents[mention.node]
    return isinstance(parent, ast.Attribute) and parent.attr not in _COPIES


def mentions_of(tensor: Tensor) -> list[Mention]:
    """Where the tensor is used: from the trace for a loss, and else from the reads of its variable."""
    if tensor.loss or tensor.storage.mentions:
        return [mention for mention in tensor.storage.mentions if mention.tensor is tensor]
    targets = assigned(tensor.site.file.parents.get(tensor.site.node, tensor.site.node))
    if len(targets) != 1 or not isinstance(targets[0], ast.Name):
        return []
    accesses = variables.accesses(tensor.site.at(targets[0]))
    start = next((index for index, access in enumerate(accesses) if access.node is targets[0]), 0)
    found = []
    for access in accesses[start + 1 :]:
        if not access.reads:
            break
        found.append(Mention(tensor, tensor.site.at(access.node), ()))
    return found


def code_within(site: Site, tensors: Iterable[Tensor]) -> Site | None:
    """The expression within `site` for the first of `tensors` that is there. None if it is there twice."""
    inside = set(ast.walk(site.node))
    for tensor in tensors:
        if found := {mention.site for mention in mentions_of(tensor) if mention.site.node in inside}:
            return found.pop() if len(found) == 1 else None
        if tensor.site.node in inside and isinstance(tensor.site.node, ast.expr):
            return tensor.site
    return None


def _needs_elements(use: _Use, known: _Known, is_weighted: bool = False) -> bool:
    """Whether this use needs the elements. The value is followed until it is consumed or assigned."""
    parents = use.code.file.parents
    node: ast.AST = use.code.node
    while node not in known.ends:
        parent = parents[node]
        if isinstance(parent, ast.Attribute):
            call = parents[parent] if getattr(parents[parent], "func", None) is parent else parent
            if parent.attr == "mean":
                return is_weighted or bool(getattr(call, "args", True) or getattr(call, "keywords", True))
            if parent.attr not in _COPIES and call not in known.ends:
                return parent.attr not in _INDIFFERENT
            node = call
        elif parent in known.ends or parent in known.followed or outputs.shows(parent, node):
            return False
        elif isinstance(parent, ast.BinOp) and isinstance(parent.op, _LINEAR):
            is_weighted |= not isinstance(parent.right, ast.Constant) and not (
                isinstance(parent.left, ast.Constant) and not isinstance(parent.op, ast.Div)
            )
            node = parent
        elif isinstance(parent, _CARRIERS) or (isinstance(parent, ast.Call) and parent in known.copies):
            node = parent
        elif isinstance(parent, ast.Call):
            is_mean = callee_name(parent) == "mean" and len(parent.args) == 1 and not parent.keywords
            return is_weighted if is_mean else callee_name(parent) not in _INDIFFERENT
        elif isinstance(parent, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
            return not all(_is_followed(target, known.fields) for target in targets)
        elif isinstance(parent, ast.Return | ast.Lambda) and use.callers:
            *outer, caller = use.callers
            if not isinstance(caller.node, ast.expr):
                return True  # the caller is out of sight
            # The items of a returned tuple, list or dict are checked where they are used.
            is_packed = isinstance(node, ast.Tuple | ast.List | ast.Dict)
            return not is_packed and _needs_elements(_Use(caller, tuple(outer)), known, is_weighted)
        else:
            return not isinstance(parent, ast.Expr)
    return False


def _is_followed(target: ast.expr, fields: set[str]) -> bool:
    """Whether the target's reads are tracked. An attribute with no read in sight may be for other code."""
    if isinstance(target, ast.Subscript):
        return isinstance(target.slice, ast.Constant) and isinstance(target.slice.value, str)
    return not isinstance(target, ast.Attribute) or target.attr in fields
