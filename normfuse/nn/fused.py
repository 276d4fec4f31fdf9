"""These are modules for the fused ops. Their children are ordinary layers that hold the parameters.

A child that is wrapped, hooked or given another `forward` is called, and the module runs unfused.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from normfuse.nn import unfused
from normfuse.nn.attention import FlashNormAttention as FlashNormAttention  # Old pickles look here.
from normfuse.nn.children import runs_as
from normfuse.nn.norms import Device, LayerNorm, RMSNorm, check_width, new_norm
from normfuse.nn.sharing import shared_linear, shared_norm
from normfuse.ops.linear_norm import linear_norm
from normfuse.ops.linear_norm_linear import linear_norm_linear
from normfuse.ops.norm_linear import norm_linear
from normfuse.ops.norms import default_eps
from normfuse.ops.steps import checks
from normfuse.protocol.activation import Activation
from normfuse.reference.activations import GATED, POINTWISE

Widths = int | Sequence[int]
Linears = nn.Module | Sequence[nn.Module]


class LinearNorm(nn.Module):
    """This is `linear_norm`, with the children `linear` and `norm`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        norm: str = "rms",
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias, device, dtype)
        self.norm = new_norm(norm, out_features, eps, elementwise_affine, device, dtype)

    @classmethod
    def from_modules(cls, linear: nn.Module, norm: nn.Module) -> Self:
        """Shares their parameters."""
        module = cls(1, 1, device="meta")
        module.linear = shared_linear("linear", linear)
        module.norm = _norm_of_width("norm", norm, module.linear.out_features)
        return module.train(norm.training)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        post_residual: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        return_prenorm: bool = False,
    ) -> Any:
        if not (_are_plain_linears(self.linear) and _is_plain_norm(self.norm)):
            checks.check_flag("return_prenorm", return_prenorm)
            z = unfused.add(x, "residual", self.linear(x), residual)
            y = unfused.add(x, "post_residual", unfused.normalize(self.norm, z), post_residual)
            y = y.to(checks.Inputs(x).out_dtype(out_dtype))
            return (y, z) if return_prenorm else y
        return linear_norm(
            x,
            *_weights_and_biases(self.linear),
            **_norm_arguments(self.norm, x),
            residual=residual,
            post_residual=post_residual,
            out_dtype=out_dtype,
            return_prenorm=return_prenorm,
        )


