"""These are the arguments of `gemm`: their checks, and their flat form in the registered op."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from normfuse.compat.torch_private import constant
from normfuse.extend import intake, registry
from normfuse.ops.dispatch.records import Symbolic
from normfuse.ops.dispatch.sharding import is_dtensor
from normfuse.ops.steps import checks
from normfuse.ops.steps.fp8_operands import gemm_inputs, with_operands
from normfuse.ops.steps.projection import is_pair
from normfuse.ops.steps.schema_types import PackedConfig, pack_config
from normfuse.planning.problem import Problem
from normfuse.protocol.config import GemmConfig
from normfuse.protocol.declarations import Argument, arguments_of
from normfuse.protocol.fusion import Fusion
from normfuse.protocol.kinds import (
    KINDS,
    ColumnSumsKind,
    DepthVectorKind,
    Extents,
    Float32Kind,
    InputKind,
    InputTileKind,
    Int32Kind,
    Kind,
    OutputKind,
    OutputTileKind,
    ScalarKind,
    TensorKind,
)
from normfuse.reference.norms import statistics_dtype
from normfuse.reference.saturation import FP8_DTYPES

_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64, *checks.BYTE_DTYPES
_ABSENT = -1

Value: TypeAlias = Tensor | torch.dtype | float | int | None
"""An output's value is its dtype."""


class GivenOperand(NamedTuple):
    name: str
    kind: type[Kind]
    value: Value

    def by_rows(self) -> Value:
        """Returns the value with any leading dimensions merged."""
        if isinstance(self.value, Tensor) and issubclass(self.kind, TensorKind):
            return self.kind.by_rows(self.value)
        return self.value


class GivenSegment(NamedTuple):
    """It is one weight, or one pair, with a value for each of the fusion's arguments."""

    weights: Sequence[Tensor]
    extents: Extents
    operands: list[GivenOperand]

    def outputs(self) -> Iterator[tuple[str, type[OutputKind], torch.dtype | None]]:
        """Yields each declared output, with its dtype if it is wanted."""
        for name, kind, value in self.operands:
            if issubclass(kind, OutputKind):
                yield name, kind, value if isinstance(value, torch.dtype) else None


class GemmArguments(NamedTuple):
    """A schema is fixed, so a fusion's values travel in one list for each of their types."""

    x: Tensor
    weights: list[Tensor]
    tensors: list[Tensor]
    floats: list[float]
    integers: list[Symbolic]
    fusion: str
    """This is the fusion's key."""
    slots: list[int]
    """For each segment and argument, it says where the value is in the list for its type."""
    config: PackedConfig
    fast_accum: bool = False

    def segments(self) -> list[GivenSegment]:
        declared, slots = declarations(self.fusion), iter(self.slots)
        parts, segments = 1 + declared.paired, []
        *leading, k = self.x.shape
        for first in range(0, len(self.weights), parts):
            operands = []
            for name, kind_name, _, _ in declared.arguments:
                kind, slot = KINDS[kind_name], next(slots)
                value = None if slot == _ABSENT else self._values_of(kind)[slot]
                operands.append(GivenOperand(name, kind, value))
            extents = Extents(tuple(leading), k, self.weights[first].shape[0])
            segments.append(GivenSegment(self.weights[first : first + parts], extents, operands))
        return segments

    def _values_of(self, kind: type[Kind]) -> Sequence[Value]:
        if issubclass(kind, OutputKind):
            return _DTYPES
        if issubclass(kind, ScalarKind):
            return self.floats if kind is Float32Kind else self.integers
        return self.tensors

    def problem(self) -> Problem:
        fusion, segments = registry.fusion_of(self.fusion), self.segments()
        first, *_ = segments

        def item_bytes(kind: type[Kind]) -> int:
            values = [operand.value for operand in first.operands if operand.kind is kind]
            return sum(v.itemsize for v in values if isinstance(v, (Tensor, torch.dtype)))

        values = [operand.value for segment in segments for operand in segment.operands]
        dtypes = [value.dtype if isinstance(value, Tensor) else value for value in values]
        problem = Problem(
            rows=math.prod(first.extents.leading),
            k=first.extents.k,
            widths=tuple(segment.extents.width for segment in segments),
            reduces_rows=bool(fusion.exchanged_values or item_bytes(ColumnSumsKind)),
            scan="rms" if fusion.scans_input else None,
            input_bytes=item_bytes(InputTileKind),
            output_bytes=item_bytes(OutputTileKind),
            activated=True,
            paired=bool(fusion.paired),
            fusion=type(fusion).__name__,
            column_multiple=math.lcm(fusion.column_group, fusion.chunk_width or 1),
            converts_fp8=any(dtype in FP8_DTYPES for dtype in dtypes),
        )
        return with_operands(problem, self.x, self.weights, self.fast_accum)


class Declarations(NamedTuple):
    paired: bool
    exchanges: bool
    scans: bool
    arguments: tuple[tuple[str, str, bool, object], ...]
    """Each has its name, its kind's name, whether it is optional, and its default."""


def declarations(key: str) -> Declarations:
    return Declarations(*_plain_declarations(key))


@constant
def _plain_declarations(key: str) -> tuple[bool, bool, bool, Any]:
    """Dynamo takes only plain tuples of literals for a constant."""
    fusion = registry.fusion_of(key)
    defaults = fusion.Arguments._field_defaults
    arguments = tuple(
        (name, kind.name, is_optional, defaults.get(name))
        for name, kind, is_optional in arguments_of(type(fusion))
    )
    return bool(fusion.paired), bool(fusion.exchanged_values), bool(fusion.scans_input), arguments


