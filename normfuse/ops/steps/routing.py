"""Finds the route of a call on its device, and tells the user if that is plain PyTorch."""

import os
import warnings

import torch

from normfuse.launch.devices import hardware_of, reason_for_torch
from normfuse.launch.layout import DTYPE_NAMES
from normfuse.planning import routes
from normfuse.planning.heuristics import Config, Explanation
from normfuse.planning.problem import Problem
from normfuse.protocol.config import GemmConfig

warned_reasons: set[str] = set()


def plan_gemm(
    device: torch.device, dtype: torch.dtype, problem: Problem, config: GemmConfig | None = None
) -> Explanation[GemmConfig]:
    if reason := reason_for_torch(device, dtype, problem.norm_width):
        if config is not None:
            raise cannot_pin(reason)
        return Explanation("torch", reason)
    return routes.plan_gemm(hardware_of(device.index), DTYPE_NAMES[dtype], problem, config)


def cannot_pin(reason: str) -> ValueError:
    return ValueError(f"config pins the fused route, but {reason}; pass config=None")


def announce(device: torch.device, plan: Explanation[Config], on_any_device: bool = False) -> None:
    """A GPU user came for speed, so does not get PyTorch in silence.

    A reason that would hold `on_any_device` is an error under NORMFUSE_STRICT even on the CPU.
    """
    if plan.route != "torch" or not (device.type == "cuda" or on_any_device):
        return
    if os.environ.get("NORMFUSE_STRICT", "0") not in ("", "0"):
        raise RuntimeError(f"NORMFUSE_STRICT forbids the torch route: {plan.reason}")
    if device.type == "cuda" and plan.reason not in warned_reasons:
        warned_reasons.add(plan.reason)
        warnings.warn(f"normfuse is running plain PyTorch: {plan.reason}", stacklevel=2)
