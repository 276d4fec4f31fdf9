"""The arguments of `gemm`: their checks, and their flat form in the registered op."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse import reference, registry
from normfuse.cost import Problem
from normfuse.kernels.declarations import OUTPUTS, SCALARS, Argument, arguments_of
from normfuse.kernels.fusion import Fusion
from normfuse.ops import checks, extensions
from normfuse.ops.layout import as_rows

_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
_FOR_EACH_WEIGHT = "ColumnVector", "Table", *SCALARS
_ABSENT = -1


class Segment(NamedTuple):
    """One weight, or one pair, with a value for each argument. An output's value is its dtype."""

    weights: Sequence[Tensor]
    values: list[Any]

    @property
    def width(self) -> int:
        return self.weights[0].shape[0]


class Call(NamedTuple):
    """In the order of the registered op's schema."""

    x: Tensor
    weights: list[Tensor]
    tensors: list[Tensor]
    floats: list[float]
    integers: list[int]
    key: str
    slots: list[int]
    """For each segment and argument, where its value is in the list for its kind."""

    @property
    def fusion(self) -> Fusion:
        fusion: Fusion = registry.lookup(self.key)
        return fusion

    def segments(self) -> list[Segment]:
        paired, _, declared = declarations(self.key)
        parts, slots = 1 + paired, iter(self.slots)
        pools: dict[str, Sequence[Any]] = {"Float32": self.floats, "Int32": self.integers}
        pools |= {kind: _DTYPES for kind in OUTPUTS}
        segments = []
        for first in range(0, len(self.weights), parts):
            places = [(pools.get(kind, self.tensors), next(slots)) for _, kind, _, _ in declared]
            values = [None if slot == _ABSENT else pool[slot] for pool, slot in places]
            segments.append(Segment(self.weights[first : first + parts], values))
        return segments

    def output_shape(self, kind: str, width: int) -> tuple[int, ...]:
        leading = () if kind == "ColumnSums" else self.x.shape[:-1]
        return (*leading,) if kind == "OutputRows" else (*leading, width)

    def problem(self) -> Problem:
        fusion, segments = self.fusion, self.segments()
        pairs = zip(arguments_of(type(fusion)), segments[0].values, strict=True)
        present = [(argument.kind, value) for argument, value in pairs if value is not None]
        return Problem(
            math.prod(self.x.shape[:-1]),
            self.x.shape[-1],
            tuple(segment.width for segment in segments),
            reduces_rows=bool(fusion.exchanged_values) or "ColumnSums" in dict(present),
            scan="rms" if fusion.scans_input else None,
            input_bytes=sum(value.itemsize for kind, value in present if kind == "InputTile"),
            output_bytes=sum(value.itemsize for kind, value in present if kind == "OutputTile"),
            activated=True,
            paired=bool(fusion.paired),
            fusion=type(fusion).__name__,
            column_multiple=math.lcm(fusion.column_group, fusion.chunk_width or 1),
        )


def by_rows(kind: str, value: Any) -> Any:
    """An input with its leading dimensions merged, as kernels and references take it."""
    if value is None or kind not in ("InputTile", "InputRows", "Table"):
        return value
    return value.reshape(-1) if kind == "InputRows" else as_rows(value)


@extensions.constant
def declarations(key: str) -> tuple[bool, bool, tuple[tuple[str, str, bool, Any], ...]]:
    """Whether it is paired, whether it exchanges, and each `Argument` with its default."""
    fusion: Fusion = registry.lookup(key)
    defaults = fusion.Arguments._field_defaults
    arguments = tuple((*a, defaults.get(a.name)) for a in arguments_of(type(fusion)))
    return bool(fusion.paired), bool(fusion.exchanged_values), arguments


@extensions.constant
def _scans(key: str) -> bool:
    return bool(registry.lookup(key).scans_input)


