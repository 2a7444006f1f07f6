"""A tensor cannot be converted to a Python number, a bool or a NumPy array as written.

`.item()`, `float()`, `if`, `"%.4f" % loss` and `ReduceLROnPlateau.step` need one element. A format such as
`:.4f` needs a 0-dim tensor, so it fails on the shape `(1,)` too. `loss[0]` fails on a reduced loss, which has
been 0-dim since PyTorch 0.4. `.numpy()` needs a tensor that does not require grad. So does numpy itself, as
in `np.mean(losses)`. Several reads of one loss are one finding.

| Read | PyTorch raises |
|---|---|
| `.item()` | "a Tensor with … elements cannot be converted to Scalar" |
| `float()`, `int()`, `%`, a scheduler | "only one element tensors can be converted to Python scalars" |
| `if` | "Boolean value of Tensor with more than one value is ambiguous" |
| `f"{loss:.4f}"`, `.format()`, `format()` | "unsupported format string passed to Tensor.__format__" |
| An index, `range()` | "only integer tensors of a single element can be converted to an index" |
| `[0]` | "invalid index of a 0-dim tensor" |
| `len()` or `for` on a scalar | "len() of a 0-d tensor", "iteration over a 0-d tensor" |
| `.numpy()` | "Can't call numpy() on Tensor that requires grad" |

Wrong:

```python
loss = F.cross_entropy(model(x), y, reduction="none")
print(loss.item())
```

Right:

```python
loss = F.cross_entropy(model(x), y, reduction="none")
print(loss.mean().item())
```

Fixes: reduce first, `.item()` for `[0]`, or `.detach()` before `.numpy()`. Only the last can be safe: where
the array is only printed or logged, where a backward has already freed its graph, or where no training
follows.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from gradsight.diagnostics import losses
from gradsight.diagnostics.backwards import real_backwards
from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Fix, Role
from gradsight.diagnostics.losses import ManyValues
from gradsight.diagnostics.phrases import named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import shapes
from gradsight.domain.events import Append, Backward, Escape, Read, Step
from gradsight.domain.guards import ASSUMED, FALSE, KNOWN, TRUE, UNSURE, Guard
from gradsight.domain.sums import signed_terms
from gradsight.domain.symbols import Symbol
from gradsight.domain.tape import any_of, reach
from gradsight.domain.tensors import Node, Snapshot
from gradsight.domain.trace import Entry, Trace
from gradsight.fixes import outputs, reads, reductions, rewrites
from gradsight.rules import non_scalar_backward
from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import (
    argument,
    assigned_value,
    callee_name,
    statement_of,
)

_ERRORS = {
    "item": "a Tensor with … elements cannot be converted to Scalar",
    **dict.fromkeys(
        ("float", "int", "percent", "closure"), "only one element tensors can be converted to Python scalars"
    ),
    "bool": "Boolean value of Tensor with more than one value is ambiguous",
    "format": "unsupported format string passed to Tensor.__format__",
    "index": "invalid index of a 0-dim tensor",
    "numpy": "Can't call numpy() on Tensor that requires grad",
}


@dataclass(frozen=True)
class InvalidRead(Fault):
    how: str  # a key of `_ERRORS`
    subject: Site | None  # the code for the tensor
    values: ManyValues | None = None  # if the fault is that there are many
    is_float: bool | None = None  # None where that is unknown
    converted: Site | None = None  # if a numpy function reads the tensor: where the tensor is made
    appended: Site | None = None  # in that case, the expression that is appended to a list
    reduced: tuple[Site, ...] = ()  # the code that lacks a reduction, in this read and in `others`
    others: tuple[Site, ...] = ()  # further reads that fail for the same cause
    needs_no_gradient: bool = False  # it is shown that nothing is trained through the array


class _Training:
    """What the backward calls of one entry show about the values that it reads."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry

    @cached_property
    def backwards(self) -> list[Backward]:
        return real_backwards(self._entry)

    @cached_property
    def _differentiated(self) -> set[Site]:
        return {site for event in self.backwards for site in _operations(event.reached)}

    def covers(self, value: Snapshot) -> bool:
        """Whether a backward goes through the value or its code, which shows that it requires grad."""
        if value.tensor.is_torch_loss and value.node:
            return not self._differentiated.isdisjoint(_operations(reach([(TRUE, value.node)])))
        nodes = {term.tensor.node for term in signed_terms(value.tensor) if not term.is_detached}
        return any(
            event.reached.get(node, FALSE) & ~UNSURE for event in self.backwards for node in nodes if node
        )


def _operations(reached: dict[Node, Guard]) -> set[Site]:
    return {node.site for node, runs in reached.items() if node.edges and runs & ~UNSURE}


