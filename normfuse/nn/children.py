"""Tells whether a child only holds its parameters, so that a fused op may stand in for its call.

An adapter, a hook or another `forward` may come at any time, so the modules ask on every call.
"""

import torch
from torch import nn

from normfuse.compat.torch_private import has_global_hooks, has_hooks, own_parameters


def has_own_forward(module: nn.Module) -> bool:
    """Tells whether the instance replaces its class's `forward`.

    Accelerate restores it by assignment.
    """
    if "forward" not in module.__dict__:
        return False
    forward = module.__dict__["forward"]
    is_bound_here = getattr(forward, "__self__", None) is module
    return not (is_bound_here and getattr(forward, "__func__", None) is type(module).forward)


def runs_as(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Tells whether calling `module` would run the `forward` of one of `classes`, and no more."""
    kind = type(module)
    if not any(kind.forward is allowed.forward for allowed in classes):
        return False
    if kind.__call__ is not nn.Module.__call__ or has_own_forward(module) or has_hooks(module):
        return False
    return not has_global_hooks() and not _has_quantised_weight(module)


def _has_quantised_weight(module: nn.Module) -> bool:
    """Another library's tensor subclass knows `F.linear`, but not our ops."""
    weight = own_parameters(module).get("weight")
    if weight is None or type(weight) in (nn.Parameter, torch.Tensor):
        return False
    return not type(weight).__module__.startswith("torch.")