def check_call(x: Any, weight: Any, fusion: Any, given: Mapping[str, Any]) -> Call:
    if not isinstance(fusion, Fusion):
        raise TypeError(f"fusion is {fusion!r}; it must be an instance of normfuse.fusion.Fusion")
    if checks.is_dtensor(x):
        raise TypeError("x is a DTensor; gemm has no sharding rule, so it takes local tensors")
    key, inputs, owner = extensions.key_of(fusion), checks.Inputs(x), type(fusion).__name__
    paired, exchanges, declared = declarations(key)
    weights = _checked_weights(inputs, weight, x.shape[-1], paired, owner)
    widths = [each.shape[0] for each in weights[:: 1 + paired]]
    names = [name for name, *_ in declared]
    for name in given:
        if name not in names:
            raise TypeError(f"{name} is not in {owner}.Arguments; allowed: {', '.join(names)}")
    if exchanges and len(widths) > 1:
        raise ValueError(f"weight has {len(widths)} tensors; {owner} reduces rows, so it takes one")

    call = Call(inputs.cast(x), [inputs.cast(each) for each in weights], [], [], [], key, [])
    for index, width in enumerate(widths):
        for name, kind, is_optional, default in declared:
            value = given.get(name, default)
            if isinstance(value, (tuple, list)):
                if kind not in _FOR_EACH_WEIGHT or len(value) != len(widths):
                    raise ValueError(
                        f"{name} is a tuple of {len(value)}; only {', '.join(_FOR_EACH_WEIGHT)} may"
                        f" be one, with an entry for each weight, {len(widths)}"
                    )
                value = value[index]
            slot = _place(call, inputs, Argument(name, kind, is_optional), value, width)
            if slot != _ABSENT and kind in ("InputTile", "ColumnSums") and len(widths) > 1:
                raise ValueError(f"{name} is a {kind}, which needs a single weight or pair")
            call.slots.append(slot)
    return call


def _checked_weights(
    inputs: checks.Inputs, weight: Any, depth: int, paired: bool, owner: str
) -> list[Tensor]:
    is_tuple = isinstance(weight, (tuple, list))
    weights = list(weight) if is_tuple else [weight]
    if not weights:
        raise ValueError("weight is empty; it must hold at least one tensor")
    for index, each in enumerate(weights):
        inputs.weight(f"weight[{index}]" if is_tuple else "weight", each, depth)
    if paired and (len(weights) != 2 or weights[0].shape != weights[1].shape):
        shapes = [list(each.shape) for each in weights]
        raise ValueError(f"weight has shapes {shapes}; {owner} needs a pair of one shape")
    return weights


def _place(call: Call, inputs: checks.Inputs, argument: Argument, value: Any, width: int) -> int:
    """Check one value, add it to the call, and return its slot."""
    name, kind, is_optional = argument
    if kind in OUTPUTS:
        return _output_slot(inputs, argument, value)
    if value is None:
        if not is_optional:
            raise TypeError(f"{name} is missing; the fusion needs this {kind}")
        return _ABSENT
    pool: list[Any] = call.tensors
    if kind in SCALARS:
        allowed = (int, float) if kind == "Float32" else (int, torch.SymInt)
        if isinstance(value, bool) or not isinstance(value, allowed):
            wanted = "a float" if kind == "Float32" else "an int"
            raise TypeError(f"{name} is a {type(value).__name__}; it must be {wanted}")
        if kind == "Int32" and not -(2**31) <= value < 2**31:
            raise ValueError(f"{name} is {value}; it must fit 32 bits")
        pool, value = (call.floats, float(value)) if kind == "Float32" else (call.integers, value)
    else:
        value = _checked_tensor(call, inputs, argument, value, width)
    pool.append(value)
    return len(pool) - 1


def _output_slot(inputs: checks.Inputs, argument: Argument, value: Any) -> int:
    name, kind, is_optional = argument
    if is_optional and (value is None or value is False):
        return _ABSENT
    is_tile = kind == "OutputTile"
    if value is None or value is True:
        return _DTYPES.index(inputs.dtype if is_tile else reference.statistics_dtype(inputs.dtype))
    dtypes = _DTYPES[: 3 + (inputs.dtype == torch.float64)] if is_tile else ()
    if not isinstance(value, torch.dtype) or value not in dtypes:
        found = "a Tensor" if isinstance(value, Tensor) else repr(value)
        allowed = ", ".join(map(str, (True, *[False] * is_optional, *dtypes)))
        raise TypeError(f"{name} is {found}; gemm allocates outputs, so allowed: {allowed}")
    return _DTYPES.index(value)


def _checked_tensor(
    call: Call, inputs: checks.Inputs, argument: Argument, tensor: Any, width: int
) -> Any:
    (name, kind, _), (*leading, depth) = argument, call.x.shape
    if kind == "Table":
        inputs.check(name, tensor, may_be_fp32=True)
        is_needed = call.x.numel() > 0
        if tensor.dim() not in (1, 2) or (is_needed and not tensor.numel()):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; it must be a matrix or a row, not empty"
            )
    elif kind == "DepthVector":
        if not _scans(call.key):
            raise TypeError(f"{name} is a DepthVector, which needs scans_input to be True")
        inputs.optional(name, tensor, (depth,), may_be_fp32=False)
        return inputs.cast(tensor)
    elif kind == "InputRows":
        inputs.optional(name, tensor, tuple(leading), may_be_index=True)
    else:
        inputs.optional(name, tensor, (*leading, width) if kind == "InputTile" else (width,))
    return tensor