class NormLinear(nn.Module):
    """This is `norm_linear`, with the children `norm` and `linear`.

    A tuple of `out_features` makes `linear` a list. A gated activation takes a pair.
    """

    def __init__(
        self,
        in_features: int,
        out_features: Widths,
        bias: bool = True,
        *,
        norm: str = "rms",
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        activation: str | Activation | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.norm = new_norm(norm, in_features, eps, elementwise_affine, device, dtype)
        self.linear = _new_linears(in_features, out_features, bias, device, dtype)
        self.activation = _checked_activation(activation, self.linear)

    @classmethod
    def from_modules(
        cls, norm: nn.Module, linear: Linears, *, activation: str | Activation | None = None
    ) -> Self:
        """Shares their parameters. `linear` may be a tuple."""
        module = cls(1, 1, device="meta")
        module.linear, width = _shared_linears("linear", linear)
        module.norm = _norm_of_width("norm", norm, width)
        module.activation = _checked_activation(activation, module.linear)
        return module.train(norm.training)

    def forward(
        self, x: Tensor, *, return_prenorm: bool = False, return_normed: bool = False
    ) -> Any:
        if not (_is_plain_norm(self.norm) and _are_plain_linears(self.linear)):
            return unfused.project(
                x, x, self.norm, self.linear, self.activation, return_prenorm, return_normed
            )
        return norm_linear(
            x,
            *_weights_and_biases(self.linear),
            **_norm_arguments(self.norm, x),
            activation=self.activation,
            return_prenorm=return_prenorm,
            return_normed=return_normed,
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class LinearNormLinear(nn.Module):
    """This is `linear_norm_linear`, with the children `linear1`, `norm` and `linear2`.

    A tuple of `out_features` makes `linear2` a list. A gated activation takes a pair.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: Widths,
        bias: bool = True,
        *,
        norm: str = "rms",
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        activation: str | Activation | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.linear1 = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.norm = new_norm(norm, hidden_features, eps, elementwise_affine, device, dtype)
        self.linear2 = _new_linears(hidden_features, out_features, bias, device, dtype)
        self.activation = _checked_activation(activation, self.linear2)

    @classmethod
    def from_modules(
        cls,
        linear1: nn.Module,
        norm: nn.Module,
        linear2: Linears,
        *,
        activation: str | Activation | None = None,
    ) -> Self:
        """Shares their parameters. `linear2` may be a tuple."""
        module = cls(1, 1, 1, device="meta")
        module.linear1 = shared_linear("linear1", linear1)
        module.linear2, width = _shared_linears("linear2", linear2)
        module.norm = _norm_of_width("norm", norm, module.linear1.out_features, width)
        module.activation = _checked_activation(activation, module.linear2)
        return module.train(norm.training)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        return_prenorm: bool = False,
        return_normed: bool = False,
    ) -> Any:
        if not (_are_plain_linears(self.linear1, self.linear2) and _is_plain_norm(self.norm)):
            z = unfused.add(x, "residual", self.linear1(x), residual)
            return unfused.project(
                x, z, self.norm, self.linear2, self.activation, return_prenorm, return_normed
            )
        weight2, bias2 = _weights_and_biases(self.linear2)
        return linear_norm_linear(
            x,
            self.linear1.weight,
            weight2,
            self.linear1.bias,
            bias2,
            **_norm_arguments(self.norm, x),
            residual=residual,
            activation=self.activation,
            return_prenorm=return_prenorm,
            return_normed=return_normed,
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def _new_linears(k: int, widths: Widths, *choices: Any) -> nn.Module:
    if isinstance(widths, int):
        return nn.Linear(k, widths, *choices)
    return nn.ModuleList(nn.Linear(k, width, *choices) for width in widths)


def _shared_linears(name: str, given: Any) -> tuple[nn.Module, int]:
    """Returns the shared layers, and the width of their input."""
    if not isinstance(given, (tuple, list, nn.ModuleList)):
        return (linear := shared_linear(name, given)), linear.in_features
    linears = [shared_linear(f"{name}[{index}]", each) for index, each in enumerate(given)]
    if len(ks := {linear.in_features for linear in linears}) != 1:
        raise ValueError(f"{name} has in_features {sorted(ks)}; there must be exactly one")
    return nn.ModuleList(linears), ks.pop()


def _norm_of_width(name: str, given: nn.Module, *widths: int) -> LayerNorm | RMSNorm:
    kinds: tuple[type[Any], ...] = RMSNorm, LayerNorm
    norm: LayerNorm | RMSNorm = shared_norm(name, given, *kinds)
    for width in widths:
        check_width(name, norm, width)
    return norm


def _checked_activation(
    activation: str | Activation | None, linears: nn.Module
) -> str | Activation | None:
    name = checks.activation_name("activation", activation, (None, *POINTWISE, *GATED))
    widths = [layer.out_features for layer in linears.modules() if isinstance(layer, nn.Linear)]
    if not widths:
        raise ValueError("out_features is empty; it must hold at least one width")
    if name in GATED and (len(widths) != 2 or widths[0] != widths[1]):
        raise ValueError(f"out_features is {widths}; activation {activation!r} needs an equal pair")
    return activation


def _are_plain_linears(*children: nn.Module) -> bool:
    layers = [layer for child in children for layer in unfused.each_linear(child)]
    return all([runs_as(layer, nn.Linear) for layer in layers])


def _is_plain_norm(norm: Any) -> bool:
    is_norm = runs_as(norm, RMSNorm, LayerNorm, nn.RMSNorm, nn.LayerNorm)
    return is_norm and len(norm.normalized_shape) == 1


def _weights_and_biases(linears: Any) -> tuple[Any, Any]:
    if isinstance(linears, nn.ModuleList):
        return tuple([each.weight for each in linears]), tuple([each.bias for each in linears])
    return linears.weight, linears.bias


def _norm_arguments(norm: LayerNorm | RMSNorm, x: Tensor) -> dict[str, Any]:
    is_layer = isinstance(norm, nn.LayerNorm)
    return {
        "norm": "layer" if is_layer else "rms",
        "norm_weight": norm.weight,
        "norm_bias": getattr(norm, "bias", None) if is_layer else None,
        "eps": default_eps(x) if norm.eps is None else norm.eps,
    }
