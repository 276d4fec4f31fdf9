"""The steps of every op in plain PyTorch: the specification, and the `torch` route."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse import registry
from normfuse.activation import OPS, Activation

aten = torch.ops.aten
_OPS = SimpleNamespace(**{name: getattr(torch, name) for name in OPS})


class Norm(NamedTuple):
    kind: str
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    @property
    def is_affine(self) -> bool:
        return self.weight is not None or self.bias is not None

    def without_parameters(self) -> "Norm":
        return Norm(self.kind, None, None, self.eps)


class Pointwise(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """From the output's gradient and the input."""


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
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def pointwise(name: str) -> Pointwise:
    """By a built-in name, or the key of the user's own."""
    if name in POINTWISE:
        return POINTWISE[name]
    return own_pointwise(registry.lookup(name))


def own_pointwise(own: Activation) -> Pointwise:
    return Pointwise(
        lambda u: evaluate(own.value, u).to(u.dtype),
        lambda grad, u: (grad * evaluate(own.slope, u)).to(grad.dtype),
    )


def evaluate(method: Callable[[Tensor, Any], Any], x: Tensor) -> Tensor:
    """An `Activation`'s `value` or `slope`, in fp32 at least."""
    x = x.to(statistics_dtype(x.dtype))
    result = method(x, _OPS)
    if isinstance(result, (int, float)):
        return torch.full_like(x, result)
    shaped: Tensor = result.to(x.dtype).expand_as(x)
    return shaped


def activate(activation: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    if activation in GATED:
        return [pointwise(GATED[activation]).forward(inputs[0]) * inputs[1]]
    return [pointwise(activation).forward(u) for u in inputs]


def activate_backward(
    activation: str, grads: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """The inputs' gradients. The identity needs no `inputs`."""
    if activation == "identity":
        return list(grads)
    if activation not in GATED:
        backward = pointwise(activation).backward
        return [g if g is None else backward(g, u) for g, u in zip(grads, inputs, strict=True)]
    gate, (grad,), (first, second) = pointwise(GATED[activation]), grads, inputs
    if grad is None:
        return [None, None]
    return [gate.backward(grad * second, first), grad * gate.forward(first)]


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def normalize(z: Tensor, norm: Norm, dtype: torch.dtype, addend: Tensor | None) -> Tensor:
    """`norm(z) * weight + bias + addend` for a matrix, rounded once, to `dtype`."""
    # PyTorch's own norms are quicker where one call does it all. Its LayerNorm on the CPU is not
    # among them: it leaves a residue in constant rows.
    if addend is None and all(t is None or t.dtype == dtype for t in (z, norm.weight, norm.bias)):
        if norm.kind == "layer" and z.is_cuda:
            return F.layer_norm(z, z.shape[1:], norm.weight, norm.bias, norm.eps).to(dtype)
        if norm.kind == "rms" and norm.bias is None:
            return F.rms_norm(z, z.shape[1:], norm.weight, norm.eps).to(dtype)
    return add(apply_affine(unit_rows(z, statistics(z, norm)), norm), addend).to(dtype)


def statistics(z: Tensor, norm: Norm) -> Tensor:
    """For a matrix: `rstd`, and for LayerNorm the mean too, stacked."""
    z = z.to(statistics_dtype(z.dtype))
    if norm.kind == "rms":
        return torch.rsqrt(z.square().mean(1) + norm.eps)[None]
    mean = z.mean(1)
    mean = mean + (z - mean[:, None]).mean(1)  # Exact for a constant row, as the first may not be.
    return torch.stack([torch.rsqrt((z - mean[:, None]).square().mean(1) + norm.eps), mean])


def unit_rows(z: Tensor, stats: Tensor) -> Tensor:
    """The norm without its weight and bias, not yet rounded."""
    return (z if len(stats) == 1 else z - stats[1, :, None]) * stats[0, :, None]


def apply_affine(unit: Tensor, norm: Norm) -> Tensor:
    return add(unit if norm.weight is None else unit * norm.weight, norm.bias)


def unit_rows_backward(grad: Tensor, unit: Tensor, rstd: Tensor, kind: str) -> Tensor:
    if kind == "layer":
        grad = grad - grad.mean(1, keepdim=True)
    return (grad - unit * (grad * unit).mean(1, keepdim=True)) * rstd[:, None]


def add(total: Tensor, term: Tensor | None) -> Tensor:
    return total if term is None else total + term
