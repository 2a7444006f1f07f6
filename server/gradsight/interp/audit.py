"""In the trial of a fix: what must hold wherever the fix gives a new tensor in the place of an old one.

Whatever is not shown becomes a doubt, which makes the fix unsafe and goes into its title.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from gradsight.domain.blind_spots import Obstacle
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.events import NotTaken
from gradsight.domain.guards import UNSURE
from gradsight.domain.replacements import About, Allocation, Doubt, Holder, Replaced
from gradsight.domain.tensors import Storage, Tensor
from gradsight.domain.values import MISSING, Const, External, Function, Unknown, Value, is_number
from gradsight.interp.escape_analysis import EscapeAnalysis, allocations_of
from gradsight.syntax.files import FunctionNode, Site, own_nodes
from gradsight.syntax.liveness import Liveness
from gradsight.syntax.navigation import name_start, statement_of
from gradsight.syntax.variables import variable_name

if TYPE_CHECKING:
    from gradsight.interp.state import Frame, Interpreter

_OWN_SCOPES = ast.comprehension | ast.ClassDef


class Audit:
    def __init__(self, run: Interpreter, replaced: frozenset[Replaced]) -> None:
        self._run = run
        self.escapes = EscapeAnalysis(run)
        self.searched: set[str] = set()  # libraries of which an unknown member was fetched, as by `getattr`
        self._replaced = {(each.path, each.start): each for each in replaced}
        self._lines = {each.start.line for each in replaced}
        self._unreached = set(replaced)
        self._written: set[Allocation] = set()
        self._at_the_end: list[Callable[[], None]] = []
        self._lent: dict[Storage, tuple[Site, int]] = {}  # where first, and at which version
        self._doubts: dict[tuple[Replaced, About], str] = {}
        self._livenesses: dict[tuple[ast.AST, str], Liveness] = {}  # by scope and name

    def replaced_at(self, site: Site, is_switch: bool = False) -> Replaced | None:
        node = site.node
        if not isinstance(node, ast.Call | ast.BinOp):
            return None
        is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not is_switch
        named = site.at(node.func) if isinstance(node, ast.Call) and is_method else None
        if (named.node.end_lineno if named else node.lineno) not in self._lines:
            return None
        found = self._replaced.get((site.file.path, name_start(named) if named else site.span.start))
        return found if found and (found.kind == "switch") == is_switch else None

    def doubt(self, replaced: Replaced, check: str, about: About = About.EFFECT) -> None:
        """Record a doubt. Only the first of each kind is kept, since it goes into the fix's title."""
        self._doubts.setdefault((replaced, about), check)

    def at_the_end(self, check: Callable[[], None]) -> None:
        self._at_the_end.append(check)

    def note_value(self, node: ast.expr, value: Value) -> None:
        site, operands = self._run.site(node), self.escapes.operands(node)
        call = site.file.parents.get(node) if isinstance(node, ast.Attribute) else None
        if isinstance(call, ast.Call) and (replaced := self.replaced_at(site.at(call))):
            self._require_tensor(replaced, site.at(call), operands[0])
        elif (replaced := self.replaced_at(site)) and operands and self._run.pc:
            if replaced.kind == "operand":
                self._note_copy(replaced, site, operands[0], value)
            else:
                self.note_write(replaced, site, operands[0])
                self._require_no_late_sharing(replaced, operands[0], value)
            # Check the tensor that later writes go to: the original of a copy, or else the new result.
            self._require_no_unseen_save(
                replaced, _tensors(operands[0] if replaced.kind == "operand" else value)
            )
        if isinstance(getattr(node, "func", None), ast.Name) and isinstance(value, Unknown):
            self.searched.update(each.dotted for each in operands[1:] if isinstance(each, External))
        self.escapes.note_value(node, value)

    def _require_no_late_sharing(self, replaced: Replaced, target: Value, result: Value) -> None:
        """Doubt a result that the last pass shares in a new place: the next pass would have written to it."""
        carried = (each for t in _tensors(target) if self._is_carried(t) for each in allocations_of(t))
        judged = [{*each.shared_in_loop, *(holder.variable for holder in each.holders)} for each in carried]
        made = [each for tensor in _tensors(result) for each in allocations_of(tensor)] if judged else []

        def check() -> None:
            for allocation in (each for each in made if each not in self._written):
                for site in allocation.shared_in_loop:
                    if not any(site in sites for sites in judged):
                        self.doubt(replaced, f"{_cited(site, replaced)}, which may keep the old tensor")

        self.at_the_end(check)

    def _is_carried(self, tensor: Tensor) -> bool:
        return self._run.loop is not None and tensor.storage.serial < self._run.loop.number

    def _require_tensor(self, replaced: Replaced, call: Site, receiver: Value) -> None:
        """Doubt a receiver that may not be a tensor. Check before the call, which would mark it as one."""
        is_argument = isinstance(call.file.parents[call.node], ast.Call | ast.keyword)
        if is_argument and self._run.entry.function is not None and getattr(receiver, "kind", None) == "":
            return  # an operation has saved it, and no caller in sight gives it anything else
        for _, option in options(receiver, self._run.pc):
            if isinstance(option, Unknown) and option.kind == "array":
                self._run.trace.type_mixups += 1
            elif not (tensor_behind(option) or _is_given(option) or getattr(option, "is_data", False)):
                # An operand that was saved is nearly surely a tensor, so raise only the milder doubt.
                about = About.CURE if is_argument and isinstance(option, Unknown) else About.EFFECT
                self.doubt(replaced, f"that {_receiver(call).quoted(30)} is always a tensor", about)

    def note_lent(self, tensors: Iterable[Tensor]) -> None:
        """Note that unknown code is given these tensors, and may save them for backward."""
        for tensor in tensors:
            self._lent.setdefault(tensor.storage, (self._run.here, len(tensor.storage.writes)))

    def _require_no_unseen_save(self, replaced: Replaced, tensors: Iterable[Tensor]) -> None:
        storages = [tensor.storage for tensor in tensors]

        def check() -> None:
            for storage in storages:
                if (lent := self._lent.get(storage)) and len(storage.writes) > lent[1]:
                    self.doubt(replaced, f"that {_cited(lent[0], replaced)} does not save it too", About.CURE)

        self.at_the_end(check)

    def note_skipped(self, function: Function) -> None:
        for replaced in self._replaced.values():
            if replaced.reached_by == function.name:
                self.doubt(replaced, f"{_cited(self._run.here, replaced)}, which was not followed")

    def _note_copy(self, replaced: Replaced, call: Site, source: Value, copy: Value) -> None:
        """Check that the operation only reads the copy, and that no other operand writes the source."""
        self._unreached.discard(replaced)
        user = next(node for node in call.file.ancestors(call.node) if isinstance(node, ast.expr | ast.stmt))
        beside, made = set(ast.walk(user)) - {user}, list(_tensors(copy))
        versions = [(tensor.storage, len(tensor.storage.writes)) for tensor in _tensors(source)]

        if self._run.entry.function is None and any(map(_has_unknown_history, _tensors(source))):
            self.doubt(replaced, f"that nothing else has saved {_receiver(call).quoted(30)}", About.CURE)
        may_be_number = not replaced.reached_by and not isinstance(user, ast.Call)
        may_be_number = may_be_number and source in self._run.frame.arguments[2:]  # past `self` and the input

        def check() -> None:
            if may_be_number and self._run.trace.all(NotTaken):
                self.doubt(replaced, f"that {_receiver(call).quoted(30)} is always a tensor")
            later = (write.at for storage, version in versions for write in storage.writes[version:])
            is_overtaken = any(site.node in beside for at in later for site in (at.site, *at.callers))
            is_kept = any(each.escaped_at or each.holders for t in made for each in allocations_of(t))
            if is_overtaken or is_kept or any(tensor.storage.writes for tensor in made):
                self.doubt(replaced, f"that {call.at(user).quoted(30)} only reads it")

        self.at_the_end(check)

    def note_write(self, replaced: Replaced, running: Site, target: Value) -> None:
        """Check that nothing but the result of `running` can still see the memory of `target`."""
        self._unreached.discard(replaced)
        for _, option in options(target, self._run.pc):
            if is_number(option) or isinstance(option, Const):
                continue  # it cannot be changed in place
            tensor = tensor_behind(option)
            if tensor is None or not allocations_of(tensor):
                if _is_given(option):
                    self.doubt(replaced, "the callers, whose tensor no longer changes", About.STAND_IN)
                else:
                    self.doubt(replaced, "what else has the tensor, which no longer changes")
                continue
            self._written.update(allocations_of(tensor))
            for allocation in allocations_of(tensor):
                if allocation.escaped_at is not None:
                    place = _cited(allocation.escaped_at, replaced)
                    self.doubt(replaced, f"{place}, which may keep the old tensor")
                for holder in allocation.holders:
                    self._check_holder(replaced, running, tensor, holder)
                for statement in allocation.returned_by:
                    returns = (n.value for n in own_nodes(statement.scope) if isinstance(n, ast.Return))
                    self._require_run(replaced, [statement.at(value) for value in returns if value])

    def _check_holder(self, replaced: Replaced, running: Site, tensor: Tensor, holder: Holder) -> None:
        variable, liveness = holder.variable, self._liveness(holder.variable)
        at = self._position_of(holder.frame, running)
        if _still_holds(holder) and not _are_apart(tensor, tensor_behind(holder.value)):
            if not _is_plain(holder):
                is_live = True
            elif at is None:
                is_live = liveness.is_captured or holder.function is None
            elif at.scope is not variable.scope:
                is_live = True
            else:
                is_exported = holder.function is None and variable.file is not self._run.script
                is_rebound = at is running and liveness.is_rebound_to(at)
                is_live = liveness.is_captured or (not is_rebound and (is_exported or liveness.outlives(at)))
            if is_live:
                self.doubt(replaced, f"{_cited(variable, replaced)}, which keeps the old tensor")
        if holder.is_parameter and at is not None and holder.function is not None:
            if replaced.reached_by != (name := holder.function.name):
                self.doubt(replaced, f"the callers of `{name}`, whose tensor no longer changes")
        # A line that no run entered may hand the tensor on, or give the variable another.
        last = at.node.lineno if at is not None and not self._is_carried(tensor) else None
        earlier = (node for node in liveness.mentions if last is None or node.lineno < last)
        self._require_run(replaced, list(map(variable.at, earlier)))

    def _liveness(self, variable: Site) -> Liveness:
        if (key := (variable.scope, variable_name(variable))) not in self._livenesses:
            self._livenesses[key] = Liveness(variable)
        return self._livenesses[key]

    def _position_of(self, wanted: object, running: Site) -> Site | None:
        """What a frame is evaluating. None if it has returned."""
        frame: Frame | None = self._run.frame
        while frame is not None:
            if frame is wanted:
                return running
            running, frame = frame.callers[-1] if frame.callers else running, frame.caller
        return None

    def _require_run(self, replaced: Replaced, code: list[Site]) -> None:
        def check() -> None:
            for site in code:
                if site.node not in self.escapes.evaluated:
                    place = _cited(statement_of(site), replaced)
                    self.doubt(replaced, f"{place}, which the analysis did not run")

        self.at_the_end(check)

    def finish(self) -> None:
        for replaced in sorted(self._replaced.values()):
            uses = _references(self._run, replaced.reached_by) if replaced.reached_by else []
            self._require_run(replaced, uses)
            for use in uses if replaced.kind != "switch" else ():
                if getattr(use.file.parents[use.node], "func", None) is not use.node:
                    self.doubt(replaced, f"what {_cited(statement_of(use), replaced)} passes to it")
        for check in self._at_the_end:
            check()
        trace = self._run.trace
        trace.doubts = [Doubt(replaced, check, about) for (replaced, about), check in self._doubts.items()]
        trace.unreached = self._unreached


