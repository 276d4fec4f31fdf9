"""Tells whether a child only holds its parameters, so that a fused op may stand in for its call.

An adapter, a hook or another `forward` may come at any time, so the modules ask on every call.
"""

import torch
from torch import nn
from torch.nn.modules import module as torch_modules


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_own_forward(module: nn.Module) -> bool:
    """Whether the instance replaces its class's `forward`. Accelerate restores it by assignment."""
    if "forward" not in module.__dict__:
        return False
    forward = module.__dict__["forward"]
    is_bound_here = getattr(forward, "__self__", None) is module
    return not (is_bound_here and getattr(forward, "__func__", None) is type(module).forward)


def runs_as(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether calling `module` would run the `forward` of one of `classes`, and nothing else."""
    kind = type(module)
    if not any(kind.forward is allowed.forward for allowed in classes):
        return False
    if kind.__call__ is not nn.Module.__call__ or has_own_forward(module) or has_hooks(module):
        return False
    return not _has_global_hooks() and not _has_quantised_weight(module)


def _has_global_hooks() -> bool:
    return bool(
        torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
        or torch_modules._global_backward_hooks
        or torch_modules._global_backward_pre_hooks
    )


def _has_quantised_weight(module: nn.Module) -> bool:
    """Another library's tensor subclass knows `F.linear`, but not our ops."""
    weight = module._parameters.get("weight")
    if weight is None or type(weight) in (nn.Parameter, torch.Tensor):
        return False
    return not type(weight).__module__.startswith("torch.")
