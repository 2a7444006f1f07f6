"""What the names in the index mean: which of them stand for tensors, a backward, a step or a clearing."""

from __future__ import annotations

import sys
from functools import cache, lru_cache

from gradsight.index.effects import Effect
from gradsight.libraries.torch import losses, tensors

OWNED_PACKAGES = frozenset(
    "torch numpy tqdm transformers accelerate lightning pytorch_lightning einops".split()
)
# What the names of a pasted fragment stand for.
CONVENTIONS = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "optim": "torch.optim",
    "Variable": "torch.autograd.Variable",
}
_METHODS = {"forward": Effect.TENSORS, "training_step": Effect.TENSORS | Effect.BACKWARD}
IMPLICIT_METHODS = frozenset(_METHODS)

_ATTRIBUTES = {
    "backward": Effect.BACKWARD,
    "manual_backward": Effect.BACKWARD,
    "mean": Effect.REDUCTION,
    "sum": Effect.REDUCTION,
    "step": Effect.STEP,
    "zero_grad": Effect.CLEAR,
    "grad": Effect.GRADIENT_ACCESS,
    **dict.fromkeys("forward parameters named_parameters requires_grad data".split(), Effect.NONE),
}
_DIFFERENTIATE = ("torch.autograd.grad", "torch.autograd.backward")
# No call into these makes a tensor. Any other package may hold a model or a loss.
_WITHOUT_TENSORS = frozenset("numpy tqdm matplotlib sklearn scipy pandas cv2 PIL yaml loguru".split())
# A method that Python's own types have too, such as `split`, never shows that something is a tensor.
_COMMON = frozenset(name for kind in (str, list, dict, set) for name in dir(kind))


@cache
def effect_of_attribute(name: str) -> Effect:
    if name in ("train", "eval"):
        return Effect.MODE_SWITCH
    if name in _ATTRIBUTES:
        return _ATTRIBUTES[name] | Effect.TENSORS
    return Effect.TENSORS if name not in _COMMON and tensors.method_named(name) else Effect.NONE


@lru_cache(maxsize=4096)
def effect_of_external(dotted: str) -> Effect:
    package = dotted.partition(".")[0]
    if package == "argparse":
        return Effect.OPTIONS
    if package in _WITHOUT_TENSORS or package in sys.stdlib_module_names:
        return Effect.NONE
    if dotted in _DIFFERENTIATE:
        return Effect.TENSORS | Effect.BACKWARD
    return Effect.TENSORS | (Effect.LOSS if package == "torch" and _is_loss(dotted) else Effect.NONE)


def _is_loss(dotted: str) -> bool:
    name = dotted.rpartition(".")[2]
    return any(name in (spec.function, spec.module) for spec in losses.SPECS)


def effect_of_undefined(dotted: str) -> Effect:
    name, dot, rest = dotted.partition(".")
    return effect_of_external(CONVENTIONS[name] + dot + rest) if name in CONVENTIONS else Effect.NONE


def effect_of_method(name: str) -> Effect:
    return _METHODS.get(name, Effect.NONE)