def _failing_runs(event: Read, training: _Training) -> Guard:
    value = event.value
    if event.in_try:
        return FALSE
    if event.how == "index":
        return event.at.guard
    if event.how == "numpy":
        runs = event.at.guard & value.grad
        # A caller that is out of sight may have switched grad mode off.
        if not runs & ~UNSURE or not (event.at.entry.function is None or training.backwards):
            return FALSE
        return runs if value.grad & KNOWN or training.covers(value) else FALSE
    if event.how == "format" and value.shape and shapes.is_single(value.shape):
        return event.at.guard
    # Code that reads a prediction is often called with a batch of one.
    is_many = losses.is_per_gpu(value.shape) or any(
        shapes.is_surely_many(dim) or (isinstance(dim, Symbol) and dim.is_batch_size) for dim in value.shape
    )
    if value.tensor.is_torch_loss or (is_many and not _may_be_one_sample(event)):
        return losses.many_elements(value.shape, event.at.guard)
    return FALSE


def _may_be_one_sample(read: Read) -> bool:
    """Whether the value may be one sample, like `labels[i]`, which the analysis takes for a tuple's item."""
    subject = reads.subject(read)
    if subject is None or read.value.grad & ~UNSURE or shapes.rank(read.value.shape) is not None:
        return False
    sources: list[ast.AST] = [subject.node]
    for name in (node for node in ast.walk(subject.node) if isinstance(node, ast.Name)):
        targets = (access.node for access in variables.accesses(subject.at(name)) if not access.reads)
        sources += [
            value.node for node in targets if (value := assigned_value(statement_of(subject.at(node))))
        ]
    return any(
        isinstance(node, ast.Subscript) and not isinstance(getattr(node.slice, "value", None), str)
        for source in sources
        for node in ast.walk(source)
    )


def detect(trace: Trace) -> Iterator[InvalidRead]:
    tally = Tally[Read](trace)
    for entry in trace.entries:
        training = _Training(entry)
        for event in entry.all(Read):
            tally.add(event.at, _failing_runs(event, training), event)
    many: list[tuple[Read, Verdict]] = []
    at_backward = cache(_causes_at_backward)
    for event, verdict in tally.verdicts():
        if event.how in ("index", "numpy"):
            yield InvalidRead(
                event.at.site,
                verdict,
                event.how,
                reads.subject(event),
                converted=event.value.tensor.site if event.by_numpy else None,
                appended=_appended(event),
                needs_no_gradient=event.how == "numpy" and _needs_no_gradient(trace, event.at.site),
            )
        elif shapes.is_single(event.value.shape):
            yield InvalidRead(
                event.at.site, verdict, event.how, reads.subject(event), ManyValues.of(event.value)
            )
        # If a backward fails for the same cause, that is the finding, and its fixes cover this read.
        elif at_backward(event.at.entry).isdisjoint(losses.causes(event.value.tensor)):
            many.append((event, losses.with_batch(verdict, event.value)))
    many.sort(key=lambda found: not found[1].is_certain)
    causes = {read: _causes_to_share(read) for read, _ in many}
    sharing: dict[object, list[int]] = {}
    for number, (read, _) in enumerate(many):
        for cause in causes[read]:
            sharing.setdefault(cause, []).append(number)
    done: set[int] = set()
    for number, (first, verdict) in enumerate(many):
        if number not in done:
            group = {number}.union(*(sharing[cause] for cause in causes[first])) - done
            done |= group
            yield _of_many([many[each][0] for each in sorted(group)], verdict)


def _causes_to_share(read: Read) -> list[object]:
    """Reads with one of these in common get one finding. Each file gets its own."""
    causes = losses.causes(read.value.tensor) if reads.to_reduce(read) else ()
    return [(read.at.entry, read.at.site.file, cause) for cause in causes]


def _of_many(group: list[Read], verdict: Verdict) -> InvalidRead:
    first = group[0]
    numbers = first.value.tensor
    if numbers.dtype == "bool":
        numbers = next(iter(losses.linear_parts(numbers)), numbers)
    return InvalidRead(
        first.at.site,
        verdict,
        first.how,
        reads.subject(first),
        ManyValues.of(first.value),
        is_float=False if numbers.dtype in ("int", "bool") else True if numbers.loss else None,
        reduced=tuple(dict.fromkeys(filter(None, map(reads.to_reduce, group)))),
        others=tuple(read.at.site for read in group[1:]),
    )


def _needs_no_gradient(trace: Trace, site: Site) -> bool:
    """Whether `.detach()` is surely harmless here. It is not if the array goes back into a loss."""
    passes = (read for read in trace.all(Read) if read.at.site == site and read.value.grad)
    return outputs.is_only_shown(site) or all(map(_is_after_training, passes))


