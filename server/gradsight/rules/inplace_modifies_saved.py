"""A tensor that autograd saved for backward is overwritten first.

PyTorch raises "one of the variables needed for gradient computation has been modified by an inplace
operation", at the backward, far from the write. ReLU, sigmoid and softmax save their result, and most other
operations their input. `+=`, slice assignment, `op_()`, `inplace=True`, `out=` and `optimizer.step()` all
write, also through a view, an alias or `.detach()`.

Wrong:

```python
out = torch.relu(model(x))
out += 1
out.sum().backward()
```

Right:

```python
out = torch.relu(model(x))
out = out + 1
out.sum().backward()
```

Fixes: the out-of-place form, dropping `inplace=True`, or `.clone()` where it really helps. None is offered
if other code relies on the write. An early `optimizer.step()` is moved behind the other backward, which is
then limited to its own parameters.

A module's `forward` is checked on its own too, on the assumption that its result is differentiated.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.certainty import Tally, Verdict, happens_by_default
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain.events import Backward, Overwritten, Step, Write
from gradsight.domain.guards import FALSE
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Saved
from gradsight.domain.trace import Trace
from gradsight.fixes import out_of_place, rewrites

NAME = "inplace-modifies-saved"
MAX_SAVERS = 3
ERROR = "one of the variables needed for gradient computation has been modified by an inplace operation"


def check(trace: Trace) -> Iterator[Finding]:
    at_write, at_backward = (Tally[tuple[Backward, Overwritten] | None](trace) for _ in range(2))
    for event in trace.all(Backward):
        for clash in event.overwritten:
            # Backward runs the newest node first, so it would stop at a newer one that was freed.
            freed = any_of(other.guard for other in event.refreed if other.node.order > clash.node.order)
            fault, at = clash.guard & ~freed, clash.write.at
            if not event.is_implied:
                at_write.add(at, fault, (event, clash))
                at_backward.add(at, fault, (event, clash), event.at.context)
            elif happens_by_default(trace, fault):
                # Any other setting may be the one for inference.
                at_backward.add(at, fault, (event, clash), at.context & event.at.context)
    for write in trace.all(Write):
        if (write.at.site, write.at.entry) in at_write.sites:
            at_write.add(write.at, FALSE, None)
    for tally in (at_write, at_backward):
        for found, verdict in tally.verdicts():
            if found is not None:
                yield _finding(
                    trace, *found, verdict if tally is at_write else verdict._replace(is_certain=False)
                )


def _finding(trace: Trace, event: Backward, clash: Overwritten, verdict: Verdict) -> Finding:
    write = clash.write
    damaged = (other.saved for other in event.overwritten if other.write.at.site == write.at.site)
    savers = {saved.site: saved for saved in sorted(damaged, key=lambda saved: saved.site.span)}
    # A save in the writing statement itself is the less surprising one.
    saved = clash.saved
    if saved.site.statement is write.at.site.statement:
        saved = next((s for s in savers.values() if s.site.statement is not saved.site.statement), saved)
    site = out_of_place.write_site(trace, write)
    saver = f"{saved.site.quoted(40)} ({saved.site.place(site)})"
    if saved.site in trace.container_calls:
        saver = f"the {saved.operation.rstrip('_')} in {saver}"
    if write.operation == "step":
        problem = f"changes weights that {saver} saved for a backward that comes later"
    else:
        problem = (
            f"overwrites {'the result' if saved.is_result else 'an input'} that {saver} saved for backward"
        )
    if event.is_implied:
        verdict = verdict.given("the result is differentiated")
    finding = Finding(
        NAME, verdict.severity, f"{site.quoted(40)} {problem}. {verdict.raises(ERROR)}", site.span
    )
    for other in [saved, *list(savers.values())[: 0 if write.operation == "step" else MAX_SAVERS]]:
        finding.link(
            other.site, f"{other.operation} saves its {'result' if other.is_result else 'input'} here"
        )
    finding.link(write.switch, "this asks for the write").link(
        write.at.site if write.switch else None, "it runs here"
    )
    finding.link(
        next(
            (
                call
                for call in reversed(write.at.callers)
                if call not in event.at.callers and isinstance(call.node, ast.Call)
            ),
            None,
        ),
        "called from here",
    )
    finding.link(None if event.is_implied else event.at.site, "backward needs it here")
    if write.operation == "step":
        return finding.propose(_later_step(event, write))
    return finding.propose(*out_of_place.fixes(trace, write), *_save_a_copy(saved, write))


def _save_a_copy(saved: Saved, write: Write) -> Iterator[Fix]:
    """Let the operation save a tensor of its own. Every write keeps its effect."""
    saver, node, writer = saved.site, saved.site.node, write.at.site.statement
    reads = out_of_place.copied_reads(write)
    operands: list[ast.expr] = []
    if any(other.at.site == saver for other in write.at.entry.all(Write)):
        return  # it writes too, and a copy would cut that off from its aliases
    if saved.is_result:
        operands = [node] if isinstance(node, ast.expr) else []
    elif isinstance(node, ast.BinOp):
        operands = [node.left, node.right]
    elif isinstance(node, ast.Subscript):
        operands = list(getattr(node.slice, "elts", [node.slice]))
    elif isinstance(node, ast.Call):
        operands = list(node.args)
        if isinstance(node.func, ast.Attribute) and node.func.attr == saved.operation.rstrip("_"):
            operands.append(node.func.value)
    for operand in operands[:4]:
        if not isinstance(operand, ast.Constant | ast.Slice | ast.Starred):
            site = saver.at(operand)
            twins = [saver.at(other) for other in operands if saver.at(other).text == site.text]
            title = f"Copy {site.quoted(30)} with `.clone()`"
            edits = tuple(edit for twin in twins for edit in rewrites.suffixed(twin, ".clone()"))
            for more in dict.fromkeys([(), reads if saver.statement is not writer else ()]):
                yield Fix(title, edits + more, True, group=out_of_place.GROUP)


def _later_step(event: Backward, write: Write) -> Fix | None:
    """Moving the step alone would add this backward's gradients to it."""
    step, backward = rewrites.statement_of(write.at.site), rewrites.statement_of(event.at.site)
    events = event.at.entry.events
    following = next((e for e in events[events.index(event) :] if isinstance(e, Step)), None)
    owner = rewrites.receiver(following.at.site) if following else None
    if (
        following is None
        or owner is None
        or following.at.site == write.at.site
        or event.function != "backward"
    ):
        return None
    block = rewrites.siblings(step)
    if (
        not (backward.node in block and following.at.site.statement in block)
        or step.node.lineno > backward.node.lineno
    ):
        return None
    if rewrites.argument(following.at.site, 0) is not None:
        return None  # a gradient scaler's step
    key = rewrites.quote(step.file, "params")
    limit = rewrites.add_argument(
        event.at.site, f"inputs=[p for g in {owner.text}.param_groups for p in g[{key}]]"
    )
    move = rewrites.move_after(step, backward)
    title = f"Move {step.quoted(30)} behind the backward, and limit that to the parameters of `{owner.text}`"
    return Fix(title, move + limit) if move and limit else None
