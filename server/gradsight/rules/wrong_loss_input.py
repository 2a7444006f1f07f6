"""A loss gets the wrong kind of input, such as probabilities instead of logits.

| Loss | It expects | Reported if it gets |
|---|---|---|
| cross-entropy | logits | softmax |
| NLL, CTC | log-probabilities | softmax, logits |
| BCE with logits | logits | sigmoid |
| BCE | probabilities | logits, log-probabilities |
| KL divergence | log-probabilities | softmax, sigmoid, logits |

The target of KL divergence must be a distribution, or its logarithm with `log_target=True`. Clamping or
scaling values does not make them one, and the loss then goes negative. A clamp to `[0, 1]` of a computed
target is taken for a guard against rounding. A slice of a softmax still counts as probabilities.

Only BCE raises: "all elements of input should be between 0 and 1". The others train on the wrong numbers.

Wrong:

```python
F.cross_entropy(model(x).softmax(dim=1), y).backward()
```

Right:

```python
F.cross_entropy(model(x), y).backward()
```

Fixes: use the right activation, or the loss that fits the current one. A model that ends in `nn.Softmax` or
`nn.Sigmoid` gives one finding, however many losses it feeds. The first fix removes the layer, which keeps the
keys of `state_dict()`, or puts `nn.Identity()` in its place. That is not offered where training also uses the
layer in another way, as for attention or a Dice loss. All are unsafe, since each changes the loss.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gradsight.diagnostics import formulas
from gradsight.diagnostics.axes import class_axis
from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Fix, Premise, Role
from gradsight.diagnostics.phrases import cited, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import shapes
from gradsight.domain.events import Backward, LossCall
from gradsight.domain.guards import FALSE
from gradsight.domain.tape import formula_of
from gradsight.domain.tensors import Node
from gradsight.domain.trace import Trace
from gradsight.fixes import activations, rewrites
from gradsight.fixes.activations import Reader
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument

ERROR = "all elements of input should be between 0 and 1"
_TO_LOG = ".clamp_min(1e-12).log()"
# (loss, argument) -> (what it needs, {wrong kind: the method call that converts it}).
_NEEDS: dict[tuple[str, str], tuple[str, dict[str, str]]] = {
    ("cross_entropy", "input"): ("logits", {"softmax": _TO_LOG}),
    ("nll_loss", "input"): ("log-probabilities", {"softmax": _TO_LOG, "logits": ".log_softmax(dim=1)"}),
    ("ctc_loss", "input"): ("log-probabilities", {"softmax": _TO_LOG, "logits": ".log_softmax(dim=-1)"}),
    ("binary_cross_entropy_with_logits", "input"): ("logits", {"sigmoid": ".logit(1e-7)"}),
    ("multilabel_soft_margin_loss", "input"): ("logits", {"sigmoid": ".logit(1e-7)"}),
    ("binary_cross_entropy", "input"): (
        "probabilities",
        {"logits": ".sigmoid()", "log_softmax": ".exp()", "log_sigmoid": ".exp()"},
    ),
    ("kl_div", "input"): (
        "log-probabilities",
        {"softmax": _TO_LOG, "sigmoid": _TO_LOG, "logits": ".log_softmax(dim=-1)"},
    ),
    ("kl_div", "target"): (
        "a distribution",
        {"logits": ".softmax(dim=-1)", "log_softmax": ".exp()", "clamped": ""},
    ),
    ("kl_div", "log target"): ("log-probabilities", {"softmax": _TO_LOG, "logits": ".log_softmax(dim=-1)"}),
}
_MAY_NORMALISE = frozenset("add sub mul div normalize scatter_add index_add".split())
_APPLIES = {
    "cross_entropy": "softmax",
    "binary_cross_entropy_with_logits": "sigmoid",
    "multilabel_soft_margin_loss": "sigmoid",
}
_KINDS = {
    "softmax": "probabilities",
    "sigmoid": "probabilities",
    "logits": "raw logits",
    "log_softmax": "log-probabilities",
    "log_sigmoid": "log-probabilities",
    "clamped": "values that were only clamped or scaled",
}


class WrongOperand(NamedTuple):
    role: str  # "input", "target" or "log target"
    kind: str  # what its numbers are: a key of `_KINDS`
    code: Site | None  # the argument
    made_at: Site | None
    # The probe fills in the next two from the real values.
    bounds: tuple[float, float] | None = None
    total: float | None = None  # the sum of a row, which should be one
    layer: Site | None = None  # where the activation is built, if it is a module


@dataclass(frozen=True)
class WrongLossInput(Fault):
    function: str
    wrong: tuple[WrongOperand, ...]
    chosen_at: Site  # where the loss function or module is named
    others: tuple[Site, ...] = ()  # further calls that get the same numbers
    may_change_source: bool = True  # nothing else that trains needs the activation, so it may go
    is_trained: bool = False
    readers: tuple[Reader, ...] = ()


def _wrong_operands(event: LossCall) -> tuple[WrongOperand, ...]:
    # With `reduction="none"`, `nll_loss` is also used just to pick one entry of each row.
    if event.function == "nll_loss" and event.reduction == "none":
        return ()
    # A softmax over a single logit is left to `wrong-softmax-dim`.
    given, shape = event.domains[0], event.inputs[0].shape
    if given and given.kind == "softmax" and given.axis:
        if shapes.size_at(shape, class_axis(shape) if given.axis == 1 else given.axis) == 1:
            return ()
    roles = ["input", {False: "target", True: "log target", None: ""}[event.log_target]]
    return tuple(
        WrongOperand(role, domain.kind, operand_of(event.at.site, role), domain.site, layer=domain.layer)
        for role, domain in zip(roles, event.domains, strict=False)
        if domain is not None and domain.kind in _NEEDS.get((event.function, role), ("", {}))[1]
        if not (domain.kind == "clamped" and _only_guards_range(event))
        if not (domain.kind == "logits" and event.function == "nll_loss" and _is_normalised_apart(event))
    )


def _only_guards_range(event: LossCall) -> bool:
    """Whether the target is computed and then clamped to [0, 1], which leaves a distribution as it is."""
    reader, target = formulas.Reader(event.at.guard), event.inputs[1].tensor
    clamp = reader.origin(formula_of(target.detached_from or target))
    if clamp is None or clamp.operation not in formulas.CLAMPS or formulas.bounds(clamp)[1] not in (None, 1):
        return False
    source = reader.origin(reader.behind(clamp.get(0, "input"), reader.scaled))
    return source is not None and source.operation in _MAY_NORMALISE


def _is_normalised_apart(event: LossCall) -> bool:
    """For `nll_loss(z, y) + z.logsumexp(1).mean()`, which is cross-entropy in two terms."""
    reader, logits = formulas.Reader(event.at.guard), formula_of(event.inputs[0].tensor)
    totals = formulas.differentiated(event.at.entry, ["logsumexp"])
    return any(reader.first(total) is logits for _, _, total, _ in totals)


def operand_of(call: Site, role: str) -> Site | None:
    return argument(call, 0, "input") if role == "input" else argument(call, 1, "target")


def _source(made_at: Site | None, layer: Site | None) -> Site | None:
    """The code to blame for an activation: its call, or its constructor if the call runs other layers too."""
    return made_at if layer is None or (made_at and activations.is_called_by_name(layer, made_at)) else layer


def _cause(event: LossCall) -> tuple[object, ...]:
    return event.function, *(_source(operand.made_at, operand.layer) for operand in _wrong_operands(event))


def _is_trained(event: LossCall) -> bool:
    node = event.inputs[0].node
    return any(node in backward.reached for backward in event.at.entry.all(Backward))


def detect(trace: Trace) -> Iterator[WrongLossInput]:
    tally = Tally[LossCall](trace)
    for event in trace.all(LossCall):
        tally.add(event.at, event.at.guard if _wrong_operands(event) else FALSE, event)
    causes: dict[tuple[object, ...], list[tuple[LossCall, Verdict]]] = {}
    for event, verdict in tally.verdicts():
        # Raw logits are converted at each loss call, so each trained call gets its own finding.
        is_shared = _is_activated(event) or not _is_trained(event)
        causes.setdefault((*_cause(event), None if is_shared else event.at.site), []).append((event, verdict))
    trained = {cause[:-1] for cause in causes if cause[-1] is not None}
    backwards = _by_activation(trace) if causes else {}
    for cause, found in causes.items():
        if cause[-1] is None and cause[:-1] in trained:
            continue  # validation repeats the mistake of training
        event, verdict = min(found, key=lambda each: (not _is_trained(each[0]), len(each[1].conditions)))
        if event.function == "binary_cross_entropy":
            verdict = verdict.given(Premise.DATA, "a value lies outside that range")
        sites = dict.fromkeys(each.at.site for each, _ in (*found, *causes.get((*cause[:-1], None), ())))
        yield WrongLossInput(
            event.at.site,
            verdict,
            event.function,
            _wrong_operands(event),
            event.chosen_at,
            others=tuple(site for site in sites if site != event.at.site),
            may_change_source=_is_activated(event) and _serves_only(backwards, event, set(sites)),
            is_trained=_is_trained(event),
            readers=tuple(activations.readers((each.inputs[0].tensor for each, _ in found), sites)),
        )


def _is_activated(event: LossCall) -> bool:
    return _wrong_operands(event)[0][:2] in (("input", "softmax"), ("input", "sigmoid"))


def _by_activation(trace: Trace) -> dict[Site | None, set[Backward]]:
    """The backward calls behind which an operation saves its result, by its place and by its layer's."""
    found: dict[Site | None, set[Backward]] = {}
    for backward in trace.all(Backward):
        todo = [root.value.node for root in backward.roots if root.value.node]
        seen = set(todo)
        for node in todo:
            for made in (saved.storage.made_by for saved in node.saved if saved.is_result):
                for place in (node.site, made and made.layer):
                    found.setdefault(place, set()).add(backward)
            todo += (more := {parent for _, parent in node.edges} - seen)
            seen |= more
    return found


