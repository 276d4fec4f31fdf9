"""Runs one program on given tensors: in the GEMM, or in plain PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.launch import epilogues
from normfuse.launch.sums import launch_with_sums
from normfuse.ops.dispatch.registration import without_autocast
from normfuse.ops.functions.products import linear
from normfuse.program.ir import INPUTS, OUTPUTS, Program
from normfuse.protocol.config import GemmConfig
from normfuse.reference.programs import evaluate


class Segment(NamedTuple):
    """This is a weight, or a pair, with a value for each of the program's inputs by its node."""

    weights: Sequence[Tensor]
    inputs: Mapping[int, Any]

    @property
    def width(self) -> int:
        return self.weights[0].shape[0]


def empty_outputs(program: Program, x: Tensor, segment: Segment) -> list[Tensor]:
    return [empty_output(program, index, x, segment) for index in program.outputs]


def empty_output(
    program: Program, index: int, x: Tensor, segment: Segment, side_by_side: int = 1
) -> Tensor:
    rows, node = x.shape[0], program.nodes[index]
    shape = (rows,) if node.op == "store_rows" else (rows, segment.width * side_by_side)
    if node.op == "column_sums":
        shape = (segment.width,)
    elif node.op == "sample_sums":
        _, length = node.operands
        shape = rows // segment.inputs[length], segment.width
    return x.new_empty(shape, dtype=getattr(torch, node.dtype or "float32"))


def run_in_kernel(
    program: Program, x: Tensor, segments: Sequence[Segment], config: GemmConfig, fast_accum: bool
) -> list[Tensor]:
    outputs = [empty_outputs(program, x, segment) for segment in segments]
    launch_program(program, [x], segments, outputs, config, fast_accum)
    return [output for own in outputs for output in own]


def launch_program(
    program: Program,
    xs: Sequence[Tensor],
    segments: Sequence[Segment],
    outputs: Sequence[Sequence[Tensor]],
    config: GemmConfig,
    fast_accum: bool,
) -> None:
    """Fills each segment's outputs. With several `xs` the product is a sum, of one for each."""
    arguments, operands = [], program.find(*INPUTS, *OUTPUTS)
    for segment, own in zip(segments, outputs, strict=True):
        values = {**segment.inputs, **dict(zip(program.outputs, own, strict=True))}
        arguments.append([values[index] for index in operands])
    weights = [weight for segment in segments for weight in segment.weights]
    launch_with_sums(
        epilogues.function(program), config, xs, weights, arguments, fast_accum=fast_accum
    )


def run_in_torch(
    program: Program, x: Tensor, segments: Sequence[Segment], fast_accum: bool = False
) -> list[Tensor]:
    outputs = []
    with without_autocast(x.device):
        for segment in segments:
            pairs = zip(program.find("product"), segment.weights, strict=False)
            products = {index: linear(x, weight, fast_accum) for index, weight in pairs}
            shape = x.shape[0], segment.width
            outputs += evaluate(program, {**segment.inputs, **products}, shape, x)
    return outputs
