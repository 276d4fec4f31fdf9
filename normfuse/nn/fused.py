"""These are modules for the fused ops. Their children are ordinary layers that hold the parameters.

A child that is wrapped, hooked or given another `forward` is called, and the module runs unfused.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from normfuse.nn import unfused
from normfuse.nn.children import runs_as
from normfuse.nn.norms import LayerNorm, RMSNorm
from normfuse.nn.sharing import shared_linear, shared_norm
from normfuse.ops.attention import flash_norm_attention, gdpa
from normfuse.ops.linear_norm import linear_norm
from normfuse.ops.linear_norm_linear import linear_norm_linear
from normfuse.ops.norm_linear import norm_linear
from normfuse.ops.norms import default_eps
from normfuse.ops.steps import checks
from normfuse.ops.steps.attention_checks import check_sequences, checked_activations, checked_scale
from normfuse.ops.steps.attention_unfused import rows_outside, with_harmless_rows
from normfuse.protocol.activation import Activation
from normfuse.reference.activations import GATED, POINTWISE

Device = torch.device | str | int | None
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
        self.norm = _new_norm(norm, out_features, eps, elementwise_affine, device, dtype)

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
        self.norm = _new_norm(norm, in_features, eps, elementwise_affine, device, dtype)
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
        self.norm = _new_norm(norm, hidden_features, eps, elementwise_affine, device, dtype)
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


class FlashNormAttention(nn.Module):
    """This is `flash_norm_attention`, with the children `layer_norm` and `rms_norm`."""

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        *,
        activation: str | Activation | Sequence[str | Activation] = "gelu_tanh",
        scale: float | None = None,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        names = checked_activations(activation, num_heads)
        checked_scale(scale, names, head_dim)
        self.num_heads, self.head_dim = num_heads, head_dim
        self.activation, self.scale = activation, scale
        choices = num_heads * head_dim, eps, elementwise_affine, device, dtype
        self.layer_norm, self.rms_norm = _new_norm("layer", *choices), _new_norm("rms", *choices)

    @classmethod
    def from_modules(
        cls,
        layer_norm: nn.Module,
        rms_norm: nn.Module,
        num_heads: int,
        *,
        activation: str | Activation | Sequence[str | Activation] = "gelu_tanh",
        scale: float | None = None,
    ) -> Self:
        """Shares their parameters. The two must have one width and one `eps`."""
        first = shared_norm("layer_norm", layer_norm, LayerNorm)
        second = shared_norm("rms_norm", rms_norm, RMSNorm)
        width = first.normalized_shape[-1]
        _check_width("layer_norm", first, width)
        _check_width("rms_norm", second, width)
        if second.eps != first.eps:
            raise ValueError(f"rms_norm has eps={second.eps}; it must be layer_norm's, {first.eps}")
        if num_heads < 1 or width % num_heads:
            raise ValueError(f"num_heads is {num_heads}; it must divide the norms' width, {width}")
        module = cls(
            num_heads, width // num_heads, activation=activation, scale=scale, device="meta"
        )
        module.layer_norm, module.rms_norm = first, second
        return module.train(layer_norm.training)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_q: int | Tensor | None = None,
        max_seqlen_k: int | Tensor | None = None,
    ) -> Tensor:
        if isinstance(q, Tensor) and q.shape[-2:] != (self.num_heads, self.head_dim):
            raise ValueError(
                f"q has shape {list(q.shape)}; it must end in [{self.num_heads}, {self.head_dim}]"
            )
        options: dict[str, Any] = {
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_k": cu_seqlens_k,
            "max_seqlen_q": max_seqlen_q,
            "max_seqlen_k": max_seqlen_k,
            "activation": self.activation,
            "scale": self.scale,
        }
        first: Any = self.layer_norm
        second = self.rms_norm
        if not (
            runs_as(first, LayerNorm, nn.LayerNorm)
            and runs_as(second, RMSNorm, nn.RMSNorm)
            and first.eps == second.eps
        ):
            return self._call_children(q, k, v, options)
        return flash_norm_attention(
            q,
            k,
            v,
            **options,
            ln_weight=first.weight,
            ln_bias=first.bias,
            rms_weight=second.weight,
            eps=first.eps,
        )

    def _call_children(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        dtype, offsets = checks.Inputs(q, "q").dtype, options["cu_seqlens_q"]
        check_sequences("q", q, offsets)
        outside = rows_outside(q, offsets)
        stream = q.flatten(-2)
        if outside is not None:
            stream = with_harmless_rows(stream, outside)
        u = unfused.normalize(self.layer_norm, stream)
        attended = gdpa(u.view(q.shape), k, v, **options).flatten(-2)
        out = unfused.normalize(self.rms_norm, attended + u) + stream
        if outside is not None:
            out = out.masked_fill(outside, 0)
        return out.to(dtype).view(q.shape)

    def extra_repr(self) -> str:
        return (
            f"{self.num_heads}, {self.head_dim}, activation={self.activation!r}, scale={self.scale}"
        )


def _new_norm(
    kind: str, width: int, eps: float, affine: bool, device: Device, dtype: torch.dtype | None
) -> LayerNorm | RMSNorm:
    checks.check_choice("norm", kind, ("rms", "layer"))
    checks.check_eps(eps)
    return (LayerNorm if kind == "layer" else RMSNorm)(
        width, eps, affine, device=device, dtype=dtype
    )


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
        _check_width(name, norm, width)
    return norm


def _check_width(name: str, norm: LayerNorm | RMSNorm, width: int) -> None:
    if norm.normalized_shape != (width,):
        raise ValueError(f"{name} has shape {list(norm.normalized_shape)}; it must be [{width}]")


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