def _serves_only(backwards: dict[Site | None, set[Backward]], event: LossCall, calls: set[Site]) -> bool:
    """Whether every gradient that passes the activation comes straight from one of these loss calls."""
    domain = event.domains[0]
    if domain is None or domain.is_processed:
        return False
    source = _source(domain.site, domain.layer)
    is_rebuilt = event.function in activations.TAKE_LOGARITHMS and domain.layer is not None
    is_by_site = source == domain.site and not is_rebuilt

    def is_activation(node: Node) -> bool:
        results = [saved for saved in node.saved if saved.is_result and saved.operation == domain.kind]
        layers = [saved.storage.made_by.layer for saved in results if saved.storage.made_by]
        if is_by_site:
            return bool(results) and node.site == source
        return domain.layer in layers

    for backward in backwards.get(source if is_by_site else domain.layer, ()):
        # Each node's flag says that the path to it comes from one of `calls`, with no activation between.
        todo = [(root.value.node, False) for root in backward.roots if root.value.node]
        seen = set(todo)
        for node, is_straight in todo:
            if is_activation(node) and not is_straight:
                return False
            is_straight = not is_activation(node) and (is_straight or node.site in calls)
            more = {(parent, is_straight) for _, parent in node.edges} - seen
            seen |= more
            todo += more
    return True


