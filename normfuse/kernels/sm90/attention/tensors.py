"""Names the attention kernels' tensors, for the host and the device alike. It needs no DSL.

`T` is a torch tensor at the launch, and a CuTe tensor or its TMA descriptor in the kernel. Each
tensor of heads is `[B, L, H, D]`, where a jagged one is a batch of one.
"""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Indices(NamedTuple, Generic[T]):
    """These are the integers that say where each sequence lies, and what it sees."""

    q_offsets: T
    k_offsets: T
    key_index: T
    num_targets: T


class Scalars(NamedTuple, Generic[T]):
    scale: T
    out_scale: T
    eps: T
    left: T
    right: T
    batch: T
    key_batch: T
    teams: T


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
    ln_weight: T | None
    ln_bias: T | None
    rms_weight: T | None
    stats: T | None
    """These are the LayerNorm's `rstd` and mean, for backward."""
    attended: T | None
    lse: T | None
    """It is `[2, B, H, L]`: each row's peak and excess."""


class BackwardTensors(NamedTuple, Generic[T]):
    q: T
    k: T
    v: T
    grad_out: T
    plan: T
    ln_weight: T | None
    ln_bias: T | None
    rms_weight: T | None
    stats: T | None
    grad_q: T
    grad_k: T
    grad_v: T
    """These two have a head for each of the queries'."""
    partials: T
    u: T | None
    grad_z: T | None
    lse: T | None
    mean_grads: T | None
    """These four are left for the sweep, only in the stragglers' rows."""
    ln_weight_sums: T | None
    ln_bias_sums: T | None
    rms_weight_sums: T | None


class SweepTensors(NamedTuple, Generic[T]):
    q: T
    k: T
    v: T
    grad_out: T
    plan: T
    key_plan: T
    readers: T | None
    reader_offsets: T | None
    """With a `key_index`, these list the query sequences of each key sequence."""
    attended: T | None
    lse: T | None
    mean_grads: T | None
    """It is `[1, B, H, L]`. Given `attended`, the launch first fills it."""
    grad_q: T | None
    """It is in fp32, and is added to."""
    turns: T | None
    """It counts, from zero, the additions to each step's rows of each head."""
    grad_k: T
    grad_v: T
