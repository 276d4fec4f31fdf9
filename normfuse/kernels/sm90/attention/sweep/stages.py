"""This is the ring through which each step's queries and incoming gradients reach WGMMA."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers
from normfuse.kernels.common.control import Variable, only_if
from normfuse.kernels.common.fragment import DTYPES, Fragment, load_columns
from normfuse.kernels.gemm.spec import CONSUMER_WARPS
from normfuse.kernels.sm90.attention.pipeline.ragged import rows_copy
from normfuse.kernels.sm90.attention.pipeline.row_values import batch_index
from normfuse.kernels.sm90.attention.pipeline.state import PipelineState
from normfuse.kernels.sm90.attention.pipeline.tiles import Matrices
from normfuse.kernels.sm90.attention.spec import SweepSpec
from normfuse.kernels.sm90.attention.sweep.schedule import Step
from normfuse.kernels.sm90.attention.tensors import Scalars, SweepTensors
from normfuse.kernels.sm90.tma import Descriptor


class SoftmaxColumns(NamedTuple):
    """For each query, `grad_scores = p * (grad_p * factor - shift)`."""

    peak: Fragment
    excess: Fragment
    factor: Fragment
    shift: Fragment


class QueryStages:
    def __init__(self, sweep: SweepSpec, smem: SmemAllocator) -> None:
        self._sweep, spec = sweep, sweep.attention
        shape = sweep.step_rows, spec.head_size
        self.q, self.grad_out = (
            Matrices(smem, DTYPES[spec.dtype], shape, sweep.stages) for _ in range(2)
        )

    def allocate_small_parts(self, smem: SmemAllocator) -> None:
        sweep, spec = self._sweep, self._sweep.attention
        if spec.is_softmax:
            layout = cute.make_layout((sweep.step_rows, len(SoftmaxColumns._fields), sweep.stages))
            self._columns = smem.allocate_tensor(Float32, layout, 16)
        self._full = Barriers(smem, "queries full", sweep.stages, spec.watchdog)
        self._empty = Barriers(smem, "queries empty", sweep.stages, spec.watchdog)
        self._full.initialize(lambda _: 1 + 32 * spec.is_softmax)
        self._empty.initialize(lambda _: CONSUMER_WARPS * (32 if spec.is_softmax else 1))

    def new_state(self) -> PipelineState:
        return PipelineState(self._sweep.stages)

    def load(self, state: PipelineState, step: Step, q: Descriptor, grad_out: Descriptor) -> None:
        stage = self._reserve(state)
        self._full.expect(stage, 2 * self.q.bytes_each)
        for source, target in ((q, self.q), (grad_out, self.grad_out)):
            copy = rows_copy(source, target.operand().tiles, step.rows, step.head, step.sequence)
            copy.load((0, 0), stage, self._full[stage])

    def load_softmax(
        self,
        state: PipelineState,
        step: Step,
        given: SweepTensors[cute.Tensor],
        scalars: Scalars[Float32],
    ) -> None:
        """Rows past the sequence's end get zeros, as their queries and gradients do."""
        assert given.lse is not None and given.mean_grads is not None
        places = [(given.lse, 0), (given.lse, 1), (given.mean_grads, 0)]
        batch, lane = batch_index(given.lse, step.sequence), cute.arch.lane_idx()
        tops = range(0, self._sweep.step_rows, 32)
        values = {top: [Variable(Float32(0)) for _ in places] for top in tops}
        for top in tops:
            with only_if(top + lane < step.q_length):
                for value, (tensor, index) in zip(values[top], places, strict=True):
                    value.value = tensor[index, batch, step.head, step.q_start + top + lane]
        stage = self._reserve(state)
        for top in tops:
            peak, excess, mean_grad = (each.value for each in values[top])
            # A weight of 1 is constant, but the terms that say so cancel only to rounding.
            scale = scalars.scale * Float32(Int32(excess != 0.0))
            columns = SoftmaxColumns(peak, excess, scale * scalars.out_scale, scale * mean_grad)
            for index, value in enumerate(columns):
                self._columns[top + lane, index, stage] = value
        self._full.arrive_by_lane(stage)

    def _reserve(self, state: PipelineState) -> Int32:
        stage = state.slot()
        self._empty.wait(stage, state.phase() ^ 1)
        state.advance()
        return stage

    def wait(self, state: PipelineState) -> Int32:
        self._full.wait(state.slot(), state.phase())
        return state.slot()

    def softmax_columns(self, stage: Int32, left: int, width: int) -> SoftmaxColumns:
        vectors = (self._columns[None, i, stage] for i in range(len(SoftmaxColumns._fields)))
        return SoftmaxColumns(*(load_columns(vector, left, width) for vector in vectors))

    def free(self, state: PipelineState) -> None:
        if self._sweep.attention.is_softmax:  # Each lane has read the softmax's columns.
            self._empty.arrive_by_lane(state.slot())
        else:
            cute.arch.sync_warp()
            self._empty.arrive(state.slot())
        state.advance()
