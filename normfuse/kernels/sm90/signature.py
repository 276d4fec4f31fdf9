"""Stand-ins for a GEMM's arguments. The compiled kernel checks every call against them."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from normfuse.config import ITEM_BYTES
from normfuse.kernels.declarations import SCALARS
from normfuse.kernels.fragment import DTYPES
from normfuse.kernels.sm90.spec import GemmSpec, Operand


def _matrix(
    dtype: str, shape: tuple[Any, Any], by_tma: bool = True, transposed: bool = False
) -> cute.Tensor:
    alignment = 16 if by_tma else ITEM_BYTES[dtype]
    pitch = cute.sym_int64(divisibility=alignment // ITEM_BYTES[dtype])
    stride = (1, pitch) if transposed else (pitch, 1)
    return make_fake_tensor(DTYPES[dtype], shape, stride, assumed_align=alignment)


def _operand(operand: Operand | None, rows: Any, depth: int, width: int) -> Any:
    if operand is None:
        return None
    if operand.kind in SCALARS:
        return Float32(0) if operand.kind == "Float32" else Int32(0)
    if operand.kind == "Table":
        return _matrix(operand.dtype, (cute.sym_int32(), operand.width))
    if operand.kind == "DepthVector":
        return make_fake_tensor(DTYPES[operand.dtype], (depth,), (1,), assumed_align=16)
    if operand.kind in ("InputRows", "OutputRows"):
        return make_fake_tensor(DTYPES[operand.dtype], (rows,), (1,))
    if operand.kind == "ColumnSums":
        return _matrix(operand.dtype, (cute.sym_int32(), width), by_tma=False)
    if operand.kind == "ColumnVector":
        return make_fake_tensor(DTYPES[operand.dtype], (width,), (cute.sym_int64(),))
    return _matrix(operand.dtype, (rows, width), operand.by_tma)


def fake_arguments(spec: GemmSpec) -> tuple[Any, ...]:
    rows = cute.sym_int32()
    xs = tuple(_matrix(spec.dtype, (rows, k), transposed=spec.x_transposed) for k in spec.depths)
    weights = tuple(
        _matrix(spec.dtype, (segment.width, depth), transposed=spec.weight_transposed)
        for depth in spec.depths
        for segment in spec.segments
        for _ in range(spec.parts)
    )
    arguments = tuple(
        tuple(
            _operand(operand, rows, spec.depths[0], segment.width) for operand in segment.operands
        )
        for segment in spec.segments
    )
    mailboxes = None
    if spec.exchange == "grid":
        mailboxes = make_fake_tensor(Int64, (cute.sym_int32(),), (1,), assumed_align=8)
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    return xs[0], xs, weights, arguments, mailboxes, Int32(0), stream
