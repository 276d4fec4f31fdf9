"""Launches the GEMM for few rows, with a built-in fusion after it and perhaps a norm before."""

from collections.abc import Sequence

from torch import Tensor

from normfuse.kernels.sm90.few_rows.spec import FewRowsSpec, RowNorm
from normfuse.launch.devices import hardware_of
from normfuse.launch.layout import (
    DTYPE_NAMES,
    as_aligned_vector,
    as_gemm_inputs,
    dtype_name,
    statistics_rows,
    with_tma_rows,
)
from normfuse.launch.operands import describe_segments
from normfuse.launch.start import launch
from normfuse.protocol.config import FewRowsConfig
from normfuse.protocol.fusion import Fusion
from normfuse.reference.norms import Norm
from normfuse.runtime import jit


def launch_few_rows(
    fusion: Fusion,
    config: FewRowsConfig,
    x: Tensor,
    weights: Sequence[Tensor],
    arguments: Sequence[Sequence[object]],
    norm: Norm | None = None,
    stats: Tensor | None = None,
) -> None:
    """Runs `fusion` on `norm(x) @ weight.T`, and fills `stats` if they are given."""
    rows, k = x.shape
    if not rows:
        return
    x, (weights, weight_transposed) = with_tma_rows(x), as_gemm_inputs(weights)
    segments, values = describe_segments(fusion, weights, arguments)
    parameters = [
        None if vector is None else as_aligned_vector(vector)
        for vector in ((norm.weight, norm.bias) if norm else (None, None))
    ]
    spec = FewRowsSpec(
        fusion,
        config,
        DTYPE_NAMES[x.dtype],
        (k,),
        segments,
        weight_transposed=weight_transposed,
        watchdog=jit.watchdog_requested(),
        norm=norm
        and RowNorm(norm.kind, dtype_name(norm.weight), dtype_name(norm.bias), stats is not None),
    )
    capacity = hardware_of(x.get_device()).capacity(config.cluster_k)
    teams = spec.division.grid(rows, spec.column_tiles, capacity).teams
    for_norm = norm.eps if norm else 0.0, *parameters, *statistics_rows(stats)
    launch(jit.kernel(spec), x, weights, values, for_norm, teams)
