"""The neighbours that a GEMM has in real models, forward and backward, as PyTorch functions.

Running this prints the program that `normfuse.gemm` derives from each.
"""

import torch
import torch.nn.functional as F

import normfuse

aten = torch.ops.aten


def add_norm(product, bias, gain, shift, residual=None):
    z = product + bias if residual is None else product + bias + residual
    return F.layer_norm(z, z.shape[-1:], gain, shift)


def dropout_add_norm(product, bias, residual, gain, shift, p=0.1):
    z = residual + F.dropout(product + bias, p)
    return F.layer_norm(z, z.shape[-1:], gain, shift), z


def sandwich_norm(product, inner_gain, residual, gain):
    z = residual + F.rms_norm(product, gain.shape, inner_gain, 1e-6)
    return F.rms_norm(z, gain.shape, gain, 1e-6), z


def layer_scale_norm(product, scale, stream, gain, shift):
    """`stream` is in fp32, as under autocast. Backward will need the product for `scale`."""
    z = stream + product * scale
    h = F.layer_norm(z, z.shape[-1:], gain.to(z.dtype), shift.to(z.dtype))
    return h.to(product.dtype), z, product


def gelu_backward(product, before):
    """`product` is the gradient of the activation's output. The sum is that of the bias."""
    grad = aten.gelu_backward(product, before)
    return grad, grad.sum(0)


def swiglu_backward(product, gate, up):
    return aten.silu_backward(product * up, gate), product * F.silu(gate)


def layer_norm_backward(product, z, mean, rstd, gain):
    """This is how autograd writes it. It returns the gradients of `z`, the gain and the shift."""
    width, grad = product.shape[-1], product.float()
    x_hat = (z.float() - mean) * rstd
    scaled = grad * gain.float()
    centred = scaled * width - scaled.sum(-1, keepdim=True)
    grad_z = rstd / width * (centred - x_hat * (scaled * x_hat).sum(-1, keepdim=True))
    return grad_z.to(z.dtype), (grad * x_hat).sum(0).to(gain.dtype), grad.sum(0).to(gain.dtype)


KEYWORDS = {
    add_norm: ("bias", "gain", "shift"),
    dropout_add_norm: ("bias", "residual", "gain", "shift"),
    sandwich_norm: ("inner_gain", "residual", "gain"),
    layer_scale_norm: ("scale", "stream", "gain", "shift"),
    gelu_backward: ("before",),
    swiglu_backward: ("gate", "up"),
    layer_norm_backward: ("z", "mean", "rstd", "gain"),
}


def make_arguments(function, device, rows, k, width):
    def randn(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=device, dtype=dtype)

    def make(name):
        if name in ("mean", "rstd"):
            return randn(rows, 1, dtype=torch.float32) / 20 + (name == "rstd")
        if name == "stream":
            return randn(rows, width, dtype=torch.float32)
        is_matrix = name in ("residual", "before", "gate", "up", "z")
        return randn(rows, width) if is_matrix else randn(width)

    # In backward the product is `grad @ weight`, so the weight is given transposed.
    weight = randn(k, width).T if "backward" in function.__name__ else randn(width, k)
    tensors = {name: make(name) for name in KEYWORDS[function]}
    return {"x": randn(rows, k), "weight": weight * k**-0.5, "fusion": function} | tensors


if __name__ == "__main__":
    sizes = ("cuda", 16384, 768, 768) if torch.cuda.is_available() else ("cpu", 16, 64, 64)
    for function in KEYWORDS:
        explanation = normfuse.explain(normfuse.gemm, **make_arguments(function, *sizes))
        print(function.__name__, f"Route: {explanation}", explanation.program, "", sep="\n")
