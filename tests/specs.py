"""The kernels that the ops would launch, described without a GPU."""

import torch

from normfuse import jit
from normfuse.ops.gemm import gemm_spec


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def linear_norm_spec(depth, width, config, norm="layer", options="bare", dtype=torch.bfloat16):
    """`options` is "bare", "affine", "residual", "everything", or that with "fp32" tensors."""
    wide = torch.float32 if options == "fp32" else dtype
    vector = None if options == "bare" else meta(width, dtype=wide)
    bias = None if options == "bare" else meta(width, dtype=dtype)
    stream = None if options in ("bare", "affine") else meta(256, width, dtype=wide)
    post_residual = None if options == "residual" else stream
    y = meta(256, width, dtype=dtype)
    arguments = bias, vector, vector, stream, post_residual, y, stream, 1e-5, None, None
    x, weight = meta(256, depth, dtype=dtype), meta(width, depth, dtype=dtype)
    return gemm_spec(
        jit.fusion("norm_forward", "NormForward", norm), config, [x], [weight], [arguments]
    )
