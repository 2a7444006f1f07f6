"""Recurrent and attention layers. One tensor stands for all the weights of each."""

from __future__ import annotations

from functools import partial

from gradsight.domain import multiples, shapes
from gradsight.domain.applications import Application
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import TRUE
from gradsight.domain.shapes import ANY, Dim, Shape
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Call, Instance, Seq, Value, constant, is_none, pack
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import field
from gradsight.libraries.torch import creation, lineages, proven_shapes
from gradsight.libraries.torch.facts import forms
from gradsight.libraries.torch.layers import layer, size
from gradsight.libraries.torch.modules import MODULE
from gradsight.libraries.torch.operands import Match, is_tensor, tensor_or_any
from gradsight.libraries.torch.operations import derived, make_results
from gradsight.libraries.torch.parameter_counts import ALL_WEIGHTS


def _setup(run: Interpreter, module: Instance) -> None:
    module.attributes[ALL_WEIGHTS] = creation.parameter(run, ANY)


def _run(
    run: Interpreter, name: str, module: Instance, inputs: list[Value], outputs: list[Shape]
) -> list[Tensor]:
    first = tensor_or_any(run, inputs[0])
    others = [
        tensor_or_any(run, item)
        for value in inputs[1:]
        for item in (value.values if isinstance(value, Seq) else [value])
        if not all(is_none(option) or isinstance(constant(option), bool) for _, option in options(item))
    ]
    # Hidden states and decoder memory have no measured facts, so they get gradients but are not saved.
    given = [first, *(derived(run, ANY, [other], name) for other in others)]
    weights = tensor_or_any(run, field(run, module, ALL_WEIGHTS))
    slots = {"0": [(TRUE, tensor) for tensor in given], "1": [(TRUE, weights)]}
    found = Match(forms(f"nn.{name}")[0], slots, slots["0"] + slots["1"], [*given, weights], [])
    results = make_results(run, name, found, Call([]), outputs)
    for result in results:
        result.contiguous, result.device = False, "model"
    return results


def _recurrent(name: str, run: Interpreter, module: Instance, inputs: list[Value]) -> Value:
    hidden = size(module, "hidden_size")
    directions: Dim = {True: 2, False: 1}.get(constant(field(run, module, "bidirectional")))
    is_packed = not is_tensor(inputs[0])  # or unknown
    shape = ANY if is_packed else shapes.with_rank(tensor_or_any(run, inputs[0]).shape, 3)
    batch_axis = {True: 0, False: 1}.get(constant(field(run, module, "batch_first")))
    batch: Shape = (
        (shape[batch_axis],)
        if len(shape) == 3 and batch_axis is not None
        else ()
        if len(shape) == 2
        else (None,)
    )
    if getattr(tensor_behind(inputs[0]) or inputs[0], "shape", None) == ANY:
        batch = ANY  # nothing shows a batch, and one sequence alone has no such axis
    state = (shapes.product([size(module, "num_layers"), directions]), *batch, hidden)
    output = shapes.with_last(shape, shapes.product([hidden, directions]))
    if size(module, "proj_size") not in (0, None):
        output = state = ANY
    results = _run(run, name, module, inputs, [output, *[state] * (2 if name == "LSTM" else 1)])
    if run.watched:
        weight = Tensor((hidden, size(module, "input_size")), run.here)
        operands = [tensor_or_any(run, inputs[0]), weight]
        run.trace.applications.add(Application("recurrent", operands, results[0], rule=lambda _: output))
    _prove_widths(run, module, inputs[0], directions, results)
    return pack(results[0], pack(*results[1:]) if name == "LSTM" else results[1])


def _prove_widths(
    run: Interpreter, module: Instance, given: Value, directions: Dim, results: list[Tensor]
) -> None:
    """The last size of each result follows from the layer alone."""
    hidden, source = size(module, "hidden_size"), tensor_behind(given)
    is_plain = source is not None and source.proven_shape is None and shapes.rank(source.shape) is not None
    widths = [multiples.product(run.symbols, [hidden, directions]), hidden, hidden]
    for result, width in zip(results, widths, strict=False):
        is_known = size(module, "proj_size") == 0
        shape = shapes.with_last(result.shape if is_plain else ANY, width) if is_known else ANY
        proven_shapes.settle(result, shape)


def _cell(name: str, run: Interpreter, module: Instance, inputs: list[Value]) -> Value:
    state = (
        inputs[1].values[0]
        if len(inputs) > 1 and isinstance(inputs[1], Seq) and inputs[1].items
        else inputs[-1]
    )
    like = state if isinstance(state, Tensor) and shapes.rank(state.shape) else inputs[0]
    shape = shapes.with_last(tensor_or_any(run, like).shape, size(module, "hidden_size"))
    results = _run(run, name, module, inputs, [shape] * (2 if name == "LSTMCell" else 1))
    return pack(*results) if name == "LSTMCell" else results[0]


def _attention(run: Interpreter, module: Instance, inputs: list[Value]) -> Value:
    results = _run(run, "MultiheadAttention", module, inputs, [tensor_or_any(run, inputs[0]).shape, ANY])
    lineages.note_doubt(results[1], "The weights of an attention depend on only some of its parameters")
    return pack(*results)


def _transformer(name: str, run: Interpreter, module: Instance, inputs: list[Value]) -> Value:
    source = tensor_or_any(run, inputs[0])
    result = _run(run, name, module, inputs, [source.shape])[0]
    proven_shapes.settle(result, source.proven)
    return result


_RECURRENT = "input_size hidden_size num_layers bias batch_first dropout bidirectional proj_size"
_UNSET = {"num_layers": 1, "batch_first": False, "bidirectional": False, "proj_size": 0}
for _name in ("LSTM", "GRU", "RNN"):
    _signature = _RECURRENT.replace("bias", "nonlinearity bias") if _name == "RNN" else _RECURRENT
    layer(_name, _signature, partial(_recurrent, _name), _setup, MODULE, **_UNSET)
    layer(f"{_name}Cell", "input_size hidden_size", partial(_cell, f"{_name}Cell"), _setup)
layer("MultiheadAttention", "embed_dim num_heads", _attention, _setup)
for _name in ("TransformerEncoder", "TransformerDecoder"):
    for _suffix in ("", "Layer"):
        layer(_name + _suffix, "d_model" if _suffix else "", partial(_transformer, f"{_name}Layer"), _setup)
