"""A placement says where a tensor's elements lie in the `[M, N]` tile, whatever its own shape.

Views only change the placement. Values move between columns when two placements must meet.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.extend.tracing.obstacles import Unfusable
from normfuse.program.builder import Value
from normfuse.program.ir import UNUSED

Size = int
"""As in torch's own annotations, it may be a `SymInt`."""

WIDEST_HEAD = 256


def same(first: Size, second: Size) -> bool:
    """Tells whether two sizes are known to be equal. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It loads SymPy.

    return statically_known_true(first == second)


def same_shape(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


class Placement(NamedTuple):
    shape: tuple[Size, ...]
    row_dims: tuple[int, ...]
    """These count the M rows, the most significant first. None has size 1."""
    columns: Tensor
    """It has each element's column, and size 1 along `row_dims`."""
    width: int
    span: int = 1
    """An element fills so many columns: one, a head's, or all of them."""
    is_masked: bool = False
    """The columns that it leaves out hold nothing that another tensor needs."""
    moved_by: str = ""
    """This is the last op that chose among its columns."""

    @staticmethod
    def natural(shape: Sequence[Size], row_dims: tuple[int, ...], width: int) -> "Placement":
        """The other dimensions count the columns. If they are too few, each head gets its share."""
        sizes = column_sizes(shape, row_dims)
        count, heads = math.prod(sizes), next((size for size in sizes if size > 1), 1)
        if count > width:
            raise Unfusable(f"it makes rows of {count} from the product's {width} columns")
        columns = torch.arange(count)
        if heads < count < width and width % heads == 0:
            columns = torch.arange(width).view(heads, -1)[:, : count // heads]
        return Placement(tuple(shape), row_dims, columns.reshape(sizes), width)

    @property
    def rows(self) -> Size:
        return math.prod(self.shape[dim] for dim in self.row_dims)

    @property
    def is_per_row(self) -> bool:
        return self.span == self.width

    @property
    def is_whole(self) -> bool:
        """It says whether its elements, in order, are the tile's columns."""
        return self.span == 1 and self.columns.flatten().equal(torch.arange(self.width))

    @property
    def order(self) -> list[int]:
        """These are its dimensions, those of the rows first."""
        return [*self.row_dims, *(d for d in range(len(self.shape)) if d not in self.row_dims)]

    def spread(self, per_element: Tensor) -> Tensor:
        """Returns for each of the tile's columns its element's entry, or else `UNUSED`."""
        groups = torch.full((self.width // self.span,), UNUSED)
        groups[self.columns.flatten() // self.span] = per_element.expand_as(self.columns).flatten()
        return groups.repeat_interleave(self.span)

    def with_dims(self, count: int) -> "Placement":
        """Adds leading dimensions, as broadcasting does."""
        return self.reshaped((*[1] * (count - len(self.shape)), *self.shape))

    def permuted(self, dims: Sequence[int]) -> "Placement":
        return self._replace(
            shape=tuple(self.shape[dim] for dim in dims),
            row_dims=tuple(dims.index(dim) for dim in self.row_dims),
            columns=self.columns.permute(*dims) if dims else self.columns,
        )

    def reshaped(self, shape: Sequence[Size]) -> "Placement":
        old, new = (
            [d for d, size in enumerate(s) if not same(size, 1)] for s in (self.shape, shape)
        )
        if same_shape([self.shape[dim] for dim in old], [shape[dim] for dim in new]):
            row_dims = tuple(new[old.index(dim)] for dim in self.row_dims)
        else:
            row_dims = tuple(self._row_dims_in(shape, old, iter(new)))
        columns = self.columns.reshape(column_sizes(shape, row_dims))
        return self._replace(shape=tuple(shape), row_dims=row_dims, columns=columns)

    def _row_dims_in(
        self, shape: Sequence[Size], old: list[int], new: Iterator[int]
    ) -> Iterator[int]:
        """Each run of row or of column dimensions must be regrouped within itself."""
        wanted, found = 1, 1
        for dim, following in zip(old, [*old[1:], None], strict=True):
            wanted, is_row = wanted * self.shape[dim], dim in self.row_dims
            if following is not None and is_row == (following in self.row_dims):
                continue
            while not same(found, wanted):
                if (taken := next(new, None)) is None or list(self.row_dims) != sorted(
                    self.row_dims
                ):
                    raise Unfusable("it uses a view or reshape that mixes rows and columns")
                found *= shape[taken]
                if is_row:
                    yield taken


class Placed(NamedTuple):
    """This is a tensor that the kernel computes."""

    value: Value
    placement: Placement


def column_sizes(shape: Sequence[Size], row_dims: Sequence[int]) -> list[int]:
    """Widths are compiled in, so a symbolic one gets a guard."""
    return [1 if dim in row_dims else int(size) for dim, size in enumerate(shape)]


def common_placement(shape: Sequence[Size], operands: Sequence[Placement], name: str) -> Placement:
    """Returns the placement of a pointwise result, which is an operand's if that can be."""
    first, *others = operands = [each.with_dims(len(shape)) for each in operands]
    if any((each.row_dims, each.width) != (first.row_dims, first.width) for each in others):
        raise Unfusable(f"it uses {name} on tensors whose rows or widths differ")
    sizes = column_sizes(shape, first.row_dims)
    covering = [each for each in operands if list(each.columns.shape) == sizes]
    if covering:
        leader = min(covering, key=lambda each: each.span)
        return leader._replace(shape=tuple(shape), is_masked=True)
    if math.prod(sizes) != first.width and not all(each.is_per_row for each in operands):
        raise Unfusable(f"it uses {name} to repeat the product's columns")
    return Placement.natural(shape, first.row_dims, first.width)._replace(is_masked=True)


def aligned(operand: Placed, target: Placement, name: str) -> Value:
    """Returns the operand's value, with each element in the column where `target` wants it."""
    source = operand.placement.with_dims(len(target.shape))
    is_same = source.span == target.span and source.columns.equal(target.columns)
    if (is_same or source.is_per_row) and target.span * target.columns.numel() == target.width:
        return operand.value  # Most operands end here, cheaply.
    wanted = _sources(source, target, name)
    is_in_place = wanted.equal(_sources(target, target, name))
    is_masked = source.is_masked and source.span * source.columns.numel() == (wanted >= 0).sum()
    if target.is_per_row or (is_in_place and (is_masked or wanted.min() >= 0)):
        return operand.value
    return move([operand.value], wanted, source.moved_by or target.moved_by or name)


def gathered(pieces: Sequence[Placed], targets: Sequence[Placement], name: str) -> Value:
    """Returns one value that has each piece where its target says."""
    picks = torch.full((targets[0].width,), UNUSED)
    for number, (piece, target) in enumerate(zip(pieces, targets, strict=True)):
        wanted = _sources(piece.placement, target, name)
        picks = torch.where(wanted >= 0, wanted + number * len(picks), picks)
    return move([piece.value for piece in pieces], picks, name)


def _sources(source: Placement, target: Placement, name: str) -> Tensor:
    wanted, own = target.spread(source.columns), torch.arange(target.width)
    if source.span == 1:
        return wanted
    if ((wanted >= 0) & (wanted // source.span != own // source.span)).any():
        raise Unfusable(f"it uses {name} across heads")
    return torch.where(wanted >= 0, own, UNUSED)


def move(operands: Sequence[Value], picks: Tensor, name: str) -> Value:
    """`picks` counts through the whole width of each operand in turn."""
    width = len(picks)
    if len(operands) == 1 and picks.equal(torch.arange(width)):
        return operands[0]
    for period in range(2, min(width, WIDEST_HEAD) + 1, 2):
        if width % period:
            continue
        within = picks % width - torch.arange(width) // period * period
        local = torch.where(picks >= 0, picks // width * period + within, UNUSED).view(-1, period)
        stays = ((picks < 0) | (within >= 0) & (within < period)).all()
        if stays and (local == local[0]).all() and _is_within_lanes(local[0]):
            first, *others = operands
            return first.apply("move", *others, picks=tuple(local[0].tolist()))
    raise Unfusable(
        f"it uses {name} to move columns other than within pairs, or by multiples of 8 within heads"
        f" of up to {WIDEST_HEAD}"
    )


def _is_within_lanes(picks: Tensor) -> bool:
    """The four lanes of a quad hold two columns each, and must all do the same with them."""
    if len(picks) == 2:
        return True
    if len(picks) % 8:
        return False
    by_lane = picks.view(-1, 4, 2)
    first = by_lane[:, :1]
    expected = torch.where(first >= 0, first + 2 * torch.arange(4)[:, None], UNUSED)
    return by_lane.equal(expected) and bool(((first < 0) | (first % 8 < 2)).all())
