"""This is the op that turns `grad_y.T @ x_hat` into the gradients of a weight and of the norm
before it.

In PyTorch that takes a dozen small launches, which add up to as much as a pass over `grad_y`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.kernels.rowwise.tensors import UnfoldTensors
from normfuse.launch import rowwise
from normfuse.launch.devices import reason_for_torch
from normfuse.ops.dispatch.registration import RegisteredOp
from normfuse.reference.norms import Norm, statistics_dtype


class Arguments(NamedTuple):
    product: Tensor
    weight: Tensor
    sums: Tensor | None
    """These are the column sums of `grad_y`, which only a norm with a bias needs."""
    norm_weight: Tensor | None
    norm_bias: Tensor | None


class Unfolded(NamedTuple):
    """These are the weight's gradient, and in fp32 its share of those of the norm's parameters."""

    grad_weight: Tensor
    grad_norm_weight: Tensor
    grad_norm_bias: Tensor


def folded_gradient(grad_y: Tensor, x_hat: Tensor) -> Tensor:
    """Returns `grad_y.T @ x_hat`, which may be out of fp16's range until the gain has scaled it."""
    if grad_y.dtype != torch.float16:
        return grad_y.T @ x_hat
    if grad_y.is_cuda and grad_y.numel() and not torch.version.hip:
        return torch.mm(grad_y.T, x_hat, out_dtype=torch.float32)
    return grad_y.T.float() @ x_hat.float()


def unfold(product: Tensor, weight: Tensor, sums: Tensor | None, norm: Norm) -> Unfolded:
    return _op(Arguments(product, weight, sums, norm.weight, norm.bias))


def _fake(arguments: Arguments) -> Unfolded:
    product, weight = arguments.product, arguments.weight
    wide = statistics_dtype(product.dtype)
    vectors = (product.new_empty(product.shape[1], dtype=wide) for _ in range(2))
    return Unfolded(weight.new_empty(weight.shape), *vectors)


def _implementation(arguments: Arguments) -> Unfolded:
    outputs, weight = _fake(arguments), arguments.weight
    if arguments.product.numel() and not reason_for_torch(weight.device, weight.dtype):
        rowwise.unfold(UnfoldTensors(**arguments._asdict(), **outputs._asdict()))
        return outputs

    wide = outputs.grad_norm_weight.dtype
    product, weight = arguments.product.to(wide), weight.to(wide)
    sums = product.new_zeros(len(product)) if arguments.sums is None else arguments.sums
    total = product if arguments.norm_weight is None else product * arguments.norm_weight
    if arguments.norm_bias is not None:
        total = total + sums[:, None] * arguments.norm_bias
    outputs.grad_weight.copy_(total)
    outputs.grad_norm_weight.copy_((product * weight).sum(0))
    outputs.grad_norm_bias.copy_((sums[:, None] * weight).sum(0))
    return outputs


_op = RegisteredOp("unfold", Arguments, _implementation, _fake)
