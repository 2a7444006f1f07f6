"""Calling a summarised module: stage by stage where its summary has a chain, and otherwise as one node."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from gradsight.domain import shapes
from gradsight.domain.guards import ASSUMED, FALSE, TRUE, UNSURE, Guard
from gradsight.domain.shapes import Shape
from gradsight.domain.tape import any_of, edges_to, save
from gradsight.domain.tensors import Node, Tensor
from gradsight.domain.values import Call, Const, Instance, Value, is_none
from gradsight.interp.core import attributes, calls, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries import hugging_face
from gradsight.libraries.escapes import Reachable
from gradsight.libraries.installed import building
from gradsight.libraries.installed.building import SUMMARISED, Change
from gradsight.libraries.installed.outputs import UNKNOWN, Results, without_ranks, without_sizes
from gradsight.libraries.installed.summary import BATCH, REST, Link, ModuleSummary, Output
from gradsight.libraries.registry import field, method
from gradsight.libraries.torch import lineages, modules
from gradsight.libraries.torch.operands import as_tensor, tensor_or_any
from gradsight.libraries.torch.operations import cut_of

_LIKELY = ASSUMED | UNSURE
_HOOKS = ("register_forward_hook", "register_forward_pre_hook")
_SOME_TENSOR = Output(shape=(BATCH, REST))


@method(SUMMARISED, "forward")
def _forward(run: Interpreter, module: Instance, call: Call) -> Value:
    summary = building.summary_of(run, module)
    if summary is None:  # an argument of its constructor has voided the summary
        return calls.call_value(run, attributes.get_attribute(run, module, "_forward"), call)
    first = call.get(0, *summary.inputs[:1])
    if summary.chain and first and len(call.values) == 1 and not building.own_change(module, summary):
        for link in summary.chain:
            first = _follow(run, module, summary, link, first)
        return first
    if summary.chain:
        return whole(run, module, summary, call, _SOME_TENSOR, Change.PART)
    trained, change = summary.output or UNKNOWN, building.whole_change(run, module, summary)
    if len(call.values) > 1 and (trained.kind == "tensor" or not summary.inputs):
        return whole(run, module, summary, call, UNKNOWN, change)  # the summary is for one argument
    compute = partial(whole, run, module, summary, call)
    if summary.evaluated is None:
        return compute(trained, change)
    is_training = operators.truth(run, attributes.get_attribute(run, module, "training"))
    if not all(_is_given(summary, part.needs, call) for part in trained.parts.values()):
        is_training = FALSE  # training would raise
    return run.branch(
        is_training, partial(compute, trained, change), partial(compute, summary.evaluated, change)
    )


def _is_given(summary: ModuleSummary, names: tuple[str, ...], call: Call) -> bool:
    places = (summary.inputs.index(name) if name in summary.inputs else None for name in names)
    return not any(is_none(call.get(place, name)) for place, name in zip(places, names, strict=True))


def _follow(run: Interpreter, module: Instance, summary: ModuleSummary, link: Link, value: Value) -> Value:
    if link.flattens:
        return calls.call_method(run, value, "flatten", Const(1))
    if link.output is None:
        name, *indices = link.child.split(".")
        child = attributes.get_attribute(run, module, name)
        for index in indices:
            child = attributes.subscript(run, child, Const(int(index)))
        return calls.call_value(run, child, Call([value]))
    output = link.output
    own = {tensor_or_any(run, field(run, module, name)): TRUE for name in summary.parameters}

    def between(option: Value) -> Value:
        given = tensor_or_any(run, option)
        hidden = _node(run, summary.name, {given: TRUE, **own})
        shape = _with_rank(given.shape, link.rank)
        results = Results(run, summary.name, Call([]), hidden, shape or given.shape, {})
        return results.label(hidden, _SOME_TENSOR if shape is None else output)

    return run.each(value, between)


def _with_rank(shape: Shape, rank: int | None) -> Shape | None:
    """`shape` if it has the measured rank, or else None. An image layer's input is taken to be 4-D."""
    if rank is None or shapes.rank(shape) == rank:
        return shape
    is_image = rank == 4 and shapes.rank(shape) is None and shapes.least_rank(shape) <= rank
    return shapes.with_rank(shape, rank) if is_image else None


