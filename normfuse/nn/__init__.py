"""These are the ops as modules. Only `__all__` is public."""

from normfuse.nn.attention import FlashNormAttention
from normfuse.nn.fused import LinearNorm, LinearNormLinear, NormLinear
from normfuse.nn.norms import LayerNorm, RMSNorm

__all__ = [
    "FlashNormAttention",
    "LayerNorm",
    "LinearNorm",
    "LinearNormLinear",
    "NormLinear",
    "RMSNorm",
]
