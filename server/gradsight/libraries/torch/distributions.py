"""torch.distributions: the shapes of samples and log-probabilities, and which carry a gradient."""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

from gradsight.domain import shapes
from gradsight.domain.guards import TRUE, UNSURE
from gradsight.domain.shapes import ANY, Shape
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import NONE, Call, Instance, Value, integer, is_none, is_number
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import define_class, function, method, named_arguments, put
from gradsight.libraries.torch.operands import tensor_or_any
from gradsight.libraries.torch.operations import cut_of, derived
from gradsight.libraries.torch.sizes import shape_argument

DISTRIBUTION = define_class("torch.distributions.Distribution")
INDEPENDENT = define_class("torch.distributions.Independent", DISTRIBUTION)
_SIGNATURES = {
    **dict.fromkeys(("Normal", "LogNormal", "Laplace", "Cauchy", "Gumbel"), "loc scale"),
    **dict.fromkeys(("Bernoulli", "Categorical", "OneHotCategorical"), "probs logits"),
    **dict.fromkeys(("Exponential", "Poisson"), "rate"),
    "Beta": "concentration1 concentration0",
    "Gamma": "concentration rate",
    "Uniform": "low high",
    "Dirichlet": "concentration",
    "MultivariateNormal": "loc covariance_matrix precision_matrix scale_tril",
}
_DISCRETE = ("Bernoulli", "Categorical", "OneHotCategorical", "Poisson")
_VECTOR_VALUED = ("OneHotCategorical", "Dirichlet", "MultivariateNormal")


class _Law(NamedTuple):
    parameters: list[Tensor]
    batch: Shape
    event: Shape
    dtype: str = "float"
    is_discrete: bool = True  # or unknown


def _init(name: str, run: Interpreter, distribution: Instance, call: Call) -> Value:
    given = named_arguments(call, _SIGNATURES[name])
    tensors = {}
    for key in _SIGNATURES[name].split():
        if not is_none(value := given.get(key)) and value is not None and not is_number(value):
            tensors[key] = tensor_or_any(run, value)
            if "probs" not in _SIGNATURES[name]:  # those are stored normalised
                put(run, distribution, key, value)
    leads = [
        shapes.reduce(tensor.shape, [-1], keep=False) if key.endswith(("matrix", "tril")) else tensor.shape
        for key, tensor in tensors.items()
    ]
    batch, event = reduce(shapes.broadcast, leads, shapes.SCALAR), shapes.SCALAR
    if name in _VECTOR_VALUED or name == "Categorical":
        event = (shapes.size_at(batch, -1),) if name in _VECTOR_VALUED else ()
        batch = shapes.reduce(batch, [-1], keep=False)
    distribution.state = _Law(
        list(tensors.values()), batch, event, "int" if name == "Categorical" else "float", name in _DISCRETE
    )
    return NONE


for _name in _SIGNATURES:
    method(define_class(f"torch.distributions.{_name}", DISTRIBUTION), "__init__")(partial(_init, _name))


def _law(run: Interpreter, distribution: Value | None) -> _Law:
    state = getattr(distribution, "state", None)
    return state if isinstance(state, _Law) else _Law([tensor_or_any(run, None)], ANY, (), "")


@method(INDEPENDENT, "__init__")
def _init_independent(run: Interpreter, distribution: Instance, call: Call) -> Value:
    base, count = (
        _law(run, call.get(0, "base_distribution")),
        integer(call.get(1, "reinterpreted_batch_ndims")),
    )
    if count and shapes.rank(base.batch) is not None:
        distribution.state = base._replace(
            batch=base.batch[:-count], event=(*base.batch[-count:], *base.event)
        )
    else:
        distribution.state = base._replace(batch=ANY, event=())
    return NONE


def _drawn_shape(law: _Law, call: Call) -> Shape:
    return shapes.tidy([*(shape_argument(call.values[:1]) if call.values else ()), *law.batch, *law.event])


@method(DISTRIBUTION, "sample")
def _sample(run: Interpreter, distribution: Instance, call: Call) -> Value:
    law = _law(run, distribution)
    cut = cut_of(run, "discrete sample" if law.is_discrete else "sample", law.parameters)
    return Tensor(_drawn_shape(law, call), run.here, dtype=law.dtype, cut=cut, born=run.pc)


@method(DISTRIBUTION, "rsample")
def _rsample(run: Interpreter, distribution: Instance, call: Call) -> Value:
    law = _law(run, distribution)
    return derived(run, _drawn_shape(law, call), law.parameters, "rsample", holds=UNSURE)


@method(DISTRIBUTION, "log_prob", spreads=True)
def _log_prob(run: Interpreter, distribution: Instance, call: Call) -> Value:
    law, value = _law(run, distribution), tensor_or_any(run, call.get(0, "value"))
    shape = shapes.reduce(value.shape, range(-len(law.event), 0), False) if law.event else value.shape
    shape = ANY if law.batch == ANY else shapes.broadcast(shape, law.batch)
    return derived(run, shape, [*law.parameters, value], "log_prob", holds=TRUE)


@method(DISTRIBUTION, "entropy")
def _entropy(run: Interpreter, distribution: Instance, call: Call) -> Value:
    law = _law(run, distribution)
    return derived(run, law.batch, law.parameters, "entropy", holds=UNSURE)


@function("torch.distributions.kl_divergence", "torch.distributions.kl.kl_divergence", arity=2)
def _kl_divergence(run: Interpreter, call: Call) -> Value:
    p, q = _law(run, call.args[0]), _law(run, call.args[1])
    return derived(run, shapes.broadcast(p.batch, q.batch), p.parameters + q.parameters, "kl", holds=TRUE)
