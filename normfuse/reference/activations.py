"""These are the activations and their derivatives, in plain PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.protocol.activation import OPS, Activation, ActivationChoice
from normfuse.reference.norms import statistics_dtype

aten = torch.ops.aten


def _taking_numbers(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda first, second: function(torch.as_tensor(first), torch.as_tensor(second))


_OPS = SimpleNamespace(**{name: getattr(torch, name) for name in OPS})
_OPS.maximum, _OPS.minimum = _taking_numbers(torch.maximum), _taking_numbers(torch.minimum)


class Pointwise(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """It takes the output's gradient and the input."""


POINTWISE = {
    "identity": Pointwise(lambda u: u, lambda grad, u: grad),
    "gelu": Pointwise(F.gelu, aten.gelu_backward),
    "gelu_tanh": Pointwise(
        partial(F.gelu, approximate="tanh"), partial(aten.gelu_backward, approximate="tanh")
    ),
    "relu": Pointwise(F.relu, lambda grad, u: aten.threshold_backward(grad, u, 0)),
    "relu2": Pointwise(lambda u: F.relu(u).square(), lambda grad, u: grad * (2 * F.relu(u))),
    "leaky_relu": Pointwise(
        F.leaky_relu, lambda grad, u: aten.leaky_relu_backward(grad, u, 0.01, False)
    ),
    "silu": Pointwise(F.silu, aten.silu_backward),
    "hardswish": Pointwise(F.hardswish, aten.hardswish_backward),
}
GATED: dict[ActivationChoice | None, str] = {
    "swiglu": "silu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_tanh",
}


def pointwise(choice: ActivationChoice) -> Pointwise:
    return POINTWISE[choice] if isinstance(choice, str) else own_pointwise(choice.activation)


def own_pointwise(own: Activation) -> Pointwise:
    return Pointwise(
        lambda u: evaluate(own.value, u).to(u.dtype),
        lambda grad, u: (grad * evaluate(own.slope, u)).to(grad.dtype),
    )


def evaluate(method: Callable[[Tensor, SimpleNamespace], Tensor | float], x: Tensor) -> Tensor:
    """Returns an `Activation`'s `value` or `slope`, in fp32 at least."""
    x = x.to(statistics_dtype(x.dtype))
    result = method(x, _OPS)
    if isinstance(result, (int, float)):
        return torch.full_like(x, result)
    shaped: Tensor = result.to(x.dtype).expand_as(x)
    return shaped


def activate(activation: ActivationChoice, inputs: Sequence[Tensor]) -> list[Tensor]:
    if activation in GATED:
        gate, up = inputs
        return [pointwise(GATED[activation]).forward(gate) * up]
    return [pointwise(activation).forward(u) for u in inputs]


def activate_backward(
    activation: ActivationChoice, grads: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """Returns the inputs' gradients. The identity needs no `inputs`."""
    if activation == "identity":
        return list(grads)
    if activation not in GATED:
        backward = pointwise(activation).backward
        return [g if g is None else backward(g, u) for g, u in zip(grads, inputs, strict=True)]
    gate, (grad,), (first, second) = pointwise(GATED[activation]), grads, inputs
    if grad is None:
        return [None, None]
    return [gate.backward(grad * second, first), grad * gate.forward(first)]


def as_written(activation: str | Activation, u: Tensor) -> Tensor:
    """Applies a pointwise one without its key, whose lookup would break a compiled graph."""
    if isinstance(activation, Activation):
        return own_pointwise(activation).forward(u)
    return POINTWISE[activation].forward(u)
