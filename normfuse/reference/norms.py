"""These are the norms and their backward, in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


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


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def normalize(z: Tensor, norm: Norm, dtype: torch.dtype, addend: Tensor | None) -> Tensor:
    """Returns `norm(z) * weight + bias + addend` for a matrix, rounded once, to `dtype`."""
    # PyTorch's own norms are quicker where one call does it all. Its LayerNorm on the CPU is not
    # among them: it leaves a residue in constant rows.
    if addend is None and all(t is None or t.dtype == dtype for t in (z, norm.weight, norm.bias)):
        if norm.kind == "layer" and z.is_cuda:
            return F.layer_norm(z, z.shape[1:], norm.weight, norm.bias, norm.eps).to(dtype)
        if norm.kind == "rms" and norm.bias is None:
            return F.rms_norm(z, z.shape[1:], norm.weight, norm.eps).to(dtype)
    return add(apply_affine(standardize(z, statistics(z, norm)), norm), addend).to(dtype)


def statistics(z: Tensor, norm: Norm) -> Tensor:
    """Returns a matrix's `rstd`, and for LayerNorm the mean too, stacked."""
    z = z.to(statistics_dtype(z.dtype))
    if norm.kind == "rms":
        return torch.rsqrt(z.square().mean(1) + norm.eps)[None]
    mean = z.mean(1)
    mean = mean + (z - mean[:, None]).mean(1)  # Exact for a constant row, as the first may not be.
    return torch.stack([torch.rsqrt((z - mean[:, None]).square().mean(1) + norm.eps), mean])


def rstd_and_mean(stats: Tensor) -> tuple[Tensor, Tensor | None]:
    """Takes apart what `statistics` stacked. An RMSNorm has no mean."""
    return stats[0], stats[1] if stats.shape[0] > 1 else None


def standardize(z: Tensor, stats: Tensor) -> Tensor:
    """Returns the norm without its weight and bias, not yet rounded."""
    rstd, mean = rstd_and_mean(stats)
    return (z if mean is None else z - mean[:, None]) * rstd[:, None]


def apply_affine(x_hat: Tensor, norm: Norm) -> Tensor:
    return add(x_hat if norm.weight is None else x_hat * norm.weight, norm.bias)


def standardize_backward(grad: Tensor, x_hat: Tensor, rstd: Tensor, kind: str) -> Tensor:
    if kind == "layer":
        grad = grad - grad.mean(1, keepdim=True)
    return (grad - x_hat * (grad * x_hat).mean(1, keepdim=True)) * rstd[:, None]


def add(total: Tensor, term: Tensor | None) -> Tensor:
    return total if term is None else total + term
