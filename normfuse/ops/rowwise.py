"""Launches the row-wise kernels: the standalone norms, and the folding of weights."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse import hardware, jit
from normfuse.kernels.rowwise.spec import RowwiseSpec
from normfuse.ops.layout import (
    DTYPE_NAMES,
    empty_with_tma_rows,
    has_tma_rows,
    statistics_rows,
)
from normfuse.ops.replay import launch
from normfuse.reference import Norm

Optional = Tensor | None


class Folded(NamedTuple):
    """A linear layer with a norm's weight and bias inside it. See `kernels/rowwise/fold.py`."""

    weight: Tensor
    sums: Optional
    scales: Optional
    bias: Optional


def norm_forward(
    norm: Norm, x: Tensor, addends: Sequence[Optional], y: Tensor, z: Optional, stats: Optional
) -> None:
    """Fill `y`, `z` and `stats`. The addends are the residuals before and after the norm."""
    rows, width = x.shape
    inputs = _aligned(width, x, *addends, norm.weight, norm.bias)
    tensors = (*inputs, y, z, *statistics_rows(stats))
    kernel, spec = _prepare("norm_forward", width, _vector(width), _dtypes(tensors), norm.kind)
    launch(kernel, tensors[0], tensors, norm.eps, -(-rows // spec.spread.block_rows))


def norm_backward(
    norm: Norm,
    saved: Tensor,
    saved_unit: bool,
    stats: Optional,
    grads: Sequence[Optional],
    outputs: Sequence[Optional],
    sums_wanted: Sequence[bool],
) -> list[Optional]:
    """Fill `outputs`, and return each wanted column sum in slots, `[slots, N]`.

    `grads` are two for the norm's output, then one for its input.
    """
    rows, width = saved.shape
    matrices, parameters = _aligned(width, saved, *grads), _aligned(width, norm.weight, norm.bias)
    rstd, mean = statistics_rows(stats)
    tensors = *matrices, rstd, None if saved_unit else mean, *parameters, *outputs
    dtypes = _dtypes(tensors) + tuple("float32" if wanted else None for wanted in sums_wanted)
    kernel, spec = _prepare("norm_backward", width, _vector(width), dtypes, norm.kind, saved_unit)

    spread = spec.spread
    resident = hardware.query(saved.get_device()).capacity(spread.peers) * spread.blocks_per_sm
    clusters = min(-(-rows // spread.block_rows), max(resident, 1))
    sums = column_sum_workspaces(saved, clusters * spread.block_rows, sums_wanted, torch.empty)
    launch(kernel, tensors[0], (*tensors, *sums), norm.eps, clusters)
    return sums


def column_sum_workspaces(
    like: Tensor, slots: int, wanted: Sequence[bool], allocate: Any
) -> list[Optional]:
    shape = slots, like.shape[1]
    return [allocate(shape, dtype=torch.float32, device=like.device) if w else None for w in wanted]


def fold(weight: Tensor, bias: Optional, norm: Norm, wants_sums: bool) -> Folded:
    rows, depth = weight.shape
    has_weight, has_bias = norm.weight is not None, norm.bias is not None
    folded = empty_with_tma_rows(rows, depth, weight) if has_weight else None
    sums, scales, offsets = (
        weight.new_empty(rows, dtype=torch.float32) if wanted else None
        for wanted in (wants_sums, has_weight and weight.dtype == torch.float16, has_bias)
    )
    # Reading a transposed weight in place, an element at a time, beats copying it first.
    vector = _vector(depth) if has_tma_rows(weight) else 1
    parameters = _aligned(depth, norm.weight, norm.bias)
    tensors = weight, bias if has_bias else None, *parameters, folded, sums, scales, offsets
    kernel, spec = _prepare("fold", depth, vector, _dtypes(tensors))
    launch(kernel, weight, tensors, 0.0, -(-rows // spec.spread.block_rows))
    return Folded(weight if folded is None else folded, sums, scales, offsets if has_bias else bias)


def _vector(width: int) -> int:
    return math.gcd(width, 8)


def _aligned(width: int, *tensors: Optional) -> Sequence[Any]:
    """The tensors, or copies of those whose rows do not start on a whole vector."""

    def aligned(tensor: Tensor) -> Tensor:
        *pitches, step = tensor.stride()
        boundary = min(_vector(width) * tensor.itemsize, 16)
        if step == 1 and not (sum(pitches) * tensor.itemsize | tensor.data_ptr()) % boundary:
            return tensor
        return tensor.new_empty(tensor.shape).copy_(tensor)

    return [None if tensor is None else aligned(tensor) for tensor in tensors]


def _dtypes(tensors: Sequence[Optional]) -> tuple[str | None, ...]:
    return tuple([None if tensor is None else DTYPE_NAMES[tensor.dtype] for tensor in tensors])


def spec_for(*description: Any) -> RowwiseSpec:
    return dataclasses.replace(RowwiseSpec(*description), watchdog=jit.watchdog_requested())


@functools.cache
def _prepare(*description: Any) -> tuple[jit.Kernel, RowwiseSpec]:
    spec = spec_for(*description)
    return jit.kernel(spec), spec
