"""What running some code may do, as far as findings go."""

from __future__ import annotations

from enum import Flag, auto
from typing import Protocol


class Effect(Flag):
    NONE = 0
    TENSORS = auto()  # it makes or uses a tensor or a module
    OPTIONS = auto()  # it defines command-line options
    REDUCTION = auto()  # a mean or a sum
    LOSS = auto()  # it uses one of torch's losses
    BACKWARD = auto()
    STEP = auto()
    CLEAR = auto()
    GRADIENT_ACCESS = auto()  # to a `.grad`
    MODE_SWITCH = auto()  # `train()` or `eval()`

    GRADIENTS = BACKWARD | STEP | CLEAR | GRADIENT_ACCESS
    ANY = TENSORS | OPTIONS | REDUCTION | LOSS | GRADIENTS


class Vocabulary(Protocol):
    """The index holds names. The libraries say what they mean."""

    @property
    def implicit_methods(self) -> frozenset[str]:
        """The methods that a library calls on the user's classes, such as `forward`."""

    @property
    def packages(self) -> frozenset[str]:
        """The top-level packages that are known by name and never read."""

    def effect_of_attribute(self, name: str) -> Effect:
        """The effect of using this attribute of an object whose type is not known."""

    def effect_of_external(self, dotted: str) -> Effect:
        """The effect of using a name from outside the project."""

    def effect_of_undefined(self, dotted: str) -> Effect:
        """The effect of using a name that nothing defines, as a pasted fragment does."""

    def effect_of_method(self, name: str) -> Effect:
        """The effect that a library adds to such a method, like the backward after `training_step`."""