def render(fault: WrongLossInput) -> Wording:
    function = fault.function
    error = ERROR if function == "binary_cross_entropy" else ""
    applies = f", and applies {_APPLIES[function]} itself" if function in _APPLIES else ""
    parts = (
        f"its {'input' if operand.role == 'input' else 'target'} to be "
        f"{_NEEDS[function, operand.role][0]}{applies}, but {_found(operand, fault.site)}"
        for operand in fault.wrong
    )
    problem = f"`{function}` expects {'; and '.join(parts)}{'' if error else fault.verdict.when}."
    if function == "kl_div":
        problem += " The result is no divergence, and can be negative or NaN."
    elif applies:
        problem += " Applied twice, it flattens the gradients."
    links = [
        Link(operand.made_at, f"{'the values' if operand.bounds else _KINDS[operand.kind]} come from here")
        for operand in fault.wrong
    ]
    links += [Link(operand.layer, "the activation is built here") for operand in fault.wrong]
    links += [Link(site, "this loss gets them too", Role.USE) for site in fault.others]
    return Wording(problem, links, error)


def _found(operand: WrongOperand, call: Site) -> str:
    if operand.total is not None:
        return f"it sums to as much as {operand.total:.3g}"
    if operand.bounds is not None:
        return f"its values go from {operand.bounds[0]:.3g} to {operand.bounds[1]:.3g}"
    made_at = _source(operand.made_at, operand.layer)
    source = f" from {cited(made_at, call, 30)}" if made_at else ""
    return f"gets {_KINDS[operand.kind]}{source}"


def fixes(fault: WrongLossInput) -> Iterator[Fix]:
    function, (operand, *others) = fault.function, fault.wrong
    if (code := operand.code) is None:
        return
    if others:
        if (operand.kind, others[0].kind) == ("softmax", "log_softmax") and others[0].code:
            yield activations.swapped(code, others[0].code)
        return
    at_source = _at_source(fault, operand, code)
    is_cure = operand.made_at == code or (fault.is_trained and not any(each.harm for each in fault.readers))
    if at_source and is_cure:
        yield at_source
    if function == "binary_cross_entropy" and operand.kind == "logits":
        names = {"BCELoss": "BCEWithLogitsLoss", function: f"{function}_with_logits"}
        yield activations.renamed(fault.chosen_at, names)
    if suffix := _NEEDS[function, operand.role][1][operand.kind]:
        codes = filter(None, (code, *(operand_of(site, operand.role) for site in fault.others)))
        edits = tuple(edit for each in codes for edit in rewrites.suffixed(each, suffix))
        yield Fix(f"Convert {named(code)} with `{suffix}`", edits, group="input")
    if at_source and not is_cure:
        yield at_source


def _at_source(fault: WrongLossInput, operand: WrongOperand, code: Site) -> Fix | None:
    call, layer = operand.made_at, operand.layer
    is_activated = operand.kind in ("softmax", "sigmoid") and operand.role == "input"
    if call is None or not is_activated or not fault.may_change_source:
        return None
    if any(reader.harm == "fails" for reader in fault.readers):
        return None
    if layer is None:
        fix, place = activations.other_activation(fault.function, call), call
    elif _source(call, layer) == call and fault.function not in activations.TAKE_LOGARITHMS:
        fix, place = activations.without_call(call), call
    else:
        users = [site.file for site in (fault.site, *fault.others)]
        fix, place = activations.other_layer(fault.function, layer, users), layer
    if place == code:
        return fix
    example = f", such as {fault.readers[0].code.place(code)}" if fault.readers else ""
    return Fix(
        f"{fix.title} at {place.place(code)} (check what else reads the probabilities{example})", fix.edits
    )


RULE = Rule(
    name="wrong-loss-input",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=(ERROR,),
)
