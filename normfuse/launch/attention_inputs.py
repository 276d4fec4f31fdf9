"""These are the arguments that every route of attention takes, forward and backward."""

from typing import NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from normfuse.extend import registry
from normfuse.kernels.sm90.attention.spec import (
    CTA_WIDTH,
    HEAD_SIZES,
    KEY_TILE,
    OPEN,
    Block,
    HeadSizes,
)
from normfuse.kernels.sm90.attention.tensors import Indices, PerParameter
from normfuse.protocol.activation import ActivationChoice
from normfuse.reference.norms import Norm


class AttentionInputs(NamedTuple):
    """The registered ops' schemas list these fields in this order."""

    q: Tensor
    k: Tensor
    v: Tensor
    ln_weight: Tensor | None
    ln_bias: Tensor | None
    rms_weight: Tensor | None
    q_offsets: Tensor | None
    k_offsets: Tensor | None
    activations: str
    """It is one name for all the heads, or one for each, with commas between."""
    scale: float
    eps: float | None
    """It is `None` for `gdpa`, which has no norms."""

    @property
    def head_activations(self) -> tuple[ActivationChoice, ...]:
        choices = tuple(map(registry.activation_of, self.activations.split(",")))
        return choices * (self.q.shape[-2] // len(choices))

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.q_offsets is None else self.q_offsets.shape[0] - 1

    @property
    def key_batch(self) -> int:
        return self.k.shape[0] if self.k_offsets is None else self.k_offsets.shape[0] - 1

    @property
    def sizes(self) -> HeadSizes:
        return HeadSizes(self.q.shape[-1], self.v.shape[-1])

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:-1], self.v.shape[-1]

    @property
    def has_long_keys(self) -> bool:
        """Jagged ones count by their mean length."""
        if self.k_offsets is None:
            return guard_or_false(self.k.shape[1] > KEY_TILE)
        return guard_or_false(self.k.shape[0] > KEY_TILE * self.key_batch)

    @property
    def parameters(self) -> PerParameter[Tensor | None]:
        return PerParameter(self.ln_weight, self.ln_bias, self.rms_weight)

    def differentiated(self, wanted: PerParameter[bool]) -> dict[str, Tensor]:
        """Returns `q`, `k`, `v` and the `wanted` parameters, whose gradients backward makes."""
        tensors = {"q": self.q, "k": self.k, "v": self.v}
        for name, parameter in self.parameters._asdict().items():
            if getattr(wanted, name) and parameter is not None:
                tensors[name] = parameter
        return tensors

    def norms(self) -> tuple[Norm, Norm]:
        eps = self.eps or 0.0
        layer_norm = Norm("layer", self.ln_weight, self.ln_bias, eps)
        return layer_norm, Norm("rms", self.rms_weight, None, eps)


class AttentionOptions(NamedTuple):
    """These come last in the schemas, so programs that were stored without them still load."""

    left: int = OPEN
    right: int = OPEN
    """They are the sides of the window. A causal mask has nothing on the right."""
    num_targets: Tensor | None = None
    key_index: Tensor | None = None
    out_scale: float = 1.0
    deterministic: bool = True
    pre_norm: bool = True
    inner_residual: bool = True
    post_norm: bool = True
    outer_residual: bool = True
    keeps_attended: bool = False
    """Forward leaves the attention term and LSE to backward, which else computes them again."""


class AttentionCall(NamedTuple):
    inputs: AttentionInputs
    options: AttentionOptions

    @property
    def block(self) -> Block:
        given = self.options
        if self.inputs.eps is None:
            return Block()
        return Block(given.pre_norm, given.inner_residual, given.post_norm, given.outer_residual)

    @property
    def indices(self) -> Indices[Tensor | None]:
        inputs, options = self
        return Indices(inputs.q_offsets, inputs.k_offsets, options.key_index, options.num_targets)

    @property
    def is_softmax(self) -> bool:
        return self.inputs.activations == "softmax"

    @property
    def is_masked(self) -> bool:
        return self.options.left < OPEN or self.options.right < OPEN

    @property
    def is_plain(self) -> bool:
        """It has none of the options that only the sweep can differentiate."""
        return not self.is_masked and self.options.key_index is None and self.options.out_scale == 1

    @property
    def needs_sweep(self) -> bool:
        """If not, the backward for short keys serves."""
        qk, v = self.inputs.sizes
        is_whole = qk == v and qk <= CTA_WIDTH and qk in HEAD_SIZES
        return not (is_whole and self.is_plain) or self.inputs.has_long_keys

    def bare(self, q: Tensor) -> "AttentionCall":
        """Returns the attention alone, for these queries."""
        nothing = {"ln_weight": None, "ln_bias": None, "rms_weight": None, "eps": None}
        return AttentionCall(self.inputs._replace(q=q, **nothing), self.options)  # type: ignore[arg-type]
