"""torch.distributions: the shapes of samples and log-probabilities, and which carry a gradient."""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

from gradsight.domain import shapes
from gradsight.domain.guards import TRUE, UNSURE
from gradsight.domain.shapes import ANY, Shape
from gradsight.domain.tape import any_of, edges_to, formula_of, save
from gradsight.domain.tensors import Tensor
from gradsight.domain.value_events import Sampled
from gradsight.domain.values import (
    NONE,
    Call,
    Class,
    Descriptor,
    Instance,
    Value,
    integer,
    is_none,
    is_number,
)
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import Method, define_class, function, method, named_arguments, put
from gradsight.libraries.torch import formulas, lineages
from gradsight.libraries.torch.meaning import note_choice
from gradsight.libraries.torch.operands import tensor_or_any
from gradsight.libraries.torch.operations import cut_of, derived
from gradsight.libraries.torch.sizes import shape_argument

DISTRIBUTION = define_class("torch.distributions.Distribution")
INDEPENDENT = define_class("torch.distributions.Independent", DISTRIBUTION)
MIXTURE = define_class("torch.distributions.MixtureSameFamily", DISTRIBUTION)
_SIGNATURES = {
    **dict.fromkeys(("Normal", "LogNormal", "Laplace", "Cauchy", "Gumbel"), "loc scale"),
    **dict.fromkeys(("Bernoulli", "Geometric", "Categorical", "OneHotCategorical"), "probs logits"),
    **dict.fromkeys(("Exponential", "Poisson"), "rate"),
    "Beta": "concentration1 concentration0",
    "Gamma": "concentration rate",
    "Uniform": "low high",
    "HalfNormal": "scale",
    "StudentT": "df loc scale",
    "Dirichlet": "concentration",
    "MultivariateNormal": "loc covariance_matrix precision_matrix scale_tril",
}
_DISCRETE = ("Bernoulli", "Geometric", "Categorical", "OneHotCategorical", "Poisson")
_VECTOR_VALUED = ("OneHotCategorical", "Dirichlet", "MultivariateNormal")
# Their spread does not depend on `loc`.
_SHIFTED = ("Normal", "Laplace", "Cauchy", "Gumbel", "StudentT", "MultivariateNormal")
# The backward of their `log_prob` needs the very value that it was given.
_SAVE_VALUE = ("Bernoulli", "Geometric", "Categorical", "Exponential", "Poisson", "Gamma", "Dirichlet")
_WITHOUT_MOMENTS = ("Cauchy", "Categorical")


class _Law(NamedTuple):
    parameters: dict[str, Tensor]
    batch: Shape
    event: Shape
    family: str = ""  # empty if it is unknown

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.parameters.values())

    @property
    def spread(self) -> list[Tensor]:
        """The parameters on which the entropy and the variance depend."""
        return [t for key, t in self.parameters.items() if key != "loc" or self.family not in _SHIFTED]

    @property
    def centre(self) -> list[Tensor]:
        """The parameters on which the mean depends."""
        is_symmetric = self.family in _SHIFTED and self.family != "Gumbel"
        return [tensor for key, tensor in self.parameters.items() if key == "loc" or not is_symmetric]


def _init(name: str, run: Interpreter, distribution: Instance, call: Call) -> Value:
    if call.more_args or call.more_kwargs:
        run.library.call_unknown(run, run.unknown_here(), call)
        return NONE
    given = named_arguments(call, _SIGNATURES[name])
    passed = {key: given[key] for key in _SIGNATURES[name].split() if not is_none(given.get(key))}
    tensors = {key: tensor_or_any(run, value) for key, value in passed.items() if not is_number(value)}
    leads = [
        shapes.reduce(tensor.shape, [-1], keep=False) if key.endswith(("matrix", "tril")) else tensor.shape
        for key, tensor in tensors.items()
    ]
    whole = reduce(shapes.broadcast, leads, shapes.SCALAR)
    batch, event = whole, shapes.SCALAR
    if name in _VECTOR_VALUED or name == "Categorical":
        event = (shapes.size_at(whole, -1),) if name in _VECTOR_VALUED else ()
        batch = shapes.reduce(whole, [-1], keep=False)
    distribution.state = _Law(tensors, batch, event, name)
    for tensor in tensors.values() if name.endswith("Categorical") else ():
        note_choice(run, tensor)
    # The parameters are stored as tensors, broadcast against each other.
    for key, value in passed.items() if "probs" not in _SIGNATURES[name] else ():
        if key not in tensors:
            put(run, distribution, key, Tensor(whole, run.here, born=run.pc))
        elif tensors[key].shape == whole and (len(tensors) == 1 or shapes.rank(whole) is not None):
            put(run, distribution, key, value)
        elif not key.endswith(("matrix", "tril")):
            put(run, distribution, key, derived(run, whole, [tensors[key]], "expand"))
    return NONE


def _law(run: Interpreter, distribution: Value | None) -> _Law:
    state = getattr(distribution, "state", None)
    return state if isinstance(state, _Law) else _Law({"": tensor_or_any(run, None)}, ANY, ())


def _moment(name: str, run: Interpreter, distribution: Instance, call: Call) -> Value:
    law = _law(run, distribution)
    inputs = law.centre if name == "mean" else law.spread
    return _depending_on(run, law, shapes.tidy([*law.batch, *law.event]), inputs, name)


