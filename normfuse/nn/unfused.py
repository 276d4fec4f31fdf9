"""These compute what the fused modules do, by calling children that must really run."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from normfuse.ops.steps import checks
from normfuse.ops.steps.projection import pack_outputs
from normfuse.protocol.activation import Activation
from normfuse.reference import activations, norms


def each_linear(linears: nn.Module) -> list[nn.Module]:
    return list(linears) if isinstance(linears, nn.ModuleList) else [linears]


def add(x: Tensor, name: str, total: Tensor, term: Tensor | None) -> Tensor:
    """Adds a residual, which must be what the fused op would take beside the input `x`."""
    checks.Inputs(x).optional(name, term, total.shape)
    return norms.add(total, term)


def normalize(norm: nn.Module, z: Tensor) -> Tensor:
    """Calls the norm. The result has `z`'s dtype, as in the fused ops."""
    weight = getattr(norm, "weight", None)
    if isinstance(weight, Tensor) and z.dtype.itemsize > weight.dtype.itemsize:
        # An fp32 stream beside 16-bit parameters, which a norm on its own refuses.
        wide = {name: parameter.to(z.dtype) for name, parameter in norm.named_parameters()}
        normed = torch.func.functional_call(norm, wide, (z,))
    else:
        normed = norm(z)
    rounded: Tensor = normed.to(z.dtype)
    return rounded


def project(
    x: Tensor,
    z: Tensor,
    norm: nn.Module,
    linears: nn.Module,
    activation: str | Activation | None,
    return_prenorm: bool,
    return_normed: bool,
) -> Tensor | tuple[Tensor | Sequence[Tensor], ...]:
    """Returns `activation(linear(norm(z)))`, returned as `norm_linear` returns it."""
    checks.check_flag("return_prenorm", return_prenorm)
    checks.check_flag("return_normed", return_normed)
    normed = normalize(norm, z)
    rounded = normed.to(checks.Inputs(x).dtype)
    is_list = isinstance(linears, nn.ModuleList)
    products = [linear(rounded) for linear in each_linear(linears)]
    name = activation if isinstance(activation, str) else "identity"
    if isinstance(activation, Activation):
        ys = [activations.own_pointwise(activation).forward(product) for product in products]
    else:
        ys = activations.activate(name, products)
    extras = z if return_prenorm else None, normed if return_normed else None
    return pack_outputs(products if is_list else products[0], name, ys, *extras)  # type: ignore[no-any-return]
