"""The backward of a norm and the projection after it, taken together so that they can fuse."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.launch.layout import as_rows, optional_rows
from normfuse.ops.dispatch.autograd import gradient_dtype, is_trained
from normfuse.ops.steps.activation_backward import activation_backward
from normfuse.ops.steps.norm_backward import (
    Incoming,
    NormGradients,
    SavedRows,
    norm_backward,
    sum_rows,
)
from normfuse.ops.steps.projection import Projection
from normfuse.ops.steps.unfold import Unfolded, folded_gradient, unfold
from normfuse.reference.activations import GATED
from normfuse.reference.norms import Norm


class SavedLayer(NamedTuple):
    weight: Tensor
    has_bias: bool
    trains_weight: bool
    trains_bias: bool


class RegroupedGradients(NamedTuple):
    z: Tensor | None
    rounded_z: Tensor | None
    parameters: dict[str, Tensor | Sequence[Tensor | None] | None]
    """They go by the names in the ops' schemas."""


class _LayerGradients(NamedTuple):
    weight: Tensor | None = None
    bias: Tensor | None = None
    unfolded: Unfolded | None = None


class Regrouped(NamedTuple):
    """Backward keeps this of a norm and its projection."""

    rows: Tensor
    stats: Tensor | None
    is_x_hat: bool
    """`rows` is the norm's output before its weight and bias, and not its input."""
    norm: Norm
    norm_weight_dtype: torch.dtype | None
    norm_bias_dtype: torch.dtype | None
    """These two are `None` where no gradient is wanted."""
    layers: list[SavedLayer]
    activation: str
    preactivations: list[Tensor]

    @staticmethod
    def of(
        rows: Tensor,
        stats: Tensor | None,
        norm: Norm,
        projection: Projection,
        preactivations: Sequence[Tensor],
        *,
        is_x_hat: bool,
    ) -> "Regrouped":
        return Regrouped(
            rows=rows,
            stats=stats,
            is_x_hat=is_x_hat,
            norm=norm,
            norm_weight_dtype=gradient_dtype(norm.weight),
            norm_bias_dtype=gradient_dtype(norm.bias),
            layers=[
                SavedLayer(weight, bias is not None, is_trained(weight), is_trained(bias))
                for weight, bias in projection.layers
            ],
            activation=projection.activation,
            preactivations=list(preactivations),
        )

    def frozen_outputs(
        self, trains_z: bool, z: Tensor | None, h: Tensor | None, ys: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Returns those that depend on nothing that needs a gradient."""
        if trains_z:
            return []
        if self.norm_weight_dtype or self.norm_bias_dtype:
            return [z]
        if self.activation in GATED:
            return [z, h]
        pairs = zip(ys, self.layers, strict=True)
        return [z, h, *(y for y, layer in pairs if not (layer.trains_weight or layer.trains_bias))]

    def gradients(
        self,
        grad_ys: Sequence[Tensor | None],
        *,
        grad_h: Tensor | None,
        grad_z: Tensor | None,
        z_dtype: torch.dtype | None,
        rounded_z_dtype: torch.dtype | None = None,
    ) -> RegroupedGradients:
        """`z`'s gradient comes as a matrix, in each of the dtypes that is given."""
        grad_h, grad_z = optional_rows(grad_h), optional_rows(grad_z)
        grads = activation_backward(
            self.activation, list(map(optional_rows, grad_ys)), self.preactivations
        )
        pairs = list(zip(self.layers, grads, strict=True))
        used = [(layer, grad) for layer, grad in pairs if grad is not None]
        if not used and grad_h is None:
            return RegroupedGradients(grad_z, None, {})

        (dtype,) = {layer.weight.dtype for layer in self.layers}
        saved = SavedRows(as_rows(self.rows), self.stats, self.is_x_hat, dtype)
        incoming = Incoming(
            grads=[grad for _, grad in used],
            weights=[layer.weight for layer, _ in used],
            grad_normed=grad_h,
            grad_prenorm=grad_z,
        )
        trains_weights = [layer.trains_weight for layer, _ in used]
        # With `x_hat` at hand, the weights' gradients yield the norm's at little cost.
        from_weights = self.is_x_hat and all(trains_weights)
        found = norm_backward(
            self.norm,
            saved,
            incoming,
            z=z_dtype,
            rounded_z=rounded_z_dtype,
            normed=dtype if not self.is_x_hat and any(trains_weights) else None,
            weight=None if from_weights else self.norm_weight_dtype,
            bias=None if from_weights else self.norm_bias_dtype,
        )

        layers = [self._layer_gradients(layer, grad, saved, found) for layer, grad in pairs]
        grad_norm_weight, grad_norm_bias = found.weight, found.bias
        if from_weights:
            shares = [each.unfolded for each in layers if each.unfolded is not None]
            grad_norm_weight = _total([s.grad_norm_weight for s in shares], self.norm_weight_dtype)
            grad_norm_bias = _total([s.grad_norm_bias for s in shares], self.norm_bias_dtype)
        with_bias = itertools.compress(layers, [layer.has_bias for layer in self.layers])
        return RegroupedGradients(
            found.z,
            found.rounded_z,
            {
                "weights": [each.weight for each in layers],
                "biases": [each.bias for each in with_bias],
                "norm_weight": grad_norm_weight,
                "norm_bias": grad_norm_bias,
            },
        )

    def _layer_gradients(
        self, layer: SavedLayer, grad: Tensor | None, saved: SavedRows, found: NormGradients
    ) -> _LayerGradients:
        if grad is None:
            return _LayerGradients()
        shifts = self.is_x_hat and layer.trains_weight and self.norm.bias is not None
        sums = sum_rows(grad) if shifts or layer.trains_bias else None
        grad_bias = sums.to(saved.dtype) if sums is not None and layer.trains_bias else None
        if not layer.trains_weight:
            return _LayerGradients(None, grad_bias)
        if found.normed is not None:
            return _LayerGradients(grad.T @ found.normed, grad_bias)
        if not self.norm.is_affine:
            return _LayerGradients(grad.T @ saved.rows, grad_bias)
        product = folded_gradient(grad, saved.rows)
        unfolded = unfold(product, layer.weight, sums if shifts else None, self.norm)
        return _LayerGradients(unfolded.grad_weight, grad_bias, unfolded)


def _total(terms: Sequence[Tensor], dtype: torch.dtype | None) -> Tensor | None:
    return functools.reduce(torch.add, terms).to(dtype) if terms and dtype else None
