"""Which route a call takes, and how the user gets to know."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from normfuse import hardware
from normfuse.config import GemmConfig
from normfuse.cost import Problem
from normfuse.heuristics import Explanation, choose, estimate, pin
from normfuse.kernels.rowwise.spec import MAX_WIDTH
from normfuse.ops import registration

_explainers: dict[Callable[..., Any], Callable[..., Explanation[Any]]] = {}
_warned: set[str] = set()


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation[Any]:
    """The route that `op(*args, **kwargs)` would take, the reason, and the kernel configuration.

    Checks the arguments as the op does. Compiles nothing and launches nothing.
    """
    if not callable(op) or op not in _explainers:
        names = ", ".join(f"normfuse.{known.__name__}" for known in _explainers)
        raise ValueError(f"op is {op!r}; allowed: {names}")
    call = inspect.signature(op).bind(*args, **kwargs)
    call.apply_defaults()
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    training = registration.needs_grad(tensors)
    return _explainers[op](SimpleNamespace(**call.arguments, training=training))


def register_explainer(op: Callable[..., Any], explainer: Callable[..., Explanation[Any]]) -> None:
    """`explainer` gets the call's arguments as attributes, and `training` beside them."""
    _explainers[op] = explainer


@functools.lru_cache(maxsize=1024)
def reason_for_torch(device: torch.device, dtype: torch.dtype, norm_width: int) -> str | None:
    """Why the kernels cannot serve a call that computes in `dtype`, if they cannot."""
    if device.type != "cuda":
        return f"the tensors are on {device.type}, and the kernels need a Hopper GPU"
    is_real = device.index != hardware.IMAGINED_INDEX
    if is_real and (torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0)):
        return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the input is {dtype}, and the kernels take torch.bfloat16 or torch.float16"
    if norm_width > MAX_WIDTH:
        return f"the norm is {norm_width} wide, and the kernels reach {MAX_WIDTH}"
    return None


@functools.lru_cache(maxsize=4096)
def plan(
    device: torch.device, dtype: torch.dtype, problem: Problem, config: GemmConfig | None
) -> Explanation[GemmConfig]:
    norm_width = problem.widths[0] if problem.reduces_rows else problem.depth if problem.scan else 0
    if reason := reason_for_torch(device, dtype, norm_width):
        if config is not None:
            raise ValueError(f"config pins the fused route, but {reason}; pass config=None")
        return Explanation("torch", reason)
    gpu = hardware.query(device.index)
    return choose(problem, gpu) if config is None else pin(problem, gpu, config)


@functools.lru_cache(maxsize=4096)
def is_faster(device: torch.device, these: tuple[Problem, ...], those: tuple[Problem, ...]) -> bool:
    gpu = hardware.query(device.index)
    return sum(estimate(p, gpu) for p in these) < sum(estimate(p, gpu) for p in those)


def announce(device: torch.device, plan: Explanation[Any]) -> None:
    """A GPU user came for speed, so does not get PyTorch in silence."""
    if plan.route != "torch" or device.type != "cuda":
        return
    reason = plan.reason
    if os.environ.get("NORMFUSE_STRICT", "0") not in ("", "0"):
        raise RuntimeError(f"NORMFUSE_STRICT forbids the torch route: {reason}")
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"normfuse is running plain PyTorch: {reason}", stacklevel=2)
