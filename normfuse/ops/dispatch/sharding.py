"""On DTensors, each rank runs the plain op on its shard, by one rule for each mesh axis.

rows:     the input is cut along a leading dimension, and each rank sums part of a weight's gradient
columns:  the last linear layer is cut by output, and each rank sums part of the input's gradient
whole:    anything else is gathered, and every rank computes all of it
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard, TypeVar, cast

import torch
from torch import Tensor

from normfuse.compat.torch_private import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement
from normfuse.ops.dispatch.observers import PLAIN_TENSORS

Op = TypeVar("Op", bound=Callable[..., object])

_BY_ROW = ("x", "residual", "post_residual", "q", "k", "v")
_INDICES = "cu_seqlens_q", "cu_seqlens_k", "key_index", "num_targets"
_OFFSETS = *_INDICES, "max_seqlen_q", "max_seqlen_k"


class _Rule(NamedTuple):
    row_dimension: int | None = None
    by_columns: bool = False


class _Placements(NamedTuple):
    value: Placement
    gradient: Placement


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    """It goes by name, as importing the class takes a second."""
    return type(value).__name__ == "DTensor"


def shardable(weight: str = "", bias: str = "") -> Callable[[Op], Op]:
    """The arguments name the weight and the bias that may be cut by output."""

    def decorate(op: Op) -> Op:
        names = tuple(inspect.signature(op).parameters)
        first_name, *_ = names

        @functools.wraps(op)
        def wrapper(*args: object, **kwargs: object) -> object:
            first, *_ = args or (kwargs.get(first_name),)
            if type(first) in PLAIN_TENSORS or not is_dtensor(first):
                return op(*args, **kwargs)
            return _run(op, first, names, args, kwargs, weight, bias)

        return cast(Op, wrapper)

    return decorate


class _CountedOnce(torch.autograd.Function):
    """It serves an output that all ranks share, beside gradients that are going to be summed."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, counts: bool) -> Tensor:
        ctx.counts = counts
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad if ctx.counts else torch.zeros_like(grad), None


def _run(
    op: Callable[..., object],
    first: DTensor,
    names: Sequence[str],
    args: Sequence[object],
    kwargs: dict[str, Any],
    weight_name: str,
    bias_name: str,
) -> object:
    given, mesh = {**dict(zip(names, args, strict=False)), **kwargs}, first.device_mesh
    first_name, *_ = names
    for name, value in given.items():
        for tensor in _tensors(value):
            if name not in _OFFSETS and not (is_dtensor(tensor) and tensor.device_mesh == mesh):
                raise TypeError(
                    f"{name} must be a DTensor on the mesh of {first_name}, as that is one"
                )
    weights = _tensors(given.get(weight_name))
    rules = [_rule(first, weights, given, axis) for axis in range(mesh.ndim)]

    def local(name: str, value: object) -> object:
        def shard(tensor: DTensor) -> Tensor:
            has_columns = name in (weight_name, bias_name)
            pairs = [_placement(rule, name in _BY_ROW, has_columns) for rule in rules]
            placed = tensor.redistribute(mesh, [pair.value for pair in pairs])
            return placed.to_local(grad_placements=[pair.gradient for pair in pairs])

        return tree_map_only(Tensor, lambda t: shard(t) if is_dtensor(t) else t, value)

    positional = [local(names[min(i, len(names) - 1)], value) for i, value in enumerate(args)]
    outputs, structure = tree_flatten(
        op(*positional, **{name: local(name, value) for name, value in kwargs.items()})
    )
    projected = len(outputs) - given.get("return_prenorm", 0) - given.get("return_normed", 0)
    widths = [weight.shape[0] for weight in weights][:projected]
    widths += [None] * (len(outputs) - len(widths))
    results = [_distributed(t, first, rules, n) for t, n in zip(outputs, widths, strict=True)]
    return tree_unflatten(results, structure)


def _tensors(value: object) -> list[Any]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _rule(first: DTensor, weights: Sequence[DTensor], given: dict[str, Any], axis: int) -> _Rule:
    from torch.distributed.tensor import Shard

    if weights and all(weight.placements[axis] == Shard(0) for weight in weights):
        return _Rule(by_columns=True)
    if "q" in given:
        leading = 1 if all(given.get(name) is None for name in _INDICES) else 0
    else:
        shape = given.get("normalized_shape")
        leading = first.dim() - (len(shape) if isinstance(shape, (tuple, list)) else 1)
    placement = first.placements[axis]
    if type(placement) is Shard and placement.dim < leading:
        return _Rule(row_dimension=placement.dim)
    return _Rule()


def _placement(rule: _Rule, has_rows: bool, has_columns: bool) -> _Placements:
    from torch.distributed.tensor import Partial, Replicate, Shard

    if rule.by_columns and has_columns:
        return _Placements(Shard(0), Shard(0))
    if rule.row_dimension is not None and has_rows:
        return _Placements(Shard(rule.row_dimension), Shard(rule.row_dimension))
    return _Placements(Replicate(), Replicate() if rule == _Rule() else Partial())


def _distributed(
    local: Tensor, first: DTensor, rules: Sequence[_Rule], width: int | None
) -> Tensor:
    """`width` is that of an output whose columns may be cut."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, shape = first.device_mesh, list(local.shape)
    placements: list[Placement] = [Replicate()] * len(rules)
    for axis, rule in enumerate(rules):
        if rule.row_dimension is not None:
            placements[axis] = Shard(rule.row_dimension)
            shape[rule.row_dimension] = first.shape[rule.row_dimension]
        elif rule.by_columns and width is not None:
            placements[axis], shape[-1] = Shard(local.dim() - 1), width
        elif rule.by_columns and local.requires_grad:
            local = _CountedOnce.apply(local, mesh.get_local_rank(axis) == 0)  # type: ignore[no-untyped-call]
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=strides
    )
