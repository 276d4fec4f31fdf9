"""The unfused routes run a norm on its own, by the standalone kernel or by PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.kernels.rowwise.tensors import NormForwardTensors
from normfuse.launch import rowwise
from normfuse.launch.devices import reason_for_torch
from normfuse.launch.layout import empty_statistics, empty_with_tma_rows, statistics_rows
from normfuse.reference import norms as reference
from normfuse.reference.norms import Norm


class Normalized(NamedTuple):
    y: Tensor
    z: Tensor | None
    stats: Tensor | None


class Wanted(NamedTuple):
    """It gives the dtype of a norm's output, and says whether to keep its input and statistics."""

    dtype: torch.dtype
    prenorm: bool = False
    statistics: bool = False
    padded: bool = False
    """Only our GEMM will read the output, so its rows lie as TMA needs them."""


def prenorm_dtype(dtype: torch.dtype, residual: Tensor | None) -> torch.dtype:
    return (
        dtype if residual is None or residual.dtype == dtype else reference.statistics_dtype(dtype)
    )


def normalize(
    x: Tensor,
    norm: Norm,
    wanted: Wanted,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    post_residual: Tensor | None = None,
) -> Normalized:
    """Computes `z = x + residual` and `y = norm(z) + post_residual`, for an op in `dtype`."""
    if not x.numel() or reason_for_torch(x.device, dtype, x.shape[1]):
        total = reference.add(x, residual)
        return Normalized(
            reference.normalize(total, norm, wanted.dtype, post_residual).contiguous(),
            total.contiguous() if wanted.prenorm else None,
            reference.statistics(total, norm) if wanted.statistics else None,
        )

    if wanted.padded:
        y = empty_with_tma_rows(x.shape[0], x.shape[1], x, wanted.dtype)
    else:
        y = x.new_empty(x.shape, dtype=wanted.dtype)
    z = None
    if wanted.prenorm and residual is not None:
        z = x.new_empty(x.shape, dtype=prenorm_dtype(x.dtype, residual))
    stats = empty_statistics(norm.kind, x.shape[0], x) if wanted.statistics else None
    rstd, mean = statistics_rows(stats)
    tensors = NormForwardTensors(
        x=x,
        residual=residual,
        post_residual=post_residual,
        weight=norm.weight,
        bias=norm.bias,
        y=y,
        z=z,
        rstd=rstd,
        mean=mean,
    )
    rowwise.norm_forward(tensors, norm.kind, norm.eps)
    return Normalized(y, x if wanted.prenorm and residual is None else z, stats)
