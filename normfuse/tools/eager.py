"""Here is each op as one would write it in PyTorch: the rival, and in float64 the truth."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.gemm import gemm_by_reference
from normfuse.ops.norms import default_eps
from normfuse.ops.steps import checks
from normfuse.ops.steps.projection import pack_outputs
from normfuse.reference import norms as reference
from normfuse.reference.activations import GATED, activate, as_written
from normfuse.reference.norms import Norm
from normfuse.tools.eager_attention import PaddedAttention

Arguments = dict[str, Any]
Formula = Callable[[Arguments], object]


class _Attributes:
    def __init__(self, values: Arguments) -> None:
        self.values = values

    def __getattr__(self, name: str) -> Any:
        return self.values.get(name)


def formula(op_name: str, arguments: Arguments) -> Formula:
    """Returns a function of all the op's arguments, by name.

    It keeps the offsets of these `arguments`.
    """
    given = _Attributes(arguments)
    function: Callable[[_Attributes], object]
    if op_name in ("gdpa", "flash_norm_attention"):
        attention = PaddedAttention(given)
        function = attention.gdpa if op_name == "gdpa" else attention.block
    elif op_name in ("rms_norm", "layer_norm"):
        eps = default_eps(given.x) if given.eps is None else given.eps
        function = functools.partial(_standalone_norm, op_name.removesuffix("_norm"), eps)
    else:
        function = _AROUND_A_GEMM[op_name]
    return lambda arguments: function(_Attributes(arguments))


def _normalize(z: Tensor, norm: Norm, dtype: torch.dtype, addend: Tensor | None = None) -> Tensor:
    rows, addend = (None if t is None else t.reshape(-1, z.shape[-1]) for t in (z, addend))
    assert rows is not None
    return reference.normalize(rows, norm, dtype, addend).view(z.shape)


def _norm_of(given: _Attributes) -> Norm:
    return Norm(given.norm, given.norm_weight, given.norm_bias, given.eps)


def _linear_norm(given: _Attributes) -> object:
    product = F.linear(given.x, given.weight, given.bias)
    z = reference.add(product, given.residual)
    y = _normalize(z, _norm_of(given), given.out_dtype or product.dtype, given.post_residual)
    return (y, z) if given.return_prenorm else y


def _project(given: _Attributes, z: Tensor, weight: Any, bias: Any) -> object:
    is_tuple = isinstance(weight, (tuple, list))
    weights, biases = (weight, bias or [None] * len(weight)) if is_tuple else ([weight], [bias])
    name = given.activation if isinstance(given.activation, str) else "identity"
    h = _normalize(z, _norm_of(given), z.dtype)
    rounded = h.to(checks.Inputs(given.x).dtype)
    products = [F.linear(rounded, w, b) for w, b in zip(weights, biases, strict=True)]
    if name in GATED:
        ys = activate(name, products)
    else:
        ys = [as_written(given.activation or name, u).to(u.dtype) for u in products]
    extras = z if given.return_prenorm else None, h if given.return_normed else None
    return pack_outputs(weight, name, ys, *extras)


def _chain(given: _Attributes) -> object:
    z = reference.add(F.linear(given.x, given.weight1, given.bias1), given.residual)
    return _project(given, z, given.weight2, given.bias2)


def _gemm(given: _Attributes) -> object:
    arguments = {name: value for name, value in given.values.items() if name != "config"}
    return gemm_by_reference(**arguments)


_AROUND_A_GEMM: dict[str, Callable[[_Attributes], object]] = {
    "linear_norm": _linear_norm,
    "norm_linear": lambda given: _project(given, given.x, given.weight, given.bias),
    "linear_norm_linear": _chain,
    "gemm": _gemm,
}


def _standalone_norm(kind: str, eps: float, given: _Attributes) -> Tensor:
    shape, x = given.normalized_shape, given.x
    weight, bias = (None if t is None else t.flatten() for t in (given.weight, given.bias))
    rows = x.flatten(-1 if isinstance(shape, int) else -len(shape))
    return _normalize(rows, Norm(kind, weight, bias, eps), x.dtype).view(x.shape)