def _depending_on(run: Interpreter, law: _Law, shape: Shape, inputs: list[Tensor], name: str) -> Tensor:
    result = derived(run, shape, inputs, name, holds=UNSURE)
    if not result.grad and result.cut is None:
        result.cut = cut_of(run, name, law.tensors)
    return result


def _as_probabilities(name: str, run: Interpreter, distribution: Instance, call: Call) -> Value:
    """`probs` or `logits`, whichever of them was given."""
    tensors = _law(run, distribution).tensors
    return derived(run, tensors[0].shape if tensors else shapes.SCALAR, tensors, name, holds=UNSURE)


def _define_property(cls: Class, name: str, read: Method) -> None:
    method(cls, name)(read)
    cls.attributes[name] = Descriptor("property", cls.attributes[name])


for _name in _SIGNATURES:
    _family = define_class(f"torch.distributions.{_name}", DISTRIBUTION)
    method(_family, "__init__")(partial(_init, _name))
    for _attribute in ("mean", "stddev", "variance") if _name not in _WITHOUT_MOMENTS else ():
        _define_property(_family, _attribute, partial(_moment, _attribute))
    for _attribute in ("probs", "logits") if "probs" in _SIGNATURES[_name] else ():
        _define_property(_family, _attribute, partial(_as_probabilities, _attribute))


@method(MIXTURE, "__init__")
def _init_mixture(run: Interpreter, distribution: Instance, call: Call) -> Value:
    """The last batch axis of the components indexes them, so the mixture does not have it."""
    weights = _law(run, call.get(0, "mixture_distribution"))
    parts = _law(run, call.get(1, "component_distribution"))
    tensors = {str(index): tensor for index, tensor in enumerate(weights.tensors + parts.tensors)}
    batch = shapes.reduce(parts.batch, [-1], keep=False) if parts.batch != ANY else ANY
    distribution.state = _Law(tensors, batch, parts.event)
    return NONE


for _attribute in ("mean", "stddev", "variance"):
    _define_property(INDEPENDENT, _attribute, partial(_moment, _attribute))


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
    elif count and 0 < count <= shapes.MAX_RANK and base.batch != ANY:
        batch = shapes.reduce(base.batch, range(-count, 0), keep=False)
        distribution.state = base._replace(batch=batch, event=(*[None] * count, *base.event))
    else:
        distribution.state = base._replace(batch=ANY, event=())
    return NONE


def _drawn_shape(law: _Law, call: Call) -> Shape:
    return shapes.tidy([*(shape_argument(call.values[:1]) if call.values else ()), *law.batch, *law.event])


@method(DISTRIBUTION, "sample")
def _sample(run: Interpreter, distribution: Instance, call: Call) -> Value:
    law = _law(run, distribution)
    cut = cut_of(run, "discrete sample" if law.family in ("", *_DISCRETE) else "sample", law.tensors)
    dtype = {"": "", "Categorical": "int"}.get(law.family, "float")
    drawn = Tensor(_drawn_shape(law, call), run.here, dtype=dtype, cut=cut, born=run.pc)
    formulas.note(run, drawn, "sample", ())
    if cut is not None and cut.how == "sample" and cut.site == run.here:
        sources = [edge for tensor in law.tensors for edge in edges_to(tensor, run.pc)]
        run.emit(Sampled(run.moment(), formula_of(drawn), sources))
    return lineages.note(run, drawn, "sample", *law.tensors)


@method(DISTRIBUTION, "rsample")
def _rsample(run: Interpreter, distribution: Instance, call: Call) -> Value:
    law = _law(run, distribution)
    return derived(run, _drawn_shape(law, call), law.tensors, "rsample", holds=UNSURE)


@method(DISTRIBUTION, "log_prob", spreads=True)
def _log_prob(run: Interpreter, distribution: Instance, call: Call) -> Value:
    law, value = _law(run, distribution), tensor_or_any(run, call.get(0, "value"))
    shape = shapes.reduce(value.shape, range(-len(law.event), 0), False) if law.event else value.shape
    shape = ANY if law.batch == ANY else shapes.broadcast(shape, law.batch)
    result = derived(run, shape, [*law.tensors, value], "log_prob", holds=TRUE)
    # Categorical converts its value to int64, so it saves a copy of a value of any other dtype.
    is_kept = law.family in _SAVE_VALUE and (law.family != "Categorical" or value.dtype == "int")
    if is_kept and result.node is not None:
        trains = any_of(tensor.grad for tensor in law.tensors)
        save(result.node, value, trains & result.grad & run.saving, "log_prob")
    return result


@method(DISTRIBUTION, "entropy")
def _entropy(run: Interpreter, distribution: Instance, call: Call) -> Value:
    law = _law(run, distribution)
    return _depending_on(run, law, law.batch, law.spread, "entropy")


@function("torch.distributions.kl_divergence", "torch.distributions.kl.kl_divergence", arity=2)
def _kl_divergence(run: Interpreter, call: Call) -> Value:
    p, q = _law(run, call.args[0]), _law(run, call.args[1])
    return derived(run, shapes.broadcast(p.batch, q.batch), p.tensors + q.tensors, "kl", holds=TRUE)
