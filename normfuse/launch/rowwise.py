"""Launches the row-wise kernels: the standalone norms, and the folding of weights."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from normfuse.kernels.rowwise.spec import (
    ActivationBackwardSpec,
    RowwiseDtypes,
    RowwiseSpec,
    Spread,
    UnfoldSpec,
)
from normfuse.kernels.rowwise.tensors import (
    ActivationBackwardTensors,
    FoldTensors,
    NormBackwardTensors,
    NormForwardTensors,
    UnfoldTensors,
)
from normfuse.launch.devices import hardware_of, platform_of
from normfuse.launch.layout import dtype_name, empty_with_tma_rows, has_tma_rows
from normfuse.launch.start import launch
from normfuse.protocol.activation import ActivationChoice
from normfuse.protocol.config import ITEM_BYTES
from normfuse.protocol.platform import Platform
from normfuse.reference.norms import Norm
from normfuse.runtime import jit

_WIDEST_SMALL, _MOST_SMALL_ELEMENTS = 8192, 2 << 20

Dtypes = TypeVar("Dtypes", bound=tuple[str | None, ...])


class Folded(NamedTuple):
    """This linear layer has a norm's weight and bias inside it. See `kernels/rowwise/fold.py`."""

    weight: Tensor
    sums: Tensor | None
    scales: Tensor | None
    bias: Tensor | None


def norm_forward(given: NormForwardTensors[Tensor], kind: str, eps: float) -> None:
    """Fills `y`, and whichever of `z`, `rstd` and `mean` are there."""
    rows, width = given.x.shape
    tensors = _with_aligned(given, width, "x", "residual", "post_residual", "weight", "bias")
    dtypes = _dtypes(NormForwardTensors, tensors)
    vector, operands = _vector(width), (dtypes.weight, dtypes.bias, dtypes.post_residual)
    has_registers = vector == 8 and sum(ITEM_BYTES[each] for each in operands if each) <= 4
    is_small = has_registers and width <= _WIDEST_SMALL and rows * width <= _MOST_SMALL_ELEMENTS
    kernel, spread = _prepare(_platform(given.x), dtypes, width, vector, kind, is_small=is_small)
    launch(kernel, tensors.x, tuple(tensors), eps, -(-rows // spread.block_rows))


def norm_backward(
    given: NormBackwardTensors[Tensor],
    kind: str,
    eps: float,
    *,
    saved_x_hat: bool,
    sums_weight: bool,
    sums_bias: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Fills the outputs. Returns the weight's and the bias's gradients as `[slots, N]` to sum."""
    rows, width = given.saved.shape
    inputs = "saved", "residual", "grad", "grad_normed", "grad_prenorm", "weight", "bias"
    tensors = _with_aligned(given, width, *inputs)
    dtypes = _dtypes(NormBackwardTensors, tensors)._replace(
        grad_weight="float32" if sums_weight else None, grad_bias="float32" if sums_bias else None
    )
    gpu = hardware_of(given.saved.get_device())
    kernel, spread = _prepare(gpu.platform, dtypes, width, _vector(width), kind, saved_x_hat)

    resident = gpu.capacity(spread.peers) * spread.blocks_per_sm
    clusters = min(-(-rows // spread.block_rows), max(resident, 1))

    def workspace() -> Tensor:
        return given.saved.new_empty(clusters * spread.block_rows, width, dtype=torch.float32)

    tensors = tensors._replace(
        grad_weight=workspace() if sums_weight else None,
        grad_bias=workspace() if sums_bias else None,
    )
    launch(kernel, tensors.saved, tuple(tensors), eps, clusters)
    return tensors.grad_weight, tensors.grad_bias


def fold(weight: Tensor, bias: Tensor | None, norm: Norm, wants_sums: bool) -> Folded:
    rows, k = weight.shape
    has_weight, has_bias = norm.weight is not None, norm.bias is not None

    def per_row(wanted: bool) -> Tensor | None:
        return weight.new_empty(rows, dtype=torch.float32) if wanted else None

    given = FoldTensors(
        weight=weight,
        bias=bias if has_bias else None,
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        folded=empty_with_tma_rows(rows, k, weight) if has_weight else None,
        sums=per_row(wants_sums),
        scales=per_row(has_weight and weight.dtype == torch.float16),
        offsets=per_row(has_bias),
    )
    tensors = _with_aligned(given, k, "norm_weight", "norm_bias")
    # Reading a transposed weight in place, an element at a time, beats copying it first.
    vector = _vector(k) if has_tma_rows(weight) else 1
    kernel, spread = _prepare(_platform(weight), _dtypes(FoldTensors, tensors), k, vector)
    launch(kernel, weight, tuple(tensors), 0.0, -(-rows // spread.block_rows))
    return Folded(
        weight=weight if tensors.folded is None else tensors.folded,
        sums=tensors.sums,
        scales=tensors.scales,
        bias=tensors.offsets if has_bias else bias,
    )


def unfold(tensors: UnfoldTensors[Tensor]) -> None:
    """Fills the three gradients."""
    spec = UnfoldSpec(_dtypes(UnfoldTensors, tensors), _platform(tensors.product))
    launch(jit.kernel(spec), tensors.product, tuple(tensors))


def activation_backward(
    given: ActivationBackwardTensors[Tensor], activation: ActivationChoice
) -> None:
    """Fills `grad_first`, and for a gated pair `grad_second`."""
    width = given.grad.shape[1]
    tensors = _with_aligned(given, width, "grad", "first", "second")
    dtypes = _dtypes(ActivationBackwardTensors, tensors)
    spec = ActivationBackwardSpec(dtypes, activation, width, _vector(width), _platform(given.grad))
    launch(jit.kernel(spec), tensors.grad, tuple(tensors))


def _platform(tensor: Tensor) -> Platform:
    return platform_of(tensor.get_device())


def _vector(width: int) -> int:
    return math.gcd(width, 8)


Tensors = TypeVar(
    "Tensors",
    NormForwardTensors[Tensor],
    NormBackwardTensors[Tensor],
    FoldTensors[Tensor],
    ActivationBackwardTensors[Tensor],
)


def _with_aligned(tensors: Tensors, width: int, *names: str) -> Tensors:
    """Copies those of the named inputs whose rows do not start on a whole vector."""
    copies, vector = {}, _vector(width)
    for name in names:
        if (tensor := getattr(tensors, name)) is None:
            continue
        *pitches, step = tensor.stride()
        boundary = min(vector * tensor.itemsize, 16)
        if step != 1 or (sum(pitches) * tensor.itemsize | tensor.data_ptr()) % boundary:
            copies[name] = tensor.new_empty(tensor.shape).copy_(tensor)
    return tensors._replace(**copies) if copies else tensors


def _dtypes(record: Callable[..., Dtypes], tensors: Iterable[Tensor | None]) -> Dtypes:
    return record(*map(dtype_name, tensors))


@functools.cache
def _prepare(
    platform: Platform,
    dtypes: RowwiseDtypes,
    width: int,
    vector: int,
    norm: str | None = None,
    saved_x_hat: bool = False,
    is_small: bool = False,
) -> tuple[jit.Kernel, Spread]:
    watchdog = jit.watchdog_requested()
    spec = RowwiseSpec(dtypes, width, vector, norm, saved_x_hat, watchdog, platform, is_small)
    return jit.kernel(spec), spec.spread
