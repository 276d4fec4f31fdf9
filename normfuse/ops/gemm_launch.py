"""Pairs a fusion with the Hopper GEMM: describes the tensors, finds the kernel, and launches it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse import hardware, jit
from normfuse.config import GemmConfig
from normfuse.kernels.declarations import SCALARS, arguments_of
from normfuse.kernels.fusion import Fusion
from normfuse.kernels.sm90.spec import CONSUMER_WARPS, GemmSpec, Operand, Segment
from normfuse.ops.layout import (
    DTYPE_NAMES,
    as_aligned_vector,
    as_gemm_inputs,
    as_input_tile,
    has_tma_rows,
    with_tma_rows,
)
from normfuse.ops.replay import launch

_TILES = "InputTile", "OutputTile"
# What `GemmSpec` says about tensors, in plain tuples, which are far quicker to build and to hash.
_Description = tuple[str, tuple[int, ...], bool, bool, tuple[tuple[int, tuple[Any, ...]], ...]]


def gemm(
    fusion: Fusion,
    config: GemmConfig,
    xs: Sequence[Tensor],
    weights: Sequence[Tensor],
    arguments: Sequence[Sequence[Any]],
    key: str = "",
) -> None:
    """Run `fusion` on `x @ weight.T`, with one `fusion.Arguments` for each weight or pair.

    Several `xs` take one weight each, and the fusion gets the sum of their products. `key` is
    the registry's, for a fusion that is the user's.
    """
    x = xs[0]
    if not x.shape[0]:
        return
    description, tensors = _describe(fusion, xs, weights, arguments)
    gpu = hardware.query(x.get_device())
    kernel, clusters, mailbox_words = _prepare(fusion, config, description, gpu, key)
    mailboxes = x.new_zeros(mailbox_words, dtype=torch.int64) if mailbox_words else None
    launch(kernel, tensors[0][0], *tensors, mailboxes, clusters)


def gemm_spec(
    fusion: Fusion,
    config: GemmConfig,
    xs: Sequence[Tensor],
    weights: Sequence[Tensor],
    arguments: Sequence[Sequence[Any]],
) -> GemmSpec:
    """The kernel that `gemm` would launch. The tensors may be on any device."""
    return _spec(fusion, config, _describe(fusion, xs, weights, arguments)[0])


def column_sum_slots(config: GemmConfig, width: int, device: torch.device) -> int:
    """How many rows a `ColumnSums` workspace needs."""
    teams = hardware.query(device.index).capacity(1) // -(-width // config.tile_n)
    return teams * CONSUMER_WARPS


def _describe(
    fusion: Fusion,
    xs: Sequence[Tensor],
    weights: Sequence[Tensor],
    arguments: Sequence[Sequence[Any]],
) -> tuple[_Description, tuple[Any, ...]]:
    xs, x_transposed = as_gemm_inputs(xs)
    weights, weight_transposed = as_gemm_inputs(weights)
    declared, parts = arguments_of(type(fusion)), 1 + fusion.paired
    segments, placed = [], []
    for segment, given in enumerate(arguments):
        values = list(given)
        operands: list[Any] = [None] * len(declared)
        for index, value in enumerate(given):
            if value is None:
                continue
            kind = declared[index].kind
            if kind in SCALARS:
                operands[index] = (kind,)
                continue
            if kind == "InputTile":
                values[index] = value = as_input_tile(value)
            elif kind == "DepthVector":
                values[index] = as_aligned_vector(value)
            elif kind == "InputRows":
                values[index] = value.contiguous()
            elif kind == "Table":
                values[index] = with_tma_rows(value)
            by_tma = kind in _TILES and has_tma_rows(value)
            width = value.shape[1] if kind == "Table" else 0
            operands[index] = kind, DTYPE_NAMES[value.dtype], by_tma, width
        segments.append((weights[segment * parts].shape[0], tuple(operands)))
        placed.append(values)
    depths = tuple([x.shape[1] for x in xs])
    description = DTYPE_NAMES[xs[0].dtype], depths, x_transposed, weight_transposed, tuple(segments)
    return description, (xs, weights, placed)


def _spec(fusion: Fusion, config: GemmConfig, description: _Description, key: str = "") -> GemmSpec:
    dtype, depths, x_transposed, weight_transposed, widths_and_operands = description
    segments = tuple(
        Segment(width, tuple(operand and Operand(*operand) for operand in operands))
        for width, operands in widths_and_operands
    )
    watchdog = jit.watchdog_requested()
    return GemmSpec(
        fusion, config, dtype, depths, segments, x_transposed, weight_transposed, watchdog, key
    )


@functools.cache
def _prepare(
    fusion: Fusion, config: GemmConfig, description: _Description, gpu: hardware.Hardware, key: str
) -> tuple[jit.Kernel, int, int]:
    spec = _spec(fusion, config, description, key)
    clusters = spec.clusters(gpu.capacity(config.cluster_size))
    mailbox_words = spec.mailbox_words(clusters) if spec.exchange == "grid" else 0
    return jit.kernel(spec), clusters, mailbox_words
