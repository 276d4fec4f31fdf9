"""This is the linear layer before a norm, `z = linear(x, weight, bias) + residual`, and its
gradients.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.launch import epilogues
from normfuse.launch.devices import reason_for_torch
from normfuse.launch.gemm import launch_gemm, operands_of
from normfuse.launch.layout import (
    as_rows,
    empty_statistics,
    optional_rows,
    statistics_rows,
    with_shape,
)
from normfuse.ops.dispatch.autograd import gradient_dtype, is_trained
from normfuse.ops.steps import checks, routing
from normfuse.ops.steps.norm_backward import sum_rows
from normfuse.ops.steps.normalize import Normalized, Wanted, normalize, prenorm_dtype
from normfuse.planning.few_rows import MOST_ROWS
from normfuse.planning.problem import Problem
from normfuse.protocol.config import FewRowsConfig, GemmConfig
from normfuse.reference.norms import Norm


class InputLinear(NamedTuple):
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
            inputs.shaped("residual", self.residual, self.shape)
        return inputs

    def cast(self, inputs: checks.Inputs) -> "InputLinear":
        bias = None if self.bias is None else inputs.cast(self.bias)
        return InputLinear(inputs.cast(self.x), inputs.cast(self.weight), bias, self.residual)

    def problem(
        self, dtype: torch.dtype, wanted: Wanted | None, post_residual: Tensor | None = None
    ) -> Problem:
        """Describes the GEMM with its norm, or without if nothing is `wanted` of that."""
        addends = self.residual, post_residual
        output_bytes = prenorm_dtype(dtype, self.residual).itemsize
        if wanted is not None:
            output_bytes = output_bytes * wanted.prenorm + wanted.dtype.itemsize
        width, k = self.weight.shape
        return Problem(
            rows=math.prod(self.x.shape[:-1]),
            k=k,
            widths=(width,),
            reduces_rows=wanted is not None,
            input_bytes=sum(addend.itemsize for addend in addends if addend is not None),
            output_bytes=output_bytes,
        )

    def run(self, config: GemmConfig | None) -> Tensor:
        """Returns `z` alone, as a matrix. Without a config, cuBLAS computes it."""
        x, residual = as_rows(self.x), optional_rows(self.residual)
        if config is None:
            product = F.linear(x, self.weight, self.bias)
            return product if residual is None else product.add_(residual)
        z, fusion = x.new_empty((x.shape[0], self.weight.shape[0])), epilogues.plain()
        arguments = operands_of(fusion, bias=self.bias, residual=residual, z=z)
        launch_gemm(fusion, config, [x], [self.weight], [arguments])
        return z

    def run_normalized(
        self,
        norm: Norm,
        wanted: Wanted,
        config: GemmConfig | None,
        post_residual: Tensor | None = None,
    ) -> Normalized:
        """Returns `norm(z) + post_residual`, as a matrix. Without a config it is unfused."""
        x, residual = as_rows(self.x), optional_rows(self.residual)
        post_residual = optional_rows(post_residual)
        if config is None:
            product = self._replace(residual=None).run(self._few_rows_config())
            return normalize(product, norm, wanted, x.dtype, residual, post_residual)

        shape = x.shape[0], self.weight.shape[0]
        y = x.new_empty(shape, dtype=wanted.dtype)
        z = x.new_empty(shape, dtype=prenorm_dtype(x.dtype, residual)) if wanted.prenorm else None
        stats = empty_statistics(norm.kind, x.shape[0], x) if wanted.statistics else None
        rstd, mean = statistics_rows(stats)
        fusion = epilogues.norm_forward(norm.kind)
        arguments = operands_of(
            fusion,
            bias=self.bias,
            norm_weight=norm.weight,
            norm_bias=norm.bias,
            residual=residual,
            post_residual=post_residual,
            y=y,
            z=z,
            eps=norm.eps,
            rstd=rstd,
            mean=mean,
        )
        launch_gemm(fusion, config, [x], [self.weight], [arguments])
        return Normalized(y, z, stats)

    def _few_rows_config(self) -> FewRowsConfig | None:
        """Returns the tiling, if the GEMM for few rows is to take cuBLAS's place before a norm."""
        x, (width, k) = self.x, self.weight.shape
        rows = math.prod(x.shape[:-1])
        if rows > MOST_ROWS or reason_for_torch(x.device, x.dtype, width):
            return None
        config = routing.plan_gemm(x.device, x.dtype, Problem(rows, k, (width,))).config
        return config if isinstance(config, FewRowsConfig) else None

    def saved(self) -> "SavedInputLinear":
        needs_product = is_trained(self.x) or is_trained(self.weight) or is_trained(self.bias)
        dtype = self.x.dtype
        return SavedInputLinear(
            x=self.x if is_trained(self.weight) else None,
            weight=self.weight if is_trained(self.x) else None,
            leading=self.x.shape[:-1],
            trains_bias=is_trained(self.bias),
            residual_dtype=gradient_dtype(self.residual),
            z_dtype=prenorm_dtype(dtype, self.residual) if is_trained(self.residual) else None,
            rounded_z_dtype=dtype if needs_product else None,
        )


class SavedInputLinear(NamedTuple):
    """Backward keeps this of an `InputLinear`. What no wanted gradient needs is `None`."""

    x: Tensor | None
    weight: Tensor | None
    leading: torch.Size
    trains_bias: bool
    residual_dtype: torch.dtype | None
    z_dtype: torch.dtype | None
    """The residual takes `z`'s gradient in this dtype."""
    rounded_z_dtype: torch.dtype | None
    """The GEMMs take it in this one."""

    @property
    def is_trained(self) -> bool:
        return self.z_dtype is not None or self.rounded_z_dtype is not None

    def gradients(self, grad_z: Tensor | None, rounded: Tensor | None) -> dict[str, Tensor | None]:
        """Takes `z`'s gradient as a matrix, in one or both of the dtypes."""
        grads: dict[str, Tensor | None] = {}
        if rounded is None and grad_z is not None and self.rounded_z_dtype:
            rounded = grad_z.to(self.rounded_z_dtype)
        if rounded is not None:
            if self.weight is not None:
                grads["x"] = with_shape(
                    rounded @ self.weight, (*self.leading, self.weight.shape[1])
                )
            if self.x is not None:
                grads["weight"] = rounded.T @ as_rows(self.x)
            if self.trains_bias:
                grads["bias"] = sum_rows(rounded).to(rounded.dtype)
        if grad_z is not None and self.residual_dtype:
            shape = *self.leading, grad_z.shape[1]
            grads["residual"] = grad_z.to(self.residual_dtype).reshape(shape)
        return grads
