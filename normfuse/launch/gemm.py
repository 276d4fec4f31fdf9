"""Pairs a fusion with a GPU's GEMM: describes the tensors, finds the kernel, and launches it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.kernels.gemm.product import Segment
from normfuse.kernels.sm80.spec import Sm80GemmSpec
from normfuse.kernels.sm90.gemm.spec import Sm90GemmSpec
from normfuse.launch.devices import hardware_of
from normfuse.launch.few_rows import launch_few_rows
from normfuse.launch.layout import DTYPE_NAMES, as_gemm_inputs
from normfuse.launch.operands import describe_segments
from normfuse.launch.start import launch
from normfuse.planning.hardware import Hardware
from normfuse.protocol.config import FewRowsConfig, GemmConfig
from normfuse.protocol.fusion import Fusion
from normfuse.runtime import jit


class _Description(NamedTuple):
    """These fields of a `GemmSpec`, in its order, follow from the tensors. They hash quickly."""

    dtype: str
    ks: tuple[int, ...]
    segments: tuple[Segment, ...]
    x_transposed: bool
    weight_transposed: bool


class _Prepared(NamedTuple):
    kernel: jit.Kernel
    clusters: int
    mailbox_words: int


def launch_gemm(
    fusion: Fusion,
    config: GemmConfig,
    xs: Sequence[Tensor],
    weights: Sequence[Tensor],
    arguments: Sequence[Sequence[object]],
    key: str = "",
    fast_accum: bool = False,
) -> None:
    """Runs `fusion` on `x @ weight.T`, with one `fusion.Arguments` for each weight or pair.

    Several `xs` take one weight each, and the fusion gets the sum of their products. `key` is
    the registry's, for a fusion that is the user's.
    """
    if isinstance(config, FewRowsConfig):
        (x,) = xs
        return launch_few_rows(fusion, config, x, weights, arguments)
    if not all(map(len, xs)):
        return
    xs, x_transposed = as_gemm_inputs(xs)
    weights, weight_transposed = as_gemm_inputs(weights)
    x, *_ = xs

    segments, values = describe_segments(fusion, weights, arguments)
    ks = tuple([each.shape[1] for each in xs])
    description = _Description(DTYPE_NAMES[x.dtype], ks, segments, x_transposed, weight_transposed)

    gpu = hardware_of(x.get_device())
    prepared = _prepare(fusion, config, description, gpu, key, fast_accum)  # type: ignore[arg-type]
    mailboxes = None
    if prepared.mailbox_words:
        mailboxes = x.new_zeros(prepared.mailbox_words, dtype=torch.int64)
    launch(prepared.kernel, x, xs, weights, values, mailboxes, prepared.clusters)


def operands_of(fusion: Fusion, **values: Tensor | float | None) -> Sequence[object]:
    """Puts values in the order of `fusion.Arguments`, whose annotations are the device's types."""
    arguments: Sequence[object] = fusion.Arguments(**values)
    return arguments


@functools.cache
def _prepare(
    fusion: Fusion,
    config: GemmConfig,
    description: _Description,
    gpu: Hardware,
    key: str,
    fast_accum: bool,
) -> _Prepared:
    watchdog = jit.watchdog_requested()
    kind = Sm90GemmSpec if gpu.platform.is_hopper else Sm80GemmSpec
    spec = kind(fusion, config, *description, watchdog, key, gpu.platform, fast_accum)
    clusters = spec.clusters(gpu.capacity(config.cluster_size))
    mailbox_words = spec.mailbox_words(clusters) if spec.exchange == "grid" else 0
    return _Prepared(jit.kernel(spec), clusters, mailbox_words)
