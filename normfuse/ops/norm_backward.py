"""The op behind every norm's backward. It fuses with the GEMMs that make its incoming gradient."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse import jit, reference
from normfuse.config import GemmConfig
from normfuse.cost import Problem
from normfuse.ops import registration, routes, rowwise
from normfuse.ops.gemm_launch import column_sum_slots, gemm
from normfuse.ops.layout import statistics_rows
from normfuse.reference import Norm


class Saved(NamedTuple):
    """What forward left: the norm's input, or if `is_unit` its output before weight and bias."""

    rows: Tensor
    stats: Tensor | None
    is_unit: bool
    dtype: torch.dtype
    """What the op computes in."""


class Incoming(NamedTuple):
    """The norm's output gets `sum(grad @ weight) + normed`, and its input `prenorm`."""

    grads: Sequence[Tensor] = ()
    weights: Sequence[Tensor] = ()
    normed: Tensor | None = None
    prenorm: Tensor | None = None


class Request(NamedTuple):
    """The dtype of each `Gradients` field, or `None` to skip it."""

    z: torch.dtype | None
    rounded_z: torch.dtype | None
    normed: torch.dtype | None
    weight: torch.dtype | None
    bias: torch.dtype | None


class Gradients(NamedTuple):
    z: Any
    rounded_z: Any
    """Beside an fp32 gradient for the residual stream, one that the GEMMs can take."""
    normed: Any
    """The norm's output, rebuilt."""
    weight: Any
    bias: Any


def norm_backward(norm: Norm, saved: Saved, incoming: Incoming, request: Request) -> Gradients:
    """All tensors are matrices or vectors. `incoming` needs a gradient for the norm's output."""
    shared = request.z is not None and request.z == request.rounded_z
    if shared:
        request = request._replace(rounded_z=None)
    if all(dtype is None for dtype in request):
        return Gradients(None, None, None, None, None)
    results = _op(
        *norm, *saved, list(incoming.grads), list(incoming.weights), *incoming[2:], *request
    )
    found = Gradients(*(None if d is None else t for t, d in zip(results, request, strict=True)))
    return found._replace(rounded_z=found.z) if shared else found


def sum_rows(matrix: Tensor) -> Tensor:
    """In fp32 at least. On a large matrix, cuBLAS does it in half the time of eager `sum`."""
    wide = reference.statistics_dtype(matrix.dtype)
    is_eager = type(matrix) is Tensor and matrix.is_cuda and matrix.dtype != wide
    if is_eager and matrix.numel() > 1 << 23 and matrix.is_contiguous() and not matrix.shape[1] % 8:
        return torch.mm(matrix.new_ones(8, len(matrix)), matrix, out_dtype=wide)[0]
    return matrix.sum(0, dtype=wide)


def dtype_if(needed: bool, tensor: Tensor | None) -> torch.dtype | None:
    return tensor.dtype if needed and tensor is not None else None


def _unpack(arguments: Sequence[Any]) -> tuple[Norm, Saved, Incoming, Request]:
    return (
        Norm(*arguments[:4]),
        Saved(*arguments[4:8]),
        Incoming(*arguments[8:12]),
        Request(*arguments[12:]),
    )


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    _, saved, _, request = _unpack(arguments)
    shapes = 3 * [saved.rows.shape] + 2 * [saved.rows.shape[1:]]
    return tuple(
        saved.rows.new_empty(0 if dtype is None else shape, dtype=dtype)
        for shape, dtype in zip(shapes, request, strict=True)
    )


def _implementation(*arguments: Any) -> tuple[Tensor, ...]:
    norm, saved, incoming, request = _unpack(arguments)
    rows = saved.rows
    if request.normed is None:
        norm = norm._replace(bias=None)
    if not rows.numel() or routes.reason_for_torch(rows.device, saved.dtype, rows.shape[1]):
        results = _in_torch(norm, saved, incoming, request)
    else:
        results = _in_kernels(norm, saved, incoming, request)
    return tuple(
        rows.new_empty(0) if dtype is None else result.to(dtype).contiguous()
        for result, dtype in zip(results, request, strict=True)
    )


