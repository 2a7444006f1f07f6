"""A layer gets an input of a size or dtype that it was not built for.

A layer fixes the width of its input when it is built. A flatten, a `cat` or a bidirectional RNN makes the
tensor wider than the layer before it, and a convolution or a norm wants its channels in dimension 1. Weights
are float32, whereas numpy makes float64 and images load as uint8. An `Embedding` takes integers.

What PyTorch raises depends on the layer:

- `Linear`, attention: "mat1 and mat2 shapes cannot be multiplied", "was expecting embedding dimension of"
- Convolution: "expected input … to have … channels, but got … channels instead", "(batched) input to … but
  got input of size"
- Norm: "should contain … elements not", "Given normalized_shape", "Expected weight to be a vector of size
  equal to the number of channels in input", "expected input's size at dim=1 to match num_features",
  "expected 4D input (got", "expected 2D or 3D input (got"
- RNN: "input.size(-1) must be equal to input_size", "input has inconsistent input_size", "Expected input to
  be 2D or 3D"
- Any, for a dtype: "mat1 and mat2 must have the same dtype", "expected m1 and m2 to have the same dtype",
  "expected scalar type … but found", "mixed dtype (CPU)", "Input type … and bias type … should be the same",
  "Input type … and weight type … should be the same", "RNN input dtype … does not match weight dtype"
- `Embedding`: "Expected tensor for argument #1 'indices' to have one of the following scalar types"

Wrong:

```python
head = nn.Linear(3, 2)
head(torch.cat([model(x), x], dim=1)).sum().backward()
```

Right:

```python
head = nn.Linear(7, 2)
head(torch.cat([model(x), x], dim=1)).sum().backward()
```

A size that is unknown gets no finding. Nor does a dtype that autocast would accept, or float64 if unknown
code may have cast the model.

Fixes: build the layer for the size that arrives, or the layer before it for the size that is wanted; move or
flatten dimensions; cast the input with `.float()` or `.long()`. All are unsafe, since only you know which
side is the one that you meant.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics import mismatches
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.phrases import named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.domain import multiples, shapes
from gradsight.domain.mismatches import LayerMisfit, LayerMismatch
from gradsight.domain.shapes import Dim
from gradsight.domain.trace import Trace
from gradsight.fixes import casts, rewrites
from gradsight.libraries.torch.layer_inputs import INTAKES
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, callee_name

_EXPLAINED = (
    "mat1 and mat2 shapes cannot be multiplied",
    "was expecting embedding dimension of",
    "expected input … to have … channels, but got … channels instead",
    "(batched) input to … but got input of size",
    "should contain … elements not",
    "Given normalized_shape",
    "Expected weight to be a vector of size equal to the number of channels in input",
    "expected input's size at dim=1 to match num_features",
    "expected 4D input (got",
    "expected 2D or 3D input (got",
    "input.size(-1) must be equal to input_size",
    "input has inconsistent input_size",
    "Expected input to be 2D or 3D",
    "mat1 and mat2 must have the same dtype",
    "expected m1 and m2 to have the same dtype",
    "expected scalar type … but found",
    "mixed dtype (CPU)",
    "Input type … and bias type … should be the same",
    "Input type … and weight type … should be the same",
    "RNN input dtype … does not match weight dtype",
    "Expected tensor for argument #1 'indices' to have one of the following scalar types",
)
_FROM_DATA = ("from_numpy", "tensor", "as_tensor")
_CHANNELS_FIRST = {3: ".transpose(1, 2)", 4: ".permute(0, 3, 1, 2)", 5: ".permute(0, 4, 1, 2, 3)"}


@dataclass(frozen=True)
class MismatchedInput(Fault):
    misfit: LayerMisfit


def detect(trace: Trace) -> Iterator[MismatchedInput]:
    """A layer is reported at its first call, and a tensor at the first layer that refuses it."""
    seen: set[object] = set()
    for event, verdict in mismatches.verdicts(trace, LayerMismatch, lambda event: event.misfit.built_at):
        misfit = event.misfit
        causes: set[object] = {misfit.built_at, (event.at.entry, misfit.given[:2], misfit.wanted)}
        causes |= {(misfit.sized_at, misfit.arrives)} if misfit.sized_at else set()
        causes |= {misfit.shared_with} if misfit.shared_with else set()
        if misfit.problem == "size":  # a second layer with the same two sizes most likely gets the same data
            causes.add((event.at.entry, misfit.arrives, misfit.wanted))
        if seen.isdisjoint(causes):
            yield MismatchedInput(event.at.site, verdict, misfit)
        seen |= causes


def _size(size: Dim) -> str:
    text, default = multiples.describe(size), multiples.default_of(size)
    if isinstance(size, int) or (default and "?" in text):
        return str(default)
    if "?" in text:
        return f"a multiple of {multiples.factored(size)[1]}"
    return f"`{text}`" + (f" = {default}" if default else "")


def render(fault: MismatchedInput) -> Wording:
    misfit = fault.misfit
    given, layer = named(misfit.given.code, "its input"), f"`{misfit.layer}`"
    layer = f"the {layer} built on {misfit.built_at.place(fault.site)}"
    links = [Link(misfit.built_at, "the layer is built here")]
    shape = multiples.render(misfit.given.shape)
    if misfit.problem == "size":
        what = "features" if INTAKES[misfit.layer].axis == -1 else "channels"
        if misfit.shared_with is not None:
            problem = (
                f"{layer} takes {_size(misfit.wanted)} {what}, but {given} also goes into the layer built on "
                f"{misfit.shared_with.place(fault.site)}, which takes {_size(misfit.arrives)}."
            )
            return Wording(
                problem, [*links, Link(misfit.shared_with, "the other layer is built here")], misfit.error
            )
        problem = (
            f"{layer} takes {_size(misfit.wanted)} {what}, but {given} has {_size(misfit.arrives)}: "
            f"its shape is {shape}."
        )
        links.append(Link(misfit.sized_at or misfit.given.made_at, f"the {what} that arrive come from here"))
        return Wording(problem, links, misfit.error)
    if misfit.problem == "rank":
        ranks = " or ".join(map(str, INTAKES[misfit.layer].ranks))
        problem = f"{layer} takes {ranks} axes, but {given} has shape {shape}."
    else:
        wants = (
            "takes integer indices"
            if misfit.layer == "Embedding"
            else f"has {misfit.weights or 'float'} weights"
        )
        problem = f"{layer} {wants}, but {given} is {misfit.given.dtype}."
    return Wording(problem, [*links, Link(misfit.given.made_at, "the input is made here")], misfit.error)


def fixes(fault: MismatchedInput) -> Iterator[Fix | None]:
    misfit, code = fault.misfit, fault.misfit.given.code
    if misfit.problem == "dtype":
        yield _cast(misfit)
    elif misfit.shared_with is not None:
        return  # either layer may be the wrong one
    elif misfit.problem == "size" and (suffix := _rearrangement(misfit)):
        yield code and rewrites.appending(f"Rearrange {named(code)} with `{suffix}`", code, suffix)
    elif misfit.problem == "size":
        intake = INTAKES[misfit.layer]
        if callee_name(misfit.built_at.node) == misfit.layer:
            size = argument(misfit.built_at, intake.position, intake.argument)
            yield _resized("this layer for the size that arrives", size, misfit.wanted, misfit.arrives)
        if misfit.sized_at and callee_name(misfit.sized_at.node) in ("Linear", "Conv1d", "Conv2d", "Conv3d"):
            size = argument(misfit.sized_at, 1, "out_features", "out_channels")
            yield _resized(
                "the layer before for the size that is wanted", size, misfit.arrives, misfit.wanted
            )


def _cast(misfit: LayerMisfit) -> Fix | None:
    given = misfit.given
    if misfit.layer == "Embedding":
        return given.code and casts.cast(given.code, "long", "that it holds whole numbers")
    method = "double" if misfit.weights == "float64" else "float"
    if given.made_at and callee_name(given.made_at.node) in _FROM_DATA and given.dtype.startswith("float"):
        return casts.cast(given.made_at, method, "its precision")
    check = "whether it needs scaling" if given.dtype == "uint8" else "its precision"
    return given.code and casts.cast(given.code, method, check)


def _rearrangement(misfit: LayerMisfit) -> str:
    """The call, such as `.transpose(1, 2)`, that moves the wanted size to the axis that the layer reads."""
    shape, wanted = misfit.given.shape, misfit.wanted
    if (shapes.rank(shape) or 0) < 3:
        return ""
    if INTAKES[misfit.layer].axis != -1:
        if wanted == 1 and len(shape) == -INTAKES[misfit.layer].axis and shape[-1] != 1:
            return ".unsqueeze(1)"  # torch takes a batch without a channel axis for a single sample
        is_last = shape[-1] == wanted and shape[-2] != wanted and misfit.sized_at is None
        return _CHANNELS_FIRST.get(len(shape), "") if is_last else ""
    if misfit.layer == "Linear" and shapes.count(shape[1:]) == wanted:
        return ".flatten(1)"
    return ".transpose(1, 2)" if len(shape) == 3 and shape[1] == wanted and misfit.sized_at is None else ""


def _resized(what: str, code: Site | None, old: Dim, new: Dim) -> Fix | None:
    """Change a size argument. A literal is replaced; a variable is kept, and can only be doubled."""
    if code is None or isinstance(code.node, ast.Tuple | ast.List):
        return None
    (old_unit, old_factor), (new_unit, new_factor) = multiples.factored(old), multiples.factored(new)
    are_numbers = isinstance(old, int) and isinstance(new, int)
    if not any(isinstance(node, ast.Name) for node in ast.walk(code.node)):
        text = str(new) if isinstance(new, int) else ""
    elif (are_numbers or old_unit is new_unit is not None) and old_factor and new_factor == 2 * old_factor:
        text = f"2 * {rewrites.as_operand(code)}"
    else:
        text = ""
    return Fix(f"Build {what}: `{text}`", (rewrites.replace(code, text),)) if text else None


RULE = Rule(
    name="layer-input-mismatch",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    explains=_EXPLAINED,
)
