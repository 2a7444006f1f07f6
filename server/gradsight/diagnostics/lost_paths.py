"""A loss that has a gradient, but is cut off from an `autograd.grad` result or a sample that it needs."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial

from gradsight.diagnostics.backwards import real_backwards
from gradsight.diagnostics.formulas import (
    MATRIX_PRODUCTS,
    PRODUCTS,
    QUOTIENTS,
    Reader,
    differentiated,
    keeps_all,
    number,
    readings,
    users,
)
from gradsight.domain import shapes
from gradsight.domain.events import Backward, Step
from gradsight.domain.formulas import Formula
from gradsight.domain.guards import KNOWN, TRUE, UNSURE, Guard
from gradsight.domain.tape import formula_of, reach
from gradsight.domain.tensors import Edge, Node, Tensor
from gradsight.domain.trace import Entry
from gradsight.domain.value_events import Sampled
from gradsight.libraries.torch.losses import SPECS
from gradsight.syntax.files import Site

MAX_DEPTH = 8
MAX_SOURCES = 64  # tensors behind an operand that are searched for a sample
_ERRORS = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_TORCH_LOSSES = frozenset(spec.function for spec in SPECS)
_SIZES = frozenset({"pow", "square", "abs", "norm", "vector_norm"})
_LINEAR = frozenset({"add", "sub", "neg", "index", "sum", "mean"})
_TAKE_CONSTANTS = PRODUCTS | MATRIX_PRODUCTS | {"sub", "cdist", "cross_entropy"}

Following = dict[Node, list[Node]]


def _parameters(starts: list[Edge]) -> set[Tensor]:
    return {node.leaf for node in reach(starts) if node.leaf is not None and node.leaf.is_parameter}


def _stepped_after(backward: Backward) -> set[Tensor]:
    """The parameters that are stepped after this backward and before the next one."""
    events, held = backward.at.entry.events, set[Tensor]()
    for event in events[events.index(backward) + 1 :]:
        if isinstance(event, Step):
            held.update(event.parameters or ())
        elif isinstance(event, Backward) and held:
            break
    return held


def dead_derivatives(entry: Entry) -> Iterator[tuple[Backward, Guard, Site, Site]]:
    """Residuals such as `du + u`, where `du` comes from `autograd.grad` without `create_graph=True`.

    Yields the backward, its runs, the `grad` call and the residual's norm. `u` must come from the same
    network as `du`, because a derivative may rightly be a fixed target for another network.
    """
    calls = {event.at.site: event for event in entry.all(Backward) if event.function == "autograd.grad"}
    for backward, node, formula, reached in differentiated(entry, _ERRORS | _SIZES) if calls else ():
        if backward.function == "autograd.grad" or backward.is_implied or backward.refreed:
            continue
        for runs, site in readings(reached, partial(_derivative_in, formula=formula, calls=set(calls))):
            network = {each.leaf for each in calls[site].reached if each.leaf and each.leaf.is_parameter}
            live = {leaf for leaf in _parameters([(TRUE, node)]) if leaf.shape not in ((), (1,))}
            if network & _stepped_after(backward) and live <= network and not _is_input(site, node, runs):
                yield backward, runs, site, formula.site


def _is_input(call: Site, residual: Node, runs: Guard) -> bool:
    """Whether a layer runs on the derivative, as on an adversarial example. It is then meant as data."""
    for node in reach([(runs, residual)]):
        leaves = (parent.leaf for _, parent in node.edges)
        is_layer = any(leaf and leaf.is_parameter and len(leaf.shape) > 1 for leaf in leaves)
        if is_layer and node.formula and _derivative_in(Reader(runs), node.formula, {call}):
            return True
    return False


def _derivative_in(reader: Reader, formula: Formula, calls: set[Site]) -> Site | None:
    def search(part: Formula, depth: int) -> Site | None:
        if not part.operation and part.site in calls:
            return part.site if not part.grad & reader.runs else None
        operands = reader.operands(part)
        if not part.grad and any(each.operation == "detach" for each in operands):
            return None  # a target such as `z.detach() - slope` is meant to be constant
        is_scaled = part.operation in PRODUCTS | QUOTIENTS and not any(each.grad for each in operands)
        if not depth or not (part.operation in _LINEAR or is_scaled or keeps_all(part)):
            return None
        return next(filter(None, (search(operand, depth - 1) for operand in operands)), None)

    return next(filter(None, (search(operand, MAX_DEPTH) for operand in reader.operands(formula))), None)


def is_offset(term: Tensor, total: Node, backward: Backward) -> bool:
    """Whether a term without a gradient is made only of constants that the rest of the loss uses.

    The maximum in a stable log-sum-exp is one. So are a target's entropy, and the fixed side of an MMD.
    """
    runs = backward.reached[total]
    reader, constants = Reader(runs), set[Formula]()
    for node in backward.reached:
        if node is not total and node.formula and node.formula.operation in _TAKE_CONSTANTS:
            for part in reader.operands(node.formula):
                if not part.grad & runs:
                    constants |= {part, reader.origin(part, also=("softmax", "exp", "mean")) or part}
    found = [formula_of(term)]
    for part in found:
        if part not in constants:
            if not (operands := reader.operands(part)) or len(found) > MAX_SOURCES:
                return False
            found += operands
    return True


def dead_samples(entry: Entry) -> Iterator[tuple[Backward, Guard, Site, Site]]:
    """Losses that use `sample()`, which has no gradient, and have no other way to train its distribution.

    The other ways are a weighted `log_prob` as in REINFORCE, a fit to data, and `rsample`.
    """
    samples = {event.result: event for event in entry.all(Sampled)}
    if not samples or not (entry.complete and entry.finished):
        return
    backwards = [event for event in real_backwards(entry) if event.function != "autograd.grad"]
    sites = {event.at.site for event in samples.values()}
    for backward in backwards:
        for drawn, (node, runs) in _sample_users(backward).items():
            sources = samples[drawn].sources if drawn in samples else []
            policy, stepped, following = _parameters(sources), _stepped_after(backward), users(backward)
            if not policy or not policy <= stepped or _is_fitted(sources, following):
                continue
            judges = {parent.leaf for each in _later([node], following) for _, parent in each.edges}
            # The network itself may be run on its sample, as an autoregressive one is.
            if policy.isdisjoint(judges):
                # If this step does not train the critic, the critic can only be there to train the policy.
                is_for_policy = any(leaf and leaf.is_parameter for leaf in judges) and stepped.isdisjoint(
                    judges
                )
                if not any(_trains_otherwise(each, policy, sites, is_for_policy) for each in backwards):
                    yield backward, runs, drawn.site, node.site


def _sample_users(backward: Backward) -> dict[Formula, tuple[Node, Guard]]:
    """For each `sample()` call: an operation with a gradient that uses the sample."""
    found: dict[Site, tuple[Formula, Node, Guard]] = {}
    for node, runs in backward.reached.items():
        formula = node.formula
        if formula is not None and formula.operation not in _TORCH_LOSSES | {"log_prob"} and runs & ~UNSURE:
            reader = Reader(runs)
            if (drawn := _sample_in(reader, formula)) is not None:
                known = found.get(drawn.site)
                # Prefer a critic's use of the sample to a sum, such as the tanh correction of `log_prob`.
                if known is None or formula.operation not in _LINEAR:
                    found[drawn.site] = drawn, node, reader.runs
    return {drawn: (node, runs) for drawn, node, runs in found.values()}


def _sample_in(reader: Reader, formula: Formula) -> Formula | None:
    """The sample behind the operands without a gradient. One that is detached on purpose is skipped."""
    found = [part for part in reader.operands(formula) if not part.grad & ~UNSURE]
    for part in found:
        if part.operation == "sample":
            return part
        if len(found) < MAX_SOURCES and part.dtype not in ("int", "bool"):
            found += [each for each in reader.operands(part) if not each.grad & ~UNSURE and each not in found]
    return None


def _later(starts: list[Node], following: Following, until: Collection[str] = ()) -> list[Node]:
    """These nodes and all that use them, up to the operations `until`."""
    found, seen = list(starts), set(starts)
    for node in found:
        for user in following.get(node, ()):
            if user not in seen and (user.formula is None or user.formula.operation not in until):
                found.append(user)
                seen.add(user)
    return found


def _is_fitted(sources: list[Edge], following: Following) -> bool:
    """Whether the distribution's parameters are compared with data, as in a regression."""
    starts = [node for _, node in sources]
    for node in _later(starts, following, until=("log_prob", "kl", "entropy"))[len(starts) :]:
        name = node.formula.operation if node.formula else ""
        operands = Reader(TRUE).operands(node.formula) if node.formula and name == "sub" else []
        if name in _TORCH_LOSSES or any(part.shape and not part.grad & KNOWN for part in operands):
            return True
    return False


