"""Running loops in a bounded number of passes.

A short, cheap loop runs in full. Any other runs its first and last pass, and what the skipped
passes would have changed (counters, growing lists and shapes) becomes unknown. A very costly loop runs only
its first pass, or nested loops would double the work with each level.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gradsight.domain import shapes
from gradsight.domain.choices import options
from gradsight.domain.events import Backward, Step
from gradsight.domain.guards import FALSE, TRUE, Guard
from gradsight.domain.mode_events import PassesLeftOut
from gradsight.domain.symbols import next_serial
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import LoopPass
from gradsight.domain.values import MISSING, Const, Dict, Seq, Unknown, Value
from gradsight.interp import loop_lengths, one_shots, skipped_passes
from gradsight.interp.core import iteration
from gradsight.interp.skipped_passes import Changes
from gradsight.interp.state import Interpreter
from gradsight.syntax.files import Site

FULL_RUN_STEPS = 2_500  # a loop over like items that would cost more is sampled
FULL_TRAINING_PASSES = 4
MIDDLE_PASS_STEPS = 1_500
COSTLY_PASS_STEPS = 10_000  # after such a pass, a loop that does not train is not run again
COSTLY_EPOCH_STEPS = 60_000  # the same for an epoch loop, whose inner loop has shown what repeats
MAX_PASSES = 64
LONG_RUN_STEPS = 15_000


class _Loop:
    def __init__(self, run: Interpreter, site: Site) -> None:
        self.run, self.site = run, site
        self.outer = run.loop
        self.first_step, self.backward_calls = run.steps, run.backward_calls
        self.first_change = self.pass_change = self.undoubted_change = len(run.changes)
        self.changed: Changes = {}  # the changes in `run.changes` before index `undoubted_change`
        self.first_test = run.tests
        self.first_serial = next_serial()
        self.passes = self.passes_run = 0
        self.sampled = False
        self.skips_items = False  # it leaves out more than the items that are out of sight
        self.ran_last = False  # the pass for the very last item
        self.numbers: list[int] = []  # of its passes
        self.repeats = TRUE  # the runs that make its further passes

    @property
    def cost(self) -> int:
        return self.run.steps - self.first_step

    @property
    def trains(self) -> bool:
        return self.run.backward_calls > self.backward_calls

    @property
    def is_too_costly_to_repeat(self) -> bool:
        if not self.trains:
            return self.cost > COSTLY_PASS_STEPS
        if self.cost <= COSTLY_EPOCH_STEPS:
            return False
        # An inner loop that only accumulates has not shown what happens from one step to the next.
        last = [*self.run.entry.all(Backward), *self.run.entry.all(Step)][-1:]
        around = last[0].at.loop and last[0].at.loop.outer if last else None
        return around is not None and around.lies_in(self.site)

    def repeat_if(self, goes_on: Guard) -> None:
        """A loop is taken to go on for all runs, unless it trains and the options' defaults end it."""
        run, further = self.run, self.repeats & goes_on
        if not self.trains or run.logic.happens_by_default(further):
            return
        changed_already = set(run.logic.options_changed_on(run.pc))
        if names := [name for name in run.logic.options_changed_on(further) if name not in changed_already]:
            self.repeats = further
            run.may_assume(further, self.site, wording=f"`{names[0]}` is changed so that its loop repeats")

    def skip_the_rest(self) -> None:
        """End the loop before its last pass. The numbers stored so far are not final, so widen them."""
        self.sampled, self.skips_items, self.passes = True, True, self.passes + 1
        for change in self.run.changes[self.pass_change :]:
            if isinstance(change, tuple) and (numbers := _numbers(change[0].get(change[1], MISSING))):
                is_whole = all(type(number) is int for number in numbers)
                change[0][change[1]] = self.run.unknown("int" if is_whole else "float")

    def run_pass(self, guard: Guard, body: Callable[[], None]) -> None:
        run = self.run
        if self.sampled and self.passes:
            self.changed = self._doubt_carried() | self.changed
            self._widen(self.changed, is_last=False)
        self.pass_change = len(run.changes)
        self.passes += 1
        self.passes_run += 1
        before, inside, guard = run.pc, run.loop, guard & self.repeats
        run.pc &= guard
        run.loop = LoopPass(self.site, next_serial(), inside)
        self.numbers.append(run.loop.number)
        if run.pc:
            body()
        run.loop = inside
        run.pc |= before & ~guard

    def finish(self) -> None:
        if self.sampled:
            self._finish_sample()
        if self.outer is None:
            del self.run.changes[self.first_change :]

    def _finish_sample(self) -> None:
        run = self.run
        if self.trains and self.numbers:
            at = run.moment()._replace(site=self.site)
            run.emit(PassesLeftOut(at, self.numbers[-1], self.passes_run))
        changed = skipped_passes.changes_since(run, self.pass_change)
        if run.watched:
            since = self.first_serial if self.passes_run == 1 else None
            skipped_passes.note(run, self.site.node, changed, since)
            run.trace.sampling.passes.update(self.numbers)
            if self.skips_items and not self.trains:
                run.trace.sampling.skipping.add(self.site)
        if self.ran_last:
            skipped_passes.doubt_picked(run, self.site.node, self.first_serial)
        else:
            self._doubt_carried()
        self._widen(changed, is_last=True)

    def _doubt_carried(self) -> Changes:
        changed = skipped_passes.changes_since(self.run, self.undoubted_change)
        skipped_passes.doubt_carried(self.run, self.site.node, changed, self.first_serial)
        self.undoubted_change = len(self.run.changes)
        return changed

    def _widen(self, changed: Changes, is_last: bool) -> None:
        for change in changed.values():
            if isinstance(change, tuple):
                table, key, old = change
                if old is None or (new := table.get(key)) is None or new is old:
                    continue
                if type(old) is Tensor and type(new) is Tensor:
                    if is_last and shapes.rank(old.shape) == shapes.rank(new.shape) is not None:
                        new.shape = shapes.common(old.shape, new.shape)
                elif counter := self._counter(old, new):
                    table[key] = counter
            elif isinstance(change, Dict):
                change.is_open |= is_last and self.passes > 1
            elif change.made <= self.first_step and (change.gap is None or not is_last):
                change.open()

    def _counter(self, old: Value, new: Value) -> Unknown | None:
        starts = {part.symbol: part.offset for _, part in options(old) if isinstance(part, Unknown)}
        for _, part in options(new):
            if isinstance(part, Unknown) and starts.get(part.symbol, part.offset) != part.offset:
                return Unknown(self.run.unknown().symbol, part.kind, least=part.least, varying=next_serial())
        before, after = _numbers(old), _numbers(new)
        if not before or not after or before == after:
            return None
        counter = self.run.unknown("int" if all(type(number) is int for number in after) else "float")
        counter.varying = next_serial()
        counter.least = min(after) if min(after) >= min(before) else None
        return counter


