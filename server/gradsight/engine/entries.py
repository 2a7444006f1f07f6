"""Where an analysis starts: the module, and then each function in it that the module never reached."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Container
from functools import cached_property, partial
from pathlib import Path

from gradsight.domain.events import Backward
from gradsight.domain.guards import FALSE, TRUE, Guard, Logic, TooComplex
from gradsight.domain.tape import Modes
from gradsight.domain.trace import Entry, Trace
from gradsight.domain.values import Class, Descriptor, Function, Instance
from gradsight.interp import stand_ins
from gradsight.interp.builtins import builtin_iteration  # noqa: F401  (importing it registers its functions)
from gradsight.interp.core import attributes, imports, postponed, statements
from gradsight.interp.library import Library, Suspects
from gradsight.interp.state import DefinedValue, Frame, Interpreter, Replaced
from gradsight.project.files import Project
from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.prose import words_of

MODULE_STEPS = 120_000
FUNCTION_STEPS = 40_000
OTHER_STEPS = 10_000  # for an entry that shows no sign of training
OTHER_FILE_STEPS = 25_000  # none of those runs once the file has used this many
TRAINING_FILE_STEPS = 200_000  # past this, each further entry gets only LATE_STEPS
LATE_STEPS = 1_000
SHALLOW_STEPS = 400  # while screening, where what the callees do hardly matters
SCREENING_STEPS = 2_500  # ... and where it does
OWN_STEPS = 3_000  # ... and beyond those, for the statements of calls that have begun
CHAIN_LENGTH = 32

_Def = ast.FunctionDef | ast.AsyncFunctionDef


def interpret(
    project: Project,
    library: Library,
    file: SourceFile,
    watched: frozenset[Path] = frozenset(),
    replaced: frozenset[Replaced] = frozenset(),
    screening: bool = False,
    focus: ast.stmt | None = None,
) -> Trace:
    """`screening` leaves out what shows no sign of a fault. `focus` leaves out all but one top statement."""
    run = Interpreter(project, library, file)
    run.watched, run.replaced = watched, replaced
    if screening and library.is_bystander(project, file.path):
        run.trace.entries.append(Entry())
        return run.trace
    module = imports.module_at(run, file.path)
    module.started, module.scope = True, imports.module_scope(file, "__main__")
    run.frame = Frame(module.scope, run.frame.trail)
    suspects = library.suspects(project, file) if screening else None
    wanted: Container[object] | None = set(ast.walk(focus)) if focus else suspects
    run.trace.is_screening = suspects is not None
    is_package = suspects is not None and file.path.name == "__init__.py"  # which nobody runs as a script
    steps = SHALLOW_STEPS if is_package else MODULE_STEPS
    if wanted is None:
        survivors = _start(run, Entry(), MODULE_STEPS, lambda: statements.exec_block(run, file.tree.body))
    else:
        survivors = _start(
            run,
            Entry(),
            steps,
            lambda: postponed.exec_module(run, file.tree.body, wanted),
        )
    _Leftovers(run, survivors or TRUE, wanted, suspects).run_all()
    run.logic.restart()
    return run.trace


def _start(run: Interpreter, entry: Entry, steps: int, action: Callable[[], object]) -> Guard:
    """Run `action` as an entry, and give the runs that come out of it."""
    frame = run.frame
    run.trace.entries.append(entry)
    run.logic.restart()
    run.entry, run.pc, run.context, run.alive, run.raised = entry, entry.guard, entry.guard, TRUE, FALSE
    run.modes, run.loop, run.changes, run.try_depth = Modes(), None, [], 0
    run.here = entry.function or run.here
    run.allowance = run.steps + steps
    run.last_step = run.allowance + max(steps // 2, OWN_STEPS * run.trace.is_screening)
    try:
        action()
    except (TooComplex, RecursionError):
        entry.finished = False
        entry.stopped_at = None if entry.function else _stop_worth_telling(run)
        run.pc = entry.guard
    run.frame = frame
    return run.pc


def _stop_worth_telling(run: Interpreter) -> Site | None:
    """Where a script ran out. Real ones do so in a last call to `main()`, or in code that uses no tensors."""
    file, stop = run.script, (*run.frame.callers, run.here)[0]
    if "torch" not in file.text:
        return None
    if not run.frame.callers:
        return stop
    later = (node for node in file.tree.body if node.lineno > stop.node.lineno)
    return stop if any(run.library.may_train(file.code_of(node)) for node in later) else None


class _Shares:
    """Hands out disjoint parts of some runs. In one long chain, each would cost as much as all before."""

    def __init__(self, logic: Logic, runs: Guard) -> None:
        self.logic, self.chain, self.spare, self.given = logic, runs, FALSE, 0

    def take(self) -> tuple[Guard, Guard]:
        """The next part, and the variable that marks it."""
        if self.given and self.given % CHAIN_LENGTH == 0:
            spare, block = self.spare or self.chain, self.logic.variable()
            self.chain, self.spare = spare & block, spare & ~block
        self.given += 1
        mark = self.logic.variable()
        part, self.chain = self.chain & mark, self.chain & ~mark
        return part, mark


class _Leftovers:
    """Runs what nothing called. Each call has runs of its own, so none sees what another changed."""

    def __init__(
        self, run: Interpreter, start: Guard, wanted: Container[object] | None, suspects: Suspects | None
    ) -> None:
        self.run = run
        self.file = run.script
        self.shares = _Shares(run.logic, start)
        self.wanted, self.suspects = wanted, suspects

    @cached_property
    def _words(self) -> set[str]:
        return set(words_of(re.sub(r"(?:def|class) \w+", "", "\n".join(self.file.code_lines))))

    def _is_mentioned(self, name: str) -> bool:
        return name in self._words

    def _is_chosen(self, node: ast.AST) -> bool:
        if isinstance(node, _Def) and not node.col_offset:
            if self.run.library.only_delegates(self.file.code_of(node), node):
                return False
        return self.wanted is None or node in self.wanted

    def run_all(self) -> None:
        done: set[ast.AST] = set()
        while todo := [item for item in self.run.definitions.items() if item[0] not in done]:
            done.update(node for node, _ in todo)
            todo = [item for item in todo if not self._is_method(item[0]) and self._is_chosen(item[0])]
            # Callers first, so that callees get real arguments.
            if len(todo) > 1:
                todo.sort(key=lambda item: self._is_mentioned(getattr(item[0], "name", "")))
            for node, definition in todo:
                if isinstance(definition.raw, Class) and isinstance(node, ast.ClassDef):
                    self._run_class(node, definition.raw, definition)
                elif isinstance(definition.raw, Function) and isinstance(node, _Def):
                    self._run_function(node, definition.raw, definition)

    def _is_method(self, node: ast.AST) -> bool:
        return isinstance(node, _Def) and isinstance(self.file.outline.parents[node], ast.ClassDef)

    def _steps(self, code: Site, is_wanted: bool = False) -> int:
        if self.suspects is not None and code.file is self.file and not self.suspects.needs_depth(code.node):
            return SHALLOW_STEPS
        if self.run.library.may_train(code.file.code_of(code.node)):
            return FUNCTION_STEPS if self.run.steps < TRAINING_FILE_STEPS else LATE_STEPS
        if self.run.at_defaults and is_wanted:
            return SCREENING_STEPS
        if is_wanted:
            return OTHER_STEPS if self.run.steps < TRAINING_FILE_STEPS // 2 else LATE_STEPS
        return max(0, min(OTHER_STEPS, OTHER_FILE_STEPS - self.run.steps))

    def _own_runs(self, definition: DefinedValue) -> Guard:
        part, mark = self.shares.take()
        self.run.trace.stand_in_runs |= mark
        # What is defined inside another stand-in call lives on that call's runs.
        return part & definition.guard or definition.guard & mark

    def _entry(self, node: _Def | ast.ClassDef, guard: Guard) -> Entry:
        around = [node, *self.file.outline.around(node)]
        top = [outer for outer in around if isinstance(outer, _Def | ast.ClassDef)][-1]
        return Entry(Site(self.file, node), top.name, guard)

    def _run_function(self, node: _Def, function: Function, definition: DefinedValue) -> None:
        run = self.run
        # Called only at the defaults, a training function has not shown what its flags do.
        is_retried = run.trace.is_at_defaults and run.library.touches_gradients(self.file.code_of(node))
        if node in run.trace.calls and not (is_retried and node.args.args and not node.col_offset):
            return

        run.at_defaults = False

        def call() -> None:
            run.library.run_entry(
                run, definition.decorated, stand_ins.arguments(run, function, 0), None, node.name
            )

        _start(run, self._entry(node, self._own_runs(definition)), self._steps(Site(self.file, node)), call)

    def _run_class(self, node: ast.ClassDef, cls: Class, definition: DefinedValue) -> None:
        run = self.run
        methods = [m for m in self._methods(node, cls) if m.owner is not cls or self._is_chosen(m.node)]
        if not any(self._needs_run(cls, method) for method in methods):
            return
        made: list[Instance] = []
        run.at_defaults = self.suspects is not None and not self.suspects.needs_options(node)
        steps = self._steps(Site(self.file, node), any(self._is_wanted(cls, method) for method in methods))
        entry = self._entry(node, self._own_runs(definition))
        unused = _start(run, entry, steps, lambda: made.append(stand_ins.instance(run, cls)))
        if not made or not unused:
            return
        shares = _Shares(run.logic, unused)
        for method in sorted(
            methods, key=lambda m: (not self._is_wanted(cls, m), self._is_mentioned(m.name))
        ):
            if self._needs_run(cls, method) and method.name != "__init__":
                site = Site(method.scope.file, method.node)
                steps = self._steps(site, self._is_wanted(cls, method))
                call = Entry(site, entry.top_name, shares.take()[0])
                call.complete = entry.complete  # the constructor may have left a hook that clears or steps
                _start(run, call, steps, partial(self._call, method, made[0]))

    def _methods(self, node: ast.ClassDef, cls: Class) -> list[Function]:
        """Its own, and the inherited ones that train, which only a subclass gives a model to train."""
        own = (self.run.definitions[part].raw for part in node.body if part in self.run.definitions)
        inherited = (
            method
            for base in cls.ancestors
            for method in base.attributes.values()
            if isinstance(method, Function) and cls.find(method.name) is method
            if not self.run.project.is_installed(method.scope.file.path)
            if self.run.library.touches_gradients(method.scope.file.code_of(method.node))
        )
        return [method for method in (*own, *inherited) if isinstance(method, Function)]

    def _is_wanted(self, cls: Class, method: Function) -> bool:
        return self.run.library.is_differentiated(cls, method.name)

    def _needs_run(self, cls: Class, method: Function) -> bool:
        calls = self.run.trace.calls.get(method.node, set())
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
