"""These are the choices that shape a kernel."""

from dataclasses import dataclass, field, fields

TILE_K = 64
STEP_BYTES = 2 * TILE_K
"""A K step takes so much of each row, whatever the dtype."""
MAX_CLUSTER_SIZE = 8
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "bool": 1, "int8": 1, "uint8": 1}
FP8_NAMES = "float8_e4m3fn", "float8_e5m2"
ITEM_BYTES |= dict.fromkeys(FP8_NAMES, 1)
MAX_ACCUMULATORS = 192
FEW_ROWS_HEIGHTS = 16, 32, 64, 128


@dataclass(frozen=True)
class GemmConfig:
    """It says how a GEMM is tiled. Pass one as `config=` to pin it, and with it the fused route.

    A CTA computes `tile_m` by `tile_n` outputs at a time. A cluster is `cluster_m` by `cluster_n`
    CTAs that share their loads. With `pingpong` a CTA's two warpgroups take alternate tiles, so
    one's epilogue hides behind the other's multiplication; without, they halve each tile's rows.
    """

    tile_m: int = 128
    tile_n: int = 128
    cluster_m: int = 1
    cluster_n: int = 1
    pingpong: bool = True

    def __post_init__(self) -> None:
        _check_types(self)
        heights = (64, 128) if self.pingpong else (128, 256)
        if self.tile_m not in heights:
            raise ValueError(
                f"tile_m must be one of {heights} with pingpong={self.pingpong}, got {self.tile_m}"
            )
        widest = min(256, 2 * MAX_ACCUMULATORS // self.strips)
        if self.tile_n not in range(32, widest + 1, 32):
            raise ValueError(
                f"tile_n must be a multiple of 32 up to {widest} with tile_m={self.tile_m},"
                f" got {self.tile_n}"
            )
        if min(self.cluster_m, self.cluster_n) < 1 or self.cluster_size > MAX_CLUSTER_SIZE:
            raise ValueError(
                f"cluster_m and cluster_n must be positive with a product up to {MAX_CLUSTER_SIZE},"
                f" got {self.cluster_m} and {self.cluster_n}"
            )

    def __str__(self) -> str:
        return (
            f"{self.tile_m}x{self.tile_n} {'ping-pong' if self.pingpong else 'cooperative'} tiles,"
            f" {self.cluster_m}x{self.cluster_n} cluster"
        )

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def strips(self) -> int:
        """It says how many 64-row accumulators a warpgroup holds."""
        return self.tile_m // (64 if self.pingpong else 128)


@dataclass(frozen=True)
class FewRowsConfig(GemmConfig):
    """It tiles the GEMM for few rows, in which the `cluster_k` CTAs of a cluster divide K."""

    tile_m: int = 16
    tile_n: int = field(default=64, init=False, repr=False)
    cluster_m: int = field(default=1, init=False, repr=False)
    cluster_n: int = field(default=1, init=False, repr=False)
    pingpong: bool = field(default=False, init=False, repr=False)
    cluster_k: int = 4

    def __post_init__(self) -> None:
        _check_types(self)
        if self.tile_m not in FEW_ROWS_HEIGHTS:
            raise ValueError(f"tile_m must be one of {FEW_ROWS_HEIGHTS}, got {self.tile_m}")
        if not 2 <= self.cluster_k <= MAX_CLUSTER_SIZE:
            raise ValueError(f"cluster_k must be 2 to {MAX_CLUSTER_SIZE}, got {self.cluster_k}")

    def __str__(self) -> str:
        return f"{self.tile_m}x{self.tile_n} tiles for few rows, K in {self.cluster_k} parts"

    @property
    def cluster_size(self) -> int:
        return self.cluster_k


def _check_types(config: GemmConfig) -> None:
    for each in fields(config):
        value, kind = getattr(config, each.name), type(each.default)
        if type(value) is not kind:
            raise TypeError(f"{each.name} must be {kind.__name__}, got {value!r}")


@dataclass(frozen=True)
class AttentionConfig:
    """It says how attention divides its heads.

    Pass one as `config=` to pin it and the fused route.
    """

    cta_heads: int = 1

    def __post_init__(self) -> None:
        if type(self.cta_heads) is not int:
            raise TypeError(f"cta_heads must be int, got {self.cta_heads!r}")
        if self.cta_heads < 1:
            raise ValueError(f"cta_heads must be positive, got {self.cta_heads}")

    def __str__(self) -> str:
        return f"{self.cta_heads} of the heads in each CTA"
