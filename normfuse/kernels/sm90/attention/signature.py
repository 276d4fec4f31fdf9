"""These are stand-ins for an attention kernel's arguments, against which every call is checked."""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_compact_tensor, make_fake_stream, make_fake_tensor

from normfuse.kernels.common.fragment import DTYPES
from normfuse.kernels.sm90.attention.spec import (
    KEY_TILE,
    PLAN_COLUMNS,
    SOFTMAX_ROW_VALUES,
    AttentionSpec,
    BackwardSpec,
)
from normfuse.kernels.sm90.attention.tensors import BackwardTensors, ForwardTensors, PerParameter


def _compact(dtype: type[cutlass.Numeric], *shape: object) -> cute.Tensor:
    order = tuple(reversed(range(len(shape))))
    return make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=16)


class _Fakes:
    """Every tensor of heads is `[B, L, H, D]`. A jagged one is a batch of one."""

    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        self._queries, self._keys = ((cute.sym_int32(), cute.sym_int32()) for _ in range(2))

    def _heads(self, rows: Sequence[cute.SymInt], count: int) -> cute.Tensor:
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

    def shared(self) -> dict[str, cute.Tensor | None]:
        """Returns those that forward and backward both take."""

        def vector(dtype: str | None, length: object) -> cute.Tensor | None:
            return dtype and make_fake_tensor(DTYPES[dtype], (length,), (cute.sym_int64(),))

        spec, width = self._spec, self._spec.heads * self._spec.head_size
        parameters = spec.norm_dtypes or PerParameter(None, None, None)
        plan_shape = cute.sym_int32(), PLAN_COLUMNS
        return {
            "q": self.like_q(),
            "k": self.like_k(spec.kv_heads),
            "v": self.like_k(spec.kv_heads),
            "plan": make_fake_tensor(Int64, plan_shape, (PLAN_COLUMNS, 1), assumed_align=16),
            "q_offsets": vector(spec.offset_dtypes.q, cute.sym_int32()),
            "k_offsets": vector(spec.offset_dtypes.k, cute.sym_int32()),
            **{name: vector(dtype, width) for name, dtype in parameters._asdict().items()},
            "stats": self.row_values(2) if spec.saves_statistics else None,
        }


def _with_scalars(
    tensors: ForwardTensors[cute.Tensor] | BackwardTensors[cute.Tensor],
) -> tuple[object, ...]:
    scale, eps, batch, teams = Float32(0), Float32(0), Int32(0), Int32(0)
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    return tensors.q, tuple(tensors), scale, eps, batch, teams, stream


def fake_arguments(spec: AttentionSpec) -> tuple[object, ...]:
    fakes = _Fakes(spec)
    return _with_scalars(ForwardTensors(**fakes.shared(), out=fakes.like_q()))


def fake_backward_arguments(backward: BackwardSpec) -> tuple[object, ...]:
    spec, wanted = backward.attention, backward.parameter_gradients
    fakes, width = _Fakes(spec), spec.heads * spec.head_size
    partials_shape = cute.sym_int32(), spec.heads, 2, KEY_TILE, spec.head_size
    has_softmax_rows = spec.is_softmax and backward.sweep != "short"

    def sums_if(is_wanted: bool) -> cute.Tensor | None:
        return _compact(Float32, cute.sym_int32(), width) if is_wanted else None

    tensors = BackwardTensors(
        **fakes.shared(),
        grad_out=fakes.like_q(),
        grad_q=None if backward.by_keys else fakes.like_q(),
        grad_k=fakes.like_k(spec.heads),
        grad_v=fakes.like_k(spec.heads),
        partials=None if backward.by_keys else _compact(Float32, *partials_shape),
        grad_z=fakes.like_q() if backward.sweep == "queries" and spec.norm_dtypes else None,
        softmax_rows=fakes.row_values(SOFTMAX_ROW_VALUES * spec.heads)
        if has_softmax_rows
        else None,
        ln_weight_sums=sums_if(wanted.ln_weight),
        ln_bias_sums=sums_if(wanted.ln_bias),
        rms_weight_sums=sums_if(wanted.rms_weight),
    )
    return _with_scalars(tensors)
