"""The op that turns `grad_y.T @ unit` into the gradients of a weight and of the norm before it.

In PyTorch that takes a dozen small launches, which add up to as much as a pass over `grad_y`.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normfuse import jit, reference
from normfuse.ops import registration, routes
from normfuse.ops.layout import DTYPE_NAMES
from normfuse.ops.replay import launch
from normfuse.reference import Norm

Optional = Tensor | None


@dataclass(frozen=True)
class UnfoldSpec:
    dtypes: tuple[str | None, ...]

    def __str__(self) -> str:
        return f"unfold (weights' gradients), {self.dtypes[1]}"

    def entry_point(self) -> tuple[Any, tuple[Any, ...]]:
        from normfuse.kernels.unfold import Unfold, fake_arguments

        return Unfold(), fake_arguments(self.dtypes)


def folded_gradient(grad_y: Tensor, unit: Tensor) -> Tensor:
    """`grad_y.T @ unit`. It may be out of fp16's range until the norm's weight has scaled it."""
    if grad_y.dtype != torch.float16:
        return grad_y.T @ unit
    if grad_y.is_cuda and grad_y.numel() and not torch.version.hip:
        return torch.mm(grad_y.T, unit, out_dtype=torch.float32)
    return grad_y.T.float() @ unit.float()


def unfold(product: Tensor, weight: Tensor, sums: Optional, norm: Norm) -> tuple[Tensor, ...]:
    """The gradients of `weight`, and in fp32 its share of those of the norm's weight and bias.

    `sums` are the column sums of `grad_y`, which only a norm with a bias needs.
    """
    gradients: tuple[Tensor, ...] = _op(product, weight, sums, norm.weight, norm.bias)
    return gradients


def _fake(product: Tensor, weight: Tensor, *_: Optional) -> tuple[Tensor, ...]:
    wide = reference.statistics_dtype(product.dtype)
    vectors = (product.new_empty(product.shape[1], dtype=wide) for _ in range(2))
    return weight.new_empty(weight.shape), *vectors


def _implementation(*inputs: Any) -> tuple[Tensor, ...]:
    product, weight, sums, norm_weight, norm_bias = inputs
    outputs = _fake(product, weight)
    if product.numel() and not routes.reason_for_torch(weight.device, weight.dtype, 0):
        tensors = *inputs, *outputs
        dtypes = tuple(None if tensor is None else DTYPE_NAMES[tensor.dtype] for tensor in tensors)
        launch(_prepare(dtypes)[0], product, tensors)
        return outputs

    product, weight = product.to(outputs[1].dtype), weight.to(outputs[1].dtype)
    sums = product.new_zeros(len(product)) if sums is None else sums
    total = product if norm_weight is None else product * norm_weight
    total = total if norm_bias is None else total + sums[:, None] * norm_bias
    results = total, (product * weight).sum(0), (sums[:, None] * weight).sum(0)
    return tuple(map(torch.Tensor.copy_, outputs, results))


@functools.cache
def _prepare(dtypes: tuple[str | None, ...]) -> tuple[jit.Kernel]:
    return (jit.kernel(UnfoldSpec(dtypes)),)


_op = registration.register(
    "unfold(Tensor product, Tensor weight, Tensor? sums, Tensor? norm_weight, Tensor? norm_bias)"
    " -> (Tensor, Tensor, Tensor)",
    _implementation,
    _fake,
)
