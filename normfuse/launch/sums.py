"""Sums over rows take two steps: warps fill a workspace, whose rows are then added in order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from normfuse.kernels.gemm.spec import CONSUMER_WARPS, WARP_ROWS, sums_each_tile, tile_warps
from normfuse.kernels.rowwise.spec import FinishSumsSpec
from normfuse.launch.devices import hardware_of, platform_of
from normfuse.launch.gemm import launch_gemm
from normfuse.launch.layout import DTYPE_NAMES
from normfuse.launch.start import launch
from normfuse.protocol.config import GemmConfig
from normfuse.protocol.declarations import arguments_of
from normfuse.protocol.fusion import Fusion
from normfuse.protocol.kinds import ColumnSumsKind, SampleSumsKind
from normfuse.runtime import jit


def launch_with_sums(
    fusion: Fusion,
    config: GemmConfig,
    xs: Sequence[Tensor],
    weights: Sequence[Tensor],
    arguments: Sequence[Sequence[object]],
    key: str = "",
    fast_accum: bool = False,
) -> None:
    """Does what `launch_gemm` does, given the finished sums' tensors in place of workspaces."""
    (first, *others), (x, *_) = map(list, arguments), xs
    pending = []
    for index, (_, kind, _) in enumerate(arguments_of(type(fusion))):
        if not isinstance(output := first[index], Tensor):
            continue
        if kind is ColumnSumsKind:
            workspace = column_sum_workspace(fusion, config, x, len(output))
        elif kind is SampleSumsKind:
            workspace = _sample_sum_workspace(len(x), output)
        else:
            continue
        first[index] = workspace
        pending.append((workspace, output))
    launch_gemm(fusion, config, xs, weights, [first, *others], key, fast_accum)
    finish_sums(pending)


def finish_sums(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Each pair is a workspace and its sum. `torch.sum` would take 6 to 20 µs for each."""
    workspaces, sums = [], []
    for workspace, output in pairs:
        if workspace.numel():
            workspaces.append(workspace)
            sums.append(output)
        else:
            output.zero_()
    if sums:
        platform = platform_of(sums[0].get_device())
        kinds = tuple((DTYPE_NAMES[each.dtype], each.dim()) for each in sums)
        kernel = jit.kernel(FinishSumsSpec(kinds, platform))
        launch(kernel, workspaces[0], tuple(workspaces), tuple(sums))


def column_sum_workspace(fusion: Fusion, config: GemmConfig, x: Tensor, width: int) -> Tensor:
    """Allocates a row for each warp of each tile, or else of each team. All get written."""
    column_blocks = -(-width * (1 + fusion.paired) // config.tile_n) // config.cluster_n
    row_blocks = -(-len(x) // (config.tile_m * config.cluster_m))
    if sums_each_tile(column_blocks, bool(fusion.exchanged_values)):
        warps = row_blocks * config.cluster_m * tile_warps(config)
        return x.new_empty(warps, width, dtype=torch.float32)
    resident = hardware_of(x.get_device()).capacity(config.cluster_size) // column_blocks
    teams = min(row_blocks, resident) * config.cluster_m
    return x.new_empty(teams * CONSUMER_WARPS, width, dtype=torch.float32)


def _sample_sum_workspace(rows: int, output: Tensor) -> Tensor:
    samples, width = output.shape
    length = rows // max(samples, 1)
    if length % WARP_ROWS == 0:
        return output.new_empty(samples, length // WARP_ROWS, width)
    # It has room for a sample that starts in the last of a warp's rows. Others leave a row unused.
    return output.new_zeros(samples, (length + 2 * WARP_ROWS - 2) // WARP_ROWS, width)
