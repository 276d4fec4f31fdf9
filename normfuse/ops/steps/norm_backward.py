"""This is the op behind every norm's backward.

It fuses with the GEMMs that make its incoming gradient.
"""

import functools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from normfuse.kernels.rowwise.tensors import NormBackwardTensors
from normfuse.launch import epilogues, rowwise
from normfuse.launch.devices import reason_for_torch
from normfuse.launch.gemm import launch_gemm, operands_of
from normfuse.launch.layout import statistics_rows
from normfuse.launch.sums import column_sum_workspace, finish_sums
from normfuse.ops.dispatch.records import Renamed
from normfuse.ops.dispatch.registration import RegisteredOp
from normfuse.ops.steps import routing
from normfuse.ops.steps.schema_types import NormArguments
from normfuse.planning.problem import Problem
from normfuse.protocol.config import GemmConfig
from normfuse.reference import norms as reference
from normfuse.reference.norms import Norm


class SavedRows(NamedTuple):
    """Forward left the norm's input, or if `is_x_hat` its output before weight and bias."""

    rows: Tensor
    stats: Tensor | None
    is_x_hat: bool
    dtype: torch.dtype
    """The op computes in this dtype."""

    @staticmethod
    def of_input(rows: Tensor, dtype: torch.dtype, stats: Tensor | None = None) -> "SavedRows":
        return SavedRows(rows, stats, False, dtype)


class Incoming(NamedTuple):
    """The norm's output gets `sum(grad @ weight) + grad_normed`, and its input `grad_prenorm`."""

    grads: list[Tensor]
    weights: list[Tensor]
    grad_normed: Tensor | None
    grad_prenorm: Tensor | None

    @staticmethod
    def without_gemm(grad_normed: Tensor, grad_prenorm: Tensor | None = None) -> "Incoming":
        return Incoming([], [], grad_normed, grad_prenorm)

    def sum_of_products(self) -> Tensor | None:
        total = None
        for grad, weight in zip(self.grads, self.weights, strict=True):
            total = grad @ weight if total is None else total.addmm_(grad, weight)
        return total


class Request(NamedTuple):
    """It gives the dtype of each of the `NormGradients`, or `None` to skip it."""

    z_dtype: torch.dtype | None
    rounded_z_dtype: torch.dtype | None
    normed_dtype: torch.dtype | None
    weight_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None

    @property
    def matrix_dtypes(self) -> tuple[torch.dtype | None, ...]:
        return self.z_dtype, self.rounded_z_dtype, self.normed_dtype


class NormGradients(NamedTuple):
    z: Tensor | None = None
    rounded_z: Tensor | None = None
    """Beside an fp32 gradient for the residual stream, this is one that the GEMMs can take."""
    normed: Tensor | None = None
    """This is the norm's output, rebuilt."""
    weight: Tensor | None = None
    bias: Tensor | None = None


class Arguments(NamedTuple):
    norm: NormArguments
    saved: Annotated[SavedRows, Renamed(rows="saved", is_x_hat="saved_unit")]
    incoming: Incoming
    request: Request


def norm_backward(
    norm: Norm,
    saved: SavedRows,
    incoming: Incoming,
    *,
    z: torch.dtype | None = None,
    rounded_z: torch.dtype | None = None,
    normed: torch.dtype | None = None,
    weight: torch.dtype | None = None,
    bias: torch.dtype | None = None,
) -> NormGradients:
    """Returns the gradients that are given a dtype. All tensors are matrices or vectors."""
    shared = z is not None and z == rounded_z
    request = Request(z, None if shared else rounded_z, normed, weight, bias)
    if all(dtype is None for dtype in request):
        return NormGradients()
    results = zip(_op(Arguments(norm, saved, incoming, request)), request, strict=True)
    found = NormGradients(*(None if dtype is None else result for result, dtype in results))
    return found._replace(rounded_z=found.z) if shared else found


def sum_rows(matrix: Tensor) -> Tensor:
    """It sums in fp32 at least. On a large matrix, cuBLAS takes half the time of eager `sum`."""
    wide = reference.statistics_dtype(matrix.dtype)
    is_eager = type(matrix) is Tensor and matrix.is_cuda and matrix.dtype != wide
    if is_eager and matrix.numel() > 1 << 23 and matrix.is_contiguous() and not matrix.shape[1] % 8:
        return torch.mm(matrix.new_ones(8, len(matrix)), matrix, out_dtype=wide)[0]
    return matrix.sum(0, dtype=wide)


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None) -> Tensor | None:
    return None if dtype is None else like.new_empty(shape, dtype=dtype)


def _empty_matrices(rows: Tensor, request: Request) -> NormGradients:
    return NormGradients(*(_empty(rows, rows.shape, dtype) for dtype in request.matrix_dtypes))


def _fake(arguments: Arguments) -> NormGradients:
    rows, request = arguments.saved.rows, arguments.request
    return _empty_matrices(rows, request)._replace(
        weight=_empty(rows, rows.shape[1:], request.weight_dtype),
        bias=_empty(rows, rows.shape[1:], request.bias_dtype),
    )


def _implementation(arguments: Arguments) -> NormGradients:
    norm, saved, incoming, request = arguments
    rows = saved.rows
    if request.normed_dtype is None:
        norm = norm._replace(bias=None)
    if not rows.numel() or reason_for_torch(rows.device, saved.dtype, rows.shape[1]):
        results = _in_torch(norm, saved, incoming, request)
    elif config := _fused_config(saved, incoming, request):
        results = _in_gemm(norm, saved, incoming, request, config)
    else:
        results = in_rowwise_kernel(norm, saved, incoming, request)
    return NormGradients(
        *(
            None if dtype is None or result is None else result.to(dtype).contiguous()
            for result, dtype in zip(results, request, strict=True)
        )
    )


