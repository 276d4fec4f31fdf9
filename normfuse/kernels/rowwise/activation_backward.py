"""This is the backward of an activation, or of a gated pair, in one pass.

grad_first = grad * second * slope(first)
grad_second = grad * value(first)
"""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from normfuse.kernels.common.activation import with_derivative
from normfuse.kernels.common.fragment import DTYPES, widen
from normfuse.kernels.rowwise.base import SHARED_MEMORY_PERCENT, Access
from normfuse.kernels.rowwise.spec import ActivationBackwardSpec
from normfuse.kernels.rowwise.tensors import ActivationBackwardTensors

_THREADS = 256
_ACCESSES = 2


def fake_arguments(spec: ActivationBackwardSpec) -> tuple[object, ...]:
    shape = cute.sym_int32(), spec.width

    def fake(dtype: str) -> cute.Tensor:
        stride = cute.sym_int64(divisibility=spec.vector), 1
        return make_fake_tensor(DTYPES[dtype], shape, stride, assumed_align=2 * spec.vector)

    grad, *others = (dtype and fake(dtype) for dtype in spec.dtypes)
    return grad, (grad, *others), make_fake_stream(use_tvm_ffi_env_stream=True)


class ActivationBackward:
    def __init__(self, spec: ActivationBackwardSpec) -> None:
        self.spec = spec

    @cute.jit(preprocess=False)
    def __call__(
        self, on_device: cute.Tensor, tensors: Sequence[cute.Tensor | None], stream: CUstream
    ) -> None:
        vectors = Int64(on_device.shape[0]) * (self.spec.width // self.spec.vector)
        self.normfuse_activation_backward(tensors, vectors).launch(
            grid=(Int32((vectors - 1) // (_THREADS * _ACCESSES) + 1), 1, 1),
            block=(_THREADS, 1, 1),
            min_blocks_per_mp=3,
            preferred_smem_carveout=SHARED_MEMORY_PERCENT,
            stream=stream,
        )

    @cute.kernel(preprocess=False)
    def normfuse_activation_backward(
        self, given: Sequence[cute.Tensor | None], vectors: Int64
    ) -> None:
        spec, tensors = self.spec, ActivationBackwardTensors[cute.Tensor](*given)
        start = Int64(cute.arch.block_idx()[0]) * (_THREADS * _ACCESSES) + cute.arch.thread_idx()[0]
        across, results = spec.width // spec.vector, []
        for offset in range(0, _THREADS * _ACCESSES, _THREADS):
            # Threads past the end repeat the last vector, and store the same bits.
            index = cutlass.Uint64(cutlass.min(start + offset, vectors - 1))
            row = Int32(index // across)
            access = Access(spec.vector, Int32(index % across) * spec.vector, inside=True)
            grad, first, second = (
                None
                if matrix is None
                else widen(access.load(matrix[row, None]).reshape((spec.vector, 1, 1)))
                for matrix in (tensors.grad, tensors.first, tensors.second)
            )
            value, slope = with_derivative(spec.activation, first)
            scaled = grad if second is None else grad * second
            results.append((access, tensors.grad_first[row, None], scaled * slope))
            if tensors.grad_second is not None:
                results.append((access, tensors.grad_second[row, None], grad * value))
        # No load can be moved above a store.
        for access, target, result in results:
            access.store(target, result.reshape((spec.vector,)))
