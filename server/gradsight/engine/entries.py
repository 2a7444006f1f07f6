"""Where an analysis starts: the module, and then each function in it that the module never reached."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from gradsight.domain.events import Backward
from gradsight.domain.guards import FALSE, TRUE, Guard, Logic, TooComplex
from gradsight.domain.replacements import Replaced
from gradsight.domain.tape import Modes
from gradsight.domain.trace import LIKELIEST, Entry, Reason, Setup, Trace
from gradsight.domain.values import Class, Descriptor, Function, Instance
from gradsight.index.effects import Effect
from gradsight.interp import stand_ins
from gradsight.interp.audit import Audit
from gradsight.interp.budget import BUDGET, Budget
from gradsight.interp.builtins import builtin_iteration  # noqa: F401  (importing it registers its functions)
from gradsight.interp.core import attributes, imports, not_taken, statements
from gradsight.interp.library import Library
from gradsight.interp.state import DefinedValue, Frame, Interpreter, TryAgain
from gradsight.libraries.configs import named_classes
from gradsight.project.files import Project
from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.outline import Declaration

_Def = ast.FunctionDef | ast.AsyncFunctionDef


def interpret(
    project: Project,
    library: Library,
    file: SourceFile,
    watched: frozenset[Path] = frozenset(),
    replaced: frozenset[Replaced] = frozenset(),
    budget: Budget = BUDGET,
    setup: Setup = LIKELIEST,
) -> Trace:
    """An entry that does not fit into half of its share is tried again coarsely, with all of it."""
    first = Interpreter(project, library, file, budget)
    trace = _attempt(first, watched, replaced, setup)
    told = [cutoff for cutoff in trace.cutoffs if cutoff.is_told]
    if not told:
        return trace
    coarse, steps = frozenset(cutoff.entry.start for cutoff in told), trace.steps
    retried_from = [cutoff.site for cutoff in told]
    trace.dissolve()
    varied = frozenset(first.needed_options)
    del first, trace, told  # they take much memory
    again = _attempt(Interpreter(project, library, file, budget, coarse, varied), watched, replaced, setup)
    if varied and (any(cutoff.is_told for cutoff in again.cutoffs) or not _trains(again, coarse)):
        # The options that lead to the cut-off may lead only there, and not to the training. Or they choose
        # among trainers, which a coarse attempt does not tell apart.
        plain = _attempt(Interpreter(project, library, file, budget, coarse), watched, replaced, setup)
        again, dropped = (plain, again) if _trains(plain, coarse) else (again, plain)
        steps += dropped.steps
        dropped.dissolve()
    again.steps, again.retried_from = again.steps + steps, retried_from
    return again


def _trains(trace: Trace, starts: frozenset[ast.AST | None]) -> bool:
    """Whether one of the entries with these starts reaches a backward."""
    return any(event.at.entry.start in starts and not event.is_implied for event in trace.all(Backward))


def _attempt(
    run: Interpreter, watched: frozenset[Path], replaced: frozenset[Replaced], setup: Setup
) -> Trace:
    run.trace.setup, run.watched = setup, watched
    run.audit = Audit(run, replaced) if replaced else None
    _run_entries(run)
    if run.audit is not None:
        run.audit.finish()
    # Closures in the trace keep the interpreter alive, and these two would keep nearly all that it made.
    run.symbols.children.clear()
    run.memo.clear()
    return run.trace


def _run_entries(run: Interpreter) -> None:
    file = run.script
    statements_of_file = [Site(file, node) for node in file.tree.body]
    if run.budget.skips_inert_code and not run.call_graph.may(Effect.ANY, statements_of_file):
        run.trace.entries.append(Entry())
        run.trace.inert.update(file.tree.body)
        return
    module = imports.module_at(run, file.path)
    module.started, module.scope = True, imports.module_scope(file, "__main__")
    run.frame = Frame(module.scope, run.frame.trail)
    entry = Entry(may_differentiate=run.call_graph.may(Effect.BACKWARD, statements_of_file))
    survivors = _start(run, entry, run.budget.entry, lambda: statements.exec_block(run, file.tree.body))
    if run.coarse_entries or not any(cutoff.is_told for cutoff in run.trace.cutoffs):
        _Uncalled(run, survivors or TRUE).run_all()
    run.logic.restart()
    run.trace.steps = run.steps


def _start(run: Interpreter, entry: Entry, steps: int, action: Callable[[], object]) -> Guard:
    """Run `action` as an entry, and give the runs that come out of it."""
    frame = run.frame
    run.trace.entries.append(entry)
    run.logic.start_entry()
    run.guard_nodes = 0
    run.entry, run.pc, run.context, run.alive, run.raised = entry, entry.guard, entry.guard, TRUE, FALSE
    run.modes, run.loop, run.changes, run.try_depth, run.abandoned_calls = Modes(), None, [], 0, 0
    run.here = entry.function or run.here
    # If the script needed a coarse attempt, its functions get only a coarse attempt too.
    run.is_coarse = entry.start in run.coarse_entries or (
        None in run.coarse_entries and entry.may_differentiate
    )
    run.has_second_attempt = entry.may_differentiate and not run.coarse_entries
    run.share(max(0, min(steps // 2 if run.has_second_attempt else steps, run.budget.file - run.steps)))
    try:
        action()
    except (TooComplex, RecursionError) as error:
        is_out_of_steps = run.steps > run.last_step or isinstance(error, RecursionError)
        run.cut_off(Reason.STEPS if is_out_of_steps else Reason.CONDITIONS, ends_entry=True)
        entry.finished, run.pc = False, entry.guard
    except TryAgain:
        entry.finished, run.pc = False, entry.guard
    run.frame = frame
    not_taken.look_up_effects(run, entry)
    return run.pc


def _disjoint_parts(logic: Logic, runs: Guard, count: int) -> list[Guard]:
    """Split `runs` into at least `count` parts. Halving keeps each part's guard short."""
    parts = [runs]
    while len(parts) < count:
        variable = logic.variable()
        parts = [part & side for part in parts for side in (variable, ~variable)]
    return parts


