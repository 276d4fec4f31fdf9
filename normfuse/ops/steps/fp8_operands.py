"""`gemm` alone takes FP8 operands. These are their checks, and what the planner knows of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from normfuse.ops.steps import checks
from normfuse.planning.problem import Problem
from normfuse.reference.saturation import FP8_DTYPES

_BESIDE_FP8 = torch.float16, torch.float32


class _WideInputs(checks.Inputs):
    first_dtypes = *checks.Inputs.first_dtypes, *FP8_DTYPES


class _Fp8Inputs(_WideInputs):
    """Autocast leaves the operands alone, and no other tensor's dtype follows from theirs."""

    def __init__(self, x: Tensor) -> None:
        super().__init__(x)
        _refuse_gradient("x", x)
        self.autocast, self.dtype = False, torch.bfloat16

    def check(
        self, name: str, given: object, *, may_be_fp32: bool, others: Sequence[torch.dtype] = ()
    ) -> Tensor:
        return super().check(name, given, may_be_fp32=False, others=(*_BESIDE_FP8, *others))

    def _operand(self, name: str, given: object) -> Tensor:
        weight = self._on_device(name, given)
        if weight.dtype != torch.float8_e4m3fn:
            raise TypeError(
                f"{name} has dtype {weight.dtype}; allowed beside an x in FP8: torch.float8_e4m3fn"
            )
        _refuse_gradient(name, weight)
        return weight


def gemm_inputs(x: Tensor, fast_accum: bool) -> checks.Inputs:
    checks.check_flag("fast_accum", fast_accum)
    if isinstance(x, Tensor) and x.dtype in FP8_DTYPES:
        return _Fp8Inputs(x)
    inputs = _WideInputs(x)
    if fast_accum:
        raise ValueError(f"fast_accum is True, but x has dtype {x.dtype}; it is only for FP8")
    return inputs


def _refuse_gradient(name: str, operand: Tensor) -> None:
    if operand.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} is {operand.dtype} and requires a gradient, which an FP8 operand cannot get;"
            " detach it, or call under torch.no_grad()"
        )


def product_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.dtype in FP8_DTYPES else x.dtype


def with_operands(
    problem: Problem, x: Tensor, weights: Sequence[Tensor], fast_accum: bool
) -> Problem:
    if x.dtype not in FP8_DTYPES:
        return problem
    is_strided = any(each.stride(-1) != 1 for each in (x, *weights))
    return problem._replace(operand_bytes=1, fast_accum=fast_accum, is_strided_along_k=is_strided)