def _references(run: Interpreter, name: str) -> list[Site]:
    """The uses of `name` in the script. Any other file that uses it is a root, and gets its own trial."""
    nodes = list(ast.walk(run.script.tree))
    names = {name, *(node.asname for node in nodes if isinstance(node, ast.alias) and node.name == name)}
    return [
        Site(run.script, node)
        for node in nodes
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)
        if (node.id if isinstance(node, ast.Name) else node.attr) in names
    ]


def _cited(site: Site, replaced: Replaced) -> str:
    """Quote a place by its code, since a fix may move its line."""
    return site.quoted(30) + ("" if site.file.path == replaced.path else f" in {site.file.path.name}")


def _receiver(call: Site) -> Site:
    assert isinstance(call.node, ast.Call) and isinstance(call.node.func, ast.Attribute)
    return call.at(call.node.func.value)


def _is_given(value: Value) -> bool:
    return isinstance(value, Unknown) and value.from_caller


def _tensors(value: Value) -> Iterator[Tensor]:
    return filter(None, (tensor_behind(option) for _, option in options(value)))


def _has_unknown_history(tensor: Tensor) -> bool:
    return not allocations_of(tensor) and UNSURE.rank in tensor.grad.ranks()


def _still_holds(holder: Holder) -> bool:
    held = options(holder.scope.names.get(variable_name(holder.variable), MISSING))
    return any(option is holder.value or _is_widened(option) for _, option in held)


def _is_widened(value: Value) -> bool:
    spot = value.blind_spot if isinstance(value, Unknown) else None
    return spot is not None and spot.obstacle is Obstacle.WIDENING


def _are_apart(one: Tensor, other: Tensor | None) -> bool:
    """Two of the views that one call of `chunk` or the like has made."""
    if other is None or one.piece is None or other.piece in (None, one.piece):
        return False
    return one.site == other.site and one.base is other.base


def _is_plain(holder: Holder) -> bool:
    """Whether it is a variable of the code that assigned it, and that code runs straight through."""
    variable, scope = holder.variable, holder.variable.scope
    around: Iterable[ast.AST] = variable.file.ancestors(variable.node)
    if isinstance(next(n for n in around if n is scope or isinstance(n, _OWN_SCOPES)), _OWN_SCOPES):
        return False
    is_generator = isinstance(scope, FunctionNode) and variable.file.yields(scope)
    return holder.is_local and not is_generator
