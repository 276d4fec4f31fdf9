"""The linear layer before a norm, `z = linear(x, weight, bias) + residual`, and its gradients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse import jit
from normfuse.config import GemmConfig
from normfuse.cost import Problem
from normfuse.ops import checks
from normfuse.ops.gemm_launch import gemm
from normfuse.ops.layout import as_rows, empty_statistics, optional_rows, statistics_rows
from normfuse.ops.norm_backward import sum_rows
from normfuse.ops.normalize import Normalized, Wanted, normalize, prenorm_dtype
from normfuse.reference import Norm


class Producer(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.weight.shape[0]

    def check(self, suffix: str = "") -> checks.Inputs:
        inputs = checks.Inputs(self.x)
        inputs.weight(f"weight{suffix}", self.weight, self.x.shape[-1])
        inputs.optional(f"bias{suffix}", self.bias, self.weight.shape[:1], may_be_fp32=False)
        if self.residual is not None:
            inputs.optional("residual", self.residual, self.shape)
        return inputs

    def cast(self, inputs: checks.Inputs) -> "Producer":
        if not inputs.autocast:
            return self
        x, weight, bias = map(inputs.cast, self[:3])
        return Producer(x, weight, bias, self.residual)

    def problem(
        self, dtype: torch.dtype, wanted: Wanted | None, post_residual: Tensor | None = None
    ) -> Problem:
        """With the norm, or if nothing is `wanted` of it, without."""
        input_bytes = sum(t.itemsize for t in (self.residual, post_residual) if t is not None)
        output_bytes = prenorm_dtype(dtype, self.residual).itemsize
        if wanted is not None:
            output_bytes = output_bytes * wanted.prenorm + wanted.dtype.itemsize
        rows, (width, depth) = math.prod(self.x.shape[:-1]), self.weight.shape
        return Problem(rows, depth, (width,), wanted is not None, None, input_bytes, output_bytes)


def produce(producer: Producer, config: GemmConfig | None) -> Tensor:
    """`z` alone, as a matrix. Without a config, by cuBLAS."""
    x, weight, bias, residual = (
        as_rows(producer.x),
        *producer[1:3],
        optional_rows(producer.residual),
    )
    if config is None:
        product = F.linear(x, weight, bias)
        return product if residual is None else product.add_(residual)
    z = x.new_empty((x.shape[0], weight.shape[0]))
    gemm(jit.fusion("plain", "Plain"), config, [x], [weight], [(bias, residual, z)])
    return z


def produce_normalized(
    producer: Producer,
    norm: Norm,
    wanted: Wanted,
    config: GemmConfig | None,
    post_residual: Tensor | None = None,
) -> Normalized:
    """`norm(z) + post_residual`, as a matrix. Without a config, unfused."""
    x, (weight, bias) = as_rows(producer.x), producer[1:3]
    addends = optional_rows(producer.residual), optional_rows(post_residual)
    if config is None:
        return normalize(F.linear(x, weight, bias), norm, wanted, x.dtype, *addends)

    shape = x.shape[0], weight.shape[0]
    y = x.new_empty(shape, dtype=wanted.dtype)
    z = x.new_empty(shape, dtype=prenorm_dtype(x.dtype, addends[0])) if wanted.prenorm else None
    stats = empty_statistics(norm.kind, shape[0], x) if wanted.statistics else None
    arguments = bias, norm.weight, norm.bias, *addends, y, z, norm.eps, *statistics_rows(stats)
    gemm(jit.fusion("norm_forward", "NormForward", norm.kind), config, [x], [weight], [arguments])
    return Normalized(y, z, stats)


class ProducerBackward:
    """What autograd remembers of a `Producer`, beside the tensors in `to_save`."""

    def __init__(self, producer: Producer, needed: Sequence[bool]) -> None:
        self._needed, self._leading = needed, producer.x.shape[:-1]
        self._residual_dtype = None if producer.residual is None else producer.residual.dtype
        dtype = producer.x.dtype
        self.z_dtype = prenorm_dtype(dtype, producer.residual) if needed[3] else None
        self.rounded_z_dtype = dtype if any(needed[:3]) else None

    def to_save(self, producer: Producer) -> tuple[Tensor | None, Tensor | None]:
        return producer.x if self._needed[1] else None, producer.weight if self._needed[0] else None

    def gradients(
        self, x: Tensor, weight: Tensor, grad_z: Tensor | None, rounded: Tensor | None
    ) -> list[Tensor | None]:
        """Of the producer's four tensors, given `z`'s as a matrix in one or both dtypes."""
        grads: list[Tensor | None] = [None] * 4
        if rounded is None and grad_z is not None and self.rounded_z_dtype:
            rounded = grad_z.to(self.rounded_z_dtype)
        if rounded is not None:
            if self._needed[0]:
                grads[0] = (rounded @ weight).view(*self._leading, weight.shape[1])
            grads[1] = rounded.T @ as_rows(x) if self._needed[1] else None
            grads[2] = sum_rows(rounded).to(rounded.dtype) if self._needed[2] else None
        if grad_z is not None and self._needed[3]:
            grads[3] = grad_z.to(self._residual_dtype).reshape(*self._leading, grad_z.shape[1])
        return grads
