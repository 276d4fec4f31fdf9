"""Casts to FP8 saturate and keep a NaN, as the kernels' do.

Past the range, PyTorch's own give infinity, NaN or the limit, by the dtype and the release.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2

_aten = torch.ops.aten
_CONVERTING = frozenset(
    (
        *(Tensor.to, Tensor.type, Tensor.type_as, torch.as_tensor, torch.asarray),
        *(_aten.to.dtype, _aten._to_copy.default),  # noqa: SLF001
        torch.ops.prims.convert_element_type.default,
    )
)
_WRITING = frozenset((Tensor.copy_, Tensor.__setitem__, _aten.copy_.default))


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return within_range(tensor, dtype).to(dtype)


def within_range(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Prepares a cast. The gradient passes through everywhere, as it does through a cast."""
    if dtype not in FP8_DTYPES or tensor.dtype in (dtype, torch.bool):
        return tensor
    limit = torch.finfo(dtype).max
    if tensor.itemsize == 1 or not tensor.is_floating_point():
        tensor = tensor.float()
    if not tensor.requires_grad:
        return tensor.clamp(-limit, limit)
    clamped = tensor.clone()
    clamped.detach().copy_(tensor.detach().clamp(-limit, limit))
    return clamped


def call_saturating(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    if function in _CONVERTING and args and isinstance(source := args[0], Tensor):
        for option in (*args[1:], *kwargs.values()):
            if isinstance(dtype := getattr(option, "dtype", option), torch.dtype):
                args = within_range(source, dtype), *args[1:]
    elif function in _WRITING and isinstance(target := args[0], Tensor):
        place = 2 if function is Tensor.__setitem__ else 1
        if place < len(args) and isinstance(source := args[place], Tensor):
            args = *args[:place], within_range(source, target.dtype), *args[place + 1 :]
    return function(*args, **kwargs)


def saturating_casts() -> AbstractContextManager[object]:
    """The user's code runs under it wherever a kernel does not. It would break Dynamo's graph."""
    return nullcontext() if torch.compiler.is_dynamo_compiling() else _SaturatingCasts()


class _SaturatingCasts(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return call_saturating(function, args, kwargs or {})
