"""These check arguments. Each error names the argument, what came and what is allowed."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from normfuse.extend import intake
from normfuse.ops.dispatch.sharding import is_dtensor
from normfuse.protocol.activation import Activation
from normfuse.reference.norms import Norm
from normfuse.reference.saturation import FP8_DTYPES

_NORMS = ("rms", "layer")
_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
BYTE_DTYPES = (torch.bool, torch.int8, torch.uint8, *FP8_DTYPES)
_FLOAT_DTYPES = (*_AUTOCAST_DTYPES, torch.float64)


class Inputs:
    """Checks an op's tensors against its first one, and knows the dtype to compute in."""

    first_dtypes: Sequence[torch.dtype] = _FLOAT_DTYPES

    def __init__(self, x: Tensor, name: str = "x") -> None:
        _as_tensor(name, x)
        if x.dtype not in self.first_dtypes:
            hint = "; only normfuse.gemm takes FP8" * (x.dtype in FP8_DTYPES)
            raise TypeError(
                f"{name} has dtype {x.dtype}; allowed: {_listed(self.first_dtypes)}{hint}"
            )
        if x.dim() == 0:
            raise ValueError(f"{name} has shape []; it needs at least one dimension")
        self._name, self._device = name, x.device
        kind = self._device.type
        self.autocast = (
            kind != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(kind)
        )
        self.dtype = torch.get_autocast_dtype(kind) if self.autocast else x.dtype

    def weight(self, name: str, given: object, k: int) -> Tensor:
        weight = self._operand(name, given)
        if weight.dim() != 2 or weight.shape[1] != k:
            raise ValueError(
                f"{name} has shape {list(weight.shape)}; it must be [out_features, {k}]"
            )
        return weight

    def shaped(
        self,
        name: str,
        tensor: object,
        shape: Sequence[int],
        *,
        may_be_fp32: bool = True,
        may_be_index: bool = False,
        may_be_byte: bool = False,
    ) -> Tensor:
        others = (torch.int32, torch.int64) * may_be_index + BYTE_DTYPES * may_be_byte
        checked = self.check(name, tensor, may_be_fp32=may_be_fp32, others=others)
        if checked.shape != shape:
            raise ValueError(f"{name} has shape {list(checked.shape)}; it must be {list(shape)}")
        return checked

    def optional(
        self, name: str, tensor: object, shape: Sequence[int], *, may_be_fp32: bool = True
    ) -> None:
        if tensor is not None:
            self.shaped(name, tensor, shape, may_be_fp32=may_be_fp32)

    def seed(self, name: str, given: object) -> Tensor:
        seed = self._on_device(name, given)
        if seed.dtype != torch.int64 or seed.numel() != 1:
            raise TypeError(
                f"{name} is {seed.dtype} of shape {list(seed.shape)}; it must be one torch.int64"
            )
        return seed

    def norm(self, norm: Norm, width: int) -> None:
        check_choice("norm", norm.kind, _NORMS)
        self.optional("norm_weight", norm.weight, (width,))
        self.optional("norm_bias", norm.bias, (width,))
        check_eps(norm.eps)

    def out_dtype(self, requested: torch.dtype | None) -> torch.dtype:
        if requested is None:
            return self.dtype
        allowed = _FLOAT_DTYPES if self.dtype == torch.float64 else _AUTOCAST_DTYPES
        if requested not in allowed:
            raise TypeError(f"out_dtype is {requested!r}; allowed: None, {_listed(allowed)}")
        return requested

    def cast(self, tensor: Tensor) -> Tensor:
        """Returns one of a linear layer's tensors as autocast would pass it on."""
        return tensor.to(self.dtype) if self.autocast else tensor

    def check(
        self, name: str, given: object, *, may_be_fp32: bool, others: Sequence[torch.dtype] = ()
    ) -> Tensor:
        tensor = self._on_device(name, given)
        if tensor.dtype == self.dtype:
            return tensor
        allowed: Collection[torch.dtype] = (self.dtype,)
        if self.autocast:
            allowed = _AUTOCAST_DTYPES
        elif may_be_fp32 and self.dtype != torch.float32:
            allowed = (self.dtype, torch.float32)
        allowed = (*allowed, *others)
        if tensor.dtype not in allowed:
            raise TypeError(
                f"{name} has dtype {tensor.dtype}; allowed beside this {self._name}:"
                f" {_listed(allowed)}"
            )
        return tensor

    def _operand(self, name: str, given: object) -> Tensor:
        return self.check(name, given, may_be_fp32=False)

    def _on_device(self, name: str, given: object) -> Tensor:
        tensor = _as_tensor(name, given)
        if tensor.device != self._device:
            raise ValueError(
                f"{name} is on {tensor.device}; it must be on {self._name}'s device, {self._device}"
            )
        return tensor


def check_choice(name: str, value: object, allowed: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in allowed:
        raise ValueError(f"{name} is {value!r}; allowed: {_listed(allowed)}")


def activation_name(name: str, value: object, allowed: Collection[object]) -> str:
    """Returns one of the `allowed` names, or the key that stands for the user's own activation."""
    if isinstance(value, Activation):
        return intake.key_of(value)
    if value is None and None in allowed:
        return "identity"
    if not (isinstance(value, str) and (value in allowed or intake.is_key(value))):
        raise ValueError(f"{name} is {value!r}; allowed: {_listed(allowed)}, or an Activation")
    return value


def check_eps(eps: float) -> None:
    if isinstance(eps, bool) or not isinstance(eps, (int, float)):
        raise TypeError(f"eps is a {type(eps).__name__}; it must be a float")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps}; it must be finite and at least 0")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be True or False")


def _as_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    if is_dtensor(value):
        raise TypeError(
            f"{name} is a DTensor; an op takes all of its tensors so or none, and explain none"
        )
    if value.layout != torch.strided or value.is_nested:
        layout = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} has layout {layout}; it must be a dense tensor, torch.strided")
    return value


def _listed(values: Collection[object]) -> str:
    return ", ".join(map(repr, values))
