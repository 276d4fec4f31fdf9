"""LayerNorm and RMSNorm, fused into the neighbouring GEMM. Only `__all__` is public."""

from normfuse.config import GemmConfig
from normfuse.heuristics import Explanation
from normfuse.ops.linear_norm import linear_norm
from normfuse.ops.routes import explain

__version__ = "0.1.0"
__all__ = ["Explanation", "GemmConfig", "explain", "linear_norm"]
