"""This is the base of a user's own activation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, TypeAlias

OPS = (
    *("abs", "clamp", "cos", "erf", "exp", "log", "log1p", "maximum", "minimum", "reciprocal"),
    *("relu", "round", "rsqrt", "sigmoid", "sin", "sqrt", "tanh", "where"),
)


@dataclass(frozen=True)
class Activation(ABC):
    """This is a pointwise function and its derivative, for the `activation` of any op.

    Subclass it as a frozen dataclass, whose fields are compiled in. Write both methods with
    arithmetic, comparisons and the functions of `ops`, which are named as in torch: abs, clamp,
    cos, erf, exp, log, log1p, maximum, minimum, reciprocal, relu, round, rsqrt, sigmoid, sin, sqrt,
    tanh and where. The same code then runs on registers in the kernels, and on tensors elsewhere.
    """

    @abstractmethod
    def value(self, x: Any, ops: Any) -> Any:
        """Returns the function of `x`, which is fp32 or wider. It must be finite at zero."""

    @abstractmethod
    def slope(self, x: Any, ops: Any) -> Any:
        """Returns its derivative. The first use checks it against `value`."""


@dataclass(frozen=True)
class KeyedActivation:
    """This is a user's activation inside a spec, where its key alone identifies it."""

    key: str
    activation: Activation = field(compare=False)

    def __repr__(self) -> str:
        return repr(self.key)

    def __str__(self) -> str:
        return self.key


ActivationChoice: TypeAlias = str | KeyedActivation
"""It is the name of a built-in activation, or a user's own."""
