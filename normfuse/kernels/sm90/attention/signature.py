"""Stand-ins for an attention kernel's arguments, against which every call is checked."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from normfuse.kernels.fragment import DTYPES
from normfuse.kernels.sm90.attention.spec import PLAN_COLUMNS, AttentionSpec


def fake_arguments(spec: AttentionSpec) -> tuple[Any, ...]:
    """Every tensor is `[B, L, H, D]`. A jagged one is a batch of one."""

    def heads(batch: Any, length: Any, count: int) -> cute.Tensor:
        strides = (*(cute.sym_int64(divisibility=8) for _ in range(3)), 1)
        shape = batch, length, count, spec.head_size
        return make_fake_tensor(DTYPES[spec.dtype], shape, strides, assumed_align=16)

    def vector(dtype: Any, length: Any) -> cute.Tensor:
        return make_fake_tensor(dtype, (length,), (cute.sym_int64(),))

    queries, keys = ((cute.sym_int32(), cute.sym_int32()) for _ in range(2))
    q, out = (heads(*queries, spec.heads) for _ in range(2))
    k, v = (heads(*keys, spec.kv_heads) for _ in range(2))
    integers = {"int32": Int32, "int64": Int64}
    offsets = tuple(d and vector(integers[d], cute.sym_int32()) for d in spec.offset_dtypes)
    width = spec.heads * spec.head_size
    parameters = tuple(d and vector(DTYPES[d], width) for d in spec.norm_dtypes or (None,) * 3)
    plan = make_fake_tensor(
        Int64, (cute.sym_int32(), PLAN_COLUMNS), (PLAN_COLUMNS, 1), assumed_align=16
    )
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    tensors = q, k, v, out, plan, *offsets, *parameters
    return tensors, Float32(0), Float32(0), Int32(0), Int32(0), stream
