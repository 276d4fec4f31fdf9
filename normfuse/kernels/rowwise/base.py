"""The row-wise kernels share their launch, and each thread's part of a row."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from normfuse.kernels.common.control import only_if
from normfuse.kernels.common.fragment import DTYPES
from normfuse.kernels.rowwise.spec import RowwiseSpec
from normfuse.kernels.rowwise.tensors import axes_of

# Enough for a full SM of small blocks. Left out, the DSL asks a driver, which may not be there.
SHARED_MEMORY_PERCENT = 14

Vector: TypeAlias = cute.TensorSSA
"""It holds the `spec.vector` consecutive elements of one access."""


class RowwiseKernel:
    """A subclass writes `run`, which gets the tensors in the record of `spec.dtypes`."""

    takes_any_strides: ClassVar[bool] = False

    def __init__(self, spec: RowwiseSpec) -> None:
        self.spec = spec

    def run(self, tensors: Any, eps: Float32) -> None:
        raise NotImplementedError

    def fake_arguments(self) -> tuple[object, ...]:
        spec = self.spec
        sizes = {axis: cute.sym_int32() for axis in ("rows", "slots", "offsets")}
        sizes["columns"] = spec.width

        def fake(axes: tuple[str, ...], dtype: str) -> cute.Tensor:
            shape = tuple(sizes[axis] for axis in axes)
            if axes[-1] != "columns" or (spec.vector == 1 and self.takes_any_strides):
                return make_fake_tensor(DTYPES[dtype], shape, tuple(cute.sym_int64() for _ in axes))
            alignment = min(spec.vector * DTYPES[dtype].width // 8, 16)
            divisibility = alignment * 8 // DTYPES[dtype].width
            pitches = [cute.sym_int64(divisibility=divisibility) for _ in axes[:-1]]
            return make_fake_tensor(DTYPES[dtype], shape, (*pitches, 1), assumed_align=alignment)

        pairs = zip(axes_of(type(spec.dtypes)), spec.dtypes, strict=True)
        on_device, *others = (dtype and fake(axes, dtype) for axes, dtype in pairs)
        stream = make_fake_stream(use_tvm_ffi_env_stream=True)
        return on_device, (on_device, *others), Float32(0), Int32(0), stream

    @cute.jit(preprocess=False)
    def __call__(
        self, on_device: cute.Tensor, tensors: Any, eps: Float32, clusters: Int32, stream: Any
    ) -> None:
        spread = self.spec.spread
        self.normfuse_rowwise(tensors, eps).launch(
            grid=(clusters * spread.peers, 1, 1),
            block=(spread.block_threads, 1, 1),
            cluster=(spread.peers, 1, 1) if spread.peers > 1 else None,
            min_blocks_per_mp=spread.blocks_per_sm,
            preferred_smem_carveout=100 if self.spec.stages > 1 else SHARED_MEMORY_PERCENT,
            stream=stream,
            use_pdl=self.spec.platform.is_hopper,
        )

    @cute.kernel(preprocess=False)
    def normfuse_rowwise(self, tensors: Any, eps: Float32) -> None:
        if self.spec.platform.is_hopper:
            # The launch overlaps the end of the kernel before it, which may still use the tensors.
            cute.arch.griddepcontrol_wait()
            if self.spec.is_small:  # A GEMM for few rows can fetch its weight meanwhile.
                cute.arch.griddepcontrol_launch_dependents()
        self.run(type(self.spec.dtypes)(*tensors), eps)


class Access:
    """This is one vector's worth of columns, which may lie past the end of the row."""

    def __init__(self, length: int, column: Int32, inside: Boolean | bool) -> None:
        self._length, self.inside = length, inside
        self._column = (
            column if inside is True else Int32(cutlass.select_(inside, column, Int32(0)))
        )

    def view(self, row: cute.Tensor) -> cute.Tensor:
        offset = (
            cute.assume(self._column, self._length) if self._length > 1 else Int64(self._column)
        )
        return cute.make_tensor(row.iterator + offset * row.stride[0], (self._length,))

    def load(self, row: cute.Tensor) -> Vector:
        """Loads in the row's own dtype. Past the end it copies the start: see `masked`."""
        registers = cute.make_rmem_tensor((self._length,), row.element_type)
        cute.autovec_copy(self.view(row), registers)
        return registers.load()

    def masked(self, values: Vector) -> Vector:
        if self.inside is True:
            return values
        return cute.where(cute.full(values.shape, self.inside, Boolean), values, values.dtype(0))

    def store(self, row: cute.Tensor, values: Vector) -> None:
        registers = cute.make_rmem_tensor((self._length,), row.element_type)
        registers.store(values.to(row.element_type))
        with only_if(self.inside):
            cute.autovec_copy(registers, self.view(row))


class RowPart:
    """It gives a thread's row, and its accesses, interleaved with those of the others."""

    def __init__(self, spec: RowwiseSpec) -> None:
        self._spec, spread = spec, spec.spread
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        self.rank = block % spread.peers * spread.row_threads + thread % spread.row_threads
        self.block_top = block // spread.peers * spread.block_rows
        self.row_in_block = thread // spread.row_threads
        self.grid_rows = cute.arch.grid_dim()[0] // spread.peers * spread.block_rows
        self.span = spread.peers * spread.row_threads * spec.vector

    def access(self, left: Int32 | int, batch: int = 1) -> Access:
        """Returns the thread's share of the `span` columns from `left` on, in a loop by `batch`
        spans.
        """
        width, column = self._spec.width, left + self.rank * self._spec.vector
        whole = width % (batch * self.span) == 0 or (
            isinstance(left, int) and left + self.span <= width
        )
        return Access(self._spec.vector, column, whole or column < width)

    def __iter__(self) -> Iterator[Access]:
        return (self.access(left) for left in range(0, self._spec.width, self.span))


def total(vectors: Sequence[Vector]) -> Float32:
    """Returns the sum of all elements."""
    chains = sum(vectors[1:], vectors[0])
    return sum((chains[i] for i in range(1, cute.size(chains.shape))), chains[0])
