"""This is `flash_norm_attention` as a module. It treats its children as those of `fused.py` do."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from normfuse.nn import unfused
from normfuse.nn.children import runs_as
from normfuse.nn.norms import Device, LayerNorm, RMSNorm, check_width, new_norm
from normfuse.nn.sharing import shared_norm
from normfuse.ops.attending import checking
from normfuse.ops.attending.split import rows_outside
from normfuse.ops.attention import flash_norm_attention, gdpa
from normfuse.ops.norms import default_eps
from normfuse.ops.steps import checks
from normfuse.protocol.activation import Activation

Window = tuple[int | None, int | None] | None


class FlashNormAttention(nn.Module):
    """This is `flash_norm_attention`, with the children `layer_norm` and `rms_norm`.

    A norm that is switched off is `None`.
    """

    # A module that was pickled without these finds them here.
    causal: bool = False
    window: Window = None
    out_scale: float = 1.0
    deterministic: bool = True
    inner_residual: bool = True
    outer_residual: bool = True

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        *,
        activation: str | Activation | Sequence[str | Activation] = "gelu_tanh",
        scale: float | None = None,
        causal: bool = False,
        window: Window = None,
        out_scale: float = 1.0,
        deterministic: bool = True,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        pre_norm: bool = True,
        inner_residual: bool = True,
        post_norm: bool = True,
        outer_residual: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        names = checking.checked_activations(activation, num_heads)
        checking.checked_scale(scale, names, head_dim)
        checking.checked_window(window, causal)
        checking.checked_factor("out_scale", out_scale)
        checks.check_flag("deterministic", deterministic)
        checks.check_flag("pre_norm", pre_norm)
        checks.check_flag("inner_residual", inner_residual)
        checks.check_flag("post_norm", post_norm)
        checks.check_flag("outer_residual", outer_residual)
        self.num_heads, self.head_dim = num_heads, head_dim
        self.activation, self.scale, self.out_scale = activation, scale, out_scale
        self.causal, self.window, self.deterministic = causal, window, deterministic
        self.inner_residual, self.outer_residual = inner_residual, outer_residual
        choices = num_heads * head_dim, eps, elementwise_affine, device, dtype
        self.layer_norm = new_norm("layer", *choices) if pre_norm else None
        self.rms_norm = new_norm("rms", *choices) if post_norm else None

    @classmethod
    def from_modules(
        cls,
        layer_norm: nn.Module | None,
        rms_norm: nn.Module | None,
        num_heads: int,
        *,
        activation: str | Activation | Sequence[str | Activation] = "gelu_tanh",
        scale: float | None = None,
        causal: bool = False,
        window: Window = None,
        out_scale: float = 1.0,
        deterministic: bool = True,
        inner_residual: bool = True,
        outer_residual: bool = True,
    ) -> Self:
        """Shares their parameters. The two must have one width and one `eps`. One may be `None`."""
        first = None if layer_norm is None else shared_norm("layer_norm", layer_norm, LayerNorm)
        second = None if rms_norm is None else shared_norm("rms_norm", rms_norm, RMSNorm)
        if (either := first or second) is None:
            raise ValueError("layer_norm and rms_norm are both None; one must give the width")
        width = either.normalized_shape[-1]
        for name, norm in (("layer_norm", first), ("rms_norm", second)):
            if norm is not None:
                check_width(name, norm, width)
        if first and second and second.eps != first.eps:
            raise ValueError(f"rms_norm has eps={second.eps}; it must be layer_norm's, {first.eps}")
        if num_heads < 1 or width % num_heads:
            raise ValueError(f"num_heads is {num_heads}; it must divide the norms' width, {width}")
        module = cls(
            num_heads,
            width // num_heads,
            activation=activation,
            scale=scale,
            causal=causal,
            window=window,
            out_scale=out_scale,
            deterministic=deterministic,
            inner_residual=inner_residual,
            outer_residual=outer_residual,
            device="meta",
        )
        module.layer_norm, module.rms_norm = first, second
        return module.train(either.training)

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
        num_targets: Tensor | None = None,
        key_index: Tensor | None = None,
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
            "causal": self.causal,
            "window": self.window,
            "num_targets": num_targets,
            "key_index": key_index,
            "out_scale": self.out_scale,
            "deterministic": self.deterministic,
        }
        first, second = self.layer_norm, self.rms_norm
        if not (
            (first is None or runs_as(first, LayerNorm, nn.LayerNorm))
            and (second is None or runs_as(second, RMSNorm, nn.RMSNorm))
            and (first is None or second is None or first.eps == second.eps)
        ):
            return self._call_children(q, k, v, options)
        if second is not None:
            eps = default_eps(q) if second.eps is None else second.eps
            options |= {"rms_weight": second.weight, "eps": eps}
        if first is not None:
            options |= {"ln_weight": first.weight, "ln_bias": first.bias, "eps": first.eps}
        return flash_norm_attention(
            q,
            k,
            v,
            **options,
            pre_norm=first is not None,
            inner_residual=self.inner_residual,
            post_norm=second is not None,
            outer_residual=self.outer_residual,
        )

    def _call_children(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        dtype, offsets = checks.Inputs(q, "q").dtype, options["cu_seqlens_q"]
        checking.check_sequences("q", q, offsets)
        stream, outside = q.flatten(-2), rows_outside(q, offsets)
        if outside is not None:
            # Such rows may hold NaN, or be constant, and must not spoil the parameters' gradients.
            stream = torch.where(
                outside, torch.arange(stream.shape[1], device=q.device) % 2, stream
            )
        u = stream if self.layer_norm is None else unfused.normalize(self.layer_norm, stream)
        z = gdpa(u.view(q.shape), k, v, **options).flatten(-2)
        if self.inner_residual:
            z = z + u
        elif outside is not None:
            z = torch.where(outside, stream, z)
        out = z if self.rms_norm is None else unfused.normalize(self.rms_norm, z)
        if self.outer_residual:
            out = out + stream
        if outside is not None:
            out = out.masked_fill(outside, 0)
        return out.to(dtype).view(q.shape)

    def extra_repr(self) -> str:
        text = (
            f"{self.num_heads}, {self.head_dim}, activation={self.activation!r}, scale={self.scale}"
        )
        for name in FlashNormAttention.__annotations__:
            if (value := getattr(self, name)) != getattr(FlashNormAttention, name):
                text += f", {name}={value}"
        return text