def _numbers(value: Value) -> list[float]:
    numbers = []
    for _, part in options(value):
        if type(part) is not Const or type(part.value) not in (int, float):
            return []
        numbers.append(part.value)
    return numbers


def over(run: Interpreter, site: Site, source: Value, body: Callable[[Value], None]) -> Seq | None:
    """Run `body` for the items of `source`, and give those items unless they came from a generator."""
    loop = _Loop(run, site)
    source = iteration.own_iterator(run, source)
    if isinstance(source, iteration.Generator):
        source.drive(lambda item: loop.run_pass(TRUE, partial(body, item)))
        loop.finish()
        return None
    seq = iteration.elements(run, source)
    loop.first_step, loop.sampled = run.steps, seq.gap is not None
    loop.skips_items = seq.uniform
    if run.watched and isinstance(seq.length, Unknown) and seq.length.symbol.default == -seq.length.offset:
        run.trace.sampling.optional.add(site)
    todo = list(seq.items)
    while todo and run.pc:
        guard, item = todo.pop(0)
        if loop.trains and isinstance(size := seq.length, Unknown) and size.symbol.default == 1 - size.offset:
            loop.repeat_if(size.symbol.exceeds(1 - size.offset))
        if loop.sampled and loop.passes and seq.uniform:
            item = _varying(item, next_serial())
        lone_pass = run.lone_pass
        if seq.gap and len(seq.items) == 1:
            run.lone_pass = (loop.first_step, len(run.changes))
        try:
            loop.run_pass(guard, partial(body, item))
        finally:
            run.lone_pass = lone_pass
        if todo and loop.passes == 1 and (seq.uniform or seq.gap) and loop.is_too_costly_to_repeat:
            loop.skip_the_rest()
            break
        if len(todo) > 1 and _skips_ahead(loop, seq):
            # A pass that tests nothing is like every other.
            keeps_second = (
                loop.passes == 1
                and loop.trains
                and loop.cost < MIDDLE_PASS_STEPS
                and run.tests > loop.first_test
            )
            todo = [todo[0], todo[-1]] if keeps_second else todo[-1:]
            loop.sampled = loop.skips_items = True
    loop.ran_last = not todo and (seq.gap is None or seq.gap[1] < len(seq.items))
    loop.finish()
    one_shots.note_loop(run, site, source)
    if loop.trains:
        loop_lengths.note(run, loop.numbers, source, seq)
    return seq


def _skips_ahead(loop: _Loop, seq: Seq) -> bool:
    # A cheap body, such as one that freezes each parameter, may go on for longer.
    if (loop.passes >= MAX_PASSES and loop.cost > LONG_RUN_STEPS) or loop.run.steps > loop.run.allowance:
        return True
    if loop.trains and len(seq.items) > FULL_TRAINING_PASSES:
        return True
    return seq.uniform and (seq.gap is not None or loop.cost * len(seq.items) > FULL_RUN_STEPS * loop.passes)


def _varying(item: Value, number: int, depth: int = 0) -> Value:
    """Mark the counters in a sampled item, which stand for every pass that was skipped."""
    if isinstance(item, Const) and type(item.value) is int:
        return Const(item.value, number)
    if isinstance(item, Unknown) and item.kind == "int":
        return Unknown(item.symbol, "int", item.offset, item.least, number)
    if isinstance(item, Seq) and item.kind == "tuple" and item.gap is None and depth < 2:
        return Seq("tuple", [(guard, _varying(part, number, depth + 1)) for guard, part in item.items])
    return item


def repeat(run: Interpreter, site: Site, test: Callable[[], Guard], body: Callable[[], None]) -> None:
    """A while loop. Where its test is in doubt, the loop is taken to go on, and later to end."""
    loop = _Loop(run, site)
    loop.skips_items = True
    while run.pc and (holds := run.settle(test())) is not FALSE:
        if run.watched and not loop.passes and holds is not TRUE:
            run.trace.sampling.optional.add(site)
        if loop.passes and not loop.sampled:
            is_cheap = loop.cost < FULL_RUN_STEPS and loop.passes < MAX_PASSES // 4
            loop.sampled = holds is not TRUE or loop.trains or not is_cheap
        loop.repeat_if(holds)
        loop.run_pass(TRUE, body)
        if loop.passes == 1 and loop.is_too_costly_to_repeat:
            loop.skip_the_rest()
            break
        if loop.sampled and (loop.passes > 2 or not loop.trains or loop.cost > 2 * MIDDLE_PASS_STEPS):
            break
    loop.finish()
