"""Stand-ins for an attention kernel's arguments, against which every call is checked."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_compact_tensor, make_fake_stream, make_fake_tensor

from normfuse.kernels.fragment import DTYPES
from normfuse.kernels.sm90.attention.spec import (
    KEY_TILE,
    PLAN_COLUMNS,
    SOFTMAX_ROW_VALUES,
    AttentionSpec,
    BackwardSpec,
)


def _compact(dtype: Any, *shape: Any) -> cute.Tensor:
    order = tuple(reversed(range(len(shape))))
    return make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=16)


class _Fakes:
    """Every tensor of heads is `[B, L, H, D]`. A jagged one is a batch of one."""

    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        self._queries, self._keys = ((cute.sym_int32(), cute.sym_int32()) for _ in range(2))

    def _heads(self, rows: Any, count: int) -> cute.Tensor:
        strides = (*(cute.sym_int64(divisibility=8) for _ in range(3)), 1)
        shape = *rows, count, self._spec.head_size
        return make_fake_tensor(DTYPES[self._spec.dtype], shape, strides, assumed_align=16)

    def like_q(self) -> cute.Tensor:
        return self._heads(self._queries, self._spec.heads)

    def like_k(self, heads: int) -> cute.Tensor:
        return self._heads(self._keys, heads)

    def row_values(self, count: int) -> cute.Tensor:
        strides = cute.sym_int64(), cute.sym_int64(), 1
        return make_fake_tensor(Float32, (count, *self._queries), strides)

    def shared(self) -> tuple[Any, ...]:
        """The plan, the offsets, the norms' parameters and the LayerNorm's statistics."""

        def vector(dtype: Any, length: Any) -> cute.Tensor:
            return make_fake_tensor(dtype, (length,), (cute.sym_int64(),))

        spec = self._spec
        plan = make_fake_tensor(
            Int64, (cute.sym_int32(), PLAN_COLUMNS), (PLAN_COLUMNS, 1), assumed_align=16
        )
        offsets = (d and vector(DTYPES[d], cute.sym_int32()) for d in spec.offset_dtypes)
        width = spec.heads * spec.head_size
        parameters = (d and vector(DTYPES[d], width) for d in spec.norm_dtypes or (None,) * 3)
        return plan, *offsets, *parameters, self.row_values(2) if spec.saves_statistics else None


def _with_scalars(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    return tensors[0], tensors, Float32(0), Float32(0), Int32(0), Int32(0), stream


def fake_arguments(spec: AttentionSpec) -> tuple[Any, ...]:
    fakes = _Fakes(spec)
    k, v = (fakes.like_k(spec.kv_heads) for _ in range(2))
    return _with_scalars((fakes.like_q(), k, v, fakes.like_q(), *fakes.shared()))


def fake_backward_arguments(backward: BackwardSpec) -> tuple[Any, ...]:
    """In the order of `backward.Tensors`."""
    spec, leaves_keys = backward.attention, backward.sweep == "queries"
    fakes, width = _Fakes(spec), spec.heads * spec.head_size
    inputs = fakes.like_q(), *(fakes.like_k(spec.kv_heads) for _ in range(2)), fakes.like_q()
    key_shape = spec.heads, 2, KEY_TILE, spec.head_size
    outputs = (
        None if backward.by_keys else fakes.like_q(),
        *(fakes.like_k(spec.heads) for _ in range(2)),
        None if backward.by_keys else _compact(Float32, cute.sym_int32(), *key_shape),
        fakes.like_q() if leaves_keys and spec.norm_dtypes else None,
        fakes.row_values(SOFTMAX_ROW_VALUES * spec.heads)
        if spec.is_softmax and backward.sweep != "short"
        else None,
        *(
            _compact(Float32, cute.sym_int32(), width) if wanted else None
            for wanted in backward.parameter_gradients
        ),
    )
    return _with_scalars((*inputs, *fakes.shared(), *outputs))
