"""This is the one way to pretend that a GPU is there: `meta` tensors say that they are on it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normfuse.compat.torch_private import OpInterceptor, OpOverload, tree_map_only
from normfuse.ops.dispatch.registration import implementations


class PlacedOn(TorchFunctionMode):
    """Tensors say that they are on `device`, and those that are made there land on `meta`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, call: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> object:
        if call == Tensor.device.__get__:
            return self._device
        if call == Tensor.get_device:
            return self._device.index
        args, kwargs = tree_map_only(torch.device, lambda _: "meta", (args, kwargs or {}))
        return call(*args, **kwargs)


class RunningOn(OpInterceptor):
    """Our ops run under `PlacedOn(device)`. PyTorch would run their fakes, which launch nothing."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def intercept(
        self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        if op not in implementations:
            return op(*args, **kwargs)
        with self, PlacedOn(self._device):
            return implementations[op](*args, **kwargs)
