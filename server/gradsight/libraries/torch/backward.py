"""`backward`, `autograd.backward` and `autograd.grad`."""

from __future__ import annotations

from collections.abc import Hashable

from gradsight.domain import shapes
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.events import Backward, NonTensorBackward, Root
from gradsight.domain.gradient_events import GradientKept, UnreachedInput
from gradsight.domain.guards import ASSUMED, FALSE, KNOWN, TRUE, UNSURE, Guard, Origin
from gradsight.domain.symbols import next_serial
from gradsight.domain.tape import edges_to, run_backward
from gradsight.domain.tensors import Cut, Node, Snapshot, Tensor
from gradsight.domain.values import NO, NONE, Call, Seq, Unknown, Value, constant, is_none
from gradsight.interp.builtins import containers
from gradsight.interp.core import iteration, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import function, named_arguments
from gradsight.libraries.torch import lineages
from gradsight.libraries.torch.holdings import holdings
from gradsight.libraries.torch.operands import as_tensor, is_tensor, tensor_or_any
from gradsight.syntax.navigation import callee_name


def differentiate(
    run: Interpreter,
    kind: str,
    pairs: list[tuple[Tensor, Value | None]],
    arguments: dict[str, Value] | None = None,
    names: dict[Hashable, Value] | None = None,
) -> Backward:
    """Run a backward from tensors, each with its explicit gradient if it has one.

    A framework's loop gives `names` for what no variable on the stack may hold.
    """
    arguments = arguments or {}
    event = Backward(run.moment(), kind, [_root(tensor, gradient, arguments) for tensor, gradient in pairs])
    event.first_node = next_serial()
    retain = arguments.get("retain_graph")
    keeps = operators.truth(run, (arguments.get("create_graph") if is_none(retain) else retain) or NO)
    starts = [edge for tensor, _ in pairs for edge in edges_to(tensor, run.pc)]
    inputs = None if is_none(arguments.get("inputs")) else _inputs(run, arguments["inputs"])
    wanted = None if inputs is None else _wanted(inputs)
    run_backward(event, starts, FALSE if kind == "implied" else ~keeps, wanted)
    for tensor, _ in pairs:
        if kind != "implied" or (tensor.loss and shapes.is_single(tensor.shape)):
            _mark_terms(run, tensor)
    if run.watched and kind not in ("implied", "autograd.grad"):
        event.holdings = holdings(run, names or {})
        event.since_frozen = {leaf: ~leaf.grad for leaf in event.leaves if leaf.grad is not TRUE}
    run.backward_calls += 1
    if inputs and kind == "autograd.grad":
        run.trace.weights.derived_by.update(tensor for _, tensor in inputs)
    for _, tensor in inputs if inputs and kind != "autograd.grad" else ():
        run.emit(GradientKept(event.at, tensor))
    return run.emit(event)


def _root(tensor: Tensor, gradient: Value | None, arguments: dict[str, Value]) -> Root:
    seed = tensor_behind(gradient)
    shape = seed.proven if seed and "is_grads_batched" not in arguments else None
    scaling = seed.scaling if seed else tensor.scaling if is_none(gradient) else ""
    return Root(Snapshot.of(tensor), None if is_none(gradient) else gradient, shape, tensor.cut, scaling)


def presume_if_trained(run: Interpreter, loss: Tensor, exists: Guard, wording: str) -> None:
    """`loss` exists only where the variable `exists` holds. A backward on it lets a warning assume that."""
    run.memo["premise", loss] = exists, wording


def _mark_terms(run: Interpreter, root: Tensor) -> None:
    """Mark `root` and its terms as differentiated. That is how a hand-written loss is recognised."""
    todo = [root]
    while todo:
        tensor = todo.pop()
        if not tensor.is_differentiated and (tensor is root or tensor.loss):
            tensor.is_differentiated = True
            todo += tensor.terms
            if premise := run.memo.get(("premise", tensor)):
                exists, wording = premise
                run.logic.origins[exists.rank] = Origin.OPTION  # so that a warning may rest on it
                run.may_assume(exists, tensor.site, wording=wording)


def _inputs(run: Interpreter, inputs: Value) -> list[tuple[Guard, Tensor]]:
    held = (pair for there, item in _listed(run, inputs).items for pair in options(item, there))
    return [(guard, tensor) for guard, option in held if (tensor := tensor_behind(option))]


def _wanted(inputs: list[tuple[Guard, Tensor]]) -> dict[Node, Guard]:
    wanted: dict[Node, Guard] = {}
    for guard, tensor in inputs:
        for flows, node in edges_to(tensor, guard):
            wanted[node] = wanted.get(node, FALSE) | flows
    return wanted


def _listed(run: Interpreter, value: Value) -> Seq:
    if is_tensor(value) or isinstance(value, Unknown) or is_none(value):
        return containers.new_list(run, [value])
    return iteration.elements(run, value)


def tensor_backward(run: Interpreter, tensor: Tensor, call: Call) -> Value:
    arguments = named_arguments(call, "gradient retain_graph create_graph inputs")
    if call.more_args or call.more_kwargs:
        arguments = {"gradient": run.unknown(), "retain_graph": run.unknown(), **arguments}
    differentiate(run, "backward", [(tensor, arguments.get("gradient"))], arguments)
    return NONE


