"""These are drop-in replacements for torch's norms: the same arguments, attributes and
`state_dict`.
"""

from typing import Self

from torch import Tensor, nn

from normfuse.nn.sharing import shared_norm
from normfuse.ops.norms import layer_norm, rms_norm


class RMSNorm(nn.RMSNorm):
    """This is `torch.nn.RMSNorm` on normfuse's standalone kernel."""

    @classmethod
    def from_module(cls, norm: nn.Module) -> Self:
        """Shares the parameters of an RMSNorm, torch's or one in the style of Llama's."""
        return shared_norm("norm", norm, cls)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    """This is `torch.nn.LayerNorm` on normfuse's standalone kernel."""

    @classmethod
    def from_module(cls, norm: nn.Module) -> Self:
        """Shares the parameters of a LayerNorm."""
        return shared_norm("norm", norm, cls)

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
