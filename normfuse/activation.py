"""The base of a user's own activation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

OPS = "abs cos erf exp log log1p reciprocal relu rsqrt sigmoid sin sqrt tanh where".split()  # noqa: SIM905


@dataclass(frozen=True)
class Activation(ABC):
    """A pointwise function and its derivative, for the `activation` of any op.

    Subclass it as a frozen dataclass, whose fields are compiled in. Write both methods with
    arithmetic, comparisons and the functions of `ops`, which are named as in torch: abs, cos, erf,
    exp, log, log1p, reciprocal, relu, rsqrt, sigmoid, sin, sqrt, tanh and where. The same code then
    runs on registers inside the kernels, and on tensors elsewhere.
    """

    @abstractmethod
    def value(self, x: Any, ops: Any) -> Any:
        """The function of `x`, which is fp32 or wider. It must be finite at zero."""

    @abstractmethod
    def slope(self, x: Any, ops: Any) -> Any:
        """Its derivative. The first use checks it against `value`."""
