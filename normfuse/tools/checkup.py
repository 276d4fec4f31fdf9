"""This is `python -m normfuse check`: a training step of each op, beside eager PyTorch's."""

import importlib.metadata
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.attention import flash_norm_attention, gdpa
from normfuse.ops.gemm import gemm
from normfuse.ops.linear_norm import linear_norm
from normfuse.ops.linear_norm_linear import linear_norm_linear
from normfuse.ops.norm_linear import norm_linear
from normfuse.ops.norms import layer_norm, rms_norm
from normfuse.tools.eager import Arguments
from normfuse.tools.forcing import AllFused
from normfuse.tools.table import Table
from normfuse.tools.workload import Accuracy, Workload

_ROWS, _WIDTH = 65536, 512
_HEAD_SIZE, _QUERIES, _KEYS = 128, 256, 128


class Row(NamedTuple):
    name: str
    route: str
    microseconds: float
    eager_microseconds: float
    accuracy: Accuracy


@dataclass(frozen=True, repr=False)
class Checkup(Table):
    title: str
    rows: tuple[Row, ...]

    def _caption(self) -> str:
        return self.title

    def _cells(self) -> Sequence[Sequence[str]]:
        cells = [["", "Route", "µs", "Eager µs", "× eager", "Error", "Accurate"]]
        for name, route, ours, theirs, (error, is_accurate) in self.rows:
            figures = f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.2f}", f"{error:.1e}"
            cells.append([name, route, *figures, "yes" if is_accurate else "NO"])
        return cells


def check_every_op(device: torch.device) -> Checkup:
    rows: list[Row] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "normfuse is running plain PyTorch")  # The table says so.
        for op, arguments in _calls(device):
            rows += _rows_of(op, arguments)
    packages = "normfuse", "torch", "nvidia-cutlass-dsl"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "The CPU"
    sizes = f"Forward and backward in bf16, on {_ROWS} rows of {_WIDTH}"
    return Checkup(f"{place}, {versions}\n{sizes}", tuple(rows))


def _rows_of(op: Callable[..., object], arguments: Arguments) -> Iterator[Row]:
    """A second row proves the fused kernels, if the planner leaves any of them unused."""
    workload = Workload(op, (), arguments)

    def row(name: str, route: str) -> Row:
        accuracy = workload.judge(workload.op)
        times = workload.times({"ours": workload.op, "eager": workload.eager})
        return Row(name, route, times["ours"], times["eager"], accuracy)

    yield row(op.__name__, workload.explanation.route)
    if (all_fused := AllFused(lambda: workload.run(workload.op))).changes_kernels:
        with all_fused.applied():
            forced = row(f"{op.__name__}, all fused", "fused")
        yield forced


def _calls(device: torch.device) -> Iterator[tuple[Callable[..., object], Arguments]]:
    generator = torch.Generator(device).manual_seed(0)

    def leaf(*shape: int, scale: float = 1) -> Tensor:
        values = scale * torch.randn(shape, generator=generator, device=device)
        return values.bfloat16().requires_grad_()

    x, stream, gain = leaf(_ROWS, _WIDTH), leaf(_ROWS, _WIDTH), leaf(_WIDTH)
    first, second = (leaf(_WIDTH, _WIDTH, scale=_WIDTH**-0.5) for _ in range(2))
    yield rms_norm, {"x": x, "normalized_shape": _WIDTH, "weight": gain}
    yield layer_norm, {"x": x, "normalized_shape": _WIDTH, "weight": gain, "bias": leaf(_WIDTH)}
    yield linear_norm, {"x": x, "weight": first, "norm": "layer", "residual": stream}
    yield norm_linear, {"x": x, "weight": first, "norm_weight": gain, "activation": "gelu"}
    yield linear_norm_linear, {"x": x, "weight1": first, "weight2": second, "norm_weight": gain}
    yield gemm, {"x": x, "weight": first, "fusion": _sandwich, "stream": stream}
    batch, heads = _ROWS // _QUERIES, (_WIDTH // _HEAD_SIZE, _HEAD_SIZE)
    keys = {name: leaf(batch, _KEYS, *heads, scale=0.15) for name in "kv"}
    for op in (gdpa, flash_norm_attention):
        yield op, {"q": leaf(batch, _QUERIES, *heads), **keys}


def _sandwich(product: Tensor, stream: Tensor) -> Tensor:
    return stream + F.rms_norm(product, product.shape[-1:])
