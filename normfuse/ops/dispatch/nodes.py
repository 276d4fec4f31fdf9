"""This is an eager call's node in autograd's graph. It sees only flat lists of tensors.

The script of a call that needs gradients has `apply` as one step, and so keeps its `Forward`. That
is then recorded too, and keeps its backward, which gets a script for each signature of gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from normfuse.launch.start import one_step
from normfuse.ops.dispatch import scripts
from normfuse.ops.dispatch.recorder import record

Function: TypeAlias = Any
"""It is a subclass of `torch.autograd.Function`, whose methods have no annotations."""


class Taped(NamedTuple):
    """This is what a forward returns."""

    form: object
    """It is passed on, ahead of the outputs."""
    outputs: list[Tensor]
    saved: list[Tensor]
    frozen: list[Tensor]
    backward: Callable[[Sequence[Tensor | None], Sequence[Tensor]], list[Tensor | None]]
    """It takes the outputs' gradients and the saved tensors, and returns the inputs' gradients."""


class Forward:
    """It is made for one call. Only that call's script runs it again, on the same signature."""

    def __init__(self, planned: Callable[..., Taped]) -> None:
        self._planned, self._has_run = planned, False
        self._settled: Callable[..., Taped] | None = None

    def run(self, tensors: Sequence[Tensor]) -> Taped:
        if self._settled:
            return self._settled(*tensors)
        if not self._has_run:
            self._has_run = True
            return self._planned(*tensors)

        def with_scripted_backward() -> Taped:
            taped = self._planned(*tensors)
            return taped._replace(backward=scripts.scripted_backward(taped.backward))

        taped, script = record(with_scripted_backward, tensors)
        self._settled = script.run if script and scripts.is_worth_keeping(script) else self._planned
        return taped


def function_named(name: str) -> Function:
    """Profilers and `grad_fn` show the name."""
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    return type(name, (torch.autograd.Function,), methods)


@one_step
def apply(function: Function, forward: Forward, *tensors: Tensor) -> Sequence[Any]:
    """Returns the outputs' form, and then their tensors."""
    outputs: Sequence[Any] = function.apply(forward, *tensors)
    return outputs


def prepare(ctx: Any, saved: Sequence[Tensor], frozen: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*saved)
    ctx.mark_non_differentiable(*frozen)
    ctx.set_materialize_grads(False)


def _forward(ctx: Any, forward: Forward, *tensors: Tensor) -> tuple[object, ...]:
    form, outputs, saved, frozen, ctx.gradients = forward.run(tensors)
    prepare(ctx, saved, frozen)
    return form, *outputs


def _backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return None, *ctx.gradients(grads, ctx.saved_tensors)
