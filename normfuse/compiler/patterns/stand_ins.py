"""Asks `explain` about a rewrite, with empty tensors of the sizes that are being compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.compat.torch_private import tree_leaves, tree_map_only
from normfuse.compiler.graph.nodes import example
from normfuse.compiler.graph.sizes import hint
from normfuse.compiler.patterns.operands import resolve
from normfuse.compiler.patterns.rewrite import Rewrite
from normfuse.launch.devices import IMAGINED_H100
from normfuse.ops.dispatch.explaining import explain
from normfuse.ops.dispatch.pretending import PlacedOn
from normfuse.planning.heuristics import Explanation


class StandInCall(NamedTuple):
    arguments: dict[str, Any]
    device: torch.device
    dtype: torch.dtype
    """The op computes in this dtype."""
    training: bool
    plan: Explanation[Any]

    @property
    def x(self) -> Tensor:
        x: Tensor = self.arguments["x"]
        return x


def call_on_stand_ins(rewrite: Rewrite, imagine_h100: bool) -> StandInCall | None:
    """With `imagine_h100`, tensors that are not on a GPU count as 16-bit ones on an H100."""
    with example(rewrite.candidate.place).fake_mode:
        fakes = resolve(rewrite.arguments, example)
    tensors = [leaf for leaf in tree_leaves(fakes) if isinstance(leaf, Tensor)]
    if any(hint(size) is None for tensor in tensors for size in tensor.shape):
        return None
    first, *_ = tensors
    device, dtype, narrows = first.device, first.dtype, False
    with rewrite.mode.entered():
        if autocast := device.type != "meta" and torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        if imagine_h100 and device.type != "cuda":
            device, narrows = IMAGINED_H100, dtype.itemsize > 2
        dtype = torch.bfloat16 if narrows else dtype

        def stand_in(fake: Tensor) -> Tensor:
            shape: Any = [hint(size) for size in fake.shape]
            own_dtype = dtype if narrows and fake.is_floating_point() else fake.dtype
            empty = torch.empty(shape, dtype=own_dtype, device="meta")
            return empty.requires_grad_(fake.requires_grad)

        arguments = tree_map_only(Tensor, stand_in, fakes)
        if narrows and "out_dtype" in arguments:
            arguments["out_dtype"] = dtype
        with _autocast(device.type, autocast, dtype), PlacedOn(device):
            plan = explain(rewrite.candidate.op, **arguments)
        training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return StandInCall(arguments, device, dtype, training, plan)


@contextmanager
def _autocast(kind: str, enabled: bool, dtype: torch.dtype) -> Iterator[None]:
    """`torch.autocast` would refuse a GPU that is not there."""
    if kind == "meta":
        yield
        return
    before = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    torch.set_autocast_enabled(kind, enabled)
    torch.set_autocast_dtype(kind, dtype if enabled else before[1])
    try:
        yield
    finally:
        torch.set_autocast_enabled(kind, before[0])
        torch.set_autocast_dtype(kind, before[1])
