"""Everything that is compiled into an attention kernel, and what follows from it. Needs no DSL."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from normfuse.config import MAX_CLUSTER_SIZE, AttentionConfig

HEAD_SIZES = (32, 64, 128)
QUERY_TILE = 64
"""One warpgroup's rows. A work *item* is two such tiles, which see the same keys."""
KEY_TILE = 128
CTA_WIDTH = 128
"""The most columns that a CTA's heads may fill."""
MAX_NORMED_WIDTH = CTA_WIDTH * MAX_CLUSTER_SIZE
PLAN_COLUMNS = 8
ROW_WARPS = 4
"""In a backward CTA. Each keeps its own sums for the norm parameters' gradients."""
SOFTMAX_ROW_VALUES = 3
"""For each head of a query, which the queries' sweep leaves to the keys'."""


def cta_head_counts(heads: int, head_size: int, has_norms: bool) -> range:
    """How many heads a CTA may take, from the most down."""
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
    activations: tuple[str, ...]
    """One for each query head."""
    kv_heads: int
    cta_heads: int
    offset_dtypes: tuple[str | None, str | None]
    """Of the queries' and the keys' offsets, or `None` where they are dense."""
    norm_dtypes: tuple[str | None, str | None, str | None] | None = None
    """Of `ln_weight`, `ln_bias` and `rms_weight`. Without the tuple there are no norms."""
    saves_statistics: bool = False
    """The LayerNorm's, for backward."""
    scales: bool = True
    """Whether `scale` may differ from 1."""
    watchdog: bool = False

    def __str__(self) -> str:
        name = "gdpa" if self.norm_dtypes is None else "flash_norm_attention"
        activations = "/".join(dict.fromkeys(self.activations))
        return f"{name}, {self.dtype}, {self.heads} heads of {self.head_size}, {activations}"

    def entry_point(self) -> tuple[Any, tuple[Any, ...]]:
        """The function to compile, and stand-ins for its arguments."""
        from normfuse.kernels.sm90.attention.forward import Attention
        from normfuse.kernels.sm90.attention.signature import fake_arguments

        return Attention(self), fake_arguments(self)

    @property
    def heads(self) -> int:
        return len(self.activations)

    @property
    def is_softmax(self) -> bool:
        return self.activations[0] == "softmax"

    @property
    def team_size(self) -> int:
        """How many CTAs it takes to cover the heads. They walk the same work items."""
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
        """For each warpgroup. The norms' exchange takes the room of the third."""
        return 3 if self.norm_dtypes is None else 2


@dataclass(frozen=True)
class BackwardSpec:
    """One launch of the backward kernel.

    The `"short"` sweep does everything, for at most `KEY_TILE` keys. Where there may be more, the
    `"queries"` sweep leaves the gradients of those sequences' keys and values to `"keys"`.
    """

    attention: AttentionSpec
    sweep: Literal["short", "queries", "keys"]
    parameter_gradients: tuple[bool, bool, bool] = (False, False, False)
    wants_yields: ClassVar[bool] = False
    """One warp to a scheduler does nearly all the arithmetic, so they only slow it down."""

    def __str__(self) -> str:
        return f"{self.attention}, backward, {self.sweep} sweep"

    def entry_point(self) -> tuple[Any, tuple[Any, ...]]:
        from normfuse.kernels.sm90.attention.backward import AttentionBackward
        from normfuse.kernels.sm90.attention.signature import fake_backward_arguments

        return AttentionBackward(self), fake_backward_arguments(self)

    @property
    def by_keys(self) -> bool:
        return self.sweep == "keys"

    @property
    def cluster_size(self) -> int:
        return 1 if self.by_keys else self.attention.cluster_size

    @property
    def keeps_slopes(self) -> bool:
        """For short keys. There is room for one head's, and only the norms need them made twice."""
        spec = self.attention
        may_be_short = self.sweep == "short" or spec.offset_dtypes[1] is not None
        fits = may_be_short and not self.by_keys and spec.cta_heads == 1
        return fits and spec.norm_dtypes is not None and not spec.is_softmax

    @property
    def recomputes_output(self) -> bool:
        """The RMSNorm's backward needs it, and so does softmax's."""
        attention = self.attention
        return not self.by_keys and (attention.norm_dtypes is not None or attention.is_softmax)
