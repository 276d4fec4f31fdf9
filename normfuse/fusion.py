"""This is all that a kernel author needs in order to write a fusion for `normfuse.gemm`.

The built-in fusions use this module and the CuTe DSL, and nothing else. Importing it loads the DSL.
"""

import sys

_excepthook = sys.excepthook
try:
    from cutlass import Float32, Int32

    from normfuse.kernels.common.activation import activate, ops
    from normfuse.kernels.common.control import Variable, only_if, repeat_until
    from normfuse.kernels.common.fragment import (
        Fragment,
        first_in_lane,
        pinned,
        row_constant,
        row_values,
        widen,
    )
    from normfuse.kernels.common.norm import (
        input_gradient,
        inverse_root,
        layer_normalize,
        rms_normalize,
    )
    from normfuse.kernels.common.reduce import lane_maxima, lane_sums, quad_maxima, quad_reduce
    from normfuse.protocol.fusion import (
        ColumnSums,
        ColumnVector,
        DepthVector,
        Fusion,
        InputRows,
        InputScan,
        InputTile,
        OutputRows,
        OutputTile,
        Piece,
        Preview,
        RandomBits,
        SampleSums,
        Table,
        Tile,
    )
finally:
    sys.excepthook = _excepthook  # The DSL replaces it.

__all__ = [
    "ColumnSums",
    "ColumnVector",
    "DepthVector",
    "Float32",
    "Fragment",
    "Fusion",
    "InputRows",
    "InputScan",
    "InputTile",
    "Int32",
    "OutputRows",
    "OutputTile",
    "Piece",
    "Preview",
    "RandomBits",
    "SampleSums",
    "Table",
    "Tile",
    "Variable",
    "activate",
    "first_in_lane",
    "input_gradient",
    "inverse_root",
    "lane_maxima",
    "lane_sums",
    "layer_normalize",
    "only_if",
    "ops",
    "pinned",
    "quad_maxima",
    "quad_reduce",
    "repeat_until",
    "rms_normalize",
    "row_constant",
    "row_values",
    "widen",
]
