"""The kernels that the ops would launch, described without a GPU."""

from functools import partial

import torch

from normfuse import jit
from normfuse.ops.gemm_launch import gemm_spec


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


def norm_linear_spec(
    depth, widths, config, norm, activation="identity", gated=False, dtype=torch.bfloat16
):
    """With every argument that training can bring."""
    fp32 = partial(meta, dtype=torch.float32)
    scales_input = norm == "rms" and dtype == torch.bfloat16
    shared = (
        1e-5,
        meta(depth) if scales_input else None,
        norm and fp32(256),
        fp32(256) if norm == "layer" else None,
    )

    def linear(width):
        sums, scales = (
            fp32(width) if used else None for used in (norm == "layer", dtype == torch.float16)
        )
        return (
            sums,
            scales,
            fp32(width),
            None if activation == "identity" else meta(256, width, dtype=dtype),
        )

    arguments = [
        (
            meta(256, width, dtype=dtype),
            *shared,
            *linear(width),
            *(linear(width) if gated else [None] * 4),
        )
        for width in widths
    ]
    weights = [meta(width, depth, dtype=dtype) for width in widths for _ in range(1 + gated)]
    fusion = jit.fusion("lazy_prenorm", "LazyPreNorm", norm, depth, activation, gated)
    return gemm_spec(fusion, config, [meta(256, depth, dtype=dtype)], weights, arguments)


def backward_spec(depth, width, config, options):
    """LayerNorm's, with "unit" rows saved, or else its input in a "bf16" or "fp32" stream."""
    fp32, is_unit = partial(meta, dtype=torch.float32), options == "unit"
    wide = fp32 if options == "fp32" else meta
    stream, vector, rows = wide(256, width), wide(width), fp32(256)
    if is_unit:
        arguments = stream, rows, None, vector, None, None, None, stream, None, None, None, None
    else:
        rounded, sums = meta(256, width), fp32(8, width)
        outputs = stream, rounded if options == "fp32" else None, rounded, sums, sums
        arguments = stream, rows, rows, vector, vector, None, stream, *outputs
    fusion = jit.fusion("norm_backward", "NormBackward", "layer", is_unit)
    return gemm_spec(fusion, config, [meta(256, depth)], [meta(depth, width).T], [arguments])