def _trains_otherwise(
    backward: Backward, policy: set[Tensor], samples: set[Site], is_for_policy: bool
) -> bool:
    following = users(backward)
    for node, runs in backward.reached.items():
        formula = node.formula
        if formula is None or formula.operation not in ("log_prob", "rsample"):
            continue
        if policy.isdisjoint(_parameters([(runs, node)])):
            continue
        value = Reader(runs).origin(formula.arguments[-1])
        if formula.operation == "rsample" or value is None or value.site not in samples:
            return True
        if not _is_only_added(_later([node], following), is_for_policy):
            return True
    return False


def _is_only_added(path: list[Node], is_for_policy: bool) -> bool:
    """Whether `log_prob` is only added, as an entropy term. Unweighted, its gradient averages zero."""
    results = {node.formula for node in path}
    for formula in filter(None, (node.formula for node in path[1:])):
        if formula.operation in PRODUCTS | QUOTIENTS:
            factors = (Reader(TRUE).tensor(part) or part for part in formula.arguments[:2])
            if not all(factor in results or _is_temperature(factor, is_for_policy) for factor in factors):
                return False
        elif formula.operation not in _LINEAR and not keeps_all(formula):
            return False
    return True


def _is_temperature(factor: object, may_be_unknown: bool) -> bool:
    """Whether the factor is a constant or a trained scalar. Any other factor may be a reward."""
    source = Reader(TRUE).origin(factor, also=("exp",))
    if source is None:
        return may_be_unknown or number(factor) is not None
    if source.arguments or not (shapes.is_single(source.shape) or shapes.is_blank(source.shape)):
        return False
    return may_be_unknown or bool(source.grad & KNOWN)