def wrapped_backward(run: Interpreter, loss: Value, call: Call) -> Value:
    """`accelerator.backward(loss)` and its kin. The call has the loss as its first argument."""
    arguments = named_arguments(call, "loss gradient retain_graph create_graph")

    def start(option: Value) -> Value:
        if (tensor := as_tensor(run, option)) is not None:
            differentiate(run, "wrapper", [(tensor, arguments.get("gradient"))], arguments)
        else:
            run.entry.complete = False  # the backward that was meant is missing from the trace
        return NONE

    return run.each(loss, start)


def _from_lists(
    run: Interpreter, kind: str, outputs: Value, seeds: Value | None, arguments: dict[str, Value]
) -> None:
    roots = _listed(run, outputs).values
    gradients = [] if seeds is None or is_none(seeds) else _listed(run, seeds).values
    if gradients and len(gradients) != len(roots):
        gradients = [run.unknown() for _ in roots]

    def start(values: list[Value]) -> Value:
        tensors = [tensor_or_any(run, value) for value in values[: len(roots)]]
        given: list[Value | None] = [*values[len(roots) :]] or [None] * len(roots)
        differentiate(run, kind, list(zip(tensors, given, strict=True)), arguments)
        return NONE

    run.spread([*roots, *gradients], start)


@function("torch.autograd.backward")
def _backward(run: Interpreter, call: Call) -> Value:
    arguments = named_arguments(call, "tensors grad_tensors retain_graph create_graph grad_variables inputs")
    seeds = arguments.get("grad_tensors") or arguments.get("grad_variables")
    if "tensors" in arguments and not call.more_kwargs:
        _from_lists(run, "autograd.backward", arguments["tensors"], seeds, arguments)
    else:
        run.entry.complete = False  # this backward is missing from the trace
    return NONE


@function("torch.autograd.grad")
def _grad(run: Interpreter, call: Call) -> Value:
    arguments = named_arguments(
        call, "outputs inputs grad_outputs retain_graph create_graph only_inputs allow_unused"
    )
    if "outputs" not in arguments or "inputs" not in arguments or call.more_kwargs:
        return run.unknown_here()
    first_event = len(run.entry.events)
    _from_lists(run, "autograd.grad", arguments["outputs"], arguments.get("grad_outputs"), arguments)
    creates = run.settle(operators.truth(run, arguments.get("create_graph") or NO))
    events = [event for event in run.entry.events[first_event:] if isinstance(event, Backward)]
    if events and is_none(arguments.get("grad_outputs")) and all(map(_only_adds_or_picks, events)):
        creates = FALSE
    outputs = [tensor_or_any(run, value) for value in _listed(run, arguments["outputs"]).values]
    inputs = _listed(run, arguments["inputs"])
    may_be_unused = (arguments.get(name, NO) for name in ("allow_unused", "materialize_grads"))
    if not (run.try_depth or call.more_args or any(constant(flag, True) for flag in may_be_unused)):
        _note_unreached(run, events, inputs)
    results = containers.copy_of(run, inputs, "tuple")
    if isinstance(arguments["inputs"], Unknown) and not is_tensor(arguments["inputs"]):
        results.open()
    for index, (guard, value) in enumerate(inputs.items):
        source = tensor_behind(value)
        is_plain = source is not None and "is_grads_batched" not in arguments
        result = Tensor(source.shape if source and is_plain else shapes.ANY, run.here, born=run.pc)
        if creates:
            # A gradient's graph reuses some of the forward graph. Which part is not modelled.
            edges = [edge for output in outputs for edge in edges_to(output, creates & UNSURE)]
            result.grad, result.node = creates & (ASSUMED | UNSURE), Node(run.here, edges)
        elif any(output.grad & ~UNSURE for output in outputs):
            result.cut = Cut(
                "create_graph" if all(e.is_curved for e in events) else "autograd.grad", run.here
            )
        results.items[index] = (guard, lineages.note(run, result, "autograd.grad", *outputs))
    return results


_ADDING_OR_PICKING = ("sum", "mean", "min", "max", "amin", "amax", "median", "topk")


def _only_adds_or_picks(event: Backward) -> bool:
    """Whether the graph only sums or selects. Then the derivative is a constant, and has no graph."""
    inner = [node for node in event.reached if node.leaf is None]
    is_in_sight = all(runs & KNOWN for runs in event.reached.values())
    is_plain = all(node.edges and callee_name(node.site.node) in _ADDING_OR_PICKING for node in inner)
    return is_in_sight and bool(inner) and is_plain


def _note_unreached(run: Interpreter, events: list[Backward], inputs: Seq) -> None:
    for event in events:
        for index, (there, item) in enumerate(inputs.items):
            for guard, option in options(item, there & event.at.guard):
                if (tensor := tensor_behind(option)) and tensor.node not in event.reached:
                    run.emit(
                        UnreachedInput(event.at._replace(guard=guard), event, Snapshot.of(tensor), index)
                    )


def on_non_tensor(run: Interpreter, receiver: Value, type_name: str) -> Value:
    run.emit(NonTensorBackward(run.moment(), receiver, type_name))
    if run.context.implies(run.pc):
        run.entry.complete = False  # the analysis goes on, without the backward that was meant
    else:
        run.fail()  # only some runs have a non-tensor, as with an empty sum, so end just those
    return NONE
