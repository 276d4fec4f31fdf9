"""What every op needs in order to live in `torch.ops.normfuse`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from normfuse.config import GemmConfig

_library = torch.library.Library("normfuse", "DEF")
implementations: dict[Any, Callable[..., Any]] = {}
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def register(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define an op. This costs less per call than `torch.library.custom_op`."""
    name = _library.define(schema)
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"normfuse::{name}", fake, lib=_library)
    op = getattr(torch.ops.normfuse, name).default
    implementations[op] = implementation
    return op


def register_autograd(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    def first_order_backward(ctx: Any, *grads: Any) -> Any:
        # Checked up front: a gradient penalty would otherwise lose this op's share in silence.
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{op.name()} got create_graph=True, but has no double backward; only first-order"
                " gradients are allowed"
            )
        return backward(ctx, *grads)

    def setup(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    torch.library.register_autograd(op, first_order_backward, setup_context=setup, lib=_library)


def requiring_grad(arguments: Sequence[Any]) -> list[Any]:
    """`ctx.needs_input_grad`, but with lists kept apart, which during setup they are not."""
    return [
        requiring_grad(value) if isinstance(value, list) else getattr(value, "requires_grad", False)
        for value in arguments
    ]


def check_prepared_for_backward(flag: str, value: bool) -> None:
    """For callers of `torch.ops.normfuse`. The public functions set the flag themselves."""
    if not value:
        raise RuntimeError(f"{flag} is False; it must be True when gradients are needed")


def needs_grad(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def can_skip_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    """Whether nothing is tracing or intercepting the call. Skipping saves microseconds."""
    if torch.compiler.is_compiling():
        return False
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in PLAIN_TENSORS or _is_lazy(tensor)):
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _is_lazy(tensor: Tensor) -> bool:
    """Whether its memory does not hold its values, which the dispatcher would then write out."""
    return tensor.is_neg() or tensor._is_zerotensor()


def _refuse_tangents(tensors: Sequence[Tensor | None]) -> None:
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise RuntimeError("normfuse got a forward-mode tangent; only reverse mode is allowed")


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    """An op cannot return `None`."""
    return like.new_empty(0) if tensor is None else tensor


def pack_config(config: GemmConfig | None) -> list[int] | None:
    """A config in a type that an op's schema can hold."""
    if config is None:
        return None
    return [config.tile_m, config.tile_n, config.cluster_m, config.cluster_n, int(config.pingpong)]


def unpack_config(packed: Sequence[int] | None) -> GemmConfig | None:
    if packed is None:
        return None
    tile_m, tile_n, cluster_m, cluster_n, pingpong = packed
    return GemmConfig(tile_m, tile_n, cluster_m, cluster_n, bool(pingpong))
