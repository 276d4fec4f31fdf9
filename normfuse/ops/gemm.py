"""Pairs a fusion with the Hopper GEMM: describes the tensors, finds the kernel, and launches it."""

import functools
import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse import hardware, jit
from normfuse.config import GemmConfig
from normfuse.kernels.fusion import Fusion
from normfuse.kernels.sm90.spec import GemmSpec, Kind, Operand, Segment
from normfuse.ops.layout import DTYPE_NAMES, as_gemm_inputs, as_input_tile, has_tma_rows

# What `GemmSpec` says about tensors, in plain tuples, which are far quicker to build and to hash.
_Description = tuple[str, int, bool, bool, tuple[tuple[int, tuple[Any, ...]], ...]]


def gemm(
    fusion: Fusion,
    config: GemmConfig,
    x: Tensor,
    weights: Sequence[Tensor],
    arguments: Sequence[Sequence[Any]],
) -> None:
    """Run `fusion` on `x @ weight.T`, with one `fusion.Arguments` for each weight or pair."""
    if not x.shape[0]:
        return
    description, tensors = _describe(fusion, x, weights, arguments)
    kernel, clusters, mailbox_words = _prepare(fusion, config, description, x.get_device())
    mailboxes = x.new_zeros(mailbox_words, dtype=torch.int64) if mailbox_words else None
    kernel(*tensors, mailboxes, clusters)


def gemm_spec(
    fusion: Fusion,
    config: GemmConfig,
    x: Tensor,
    weights: Sequence[Tensor],
    arguments: Sequence[Sequence[Any]],
) -> GemmSpec:
    """The kernel that `gemm` would launch. The tensors may be on any device."""
    return _spec(fusion, config, _describe(fusion, x, weights, arguments)[0])


@functools.cache
def _kinds(fusion: Fusion) -> list[Kind]:
    hints = typing.get_type_hints(fusion.Arguments).values()
    return [(typing.get_args(hint) or (hint,))[0].__name__ for hint in hints]


def _describe(
    fusion: Fusion, x: Tensor, weights: Sequence[Tensor], arguments: Sequence[Sequence[Any]]
) -> tuple[_Description, tuple[Any, ...]]:
    (x,), x_transposed = as_gemm_inputs([x])
    weights, weight_transposed = as_gemm_inputs(list(weights))
    kinds = _kinds(fusion)
    segments, placed = [], []
    for weight, given in zip(weights[:: 1 + fusion.paired], arguments, strict=True):
        values = list(given)
        operands: list[Any] = []
        for index, (kind, value) in enumerate(zip(kinds, values, strict=True)):
            if value is None:
                operands.append(None)
            elif kind == "Float32":
                operands.append((kind,))
            else:
                if kind == "InputTile":
                    values[index] = value = as_input_tile(value)
                by_tma = kind.endswith("Tile") and has_tma_rows(value)
                operands.append((kind, DTYPE_NAMES[value.dtype], by_tma))
        segments.append((weight.shape[0], tuple(operands)))
        placed.append(values)
    description = DTYPE_NAMES[x.dtype], x.shape[1], x_transposed, weight_transposed, tuple(segments)
    return description, (x, weights, placed)


def _spec(fusion: Fusion, config: GemmConfig, description: _Description) -> GemmSpec:
    dtype, depth, x_transposed, weight_transposed, widths_and_operands = description
    segments = tuple(
        Segment(width, tuple(operand and Operand(*operand) for operand in operands))
        for width, operands in widths_and_operands
    )
    watchdog = jit.watchdog_requested()
    return GemmSpec(
        fusion, config, dtype, depth, segments, x_transposed, weight_transposed, watchdog
    )


@functools.cache
def _prepare(
    fusion: Fusion, config: GemmConfig, description: _Description, device_index: int
) -> tuple[jit.Kernel, int, int]:
    spec = _spec(fusion, config, description)
    clusters = spec.clusters(hardware.query(device_index).capacity(config.cluster_size))
    mailbox_words = spec.mailbox_words(clusters) if spec.exchange == "grid" else 0
    return jit.kernel(spec), clusters, mailbox_words
