"""Asks `explain` about a rewrite, with empty tensors of the sizes that are being compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from normfuse import hardware
from normfuse.compiler.nodes import example
from normfuse.compiler.operands import resolve
from normfuse.compiler.rewrite import Rewrite
from normfuse.compiler.sizes import hint
from normfuse.heuristics import Explanation
from normfuse.ops.routes import explain


class Call(NamedTuple):
    arguments: dict[str, Any]
    dtype: torch.dtype
    """What the op computes in."""
    training: bool
    plan: Explanation[Any]

    @property
    def x(self) -> Tensor:
        x: Tensor = self.arguments["x"]
        return x


def call_on_stand_ins(rewrite: Rewrite, imagine_h100: bool) -> Call | None:
    """With `imagine_h100`, tensors that are not on a GPU count as 16-bit ones on an H100."""
    with example(rewrite.candidate.place).fake_mode:
        fakes = resolve(rewrite.arguments, example)
    tensors = [leaf for leaf in tree_leaves(fakes) if isinstance(leaf, Tensor)]
    if any(hint(size) is None for tensor in tensors for size in tensor.shape):
        return None
    device, dtype, narrows = tensors[0].device, tensors[0].dtype, False
    with rewrite.mode.entered():
        if autocast := device.type != "meta" and torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        if imagine_h100 and device.type != "cuda":
            device, narrows = torch.device("cuda", hardware.IMAGINED_INDEX), dtype.itemsize > 2
        dtype = torch.bfloat16 if narrows else dtype
        # A meta tensor that names `device` as its own, which is all that `explain` asks of it.
        placed = type("Placed", (Tensor,), {"device": device})

        def stand_in(fake: Tensor) -> Tensor:
            shape: Any = [hint(size) for size in fake.shape]
            own_dtype = dtype if narrows and fake.is_floating_point() else fake.dtype
            empty = torch.empty(shape, dtype=own_dtype, device="meta")
            return empty.requires_grad_(fake.requires_grad).as_subclass(placed)

        arguments = tree_map_only(Tensor, stand_in, fakes)
        if narrows and "out_dtype" in arguments:
            arguments["out_dtype"] = dtype
        with _autocast(device.type, autocast, dtype):
            plan = explain(rewrite.candidate.op, **arguments)
        training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return Call(arguments, dtype, training, plan)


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
