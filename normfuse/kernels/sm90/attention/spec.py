"""This is everything that is compiled into an attention kernel, and what follows from it.

It needs no DSL.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from normfuse.kernels.sm90.attention.tensors import PerParameter, PerSide
from normfuse.protocol.activation import ActivationChoice
from normfuse.protocol.config import MAX_CLUSTER_SIZE, AttentionConfig

HEAD_SIZES = (32, 64, 128)
QUERY_TILE = 64
"""It is one warpgroup's rows. A work *item* is two such tiles, which see the same keys."""
KEY_TILE = 128
CTA_WIDTH = 128
"""It is the most columns that a CTA's heads may fill."""
MAX_NORMED_WIDTH = CTA_WIDTH * MAX_CLUSTER_SIZE
PLAN_COLUMNS = 8
ROW_WARPS = 4
"""A backward CTA has so many. Each keeps its own sums for the norm parameters' gradients."""
SOFTMAX_ROW_VALUES = 3
"""The queries' sweep leaves so many to the keys' sweep, for each head of a query."""


def cta_head_counts(heads: int, head_size: int, has_norms: bool) -> range:
    """Returns how many heads a CTA may take, from the most down."""
    least = -(-heads // MAX_CLUSTER_SIZE) if has_norms else 1
    return range(min(CTA_WIDTH // head_size, heads), least - 1, -1)


def check_cta_heads(config: AttentionConfig, heads: int, head_size: int, has_norms: bool) -> None:
    counts = cta_head_counts(heads, head_size, has_norms)
    if config.cta_heads not in counts:
        raise ValueError(
            f"config has cta_heads={config.cta_heads}; it must be from {counts.stop + 1} to"
            f" {counts.start}"
        )


@dataclass(frozen=True)
class AttentionSpec:
    dtype: str
    head_size: int
    activations: tuple[ActivationChoice, ...]
    """There is one for each query head."""
    kv_heads: int
    cta_heads: int
    offset_dtypes: PerSide[str | None]
    """Each is `None` where that side is dense."""
    norm_dtypes: PerParameter[str | None] | None = None
    """Without it there are no norms."""
    saves_statistics: bool = False
    """The kernel stores the LayerNorm's statistics, for backward."""
    scales: bool = True
    """It says whether `scale` may differ from 1."""
    watchdog: bool = False

    def __str__(self) -> str:
        name = "gdpa" if self.norm_dtypes is None else "flash_norm_attention"
        activations = "/".join(map(str, dict.fromkeys(self.activations)))
        return f"{name}, {self.dtype}, {self.heads} heads of {self.head_size}, {activations}"

    @property
    def heads(self) -> int:
        return len(self.activations)

    @property
    def is_softmax(self) -> bool:
        return "softmax" in self.activations

    @property
    def team_size(self) -> int:
        """It says how many CTAs it takes to cover the heads. They take the same work items."""
        return -(-self.heads // self.cta_heads)

    @property
    def cluster_size(self) -> int:
        return 1 if self.norm_dtypes is None else self.team_size

    @property
    def chunk_width(self) -> int:
        return min(self.head_size, 64)

    @property
    def chunks(self) -> int:
        return self.cta_heads * self.head_size // self.chunk_width

    @property
    def query_slots(self) -> int:
        """Each warpgroup has so many. The norms' exchange takes the room of the third."""
        return 3 if self.norm_dtypes is None else 2


@dataclass(frozen=True)
class BackwardSpec:
    """This is one launch of the backward kernel.

    The `"short"` sweep does everything, for at most `KEY_TILE` keys. Where there may be more, the
    `"queries"` sweep leaves the gradients of those sequences' keys and values to `"keys"`.
    """

    attention: AttentionSpec
    sweep: Literal["short", "queries", "keys"]
    parameter_gradients: PerParameter[bool]
    wants_yields: ClassVar[bool] = False
    """One warp to a scheduler does nearly all the arithmetic, so they only slow it down."""

    def __str__(self) -> str:
        return f"{self.attention}, backward, {self.sweep} sweep"

    @property
    def by_keys(self) -> bool:
        return self.sweep == "keys"

    @property
    def cluster_size(self) -> int:
        return 1 if self.by_keys else self.attention.cluster_size

    @property
    def keeps_derivatives(self) -> bool:
        """Short keys may. There is room for one head's, and only the norms need them twice."""
        spec = self.attention
        may_be_short = self.sweep == "short" or spec.offset_dtypes.k is not None
        fits = may_be_short and not self.by_keys and spec.cta_heads == 1
        return fits and spec.norm_dtypes is not None and not spec.is_softmax

    @property
    def recomputes_output(self) -> bool:
        """The RMSNorm's backward needs it, and so does softmax's."""
        attention = self.attention
        return not self.by_keys and (attention.norm_dtypes is not None or attention.is_softmax)
