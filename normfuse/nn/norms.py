"""These are drop-in replacements for torch's norms: the same arguments, attributes and
`state_dict`.
"""

from typing import Self

import torch
from torch import Tensor, nn

from normfuse.nn.sharing import shared_norm
from normfuse.ops.norms import layer_norm, rms_norm
from normfuse.ops.steps import checks

Device = torch.device | str | int | None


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


def new_norm(
    kind: str, width: int, eps: float, affine: bool, device: Device, dtype: torch.dtype | None
) -> LayerNorm | RMSNorm:
    checks.check_choice("norm", kind, ("rms", "layer"))
    checks.check_eps(eps)
    return (LayerNorm if kind == "layer" else RMSNorm)(
        width, eps, affine, device=device, dtype=dtype
    )


def check_width(name: str, norm: LayerNorm | RMSNorm, width: int) -> None:
    if norm.normalized_shape != (width,):
        raise ValueError(f"{name} has shape {list(norm.normalized_shape)}; it must be [{width}]")
