"""Makes the built-in fusions. Their modules load the DSL, so each is imported on first use."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from normfuse.program.ir import Program
from normfuse.protocol.activation import ActivationChoice
from normfuse.runtime.compiling import using_dsl

if TYPE_CHECKING:
    from normfuse.kernels.epilogues.lazy_prenorm import LazyPreNorm
    from normfuse.kernels.epilogues.norm_backward import NormBackward
    from normfuse.kernels.epilogues.norm_forward import NormForward
    from normfuse.kernels.epilogues.plain import Plain
    from normfuse.kernels.epilogues.program import Function


@functools.cache
def plain() -> Plain:
    with using_dsl():
        from normfuse.kernels.epilogues.plain import Plain
    return Plain()


@functools.cache
def norm_forward(norm: str) -> NormForward:
    with using_dsl():
        from normfuse.kernels.epilogues.norm_forward import NormForward
    return NormForward(norm)


@functools.cache
def norm_backward(norm: str, saved_x_hat: bool) -> NormBackward:
    with using_dsl():
        from normfuse.kernels.epilogues.norm_backward import NormBackward
    return NormBackward(norm, saved_x_hat)


@functools.cache
def lazy_prenorm(
    norm: str | None, k: int, activation: ActivationChoice, gated: bool
) -> LazyPreNorm:
    with using_dsl():
        from normfuse.kernels.epilogues.lazy_prenorm import LazyPreNorm
    return LazyPreNorm(norm, k, activation, gated)


@functools.cache
def function(program: Program) -> Function:
    with using_dsl():
        from normfuse.kernels.epilogues.program import fusion_for
    return fusion_for(program)