def check_gemm(
    x: Tensor,
    weight: object,
    fusion: object,
    given: Mapping[str, object],
    config: GemmConfig | None,
    fast_accum: bool,
) -> GemmArguments:
    packed_config = pack_config(config)
    if not isinstance(fusion, Fusion):
        raise TypeError(
            f"fusion is {fusion!r}; it must be an instance of normfuse.fusion.Fusion, or a function"
        )
    refuse_dtensor(x)
    key, inputs, owner = intake.key_of(fusion), gemm_inputs(x, fast_accum), type(fusion).__name__
    declared = declarations(key)
    weights = checked_weights(inputs, weight, x.shape[-1])
    if declared.paired and not is_pair(weights):
        shapes = [list(each.shape) for each in weights]
        raise ValueError(f"weight has shapes {shapes}; {owner} needs a pair of one shape")
    widths = [each.shape[0] for each in weights[:: 1 + declared.paired]]
    names = [name for name, _, _, _ in declared.arguments]
    for name in given:
        if name not in names:
            raise TypeError(f"{name} is not in {owner}.Arguments; allowed: {', '.join(names)}")
    if declared.exchanges and len(widths) > 1:
        raise ValueError(f"weight has {len(widths)} tensors; {owner} reduces rows, so it takes one")

    arguments = GemmArguments(
        x=inputs.cast(x),
        weights=[inputs.cast(each) for each in weights],
        tensors=[],
        floats=[],
        integers=[],
        fusion=key,
        slots=[],
        config=packed_config,
        fast_accum=fast_accum,
    )
    for index, width in enumerate(widths):
        extents = Extents(tuple(x.shape[:-1]), x.shape[-1], width)
        for name, kind_name, is_optional, default in declared.arguments:
            argument = Argument(name, KINDS[kind_name], is_optional)
            value = _value_for_weight(argument, given.get(name, default), index, len(widths))
            if value is not None and argument.kind is DepthVectorKind and not declared.scans:
                raise TypeError(f"{name} is a DepthVector, which needs scans_input to be True")
            slot = _place(arguments, inputs, argument, value, extents)
            if slot != _ABSENT and argument.kind.needs_single_weight and len(widths) > 1:
                raise ValueError(f"{name} is a {kind_name}, which needs a single weight or pair")
            arguments.slots.append(slot)
    return arguments


def refuse_dtensor(x: Tensor) -> None:
    if is_dtensor(x):
        raise TypeError("x is a DTensor; gemm has no sharding rule, so it takes local tensors")


def checked_weights(inputs: checks.Inputs, weight: object, k: int) -> list[Tensor]:
    if isinstance(weight, (tuple, list)):
        weights = [inputs.weight(f"weight[{i}]", each, k) for i, each in enumerate(weight)]
    else:
        weights = [inputs.weight("weight", weight, k)]
    if not weights:
        raise ValueError("weight is empty; it must hold at least one tensor")
    return weights


def _value_for_weight(argument: Argument, value: object, index: int, count: int) -> object:
    if not isinstance(value, (tuple, list)):
        return value
    if not argument.kind.may_differ_by_weight or len(value) != count:
        allowed = ", ".join([name for name, kind in KINDS.items() if kind.may_differ_by_weight])
        raise ValueError(
            f"{argument.name} is a tuple of {len(value)}; only {allowed} may be one, with an entry"
            f" for each weight, {count}"
        )
    return value[index]


def _place(
    arguments: GemmArguments,
    inputs: checks.Inputs,
    argument: Argument,
    value: object,
    extents: Extents,
) -> int:
    """Checks one value, adds it to the list for its type, and returns its slot."""
    name, kind, is_optional = argument
    if issubclass(kind, OutputKind):
        return _output_slot(inputs, argument, kind.is_tile, value)
    if value is None:
        if not is_optional:
            raise TypeError(f"{name} is missing; the fusion needs this {kind.name}")
        return _ABSENT
    if issubclass(kind, InputKind):
        arguments.tensors.append(kind.checked(name, value, extents, inputs))
        return len(arguments.tensors) - 1
    if issubclass(kind, Float32Kind):
        arguments.floats.append(kind.checked(name, value))
        return len(arguments.floats) - 1
    arguments.integers.append(Int32Kind.checked(name, value))
    return len(arguments.integers) - 1


def _output_slot(inputs: checks.Inputs, argument: Argument, is_tile: bool, value: object) -> int:
    if argument.is_optional and (value is None or value is False):
        return _ABSENT
    if value is None or value is True:
        return _DTYPES.index(inputs.dtype if is_tile else statistics_dtype(inputs.dtype))
    widest = statistics_dtype(inputs.dtype).itemsize
    dtypes = [dtype for dtype in _DTYPES if is_tile and dtype.itemsize <= widest]
    if not isinstance(value, torch.dtype) or value not in dtypes:
        found = "a Tensor" if isinstance(value, Tensor) else repr(value)
        allowed = ", ".join(map(str, (True, *[False] * argument.is_optional, *dtypes)))
        raise TypeError(
            f"{argument.name} is {found}; gemm allocates outputs, so allowed: {allowed}"
        )
    return _DTYPES.index(value)