def _in_torch(norm: Norm, saved: SavedRows, incoming: Incoming, request: Request) -> NormGradients:
    stats = reference.statistics(saved.rows, norm) if saved.stats is None else saved.stats
    x_hat = (
        saved.rows.to(stats.dtype) if saved.is_x_hat else reference.standardize(saved.rows, stats)
    )
    terms = incoming.sum_of_products(), incoming.grad_normed
    grad = functools.reduce(torch.add, [term.to(stats.dtype) for term in terms if term is not None])
    grad_x_hat = grad if norm.weight is None else grad * norm.weight
    rstd, _ = reference.rstd_and_mean(stats)
    grad_z = reference.standardize_backward(grad_x_hat, x_hat, rstd, norm.kind)
    grad_z = reference.add(grad_z, incoming.grad_prenorm)
    return NormGradients(
        z=grad_z,
        rounded_z=grad_z,
        normed=reference.apply_affine(x_hat, norm) if request.normed_dtype else None,
        weight=(grad * x_hat).sum(0) if request.weight_dtype else None,
        bias=grad.sum(0) if request.bias_dtype else None,
    )


def _fused_config(saved: SavedRows, incoming: Incoming, request: Request) -> GemmConfig | None:
    """Returns the tiling, if the GEMMs and the norm's backward are to run as one kernel."""
    if not incoming.weights or not all(map(len, incoming.weights)):
        return None
    inputs = saved.rows, incoming.grad_normed, incoming.grad_prenorm
    rows, width = saved.rows.shape
    problem = Problem(
        rows=rows,
        k=sum(map(len, incoming.weights)),
        widths=(width,),
        reduces_rows=True,
        input_bytes=sum(tensor.itemsize for tensor in inputs if tensor is not None),
        output_bytes=sum(dtype.itemsize for dtype in request.matrix_dtypes if dtype is not None),
        backward=True,
    )
    return routing.plan_gemm(saved.rows.device, saved.dtype, problem).config


def _in_gemm(
    norm: Norm, saved: SavedRows, incoming: Incoming, request: Request, config: GemmConfig
) -> NormGradients:
    rows, (rstd, mean) = saved.rows, statistics_rows(saved.stats)
    outputs = _empty_matrices(rows, request)
    fusion = epilogues.norm_backward(norm.kind, saved.is_x_hat)
    weight_sums, bias_sums = (
        None if dtype is None else column_sum_workspace(fusion, config, rows, rows.shape[1])
        for dtype in (request.weight_dtype, request.bias_dtype)
    )
    arguments = operands_of(
        fusion,
        saved=rows,
        rstd=rstd,
        mean=None if saved.is_x_hat else mean,
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        grad_normed=incoming.grad_normed,
        grad_prenorm=incoming.grad_prenorm,
        grad_z=outputs.z,
        rounded_grad_z=outputs.rounded_z,
        normed=outputs.normed,
        grad_norm_weight=weight_sums,
        grad_norm_bias=bias_sums,
    )
    weights = [weight.T for weight in incoming.weights]
    launch_gemm(fusion, config, incoming.grads, weights, [arguments])
    return _with_sums(outputs, request, weight_sums, bias_sums)


def in_rowwise_kernel(
    norm: Norm,
    saved: SavedRows,
    incoming: Incoming,
    request: Request,
    offsets: Tensor | None = None,
    residual: Tensor | None = None,
) -> NormGradients:
    """Rows outside jagged `offsets` count for nothing. A `residual` is added to an RMSNorm's."""
    outputs, (rstd, mean) = _empty_matrices(saved.rows, request), statistics_rows(saved.stats)
    grad, grad_normed = incoming.sum_of_products(), incoming.grad_normed
    if grad is None:
        grad, grad_normed = grad_normed, None
    assert grad is not None, "the norm's output has no gradient"
    tensors = NormBackwardTensors(
        saved=saved.rows,
        grad=grad,
        grad_normed=grad_normed,
        grad_prenorm=incoming.grad_prenorm,
        rstd=rstd,
        mean=None if saved.is_x_hat else mean,
        weight=norm.weight,
        bias=norm.bias,
        grad_z=outputs.z,
        rounded_grad_z=outputs.rounded_z,
        normed=outputs.normed,
        offsets=offsets,
        residual=residual,
    )
    sums = rowwise.norm_backward(
        tensors,
        norm.kind,
        norm.eps,
        saved_x_hat=saved.is_x_hat,
        sums_weight=request.weight_dtype is not None,
        sums_bias=request.bias_dtype is not None,
    )
    return _with_sums(outputs, request, *sums)


def _with_sums(
    outputs: NormGradients, request: Request, *workspaces: Tensor | None
) -> NormGradients:
    """The workspaces are the weight's and the bias's."""
    weight, bias = (
        None if each is None else each.new_empty(each.shape[1], dtype=dtype)
        for each, dtype in zip(workspaces, (request.weight_dtype, request.bias_dtype), strict=True)
    )
    pairs = zip(workspaces, (weight, bias), strict=True)
    finish_sums([(each, total) for each, total in pairs if each is not None and total is not None])
    return outputs._replace(weight=weight, bias=bias)


_op = RegisteredOp("norm_backward", Arguments, _implementation, _fake)