def _is_after_training(read: Read) -> bool:
    entry, node = read.at.entry, read.value.node
    past = entry.events[: entry.events.index(read)]
    earlier, last = set(past), next((e for e in reversed(past) if isinstance(e, Backward | Step)), None)
    # Between two backward calls of one step, a prediction may yet be meant for the second.
    is_done = isinstance(last, Step) or shapes.is_single(read.value.shape)
    if node is not None and not read.value.tensor.is_leaf and is_done:
        freed = (runs for each in reach([(TRUE, node)]) for runs, by in each.freed_by if by in earlier)
        if (read.at.guard & ASSUMED).implies(any_of(freed)):
            return True
    is_whole_run = entry.function is None and entry.complete and entry.finished and not read.at.callers
    return is_whole_run and earlier.issuperset([*entry.all(Backward), *entry.all(Escape)])


def _appended(read: Read) -> Site | None:
    held = (read.value.tensor, *read.value.tensor.terms) if read.by_numpy else ()
    sites = (event.at.site for event in read.at.entry.all(Append) if event.value.tensor in held)
    return next((argument(site, 0) for site in sites if callee_name(site.node) == "append"), None)


def _causes_at_backward(entry: Entry) -> set[Site]:
    """What gives many values to the losses on which a backward fails."""
    return {
        cause
        for event in entry.all(Backward)
        for index, root in enumerate(event.roots)
        if non_scalar_backward.failing_runs(event, index)
        for cause in losses.causes(root.value.tensor)
    }


def render(fault: InvalidRead) -> Wording:
    name, values, error = named(fault.subject, "this tensor"), fault.values, _ERRORS[fault.how]
    if fault.converted is not None:
        problem = f"{name} is or holds a tensor that requires grad, which numpy cannot convert."
        return Wording(problem, [Link(fault.converted, "the tensor is made here")], error)
    if values is None:
        problem = "requires grad" if fault.how == "numpy" else "is a scalar, and has no element to index"
        return Wording(f"{name} {problem}.", raises=error)
    if shapes.is_single(values.shape):
        problem = f"{name} has shape {shapes.render(values.shape)}, and a format needs a tensor with no axes."
        return Wording(problem, [Link(values.made_at, "the axis comes from here")], error)
    return Wording(
        f"{name} has {values.description}, shape {shapes.render(values.shape)}, not one.",
        [*values.origin, *(Link(site, "this read fails too", Role.USE) for site in fault.others)],
        error.replace("…", str(shapes.count(values.shape) or "N")),
    )


def fixes(fault: InvalidRead) -> Iterator[Fix | None]:
    if (subject := fault.subject) is None:
        return
    if fault.how == "index":
        yield reads.item_for_index(fault.site, subject)
    elif fault.converted is not None:
        if fault.appended is not None:
            yield rewrites.appending("Keep the value only: `.detach()`", fault.appended, ".detach()")
        yield from reads.detached_for_numpy(subject)
    elif fault.how == "numpy":
        doubt = "" if fault.needs_no_gradient else " (check that nothing is to be trained through the array)"
        yield rewrites.appending(f"Add `.detach()`{doubt}", subject, ".detach()", fault.needs_no_gradient)
    elif fault.values is not None and shapes.is_single(fault.values.shape):
        yield rewrites.appending("Read it with `.item()`", subject, ".item()")
    elif fault.values is not None:
        # `if loss > 1` means the loss's mean. For any other tensor, offer only `.any()` and `.all()`.
        if fault.how != "bool" or (fault.reduced and fault.is_float and not _tests_finite(subject)):
            # Integers have no mean.
            ways = reductions.ways(prefers_sum=not fault.is_float or fault.values.reduction == "sum")
            for how in ways[:1] if fault.is_float is False else ways:
                yield Fix(f"Reduce with `.{how}()` first", _each(fault.reduced or [subject], how))
        for how in ("any", "all") if fault.how == "bool" else ():
            edits = (*_each([subject], how), *_each(fault.reduced[1:], "mean"))
            yield Fix(f"Test `.{how}()` of them", edits)


def _tests_finite(test: Site) -> bool:
    return callee_name(test.node) in ("isnan", "isinf", "isfinite")


def _each(codes: Sequence[Site], method: str) -> rewrites.Edits:
    return tuple(edit for code in codes for edit in rewrites.suffixed(code, f".{method}()"))


RULE = Rule(
    name="invalid-scalar-read",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(
        *dict.fromkeys(_ERRORS.values()),
        "only integer tensors of a single element can be converted to an index",
        "len() of a 0-d tensor",
        "iteration over a 0-d tensor",
    ),
)
