"""Softmax's backward needs `grad_out · attended` for each head of each row, before the sweep."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from normfuse.kernels.common.control import Variable, only_if
from normfuse.kernels.common.fragment import widen
from normfuse.kernels.common.reduce import butterfly
from normfuse.kernels.sm90.attention.scheduler.plan import ceil_div

THREADS = 256
_LANES = _VECTOR = 8


def block_count(grad_out: cute.Tensor) -> Int32:
    batch, length, heads, _ = grad_out.shape
    return Int32(ceil_div(Int64(batch) * length * heads, THREADS // _LANES))


def fill_mean_grads(target: cute.Tensor, grad_out: cute.Tensor, attended: cute.Tensor) -> None:
    (batch, length, heads, size), thread = grad_out.shape, cute.arch.thread_idx()[0]
    index = Int64(cute.arch.block_idx()[0]) * (THREADS // _LANES) + thread // _LANES
    count, member = Int64(batch) * length * heads, thread % _LANES
    rows, head = cutlass.min(index, count - 1) // heads, Int32(index % heads)
    sample, row = Int32(rows // length), Int32(rows % length)

    def read(tensor: cute.Tensor, column: Int32) -> cute.TensorSSA:
        start = (tensor[sample, row, head, None].iterator + column).align(2 * _VECTOR)
        return widen(cute.make_tensor(start, (_VECTOR, 1, 1)).load())

    total = Variable(Float32(0))
    for left in range(0, size, _LANES * _VECTOR):
        column = left + member * _VECTOR
        with only_if(column < size):
            terms = read(grad_out, column) * read(attended, column)
            total.value += terms.reduce(cute.ReductionOp.ADD, Float32(0), 0)
    (dot,) = butterfly([total.value], _LANES)
    with only_if((index < count) & (member == 0)):
        target[0, sample, head, row] = dot
