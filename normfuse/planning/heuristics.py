"""Chooses a route and a tiling, by pure functions of the problem and the hardware."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from normfuse.planning import few_rows, fp8, portable
from normfuse.planning.cost.few_rows import MOST_ROWS_WITH_A_FREE_NORM
from normfuse.planning.cost.fused import fused_time
from normfuse.planning.cost.unfused import split_time, sustained_cublas_time
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem
from normfuse.planning.program_tilings import least_spilling, program_tilings
from normfuse.protocol.config import MAX_CLUSTER_SIZE, AttentionConfig, FewRowsConfig, GemmConfig

Config = TypeVar("Config", GemmConfig, AttentionConfig)

MAX_FUSED_WIDTH = 8192
SHORTLIST = 10
_TINY_WEIGHT_BYTES = 256 << 10
_MAX_ROWS = 2**31 - 2**16  # Row indices are 32-bit, and run a cluster's height past the end.
# All row counts up to a limit share the tiling of one typical count, so varying M compiles little.
_ROW_CLASSES = (512, 128), (3072, 1536), (24576, 8192), (_MAX_ROWS, 131072)


@dataclass(frozen=True)
class Explanation(Generic[Config]):
    """It tells how a call runs. `config` is `None` unless the route is `"fused"`."""

    route: Literal["fused", "split", "torch"]
    reason: str
    config: Config | None = None
    program: str | None = field(default=None, repr=False, compare=False)
    """This is a listing of what was derived from a function that `gemm` was given."""

    def __str__(self) -> str:
        return f"{self.route}: {self.reason}" + (f" ({self.config})" if self.config else "")


def choose(problem: Problem, gpu: Hardware) -> Explanation[GemmConfig]:
    unfused: Literal["torch", "split"] = "torch" if problem.fusion else "split"
    if obstacle := _obstacle(problem, gpu):
        return Explanation(unfused, obstacle)
    if problem.reduces_rows and problem.widths[0] > MAX_FUSED_WIDTH:
        return Explanation(unfused, f"rows wider than {MAX_FUSED_WIDTH} are too wide to fuse")
    if problem.scan and problem.k % 8 and not problem.fusion:
        return Explanation("split", "K is no multiple of 8, so fusing would need a copy of x")
    config = fastest(problem, gpu)
    if config is None and not any(_tilings(problem, gpu)):
        return Explanation(unfused, "its input tiles need more shared memory than an SM has")
    if config is None and problem.column_multiple > 1:
        return Explanation(unfused, f"no tiling has groups of {problem.column_multiple} columns")
    if config is None:
        return Explanation(unfused, "this GPU has too few SMs to hold a whole row")
    if problem.fusion:
        return Explanation("fused", f"{problem.fusion} runs inside the GEMM", config)
    sized = problem._replace(rows=max(problem.rows, 1))
    fused, split = _expected_time(sized, config, gpu), _split_time(sized, gpu)
    reason = describe_times(fused, split, gpu)
    is_for_few_rows = isinstance(config, FewRowsConfig)
    if fused <= 0.97 * split if is_for_few_rows else fusing_pays(problem, fused, split, gpu):
        return Explanation("fused", reason, config)
    return Explanation("split", reason)


def estimate(problem: Problem, gpu: Hardware) -> float:
    """Returns microseconds on the route that `choose` picks."""
    config = choose(problem, gpu).config
    return _expected_time(problem, config, gpu) if config else _split_time(problem, gpu)


def describe_times(fused: float, split: float, gpu: Hardware) -> str:
    text = f"an estimated {fused:.0f} µs fused against {split:.0f} µs split"
    if gpu.platform.is_hopper:
        return text
    return f"{text}, where {gpu.platform.architecture} must save {portable.LEAST_SHARE_SAVED:.0%}"


def _expected_time(problem: Problem, config: GemmConfig, gpu: Hardware) -> float:
    time = fused_time(problem, config, gpu)
    return time if gpu.platform.is_hopper else portable.at_worst(time, problem, gpu)


def _split_time(problem: Problem, gpu: Hardware) -> float:
    """Beside a standalone norm, the GEMM for few rows may take cuBLAS's place."""
    time, bare = split_time(problem, gpu), Problem(problem.rows, problem.k, problem.widths)
    if problem.reduces_rows and not problem.backward and few_rows.candidates(bare, gpu):
        time += estimate(bare, gpu) - sustained_cublas_time(bare, gpu)
    after_norm = problem._replace(scan=None)
    has_costly_norm = problem.scan and problem.rows > MOST_ROWS_WITH_A_FREE_NORM
    if has_costly_norm and few_rows.candidates(after_norm, gpu):
        time += estimate(after_norm, gpu) - split_time(after_norm, gpu)
    return time


