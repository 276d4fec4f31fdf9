"""Names the attention kernels' tensors, for the host and the device alike. It needs no DSL.

`T` is a torch tensor at the launch, and a CuTe tensor or its TMA descriptor in the kernel. Each
tensor of heads is `[B, L, H, D]`, where a jagged one is a batch of one.
"""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class PerSide(NamedTuple, Generic[T]):
    q: T
    k: T


class PerParameter(NamedTuple, Generic[T]):
    """It holds one value for each of the norms' parameters."""

    ln_weight: T
    ln_bias: T
    rms_weight: T


class ForwardTensors(NamedTuple, Generic[T]):
    q: T
    k: T
    v: T
    out: T
    plan: T
    q_offsets: T | None
    k_offsets: T | None
    ln_weight: T | None
    ln_bias: T | None
    rms_weight: T | None
    stats: T | None
    """These are the LayerNorm's `rstd` and mean, for backward."""


class BackwardTensors(NamedTuple, Generic[T]):
    q: T
    k: T
    v: T
    grad_out: T
    """In the keys' sweep, this is what the queries' sweep left as `grad_z`."""
    plan: T
    q_offsets: T | None
    k_offsets: T | None
    ln_weight: T | None
    ln_bias: T | None
    rms_weight: T | None
    stats: T | None
    grad_q: T | None
    grad_k: T
    grad_v: T
    """These two have a head for each of the queries'."""
    partials: T | None = None
    grad_z: T | None = None
    softmax_rows: T | None = None
    """These two are left for the keys' sweep, only in the rows that it visits."""
    ln_weight_sums: T | None = None
    ln_bias_sums: T | None = None
    rms_weight_sums: T | None = None
