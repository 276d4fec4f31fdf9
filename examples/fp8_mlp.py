"""A Llama MLP and the norms around it, in FP8: three GEMMs, each of which quantises for the next.

Activations have a scale for each token, and weights one for each output column.
"""

import torch
import torch.nn.functional as F

import normfuse


def quantize(h):
    scale = h.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (h / scale).to(torch.float8_e4m3fn), scale


def add_norm_quantize(product, x_scale, weight_scale, residual, gain):
    z = (product * x_scale * weight_scale).to(residual.dtype) + residual
    return *quantize(F.rms_norm(z.float(), z.shape[-1:], gain.float(), 1e-5)), z


def swiglu_quantize(products, x_scale, gate_scale, up_scale):
    gate, up = products
    return quantize(F.silu(gate * x_scale * gate_scale) * (up * x_scale * up_scale))


def after_attention(x, x_scale, stream, weights, scales, gains, gemm=normfuse.gemm):
    """Returns the next layer's input in FP8, its scales, and the residual stream."""

    def step(x, weight, fusion, **tensors):
        return gemm(x, weight, fusion=fusion, fast_accum=True, **tensors)

    def add_norm(x, x_scale, name, residual, gain):
        tensors = {"x_scale": x_scale, "weight_scale": scales[name], "residual": residual}
        return step(x, weights[name], add_norm_quantize, gain=gain, **tensors)

    x, x_scale, stream = add_norm(x, x_scale, "out", stream, gains[0])
    tensors = {"x_scale": x_scale, "gate_scale": scales["gate"], "up_scale": scales["up"]}
    x, x_scale = step(x, (weights["gate"], weights["up"]), swiglu_quantize, **tensors)
    return add_norm(x, x_scale, "down", stream, gains[1])


def in_fp32(x, stream, weights, gains):
    stream = stream.float() + x @ weights["out"].T
    h = F.rms_norm(stream, gains[0].shape, gains[0].float(), 1e-5)
    stream = stream + (F.silu(h @ weights["gate"].T) * (h @ weights["up"].T)) @ weights["down"].T
    return F.rms_norm(stream, gains[1].shape, gains[1].float(), 1e-5)


def relative_error(device, tokens, width, hidden, gemm=normfuse.gemm):
    """Returns how far quantising takes the result from that in fp32."""
    shapes = {"out": (width, width), "down": (width, hidden)}
    shapes |= dict.fromkeys(("gate", "up"), (hidden, width))
    wide = {name: torch.randn(s, device=device) * s[1] ** -0.5 for name, s in shapes.items()}
    x, stream = torch.randn(2, tokens, width, device=device)
    stream, gains = stream.bfloat16(), torch.rand(2, width, device=device).add(0.5).bfloat16()
    weights, scales = {}, {}
    for name, weight in wide.items():
        weights[name], scale = quantize(weight)
        scales[name] = scale.flatten()
    h, h_scale, _ = after_attention(*quantize(x), stream, weights, scales, gains, gemm)
    expected = in_fp32(x, stream, wide, gains)
    return float((h.float() * h_scale - expected).norm() / expected.norm())


def explained_gemm(*args, **kwargs):
    print(f"Route: {normfuse.explain(normfuse.gemm, *args, **kwargs)}")
    return normfuse.gemm(*args, **kwargs)


if __name__ == "__main__":
    sizes = ("cuda", 16384, 2048, 8192) if torch.cuda.is_available() else ("cpu", 64, 256, 512)
    error = relative_error(*sizes, explained_gemm)
    print(f"Against fp32, the next layer's input is off by {error:.1%}")