def _node(run: Interpreter, name: str, sources: dict[Tensor, Guard], is_in_doubt: bool = False) -> Tensor:
    mode = run.modes.grad
    edges = [edge for tensor, guard in sources.items() for edge in edges_to(tensor, mode & guard)]
    if is_in_doubt and mode & UNSURE:
        edges.append((mode & UNSURE, Node(run.here, [])))
    made = Tensor(shapes.ANY, run.here, run.settle(any_of(guard for guard, _ in edges)), born=run.pc)
    made.contiguous = False
    if made.grad:
        made.node = Node(run.here, edges)
    else:
        made.cut = cut_of(run, name, list(sources))
    return lineages.note(run, made, name, *sources)


def _remaining(output: Output, change: Change) -> Output:
    """What is still known of an output after a change."""
    if change < Change.SETTING:
        return output
    if output.kind == "record":  # its fields are those of the class, whatever the settings
        return without_ranks(output) if change is Change.PART else without_sizes(output)
    return without_ranks(output) if output.kind == "tensor" or change < Change.OWN else UNKNOWN


def whole(
    run: Interpreter, module: Instance, summary: ModuleSummary, call: Call, output: Output, change: Change
) -> Value:
    """Model the call as one graph node that depends on every argument and every parameter."""
    main = call.get(0, *summary.inputs[:1], "pixel_values", "inputs_embeds", "input_features")
    if module.cls.site is not None:
        change = Change.PART if output.kind == "record" else Change.OWN  # a subclass may replace anything
    if "loss_function" in module.attributes and "loss" in output.parts:  # transformers calls it for the loss
        loss = replace(UNKNOWN, needs=output.parts["loss"].needs)
        output = replace(output, parts=output.parts | {"loss": loss})
    trust = TRUE if summary.complete and not change and output.kind == "tensor" else _LIKELY

    def with_input(option: Value) -> Value:
        given, held = as_tensor(run, option, proves=False), modules.contents(run, module)
        weights = held.tensors()
        passed = (Reachable().add(option if value is main else value).tensors for value in call.values)
        sources = {tensor: guard & _LIKELY for pairs in passed for guard, tensor in pairs}
        sources |= {given: trust} if given else {}
        sources |= {tensor: guard & trust for tensor, guard in weights.items()}
        parts = [part for _, _, part in held.modules if isinstance(part, Instance)]
        hooked = [part for part in parts[1:] if any((kind,) in part.attributes for kind in _HOOKS)]
        is_in_doubt = bool(change or hooked) or any(map(building.is_opened, parts))
        hidden = _node(run, summary.name, sources, is_in_doubt)
        shape, known = _input_and_output(given.shape if given else shapes.ANY, summary.rank, output, change)
        if hidden.node is not None and weights:
            hidden.node.holds = hidden.grad & ASSUMED
        if not change:
            _save(run, summary, hidden, given, weights, known)
        results = Results(run, summary.name, call, hidden, shape, building.arguments_of(module))
        # Children are not called one by one, so call those with hooks: the program may use what they collect.
        for part in hooked:
            calls.call_value(run, part, Call([results.value(UNKNOWN)]))
        made = results.label(hidden, known) if known.kind == "tensor" else results.value(known)
        if known.kind == "record" and isinstance(made, Instance):
            return hugging_face.as_asked(run, module, call, made)
        return made

    return run.each(main or run.unknown(), with_input)


def _input_and_output(given: Shape, rank: int | None, output: Output, change: Change) -> tuple[Shape, Output]:
    """The shape that the input is taken to have, and what is known of the output for such an input."""
    if (shape := _with_rank(given, rank)) is None:
        return given, _remaining(output, max(change, Change.PART))
    if output.kind == "record":  # these models take only batches
        shape = shapes.per_sample(shapes.with_ends(shape, 1, 0)) or shapes.ANY
    return shape, _remaining(output, change)


def _save(
    run: Interpreter,
    summary: ModuleSummary,
    result: Tensor,
    given: Tensor | None,
    weights: dict[Tensor, Guard],
    output: Output,
) -> None:
    """Note the saved tensors as ASSUMED, since another version of the package may save fewer."""
    node, saving = result.node, run.saving & ASSUMED & run.modes.grad
    if node is None or not weights:
        return
    is_trained = any_of(guard & tensor.grad for tensor, guard in weights.items())
    if given is not None and summary.saves_input and (given.contiguous or given.base is None):
        save(node, given, saving & is_trained & ~run.modes.autocast, summary.name)
    if output.is_saved:
        save(node, result, saving & result.grad, summary.name, is_result=True)
    for tensor, guard in weights.items():
        save(node, tensor, saving & guard & result.grad & ~run.modes.autocast, "the module")
