"""These are the TMA copies that fill and drain shared-memory tiles."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.atom import CopyOp
from cutlass.cute.nvgpu import cpasync

from normfuse.kernels.gemm.layouts import Coordinate, tile_layout

Descriptor = tuple[cute.CopyAtom, cute.Tensor]
"""It is a TMA copy's atom, with the coordinates of its matrix."""


def describe(
    operation: CopyOp, matrix: cute.Tensor, shape: tuple[int, int], transposed: bool = False
) -> Descriptor:
    """On the host, build the descriptor for moving tiles of `shape` to or from `matrix`."""
    layout = tile_layout(matrix.element_type, shape, transposed)
    # CuTe gives a stride of zero to a dimension that it knows to hold one element or one tile. A
    # copy past its end would then wrap to its start, and not be clipped. So it is not told.
    extents = tuple(Int32(Int32(extent).ir_value()) for extent in matrix.shape)
    matrix = cute.make_tensor(matrix.iterator, cute.make_layout(extents, stride=matrix.stride))
    atom, coordinates = cpasync.make_tiled_tma_atom(operation, matrix, layout, shape)
    return atom, coordinates


def describe_vector(vector: cute.Tensor, width: int) -> Descriptor:
    """Does the same for loading a vector, as a matrix of one row, in unswizzled slices."""
    matrix = cute.make_tensor(
        vector.iterator, cute.make_layout((1, vector.shape[0]), stride=(0, 1))
    )
    layout = cute.make_layout((1, width), stride=(width, 1))
    operation = cpasync.CopyBulkTensorTileG2SOp()
    atom, coordinates = cpasync.make_tiled_tma_atom(operation, matrix, layout, (1, width))
    return atom, coordinates


class TileCopy:
    """Copies between a matrix's tiles and shared-memory slots. A whole warp makes each call."""

    def __init__(self, descriptor: Descriptor, slots: cute.Tensor) -> None:
        self._atom, coordinates = descriptor
        shape = cute.size(slots, mode=[0]), cute.size(slots, mode=[1])
        tiles = cute.local_tile(coordinates, shape, (None, None))
        self._slots, self._tiles = cpasync.tma_partition(
            self._atom,
            0,
            cute.make_layout(1),
            cute.group_modes(slots, 0, 2),
            cute.group_modes(tiles, 0, 2),
        )

    def load(
        self, tile: Coordinate, slot: Int32 | int, barrier: cute.Pointer, mask: Int32 | None = None
    ) -> None:
        """Start a load, into the same slot of every CTA in `mask` if there is one."""
        multicast = {} if mask is None else {"mcast_mask": cutlass.Int16(mask)}
        source, target = self._tiles[None, *tile], self._slots[None, slot]
        cute.copy(self._atom, source, target, tma_bar_ptr=barrier, **multicast)

    def prefetch(self, tile: Coordinate) -> None:
        """Start bringing a tile into L2."""
        cute.prefetch(self._atom, self._tiles[None, *tile])

    def store(self, slot: Int32 | int, tile: Coordinate) -> None:
        cute.copy(self._atom, self._slots[None, slot], self._tiles[None, *tile])
        cute.arch.cp_async_bulk_commit_group()


def load_operation(audience: int = 1) -> CopyOp:
    """`audience` CTAs get the tile."""
    if audience > 1:
        return cpasync.CopyBulkTensorTileG2SMulticastOp()
    return cpasync.CopyBulkTensorTileG2SOp()
