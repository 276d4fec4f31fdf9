"""These are the arguments that every route of attention takes, forward and backward."""

from typing import NamedTuple

from torch import Tensor

from normfuse.extend import registry
from normfuse.kernels.sm90.attention.tensors import PerParameter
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
