"""A norm on its own, by the standalone kernel or by PyTorch: a step of the unfused routes."""

from typing import NamedTuple

import torch
from torch import Tensor

from normfuse import reference
from normfuse.ops import routes, rowwise
from normfuse.ops.layout import empty_statistics, empty_with_tma_rows
from normfuse.reference import Norm


class Normalized(NamedTuple):
    y: Tensor
    z: Tensor | None
    stats: Tensor | None


class Wanted(NamedTuple):
    """The dtype of a norm's output, and whether to keep its input and its statistics too."""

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
    """`z = x + residual` and `y = norm(z) + post_residual`, for an op that computes in `dtype`."""
    if not x.numel() or routes.reason_for_torch(x.device, dtype, x.shape[1]):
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
    rowwise.norm_forward(norm, x, (residual, post_residual), y, z, stats)
    return Normalized(y, x if wanted.prenorm and residual is None else z, stats)
