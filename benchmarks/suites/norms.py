"""The standalone norms beside Quack's. The parameters are fp32, as its LayerNorm requires."""

from functools import partial

import torch

import normfuse
from benchmarks.case import HAS_QUACK, Case, Trial, randn, within

_ELEMENTS = 2**27


def standalone(width, norm, backward):
    x, grad = (randn(_ELEMENTS // width, width) for _ in range(2))
    parameters = [randn(width, dtype=torch.float32) for _ in range(1 + (norm == "layer"))]
    op = normfuse.layer_norm if norm == "layer" else normfuse.rms_norm

    def ours(x, *parameters):
        return op(x, width, *parameters, eps=1e-6)

    contenders = {"normfuse": lambda _: ours(x, *parameters)}
    if backward:
        leaves = [tensor.detach().requires_grad_() for tensor in (x, *parameters)]
        y = ours(*leaves)
        contenders["normfuse"] = lambda _: torch.autograd.grad(y, leaves, grad, retain_graph=True)
    if HAS_QUACK:
        contenders["Quack"] = _quack(norm, x, parameters, grad if backward else None)
    return Trial(contenders, "split", "Quack" if HAS_QUACK else None)


def _quack(norm, x, parameters, grad):
    from quack.rmsnorm import layernorm_bwd, layernorm_fwd, rmsnorm_bwd, rmsnorm_fwd

    if norm == "layer":
        if grad is None:
            return lambda _: layernorm_fwd(x, *parameters)
        _, rstd, mean = layernorm_fwd(x, *parameters, return_rstd=True, return_mean=True)
        return lambda _: layernorm_bwd(x, parameters[0], grad, rstd, mean)
    if grad is None:
        return lambda _: rmsnorm_fwd(x, *parameters)[0]
    rstd = rmsnorm_fwd(x, *parameters, store_rstd=True)[2]
    return lambda _: rmsnorm_bwd(x, *parameters, grad, rstd)[:2]


def cases():
    for direction in ("forward", "backward"):
        for norm in ("rms", "layer"):
            for width in (512, 1024, 2048, 4096, 8192, 16384, 32768, 65536):
                build = partial(standalone, width, norm, direction == "backward")
                yield Case(
                    direction, f"{_ELEMENTS // width}×{width} {norm}", build, (within("Quack", 5),)
                )
