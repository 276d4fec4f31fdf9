"""An activation of your own, with its derivative, inside the GEMM and inside attention."""

from dataclasses import dataclass

import torch

import normfuse


@dataclass(frozen=True)
class QuickGelu(normfuse.Activation):
    """`x * sigmoid(beta * x)`, as in CLIP."""

    beta: float = 1.702

    def value(self, x, ops):
        return x * ops.sigmoid(x * self.beta)

    def slope(self, x, ops):
        gate = ops.sigmoid(x * self.beta)
        return gate + x * gate * (1.0 - gate) * self.beta


def randn(device, *shape, scale=1.0):
    return (torch.randn(shape, device=device, dtype=torch.bfloat16) * scale).requires_grad_()


def mlp_arguments(device, rows, width):
    weight = randn(device, 4 * width, width, scale=width**-0.5)
    return {"x": randn(device, rows, width), "weight": weight, "activation": QuickGelu()}


def attention_arguments(device, batch, length):
    k, v = (randn(device, batch, 128, 2, 128, scale=128**-0.5) for _ in range(2))
    return {"q": randn(device, batch, length, 2, 128), "k": k, "v": v, "activation": QuickGelu()}


if __name__ == "__main__":
    device, size = ("cuda", 512) if torch.cuda.is_available() else ("cpu", 8)
    for op, arguments in (
        (normfuse.norm_linear, mlp_arguments(device, 128 * size, size)),
        (normfuse.flash_norm_attention, attention_arguments(device, size, size)),
    ):
        comparison = normfuse.compare(op, **arguments)  # With backward, as the inputs ask for it.
        print(f"Route: {comparison.explanation.route}", comparison, sep="\n")
        assert comparison["normfuse"].accurate
