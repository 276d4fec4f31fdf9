"""These are values that several ops take, in the form that a schema can hold."""

import functools
from typing import Annotated, TypeAlias

from normfuse.ops.dispatch.records import Renamed
from normfuse.protocol.config import FewRowsConfig, GemmConfig
from normfuse.reference.norms import Norm

NormArguments: TypeAlias = Annotated[
    Norm, Renamed(kind="norm", weight="norm_weight", bias="norm_bias")
]
PackedConfig: TypeAlias = list[int] | None


def pack_config(config: GemmConfig | None) -> PackedConfig:
    if config is None:
        return None
    if not isinstance(config, GemmConfig):
        raise TypeError(f"config is a {type(config).__name__}; it must be a GemmConfig or None")
    if isinstance(config, FewRowsConfig):
        return [config.tile_m, config.cluster_k]
    return [config.tile_m, config.tile_n, config.cluster_m, config.cluster_n, int(config.pingpong)]


def unpack_config(packed: PackedConfig) -> GemmConfig | None:
    if packed is None:
        return None
    return _few_rows_config(*packed) if len(packed) == 2 else _config(*packed)


@functools.cache
def _config(tile_m: int, tile_n: int, cluster_m: int, cluster_n: int, pingpong: int) -> GemmConfig:
    return GemmConfig(tile_m, tile_n, cluster_m, cluster_n, bool(pingpong))


@functools.cache
def _few_rows_config(tile_m: int, cluster_k: int) -> FewRowsConfig:
    return FewRowsConfig(tile_m=tile_m, cluster_k=cluster_k)
