"""normfuse fuses LayerNorm and RMSNorm into a GEMM or attention kernel.

Only `__all__` is public.
"""

from normfuse import nn
from normfuse.compat.first_release import add_old_module_name
from normfuse.compiler.backend import backend
from normfuse.compiler.fuse import NormReport
from normfuse.compiler.inductor_pass import InductorPass
from normfuse.compiler.regions.absorb import RegionReport
from normfuse.compiler.report import Report, report
from normfuse.ops.attention import flash_norm_attention, gdpa
from normfuse.ops.dispatch.explaining import explain
from normfuse.ops.gemm import gemm
from normfuse.ops.linear_norm import linear_norm
from normfuse.ops.linear_norm_linear import linear_norm_linear
from normfuse.ops.norm_linear import norm_linear
from normfuse.ops.norms import layer_norm, rms_norm
from normfuse.planning.heuristics import Explanation
from normfuse.protocol.activation import Activation
from normfuse.protocol.config import AttentionConfig, GemmConfig
from normfuse.tools.compare import Comparison, Measurement, compare
from normfuse.tools.precompile import CompiledKernel, precompile
from normfuse.tools.tune import Tuning, tune

add_old_module_name("normfuse.heuristics", Explanation)

__version__ = "0.1.0"
__all__ = [
    "Activation",
    "AttentionConfig",
    "Comparison",
    "CompiledKernel",
    "Explanation",
    "GemmConfig",
    "InductorPass",
    "Measurement",
    "NormReport",
    "RegionReport",
    "Report",
    "Tuning",
    "backend",
    "compare",
    "explain",
    "flash_norm_attention",
    "gdpa",
    "gemm",
    "layer_norm",
    "linear_norm",
    "linear_norm_linear",
    "nn",
    "norm_linear",
    "precompile",
    "report",
    "rms_norm",
    "tune",
]