def pin(problem: Problem, gpu: Hardware, config: GemmConfig) -> Explanation[GemmConfig]:
    if obstacle := _obstacle(problem, gpu) or _misfit(problem, config, gpu):
        raise ValueError(f"config ({config}) cannot be used: {obstacle}")
    return Explanation("fused", "pinned by config", config)


def candidates(problem: Problem, gpu: Hardware) -> list[GemmConfig]:
    """Returns the tilings worth considering, in which the built-in fusions' values fit."""
    tilings = _tilings(problem, gpu)
    if problem.instructions:
        reserved = 0 if gpu.platform.is_hopper else portable.address_registers(problem)
        usable = [config for config in tilings if not _misfit(problem, config, gpu)]
        return least_spilling(problem, usable, reserved)
    if problem.fusion:  # Its needs are unknown, so it gets about half of the registers.
        tallest = 1 if problem.scan else 2
        tilings = (c for c in tilings if c.strips <= tallest and c.strips * c.tile_n <= 256)
    return [config for config in tilings if not _misfit(problem, config, gpu)]


def shortlist(problem: Problem, gpu: Hardware) -> list[GemmConfig | None]:
    """Returns what is worth timing, with `None` for the split route.

    First comes what `choose` picks.
    """
    sized = problem._replace(rows=max(problem.rows, 1))
    tilings = *candidates(problem, gpu), *few_rows.candidates(problem, gpu)
    ranked = sorted(tilings, key=lambda config: fused_time(sized, config, gpu))
    options = dict.fromkeys([choose(problem, gpu).config, *ranked[:SHORTLIST], None])
    return [option for option in options if can_serve(problem, gpu, option)]


def can_serve(problem: Problem, gpu: Hardware, config: GemmConfig | None) -> bool:
    if config is None:
        return not problem.fusion or bool(problem.instructions)
    return not (_obstacle(problem, gpu) or _misfit(problem, config, gpu))


def fastest(problem: Problem, gpu: Hardware) -> GemmConfig | None:
    """Returns the tiling to use if the problem is fused at all."""
    typical = next(rows for limit, rows in _ROW_CLASSES if problem.rows <= limit)
    config = _fastest(problem._replace(rows=typical), gpu)
    if config and (rival := few_rows.fastest(problem, gpu)):
        sized = problem._replace(rows=max(problem.rows, 1))
        return min(config, rival, key=lambda each: fused_time(sized, each, gpu))
    return config


@functools.lru_cache(maxsize=1024)
def _fastest(problem: Problem, gpu: Hardware) -> GemmConfig | None:
    # Judged at one size, a tiling could win only because those very rows fill its last wave.
    shares = (1, 2) if problem.instructions else (0.6, 1, 1.5, 2)
    sizes = [problem._replace(rows=int(share * problem.rows)) for share in shares]

    def total_time(config: GemmConfig) -> float:
        return sum(fused_time(sized, config, gpu) for sized in sizes)

    return min(candidates(problem, gpu), key=total_time, default=None)


def fusing_pays(problem: Problem, fused: float, split: float, gpu: Hardware) -> bool:
    """Decides from the two routes' estimates."""
    if not gpu.platform.is_hopper:
        return fused <= (1 - portable.LEAST_SHARE_SAVED) * split
    has_work = problem.reduces_rows or problem.scan or problem.activated or problem.input_bytes
    if not (has_work or problem.instructions):
        return fused <= 0.95 * split - 3  # For a bare GEMM, cuBLAS is the safer choice.
    if problem.instructions or problem.weight_bytes < _TINY_WEIGHT_BYTES:
        # The host sets the pace of such a call, if it is short, and one launch beats several.
        return fused <= split + (4 if problem.rows < 4096 else 0 if problem.instructions else 1)
    return fused <= 0.98 * split  # A close call goes to cuBLAS.


