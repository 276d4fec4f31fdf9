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

from normfuse import hardware, tuned
from normfuse.config import GemmConfig
from normfuse.cost import Problem
from normfuse.heuristics import Explanation, can_serve, choose, estimate, pin, shortlist
from normfuse.kernels.rowwise.spec import MAX_WIDTH
from normfuse.ops import registration
from normfuse.ops.layout import DTYPE_NAMES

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
    is_real = device.index not in hardware.IMAGINED
    if is_real and (torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0)):
        return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the input is {dtype}, and the kernels take torch.bfloat16 or torch.float16"
    if norm_width > MAX_WIDTH:
        return f"the norm is {norm_width} wide, and the kernels reach {MAX_WIDTH}"
    return None


def plan(
    device: torch.device, dtype: torch.dtype, problem: Problem, config: GemmConfig | None
) -> Explanation[GemmConfig]:
    norm_width = problem.widths[0] if problem.reduces_rows else problem.depth if problem.scan else 0
    if reason := reason_for_torch(device, dtype, norm_width):
        if config is not None:
            raise ValueError(f"config pins the fused route, but {reason}; pass config=None")
        return Explanation("torch", reason)
    return _plan_on(hardware.query(device.index), dtype, problem, config)


@tuned.cached_plan
def _plan_on(
    gpu: hardware.Hardware, dtype: torch.dtype, problem: Problem, config: GemmConfig | None
) -> Explanation[GemmConfig]:
    if config is not None:
        return pin(problem, gpu, config)
    for answer in tuned.ask(_question(gpu, dtype, problem), lambda: shortlist(problem, gpu)):
        if can_serve(problem, gpu, answer):
            return Explanation("fused" if answer else "split", "tuned", answer)
        warnings.warn(f"normfuse is ignoring the tuned {answer}, which does not fit", stacklevel=2)
    return choose(problem, gpu)


def _question(gpu: hardware.Hardware, dtype: torch.dtype, problem: Problem) -> tuned.Question:
    """Fields at their defaults are left out, so a new one does not change stored questions."""
    rounded = problem._replace(rows=1 << max(problem.rows - 1, 0).bit_length())._asdict()
    defaults = Problem._field_defaults.items()
    fields = {name: value for name, value in rounded.items() if (name, value) not in defaults}
    return tuned.question(gpu.name, "gemm", fields | {"dtype": DTYPE_NAMES[dtype]})


def is_faster(device: torch.device, these: tuple[Problem, ...], those: tuple[Problem, ...]) -> bool:
    return _is_faster_on(hardware.query(device.index), these, those)


@functools.lru_cache(maxsize=1024)
def _is_faster_on(
    gpu: hardware.Hardware, these: tuple[Problem, ...], those: tuple[Problem, ...]
) -> bool:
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