def _sum_of_products(incoming: Incoming) -> Tensor | None:
    total = None
    for grad, weight in zip(incoming.grads, incoming.weights, strict=True):
        total = grad @ weight if total is None else total.addmm_(grad, weight)
    return total


def _in_torch(norm: Norm, saved: Saved, incoming: Incoming, request: Request) -> Sequence[Any]:
    stats = reference.statistics(saved.rows, norm) if saved.stats is None else saved.stats
    unit = saved.rows.to(stats.dtype) if saved.is_unit else reference.unit_rows(saved.rows, stats)
    terms = [
        t.to(stats.dtype) for t in (_sum_of_products(incoming), incoming.normed) if t is not None
    ]
    grad = functools.reduce(torch.add, terms)
    grad_unit = grad if norm.weight is None else grad * norm.weight
    grad_z = reference.unit_rows_backward(grad_unit, unit, stats[0], norm.kind)
    grad_z = reference.add(grad_z, incoming.prenorm)
    return (
        grad_z,
        grad_z,
        request.normed and reference.apply_affine(unit, norm),
        request.weight and (grad * unit).sum(0),
        request.bias and grad.sum(0),
    )


def _in_kernels(norm: Norm, saved: Saved, incoming: Incoming, request: Request) -> Sequence[Any]:
    rows = saved.rows
    outputs = [
        None if dtype is None else rows.new_empty(rows.shape, dtype=dtype) for dtype in request[:3]
    ]
    sums_wanted = [dtype is not None for dtype in request[3:]]
    if config := fused_config(saved, incoming, request):
        slots = column_sum_slots(config, rows.shape[1], rows.device)
        sums = rowwise.column_sum_workspaces(rows, slots, sums_wanted, torch.zeros)
        rstd, mean = statistics_rows(saved.stats)
        inputs = rows, rstd, None if saved.is_unit else mean, norm.weight, norm.bias, *incoming[2:]
        fusion = jit.fusion("norm_backward", "NormBackward", norm.kind, saved.is_unit)
        weights = [weight.T for weight in incoming.weights]
        gemm(fusion, config, incoming.grads, weights, [(*inputs, *outputs, *sums)])
    else:
        product = _sum_of_products(incoming)
        first, second = (incoming.normed, None) if product is None else (product, incoming.normed)
        grads = first, second, incoming.prenorm
        sums = rowwise.norm_backward(
            norm, rows, saved.is_unit, saved.stats, grads, outputs, sums_wanted
        )
    return *outputs, *(None if slots is None else slots.sum(0) for slots in sums)


def fused_config(saved: Saved, incoming: Incoming, request: Request) -> GemmConfig | None:
    """The tiling, if the GEMMs and the norm's backward are to run as one kernel."""
    if not incoming.weights or not all(len(weight) for weight in incoming.weights):
        return None
    rows = saved.rows
    problem = Problem(
        rows.shape[0],
        sum(len(weight) for weight in incoming.weights),
        (rows.shape[1],),
        reduces_rows=True,
        input_bytes=sum(t.itemsize for t in (rows, *incoming[2:]) if t is not None),
        output_bytes=sum(dtype.itemsize for dtype in request[:3] if dtype is not None),
        backward=True,
    )
    return routes.plan(rows.device, saved.dtype, problem, None).config


_op = registration.register(
    "norm_backward(str norm, Tensor? norm_weight, Tensor? norm_bias, float eps, Tensor saved,"
    " Tensor? stats, bool saved_unit, ScalarType dtype, Tensor[] grads, Tensor[] weights,"
    " Tensor? grad_normed, Tensor? grad_prenorm, ScalarType? z_dtype, ScalarType? rounded_z_dtype,"
    " ScalarType? normed_dtype, ScalarType? weight_dtype, ScalarType? bias_dtype)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _implementation,
    _fake,
)
