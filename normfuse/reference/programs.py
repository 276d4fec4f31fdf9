"""This is what a program means, in plain PyTorch, on whole matrices."""

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from normfuse.program.ir import COMPARISONS, UNUSED, Node, Program
from normfuse.reference.activations import POINTWISE
from normfuse.reference.random_bits import random_bits
from normfuse.reference.saturation import cast, within_range

_RENAMED: dict[str, Callable[..., Tensor]] = {
    "divide": operator.truediv,
    "power": torch.pow,
    "root": torch.sqrt,
    "where": lambda condition, chosen, otherwise: torch.where(condition != 0, chosen, otherwise),
}


def evaluate(
    program: Program, values: Mapping[int, Any], shape: tuple[int, int], like: Tensor
) -> list[Tensor]:
    """`values` has each product and input, by its node. `like` has the device and the precision."""
    (rows, width), dtype = shape, torch.float64 if like.dtype == torch.float64 else torch.float32
    last_use = {each: index for index, node in enumerate(program.nodes) for each in node.operands}
    live: dict[int, Any] = {}

    def read(index: int, node: Node, operands: list[Any]) -> Any:
        given = values.get(index, node.value)
        if node.op in ("scalar", "constant"):
            return like.new_full((1, 1), given, dtype=dtype)
        if node.op in ("integer", "seed"):
            return given
        if node.op == "table":
            return _spread(given.to(dtype), node.name, operands, shape)
        return given.to(dtype).unsqueeze(1) if node.op == "rows" else given.to(dtype)

    for index, node in enumerate(program.nodes):
        operands = [live[each] for each in node.operands]
        if index in values or node.op == "constant":
            live[index] = read(index, node, operands)
        elif node.op == "keep":
            seed, chance = operands
            live[index] = keep_mask(random_bits(seed, rows, width), chance)
        else:
            live[index] = _compute(node, operands, shape)
        for each in node.operands:
            if last_use[each] == index:
                live.pop(each, None)
    return [live[index] for index in program.outputs]


def keep_mask(bits: Tensor, chance: Tensor) -> Tensor:
    return (bits >= (chance.float() * 65536 + 0.5).floor()).to(chance.dtype)


def pointwise(node: Node, *operands: Tensor) -> Tensor:
    x, *_ = operands
    if node.op == "activate":
        return POINTWISE[node.name].forward(x)
    if node.op == "slope":
        return POINTWISE[node.name].backward(torch.ones_like(x), x)
    if node.op == "cast":
        return cast(x, getattr(torch, node.dtype)).to(x.dtype)
    result = (_RENAMED.get(node.op) or getattr(torch, node.op))(*operands)
    return result.to(x.dtype) if node.op in COMPARISONS else result


def _compute(node: Node, operands: list[Any], shape: tuple[int, int]) -> Tensor:
    (rows, width), (x, *others) = shape, operands
    if node.op == "store_rows":
        return _fresh(x.expand(rows, 1).squeeze(1), x.dtype)
    if node.op == "store":
        return _fresh(x.expand(shape), getattr(torch, node.dtype))
    if node.op == "column_sums":
        return torch.sum(x.expand(shape), 0)
    if node.op == "sample_sums":
        (length,) = others
        return torch.sum(x.expand(shape).reshape(rows // length, length, width), 1)
    if node.op == "move":
        return _move(node.picks, [each.expand(shape) for each in operands])
    if node.op not in _REDUCE:
        return pointwise(node, *operands)
    if not node.group:
        return _REDUCE[node.op](x.expand(shape))
    heads = x.expand(shape).unflatten(1, (width // node.group, node.group))
    return _REDUCE[node.op](heads).expand(heads.shape).flatten(1)


_REDUCE: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: x.sum(-1, keepdim=True),
    "max": lambda x: x.amax(-1, keepdim=True),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "variance": lambda x: x.var(-1, correction=0, keepdim=True),
}


def _fresh(values: Tensor, dtype: torch.dtype) -> Tensor:
    return within_range(values, dtype).to(dtype, copy=True, memory_format=torch.contiguous_format)


def _spread(table: Tensor, name: str, integers: Sequence[int], shape: tuple[int, int]) -> Tensor:
    (rows, width), (height, period) = shape, table.shape
    if period != width:
        table = table.repeat(1, -(-width // period))[:, :width]
    if name in ("one", "each"):
        return table
    length, *_ = integers
    cycles = rows // (height * length)
    return table[None, :, None].expand(cycles, height, length, width).reshape(rows, width)


def _move(picks: Sequence[int], operands: Sequence[Tensor]) -> Tensor:
    period = len(picks)
    groups = [each.unflatten(1, (each.shape[1] // period, period)) for each in operands]

    def run_of(column: int) -> tuple[int, int] | None:
        pick = picks[column]
        return None if pick == UNUSED else (pick // period, pick % period - column)

    pieces = []
    for run, members in groupby(range(period), run_of):
        first, *others = members
        operand, shift = run or (0, 0)
        piece = groups[operand].narrow(2, first + shift, 1 + len(others))
        pieces.append(piece if run else torch.zeros_like(piece))
    return torch.cat(pieces, 2).flatten(1)
