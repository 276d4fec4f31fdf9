"""A norm's backward is regrouped into the epilogue of the next linear's `grad_y @ weight`.

    grad = grad_y @ weight + grad_normed
    x_hat = (saved - mean) * rstd, or `saved` itself if that is already normalised
    grad_z = norm_backward(grad * norm_weight) + grad_prenorm

On the way it can rebuild the norm's output for the weight's gradient, and sum the columns that are
the gradients of the norm's parameters.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float16

from normfuse.fusion import (
    ColumnSums,
    ColumnVector,
    Fragment,
    Fusion,
    InputRows,
    InputTile,
    OutputTile,
    Tile,
    input_gradient,
    lane_sums,
    pinned,
    row_constant,
    widen,
)


@dataclass(frozen=True)
class NormBackward(Fusion):
    norm: str
    saved_x_hat: bool

    class Arguments(NamedTuple):
        saved: InputTile
        rstd: InputRows
        mean: InputRows | None
        norm_weight: ColumnVector | None
        norm_bias: ColumnVector | None
        grad_normed: InputTile | None
        grad_prenorm: InputTile | None
        grad_z: OutputTile | None
        rounded_grad_z: OutputTile | None
        normed: OutputTile | None
        grad_norm_weight: ColumnSums | None
        grad_norm_bias: ColumnSums | None

    @property
    def exchanged_values(self) -> int:
        return 2 if self.norm == "layer" else 1

    def finish(self, tile: Tile, arguments: Arguments) -> None:
        rstd = arguments.rstd.load()
        grads, x_hats = [], []
        sums = [row_constant(0)] * self.exchanged_values
        for chunk in tile.chunks:
            x_hat = self._x_hat(arguments, chunk, rstd)
            grad = self._through_affine(tile, arguments, chunk, x_hat)
            terms = grad * x_hat, grad
            sums = [pinned(s + lane_sums([term])) for s, term in zip(sums, terms, strict=False)]
            grads.append(pinned(grad))
            # Half the registers. A x_hat value is far inside fp16's range, and only scales a mean.
            x_hats.append(pinned(x_hat.to(Float16)))

        means = [total * (1 / tile.width) for total in tile.reduce_rows(*sums)]
        for chunk in tile.chunks:
            grad_z = input_gradient(grads[chunk], widen(x_hats[chunk]), rstd, *means)
            if arguments.grad_prenorm:
                grad_z += arguments.grad_prenorm.load(chunk)
            for output in (arguments.grad_z, arguments.rounded_grad_z):
                if output:
                    output.store(chunk, grad_z)

    def _x_hat(self, arguments: Arguments, chunk: int, rstd: Fragment) -> Fragment:
        """Past the matrix's edges it may be anything finite: the gradient there is zero."""
        saved = arguments.saved.load(chunk)
        if self.saved_x_hat:
            return saved
        return (saved - arguments.mean.load() if arguments.mean else saved) * rstd

    def _through_affine(
        self, tile: Tile, arguments: Arguments, chunk: int, x_hat: Fragment
    ) -> Fragment:
        """Returns the gradient of `x_hat`. On the way it serves the norm's parameters."""
        grad = tile.accumulator(chunk)
        if arguments.grad_normed:
            grad += arguments.grad_normed.load(chunk)
        if arguments.grad_norm_weight:
            arguments.grad_norm_weight.add(chunk, grad * x_hat, mask=False)
        if arguments.grad_norm_bias:
            arguments.grad_norm_bias.add(chunk, grad, mask=False)
        normed = x_hat
        if arguments.norm_weight:
            weight = arguments.norm_weight.load(chunk)
            grad, normed = grad * weight, x_hat * weight
        if arguments.normed:
            if arguments.norm_bias:
                normed += arguments.norm_bias.load(chunk)
            arguments.normed.store(chunk, normed)
        return grad