def _tilings(problem: Problem, gpu: Hardware) -> Iterable[GemmConfig]:
    if not gpu.platform.is_hopper:
        return portable.tilings(problem, gpu)
    if problem.instructions:
        return program_tilings(problem)
    return _row_tilings(problem) if problem.reduces_rows else _free_tilings(problem)


def _row_tilings(problem: Problem) -> Iterator[GemmConfig]:
    # Backward keeps an input in registers; input tiles take registers and the room of stages.
    is_crowded = problem.input_bytes and problem.k > 256
    widest_tall = 128 if problem.backward or problem.input_bytes > 2 else 192
    widest_short = 192 if problem.backward or is_crowded else 256
    (width,) = problem.widths
    # Backward spills up to 24 bytes in it, which only a long K loop repays.
    is_long = (
        problem.k >= 2048 and problem.input_bytes <= 4 if problem.backward else problem.k > 512
    )
    if is_long and width > 256 and not width % 8:
        yield GemmConfig(128, 256, 2, 1, pingpong=False)  # The tiling that asks least of L2.
    for tile_m, widest in ((128, widest_tall), (64, widest_short)):
        for tile_n in range(32, widest + 1, 32):
            tiles = -(-problem.weight_rows // tile_n)
            # The widest accumulators leave no registers for the messages of a large cluster.
            if tiles <= (3 if tile_m * tile_n > 128 * 160 else MAX_CLUSTER_SIZE):
                yield GemmConfig(tile_m, tile_n, 1, tiles)
            if tiles > 2 and tile_m == 128 <= tile_n:
                yield GemmConfig(tile_m, tile_n, 1, 2 - tiles % 2)
                yield GemmConfig(tile_m, tile_n, 2, 2 - tiles % 2)
            if (
                tile_m == tile_n == 128
                and tiles > MAX_CLUSTER_SIZE
                and not tiles % MAX_CLUSTER_SIZE
            ):
                yield GemmConfig(tile_m, tile_n, 1, MAX_CLUSTER_SIZE)


def _free_tilings(problem: Problem) -> Iterator[GemmConfig]:
    tiles = [(128, n, False) for n in (64, 128, 192, 256)] + [(64, n, True) for n in (64, 128, 256)]
    if not problem.scan:
        tiles += [(128, 128, True), (128, 192, True)]
    if (least := math.lcm(32, problem.column_multiple) * (1 + problem.paired)) in (160, 224):
        tiles += [(128, least, False), (64, least, True)]
    for tile_m, tile_n, pingpong in tiles:
        # A square tile's two pairs tie, and the first wins. This one measured faster sharing `x`.
        shares_x = (tile_m, tile_n, pingpong) == (128, 128, True)
        pairs = ((1, 2), (2, 1)) if shares_x else ((2, 1), (1, 2))
        for cluster_m, cluster_n in ((1, 1), *pairs):
            yield GemmConfig(tile_m, tile_n, cluster_m, cluster_n, pingpong)


def _obstacle(problem: Problem, gpu: Hardware) -> str | None:
    """Returns why no tiling can serve the problem."""
    if not problem.k or not all(problem.widths):
        return "a weight is empty"
    if problem.rows > _MAX_ROWS:
        return f"there are more than {_MAX_ROWS} rows"
    return fp8.obstacle(problem, gpu)


def _misfit(problem: Problem, config: GemmConfig, gpu: Hardware) -> str | None:
    """Returns why this tiling cannot serve the problem, if it cannot."""
    if isinstance(config, FewRowsConfig):
        return few_rows.misfit(problem, config, gpu)
    if not gpu.platform.is_hopper and (reason := portable.misfit(problem, config, gpu)):
        return reason
    if reason := fp8.misfit(problem, config):
        return reason
    if problem.paired and config.tile_n % 64:
        return "a gated pair needs tile_n to be a multiple of 64"
    if config.tile_n // (1 + problem.paired) % problem.column_multiple:
        return f"the fusion needs a multiple of {problem.column_multiple} columns in each tile"
    tiles = problem.column_tiles(config)
    if tiles % config.cluster_n:
        return f"cluster_n must divide the number of column tiles, {tiles}"
    needed = tiles // config.cluster_n if problem.keeps_columns(config) else 1
    if needed > gpu.capacity(config.cluster_size):
        return f"a row needs {needed} clusters at once, and {gpu.capacity(config.cluster_size)} fit"
    return None
