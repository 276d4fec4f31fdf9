"""A K loop calls a fusion's scan of `x` through these, which blame it for its mistakes."""

from normfuse.kernels.common.blame import as_shape, blaming
from normfuse.kernels.common.fragment import Fragment, columns_below
from normfuse.protocol.fusion import Fusion, InputScan, Piece, Preview

PIECE_WIDTH = 16


def inside_piece(piece: int, columns: int) -> Fragment | None:
    """Returns `Piece.inside`, in a step of which so many `columns` lie within K."""
    left = columns - piece * PIECE_WIDTH
    return None if left >= PIECE_WIDTH else columns_below(left, PIECE_WIDTH)


def start_scan(fusion: Fusion, leading: Preview) -> InputScan:
    with blaming(fusion, "start_scan"):
        scan = fusion.start_scan(leading)
        if not hasattr(scan, "visit"):
            raise TypeError(f"it returned {scan!r}; it must return an object with a visit method")
        return scan


def visit(scan: InputScan, piece: Piece) -> Fragment:
    with blaming(scan, "visit"):
        return as_shape(scan.visit(piece), piece.values.shape, "the GEMM").to(piece.values.dtype)
