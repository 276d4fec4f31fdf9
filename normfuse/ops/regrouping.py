"""Autograd for a norm and the projection after it, as one node, so their backwards can fuse."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse import reference
from normfuse.ops.layout import as_rows, optional_rows
from normfuse.ops.norm_backward import Incoming, Request, Saved, dtype_if, norm_backward, sum_rows
from normfuse.ops.projection import Projection, spread_over
from normfuse.ops.unfold import folded_gradient, unfold
from normfuse.reference import Norm


class Needed(NamedTuple):
    weights: Sequence[bool]
    biases: Sequence[bool]
    """One for each bias that is present."""
    norm_weight: bool
    norm_bias: bool


class RegroupedGradients(NamedTuple):
    z: Any
    rounded_z: Any
    parameters: tuple[Any, ...]
    """In the order of `Needed`."""


class RegroupedBackward:
    """What autograd remembers of the pair, beside the tensors in `to_save`."""

    def __init__(
        self, norm: Norm, projection: Projection, needed: Needed, saved_unit: bool
    ) -> None:
        self._norm = norm.without_parameters()
        self._activation, self._count = projection.activation, len(projection.weights)
        self._has_bias, self._saved_unit = [b is not None for b in projection.biases], saved_unit
        self._needed = needed._replace(biases=spread_over(needed.biases, self._has_bias, False))

    def frozen_outputs(
        self, z_trains: bool, z: Tensor, h: Tensor, ys: Sequence[Tensor]
    ) -> list[Tensor]:
        """Those that depend on nothing that needs a gradient, and so must not ask for one."""
        needed = self._needed
        if z_trains:
            return []
        if needed.norm_weight or needed.norm_bias:
            return [z]
        if self._activation in reference.GATED:
            return [z, h]
        layers = zip(ys, needed.weights, needed.biases, strict=True)
        return [z, h, *(y for y, weight, bias in layers if not (weight or bias))]

    @staticmethod
    def to_save(
        norm: Norm,
        projection: Projection,
        rows: Tensor,
        stats: Tensor,
        preactivations: Sequence[Tensor],
    ) -> tuple[Tensor | None, ...]:
        return rows, stats, norm.weight, norm.bias, *projection.weights, *preactivations

    def gradients(
        self,
        tensors: Sequence[Any],
        grad_ys: Sequence[Tensor | None],
        stream_grads: Sequence[Tensor | None],
        z_dtypes: tuple[torch.dtype | None, torch.dtype | None],
    ) -> RegroupedGradients:
        """`stream_grads` are those of `h` and `z`, and `z_dtypes` the first two of a `Request`."""
        rows, stats, norm_weight, norm_bias, *rest = tensors
        weights, preactivations, needed = rest[: self._count], rest[self._count :], self._needed
        norm = self._norm._replace(weight=norm_weight, bias=norm_bias)
        saved = Saved(as_rows(rows), stats, self._saved_unit, weights[0].dtype)
        grad_h, grad_z = map(optional_rows, stream_grads)
        grads = reference.activate_backward(
            self._activation, list(map(optional_rows, grad_ys)), preactivations
        )
        used = {index: grad for index, grad in enumerate(grads) if grad is not None}

        grad_weights: list[Tensor | None] = [None] * self._count
        grad_biases: list[Tensor | None] = [None] * self._count
        if not used and grad_h is None:
            return RegroupedGradients(
                grad_z, None, (grad_weights, [None] * sum(self._has_bias), None, None)
            )

        # With the unit rows at hand, the weights' gradients yield the norm's at little cost.
        from_weights = saved.is_unit and all(needed.weights[index] for index in used)
        rebuilds = not saved.is_unit and any(needed.weights[index] for index in used)
        request = Request(
            *z_dtypes,
            saved.dtype if rebuilds else None,
            dtype_if(needed.norm_weight and not from_weights, norm_weight),
            dtype_if(needed.norm_bias and not from_weights, norm_bias),
        )
        incoming = Incoming(list(used.values()), [weights[index] for index in used], grad_h, grad_z)
        found = norm_backward(norm, saved, incoming, request)

        norm_weight_terms, norm_bias_terms = [], []
        for index, grad in used.items():
            shifts = saved.is_unit and needed.weights[index] and norm_bias is not None
            sums = sum_rows(grad) if shifts or needed.biases[index] else None
            if sums is not None and needed.biases[index]:
                grad_biases[index] = sums.to(saved.dtype)
            if not needed.weights[index]:
                continue
            if not saved.is_unit:
                grad_weights[index] = grad.T @ found.normed
                continue
            if not norm.is_affine:
                grad_weights[index] = grad.T @ saved.rows
            else:
                product, shift_sums = folded_gradient(grad, saved.rows), sums if shifts else None
                grad_weights[index], *terms = unfold(product, weights[index], shift_sums, norm)
                norm_weight_terms += terms[:1] * (from_weights and needed.norm_weight)
                norm_bias_terms += terms[1:] * (from_weights and needed.norm_bias)

        grad_norm = [
            sum(terms[1:], terms[0]).to(parameter.dtype) if terms else otherwise
            for terms, parameter, otherwise in (
                (norm_weight_terms, norm_weight, found.weight),
                (norm_bias_terms, norm_bias, found.bias),
            )
        ]
        grad_biases = list(compress(grad_biases, self._has_bias))
        return RegroupedGradients(found.z, found.rounded_z, (grad_weights, grad_biases, *grad_norm))
