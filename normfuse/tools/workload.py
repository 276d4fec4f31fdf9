"""This is one call of an op, ready to be run again and again, and to be judged by the accuracy
rule.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.compat.torch_private import tree_leaves, tree_map_only
from normfuse.ops.dispatch import registration
from normfuse.ops.dispatch.explaining import explain
from normfuse.tools import eager, timing
from normfuse.tools.eager import Arguments, Formula


class Accuracy(NamedTuple):
    error: float
    """It is the largest among the outputs and gradients, as a share of the true value's norm.
    """
    is_within_rule: bool


class Workload:
    """It has gradients if any input requires one. The caller's tensors are never touched."""

    def __init__(
        self, op: Callable[..., object], args: Sequence[object], kwargs: Arguments
    ) -> None:
        self.explanation = explain(op, *args, **kwargs)
        call = inspect.signature(op).bind(*args, **kwargs)
        call.apply_defaults()
        given = dict(call.arguments)
        given |= given.pop("arguments", {})
        self.device: torch.device = next(iter(given.values())).device
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"the tensors are on {self.device}; they must be on a GPU or the CPU")
        self.training = registration.needs_grad(_tensors(given))
        self._arguments = tree_map_only(Tensor, self._leaf, given)
        self.op: Formula = lambda arguments: op(**arguments)
        self.eager = eager.formula(op.__name__, given)
        self._incoming: list[Tensor] = []

    def _leaf(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        converted = tensor.detach().to(dtype) if tensor.is_floating_point() else tensor
        return converted.requires_grad_(self.training and tensor.requires_grad)

    def run(self, function: Formula, arguments: Arguments | None = None) -> list[Tensor]:
        """Returns the outputs, followed by the gradients."""
        arguments = arguments or self._arguments
        outputs = _tensors(function(arguments))
        if not self.training:
            return outputs
        if not self._incoming:
            generator = torch.Generator(self.device).manual_seed(0)
            for output in outputs:
                dtype = output.dtype if output.itemsize > 1 else torch.float32
                noise = output.new_empty(output.shape, dtype=dtype)
                self._incoming.append(noise.normal_(generator=generator))
        pairs = zip(outputs, self._incoming, strict=True)
        used = [(out, grad.to(out.dtype)) for out, grad in pairs if out.requires_grad]
        leaves = [tensor for tensor in _tensors(arguments) if tensor.requires_grad]
        with registration.without_autocast(self.device):
            grads = torch.autograd.grad(
                [out for out, _ in used], leaves, [grad for _, grad in used], materialize_grads=True
            )
        return [*(output.detach() for output in outputs), *grads]

    def times(self, functions: dict[str, Formula]) -> dict[str, float]:
        """Returns microseconds for each."""

        def call(function: Formula, _: int) -> None:
            self.run(function)

        contenders = {name: functools.partial(call, each) for name, each in functions.items()}
        if self.device.type == "cpu":
            return timing.wall_times(contenders, calls=1, on_gpu=False)
        with torch.cuda.device(self.device):
            return timing.device_times(contenders)

    def judge(self, function: Formula) -> Accuracy:
        errors, verdicts = [0.0], []
        for result, (exact, most, most_in_a_row) in zip(
            self.run(function), self._truth, strict=True
        ):
            total, worst = _distances(result, exact)
            verdicts.append(total <= most and worst <= most_in_a_row)
            errors.append(total and total / (float(exact.norm()) or 1))
        return Accuracy(math.nan if any(map(math.isnan, errors)) else max(errors), all(verdicts))

    @functools.cached_property
    def _truth(self) -> list[tuple[Tensor, float, float]]:
        """This is each true result, with how far off it may be as a whole and in any row."""
        rounded = self.run(self.eager)
        wide = tree_map_only(Tensor, lambda t: self._leaf(t, torch.float64), self._arguments)
        wide = tree_map_only(torch.dtype, lambda _: torch.float64, wide)
        wide.pop("fast_accum", None)
        truth = []
        for result, exact in zip(rounded, self.run(self.eager, wide), strict=True):
            exact = exact.double()  # The function may have cast it.
            (total, worst), (size, largest) = (
                _distances(result, exact),
                _distances(exact.new_zeros(()), exact),
            )
            truth.append((exact, 2 * total + 1e-3 * size, 4 * worst + 1e-3 * largest))
        return truth


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _distances(result: Tensor, exact: Tensor) -> tuple[float, float]:
    if not exact.numel():
        return 0, 0
    rows = torch.atleast_2d(result.double() - exact).norm(dim=-1)
    return float(rows.norm()), float(rows.max())
