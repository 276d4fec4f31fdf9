"""This is everything that is compiled into an attention kernel, and what follows from it.

It needs no DSL.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from normfuse.kernels.sm90.attention.tensors import Indices, PerParameter
from normfuse.protocol.activation import ActivationChoice
from normfuse.protocol.config import MAX_CLUSTER_SIZE, AttentionConfig

HEAD_SIZES = (32, 64, 128, 256)
"""TMA pads any other head with zeros, to the next of these."""
QUERY_TILE = 64
"""It is one warpgroup's rows. A work *item* is two such tiles, which see the same keys."""
KEY_TILE = 128
CTA_WIDTH = 128
"""It is the most columns that a CTA's heads may fill, unless it has only one."""
MAX_NORMED_WIDTH = CTA_WIDTH * MAX_CLUSTER_SIZE
OPEN = 1 << 30
"""A side of the window that is so long hides nothing."""
PLAN_COLUMNS = 10
ROW_WARPS = 4
"""A backward CTA has so many. Each keeps its own sums for the norm parameters' gradients."""


class Block(NamedTuple):
    """It says which of the parts around the attention are there."""

    pre_norm: bool = False
    inner_residual: bool = False
    post_norm: bool = False
    outer_residual: bool = False

    @property
    def has_norms(self) -> bool:
        return self.pre_norm or self.post_norm


class HeadSizes(NamedTuple):
    qk: int
    v: int

    @property
    def padded(self) -> int:
        return next(size for size in HEAD_SIZES if size >= max(self))


def neighbours(count: int, most: int) -> int:
    """Returns how many of `count` heads, up to `most`, are dealt side by side."""
    return next(size for size in range(most, 0, -1) if count % size == 0)


def cta_head_counts(heads: int, head_size: int, has_norms: bool) -> range:
    """Returns how many heads a CTA may take, from the most down."""
    least = -(-heads // MAX_CLUSTER_SIZE) if has_norms else 1
    return range(min(max(CTA_WIDTH // head_size, 1), heads), least - 1, -1)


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
    sizes: HeadSizes
    activations: tuple[ActivationChoice, ...]
    """There is one for each query head."""
    kv_heads: int
    cta_heads: int
    index_dtypes: Indices[str | None]
    block: Block
    parameter_dtypes: PerParameter[str | None]
    is_masked: bool = False
    has_long_keys: bool = False
    saves_statistics: bool = False
    """The kernel stores the LayerNorm's statistics, for backward."""
    keeps_attended: bool = False
    """It stores the attention term too, and softmax's LSE, for the sweep over the keys."""
    scales: bool = True
    scales_output: bool = False
    """These say whether `scale` and `out_scale` may differ from 1."""
    watchdog: bool = False

    def __str__(self) -> str:
        name = "flash_norm_attention" if any(self.block) else "gdpa"
        activations = "/".join(map(str, dict.fromkeys(self.activations)))
        heads = f"{self.heads} heads of {self.sizes.qk}"
        return f"{name}, {self.dtype}, {heads}, {activations}" + ", masked" * self.is_masked

    @property
    def heads(self) -> int:
        return len(self.activations)

    @property
    def head_size(self) -> int:
        """A head has so many columns in shared memory and registers."""
        return self.sizes.padded

    @property
    def is_wide(self) -> bool:
        return self.head_size > CTA_WIDTH

    @property
    def key_tile(self) -> int:
        return KEY_TILE // 2 if self.is_wide else KEY_TILE

    @property
    def is_softmax(self) -> bool:
        return "softmax" in self.activations

    @property
    def team_size(self) -> int:
        """It says how many CTAs it takes to cover the heads. They take the same work items."""
        return -(-self.heads // self.cta_heads)

    @property
    def cluster_size(self) -> int:
        return self.team_size if self.block.has_norms else 1

    def in_half_heads(self) -> "AttentionSpec":
        """To the norms, these are the same rows."""
        half = self.sizes.qk // 2
        return replace(self, sizes=HeadSizes(half, half), activations=2 * self.activations)

    @property
    def draws_tickets(self) -> bool:
        """Long keys stay in L2 only if the CTAs take neighbouring items, and form no teams."""
        return self.has_long_keys and not self.block.has_norms

    @property
    def chunk_width(self) -> int:
        return min(self.head_size, 64)

    @property
    def chunks(self) -> int:
        return self.cta_heads * self.head_size // self.chunk_width

    @property
    def query_slots(self) -> int:
        """Each warpgroup has so many. The norms' exchange takes the room of the third."""
        return 1 if self.is_wide else 2 if self.block.has_norms else 3


@dataclass(frozen=True)
class BackwardSpec:
    """This is the backward for short keys, which is fused with the whole block."""

    attention: AttentionSpec
    parameter_gradients: PerParameter[bool]
    has_stragglers: bool
    """Some sequences may have more than `KEY_TILE` keys. The sweep makes those keys' gradients."""

    def __str__(self) -> str:
        return f"{self.attention}, backward for {'mostly ' * self.has_stragglers}short keys"

    @property
    def keeps_derivatives(self) -> bool:
        """There is room for one head's, and only the RMSNorm needs them twice."""
        spec = self.attention
        return spec.cta_heads == 1 and spec.block.post_norm and not spec.is_softmax

    @property
    def splits_rows(self) -> bool:
        """Two warpgroups then share each query tile. A larger team's inboxes would not fit."""
        spec = self.attention
        is_whole = spec.sizes == (CTA_WIDTH, CTA_WIDTH) and not self.has_stragglers
        return self.keeps_derivatives and is_whole and 2 <= spec.team_size <= 4

    @property
    def wants_yields(self) -> bool:
        """Where one warp to a scheduler does nearly all the arithmetic, they only slow it down."""
        return self.splits_rows

    @property
    def recomputes_output(self) -> bool:
        """The RMSNorm's backward needs it, and so does softmax's."""
        return self.attention.block.post_norm or self.attention.is_softmax


@dataclass(frozen=True)
class SweepSpec:
    """This is the backward of the bare attention, in which a CTA owns a tile of keys."""

    attention: AttentionSpec
    serves_stragglers: bool
    """It then leaves out the queries' gradients, and all short sequences."""
    takes_turns: bool
    """The CTAs add to the queries' gradients in the order of their keys."""

    def __str__(self) -> str:
        return f"{self.attention}, backward sweep" + " over stragglers" * self.serves_stragglers

    @property
    def step_rows(self) -> int:
        """A *step* takes so many queries of one head."""
        return QUERY_TILE * (2 if self.attention.head_size <= 64 else 1)

    @property
    def stages(self) -> int:
        return 1 if self.attention.is_wide else 2

    @property
    def is_masked(self) -> bool:
        """Softmax must hide the padding after a sequence's last key too."""
        return self.attention.is_masked or self.attention.is_softmax