class _Uncalled:
    """Runs what nothing called. Each call has runs of its own, so none sees what another changed."""

    def __init__(self, run: Interpreter, start: Guard) -> None:
        self.run = run
        self.file = run.script
        run.trace.stand_in_runs = run.logic.variable()
        # Every definition gets its own runs, even if it is not run, so that none depends on the others.
        top = [node for node in run.definitions if not self._is_method(node)]
        parts = _disjoint_parts(run.logic, start & run.trace.stand_in_runs, len(top))
        self._parts = dict(zip(top, parts, strict=False))
        self._starved: set[Entry] = set()

    @cached_property
    def _used_names(self) -> set[str]:
        everything = [self.run.call_graph.facts(node) for node in self.file.tree.body]
        roots = {dotted.partition(".")[0] for facts in everything for dotted in facts.references}
        return roots.union(*(facts.attributes for facts in everything))

    def run_all(self) -> None:
        done: set[ast.AST] = set()
        while todo := [item for item in self.run.definitions.items() if item[0] not in done]:
            done.update(node for node, _ in todo)
            # Callers first, so that callees get real arguments.
            todo.sort(key=lambda item: getattr(item[0], "name", "") in self._used_names)
            for node, definition in todo:
                if not isinstance(node, Declaration) or self._is_method(node):
                    continue
                if isinstance(node, ast.ClassDef):
                    if isinstance(definition.raw, Class) and not self._is_inert(node):
                        self._run_class(node, definition.raw, definition)
                elif isinstance(definition.raw, Function):
                    self._run_function(node, definition.raw, definition)

    def _is_method(self, node: ast.AST) -> bool:
        return isinstance(node, _Def) and isinstance(self.file.outline.parents[node], ast.ClassDef)

    def _is_top_level(self, node: ast.AST) -> bool:
        return self.file.outline.parents[node] is self.file.tree

    def _is_inert(self, node: Declaration) -> bool:
        """Whether it can be skipped. Never a nested definition: the index does not know local variables."""
        if self.run.budget.skips_inert_code and self._is_top_level(node):
            if not self._may(Effect.ANY, Site(self.file, node)):
                self.run.trace.inert.add(node)
        return node in self.run.trace.inert

    def _may(self, wanted: Effect, code: Site, cls: Class | None = None) -> bool:
        return self.run.call_graph.may(wanted, [code], cls.sites if cls else ())

    def _steps(self, code: Site, cls: Class | None = None, is_differentiated: bool = False) -> int:
        run = self.run
        own = run.call_graph.own_effects(code)
        if is_differentiated or Effect.LOSS in own or self._may(Effect.BACKWARD, code, cls):
            return run.budget.entry
        return run.budget.minor_entry if cls or own else run.budget.delegating_entry

    def _calls(self, node: ast.AST) -> list[tuple[Entry, bool]]:
        """The calls that analysed a function, except in entries that ran out of a small budget."""
        return [call for call in self.run.trace.calls.get(node, ()) if call[0] not in self._starved]

    def _start(self, entry: Entry, steps: int, action: Callable[[], object]) -> Guard:
        cutoffs = len(self.run.trace.cutoffs)
        survivors = _start(self.run, entry, steps, action)
        if steps < self.run.budget.entry and len(self.run.trace.cutoffs) > cutoffs:
            self._starved.add(entry)
        return survivors

    def _own_runs(self, node: ast.AST, definition: DefinedValue) -> Guard:
        if own := self._parts.get(node, FALSE) & definition.guard:
            return own
        # It is defined inside another stand-in call, or on runs that do not get to the end of the module.
        mark = self.run.logic.variable()
        self.run.trace.stand_in_runs |= mark
        return definition.guard & mark

    def _run_function(self, node: _Def, function: Function, definition: DefinedValue) -> None:
        run, site = self.run, Site(self.file, node)
        if self._calls(node):
            # Called only at the defaults, a training function has not shown what its flags do.
            has_flags = (
                run.trace.entries[0] in run.trace.at_defaults and node.args.args and self._is_top_level(node)
            )
            if not (has_flags and self._may(Effect.GRADIENTS, site)):
                return
        elif self._is_inert(node):
            return

        def call() -> None:
            arguments = stand_ins.arguments(run, function, 0)
            run.library.run_entry(run, definition.decorated, arguments, None, node.name)

        entry = Entry(site, node.name, self._own_runs(node, definition))
        entry.may_differentiate = self._may(Effect.BACKWARD, site)
        self._start(entry, self._steps(site), call)

    def _run_class(self, node: ast.ClassDef, cls: Class, definition: DefinedValue) -> None:
        run, site = self.run, Site(self.file, node)
        methods = self._methods(node, cls)
        if not any(self._needs_run(cls, method) for method in methods):
            return
        made: list[Instance] = []
        entry = Entry(site, node.name, self._own_runs(node, definition))
        entry.may_differentiate = any(
            self._may(Effect.BACKWARD, method.definition, cls) for method in methods
        )
        is_major = entry.may_differentiate or any(self._is_wanted(cls, method) for method in methods)
        steps = self._steps(site, cls, is_major)
        unused = self._start(entry, steps, lambda: made.append(self._instance(cls, is_major)))
        if not made or not unused:
            return
        methods.sort(key=lambda method: (not self._is_wanted(cls, method), method.name in self._used_names))
        for method, part in zip(methods, _disjoint_parts(run.logic, unused, len(methods)), strict=False):
            if self._needs_run(cls, method) and method.name != "__init__":
                call = Entry(method.definition, entry.top_name, part)
                call.complete = entry.complete  # the constructor may have left a hook that clears or steps
                call.may_differentiate = self._may(Effect.BACKWARD, method.definition, cls)
                steps = self._steps(method.definition, cls, self._is_wanted(cls, method))
                self._start(call, steps, partial(self._call, method, made[0]))

    def _instance(self, cls: Class, is_major: bool) -> Instance:
        given = named_classes.constructor_call(self.run, cls) if is_major else None
        return stand_ins.instance(self.run, cls, given=given)

    def _methods(self, node: ast.ClassDef, cls: Class) -> list[Function]:
        """The class's own methods, and inherited ones that train: only the subclass may supply the model."""
        own = (self.run.definitions[part].raw for part in node.body if part in self.run.definitions)
        inherited = (
            method
            for base in cls.ancestors
            for method in base.attributes.values()
            if isinstance(method, Function) and cls.find(method.name) is method
            if not self.run.project.is_installed(method.scope.file.path)
            if self._may(Effect.GRADIENTS, method.definition, cls)
        )
        return [method for method in (*own, *inherited) if isinstance(method, Function)]

    def _is_wanted(self, cls: Class, method: Function) -> bool:
        return self.run.library.is_differentiated(cls, method.name)

    def _needs_run(self, cls: Class, method: Function) -> bool:
        calls = self._calls(method.node)
        if method.owner is not cls:
            return not any(entry.function is None or entry.top_name == cls.name for entry, _ in calls)
        if not calls or not self._is_wanted(cls, method):
            return not calls
        # A smoke test that never calls backward has not shown how it trains.
        return not any(
            not grad_mode or entry.infers or any(not event.is_implied for event in entry.all(Backward))
            for entry, grad_mode in calls
        )

    def _call(self, method: Function, owner: Instance) -> None:
        run = self.run
        decorated = run.definitions[method.node].decorated if method.node in run.definitions else method
        kind = decorated.kind if isinstance(decorated, Descriptor) else ""
        bound = attributes.bind(run, decorated, owner)
        if "property" not in kind:
            arguments = stand_ins.arguments(run, method, 0 if kind == "staticmethod" else 1)
            run.library.run_entry(run, bound, arguments, owner, method.name)
