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
    AttentionSpec,
    BackwardSpec,
    SweepSpec,
)
from normfuse.kernels.sm90.attention.tensors import (
    BackwardTensors,
    ForwardTensors,
    Scalars,
    SweepTensors,
)


def _compact(dtype: type[cutlass.Numeric], *shape: object) -> cute.Tensor:
    order = tuple(reversed(range(len(shape))))
    return make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=16)


def _vector(dtype: str | None, length: int | None = None) -> cute.Tensor | None:
    shape = (length or cute.sym_int32(),)
    return dtype and make_fake_tensor(DTYPES[dtype], shape, (cute.sym_int64(),))


def _plan() -> cute.Tensor:
    return _compact(Int64, cute.sym_int32(), PLAN_COLUMNS)


class _Fakes:
    """Every tensor of heads is `[B, L, H, D]`. A jagged one is a batch of one."""

    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        self._queries, self._keys = ((cute.sym_int32(), cute.sym_int32()) for _ in range(2))

    def _heads(self, shape: Sequence[object], dtype: str | None = None) -> cute.Tensor:
        strides = (*(cute.sym_int64(divisibility=8) for _ in range(3)), 1)
        return make_fake_tensor(DTYPES[dtype or self._spec.dtype], shape, strides, assumed_align=16)

    def like_q(self, dtype: str | None = None) -> cute.Tensor:
        return self._heads((*self._queries, self._spec.heads, self._spec.sizes.qk), dtype)

    def like_out(self) -> cute.Tensor:
        return self._heads((*self._queries, self._spec.heads, self._spec.sizes.v))

    def like_k_and_v(self, heads: int) -> list[cute.Tensor]:
        return [self._heads((*self._keys, heads, size)) for size in self._spec.sizes]

    def head_values(self, count: int, is_wanted: bool) -> cute.Tensor | None:
        """Only softmax has any."""
        (batch, length), strides = self._queries, (*(cute.sym_int64() for _ in range(3)), 1)
        fake = make_fake_tensor(Float32, (count, batch, self._spec.heads, length), strides)
        return fake if is_wanted and self._spec.is_softmax else None

    def inputs(self) -> dict[str, cute.Tensor | None]:
        k, v = self.like_k_and_v(self._spec.kv_heads)
        return {"q": self.like_q(), "k": k, "v": v, "plan": _plan()}

    def of_norms(self) -> dict[str, cute.Tensor | None]:
        spec, strides = self._spec, (cute.sym_int64(), cute.sym_int64(), 1)
        stats = make_fake_tensor(Float32, (2, *self._queries), strides)
        dtypes, width = spec.parameter_dtypes._asdict(), spec.heads * spec.sizes.qk
        parameters = {name: _vector(dtype, width) for name, dtype in dtypes.items()}
        return parameters | {"stats": stats if spec.saves_statistics else None}

    def with_the_rest(self, tensors: Sequence[cute.Tensor | None]) -> tuple[object, ...]:
        floats = {name: Float32(0) for name in ("scale", "out_scale", "eps")}
        scalars = tuple(floats.get(name, Int32(0)) for name in Scalars._fields)
        indices = tuple(map(_vector, self._spec.index_dtypes))
        stream = make_fake_stream(use_tvm_ffi_env_stream=True)
        on_device, *_ = tensors
        # Alone, a tuple of nothing but `None` would draw a warning from the DSL.
        return on_device, tuple(tensors), (indices, scalars), stream


def fake_arguments(spec: AttentionSpec) -> tuple[object, ...]:
    fakes = _Fakes(spec)
    tensors = ForwardTensors(
        **fakes.inputs(),
        **fakes.of_norms(),
        out=fakes.like_out(),
        attended=fakes.like_out() if spec.keeps_attended else None,
        lse=fakes.head_values(2, spec.keeps_attended),
    )
    return fakes.with_the_rest(tensors)


def fake_backward_arguments(backward: BackwardSpec) -> tuple[object, ...]:
    spec, wanted, leaves = backward.attention, backward.parameter_gradients, backward.has_stragglers
    fakes, width = _Fakes(spec), spec.heads * spec.head_size
    grad_k, grad_v = fakes.like_k_and_v(spec.heads)

    def sums_if(is_wanted: bool) -> cute.Tensor | None:
        return _compact(Float32, cute.sym_int32(), width) if is_wanted else None

    tensors = BackwardTensors(
        **fakes.inputs(),
        **fakes.of_norms(),
        grad_out=fakes.like_q(),
        grad_q=fakes.like_q(),
        grad_k=grad_k,
        grad_v=grad_v,
        partials=_compact(Float32, cute.sym_int32(), spec.heads, 2, KEY_TILE, spec.head_size),
        u=fakes.like_q() if leaves and spec.block.pre_norm else None,
        grad_z=fakes.like_q() if leaves and spec.block.post_norm else None,
        lse=fakes.head_values(2, leaves),
        mean_grads=fakes.head_values(1, leaves),
        ln_weight_sums=sums_if(wanted.ln_weight),
        ln_bias_sums=sums_if(wanted.ln_bias),
        rms_weight_sums=sums_if(wanted.rms_weight),
    )
    return fakes.with_the_rest(tensors)


def fake_sweep_arguments(sweep: SweepSpec) -> tuple[object, ...]:
    spec, is_whole = sweep.attention, not sweep.serves_stragglers
    fakes, readers = _Fakes(spec), spec.index_dtypes.key_index and "int64"
    grad_k, grad_v = fakes.like_k_and_v(spec.kv_heads)
    tensors = SweepTensors(
        **fakes.inputs(),
        grad_out=fakes.like_out(),
        key_plan=_plan(),
        readers=_vector(readers),
        reader_offsets=_vector(readers),
        attended=fakes.like_out() if is_whole and spec.is_softmax else None,
        lse=fakes.head_values(2, True),
        mean_grads=fakes.head_values(1, True),
        grad_q=fakes.like_q("float32") if is_whole else None,
        turns=_compact(Int32, cute.sym_int32(), spec.heads) if sweep.takes_turns else None,
        grad_k=grad_k,
        grad_v=grad_v,
    )
    return fakes.with_the_rest(tensors)
