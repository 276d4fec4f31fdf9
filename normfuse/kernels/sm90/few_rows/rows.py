"""This is a CTA's part of `x`, which stays in shared memory and is normalised there."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers
from normfuse.kernels.common.control import Variable, only_if, runtime_range
from normfuse.kernels.common.fragment import DTYPES, Fragment, widen
from normfuse.kernels.common.norm import inverse_root, merge_moments
from normfuse.kernels.common.reduce import butterfly
from normfuse.kernels.gemm.layouts import tile_layout, tile_slots
from normfuse.kernels.sm90.few_rows.assignment import Assignment
from normfuse.kernels.sm90.few_rows.places import VECTOR, vector_place
from normfuse.kernels.sm90.few_rows.spec import WORKER_WARPS, FewRowsSpec
from normfuse.kernels.sm90.tma import Descriptor, TileCopy
from normfuse.protocol.config import TILE_K

_WORKERS = 32 * WORKER_WARPS


class NormArguments(NamedTuple):
    eps: Float32
    weight: cute.Tensor | Descriptor | None
    bias: cute.Tensor | Descriptor | None
    rstd: cute.Tensor | None
    mean: cute.Tensor | None


class _Moments(NamedTuple):
    mean: Float32
    """RMSNorm takes it to be zero."""
    squares: Float32
    """It is the sum of the squared distances from the mean."""


class Rows:
    def __init__(self, spec: FewRowsSpec, smem: SmemAllocator, assignment: Assignment) -> None:
        self._spec, self._assignment = spec, assignment
        steps, height, dtype = spec.division.steps, spec.config.tile_m, DTYPES[spec.dtype]
        tile_bytes = 2 * height * TILE_K
        memory = smem.allocate(steps * tile_bytes, byte_alignment=1024)
        layout = tile_layout(dtype, (height, TILE_K))
        self.tiles = tile_slots(memory, dtype, layout, steps, tile_bytes)
        self._vectors = _as_vectors(cute.recast_ptr(memory, dtype=dtype), steps * height * TILE_K)

    def allocate_small_parts(self, smem: SmemAllocator) -> None:
        """They lie apart from the tiles, so that no padding is lost to their alignment."""
        spec, norm = self._spec, self._spec.norm
        layout = cute.make_layout((1, TILE_K, spec.division.steps), stride=(TILE_K, 1, TILE_K))
        self._weight, self._bias = (
            None if dtype is None else smem.allocate_tensor(DTYPES[dtype], layout, 128)
            for dtype in ((norm.weight, norm.bias) if norm else (None, None))
        )
        if norm:
            layout = cute.make_layout((2, spec.config.tile_m, spec.config.cluster_k))
            self._moments = smem.allocate_tensor(Float32, layout, byte_alignment=16)
            self._exchanged = Barriers(smem, "row statistics", 1, spec.watchdog)
            self._exchanged.initialize(lambda _: 1)
        self._loaded = Barriers(smem, "rows", 1, spec.watchdog)
        self._loaded.initialize(lambda _: 1)

    def prepare(self, x: Descriptor, arguments: NormArguments) -> None:
        """Every worker warp calls it. WGMMA may read the tiles afterwards."""
        self._load(x, arguments)
        if self._spec.norm is None:
            return
        thread, across = cute.arch.thread_idx()[0], self._spec.division.threads_per_row
        tops = range(0, self._spec.config.tile_m, _WORKERS // across)
        self._rows = [thread // across + top for top in tops]

        moments = self._exchange(self._own_moments(is_centred=self._spec.norm.kind == "layer"))
        k = self._spec.division.k
        rstds = [inverse_root(each.squares * (1 / k), arguments.eps) for each in moments]
        means = [each.mean for each in moments]
        self._normalize(means, rstds)
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=1, number_of_threads=_WORKERS)
        for target, values in ((arguments.rstd, rstds), (arguments.mean, means)):
            if target is not None:
                self._store_statistic(target, values)

    def _load(self, x: Descriptor, arguments: NormArguments) -> None:
        assignment, warp = self._assignment, cute.arch.warp_idx()
        sources = [(x, self.tiles, assignment.row_block)]
        for vector, slices in ((arguments.weight, self._weight), (arguments.bias, self._bias)):
            if vector is not None:
                sources.append((vector, slices, 0))
        with only_if(warp == 0):
            bits = sum(cute.size(slots) * slots.element_type.width for _, slots, _ in sources)
            self._loaded.expect(0, bits // 8)
        copies = [(TileCopy(descriptor, slots), row) for descriptor, slots, row in sources]
        for k in runtime_range(warp, self._spec.division.steps, WORKER_WARPS):
            for copy, row in copies:
                copy.load((row, assignment.first_step + k), k, self._loaded[0])
        self._loaded.wait(0, 0)

    @property
    def _member(self) -> Int32:
        """It is made anew for each use: the DSL fails on a value that has been a loop's bound."""
        return cute.arch.thread_idx()[0] % self._spec.division.threads_per_row

    @property
    def _columns(self) -> Int32:
        division = self._spec.division
        return cutlass.min(division.k - self._assignment.first_step * TILE_K, max(division.columns))

    def _own_vectors(self) -> Iterator[Int32]:
        """Those past the end of K are left out, and stay zero."""
        across = self._spec.division.threads_per_row
        return runtime_range(self._member, self._columns // VECTOR, across)

    def _place(self, row: Int32, vector: Int32) -> cute.Tensor:
        return self._vectors[None, vector_place(row, vector, self._spec.config.tile_m)]

    def _sums(self, term: Callable[[Fragment, int], Fragment]) -> list[Float32]:
        """Adds up a function of the values, and of the row's number, over the CTA's columns."""
        chains = [Variable(cute.full((VECTOR, 1, 1), 0, Float32)) for _ in self._rows]
        for vector in self._own_vectors():
            for index, row in enumerate(self._rows):
                chains[index].value += term(_read(self._place(row, vector)), index)
        totals = [chain.value.reduce(cute.ReductionOp.ADD, Float32(0), 0) for chain in chains]
        return butterfly(totals, self._spec.division.threads_per_row)

    def _own_moments(self, is_centred: bool) -> list[_Moments]:
        means = [Float32(0) for _ in self._rows]
        if is_centred:  # A true division gives a constant row exactly its own value.
            means = [total / Float32(self._columns) for total in self._sums(lambda x, _: x)]

        def square(x: Fragment, index: int) -> Fragment:
            offsets = x - means[index] if is_centred else x
            return offsets * offsets

        return list(map(_Moments, means, self._sums(square)))

    def _exchange(self, own: Sequence[_Moments]) -> list[_Moments]:
        """Returns the moments of whole rows. Every CTA merges the same parts in the same order."""
        with only_if(cute.arch.warp_idx() == 0):
            self._exchanged.expect(0, 4 * cute.size(self._moments))
        with only_if(self._member < self._spec.config.cluster_k):
            for row, moments in zip(self._rows, own, strict=True):
                slot = self._moments[None, row, self._assignment.rank].iterator
                words = tuple(word.bitcast(Int32) for word in moments)
                cute.arch.store_async_dsmem(slot, words, self._exchanged[0], self._member)
        self._exchanged.wait(0, 0)

        def parts(row: Int32) -> Iterator[tuple[int, list[Float32]]]:
            for rank, count in enumerate(self._spec.division.columns):
                message = self._moments[None, row, rank].load()
                yield count, [message[0], message[1]]

        return [_Moments(*merge_moments(parts(row))) for row in self._rows]

    def _normalize(self, means: Sequence[Float32], rstds: Sequence[Float32]) -> None:
        for vector in self._own_vectors():
            weight, bias = (
                None
                if slices is None
                else _read(_as_vectors(slices.iterator, cute.size(slices))[None, vector])
                for slices in (self._weight, self._bias)
            )
            places = [self._place(row, vector) for row in self._rows]
            # All reads come first, as none could be moved above a write.
            for place, x, mean, rstd in zip(
                places, list(map(_read, places)), means, rstds, strict=True
            ):
                h = (x - mean) * rstd
                h = h if weight is None else h * weight
                _write(place, h if bias is None else h + bias)

    def _store_statistic(self, target: cute.Tensor, values: Sequence[Float32]) -> None:
        assignment = self._assignment
        is_writer = (assignment.team == 0) & (assignment.rank == 0) & (self._member == 0)
        for row, value in zip(self._rows, values, strict=True):
            index = assignment.row_block * self._spec.config.tile_m + row
            with only_if(is_writer & (index < assignment.rows)):
                target[index] = value


def _as_vectors(memory: cute.Pointer, elements: int) -> cute.Tensor:
    return cute.make_tensor(memory, cute.make_layout((VECTOR, elements // VECTOR)))


def _read(vector: cute.Tensor) -> Fragment:
    registers = cute.make_rmem_tensor(VECTOR, vector.element_type)
    cute.autovec_copy(vector, registers)
    return widen(registers.load().reshape((VECTOR, 1, 1)))


def _write(vector: cute.Tensor, values: Fragment) -> None:
    registers = cute.make_rmem_tensor(VECTOR, vector.element_type)
    registers.store(values.to(vector.element_type).reshape(registers.shape))
    cute.autovec_copy(registers, vector)
